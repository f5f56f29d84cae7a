//! Each GPU's samples beside the traced work on it, and what is normal for it.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeSet;

use gpublame_telemetry::stats::{IntervalSet, mean, median, quantile, share};
use gpublame_telemetry::time::{MINUTE, SECOND, Window};
use gpublame_telemetry::{Field, Values, throttle};
use gpublame_trace::{GpuInventory, Name};
use rustc_hash::FxHashMap;

use super::{Fleet, Interval, Reading, Readings, SampleStats};
use crate::replicas::ReplicaCalls;
use crate::slowdowns::Slowdown;
use crate::thresholds::*;
use gpublame_telemetry::stats::union;

/// A GPU's baseline is taken from about this many samples. More would show it no better.
const MAX_SAMPLES: usize = 600;
/// The most cards of one kind that a GPU's clock is compared with.
const MAX_PEERS: usize = 8;

/// A GPU's readings outside all slowdowns on it.
#[derive(Debug, Default)]
pub struct GpuBaseline {
    pub clock_mhz: Option<f64>,
    pub power: Vec<PowerPoint>,
    /// The power that it draws when it is busiest.
    pub top_power_w: Option<f64>,
    pub vram_share: Option<f64>,
    /// The shares of busy samples with a thermal bit, and with a power bit.
    pub thermal_share: f64,
    pub power_share: f64,
}

/// A GPU at its best, in all the samples at hand. A fault that fills most of them leaves this as it was.
#[derive(Debug, Default, Clone, Copy)]
pub struct BestGpu {
    pub clock_mhz: Option<f64>,
    pub power_limit_w: Option<f64>,
    /// What it usually draws at work under that limit.
    pub power_w: Option<f64>,
}

/// One sample's power, for comparing samples that were about as busy.
#[derive(Debug)]
pub struct PowerPoint {
    pub util: f64,
    pub watts: f64,
}

/// How a GPU's utilisation follows its calls outside all slowdowns.
#[derive(Debug, Default)]
struct Regression {
    fit: Option<UtilisationFit>,
    /// Whether it is busier while traced calls run than while none does.
    follows_calls: Option<bool>,
}

/// A regression of utilisation on traced GPU work.
#[derive(Debug, Clone, Copy)]
pub struct UtilisationFit {
    /// All utilisation over all traced time. It holds when samples are stale, but not when traces are sampled.
    pub overall: f64,
    /// Utilisation in the very seconds of traced work. It holds under sampling.
    pub during_calls: f64,
    /// How many samples' worth of traced work it rests on.
    pub support: f64,
}

impl UtilisationFit {
    /// `samples` gives each sample's utilisation and its traced share.
    fn of(samples: impl Iterator<Item = (f64, f64)>) -> Option<UtilisationFit> {
        let (mut busy, mut traced, mut both, mut squared) = (0.0, 0.0, 0.0, 0.0);
        for (util, share) in samples {
            (busy, traced, both, squared) =
                (busy + util, traced + share, both + util * share, squared + share * share);
        }
        (traced > 0.0).then(|| UtilisationFit {
            overall: busy / traced,
            during_calls: both / squared,
            support: traced,
        })
    }
}

#[derive(Default)]
struct Gpu<'a> {
    traced: IntervalSet,
    slow: IntervalSet,
    sampled: OnceCell<IntervalSet>,
    readings: OnceCell<Readings<'a>>,
    baseline: OnceCell<GpuBaseline>,
    best: OnceCell<BestGpu>,
    peers_clock: OnceCell<Option<f64>>,
    regression: OnceCell<Regression>,
    xids: OnceCell<Vec<(i64, u32)>>,
}

impl Gpu<'_> {
    /// Whether no slowdown touches a sample's second.
    fn is_healthy(&self, time_ns: i64) -> bool {
        self.slow.within(time_ns - SECOND, time_ns + 1) == 0
    }
}

/// The join of intervals to GPU samples, which the caller provides.
pub trait SampleJoin {
    type Error;

    /// Gives the statistics of each interval, in order. Every interval has a sample.
    fn stats(
        &self,
        gpus: &GpuUsage,
        intervals: &[Interval],
    ) -> Result<Vec<SampleStats>, Self::Error>;
}

/// The GPUs of an hour and of the hours beside it.
pub struct GpuUsage<'a> {
    fleets: Vec<&'a Fleet>,
    pub(crate) inventory: &'a GpuInventory,
    gpus: FxHashMap<Name, Gpu<'a>>,
    nothing: Gpu<'a>,
    /// The pods that traces come from.
    pub(crate) traced_pods: BTreeSet<Name>,
    /// The intervals that have been joined to their samples, and those that were asked for since.
    joined: RefCell<FxHashMap<Interval, SampleStats>>,
    pub(crate) asked: RefCell<Vec<Interval>>,
    pub(super) held_back: RefCell<FxHashMap<Interval, bool>>,
}

impl<'a> GpuUsage<'a> {
    pub fn new(
        fleets: Vec<&'a Fleet>,
        inventory: &'a GpuInventory,
        work: &ReplicaCalls,
        slowdowns: &[Slowdown],
    ) -> Self {
        let mut users: FxHashMap<&Name, Vec<_>> =
            fleets.iter().flat_map(|fleet| fleet.gpus.keys()).map(|name| (name, vec![])).collect();
        for (id, replica) in work.replicas.iter_enumerated() {
            replica.join.gpus.iter().for_each(|name| users.entry(name).or_default().push(id));
        }
        let gpus = users.into_iter().map(|(name, users)| {
            let calls = users.iter().flat_map(|&replica| work.calls_of(&work.replicas[replica]));
            let own = slowdowns.iter().filter(|slowdown| users.contains(&slowdown.replica));
            let (traced, slow) =
                (union(calls.map(|call| call.on_gpu)), union(own.map(|slowdown| slowdown.bounds)));
            (name.clone(), Gpu { traced, slow, ..Default::default() })
        });
        let traced_pods =
            work.replicas.iter().filter_map(|replica| replica.site.pod.clone()).collect();
        let (nothing, joined, asked, held_back) = Default::default();
        GpuUsage {
            gpus: gpus.collect(),
            fleets,
            inventory,
            nothing,
            traced_pods,
            joined,
            asked,
            held_back,
        }
    }

    /// The statistics of a window's samples. Until [`GpuUsage::join_asked`] has run they are empty.
    pub(crate) fn stats(&self, gpu: &Name, window: Window) -> SampleStats {
        let interval = Interval { gpu: gpu.clone(), window };
        self.joined.borrow().get(&interval).cloned().unwrap_or_else(|| {
            self.asked
                .borrow_mut()
                .extend((!self.readings(gpu).is_empty_in(window)).then_some(interval));
            SampleStats::default()
        })
    }

    /// Has all intervals that were asked for joined to their samples, in one go.
    pub(crate) fn join_asked<J: SampleJoin>(&self, join: &J) -> Result<(), J::Error> {
        let intervals = Vec::from_iter(BTreeSet::from_iter(self.asked.take()));
        if !intervals.is_empty() {
            let stats = join.stats(self, &intervals)?;
            self.joined.borrow_mut().extend(intervals.into_iter().zip(stats));
        }
        Ok(())
    }

    fn gpu(&self, name: &str) -> &Gpu<'a> {
        self.gpus.get(name).unwrap_or(&self.nothing)
    }

    pub fn readings(&self, gpu: &str) -> &Readings<'a> {
        self.gpu(gpu).readings.get_or_init(|| {
            Readings::of(self.fleets.iter().filter_map(|&fleet| fleet.gpus.get(gpu)))
        })
    }

    /// The last XID code that first showed in a window.
    pub(crate) fn xid_in(&self, gpu: &str, window: Window) -> Option<u32> {
        let all = self.gpu(gpu).xids.get_or_init(|| self.readings(gpu).xids());
        all.iter().rfind(|(time_ns, _)| window.contains(*time_ns)).map(|(_, code)| *code)
    }

    pub fn fleets(&self) -> &[&'a Fleet] {
        &self.fleets
    }

    /// The times within a minute of one of the GPU's samples.
    pub fn sampled(&self, gpu: &str) -> &IntervalSet {
        self.gpu(gpu).sampled.get_or_init(|| {
            let runs = self
                .fleets
                .iter()
                .filter_map(|fleet| fleet.gpus.get(gpu))
                .flat_map(|series| series.times.chunk_by(|a, b| b - a <= 2 * MINUTE));
            runs.map(|times| (times[0] - MINUTE, times[times.len() - 1] + MINUTE + 1)).collect()
        })
    }

    /// When traced calls were on the GPU.
    pub fn traced(&self, gpu: &str) -> &IntervalSet {
        &self.gpu(gpu).traced
    }

    /// The share of a sample's second in which a traced call was on the GPU.
    pub fn traced_share(&self, gpu: &str, sample: &Reading) -> f64 {
        self.traced(gpu).share_of(sample.time_ns - SECOND, sample.time_ns)
    }

    pub(super) fn baseline(&self, gpu: &str) -> &GpuBaseline {
        self.gpu(gpu).baseline.get_or_init(|| {
            let own = self.gpu(gpu);
            let mut healthy = self.readings(gpu).spread(Window::ALL, MAX_SAMPLES);
            healthy.retain(|sample| own.is_healthy(sample.time_ns));
            if healthy.len() < MIN_BASELINE_SAMPLES {
                return GpuBaseline::default();
            }
            let busy = at_work(&healthy);
            let mut clocks: Vec<f64> =
                busy.iter().filter_map(|sample| sample.get(Field::SmClock)).collect();
            GpuBaseline {
                // It is the upper quartile, in case slow work that no trace saw is among them.
                clock_mhz: quantile(&mut clocks, 0.75).filter(|_| clocks.len() >= MIN_UTIL_SAMPLES),
                power: healthy
                    .iter()
                    .filter_map(|sample| {
                        Some(PowerPoint { util: sample.busy()?, watts: sample.get(Field::Power)? })
                    })
                    .filter(|point| point.util > 0.0)
                    .collect(),
                top_power_w: quantile(
                    &mut Vec::from_iter(busy.iter().filter_map(|sample| sample.get(Field::Power))),
                    0.9,
                ),

                vram_share: median(healthy.iter().filter_map(|sample| sample.fullness())),
                thermal_share: share(
                    busy.iter().filter_map(|sample| sample.has_reason(throttle::THERMAL)),
                )
                .unwrap_or(0.0),
                power_share: share(
                    busy.iter().filter_map(|sample| sample.has_reason(throttle::POWER)),
                )
                .unwrap_or(0.0),
            }
        })
    }

    pub(super) fn best(&self, gpu: &str) -> BestGpu {
        *self.gpu(gpu).best.get_or_init(|| {
            let busy = at_work(&self.readings(gpu).spread(Window::ALL, MAX_SAMPLES));
            let all = |field| busy.iter().filter_map(move |sample| sample.get(field));
            let power_limit_w = all(Field::PowerLimit).reduce(f64::max);
            let unlimited =
                busy.iter().filter(|sample| sample.get(Field::PowerLimit) == power_limit_w);
            BestGpu {
                clock_mhz: quantile(&mut Vec::from_iter(all(Field::SmClock)), BEST_QUANTILE),
                power_limit_w,
                power_w: median(unlimited.filter_map(|sample| sample.get(Field::Power))),
            }
        })
    }

    fn regression(&self, gpu: &str) -> &Regression {
        self.gpu(gpu).regression.get_or_init(|| {
            let (own, rows) = (self.gpu(gpu), self.readings(gpu).utilisation(MAX_SAMPLES));
            let healthy: Vec<_> = rows.filter(|&(time_ns, _)| own.is_healthy(time_ns)).collect();
            if healthy.len() < MIN_BASELINE_SAMPLES {
                return Regression::default();
            }
            // Samples from before the first traced call, or after the last, show nothing about calls.
            let (share_of, mut last_call_ns) = (|a, b| own.traced.share_of(a, b), i64::MIN);
            let point = |&(time_ns, busy): &(i64, Option<f64>)| {
                let share = share_of(time_ns - SECOND, time_ns);
                last_call_ns = if share > 0.0 { time_ns - SECOND } else { last_call_ns };
                let is_traced = last_call_ns >= time_ns - 300 * SECOND
                    || own.traced.within(time_ns - 300 * SECOND, time_ns + 300 * SECOND) > 0;
                busy.filter(|_| is_traced).map(|busy| (busy, share))
            };
            let traced: Vec<(f64, f64)> = healthy.iter().filter_map(point).collect();
            let level = |range: std::ops::RangeInclusive<f64>| {
                let levels: Vec<f64> = traced
                    .iter()
                    .filter(|(_, share)| range.contains(share))
                    .map(|(busy, _)| *busy)
                    .collect();
                mean(levels.iter().copied()).filter(|_| levels.len() >= 2 * MIN_BASELINE_SAMPLES)
            };
            let follows_calls =
                level(0.8..=1.0).zip(level(0.0..=0.0)).and_then(|(with, without)| match with {
                    _ if with >= 1.5 * without && with - without >= 0.1 => Some(true),
                    // A GPU that is idle under a call did not run it. Anything between may be stale samples.
                    _ if with < 0.02 => Some(false),
                    _ => None,
                });
            Regression { fit: UtilisationFit::of(traced.iter().copied()), follows_calls }
        })
    }

    /// The usual busy clock of the other GPUs of the same kind.
    pub(super) fn peers_clock(&self, gpu: &str) -> Option<f64> {
        let card = |name: &str| {
            self.inventory.gpus.get(name).and_then(|entry| entry.identity.card.as_ref())
        };
        let compute = || {
            let own = card(gpu)?;
            let is_peer = |name: &&Name| ***name != *gpu && card(name) == Some(own);
            let mut peers = Vec::from_iter(self.gpus.keys().filter(is_peer));
            peers.sort_unstable();
            median(peers.into_iter().take(MAX_PEERS).filter_map(|it| self.baseline(it).clock_mhz))
        };
        self.gpus.get(gpu).map_or_else(compute, |own| *own.peers_clock.get_or_init(compute))
    }

    /// How its utilisation follows traced work while nothing is wrong with it.
    pub fn usual_fit(&self, gpu: &str) -> Option<UtilisationFit> {
        self.regression(gpu).fit
    }

    /// Whether far more work runs on the GPU than traces show, as when they are sampled.
    pub fn is_mostly_untraced(&self, gpu: &str) -> bool {
        self.usual_fit(gpu).is_some_and(|fit| {
            fit.overall > MOSTLY_UNTRACED && fit.support >= MIN_UTIL_SAMPLES as f64
        })
    }

    /// Whether the GPU's utilisation bears out that the calls ran on it, if the samples can tell.
    pub fn follows_the_calls(&self, gpu: &str) -> Option<bool> {
        self.regression(gpu).follows_calls
    }
}

/// The samples taken while the GPU was at work. A small model never makes it very busy, so failing
/// those, any with some work count. Without utilisation, all do.
fn at_work(samples: &[Reading]) -> Vec<Reading> {
    let from = |least: f64| {
        samples
            .iter()
            .filter(|sample| sample.busy().is_none_or(|busy| busy >= least))
            .copied()
            .collect::<Vec<_>>()
    };
    Some(from(BUSY_UTIL)).filter(|busy| !busy.is_empty()).unwrap_or_else(|| from(ACTIVE_UTIL))
}
