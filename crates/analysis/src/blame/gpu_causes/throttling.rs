//! Whether a GPU's clock was held down, and whether for heat or for power.

use gpublame_telemetry::stats::{mean, median, share};
use gpublame_telemetry::time::SECOND;
use gpublame_telemetry::{Field, Values, throttle};

use super::{Evidence, MOSTLY, Verdict};
use crate::blame::{Cause, Confidence, Finding, Watch};
use crate::reduce::Name;

/// A clock has fallen below this share of the usual, and fallen far below the second.
const CLOCK_FELL: f64 = 0.9;
const CLOCK_FELL_FAR: f64 = 0.7;
/// The fall must be good for this much of the slowdown, in logarithms, to be its cause.
const EXPLAINED: f64 = 0.4;
/// Without a clock, a busy GPU that draws less than this share of its usual power is being held back.
const POWER_FELL: f64 = 0.8;
/// Data-centre cards begin to slow down for heat at 83 to 87 °C. Below the second value none does.
const HOT_C: f64 = 83.0;
const COOL_C: f64 = 78.0;

impl Watch<'_> {
    /// The GPU's clock was far below that of its kind, for a reason that it gives.
    pub(in crate::blame) fn held_back(&self, gpu: &Name, during: (i64, i64)) -> Option<Finding> {
        let evidence = self.evidence_near(gpu, during);
        let (hot, capped) = (
            evidence.reason(throttle::THERMAL, Field::ThermalViolation),
            evidence.reason(throttle::POWER, Field::PowerViolation),
        );
        if hot < Some(MOSTLY) && capped < Some(MOSTLY) {
            return None;
        }
        // Many cards never reach their highest clock under load, for power, and that is their usual.
        let highest = evidence.median(Field::MaxSmClock).filter(|_| hot >= Some(MOSTLY));
        let usual = [evidence.normal().clock_mhz, self.peers_clock(gpu), highest]
            .into_iter()
            .flatten()
            .reduce(f64::max)?;
        let clock =
            evidence.median(Field::SmClock).filter(|&clock| clock < CLOCK_FELL_FAR * usual)?;
        let clause = format!("{} ran at {clock:.0} of {usual:.0} MHz", evidence.label);
        let (cause, confidence, clause, next_step) = evidence.why_held_back(clause, true);
        Some(Finding {
            gpu: Some(gpu.clone()),
            ..Finding::new(cause, confidence, format!("{clause}."), next_step)
        })
    }
}

impl Evidence<'_, '_> {
    /// The share of the time for which a reason held, by its bits or by its counter, whichever says more.
    fn reason(&self, bits: u32, counter: Field) -> Option<f64> {
        let by_bits = share(self.busy.iter().filter_map(|sample| sample.has_reason(bits)));
        let counts: Vec<(i64, f64)> = self
            .samples
            .iter()
            .filter_map(|sample| Some((sample.time_ns, sample.get(counter)?)))
            .collect();
        // A counter that falls has been reset.
        let grown: f64 = counts.windows(2).map(|pair| (pair[1].1 - pair[0].1).max(0.0)).sum();
        let seconds = counts
            .first()
            .zip(counts.last())
            .map(|(first, last)| (last.0 - first.0) as f64 / SECOND as f64);
        let at_work = self.busy.len().max(1) as f64 / self.samples.len().max(1) as f64;
        let by_counter =
            seconds.filter(|&seconds| seconds > 0.0).map(|seconds| grown / seconds / at_work);
        [by_bits, by_counter].into_iter().flatten().reduce(f64::max)
    }

    pub(super) fn throttled(&self, ratio: f64) -> Option<Verdict> {
        let label = &self.label;
        if let Some(clock) = self.median(Field::SmClock) {
            let usual = self
                .normal()
                .clock_mhz
                .or_else(|| self.watch.peers_clock(self.gpu))
                .or(self.median(Field::MaxSmClock));
            if let Some(usual) = usual {
                // Work slows by the mean of the inverse clock, where the clock swings.
                let slowed = mean(
                    self.busy.iter().filter_map(|sample| Some(usual / sample.get(Field::SmClock)?)),
                )?;
                let fell = slowed * CLOCK_FELL >= 1.0 && slowed.ln() >= EXPLAINED * ratio.ln();
                let clock = if clock <= CLOCK_FELL * usual { clock } else { usual / slowed };
                return fell.then(|| {
                    self.why_held_back(
                        format!("the clock of {label} fell from {usual:.0} to {clock:.0} MHz"),
                        true,
                    )
                });
            }
        }
        let is_new = |now: Option<f64>, normal: f64| {
            now.is_some_and(|now| now >= MOSTLY && now >= 2.0 * normal)
        };
        let hot = is_new(
            self.reason(throttle::THERMAL, Field::ThermalViolation),
            self.normal().hot_share,
        );
        let lowered = self
            .median(Field::PowerLimit)
            .zip(self.normal().power_limit_w)
            .is_some_and(|(now, usual)| now < CLOCK_FELL * usual);
        let capped = lowered
            && is_new(
                self.reason(throttle::POWER, Field::PowerViolation),
                self.normal().capped_share,
            );
        match self.power_fall() {
            Some((usual, watts)) => Some(self.why_held_back(
                format!("{label} was as busy as ever and drew {watts:.0} W instead of {usual:.0}"),
                false,
            )),
            None => (hot || capped)
                .then(|| self.why_held_back(format!("{label} held its clock down"), false)),
        }
    }

    /// The usual power and the present, between samples that were equally busy, if it has fallen.
    fn power_fall(&self) -> Option<(f64, f64)> {
        let busiest = self.busy.iter().filter_map(|sample| sample.busy()).reduce(f64::max)?;
        let alike = |busy: f64| busy >= 0.85 * busiest && busy <= 1.15 * busiest;
        let now: Vec<f64> = self
            .busy
            .iter()
            .filter_map(|sample| {
                sample.get(Field::Power).filter(|_| sample.busy().is_some_and(alike))
            })
            .collect();
        let usual: Vec<f64> =
            self.normal().power.iter().filter(|pair| alike(pair.0)).map(|pair| pair.1).collect();
        let enough = now.len() >= 2 && usual.len() >= 3;
        median(usual).zip(median(now)).filter(|(usual, now)| enough && *now < POWER_FELL * usual)
    }

    /// Heat or power? The GPU's own word decides; without it, the temperature and the power limit do.
    fn why_held_back(&self, clause: String, clock_seen: bool) -> Verdict {
        let (label, temp) = (&self.label, self.median(Field::Temp));
        let clause = temp.map_or(clause.clone(), |temp| format!("{clause} at {temp:.0} °C"));
        let (hot, capped) = (
            self.reason(throttle::THERMAL, Field::ThermalViolation),
            self.reason(throttle::POWER, Field::PowerViolation),
        );
        let limit = self.median(Field::PowerLimit);
        let at_limit = self
            .median(Field::Power)
            .zip(limit)
            .is_some_and(|(watts, limit)| watts >= 0.93 * limit);
        let slowdown_c =
            self.median(Field::SlowdownTemp).map_or(HOT_C, |limit| HOT_C.min(limit - 5.0));
        let heat = |confidence, how: &str| {
            (
                Cause::ThermalThrottle,
                confidence,
                format!("{clause}{how}"),
                format!(
                    "Check the fans, the airflow and the inlet temperature of {label}, and drain it until then."
                ),
            )
        };
        let power = |confidence, how: &str| {
            let limit = limit
                .filter(|_| at_limit)
                .map(|watts| format!(", with a limit of {watts:.0} W"))
                .unwrap_or_default();
            (
                Cause::PowerCap,
                confidence,
                format!("{clause}{how}{limit}"),
                format!(
                    "Check the power limit (`nvidia-smi -q -d POWER`) and the power supply of {label}."
                ),
            )
        };
        let is_set = share(
            self.busy.iter().filter_map(|sample| sample.has_reason(throttle::APPLICATION_CLOCKS)),
        ) >= Some(MOSTLY);
        match temp {
            _ if hot >= Some(MOSTLY) || (hot >= Some(MOSTLY / 2.0) && hot >= capped) => {
                heat(Confidence::High, ", and it reported throttling for heat")
            }
            _ if capped >= Some(MOSTLY) => {
                power(Confidence::high_if(clock_seen), ", and it reported its power cap")
            }
            _ if is_set => (
                Cause::Unknown,
                Confidence::Low,
                format!("{clause}, because its clocks had been set by hand"),
                format!("Reset the clocks of {label} with `nvidia-smi -rac`."),
            ),
            _ if at_limit => power(Confidence::Medium, ", drawing all the power that it may"),
            Some(temp) if temp >= slowdown_c => heat(Confidence::Medium, ", which points to heat"),
            Some(temp)
                if temp < COOL_C
                    && hot.is_none_or(|hot| hot == 0.0)
                    && (clock_seen || capped.is_none()) =>
            {
                power(
                    if clock_seen { Confidence::Medium } else { Confidence::Low },
                    ", too cool for heat to be the reason",
                )
            }
            _ => (
                Cause::Unknown,
                Confidence::Low,
                format!("{clause}, and nothing says whether for heat or for power"),
                self.collect(),
            ),
        }
    }
}
