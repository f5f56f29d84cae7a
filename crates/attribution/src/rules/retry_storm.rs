//! The first attempts would have fitted, and retries of calls that were still being served kept the queues full.

use super::Evidence;
use crate::finding::{Confidence, Finding, Reason};
use crate::thresholds::RETRIES_ROSE;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::Wait(wait) = evidence else { return None };
    let (model, tries, util) = (&wait.model, wait.demand.tries_each.now, wait.utilisation()?);
    (tries >= RETRIES_ROSE && util < 1.0).then(|| {
        let why = format!(
            "Each call to {model} was made {tries:.1} times, and those that were given up were still served. First attempts alone would have kept it {} busy.",
            super::whole_percent(util)
        );
        let next_step = format!("Stop the retries to {model} until its queues drain. Then give callers a retry budget with backoff, and drop calls whose caller has left.");
        wait.finding(Reason::RetryStorm, Confidence::high_if(wait.is_accounted_for() && !wait.is_short()), why, next_step)
    })
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn retries_must_multiply_the_calls_and_first_attempts_must_fit() {
        let at = |(tries, first_attempts): (f64, f64)| {
            let mut wait = long_wait();
            (wait.demand.tries_each.now, wait.demand.calls.now) = (tries, tries * first_attempts);
            rule_of(wait)
        };
        assert_eq!(
            [(1.4, 2.0), (1.39, 2.0), (3.0, 5.9), (3.0, 6.0)].map(at),
            ["retry_storm", "chance_queue", "retry_storm", "undersized"]
        );
    }
}
