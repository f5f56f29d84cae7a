//! Gives a hold the time that a span lost to it, or that a call lost in the queue which it left behind.

use gpublame_telemetry::time::{Window, ms};
use gpublame_trace::SpanRole;

use super::excess::{Excess, Why};
use super::{Blamer, Contribution};
use crate::holds::{Hold, Holder, SHORTEST_NS, process_of};
use crate::replicas::CallIndex;
use crate::rules::{self, Evidence, Held};
use crate::thresholds::BUSY_GAP;
use crate::traces::Trace;

/// The most calls before one that are followed back to the head of its queue.
const MAX_AHEAD: usize = 256;
/// The queue of a hold drains within five times its length at a replica that is 80% busy. So holds that
/// fill less of a queue's life did not build it.
const HELD_SHARE: f64 = 0.2;

impl Blamer<'_> {
    /// The part of an excess that holds account for, put down to the holder that accounts for most.
    pub(super) fn held(&self, trace: &Trace, excess: &Excess) -> Option<Contribution> {
        if self.causes.holds.is_empty() {
            return None;
        }
        let (losses, wait_ms) = match excess.why {
            Why::Call(call) => self.losses_of_call(call, excess),
            _ => (self.losses_of_span(trace, excess), None),
        };
        let &(hold, _) = losses.iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
        let is_alike = |other: &&(&Hold, f64)| other.0.operation == hold.operation;
        let lost_ms = losses.iter().filter(is_alike).map(|(_, ms)| ms).sum::<f64>().min(excess.ms);
        let finding = rules::judge(Evidence::Held(&Held { hold, wait_ms }));
        Some(Contribution {
            ms: lost_ms,
            saves_ms: lost_ms,
            stage: Some(hold.stage.clone()),
            ..Contribution::whole(excess, &hold.operation, finding)
        })
    }

    /// A span loses time to a hold of its own process, of its callee's, or of the broker that has its message.
    fn losses_of_span(&self, trace: &Trace, excess: &Excess) -> Vec<(&Hold, f64)> {
        let nodes = &*self.hour.nodes_of(trace);
        let node = &nodes[excess.node];
        let class = self.hour.class(node);
        let callee = excess.first_child.filter(|_| class.is_hop).map(|child| &nodes[child]);
        let ends = [Some(node), callee].map(|end| Some(process_of(self.hour.site(end?.site))));
        let touches = |hold: &&Hold| match &hold.holder {
            Holder::Process(process) => ends.iter().flatten().any(|end| end == process),
            Holder::Broker => class.role == SpanRole::Message,
            Holder::Dependency | Holder::Callee(_) => false,
        };
        let mut during = trace.during(node);
        // The gap before a call may be a place in the queue that a hold left, though it passed for a slow hop.
        if let Some(id) = excess.call.filter(|_| class.is_hop) {
            let call = &self.work.served[id];
            let busy = self.work.replica_of(id).busy(&self.work.served);
            if busy.share_of(call.sent_ns, call.start_ns) >= BUSY_GAP {
                during.since = during.since.min(self.queue_began_ns(id));
            }
        }
        let holds = self.causes.holds.during(during).filter(touches);
        holds.map(|hold| (hold, overlap_ms(hold, during))).collect()
    }

    /// Also gives the call's wait, unless it lost more by its own callee.
    fn losses_of_call(&self, id: CallIndex, excess: &Excess) -> (Vec<(&Hold, f64)>, Option<f64>) {
        let call = &self.work.served[id];
        // The gap in front of a call's span is an excess of its own.
        let wait_ms = if excess.whole { call.wait_ms - call.unseen_ms } else { call.unseen_ms };
        let queue = Window { since: self.queue_began_ns(id), until: call.start_ns };
        let is_own = |hold: &&Hold| hold.holder == Holder::Callee(call.replica);
        let is_ahead = |hold: &&Hold| is_own(hold) || !matches!(hold.holder, Holder::Callee(_));
        let ahead = self.causes.holds.during(queue).filter(is_ahead);
        let mut losses = Vec::from_iter(ahead.map(|hold| (hold, overlap_ms(hold, queue))));
        let all_ms: f64 = losses.iter().map(|(_, ms)| ms).sum();
        losses.retain(|_| all_ms >= HELD_SHARE * ms(queue.length()));
        losses.iter_mut().for_each(|(_, ms)| *ms *= (wait_ms / all_ms).min(1.0));

        let is_within = |hold: &&Hold| {
            excess.whole && call.start_ns <= hold.during.since && hold.during.until <= call.end_ns
        };
        let own = self.causes.holds.during(call.working()).filter(is_own).filter(is_within);
        let own = own.map(|hold| (hold, ms(hold.during.length())));
        let own = own.max_by(|a, b| a.1.total_cmp(&b.1));
        losses.extend(own);
        losses.retain(|(_, ms)| *ms > 0.0);
        (losses, Some(call.wait_ms).filter(|_| own.is_none_or(|(_, ms)| ms < wait_ms)))
    }

    /// When the verification began whose call heads the unbroken queue that a call met.
    fn queue_began_ns(&self, id: CallIndex) -> i64 {
        let calls = self.work.replica_of(id).calls[..=self.work.turn(id)].iter().rev();
        let mut began_ns = i64::MAX;
        for call in calls.take(MAX_AHEAD).map(|&ahead| &self.work.served[ahead]) {
            began_ns = began_ns.min(call.trace_start_ns);
            if !call.has_queued() && call.start_ns - call.sent_ns < SHORTEST_NS {
                break;
            }
        }
        began_ns
    }
}

fn overlap_ms(hold: &Hold, window: Window) -> f64 {
    ms(hold.during.intersect(window).length())
}
