//! The rows of numbers that rules read. Each kind answers one question about a span's excess time.

use gpublame_telemetry::text::millis;
use gpublame_trace::{Name, Operation, SpanRole};

use super::{Held, Incomplete, Inputs, Moved, Wait, Waited};
use crate::finding::Measurements;
use crate::gpu::GpuEvidence;
use crate::history::{Factor, Level};
use crate::slowdowns::Symptom;

/// A row of any kind.
#[derive(Debug, Clone, Copy)]
pub enum Evidence<'a> {
    SlowWork(&'a SlowWork),
    /// A factor of load that moved, with a call that met its queue. A lasting change has no call.
    Moved(&'a Moved, Option<&'a Waited>),
    Wait(&'a Wait),
    BatchDelay(&'a BatchDelay),
    FailedGpu(&'a FailedGpu),
    /// A call reached no server, while this replica of its model was serving none.
    SilentReplica {
        model: &'a Name,
        replica: &'a Name,
    },
    /// `gpu` is there where some sample shows the call's GPU held back.
    LoneCall {
        took_ms: f64,
        usual_ms: f64,
        gpu: Option<&'a GpuEvidence>,
    },
    Failure(&'a Failure),
    PoolWait(&'a PoolWait),
    SlowSpan(&'a SlowSpan),
    Held(&'a Held<'a>),
    Incomplete(&'a Incomplete<'a>),
    NoExcess(&'a NoExcess),
}

/// A slowdown of one replica.
#[derive(Debug, Default, Clone)]
pub struct SlowWork {
    pub symptom: Symptom,
    /// Spans tell GPU work from host work.
    pub has_phases: bool,
    /// The usual size of the slow calls' batches.
    pub batch: u32,
    pub model: Name,
    pub service: Name,
    pub process: String,
    /// The slow part took `ratio` times `usual_ms`, over so many calls and so long a time.
    pub ratio: f64,
    pub usual_ms: f64,
    pub calls: usize,
    pub length_ns: i64,
    /// For how long the model had been served, if these are the first calls that this process got.
    pub model_age_ns: Option<i64>,
    /// The replica's calls after the slowdown.
    pub later_calls: usize,
    /// The names of a slower release, and of the one before it.
    pub releases: [String; 2],
    /// The share of its calls that were slow themselves.
    pub slow_share: f64,
    /// The replica runs calls side by side.
    pub overlaps: bool,
    /// How long the replica had been idle before these calls, and before the healthy ones that preceded them.
    pub idle_ms: f64,
    pub usual_idle_ms: Option<f64>,
    /// The model's replicas on other devices that were slow at the same time, and those that were not.
    pub slow_siblings: usize,
    pub healthy_siblings: usize,
    pub is_sampled: bool,
    /// The traces are sampled and no span shows a wait, so a queue looks like slow work.
    pub may_hide_a_queue: bool,
    /// By how many times its load had risen, if it had.
    pub load_ratio: Option<f64>,
    pub inputs: Option<Inputs>,
    /// The other models on its device seem faster by about what it lost.
    pub is_made_up_for: bool,
    /// Its calls run side by side, and its pool's backlog only grew while that served more calls than before.
    pub is_overloaded: bool,
    pub link: GpuLink,
    /// Only an index ties the replica to its GPU, and the samples do not bear it out, or speak against it.
    pub is_join_doubtful: bool,
    pub is_join_contradicted: bool,
}

/// What is known of the GPU under a slowdown.
#[derive(Debug, Default, Clone)]
pub enum GpuLink {
    /// The store has no samples from that time.
    #[default]
    NoSamples,
    /// Nothing says which GPU it was.
    Unnamed,
    /// The spans name this GPU, whose utilisation does not follow the calls.
    Contradicted(String),
    /// It was one of these.
    Several(Vec<GpuEvidence>),
    Known(GpuEvidence),
    /// It may have been this one, or another.
    Candidate(GpuEvidence),
}

impl GpuLink {
    /// The link to the GPUs that a replica may have been on.
    pub fn of(mut gpus: Vec<GpuEvidence>) -> GpuLink {
        match gpus.len() {
            0 => GpuLink::Unnamed,
            1 => GpuLink::Known(gpus.remove(0)),
            _ => GpuLink::Several(gpus),
        }
    }
}

impl SlowWork {
    pub(super) fn gpu(&self) -> Option<&GpuEvidence> {
        match &self.link {
            GpuLink::Known(gpu) | GpuLink::Candidate(gpu) => Some(gpu),
            _ => None,
        }
    }

    /// Whether utilisation can be held against the calls. A few samples at the edges of a gap say
    /// nothing of the time within it.
    pub(super) fn shows_utilisation(&self) -> bool {
        matches!(&self.link, GpuLink::Known(gpu) if gpu.coverage >= crate::thresholds::MIN_COVERAGE)
    }

    pub(super) fn symptom_in_words(&self) -> String {
        let part = match self.symptom {
            Symptom::Gpu if self.has_phases => "GPU work",
            Symptom::Host => "Host work",
            _ => "Work",
        };
        let batch = (self.batch > 1).then(|| format!(" for a batch of {}", self.batch));
        format!(
            "{part} at {} took {:.1} times its usual {}{}",
            self.process,
            self.ratio,
            millis(self.usual_ms),
            batch.unwrap_or_default()
        )
    }
}

/// Batches that left on a timer.
#[derive(Debug, Default, Clone)]
pub struct BatchDelay {
    pub model: Name,
    pub process: String,
    pub delay_ms: f64,
    pub batches: usize,
    pub mean_size: f64,
    /// Spans show when each batch left.
    pub is_measured: bool,
}

/// A GPU that reported a fault of its own when its replica stopped serving, or began to fail its calls.
#[derive(Debug, Default, Clone, serde::Serialize)]
pub struct FailedGpu {
    pub replica: Name,
    pub gpu: Name,
    pub label: String,
    pub code: u32,
}

/// A try that failed, or whose spans were lost.
#[derive(Debug, Clone)]
pub struct Failure {
    pub kind: FailureKind,
    pub took_ms: f64,
    /// The span, or for a call, its process; and whose logs to read.
    pub name: String,
    pub stage: Name,
    /// A model may have run there, so the time cannot be said to lie outside the GPU.
    pub may_hide_a_model: bool,
    pub is_in_the_caller: bool,
}

#[derive(Debug, Clone)]
pub enum FailureKind {
    /// A span outside all model calls failed, and its verification with it.
    Error,
    /// A model call failed. The evidence is of its GPU at that moment.
    Call(Option<Box<GpuEvidence>>),
    ChildrenLost {
        usual_ms: f64,
    },
    NeverArrived,
    /// A model, or what stands in front of it, had no room for the call.
    Refused,
    /// A message was sent again, and `took_ms` is the time until it was taken.
    Backoff,
    Retried {
        cost_ms: f64,
    },
}

/// The time before a service that runs no model began to work on a request.
#[derive(Debug, Default, Clone)]
pub struct PoolWait {
    pub service: Name,
    /// It is the service that takes the verifications.
    pub is_the_caller: bool,
    pub wait_ms: f64,
    /// The requests that the service had in hand meanwhile, and the most that it had in the minute around.
    pub in_hand: f64,
    pub most_in_hand: usize,
    /// Another request ended just as this one was taken.
    pub was_handed_over: bool,
}

/// A span outside all model calls whose self time grew.
#[derive(Debug, Clone)]
pub struct SlowSpan {
    pub operation: Operation,
    pub self_ms: f64,
    pub usual: Level,
    /// It is part of a lasting change.
    pub has_lasted: bool,
    pub role: SpanRole,
    /// It has children, and its trace lacks spans that may have been among them.
    pub may_lack_children: bool,
    /// How many GPUs no traced replica uses, if it asks a server in the cluster that sends no spans.
    pub spare_gpus: usize,
    pub is_leaf: bool,
    /// Some span in the data is a model call.
    pub has_models: bool,
    pub may_hide_a_model: bool,
    /// It is the own work of the service that took the verification.
    pub is_in_the_caller: bool,
    /// It is a hop to a model's replica, which was not full.
    pub leads_to_a_model: bool,
    pub is_sampled: bool,
    /// It is there if the span's self time is the gap to a span in another process.
    pub hop: Option<Hop>,
}

/// The shares of hops that were slow in the minutes around one. Each is None where there was no such hop.
#[derive(Debug, Default, Clone)]
pub struct Hop {
    pub caller: Name,
    pub callee: Name,
    pub callee_process: Name,
    pub between_them: Option<f64>,
    pub callers_others: Option<f64>,
    pub callees_others: Option<f64>,
    /// The share of the slow hops from this caller that were taken up just as its call to another replica ended.
    pub handed_over: f64,
    /// The broker, if the hop is a message's, and the share of the messages to other services that were slow.
    pub broker: Option<(Name, Option<f64>)>,
}

/// A verification in which nothing took much longer than usual.
#[derive(Debug, Default, Clone)]
pub struct NoExcess {
    pub longest_stage: Name,
    pub stage_ms: f64,
    pub healthy_ms: f64,
    pub budget_ms: f64,
    pub is_breach: bool,
    /// How many times the longest stage's baseline rests on.
    pub history: usize,
    pub may_hide_a_model: bool,
    /// The GPU of that stage's call, where some sample shows it held back.
    pub gpu: Option<GpuEvidence>,
    pub slower_card: Option<SlowerCard>,
}

/// A call ran on a kind of card that is slower than another of its pool.
#[derive(Debug, Default, Clone)]
pub struct SlowerCard {
    pub replica: Name,
    pub card: Name,
    pub faster_card: Name,
    pub extra_ms: f64,
}

impl<'a> Evidence<'a> {
    /// The call, if the row is of time that one lost to other calls.
    pub(super) fn waited(self) -> Option<&'a Waited> {
        match self {
            Evidence::Moved(_, call) => call,
            Evidence::Wait(wait) => Some(&wait.call),
            _ => None,
        }
    }

    /// The main numbers, as results show them.
    pub(super) fn measurements(self) -> Measurements {
        match self {
            Evidence::SlowWork(work) => {
                let batch = (work.batch > 1).then_some(work.batch.into());
                let own = Measurements {
                    batch,
                    ..times(work.ratio * work.usual_ms, Some(work.usual_ms))
                };
                with_gpu(own, work.gpu())
            }
            Evidence::Moved(moved, call) => {
                let rates = (moved.factor == Factor::Requests).then_some((moved.now, moved.usual));
                // The calls are given for the same time as the requests, and not for the minute around the call.
                let demand = call.and_then(|call| call.demand);
                let calls_each = demand.map(|it| it.calls.now / it.verifications.now);
                let calls_each = calls_each.filter(|each| each.is_finite());
                let own = Measurements {
                    calls_a_second: rates.zip(calls_each).map(|((now, _), each)| now * each),
                    verifications_a_second: rates.map(|(now, _)| now),
                    usual_verifications_a_second: rates.map(|(_, usual)| usual),
                    ..pool(moved.replicas, moved.replicas_needed)
                };
                own.or(call.map(waited).unwrap_or_default())
            }
            Evidence::Wait(wait) => {
                pool(wait.replicas, wait.replicas_needed).or(waited(&wait.call))
            }
            Evidence::BatchDelay(delay) => {
                Measurements { wait_ms: Some(delay.delay_ms), ..Default::default() }
            }
            Evidence::FailedGpu(failed) => {
                Measurements { xid: Some(failed.code.into()), ..Default::default() }
            }
            Evidence::SilentReplica { .. } => Measurements::default(),
            Evidence::LoneCall { took_ms, usual_ms, .. } => times(took_ms, Some(usual_ms)),
            Evidence::Failure(Failure { took_ms, kind, .. }) => match kind {
                FailureKind::Call(gpu) => with_gpu(times(*took_ms, None), gpu.as_deref()),
                FailureKind::ChildrenLost { usual_ms } => times(*took_ms, Some(*usual_ms)),
                _ => times(*took_ms, None),
            },
            Evidence::PoolWait(pool) => {
                Measurements { wait_ms: Some(pool.wait_ms), ..Default::default() }
            }
            Evidence::SlowSpan(span) => times(span.self_ms, Some(span.usual.ms)),
            Evidence::Held(held) => Measurements {
                wait_ms: held.wait_ms,
                ..times(gpublame_telemetry::time::ms(held.hold.during.length()), None)
            },
            Evidence::Incomplete(_) => Measurements::default(),
            Evidence::NoExcess(row) => times(row.stage_ms, None),
        }
    }
}

fn times(took_ms: f64, usual_ms: Option<f64>) -> Measurements {
    Measurements { took_ms: Some(took_ms), usual_ms, ..Default::default() }
}

fn pool(replicas: usize, needed: Option<usize>) -> Measurements {
    Measurements {
        replicas: Some(replicas as f64),
        replicas_needed: needed.map(|needed| needed as f64),
        ..Default::default()
    }
}

fn waited(call: &Waited) -> Measurements {
    Measurements {
        wait_ms: Some(call.wait_ms),
        calls_a_second: call.demand.map(|demand| demand.calls.now),
        usual_calls_a_second: call.demand.map(|demand| demand.calls.usual),
        verifications_a_second: call.demand.map(|demand| demand.verifications.now),
        usual_verifications_a_second: call.demand.map(|demand| demand.verifications.usual),
        ..times(call.work_ms, Some(call.usual_work_ms))
    }
}

pub(super) fn with_gpu(others: Measurements, gpu: Option<&GpuEvidence>) -> Measurements {
    let Some(GpuEvidence { during, usual, traced_share, vram_taken_mib, .. }) = gpu else {
        return others;
    };
    let pct = |share: Option<f64>| share.map(|share| 100.0 * share);
    Measurements {
        gpu_samples: Some(during.samples as f64),
        util_pct: pct(during.util),
        traced_pct: pct(Some(*traced_share)),
        clock_mhz: during.clock_mhz,
        usual_clock_mhz: usual.clock_mhz.or(usual.peers_clock_mhz),
        temp_c: during.temp_c,
        power_w: during.power_w,
        thermal_throttled_pct: pct(during.thermal_share),
        power_capped_pct: pct(during.power_share),
        vram_pct: pct(during.vram_share),
        vram_used_mib: during.vram_used_mib,
        vram_taken_mib: *vram_taken_mib,
        usual_vram_pct: pct(usual.vram_share),
        ..others
    }
}
