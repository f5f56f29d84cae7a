//! More verifications came.

use super::{Evidence, Wait};
use crate::finding::{Finding, Reason};

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let (wait, confidence) = Wait::mainly_from(evidence, Reason::Surge)?;
    let (model, rate) = (&wait.model, wait.demand.verifications);
    let why = format!(
        "{:.2} requests a second reached {model}, against the usual {:.2}.",
        rate.now, rate.usual
    );
    let next_step = match wait.more_replicas() {
        Some(more) => format!("Add {more} for such traffic, or limit the rate of whoever sent it."),
        None => format!(
            "The replicas of {model} can serve this rate on average, so smooth the bursts of its callers."
        ),
    };
    Some(wait.finding(Reason::Surge, confidence, why, next_step))
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    fn at(now: f64, stored: f64) -> Wait {
        let mut wait = long_wait();
        (wait.demand.verifications.now, wait.demand.calls.now, wait.demand.stored) =
            (now, now, stored);
        wait
    }

    #[test]
    fn traffic_must_rise_by_a_quarter_and_by_more_than_chance() {
        let rules = [at(2.5, 999.0), at(2.49, 999.0), at(2.5, 202.0), at(2.5, 201.0)].map(rule_of);
        assert_eq!(rules, ["surge", "chance_queue", "surge", "chance_queue"]);
    }

    #[test]
    fn it_says_how_many_replicas_to_add_and_only_where_more_would_help() {
        let next_step = |now| judge(Evidence::Wait(&at(now, 999.0))).next_step;
        assert!(next_step(10.0).starts_with("Add 3 replicas of ocr, which makes 5 "));
        assert!(next_step(3.0).contains("smooth the bursts"));
    }

    #[test]
    fn of_two_changes_the_larger_wins_and_is_sure_only_if_it_stands_clear() {
        let with_a_loss = |now| {
            outcome(Evidence::Wait(&Wait { lost_replicas: vec!["ocr-2".into()], ..at(now, 999.0) }))
        };
        assert_eq!(
            [2.9, 3.1, 4.6].map(with_a_loss).map(|(rule, _, sure)| (rule, sure)),
            [("replica_lost", Medium), ("surge", Medium), ("surge", High)]
        );
    }
}
