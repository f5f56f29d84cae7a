//! What a GPU did during some time, beside what it does in health.
//!
//! Each kind of evidence has two functions: one names its intervals, and one reads them once they are joined.

use std::collections::BTreeSet;

use gpublame_telemetry::time::{MINUTE, SECOND, Window};
use gpublame_telemetry::{Field, Values, throttle};
use gpublame_trace::Name;

use super::{BestGpu, GpuReference, GpuUsage, Interval, Joined, SampleStats, UsualGpu};
use crate::slowdowns::Slowdown;
use crate::thresholds::*;

/// Intervals around single calls are rounded outwards to this, so that the calls of one queue share few.
const CALL_GRID_NS: i64 = 5 * SECOND;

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

/// The rise of memory from `outside` to `inside`, unless a leak of `mib_a_second` would explain it.
fn memory_step(inside: &SampleStats, outside: &SampleStats, mib_a_second: f64) -> Option<f64> {
    let step = inside.vram_used_mib? - outside.vram_used_mib?;
    let seconds = (inside.vram_time_s? - outside.vram_time_s?).abs();
    (step >= PROCESS_MIB && step > 3.0 * mib_a_second * seconds).then_some(step)
}

impl GpuUsage<'_> {
    /// The samples of a stretch, with both ends. Where none falls in a short one, those beside it stand in.
    pub(crate) fn interval(&self, gpu: &Name, during: Window) -> Interval {
        let readings = self.readings(gpu);
        let closed = Window { until: during.until + 1, ..during };
        let every_ns = readings.every_ns.min(MINUTE);
        let stand_in = during.length() < 2 * every_ns && readings.is_empty_in(closed);
        Interval {
            gpu: gpu.clone(),
            window: if stand_in { closed.widened(every_ns) } else { closed },
        }
    }

    /// The intervals of a slowdown: all of it, its two halves, and the time before and after.
    pub(crate) fn intervals_of(&self, gpu: &Name, slowdown: &Slowdown) -> [Interval; 5] {
        let whole = self.interval(gpu, slowdown.during).window;
        let bounds = slowdown.bounds;
        let middle = whole.since.midpoint(whole.until);
        let reach_ns = (3 * self.readings(gpu).every_ns).max(30 * SECOND);
        let windows = [
            whole,
            Window { until: middle, ..whole },
            Window { since: middle, ..whole },
            Window { since: bounds.since - reach_ns, until: bounds.since + 1 },
            Window { since: bounds.until, until: bounds.until + reach_ns + 1 },
        ];
        windows.map(|window| Interval { gpu: gpu.clone(), window })
    }

    /// A GPU's evidence for a slowdown.
    pub(crate) fn evidence_for(
        &self,
        gpu: &Name,
        slowdown: &Slowdown,
        joined: &Joined,
    ) -> GpuEvidence {
        let [whole, early, late, before, after] =
            self.intervals_of(gpu, slowdown).map(|own| joined.get(&own));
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
            ..self.compare(gpu, slowdown.during, whole)
        }
    }

    /// A GPU's evidence for the [`GpuUsage::interval`] of a window, if that was joined.
    pub(crate) fn evidence(
        &self,
        gpu: &Name,
        during: Window,
        joined: &Joined,
    ) -> Option<GpuEvidence> {
        Some(self.compare(gpu, during, joined.0.get(&self.interval(gpu, during))?.clone()))
    }

    fn compare(&self, gpu: &Name, during: Window, stats: SampleStats) -> GpuEvidence {
        let unknown = GpuReference::default();
        let reference = self.references.get(gpu).unwrap_or(&unknown);
        let mut usual = UsualGpu::of(&reference.usual, &stats);
        let is_throttled = [stats.thermal_share, stats.power_share]
            .iter()
            .any(|share| *share >= Some(THROTTLED_SHARE));
        if is_throttled || usual.clock_mhz.is_none() {
            usual.peers_clock_mhz = self.peers_clock(gpu);
        }
        let expected = (during.length() / self.readings(gpu).every_ns.max(1)).max(1);
        // Samples may be stale and may be few, so traced work is counted both ways.
        let traced_share = self.traced(gpu).share_of(during.since, during.until);
        GpuEvidence {
            gpu: gpu.clone(),
            label: self.inventory.label(gpu),
            usual,
            best: reference.best,
            coverage: stats.samples as f64 / expected as f64,
            traced_share: traced_share.max(stats.traced_share.unwrap_or(0.0)),
            is_mostly_untraced: self.is_mostly_untraced(gpu),
            is_frozen: self.readings(gpu).frozen.share_of(during.since, during.until)
                > MIN_COVERAGE,
            during: stats,
            ..GpuEvidence::default()
        }
    }

    /// Whether some sample has a throttle reason or a lowered power limit. No rule finds a GPU held back without one.
    pub(crate) fn may_be_held_back(&self, Interval { gpu, window }: &Interval) -> bool {
        let best_limit =
            self.references.get(gpu).and_then(|reference| reference.best.power_limit_w);
        self.readings(gpu).between(*window).iter().any(|sample| {
            let shows = |reason: throttle::Reason| {
                sample.has_reason(reason.bits()) == Some(true)
                    || sample.counter_share(reason) > Some(0.0)
            };
            let limits = sample.get(Field::PowerLimit).zip(best_limit);
            throttle::Reason::ALL.into_iter().any(shows)
                || limits.is_some_and(|(now, best)| now < CLOCK_FELL * best)
        })
    }

    fn untraced_pods(&self, gpu: &str, slowdown: &Slowdown) -> Vec<Name> {
        let Some(device) = self.inventory.gpus.get(gpu).filter(|_| !self.traced_pods.is_empty())
        else {
            return vec![];
        };
        let during = slowdown.during;
        let before = slowdown.bounds.since - 2 * MINUTE;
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
        Vec::from_iter(BTreeSet::from_iter(pods.cloned()))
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
