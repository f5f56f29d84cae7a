//! How long each thing takes when it is healthy.
//!
//! Times are cut into short runs, replica by replica, and the healthy value is that of the faster
//! runs. So it holds when most of the data is degraded, as long as about a sixth of it is not.

use gpublame_telemetry::stats::{median, quantile};
use gpublame_telemetry::time::{MINUTE, ms};
use gpublame_trace::{Name, Query};
use index_vec::IndexVec;
use rustc_hash::FxHashMap as HashMap;
use serde::{Deserialize, Serialize};

use crate::release::Release;
use crate::replicas::{CallIndex, ReplicaCalls, group};
use crate::thresholds::*;
use crate::traces::{HourTraces, SpanClass, is_one_in, sampling_stride};
use gpublame_pool::ServedCall;
use gpublame_telemetry::stats::weighted_quantile;

/// The baseline of an hour comes from this many hours before and after it, whatever the window.
pub const HOURS_BEFORE: i64 = 6;
pub const HOURS_AFTER: i64 = 2;
/// An hour's times are cut into about so many runs, of a length within these bounds.
const RUNS_AN_HOUR: usize = 40;
const RUN_LENGTH: std::ops::RangeInclusive<usize> = 15..=500;

/// Calls that should take the same time: a healthy T4 is slower than an A10.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Kind {
    model: Name,
    release: Release,
    card: Option<Name>,
    entry: Option<Name>,
    split: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
enum Part {
    Wait,
    Host,
    Gpu,
    /// GPU work in a batch of this size, had the GPU not been shared.
    Alone(u32),
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
enum Measure {
    Call(Kind, Part),
    SelfTime(SpanClass),
    Duration(SpanClass),
}

type Key = (Measure, Option<Name>);

/// A typical time.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct BaselineTime {
    pub ms: f64,
    /// The deviation of the times' logarithms.
    pub spread: f64,
    pub count: usize,
}

/// The medians of an hour's runs of times, and when each release of a model was first seen.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct BaselineRuns {
    runs: HashMap<Key, Vec<BaselineTime>>,
    first_seen: HashMap<(Name, Release), i64>,
}

/// What a call would take in health, in milliseconds.
#[derive(Debug, Clone)]
pub struct CallBaseline {
    pub wait: f64,
    pub host: BaselineTime,
    /// GPU work in a batch of one, with the usual sharing.
    pub gpu: f64,
    /// GPU work in a batch of this call's size, with no sharing.
    pub alone: BaselineTime,
    pub before: Option<FasterRelease>,
}

/// The release before a slower one.
#[derive(Debug, Clone)]
pub struct FasterRelease {
    pub release: Release,
    /// How many times as long the later one takes, and this one's work, both with a GPU to themselves.
    pub ratio: f64,
    pub alone_ms: f64,
    /// This one's work with its usual sharing.
    pub work_ms: f64,
}

impl CallBaseline {
    pub fn work(&self) -> f64 {
        self.host.ms + self.gpu
    }

    pub fn total(&self) -> f64 {
        self.wait + self.before.as_ref().map_or(self.work(), |before| before.work_ms)
    }
}

/// The [`CallBaseline`] of each call of a [`ReplicaCalls`].
pub struct CallBaselines {
    different: Vec<Option<CallBaseline>>,
    indexes: IndexVec<CallIndex, u32>,
}

impl std::ops::Index<CallIndex> for CallBaselines {
    type Output = Option<CallBaseline>;

    #[inline]
    fn index(&self, call: CallIndex) -> &Option<CallBaseline> {
        &self.different[self.indexes[call] as usize]
    }
}

fn kind(work: &ReplicaCalls, call: &ServedCall) -> Kind {
    let replica = &work.replicas[call.replica];
    let (model, card, entry) =
        (replica.model.clone(), replica.card.clone(), work.kind(call).entry.clone());
    Kind { model, release: work.kind(call).release.clone(), card, entry, split: call.split }
}

fn typical(times: &mut [f32]) -> BaselineTime {
    let [low, ms, high] = [0.16, 0.5, 0.84].map(|share| quantile(times, share).unwrap_or_default());
    BaselineTime {
        ms,
        spread: if low > 0.0 { (high / low).ln() / 2.0 } else { 0.0 },
        count: times.len(),
    }
}

/// The sets of traces that a trace is counted in: all together, and its group.
fn sets(group: &Option<Name>) -> impl Iterator<Item = Option<Name>> {
    [None].into_iter().chain(group.clone().map(Some))
}

impl BaselineRuns {
    /// `work` is that of this hour alone.
    pub fn of(hour: &HourTraces, work: &ReplicaCalls, query: &Query) -> BaselineRuns {
        let mut own_runs = BaselineRuns::default();
        for replica in &work.replicas {
            let mut times: HashMap<(Kind, Option<Name>), HashMap<Part, Vec<f32>>> =
                HashMap::default();
            // A call that failed may have stopped early.
            let calls: Vec<&ServedCall> =
                work.calls_of(replica).filter(|call| !call.error).collect();
            for alike in calls.chunk_by(|a, b| (a.kind, a.split) == (b.kind, b.split)) {
                let own = work.kind(alike[0]);
                for set in sets(&own.group) {
                    let times = times.entry((kind(work, alike[0]), set)).or_default();
                    let mut add = |part, calls: &[&ServedCall], ms: fn(&ServedCall) -> f64| {
                        let own = times.entry(part).or_default();
                        own.extend(calls.iter().map(|call| ms(call) as f32));
                    };
                    add(Part::Wait, alike, |call| call.wait_ms);
                    add(Part::Host, alike, |call| call.host_ms);
                    for calls in alike.chunk_by(|a, b| a.batch == b.batch) {
                        add(Part::Alone(calls[0].batch), calls, |call| call.alone_ms);
                        if calls[0].batch == 1 {
                            add(Part::Gpu, calls, |call| call.gpu_ms);
                        }
                    }
                }
                let first = own_runs
                    .first_seen
                    .entry((replica.model.clone(), own.release.clone()))
                    .or_insert(i64::MAX);
                *first = alike[0].start_ns.min(*first);
            }
            for ((kind, set), parts) in times {
                parts.into_iter().for_each(|(part, times)| {
                    own_runs.add((Measure::Call(kind.clone(), part), set.clone()), times)
                });
            }
        }
        // These are the self times and the durations of each span class, for each set of traces.
        let mut times: HashMap<Option<Name>, Vec<[Vec<f32>; 2]>> = HashMap::default();
        let is_leaf: Vec<bool> = hour.classes.iter().map(|class| class.is_leaf).collect();
        let stride = sampling_stride(hour.traces.len());
        for trace in hour.traces.iter().filter(|trace| !trace.has_invalid_times) {
            // A group may be small however large the hour is, so where there are groups all traces count.
            let group = group(hour, trace, query);
            if group.is_none() && !is_one_in(stride, trace.id) {
                continue;
            }
            for set in sets(&group) {
                let classes = times
                    .entry(set)
                    .or_insert_with(|| vec![Default::default(); hour.classes.len()]);
                for node in
                    hour.nodes_of(trace).iter().filter(|node| !node.error() && !node.cut_short())
                {
                    let [own, whole] = &mut classes[node.class as usize];
                    own.push(node.self_ms() as f32);
                    if !is_leaf[node.class as usize] && node.call().is_none() {
                        whole.push(ms(node.duration_ns()) as f32);
                    }
                }
            }
        }
        for (set, classes) in times {
            for (class, [own, whole]) in hour.classes.iter().zip(classes) {
                let measures = [
                    (Measure::SelfTime(class.clone()), own),
                    (Measure::Duration(class.clone()), whole),
                ];
                measures
                    .into_iter()
                    .filter(|(_, times)| !times.is_empty())
                    .for_each(|(measure, times)| own_runs.add((measure, set.clone()), times));
            }
        }
        own_runs.runs.values_mut().for_each(|runs| sort(runs));
        own_runs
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
    healthy: HashMap<Key, BaselineTime>,
    /// For each model, its releases in the order in which they came.
    releases: HashMap<Name, Vec<(i64, Release)>>,
}

/// Sorts the fastest first. Each hour's runs are sorted already, so for a baseline this only merges them.
fn sort(runs: &mut [BaselineTime]) {
    runs.sort_by(|a, b| a.ms.total_cmp(&b.ms).then(a.count.cmp(&b.count)));
}

fn healthy(mut runs: Vec<BaselineTime>) -> Option<BaselineTime> {
    sort(&mut runs);
    let at = |runs: &[BaselineTime], share| {
        weighted_quantile(runs, |run| run.count as f64, share).copied()
    };
    let low = at(&runs, HEALTHY_QUANTILE)?;
    let spread = median(runs.iter().filter(|run| run.ms <= 2.0 * low.ms).map(|run| run.spread))?;
    let noise = MIN_RUN_NOISE.max(4.0 * spread / (low.count as f64).sqrt()).min(1.0);
    let kept = &runs[..runs.partition_point(|run| run.ms <= low.ms * (1.0 + noise))];
    let spread = median(kept.iter().map(|run| run.spread))?;
    Some(BaselineTime {
        ms: at(kept, 0.5)?.ms,
        spread,
        count: runs.iter().map(|run| run.count).sum(),
    })
}

impl Baseline {
    pub fn of<'a>(hours: impl Iterator<Item = &'a BaselineRuns>) -> Baseline {
        let mut runs: HashMap<&Key, Vec<BaselineTime>> = HashMap::default();
        let mut first_seen: HashMap<&(Name, Release), i64> = HashMap::default();
        for own_runs in hours {
            own_runs.runs.iter().for_each(|(key, own)| runs.entry(key).or_default().extend(own));
            for (key, &time) in &own_runs.first_seen {
                first_seen.entry(key).and_modify(|first| *first = time.min(*first)).or_insert(time);
            }
        }
        let mut releases: HashMap<Name, Vec<(i64, Release)>> = HashMap::default();
        for ((model, release), time) in first_seen {
            releases.entry(model.clone()).or_default().push((time, release.clone()));
        }
        releases.values_mut().for_each(|list| list.sort());
        Baseline {
            healthy: runs
                .into_iter()
                .filter_map(|(key, runs)| Some((key.clone(), healthy(runs)?)))
                .collect(),
            releases,
        }
    }

    fn get(&self, measure: Measure, group: &Option<Name>) -> Option<BaselineTime> {
        let mut key = (measure, group.clone());
        let own = self.healthy.get(&key).filter(|own| own.count >= MIN_IN_GROUP).copied();
        key.1 = None;
        own.or_else(|| self.healthy.get(&key).copied())
    }

    /// The usual self time of a span class.
    pub fn self_time(&self, class: &SpanClass, group: &Option<Name>) -> Option<BaselineTime> {
        self.get(Measure::SelfTime(class.clone()), group)
    }

    /// The usual length of a span that has no children now and nearly always has some.
    pub fn without_its_children(
        &self,
        class: &SpanClass,
        group: &Option<Name>,
    ) -> Option<BaselineTime> {
        let as_leaf =
            class.is_leaf.then(|| self.self_time(class, &None).map_or(0, |own| own.count))?;
        let with_children = |is_hop| {
            self.get(
                Measure::Duration(SpanClass { is_leaf: false, is_hop, ..class.clone() }),
                group,
            )
        };
        [true, false]
            .into_iter()
            .filter_map(with_children)
            .max_by_key(|whole| whole.count)
            .filter(|whole| whole.count > 2 * as_leaf)
    }

    fn usual(&self, work: &ReplicaCalls, call: &ServedCall) -> Option<CallBaseline> {
        let kind = kind(work, call);
        let part =
            |kind: &Kind, part| self.get(Measure::Call(kind.clone(), part), &work.kind(call).group);
        let host = part(&kind, Part::Host)?;
        let mut sizes = (1..=call.batch.min(1024))
            .filter_map(|size| Some((f64::from(size), part(&kind, Part::Alone(size))?)));
        let (least, smallest) = sizes.next()?;
        // Large batches may have been seen only while the GPU was degraded. But each further call adds
        // no more to a batch than the ones before it did, and never more than it takes alone.
        let (mut slope, mut alone) = (smallest.ms / least, smallest);
        let mut last = least;
        for (size, seen) in sizes {
            let ms = seen.ms.clamp(alone.ms, alone.ms + slope * (size - last));
            if seen.count >= MIN_IN_GROUP {
                slope =
                    slope.min(((ms - smallest.ms) / (size - least)) * 1.25 + 0.05 * smallest.ms);
            }
            (alone.ms, last) = (ms, size);
        }
        alone.ms += slope * (f64::from(call.batch) - last);
        let gpu = part(&kind, Part::Gpu).map_or(smallest.ms, |gpu| gpu.ms);

        let mut wait = part(&kind, Part::Wait)?.ms;
        let before = self.release_before(&kind).and_then(|release| {
            let old = Kind { release: release.clone(), ..kind.clone() };
            let (old_host, old_alone) =
                (part(&old, Part::Host)?, part(&old, Part::Alone(least as u32))?);
            let alone_ms = old_host.ms + old_alone.ms;
            let ratio = (host.ms + smallest.ms) / alone_ms;
            let enough = old_alone.count.min(host.count) >= *RUN_LENGTH.start() / 3;
            (enough && ratio >= SLOWER_VERSION).then_some(())?;
            // A slower release may have had a queue all its life.
            wait = wait.min(part(&old, Part::Wait)?.ms);
            let work_ms = old_host.ms + part(&old, Part::Gpu).unwrap_or(old_alone).ms;
            Some(FasterRelease { release: release.clone(), ratio, alone_ms, work_ms })
        });
        // Where there has always been a queue, it is still not healthy to wait longer than to work.
        Some(CallBaseline { wait: wait.min(host.ms + gpu), host, gpu, alone, before })
    }

    /// The release that was there a while before this one came.
    fn release_before(&self, kind: &Kind) -> Option<&Release> {
        let releases = self.releases.get(&kind.model)?;
        let (came, _) = releases.iter().find(|(_, release)| *release == kind.release)?;
        releases
            .iter()
            .rfind(|(earlier, _)| earlier + MINUTE / 2 < *came)
            .map(|(_, release)| release)
    }

    pub fn usual_for_all(&self, work: &ReplicaCalls) -> CallBaselines {
        let (mut known, mut different) = (HashMap::default(), Vec::new());
        let index = |call: &ServedCall| {
            *known.entry((call.kind, call.batch, call.split)).or_insert_with(|| {
                different.push(self.usual(work, call));
                different.len() as u32 - 1
            })
        };
        CallBaselines { indexes: work.served.iter().map(index).collect(), different }
    }
}

#[cfg(test)]
mod tests {
    use gpublame_telemetry::TraceId;
    use gpublame_trace::Operation;

    use super::*;
    use crate::traces::{Node, Trace};

    /// The baseline of an hour of lone spans, which take 100 to 199 ms in turn.
    fn usual(traces: u32, query: &Query) -> BaselineTime {
        let class = SpanClass {
            stage: "verify".into(),
            operation: Operation { service: "api".into(), name: "verify".into() },
            is_leaf: true,
            is_hop: false,
            is_outgoing: false,
            role: Default::default(),
        };
        let node = |at: u32| {
            let ns = (100 + at % 100) as f32 * 1e6;
            Node { parent_and_flags: 0, class: 0, site: 0, times_ns: [0.0, ns, ns, ns], call: 0 }
        };
        let trace =
            |at: u32| Trace { id: TraceId(at.into()), nodes: at..at + 1, ..Trace::default() };
        let hour = HourTraces {
            classes: vec![class.clone()],
            nodes: (0..traces).map(node).collect(),
            traces: (0..traces).map(trace).collect(),
            ..HourTraces::default()
        };
        let runs = BaselineRuns::of(&hour, &ReplicaCalls::default(), query);
        Baseline::of([&runs].into_iter()).self_time(&class, &None).unwrap()
    }

    #[test]
    fn a_busy_hours_spans_are_sampled_unless_the_query_divides_them() {
        let (plain, divided) =
            (Query::default(), Query { by: Some("tenant".into()), ..Query::default() });
        assert_eq!(usual(16_000, &plain).count, 16_000);
        let (sampled, all) = (usual(40_000, &plain), usual(40_000, &divided));
        assert_eq!(all.count, 40_000);
        assert!((9_500..10_500).contains(&sampled.count), "{sampled:?}");
        assert!((sampled.ms / all.ms - 1.0).abs() < 0.01, "{sampled:?} {all:?}");
    }
}
