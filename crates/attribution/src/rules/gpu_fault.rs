//! A GPU reported a fault of its own, and its replica stopped serving or failed its calls.

use super::{Evidence, FailedGpu, Moved, moved_finding};
use crate::finding::{Finding, Reason};
use crate::history::Factor;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let (FailedGpu { replica, gpu, label, code }, effect) = match evidence {
        Evidence::FailedGpu(failed) => (failed, "this call hung or failed"),
        _ => (
            Moved::of(evidence, Factor::Replicas)?.lost.failed_gpu.as_ref()?,
            "its calls went to the others",
        ),
    };
    let why = format!(
        "{label} reported XID {code}, and {replica} stopped serving calls on it, so {effect}."
    );
    let next_step = format!(
        "Take {replica} out of service and drain {label}, then reset or replace that GPU. Make the readiness probe run the model."
    );
    let finding = moved_finding(evidence, Reason::Xid, why, next_step);
    Some(Finding { gpu: Some(gpu.clone()), replica: Some(replica.clone()), ..finding })
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn example() {
        let failed = FailedGpu {
            replica: "ocr-2".into(),
            gpu: "GPU-2".into(),
            label: "node/2".into(),
            code: 79,
        };
        let lost = Lost { replicas: vec!["ocr-2".into()], failed_gpu: Some(failed) };
        snapshot_of_a_queue(Reason::Xid, Moved { lost, ..moved(Factor::Replicas, 3.0, 2.0) });
    }
}
