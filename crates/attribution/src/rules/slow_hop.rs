//! The gap between a client's span and its server's belongs to neither. It goes to the end that the
//! slow gaps of that time have in common, or to the broker between them. Where nothing decides, both
//! ends are named.

use gpublame_telemetry::text::{millis, percent};

use super::{Evidence, Hop, slow_span};
use crate::finding::{Confidence, Finding, Reason};
use crate::thresholds::{HOP_SHARED, HOPS_SLOW};

/// Up to this share of an end's other hops are slow on an ordinary busy day.
const FEW_HOPS: f64 = 0.1;

/// Whose a slow hop is.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Side {
    /// The calls waited for one of the caller's connections.
    CallersPool,
    Caller,
    Broker,
    Callee,
    /// Of the caller's hops, only those to this callee were slow.
    Link,
    Either,
}

impl Hop {
    pub fn side(&self) -> Side {
        let callers = self.shared(self.callers_others);
        match self.broker {
            Some((_, others)) if others >= Some(HOPS_SLOW) => Side::Broker,
            Some(_) => Side::Either,
            None if self.handed_over >= HOPS_SLOW => Side::CallersPool,
            None if callers > self.callees_others.or(Some(0.0)) => Side::Caller,
            None if self.shared(self.callees_others).is_some() => Side::Callee,
            None if self.callers_others.is_some() => Side::Link,
            None => Side::Either,
        }
    }

    /// The share of an end's other hops that were slow, if it is enough to point to that end.
    fn shared(&self, others: Option<f64>) -> Option<f64> {
        others.filter(|&share| share >= FEW_HOPS.max(HOP_SHARED * self.between_them.unwrap_or(1.0)))
    }
}

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::SlowSpan(span) = evidence else { return None };
    let hop @ Hop { caller, callee, callee_process, .. } = span.hop.as_ref()?;
    let also_slow = |end, share: Option<f64>| {
        format!(
            "and {} of the other hops of {end} were slow then too",
            percent(share.unwrap_or(0.0))
        )
    };
    let (broker, other_messages) = hop.broker.clone().unzip();
    let broker = broker.unwrap_or_default();
    // A few slow hops to a model may have met its pauses, or calls of which no span came.
    let is_the_network = span.leads_to_a_model && hop.between_them >= Some(HOPS_SLOW);
    let both_ends =
        format!("Check both ends, {caller} and {callee_process}, and the network between them.");
    let side = hop.side();
    let (reason, clause, next_step) = match side {
        Side::CallersPool => (
            Some(Reason::Caller),
            format!(
                "and {} of its slow calls began just as another of them ended",
                percent(hop.handed_over)
            ),
            format!(
                "Give {caller} more connections in its client's pool; more GPUs will not help."
            ),
        ),
        Side::Caller => (
            Some(Reason::Caller),
            also_slow(caller, hop.callers_others),
            format!("Check the CPU, the connection pool and the network of {caller}."),
        ),
        Side::Broker => (
            Some(Reason::Dependency),
            format!(
                "and {} of the messages to other services were slow then too",
                percent(other_messages.flatten().unwrap_or(0.0))
            ),
            format!("Check {broker} and the way to it; more GPUs will not help."),
        ),
        Side::Callee | Side::Link => (
            is_the_network.then_some(Reason::Network),
            match hop.shared(hop.callees_others) {
                Some(share) => also_slow(callee, Some(share)),
                None => format!("while the other hops of {caller} were not slow"),
            },
            match is_the_network {
                true => format!(
                    "Check the network and the proxies between {caller} and {callee_process}; more GPUs will not help."
                ),
                false if side == Side::Link => both_ends,
                false => format!(
                    "Check the network, the CPU and the request backlog of {callee_process}."
                ),
            },
        ),
        Side::Either if hop.broker.is_some() => (
            None,
            format!("and nothing shows whether {broker} or {callee} held the message"),
            format!(
                "Check both: that queue in {broker}, and whether {callee_process} was fetching from it."
            ),
        ),
        Side::Either => (
            is_the_network.then_some(Reason::Network),
            format!("and no other hop shows whether it was {caller} or {callee}"),
            both_ends,
        ),
    };
    let evidence = format!(
        "The hop from {caller} to {callee} took {} against its usual {}, {clause}.",
        millis(span.self_ms),
        millis(span.usual.ms)
    );
    let mut finding = slow_span::finding(span, reason, evidence, next_step);
    let is_open = match side {
        Side::Either => true,
        Side::Link => !is_the_network,
        Side::Callee => span.leads_to_a_model && !is_the_network,
        Side::CallersPool | Side::Caller | Side::Broker => false,
    };
    if is_open && !span.has_lasted {
        finding.confidence = Confidence::Low;
    }
    if span.is_sampled && span.leads_to_a_model {
        finding.doubt("The traces are sampled, so a queue in front of the server may be hidden.");
        finding.confidence = Confidence::Low;
    }
    Some(finding)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hop_with_no_other_to_compare_is_either_ends_and_a_message_the_brokers_if_others_were_slow()
    {
        let side = |broker| Hop { between_them: Some(1.0), broker, ..Default::default() }.side();
        let messages =
            [None, Some(0.49), Some(0.5)].map(|share| side(Some(("kafka".into(), share))));
        assert_eq!(
            (side(None), messages),
            (Side::Either, [Side::Either, Side::Either, Side::Broker])
        );
    }

    #[test]
    fn the_caller_is_to_blame_only_if_its_other_hops_are_slow_and_more_so_than_the_callees() {
        let is_callers = |callers_others, callees_others| {
            Hop { between_them: Some(0.8), callers_others, callees_others, ..Default::default() }
                .side()
                == Side::Caller
        };
        assert_eq!(
            [is_callers(Some(0.2), None), is_callers(Some(0.19), None), is_callers(None, None)],
            [true, false, false]
        );
        assert_eq!(
            [is_callers(Some(0.5), Some(0.49)), is_callers(Some(0.5), Some(0.5))],
            [true, false]
        );
    }
}
