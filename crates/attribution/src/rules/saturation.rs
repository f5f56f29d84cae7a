//! Replicas worked at their usual speed, and more traced work came than they could serve.

use gpublame_telemetry::text::{list, millis};

use super::{Evidence, Rate, Wait};
use crate::finding::{Cause, Confidence, Finding};
use crate::thresholds::{LONG_QUEUE, SURGE_DEVIATIONS, TRAFFIC_ROSE};

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::Wait(wait) = evidence else { return None };
    let has_risen = |Rate { now, usual }| {
        now >= TRAFFIC_ROSE * usual
            && (now - usual) * wait.counted_s >= SURGE_DEVIATIONS * (usual * wait.counted_s).sqrt()
    };
    // Calls that come at random form short queues at any load.
    let everyday = !has_risen(wait.model_rate)
        && !has_risen(wait.replica_rate)
        && wait.missing_replicas.is_empty()
        && wait.wait_ms < LONG_QUEUE * wait.usual_work_ms;
    let (evidence, next_step) = words(wait);
    let confidence = Confidence::high_if(wait.is_accounted_for() && !everyday);
    Some(Finding { everyday, ..Finding::new(Cause::Saturation, confidence, evidence, next_step) })
}

fn words(wait: &Wait) -> (String, String) {
    let Wait {
        model, process, model_rate: Rate { now, usual }, missing_replicas, co_tenants, ..
    } = wait;
    let usual_work = millis(wait.usual_work_ms);
    let symptom = match wait.is_mostly_waiting() {
        true => format!(
            "The call waited {} at {process}, which worked at its usual speed of {usual_work} a call.",
            millis(wait.wait_ms)
        ),
        false => format!(
            "The call took {} against its usual {usual_work} at {process}, because it ran together with other traced calls.",
            millis(wait.work_ms)
        ),
    };
    let (rest, next_step) = match missing_replicas.first() {
        Some(first) => (
            format!(", and {} took none", list(&missing_replicas[..missing_replicas.len().min(3)])),
            format!(
                "Find out why {first} stopped serving, and keep one replica of {model} to spare."
            ),
        ),
        None if !co_tenants.is_empty() => (
            format!(", and shares the GPU with {}", list(co_tenants)),
            format!("Add replicas of {model}, or give it a GPU of its own."),
        ),
        None => (
            String::new(),
            format!(
                "Add replicas of {model}, scale it on the length of its queue, or smooth the bursts of its callers."
            ),
        ),
    };
    (
        format!(
            "{symptom} {model} got {now:.2} calls a second against its usual {usual:.2}{rest}."
        ),
        next_step,
    )
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    fn is_a_fault(wait: Wait) -> bool {
        let finding = judge(Evidence::Wait(&wait));
        assert_eq!(
            (finding.cause, finding.confidence == High),
            (Cause::Saturation, !finding.everyday)
        );
        !finding.everyday
    }

    #[test]
    fn traffic_must_rise_by_a_quarter_and_by_more_than_chance() {
        let at = |now, counted_s| {
            is_a_fault(Wait { model_rate: Rate { now, usual: 2.0 }, counted_s, ..wait() })
        };
        assert_eq!(
            [at(2.5, 600.0), at(2.49, 600.0), at(2.5, 72.0), at(2.5, 71.0)],
            [true, false, true, false]
        );
    }

    #[test]
    fn a_long_queue_or_a_missing_replica_is_a_fault_at_any_traffic() {
        assert_eq!(
            [1200.0, 1199.0].map(|wait_ms| is_a_fault(Wait { wait_ms, ..wait() })),
            [true, false]
        );
        assert!(is_a_fault(Wait { missing_replicas: vec!["ocr-1".into()], ..wait() }));
    }
}
