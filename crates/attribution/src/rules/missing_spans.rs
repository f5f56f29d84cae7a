//! What is left over is unknown. Time that a missing span would have covered proves nothing, and nor
//! does a free replica whose other calls may be missing.

use gpublame_telemetry::text::{millis, percent};
use gpublame_trace::Name;

use super::Evidence;
use crate::finding::{Cause, Confidence, Finding};

const KEEP_ALL_SPANS: &str = "Look for a process that exports nothing, and for a full export queue (raise OTEL_BSP_MAX_QUEUE_SIZE). `gpublame doctor` says which stages lack spans.";

/// Why the traces of a pool do not show all of its calls.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Lack {
    /// This share of the calls around had no server span.
    ServerSpans(f64),
    /// The GPUs did far more work than traces show, and no sampling is stated.
    Traces,
}

/// A finding that was drawn from incomplete traces.
#[derive(Debug, Clone)]
pub struct Incomplete<'a> {
    pub stage: &'a Name,
    pub lack: Lack,
    pub finding: &'a Finding,
}

/// A span's self time grew in a trace that has lost spans, which may have covered that time.
pub fn judge_self_time(evidence: Evidence) -> Option<Finding> {
    let Evidence::SlowSpan(span) = evidence else { return None };
    span.may_lack_children.then(|| {
        let evidence = format!(
            "No span covers {} of `{}` in {}, against the usual {}, and spans of this trace are missing.",
            millis(span.self_ms),
            span.operation.name,
            span.operation.service,
            millis(span.usual.ms)
        );
        Finding { everyday: span.is_everyday(), ..Finding::unknown(evidence, KEEP_ALL_SPANS.into()) }
    })
}

/// What a GPU reports of itself holds whichever calls are missing. All else
/// rests on seeing every call.
pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::Incomplete(&Incomplete { stage, lack, finding }) = evidence else { return None };
    if finding.cause.is_reported_by_the_gpu() {
        return None;
    }
    let (missing, next_step) = match lack {
        Lack::ServerSpans(share) => (
            format!("{} of the calls in {stage} had no server span then", percent(share)),
            KEEP_ALL_SPANS,
        ),
        Lack::Traces => (
            "traces account for little of the GPUs' work".into(),
            "If traces are sampled, give --sample-rate, or send gpublame its copy before the sampler.",
        ),
    };
    let evidence =
        format!("{} But {missing}, so what else it served is not known.", finding.evidence);
    let unknown = Finding::unknown(evidence, next_step.into());
    // The calls that are missing can only add to a load that is too high.
    let is_a_lead = finding.cause == Cause::Saturation && finding.reason.is_some();
    let (cause, reason) =
        if is_a_lead { (finding.cause, finding.reason) } else { (unknown.cause, None) };
    Some(Finding {
        cause,
        reason,
        confidence: Confidence::Low,
        evidence: unknown.evidence,
        next_step: unknown.next_step,
        ..finding.clone()
    })
}
