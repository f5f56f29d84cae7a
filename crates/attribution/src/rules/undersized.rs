//! Nothing changed. Either the pool is too small for its everyday load, or calls came together by chance.

use gpublame_telemetry::text::counted;

use super::{Evidence, Wait, whole_percent};
use crate::finding::{Cause, Confidence, Finding, Reason};
use crate::thresholds::UNDERSIZED_UTIL;

fn load(wait: &Wait) -> String {
    let busy = wait.utilisation().map(|util| {
        format!(
            ", which kept its {} {} busy",
            counted(wait.replicas, "replica"),
            whole_percent(util)
        )
    });
    format!(
        "{} got {:.2} calls a second against its usual {:.2}{}.",
        wait.model,
        wait.demand.calls.now,
        wait.demand.calls.usual,
        busy.unwrap_or_default()
    )
}

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::Wait(wait) = evidence else { return None };
    let more = wait.more_replicas().filter(|_| wait.utilisation() >= Some(UNDERSIZED_UTIL))?;
    Some(Finding {
        everyday: wait.is_short(),
        ..wait.finding(Reason::Undersized, Confidence::Medium, load(wait), format!("Add {more}."))
    })
}

pub fn judge_chance(evidence: Evidence) -> Option<Finding> {
    let Evidence::Wait(wait) = evidence else { return None };
    let next_step = format!(
        "{} has room on average. Send each call to its least busy replica, or smooth the bursts of its callers.",
        wait.model
    );
    Some(Finding {
        everyday: wait.is_short(),
        ..Finding::without_reason(
            Cause::Saturation,
            format!("{} {}", wait.symptom(), load(wait)),
            next_step,
        )
    })
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn a_pool_is_too_small_from_seven_tenths_of_its_capacity() {
        assert_eq!(
            [1.42, 1.43].map(|capacity| rule_of(Wait { capacity, ..long_wait() })),
            ["undersized", "chance_queue"]
        );
    }

    #[test]
    fn a_short_queue_is_everyday_variation_and_a_long_one_is_not() {
        assert_eq!(
            [1199.0, 1200.0]
                .map(|wait_ms| judge(Evidence::Wait(&Wait { wait_ms, ..long_wait() })).everyday),
            [true, false]
        );
    }
}
