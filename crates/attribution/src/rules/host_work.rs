//! Spans show that the work before or after the GPU's grew.

use super::Evidence;
use crate::finding::{Cause, Confidence, Finding};
use crate::slowdowns::Symptom;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::SlowWork(work) = evidence else { return None };
    (work.symptom == Symptom::Host).then(|| {
        let evidence = format!("{}, and the GPU waited for it.", work.symptom_in_words());
        let next_step = format!(
            "Look at the CPU limit, the decoding and the downloads of {}; more GPUs will not help.",
            work.process
        );
        Finding::new(Cause::NotGpu, Confidence::High, evidence, next_step)
    })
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
            outcome_of(SlowWork { symptom: Symptom::Host, ..work }),
            ("host_work", Cause::NotGpu, High)
        );
    }
}
