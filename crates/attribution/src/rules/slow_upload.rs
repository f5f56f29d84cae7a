//! The gateway waited for the body of the request. That is the client's time, and no work of ours.

use gpublame_telemetry::text::millis;
use gpublame_trace::SpanRole;

use super::Evidence;
use crate::finding::{Confidence, Finding, Reason};

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::SlowSpan(span) = evidence else { return None };
    (span.role == SpanRole::Upload).then(|| {
        let evidence = format!(
            "The request's body took {} to reach {}, against the usual {}.",
            millis(span.self_ms),
            span.operation.service,
            millis(span.usual.ms)
        );
        let next_step = "The upload was large, or the client's network slow. Shrink pictures in the app, or upload them ahead of the request; more GPUs will not help.";
        // A gateway that is short of CPU reads slowly too.
        let finding = Finding::new(Reason::Upload, Confidence::Medium, evidence, next_step.into());
        Finding { everyday: span.is_everyday(), ..finding }
    })
}

#[cfg(test)]
mod tests {
    use gpublame_trace::{Operation, SpanRole};

    use crate::history::Level;
    use crate::rules::examples::*;

    #[test]
    fn a_slow_body_is_the_clients_time() {
        let span = SlowSpan {
            operation: Operation {
                service: "gateway".into(),
                name: "POST /verify http receive".into(),
            },
            self_ms: 6200.0,
            usual: Level { ms: 140.0, spread: 0.4, count: 900 },
            has_lasted: false,
            role: SpanRole::Upload,
            may_lack_children: false,
            spare_gpus: 0,
            is_leaf: true,
            has_models: true,
            may_hide_a_model: false,
            is_in_the_caller: true,
            leads_to_a_model: false,
            is_sampled: false,
            hop: None,
        };
        snapshot(Reason::Upload, Evidence::SlowSpan(&span));
    }
}
