//! A model's new release takes longer than the one before it, on the same kind of card.

use gpublame_telemetry::text::millis;

use super::{Evidence, SlowWork, always_throttled, noisy_neighbour};
use crate::finding::{Confidence, Finding, Reason};
use crate::slowdowns::Symptom;
use crate::thresholds::SURE_VERSION_CALLS;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::SlowWork(work @ SlowWork { symptom: Symptom::Version, .. }) = evidence else {
        return None;
    };
    // A restart may have moved the model onto a GPU that something else fills.
    if noisy_neighbour::judge(evidence).is_some() {
        return None;
    }
    let SlowWork { model, releases: [new, old], ratio, usual_ms, .. } = work;
    let evidence = format!(
        "{model} takes {} a call in {new}, {ratio:.1} times the {} of {old} on the same kind of card.",
        millis(ratio * usual_ms),
        millis(*usual_ms)
    );
    let next_step = format!(
        "Roll {model} back from {new} to {old}. To keep {new}, it needs {ratio:.1} times the replicas."
    );
    let confidence = Confidence::high_if(work.calls >= SURE_VERSION_CALLS);
    let mut finding = Finding::new(Reason::Release, confidence, evidence, next_step);
    // A GPU that was throttled just as the version changed would look the same.
    if let Some(throttled) = work.gpu().and_then(always_throttled::far_below_its_kind) {
        finding.doubt(&throttled.evidence);
    }
    Some(finding)
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn it_is_sure_after_ten_calls_on_a_gpu_that_is_not_throttled() {
        let with = |calls, mhz| {
            let work = slow_work(|gpu| {
                set_clock(gpu, mhz);
                gpu.during.power_share = Some(1.0);
            });
            outcome_of(SlowWork { symptom: Symptom::Version, calls, ..work })
        };
        let [sure, likely] =
            [High, Medium].map(|confidence| ("slower_version", Cause::SlowerVersion, confidence));
        assert_eq!(
            [with(10, 1500.0), with(9, 1500.0), with(10, 750.0)],
            [sure, likely, ("throttling", Cause::PowerCap, High)]
        );
    }

    #[test]
    fn example() {
        let releases = ["2.0".into(), "1.9".into()];
        snapshot(
            Reason::Release,
            Evidence::SlowWork(&SlowWork {
                symptom: Symptom::Version,
                releases,
                ..slow_work(|_| ())
            }),
        );
    }
}
