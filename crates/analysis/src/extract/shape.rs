//! The extraction plan for all traces of one shape, which is the same spans in the same tree. It is
//! worked out from the first of them.

use std::hash::Hash;

use gpublame_attribution::traces::SpanCounts;
use gpublame_telemetry::Kind;
use gpublame_telemetry::conventions::Attribute;
use gpublame_trace::roots::{self, RootRole};
use gpublame_trace::tree::CallSpans;
use gpublame_trace::{Interner, Progress, SpanRole, Symbol, Tree};
use rustc_hash::FxHashSet;

use super::peers::Client;

/// Different values, each with the index at which it first came.
pub type Indexed<T> = indexmap::IndexSet<T, rustc_hash::FxBuildHasher>;

pub fn index_of<T: Eq + Hash>(values: &mut Indexed<T>, value: T) -> u32 {
    values.insert_full(value).0 as u32
}

/// A service and a span's name.
pub type OperationKey = (Symbol, Symbol);

/// A span class whose texts are still symbols.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SpanClassKey {
    pub stage: Symbol,
    pub operation: OperationKey,
    pub is_leaf: bool,
    pub is_hop: bool,
    pub is_outgoing: bool,
    pub role: SpanRole,
}

/// The kinds of span that the shapes have met.
#[derive(Default)]
pub struct Kinds {
    pub classes: Indexed<SpanClassKey>,
    pub roots: Indexed<OperationKey>,
    pub servers: FxHashSet<OperationKey>,
    /// The spans that serve a traced caller.
    pub callees: FxHashSet<OperationKey>,
    pub inferred_models: FxHashSet<Symbol>,
    /// The progress of each shape that has several parts.
    pub progress: Vec<Progress>,
}

/// A span that is waited for. `at` is its index in the tree.
pub struct NodeShape {
    pub at: u32,
    pub parent: u32,
    pub class: u32,
    /// These are indexes among the trace's calls, of the one that it is a part of and of the one whose site it shares.
    pub call: Option<u32>,
    pub site_call: Option<u32>,
    pub remote: bool,
}

pub struct CallShape {
    pub at: usize,
    pub class: u32,
    pub spans: CallSpans,
    pub ignores_sampling: bool,
}

#[derive(Default)]
pub struct Shape {
    /// Its index among the kinds' roots.
    pub root: u32,
    pub nodes: Vec<NodeShape>,
    pub calls: Vec<CallShape>,
    /// The two ends of each hop that was waited for, and whose times can be true.
    pub hops: Vec<(usize, usize)>,
    /// For the outermost span of each process this is how many spans the process has, and for other spans 0.
    pub process_spans: Vec<u32>,
    /// The counts of the spans in the tree, which leave out those that hang on nothing.
    pub span_counts: SpanCounts,
    pub staged: bool,
    pub role: RootRole,
    /// Its index among the kinds' `progress`, if it has several parts.
    pub progress: Option<u32>,
    /// The client spans that were waited for and are named after their protocol, by parent and start.
    pub clients: Vec<Client>,
    pub may_be_no_call: bool,
    pub has_untraced_work: bool,
    may_have_a_silent_caller: bool,
}

/// What is known of the caller of a trace's top span.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Top {
    /// It has none.
    Root,
    /// It may have one that exports no span.
    Uncalled,
    /// Its caller's span was lost.
    Orphan,
}

impl Kinds {
    fn class(&mut self, tree: &Tree, at: usize) -> u32 {
        let branch = &tree.branches[at];
        let mut waited = branch.children.iter().filter(|&&child| tree.branches[child].waited);
        let (first, second) = (waited.next(), waited.next());
        let is_hop = second.is_none() && first.is_some_and(|&child| tree.is_remote(child));
        let (stage, operation) = (branch.stage, (branch.row.service, branch.operation));
        let is_outgoing = matches!(branch.kind, Kind::Client | Kind::Producer);
        index_of(
            &mut self.classes,
            SpanClassKey {
                stage,
                operation,
                is_leaf: first.is_none(),
                is_hop,
                is_outgoing,
                role: branch.role,
            },
        )
    }
}

impl Shape {
    pub fn top(&self, tree: &Tree) -> Top {
        match tree.root().row.parent {
            None => Top::Root,
            Some(_) if self.may_have_a_silent_caller && tree.strays.is_empty() => Top::Uncalled,
            Some(_) => Top::Orphan,
        }
    }

    /// The class of the span with an index in the tree, if it was waited for.
    pub fn class_of(&self, at: usize) -> Option<u32> {
        let node = self.nodes.binary_search_by_key(&at, |node| node.at as usize).ok()?;
        Some(self.nodes[node].class)
    }

    pub fn of(tree: &Tree, interner: &Interner, kinds: &mut Kinds) -> Shape {
        let operation = |at: usize| (tree.branches[at].row.service, tree.branches[at].operation);
        let mut shape = Shape {
            root: index_of(&mut kinds.roots, operation(0)),
            process_spans: vec![0; tree.branches.len()],
            span_counts: SpanCounts { spans: tree.branches.len() as u32, ..SpanCounts::default() },
            role: RootRole::of(tree, interner),
            has_untraced_work: tree.has_untraced_work(interner),
            may_have_a_silent_caller: roots::may_have_a_silent_caller(tree, interner),
            ..Shape::default()
        };
        // Each span gets its index among the nodes, its call, and the outermost span of its process.
        let mut places: Vec<(u32, Option<u32>, usize)> = Vec::with_capacity(tree.branches.len());
        for (at, branch) in tree.branches.iter().enumerate() {
            let (parent, mut call, top) = branch.parent.map_or((0, None, 0), |above| places[above]);
            let remote = tree.is_remote(at);
            let top = if remote { at } else { top };
            if branch.is_call && !branch.row.odd {
                call = Some(shape.calls.len() as u32);
                let (class, spans) = (kinds.class(tree, at), tree.call_spans(at, interner));
                let ignores_sampling = interner.ignores_sampling(branch.row);
                shape.calls.push(CallShape { at, class, spans, ignores_sampling });
                kinds.inferred_models.extend(branch.model.filter(|_| branch.model_is_inferred));
            }
            kinds.servers.extend(tree.served_operation(at).map(operation));
            places.push((shape.nodes.len() as u32, call, top));
            if branch.waited {
                let (class, site_call) =
                    (kinds.class(tree, at), call.filter(|_| !remote || branch.is_call));
                if branch.kind == Kind::Client && at > 0 && interner.is_generic(branch.row) {
                    shape.clients.push(Client::of(tree, at, shape.nodes.len(), class));
                }
                shape.nodes.push(NodeShape {
                    at: at as u32,
                    parent,
                    class,
                    call,
                    site_call,
                    remote,
                });
            }
            let is_timed = |&callee: &usize| {
                let callee = &tree.branches[callee];
                callee.waited && !callee.row.odd && !branch.row.odd && callee.kind != Kind::Consumer
            };
            shape.hops.extend(tree.callee(at).filter(is_timed).map(|callee| (at, callee)));
            shape.process_spans[top] += 1;
            shape.span_counts.odd += u32::from(branch.row.odd);
            shape.span_counts.orphans += u32::from(branch.adopted);
            shape.staged |= interner.of_span(branch.row, Attribute::Stage).is_some();
        }
        kinds.callees.extend(roots::callees(tree));
        shape.clients.sort_by_key(|client| client.parent);
        let progress = Progress::of(tree);
        if !progress.is_plain() {
            shape.progress = Some(kinds.progress.len() as u32);
            kinds.progress.push(progress);
        }
        shape.may_be_no_call = !shape.calls.is_empty() && tree.may_be_no_call(interner);
        shape
    }
}
