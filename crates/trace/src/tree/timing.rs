//! Corrects hosts' clocks, and decides which spans the root waited for.

use std::collections::btree_map::{BTreeMap, Entry};

use gpublame_telemetry::Kind;
use gpublame_telemetry::conventions::Attribute;
use gpublame_telemetry::time::MILLISECOND;

use super::{SpanNode, Tree, hedges, messages, sessions};
use crate::{End, Interner};
use gpublame_telemetry::stats::IntervalSet;

/// By this much a server's span may stick out of its client's although their clocks agree.
const SLIGHT_NS: i64 = 10 * MILLISECOND;

fn is_detached(node: &SpanNode) -> bool {
    node.row.follows || node.kind == Kind::Consumer
}

/// Moves a synchronous call on another host into its caller, where it must have been. Work that
/// was not waited for can lie anywhere, so it is never moved for lying late.
pub fn correct_clocks(tree: &mut Tree, interner: &Interner) {
    for at in 1..tree.branches.len() {
        let node = &tree.branches[at];
        let Some(above) = node.parent else { continue };
        let parent = &tree.branches[above];
        if !node.remote && !node.row.odd && parent.shift_ns == 0 {
            continue;
        }
        let host = |node: &SpanNode| interner.stated(node.row, Attribute::Host);
        let same_clock = !node.remote || host(parent).is_some_and(|it| Some(it) == host(node));
        let shift_ns = match () {
            _ if node.row.odd => parent.start_ns - node.start_ns,
            _ if same_clock => parent.shift_ns,
            _ if is_detached(node) || parent.kind == Kind::Producer => 0,
            _ => shift_into(parent, node, tree.callee(above).is_some()),
        };
        let node = &mut tree.branches[at];
        (node.shift_ns, node.start_ns, node.end_ns) =
            (shift_ns, node.start_ns + shift_ns, node.end_ns + shift_ns);
    }
}

fn shift_into(parent: &SpanNode, child: &SpanNode, only_child: bool) -> i64 {
    let (early, late) = (parent.start_ns - child.start_ns, child.end_ns - parent.end_ns);
    let slack = parent.duration_ns() - child.duration_ns();
    let is_hop = only_child && (parent.kind == Kind::Client || child.kind == Kind::Server);
    // Without kinds, a child that starts after its parent's end is more likely asynchronous.
    let overlaps = only_child && child.start_ns < parent.end_ns;
    match () {
        _ if early <= 0 && late <= 0 => 0,
        // A server ends its span just after it has answered. That says nothing against its clock, and
        // the gap in front of it stays where it was.
        _ if slack >= 0 && early.max(late) <= SLIGHT_NS => early.max(0) - late.max(0),
        // A server goes on with a request that its caller has given up.
        _ if early <= 0 && is_hop && parent.row.error && !child.row.error => 0,
        _ if slack < 0 && is_hop => early,
        _ if slack >= 0 && (is_hop || overlaps) => early + slack / 2,
        _ if slack >= 0
            && late > 0
            && child.kind == Kind::Server
            && child.start_ns < parent.end_ns =>
        {
            -late
        }
        _ => early.max(0),
    }
}

pub fn find_waits(tree: &mut Tree, end: &End, interner: &Interner) {
    tree.failed = interner.has_failed(tree.root().row);
    let mut needed = messages::lift(tree, end, interner);
    if tree.is_session() {
        sessions::close_pauses(tree);
    }
    if end.is_past_the_root() {
        needed = extend_to_end(tree, end, interner);
    }
    let unneeded = hedges::resolve(tree, interner);
    let (mut filled, mut some_stick_out) = (BTreeMap::new(), false);
    let spans = &mut tree.branches[..];
    for at in 1..spans.len() {
        let child = &spans[at];
        let Some(above) = child.parent.filter(|&above| spans[above].waited) else { continue };
        let parent = &spans[above];
        let lies_within = parent.start_ns <= child.start_ns && child.end_ns <= parent.end_ns;
        let waited = match () {
            _ if unneeded.contains(&at) => false,
            _ if needed.get(at) == Some(&true) => true,
            _ if is_message(child) => fills_a_hole(spans, parent, child, filled.entry(above)),
            _ => waits_for(parent, child),
        };
        if waited && !lies_within {
            some_stick_out = true;
        }
        spans[at].waited = waited;
    }
    // Times are clamped last, since what a span waited for does not change when its caller gives up.
    if some_stick_out {
        clamp_to_parents(spans);
    }
}

fn clamp_to_parents(spans: &mut [SpanNode]) {
    for at in 1..spans.len() {
        let Some(parent) = spans[at].parent.filter(|_| spans[at].waited) else { continue };
        let (start, end, node) = (spans[parent].start_ns, spans[parent].end_ns, &mut spans[at]);
        (node.start_ns, node.end_ns) =
            (node.start_ns.clamp(start, end), node.end_ns.clamp(start, end));
    }
}

#[inline]
pub(super) fn is_message(node: &SpanNode) -> bool {
    matches!(node.kind, Kind::Producer | Kind::Consumer)
}

/// Whether a parent waited for a message. It did only if no other child fills that time.
fn fills_a_hole(
    spans: &[SpanNode],
    parent: &SpanNode,
    message: &SpanNode,
    filled: Entry<usize, IntervalSet>,
) -> bool {
    let by_the_others = || {
        let children = parent.children.iter().map(|&child| &spans[child]);
        let plain = children.filter(|child| !is_message(child) && waits_for(parent, child));
        plain.map(|child| (child.start_ns, child.end_ns)).collect()
    };
    (message.kind == Kind::Producer || message.holds_call)
        && !message.row.follows
        && (message.end_ns <= parent.end_ns || (message.lifted && parent.row.error))
        && filled.or_insert_with(by_the_others).share_of(message.start_ns, message.end_ns) < 0.5
}

/// A child that outlives its parent was not waited for, unless it overshoots only by the error of
/// clocks and rounding, or the parent gave up on it.
#[inline]
pub(super) fn waits_for(parent: &SpanNode, child: &SpanNode) -> bool {
    if child.row.follows || (child.start_ns >= parent.end_ns && child.duration_ns() > 0) {
        return false;
    }
    let overshoot = child.end_ns - parent.end_ns;
    let is_hop = || parent.kind == Kind::Client && parent.children.len() == 1;
    overshoot <= MILLISECOND
        || overshoot <= child.duration_ns() / 10
        || parent.row.error
        || is_hop()
}

/// Whether a span is one with which the user's setting lets a verification end.
pub(super) fn may_end(node: &SpanNode, end: &End, interner: &Interner) -> bool {
    !node.row.odd && !matches!(end, End::Span(name) if **name != **interner.name(node.row.name))
}

pub(super) fn last_end(tree: &Tree, end: &End, interner: &Interner) -> Option<i64> {
    let spans = tree.branches.iter().skip(usize::from(tree.is_session()));
    spans.filter(|node| may_end(node, end, interner)).map(|node| node.end_ns).max()
}

/// Stretches the root, and the spans between it and the final span, to where the verification
/// ends. Marks the spans that are waited for on that account, if there are any.
fn extend_to_end(tree: &mut Tree, end: &End, interner: &Interner) -> Vec<bool> {
    let Some(last) = last_end(tree, end, interner) else {
        tree.finished = false;
        return vec![];
    };
    let mut needed = vec![false; tree.branches.len()];
    for at in (1..tree.branches.len()).rev() {
        let node = &mut tree.branches[at];
        if needed[at] {
            node.end_ns = node.end_ns.min(last);
        }
        let (end_ns, is_needed) = (node.end_ns, node.end_ns <= last);
        if let Some(parent) = node.parent.filter(|_| is_needed) {
            (needed[at], needed[parent]) = (true, true);
            tree.branches[parent].end_ns = tree.branches[parent].end_ns.max(end_ns);
        }
    }
    tree.branches[0].end_ns = last.max(tree.branches[0].start_ns);
    needed
}
