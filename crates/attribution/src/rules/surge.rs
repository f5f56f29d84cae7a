//! More verifications came.

use super::{Evidence, Moved, moved_finding};
use crate::finding::{Finding, Reason};
use crate::history::Factor;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let moved @ Moved { model, now, usual, .. } = Moved::of(evidence, Factor::Requests)?;
    let against = match moved.has_earlier_days {
        true => format!("the usual {usual:.2} at that time of day"),
        false => format!("{usual:.2} just before; there is no earlier day to compare with"),
    };
    let why = format!("{now:.2} requests a second reached {model}, against {against}.");
    let next_step = match (moved.more_replicas(), moved.replicas_needed) {
        (Some(more), _) => {
            format!("Add {more}, or limit the rate of whoever sent such traffic.")
        }
        (None, Some(_)) => format!(
            "The replicas of {model} can serve this rate on average, so smooth the bursts of its callers."
        ),
        (None, None) => format!(
            "Size {model} for such traffic with `gpublame plan`, or limit the rate of whoever sent it."
        ),
    };
    Some(moved_finding(evidence, Reason::Surge, why, next_step))
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn example() {
        snapshot_of_a_queue(
            Reason::Surge,
            Moved {
                has_earlier_days: true,
                replicas_needed: Some(5),
                ..moved(Factor::Requests, 2.0, 6.0)
            },
        );
    }

    #[test]
    fn replicas_are_advised_only_where_more_would_have_helped() {
        let advises_more = |replicas_needed| {
            let moved = Moved { replicas: 3, replicas_needed, ..moved(Factor::Requests, 2.0, 6.0) };
            judge(Evidence::Moved(&moved, None)).next_step.starts_with("Add ")
        };
        assert_eq!([None, Some(3), Some(4)].map(advises_more), [false, false, true]);
    }
}
