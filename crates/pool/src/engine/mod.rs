//! Plays arrivals through a cluster: its gateway, queues, batches, shared GPUs and timeouts.

pub mod autoscaler;
mod balancer;
pub mod calls;
mod device;
mod outcome;
mod requests;
mod servers;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use gpublame_telemetry::stats::IntervalSet;

use rand::rngs::Xoshiro256PlusPlus as Random;

use crate::Routing;
use crate::cluster::{Cluster, Template};
use autoscaler::Controller;
use device::Device;
pub use outcome::{Durations, Outcome, PoolOutcome};
use requests::Request;
use servers::{Batch, Server, Waiting};

/// A queue is not draining once it has held a call that waited too long for this share of the run.
const MOST_OVERDUE: f64 = 1.0 / 3.0;

#[derive(Debug, Clone, Copy)]
pub struct Arrival {
    pub ms: f64,
    /// The moment of the window that it stands for.
    pub real_ns: i64,
    pub template: usize,
    pub weight: f32,
}

#[derive(Clone, Copy)]
pub struct Rules<'a> {
    pub cluster: &'a Cluster,
    pub templates: &'a [Template],
    /// Calls take as long as they did in their incidents, on whichever replica.
    pub with_incidents: bool,
    /// Callers give up and try again. A replay of the window has their retries among its calls already.
    pub with_timeouts: bool,
    /// Each call's duration is kept.
    pub with_calls: bool,
    pub budget_ms: f64,
    /// The run is given up once calls keep waiting this long, or the breaches weigh this much.
    pub longest_wait_ms: f64,
    pub most_breaches: f64,
    pub autoscalers: &'a [Controller],
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Sent {
        flight: u32,
        job: u32,
    },
    TimedOut {
        flight: u32,
        job: u32,
    },
    /// A batch has waited long enough for more calls.
    BatchDue {
        server: u32,
    },
    HostDone {
        batch: u32,
    },
    /// It is stale unless the device still has this version.
    GpuDone {
        device: u32,
        version: u32,
    },
    Done {
        batch: u32,
    },
    /// A verification has ended, and its thread at the gateway is free.
    Answered,
    /// The autoscalers look at their metrics.
    Sync,
}

/// An event and its time. Events of one instant come in no stated order.
struct Timed(f64, Event);

impl Ord for Timed {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        // The bits of a time that is not negative sort as the time does.
        self.0.to_bits().cmp(&other.0.to_bits())
    }
}

impl PartialOrd for Timed {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Timed {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Timed {}

struct Pool {
    /// Its first server's index among all, and how many of its servers take calls.
    first: usize,
    ready: usize,
    /// The place of the server that got the last call.
    turn: usize,
    /// When any of its servers was slow.
    incidents: IntervalSet,
}

/// The weighted time in which some call had waited longer than the rules allow, and when that was last so.
#[derive(Default, Clone)]
struct Overdue {
    ms: f64,
    until: f64,
}

/// Reuses its items, with their buffers.
#[derive(Default)]
struct Slab<T> {
    items: Vec<T>,
    free: Vec<u32>,
}

impl<T: Default> Slab<T> {
    fn take(&mut self) -> u32 {
        self.free.pop().unwrap_or_else(|| {
            self.items.push(T::default());
            self.items.len() as u32 - 1
        })
    }
}

struct Engine<'a> {
    rules: &'a Rules<'a>,
    arrivals: &'a [Arrival],
    random: &'a mut Random,
    now: f64,
    /// How much time the present stands for, which is the last arrival's weight.
    weight: f64,
    events: BinaryHeap<Reverse<Timed>>,
    flights: Slab<Request>,
    batches: Slab<Batch>,
    servers: Vec<Server>,
    pools: Vec<Pool>,
    queues: Vec<VecDeque<Waiting>>,
    devices: Vec<Device>,
    /// The gateway's free threads, and the verifications that wait for one.
    threads: usize,
    backlog: VecDeque<u32>,
    /// One for each pool, and the last for the gateway.
    overdue: Vec<Overdue>,
    most_overdue_ms: f64,
    autoscalers: Vec<Controller>,
    outcome: Outcome,
}

/// The time that the arrivals stand for.
fn length_ms(arrivals: &[Arrival]) -> f64 {
    arrivals.windows(2).map(|pair| (pair[1].ms - pair[0].ms) * f64::from(pair[1].weight)).sum()
}

pub fn run(rules: &Rules, arrivals: &[Arrival], random: &mut Random) -> Outcome {
    let mut engine = Engine::new(rules, arrivals, random);
    if !engine.autoscalers.is_empty() {
        engine.scale();
    }
    for (next, arrival) in arrivals.iter().enumerate() {
        engine.run_until(arrival.ms);
        if engine.outcome.overloaded.is_some() || engine.outcome.breaches > rules.most_breaches {
            return engine.finish_after(next);
        }

        engine.arrive(next);
    }
    engine.run_until(f64::INFINITY);
    engine.finish_after(arrivals.len())
}

impl<'a> Engine<'a> {
    /// A burst may make calls wait very long, and still drain. An overload goes on.
    fn note_wait(&mut self, pool: usize, ms: f64) {
        let (overdue, late_ms) = (&mut self.overdue[pool], ms - self.rules.longest_wait_ms);
        if late_ms <= 0.0 {
            return;
        }
        overdue.ms += self.weight * late_ms.min(self.now - overdue.until);
        overdue.until = self.now;
        if overdue.ms > self.most_overdue_ms {
            self.outcome.overloaded.get_or_insert(pool);
        }
    }

    fn new(rules: &'a Rules, arrivals: &'a [Arrival], random: &'a mut Random) -> Self {
        let (cluster, mut servers, mut pools) = (rules.cluster, Vec::new(), Vec::new());
        let mut devices = Vec::from_iter((0..cluster.devices()).map(|_| Device::default()));
        for (at, pool) in cluster.pools.iter().enumerate() {
            let (first, ready) = (servers.len(), pool.servers.len());
            pools.push(Pool { first, ready, turn: 0, incidents: pool.incidents() });
            for (place, server) in pool.servers.iter().enumerate() {
                let queue = first + place * usize::from(pool.routing != Routing::SharedQueue);
                servers.push(Server::new(at, place, queue, server.device));
                let device = &mut devices[server.device];
                device.concurrency += pool.concurrency;
                device.interference = device.interference.max(pool.interference);
                device.clocks = device.clocks.or(pool.clocks.get(&server.card).copied());
            }
        }
        Engine {
            rules,
            arrivals,
            random,
            now: 0.0,
            weight: 1.0,
            events: BinaryHeap::new(),
            flights: Slab::default(),
            batches: Slab::default(),
            queues: vec![VecDeque::new(); servers.len()],
            outcome: Outcome {
                pools: vec![PoolOutcome::default(); pools.len() + 1],
                ..Outcome::default()
            },
            servers,
            pools,
            devices,
            threads: cluster.gateway.threads.unwrap_or(usize::MAX),
            backlog: VecDeque::new(),
            overdue: vec![Overdue::default(); cluster.pools.len() + 1],
            most_overdue_ms: MOST_OVERDUE * length_ms(arrivals),
            autoscalers: rules.autoscalers.to_vec(),
        }
    }

    fn finish_after(self, arrivals: usize) -> Outcome {
        Outcome {
            length_ms: length_ms(&self.arrivals[..arrivals]),
            device_ms: self.devices.iter().map(|device| device.busy_ms).collect(),
            ..self.outcome
        }
    }

    fn at(&mut self, ms: f64, event: Event) {
        self.events.push(Reverse(Timed(ms.max(self.now), event)));
    }

    fn run_until(&mut self, until: f64) {
        while let Some(&Reverse(Timed(ms, event))) = self.events.peek()
            && ms <= until
        {
            self.events.pop();
            self.now = ms;
            match event {
                Event::Sent { flight, job } => self.send(flight, job),
                Event::TimedOut { flight, job } => self.time_out(flight, job),
                Event::BatchDue { server } => self.start(server as usize),
                Event::HostDone { batch } => self.put_on_gpu(batch),
                Event::GpuDone { device, version } => self.take_off_gpu(device as usize, version),
                Event::Done { batch } => self.finish(batch),
                Event::Answered => self.free_thread(),
                Event::Sync => self.scale(),
            }
        }
    }

    fn scale(&mut self) {
        let mut autoscalers = std::mem::take(&mut self.autoscalers);
        for autoscaler in &mut autoscalers {
            let busy_ms = autoscaler.devices.iter().map(|&device| {
                self.devices[device].advance(self.now, self.weight);
                self.devices[device].busy_ms
            });
            let calls_ms = |outcome: &Outcome| {
                autoscaler.deployment.iter().map(|&at| outcome.pools[at].calls_ms).sum()
            };
            let busy_ms = match autoscaler.signal {
                autoscaler::Signal::Utilisation => busy_ms.sum(),
                autoscaler::Signal::Queue => calls_ms(&self.outcome),
            };
            let pods = autoscaler.sync(self.now, busy_ms);
            self.outcome.rented_ms += autoscaler::SYNC_MS * autoscaler.rented_gpus();
            for &at in &autoscaler.deployment {
                let all = self.rules.cluster.pools[at].servers.len();
                let (before, ready) = (self.pools[at].ready, (all * pods).div_ceil(autoscaler.max));
                self.pools[at].ready = ready;
                // A new replica takes calls from a queue that its pool shares.
                (before..ready).for_each(|place| self.start(self.pools[at].first + place));
            }
        }
        self.autoscalers = autoscalers;
        if self.arrivals.last().is_some_and(|last| last.ms > self.now + autoscaler::SYNC_MS / 2.0) {
            self.at(self.now + autoscaler::SYNC_MS, Event::Sync);
        }
    }
}
