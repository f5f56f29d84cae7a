//! Calls became so sparse that the GPU lowered its clock between them, and each met it half asleep.

use gpublame_telemetry::text::millis;

use super::{Evidence, Verdict, on_a_gpu, throttling};
use crate::finding::{Confidence, Finding, Reason};
use crate::thresholds::*;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let (work, gpu) = on_a_gpu(evidence)?;
    let (during, label) = (&gpu.during, &gpu.label);
    let (usual, lowest) =
        (gpu.usual.clock_mhz.or(gpu.usual.peers_clock_mhz)?, during.lowest_clock_mhz?);
    let clock = during.effective_clock_mhz.unwrap_or(lowest);
    let is_sparse = work.idle_ms >= IDLE_GAP_MS
        && work.usual_idle_ms.is_none_or(|usual| work.idle_ms >= IDLE_GAP_ROSE * usual);
    let has_sunk = clock <= CLOCK_FELL * usual
        && lowest < CLOCK_FELL_FAR * usual
        && (during.clock_mhz.is_none() || lowest < clock);
    let has_a_reason = [during.thermal_share, during.power_share, during.clocks_set_share]
        .iter()
        .any(|share| *share > Some(0.0));
    let is_free =
        !has_a_reason && during.temp_c < Some(COOL_C) && throttling::limit_reached(gpu).is_none();
    let verdict = Verdict {
        reason: Some(Reason::IdleClocks),
        confidence: if during.clock_mhz.is_some() { Confidence::Medium } else { Confidence::Low },
        clause: format!(
            "{label} had been idle for {} before each call, and its clock had sunk from {usual:.0} to as low as {lowest:.0} MHz",
            millis(work.idle_ms)
        ),
        next_step: format!(
            "Keep {label} awake: lock its clocks with `nvidia-smi -lgc {usual:.0}`, or run fewer replicas while traffic is thin."
        ),
    };
    (is_sparse && has_sunk && is_free).then(|| verdict.of(work))
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    fn rule(idle_ms: f64, usual_idle_ms: f64, power_share: f64) -> &'static str {
        let work = slow_work(|gpu| {
            set_clock(gpu, 400.0);
            (gpu.during.lowest_clock_mhz, gpu.during.temp_c, gpu.during.power_share) =
                (Some(210.0), Some(40.0), Some(power_share));
        });
        outcome_of(SlowWork { idle_ms, usual_idle_ms: Some(usual_idle_ms), ..work }).0
    }

    #[test]
    fn calls_were_far_apart_and_further_than_before_and_the_gpu_gave_no_other_reason() {
        assert_eq!(
            [rule(1000.0, 500.0, 0.0), rule(999.0, 100.0, 0.0)],
            ["idle_clocks", "throttling"]
        );
        assert_eq!([rule(1000.0, 501.0, 0.0), rule(9000.0, 100.0, 1.0)], ["throttling"; 2]);
    }

    #[test]
    fn example() {
        let work = slow_work(|gpu| {
            set_clock(gpu, 400.0);
            (gpu.during.lowest_clock_mhz, gpu.during.temp_c) = (Some(210.0), Some(40.0));
        });
        snapshot(
            Reason::IdleClocks,
            Evidence::SlowWork(&SlowWork { idle_ms: 9000.0, usual_idle_ms: Some(100.0), ..work }),
        );
    }
}
