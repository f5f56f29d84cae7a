//! The critical path: the root's duration, split exactly among the spans that it waited for.
//!
//! Walking back from a span's end, the child that ended last is the one that it was waiting for,
//! and before that child's start, the one that ended last by then.

use gpublame_telemetry::time::MILLISECOND;

use super::{Places, Tree};

/// How far a span may end after the next one's start, and still count as coming before it.
/// Within a process that is rounding; between hosts it is what correcting their clocks left over.
pub fn leeway_ns(duration_ns: i64, remote: bool) -> i64 {
    if remote {
        (duration_ns / 5).min(500 * MILLISECOND)
    } else {
        (duration_ns / 10).min(2 * MILLISECOND)
    }
}

pub(super) fn walk(tree: &mut Tree) {
    // Until when each span is on the path. It may be cut short by the sibling after it.
    let mut until: Vec<Option<i64>> = vec![None; tree.branches.len()];
    until[0] = Some(tree.root().end_ns);
    for at in 0..tree.branches.len() {
        let branch = &tree.branches[at];
        if !branch.waited {
            continue;
        }
        if branch.children.is_empty() {
            let branch = &mut tree.branches[at];
            (branch.own_ns, branch.path_ns) =
                (branch.duration_ns(), until[at].map_or(0, |until| until - branch.start_ns));
            continue;
        }
        let mut children: Places<8> =
            branch.children.iter().copied().filter(|&child| tree.branches[child].waited).collect();
        if !children.is_sorted_by_key(|&child| tree.branches[child].start_ns) {
            children.sort_by_key(|&child| tree.branches[child].start_ns);
        }
        // They lie within their parent, so what they leave of it is the gaps between them.
        let (gaps_ns, covered_to) = children
            .iter()
            .map(|&child| &tree.branches[child])
            .fold((0, branch.start_ns), |(gaps_ns, to), child| {
                (gaps_ns + (child.start_ns - to).max(0), to.max(child.end_ns))
            });
        let own_ns = gaps_ns + branch.end_ns - covered_to;
        let start_ns = branch.start_ns;
        tree.branches[at].own_ns = own_ns;
        let Some(mut cursor) = until[at] else { continue };

        children.retain(|&mut child| tree.branches[child].duration_ns() > 0);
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
    children: &mut Places<8>,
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
