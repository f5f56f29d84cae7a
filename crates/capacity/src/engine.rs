//! Plays arrivals through a cluster's queues, batches and shared GPUs.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use gpublame_telemetry::stats::IntervalSet;
use rand::RngExt;
use rand::rngs::Xoshiro256PlusPlus as Random;

use super::Routing;
use super::cluster::{Cluster, Job, Pool, Template};

#[derive(Debug, Clone, Copy)]
pub struct Arrival {
    pub ms: f64,
    /// The moment of the window that it stands for.
    pub real_ns: i64,
    pub template: usize,
    pub weight: f32,
}

/// Durations in milliseconds, with their weights.
pub type Durations = Vec<(f32, f32)>;

/// Sums are weighted.
#[derive(Debug, Default, Clone)]
pub struct PoolOutcome {
    pub calls: f64,
    pub wait_ms: f64,
    pub durations: Durations,
    /// The time of its concurrency, and of its GPUs.
    pub busy_ms: f64,
    pub gpu_ms: f64,
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub durations: Durations,
    pub pools: Vec<PoolOutcome>,
    /// The pool at which a wait passed the limit, and the run was given up.
    pub overloaded: Option<usize>,
    /// The time that the arrivals stand for.
    pub length_ms: f64,
}

pub struct Rules<'a> {
    pub cluster: &'a Cluster,
    pub templates: &'a [Template],
    /// Calls take as long as they did in their incidents, on whichever replica.
    pub with_incidents: bool,
    pub longest_wait_ms: f64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Sent {
        flight: u32,
        job: u32,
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
}

/// A trace under way. Its end is in the first slot, and its calls follow.
#[derive(Default)]
struct Request {
    arrival: usize,
    /// The edges that are still to come, and the earliest start so far.
    slots: Vec<(u32, f64)>,
    unfinished: usize,
}

#[derive(Clone, Copy)]
struct Waiting {
    flight: u32,
    job: u32,
    since: f64,
}

#[derive(Default)]
struct Batch {
    server: usize,
    members: Vec<Waiting>,
    began: f64,
    gpu_ms: f64,
}

struct Server {
    pool: usize,
    place: usize,
    /// Its own, or its pool's.
    queue: usize,
    working: usize,
    open: usize,
}

#[derive(Default)]
struct Device {
    concurrency: usize,
    interference: f64,
    /// Each batch on it, with its work that is left as of `since`.
    running: Vec<(u32, f64)>,
    since: f64,
    version: u32,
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
    /// The bits of a time that is not negative sort as the time does.
    events: BinaryHeap<Reverse<(u64, Event)>>,
    flights: Slab<Request>,
    batches: Slab<Batch>,
    servers: Vec<Server>,
    /// Each pool's first server, and its last turn.
    pools: Vec<(usize, usize)>,
    /// When any of each pool's servers was slow.
    incidents: Vec<IntervalSet>,
    queues: Vec<VecDeque<Waiting>>,
    devices: Vec<Device>,
    outcome: Outcome,
}

pub fn run(rules: &Rules, arrivals: &[Arrival], random: &mut Random) -> Outcome {
    let (mut servers, mut pools) = (Vec::new(), Vec::new());
    let mut devices: Vec<Device> =
        (0..rules.cluster.devices()).map(|_| Device::default()).collect();
    for (at, pool) in rules.cluster.pools.iter().enumerate() {
        let first = servers.len();
        pools.push((first, 0));
        for (place, server) in pool.servers.iter().enumerate() {
            servers.push(Server {
                pool: at,
                place,
                queue: if pool.routing == Routing::SharedQueue { first } else { first + place },
                working: 0,
                open: 0,
            });
            let device = &mut devices[server.device];
            (device.concurrency, device.interference) =
                (device.concurrency + pool.concurrency, device.interference.max(pool.interference));
        }
    }
    let length_ms =
        arrivals.windows(2).map(|pair| (pair[1].ms - pair[0].ms) * f64::from(pair[1].weight)).sum();
    let outcome = Outcome {
        pools: vec![PoolOutcome::default(); pools.len()],
        length_ms,
        ..Outcome::default()
    };
    let queues = vec![VecDeque::new(); servers.len()];
    let mut engine = Engine {
        rules,
        arrivals,
        random,
        now: 0.0,
        events: BinaryHeap::new(),
        flights: Slab::default(),
        batches: Slab::default(),
        servers,
        pools,
        incidents: rules.cluster.pools.iter().map(Pool::incidents).collect(),
        queues,
        devices,
        outcome,
    };
    for next in 0..=arrivals.len() {
        let until = arrivals.get(next).map_or(f64::INFINITY, |arrival| arrival.ms);
        while let Some(&Reverse((bits, event))) = engine.events.peek()
            && f64::from_bits(bits) <= until
        {
            engine.events.pop();
            engine.now = f64::from_bits(bits);
            engine.handle(event);
        }
        if next == arrivals.len() || engine.outcome.overloaded.is_some() {
            break;
        }
        engine.arrive(next);
    }
    engine.outcome
}

impl<'a> Engine<'a> {
    fn at(&mut self, ms: f64, event: Event) {
        self.events.push(Reverse((ms.max(self.now).to_bits(), event)));
    }

    fn arrival(&self, flight: u32) -> (&'a Arrival, &'a Template) {
        let arrival = &self.arrivals[self.flights.items[flight as usize].arrival];
        (arrival, &self.rules.templates[arrival.template])
    }

    fn real_ns(&self, flight: u32) -> i64 {
        self.arrival(flight).0.real_ns + ((self.now - self.arrival(flight).0.ms) * 1e6) as i64
    }

    fn arrive(&mut self, arrival: usize) {
        let (template, at) =
            (&self.rules.templates[self.arrivals[arrival].template], self.flights.take());
        self.now = self.arrivals[arrival].ms;
        let flight = &mut self.flights.items[at as usize];
        (flight.arrival, flight.unfinished) = (arrival, template.jobs.len() + 1);
        flight.slots.clear();
        flight.slots.resize(template.jobs.len() + 1, (0, 0.0));
        template.edges.iter().for_each(|edge| flight.slots[edge.to as usize].0 += 1);
        self.ended(at, 0, self.now);
    }

    /// Lets follow what waited for a call, or for the trace's start.
    fn ended(&mut self, flight: u32, from: u32, ms: f64) {
        let (arrival, template) = self.arrival(flight);
        for edge in template.edges[template.edges.partition_point(|edge| edge.from < from)..]
            .iter()
            .take_while(|edge| edge.from == from)
        {
            let slot = &mut self.flights.items[flight as usize].slots[edge.to as usize];
            *slot = (slot.0 - 1, slot.1.max(ms + f64::from(edge.ms)));
            match (*slot, edge.to) {
                ((0, end), 0) => self.outcome.durations.extend(
                    template.is_verification.then_some(((end - arrival.ms) as f32, arrival.weight)),
                ),
                ((0, start), to) => self.at(start, Event::Sent { flight, job: to - 1 }),
                _ => {}
            }
        }
        self.flights.items[flight as usize].unfinished -= 1;
        if self.flights.items[flight as usize].unfinished == 0 {
            self.flights.free.push(flight);
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Sent { flight, job } => {
                let server = self.choose(&self.arrival(flight).1.jobs[job as usize], flight);
                self.queues[self.servers[server].queue].push_back(Waiting {
                    flight,
                    job,
                    since: self.now,
                });
                self.start(server);
            }
            Event::HostDone { batch } => {
                let Batch { server, gpu_ms, .. } = self.batches.items[batch as usize];
                self.share(self.device(server), Some((batch, gpu_ms)));
            }
            Event::GpuDone { device, version }
                if self.devices[device as usize].version == version =>
            {
                self.share(device as usize, None)
            }
            Event::GpuDone { .. } => {}
            Event::Done { batch } => self.finish(batch),
        }
    }

    fn device(&self, server: usize) -> usize {
        self.rules.cluster.pools[self.servers[server].pool].servers[self.servers[server].place]
            .device
    }

    fn choose(&mut self, job: &Job, flight: u32) -> usize {
        let at = job.pool;
        let (pool, (first, turn), real_ns) =
            (&self.rules.cluster.pools[at], self.pools[at], self.real_ns(flight));
        let count = pool.servers.len();
        let serving_from = |start: usize| {
            (0..count)
                .map(move |n| (start + n) % count)
                .filter(|&place| pool.servers[place].serves_at(real_ns))
        };
        let load = |place: usize| {
            self.servers[first + place].open
                + if pool.routing == Routing::SharedQueue {
                    0
                } else {
                    self.queues[first + place].len()
                }
        };
        let mut any = |but: Option<usize>| {
            (0..8 * count)
                .map(|_| self.random.random_range(0..count))
                .find(|&place| Some(place) != but && pool.servers[place].serves_at(real_ns))
        };
        let place = match pool.routing {
            Routing::InTurn => serving_from(turn + 1).next(),
            // A sick replica is at its limit, where the luck of the draw would drown all else.
            Routing::Random if self.incidents[at].contains(real_ns) => Some(job.server),
            Routing::Random => any(None),
            Routing::TwoChoices => any(None)
                .map(|one| any(Some(one)).filter(|&other| load(other) < load(one)).unwrap_or(one)),
            Routing::LeastBusy | Routing::SharedQueue => {
                serving_from(any(None).unwrap_or(0)).min_by_key(|&place| load(place))
            }
        };
        self.pools[at].1 = place.unwrap_or(turn);
        first + self.pools[at].1
    }

    fn start(&mut self, server: usize) {
        let Server { pool: pool_at, place, queue, working, .. } = self.servers[server];
        let pool = &self.rules.cluster.pools[pool_at];
        let Some(&first) = self.queues[queue].front() else { return };
        if self.now - first.since > self.rules.longest_wait_ms {
            self.outcome.overloaded.get_or_insert(pool_at);
        }
        if working >= pool.concurrency {
            return;
        }
        let (at, size, own) = (
            self.batches.take(),
            self.queues[queue].len().min(pool.max_batch()),
            &pool.servers[place],
        );
        let mut members = std::mem::take(&mut self.batches.items[at as usize].members);
        members.clear();
        members.extend(self.queues[queue].drain(..size));
        let real_ns = self.real_ns(first.flight);
        let [host_ms, gpu_ms] = [0, 1].map(|part| {
            let jobs = members
                .iter()
                .map(|member| &self.arrival(member.flight).1.jobs[member.job as usize]);
            let sum: f32 = jobs
                .map(|job| {
                    job.ms[part] * if self.rules.with_incidents { job.slowed[part] } else { 1.0 }
                })
                .sum();
            let incident: f64 = own
                .incidents
                .iter()
                .filter(|incident| incident.0.contains(real_ns))
                .map(|incident| incident.1[part])
                .product();
            f64::from(sum) / size as f64
                * pool.growth[part][size - 1]
                * incident
                * [1.0, own.slowness][part]
                / pool.speed
        });
        self.batches.items[at as usize] = Batch { server, members, began: self.now, gpu_ms };
        (self.servers[server].working, self.servers[server].open) =
            (working + 1, self.servers[server].open + size);
        match &self.devices[own.device] {
            device if device.concurrency == 1 || device.interference == 0.0 => {
                self.at(self.now + host_ms + gpu_ms, Event::Done { batch: at })
            }
            _ => self.at(self.now + host_ms, Event::HostDone { batch: at }),
        }
    }

    /// Brings a shared GPU up to now, lets go of what has ended, and takes a batch on.
    fn share(&mut self, at: usize, joining: Option<(u32, f64)>) {
        let device = &mut self.devices[at];
        let stretch = |device: &Device| {
            1.0 + device.interference * device.running.len().saturating_sub(1) as f64
        };
        let done_ms = (self.now - device.since) / stretch(device);
        device.running.retain_mut(|(batch, left)| {
            *left -= done_ms;
            if *left <= 1e-3 {
                self.events.push(Reverse((self.now.to_bits(), Event::Done { batch: *batch })));
            }
            *left > 1e-3
        });
        device.running.extend(joining);
        (device.since, device.version) = (self.now, device.version.wrapping_add(1));
        if let Some(left) = device.running.iter().map(|running| running.1).reduce(f64::min) {
            let (ms, version) = (self.now + left * stretch(device), device.version);
            self.at(ms, Event::GpuDone { device: at as u32, version });
        }
    }

    fn finish(&mut self, at: u32) {
        let batch = std::mem::take(&mut self.batches.items[at as usize]);
        let (server, size) = (&mut self.servers[batch.server], batch.members.len() as f64);
        (server.working, server.open) = (server.working - 1, server.open - batch.members.len());
        for member in &batch.members {
            let (arrival, template) = self.arrival(member.flight);
            let (job, weight) = (&template.jobs[member.job as usize], f64::from(arrival.weight));
            let (sums, end) =
                (&mut self.outcome.pools[job.pool], self.now + f64::from(job.beside_ms));
            sums.calls += weight;
            sums.wait_ms += weight * (batch.began - member.since);
            sums.busy_ms += weight * (self.now - batch.began) / size;
            sums.gpu_ms += weight * batch.gpu_ms / size;
            sums.durations.push(((end - member.since) as f32, arrival.weight));
            self.ended(member.flight, member.job + 1, end);
        }
        let server = batch.server;
        self.batches.items[at as usize] = batch;
        self.batches.free.push(at);
        self.start(server);
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand_distr::{Distribution, Exp1};

    use super::super::cluster::Server;
    use super::super::dependencies::Edge;
    use super::*;

    /// The mean time of calls with exponential work of 1 ms that come at random.
    fn mean_ms(rate: f64, replicas: usize, concurrency: usize, routing: Routing) -> f64 {
        let mut random = Random::seed_from_u64(1);
        let mut draw = || -> f64 { Exp1.sample(&mut random) };
        let edges = vec![Edge { from: 0, to: 1, ms: 0.0 }, Edge { from: 1, to: 0, ms: 0.0 }];
        let template = |_| Template {
            jobs: vec![Job { ms: [0.0, draw() as f32], ..Job::default() }],
            edges: edges.clone(),
            is_verification: true,
        };
        let templates: Vec<Template> = (0..100_000).map(template).collect();
        let arrivals: Vec<Arrival> = (0..templates.len())
            .scan(0.0, |ms, template| {
                *ms += draw() / rate;
                Some(Arrival { ms: *ms, real_ns: 0, template, weight: 1.0 })
            })
            .collect();
        let servers = (0..replicas)
            .map(|device| Server {
                device,
                gpu: None,
                card: None,
                slowness: 1.0,
                serving: vec![],
                incidents: vec![],
            })
            .collect();
        let pool = Pool {
            model: "m".into(),
            calls: 0,
            routing,
            is_routing_known: true,
            concurrency,
            growth: [vec![1.0], vec![1.0]],
            interference: 1.0,
            speed: 1.0,
            cards: Default::default(),
            servers,
        };
        let rules = Rules {
            cluster: &Cluster { pools: vec![pool] },
            templates: &templates,
            with_incidents: false,
            longest_wait_ms: 1e9,
        };
        run(&rules, &arrivals, &mut random)
            .durations
            .iter()
            .map(|duration| f64::from(duration.0))
            .sum::<f64>()
            / templates.len() as f64
    }

    #[test]
    fn it_agrees_with_queueing_theory() {
        let cases = [
            ("M/M/1", mean_ms(0.6, 1, 1, Routing::InTurn), 2.5),
            ("processor sharing", mean_ms(0.6, 1, 64, Routing::InTurn), 2.5),
            ("two of M/M/1", mean_ms(1.2, 2, 1, Routing::Random), 2.5),
            ("M/M/2", mean_ms(1.2, 2, 1, Routing::SharedQueue), 1.0 / (1.0 - 0.36)),
            (
                "two of E2/M/1",
                mean_ms(1.2, 2, 1, Routing::InTurn),
                1.0 / (1.0 - (3.4 - 5.8f64.sqrt()) / 2.0),
            ),
        ];
        for (name, played, theory) in cases {
            assert!((played / theory - 1.0).abs() < 0.04, "{name}: {played} against {theory}");
        }
    }
}
