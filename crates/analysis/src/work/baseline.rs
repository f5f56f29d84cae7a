//! How long each thing takes when it is healthy.
//!
//! Times are cut into short runs, replica by replica, and the healthy value is that of the faster
//! runs. So it holds when most of the data is sick, as long as about a sixth of it is not.

use std::collections::HashMap;

use gpublame_telemetry::time::{MINUTE, ms};

use super::{Replica, Served, Work, group};
use crate::Query;
use crate::reduce::{Hour, Name, Step};
use crate::stats::{median, quantile};

/// The baseline of an hour comes from this many hours before and after it, whatever the window.
pub const HOURS_BEFORE: i64 = 6;
pub const HOURS_AFTER: i64 = 2;
/// The run at this quantile is taken to be healthy, with all that are within noise of it.
const HEALTHY_QUANTILE: f64 = 0.15;
const LEAST_NOISE: f64 = 0.15;
const RUN_LENGTH: std::ops::RangeInclusive<usize> = 15..=500;
const RUNS_AN_HOUR: usize = 40;
/// A group with fewer times than this is measured against all groups together.
const LEAST_IN_GROUP: usize = 20;
/// A version is slower than the one before it from this ratio.
const SLOWER_VERSION: f64 = 1.2;

/// Calls that should take the same time: a healthy T4 is slower than an A10.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Kind {
    model: Name,
    version: Option<Name>,
    card: Option<Name>,
    entry: Option<Name>,
    split: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Part {
    Wait,
    Host,
    Gpu,
    /// In a batch of this size.
    Alone(u32),
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Measure {
    Call(Kind, Part),
    Own(Step),
    Whole(Step),
}

type Key = (Measure, Option<Name>);

/// A typical time.
#[derive(Debug, Clone, Copy)]
pub struct Typical {
    pub ms: f64,
    /// The deviation of the times' logarithms.
    pub spread: f64,
    pub count: usize,
}

/// An hour's runs.
#[derive(Debug, Default)]
pub struct Profile {
    runs: HashMap<Key, Vec<Typical>>,
    first_seen: HashMap<(Name, Name), i64>,
}

/// What a call would take in health, in milliseconds.
#[derive(Debug, Clone)]
pub struct Usual {
    pub wait: f64,
    pub host: Typical,
    /// GPU work in a batch of one, with the usual sharing.
    pub gpu: f64,
    /// GPU work in a batch of this call's size, with no sharing.
    pub alone: Typical,
    /// Where its version is slower than the one before: that version, and its work in a batch of one.
    pub before: Option<(Name, f64)>,
}

impl Usual {
    pub fn work(&self) -> f64 {
        self.host.ms + self.gpu
    }

    pub fn total(&self) -> f64 {
        self.wait + self.before.as_ref().map_or(self.work(), |before| before.1)
    }
}

fn kind(replica: &Replica, call: &Served) -> Kind {
    let (model, card, entry) =
        (replica.model.clone(), replica.card.clone(), replica.site.entry.clone());
    Kind { model, version: call.version.clone(), card, entry, split: call.split }
}

fn typical(times: &mut [f32]) -> Typical {
    let mut at = |share| quantile(times, share).unwrap_or(0.0);
    let (low, ms, high) = (at(0.16), at(0.5), at(0.84));
    Typical {
        ms,
        spread: if low > 0.0 { (high / low).ln() / 2.0 } else { 0.0 },
        count: times.len(),
    }
}

/// The times of each measure within each group, and in all together.
struct Times<M>(HashMap<(M, Option<Name>), Vec<f32>>);

impl<M: Clone + Eq + std::hash::Hash> Times<M> {
    fn push(&mut self, measure: M, group: &Option<Name>, ms: f64) {
        if group.is_some() {
            self.0.entry((measure.clone(), group.clone())).or_default().push(ms as f32);
        }
        self.0.entry((measure, None)).or_default().push(ms as f32);
    }
}

impl Profile {
    /// `work` is that of this hour alone.
    pub fn of(hour: &Hour, work: &Work, query: &Query) -> Profile {
        let mut profile = Profile::default();
        for replica in &work.replicas {
            let mut times = Times(HashMap::new());
            // A call that failed may have stopped early.
            for call in work.calls_of(replica).filter(|call| !call.error) {
                let parts = [
                    (Part::Wait, call.wait_ms),
                    (Part::Host, call.host_ms),
                    (Part::Alone(call.batch), call.alone_ms),
                ];
                for (part, ms) in
                    parts.into_iter().chain((call.batch == 1).then_some((Part::Gpu, call.gpu_ms)))
                {
                    times.push(Measure::Call(kind(replica, call), part), &call.group, ms);
                }
                if let Some(version) = &call.version {
                    let first = profile
                        .first_seen
                        .entry((replica.model.clone(), version.clone()))
                        .or_insert(call.start_ns);
                    *first = call.start_ns.min(*first);
                }
            }
            times.0.into_iter().for_each(|(key, times)| profile.add(key, times));
        }

        let mut times = Times(HashMap::new());
        for trace in hour.traces.iter().filter(|trace| !trace.odd) {
            let group = group(hour, trace, query);
            for node in hour.nodes_of(trace).iter().filter(|node| !node.error && !node.cut_short) {
                times.push((node.step, true), &group, ms(node.own_ns));
                if !hour.step(node).is_leaf && node.call.is_none() {
                    times.push((node.step, false), &group, ms(node.duration_ns()));
                }
            }
        }
        for (((step, own), group), times) in times.0 {
            let step = hour.steps[step as usize].clone();
            profile
                .add((if own { Measure::Own(step) } else { Measure::Whole(step) }, group), times);
        }
        profile
    }

    fn add(&mut self, key: Key, mut times: Vec<f32>) {
        let length = (times.len() / RUNS_AN_HOUR).clamp(*RUN_LENGTH.start(), *RUN_LENGTH.end());
        let length = times.len().div_ceil((times.len() / length).max(1));
        self.runs.entry(key).or_default().extend(times.chunks_mut(length).map(typical));
    }
}

/// The healthy times around one hour.
#[derive(Debug)]
pub struct Baseline {
    healthy: HashMap<Key, Typical>,
    /// For each model, its versions in the order in which they came.
    versions: HashMap<Name, Vec<(i64, Name)>>,
}

fn healthy(mut runs: Vec<Typical>) -> Option<Typical> {
    runs.sort_by(|a, b| a.ms.total_cmp(&b.ms).then(a.count.cmp(&b.count)));
    let at = |runs: &[Typical], share: f64| {
        let mut left = share * runs.iter().map(|run| run.count).sum::<usize>() as f64;
        runs.iter().copied().find(|run| {
            left -= run.count as f64;
            left <= 0.0
        })
    };
    let low = at(&runs, HEALTHY_QUANTILE)?;
    let spread = median(runs.iter().filter(|run| run.ms <= 2.0 * low.ms).map(|run| run.spread))?;
    let noise = LEAST_NOISE.max(4.0 * spread / (low.count as f64).sqrt()).min(1.0);
    let kept = &runs[..runs.partition_point(|run| run.ms <= low.ms * (1.0 + noise))];
    let spread = median(kept.iter().map(|run| run.spread))?;
    Some(Typical { ms: at(kept, 0.5)?.ms, spread, count: runs.iter().map(|run| run.count).sum() })
}

impl Baseline {
    pub fn of<'a>(profiles: impl Iterator<Item = &'a Profile>) -> Baseline {
        let mut runs: HashMap<&Key, Vec<Typical>> = HashMap::new();
        let mut first_seen: HashMap<&(Name, Name), i64> = HashMap::new();
        for profile in profiles {
            profile.runs.iter().for_each(|(key, own)| runs.entry(key).or_default().extend(own));
            for (key, &time) in &profile.first_seen {
                first_seen.entry(key).and_modify(|first| *first = time.min(*first)).or_insert(time);
            }
        }
        let mut versions: HashMap<Name, Vec<(i64, Name)>> = HashMap::new();
        for ((model, version), time) in first_seen {
            versions.entry(model.clone()).or_default().push((time, version.clone()));
        }
        versions.values_mut().for_each(|list| list.sort());
        Baseline {
            healthy: runs
                .into_iter()
                .filter_map(|(key, runs)| Some((key.clone(), healthy(runs)?)))
                .collect(),
            versions,
        }
    }

    fn get(&self, measure: Measure, group: &Option<Name>) -> Option<Typical> {
        let mut key = (measure, group.clone());
        let own = self.healthy.get(&key).filter(|own| own.count >= LEAST_IN_GROUP).copied();
        key.1 = None;
        own.or_else(|| self.healthy.get(&key).copied())
    }

    /// A step's usual own time.
    pub fn own(&self, step: &Step, group: &Option<Name>) -> Option<Typical> {
        self.get(Measure::Own(step.clone()), group)
    }

    /// The usual length of a span that has no children now and nearly always has some.
    pub fn without_its_children(&self, step: &Step, group: &Option<Name>) -> Option<Typical> {
        let as_leaf = step.is_leaf.then(|| self.own(step, &None).map_or(0, |own| own.count))?;
        let with_children = |is_hop| {
            self.get(Measure::Whole(Step { is_leaf: false, is_hop, ..step.clone() }), group)
        };
        [true, false]
            .into_iter()
            .filter_map(with_children)
            .max_by_key(|whole| whole.count)
            .filter(|whole| whole.count > 2 * as_leaf)
    }

    pub fn usual(&self, replica: &Replica, call: &Served) -> Option<Usual> {
        let kind = kind(replica, call);
        let part = |kind: &Kind, part| self.get(Measure::Call(kind.clone(), part), &call.group);
        let host = part(&kind, Part::Host)?;
        let mut sizes = (1..=call.batch.min(1024))
            .filter_map(|size| Some((f64::from(size), part(&kind, Part::Alone(size))?)));
        let (least, smallest) = sizes.next()?;
        // Large batches may have been seen only while the GPU was sick. But each further call adds
        // no more to a batch than the ones before it did, and never more than it takes alone.
        let (mut step, mut alone) = (smallest.ms / least, smallest);
        let mut last = least;
        for (size, seen) in sizes {
            let ms = seen.ms.clamp(alone.ms, alone.ms + step * (size - last));
            if seen.count >= LEAST_IN_GROUP {
                step = step.min(((ms - smallest.ms) / (size - least)) * 1.25 + 0.05 * smallest.ms);
            }
            (alone.ms, last) = (ms, size);
        }
        alone.ms += step * (f64::from(call.batch) - last);
        let gpu = part(&kind, Part::Gpu).map_or(smallest.ms, |gpu| gpu.ms);

        let before = self.version_before(&kind).and_then(|version| {
            let old = Kind { version: Some(version.clone()), ..kind.clone() };
            let (old_host, old_alone) =
                (part(&old, Part::Host)?, part(&old, Part::Alone(least as u32))?);
            let ratio = (host.ms + smallest.ms) / (old_host.ms + old_alone.ms);
            let enough = old_alone.count.min(host.count) >= *RUN_LENGTH.start() / 3;
            (enough && ratio >= SLOWER_VERSION).then(|| (version.clone(), (host.ms + gpu) / ratio))
        });
        // Where there has always been a queue, it is still not healthy to wait longer than to work.
        let wait = part(&kind, Part::Wait)?.ms.min(host.ms + gpu);
        Some(Usual { wait, host, gpu, alone, before })
    }

    /// The version that was there a while before this one came.
    fn version_before(&self, kind: &Kind) -> Option<&Name> {
        let versions = self.versions.get(&kind.model)?;
        let (came, _) =
            versions.iter().find(|(_, version)| Some(version) == kind.version.as_ref())?;
        versions
            .iter()
            .rfind(|(earlier, _)| earlier + MINUTE / 2 < *came)
            .map(|(_, version)| version)
    }

    /// [`Baseline::usual`] for every call.
    pub fn usual_for_all(&self, work: &Work) -> Vec<Option<Usual>> {
        let mut known = HashMap::new();
        let usual = |call: &Served| {
            let key =
                (call.replica, call.version.clone(), call.group.clone(), call.batch, call.split);
            known
                .entry(key)
                .or_insert_with(|| self.usual(&work.replicas[call.replica], call))
                .clone()
        };
        work.served.iter().map(usual).collect()
    }
}
