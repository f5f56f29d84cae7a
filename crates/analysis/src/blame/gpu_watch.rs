//! Each GPU's samples beside the traced work on it, and what is normal for it.

use std::cell::OnceCell;
use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use gpublame_telemetry::time::{MINUTE, SECOND};
use gpublame_telemetry::{Field, Values, throttle};

use crate::gpu::{Fleet, Reading, Readings, Roster};
use crate::reduce::Name;
use crate::work::Work;
use crate::work::episodes::Episode;
use gpublame_telemetry::stats::{Stretches, mean, median, quantile, share};

/// An idle GPU lowers its clock and its power by itself, so they are compared only from this utilisation.
pub const BUSY: f64 = 0.5;
/// Fewer samples than this do not show what is normal.
const LEAST_SAMPLES: usize = 5;
/// More than this show it no better.
const MOST_SAMPLES: usize = 600;
/// From this ratio of utilisation to traced work, untraced work is the rule and proves nothing.
const MOSTLY_UNTRACED: f64 = 1.5;

/// A GPU outside the episodes of slow work on it.
#[derive(Debug, Default)]
pub struct Normal {
    pub clock_mhz: Option<f64>,
    /// Watts at some utilisation, for comparing samples that were about as busy.
    pub power: Vec<(f64, f64)>,
    pub power_limit_w: Option<f64>,
    pub fullness: Option<f64>,
    /// The share of busy samples with a thermal bit, and with a power bit.
    pub hot_share: f64,
    pub capped_share: f64,
}

/// How a GPU answers to its calls outside those episodes. Every GPU is asked this, in every hour.
#[derive(Debug, Default)]
struct Answer {
    response: Option<Response>,
    /// Whether it is busier while traced calls run than while none does.
    follows_calls: Option<bool>,
}

/// How utilisation answers to traced GPU work.
#[derive(Debug, Clone, Copy)]
pub struct Response {
    /// All utilisation over all traced time. It holds when samples are stale, but not when traces are sampled.
    pub overall: f64,
    /// Utilisation in the very seconds of traced work. It holds under sampling.
    pub during_calls: f64,
    /// How many samples' worth of traced work it rests on.
    pub support: f64,
}

impl Response {
    /// Each sample's utilisation, and its traced share.
    fn of(samples: impl Iterator<Item = (f64, f64)>) -> Option<Response> {
        let (mut busy, mut traced, mut both, mut squared) = (0.0, 0.0, 0.0, 0.0);
        for (util, share) in samples {
            (busy, traced, both, squared) =
                (busy + util, traced + share, both + util * share, squared + share * share);
        }
        (traced > 0.0).then(|| Response {
            overall: busy / traced,
            during_calls: both / squared,
            support: traced,
        })
    }
}

#[derive(Default)]
struct Gpu<'a> {
    traced: Stretches,
    slow: Stretches,
    sampled: OnceCell<Stretches>,
    readings: OnceCell<Readings<'a>>,
    normal: OnceCell<Normal>,
    answer: OnceCell<Answer>,
}

impl Gpu<'_> {
    /// Whether no episode of slow work touches a sample's second.
    fn is_calm(&self, time_ns: i64) -> bool {
        self.slow.within(time_ns - SECOND, time_ns + 1) == 0
    }
}

pub struct Watch<'a> {
    fleets: Vec<&'a Fleet>,
    pub(super) roster: &'a Roster,
    gpus: FxHashMap<Name, Gpu<'a>>,
    nothing: Gpu<'a>,
    /// The pods that traces come from.
    pub(super) traced_pods: BTreeSet<Name>,
}

impl<'a> Watch<'a> {
    pub fn new(
        fleets: Vec<&'a Fleet>,
        roster: &'a Roster,
        work: &Work,
        episodes: &[Episode],
    ) -> Self {
        let names = fleets
            .iter()
            .flat_map(|fleet| fleet.gpus.keys())
            .chain(work.replicas.iter().flat_map(|replica| &replica.join.gpus));
        let gpus = names.cloned().collect::<BTreeSet<Name>>().into_iter().map(|name| {
            let users = work.replicas.iter().filter(|replica| replica.join.gpus.contains(&name));
            let traced =
                users.flat_map(|replica| work.calls_of(replica)).map(|call| call.on_gpu).collect();
            let own = episodes
                .iter()
                .filter(|episode| work.replicas[episode.replica].join.gpus.contains(&name));
            let slow = own.map(|episode| episode.at_most).collect();
            (name, Gpu { traced, slow, ..Default::default() })
        });
        let traced_pods =
            work.replicas.iter().filter_map(|replica| replica.site.pod.clone()).collect();
        Watch { gpus: gpus.collect(), fleets, roster, nothing: Gpu::default(), traced_pods }
    }

    fn gpu(&self, name: &str) -> &Gpu<'a> {
        self.gpus.get(name).unwrap_or(&self.nothing)
    }

    pub fn readings(&self, gpu: &str) -> &Readings<'a> {
        self.gpu(gpu).readings.get_or_init(|| {
            Readings::of(self.fleets.iter().filter_map(|&fleet| fleet.gpus.get(gpu)))
        })
    }

    pub fn fleets(&self) -> &[&'a Fleet] {
        &self.fleets
    }

    /// The times within a minute of one of the GPU's samples.
    pub fn sampled(&self, gpu: &str) -> &Stretches {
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
    pub fn traced(&self, gpu: &str) -> &Stretches {
        &self.gpu(gpu).traced
    }

    /// The share of a sample's second in which a traced call was on the GPU.
    pub(super) fn traced_share(&self, gpu: &str, sample: &Reading) -> f64 {
        self.traced(gpu).share_of(sample.time_ns - SECOND, sample.time_ns)
    }

    pub(super) fn utilisation(&self, gpu: &str, start: i64, end: i64) -> Option<f64> {
        mean(self.readings(gpu).between(start, end).iter().filter_map(Reading::busy))
    }

    pub(super) fn response(&self, gpu: &str, samples: &[Reading]) -> Option<Response> {
        Response::of(
            samples
                .iter()
                .filter_map(|sample| Some((sample.busy()?, self.traced_share(gpu, sample)))),
        )
    }

    pub(super) fn normal(&self, gpu: &str) -> &Normal {
        self.gpu(gpu).normal.get_or_init(|| {
            let own = self.gpu(gpu);
            let mut calm = self.readings(gpu).spread(i64::MIN, i64::MAX, MOST_SAMPLES);
            calm.retain(|sample| own.is_calm(sample.time_ns));
            if calm.len() < LEAST_SAMPLES {
                return Normal::default();
            }
            let busy = at_work(&calm);
            let mut clocks: Vec<f64> =
                busy.iter().filter_map(|sample| sample.get(Field::SmClock)).collect();
            Normal {
                // The upper quartile, in case slow work that no trace saw is among them.
                clock_mhz: quantile(&mut clocks, 0.75)
                    .filter(|_| clocks.len() >= LEAST_SAMPLES.min(3)),
                power: calm
                    .iter()
                    .filter_map(|sample| sample.busy().zip(sample.get(Field::Power)))
                    .filter(|pair| pair.0 > 0.0)
                    .collect(),
                power_limit_w: median(
                    calm.iter().filter_map(|sample| sample.get(Field::PowerLimit)),
                ),
                fullness: median(calm.iter().filter_map(|sample| sample.fullness())),
                hot_share: share(
                    busy.iter().filter_map(|sample| sample.has_reason(throttle::THERMAL)),
                )
                .unwrap_or(0.0),
                capped_share: share(
                    busy.iter().filter_map(|sample| sample.has_reason(throttle::POWER)),
                )
                .unwrap_or(0.0),
            }
        })
    }

    fn answer(&self, gpu: &str) -> &Answer {
        self.gpu(gpu).answer.get_or_init(|| {
            let (own, rows) = (self.gpu(gpu), self.readings(gpu).utilisation(MOST_SAMPLES));
            let calm: Vec<_> = rows.filter(|&(time_ns, _)| own.is_calm(time_ns)).collect();
            if calm.len() < LEAST_SAMPLES {
                return Answer::default();
            }
            // Samples from before the first traced call, or after the last, have no calls to answer to.
            let answer = |&(time_ns, busy): &(i64, Option<f64>)| {
                let share = own.traced.share_of(time_ns - SECOND, time_ns);
                let is_traced = share > 0.0
                    || own.traced.within(time_ns - 300 * SECOND, time_ns + 300 * SECOND) > 0;
                busy.filter(|_| is_traced).map(|busy| (busy, share))
            };
            let traced: Vec<(f64, f64)> = calm.iter().filter_map(answer).collect();
            let level = |range: std::ops::RangeInclusive<f64>| {
                let levels: Vec<f64> = traced
                    .iter()
                    .filter(|(_, share)| range.contains(share))
                    .map(|(busy, _)| *busy)
                    .collect();
                mean(levels.iter().copied()).filter(|_| levels.len() >= 2 * LEAST_SAMPLES)
            };
            let follows_calls =
                level(0.8..=1.0).zip(level(0.0..=0.0)).and_then(|(with, without)| match with {
                    _ if with >= 1.5 * without && with - without >= 0.1 => Some(true),
                    // Idle under a call, or busy whatever the calls do. Anything between may be stale samples.
                    _ if with < 0.02 => Some(false),
                    _ => None,
                });
            Answer { response: Response::of(traced.iter().copied()), follows_calls }
        })
    }

    /// The usual busy clock of the other GPUs of the same kind.
    pub(super) fn peers_clock(&self, gpu: &str) -> Option<f64> {
        let card =
            |name: &str| self.roster.gpus.get(name).and_then(|entry| entry.identity.card.as_ref());
        let mut peers: Vec<&Name> = self
            .gpus
            .keys()
            .filter(|name| ***name != *gpu && card(name).is_some() && card(name) == card(gpu))
            .collect();
        peers.sort_unstable();
        median(peers.into_iter().take(8).filter_map(|name| self.normal(name).clock_mhz))
    }

    /// How its utilisation answers to traced work while nothing is wrong with it.
    pub fn usual_response(&self, gpu: &str) -> Option<Response> {
        self.answer(gpu).response
    }

    /// Whether far more work runs on the GPU than traces show, as when they are sampled.
    pub fn is_mostly_untraced(&self, gpu: &str) -> bool {
        self.usual_response(gpu)
            .is_some_and(|response| response.overall > MOSTLY_UNTRACED && response.support >= 3.0)
    }

    /// Whether the GPU's utilisation bears out that the calls ran on it, if the samples can tell.
    pub fn follows_the_calls(&self, gpu: &str) -> Option<bool> {
        self.answer(gpu).follows_calls
    }
}

/// The samples taken while the GPU was at work. A small model never makes it very busy, so failing
/// those, any with some work count. Without utilisation, all do.
pub fn at_work(samples: &[Reading]) -> Vec<Reading> {
    let from = |least: f64| {
        samples
            .iter()
            .filter(|sample| sample.busy().is_none_or(|busy| busy >= least))
            .copied()
            .collect::<Vec<_>>()
    };
    Some(from(BUSY)).filter(|busy| !busy.is_empty()).unwrap_or_else(|| from(0.05))
}
