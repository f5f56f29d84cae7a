//! As many verifications came as ever, and each called the model more often.

use super::{Evidence, Moved, moved_finding};
use crate::finding::{Finding, Reason};
use crate::history::Factor;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let moved @ Moved { model, now, usual, .. } = Moved::of(evidence, Factor::CallsEach)?;
    let why = format!(
        "Each verification called {model} {now:.1} times, against the usual {usual:.1}, not counting retries."
    );
    let if_meant = moved
        .more_replicas()
        .map(|more| format!(" If that is meant, add {more}."))
        .unwrap_or_default();
    let next_step = format!(
        "Find the release or the client that makes more calls to {model}, and undo that.{if_meant}"
    );
    Some(moved_finding(evidence, Reason::MoreCalls, why, next_step))
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn example() {
        snapshot_of_a_queue(
            Reason::MoreCalls,
            Moved { replicas_needed: Some(4), ..moved(Factor::CallsEach, 1.0, 3.0) },
        );
    }
}
