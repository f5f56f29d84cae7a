//! The rows of evidence for time that a call lost to other calls, and the words that their rules share.

use gpublame_telemetry::stats::rounded;
use gpublame_telemetry::text::{counted, millis};
use gpublame_trace::Name;
use serde::Serialize;

use super::{Evidence, FailedGpu};
use crate::finding::{Confidence, Finding, Reason};
use crate::gpu::GpuEvidence;
use crate::history::Factor;
use crate::thresholds::*;

/// A figure lately and usually.
#[derive(Debug, Default, Clone, Copy)]
pub struct Rate {
    pub now: f64,
    pub usual: f64,
}

/// What was asked of a model in each second.
#[derive(Debug, Default, Clone, Copy)]
pub struct Demand {
    pub verifications: Rate,
    pub calls: Rate,
}

/// Some calls needed more work than those beside them.
#[derive(Debug, Default, Clone)]
pub struct Inputs {
    pub value: Option<HeavyValue>,
    /// The replicas at which heavy and light calls alternated.
    pub mixed_replicas: usize,
}

/// The value of an attribute that marks the heavy calls, and the share of the calls that have it.
#[derive(Debug, Default, Clone)]
pub struct HeavyValue {
    pub key: String,
    pub value: String,
    pub share: f64,
}

/// The replicas that stopped serving and that none replaced.
#[derive(Debug, Default, Clone, Serialize)]
pub struct Lost {
    pub replicas: Vec<Name>,
    pub failed_gpu: Option<FailedGpu>,
}

/// A replica that got more than its share for its speed.
#[derive(Debug, Default, Clone)]
pub struct Uneven {
    pub replica: Name,
    pub process: String,
    /// Its kind of card, if it got an even share and that is slower than the pool's others.
    pub slower_card: Option<Name>,
    /// The pods of the same workload that hold an idle GPU, and get no calls.
    pub idle_pods: Vec<Name>,
}

/// A factor of a pool's load that moved from its reference by more than chance.
#[derive(Debug, Default, Clone)]
pub struct Moved {
    pub model: Name,
    pub factor: Factor,
    pub now: f64,
    pub usual: f64,
    /// The usual traffic is that of the same time on earlier days, and not that of the hour before.
    pub has_earlier_days: bool,
    /// How many replicas served, and on how many a replay keeps the objective.
    pub replicas: usize,
    pub replicas_needed: Option<usize>,
    pub lost: Lost,
    pub uneven: Option<Uneven>,
    pub inputs: Option<Inputs>,
}

/// A call that lost time to other calls.
#[derive(Debug, Default, Clone)]
pub struct Waited {
    pub model: Name,
    pub replica: Name,
    pub process: String,
    pub wait_ms: f64,
    pub work_ms: f64,
    pub usual_work_ms: f64,
    /// In the minute around it.
    pub demand: Option<Demand>,
    /// The share of the wait in which the process or its GPU worked on traced calls.
    pub traced_share: f64,
    pub is_sampled: bool,
    /// The GPU's utilisation during the wait. It is read only where traces may not show all work.
    pub util: Option<f64>,
    /// Its GPU while it worked, where some sample shows that held back.
    pub gpu: Option<GpuEvidence>,
    /// A replay of what happened gave the queue that it met.
    pub is_replayed: bool,
}

/// A call that lost time to other calls while no factor that moved explains that.
#[derive(Debug, Default, Clone)]
pub struct Wait {
    pub call: Waited,
    pub replicas: usize,
    /// The share of the pool's capacity that first attempts took, and on how many replicas a replay keeps the objective.
    pub utilisation: Option<f64>,
    pub replicas_needed: Option<usize>,
    /// The calls in flight some minutes before it and after it, if they only grew.
    pub backlog: Option<[f64; 2]>,
    /// The other models on its GPU, and their share of its time.
    pub co_tenants: Vec<Name>,
    pub co_tenant_share: f64,
}

impl Waited {
    /// Whether it lost more in the queue than by running together with others.
    fn is_mostly_waiting(&self) -> bool {
        self.wait_ms >= self.work_ms - self.usual_work_ms
    }

    pub(super) fn is_accounted_for(&self) -> bool {
        !self.is_mostly_waiting() || self.traced_share >= WAIT_ACCOUNTED
    }

    /// Calls that come at random form short queues at any load.
    pub(super) fn is_short(&self) -> bool {
        self.wait_ms.max(self.work_ms - self.usual_work_ms) < LONG_QUEUE * self.usual_work_ms
    }

    pub(super) fn symptom(&self) -> String {
        let Waited { process, .. } = self;
        let usual = millis(self.usual_work_ms);
        match self.is_mostly_waiting() {
            true => format!(
                "The call waited {} at {process}, where a call usually takes {usual}.",
                millis(self.wait_ms)
            ),
            false => format!(
                "The call took {} against its usual {usual} at {process}.",
                millis(self.work_ms)
            ),
        }
    }
}

/// The advice to add replicas, if a replay shows that more would have helped.
pub(super) fn more_replicas(model: &str, replicas: usize, needed: Option<usize>) -> Option<String> {
    let needed = needed.filter(|&needed| needed > replicas)?;
    Some(format!("{} of {model}, which makes {needed}", counted(needed - replicas, "replica")))
}

impl Moved {
    /// The row, if it is of this factor.
    pub(super) fn of(evidence: Evidence<'_>, factor: Factor) -> Option<&Moved> {
        match evidence {
            Evidence::Moved(moved, _) if moved.factor == factor => Some(moved),
            _ => None,
        }
    }

    pub(super) fn more_replicas(&self) -> Option<String> {
        more_replicas(&self.model, self.replicas, self.replicas_needed)
    }
}

/// The finding for a factor that moved. It is sure where a replay shows that the factor built a long queue,
/// and for a lasting change, which no call speaks for.
pub(super) fn moved_finding(
    evidence: Evidence,
    reason: Reason,
    why: String,
    next_step: String,
) -> Finding {
    match evidence {
        Evidence::Moved(_, Some(call)) => {
            let is_sure = call.is_replayed && call.is_accounted_for() && !call.is_short();
            Finding::new(
                reason,
                Confidence::high_if(is_sure),
                format!("{} {why}", call.symptom()),
                next_step,
            )
        }
        _ => Finding::new(reason, Confidence::High, why, next_step),
    }
}

/// A slowdown's finding, for a call that waited in the queue that it built. `is_elsewhere` says that the
/// slowdown was at another replica or of another model.
pub fn queued_behind(slowdown: &Finding, call: &Waited, is_elsewhere: bool) -> Finding {
    let mut finding = slowdown.clone();
    let wait = millis(call.wait_ms);
    if is_elsewhere {
        finding.doubt(&format!(
            "That put more work on {}, where this call waited {wait}.",
            call.process
        ));
    } else if call.wait_ms > call.work_ms / 2.0 {
        finding.evidence.push_str(&format!(" This call waited {wait} in the queue that built up."));
    } else {
        return finding;
    }
    finding.measurements.wait_ms = Some(rounded(call.wait_ms));
    finding
}
