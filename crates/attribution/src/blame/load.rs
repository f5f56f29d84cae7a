//! Time lost to other traced calls: what else may lie behind it, and the row of evidence for a wait.

use std::collections::BTreeSet;

use gpublame_telemetry::stats::median;
use gpublame_telemetry::text::millis;
use gpublame_telemetry::time::{MINUTE, Window};

use super::traffic::{Traffic, seconds};
use crate::context::HourContext;
use crate::finding::{Cause, Confidence, Finding};
use crate::gpu::on_the_grid;
use crate::replicas::{CallIndex, Replica, ReplicaIndex, ServedCall};
use crate::rules::{self, Evidence, Wait};
use crate::slowdowns::{Slowdown, SlowdownIndex, Symptom};
use crate::thresholds::*;

/// The shortest and the longest time before a call over which traffic is measured.
const MIN_LOOK_BACK_NS: i64 = MINUTE;
const MAX_LOOK_BACK_NS: i64 = 4 * MINUTE;
/// The most calls around one that its speed is compared with.
const MAX_COMPARED: usize = 256;

impl HourContext<'_> {
    fn traffic(&self) -> &Traffic {
        self.memos.traffic.get_or_init(|| Traffic::of(&self.work))
    }

    fn siblings(&self, replica: &Replica) -> Vec<ReplicaIndex> {
        self.work.replicas_where(|other| other.model == replica.model)
    }

    /// Whether a slowdown is only a symptom of load. A busy server slows a little, as its host work
    /// competes. So where calls rose by more than they slowed, and no GPU shows a fault, load came first.
    pub fn is_from_load(&self, id: SlowdownIndex) -> bool {
        *self.memos.from_load[id].get_or_init(|| {
            let (slowdown, served) = (&self.slowdowns[id], &self.work.served);
            let replica = &self.work.replicas[slowdown.replica];
            let calls = &replica.calls[slowdown.calls.clone()];
            // Its calls came earlier than they were served, by the time that they queued.
            let arrivals = calls.iter().map(|&call| served[call].arrival_ns);
            let came = arrivals
                .clone()
                .min()
                .zip(arrivals.max())
                .map_or(slowdown.during, |(since, until)| Window { since, until });
            let rose = |during| {
                self.traffic().burst_ratio(&self.siblings(replica), during, served[calls[0]].weight)
                    > Some(slowdown.ratio)
            };
            slowdown.symptom == Symptom::Gpu
                && matches!(self.slowdown_finding(id).cause, Cause::Unknown | Cause::NotGpu)
                && (rose(came)
                    || rose(Window { since: came.until - SPILL_NS, ..came })
                    || self.is_made_up_for(slowdown))
        })
    }

    /// Whether the other models on its device seem faster by about what this one lost. How they divide
    /// the device is assumed, and only their sum is measured, so then nothing was slow.
    fn is_made_up_for(&self, slowdown: &Slowdown) -> bool {
        let own = &self.work.replicas[slowdown.replica];
        let lost_ms = |replica: &Replica| {
            let lost = |&id: &CallIndex| {
                let (call, usual) = (&self.work.served[id], self.usual[id].as_ref()?);
                Some((call.alone_ms - usual.alone.ms) / f64::from(call.batch_members.max(1)))
            };
            replica.calls[self.work.turns(replica, slowdown.during)]
                .iter()
                .filter_map(lost)
                .sum::<f64>()
        };
        let shares_it = |other: &&Replica| match own.join.gpu() {
            Some(gpu) => other.join.gpu() == Some(gpu),
            None => other.process == own.process,
        };
        let own_ms = lost_ms(own);
        own_ms > 0.0
            && self.work.replicas.iter().filter(shares_it).map(lost_ms).sum::<f64>() < own_ms / 2.0
    }

    pub(super) fn load_finding(&self, id: CallIndex, queue_began_ns: i64) -> Finding {
        let (call, replica) = (&self.work.served[id], self.work.replica_of(id));
        let (siblings, wait) = (self.siblings(replica), self.wait(id, queue_began_ns));
        let queued = Window { since: queue_began_ns - SPILL_NS, until: call.start_ns };
        let has_risen = wait.model_rate.now >= TRAFFIC_ROSE * wait.model_rate.usual;
        let spill = || (!has_risen).then(|| self.spill_over(call, &siblings, queued)).flatten();
        self.always_throttled(id)
            .or_else(spill)
            .or_else(|| self.slow_in_parallel(id))
            .unwrap_or_else(|| {
                let finding = rules::judge(Evidence::Wait(&wait));
                // Saturation is a whole model's, and no one replica's.
                let replica = (finding.cause != Cause::Saturation).then(|| replica.name.clone());
                Finding { gpu: self.gpu_of(id), replica, ..finding }
            })
    }

    fn wait(&self, id: CallIndex, queue_began_ns: i64) -> Wait {
        let (call, replica, traffic) =
            (&self.work.served[id], self.work.replica_of(id), self.traffic());
        let (siblings, gpu, until) = (self.siblings(replica), replica.join.gpu(), call.arrival_ns);
        let since = queue_began_ns.clamp(until - MAX_LOOK_BACK_NS, until - MIN_LOOK_BACK_NS);
        // A burst of some seconds is lost in the rate of a whole minute.
        let burst = Window { since: queue_began_ns.max(since), until };
        let lately = traffic
            .burst_ratio(&siblings, burst, call.weight)
            .map_or(Window { since, until }, |_| burst);
        let counted_s = seconds(lately) / call.weight;
        let is_missing = |&&other: &&ReplicaIndex| {
            let rate = traffic.rate(&[other], lately);
            traffic.had_calls_before(other, since)
                && rate.now == 0.0
                && rate.usual * counted_s >= EXPECTED_CALLS
        };
        let of_process = self.work.replicas.iter().filter(|other| other.process == replica.process);
        let in_process: f64 =
            of_process.map(|own| own.busy(&self.work.served).share_of(until, call.start_ns)).sum();
        let co_tenants = self.work.replicas.iter().filter(|other| {
            other.model != replica.model && gpu.is_some() && other.join.gpu() == gpu
        });
        let mut wait = Wait {
            model: replica.model.clone(),
            process: replica.site.process(),
            wait_ms: call.wait_ms,
            work_ms: call.work_ms(),
            usual_work_ms: self.usual[id].as_ref().map_or(call.work_ms(), |usual| usual.work()),
            model_rate: traffic.rate(&siblings, lately),
            replica_rate: traffic.rate(&[call.replica], lately),
            counted_s,
            traced_share: in_process
                .max(gpu.map_or(0.0, |gpu| self.gpus.traced(gpu).share_of(until, call.start_ns))),
            is_sampled: call.weight > 1.0
                || gpu.is_some_and(|gpu| self.gpus.is_mostly_untraced(gpu)),
            util: None,
            missing_replicas: siblings
                .iter()
                .filter(is_missing)
                .map(|&other| self.work.replicas[other].site.process())
                .collect(),
            co_tenants: Vec::from_iter(BTreeSet::from_iter(
                co_tenants.map(|other| other.model.clone()),
            )),
        };
        if let Some(gpu) = gpu.filter(|_| wait.is_sampled && !wait.is_accounted_for()) {
            wait.util = self.gpus.stats(gpu, call.waiting()).util;
        }
        wait
    }

    /// A balancer that avoids a slow replica loads the healthy ones, and their queues are its doing.
    fn spill_over(
        &self,
        call: &ServedCall,
        siblings: &[ReplicaIndex],
        queued: Window,
    ) -> Option<Finding> {
        let others = siblings
            .iter()
            .filter(|&&other| other != call.replica)
            .flat_map(|&other| self.slowdowns_of(other));
        let overlap = |&id: &SlowdownIndex| self.slowdowns[id].during.intersect(queued).length();
        let was_avoided = |Slowdown { replica, during, calls, .. }: &Slowdown| {
            let (own, all) =
                (self.traffic().rate(&[*replica], *during), self.traffic().rate(siblings, *during));
            calls.len() as f64 >= EXPECTED_CALLS
                && own.now * all.usual < TRAFFIC_FELL * own.usual * all.now
        };
        let avoided = others.filter(|id| overlap(id) > 0 && was_avoided(&self.slowdowns[*id]));
        let mut finding = self.slowdown_finding(avoided.max_by_key(overlap)?).clone();
        let process = self.work.replicas[call.replica].site.process();
        finding.doubt(&format!(
            "Its calls went to the other replicas, and this one waited {} at {process}.",
            millis(call.wait_ms)
        ));
        Some(finding)
    }

    /// A replica that runs calls side by side holds more of them at once when it slows down. So if
    /// calls overlap far more than usual and no more of them came, the overlap is not the cause.
    fn slow_in_parallel(&self, id: CallIndex) -> Option<Finding> {
        let (call, replica, usual) =
            (&self.work.served[id], self.work.replica_of(id), self.usual[id].as_ref()?);
        let runs_in_parallel = usual.alone.ms < PARALLEL_SHARE * usual.gpu;
        if !runs_in_parallel
            || call.batch != 1
            || call.gpu_ms <= call.wait_ms.max(SLOW_IN_PARALLEL * usual.gpu)
        {
            return None;
        }
        let sharing = self.work.replicas_where(|other| {
            std::ptr::eq(other, replica)
                || (replica.join.gpu().is_some() && other.join.gpus == replica.join.gpus)
        });
        let rate = self
            .traffic()
            .rate(&sharing, Window { since: call.start_ns - MIN_LOOK_BACK_NS, until: call.end_ns });
        let calls = self.work.turns(
            replica,
            Window { since: call.start_ns, until: call.start_ns }.widened(MIN_LOOK_BACK_NS / 2),
        );
        let some = replica.calls[calls.clone()].iter().step_by(calls.len() / MAX_COMPARED + 1);
        let ratio = median(some.map(|&other| self.work.served[other].gpu_ms / usual.gpu))?;
        (rate.now < TRAFFIC_ROSE * rate.usual && ratio >= SLOW_IN_PARALLEL).then(|| {
            let during = on_the_grid(call.working());
            let slowdown = Slowdown {
                replica: call.replica,
                symptom: Symptom::Gpu,
                calls,
                during,
                bounds: during,
                ratio,
                usual_ms: usual.gpu,
                loss: 0.0,
            };
            let finding = self.judge(&slowdown);
            Finding { confidence: finding.confidence.min(Confidence::Medium), ..finding }
        })
    }

    /// A GPU that was throttled through all the data at hand shows no slowdown, so each call's GPU is asked.
    pub(super) fn always_throttled(&self, id: CallIndex) -> Option<Finding> {
        let (call, replica) = (&self.work.served[id], self.work.replica_of(id));
        let gpu = self.gpus.evidence_if_throttled(
            replica.join.gpu()?,
            Window { since: call.arrival_ns, until: call.end_ns },
        )?;
        let finding = rules::first_match(Evidence::GpuOfCall(&gpu))?;
        Some(Finding { gpu: Some(gpu.gpu), replica: Some(replica.name.clone()), ..finding })
    }
}
