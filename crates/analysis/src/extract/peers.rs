//! Whom a client span was calling, where no server span says.
//!
//! A call that timed out in a backlog, or was refused, has nothing beneath it. It belongs to the
//! callee that calls in its place usually reach. Its place is its address, and among calls with one
//! address, or with none as in gRPC, its turn.

use gpublame_attribution::spool::Spool;
use gpublame_attribution::traces::Node;
use gpublame_trace::{Interner, SpanRole, Symbol, Tree};
use rustc_hash::FxHashMap;

use super::shape::{Indexed, OperationKey, SpanClassKey, index_of};

/// The most client spans beneath one parent, and the most different sequences of them, that are told apart.
const MAX_CLIENTS: usize = 64;
const MAX_SEQUENCES: usize = 64;

/// A sequence that is this many times rarer than the commonest is an oddity.
const RARE: usize = 20;

/// A client span of one shape of trace.
pub struct Client {
    /// These two are indexes among the tree's branches.
    at: usize,
    pub parent: usize,
    node: usize,
    /// Its span class, if a server span lies beneath it.
    reached: Option<u32>,
}

impl Client {
    pub fn of(tree: &Tree, at: usize, node: usize, class: u32) -> Client {
        let branch = &tree.branches[at];
        let reached = branch.children.iter().any(|&child| tree.is_remote(child)).then_some(class);
        Client { at, parent: branch.parent.unwrap_or(0), node, reached }
    }
}

/// Client spans that may stand in for one another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Place {
    parent: OperationKey,
    name: Symbol,
    route: Option<Symbol>,
    /// None stands for any address.
    peer: Option<Symbol>,
}

#[derive(Clone, Copy)]
struct Try {
    place: Place,
    node: u32,
    reached: Option<u32>,
}

/// Who answered each of a span's requests, in the order of time.
type Callees = Vec<Option<u32>>;

#[derive(Default)]
pub struct Peers {
    /// How often the calls in a place reached each sequence of span classes, where none failed.
    sequences: FxHashMap<Place, Vec<(Callees, usize)>>,
    /// The calls beneath each parent of which some reached nobody, and where each parent's calls end.
    tries: Vec<Try>,
    ends: Vec<usize>,
}

impl Try {
    fn places(&self) -> impl Iterator<Item = Place> {
        [self.place].into_iter().chain(self.place.peer.map(|_| Place { peer: None, ..self.place }))
    }

    fn is_in(&self, place: Place) -> bool {
        self.places().any(|own| own == place)
    }
}

impl Peers {
    /// Notes the client spans of a trace whose first node is the hour's `first_node`.
    pub fn add(&mut self, tree: &Tree, clients: &[Client], first_node: usize, interner: &Interner) {
        for siblings in
            clients.chunk_by(|a, b| a.parent == b.parent).filter(|all| all.len() <= MAX_CLIENTS)
        {
            let has_gap = siblings.iter().any(|client| client.reached.is_none());
            let (parent, first) = (tree.branches[siblings[0].parent].row, self.tries.len());
            self.tries.extend(siblings.iter().map(|client| {
                let row = tree.branches[client.at].row;
                let (peer, route) = interner.peer(row);
                let place =
                    Place { parent: (parent.service, parent.name), name: row.name, route, peer };
                Try { place, node: (first_node + client.node) as u32, reached: client.reached }
            }));
            if !siblings.iter().any(|client| tree.branches[client.at].row.error) {
                self.learn(first);
            }
            if has_gap { self.ends.push(self.tries.len()) } else { self.tries.truncate(first) }
        }
    }

    fn learn(&mut self, first: usize) {
        let tries = &self.tries[first..];
        for (at, one) in tries.iter().enumerate() {
            for place in one
                .places()
                .filter(|&place| !tries[..at].iter().any(|earlier| earlier.is_in(place)))
            {
                let sequence = Vec::from_iter(
                    tries.iter().filter(|other| other.is_in(place)).map(|other| other.reached),
                );
                let known = self.sequences.entry(place).or_default();
                match known.iter().position(|(other, _)| *other == sequence) {
                    Some(at) => known[at].1 += 1,
                    None if known.len() < MAX_SEQUENCES => known.push((sequence, 1)),
                    None => {}
                }
            }
        }
    }

    /// Gives each call that reached nobody the stage and the operation of those in its place.
    pub fn resolve(self, nodes: &mut Spool<Node>, classes: &mut Indexed<SpanClassKey>) {
        let commonest = |(place, known): (_, Vec<(Vec<_>, usize)>)| {
            let (commonest, most) = known.iter().max_by_key(|(_, count)| *count)?;
            // Spans get lost, and none comes from nowhere. So a fuller sequence wins even if it is rarer.
            let alike = known
                .iter()
                .filter(|(other, count)| other.len() == commonest.len() && RARE * count >= *most);
            let fullest =
                alike.max_by_key(|(other, count)| (other.iter().flatten().count(), *count))?;
            Some((place, fullest.0.clone()))
        };
        let usual: FxHashMap<Place, Vec<Option<u32>>> =
            self.sequences.into_iter().filter_map(commonest).collect();
        let (mut tries, mut first, mut found) = (self.tries, 0, Vec::new());
        for end in self.ends {
            let siblings = &mut tries[std::mem::replace(&mut first, end)..end];
            for at in 0..siblings.len() {
                if siblings[at].reached.is_none()
                    && let Some(class) = usual_class(siblings, at, &usual, nodes, classes)
                {
                    let leaf = SpanClassKey {
                        is_leaf: true,
                        is_hop: false,
                        role: SpanRole::Unanswered,
                        ..classes[class as usize]
                    };
                    found.push((siblings[at].node as usize, index_of(classes, leaf)));
                    siblings[at].reached = Some(class);
                }
            }
        }
        found.sort_unstable();
        let (mut found, marked) = (found.into_iter().peekable(), mark_unanswered(classes));
        nodes.update(|at, node| {
            node.class = found.next_if(|own| own.0 == at).map_or(node.class, |own| own.1);
            if node.call().is_none() {
                node.class = marked[node.class as usize];
            }
        });
    }
}

/// A client span with a name of its own lacks its server's span if others of its stage and name have one.
/// Gives the class that takes the place of each.
fn mark_unanswered(classes: &mut Indexed<SpanClassKey>) -> Vec<u32> {
    Vec::from_iter((0..classes.len()).map(|at| {
        let class = classes[at];
        let answered = SpanClassKey { is_leaf: false, is_hop: true, ..class };
        let lacks_its_server = class.is_leaf
            && class.is_outgoing
            && class.role == SpanRole::Other
            && classes.contains(&answered);
        match lacks_its_server {
            true => index_of(classes, SpanClassKey { role: SpanRole::Unanswered, ..class }),
            false => at as u32,
        }
    }))
}

/// The first of the usual callees that no sibling has had, or is having.
fn usual_class(
    siblings: &[Try],
    at: usize,
    usual: &FxHashMap<Place, Vec<Option<u32>>>,
    nodes: &Spool<Node>,
    classes: &Indexed<SpanClassKey>,
) -> Option<u32> {
    let (this, node) = (siblings[at], nodes.at(siblings[at].node as usize));
    // An address that has never answered may be a replica that died before the hour began, or one that
    // exports nothing, if others answer the same route.
    let may_be_silent =
        this.place.route.is_some() && classes[node.class as usize].role != SpanRole::Dependency;
    let places = this.places().take(1 + usize::from(node.error() || may_be_silent));
    let mut known = places.filter_map(|place| Some((place, usual.get(&place)?)));
    let (place, sequence) =
        known.find(|(_, sequence)| !may_be_silent || sequence.iter().any(Option::is_some))?;
    if place == this.place && sequence.iter().all(|class| *class == sequence[0]) {
        return sequence[0];
    }
    let stage = |class: Option<u32>| class.map(|class| classes[class as usize].stage);
    let mut left = sequence.clone();
    for (turn, other) in
        siblings.iter().enumerate().filter(|(turn, other)| *turn != at && other.is_in(place))
    {
        let other_node = nodes.at(other.node as usize);
        // A try that had failed by then leaves its callee for the next try.
        let had_failed = other_node.error() && other_node.end_ns() <= node.start_ns();
        let has_its_callee = !had_failed
            && other_node.start_ns() < node.end_ns()
            && (turn < at || other.reached.is_some());
        if let Some(taken) =
            left.iter().position(|&class| has_its_callee && stage(class) == stage(other.reached))
        {
            left.remove(taken);
        }
    }
    *left.first()?
}
