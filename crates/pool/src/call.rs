//! A call as its replica served it.

use std::ops::Deref;
use std::sync::Arc;

use gpublame_telemetry::time::{MILLISECOND, Window, ms};
use index_vec::{IndexVec, define_index_type, index_vec};

/// A call has queued if it waited for this share of its work. Less is the cost of handing it over.
pub const QUEUED: f64 = 0.1;

define_index_type! {
    /// An index among the replicas of some hours.
    pub struct ReplicaIndex = u32;
    DEFAULT = ReplicaIndex::new(0);
}

define_index_type! {
    /// An index among the calls of some hours.
    pub struct CallIndex = u32;
}

pub type Served = IndexVec<CallIndex, ServedCall>;

/// A call. Instants are by its host's clock.
#[derive(Debug, Default, Clone)]
pub struct ServedCall {
    pub replica: ReplicaIndex,
    /// Its index in the kinds of call.
    pub kind: u32,
    /// How many calls it stands for.
    pub weight: f64,
    pub arrival_ns: i64,
    pub start_ns: i64,
    pub end_ns: i64,
    /// When it was on the GPU. Where no span says, all of its work counts.
    pub on_gpu: Window,
    pub wait_ms: f64,
    /// The part of the wait that passed before its span began.
    pub unseen_ms: f64,
    pub host_ms: f64,
    pub gpu_ms: f64,
    /// Its fair share of that: what it would have taken with no other traced call on the GPU.
    pub alone_ms: f64,
    /// Its batch's share of the GPU while it was there, with each moment divided evenly among the batches on it.
    pub gpu_share: f32,
    pub batch: u32,
    /// The traced calls in its batch, itself included.
    pub batch_members: u16,
    pub wait_measured: bool,
    /// Spans tell GPU work from host work.
    pub split: bool,
    pub error: bool,
    /// When its caller sent it, which is before it arrived by the gap in front of its span.
    pub sent_ns: i64,
    /// Its trace's index in its hour, and that hour's among those given.
    pub trace: u32,
    pub hour: u8,
    /// When that trace began, by its root's clock.
    pub trace_start_ns: i64,
    /// It repeats a call of its trace that failed or was given up.
    pub is_retry: bool,
    /// It is no stray whose caller a sampler left out.
    pub has_caller: bool,
}

/// One of some calls, which stay where they are for as long as it does.
#[derive(Clone)]
pub struct SharedCall(pub Arc<Served>, pub CallIndex);

impl Deref for SharedCall {
    type Target = ServedCall;

    #[inline]
    fn deref(&self) -> &ServedCall {
        &self.0[self.1]
    }
}

impl From<ServedCall> for SharedCall {
    fn from(call: ServedCall) -> SharedCall {
        SharedCall(Arc::new(index_vec![call]), CallIndex::new(0))
    }
}

/// A call that a pool is learnt from.
#[derive(Clone)]
pub struct Call {
    pub served: SharedCall,
    /// Its index among the observed replicas.
    pub replica: usize,
    /// By the caller's clock, so that calls to different hosts can be put in order.
    pub sent_ns: i64,
    /// How many times slower an incident made its host work and its GPU work.
    pub slowed: [f64; 2],
    /// How long its caller waited before it gave up.
    pub gave_up_ms: Option<f32>,
}

impl ServedCall {
    /// The GPU's time that it took up. A stated batch may have members that no trace shows.
    pub fn gpu_time_ms(&self) -> f64 {
        let among_traced = f64::from(self.gpu_share) / f64::from(self.batch_members);
        self.gpu_ms * among_traced.min(f64::from(self.batch).recip())
    }

    /// Turns the first part of the call into waiting.
    pub fn begin_after(&mut self, wait_ns: i64) {
        let wait_ms = ms(wait_ns).min(if self.split { self.host_ms } else { self.gpu_ms });
        self.wait_ms += wait_ms;
        self.start_ns += wait_ns;
        if self.split {
            self.host_ms -= wait_ms;
            self.start_ns = self.start_ns.min(self.on_gpu.since);
        } else {
            self.gpu_ms -= wait_ms;
            (self.on_gpu.since, self.alone_ms) = (self.start_ns, self.gpu_ms);
        }
    }

    pub fn waiting(&self) -> Window {
        Window { since: self.arrival_ns, until: self.start_ns }
    }

    pub fn working(&self) -> Window {
        Window { since: self.start_ns, until: self.end_ns }
    }

    /// Whether no wait can hide in its work. Sampled traces do not show the calls that were ahead.
    pub fn is_timed(&self) -> bool {
        self.weight == 1.0 || self.wait_measured
    }

    pub fn has_queued(&self) -> bool {
        self.wait_ms > QUEUED * self.work_ms()
    }

    #[inline]
    pub fn work_ms(&self) -> f64 {
        self.host_ms + self.gpu_ms
    }
}

/// Calls of one batch leave the GPU together, but for the time that it takes to end their spans.
pub fn together(a: &ServedCall, b: &ServedCall) -> bool {
    let leeway = (a.on_gpu.length().min(b.on_gpu.length()) / 100).min(2 * MILLISECOND);
    let near = |x: i64, y: i64| (x - y).abs() <= leeway;
    near(a.on_gpu.until, b.on_gpu.until)
        && (near(a.on_gpu.since, b.on_gpu.since) || !(a.split || a.wait_measured))
}
