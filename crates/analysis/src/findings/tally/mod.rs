//! The sums of an hour, which add up to those of a window.

mod finish;

use std::collections::{BTreeMap, BTreeSet};

use gpublame_telemetry::time::{Time, ms};

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::*;
use crate::blame::Scene;
use crate::reduce::{Name, Trace};
use crate::roots::{Role, Roots};
use crate::work::{AHEAD, weight};
use gpublame_trace::values;

/// The most values of an attribute that are counted apart. The rest are counted together.
pub const MAX_GROUPS: usize = 1000;
const OTHER_GROUPS: &str = "(other values)";

#[derive(Default, Serialize, Deserialize)]
struct Counter {
    durations: Vec<f32>,
    breaches: usize,
    failed: usize,
    weight: f64,
    breach_weight: f64,
}

impl Counter {
    fn add(&mut self, trace: &Trace, weight: f64, is_breach: bool) {
        self.durations.push(ms(trace.duration_ns) as f32);
        self.failed += usize::from(trace.failed);
        self.weight += weight;
        if is_breach {
            self.breaches += 1;
            self.breach_weight += weight;
        }
    }

    fn merge(&mut self, other: Counter) {
        self.durations.extend(other.durations);
        (self.breaches, self.failed) = (self.breaches + other.breaches, self.failed + other.failed);
        (self.weight, self.breach_weight) =
            (self.weight + other.weight, self.breach_weight + other.breach_weight);
    }
}

/// Milliseconds, to the microsecond.
pub fn rounded(ms: f64) -> f64 {
    (ms * 1e3).round() / 1e3
}

#[derive(Default, Serialize, Deserialize)]
struct ModelSums {
    durations: Vec<f32>,
    with_samples: usize,
    /// With sums where the result has means.
    replicas: BTreeMap<(String, Vec<Name>), Replica>,
}

#[derive(Default, Serialize, Deserialize)]
struct StageSums {
    models: Vec<Name>,
    /// Within the budget, and breaching.
    on_path: [[f64; 5]; 2],
    starts_ms: f64,
    seen: f64,
}

impl StageSums {
    fn merge(&mut self, other: StageSums) {
        self.models.extend(other.models);
        self.models.sort();
        self.models.dedup();
        self.on_path
            .as_flattened_mut()
            .iter_mut()
            .zip(other.on_path.as_flattened())
            .for_each(|(ours, theirs)| *ours += theirs);
        (self.starts_ms, self.seen) = (self.starts_ms + other.starts_ms, self.seen + other.seen);
    }
}

/// How a call divides into waiting, host work, GPU work, and work that is not divided.
struct CallShares {
    replica: u32,
    place: u32,
    phases: [f32; 4],
}

impl CallShares {
    /// For each call of the hour. They lie far apart in memory, which costs least in one tight loop.
    fn of_each(scene: &Scene) -> Vec<Option<CallShares>> {
        let (work, count) = (&scene.work, scene.hour.calls.len());
        let of = |at: usize| {
            if let Some(later) = (at + AHEAD < count).then(|| work.place(at + AHEAD)).flatten() {
                work.served[later].prefetch();
            }
            let place = work.place(at)?;
            let call = &work.served[place];
            let (gpu, undivided) = if call.split { (call.gpu_ms, 0.0) } else { (0.0, call.gpu_ms) };
            let phases = [call.wait_ms - call.unseen_ms, call.host_ms, gpu, undivided];
            let scale = 1.0 / phases.iter().sum::<f64>().max(1e-9);
            Some(CallShares {
                replica: call.replica as u32,
                place: place as u32,
                phases: phases.map(|phase| (phase * scale) as f32),
            })
        };
        (0..count).map(of).collect()
    }
}

/// What the warnings are about.
#[derive(Default, Serialize, Deserialize)]
pub struct Doubts {
    pub traces: usize,
    pub odd_roots: usize,
    pub odd_spans: usize,
    /// Verifications that are weighted, and the least and the largest weight.
    pub sampled: usize,
    pub weights: Option<(f64, f64)>,
    pub environments: BTreeSet<(String, String)>,
    /// For each GPU: its calls in hours that were mostly untraced, less those in other hours.
    untraced: BTreeMap<Name, i64>,
    pub breaches_of_others: usize,
    /// Calls in traces that are a model server's own.
    pub loose_calls: usize,
    /// Traces of which a sampler left out the caller, and those of which it left out a part.
    pub without_caller: usize,
    pub without_part: usize,
}

impl Doubts {
    pub fn mostly_untraced(&self) -> impl Iterator<Item = &Name> {
        self.untraced.iter().filter(|(_, calls)| **calls > 0).map(|(gpu, _)| gpu)
    }

    fn add_weights(&mut self, (least, most): (f64, f64)) {
        self.weights = Some(
            self.weights.map_or((least, most), |known| (known.0.min(least), known.1.max(most))),
        );
    }

    fn merge(&mut self, other: Doubts) {
        self.traces += other.traces;
        self.odd_roots += other.odd_roots;
        self.odd_spans += other.odd_spans;
        self.sampled += other.sampled;
        other.weights.into_iter().for_each(|weights| self.add_weights(weights));
        self.environments.extend(other.environments);
        other
            .untraced
            .into_iter()
            .for_each(|(gpu, calls)| *self.untraced.entry(gpu).or_default() += calls);
        self.breaches_of_others += other.breaches_of_others;
        self.loose_calls += other.loose_calls;
        self.without_caller += other.without_caller;
        self.without_part += other.without_part;
    }
}

/// The sums of some hours.
#[derive(Default, Serialize, Deserialize)]
pub struct Tally {
    /// The roots that an hour's sums assumed.
    pub roots: Option<Roots>,
    all: Counter,
    groups: BTreeMap<Option<String>, Counter>,
    models: BTreeMap<Name, ModelSums>,
    stages: BTreeMap<Name, StageSums>,
    /// How many verifications were within the budget, and how many not.
    sides: [f64; 2],
    breaches: Vec<Breach>,
    unfinished: usize,
    doubts: Doubts,
}

/// Blames a trace.
pub fn breach(scene: &Scene, trace: &Trace) -> Breach {
    let blame = scene.blame(trace);
    let group =
        scene.query.by.as_ref().and_then(|key| values(scene.hour.labels_of(trace), key).next());
    Breach {
        trace_id: trace.id,
        start: Time(trace.start_ns),
        duration_ms: ms(trace.duration_ns),
        stage: blame.stage.to_string(),
        model: blame.model.as_deref().map(String::from),
        service: blame.operation.service.to_string(),
        operation: blame.operation.name.to_string(),
        replica: blame.finding.replica.as_deref().map(String::from),
        gpu: blame.finding.gpu.as_deref().map(String::from),
        cause: blame.finding.cause,
        confidence: blame.finding.confidence,
        evidence: blame.finding.evidence,
        next_step: blame.finding.next_step,
        cured_ms: rounded(blame.cured_ms),
        healthy_ms: rounded(blame.healthy_ms),
        failed: trace.failed,
        everyday: blame.finding.everyday,
        group: group.map(String::from),
    }
}

impl Tally {
    pub fn of(scene: &Scene) -> Tally {
        let mut tally =
            Tally { roots: Some(scene.roots.within(&scene.hour.outline)), ..Tally::default() };
        tally.add(scene);
        tally
    }

    /// Adds a later hour's.
    pub fn merge(&mut self, other: Tally) {
        self.all.merge(other.all);
        other.groups.into_iter().for_each(|(value, counter)| self.group(value).merge(counter));
        for (name, theirs) in other.models {
            let ours = self.models.entry(name).or_default();
            ours.durations.extend(theirs.durations);
            ours.with_samples += theirs.with_samples;
            for (key, theirs) in theirs.replicas {
                ours.replicas
                    .entry(key)
                    .and_modify(|ours| {
                        (ours.calls, ours.errors) =
                            (ours.calls + theirs.calls, ours.errors + theirs.errors);
                        (ours.wait_ms, ours.work_ms, ours.batch) = (
                            ours.wait_ms + theirs.wait_ms,
                            ours.work_ms + theirs.work_ms,
                            ours.batch + theirs.batch,
                        );
                    })
                    .or_insert(theirs);
            }
        }
        other
            .stages
            .into_iter()
            .for_each(|(name, sums)| self.stages.entry(name).or_default().merge(sums));
        self.sides = [0, 1].map(|side| self.sides[side] + other.sides[side]);
        self.breaches.extend(other.breaches);
        self.unfinished += other.unfinished;
        self.doubts.merge(other.doubts);
    }

    fn group(&mut self, value: Option<String>) -> &mut Counter {
        let fits = self.groups.len() < MAX_GROUPS || self.groups.contains_key(&value);
        self.groups.entry(if fits { value } else { Some(OTHER_GROUPS.into()) }).or_default()
    }

    fn add(&mut self, scene: &Scene) {
        let mut steps: Vec<StageSums> =
            scene.hour.steps.iter().map(|_| StageSums::default()).collect();
        let mut calls = vec![Vec::new(); scene.work.replicas.len()];
        let shares = CallShares::of_each(scene);
        let (mut label_sets, mut on_the_way) = (FxHashSet::default(), FxHashSet::default());
        for (trace, role) in scene.selected() {
            self.doubts.traces += 1;
            self.doubts.odd_spans += trace.flaws.odd as usize;
            for own in shares[trace.calls()].iter().flatten() {
                calls[own.replica as usize].push(own.place as usize);
            }
            match role {
                Role::Verification => {
                    label_sets.extend(&scene.hour.label_sets[trace.labels()][..2]);
                    on_the_way.extend(
                        scene.hour.calls[trace.calls()].iter().map(|call| (call.step, call.site)),
                    );
                    self.add_verification(scene, trace, &shares, &mut steps);
                }
                Role::Unfinished => self.unfinished += 1,
                Role::Unsampled if trace.ignores_sampling => self.doubts.without_caller += 1,
                Role::Unsampled => self.doubts.without_part += 1,
                Role::Odd => self.doubts.odd_roots += 1,
                Role::Other => self.doubts.loose_calls += trace.calls().len(),
            }
        }
        for (step, site) in on_the_way.into_iter() {
            steps[step as usize].models.extend(scene.hour.site(site).model.clone());
        }
        for (step, sums) in scene.hour.steps.iter().zip(steps).filter(|(_, sums)| sums.seen > 0.0) {
            self.stages.entry(step.stage.clone()).or_default().merge(sums);
        }
        for labels in label_sets.into_iter().map(|set: u32| &scene.hour.labels[set as usize]) {
            let keys = ["deployment.environment.name", "deployment.environment"];
            self.doubts.environments.extend(
                keys.into_iter().find_map(|key| Some((key.into(), labels.get(key)?.clone()))),
            );
        }
        calls
            .iter()
            .enumerate()
            .filter(|(_, calls)| !calls.is_empty())
            .for_each(|(replica, calls)| self.add_calls(scene, replica, calls));
    }

    fn add_verification(
        &mut self,
        scene: &Scene,
        trace: &Trace,
        shares: &[Option<CallShares>],
        steps: &mut [StageSums],
    ) {
        let query = scene.query;
        let (weight, too_long) =
            (weight(scene.hour, trace, query), trace.duration_ns > query.budget_ns);
        let breach = too_long
            .then(|| breach(scene, trace))
            .filter(|breach| query.model.is_none() || breach.model == query.model);
        self.doubts.breaches_of_others += usize::from(too_long && breach.is_none());
        self.doubts.sampled += usize::from(weight > 1.0);
        self.doubts.add_weights((weight, weight));
        self.all.add(trace, weight, breach.is_some());
        if let Some(key) = &query.by {
            let value = values(scene.hour.labels_of(trace), key).next().map(String::from);
            self.group(value).add(trace, weight, breach.is_some());
        }
        self.breaches.extend(breach);

        let side = usize::from(too_long);
        self.sides[side] += 1.0;
        for node in scene.hour.nodes_of(trace) {
            let stage = &mut steps[node.step as usize];
            stage.starts_ms += node.start_ms();
            stage.seen += 1.0;
            let (sums, path_ms) = (&mut stage.on_path[side], node.path_ms());
            match node.call().and_then(|call| shares[call].as_ref()) {
                Some(call) => sums
                    .iter_mut()
                    .zip(call.phases)
                    .for_each(|(sum, share)| *sum += f64::from(share) * path_ms),
                None => sums[4] += path_ms,
            }
        }
    }

    fn add_calls(&mut self, scene: &Scene, replica: usize, calls: &[usize]) {
        let replica = &scene.work.replicas[replica];
        if scene.query.model.as_ref().is_some_and(|model| **model != *replica.model) {
            return;
        }
        let (model, gpus) =
            (self.models.entry(replica.model.clone()).or_default(), &replica.join.gpus);
        let sums = model
            .replicas
            .entry((format!("{} {}", replica.name, replica.site.service), gpus.clone()))
            .or_insert_with(|| Replica {
                replica: replica.name.to_string(),
                joined_by: replica.joined_by().into(),
                process: replica.site.process(),
                service: replica.site.service.to_string(),
                gpus: gpus.iter().map(ToString::to_string).collect(),
                gpu_labels: gpus.iter().map(|gpu| scene.roster.label(gpu)).collect(),
                card: replica.card.as_deref().map(String::from),
                ..Default::default()
            });
        let sampled: Vec<_> = gpus.iter().map(|gpu| scene.watch.sampled(gpu)).collect();
        for call in calls.iter().map(|&call| &scene.work.served[call]) {
            model.durations.push(ms(call.end_ns - call.arrival_ns) as f32);
            model.with_samples +=
                usize::from(sampled.iter().any(|times| times.contains(call.start_ns)));
            sums.calls += 1;
            sums.errors += usize::from(call.error);
            sums.wait_ms += call.wait_ms;
            sums.work_ms += call.work_ms();
            sums.batch += f64::from(call.batch);
        }
        let is_weighted = calls.iter().any(|&call| scene.work.served[call].weight > 1.0);
        if let Some(gpu) = replica.join.gpu() {
            let sign = if !is_weighted && scene.watch.is_mostly_untraced(gpu) { 1 } else { -1 };
            *self.doubts.untraced.entry(gpu.clone()).or_default() += sign * calls.len() as i64;
        }
    }
}
