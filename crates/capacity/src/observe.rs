//! What a plan rests on: the traces, calls and replicas of the window, or of its busiest hours.

use bytemuck::{CheckedBitPattern, NoUninit};
use gpublame_pool::cluster::Edge;
use gpublame_pool::learn::stands_out;
use gpublame_pool::{Call, SharedCall};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use gpublame_attribution::context::HourContext;
use gpublame_attribution::replicas::{self, weight};
use gpublame_attribution::roles::Role;
use gpublame_attribution::site::PoolId;
use gpublame_attribution::slowdowns::{Slowdown, Symptom};
use gpublame_attribution::spool::Spool;
use gpublame_attribution::traces;

use gpublame_telemetry::stats::median;
use gpublame_telemetry::time::{MINUTE, Window, ms};
use gpublame_telemetry::{Field, Values};
use gpublame_trace::{JoinedBy, Name, ReplicaId};
use rayon::prelude::*;

use crate::graph;
use crate::{Growth, Incidents, Known, Overload, held_out};
use gpublame_pool::cluster::Template;

/// A slowdown of fewer calls than this stays in the service times.
const FAULT_CALLS: usize = 5;
/// So many slowdowns of one replica, each shorter than a minute, are how it works and no incidents.
const RECURRING: usize = 4;
/// The most dependencies that are told apart. Further ones keep their times.
const MAX_DEPENDENCIES: usize = 32;
/// So many of a GPU's samples of an hour are read. One that is less busy than this may be at its idle clock.
const SAMPLES: usize = 400;
const AT_WORK: f64 = 0.1;
/// So many traces are compiled side by side, and then taken in.
const GRAPHS_AT_ONCE: usize = 4096;

/// The traffic of the days up to the window's end.
#[derive(Clone)]
pub struct Days {
    /// The line of their levels.
    pub growth: Growth,
    /// The window's own level, measured in the same way.
    pub own: f64,
}

/// A call to a service without a model.
#[derive(Clone, Copy, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub struct OutsideCall {
    /// Its index among the observed dependencies, if it is within them.
    pub dependency: usize,
    during_ns: [i64; 2],
}

impl OutsideCall {
    pub fn during(&self) -> Window {
        Window { since: self.during_ns[0], until: self.during_ns[1] }
    }
}

#[derive(Clone)]
pub struct Trace {
    pub start_ns: i64,
    pub weight: f64,
    /// None if it is only load, and no verification that the query selects.
    pub duration_ms: Option<f64>,
    pub calls: Range<usize>,
    pub outside: Range<usize>,
    pub edges: Range<usize>,
    /// The index among the observed gateways of its root's process, and its time to its first step.
    pub gateway: usize,
    pub lead_ms: f32,
}

#[derive(Clone)]
pub struct Replica {
    /// The name of its pool: its model, with its site where the model runs at several.
    pub model: Name,
    site: Name,
    pub process: String,
    /// Its pod or process, if it surely has one machine. With no GPU known, all its models are taken to share one.
    pub machine: Option<Name>,
    pub known_by: Known,
    /// Its GPU, or the first of the several that it has.
    pub gpu: Option<Name>,
    pub gpus: usize,
    pub gpu_known_by: Known,
    pub card: Option<Name>,
    /// Its incidents, each with what it did to host work and to GPU work.
    pub incidents: Vec<(Window, [f64; 2])>,
}

#[derive(Clone, Copy)]
pub struct ClockSample {
    pub time_ns: i64,
    pub busy: f64,
    pub clock_mhz: f64,
}

#[derive(Default, Clone)]
pub struct Gpu {
    /// Utilisation and traced time, summed over the samples from outside incidents.
    pub busy: f64,
    pub traced: f64,
    pub used_mib: Option<f64>,
    pub usable_mib: Option<f64>,
    /// Some of its samples: the time and utilisation of each, and those with a clock that were taken at work.
    pub utilisation: Vec<(i64, f64)>,
    pub clocks: Vec<ClockSample>,
}

/// Hours are given to [`Observed::add`] in order, and then [`Observed::finish`] is called.
#[derive(Default)]
pub struct Observed {
    /// The time that was read call by call.
    pub(crate) window: Window,
    /// By start.
    pub(crate) traces: Vec<Trace>,
    pub(crate) calls: Vec<Call>,
    pub(crate) outside: Spool<OutsideCall>,
    pub(crate) edges: Spool<Edge>,
    pub(crate) replicas: Vec<Replica>,
    /// The stages that call services without a model.
    pub(crate) dependencies: Vec<Name>,
    pub(crate) gateways: Vec<ReplicaId>,
    pub(crate) gpus: BTreeMap<Name, Gpu>,
    pub(crate) incidents: Incidents,
    /// The surges that are left out of the peak.
    pub(crate) surges: Vec<Overload>,
    /// It is there where the store remembers enough days.
    pub days: Option<Days>,
    /// See [`Incidents::outdated_until`].
    pub(crate) outdated_until: i64,
    /// The minutes of passing faults.
    pub(crate) degraded_minutes: BTreeSet<i64>,
    /// The window's other hours, each with its rate of verifications as a multiple of that in `window`.
    pub(crate) other_hours: Vec<(Window, f64)>,
    indexes: BTreeMap<(Name, ReplicaId), usize>,
}

/// A value's index in a list, which it joins while that is shorter than `most`.
fn index_of<T: PartialEq + Clone>(list: &mut Vec<T>, value: &T, most: usize) -> usize {
    let at = list.iter().position(|other| other == value).unwrap_or(list.len());
    list.extend((at == list.len() && at < most).then(|| value.clone()));
    at
}

/// Adds some items to a list, and gives their places in it.
fn append<T: NoUninit + CheckedBitPattern>(list: &mut Spool<T>, items: &[T]) -> Range<usize> {
    list.extend(items.iter().copied());
    list.len() - items.len()..list.len()
}

/// A host's several GPUs are only those that a replica may be on. A pod's several GPUs are all its own.
fn own_gpus(replica: &replicas::Replica) -> &[Name] {
    let join = &replica.join;
    if join.gpus.len() == 1 || join.by == JoinedBy::Pod { &join.gpus } else { &[] }
}

fn is_a_fault(context: &HourContext, slowdown: &Slowdown) -> bool {
    let usual =
        context.usual[context.work.replicas[slowdown.replica].calls[slowdown.calls.start]].as_ref();
    let spread = usual.map_or(1.0, |usual| {
        if slowdown.symptom == Symptom::Gpu { usual.alone.spread } else { usual.host.spread }
    });
    let is_brief = |own: &Slowdown| own.during.length() < MINUTE;
    let alike =
        context.slowdowns.iter().filter(|own| own.replica == slowdown.replica && is_brief(own));
    // A lasting change is how the pool now works.
    matches!(slowdown.symptom, Symptom::Gpu | Symptom::Host)
        && slowdown.change.is_none()
        && !(is_brief(slowdown) && alike.count() >= RECURRING)
        && !slowdown.is_in_parallel
        && slowdown.calls.len() >= FAULT_CALLS
        && stands_out(slowdown.ratio, slowdown.calls.len(), spread)
}

/// The traces that start before `until` and put load on the cluster, each with whether it is among `verifications`.
fn load<'a>(
    context: &HourContext<'a>,
    verifications: &[&traces::Trace],
    until: i64,
) -> Vec<(&'a traces::Trace, bool)> {
    let (hour, query) = (context.hour, context.query);
    let window = query.window.intersect(Window { until, ..Window::ALL });
    let (role, mut verifications) =
        (context.roots.roles(hour, query), verifications.iter().peekable());
    // The verifications that were sampled already stand for the traces whose callers were not.
    let is_weighted = hour.traces.iter().any(|trace| weight(hour, trace, query) > 1.0);
    // Another site's traffic never meets these verifications.
    let pools_of = |trace: &traces::Trace| {
        let calls = trace.calls().filter_map(|call| context.work.id(call));
        calls.map(|call| context.work.replica_of(call).pool_index)
    };
    let mut is_reached = vec![false; context.work.pools.len()];
    verifications
        .clone()
        .flat_map(|trace| pools_of(trace))
        .for_each(|pool| is_reached[pool] = true);
    let reached = context.work.pools.iter().zip(&is_reached).filter(|(_, is_reached)| **is_reached);
    let sites = BTreeSet::from_iter(reached.map(|(pool, _)| &pool.id.site));
    let is_here = |pool: usize| {
        query.conditions.is_empty() || sites.contains(&context.work.pools[pool].id.site)
    };
    let is_load = |trace: &traces::Trace| {
        pools_of(trace).any(is_here) && !(is_weighted && role(trace) == Role::Unsampled)
    };
    let traces =
        hour.traces.iter().filter(|it| window.contains(it.start_ns) && !it.has_invalid_times);
    traces
        .map(|trace| (trace, verifications.next_if(|next| std::ptr::eq(**next, trace)).is_some()))
        .filter(|&(trace, is_verification)| is_verification || is_load(trace))
        .collect()
}

impl Observed {
    /// Begins with what blame found in the window.
    pub fn after(incidents: &Incidents) -> Observed {
        Observed { incidents: incidents.clone(), ..Observed::default() }
    }

    /// Adds the traces and GPUs of an hour.
    pub fn add(&mut self, context: &HourContext) {
        self.add_first(usize::MAX, context)
    }

    /// As much of a quiet hour as the back-test learns from.
    pub fn of_quiet_hour(context: &HourContext, incidents: &Incidents) -> Option<Observed> {
        let mut observed = Observed::after(incidents);
        observed.add_first(held_out::VERIFICATIONS.1, context);
        observed.finish(vec![])
    }

    /// The pools that were called.
    pub fn pools(&self) -> BTreeSet<PoolId> {
        let pool = |(site, replica): &(Name, ReplicaId)| {
            Some(PoolId { site: site.clone(), model: replica.model.clone()? })
        };
        self.indexes.keys().filter_map(pool).collect()
    }

    /// The time that was read, and the verifications that it had, weighted by sampling.
    pub fn traffic(&self) -> (Window, f64) {
        (self.window, self.verifications().map(|trace| trace.weight).sum())
    }

    /// Adds an hour up to about its `most`th verification.
    fn add_first(&mut self, most: usize, context: &HourContext) {
        let verifications = context.selected().filter(|(_, role)| *role == Role::Verification);
        let mut verifications = Vec::from_iter(verifications.map(|(trace, _)| trace));
        let last_ns =
            verifications.get(..most).and_then(|first| first.iter().map(|it| it.start_ns).max());
        let until = last_ns.map_or(i64::MAX, |last_ns| last_ns + 1);
        verifications.retain(|trace| trace.start_ns < until);
        self.add_traces(context, &verifications, until);
        self.add_gpus(context);
    }

    /// Cuts the window to the verifications. There is nothing to plan from without any.
    pub fn finish(mut self, other_hours: Vec<(Window, f64)>) -> Option<Observed> {
        self.name_pools();
        self.traces.sort_by_key(|trace| trace.start_ns);
        let window = Window {
            since: self.verifications().next()?.start_ns,
            until: self.verifications().last()?.start_ns + 1,
        };
        self.traces.retain(|trace| window.contains(trace.start_ns));
        let starts_ns = Vec::from_iter(self.verifications().map(|trace| trace.start_ns));
        let outdated_until = self.incidents.outdated_until(&starts_ns);
        let degraded_minutes = self.incidents.degraded_minutes(starts_ns.into_iter());
        let surges = self.incidents.passing_surges(window);
        Some(Observed { window, other_hours, outdated_until, degraded_minutes, surges, ..self })
    }

    /// A model that runs at several sites is a pool at each, named `MODEL@SITE`.
    fn name_pools(&mut self) {
        let mut sites = BTreeMap::<Name, BTreeSet<Name>>::new();
        for replica in &self.replicas {
            sites.entry(replica.model.clone()).or_default().insert(replica.site.clone());
        }
        for replica in self
            .replicas
            .iter_mut()
            .filter(|replica| sites[&replica.model].len() > 1 && !replica.site.is_empty())
        {
            replica.model = format!("{}@{}", replica.model, replica.site).into();
        }
    }

    /// The traces that start in a part of the window, with their calls.
    pub(crate) fn within(&self, window: Window) -> Option<Observed> {
        let mut part = Observed {
            replicas: self.replicas.clone(),
            dependencies: self.dependencies.clone(),
            gateways: self.gateways.clone(),
            gpus: self.gpus.clone(),
            ..Observed::after(&self.incidents)
        };
        for trace in self.traces.iter().filter(|trace| window.contains(trace.start_ns)) {
            let first = part.calls.len();
            part.calls.extend_from_slice(&self.calls[trace.calls.clone()]);
            part.traces.push(Trace {
                calls: first..part.calls.len(),
                outside: append(&mut part.outside, &self.outside.get(trace.outside.clone())),
                edges: append(&mut part.edges, &self.edges.get(trace.edges.clone())),
                ..*trace
            });
        }
        part.finish(vec![])
    }

    fn add_traces(&mut self, context: &HourContext, verifications: &[&traces::Trace], until: i64) {
        let (work, hour, query) = (&context.work, context.hour, context.query);
        let faults = Vec::from_iter(
            context.slowdowns.iter().filter(|slowdown| is_a_fault(context, slowdown)),
        );
        let part = |slowdown: &Slowdown| usize::from(slowdown.symptom == Symptom::Gpu);
        let (mut indexes, mut gateways) =
            (vec![None; work.replicas.len()], vec![None; hour.sites.len()]);
        let mut faults_of = vec![Vec::new(); work.replicas.len()];
        faults.iter().for_each(|&fault| faults_of[fault.replica.index()].push(fault));
        let slowed = |id: replicas::CallIndex| {
            let mut ratios = [1.0; 2];
            let own = faults_of[work.served[id].replica.index()].iter();
            own.filter(|fault| fault.calls.contains(&work.turn(id)))
                .for_each(|fault| ratios[part(fault)] = fault.ratio);
            ratios
        };
        let traces = load(context, verifications, until);
        let compile = |&(trace, _): &(_, bool)| graph::compile(hour, work, trace);
        let graphs = traces
            .chunks(GRAPHS_AT_ONCE)
            .flat_map(|some| some.par_iter().map(compile).collect::<Vec<_>>());
        if hour.is_on_disk && self.traces.is_empty() {
            (self.outside, self.edges) = (Spool::new(true), Spool::new(true));
        }
        self.traces.reserve(traces.len());
        let count = traces.iter().map(|(trace, _)| trace.calls().len()).sum();
        self.calls.reserve(count);
        // A few calls are copied, so that they do not keep all the others in memory.
        let are_few = 4 * count < work.served.len();
        for (&(trace, is_verification), graph) in traces.iter().zip(graphs) {
            let (first, first_outside) = (self.calls.len(), self.outside.len());
            for (id, sent) in trace.calls().filter_map(|call| work.id(call)).zip(graph.sent) {
                let served = match are_few {
                    true => work.served[id].clone().into(),
                    false => SharedCall(work.served.clone(), id),
                };
                let replica = *indexes[served.replica.index()]
                    .get_or_insert_with(|| self.index(work.replica_of(id)));
                let (sent_ns, gave_up_ms) = (sent.time_ns, sent.gave_up_ms);
                self.calls.push(Call { served, replica, sent_ns, gave_up_ms, slowed: slowed(id) });
            }
            for (stage, during) in graph.outside {
                let dependency = index_of(&mut self.dependencies, stage, MAX_DEPENDENCIES);
                self.outside
                    .extend([OutsideCall { dependency, during_ns: [during.since, during.until] }]);
            }
            let root = graph.site;
            let gateway = *gateways[root as usize]
                .get_or_insert_with(|| index_of(&mut self.gateways, hour.site(root), usize::MAX));
            self.traces.push(Trace {
                start_ns: trace.start_ns,
                weight: weight(hour, trace, query),
                duration_ms: is_verification.then(|| ms(trace.duration_ns)),
                calls: first..self.calls.len(),
                outside: first_outside..self.outside.len(),
                edges: append(&mut self.edges, &graph.edges),
                gateway,
                lead_ms: graph.lead_ms,
            });
        }
        for (fault, replica) in
            faults.into_iter().filter_map(|fault| Some((fault, indexes[fault.replica.index()]?)))
        {
            let mut ratios = [1.0; 2];
            ratios[part(fault)] = fault.ratio;
            self.replicas[replica]
                .incidents
                .push((fault.during.intersect(Window::hour(context.number)), ratios));
        }
    }

    fn add_gpus(&mut self, context: &HourContext) {
        for name in BTreeSet::from_iter(context.work.replicas.iter().flat_map(own_gpus)) {
            let gpu = self.gpus.entry(name.clone()).or_default();
            if let Some(fit) = context.gpus.usual_fit(name) {
                (gpu.busy, gpu.traced) =
                    (gpu.busy + fit.overall * fit.support, gpu.traced + fit.support);
            }
            let samples = context
                .gpus
                .readings(name)
                .spread(Window::hour(context.number).intersect(context.query.window), SAMPLES);
            for (sample, busy) in samples.iter().filter_map(|sample| Some((sample, sample.busy()?)))
            {
                let (time_ns, clock) = (sample.time_ns, sample.get(Field::SmClock));
                gpu.utilisation.push((time_ns, busy));
                let clock = clock.filter(|&mhz| mhz > 0.0 && busy >= AT_WORK);
                gpu.clocks.extend(clock.map(|clock_mhz| ClockSample { time_ns, busy, clock_mhz }));
            }
            let used = median(samples.iter().filter_map(|sample| sample.get(Field::VramUsed)));
            gpu.used_mib = used.into_iter().chain(gpu.used_mib).reduce(f64::max);
            gpu.usable_mib = samples.iter().find_map(Values::usable_mib).or(gpu.usable_mib);
        }
    }

    fn index(&mut self, replica: &replicas::Replica) -> usize {
        let (site, gpus) = (&replica.site, own_gpus(replica));
        let at =
            *self.indexes.entry((replica.pool.site.clone(), site.clone())).or_insert_with(|| {
                self.replicas.push(Replica {
                    model: replica.model.clone(),
                    site: replica.pool.site.clone(),
                    process: site.process(),
                    machine: site.is_one_machine().then(|| {
                        format!("{} {} {}", replica.pool.site, site.service, replica.name).into()
                    }),
                    known_by: if site.is_one_machine() { Known::Names } else { Known::Guess },
                    gpu: None,
                    gpus: 1,
                    gpu_known_by: Known::Guess,
                    card: None,
                    incidents: vec![],
                });
                self.replicas.len() - 1
            });
        // A replica stays one when its GPU's samples begin or end.
        let own = &mut self.replicas[at];
        own.card = replica.card.clone().or(own.card.take());
        if !gpus.is_empty() {
            (own.gpu, own.gpus) = (gpus.first().cloned(), gpus.len());
            own.gpu_known_by =
                if replica.is_joined_by_behaviour { Known::Behaviour } else { Known::Labels };
            own.known_by = own.known_by.min(own.gpu_known_by);
        }
        at
    }

    pub(crate) fn met_incident(&self, trace: &Trace, template: &Template) -> bool {
        self.is_in_an_incident(trace.start_ns)
            || template.jobs.iter().any(|job| job.slowed != [1.0; 2])
            || self.calls[trace.calls.clone()].iter().any(|call| call.gave_up_ms.is_some())
    }

    pub(crate) fn is_sampled(&self) -> bool {
        self.traces.iter().any(|trace| trace.weight > 1.0)
    }

    pub(crate) fn verifications(&self) -> impl Iterator<Item = &Trace> {
        self.traces.iter().filter(|trace| trace.duration_ms.is_some())
    }
}
