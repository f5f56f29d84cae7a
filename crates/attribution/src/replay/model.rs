//! A pool as capacity plans learn it, from the calls of an hour and the minutes around it.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use gpublame_pool::cluster::{Cluster, Job, Pool, Server};
use gpublame_pool::engine::calls::{self, Sent};
use gpublame_pool::learn::Model;
use gpublame_pool::learn::crowding::Occupancy;
use gpublame_pool::{Call, CallIndex, Routing, SharedCall};
use gpublame_telemetry::time::{SECOND, Window, ms};

use super::Findings;
use crate::context::HourContext;
use crate::replicas::PoolCalls;
use crate::slowdowns::Symptom;

/// The replicas that a stretch needs are found from its busiest run of so many calls.
const MAX_SIZED: usize = 10_000;
/// So many numbers of replicas are tried, each about an eighth more than the last.
const MAX_TRIES: usize = 20;
/// The calls that a sampler left out are taken to have come within this long of one that it kept.
const HIDDEN_WITHIN_NS: i64 = 20 * SECOND;
/// A call may always lose this share of the budget, even where a healthy verification misses it.
const LEAST_SLACK: f64 = 0.05;

pub struct PoolModel<'a> {
    pub context: &'a HourContext<'a>,
    pub pool: &'a PoolCalls,
    /// Its servers are in the order of the pool's replicas.
    pub learnt: Pool,
    /// The work of each of the pool's calls as it was, with its GPU to itself.
    pub jobs: Vec<Job>,
    calls: Vec<Call>,
    /// It is learnt only when a question about several replicas is asked.
    routing: OnceCell<Routing>,
}

fn is_sampled(calls: &[Call]) -> bool {
    calls.iter().any(|call| call.served.weight > 1.0)
}

impl<'a> PoolModel<'a> {
    pub fn learn(context: &'a HourContext<'a>, pool: &'a PoolCalls, findings: &Findings) -> Self {
        let work = &context.work;
        let mut place_of = vec![0; work.replicas.len()];
        pool.replicas.iter().enumerate().for_each(|(place, own)| place_of[own.index()] = place);
        let call = |&id: &CallIndex| {
            let served = &work.served[id];
            let slowed = [Symptom::Host, Symptom::Gpu].map(|symptom| {
                let slowdown = context
                    .slowdown_of(id, symptom)
                    .filter(|&own| !findings[own].follows_from_load);
                slowdown.map_or(1.0, |own| context.slowdowns[own].ratio)
            });
            Call {
                served: SharedCall(work.served.clone(), id),
                replica: place_of[served.replica.index()],
                sent_ns: served.sent_ns,
                slowed,
                gave_up_ms: None,
            }
        };
        let calls = Vec::from_iter(pool.calls.iter().map(call));
        let server = |(place, replica): (usize, _)| {
            let member = pool.members.iter().find(|member| member.replicas.contains(replica));
            Server {
                serving: member.map(|own| own.serving.clone()).unwrap_or_default(),
                ..Server::numbered(place)
            }
        };
        let servers = Vec::from_iter(pool.replicas.iter().enumerate().map(server));
        let count = servers.len();

        let mut model = Model::new(
            pool.id.model.clone(),
            calls.iter().collect(),
            (0..count).collect(),
            servers,
            is_sampled(&calls),
        );
        let mut batches = vec![Vec::new(); count];
        model.occupy(&mut batches);
        let devices = Vec::from_iter(batches.into_iter().map(|batches| Occupancy::of(&batches)));
        model.fit_crowding(&devices, &BTreeMap::new());
        let (learnt, mut jobs) = model.pool(0, &devices, &BTreeMap::new());
        for (job, Call { served, slowed, .. }) in jobs.iter_mut().zip(&calls) {
            let healthy_ms = served.host_ms / slowed[0] + served.alone_ms / slowed[1];
            let ratio = (served.host_ms + served.alone_ms) / healthy_ms.max(1e-6);
            let slowness = learnt.servers[job.server as usize].slowness;
            let ms = [job.ms[0] * ratio as f32, job.ms[1] * (ratio * slowness) as f32];
            *job = Job { ms, slowed: [1.0; 2], server: 0, ..*job };
        }
        PoolModel { context, pool, learnt, jobs, calls, routing: OnceCell::new() }
    }

    fn routing(&self) -> Routing {
        *self.routing.get_or_init(|| {
            let (calls, servers) = (Vec::from_iter(&self.calls), &self.learnt.servers);
            let shown = (!is_sampled(&self.calls))
                .then(|| Routing::of(&calls, servers.len(), servers.iter().enumerate()));
            shown.flatten().unwrap_or(Routing::Random)
        })
    }

    /// The pool with so many replicas of one speed. Each job carries the speed of the replica that served it.
    pub fn with_replicas(&self, count: usize) -> Cluster {
        Cluster::of(vec![Pool {
            servers: (0..count).map(Server::numbered).collect(),
            routing: if count > 1 { self.routing() } else { Routing::Random },
            ..self.learnt.clone()
        }])
    }

    /// The first attempts of a window, with those that a sampler left out.
    fn first_attempts(&self, window: Window) -> Vec<Sent> {
        let mut all = Vec::with_capacity(self.pool.places(window).len().min(MAX_SIZED));
        let mut owed = 0.0;
        for place in self.pool.places(window) {
            let (id, call) = (self.pool.calls[place], &self.calls[place].served);
            if call.is_retry {
                continue;
            }
            let mut job = self.jobs[place];
            if !call.is_timed()
                && let Some(usual) = &self.context.usual[id]
            {
                job.ms = [usual.host.ms as f32, usual.gpu as f32];
            }
            owed += call.weight;
            for copy in 0..owed as u64 {
                let luck =
                    xxhash_rust::xxh3::xxh3_64_with_seed(&call.trace_start_ns.to_le_bytes(), copy);
                let later_ns = if copy == 0 { 0 } else { (luck % HIDDEN_WITHIN_NS as u64) as i64 };
                all.push(Sent { time_ns: call.sent_ns + later_ns, job });
            }
            owed = owed.fract();
            if all.len() > 20 * MAX_SIZED {
                break;
            }
        }
        all.sort_by_key(|sent| sent.time_ns);
        all
    }

    /// How many replicas some calls would keep busy all the time.
    fn busy_replicas(&self, calls: &[Sent], length_ns: i64) -> f64 {
        let work_ms =
            [0, 1].map(|part| calls.iter().map(|sent| f64::from(sent.job.ms[part])).sum());
        self.with_replicas(1).pools[0].demand_ms()(work_ms) / ms(length_ns.max(SECOND))
    }

    /// The share of the pool's capacity that a window's first attempts took.
    pub fn utilisation(&self, window: Window) -> f64 {
        let window = window.intersect(self.pool.seen());
        let serving = self.pool.serving_at(window.since.midpoint(window.until)).max(1);
        self.busy_replicas(&self.first_attempts(window), window.length()) / serving as f64
    }

    /// The fewest replicas on which a window's first attempts keep the objective. None if no number is found.
    pub fn replicas_needed(&self, window: Window) -> Option<usize> {
        let all = self.first_attempts(window);
        let length_ns = |calls: &[Sent]| calls[calls.len() - 1].time_ns - calls[0].time_ns;
        let calls = all
            .windows(all.len().clamp(1, MAX_SIZED))
            .step_by(MAX_SIZED / 10)
            .min_by_key(|calls| length_ns(calls))?;
        let query = self.context.query;
        let budget_ms = ms(query.budget_ns);
        let slack_ms = (budget_ms - self.context.reference.verification_ms(&self.pool.id.site))
            .max(LEAST_SLACK * budget_ms);
        let holds = |&count: &usize| {
            calls::late_share(&self.with_replicas(count), calls, slack_ms) <= 1.0 - query.objective
        };
        let fewest =
            self.busy_replicas(calls, length_ns(calls)).ceil().clamp(1.0, 10_000.0) as usize;
        std::iter::successors(Some(fewest), |count| Some(count + 1 + count / 8))
            .take(MAX_TRIES)
            .find(holds)
    }
}
