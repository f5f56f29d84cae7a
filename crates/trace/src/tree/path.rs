//! The critical path: the root's duration, split exactly among the spans that it waited for.
//!
//! Walking back from a span's end, the child that ended last is the one that it was waiting for,
//! and before that child's start, the one that ended last by then.

use std::cmp::Reverse;

use gpublame_telemetry::time::MILLISECOND;

use super::SpanNode;

/// How far a span may end after the next one's start, and still count as coming before it.
/// Within a process that is rounding; between hosts it is what correcting their clocks left over.
pub fn leeway_ns(duration_ns: i64, remote: bool) -> i64 {
    if remote {
        (duration_ns / 5).min(500 * MILLISECOND)
    } else {
        (duration_ns / 10).min(2 * MILLISECOND)
    }
}

/// A child that was waited for, and took some time.
#[derive(Clone, Copy)]
struct Child {
    at: usize,
    start_ns: i64,
    end_ns: i64,
}

/// The time that some children cover, and whether one begins before an earlier one has ended. They are sorted by start.
fn cover(children: &[Child]) -> (i64, bool) {
    let (mut covered_ns, mut covered_to, mut overlap) = (0, i64::MIN, false);
    for child in children {
        covered_ns += (child.end_ns - child.start_ns.max(covered_to)).max(0);
        overlap |= child.start_ns < covered_to;
        covered_to = covered_to.max(child.end_ns);
    }
    (covered_ns, overlap)
}

pub(super) fn walk(spans: &mut [SpanNode]) {
    let mut children = Vec::new();
    // Until its turn comes, a span's `path_ns` is all of its time on the path, its children's
    // included. That may be cut short by the sibling after it.
    spans[0].path_ns = spans[0].duration_ns();
    for at in 0..spans.len() {
        let node = &spans[at];
        if !node.waited {
            continue;
        }
        let (start_ns, length_ns, on_path_ns) = (node.start_ns, node.duration_ns(), node.path_ns);
        if node.children.is_empty() {
            spans[at].own_ns = length_ns;
            continue;
        }
        children.clear();
        for &at in &node.children {
            let SpanNode { waited, start_ns, end_ns, .. } = spans[at];
            if waited && start_ns < end_ns {
                children.push(Child { at, start_ns, end_ns });
            }
        }
        children.sort_by_key(|child| child.start_ns);
        let (covered_ns, overlap) = cover(&children);
        // They lie within their parent, so what they leave of it is its own time.
        spans[at].own_ns = length_ns - covered_ns;
        if on_path_ns == length_ns && !overlap {
            children
                .iter()
                .for_each(|child| spans[child.at].path_ns = child.end_ns - child.start_ns);
            spans[at].path_ns = length_ns - covered_ns;
        } else if on_path_ns > 0 {
            spans[at].path_ns -= choose(spans, &mut children, start_ns + on_path_ns);
        }
    }
}

/// Puts some of a span's children on the path, going back from `limit`, and gives their time on it.
fn choose(spans: &mut [SpanNode], children: &mut [Child], limit: i64) -> i64 {
    children.sort_by_key(|child| (child.end_ns.min(limit), Reverse(child.start_ns)));
    let (mut children, mut cursor, mut after, mut taken_ns) = (&*children, limit, None, 0);
    while let Some(child) = take_before(spans, &mut children, (cursor, limit), after) {
        let (from, to) = (child.start_ns, child.end_ns.min(cursor));
        let node = &mut spans[child.at];
        node.path_ns = to - from;
        node.inferred = children.last().is_some_and(|other| {
            other.end_ns - from > leeway_ns(other.end_ns - other.start_ns, false)
                && other.start_ns < to
        });
        (cursor, after, taken_ns) = (from, Some(child.at), taken_ns + to - from);
    }
    taken_ns
}

/// Removes the child that ended nearest to the cursor, and those that were still running then.
/// `children` are sorted by their ends, which are cut at `limit`.
fn take_before(
    spans: &[SpanNode],
    children: &mut &[Child],
    (cursor, limit): (i64, i64),
    after: Option<usize>,
) -> Option<Child> {
    let overshoot = |child: &Child| child.end_ns.min(limit) - cursor;
    while let Some(&child) = children.split_off_last() {
        let is_excused = || {
            let remote = spans[child.at].remote || after.is_some_and(|at| spans[at].remote);
            overshoot(&child) <= leeway_ns(child.end_ns - child.start_ns, remote)
                && children.last().is_none_or(|next| overshoot(next).abs() >= overshoot(&child))
        };
        if child.start_ns < cursor && (overshoot(&child) <= 0 || is_excused()) {
            return Some(child);
        }
    }
    None
}
