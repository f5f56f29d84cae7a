//! The discrete-event run: queues, dynamic batches, GPUs that share their time, timeouts and retries.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use crate::cluster::{BATCH_STEP, Cluster, FACE, LIVENESS, MODELS, OCR, Routing};
use crate::faults::{Fault, FaultKind, factor};
use crate::workload::{Work, Workload};

/// The network delay between two processes, in one direction.
pub const HOP_S: f64 = 0.002;
/// What the gateway spends between stages.
pub const GATEWAY_S: f64 = 0.005;
/// The gateway gives up on a call after this long. The worker does not notice, and serves it.
const TIMEOUT_S: f64 = 30.0;
const BACKOFF_S: f64 = 0.2;
/// Each call adds this share of a retry to a budget of at most ten. Without such a budget, retries
/// would keep a cluster overloaded long after its fault had ended.
const RETRY_BUDGET: f64 = 0.02;

/// One try at a model call. Times are true seconds, not any host's.
#[derive(Debug, Clone)]
pub struct Call {
    pub verification: Option<usize>,
    pub replica: usize,
    pub sent_s: f64,
    pub served_s: f64,
    pub on_gpu_s: f64,
    pub done_s: f64,
    /// When the gateway stopped waiting.
    pub answered_s: Option<f64>,
    pub batch: usize,
    pub new_version: bool,
    pub work: Work,
    is_retry: bool,
}

impl Call {
    pub fn timed_out(&self) -> bool {
        self.answered_s.is_some_and(|answered| answered < self.done_s)
    }
}

#[derive(Debug, Clone, Default)]
pub struct Outcome {
    /// The start and end of each dependency's stage. A failed verification has only the first.
    pub dependencies: Vec<(f64, f64)>,
    pub calls: Vec<usize>,
    pub end_s: f64,
    pub failed: bool,
    awaited: u8,
}

#[derive(Debug, Default)]
pub struct Run {
    pub outcomes: Vec<Outcome>,
    pub calls: Vec<Call>,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Send {
        verification: usize,
        model: usize,
        is_retry: bool,
    },
    Extra(usize),
    Arrive(usize),
    Prepared(usize),
    /// A GPU's next batch may be done, unless the GPU has changed since.
    Progress {
        gpu: usize,
        epoch: u64,
    },
    FaultEdge(usize),
    Answer {
        call: usize,
        timeout: bool,
    },
}

#[derive(Default)]
struct Worker {
    queue: VecDeque<usize>,
    batch: Vec<usize>,
}

#[derive(Default)]
struct Device {
    /// Each replica that is using it, and the seconds of work that it has left.
    jobs: Vec<(usize, f64)>,
    speed: f64,
    updated_s: f64,
    epoch: u64,
}

struct Engine<'a> {
    cluster: &'a Cluster,
    workload: &'a Workload,
    faults: &'a [Fault],
    now: f64,
    /// The bits of a positive float sort as the float does.
    agenda: BinaryHeap<Reverse<(u64, Event)>>,
    workers: Vec<Worker>,
    devices: Vec<Device>,
    turns: [usize; 3],
    retries_left: f64,
    run: Run,
}

pub fn run(cluster: &Cluster, workload: &Workload, faults: &[Fault]) -> Run {
    let mut engine = Engine {
        cluster,
        workload,
        faults,
        now: 0.0,
        agenda: BinaryHeap::new(),
        workers: cluster.replicas.iter().map(|_| Worker::default()).collect(),
        devices: cluster.gpus.iter().map(|_| Device::default()).collect(),
        turns: [0; 3],
        retries_left: 10.0,
        run: Run::default(),
    };
    for (at, extra) in workload.extras.iter().enumerate() {
        if !extra.from_fault || !faults.is_empty() {
            engine.plan(extra.arrives_s, Event::Extra(at));
        }
    }
    for fault in faults {
        engine.plan(fault.start_s, Event::FaultEdge(fault.gpu));
        engine.plan(fault.end_s, Event::FaultEdge(fault.gpu));
    }
    for (verification, arrival) in workload.verifications.iter().enumerate() {
        engine.advance(arrival.arrives_s);
        engine.run.outcomes.push(Outcome { awaited: 2, ..Default::default() });
        let fetched = engine.depend(verification, 0, arrival.arrives_s);
        for model in [OCR, LIVENESS] {
            engine.plan(fetched + GATEWAY_S, Event::Send { verification, model, is_retry: false });
        }
    }
    engine.advance(f64::INFINITY);
    engine.run
}

impl Engine<'_> {
    fn plan(&mut self, seconds: f64, event: Event) {
        self.agenda.push(Reverse((seconds.to_bits(), event)));
    }

    fn advance(&mut self, until_s: f64) {
        while self.agenda.peek().is_some_and(|next| next.0.0 <= until_s.to_bits()) {
            let Some(Reverse((bits, event))) = self.agenda.pop() else { break };
            self.now = f64::from_bits(bits);
            match event {
                Event::Send { verification, model, is_retry } => {
                    self.send(
                        Some(verification),
                        model,
                        self.workload.verifications[verification].work[model],
                        is_retry,
                    );
                }
                Event::Extra(at) => self.send(
                    None,
                    self.workload.extras[at].model,
                    self.workload.extras[at].work,
                    false,
                ),
                Event::Arrive(call) => {
                    let replica = self.run.calls[call].replica;
                    self.workers[replica].queue.push_back(call);
                    self.serve(replica);
                }
                Event::Prepared(replica) => self.launch(replica),
                Event::Progress { gpu, epoch } if epoch == self.devices[gpu].epoch => {
                    self.update(gpu, None)
                }
                Event::Progress { .. } => {}
                Event::FaultEdge(gpu) => self.update(gpu, None),
                Event::Answer { call, timeout } => self.answer(call, timeout),
            }
        }
    }

    /// Runs a stage without a model, and gives its end.
    fn depend(&mut self, verification: usize, dependency: usize, after_s: f64) -> f64 {
        let start = after_s + GATEWAY_S;
        let slow = factor(self.faults, start, |f| {
            f.kind == FaultKind::SlowDependency && f.dependency == dependency
        });
        let end = start
            + slow
                * f64::from(self.workload.verifications[verification].dependencies_s[dependency]);
        self.run.outcomes[verification].dependencies.push((start, end));
        end
    }

    fn send(&mut self, verification: Option<usize>, model: usize, mut work: Work, is_retry: bool) {
        if is_retry {
            (work.lot, work.fails) = ((work.lot + 0.5).fract(), false);
        }
        let loss = self
            .faults
            .iter()
            .find(|f| f.kind == FaultKind::LostReplicas && f.model == model && f.is_on(self.now));
        let alive = self
            .cluster
            .serving(model)
            .filter(|&replica| self.cluster.replicas[replica].born_s <= self.now);
        let alive: Vec<usize> =
            alive.take(loss.map_or(usize::MAX, |loss| loss.strength as usize)).collect();
        self.turns[model] += 1;
        self.retries_left = (self.retries_left + RETRY_BUDGET).min(10.0);
        let choice = match MODELS[model].routing {
            Routing::InTurn => self.turns[model],
            Routing::Random => (work.lot * alive.len() as f32) as usize,
        };
        let (call, now) = (self.run.calls.len(), self.now);
        self.run.calls.push(Call {
            verification,
            replica: alive[choice % alive.len()],
            sent_s: now,
            served_s: now,
            on_gpu_s: now,
            done_s: now,
            answered_s: None,
            batch: 1,
            new_version: false,
            work,
            is_retry,
        });
        self.plan(now + HOP_S, Event::Arrive(call));
        if let Some(verification) = verification {
            self.run.outcomes[verification].calls.push(call);
            self.plan(now + TIMEOUT_S, Event::Answer { call, timeout: true });
        }
    }

    /// Starts a batch of whatever is waiting, if the replica is free.
    fn serve(&mut self, replica: usize) {
        let (worker, model) =
            (&mut self.workers[replica], &MODELS[self.cluster.replicas[replica].model]);
        if !worker.batch.is_empty() || worker.queue.is_empty() {
            return;
        }
        worker.batch = worker.queue.drain(..model.max_batch.min(worker.queue.len())).collect();
        for &call in &worker.batch {
            (self.run.calls[call].served_s, self.run.calls[call].batch) =
                (self.now, worker.batch.len());
        }
        let size = f64::from(self.run.calls[worker.batch[0]].work.size).sqrt();
        let slow = factor(self.faults, self.now, |f| {
            f.kind == FaultKind::SlowHost && f.replica == replica
        });
        self.plan(self.now + model.host_s * size * slow, Event::Prepared(replica));
    }

    fn launch(&mut self, replica: usize) {
        let (model, gpu) =
            (self.cluster.replicas[replica].model, self.cluster.replicas[replica].gpu);
        let version = factor(self.faults, self.now, |f| {
            f.kind == FaultKind::SlowerVersion && f.model == model
        });
        let cold = factor(self.faults, self.now, |f| {
            f.kind == FaultKind::ColdStart && f.replica == replica
        });
        let batch = &self.workers[replica].batch;
        let mut size = 0.0;
        for &call in batch {
            let call = &mut self.run.calls[call];
            (call.on_gpu_s, call.new_version) = (self.now, version > 1.0);
            size += f64::from(call.work.size) / batch.len() as f64;
        }
        let batched = 1.0 + BATCH_STEP * (batch.len() - 1) as f64;
        let work_s = MODELS[model].gpu_s
            * self.cluster.gpus[gpu].card.slowness
            * size
            * batched
            * version
            * cold;
        self.update(gpu, Some((replica, work_s)));
    }

    /// Brings a GPU up to the present. The batches on it share its time evenly.
    fn update(&mut self, gpu: usize, new_job: Option<(usize, f64)>) {
        let device = &mut self.devices[gpu];
        let done_s = (self.now - device.updated_s) * device.speed;
        device.jobs.iter_mut().for_each(|job| job.1 -= done_s);
        let finished: Vec<(usize, f64)> = device.jobs.extract_if(.., |job| job.1 < 1e-7).collect();
        device.jobs.extend(new_job);
        let slow =
            factor(self.faults, self.now, |fault| fault.kind.slows_a_gpu() && fault.gpu == gpu);
        (device.speed, device.updated_s) =
            (1.0 / (slow * device.jobs.len().max(1) as f64), self.now);
        device.epoch += 1;
        if let Some(least) = device.jobs.iter().map(|job| job.1).reduce(f64::min) {
            let (at, epoch) = (self.now + least / device.speed, device.epoch);
            self.plan(at, Event::Progress { gpu, epoch });
        }
        for (replica, _) in finished {
            for call in std::mem::take(&mut self.workers[replica].batch) {
                self.run.calls[call].done_s = self.now;
                self.plan(self.now + HOP_S, Event::Answer { call, timeout: false });
            }
            self.serve(replica);
        }
    }

    fn answer(&mut self, call: usize, timeout: bool) {
        let call = &mut self.run.calls[call];
        let (Some(verification), None) = (call.verification, call.answered_s) else { return };
        call.answered_s = Some(self.now);
        let (model, failed) =
            (self.cluster.replicas[call.replica].model, timeout || call.work.fails);
        if failed && !call.is_retry && self.retries_left >= 1.0 {
            self.retries_left -= 1.0;
            return self
                .plan(self.now + BACKOFF_S, Event::Send { verification, model, is_retry: true });
        }
        let outcome = &mut self.run.outcomes[verification];
        outcome.failed |= failed;
        outcome.awaited = outcome.awaited.saturating_sub(1);
        if outcome.awaited > 0 {
            return;
        }
        if outcome.failed {
            outcome.end_s = self.now + GATEWAY_S;
        } else if model == FACE {
            let screened = self.depend(verification, 1, self.now);
            self.run.outcomes[verification].end_s =
                self.depend(verification, 2, screened) + GATEWAY_S;
        } else {
            self.plan(
                self.now + GATEWAY_S,
                Event::Send { verification, model: FACE, is_retry: false },
            );
        }
    }
}
