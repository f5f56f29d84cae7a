//! All that blame reads, worked out once for an hour: the findings of its slowdowns, the replay of its
//! queues, and its hops and requests side by side.

use std::sync::OnceLock;

use gpublame_telemetry::stats::IntervalSet;
use gpublame_telemetry::time::{SECOND, Window};

use super::hops::{Hops, NEAR_NS};
use super::pools::Requests;
use super::{Blame, Blamer};
use crate::completeness::Completeness;
use crate::context::HourContext;
use crate::finding::{Finding, Reason};
use crate::gpu::{GpuEvidence, Interval, Joined, on_the_grid};
use crate::holds::Holds;
use crate::replay::{Findings, Replay};
use crate::replicas::CallIndex;
use crate::slow_work;
use crate::slowdowns::{SlowdownIndex, Symptom};
use crate::traces::Trace;

pub struct Causes<'a> {
    pub(super) context: &'a HourContext<'a>,
    pub(super) joined: Joined,
    pub(super) findings: Findings,

    /// The times around its traces, and around those at hand.
    times: IntervalSet,
    near: IntervalSet,
    /// These three are made when a breach first needs them. None of them may be made with rayon, whose
    /// thread could take up a breach that waits for the same one.
    replays: Vec<OnceLock<Replay>>,
    hops: OnceLock<Hops>,
    requests: OnceLock<Requests>,
    pub(super) holds: Holds,
    pub(super) completeness: Completeness<'a>,
}

/// The times at which a call's GPU is asked what it did.
pub(super) struct Moments {
    pub working: Window,
    /// The middle of its wait.
    pub waiting: Window,
    /// The second before it failed.
    pub ending: Window,
}

impl Moments {
    pub fn of(context: &HourContext, id: CallIndex) -> Moments {
        let call = &context.work.served[id];
        let middle = call.arrival_ns.midpoint(call.start_ns);
        Moments {
            working: on_the_grid(call.working()),
            waiting: on_the_grid(Window { since: middle, until: middle }),
            ending: Window { since: call.end_ns - SECOND, until: call.end_ns },
        }
    }
}

/// A wait is also explained by the calls that waited beside it.
fn around(traces: &[&Trace]) -> IntervalSet {
    traces.iter().map(|trace| (trace.start_ns - NEAR_NS, trace.end_ns() + NEAR_NS)).collect()
}

impl<'a> Causes<'a> {
    /// The intervals whose samples the blame of some of the hour's traces needs.
    pub fn intervals(context: &HourContext, traces: &[&Trace]) -> Vec<Interval> {
        let gpus = &context.gpus;
        let mut all = Vec::new();
        for slowdown in &context.slowdowns {
            let own = &context.work.replicas[slowdown.replica].join.gpus;
            all.extend(own.iter().flat_map(|gpu| gpus.intervals_of(gpu, slowdown)));
        }
        let mut working = Vec::new();
        for id in
            traces.iter().flat_map(|trace| trace.calls()).filter_map(|call| context.work.id(call))
        {
            let Some(gpu) = context.work.replica_of(id).join.gpu() else { continue };
            let call = &context.work.served[id];
            let moments = Moments::of(context, id);
            working.push(gpus.interval(gpu, moments.working));
            if call.error {
                all.push(gpus.interval(gpu, moments.ending));
            }
            if call.has_queued() && (call.weight > 1.0 || gpus.is_mostly_untraced(gpu)) {
                all.push(gpus.interval(gpu, moments.waiting));
            }
        }
        working.sort();
        working.dedup();
        all.extend(working.into_iter().filter(|interval| gpus.may_be_held_back(interval)));
        all
    }

    /// `joined` has the [`Causes::intervals`] of the same traces.
    pub fn of(context: &'a HourContext<'a>, traces: &[&Trace], joined: Joined) -> Causes<'a> {
        let findings = context
            .slowdowns
            .iter()
            .map(|slowdown| slow_work::finding(context, slowdown, &joined))
            .collect();
        let times = around(traces);
        let (holds, completeness) =
            rayon::join(|| Holds::of(context, &times), || Completeness::of(context, &times));
        Causes {
            replays: context.work.pools.iter().map(|_| OnceLock::new()).collect(),
            hops: OnceLock::new(),
            requests: OnceLock::new(),
            holds,
            completeness,
            context,
            joined,
            findings,
            near: around(traces),
            times,
        }
    }

    /// The replay of a call's pool.
    pub(super) fn replay(&self, call: CallIndex) -> &Replay {
        let pool = self.context.work.replica_of(call).pool_index;
        self.replays[pool]
            .get_or_init(|| Replay::of(self.context, &self.findings, pool, &self.times))
    }

    pub(super) fn hops(&self) -> &Hops {
        self.hops.get_or_init(|| Hops::of(self.context, &self.near))
    }

    pub(super) fn requests(&self) -> &Requests {
        self.requests.get_or_init(|| Requests::of(self.context, &self.near))
    }

    /// Has it blame only some of its traces from now on, so that it holds only the hops and requests near those.
    pub fn turn_to(&mut self, traces: &[&Trace]) {
        (self.near, self.hops, self.requests) = (around(traces), OnceLock::new(), OnceLock::new());
    }

    /// Frees all that only blame needs.
    pub fn finish(&mut self) {
        self.turn_to(&[]);
        self.replays.fill_with(OnceLock::new);
    }

    /// Blames one of the traces that it was made for, or last turned to.
    pub fn blame(&self, trace: &Trace) -> Blame {
        Blamer::new(self, 0).blame(trace)
    }

    pub fn finding(&self, slowdown: SlowdownIndex) -> &Finding {
        &self.findings[slowdown]
    }

    /// The reason of the passing slowdown that a call was part of, if that has one.
    pub fn slowed_by(&self, call: CallIndex) -> Option<Reason> {
        let reason = |symptom| self.findings[self.context.slowdown_of(call, symptom)?].reason;
        reason(Symptom::Gpu).or_else(|| reason(Symptom::Host))
    }

    /// The evidence of each GPU that a slowdown may have been on.
    pub fn gpu_evidence(&self, slowdown: SlowdownIndex) -> Vec<GpuEvidence> {
        slow_work::gpu_evidence(self.context, &self.context.slowdowns[slowdown], &self.joined)
    }
}
