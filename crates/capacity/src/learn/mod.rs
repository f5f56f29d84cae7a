//! From the observed calls to a cluster and the work that it is given.

mod callers;
mod dependencies;
mod fleet;

use gpublame_pool::learn::clocks::{ClockPoint, MEMORIES_MS};
use gpublame_pool::learn::crowding::Occupancy;
use gpublame_pool::learn::{ClockCurve, Lean, Model};
use std::collections::{BTreeMap, BTreeSet};

use gpublame_telemetry::time::ms;
use gpublame_trace::Name;
use rayon::prelude::*;

use crate::graph::{self, Outside};
use crate::observe::{Observed, OutsideCall, Trace};
use crate::{Facts, Known, ModelFacts, Routing};
use fleet::Numbers;
pub use fleet::known;
use gpublame_pool::Call;
use gpublame_pool::cluster::{Cluster, Job, NO_LIMIT, Pool, Server, Template, Timeout};

/// The most samples of one kind of card that its clock is learnt from.
const MAX_SAMPLES: usize = 2000;

pub struct Learnt {
    /// It has every replica that was seen.
    pub cluster: Cluster,
    /// One for each observed trace.
    pub templates: Vec<Template>,
    /// The pools whose calls met others that no span shows there, so that their work is overstated.
    pub blurred: Vec<usize>,
    /// The pools whose calls leave open how a replica slows as it fills.
    pub undecided: Vec<usize>,
}

/// The indexes of each model's calls, in the order in which they were sent.
fn calls_by_model(observed: &Observed) -> BTreeMap<&Name, Vec<usize>> {
    let mut by_model = BTreeMap::<&Name, Vec<usize>>::new();
    for (at, call) in observed.calls.iter().enumerate() {
        by_model.entry(&observed.replicas[call.replica].model).or_default().push(at);
    }
    for indexes in by_model.values_mut() {
        indexes.sort_by_key(|&at| observed.calls[at].sent_ns);
    }
    by_model
}

fn models<'a>(
    observed: &'a Observed,
    by_model: &BTreeMap<&Name, Vec<usize>>,
    facts: &Facts,
    numbers: &mut Numbers,
    is_sampled: bool,
) -> Vec<Model<'a>> {
    let parts = by_model.iter().map(|(&model, indexes)| {
        let calls = Vec::from_iter(indexes.iter().map(|&at| &observed.calls[at]));
        let mut replicas =
            Vec::from_iter(BTreeSet::from_iter(calls.iter().map(|call| call.replica)));
        replicas
            .sort_by_key(|&at| (&observed.replicas[at].machine, &observed.replicas[at].process));
        let servers = numbers.servers(observed, &replicas, &calls, &facts.of(model));
        (model.clone(), calls, replicas, servers)
    });
    let model =
        |(name, calls, replicas, servers)| Model::new(name, calls, replicas, servers, is_sampled);
    Vec::from_iter(parts).into_par_iter().map(model).collect()
}

/// The curve of each kind of card whose clock falls as it gets busier.
fn clock_curves(
    observed: &Observed,
    models: &[Model],
    devices: &[Occupancy],
    is_sampled: bool,
) -> BTreeMap<Option<Name>, ClockCurve> {
    let (mut points, mut seen) =
        (BTreeMap::<Option<Name>, Vec<ClockPoint>>::new(), BTreeSet::new());
    for (model, server) in
        models.iter().flat_map(|model| model.servers.iter().map(move |it| (model, it)))
    {
        let Some(gpu) = server.gpu.as_ref().and_then(|name| observed.gpus.get(name)) else {
            continue;
        };
        let own = points.entry(server.card.clone()).or_default();
        if own.len() >= MAX_SAMPLES || !seen.insert(server.device) {
            continue;
        }
        let sweeps =
            MEMORIES_MS.map(|memory_ms| devices[server.device].lately(model.law(), memory_ms));
        let is_healthy = |time_ns| {
            observed.window.contains(time_ns)
                && !server.incidents.iter().any(|(during, _)| during.contains(time_ns))
        };
        own.extend(gpu.clocks.iter().filter(|sample| is_healthy(sample.time_ns)).map(|sample| {
            ClockPoint {
                lately: (!is_sampled)
                    .then(|| sweeps.each_ref().map(|lately| lately.at(sample.time_ns))),
                busy: sample.busy,
                clock_mhz: sample.clock_mhz,
            }
        }));
    }
    points
        .into_iter()
        .filter_map(|(card, points)| Some((card, ClockCurve::fit(&points)?)))
        .collect()
}

/// Fits each model's crowding, and gives the cards' curves.
fn fit_load(
    observed: &Observed,
    models: &mut [Model],
    devices: &[Occupancy],
    is_sampled: bool,
) -> BTreeMap<Option<Name>, ClockCurve> {
    // A lower clock in busy moments looks like crowding, and crowding says how busy a moment was.
    models.par_iter_mut().for_each(|model| model.fit_crowding(devices, &BTreeMap::new()));
    let curves = clock_curves(observed, models, devices, is_sampled);
    if !curves.is_empty() {
        models.par_iter_mut().for_each(|model| model.fit_crowding(devices, &curves));
    }
    curves
}

fn timeout(observed: &Observed, model: &Model, facts: &ModelFacts) -> Option<Timeout> {
    let calls = |trace: &Trace| &observed.calls[trace.calls.clone()];
    let is_own = |call: &&Call| observed.replicas[call.replica].model == model.name;
    let met = observed
        .traces
        .iter()
        .filter(|trace| calls(trace).iter().any(|it| it.gave_up_ms.is_some()));
    let seen = callers::timeout(met.map(|trace| calls(trace).iter().filter(is_own).collect()));
    let seen = seen.filter(|&timeout| !callers::was_waived(timeout, &model.calls));
    Some(Timeout {
        ms: facts.timeout_ns.map(ms).or(seen.map(|seen| seen.ms))?,
        retries: facts.retries.or(seen.map(|seen| seen.retries)).unwrap_or(0),
    })
}

/// One replica shows no rule, and its balancer is most likely that of the other models.
fn assume_routing(pools: &mut [Pool]) {
    let known =
        Vec::from_iter(pools.iter().filter(|pool| pool.is_routing_known).map(|pool| pool.routing));
    let rank = |&routing: &Routing| {
        (std::cmp::Reverse(known.iter().filter(|&&other| other == routing).count()), routing)
    };
    let usual = known.iter().copied().min_by_key(rank).unwrap_or(Routing::Random);
    pools.iter_mut().filter(|pool| !pool.is_routing_known).for_each(|pool| pool.routing = usual);
}

/// Divides a pool that seemed to have fewer replicas among the stated ones.
fn divide(pool: &mut Pool, servers: Vec<Server>, model: &Model) {
    let parts = servers.len() as f64 / pool.servers.len() as f64;
    // A limit that was inferred from several replicas' calls is none of theirs.
    pool.concurrency = match if model.shows_waits() { pool.concurrency } else { NO_LIMIT } {
        NO_LIMIT if model.usually_at_once() > 3.0 * parts => NO_LIMIT,
        NO_LIMIT => 1,
        all => (all as f64 / parts).ceil() as usize,
    };
    // Of the calls that seemed to overlap, only some were on one GPU.
    pool.interference =
        if pool.concurrency == 1 { 1.0 } else { (pool.interference * parts).min(1.0) };
    (pool.routing, pool.is_routing_known, pool.servers) = (Routing::Random, false, servers);
}

pub fn learn(observed: &Observed, facts: &Facts, is_sampled: bool, lean: Lean) -> Learnt {
    let mut numbers = Numbers::default();
    let by_model = calls_by_model(observed);
    let mut models = models(observed, &by_model, facts, &mut numbers, is_sampled);
    let mut batches = vec![Vec::new(); numbers.devices()];
    models.iter().for_each(|model| model.occupy(&mut batches));
    let devices: Vec<Occupancy> =
        batches.into_par_iter().map(|batches| Occupancy::of(&batches)).collect();
    let mut curves = fit_load(observed, &mut models, &devices, is_sampled);
    // What was no fault is the best evidence of how load slows a replica.
    if models.par_iter_mut().map(|model| model.review_faults(&devices, &curves)).max() == Some(true)
    {
        curves = fit_load(observed, &mut models, &devices, is_sampled);
    }

    let undecided =
        Vec::from_iter((0..models.len()).filter(|&at| !is_sampled && models[at].lean(lean)));

    let (mut pools, mut blurred) = (Vec::new(), Vec::new());
    let learnt = models.par_iter_mut().enumerate().map(|(at, model)| {
        (model.pool(at, &devices, &curves), model.routing(observed.replicas.len()))
    });
    let learnt: Vec<_> = learnt.collect();
    drop(devices);
    let mut jobs = vec![Job::default(); observed.calls.len()];
    for (((mut pool, own), routing), model) in learnt.into_iter().zip(&models) {
        by_model[&model.name].iter().zip(own).for_each(|(&at, job)| jobs[at] = job);
        let facts = facts.of(&model.name);
        (pool.routing, pool.is_routing_known) =
            (routing.unwrap_or(Routing::Random), routing.is_some());
        pool.timeout = timeout(observed, model, &facts);
        let is_unnamed = known(observed, &model.name, &ModelFacts::default())[0] == Known::Guess;
        if let Some(count) =
            facts.replicas.filter(|&count| is_unnamed && count > pool.servers.len())
        {
            let servers = numbers.stated(&model.name, count, &pool.servers[0], &facts);
            divide(&mut pool, servers, model);
            blurred.push(pools.len());
        } else if is_sampled
            && (pool.concurrency > 1
                || pool.max_batch() > 1
                || !pool.clocks.is_empty()
                || !model.shows_waits())
        {
            blurred.push(pools.len());
        }
        pools.push(pool);
    }
    assume_routing(&mut pools);
    drop((models, by_model));

    let (gateway, lead_ms) = callers::gateway(observed, is_sampled);

    let mut cluster = Cluster { model_count: pools.len(), pools, gateway };
    cluster.gateway.threads = facts.gateway_threads.or(cluster.gateway.threads);
    let outside = add_dependencies(&mut cluster, observed, &mut numbers, is_sampled);
    let lead_ms = cluster.gateway.threads.map(|_| lead_ms);
    let template = |trace: &Trace| template(observed, trace, &jobs, &outside, lead_ms);
    Learnt {
        cluster,
        templates: observed.traces.par_iter().map(template).collect(),
        blurred,
        undecided,
    }
}

/// The pool and the work of an observed call to a dependency that slows under load.
type OutsideJob = Option<(u32, f32)>;

fn add_dependencies(
    cluster: &mut Cluster,
    observed: &Observed,
    numbers: &mut Numbers,
    is_sampled: bool,
) -> Vec<OutsideJob> {
    let mut jobs = vec![None; observed.outside.len()];
    let mut by_dependency = vec![Vec::new(); observed.dependencies.len()];
    // Sampled traces do not show how many calls a dependency had at once.
    for (at, call) in observed.outside.iter().enumerate().filter(|_| !is_sampled) {
        by_dependency
            .get_mut(call.dependency)
            .into_iter()
            .for_each(|own| own.push((call.during(), at)));
    }
    let servers = Vec::from_iter(observed.dependencies.iter().map(|name| numbers.dependency(name)));
    let learnt = (&mut by_dependency, &observed.dependencies, servers).into_par_iter().map(
        |(calls, name, server)| {
            calls.sort();
            dependencies::learn(
                observed,
                name,
                &Vec::from_iter(calls.iter().map(|call| call.0)),
                server,
            )
        },
    );
    for (learnt, calls) in learnt.collect::<Vec<_>>().into_iter().zip(by_dependency) {
        let Some((pool, work)) = learnt else { continue };
        for ((_, at), ms) in calls.into_iter().zip(work) {
            jobs[at] = Some((cluster.pools.len() as u32, ms as f32));
        }
        cluster.pools.push(pool);
    }
    jobs
}

/// With `lead_ms`, what the trace took beyond that to its first step was a wait for a thread.
fn template(
    observed: &Observed,
    trace: &Trace,
    calls: &[Job],
    outside: &[OutsideJob],
    lead_ms: Option<f32>,
) -> Template {
    let count = trace.calls.len() + outside[trace.outside.clone()].iter().flatten().count();
    let mut jobs = Vec::with_capacity(count);
    jobs.extend(&calls[trace.calls.clone()]);
    let calls = observed.outside.get(trace.outside.clone());
    let fate = |(job, call): (&OutsideJob, &OutsideCall)| match *job {
        Some((pool, ms)) => {
            jobs.push(Job { pool, ms: [0.0, ms], slowed: [1.0; 2], ..Job::default() });
            Outside::Call(jobs.len() as u32)
        }
        None => Outside::Delay(ms(call.during().length())),
    };
    let fates = Vec::from_iter(outside[trace.outside.clone()].iter().zip(&*calls).map(fate));
    let mut edges =
        graph::contract(&observed.edges.get(trace.edges.clone()), trace.calls.len(), &fates);
    let waited_ms = lead_ms.map_or(0.0, |usual_ms| (trace.lead_ms - usual_ms).max(0.0));
    edges.iter_mut().filter(|edge| edge.from == 0).for_each(|edge| edge.ms -= waited_ms);
    Template { jobs: jobs.into(), edges, is_verification: trace.duration_ms.is_some() }
}

impl Facts {
    pub(crate) fn of(&self, model: &str) -> ModelFacts {
        self.models.get(model).cloned().unwrap_or_default()
    }
}
