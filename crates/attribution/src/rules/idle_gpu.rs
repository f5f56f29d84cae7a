//! Slow GPU work keeps a GPU as busy as ever for each second of it. Where the GPU sat idle, the time
//! went to the host, though no span says so.

use super::{Evidence, Verdict, host_work, on_a_gpu, whole_percent};
use crate::finding::{Confidence, Finding, Reason};
use crate::thresholds::*;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let (work, gpu) = on_a_gpu(evidence).filter(|(work, _)| work.shows_utilisation())?;
    let (now, usual, util) = (gpu.during.fit()?, gpu.usual.fit?, gpu.during.util?);
    let (level, usual_level) = match work.is_sampled || gpu.is_mostly_untraced {
        true => (now.during_calls, usual.during_calls),
        false => (now.overall, usual.overall),
    };
    let gpus_share_of_excess = (work.ratio * level / usual_level - 1.0) / (work.ratio - 1.0);
    let has_support = now.support.min(usual.support).round() >= MIN_UTIL_SAMPLES as f64;
    let is_idle = usual_level >= ACTIVE_UTIL
        && now.during_calls.max(util) < IDLE_UTIL
        && gpus_share_of_excess < IDLE_GPU_SHARE;
    let is_sure =
        now.support >= SURE_UTIL_SAMPLES as f64 && gpus_share_of_excess < IDLE_GPU_SHARE / 2.0;
    let (at_most, next_step) = host_work::advice(work);
    let verdict = Verdict {
        reason: Some(Reason::HostWork),
        confidence: Confidence::high_if(is_sure).min(at_most),
        clause: format!(
            "{} was only {} busy meanwhile, so the time went to the host",
            gpu.label,
            whole_percent(util)
        ),
        next_step,
    };
    (has_support && is_idle).then(|| verdict.of(work))
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    /// At twice the usual time, a level of 0.5 means that the GPU did none of the extra work.
    fn at(level: f64, util: f64, support: f64) -> (&'static str, Cause, Confidence) {
        let work = slow_work(|gpu| {
            (gpu.during.util_per_traced, gpu.during.util_during_calls) = (Some(level), Some(0.5));
            (gpu.during.util, gpu.during.traced_samples) = (Some(util), support);
        });
        outcome_of(SlowWork { slow_siblings: 1, ..work })
    }

    #[test]
    fn the_gpu_must_have_done_little_of_the_extra_work() {
        let [sure, likely] =
            [High, Medium].map(|confidence| ("idle_gpu", Cause::NotGpu, confidence));
        assert_eq!(
            [0.64, 0.66, 0.79, 0.81].map(|level| at(level, 0.4, 40.0)),
            [sure, likely, likely, UNEXPLAINED]
        );
        assert_eq!(
            [10.0, 9.9, 2.5, 2.4].map(|support| at(0.5, 0.4, support)),
            [sure, likely, likely, UNEXPLAINED]
        );
        assert_eq!([at(0.5, 0.79, 40.0), at(0.5, 0.8, 40.0)], [sure, UNEXPLAINED]);
    }
}
