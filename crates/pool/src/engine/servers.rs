//! The replicas' side: calls queue, are gathered into batches, and work on the host and then on the GPU.

use super::{Engine, Event};
use crate::Routing;

#[derive(Clone, Copy)]
pub struct Waiting {
    pub flight: u32,
    pub job: u32,
    pub attempt: u8,
    pub since: f64,
}

#[derive(Default)]
pub struct Batch {
    server: usize,
    members: Vec<Waiting>,
    began: f64,
    host_ms: f64,
    gpu_ms: f64,
}

#[derive(Default)]
pub struct Server {
    pool: usize,
    place: usize,
    /// Its own, or its pool's.
    queue: usize,
    device: usize,
    /// Its batches at work, and the calls in them.
    working: usize,
    pub open: usize,
    active_since: f64,
    /// The last time for which a [`Event::BatchDue`] was planned.
    due_ms: f64,
}

impl Server {
    pub fn new(pool: usize, place: usize, queue: usize, device: usize) -> Server {
        Server { pool, place, queue, device, ..Server::default() }
    }
}

impl Engine<'_> {
    pub(super) fn enqueue(&mut self, server: usize, call: Waiting) {
        self.queues[self.servers[server].queue].push_back(call);
        self.start(server);
    }

    /// Begins as many batches as the server has room and calls for.
    pub(super) fn start(&mut self, server: usize) {
        let Server { pool: at, place, queue, .. } = self.servers[server];
        let pool = &self.rules.cluster.pools[at];
        if pool.routing == Routing::SharedQueue && place >= self.pools[at].ready {
            return;
        }
        while let Some(first) = self.queues[queue].front() {
            if self.servers[server].working >= pool.concurrency {
                return;
            }
            let (due_ms, waiting) = (first.since + pool.batch_delay_ms, self.queues[queue].len());
            if waiting < pool.max_batch() && self.now < due_ms {
                if std::mem::replace(&mut self.servers[server].due_ms, due_ms) != due_ms {
                    self.at(due_ms, Event::BatchDue { server: server as u32 });
                }
                return;
            }
            self.begin(server, waiting.min(pool.max_batch()));
        }
    }

    fn begin(&mut self, server: usize, size: usize) {
        let Server { pool, place, queue, device, .. } = self.servers[server];
        let (pool, batch) = (&self.rules.cluster.pools[pool], self.batches.take());
        let mut members = std::mem::take(&mut self.batches.items[batch as usize].members);
        members.clear();
        members.extend(self.queues[queue].drain(..size));

        let (own, mut work) = (&pool.servers[place], [0.0; 2]);
        for member in &members {
            let job = &self.arrival(member.flight).1.jobs[member.job as usize];
            let slowed = if self.rules.with_incidents { job.slowed } else { [1.0; 2] };
            (0..2).for_each(|part| work[part] += f64::from(job.ms[part] * slowed[part]));
        }
        for (during, ratios) in &own.incidents {
            if during.contains(self.real_ns(members[0].flight)) {
                (0..2).for_each(|part| work[part] *= ratios[part]);
            }
        }
        let [host_ms, gpu_ms] = [(0, 1.0), (1, own.slowness)].map(|(part, slowness)| {
            work[part] / size as f64 * pool.growth[part][size - 1] * slowness / pool.speed
        });
        self.batches.items[batch as usize] =
            Batch { server, members, began: self.now, host_ms, gpu_ms };

        let server = &mut self.servers[server];
        if server.working == 0 {
            server.active_since = self.now;
        }
        (server.working, server.open) = (server.working + 1, server.open + size);
        if self.devices[device].is_simple() {
            self.devices[device].busy_ms += self.weight * gpu_ms;
            self.at(self.now + host_ms + gpu_ms, Event::Done { batch });
        } else if host_ms > 0.0 {
            self.at(self.now + host_ms, Event::HostDone { batch });
        } else {
            self.put_on_gpu(batch);
        }
    }

    pub(super) fn put_on_gpu(&mut self, batch: u32) {
        let Batch { server, gpu_ms, .. } = self.batches.items[batch as usize];
        let device = self.servers[server].device;
        self.devices[device].advance(self.now, self.weight);
        self.devices[device].take_on(batch, gpu_ms);
        self.plan_next_end(device);
    }

    pub(super) fn take_off_gpu(&mut self, device: usize, version: u32) {
        if self.devices[device].version == version {
            self.devices[device].advance(self.now, self.weight);
            let ended = self.devices[device].let_go();
            self.plan_next_end(device);
            ended.into_iter().for_each(|batch| self.finish(batch));
        }
    }

    fn plan_next_end(&mut self, device: usize) {
        if let Some(ms) = self.devices[device].next_end() {
            let version = self.devices[device].version;
            self.at(ms, Event::GpuDone { device: device as u32, version });
        }
    }

    pub(super) fn finish(&mut self, at: u32) {
        let batch = std::mem::take(&mut self.batches.items[at as usize]);
        let (server, size) = (&mut self.servers[batch.server], batch.members.len());
        (server.working, server.open) = (server.working - 1, server.open - size);
        let pool = server.pool;
        if server.working == 0 {
            self.outcome.pools[pool].active_ms += self.weight * (self.now - server.active_since);
        }
        for member in &batch.members {
            // Calls that share a GPU without a limit wait in no queue, and only get slower.
            let lost_ms = self.now - member.since - batch.host_ms - batch.gpu_ms;
            self.note_wait(pool, lost_ms);
            let (arrival, template) = self.arrival(member.flight);
            let (job, weight) = (&template.jobs[member.job as usize], f64::from(arrival.weight));
            let (sums, end) = (&mut self.outcome.pools[pool], self.now + f64::from(job.beside_ms));
            sums.calls += weight;
            sums.calls_ms += weight * (end - member.since);
            sums.wait_ms += weight * (batch.began - member.since);
            sums.lost_ms += weight * lost_ms;
            sums.busy_ms += weight * (self.now - batch.began) / size as f64;
            sums.gpu_ms += weight * batch.gpu_ms / size as f64;
            if self.rules.with_calls {
                sums.durations.push(((end - member.since) as f32, arrival.weight));
                sums.arrivals.push(self.flights.items[member.flight as usize].arrival);
            }
            self.answer(member, end);
        }
        let server = batch.server;
        self.batches.items[at as usize] = batch;
        self.batches.free.push(at);
        self.start(server);
    }
}
