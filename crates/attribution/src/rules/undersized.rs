//! Nothing moved. Either the pool is too small for its everyday load, or calls came together by chance.

use gpublame_telemetry::text::counted;

use super::{Evidence, Wait, more_replicas, whole_percent};
use crate::finding::{Confidence, Finding, Reason};
use crate::thresholds::UNDERSIZED_UTIL;

fn load(wait: &Wait) -> String {
    let Some(demand) = wait.call.demand else { return String::new() };
    let busy = wait.utilisation.map(|util| {
        format!(
            ", which kept its {} {} busy",
            counted(wait.replicas, "replica"),
            whole_percent(util)
        )
    });
    format!(
        " {} got {:.2} calls a second against its usual {:.2}{}.",
        wait.call.model,
        demand.calls.now,
        demand.calls.usual,
        busy.unwrap_or_default()
    )
}

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::Wait(wait @ Wait { call, .. }) = evidence else { return None };
    let more = more_replicas(&call.model, wait.replicas, wait.replicas_needed);
    let is_full = wait.utilisation >= Some(UNDERSIZED_UTIL) && more.is_some();
    let (why, everyday) = match wait.backlog {
        Some([before, after]) => (
            format!(
                " The calls in flight at {} only grew, from {before:.0} to {after:.0}.",
                call.model
            ),
            false,
        ),
        None if is_full => (load(wait), call.is_short()),
        None => return None,
    };
    let next_step = match more {
        Some(more) => format!("Add {more}."),
        None => format!(
            "{} gets more calls than it can serve. Give it more replicas, or limit its traffic.",
            call.model
        ),
    };
    Some(Finding {
        everyday,
        ..Finding::new(Reason::Undersized, Confidence::Medium, call.symptom() + &why, next_step)
    })
}

pub fn judge_chance(evidence: Evidence) -> Option<Finding> {
    let Evidence::Wait(wait @ Wait { call, .. }) = evidence else { return None };
    let next_step = format!(
        "Nothing changed at {}, and it has room on average. Send each call to its least busy replica, or smooth the bursts of its callers.",
        call.model
    );
    Some(Finding { everyday: true, ..Finding::unknown(call.symptom() + &load(wait), next_step) })
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn example() {
        let wait = Wait { utilisation: Some(0.9), replicas_needed: Some(3), ..unmoved() };
        snapshot(Reason::Undersized, Evidence::Wait(&wait));
    }

    #[test]
    fn a_queue_in_a_pool_with_room_is_everyday_variation() {
        let finding = judge(Evidence::Wait(&unmoved()));
        assert_eq!((finding.cause, finding.everyday), (Cause::Unknown, true));
    }

    #[test]
    fn a_backlog_that_only_grows_is_an_overload() {
        let finding = judge(Evidence::Wait(&Wait {
            backlog: Some([4.0, 90.0]),
            utilisation: None,
            ..unmoved()
        }));
        assert_eq!((finding.cause, finding.everyday), (Cause::Saturation, false));
    }
}
