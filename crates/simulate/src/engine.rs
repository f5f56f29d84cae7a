//! The discrete-event run: queues, dynamic batches, GPUs that share their time, timeouts and retries.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::iter::repeat_n;

use crate::FaultType;
use crate::cluster::{BATCH_STEP, Cluster, FACE, LIVENESS, MODELS, OCR, Routing};
use crate::device::Device;
use crate::faults::{Fault, factor};
use crate::workload::{DEPENDENCIES, Work, Workload};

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

/// In a retry storm the gateway gives up sooner, tries this often, and has no budget.
const EAGER_TIMEOUT_S: f64 = 3.0;
const EAGER_TRIES: u8 = 3;
/// A replica whose clocks sink gets a call no more often than this.
const SPARSE_S: f64 = 15.0;
/// A server that waits for its batches to fill waits for this many calls.
const HUGE_BATCH: usize = 128;

/// One try at a model call. Times are true seconds, not any host's.
#[derive(Debug, Clone)]
pub struct Call {
    pub verification: Option<usize>,
    pub replica: usize,
    pub sent_s: f64,
    /// When the replica took it. A call that hung never arrived.
    pub arrived_s: Option<f64>,
    pub served_s: f64,
    pub on_gpu_s: f64,
    pub off_gpu_s: f64,
    pub done_s: f64,
    /// When the gateway stopped waiting.
    pub answered_s: Option<f64>,
    pub batch: usize,
    pub new_version: bool,
    pub work: Work,
    retries: u8,
}

impl Call {
    pub fn timed_out(&self) -> bool {
        self.answered_s.is_some_and(|answered| answered < self.done_s) || self.arrived_s.is_none()
    }
}

#[derive(Debug, Clone, Default)]
pub struct Outcome {
    /// The start and end of each dependency's stage. A failed verification has only the first.
    pub dependencies: Vec<(f64, f64)>,
    pub calls: Vec<usize>,
    pub end_s: f64,
    pub failed: bool,
    /// What a slow gateway added.
    pub stalled_s: f64,
    awaited: u8,
}

#[derive(Debug, Default)]
pub struct Run {
    pub outcomes: Vec<Outcome>,
    pub calls: Vec<Call>,
    pub devices: Vec<Device>,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Send {
        verification: usize,
        model: usize,
        retries: u8,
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
    Serve(usize),
    Finish(usize),
}

#[derive(Default)]
struct Worker {
    queue: VecDeque<usize>,
    batch: Vec<usize>,
    last_call_s: f64,
}

struct Engine<'a> {
    cluster: &'a Cluster,
    workload: &'a Workload,
    faults: &'a [Fault],
    now: f64,
    /// The bits of a positive float sort as the float does.
    agenda: BinaryHeap<Reverse<(u64, Event)>>,
    workers: Vec<Worker>,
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

        turns: [0; 3],
        retries_left: 10.0,
        run: Run {
            devices: cluster.gpus.iter().map(|_| Device::default()).collect(),
            ..Default::default()
        },
    };
    for (at, extra) in workload.extras.iter().enumerate() {
        if !extra.from_fault || !faults.is_empty() {
            engine.plan(extra.arrives_s, Event::Extra(at));
        }
    }
    for fault in faults {
        for &gpu in &fault.gpus {
            engine.plan(fault.start_s, Event::FaultEdge(gpu));
            engine.plan(fault.end_s, Event::FaultEdge(gpu));
        }
    }
    for (verification, arrival) in workload.verifications.iter().enumerate() {
        engine.advance(arrival.arrives_s);
        engine.run.outcomes.push(Outcome::default());
        let fetched = engine.depend(verification, 0, arrival.arrives_s);
        let frames = factor(faults, fetched, |fault| fault.kind == FaultType::MoreCalls);
        for model in [OCR].into_iter().chain(repeat_n(LIVENESS, frames as usize)) {
            engine.run.outcomes[verification].awaited += 1;
            engine.plan(fetched + GATEWAY_S, Event::Send { verification, model, retries: 0 });
        }
    }
    engine.advance(f64::INFINITY);
    engine.run
}

impl<'a> Engine<'a> {
    fn plan(&mut self, seconds: f64, event: Event) {
        self.agenda.push(Reverse((seconds.to_bits(), event)));
    }

    /// The fault of a kind that a model has now.
    fn on_model(&self, kind: FaultType, model: usize) -> Option<&'a Fault> {
        self.faults.iter().find(|f| f.kind == kind && f.model == model && f.is_on(self.now))
    }

    /// The strength of the fault of a kind that a replica has now.
    fn on_replica(&self, kind: FaultType, replica: usize) -> Option<f64> {
        let fault = self.on_model(kind, self.cluster.replicas[replica].model)?;
        (fault.replica == replica).then_some(fault.strength)
    }

    /// When the replica that must handle an event goes on, if it stands still now.
    fn stopped_until(&self, event: &Event) -> Option<f64> {
        let replica = match *event {
            Event::Arrive(call) => self.run.calls[call].replica,
            Event::Prepared(replica) | Event::Finish(replica) => replica,
            _ => return None,
        };
        self.faults.iter().find_map(|fault| fault.stops_until(self.cluster, replica, self.now))
    }

    fn advance(&mut self, until_s: f64) {
        while self.agenda.peek().is_some_and(|next| next.0.0 <= until_s.to_bits()) {
            let Some(Reverse((bits, event))) = self.agenda.pop() else { break };
            self.now = f64::from_bits(bits);
            self.handle(event);
        }
    }

    fn handle(&mut self, event: Event) {
        if let Some(later) = self.stopped_until(&event) {
            return self.plan(later, event);
        }
        match event {
            Event::Send { verification, model, retries } => {
                let arrival = &self.workload.verifications[verification];
                let mut work = arrival.work[model];
                let heavy = self.on_model(FaultType::HeavyInputs, model);
                if let Some(heavy) = heavy.filter(|_| arrival.is_from_heavy_client()) {
                    work.size *= heavy.strength as f32;
                }
                self.send(Some(verification), model, work, retries);
            }
            Event::Extra(at) => {
                self.send(None, self.workload.extras[at].model, self.workload.extras[at].work, 0)
            }
            Event::Arrive(call) => {
                self.run.calls[call].arrived_s = Some(self.now);
                let replica = self.run.calls[call].replica;
                self.workers[replica].queue.push_back(call);
                self.serve(replica);
            }
            Event::Serve(replica) => self.serve(replica),
            Event::Prepared(replica) => self.launch(replica),
            Event::Progress { gpu, epoch } if epoch != self.run.devices[gpu].epoch => {}
            Event::Progress { gpu, .. } | Event::FaultEdge(gpu) => self.update(gpu, None),
            Event::Finish(replica) => {
                for call in std::mem::take(&mut self.workers[replica].batch) {
                    self.run.calls[call].done_s = self.now;
                    self.plan(self.now + HOP_S, Event::Answer { call, timeout: false });
                }
                self.serve(replica);
            }
            Event::Answer { call, timeout } => self.answer(call, timeout),
        }
    }

    /// Runs a stage without a model, and gives its end.
    fn depend(&mut self, verification: usize, dependency: usize, after_s: f64) -> f64 {
        let stall =
            self.faults.iter().find(|f| f.kind == FaultType::SlowGateway && f.is_on(after_s));
        let stalled_s = stall.map_or(0.0, |stall| stall.strength / DEPENDENCIES.len() as f64);
        let start = after_s + GATEWAY_S + stalled_s;
        let slow = factor(self.faults, start, |f| {
            f.kind == FaultType::SlowDependency && f.dependency == dependency
        });
        let end = start
            + slow
                * f64::from(self.workload.verifications[verification].dependencies_s[dependency]);
        self.run.outcomes[verification].stalled_s += stalled_s;
        self.run.outcomes[verification].dependencies.push((start, end));
        end
    }

    /// The replica that gets a call.
    fn route(&mut self, model: usize, lot: f32) -> usize {
        // The later digits of the lot do not depend on where random routing would send the call.
        let sticky = self.on_model(FaultType::Sticky, model);
        if let Some(sticky) = sticky.filter(|f| f64::from(lot * 1000.0).fract() < f.strength) {
            return sticky.replica;
        }
        let left = self.on_model(FaultType::LostReplicas, model);
        let alive = self.cluster.serving(model).filter(|&replica| {
            let is_spared = self.on_replica(FaultType::IdleClocks, replica).is_some()
                && self.now < self.workers[replica].last_call_s + SPARSE_S;
            self.cluster.replicas[replica].born_s <= self.now && !is_spared
        });
        let alive = Vec::from_iter(alive.take(left.map_or(usize::MAX, |f| f.strength as usize)));
        self.turns[model] += 1;
        let choice = match MODELS[model].routing {
            Routing::InTurn => self.turns[model],
            Routing::Random => (lot * alive.len() as f32) as usize,
        };
        choice
            .checked_rem(alive.len())
            .map_or_else(|| left.map_or(0, |f| f.replica), |at| alive[at])
    }

    fn send(&mut self, verification: Option<usize>, model: usize, mut work: Work, retries: u8) {
        if retries > 0 {
            (work.lot, work.fails) = ((work.lot + 0.5).fract(), false);
        }
        let (call, now, replica) = (self.run.calls.len(), self.now, self.route(model, work.lot));
        self.retries_left = (self.retries_left + RETRY_BUDGET).min(10.0);
        self.workers[replica].last_call_s = now;
        self.run.calls.push(Call {
            verification,
            replica,
            sent_s: now,
            arrived_s: None,
            served_s: now,
            on_gpu_s: now,
            off_gpu_s: now,
            done_s: now,
            answered_s: None,
            batch: 1,
            new_version: false,
            work,
            retries,
        });
        let gpu = self.cluster.replicas[replica].gpu;
        let is_dead = |f: &Fault| f.kind == FaultType::GpuFault && f.is_on(now) && f.gpus == [gpu];
        if !self.faults.iter().any(is_dead) {
            let delay_s = self.on_replica(FaultType::Network, replica).unwrap_or(0.0);
            self.plan(now + HOP_S + delay_s * f64::from(work.size), Event::Arrive(call));
        }
        if let Some(verification) = verification {
            self.run.outcomes[verification].calls.push(call);
            let is_eager = self.on_model(FaultType::RetryStorm, model).is_some();
            let timeout_s = if is_eager { EAGER_TIMEOUT_S } else { TIMEOUT_S };
            self.plan(now + timeout_s, Event::Answer { call, timeout: true });
        }
    }

    /// Starts a batch of whatever is waiting, if the replica is free.
    fn serve(&mut self, replica: usize) {
        let model = self.cluster.replicas[replica].model;
        let patience = self.on_model(FaultType::BatchWait, model);
        let worker = &mut self.workers[replica];
        let Some(&first) = worker.queue.front().filter(|_| worker.batch.is_empty()) else { return };
        let due_s = patience.map(|fault| self.run.calls[first].sent_s + HOP_S + fault.strength);
        if let Some(due_s) = due_s.filter(|&due_s| self.now < due_s) {
            return self.plan(due_s, Event::Serve(replica));
        }
        let most = if patience.is_some() { HUGE_BATCH } else { MODELS[model].max_batch };
        worker.batch = worker.queue.drain(..most.min(worker.queue.len())).collect();
        for &call in &worker.batch {
            (self.run.calls[call].served_s, self.run.calls[call].batch) =
                (self.now, worker.batch.len());
        }
        let size = f64::from(self.run.calls[first].work.size).sqrt();
        let slow = self.on_replica(FaultType::SlowHost, replica).unwrap_or(1.0);
        self.plan(self.now + MODELS[model].host_s * size * slow, Event::Prepared(replica));
    }

    fn launch(&mut self, replica: usize) {
        let (model, gpu) =
            (self.cluster.replicas[replica].model, self.cluster.replicas[replica].gpu);
        let version = self.on_model(FaultType::SlowerVersion, model).map_or(1.0, |f| f.strength);
        let cold = self.on_replica(FaultType::ColdStart, replica).unwrap_or(1.0);
        let batch = &self.workers[replica].batch;
        let mut size = 0.0;
        for &call in batch {
            let call = &mut self.run.calls[call];
            (call.on_gpu_s, call.off_gpu_s, call.new_version) = (self.now, self.now, version > 1.0);
            size += f64::from(call.work.size) / batch.len() as f64;
        }
        let batched = 1.0 + BATCH_STEP * (batch.len() - 1) as f64;
        let work_s = MODELS[model].gpu_s
            * self.cluster.gpus[gpu].card.slowness
            * size
            * batched
            * version
            * cold;
        match self.on_replica(FaultType::CpuFallback, replica) {
            Some(slow) => self.plan(self.now + slow * work_s, Event::Finish(replica)),
            None => self.update(gpu, Some((replica, work_s))),
        }
    }

    fn update(&mut self, gpu: usize, new_job: Option<(usize, f64)>) {
        let slow = factor(self.faults, self.now, |f| f.kind.slows_a_gpu() && f.gpus.contains(&gpu));
        let device = &mut self.run.devices[gpu];
        let finished = device.update(self.now, self.cluster.gpus[gpu].card, slow, new_job);
        if let (Some(at), epoch) = (device.next_end_s(), device.epoch) {
            self.plan(at, Event::Progress { gpu, epoch });
        }
        for replica in finished {
            for &call in &self.workers[replica].batch {
                self.run.calls[call].off_gpu_s = self.now;
            }
            self.handle(Event::Finish(replica));
        }
    }

    fn answer(&mut self, call: usize, timeout: bool) {
        let call = &mut self.run.calls[call];
        let (Some(verification), None) = (call.verification, call.answered_s) else { return };
        call.answered_s = Some(self.now);
        let (model, failed, retries) = (
            self.cluster.replicas[call.replica].model,
            timeout || call.work.fails,
            call.retries + 1,
        );
        let is_eager = self.on_model(FaultType::RetryStorm, model).is_some();
        let may_retry =
            if is_eager { retries < EAGER_TRIES } else { retries == 1 && self.retries_left >= 1.0 };
        if failed && may_retry {
            self.retries_left -= f64::from(!is_eager);
            return self.plan(self.now + BACKOFF_S, Event::Send { verification, model, retries });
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
            self.plan(self.now + GATEWAY_S, Event::Send { verification, model: FACE, retries: 0 });
        }
    }
}
