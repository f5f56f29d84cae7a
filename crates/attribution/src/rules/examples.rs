//! Rows for the rules' tests to start from, and the tests of the rules' order and caveats.

pub use super::*;
pub use crate::finding::Confidence::{High, Low, Medium};
pub use crate::gpu::{GpuEvidence, SampleStats, UsualGpu, UtilisationFit};
use gpublame_telemetry::time::MINUTE;

/// A GPU that is busy with traced work, and as it always is.
pub fn healthy_gpu() -> GpuEvidence {
    let fit = UtilisationFit { overall: 1.0, during_calls: 1.0, support: 100.0 };
    GpuEvidence {
        label: "node/0".into(),
        during: SampleStats {
            samples: 60,
            used_samples: 60,
            util: Some(0.7),
            util_per_traced: Some(1.0),
            util_during_calls: Some(1.0),
            traced_samples: 42.0,
            clock_mhz: Some(1500.0),
            effective_clock_mhz: Some(1500.0),
            temp_c: Some(80.0),
            power_w: Some(120.0),
            vram_share: Some(0.5),
            vram_used_mib: Some(8000.0),
            ..Default::default()
        },
        usual: UsualGpu {
            clock_mhz: Some(1500.0),
            vram_share: Some(0.5),
            fit: Some(fit),
            ..Default::default()
        },
        coverage: 1.0,
        traced_share: 0.7,
        ..Default::default()
    }
}

/// A minute of GPU work that takes twice as long as usual, on a healthy GPU with one change.
pub fn slow_work(change: impl FnOnce(&mut GpuEvidence)) -> SlowWork {
    let mut gpu = healthy_gpu();
    change(&mut gpu);
    SlowWork {
        ratio: 2.0,
        usual_ms: 300.0,
        calls: 50,
        length_ns: MINUTE,
        later_calls: 50,
        slow_share: 1.0,
        healthy_siblings: 1,
        link: GpuLink::Known(gpu),
        ..Default::default()
    }
}

pub fn set_clock(gpu: &mut GpuEvidence, mhz: f64) {
    (gpu.during.clock_mhz, gpu.during.effective_clock_mhz) = (Some(mhz), Some(mhz));
}

/// A long wait behind traced work, at the usual load, which keeps two replicas a third busy.
pub fn long_wait() -> Wait {
    let [rate, one] = [2.0, 1.0].map(|usual| Rate { now: usual, usual });
    Wait {
        model: "ocr".into(),
        wait_ms: 3000.0,
        work_ms: 300.0,
        usual_work_ms: 300.0,
        demand: Demand {
            verifications: rate,
            calls: rate,
            calls_each: one,
            tries_each: one,
            work_each: one,
            stored: 999.0,
        },
        capacity: 3.0,
        replicas: 2,
        counted_s: 600.0,
        traced_share: 1.0,
        ..Default::default()
    }
}

pub fn rule_of(wait: Wait) -> &'static str {
    judge(Evidence::Wait(&wait)).rule
}

/// The rule that wins, with its cause and confidence.
pub fn outcome(evidence: Evidence) -> (&'static str, Cause, Confidence) {
    let finding = judge(evidence);
    (finding.rule, finding.cause, finding.confidence)
}

pub fn outcome_of(work: SlowWork) -> (&'static str, Cause, Confidence) {
    outcome(Evidence::SlowWork(&work))
}

pub const UNEXPLAINED: (&str, Cause, Confidence) = ("unexplained_slowdown", Cause::Unknown, Low);

fn overheat(gpu: &mut GpuEvidence) {
    set_clock(gpu, 750.0);
    gpu.during.thermal_share = Some(1.0);
}

#[test]
fn of_two_faults_at_once_throttling_wins_over_full_memory_and_a_neighbour() {
    let work = slow_work(|gpu| {
        overheat(gpu);
        (gpu.during.vram_share, gpu.during.util) = (Some(0.99), Some(1.0));
    });
    assert_eq!(outcome_of(work), ("throttling", Cause::ThermalThrottle, High));
}

#[test]
fn few_samples_or_a_weak_join_lower_the_confidence() {
    let with = |coverage, samples| {
        outcome_of(slow_work(|gpu| {
            overheat(gpu);
            (gpu.coverage, gpu.during.samples) = (coverage, samples);
        }))
        .2
    };
    assert_eq!([with(0.5, 2), with(0.49, 30), with(1.0, 1)], [High, Medium, Medium]);
    assert_eq!(outcome_of(SlowWork { is_join_doubtful: true, ..slow_work(overheat) }).2, Medium);
}

#[test]
fn two_calls_are_enough_only_for_a_fault_that_the_gpu_reports() {
    let host =
        |calls| SlowWork { symptom: Symptom::Host, calls, slow_siblings: 1, ..slow_work(|_| ()) };
    assert_eq!([outcome_of(host(3)).2, outcome_of(host(2)).2], [High, Medium]);
    assert_eq!(outcome_of(SlowWork { calls: 2, ..slow_work(overheat) }).2, High);
}

#[test]
fn the_sentence_and_the_measurements_hold_the_same_numbers() {
    let finding =
        judge(Evidence::SlowWork(&SlowWork { process: "ocr-0".into(), ..slow_work(overheat) }));
    assert_eq!(
        finding.evidence,
        "Work at ocr-0 took 2.0 times its usual 300 ms; the clock of node/0 fell from 1500 to 750 MHz at 80 °C, and it reported throttling for heat."
    );
    let numbers = finding.measurements;
    assert_eq!(
        [
            numbers.took_ms,
            numbers.usual_ms,
            numbers.clock_mhz,
            numbers.usual_clock_mhz,
            numbers.temp_c
        ],
        [600.0, 300.0, 750.0, 1500.0, 80.0].map(Some)
    );
}
