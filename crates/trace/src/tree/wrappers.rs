//! Takes out the spans that only repeat another's time, so that a hop is always one caller above one callee.
//!
//! Which spans go follows from their kinds, places and times. Their time stays with the span above them.

use gpublame_telemetry::Kind;
use gpublame_telemetry::conventions::Attribute;
use gpublame_telemetry::time::MILLISECOND;

use super::{Indexes, SpanNode, Tree, models};
use crate::Interner;

/// Two spans of one process may disagree by this much about one moment, since some SDKs count in milliseconds.
pub(crate) const ROUNDING_NS: i64 = 2 * MILLISECOND;
/// A process that spends longer than this on a request by itself does more than pass it on.
const FORWARDING_NS: i64 = 20 * MILLISECOND;
/// The most spans between a proxy's server span and its client span.
const MAX_PROXY_DEPTH: usize = 16;
/// The most siblings that are compared with one another.
const MAX_SIBLINGS: usize = 64;

/// Applies each of the rules below. Every rule sees the tree that the one before it left.
pub(super) fn remove(tree: &mut Tree, interner: &Interner) {
    let rules = [connects, proxies, second_layers, polls, steps, pieces_of_a_body];
    for rule in rules {
        let gone = rule(tree, interner);
        tree.splice_out(&gone);
    }
    nest_twin_servers(tree);
}

fn lies_within(inner: &SpanNode, outer: &SpanNode) -> bool {
    inner.start_ns >= outer.start_ns - ROUNDING_NS && inner.end_ns <= outer.end_ns + ROUNDING_NS
}

fn only_child(node: &SpanNode) -> Option<usize> {
    node.children.first().copied().filter(|_| node.children.len() == 1)
}

/// Whether the user has said something of a span, which must then stay.
fn is_labelled(node: &SpanNode, interner: &Interner) -> bool {
    models::stated(node.row, interner).is_some()
        || interner.of_span(node.row, Attribute::Stage).is_some()
        || interner.phase(node.row).is_some()
}

/// Each span but the root, with its index and its parent.
fn with_parents<'t, 'a>(
    tree: &'t Tree<'a>,
) -> impl Iterator<Item = (usize, &'t SpanNode<'a>, &'t SpanNode<'a>)> {
    let spans = tree.branches.iter().enumerate();
    spans.filter_map(|(at, node)| Some((at, node, &tree.branches[node.parent?])))
}

/// What a client does on the way to its request: look-ups, connects and handshakes.
fn connects(tree: &Tree, interner: &Interner) -> Vec<usize> {
    let is_plumbing = |&at: &usize| {
        let node = &tree.branches[at];
        !node.remote && !interner.is_a_request(node.row) && !is_labelled(node, interner)
    };
    let beneath_clients = with_parents(tree).filter(|(at, node, parent)| {
        parent.kind == Kind::Client
            && parent.parent.is_some()
            && is_plumbing(at)
            && node.start_ns <= parent.end_ns
    });
    let subtrees = beneath_clients.map(|(at, ..)| tree.subtree(at, MAX_SIBLINGS));
    subtrees.flatten().filter(|spans| spans.iter().all(is_plumbing)).flatten().collect()
}

/// A sidecar or a load balancer. It takes a request under no route of its own, and hands it on at once.
fn proxies(tree: &Tree, interner: &Interner) -> Vec<usize> {
    let servers = with_parents(tree).filter(|(_, node, parent)| {
        node.remote && node.kind == Kind::Server && parent.kind == Kind::Client
    });
    servers.filter_map(|(at, ..)| proxy_spans(tree, at, interner)).flatten().collect()
}

/// The spans of the process that begins at `top`, if all that they do is to forward its request.
fn proxy_spans(tree: &Tree, top: usize, interner: &Interner) -> Option<Indexes<4>> {
    let server = &tree.branches[top];
    let line = std::iter::successors(Some(top), |&at| {
        only_child(&tree.branches[at]).filter(|&child| !tree.is_remote(child))
    });
    let spans = Indexes::from_iter(line.take(MAX_PROXY_DEPTH));
    let last = *spans.last()?;
    let exit = &tree.branches[last];
    let reaches_a_server =
        tree.callee(last).is_some_and(|at| tree.branches[at].kind == Kind::Server);
    let forwards = match exit.kind {
        Kind::Client => {
            let lost_its_callee = exit.children.is_empty()
                && !interner.shape(exit.row).is_database
                && models::inferred(server.row, false, interner).is_none();
            (reaches_a_server || lost_its_callee)
                && server.duration_ns() - exit.duration_ns() <= FORWARDING_NS
        }
        // With no client span, the wait in the callee's socket looks like the proxy's own time.
        _ => last == top && reaches_a_server,
    };
    let request = interner.shape(server.row).request;
    let is_anonymous = interner.hints(server.row.name).names_no_route
        || (last != top
            && interner.peer(server.row).1.is_some()
            && request == interner.shape(exit.row).request);
    let is_plain = spans.iter().all(|&at| !is_labelled(&tree.branches[at], interner));
    (forwards && is_anonymous && is_plain).then_some(spans)
}

/// Two libraries, or a library and its sidecar, each wrote a span for one request or one message.
fn second_layers(tree: &Tree, interner: &Interner) -> Vec<usize> {
    let layers = with_parents(tree).filter(|(_, node, parent)| {
        matches!(node.kind, Kind::Client | Kind::Producer)
            && node.kind == parent.kind
            && parent.children.len() == 1
            && parent.parent.is_some()
            && if node.remote { node.kind == Kind::Client } else { lies_within(node, parent) }
            && !is_labelled(node, interner)
    });
    layers.map(|(at, ..)| at).collect()
}

/// A consumer that only fetched a message, on which another span of its process then worked.
fn polls(tree: &Tree, _: &Interner) -> Vec<usize> {
    let polls = with_parents(tree).filter(|(_, node, parent)| {
        let works_on_it = |&other: &usize| {
            let other = &tree.branches[other];
            other.kind == Kind::Consumer
                && other.row.resource == node.row.resource
                && other.row.name != node.row.name
                && other.start_ns > node.start_ns
                && other.start_ns >= node.end_ns - ROUNDING_NS
        };
        node.kind == Kind::Consumer
            && parent.kind == Kind::Producer
            && node.children.is_empty()
            && !node.row.error
            && parent.children.iter().take(MAX_SIBLINGS).any(works_on_it)
    });
    polls.map(|(at, ..)| at).collect()
}

/// A server that generates a token at a time starts a trace for each step of its batch, and links
/// it to one of a row of spans in each request. Those traces repeat the request's own time.
fn steps(tree: &Tree, _: &Interner) -> Vec<usize> {
    let steps = with_parents(tree).filter(|(_, node, step)| {
        let is_alike = |&&other: &&usize| tree.branches[other].row.name == step.row.name;
        let is_one_of_a_row = |above: usize| {
            tree.branches[above].children.iter().take(MAX_SIBLINGS).filter(is_alike).count() > 1
        };
        node.row.trace_id != step.row.trace_id
            && node.row.resource == step.row.resource
            && step.kind != Kind::Producer
            && step.parent.is_some_and(is_one_of_a_row)
    });
    steps.filter_map(|(at, ..)| tree.subtree(at, usize::MAX)).flatten().collect()
}

/// ASGI writes a span for each piece of a request's body. The first stays, and is made to last until
/// the whole body had come. One that lasts into the request's work waits for a disconnect, and goes.
fn pieces_of_a_body(tree: &Tree, interner: &Interner) -> Vec<usize> {
    let is_piece = |&at: &usize| tree.is_piece_of_a_body(at, interner);
    let mut gone = Vec::new();
    for request in tree.branches.iter().filter(|node| node.children.iter().any(is_piece)) {
        let body = tree.body_of(request, interner).next();
        gone.extend(
            request.children.iter().copied().filter(|&at| is_piece(&at) && Some(at) != body),
        );
    }
    gone
}

/// Stretches the first piece of each body over the others. It must come before [`remove`].
pub(super) fn join_bodies(tree: &mut Tree, interner: &Interner) {
    for at in 0..tree.branches.len() {
        let pieces = Indexes::<4>::from_iter(tree.body_of(&tree.branches[at], interner));
        if let [first, .., last] = pieces[..] {
            tree.branches[first].end_ns = tree.branches[last].end_ns;
        }
    }
}

/// Two instrumentations of one server each took their parent from the request's headers.
fn nest_twin_servers(tree: &mut Tree) {
    for at in 0..tree.branches.len() {
        let &[outer, inner] = &tree.branches[at].children[..] else { continue };
        let [first, second] = [outer, inner].map(|at| &tree.branches[at]);
        if tree.branches[at].kind == Kind::Client
            && [first, second].iter().all(|node| node.remote && node.kind == Kind::Server)
            && first.row.service == second.row.service
            && first.row.name != second.row.name
            && outer < inner
            && lies_within(second, first)
        {
            tree.move_under(inner, outer);
        }
    }
    tree.finish_moves();
}

impl Tree<'_> {
    pub(super) fn is_piece_of_a_body(&self, at: usize, interner: &Interner) -> bool {
        let node = &self.branches[at];
        node.children.is_empty() && interner.hints(node.row.name).receives_a_body
    }

    /// The pieces of a request's body that came before it called anybody.
    fn body_of(&self, request: &SpanNode, interner: &Interner) -> impl Iterator<Item = usize> {
        let is_piece = move |&at: &usize| self.is_piece_of_a_body(at, interner);
        let mut children = request.children.iter().copied();
        let work = children.clone().find(|at| !is_piece(at));
        let work_begins_ns = work.map_or(i64::MAX, |at| self.branches[at].start_ns + ROUNDING_NS);
        std::iter::from_fn(move || {
            children.next().filter(|at| is_piece(at) && self.branches[*at].end_ns <= work_begins_ns)
        })
    }

    /// A span and all beneath it, unless they are more than `limit`.
    fn subtree(&self, top: usize, limit: usize) -> Option<Indexes<4>> {
        let mut found = Indexes::from_slice(&[top]);
        let mut next = 0;
        while let Some(&at) = found.get(next).filter(|_| found.len() <= limit) {
            found.extend_from_slice(&self.branches[at].children);
            next += 1;
        }
        (found.len() <= limit).then_some(found)
    }

    /// Removes some spans other than the root. Their children go to the nearest span that stays.
    pub(super) fn splice_out(&mut self, gone: &[usize]) {
        if gone.is_empty() {
            return;
        }
        let mut stays = vec![true; self.branches.len()];
        gone.iter().for_each(|&at| stays[at] = false);
        // This is each span's new index, or for one that goes, that of the nearest ancestor that stays.
        let mut places: Vec<usize> = Vec::with_capacity(stays.len());
        for (mut node, stays) in std::mem::take(&mut self.branches).into_iter().zip(stays) {
            node.parent = node.parent.map(|parent| places[parent]);
            let place = self.branches.len();
            places.push(if stays { place } else { node.parent.unwrap_or(0) });
            if !stays {
                self.left_out += 1;
                continue;
            }
            node.children.clear();
            node.process_top = place;
            if let Some(parent) = node.parent.map(|parent| &mut self.branches[parent]) {
                parent.children.push(place);
                node.remote |= node.row.resource != parent.row.resource && !parent.is_session();
                node.process_top = if node.remote { place } else { parent.process_top };
            }
            self.branches.push(node);
        }
        for at in 0..self.branches.len() {
            let mut children = std::mem::take(&mut self.branches[at].children);
            children.sort_by_key(|&child| self.branches[child].start_ns);
            self.branches[at].children = children;
        }
    }
}
