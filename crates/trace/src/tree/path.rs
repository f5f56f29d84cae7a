//! The critical path: the root's duration, split exactly among the spans that it waited for.
//!
//! Walking back from a span's end, the child that ended last is the one that it was waiting for,
//! and before that child's start, the one that ended last by then.

use std::cmp::Reverse;

use gpublame_telemetry::stats::sort_nearly_sorted;
use gpublame_telemetry::time::MILLISECOND;
use smallvec::SmallVec;

use super::{SpanNode, Tree};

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

type Children = SmallVec<[Child; 8]>;

impl Child {
    fn of(tree: &Tree, at: usize) -> Option<Child> {
        let SpanNode { waited, start_ns, end_ns, .. } = tree.branches[at];
        (waited && start_ns < end_ns).then_some(Child { at, start_ns, end_ns })
    }
}

/// The time that some children cover, and whether one begins before an earlier one has ended. The time
/// is right if none does, or if they are sorted by start.
fn cover(children: impl Iterator<Item = Child>) -> (i64, bool) {
    let (mut covered_ns, mut covered_to, mut overlap) = (0, i64::MIN, false);
    for child in children {
        covered_ns += (child.end_ns - child.start_ns.max(covered_to)).max(0);
        overlap |= child.start_ns < covered_to;
        covered_to = covered_to.max(child.end_ns);
    }
    (covered_ns, overlap)
}

pub(super) fn walk(tree: &mut Tree) {
    // Until its turn comes, a span's `path_ns` is all of its time on the path, its children's
    // included. That may be cut short by the sibling after it.
    tree.branches[0].path_ns = tree.root().duration_ns();
    let mut sorted = Children::new();
    for at in 0..tree.branches.len() {
        let node = &tree.branches[at];
        if !node.waited {
            continue;
        }
        let (start_ns, length_ns, on_path_ns) = (node.start_ns, node.duration_ns(), node.path_ns);
        if node.children.is_empty() {
            tree.branches[at].own_ns = length_ns;
            continue;
        }
        let children = || node.children.iter().filter_map(|&child| Child::of(tree, child));
        let (mut covered_ns, mut overlap) = cover(children());
        if overlap || on_path_ns != length_ns {
            sorted.clear();
            sorted.extend(children());
            sort_nearly_sorted(&mut sorted, |child| child.start_ns);
            (covered_ns, overlap) = cover(sorted.iter().copied());
        }
        // They lie within their parent, so what they leave of it is its own time.
        tree.branches[at].own_ns = length_ns - covered_ns;
        if on_path_ns == length_ns && !overlap {
            for turn in 0..tree.branches[at].children.len() {
                if let Some(child) = Child::of(tree, tree.branches[at].children[turn]) {
                    tree.branches[child.at].path_ns = child.end_ns - child.start_ns;
                }
            }
            tree.branches[at].path_ns = length_ns - covered_ns;
        } else if on_path_ns > 0 {
            tree.branches[at].path_ns -= choose(tree, &mut sorted, start_ns + on_path_ns);
        }
    }
}

/// Puts some of a span's children on the path, going back from `limit`, and gives their time on it.
fn choose(tree: &mut Tree, children: &mut Children, limit: i64) -> i64 {
    sort_nearly_sorted(children, |child| (child.end_ns.min(limit), Reverse(child.start_ns)));
    let (mut cursor, mut after, mut taken_ns) = (limit, None, 0);
    while let Some(child) = take_before(tree, children, (cursor, limit), after) {
        let (from, to) = (child.start_ns, child.end_ns.min(cursor));
        let node = &mut tree.branches[child.at];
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
    tree: &Tree,
    children: &mut Children,
    (cursor, limit): (i64, i64),
    after: Option<usize>,
) -> Option<Child> {
    let overshoot = |child: &Child| child.end_ns.min(limit) - cursor;
    while let Some(child) = children.pop() {
        let is_excused = || {
            let remote = tree.is_remote(child.at) || after.is_some_and(|at| tree.is_remote(at));
            overshoot(&child) <= leeway_ns(child.end_ns - child.start_ns, remote)
                && children.last().is_none_or(|next| overshoot(next).abs() >= overshoot(&child))
        };
        if child.start_ns < cursor && (overshoot(&child) <= 0 || is_excused()) {
            return Some(child);
        }
    }
    None
}
