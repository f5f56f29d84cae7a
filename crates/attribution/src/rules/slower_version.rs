//! A model's new version takes longer than the one before it, on the same kind of card.

use gpublame_telemetry::text::millis;

use super::{Evidence, SlowWork, always_throttled};
use crate::finding::{Cause, Confidence, Finding};
use crate::slowdowns::Symptom;
use crate::thresholds::SURE_VERSION_CALLS;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::SlowWork(work @ SlowWork { symptom: Symptom::Version, .. }) = evidence else {
        return None;
    };
    let SlowWork { model, version, version_before, ratio, usual_ms, .. } = work;
    let evidence = format!(
        "Version {version} of {model} takes {} a call, {ratio:.1} times the {} of version {version_before} on the same kind of card.",
        millis(ratio * usual_ms),
        millis(*usual_ms)
    );
    let next_step = format!(
        "Roll {model} back to version {version_before}, or add replicas for version {version}."
    );
    let confidence = Confidence::high_if(work.calls >= SURE_VERSION_CALLS);
    let mut finding = Finding::new(Cause::SlowerVersion, confidence, evidence, next_step);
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
        let expected = [High, Medium, Medium]
            .map(|confidence| ("slower_version", Cause::SlowerVersion, confidence));
        assert_eq!([with(10, 1500.0), with(9, 1500.0), with(10, 750.0)], expected);
    }
}
