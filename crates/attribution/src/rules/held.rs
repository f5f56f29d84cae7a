//! Something that runs no model held requests up, and then let them all go on.

use gpublame_telemetry::text::{counted, millis};
use gpublame_telemetry::time::ms;

use super::Evidence;
use crate::finding::{Confidence, Finding, Reason};
use crate::holds::{Hold, Holder};

/// Time that was lost to a hold.
#[derive(Debug, Clone)]
pub struct Held<'a> {
    pub hold: &'a Hold,
    /// It is there if the time was a call's wait in the queue that the hold built.
    pub wait_ms: Option<f64>,
}

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::Held(Held { hold, wait_ms }) = evidence else { return None };
    let length = millis(ms(hold.during.length()));
    let span = format!("`{}` in {}", hold.operation.name, hold.operation.service);
    let look_for_a_lock =
        format!("Look for a lock or a stall behind {span}; more GPUs will not help.");
    let (reason, seen, next_step) = match &hold.holder {
        Holder::Process((service, _)) => (
            Reason::Pause,
            format!(
                "No span began or ended in {service} for {length}, and then it took up {} at once.",
                counted(hold.released, "waiting hop")
            ),
            format!(
                "Look for what stops all of {service}: a blocking call in its event loop, garbage collection or a CPU limit. More GPUs will not help."
            ),
        ),
        Holder::Broker => (
            Reason::Dependency,
            format!(
                "{} handed out no message for {length} though consumers were free, and then {} at once.",
                hold.stage, hold.released
            ),
            format!(
                "Check {} for stalls, flow control and a full disk; more GPUs will not help.",
                hold.stage
            ),
        ),
        Holder::Dependency => (
            Reason::Dependency,
            format!(
                "No call of {span} ended for {length}, and then {} did at once.",
                hold.released
            ),
            look_for_a_lock,
        ),
        Holder::Callee(_) => (
            Reason::Dependency,
            format!("{span} took {length} longer than usual, within a model's call."),
            look_for_a_lock,
        ),
    };
    let queued =
        wait_ms.map(|ms| format!(" This call waited {} in the queue that built up.", millis(ms)));
    // A span shows a callee's time. The other holds are inferred from a silence.
    let confidence =
        Confidence::high_if(matches!(hold.holder, Holder::Callee(_)) && queued.is_none());
    let replica = match &hold.holder {
        Holder::Process((service, replica)) if **service != **replica => {
            Some(replica.as_str().into())
        }
        _ => None,
    };
    let evidence = seen + &queued.unwrap_or_default();
    Some(Finding { replica, ..Finding::new(reason, confidence, evidence, next_step) })
}
