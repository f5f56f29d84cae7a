//! A GPU reported a fault of its own, and its replica stopped serving or failed its calls.

use super::{Evidence, FailedGpu, Wait};
use crate::finding::{Confidence, Finding, Reason};

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let (FailedGpu { replica, gpu, label, code }, effect, confidence) = match evidence {
        Evidence::FailedGpu(failed) => {
            (failed, "so this call hung or failed".into(), Confidence::High)
        }
        _ => {
            let (wait, confidence) = Wait::mainly_from(evidence, Reason::ReplicaLost)?;
            (
                wait.failed_gpu.as_ref()?,
                format!(
                    "so its calls went to the others. {}",
                    wait.symptom().trim_end_matches('.')
                ),
                confidence,
            )
        }
    };
    let evidence = format!(
        "{label} reported XID {code}, and {replica} served no call on it after that, {effect}."
    );
    let next_step = format!(
        "Take {replica} out of service and drain {label}, then reset or replace that GPU. Make the readiness probe run the model."
    );
    Some(Finding {
        gpu: Some(gpu.clone()),
        replica: Some(replica.clone()),
        ..Finding::new(Reason::Xid, confidence, evidence, next_step)
    })
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn a_lost_replica_whose_gpu_failed_is_that_gpus_fault() {
        let failed_gpu =
            Some(FailedGpu { replica: "ocr-2".into(), code: 79, ..Default::default() });
        let wait = Wait { lost_replicas: vec!["ocr-2".into()], failed_gpu, ..long_wait() };
        let finding = judge(Evidence::Wait(&wait));
        assert_eq!((finding.cause, finding.replica.as_deref()), (Cause::GpuFault, Some("ocr-2")));
        assert_eq!(rule_of(Wait { replicas: 40, ..wait }), "chance_queue");
    }
}
