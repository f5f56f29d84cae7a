//! One call was slow among calls that were not. No GPU fault is that short.

use gpublame_telemetry::text::millis;

use super::Evidence;
use crate::finding::Finding;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::LoneCall { took_ms, usual_ms, .. } = evidence else { return None };
    let evidence = format!(
        "This call worked for {} against the usual {}, and the calls around it were not slow together.",
        millis(took_ms),
        millis(usual_ms)
    );
    let next_step = "Its input may have been large. Keep an attribute that tells inputs apart, and compare with --by.";
    Some(Finding { everyday: true, ..Finding::unknown(evidence, next_step.into()) })
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn however_slow_it_is_everyday_variation_of_unknown_cause() {
        let finding = judge(Evidence::LoneCall { took_ms: 30_000.0, usual_ms: 300.0, gpu: None });
        assert_eq!((finding.cause, finding.everyday), (Cause::Unknown, true));
    }
}
