//! Rows for the rules' tests to start from, and the tests of the rules' order and caveats.

pub use super::*;
pub use crate::Cause;
pub use crate::finding::Confidence::{High, Low, Medium};
pub use crate::gpu::{GpuEvidence, SampleStats, UsualGpu, UtilisationFit};
pub use crate::history::Factor;
pub use gpublame_telemetry::time::{MINUTE, SECOND};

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
        model: "ocr".into(),
        service: "ocr".into(),
        process: "ocr-0".into(),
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

/// A call that waited for ten calls' work behind traced work, as a replay gives it too.
pub fn long_wait() -> Waited {
    let rate = Rate { now: 2.0, usual: 2.0 };
    Waited {
        model: "ocr".into(),
        replica: "ocr-0".into(),
        process: "ocr-0".into(),
        wait_ms: 3000.0,
        work_ms: 300.0,
        usual_work_ms: 300.0,
        demand: Some(Demand { verifications: rate, calls: rate }),
        traced_share: 1.0,
        is_replayed: true,
        ..Default::default()
    }
}

/// That wait while nothing had moved, in a pool of two replicas that are a third busy.
pub fn unmoved() -> Wait {
    Wait { call: long_wait(), replicas: 2, utilisation: Some(0.33), ..Default::default() }
}

pub fn moved(factor: Factor, usual: f64, now: f64) -> Moved {
    Moved { model: "ocr".into(), factor, usual, now, replicas: 2, ..Default::default() }
}

/// Checks that the rules give a reason, and holds their words against that reason's file in `snapshots`.
pub fn snapshot(reason: Reason, evidence: Evidence) {
    let finding = judge(evidence);
    assert_eq!(finding.reason, Some(reason), "{}", finding.evidence);
    let Finding { rule, cause, confidence, evidence, next_step, .. } = finding;
    let (cause, confidence) = (cause.name(), confidence.name());
    let told = format!("{cause}, {confidence}, by {rule}\n{evidence}\n{next_step}");
    insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
        insta::assert_snapshot!(reason.name(), told);
    });
}

/// The same for a factor that built [`long_wait`].
pub fn snapshot_of_a_queue(reason: Reason, moved: Moved) {
    snapshot(reason, Evidence::Moved(&moved, Some(&long_wait())));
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
    let finding = judge(Evidence::SlowWork(&slow_work(overheat)));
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

#[test]
fn a_factor_is_sure_only_where_a_replay_gave_the_long_queue_that_was_seen() {
    let surge = moved(Factor::Requests, 2.0, 6.0);
    let calls = [
        long_wait(),
        Waited { is_replayed: false, ..long_wait() },
        Waited { wait_ms: 1199.0, ..long_wait() },
    ];
    assert_eq!(
        calls.map(|call| outcome(Evidence::Moved(&surge, Some(&call))).2),
        [High, Medium, Medium]
    );
}

#[test]
fn every_reason_has_a_snapshot() {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("src/rules/snapshots");
    let names = Reason::ALL.iter().map(|reason| reason.name());
    let missing =
        Vec::from_iter(names.filter(|name| !folder.join(format!("{name}.snap")).exists()));
    assert!(missing.is_empty(), "{missing:?}");
}
