//! A span outside all model calls spent more time by itself than usual.

use gpublame_telemetry::text::{counted, millis};

use super::{Evidence, SlowSpan};
use crate::finding::{Cause, Confidence, Finding, Reason};
use crate::thresholds::{EVERYDAY_DEVIATIONS, EVERYDAY_RATIO, MIN_HISTORY};

impl SlowSpan {
    pub fn is_everyday(&self) -> bool {
        !self.has_lasted
            && self.self_ms
                <= self.usual.ms
                    * (EVERYDAY_DEVIATIONS * self.usual.spread).exp().min(EVERYDAY_RATIO)
    }
}

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::SlowSpan(span) = evidence else { return None };
    let name = format!("`{}` in {}", span.operation.name, span.operation.service);
    let evidence = format!(
        "{name} took {} of its own against its usual {}.",
        millis(span.self_ms),
        millis(span.usual.ms)
    );
    Some(finding(
        span,
        Some(if span.is_in_the_caller { Reason::Caller } else { Reason::Dependency }),
        evidence,
        format!("Look into {name}, and whatever it waits for; more GPUs will not help."),
    ))
}

pub(super) fn finding(
    span: &SlowSpan,
    reason: Option<Reason>,
    evidence: String,
    next_step: String,
) -> Finding {
    let everyday = span.is_everyday();
    if span.may_hide_a_model {
        let evidence =
            format!("{evidence} No span says whether a model ran there, or on which GPU.");
        let next_step =
            "Run `gpublame doctor`, which says what to add to the spans or to the config.";
        return Finding { everyday, ..Finding::unknown(evidence, next_step.into()) };
    }
    // The self time of a span that has children may be a wait for something that no span shows.
    let is_sure = span.is_leaf
        && (span.has_lasted || span.self_ms >= 1.5 * span.usual.ms)
        && span.usual.count >= MIN_HISTORY
        && span.has_models;
    let finding = match reason.filter(|_| !everyday) {
        Some(reason) => Finding::new(reason, Confidence::high_if(is_sure), evidence, next_step),
        None => Finding::without_reason(Cause::NotGpu, evidence, next_step),
    };
    if span.spare_gpus == 0 {
        return Finding { everyday, ..finding };
    }
    let evidence = format!(
        "{} Its server sends no spans, and may run a model: no traced replica uses {}.",
        finding.evidence,
        counted(span.spare_gpus, "GPU")
    );
    let next_step =
        format!("Look into what answers `{}`, and let it send spans.", span.operation.name);
    Finding { everyday, confidence: Confidence::Low, evidence, next_step, ..finding }
}

#[cfg(test)]
mod tests {
    use crate::history::Level;
    use crate::rules::examples::*;
    use gpublame_trace::Operation;

    fn span(self_ms: f64, spread: f64, count: usize) -> SlowSpan {
        let operation = Operation { service: "gateway".into(), name: "POST vendor/screen".into() };
        let usual = Level { ms: 100.0, spread, count };
        SlowSpan {
            operation,
            self_ms,
            usual,
            has_lasted: false,
            role: Default::default(),
            may_lack_children: false,
            spare_gpus: 0,
            is_leaf: true,
            has_models: true,
            may_hide_a_model: false,
            is_in_the_caller: false,
            leads_to_a_model: false,
            is_sampled: false,
            hop: None,
        }
    }

    #[test]
    fn everyday_variation_follows_the_spread_up_to_three_times_the_usual() {
        let times = [(164.0, 0.2), (166.0, 0.2), (300.0, 2.0), (301.0, 2.0)];
        assert_eq!(
            times.map(|(ms, spread)| span(ms, spread, 99).is_everyday()),
            [true, false, true, false]
        );
    }

    #[test]
    fn it_is_sure_of_a_leaf_with_a_history_that_grew_by_half() {
        let confidence = |span: SlowSpan| outcome(Evidence::SlowSpan(&span)).2;
        assert_eq!(confidence(span(150.0, 0.0, 10)), High);
        let others = [
            span(149.0, 0.0, 10),
            span(150.0, 0.0, 9),
            SlowSpan { is_leaf: false, ..span(900.0, 0.0, 99) },
        ];
        assert_eq!(others.map(confidence), [Medium; 3]);
        assert_eq!(confidence(SlowSpan { may_hide_a_model: true, ..span(900.0, 0.0, 99) }), Low);
    }

    #[test]
    fn examples() {
        snapshot(Reason::Dependency, Evidence::SlowSpan(&span(5000.0, 0.1, 99)));
        let operation = Operation { service: "gateway".into(), name: "POST /verify".into() };
        let own =
            SlowSpan { operation, is_in_the_caller: true, is_leaf: false, ..span(5000.0, 0.1, 99) };
        snapshot(Reason::Caller, Evidence::SlowSpan(&own));
        let hop = Hop {
            caller: "gateway".into(),
            callee: "ocr".into(),
            callee_process: "ocr-0".into(),
            between_them: Some(0.9),
            ..Default::default()
        };
        let operation = Operation { service: "gateway".into(), name: "POST ocr/read".into() };
        let slow_hop = SlowSpan {
            operation,
            hop: Some(hop),
            is_leaf: false,
            leads_to_a_model: true,
            ..span(5000.0, 0.1, 99)
        };
        snapshot(Reason::Network, Evidence::SlowSpan(&slow_hop));
    }
}
