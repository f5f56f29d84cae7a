//! Work that outlives the span that set it off: messages through a queue, and background tasks.
//!
//! Such work is moved up to the span that waits for it. A producer's span is stretched over its
//! consumer, so that the two look like the ends of any other hop, with the broker as the gap between.
//! A chain of tasks so becomes a row of stages.
//!
//! A request that answers before its work is done waits, for our purposes, for all work that holds a
//! model call, that follows the last call, or that leads to such work.

use gpublame_telemetry::Kind;

use super::timing::{last_end, may_end, waits_for};
use super::{SpanNode, Tree, models};
use crate::{End, Interner};

/// The most ancestors that are searched for one that waited. If none did, the request counts as waiting.
const MAX_ANCESTORS: usize = 64;

/// A quick test of whether a tree may have detached work that somebody waits for. Most trees have none.
fn may_apply(tree: &Tree, end: &End, interner: &Interner) -> bool {
    let root = tree.root();
    let (mut some_outlive, mut some_may_be_awaited) = (false, end.is_past_the_root());
    for node in &tree.branches {
        if node.kind == Kind::Consumer {
            return true;
        }
        let outlives = node.end_ns > root.end_ns;
        some_outlive |= outlives;
        some_may_be_awaited |= is_carrier(node) || (node.is_call && outlives);
    }
    tree.is_session()
        || interner.shape(root.row).is_accepted
        || (some_outlive && some_may_be_awaited)
}

fn is_carrier(node: &SpanNode) -> bool {
    node.kind == Kind::Producer && !node.children.is_empty()
}

#[derive(Debug, Default, Clone, Copy)]
struct Span {
    /// The request that it is part of: the root, or in a session one of the root's children.
    request: usize,
    /// It is a producer with its consumer, or a consumer with no producer above it.
    is_message: bool,
    /// It is a message, or its parent ended without waiting for it.
    is_detached: bool,
    /// It or a span above it is detached.
    is_beyond: bool,
    is_aside: bool,
    is_work: bool,
}

/// What is known of the calls of one request.
#[derive(Debug, Default, Clone, Copy)]
struct Calls {
    last_start_ns: Option<i64>,
    some_waited_for: bool,
    some_outlive: bool,
}

fn classify(tree: &Tree, interner: &Interner) -> (Vec<Span>, Vec<Calls>) {
    let mut spans: Vec<Span> = Vec::with_capacity(tree.branches.len());
    let mut calls = vec![Calls::default(); tree.branches.len()];
    for (at, node) in tree.branches.iter().enumerate() {
        let span = match node.parent.filter(|&parent| parent > 0 || !tree.is_session()) {
            None => Span { request: at, ..Span::default() },
            Some(above) => {
                let (parent, row) = (&tree.branches[above], node.row);
                let is_carried = is_carrier(parent);
                let is_message = is_carrier(node) || (node.kind == Kind::Consumer && !is_carried);
                // A call that began after its caller had given up is not work that was left for later.
                let is_left =
                    !is_carried && parent.kind != Kind::Client && !waits_for(parent, node);
                let is_detached = is_message || is_left;
                let names = [row.name, if is_carried { row.service } else { row.name }];
                let is_aside = (is_detached || is_carried)
                    && names.iter().any(|&name| interner.hints(name).is_aside);
                let above = spans[above];
                Span {
                    is_message,
                    is_detached,
                    is_beyond: above.is_beyond || is_detached,
                    is_aside: above.is_aside || is_aside,
                    ..above
                }
            }
        };
        if node.is_call && !span.is_aside {
            let own = &mut calls[span.request];
            own.last_start_ns = own.last_start_ns.max(Some(node.start_ns));
            own.some_waited_for |= !span.is_beyond;
            own.some_outlive |= node.end_ns > tree.branches[span.request].end_ns;
        }
        spans.push(span);
    }
    (spans, calls)
}

/// Moves detached work to the spans that wait for it, and marks the spans that are surely waited for.
pub fn lift(tree: &mut Tree, end: &End, interner: &Interner) -> Vec<bool> {
    if !may_apply(tree, end, interner) {
        return vec![];
    }
    let (mut spans, calls) = classify(tree, interner);
    // A failed request that its calls outlive has given up on them.
    let answers_early = |request: usize| {
        let (row, calls) = (tree.branches[request].row, calls[request]);
        let has_left_its_calls = calls.some_outlive && !calls.some_waited_for && !row.error;
        end.is_past_the_root()
            || (*end == End::Root && (interner.shape(row).is_accepted || has_left_its_calls))
    };
    let early =
        Vec::from_iter((0..spans.len()).map(|at| spans[at].request == at && answers_early(at)));
    let stated_end =
        end.is_past_the_root().then(|| last_end(tree, end, interner).unwrap_or(i64::MAX));

    for (at, node) in tree.branches.iter().enumerate().rev() {
        let (span, parent) = (spans[at], node.parent.unwrap_or(0));
        let sent = if is_carrier(&tree.branches[parent]) {
            Some(&tree.branches[parent])
        } else {
            span.is_detached.then_some(node)
        };
        let follows_the_calls = sent
            .is_some_and(|sent| Some(sent.start_ns) >= calls[span.request].last_start_ns)
            && (early[span.request]
                || spans[sent.and_then(|sent| sent.parent).unwrap_or(0)].is_beyond);
        spans[at].is_work = match stated_end {
            Some(last) => {
                span.is_work
                    || (!is_carrier(node) && (node.end_ns <= last || may_end(node, end, interner)))
            }
            None => {
                !span.is_aside
                    && (span.is_work || node.is_call || (follows_the_calls && !is_carrier(node)))
            }
        };
        spans[parent].is_work |= spans[at].is_work;
    }

    let mut lifting = Lifting { needed: vec![false; spans.len()], cuts: vec![None; spans.len()] };
    for (at, span) in spans.iter().enumerate().filter(|(_, span)| span.is_work) {
        if span.is_message || (span.is_detached && early[span.request] && stated_end.is_none()) {
            lifting.lift(tree, at, &spans, early[span.request]);
        }
    }
    tree.finish_moves();
    for (node, cut) in tree.branches.iter_mut().zip(&lifting.cuts) {
        node.end_ns = cut.map_or(node.end_ns, |cut| cut.clamp(node.start_ns, node.end_ns));
    }
    tree.answered_early = *end == End::Root && early.contains(&true);
    let awaited = tree
        .branches
        .iter()
        .zip(&lifting.needed)
        .filter(|(node, needed)| **needed && !is_carrier(node));
    let last = awaited.map(|(node, _)| node).max_by_key(|node| node.end_ns);
    tree.failed |= tree.answered_early && last.is_some_and(|last| interner.has_failed(last.row));
    models::mark_holders(tree);
    lifting.needed
}

struct Lifting {
    needed: Vec<bool>,
    /// When each task sent the last message whose work outlived it. Nobody waited for the rest of it.
    cuts: Vec<Option<i64>>,
}

impl Lifting {
    fn lift(&mut self, tree: &mut Tree, at: usize, spans: &[Span], answers_early: bool) {
        let (node, request) = (&tree.branches[at], spans[at].request);
        // A workflow's further messages stand beside its consumers, and are lifted by themselves.
        let is_consumer = |&child: &usize| {
            is_carrier(node) && spans[child].is_work && !is_carrier(&tree.branches[child])
        };
        let consumers = node.children.iter().copied().filter(is_consumer);
        let consumers = Vec::from_iter(consumers);
        let end_ns =
            consumers.iter().map(|&child| tree.branches[child].end_ns).fold(node.end_ns, i64::max);
        let ancestors = std::iter::successors(node.parent, |&above| tree.branches[above].parent);
        let ancestors =
            Vec::from_iter(ancestors.take_while(|&above| above != request).take(MAX_ANCESTORS));
        let waits = |&above: &usize| {
            tree.branches[above].end_ns >= end_ns && !is_carrier(&tree.branches[above])
        };
        let outlived = ancestors.iter().position(waits).unwrap_or(ancestors.len());
        let waiter = ancestors.get(outlived).copied().unwrap_or(request);
        if answers_early {
            tree.branches[waiter].end_ns = tree.branches[waiter].end_ns.max(end_ns);
        } else if tree.branches[waiter].end_ns < end_ns && !tree.branches[waiter].row.error {
            return;
        }
        let sent_ns = tree.branches[at].start_ns;
        for &above in ancestors[..outlived].iter().filter(|&&above| spans[above].is_beyond) {
            self.cuts[above] = self.cuts[above].max(Some(sent_ns));
        }
        tree.move_under(at, waiter);
        (tree.branches[at].end_ns, tree.branches[at].lifted) = (end_ns, true);
        self.needed[at] = answers_early;
        consumers.into_iter().for_each(|consumer| self.needed[consumer] = true);
    }
}
