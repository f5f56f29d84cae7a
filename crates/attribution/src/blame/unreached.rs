//! A call that was given up before any server took it. It has no span at the model, so the calls that
//! waited there at the same time speak for it.

use crate::history::Factor;
use crate::replicas::PoolCalls;
use crate::shifts::Shift;
use gpublame_telemetry::text::millis;
use gpublame_telemetry::time::{Window, ms};
use gpublame_trace::Name;

use super::Blamer;
use super::Contribution;
use super::excess::Excess;
use crate::finding::{Finding, Reason};
use crate::replicas::CallIndex;
use crate::rules::{self, Evidence};
use crate::thresholds::WAITED_ALONGSIDE;
use crate::traces::Trace;

/// The most calls of one replica that are looked at.
const MAX_CALLS: usize = 512;

impl Blamer<'_> {
    /// A model's pools at a trace's site, or at any site if it has none there.
    fn pools_of(&self, trace: &Trace, model: &Name) -> Vec<&PoolCalls> {
        let site = self.site(trace);
        let all = self.work.pools.iter().filter(|pool| pool.id.model == *model);
        let has_own = all.clone().any(|pool| pool.id.site == site);
        all.filter(|pool| !has_own || pool.id.site == site).collect()
    }

    /// The finding for a call that no server took, if one of the model's replicas had stopped serving by then.
    pub(super) fn unserved(&self, trace: &Trace, model: &Name, sent_ns: i64) -> Option<Finding> {
        let pools = self.pools_of(trace, model);
        let is_a_loss = |shift: &&Shift| {
            shift.moved.factor == Factor::Replicas
                && shift.during.contains(sent_ns)
                && pools.iter().any(|pool| pool.id == self.work.pools[shift.pool].id)
        };
        let losses = self.shifts.iter().filter(is_a_loss);
        let shift = losses.max_by_key(|shift| shift.moved.lost.failed_gpu.is_some())?;
        let lost = &shift.moved.lost;
        let silent = || Some(Evidence::SilentReplica { model, replica: lost.replicas.first()? });
        let finding =
            rules::judge(lost.failed_gpu.as_ref().map(Evidence::FailedGpu).or_else(silent)?);
        Some(self.of_shift(finding, shift))
    }

    /// Explains it by a GPU that had failed, or else by the model's queue, or else by a replica that was gone.
    pub(super) fn explain_unreached(
        &self,
        trace: &Trace,
        excess: &Excess,
        model: &Name,
    ) -> Option<Vec<Contribution>> {
        let node = &self.hour.node(trace, excess.node);
        let unserved =
            self.unserved(trace, model, trace.during(node).since).filter(|_| node.error());
        let is_failed =
            unserved.as_ref().is_some_and(|finding| finding.reason == Some(Reason::Xid));
        (!is_failed).then(|| self.as_a_wait(trace, excess, model)).flatten().or_else(|| {
            let whole = Contribution::whole(excess, &self.hour.class(node).operation, unserved?);
            Some(vec![Contribution { model: Some(model.clone()), operation: None, ..whole }])
        })
    }

    fn as_a_wait(&self, trace: &Trace, excess: &Excess, model: &Name) -> Option<Vec<Contribution>> {
        let node = &self.hour.node(trace, excess.node);
        let during = trace.during(node);
        let witness = self.witness(trace, model, during)?;
        // A refused connection fails at once, whatever the queue.
        self.usual[witness]
            .as_ref()
            .filter(|usual| node.error() && ms(during.length()) > usual.work())?;
        let given_up = millis(ms(during.length()));
        let why = format!("This call was given up after {given_up} and reached no server.");
        self.like(witness, excess, &why)
    }

    /// A broker's queue serves all replicas, so a message may have waited in it before its own replica was there.
    pub(super) fn explain_shared_queue(
        &self,
        trace: &Trace,
        excess: &Excess,
        id: CallIndex,
    ) -> Option<Vec<Contribution>> {
        let call = &self.work.served[id];
        let gap = Window { since: call.sent_ns, until: call.arrival_ns };
        let witness = self.witness(trace, &self.work.replica_of(id).model, gap)?;
        let why = format!("This call's message lay in its queue for {}.", millis(ms(gap.length())));
        self.like(witness, excess, &why)
    }

    /// The call that waited at a model for most of a time.
    fn witness(&self, trace: &Trace, model: &Name, during: Window) -> Option<CallIndex> {
        let waited_ns =
            |&call: &CallIndex| self.work.served[call].waiting().intersect(during).length();
        let replicas = self.pools_of(trace, model).into_iter().flat_map(|pool| &pool.replicas);
        let calls = replicas.map(|&id| &self.work.replicas[id]).flat_map(|replica| {
            let first = self.work.turns(replica, during).start;
            replica.calls[first..].iter().take(MAX_CALLS).copied()
        });
        let least_ns = WAITED_ALONGSIDE * during.length() as f64;
        calls.max_by_key(waited_ns).filter(|call| waited_ns(call) as f64 >= least_ns.max(1.0))
    }

    /// Divides an excess as the wait of another call in the same queue is divided.
    fn like(&self, witness: CallIndex, excess: &Excess, why: &str) -> Option<Vec<Contribution>> {
        let mut contributions = self.explain_call(witness, &excess.as_a_wait());
        let scale =
            excess.ms / contributions.iter().map(|contribution| contribution.ms).sum::<f64>();
        for contribution in &mut contributions {
            contribution.ms *= scale;
            contribution.saves_ms *= scale;
            contribution.finding.doubt(&format!(
                "{why} Its cause is inferred from another call in the same queue."
            ));
        }
        (!contributions.is_empty()).then_some(contributions)
    }
}
