//! A call that was given up before any server took it. It has no span at the model, so the calls that
//! waited there at the same time speak for it.

use gpublame_telemetry::text::millis;
use gpublame_telemetry::time::ms;

use gpublame_trace::Name;

use super::Contribution;
use super::excess::Excess;
use crate::context::HourContext;
use crate::replicas::CallIndex;
use crate::thresholds::WAITED_ALONGSIDE;
use crate::traces::Trace;

/// The most calls of one replica that are looked at.
const MAX_CALLS: usize = 512;

impl HourContext<'_> {
    /// Explains it as a wait in the model's queue, if there was one.
    pub(super) fn explain_unreached(
        &self,
        trace: &Trace,
        excess: &Excess,
        model: &Name,
    ) -> Option<Vec<Contribution>> {
        let node = &self.hour.nodes_of(trace)[excess.node];
        let (during, served) = (trace.during(node), &self.work.served);
        let waited_ns = |&call: &CallIndex| {
            served[call].start_ns.min(during.until) - served[call].arrival_ns.max(during.since)
        };
        let replicas = self.work.replicas.iter().filter(|replica| replica.model == *model);
        let calls = replicas.flat_map(|replica| {
            let first = self.work.turns(replica, during).start;
            replica.calls[first..].iter().take(MAX_CALLS).copied()
        });
        let witness = calls
            .max_by_key(waited_ns)
            .filter(|call| waited_ns(call) as f64 >= WAITED_ALONGSIDE * during.length() as f64)?;
        // A refused connection fails at once, whatever the queue.
        self.usual[witness]
            .as_ref()
            .filter(|usual| node.error() && ms(during.length()) > usual.work())?;
        let mut contributions = self.explain_call(witness, &excess.as_a_wait());
        let scale =
            excess.ms / contributions.iter().map(|contribution| contribution.ms).sum::<f64>();
        for contribution in &mut contributions {
            contribution.ms *= scale;
            contribution.finding.doubt(&format!("That is said of a call that waited beside this one, which was given up after {} and reached no server.", millis(ms(during.length()))));
        }
        (!contributions.is_empty()).then_some(contributions)
    }
}
