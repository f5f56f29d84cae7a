//! From an hour's traces and calls to its [`Profile`].

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use gpublame_pool::ServedCall;
use gpublame_telemetry::stats::{mean, median, quantile};
use gpublame_telemetry::time::{MINUTE, Window, ms};
use gpublame_telemetry::xid;
use gpublame_trace::{Name, Query};
use rustc_hash::FxHashMap;

use super::plateaus::{Point, plateaus};
use super::profile::*;
use crate::gpu::{GpuUsage, Interval, Joined};
use crate::release::Release;
use crate::replicas::{PoolCalls, Replica, ReplicaCalls, group};
use crate::site::{Cohort, site_of};
use crate::traces::HourTraces;

/// An hour's times are cut into about so many runs, of a length within these bounds. Runs that do not
/// differ are then merged.
const RUNS_AN_HOUR: usize = 40;
const RUN_LENGTH: std::ops::RangeInclusive<usize> = 15..=500;
/// Runs whose medians are within this share of each other are one stretch.
const SAME_LEVEL: f64 = 0.06;
/// A difference far below this is no level of its own, however large its ratio.
const NO_TIME_MS: f64 = 0.5;
/// Until batches of different sizes show better, each call adds all of its GPU work and no host work.
pub(super) const UNKNOWN_GROWTH: [f64; 2] = [0.0, 1.0];
/// Batches this many turns apart are compared. A slow batch makes the very next one larger.
const GROWTH_LAG: usize = 3;
/// How batches grow is judged from at least and at most so many pairs.
const GROWTH_PAIRS: std::ops::RangeInclusive<usize> = 3..=2000;

impl Profile {
    /// `work` is that of this hour alone. The GPUs' figures are added by [`Profile::with_gpus`].
    pub fn of(hour: &HourTraces, number: i64, work: &ReplicaCalls, query: &Query) -> Profile {
        let starts = || {
            hour.traces.iter().filter(|trace| !trace.has_invalid_times).map(|trace| trace.start_ns)
        };
        let sites = Vec::from_iter(hour.labels.iter().map(site_of));
        let mut profile = Profile {
            seen: starts()
                .min()
                .zip(starts().max())
                .map(|(since, last)| Window { since, until: last + 1 }),
            loads: work.pools.iter().filter_map(|pool| load(work, pool, number)).collect(),
            verifications: verifications(hour, &sites),
            versions: versions(hour, &sites),
            ..Profile::default()
        };
        let (spans, ()) = rayon::join(|| spans(hour, &sites, query), || profile.add_calls(work));
        Profile { spans, ..profile }
    }

    /// Only the times of each group, where the query divides traces into groups.
    pub fn of_groups(self) -> Profile {
        Profile { replicas: self.replicas, spans: self.spans, ..Profile::default() }
    }

    /// The intervals whose samples [`Profile::with_gpus`] needs.
    pub fn intervals(&self) -> Vec<Interval> {
        let stretches = self.replicas.iter().flat_map(|replica| &replica.stretches);
        stretches
            .flat_map(|stretch| stretch.gpus.iter().map(|gpu| gpu.interval(stretch.during)))
            .collect()
    }

    pub fn with_gpus(mut self, gpus: &GpuUsage, joined: &Joined) -> Profile {
        for stretch in self.replicas.iter_mut().flat_map(|replica| &mut replica.stretches) {
            for gpu in &mut stretch.gpus {
                let name = gpu.key.name.clone();
                gpu.key = Arc::new(GpuKey { label: gpus.inventory.label(&name), name });
                gpu.stats = joined.get(&gpu.interval(stretch.during)).into();
            }
        }
        for gpu in BTreeSet::from_iter(gpus.fleets().iter().flat_map(|fleet| fleet.gpus.keys())) {
            let faults = gpus
                .xids(gpu)
                .iter()
                .filter(|(time_ns, code)| *time_ns > i64::MIN && xid::is_gpu_fault(*code));
            self.xids.extend(faults.map(|&(time_ns, code)| Xid {
                gpu: gpu.clone(),
                time_ns,
                code,
            }));
        }
        self
    }

    fn add_calls(&mut self, work: &ReplicaCalls) {
        let mut by_kind = BTreeMap::<WorkKind, Vec<(&Replica, Vec<&ServedCall>)>>::new();
        for replica in &work.replicas {
            let mut alike = BTreeMap::<_, Vec<_>>::new();
            // A call that failed may have stopped early.
            let calls = Vec::from_iter(work.calls_of(replica).filter(|call| !call.error));
            for run in calls.chunk_by(|a, b| (a.kind, a.split) == (b.kind, b.split)) {
                let own = work.kind(run[0]);
                alike
                    .entry((&own.entry, run[0].split, &own.release, &own.group))
                    .or_default()
                    .extend(run);
            }
            for calls in alike.into_values() {
                by_kind.entry(work.work_kind(calls[0])).or_default().push((replica, calls));
            }
        }
        for (kind, replicas) in by_kind {
            let growth = growth(&kind, replicas.iter().map(|(_, calls)| &calls[..]));
            let shares =
                growth.as_ref().map_or(UNKNOWN_GROWTH, |growth| growth.shares.map(f64::from));
            self.growth.extend(growth);
            for (replica, calls) in replicas {
                let first = work.kind(calls[0]);
                let key = ReplicaKey {
                    kind: kind.clone(),
                    release: first.release.clone(),
                    group: first.group.clone(),
                    name: replica.name.clone(),
                    process: replica.site.process(),
                    service: replica.site.service.clone(),
                    stage: first.stage.clone(),
                };
                self.replicas.push(ReplicaProfile {
                    key: key.into(),
                    weight: mean(calls.iter().map(|call| call.weight)).unwrap_or(1.0) as f32,
                    is_timed: calls.iter().all(|call| call.is_timed()),
                    overlaps: replica.overlaps,
                    is_joined_by_index: replica.is_joined_by_index(),
                    stretches: stretches(replica, &calls, shares),
                });
            }
        }
    }
}

impl GpuStretch {
    fn interval(&self, window: Window) -> Interval {
        Interval { gpu: self.key.name.clone(), window }
    }
}

fn run_length(count: usize) -> usize {
    let length = (count / RUNS_AN_HOUR).clamp(*RUN_LENGTH.start(), *RUN_LENGTH.end());
    count.div_ceil((count / length).max(1)).max(1)
}

/// The indexes at which some times, in order, move to another level. `beside_ms` is what they are weighed within.
fn level_starts(times: &[f32], beside_ms: f64) -> Vec<usize> {
    let length = run_length(times.len());
    if length >= times.len() {
        return vec![0];
    }
    let point = |run: &mut [f32]| {
        let Times { median, spread, count, .. } = Times::of(run);
        let whole = f64::from(median) + beside_ms;
        let spread = f64::from(spread * median) / whole;
        let error = (1.25 * spread / f64::from(count).sqrt()).hypot(SAME_LEVEL / 4.0);
        Point { during: Window::ALL, log: whole.ln(), error, count: count.into() }
    };
    let points = Vec::from_iter(times.to_vec().chunks_mut(length).map(point));
    plateaus(&points, SAME_LEVEL).iter().map(|plateau| plateau.points.start * length).collect()
}

fn ranges(starts: BTreeSet<usize>, count: usize) -> Vec<Range<usize>> {
    let ends = starts.iter().copied().skip(1).chain([count]);
    starts.iter().zip(ends).map(|(&start, end)| start..end).collect()
}

/// Compares batches that are near in time, so that a slow stretch with large batches does not pass for growth.
fn growth<'a>(
    kind: &WorkKind,
    replicas: impl Iterator<Item = &'a [&'a ServedCall]>,
) -> Option<Growth> {
    let mut pairs = Vec::new();
    for calls in replicas.filter(|calls| calls.iter().any(|call| call.batch > 1)) {
        let mut batches = calls.to_vec();
        batches.dedup_by_key(|call| call.on_gpu.until);
        let apart = batches.iter().copied().zip(batches.iter().copied().skip(GROWTH_LAG));
        pairs.extend(apart.filter(|(a, b)| a.batch != b.batch));
    }
    let contrast =
        |(a, b): &(&ServedCall, &ServedCall)| (f64::from(a.batch) / f64::from(b.batch)).ln().abs();
    pairs.sort_by(|a, b| contrast(b).total_cmp(&contrast(a)));
    pairs.truncate(*GROWTH_PAIRS.end());
    let best = |time_ms: fn(&ServedCall) -> f64| {
        let misfit = |share: f64| -> f64 {
            let alone = |call: &ServedCall| {
                time_ms(call).max(1e-3) / (1.0 + share * f64::from(call.batch - 1))
            };
            pairs.iter().map(|(a, b)| (alone(a) / alone(b)).ln().abs()).sum()
        };
        // Small shares matter most, since they come with large batches.
        let shares = (0..=32).map(|step| (f64::from(step) / 32.0).powi(2));
        let misfits = shares.map(|share| (misfit(share), share));
        misfits.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(0.0, |(_, share)| share as f32)
    };
    GROWTH_PAIRS.contains(&pairs.len()).then(|| Growth {
        kind: kind.clone(),
        shares: [best(|call| call.host_ms), best(|call| call.alone_ms)],
        support: pairs.iter().map(|pair| contrast(pair).powi(2)).sum::<f64>() as f32,
    })
}

fn stretches(replica: &Replica, calls: &[&ServedCall], growth: [f64; 2]) -> Box<[Stretch]> {
    let alone = |part: usize, time_ms: fn(&ServedCall) -> f64| {
        let of_one =
            |call: &&ServedCall| time_ms(call) / (1.0 + growth[part] * f64::from(call.batch - 1));
        Vec::from_iter(calls.iter().map(|call| of_one(call) as f32))
    };
    let mut host = alone(0, |call| call.host_ms);
    let mut gpu = alone(1, |call| call.alone_ms);
    let mut starts = BTreeSet::from_iter(level_starts(&gpu, NO_TIME_MS));
    if calls[0].split {
        let gpu_ms = quantile(&mut gpu.clone(), 0.5).unwrap_or(0.0);
        starts.extend(level_starts(&host, NO_TIME_MS + gpu_ms / 2.0));
    }
    let length = run_length(calls.len());
    let stretch = |range: Range<usize>| {
        let own = &calls[range.clone()];
        let typical = |calls: &[&ServedCall], figure: fn(&ServedCall) -> f64| {
            median(calls.iter().map(|call| figure(call))).unwrap_or(0.0)
        };
        let calm = |figure: &dyn Fn(&[&ServedCall]) -> f64| {
            quantile(&mut Vec::from_iter(own.chunks(length).map(figure)), 1.0 / 3.0).unwrap_or(0.0)
                as f32
        };
        let batch = typical(own, |call| call.batch.into());
        let in_a_batch = |part: usize, times: &mut [f32]| {
            times.iter_mut().for_each(|time| *time *= (1.0 + growth[part] * (batch - 1.0)) as f32);
            Times::of(times)
        };
        let until =
            calls.get(range.end).map_or(own[own.len() - 1].end_ns + 1, |next| next.start_ns);
        let unread = |name: &Name| GpuStretch {
            key: Arc::new(GpuKey { name: name.clone(), label: String::new() }),
            stats: Default::default(),
        };
        Stretch {
            during: Window { since: own[0].start_ns, until },
            batch: batch as f32,
            host: in_a_batch(0, &mut host[range.clone()]),
            gpu: in_a_batch(1, &mut gpu[range]),
            wait_ms: calm(&|run| typical(run, |call| call.wait_ms)),
            sharing: calm(&|run| {
                typical(run, |call| call.gpu_ms) / typical(run, |call| call.alone_ms).max(1e-3)
            }),
            gpus: replica.join.gpus.iter().map(unread).collect(),
        }
    };
    ranges(starts, calls.len()).into_iter().map(stretch).collect()
}

fn load(work: &ReplicaCalls, pool: &PoolCalls, number: i64) -> Option<LoadProfile> {
    let all = pool.requests.all();
    let (first, last) = all.first().zip(all.last())?;
    let minute = |at: i64| {
        let since = Window::hour(number).since + at * MINUTE;
        let requests = pool.requests_in(Window { since, until: since + MINUTE });
        let middle = since + MINUTE / 2;
        let surely_serves = |member: &&crate::replicas::Member| {
            let ends = member.places.first().zip(member.places.last());
            member.serves_at(middle)
                && ends.is_some_and(|(&first, &last)| {
                    (pool.sent_ns[first]..pool.sent_ns[last]).contains(&middle)
                })
        };
        Minute {
            requests: requests.len() as u32,
            first_attempts: requests.iter().map(|request| request.first_attempts).sum(),
            replicas: pool.members.iter().filter(surely_serves).count() as u32,
        }
    };
    let moments = (1..20).map(|part| pool.sent_ns[pool.sent_ns.len() * part / 20]);
    let commonest = work
        .kinds
        .iter()
        .filter(|kind| pool.replicas.contains(&kind.replica))
        .max_by_key(|kind| kind.calls)?;
    Some(LoadProfile {
        pool: pool.id.clone(),
        stage: commonest.stage.clone(),
        service: work.replicas[commonest.replica].site.service.clone(),
        weight: mean(all.iter().map(|request| request.weight))? as f32,
        seen: Window { since: first.start_ns, until: last.start_ns + 1 },
        minutes: (0..60).map(minute).collect(),
        replicas: median(moments.map(|time| pool.serving_at(time) as f64))? as u32,
    })
}

/// Some spans' times, in the order of their traces.
#[derive(Default)]
struct Timeline {
    starts_ns: Vec<i64>,
    times_ms: Vec<f32>,
}

impl Timeline {
    fn push(&mut self, start_ns: i64, time_ms: f64) {
        self.starts_ns.push(start_ns);
        self.times_ms.push(time_ms as f32);
    }

    fn stretches(mut self) -> Box<[(Window, Times)]> {
        let count = self.times_ms.len();
        let starts = BTreeSet::from_iter(level_starts(&self.times_ms, NO_TIME_MS));
        let stretch = |range: Range<usize>| {
            let until =
                self.starts_ns.get(range.end).copied().unwrap_or(self.starts_ns[count - 1] + 1);
            (
                Window { since: self.starts_ns[range.start], until },
                Times::of(&mut self.times_ms[range]),
            )
        };
        ranges(starts, count).into_iter().filter(|range| !range.is_empty()).map(stretch).collect()
    }
}

#[derive(Default)]
struct SpanTimes {
    own: Timeline,
    whole: Timeline,
    is_beside_models: bool,
}

fn spans(hour: &HourTraces, sites: &[Name], query: &Query) -> Vec<SpanProfile> {
    let mut callees = BTreeMap::new();
    let callee_of_site = Vec::from_iter(hour.sites.iter().map(|site| {
        let next = callees.len() as u32;
        *callees.entry((Name::from(site.replica()), site.service.clone())).or_insert(next)
    }));
    let mut cohorts = FxHashMap::<Cohort, FxHashMap<(u32, Option<u32>), SpanTimes>>::default();
    let mut leads_to = Vec::new();
    for trace in hour.traces.iter().filter(|trace| !trace.has_invalid_times) {
        let cohort =
            Cohort { site: sites[trace.resource].clone(), group: group(hour, trace, query) };
        let classes = cohorts.entry(cohort).or_default();
        let nodes = &*hour.nodes_of(trace);
        leads_to.clear();
        leads_to.resize(nodes.len(), None);
        for node in
            nodes.iter().filter(|node| node.remote() && hour.class(&nodes[node.parent()]).is_hop)
        {
            leads_to[node.parent()] = Some(callee_of_site[node.site as usize]);
        }
        for (node, &callee) in
            nodes.iter().zip(&leads_to).filter(|(node, _)| !node.error() && !node.cut_short())
        {
            let times = classes.entry((node.class, callee)).or_default();
            times.own.push(trace.start_ns, node.self_ms());
            if node.call().is_none() {
                times.is_beside_models |= !trace.calls().is_empty();
                if !hour.class(node).is_leaf {
                    times.whole.push(trace.start_ns, ms(node.duration_ns()));
                }
            }
        }
    }
    let callees = BTreeMap::from_iter(callees.into_iter().map(|(callee, number)| (number, callee)));
    let mut profiles = Vec::new();
    for (cohort, classes) in cohorts {
        profiles.extend(classes.into_iter().map(|((class, callee), times)| SpanProfile {
            key: Arc::new(SpanKey {
                cohort: cohort.clone(),
                kind: SpanKind::of(&hour.classes[class as usize]),
                callee: callee.map(|number| callees[&number].clone()),
            }),
            is_beside_models: times.is_beside_models,
            stretches: times.own.stretches(),
            durations: times.whole.stretches(),
        }));
    }
    profiles.sort_by(|a, b| a.key.cmp(&b.key));
    profiles
}

fn verifications(hour: &HourTraces, sites: &[Name]) -> Vec<(Name, Times)> {
    let mut by_site = BTreeMap::<&Name, Vec<f32>>::new();
    for trace in hour
        .traces
        .iter()
        .filter(|trace| trace.has_root && !trace.failed && !trace.has_invalid_times)
    {
        if !trace.calls().is_empty() || (hour.calls.is_empty() && trace.span_counts.spans > 1) {
            by_site.entry(&sites[trace.resource]).or_default().push(ms(trace.duration_ns) as f32);
        }
    }
    by_site.into_iter().map(|(site, mut times)| (site.clone(), Times::of(&mut times))).collect()
}

fn versions(hour: &HourTraces, sites: &[Name]) -> Vec<Version> {
    let mut first_ns = vec![i64::MAX; hour.labels.len()];
    for trace in &hour.traces {
        for &set in &*hour.sets_of(trace) {
            first_ns[set as usize] = trace.start_ns.min(first_ns[set as usize]);
        }
    }
    let mut firsts = BTreeMap::new();
    for ((labels, site), time_ns) in hour.labels.iter().zip(sites).zip(first_ns) {
        if let Some((service, version)) = labels.get("service.name").zip(Release::stated_by(labels))
        {
            let first = firsts.entry((site, service, version)).or_insert(time_ns);
            *first = time_ns.min(*first);
        }
    }
    let version = |((site, service, version), first_ns): ((&Name, &String, Name), i64)| Version {
        site: site.clone(),
        service: service.as_str().into(),
        version,
        first_ns,
    };
    firsts.into_iter().map(version).collect()
}
