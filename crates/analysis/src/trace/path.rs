//! The critical path: the root's duration, split exactly among the spans that it waited for.
//!
//! Walking back from a span's end, the child that ended last is the one that it was waiting for,
//! and before that child's start, the one that ended last by then.

use gpublame_telemetry::time::MILLISECOND;

use super::Tree;
use crate::stats::Stretches;

/// How far a span may end after the next one's start, and still count as coming before it.
/// Within a process that is rounding; between hosts it is what correcting their clocks left over.
pub fn leeway_ns(duration_ns: i64, remote: bool) -> i64 {
    if remote {
        (duration_ns / 5).min(500 * MILLISECOND)
    } else {
        (duration_ns / 10).min(2 * MILLISECOND)
    }
}

pub fn walk(tree: &mut Tree) {
    // Until when each span is on the path. It may be cut short by the sibling after it.
    let mut until: Vec<Option<i64>> = vec![None; tree.branches.len()];
    until[0] = Some(tree.root().end_ns);
    for at in 0..tree.branches.len() {
        let branch = &tree.branches[at];
        if !branch.waited {
            continue;
        }
        let mut children: Vec<usize> =
            branch.children.iter().copied().filter(|&child| tree.branches[child].waited).collect();
        let covered: Stretches = children
            .iter()
            .map(|&c| (tree.branches[c].start_ns, tree.branches[c].end_ns))
            .collect();
        let own_ns = branch.duration_ns() - covered.within(branch.start_ns, branch.end_ns);
        let start_ns = branch.start_ns;
        tree.branches[at].own_ns = own_ns;
        let Some(mut cursor) = until[at] else { continue };

        children.retain(|&child| tree.branches[child].duration_ns() > 0);
        children.sort_by_key(|&child| {
            (
                tree.branches[child].end_ns.min(cursor),
                std::cmp::Reverse(tree.branches[child].start_ns),
            )
        });
        let (mut path_ns, limit) = (cursor - start_ns, cursor);
        let mut after = None;
        while let Some(child) = take_before(tree, &mut children, (cursor, limit), after) {
            let (from, to) =
                (tree.branches[child].start_ns, tree.branches[child].end_ns.min(cursor));
            until[child] = Some(to);
            tree.branches[child].inferred = children.last().is_some_and(|&other| {
                let other = &tree.branches[other];
                other.end_ns - from > leeway_ns(other.duration_ns(), false) && other.start_ns < to
            });
            path_ns -= to - from;
            (cursor, after) = (from, Some(child));
        }
        tree.branches[at].path_ns = path_ns;
    }
}

/// Removes the child that ended nearest to the cursor, and those that were still running then.
/// `children` are sorted by their ends, which are cut at `limit`.
fn take_before(
    tree: &Tree,
    children: &mut Vec<usize>,
    (cursor, limit): (i64, i64),
    after: Option<usize>,
) -> Option<usize> {
    let overshoot = |child: usize| tree.branches[child].end_ns.min(limit) - cursor;
    while let Some(child) = children.pop() {
        let branch = &tree.branches[child];
        let remote = tree.is_remote(child) || after.is_some_and(|after| tree.is_remote(after));
        let comes_before =
            branch.start_ns < cursor && overshoot(child) <= leeway_ns(branch.duration_ns(), remote);
        let nearer = overshoot(child) > 0
            && children.last().is_some_and(|&next| overshoot(next).abs() < overshoot(child));
        if comes_before && !nearer {
            return Some(child);
        }
    }
    None
}
