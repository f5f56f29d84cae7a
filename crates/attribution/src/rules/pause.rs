//! The whole process stood still.

use gpublame_telemetry::text::millis;
use gpublame_telemetry::time::ms;

use super::Evidence;
use crate::finding::{Confidence, Finding, Reason};
use crate::slowdowns::Symptom;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::SlowWork(work) = evidence else { return None };
    // A process that had served no call before did not stand still. It was not there yet.
    (work.symptom == Symptom::Pause && work.model_age_ns.is_none()).then(|| {
        let process = &work.process;
        let evidence = format!("No span began or ended in {process} for {}, and then its calls all went on at once.", millis(ms(work.length_ns)));
        let next_step = format!("Look for what stops all of {process}: garbage collection, a blocking call in its event loop, a model reload or swapping. More GPUs will not help.");
        Finding::new(Reason::Pause, Confidence::Medium, evidence, next_step)
    })
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn a_pause_is_not_the_gpu_even_if_that_is_throttled() {
        let work = SlowWork { symptom: Symptom::Pause, ..slow_work(|gpu| set_clock(gpu, 750.0)) };
        assert_eq!(outcome_of(work), ("pause", Cause::NotGpu, Medium));
    }

    #[test]
    fn example() {
        snapshot(
            Reason::Pause,
            Evidence::SlowWork(&SlowWork {
                symptom: Symptom::Pause,
                length_ns: 4 * SECOND,
                ..slow_work(|_| ())
            }),
        );
    }
}
