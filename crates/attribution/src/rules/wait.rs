//! The row of evidence for time that a call lost to other calls, and what had changed at its model.

use gpublame_telemetry::text::{counted, millis};
use gpublame_trace::Name;

use super::{Evidence, FailedGpu};
use crate::finding::{Confidence, Finding, Reason};
use crate::thresholds::*;

/// A figure lately and usually.
#[derive(Debug, Default, Clone, Copy)]
pub struct Rate {
    pub now: f64,
    pub usual: f64,
}

impl Rate {
    pub fn ratio(self) -> f64 {
        self.now / self.usual.max(1e-9)
    }
}

/// What was asked of a model.
#[derive(Debug, Default, Clone, Copy)]
pub struct Demand {
    /// These two are for each second.
    pub verifications: Rate,
    pub calls: Rate,
    /// The first attempts of each verification, the tries of each first attempt, and each call's work against its baseline.
    pub calls_each: Rate,
    pub tries_each: Rate,
    pub work_each: Rate,
    /// The stored verifications that this rests on.
    pub stored: f64,
}

impl Demand {
    /// Whether more verifications came, by so many standard deviations of a count of random arrivals.
    pub fn is_a_surge(&self, deviations: f64) -> bool {
        let ratio = self.verifications.ratio();
        // Twice the root of a Poisson count has a deviation of 1, even where the count is small.
        ratio >= TRAFFIC_ROSE
            && 2.0 * (self.stored.sqrt() - (self.stored / ratio).sqrt()) >= deviations
    }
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

/// A call that lost time to other calls, at a replica whose GPU shows no fault.
#[derive(Debug, Default, Clone)]
pub struct Wait {
    pub model: Name,
    pub process: String,
    pub wait_ms: f64,
    pub work_ms: f64,
    pub usual_work_ms: f64,
    pub demand: Demand,
    pub inputs: Option<Inputs>,
    /// The calls that the replica served in each second of its work, and how many replicas served.
    pub capacity: f64,
    pub replicas: usize,
    pub lost_replicas: Vec<Name>,
    pub idle_pods: Vec<Name>,
    pub failed_gpu: Option<FailedGpu>,
    /// The calls a second to this replica and to each of the others, and how long a call took at those.
    pub replica_rate: f64,
    pub sibling_rate: Option<f64>,
    pub sibling_ms: f64,
    /// The time over which those rates were counted, less what sampling left out.
    pub counted_s: f64,
    /// The share of the wait in which the process or its GPU worked on traced calls.
    pub traced_share: f64,
    pub is_sampled: bool,
    /// The GPU's utilisation during the wait. It is read only where traced work does not fill the wait.
    pub util: Option<f64>,
    /// The other models on its GPU, and their share of its time.
    pub co_tenants: Vec<Name>,
    pub co_tenant_share: f64,
}

impl Wait {
    /// Whether it lost more in the queue than by running together with others.
    fn is_mostly_waiting(&self) -> bool {
        self.wait_ms >= self.work_ms - self.usual_work_ms
    }

    pub fn is_accounted_for(&self) -> bool {
        !self.is_mostly_waiting() || self.traced_share >= WAIT_ACCOUNTED
    }

    /// Calls that come at random form short queues at any load.
    pub(super) fn is_short(&self) -> bool {
        self.wait_ms.max(self.work_ms - self.usual_work_ms) < LONG_QUEUE * self.usual_work_ms
    }

    /// The share of the pool's capacity that first attempts took.
    pub(super) fn utilisation(&self) -> Option<f64> {
        let first_attempts = self.demand.calls.now / self.demand.tries_each.now.max(1.0);
        (self.capacity > 0.0).then(|| first_attempts / self.capacity / self.replicas as f64)
    }

    pub(super) fn replicas_needed(&self) -> Option<usize> {
        Some((self.utilisation()? * self.replicas as f64 / TARGET_UTIL).ceil() as usize)
    }

    /// The advice to add replicas, if more would have helped.
    pub(super) fn more_replicas(&self) -> Option<String> {
        let needed = self.replicas_needed().filter(|&needed| needed > self.replicas)?;
        Some(format!(
            "{} of {}, which makes {needed}",
            counted(needed - self.replicas, "replica"),
            self.model
        ))
    }

    /// By how many times each thing that clearly changed raised this replica's load.
    fn changes(&self) -> [(Reason, Option<f64>); 5] {
        let (Demand { verifications, calls_each, work_each, stored, .. }, replicas) =
            (self.demand, self.replicas as f64);
        let pods = replicas + self.idle_pods.len() as f64;
        let is_unfair = |&others: &f64| {
            let deviations = (self.replica_rate - others) * self.counted_s
                / ((self.replica_rate + others) * self.counted_s).sqrt();
            self.replica_rate >= IMBALANCE * others
                && deviations >= SURGE_DEVIATIONS
                && CLEAR_LEAD * self.sibling_ms <= self.wait_ms + self.work_ms
        };
        let unfair =
            |others: f64| pods * self.replica_rate / (self.replica_rate + others * (pods - 1.0));
        // The calls of a verification are taken to vary by half their mean.
        let has_more_calls = |&ratio: &f64| {
            ratio >= TRAFFIC_ROSE && 2.0 * ratio.ln() * stored.sqrt() >= SURGE_DEVIATIONS
        };
        [
            (
                Reason::Surge,
                self.demand.is_a_surge(SURGE_DEVIATIONS).then(|| verifications.ratio()),
            ),
            (Reason::MoreCalls, Some(calls_each.ratio()).filter(has_more_calls)),
            (Reason::Inputs, self.inputs.as_ref().map(|_| work_each.ratio())),
            (
                Reason::ReplicaLost,
                Some(1.0 + self.lost_replicas.len() as f64 / replicas)
                    .filter(|&ratio| ratio >= LOST_LOAD),
            ),
            (Reason::Imbalance, self.sibling_rate.filter(is_unfair).map(unfair)),
        ]
    }

    /// The wait, if `reason` is the change that raised its load most. It is sure if that stands clear of the others.
    pub(super) fn mainly_from(
        evidence: Evidence<'_>,
        reason: Reason,
    ) -> Option<(&Wait, Confidence)> {
        let Evidence::Wait(wait) = evidence else { return None };
        let mut changes = Vec::from_iter(
            wait.changes().into_iter().filter_map(|(reason, ratio)| Some((reason, ratio?.ln()))),
        );
        changes.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        let ((_, main), others) = changes.split_first().filter(|((main, _), _)| *main == reason)?;
        let is_clear = others.first().is_none_or(|(_, next)| *main >= CLEAR_LEAD * next);
        Some((wait, Confidence::high_if(is_clear && wait.is_accounted_for() && !wait.is_short())))
    }

    pub(super) fn symptom(&self) -> String {
        let (process, usual) = (&self.process, millis(self.usual_work_ms));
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

    pub(super) fn finding(
        &self,
        reason: Reason,
        confidence: Confidence,
        why: String,
        next_step: String,
    ) -> Finding {
        Finding::new(reason, confidence, format!("{} {why}", self.symptom()), next_step)
    }
}
