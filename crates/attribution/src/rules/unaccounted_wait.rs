//! A call waited while its replica had no traced work, so more replicas may not have helped.

use gpublame_telemetry::text::millis;

use super::Evidence;
use crate::finding::Finding;
use crate::thresholds::UNUSED_UTIL;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let call = evidence.waited()?;
    // A sampler hides the calls that were ahead, unless the GPU shows that there were none.
    let may_be_hidden = call.is_sampled && call.util.is_none_or(|util| util >= UNUSED_UTIL);
    (!call.is_accounted_for() && !may_be_hidden).then(|| {
        let process = &call.process;
        let evidence = format!("The call waited {} at {process}, and no traced work there accounts for it.", millis(call.wait_ms));
        let next_step = format!(
            "If traces are sampled, give --sample-rate. Otherwise look for a pause in {process}, or for calls that it does not trace."
        );
        Finding { replica: Some(call.replica.clone()), ..Finding::unknown(evidence, next_step) }
    })
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn a_wait_needs_work_that_was_ahead_or_may_have_been() {
        let rule = |traced_share, is_sampled, util| {
            let call = Waited { traced_share, is_sampled, util, ..long_wait() };
            outcome(Evidence::Moved(&moved(Factor::Requests, 2.0, 6.0), Some(&call))).0
        };
        assert_eq!(
            [rule(0.6, false, None), rule(0.59, false, None)],
            ["surge", "unaccounted_wait"]
        );
        assert_eq!(
            [rule(0.1, true, Some(0.9)), rule(0.1, true, Some(0.05))],
            ["surge", "unaccounted_wait"]
        );
    }
}
