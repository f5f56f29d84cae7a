//! A small card meets its power limit whenever it is busy, and then drops up to a fifth of its clock.
//! That follows from its load and is no cause, so blame goes on to ask why it was busy.

use super::{Evidence, on_a_gpu, throttling};
use crate::finding::Finding;
use crate::gpu::GpuEvidence;
use crate::thresholds::*;

/// Whether the clock is only as low as it gets when the card draws all the power that it ever does when so busy.
pub(super) fn holds(gpu: &GpuEvidence) -> bool {
    let GpuEvidence { during, usual, .. } = gpu;
    let is_mild = during
        .effective_clock_mhz
        .zip(usual.clock_mhz)
        .is_some_and(|(now, usual)| now >= CLOCK_FELL_FAR * usual);
    let draws_all = during
        .peak_power_w
        .or(during.power_w)
        .zip(usual.top_power_w.into_iter().chain(usual.power_w).reduce(f64::min))
        .is_some_and(|(now, top)| now >= AT_POWER_LIMIT * top);
    let has_a_fault = [during.thermal_share, during.brake_share, during.clocks_set_share]
        .iter()
        .any(|share| *share >= Some(THROTTLED_SHARE / 2.0));
    is_mild && draws_all && !has_a_fault && !throttling::is_limit_lowered(gpu)
}

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let (work, gpu) = on_a_gpu(evidence).filter(|(_, gpu)| holds(gpu))?;
    let (clock, usual) = gpu.during.effective_clock_mhz.zip(gpu.usual.clock_mhz)?;
    (clock <= CLOCK_FELL * usual && work.ratio <= SLOW_RATIO * usual / clock).then(|| {
        let evidence = format!("{}; {} was busy enough to meet its usual power limit, and ran at {clock:.0} of {usual:.0} MHz.", work.symptom_in_words(), gpu.label);
        Finding { follows_from_load: true, ..Finding::unknown(evidence, "Look at what made it so busy.".into()) }
    })
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    fn rule(mhz: f64, watts: f64, ratio: f64) -> &'static str {
        let work = slow_work(|gpu| {
            set_clock(gpu, mhz);
            (gpu.during.power_w, gpu.usual.top_power_w) = (Some(watts), Some(100.0));
            (gpu.during.power_share, gpu.during.temp_c) = (Some(1.0), Some(85.0));
        });
        outcome_of(SlowWork { ratio, ..work }).0
    }

    #[test]
    fn the_clock_fell_mildly_at_full_power_and_explains_all_of_the_slowdown() {
        assert_eq!(
            [rule(1050.0, 100.0, 1.4), rule(1049.0, 100.0, 1.4)],
            ["usual_power_limit", "throttling"]
        );
        assert_eq!(
            [rule(1200.0, 93.0, 1.3), rule(1200.0, 92.0, 1.3)],
            ["usual_power_limit", "throttling"]
        );
        assert_eq!(
            [rule(1200.0, 100.0, 1.43), rule(1200.0, 100.0, 1.44)],
            ["usual_power_limit", UNEXPLAINED.0]
        );
    }
}
