//! A call waited while its replica had no traced work, so more replicas may not have helped.

use gpublame_telemetry::text::millis;

use super::Evidence;
use crate::finding::Finding;
use crate::thresholds::UNUSED_UTIL;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::Wait(wait) = evidence else { return None };
    // A sampler hides the calls that were ahead, unless the GPU shows that there were none.
    let may_be_hidden = wait.is_sampled && wait.util.is_none_or(|util| util >= UNUSED_UTIL);
    (!wait.is_accounted_for() && !may_be_hidden).then(|| {
        let process = &wait.process;
        Finding::unknown(
            format!("The call waited {} at {process}, and no traced work there accounts for it.", millis(wait.wait_ms)),
            format!("If traces are sampled, give --sample-rate. Otherwise look for a pause in {process}, or for calls that it does not trace."),
        )
    })
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    fn rule(traced_share: f64, is_sampled: bool, util: f64) -> &'static str {
        outcome(Evidence::Wait(&Wait { traced_share, is_sampled, util: Some(util), ..long_wait() }))
            .0
    }

    #[test]
    fn traced_work_must_fill_most_of_a_wait() {
        assert_eq!(
            [rule(0.6, false, 0.5), rule(0.59, false, 0.5)],
            ["chance_queue", "unaccounted_wait"]
        );
    }

    #[test]
    fn under_sampling_only_an_unused_gpu_shows_that_nothing_was_ahead() {
        assert_eq!(
            [rule(0.0, true, 0.1), rule(0.0, true, 0.09)],
            ["chance_queue", "unaccounted_wait"]
        );
    }
}
