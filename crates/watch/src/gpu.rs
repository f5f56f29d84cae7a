//! What is known of one GPU now.

use std::collections::{BTreeMap, VecDeque};

use gpublame_telemetry::stats::IntervalSet;
use gpublame_telemetry::throttle::{self, BUSY_UTIL, CLOCK_FELL_FAR, Reason};
use gpublame_telemetry::time::{MINUTE, SECOND};
use gpublame_telemetry::{Field, GpuSample, Process, Values};
use gpublame_trace::{Identity, Name, ReplicaId};

use crate::Subject;

/// A reading this much older than the GPU's newest is no longer shown.
const FRESH_NS: i64 = 5 * MINUTE;
/// The fields of one scrape, or of two sources that each sample every second, lie within this time.
const ONE_READING_NS: i64 = 2 * SECOND;
/// A model has left a GPU when others have had calls there for this long and it has had none.
const LEFT_NS: i64 = 15 * MINUTE;
/// Utilisation is divided among models over a window of this length.
const SPLIT_NS: i64 = MINUTE;
/// The most utilisation samples, and the most intervals of one model's GPU work, that are kept.
const MAX_KEPT: usize = 4096;
/// A violation counter also adds up blips. They count towards the alert, but make no throttle event.
const LEAST_EVENT_SHARE: f64 = 0.25;
/// A sample with none of these fields says nothing about throttling.
pub(crate) const THROTTLE_FIELDS: [Field; 4] =
    [Field::ThrottleReasons, Field::SmClock, Field::ThermalViolation, Field::PowerViolation];

/// Why a GPU is throttled.
#[derive(Debug, Clone, Copy, PartialEq)]
#[allow(missing_docs)]
pub enum Throttle {
    Thermal,
    Power,
    Unknown,
}

impl Throttle {
    /// Every reason.
    pub const ALL: [Throttle; 3] = [Throttle::Thermal, Throttle::Power, Throttle::Unknown];

    /// The name in labels.
    pub fn name(self) -> &'static str {
        match self {
            Throttle::Thermal => "thermal",
            Throttle::Power => "power",
            Throttle::Unknown => "unknown",
        }
    }
}

/// One model's recent use of a GPU.
#[derive(Debug, Default)]
struct User {
    pod: Option<Name>,
    last_ns: i64,
    weight: f64,
    on_gpu: VecDeque<(i64, i64)>,
}

/// One GPU's newest readings, and who uses it.
#[derive(Debug, Default)]
pub struct Gpu {
    /// Which GPU it is.
    pub identity: Identity,
    /// The time of its newest sample. None while only calls have named it.
    pub newest_ns: Option<i64>,
    /// The workloads that hold it.
    pub pods: Vec<String>,
    /// Its memory by process, where that is known.
    pub processes: Vec<Process>,
    /// Why it is throttled, if it is.
    pub throttle: Option<Throttle>,
    /// How often throttling has begun, for each [`Throttle`] reason.
    pub throttle_events: [u64; 3],
    /// The share of its newest sample's time for which it was throttled, from 0 to 1.
    pub(crate) throttled_share: f64,
    counter_shares: [Option<f64>; Reason::ALL.len()],
    readings: [Option<(i64, f64)>; Field::ALL.len()],
    utilisation: VecDeque<(i64, f64)>,
    best_clock_mhz: f64,
    users: BTreeMap<Name, User>,
}

impl Values for Gpu {
    fn stated(&self, field: Field) -> Option<f64> {
        self.readings[field as usize]
            .filter(|&(time, _)| Some(time + FRESH_NS) >= self.newest_ns)
            .map(|(_, value)| value)
    }
}

impl Gpu {
    /// Up to 4.8.2, dcgm-exporter writes no clock event for a GPU whose bits are all 0. So a later
    /// reading of the same kind that lacks the bits has none set. Gives such a sample with its zero.
    pub(crate) fn with_cleared_bits(&self, sample: &GpuSample) -> Option<GpuSample> {
        let (stated_ns, _) = self.readings[Field::ThrottleReasons as usize]?;
        let is_scrape = sample.stated(Field::SmClock).or(sample.stated(Field::Temp)).is_some();
        let lacks_bits = is_scrape && sample.stated(Field::ThrottleReasons).is_none();
        let is_later = sample.time_ns - stated_ns > ONE_READING_NS;
        (lacks_bits && is_later).then(|| {
            let mut cleared = sample.clone();
            cleared.record(Field::ThrottleReasons, 0.0);
            cleared
        })
    }

    /// Keeps the readings that are newer than its own. If throttling began with them, gives the reason.
    pub(crate) fn add(&mut self, sample: &GpuSample) -> Option<Throttle> {
        let now = sample.time_ns;
        for (reason, share) in Reason::ALL.into_iter().zip(&mut self.counter_shares) {
            if let Some(seconds) = sample.stated(reason.counter())
                && let Some((then, earlier)) = self.readings[reason.counter() as usize]
                && then < now
            {
                *share = throttle::counter_share(seconds - earlier, now - then);
            }
        }
        if self.newest_ns.is_none_or(|newest| now >= newest) {
            // A worker's allocator metrics name only its own pod, so they add to the list and do not replace it.
            let allocator = [Field::AllocatorReserved, Field::AllocatorFragmented];
            if self.newest_ns == Some(now) || allocator.iter().any(|&it| sample.get(it).is_some()) {
                self.pods.extend(sample.pods.iter().cloned());
                self.pods.sort_unstable();
                self.pods.dedup();
            } else {
                self.pods.clone_from(&sample.pods);
            }
            if sample.stated(Field::VramUsed).is_some() {
                self.processes.clone_from(&sample.processes);
            }
            self.newest_ns = Some(now);
        }
        for (field, slot) in Field::ALL.into_iter().zip(&mut self.readings) {
            if let Some(value) = sample.stated(field)
                && slot.is_none_or(|(then, old)| now > then || (now == then && value > old))
            {
                *slot = Some((now, value));
            }
        }
        if let Some(util) = sample
            .get(Field::Util)
            .filter(|_| self.utilisation.back().is_none_or(|last| last.0 < now))
        {
            self.utilisation.push_back((now, util));
            while self.utilisation.len() > MAX_KEPT || self.utilisation[0].0 < now - 4 * SPLIT_NS {
                self.utilisation.pop_front();
            }
        }
        THROTTLE_FIELDS.iter().find_map(|&field| sample.stated(field))?;
        let throttle = self.judge_throttling();
        let before = std::mem::replace(&mut self.throttle, throttle);
        throttle
            .filter(|_| before != throttle)
            .inspect(|&reason| self.throttle_events[reason as usize] += 1)
    }

    fn judge_throttling(&mut self) -> Option<Throttle> {
        let clock = self.get(Field::SmClock).filter(|_| self.is_busy());
        self.best_clock_mhz = self.best_clock_mhz.max(clock.unwrap_or(0.0));
        // Many cards never reach their maximum clock under load, but no healthy one runs at half of it.
        let lowest_usual = CLOCK_FELL_FAR * self.get(Field::MaxSmClock).unwrap_or(0.0);
        let usual = self.best_clock_mhz.max(lowest_usual);
        let fell = clock.is_some_and(|clock| clock < CLOCK_FELL_FAR * usual);
        let share = |of: Reason| self.stated(of.counter()).and(self.counter_shares[of as usize]);
        let found = throttle::throttled(self, share, fell);
        self.throttled_share = found.share;
        (found.share >= LEAST_EVENT_SHARE).then_some(match found.reason {
            Some(Reason::Thermal) => Throttle::Thermal,
            Some(Reason::Power) => Throttle::Power,
            _ => Throttle::Unknown,
        })
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.busy().is_none_or(|busy| busy >= BUSY_UTIL)
    }

    /// Notes that a model uses it from `first_ns` to `last_ns`, and forgets the models that had left by then.
    pub(crate) fn add_user(
        &mut self,
        model: &Name,
        pod: &Option<Name>,
        first_ns: i64,
        last_ns: i64,
    ) {
        let user = self.users.entry(model.clone()).or_default();
        user.last_ns = user.last_ns.max(last_ns);
        user.pod.clone_from(pod);
        self.users.retain(|_, user| user.last_ns >= first_ns - LEFT_NS);
    }

    pub(crate) fn add_call(
        &mut self,
        model: &Name,
        site: &ReplicaId,
        on_gpu: (i64, i64),
        weight: f64,
    ) {
        self.add_user(model, &site.pod, on_gpu.1, on_gpu.1);
        let Some(user) = self.users.get_mut(model) else { return };
        user.weight = weight;
        user.on_gpu.push_back(on_gpu);
        while user.on_gpu.len() > MAX_KEPT || user.on_gpu[0].1 < on_gpu.1 - 4 * SPLIT_NS {
            user.on_gpu.pop_front();
        }
    }

    pub(crate) fn last_call_ns(&self) -> Option<i64> {
        self.users.values().map(|user| user.last_ns).max()
    }

    /// The models whose calls run on it.
    pub fn models(&self) -> impl Iterator<Item = &Name> {
        let is_here = |user: &User| {
            self.pods.is_empty()
                || user.pod.as_ref().is_none_or(|pod| self.pods.iter().any(|held| **held == **pod))
        };
        let newest = self.newest_ns.unwrap_or(0);
        self.users
            .iter()
            .filter(move |(_, user)| user.last_ns >= newest - LEFT_NS || is_here(user))
            .map(|(model, _)| model)
    }

    /// Its recent utilisation, oldest first.
    pub fn utilisation(&self) -> impl DoubleEndedIterator<Item = f64> {
        self.utilisation.iter().map(|sample| sample.1)
    }

    /// Divides the last minute's utilisation among the models, and gives the unattributed rest. A GPU's
    /// only model gets all of it. Traces arrive `late_ns` after the samples.
    pub(crate) fn split(&self, late_ns: i64) -> Option<(Vec<(&Name, f64)>, f64)> {
        let (&(first, _), &(newest, latest)) =
            (self.utilisation.front()?, self.utilisation.back()?);
        let last_call = self.last_call_ns().unwrap_or(0);
        let end = last_call.clamp(newest - late_ns.min(2 * SPLIT_NS), newest);
        let samples =
            self.utilisation.iter().filter(|sample| (end - SPLIT_NS..=end).contains(&sample.0));
        let util =
            gpublame_telemetry::stats::mean(samples.map(|sample| sample.1)).unwrap_or(latest);
        let models: Vec<&Name> = self.models().collect();
        if let ([only], true) = (&models[..], self.pods.len() <= 1) {
            return Some((vec![(only, util)], 0.0));
        }
        let first_calls = self.users.values().filter_map(|user| user.on_gpu.front());
        let first = first_calls.map(|call| call.0).fold(first, i64::min);
        let traced = |model: &Name| {
            let User { on_gpu, weight, .. } = &self.users[model];
            let kept_from = if on_gpu.len() == MAX_KEPT { on_gpu[0].0 } else { first };
            let busy = IntervalSet::from_iter(on_gpu.iter().copied());
            100.0 * weight * busy.share_of((end - SPLIT_NS).max(kept_from), end)
        };
        let mut parts = Vec::from_iter(models.into_iter().map(|model| (model, traced(model))));
        let sum: f64 = parts.iter().map(|(_, pct)| pct).sum();
        parts.iter_mut().filter(|_| sum > util).for_each(|(_, pct)| *pct *= util / sum);
        Some((parts, (util - sum).max(0.0)))
    }

    /// `host/index`, or else its name.
    pub fn label(&self, name: &str) -> String {
        self.identity.label().unwrap_or_else(|| name.into())
    }

    /// Its models, pods and node.
    pub fn subject(&self, name: &str) -> Subject {
        let joined = |mut names: Vec<&str>| {
            names.sort_unstable();
            names.dedup();
            (!names.is_empty()).then(|| names[..names.len().min(8)].join(","))
        };
        let traced_pods =
            || joined(self.users.values().filter_map(|user| user.pod.as_deref()).collect());
        Subject {
            gpu: Some(name.into()),
            model: joined(self.models().map(|model| &**model).collect()),
            pod: joined(self.pods.iter().map(String::as_str).collect()).or_else(traced_pods),
            node: self.identity.id.host.clone(),
            ..Subject::default()
        }
    }
}
