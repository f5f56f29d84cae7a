//! What a GPU did during some time, beside what it does in health.
//!
//! This crate only asks for the statistics of an [`Interval`]. The caller joins intervals to samples,
//! and hands back a [`SampleStats`] for each.

use gpublame_telemetry::stats::median;
use gpublame_telemetry::time::{MINUTE, SECOND, Window};
use gpublame_telemetry::{Field, Values, throttle};
use gpublame_trace::Name;
use serde::Deserialize;

use super::{BestGpu, GpuUsage, UtilisationFit};
use crate::slowdowns::Slowdown;
use crate::thresholds::*;

/// Intervals around single calls are rounded outwards to this, so that the calls of one queue share few.
const CALL_GRID_NS: i64 = 5 * SECOND;

/// One GPU's samples within a window.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Interval {
    pub gpu: Name,
    pub window: Window,
}

/// The statistics of an interval's samples. Shares run from 0 to 1, and each is None where no sample has its field.
#[derive(Debug, Default, Clone, Deserialize)]
pub struct SampleStats {
    pub samples: usize,
    /// The means of utilisation, and of the share of each sample's second in which a traced call was on the GPU.
    pub util: Option<f64>,
    pub traced_share: Option<f64>,
    /// These three are the fields of a [`UtilisationFit`].
    pub util_per_traced: Option<f64>,
    pub util_during_calls: Option<f64>,
    pub traced_samples: f64,
    /// These six are medians of the samples in which the GPU was busy.
    pub clock_mhz: Option<f64>,
    pub max_clock_mhz: Option<f64>,
    pub temp_c: Option<f64>,
    pub slowdown_temp_c: Option<f64>,
    pub power_w: Option<f64>,
    pub power_limit_w: Option<f64>,
    /// The harmonic mean of the busy clock, by which work slows where the clock swings.
    pub effective_clock_mhz: Option<f64>,
    /// How many samples show more than a trace of utilisation.
    pub used_samples: usize,
    /// The highest utilisation, and the median power of two or more samples that were about as busy.
    pub peak_util: Option<f64>,
    pub peak_power_w: Option<f64>,
    /// The shares of the busy time in which it was throttled for heat, throttled for power, or set by hand.
    pub thermal_share: Option<f64>,
    pub power_share: Option<f64>,
    pub clocks_set_share: Option<f64>,
    /// The share of the busy time in which the power brake was on.
    pub brake_share: Option<f64>,
    /// The lowest clock of any sample, busy or not.
    pub lowest_clock_mhz: Option<f64>,
    /// The medians of the memory in use, and of the times at which that was read.
    pub vram_share: Option<f64>,
    pub vram_used_mib: Option<f64>,
    pub vram_time_s: Option<f64>,
    /// These two show whether any sample, busy or not, has a clock or throttle reasons.
    pub any_clock_mhz: Option<f64>,
    pub any_reasons: Option<f64>,
}

/// The same GPU outside all slowdowns.
#[derive(Debug, Default, Clone)]
pub struct UsualGpu {
    pub clock_mhz: Option<f64>,
    /// The usual clock of other cards of its kind. It is looked up only where the GPU's own may be wrong.
    pub peers_clock_mhz: Option<f64>,
    /// Its power at the utilisation of [`SampleStats::peak_util`].
    pub power_w: Option<f64>,
    pub top_power_w: Option<f64>,
    pub vram_share: Option<f64>,
    pub thermal_share: f64,
    pub power_share: f64,
    pub fit: Option<UtilisationFit>,
}

/// All that the rules know of one GPU over one stretch of time.
#[derive(Debug, Default, Clone)]
pub struct GpuEvidence {
    pub gpu: Name,
    pub label: String,
    pub during: SampleStats,
    pub usual: UsualGpu,
    pub best: BestGpu,
    /// The samples that there are, as a share of those that its usual interval would give.
    pub coverage: f64,
    /// The share of the time in which a traced call was on it.
    pub traced_share: f64,
    /// In health too, far more work runs on it than traces show.
    pub is_mostly_untraced: bool,
    /// The pods that send no traces, and that came to it about when it slowed.
    pub untraced_pods: Vec<Name>,
    /// How much more memory was in use than just before, and than just after, where that is a step.
    pub vram_taken_mib: Option<f64>,
    pub vram_freed_mib: Option<f64>,
    pub new_xid: Option<u32>,
    /// For most of the time its readings only repeated earlier ones, and were left out.
    pub is_frozen: bool,
}

impl SampleStats {
    pub(crate) fn fit(&self) -> Option<UtilisationFit> {
        Some(UtilisationFit {
            overall: self.util_per_traced?,
            during_calls: self.util_during_calls?,
            support: self.traced_samples,
        })
    }
}

/// The rise of memory from `outside` to `inside`, unless a leak of `mib_a_second` would explain it.
fn memory_step(inside: &SampleStats, outside: &SampleStats, mib_a_second: f64) -> Option<f64> {
    let step = inside.vram_used_mib? - outside.vram_used_mib?;
    let seconds = (inside.vram_time_s? - outside.vram_time_s?).abs();
    (step >= PROCESS_MIB && step > 3.0 * mib_a_second * seconds).then_some(step)
}

impl GpuUsage<'_> {
    /// The samples of a stretch, with both ends. Where none falls in a short one, those beside it stand in.
    fn window_near(&self, gpu: &str, during: Window) -> Window {
        let (readings, closed) = (self.readings(gpu), Window { until: during.until + 1, ..during });
        let every_ns = readings.every_ns.min(MINUTE);
        let stand_in = during.length() < 2 * every_ns && readings.is_empty_in(closed);
        if stand_in { closed.widened(every_ns) } else { closed }
    }

    /// The windows that a slowdown's evidence needs: all of it, its two halves, and the time before and after.
    fn windows_of(&self, gpu: &str, slowdown: &Slowdown) -> [Window; 5] {
        let (whole, bounds) = (self.window_near(gpu, slowdown.during), slowdown.bounds);
        let (middle, reach_ns) =
            (whole.since.midpoint(whole.until), (3 * self.readings(gpu).every_ns).max(30 * SECOND));
        [
            whole,
            Window { until: middle, ..whole },
            Window { since: middle, ..whole },
            Window { since: bounds.since - reach_ns, until: bounds.since + 1 },
            Window { since: bounds.until, until: bounds.until + reach_ns + 1 },
        ]
    }

    /// Asks for the samples that [`GpuUsage::evidence_for`] will need.
    pub(crate) fn ask_about(&self, gpu: &Name, slowdown: &Slowdown) {
        for window in self.windows_of(gpu, slowdown) {
            self.stats(gpu, window);
        }
    }

    /// A GPU's evidence for a slowdown.
    pub fn evidence_for(&self, gpu: &Name, slowdown: &Slowdown) -> GpuEvidence {
        let [whole, early, late, before, after] =
            self.windows_of(gpu, slowdown).map(|window| self.stats(gpu, window));
        let (early, late) = match (early.vram_used_mib, late.vram_used_mib) {
            (None, _) => (&late, &late),
            (_, None) => (&early, &early),
            _ => (&early, &late),
        };
        // A leak only grows. Memory that falls was given back, by a neighbour that left before the queue had drained.
        let change = |part: fn(&SampleStats) -> Option<f64>| {
            part(late).zip(part(early)).map_or(0.0, |(late, early)| (late - early).max(0.0))
        };
        let mib_a_second =
            change(|half| half.vram_used_mib) / change(|half| half.vram_time_s).max(1.0);
        GpuEvidence {
            untraced_pods: self.untraced_pods(gpu, slowdown),
            vram_taken_mib: memory_step(early, &before, mib_a_second),
            vram_freed_mib: memory_step(late, &after, mib_a_second),
            new_xid: self.xid_in(gpu, slowdown.bounds.widened(self.readings(gpu).every_ns)),
            ..self.evidence(gpu, slowdown.during, whole)
        }
    }

    /// A GPU's evidence for the second before an instant.
    pub(crate) fn evidence_at(&self, gpu: &Name, time_ns: i64) -> GpuEvidence {
        let during = Window { since: time_ns - SECOND, until: time_ns };
        self.evidence(gpu, during, self.stats(gpu, self.window_near(gpu, during)))
    }

    /// A GPU's evidence for the time of a call, unless no sample then shows that it was held back.
    /// That spares the join for nearly all calls.
    pub(crate) fn evidence_if_throttled(&self, gpu: &Name, during: Window) -> Option<GpuEvidence> {
        let interval =
            Interval { gpu: gpu.clone(), window: self.window_near(gpu, on_the_grid(during)) };
        let may_be = *self
            .held_back
            .borrow_mut()
            .entry(interval.clone())
            .or_insert_with(|| self.may_be_held_back(&interval));
        may_be.then(|| self.evidence(gpu, during, self.stats(gpu, interval.window)))
    }

    fn evidence(&self, gpu: &Name, during: Window, stats: SampleStats) -> GpuEvidence {
        let baseline = self.baseline(gpu);
        let is_alike = |util: f64| {
            stats.peak_util.is_some_and(|peak| (util - peak).abs() <= EQUALLY_BUSY * peak)
        };
        let watts = baseline.power.iter().filter(|point| is_alike(point.util));
        let watts = Vec::from_iter(watts.map(|point| point.watts));
        let is_throttled = [stats.thermal_share, stats.power_share]
            .iter()
            .any(|share| *share >= Some(THROTTLED_SHARE));
        let expected = (during.length() / self.readings(gpu).every_ns.max(1)).max(1);
        GpuEvidence {
            gpu: gpu.clone(),
            label: self.inventory.label(gpu),
            usual: UsualGpu {
                clock_mhz: baseline.clock_mhz,
                peers_clock_mhz: (is_throttled || baseline.clock_mhz.is_none())
                    .then(|| self.peers_clock(gpu))
                    .flatten(),
                power_w: (watts.len() >= MIN_UTIL_SAMPLES).then(|| median(watts)).flatten(),
                top_power_w: baseline.top_power_w,
                vram_share: baseline.vram_share,
                thermal_share: baseline.thermal_share,
                power_share: baseline.power_share,
                fit: self.usual_fit(gpu),
            },
            best: self.best(gpu),
            coverage: stats.samples as f64 / expected as f64,
            // Samples may be stale and may be few, so traced work is counted both ways.
            traced_share: self
                .traced(gpu)
                .share_of(during.since, during.until)
                .max(stats.traced_share.unwrap_or(0.0)),
            is_mostly_untraced: self.is_mostly_untraced(gpu),
            is_frozen: self.readings(gpu).frozen.share_of(during.since, during.until)
                > MIN_COVERAGE,
            during: stats,
            ..GpuEvidence::default()
        }
    }

    /// Whether some sample has a lowered power limit, or a throttle reason with a clock that is low enough to count.
    fn may_be_held_back(&self, Interval { gpu, window }: &Interval) -> bool {
        let (samples, best) = (self.readings(gpu).between(*window), self.best(gpu));
        let shows = |reason: throttle::Reason| {
            samples.iter().any(|sample| {
                sample.has_reason(reason.bits()) == Some(true)
                    || sample.counter_share(reason) > Some(0.0)
            })
        };
        let is_below = |field, share: f64, usual: Option<f64>| {
            let active = samples
                .iter()
                .filter(|sample| sample.busy().is_none_or(|util| util >= ACTIVE_UTIL));
            usual.is_some_and(|usual| {
                active.filter_map(|sample| sample.get(field)).any(|value| value < share * usual)
            })
        };
        let is_far_below = |usual| is_below(Field::SmClock, CLOCK_FELL_FAR, usual);
        is_below(Field::PowerLimit, CLOCK_FELL, best.power_limit_w)
            || (shows(throttle::Reason::Thermal)
                && is_below(Field::SmClock, CLOCK_FELL, best.clock_mhz))
            || (throttle::Reason::ALL.into_iter().any(shows)
                && (is_far_below(samples.iter().find_map(|sample| sample.get(Field::MaxSmClock)))
                    || is_far_below(self.baseline(gpu).clock_mhz)
                    || is_far_below(self.peers_clock(gpu))))
    }

    fn untraced_pods(&self, gpu: &str, slowdown: &Slowdown) -> Vec<Name> {
        let Some(device) = self.inventory.gpus.get(gpu).filter(|_| !self.traced_pods.is_empty())
        else {
            return vec![];
        };
        let (during, before) = (slowdown.during, slowdown.bounds.since - 2 * MINUTE);
        let was_there = |pod: &Name| {
            device.holds.iter().any(|hold| {
                hold.pod == *pod && hold.start_ns < before && hold.end_ns > before - 10 * MINUTE
            })
        };
        let holds = device
            .holds
            .iter()
            .filter(|hold| hold.start_ns <= during.until && hold.end_ns >= during.since);
        let pods = holds
            .map(|hold| &hold.pod)
            .filter(|pod| !self.traced_pods.contains(*pod) && !was_there(pod));
        Vec::from_iter(std::collections::BTreeSet::from_iter(pods.cloned()))
    }
}

/// Rounds the time of one call outwards.
pub(crate) fn on_the_grid(window: Window) -> Window {
    let floor = |time: i64| time.div_euclid(CALL_GRID_NS) * CALL_GRID_NS;
    Window { since: floor(window.since), until: floor(window.until) + CALL_GRID_NS }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn memory(mib: f64, time_s: f64) -> SampleStats {
        SampleStats { vram_used_mib: Some(mib), vram_time_s: Some(time_s), ..Default::default() }
    }

    #[test]
    fn a_step_in_memory_is_as_large_as_a_process_and_steeper_than_a_leak() {
        let before = memory(1000.0, 0.0);
        assert_eq!(memory_step(&memory(1256.0, 30.0), &before, 0.0), Some(256.0));
        assert_eq!(memory_step(&memory(1255.0, 30.0), &before, 0.0), None);
        assert_eq!(memory_step(&memory(1900.0, 30.0), &before, 9.9), Some(900.0));
        assert_eq!(memory_step(&memory(1900.0, 30.0), &before, 10.0), None);
    }
}
