//! Stage, model, GPU and cause, on simulated faults and on small cases.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::*;

/// 300 verifications, 20 s apart. `ms(n)` is how long the nth takes in its model, which runs in the
/// pod `ocr-0` and calls its GPU `0`.
pub fn steady(ms: impl Fn(i64) -> i64) -> Vec<Span> {
    let verification = |n: i64| {
        let (start, ms) = (n * 20_000, ms(n) + n % 7 * 10);
        let call = span(n, 3, 2, "infer", start + 5010, ms)
            .model("ocr")
            .service("worker")
            .attribute("gpu.index", "0");
        [
            span(n, 1, 0, "verify", start, 5100 + ms),
            span(n, 4, 1, "upload", start, 5000),
            span(n, 2, 1, "read", start + 5000, ms + 20),
            call.resource("host.name", "n1").resource("k8s.pod.name", "ocr-0"),
        ]
    };
    (1..=300).flat_map(verification).collect()
}

pub fn is_sick(n: i64) -> bool {
    (200..215).contains(&n)
}

/// Samples of a GPU of `n1` every 10 s. One that `throttles` does so while [`is_sick`] holds.
pub fn samples(index: u32, pod: &str, throttles: bool) -> String {
    let sample = |second: i64| {
        let hot = throttles && is_sick(second / 20);
        let busy = if second % 20 == 6 { 99 } else { 0 };
        let fields = [
            ("GPU_UTIL", busy),
            ("GPU_TEMP", if hot { 90 } else { 86 }),
            ("SM_CLOCK", if hot { 400 } else { 1600 }),
            ("CLOCKS_EVENT_REASONS", if hot { 32 } else { 0 }),
        ];
        let labels = format!("UUID=\"GPU-{index}\",gpu=\"{index}\",Hostname=\"n1\",pod=\"{pod}\"");
        fields
            .map(|(name, value)| {
                format!("DCGM_FI_DEV_{name}{{{labels}}} {value} {}\n", T0_MS + second * 1000)
            })
            .concat()
    };
    (0..610).map(|n| sample(n * 10 + 6)).collect()
}

pub fn with_a_slow_quarter_hour() -> Sandbox {
    Sandbox::with(&steady(|n| if is_sick(n) { 4000 } else { 1000 }))
}

/// The different answers that the breaches get.
pub fn answers(sandbox: &Sandbox, flags: &str) -> Vec<String> {
    let answer = |row: Value| {
        ["stage", "model", "gpu", "cause"].map(|key| row[key].as_str().unwrap_or("-")).join(" ")
    };
    sandbox
        .list(&format!("breaches {flags}"))
        .into_iter()
        .map(answer)
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect()
}

#[test]
fn the_stage_that_grew_is_blamed_and_not_the_longest() {
    let sandbox = with_a_slow_quarter_hour();
    sandbox.import(samples(0, "ocr-0", true), "").ok();
    assert_eq!(answers(&sandbox, ""), ["read ocr GPU-0 thermal_throttle"]);
    let run = sandbox.run("analyze");
    assert!(run.out.starts_with("15 of 300 verifications (5%) missed 8 s. ocr caused all of them, while n1/0 was throttled for heat, 10:06 to 10:11."), "{run:?}");
    run.says(0, &["1600 to 400 MHz", "without it, 15 would have been in time"]);
}

#[test]
fn two_slow_siblings_outweigh_a_later_stage_only_when_they_lost_more_time_than_it() {
    let blamed = |last_grew: i64| {
        let verification = |n: i64| {
            let (start, sick) = (n * 20_000, i64::from(is_sick(n)));
            let (left, right) = (2000 + 3100 * sick + n % 7, 2000 + 3000 * sick + n % 5);
            let (joined, last) = (left.max(right), 1000 + last_grew * sick);
            [
                span(n, 1, 0, "verify", start, joined + last),
                span(n, 2, 1, "left", start, left),
                span(n, 3, 1, "right", start, right),
                span(n, 4, 1, "last", start + joined, last),
            ]
        };
        answers(&Sandbox::with(&Vec::from_iter((1..=300).flat_map(verification))), "")
    };
    assert_eq!(blamed(2500), ["left - - not_gpu"]);
    assert_eq!(blamed(3500), ["last - - not_gpu"]);
}

#[test]
fn a_window_of_nothing_but_the_incident_gets_the_same_blame() {
    let sandbox = with_a_slow_quarter_hour();
    sandbox.import(samples(0, "ocr-0", true), "").ok();
    let narrow = sandbox.json("breaches --since 2026-03-10T10:06:40Z --until 2026-03-10T10:11:40Z");
    assert_eq!(narrow, sandbox.json("breaches --no-cache"));
}

#[test]
fn without_samples_the_cause_is_unknown_and_the_lack_is_named() {
    let sandbox = with_a_slow_quarter_hour();
    assert_eq!(answers(&sandbox, ""), ["read ocr n1/0 unknown"]);
    sandbox.run("analyze").says(0, &["There is no GPU evidence", "confidence low"]);
}

#[test]
fn a_processs_device_0_is_not_the_hosts_and_a_warm_card_at_full_clock_is_innocent() {
    let sandbox = with_a_slow_quarter_hour();
    sandbox.import(samples(0, "other", true) + &samples(2, "ocr-0", false), "").ok();
    assert_eq!(answers(&sandbox, ""), ["read ocr GPU-2 unknown"]);
}

#[test]
fn an_old_xid_and_a_trickle_of_power_capping_are_not_blamed() {
    let sandbox = with_a_slow_quarter_hour();
    let noise = |n: i64| {
        let time = T0_MS + (n * 10 + 6) * 1000;
        format!(
            "DCGM_FI_DEV_XID_ERRORS{{UUID=\"GPU-0\"}} 43 {time}\nDCGM_FI_DEV_POWER_VIOLATION{{UUID=\"GPU-0\"}} {} {time}\n",
            n * 10_000_000
        )
    };
    sandbox.import(samples(0, "ocr-0", false) + &(5..610).map(noise).collect::<String>(), "").ok();
    assert_eq!(answers(&sandbox, ""), ["read ocr GPU-0 unknown"]);
    assert!(!sandbox.run("breaches --format csv").ok().contains("XID"));
}

#[test]
fn the_path_among_overlapping_siblings_is_marked_as_inferred() {
    let sandbox = Sandbox::with(&[
        span(1, 1, 0, "root", 0, 700),
        span(1, 2, 1, "a", 0, 150),
        span(1, 3, 1, "b", 0, 300),
        span(1, 4, 1, "c", 300, 400),
    ]);
    let explained = sandbox.json("explain 1");
    let path = explained["critical_path"].as_array().unwrap().iter();
    let path: Vec<Value> =
        path.map(|part| json!([part["operation"], part["ms"], part["inferred"]])).collect();
    assert_eq!(path, [json!(["b", 300.0, true]), json!(["c", 400.0, false])]);
}

#[test]
fn skew_moves_a_synchronous_call_and_never_a_consumer() {
    let sandbox = Sandbox::with(&[
        span(1, 1, 0, "root", 0, 100),
        span(1, 2, 1, "call", 0, 100).set("kind", 3),
        span(1, 3, 2, "serve", 305, 90).set("kind", 2).service("w").resource("host.name", "n1"),
        span(1, 4, 1, "consume", 700, 5).set("kind", 5).service("q").resource("host.name", "n2"),
    ]);
    let explained = sandbox.json("explain 1");
    let offsets = [2, 3].map(|at| {
        ["operation", "clock_offset_ms", "waited"].map(|key| &explained["spans"][at][key])
    });
    assert_eq!(json!(offsets), json!([["serve", -300.0, true], ["consume", 0.0, false]]));
    assert_eq!(
        sandbox.sql("select start from spans where name = 'serve'"),
        ["2026-03-10T09:00:00.305Z"]
    );
}

#[test]
fn the_demo_names_the_injected_faults_and_no_others() {
    let sandbox = Sandbox::new();
    sandbox.run("demo --out out").says(0, &["verifications", "missed 8 s", "simulated"]);
    assert!(
        sandbox.read("out/index.html").contains("paddleocr") && !sandbox.path("store").exists()
    );
    let truth: Value = serde_json::from_str(include_str!("../../sample-data/truth.json")).unwrap();
    let report: Value = serde_json::from_str(&sandbox.read("out/report.json")).unwrap();
    let named = |list: &Value| {
        let faults = list.as_array().unwrap().iter().filter(|item| item["everyday"] != true);
        faults.map(|item| json!([item["stage"], item["model"], item["cause"]])).collect::<Vec<_>>()
    };
    assert_eq!(named(&report["incidents"]), named(&truth["faults"]));
    let lasting = named(&truth["faults"]).pop();
    assert_eq!(named(&report["changes"]), Vec::from_iter(lasting));
    let mut differences = report["incidents"][2]["differences"].as_array().unwrap().iter();
    assert!(
        differences.all(|one| one["attribute"] == "k8s.pod.name"),
        "a bulk job's calls are no verifications"
    );
    assert_eq!(report["breaches"], truth["breaches"].as_array().unwrap().len());
}

/// Checks every kind of fault on its own, so that none can hide in the mean.
fn check_simulated(flags: &str) {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("simulate --verifications 9000 --duration 2h --start 2026-03-10T08:00:00Z --truth truth.json {flags}")).ok();
    let truth: Value = serde_json::from_str(&sandbox.read("truth.json")).unwrap();
    let breaches = sandbox.list("breaches");
    assert_eq!(breaches.len(), truth["breaches"].as_array().unwrap().len());
    for (at, fault) in truth["faults"].as_array().unwrap().iter().enumerate() {
        let labelled =
            breaches.iter().map(|row| (row, &truth["labels"][row["trace_id"].as_str().unwrap()]));
        let own: Vec<_> = labelled.filter(|(_, label)| label["fault"] == at).collect();
        let right = own
            .iter()
            .filter(|(row, label)| row["stage"] == label["stage"] && row["cause"] == fault["cause"])
            .count();
        assert!(
            own.len() >= 5 && 10 * right >= 9 * own.len(),
            "{right} of {} for {fault}",
            own.len()
        );
    }
}

#[test]
fn simulated_faults_are_named_from_phase_spans() {
    check_simulated("--seed 11");
}

#[test]
fn simulated_faults_are_named_from_triton_and_dcgms_defaults_on_shared_gpus() {
    check_simulated(
        "--seed 12 --style triton --gpu-fields dcgm-defaults --gpu-interval 30 --shared-gpus",
    );
}

#[test]
fn simulated_faults_are_named_from_bare_spans_and_a_plain_log() {
    check_simulated("--seed 13 --style bare --gpu-fields basic --gpu-interval 2");
}
