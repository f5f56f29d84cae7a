//! As many verifications came as ever, and each called the model more often.

use super::{Evidence, Wait};
use crate::finding::{Finding, Reason};

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let (wait, confidence) = Wait::mainly_from(evidence, Reason::MoreCalls)?;
    let (model, each) = (&wait.model, wait.demand.calls_each);
    let why = format!(
        "Each verification called {model} {:.1} times, against the usual {:.1}, not counting retries.",
        each.now, each.usual
    );
    let if_meant = wait
        .more_replicas()
        .map(|more| format!(" If that is meant, add {more}."))
        .unwrap_or_default();
    let next_step = format!(
        "Find the release or the client that makes more calls to {model}, and undo that.{if_meant}"
    );
    Some(wait.finding(Reason::MoreCalls, confidence, why, next_step))
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn the_calls_of_each_verification_must_rise_by_a_quarter_over_enough_of_them() {
        let at = |(each, stored)| {
            let mut wait = long_wait();
            (wait.demand.calls_each.now, wait.demand.stored) = (each, stored);
            rule_of(wait)
        };
        assert_eq!(
            [(1.25, 99.0), (1.24, 99.0), (1.25, 46.0), (1.25, 45.0)].map(at),
            ["more_calls", "chance_queue", "more_calls", "chance_queue"]
        );
    }
}
