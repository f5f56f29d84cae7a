//! The gap between a client's span and its server's belongs to neither. It goes to the end that the
//! slow gaps of that time have in common, and to the callee where nothing else decides.

use gpublame_telemetry::text::{millis, percent};

use super::{Evidence, Hop, slow_span};
use crate::finding::{Confidence, Finding, Reason};
use crate::thresholds::{HOP_SHARED, HOPS_SLOW};

impl Hop {
    pub fn is_the_callers_fault(&self) -> bool {
        self.shared(self.callers_others)
            .is_some_and(|share| share > self.callees_others.unwrap_or(0.0))
    }

    /// The share of an end's other hops that were slow, if it is enough to point to that end.
    fn shared(&self, others: Option<f64>) -> Option<f64> {
        others.filter(|&share| share >= HOP_SHARED * self.between_them.unwrap_or(1.0))
    }
}

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::SlowSpan(span) = evidence else { return None };
    let hop @ Hop { caller, callee, .. } = span.hop.as_ref()?;
    let (end, others) = if hop.is_the_callers_fault() {
        (caller, hop.callers_others)
    } else {
        (callee, hop.callees_others)
    };
    let others = match hop.shared(others) {
        Some(share) => {
            format!("and {} of the other hops of {end} were slow then too", percent(share))
        }
        None if hop.callers_others.is_some() => {
            format!("while the other hops of {caller} were not slow")
        }
        None => "and no other hop shows which end it was".into(),
    };
    let evidence = format!(
        "The hop from {caller} to {callee} took {} against its usual {}, {others}.",
        millis(span.self_ms),
        millis(span.usual.ms)
    );
    // In front of a model a queue has been ruled out. Another service may be full or short of CPU instead.
    let (reason, next_step) = match () {
        _ if hop.is_the_callers_fault() => (
            Some(Reason::Caller),
            format!("Check the CPU, the connection pool and the network of {end}."),
        ),
        _ if span.leads_to_a_model && hop.between_them >= Some(HOPS_SLOW) => (
            Some(Reason::Network),
            format!(
                "Check the network and the proxies between {caller} and {}; more GPUs will not help.",
                hop.callee_process
            ),
        ),
        _ => (
            None,
            format!(
                "Check the network, the CPU and the request backlog of {}.",
                hop.callee_process
            ),
        ),
    };
    let mut finding = slow_span::finding(span, reason, evidence, next_step);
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
    fn the_caller_is_to_blame_only_if_its_other_hops_are_slow_and_more_so_than_the_callees() {
        let is_callers = |callers_others, callees_others| {
            Hop { between_them: Some(0.8), callers_others, callees_others, ..Default::default() }
                .is_the_callers_fault()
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
