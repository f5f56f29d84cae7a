//! A request waited for a worker: its service had as many requests in hand as it ever has, and took
//! this one as another ended.

use gpublame_telemetry::text::{counted, millis};

use super::Evidence;
use crate::finding::{Confidence, Finding, Reason};
use crate::thresholds::POOL_FULL;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::PoolWait(pool) = evidence else { return None };
    (pool.was_handed_over && pool.in_hand >= POOL_FULL * pool.most_in_hand as f64).then(|| {
        let (service, in_hand) = (&pool.service, counted(pool.in_hand.round() as usize, "request"));
        let evidence = format!(
            "This request waited {} for a worker of {service}, which had {in_hand} in hand.",
            millis(pool.wait_ms)
        );
        let next_step = format!("Give {service} more workers or threads; more GPUs will not help.");
        Finding::new(
            if pool.is_the_caller { Reason::Caller } else { Reason::Dependency },
            Confidence::Medium,
            evidence,
            next_step,
        )
    })
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn the_pool_was_full_and_a_worker_came_free() {
        let waited = |in_hand, was_handed_over| {
            let pool =
                PoolWait { in_hand, most_in_hand: 40, was_handed_over, ..Default::default() };
            first_match(Evidence::PoolWait(&pool)).is_some()
        };
        assert_eq!(
            [waited(34.0, true), waited(33.9, true), waited(40.0, false)],
            [true, false, false]
        );
    }
}
