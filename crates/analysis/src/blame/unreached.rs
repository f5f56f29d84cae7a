//! A call that was given up before any server took it. It has no span at the model, so the calls that
//! waited there at the same time speak for it.

use gpublame_telemetry::text::millis;
use gpublame_telemetry::time::ms;

use super::excess::Excess;
use super::{Charge, Scene};
use crate::reduce::{Name, Trace};

/// Another call must have waited through this share of the time that this one did.
const ALONGSIDE: f64 = 0.5;
/// The most calls of one replica that are looked at.
const MAX_CALLS: usize = 512;

impl Scene<'_> {
    /// Charges it as a wait in the model's queue, if there was one.
    pub(super) fn charge_unreached(
        &self,
        trace: &Trace,
        excess: &Excess,
        model: &Name,
    ) -> Option<Vec<Charge>> {
        let node = &self.hour.nodes_of(trace)[excess.node];
        let (during, served) = (trace.during(node), &self.work.served);
        let waited_ns = |&call: &usize| {
            served[call].start_ns.min(during.until) - served[call].arrival_ns.max(during.since)
        };
        let replicas = self.work.replicas.iter().filter(|replica| replica.model == *model);
        let calls = replicas.flat_map(|replica| {
            let first = replica.calls.partition_point(|&call| served[call].start_ns < during.since);
            replica.calls[first..].iter().take(MAX_CALLS).copied()
        });
        let witness = calls
            .max_by_key(waited_ns)
            .filter(|call| waited_ns(call) as f64 >= ALONGSIDE * during.length() as f64)?;
        // A refused connection fails at once, whatever the queue.
        self.usual[witness]
            .as_ref()
            .filter(|usual| node.error() && ms(during.length()) > usual.work())?;
        let mut charges = self.charge_call(witness, &excess.as_a_wait());
        let scale = excess.ms / charges.iter().map(|charge| charge.ms).sum::<f64>();
        for charge in &mut charges {
            charge.ms *= scale;
            charge.finding.doubt(&format!("That is said of a call that waited beside this one, which was given up after {} and reached no server.", millis(ms(during.length()))));
        }
        (!charges.is_empty()).then_some(charges)
    }
}
