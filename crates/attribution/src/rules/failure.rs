//! A try failed, or its spans were lost. Only full GPU memory at that moment says why.

use gpublame_telemetry::text::millis;

use super::{Evidence, Failure, FailureKind, out_of_memory};
use crate::finding::{Cause, Confidence, Finding, Reason};

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::Failure(Failure {
        kind,
        took_ms,
        name,
        stage,
        may_hide_a_model,
        is_in_the_caller,
    }) = evidence
    else {
        return None;
    };
    let (took, read_the_logs) =
        (millis(*took_ms), format!("Read the logs of {stage} for why it failed."));
    let (evidence, next_step) = match kind {
        FailureKind::Call(gpu) => {
            let symptom = format!("A call to {name} failed after {took}.");
            return Some(match gpu.as_deref().and_then(out_of_memory::full_memory) {
                Some(full) => Finding { confidence: Confidence::Medium, ..full.after(&format!("{symptom} Then ")) },
                None => Finding::unknown(symptom, format!("Read the log of {name} for why it failed.")),
            });
        }
        FailureKind::Refused => {
            let evidence = format!("{name} was refused for load after {took}.");
            let next_step = format!("{stage} sheds load. Give it more replicas or a longer queue, or check its rate limit.");
            return Some(Finding::without_reason(Cause::Saturation, evidence, next_step));
        }
        FailureKind::ChildrenLost { usual_ms } => (
            format!("{name} took {took} against its usual {}, and the spans beneath it never came.", millis(*usual_ms)),
            "Find out why spans are lost: a worker that was killed or never reached, or an exporter whose queue was full.".into(),
        ),
        FailureKind::Error => (format!("{name} failed after {took}, and no span beneath it did."), read_the_logs),
        FailureKind::NeverArrived => (format!("{name} failed after {took}, and no span of {stage} shows that it arrived."), read_the_logs),
        FailureKind::Backoff => (format!("{name} was sent again after a try that failed, and was taken {took} later."), read_the_logs),
        FailureKind::Retried { cost_ms } => {
            (format!("{name} failed after {took} and was tried again, which cost {} in all.", millis(*cost_ms)), read_the_logs)
        }
    };
    let reason = if *is_in_the_caller { Reason::Caller } else { Reason::Dependency };
    Some(if *may_hide_a_model {
        Finding::unknown(evidence, next_step)
    } else if matches!(kind, FailureKind::ChildrenLost { .. }) {
        // The time went to whatever the missing spans would have shown.
        Finding::new(reason, Confidence::Low, evidence, next_step)
    } else {
        Finding::new(reason, Confidence::Medium, evidence, next_step)
    })
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    fn of(kind: FailureKind, may_hide_a_model: bool) -> (Cause, Confidence) {
        let failure = Failure {
            kind,
            took_ms: 3000.0,
            name: "ocr-0".into(),
            stage: "ocr".into(),
            may_hide_a_model,
            is_in_the_caller: false,
        };
        let (_, cause, confidence) = outcome(Evidence::Failure(&failure));
        (cause, confidence)
    }

    #[test]
    fn a_call_that_fails_as_memory_runs_out_is_put_down_to_that() {
        let at = |share| {
            let mut gpu = healthy_gpu();
            gpu.during.vram_share = Some(share);
            of(FailureKind::Call(Some(gpu.into())), true)
        };
        assert_eq!([at(0.97), at(0.96)], [(Cause::VramPressure, Medium), (Cause::Unknown, Low)]);
    }

    #[test]
    fn another_failure_is_outside_the_gpu_only_where_no_model_can_hide() {
        assert_eq!(
            [false, true].map(|may_hide| of(FailureKind::NeverArrived, may_hide)),
            [(Cause::NotGpu, Medium), (Cause::Unknown, Low)]
        );
    }
}
