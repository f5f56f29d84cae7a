//! Spans show that the work before or after the GPU's grew.

use super::{Evidence, SlowWork};
use crate::finding::{Confidence, Finding, Reason};
use crate::slowdowns::Symptom;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::SlowWork(work) = evidence else { return None };
    (work.symptom == Symptom::Host).then(|| {
        let (confidence, next_step) = advice(work);
        Finding::new(
            Reason::HostWork,
            confidence,
            format!("{}, and the GPU waited for it.", work.symptom_in_words()),
            next_step,
        )
    })
}

/// Slow copies over a degraded PCIe link look just like host work, unless other GPUs show the same.
pub(super) fn advice(work: &SlowWork) -> (Confidence, String) {
    let link = if work.slow_siblings == 0 {
        ", and at its GPU's PCIe link (`nvidia-smi -q` gives the width and the generation)"
    } else {
        ""
    };
    let next_step = format!(
        "Look at the CPU limit, the decoding and the downloads of {}{link}; more GPUs will not help.",
        work.process
    );
    (Confidence::high_if(work.slow_siblings > 0), next_step)
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn slow_host_work_is_not_the_gpu_even_if_that_is_throttled() {
        let work = slow_work(|gpu| {
            set_clock(gpu, 750.0);
            gpu.during.thermal_share = Some(1.0);
        });
        assert_eq!(
            outcome_of(SlowWork { symptom: Symptom::Host, slow_siblings: 1, ..work }),
            ("host_work", Cause::NotGpu, High)
        );
    }

    #[test]
    fn on_one_gpu_alone_it_may_be_the_pcie_link() {
        let finding =
            judge(Evidence::SlowWork(&SlowWork { symptom: Symptom::Host, ..slow_work(|_| ()) }));
        assert!(finding.confidence == Medium && finding.next_step.contains("PCIe"));
    }

    #[test]
    fn example() {
        snapshot(
            Reason::HostWork,
            Evidence::SlowWork(&SlowWork {
                symptom: Symptom::Host,
                slow_siblings: 1,
                ..slow_work(|_| ())
            }),
        );
    }
}
