//! Reads a GPU's samples for the reason why its work was slow.
//!
//! No threshold proves anything by itself: a GPU at 85 °C may run at its full clock, runtimes
//! reserve most of the memory on purpose, and the power-cap bit flickers on healthy cards. Each test
//! is asked only once the work is known to be slow, and compares the GPU with its normal self.

use gpublame_telemetry::text::{count, counted, list, percent};
use gpublame_telemetry::time::{MINUTE, SECOND};
use gpublame_telemetry::{Field, Values, throttle};

use super::gpu_watch::{Normal, Watch, at_work};
use super::{Cause, Confidence, Finding};
use crate::gpu::Reading;
use crate::reduce::Name;
use gpublame_telemetry::stats::{mean, median, share};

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
/// A throttle reason holds if it is set for this share of the time.
const MOSTLY: f64 = 0.5;
/// Memory has run out from this share. Runtimes that reserve it stop at 90 to 95%.
const FULL: f64 = 0.97;
/// A CUDA context alone takes about this much, so a new process takes at least as much.
const PROCESS_MIB: f64 = 256.0;
/// Utilisation that exceeds traced work by this much is someone else's.
const UNTRACED: f64 = 0.15;
/// The GPU sat idle if it did less than this share of the extra work that the slowness amounts to.
const IDLE_SHARE: f64 = 0.6;

/// What the calls show.
pub struct Slowdown<'a> {
    /// The start of a sentence.
    pub symptom: &'a str,
    pub ratio: f64,
    pub during: (i64, i64),
    pub at_most: (i64, i64),
    pub sampled: bool,
    /// The calls ran on this GPU, and not on one of several.
    pub certain_gpu: bool,
}

/// One GPU's samples over one stretch.
struct Evidence<'a, 'w> {
    watch: &'a Watch<'w>,
    gpu: &'a Name,
    label: String,
    normal: &'a Normal,
    samples: Vec<Reading>,
    busy: Vec<Reading>,
}

/// A cause, the clause that gives its evidence, and the next step.
type Verdict = (Cause, Confidence, String, String);

impl<'w> Watch<'w> {
    fn evidence<'a>(&'a self, gpu: &'a Name, (start, end): (i64, i64)) -> Evidence<'a, 'w> {
        let samples = self.readings(gpu).between(start, end);
        Evidence {
            watch: self,
            gpu,
            label: self.roster.label(gpu),
            normal: self.normal(gpu),
            busy: at_work(&samples),
            samples,
        }
    }

    /// Where no sample falls in a short stretch, those on both sides of it stand in.
    fn evidence_near<'a>(&'a self, gpu: &'a Name, (start, end): (i64, i64)) -> Evidence<'a, 'w> {
        let every = self.readings(gpu).every_ns.min(MINUTE);
        let inside = self.evidence(gpu, (start, end));
        if inside.samples.is_empty() && end - start < 2 * every {
            self.evidence(gpu, (start - every, end + every))
        } else {
            inside
        }
    }

    pub(super) fn judge(&self, gpu: &Name, slow: &Slowdown) -> Finding {
        let evidence = self.evidence_near(gpu, slow.during);
        let expected =
            ((slow.during.1 - slow.during.0) / self.readings(gpu).every_ns.max(1)).max(1);
        let coverage = evidence.samples.len() as f64 / expected as f64;
        // A few samples at the edges of a gap say nothing of what utilisation was within it.
        let from_utilisation = || (coverage >= MOSTLY && slow.certain_gpu).then_some(());
        let (cause, confidence, clause, next_step) = (evidence.throttled(slow.ratio))
            .or_else(|| from_utilisation().and_then(|()| evidence.idle(slow)))
            .or_else(|| evidence.out_of_memory(slow))
            .or_else(|| from_utilisation().and_then(|()| evidence.neighbour(slow)))
            .unwrap_or_else(|| evidence.nothing(coverage));
        let mut finding =
            Finding::new(cause, confidence, format!("{}; {clause}.", slow.symptom), next_step);
        if cause != Cause::Unknown && (coverage < MOSTLY || evidence.samples.len() < 2) {
            finding.doubt(&format!("That rests on {}.", counted(evidence.samples.len(), "sample")));
        }
        if let Some(code) = evidence.new_xid(slow.at_most.0) {
            finding.evidence.push_str(&format!(" The driver reported XID {code} then."));
        }
        Finding { gpu: Some(gpu.clone()), ..finding }
    }

    /// The GPU's clock was far below that of its kind, for a reason that it gives.
    pub(super) fn held_back(&self, gpu: &Name, during: (i64, i64)) -> Option<Finding> {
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
        let usual = [evidence.normal.clock_mhz, self.peers_clock(gpu), highest]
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

    pub(super) fn ran_out_of_memory(&self, gpu: &Name, time_ns: i64) -> Option<Finding> {
        let (cause, confidence, clause, next_step) =
            self.evidence_near(gpu, (time_ns - SECOND, time_ns)).full()?;
        Some(Finding {
            gpu: Some(gpu.clone()),
            ..Finding::new(cause, confidence, format!("Then {clause}."), next_step)
        })
    }
}

impl Evidence<'_, '_> {
    fn median(&self, field: Field) -> Option<f64> {
        median(self.busy.iter().filter_map(|sample| sample.get(field)))
    }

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

    fn throttled(&self, ratio: f64) -> Option<Verdict> {
        let label = &self.label;
        if let Some(clock) = self.median(Field::SmClock) {
            let usual = self
                .normal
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
        let hot =
            is_new(self.reason(throttle::THERMAL, Field::ThermalViolation), self.normal.hot_share);
        let lowered = self
            .median(Field::PowerLimit)
            .zip(self.normal.power_limit_w)
            .is_some_and(|(now, usual)| now < CLOCK_FELL * usual);
        let capped = lowered
            && is_new(
                self.reason(throttle::POWER, Field::PowerViolation),
                self.normal.capped_share,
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
            self.normal.power.iter().filter(|pair| alike(pair.0)).map(|pair| pair.1).collect();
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

    /// Slow GPU work keeps the GPU as busy as ever for each second of it. Slow host work does not.
    fn idle(&self, slow: &Slowdown) -> Option<Verdict> {
        let (now, usual) = (self.watch.response(self.gpu, &self.samples)?, self.normal.response?);
        let partial = slow.sampled || self.watch.is_mostly_untraced(self.gpu);
        let (now_level, usual_level) = if partial {
            (now.during_calls, usual.during_calls)
        } else {
            (now.overall, usual.overall)
        };
        let gpu_share = (slow.ratio * now_level / usual_level - 1.0) / (slow.ratio - 1.0);
        let util = mean(self.samples.iter().filter_map(Reading::busy))?;
        let shows = usual_level >= 0.05
            && now.support >= 2.5
            && usual.support >= 2.5
            && now.during_calls < 0.8
            && util < 0.8;
        (shows && gpu_share < IDLE_SHARE).then(|| {
            let clause = format!("{} was only {} busy meanwhile, so the time went to the host", self.label, percent((util * 100.0).round() / 100.0));
            let next_step = "Look at the worker's CPU limit, decoding and downloads, and that it has not fallen back to the CPU.";
            (Cause::NotGpu, Confidence::high_if(now.support >= 10.0 && gpu_share < IDLE_SHARE / 2.0), clause, next_step.into())
        })
    }

    fn full(&self) -> Option<Verdict> {
        let fullness = median(self.samples.iter().filter_map(Reading::fullness))
            .filter(|&fullness| fullness >= FULL)?;
        let used = median(self.samples.iter().filter_map(|sample| sample.get(Field::VramUsed)))?;
        let usual = match self.normal.fullness {
            // It is this full in health too.
            Some(usual) if usual > fullness - 0.01 => return None,
            Some(usual) => {
                format!(", against {} at other times", percent((usual * 100.0).round() / 100.0))
            }
            None => String::new(),
        };
        let clause = format!(
            "the memory of {} was {} full, with {} MiB{usual}",
            self.label,
            percent((fullness * 1e3).floor() / 1e3),
            count(used as u64)
        );
        let next_step = format!(
            "Restart the worker on {} to free its memory, then look for a leak or lower its batch size.",
            self.label
        );
        Some((
            Cause::VramPressure,
            Confidence::high_if(self.normal.fullness.is_some()),
            clause,
            next_step,
        ))
    }

    /// Memory that another process has just filled is that process's doing.
    fn out_of_memory(&self, slow: &Slowdown) -> Option<Verdict> {
        let full = self.full()?;
        match self.untraced(slow).is_some() || !self.strangers(slow).is_empty() {
            true => self
                .neighbour(slow)
                .map(|(cause, _, clause, next_step)| {
                    (cause, Confidence::Medium, format!("{clause}; {}", full.2), next_step)
                })
                .or(Some(full)),
            false => Some(full),
        }
    }

    /// The GPU's utilisation and the share that traces account for, if the first is clearly more.
    fn untraced(&self, slow: &Slowdown) -> Option<(f64, f64)> {
        let util = mean(self.samples.iter().filter_map(Reading::busy))?;
        let at_samples =
            mean(self.samples.iter().map(|sample| self.watch.traced_share(self.gpu, sample)))?;
        // Both ways of counting, since samples may be stale and may be few.
        let traced =
            at_samples.max(self.watch.traced(self.gpu).share_of(slow.during.0, slow.during.1));
        let level = self.normal.response.map_or(1.0, |usual| usual.overall.clamp(0.0, 1.0));
        let proves =
            !slow.sampled && !self.watch.is_mostly_untraced(self.gpu) && self.samples.len() >= 3;
        (proves && util - level * traced >= UNTRACED).then_some((util, level * traced))
    }

    /// Pods that no trace comes from, and that came to the GPU about when it slowed.
    fn strangers(&self, slow: &Slowdown) -> Vec<&str> {
        let Some(entry) =
            self.watch.roster.gpus.get(self.gpu).filter(|_| !self.watch.traced_pods.is_empty())
        else {
            return vec![];
        };
        let before = slow.at_most.0 - 2 * MINUTE;
        let was_there = |pod: &Name| {
            entry.holds.iter().any(|hold| {
                hold.pod == *pod && hold.start_ns < before && hold.end_ns > before - 10 * MINUTE
            })
        };
        let holds = entry
            .holds
            .iter()
            .filter(|hold| hold.start_ns <= slow.during.1 && hold.end_ns >= slow.during.0);
        let mut pods: Vec<&str> = holds
            .filter(|hold| !self.watch.traced_pods.contains(&hold.pod) && !was_there(&hold.pod))
            .map(|hold| &*hold.pod)
            .collect();
        pods.sort_unstable();
        pods.dedup();
        pods
    }

    /// How much more memory was in use than just before and just after, where that is a step and
    /// not the slope of a leak.
    fn memory_steps(&self, slow: &Slowdown) -> [Option<f64>; 2] {
        let readings = self.watch.readings(self.gpu);
        let reach = (3 * readings.every_ns).max(30 * SECOND);
        let level = |samples: &[Reading]| {
            let used = || {
                samples.iter().filter_map(|sample| {
                    Some((sample.time_ns as f64, sample.get(Field::VramUsed)?))
                })
            };
            median(used().map(|at| at.0)).zip(median(used().map(|at| at.1)))
        };
        let (early, late) = self.samples.split_at(self.samples.len() / 2);
        let Some((early, late)) = level(early).or(level(late)).zip(level(late)) else {
            return [None, None];
        };
        let slope = (late.1 - early.1).abs() / (late.0 - early.0).max(SECOND as f64);
        let step = |inside: (f64, f64), outside: &[Reading]| {
            let outside = level(outside)?;
            let step = inside.1 - outside.1;
            (step >= PROCESS_MIB && step > 3.0 * slope * (inside.0 - outside.0).abs())
                .then_some(step)
        };
        let (before, after) = slow.at_most;
        [
            step(early, &readings.between(before - reach, before)),
            step(late, &readings.between(after, after + reach)),
        ]
    }

    fn neighbour(&self, slow: &Slowdown) -> Option<Verdict> {
        let (label, util) = (&self.label, mean(self.samples.iter().filter_map(Reading::busy))?);
        let (untraced, strangers, [taken, freed]) =
            (self.untraced(slow), self.strangers(slow), self.memory_steps(slow));
        let whole = |share: f64| percent((share * 100.0).round() / 100.0);
        let mut signs = Vec::new();
        signs.extend(untraced.map(|(util, traced)| {
            format!("{label} was {} busy where traces account for {}", whole(util), whole(traced))
        }));
        // Another process can slow a GPU only by keeping it busy.
        if untraced.is_some() || util >= 0.85 {
            let given_back = if freed.is_some() { ", and were freed when it ended" } else { "" };
            signs.extend(taken.map(|mib| {
                format!(
                    "{} MiB more of the memory of {label} were taken when it began{given_back}",
                    count(mib as u64)
                )
            }));
            signs.extend(
                (!strangers.is_empty())
                    .then(|| format!("{} came to {label}, and sends no traces", list(&strangers))),
            );
        }
        let clock_known =
            self.median(Field::SmClock).is_some() || self.median(Field::Power).is_some();
        let sure = clock_known
            && (signs.len() >= 2
                || (taken.is_some() && freed.is_some())
                || untraced.is_some_and(|_| self.samples.len() >= 10));
        let next_step = match strangers.first() {
            Some(pod) => format!("Move {pod} off {label}."),
            None => format!(
                "Find the other process on {label} (`nvidia-smi pmon`), and move it or give it a GPU of its own."
            ),
        };
        (!signs.is_empty())
            .then(|| (Cause::NoisyNeighbour, Confidence::high_if(sure), list(&signs), next_step))
    }

    fn nothing(&self, coverage: f64) -> Verdict {
        let label = &self.label;
        let (clause, next_step) = match self.samples.len() {
            0 => (
                format!("there is no GPU evidence, since {label} has no samples from that time"),
                format!("Find out why the samples of {label} are missing, or import them."),
            ),
            n if coverage < MOSTLY => (
                format!("{label} has only {} from that time", counted(n, "sample")),
                format!("Find out why the samples of {label} have gaps."),
            ),
            n => (
                format!("{} of {label} show no reason for it", counted(n, "sample")),
                self.collect(),
            ),
        };
        (Cause::Unknown, Confidence::Low, clause, next_step)
    }

    /// What would decide.
    fn collect(&self) -> String {
        let wanted = [
            (Field::Util, "DCGM_FI_DEV_GPU_UTIL"),
            (Field::SmClock, "DCGM_FI_DEV_SM_CLOCK"),
            (Field::ThrottleReasons, "DCGM_FI_DEV_CLOCKS_EVENT_REASONS"),
            (Field::VramUsed, "DCGM_FI_DEV_FB_USED"),
        ];
        let lacks = |field| self.samples.iter().all(|sample| sample.get(field).is_none());
        let missing: Vec<&str> =
            wanted.into_iter().filter(|(field, _)| lacks(*field)).map(|(_, name)| name).collect();
        match missing.is_empty() {
            true => "The inputs may have changed: compare them with --by. Otherwise sample the GPU more often, and look at the worker's CPU.".into(),
            false => format!("Collect {}; `gpublame doctor` says how.", list(&missing)),
        }
    }

    /// An XID stays in the gauge for good, so only a code that was not there before is an event.
    fn new_xid(&self, since: i64) -> Option<u32> {
        let before = self.watch.readings(self.gpu).last_before(since)?.get(Field::Xid);
        let now = self
            .samples
            .last()?
            .get(Field::Xid)
            .filter(|&code| code > 0.0 && Some(code) != before)?;
        Some(now as u32)
    }
}
