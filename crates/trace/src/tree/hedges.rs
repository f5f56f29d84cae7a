//! A hedged request is sent again while its first try still runs, and its caller goes on with whichever
//! answer comes first. A first try that lost is read as given up when the second began, and a second
//! that lost as never waited for.

use gpublame_telemetry::Kind;
use gpublame_telemetry::time::MILLISECOND;

use super::{SpanNode, Tree};
use crate::Interner;

/// A caller reacts to an answer within this time. Requests that begin closer together were sent side by side.
const REACTION_NS: i64 = 20 * MILLISECOND;
/// Among more siblings, requests are taken for a fan-out.
const MAX_SIBLINGS: usize = 32;

/// Cuts each first try that lost, and gives the second tries that lost.
pub(super) fn resolve(tree: &mut Tree, interner: &Interner) -> Vec<usize> {
    let mut unneeded = Vec::new();
    for parent in 0..tree.branches.len() {
        let count = Some(tree.branches[parent].children.len()).filter(|&n| n <= MAX_SIBLINGS);
        for turn in 1..count.unwrap_or(0) {
            let siblings = &tree.branches[parent].children;
            let second = siblings[turn];
            let is_first = |&first: &usize| is_hedge(tree, parent, [first, second], interner);
            let Some(first) = siblings[..turn].iter().copied().rfind(is_first) else { continue };
            if has_won(&tree.branches[first], &tree.branches[second]) {
                unneeded.push(second);
            } else {
                tree.branches[first].end_ns = tree.branches[second].start_ns;
                tree.branches[first].is_given_up = true;
            }
        }
    }
    unneeded
}

fn has_won(first: &SpanNode, second: &SpanNode) -> bool {
    !first.row.error && (second.row.error || first.end_ns <= second.end_ns)
}

fn is_hedge(tree: &Tree, parent: usize, tries: [usize; 2], interner: &Interner) -> bool {
    let [first, second] = tries.map(|at| &tree.branches[at]);
    let is_sent_again = [first.kind, second.kind] == [Kind::Client; 2]
        && first.row.name == second.row.name
        && second.start_ns - first.start_ns > REACTION_NS.max(second.duration_ns() / 2)
        && first.end_ns - second.start_ns > REACTION_NS;
    if !is_sent_again {
        return false;
    }
    let asks_the_same = match tries.map(|at| tree.callee(at).map(|at| &tree.branches[at])) {
        [Some(one), Some(other)] => {
            (one.row.service, one.model) == (other.row.service, other.model)
        }
        _ => {
            interner.peer(first.row) == interner.peer(second.row)
                && interner.peer(first.row).0.is_some()
        }
    };
    let (winner, loser) = if has_won(first, second) { (first, second) } else { (second, first) };
    let parent = &tree.branches[parent];
    let goes_on_after = |request: &SpanNode| {
        let starts = parent.children.iter().map(|&sibling| tree.branches[sibling].start_ns);
        let mut moments = starts.chain([parent.end_ns]);
        moments.any(|moment| (0..=REACTION_NS).contains(&(moment - request.end_ns)))
    };
    // Requests that end together were served as one batch, unless the loser's server went on.
    let server_went_on = loser.children.iter().all(|&at| tree.branches[at].end_ns > loser.end_ns);
    let was_cancelled =
        (loser.end_ns - winner.end_ns).abs() <= REACTION_NS && (loser.row.error || server_went_on);
    let was_left = loser.end_ns > winner.end_ns && goes_on_after(winner) && !goes_on_after(loser);
    asks_the_same && !winner.row.error && (was_cancelled || was_left)
}
