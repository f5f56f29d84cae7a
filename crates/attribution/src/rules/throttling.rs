//! The GPU's clock fell by enough to explain the slowdown, for heat or for power.

use super::{Evidence, SlowWork, Verdict, unexplained, usual_power_limit};
use crate::finding::{Cause, Confidence, Finding, Reason};
use crate::gpu::GpuEvidence;
use crate::slowdowns::Symptom;
use crate::thresholds::*;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    judge_without_reason(evidence).filter(|finding| finding.cause != Cause::Unknown)
}

/// Also takes a fall for which nothing says why. Its cause is unknown.
pub fn judge_without_reason(evidence: Evidence) -> Option<Finding> {
    // A GPU that was throttled just as a release came makes that look slower.
    let Evidence::SlowWork(work @ SlowWork { symptom: Symptom::Gpu | Symptom::Version, .. }) =
        evidence
    else {
        return None;
    };
    let gpu = work.gpu().filter(|gpu| !usual_power_limit::holds(gpu))?;
    let (clause, clocks) = fall(work, gpu)?;
    Some(with_clocks(heat_or_power(gpu, clause, clocks.is_some()).of(work), clocks))
}

/// Gives a finding the clock and the usual clock that its sentence names.
pub(super) fn with_clocks(mut finding: Finding, clocks: Option<[f64; 2]>) -> Finding {
    finding.measurements.clock_mhz = clocks.map(|[now, _]| now);
    finding.measurements.usual_clock_mhz = clocks.map(|[_, usual]| usual);
    finding
}

/// Says how the fall shows, with the clock and the usual clock if it shows in those.
fn fall(work: &SlowWork, gpu: &GpuEvidence) -> Option<(String, Option<[f64; 2]>)> {
    let GpuEvidence { label, during, usual, .. } = gpu;
    // A baseline that was learnt from throttled samples is none, and what the card says of itself outranks it.
    let best = gpu.best.clock_mhz.filter(|_| says_it_is_held_back(gpu));
    let usual_clock = usual.clock_mhz.or(usual.peers_clock_mhz).or(during.max_clock_mhz);
    let usual_clock = usual_clock.into_iter().chain(best).reduce(f64::max);
    if let Some((clock, usual)) = during.clock_mhz.zip(usual_clock) {
        let effective = during.effective_clock_mhz?;
        let fell = effective <= CLOCK_FELL * usual
            && (usual / effective).ln() >= CLOCK_EXPLAINS * work.ratio.ln();
        let clock = if clock <= CLOCK_FELL * usual { clock } else { effective };
        return fell.then(|| {
            (
                format!("the clock of {label} fell from {usual:.0} to {clock:.0} MHz"),
                Some([clock, usual]),
            )
        });
    }
    if let Some((watts, usual)) =
        during.peak_power_w.zip(usual.power_w).filter(|(watts, usual)| *watts < POWER_FELL * usual)
    {
        return Some((
            format!("{label} was as busy as ever and drew {watts:.0} W instead of {usual:.0}"),
            None,
        ));
    }
    if let Some(clause) = limit_holds_it_back(gpu) {
        return Some((clause, None));
    }
    let is_new = |now: Option<f64>, usual: f64| now >= Some(THROTTLED_SHARE.max(2.0 * usual));
    let is_lowered = is_limit_lowered(gpu);
    (is_new(during.thermal_share, usual.thermal_share)
        || (is_lowered && is_new(during.power_share, usual.power_share)))
    .then(|| (format!("{label} lowered its clock"), None))
}

pub(super) fn is_limit_lowered(GpuEvidence { during, best, .. }: &GpuEvidence) -> bool {
    during.power_limit_w.zip(best.power_limit_w).is_some_and(|(now, best)| now < CLOCK_FELL * best)
}

pub(super) fn reports_heat(gpu: &GpuEvidence) -> bool {
    gpu.during.thermal_share >= Some(THROTTLED_SHARE)
}

/// Whether it reports heat or a lowered limit. A plain power cap is usual for many cards.
fn says_it_is_held_back(gpu: &GpuEvidence) -> bool {
    reports_heat(gpu) || is_limit_lowered(gpu)
}

/// Says so if its limit was lowered, and it either drew all of that or could no longer draw what it used to.
pub(super) fn limit_holds_it_back(gpu: &GpuEvidence) -> Option<String> {
    let GpuEvidence { label, during, best, .. } = gpu;
    let (watts, limit, best_limit) = (during.power_w?, during.power_limit_w?, best.power_limit_w?);
    // A sample may be a mean over time that was partly idle, and so stay somewhat below the limit that it met.
    let is_near = watts >= NEAR_POWER_LIMIT * limit
        && best.power_w.is_some_and(|best| watts < POWER_FELL * best);
    (is_limit_lowered(gpu) && (limit_reached(gpu).is_some() || is_near)).then(|| {
        format!("{label} drew {watts:.0} W under a power limit that was lowered from {best_limit:.0} to {limit:.0} W")
    })
}

/// The power limit, if the GPU drew all that it allows.
pub(super) fn limit_reached(GpuEvidence { during, .. }: &GpuEvidence) -> Option<f64> {
    during.power_limit_w.filter(|limit| during.power_w >= Some(AT_POWER_LIMIT * limit))
}

/// The GPU's own throttle reasons decide. Without them, its power limit and its temperature do.
pub(super) fn heat_or_power(gpu: &GpuEvidence, clause: String, is_clock_known: bool) -> Verdict {
    let GpuEvidence { label, during, .. } = gpu;
    let (hot, capped) = (during.thermal_share, during.power_share);
    let limit = limit_reached(gpu);
    let hot_c = during.slowdown_temp_c.map_or(HOT_C, |limit| HOT_C.min(limit - SLOWDOWN_MARGIN_C));

    let clause = during.temp_c.map_or(clause.clone(), |temp| format!("{clause} at {temp:.0} °C"));
    let verdict = |reason, confidence, how: &str, next_step| Verdict {
        reason,
        confidence,
        clause: format!("{clause}, {how}"),
        next_step,
    };
    let heat = |confidence, how: &str| {
        let next_step = format!(
            "Check the fans, the airflow and the inlet temperature of {label}, and drain it until then."
        );
        verdict(Some(Reason::Heat), confidence, how, next_step)
    };
    let power = |confidence, how: &str| {
        let how = limit.map_or(how.into(), |watts| format!("{how}, with a limit of {watts:.0} W"));
        let next_step = format!(
            "Compare the power limit of {label} with its default (`nvidia-smi -q -d POWER`), and raise it with `nvidia-smi -pl`."
        );
        verdict(Some(Reason::PowerLimit), confidence, &how, next_step)
    };
    match during.temp_c {
        _ if hot >= Some(THROTTLED_SHARE)
            || (hot >= Some(THROTTLED_SHARE / 2.0) && hot >= capped) =>
        {
            heat(Confidence::High, "and it reported throttling for heat")
        }
        _ if during.brake_share >= Some(THROTTLED_SHARE) => verdict(
            Some(Reason::PowerBrake),
            Confidence::High,
            "and it reported its power brake",
            format!(
                "Check the power supplies and the cables of the server of {label}, and drain it until then."
            ),
        ),
        _ if capped >= Some(THROTTLED_SHARE) => {
            power(Confidence::high_if(is_clock_known), "and it reported its power cap")
        }
        _ if during.clocks_set_share >= Some(THROTTLED_SHARE) => verdict(
            Some(Reason::ClocksSet),
            Confidence::high_if(is_clock_known),
            "because its clocks had been set by hand",
            format!("Reset the clocks of {label} with `nvidia-smi -rac` and `-rgc`."),
        ),
        _ if limit.is_some() => power(Confidence::Medium, "drawing all the power that it may"),
        Some(temp) if temp >= hot_c => heat(Confidence::Medium, "which points to heat"),
        _ if limit_holds_it_back(gpu).is_some() => {
            power(Confidence::Medium, "which points to that limit")
        }
        Some(temp)
            if temp < COOL_C
                && hot.is_none_or(|hot| hot == 0.0)
                && (is_clock_known || capped.is_none()) =>
        {
            // Clocks that were set by hand look the same.
            let mut verdict = power(Confidence::Low, "too cool for heat to be the reason");
            verdict.next_step = format!(
                "Run `nvidia-smi -q -d POWER,PERFORMANCE` on {label}: it shows a lowered power limit, a power brake, or clocks that were set by hand."
            );
            verdict
        }
        _ => verdict(
            None,
            Confidence::Low,
            "and nothing says whether for heat or for power",
            unexplained::what_to_collect(gpu),
        ),
    }
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    const NO_REASON: (&str, Cause, Confidence) = ("low_clock", Cause::Unknown, Low);

    fn at_half_clock(change: impl FnOnce(&mut SampleStats)) -> (&'static str, Cause, Confidence) {
        outcome_of(slow_work(|gpu| {
            set_clock(gpu, 750.0);
            change(&mut gpu.during)
        }))
    }

    #[test]
    fn the_clock_must_fall_by_a_tenth_and_explain_enough_of_the_slowdown() {
        let rule =
            |mhz, ratio| outcome_of(SlowWork { ratio, ..slow_work(|gpu| set_clock(gpu, mhz)) }).0;
        assert_eq!([rule(1349.0, 1.2), rule(1351.0, 1.2)], ["low_clock", UNEXPLAINED.0]);
        assert_eq!([rule(1130.0, 2.0), rule(1145.0, 2.0)], ["low_clock", UNEXPLAINED.0]);
    }

    #[test]
    fn heat_at_the_full_clock_is_no_cause() {
        let hot = |gpu: &mut GpuEvidence| {
            (gpu.during.temp_c, gpu.during.thermal_share) = (Some(90.0), Some(1.0))
        };
        assert_eq!(outcome_of(slow_work(hot)), UNEXPLAINED);
    }

    #[test]
    fn the_reason_that_holds_for_most_of_the_time_decides() {
        let shares = |hot, capped| {
            at_half_clock(|now| (now.thermal_share, now.power_share) = (Some(hot), Some(capped)))
        };
        let (heat, power) =
            (("throttling", Cause::ThermalThrottle, High), ("throttling", Cause::PowerCap, High));
        assert_eq!(
            [shares(0.5, 1.0), shares(0.49, 0.5), shares(0.0, 0.49)],
            [heat, power, NO_REASON]
        );
        assert_eq!([shares(0.25, 0.1), shares(0.24, 0.1)], [heat, NO_REASON]);
    }

    #[test]
    fn without_reasons_the_temperature_and_the_limit_decide_with_less_confidence() {
        let (heat, power) = (
            ("throttling", Cause::ThermalThrottle, Medium),
            ("throttling", Cause::PowerCap, Medium),
        );
        let at = |temp, slowdown| {
            at_half_clock(|now| (now.temp_c, now.slowdown_temp_c) = (Some(temp), slowdown))
        };
        assert_eq!(
            [83.0, 82.9, 78.0, 77.9].map(|temp| at(temp, None)),
            [heat, NO_REASON, NO_REASON, ("throttling", Cause::PowerCap, Low)]
        );
        assert_eq!([at(80.0, Some(85.0)), at(80.0, Some(85.1))], [heat, NO_REASON]);
        let limit = |watts| at_half_clock(|now| now.power_limit_w = Some(watts));
        assert_eq!([limit(129.0), limit(130.0)], [power, NO_REASON]);
    }

    #[test]
    fn clocks_that_were_set_by_hand_are_no_power_cap() {
        assert_eq!(
            at_half_clock(|now| (now.temp_c, now.clocks_set_share) = (Some(60.0), Some(0.5))),
            ("throttling", Cause::LowClock, High)
        );
    }

    #[test]
    fn the_power_brake_is_told_from_the_power_limit() {
        let reason = |brake| {
            let work = slow_work(|gpu| {
                set_clock(gpu, 750.0);
                (gpu.during.power_share, gpu.during.brake_share) = (Some(1.0), Some(brake));
            });
            judge(Evidence::SlowWork(&work)).reason
        };
        assert_eq!(
            [reason(0.5), reason(0.49)],
            [Some(Reason::PowerBrake), Some(Reason::PowerLimit)]
        );
    }

    #[test]
    fn a_card_that_reports_heat_is_held_against_its_best_clock_and_not_a_throttled_baseline() {
        let at = |hot| {
            outcome_of(slow_work(|gpu| {
                set_clock(gpu, 700.0);
                (gpu.usual.clock_mhz, gpu.best.clock_mhz) = (Some(750.0), Some(1500.0));
                gpu.during.thermal_share = Some(hot);
            }))
        };
        assert_eq!(
            [at(0.5), at(0.49)],
            [("throttling", Cause::ThermalThrottle, High), UNEXPLAINED]
        );
    }

    #[test]
    fn with_watts_alone_a_lowered_limit_counts_where_the_card_comes_near_it() {
        let at = |watts, limit| {
            outcome_of(slow_work(|gpu| {
                gpu.during = SampleStats {
                    samples: 60,
                    power_w: Some(watts),
                    power_limit_w: Some(limit),
                    ..Default::default()
                };
                (gpu.best.power_w, gpu.best.power_limit_w) = (Some(250.0), Some(300.0));
            }))
        };
        let power = ("throttling", Cause::PowerCap, Medium);
        assert_eq!([at(101.0, 150.0), at(99.0, 150.0)], [power, UNEXPLAINED]);
        assert_eq!([at(199.0, 240.0), at(201.0, 240.0)], [power, UNEXPLAINED]);
        assert_eq!([at(269.0, 269.0), at(271.0, 271.0)], [power, UNEXPLAINED]);
    }

    #[test]
    fn without_a_clock_a_fall_in_power_stands_in() {
        let drawing = |watts| {
            outcome_of(slow_work(|gpu| {
                (gpu.during.clock_mhz, gpu.during.temp_c) = (None, Some(88.0));
                (gpu.during.peak_power_w, gpu.usual.power_w) = (Some(watts), Some(100.0));
            }))
        };
        assert_eq!(
            [drawing(79.0), drawing(81.0)],
            [("throttling", Cause::ThermalThrottle, Medium), UNEXPLAINED]
        );
    }

    #[test]
    fn examples() {
        let throttled = |change: fn(&mut SampleStats)| {
            slow_work(|gpu| {
                set_clock(gpu, 750.0);
                change(&mut gpu.during)
            })
        };
        snapshot(Reason::Heat, Evidence::SlowWork(&throttled(|now| now.thermal_share = Some(1.0))));
        snapshot(
            Reason::PowerLimit,
            Evidence::SlowWork(&throttled(|now| now.power_share = Some(1.0))),
        );
        snapshot(
            Reason::PowerBrake,
            Evidence::SlowWork(&throttled(|now| now.brake_share = Some(1.0))),
        );
        snapshot(
            Reason::ClocksSet,
            Evidence::SlowWork(&throttled(|now| now.clocks_set_share = Some(1.0))),
        );
    }
}
