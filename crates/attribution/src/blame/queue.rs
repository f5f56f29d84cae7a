//! The rows of evidence for time that a call lost to other calls.

use std::collections::BTreeSet;

use gpublame_telemetry::stats::mean;
use gpublame_telemetry::time::{MINUTE, Window};

use super::Blamer;
use crate::finding::Finding;
use crate::replicas::{CallIndex, Replica};
use crate::rules::{self, Evidence, Moved, Wait, Waited};
use crate::shifts;

/// The load that a call met is that of this long on each side of it.
pub(super) const AROUND_NS: i64 = MINUTE / 2;
/// A backlog must grow through this long on each side of a call.
const BACKLOG_NS: i64 = 2 * MINUTE;

impl Blamer<'_> {
    pub(super) fn waited(&self, id: CallIndex, is_replayed: bool) -> Waited {
        let call = &self.work.served[id];
        let replica = self.work.replica_of(id);
        let gpu = replica.join.gpu();
        let waiting = call.waiting();
        let of_process = self.work.replicas.iter().filter(|other| other.process == replica.process);
        let in_process: f64 = of_process
            .map(|own| own.busy(&self.work.served).share_of(waiting.since, waiting.until))
            .sum();
        let on_gpu =
            gpu.map_or(0.0, |gpu| self.gpus.traced(gpu).share_of(waiting.since, waiting.until));
        let around =
            Window { since: call.trace_start_ns, until: call.trace_start_ns }.widened(AROUND_NS);
        Waited {
            model: replica.model.clone(),
            replica: replica.name.clone(),
            process: replica.site.process(),
            wait_ms: call.wait_ms,
            work_ms: call.work_ms(),
            usual_work_ms: self.usual[id].as_ref().map_or(call.work_ms(), |usual| usual.work()),
            demand: shifts::demand(self.work.pool_of(replica), self.reference, around),
            traced_share: in_process.max(on_gpu),
            is_sampled: call.weight > 1.0
                || gpu.is_some_and(|gpu| self.gpus.is_mostly_untraced(gpu)),
            util: self.gpu_during(id, |moments| moments.waiting).and_then(|gpu| gpu.during.util),
            gpu: self.gpu_during(id, |moments| moments.working),
            is_replayed,
        }
    }

    /// The finding for time that a call lost to a shift of its pool's load.
    pub(super) fn moved(&self, id: CallIndex, at: usize, is_replayed: bool) -> Finding {
        let shift = &self.shifts[at];
        let moved = Moved {
            replicas_needed: self.causes.replay(id).replicas_needed(at),
            ..shift.moved.clone()
        };
        let finding = rules::judge(Evidence::Moved(&moved, Some(&self.waited(id, is_replayed))));
        let finding = Finding { gpu: finding.gpu.clone().or_else(|| self.gpu_of(id)), ..finding };
        // A rule that comes before the factor's may have found another fault.
        let is_the_shifts = finding.reason.is_some() && finding.measurements.gpu_samples.is_none();
        if is_the_shifts { self.of_shift(finding, shift) } else { finding }
    }

    /// Gives a finding the time of the shift that it comes from.
    pub(super) fn of_shift(&self, finding: Finding, shift: &shifts::Shift) -> Finding {
        match shift.change {
            Some(change) => finding.part_of(&self.reference.changes[change]),
            None => Finding { fault: Some(shift.during), ..finding },
        }
    }

    /// The finding for time that a call lost to other calls while nothing had moved.
    pub(super) fn unmoved(&self, id: CallIndex) -> Finding {
        let call = &self.work.served[id];
        let replica = self.work.replica_of(id);
        let pool = self.work.pool_of(replica);
        let instant = Window { since: call.sent_ns, until: call.sent_ns };
        let around = instant.widened(AROUND_NS);
        let shares_the_gpu = |other: &&Replica| {
            other.model != replica.model
                && replica.join.gpu().is_some_and(|gpu| other.join.gpu() == Some(gpu))
        };
        let co_tenants = self.work.replicas.iter().filter(shares_the_gpu);
        let share_of = |other: &Replica| {
            let calls =
                other.calls[self.work.turns(other, around)].iter().map(|&id| &self.work.served[id]);
            let each_ms =
                mean(calls.clone().map(|call| {
                    call.weight * call.alone_ms / f64::from(call.batch_members.max(1))
                }));
            calls.len() as f64 * each_ms.unwrap_or(0.0)
                / gpublame_telemetry::time::ms(around.length())
        };
        let fullness = self.causes.replay(id).fullness(call.sent_ns);
        let wait = Wait {
            call: self.waited(id, false),
            replicas: pool.serving_at(call.sent_ns).max(1),
            utilisation: fullness.map(|own| own.utilisation),
            replicas_needed: fullness.and_then(|own| own.replicas_needed),
            backlog: pool.growing_backlog(instant.widened(BACKLOG_NS)),
            co_tenant_share: co_tenants.clone().map(share_of).sum(),
            co_tenants: Vec::from_iter(BTreeSet::from_iter(
                co_tenants.map(|other| other.model.clone()),
            )),
        };
        Finding { gpu: self.gpu_of(id), ..rules::judge(Evidence::Wait(&wait)) }
    }
}
