//! From telemetry that lacks something to the remedy.

use crate::blame::{answers, is_sick, samples, steady};
use crate::support::*;

#[test]
fn a_newcomer_gets_the_right_blame_at_once_and_the_models_own_name_in_one_edit() {
    let sandbox = Sandbox::new();
    let foreign = lines(&steady(|n| if is_sick(n) { 4000 } else { 1000 }));
    let foreign = foreign.replace("kyc.model", "acme.engine");
    sandbox.import(&foreign, "").ok();
    sandbox.import(samples(0, "ocr-0", true), "").ok();
    assert_eq!(answers(&sandbox, ""), ["read worker GPU-0 thermal_throttle"]);
    sandbox.run("doctor").says(0, &["were inferred", "Dropped keys  acme.engine", "import again"]);
    sandbox.configure(sandbox.json("doctor")["suggested_config"].as_str().unwrap());
    sandbox.import(&foreign, "").ok();
    assert_eq!(answers(&sandbox, ""), ["read ocr GPU-0 thermal_throttle"]);
}

#[test]
fn a_triton_that_gets_no_context_is_load_and_the_remedy_is_named() {
    let call = |n: i64| {
        let model = span(100 + n, 2, 1, "ocr", n * 1000, 300).attribute("triton.model_name", "ocr");
        [
            span(n, 1, 0, "verify", n * 1000, 900),
            span(100 + n, 1, 0, "InferRequest", n * 1000, 310).service("triton"),
            model.service("triton"),
        ]
    };
    let sandbox = Sandbox::with(&(1..=9).flat_map(call).collect::<Vec<_>>());
    sandbox
        .run("doctor")
        .says(0, &["9 verifications", "Calls to triton start traces of their own", "traceparent"]);
}

#[test]
fn complete_telemetry_shows_its_shares_and_its_join() {
    let sandbox = Sandbox::with(&steady(|_| 1000));
    sandbox.import(samples(0, "ocr-0", false), "").ok();
    let checkup = sandbox.json("doctor");
    assert_eq!(
        (&checkup["shares"]["samples"], &checkup["shares"]["phases"], &checkup["joins"]["pod"]),
        (&1.0.into(), &0.0.into(), &300.into())
    );
}

#[test]
fn a_key_is_tried_on_stored_hashes_and_its_effect_is_told() {
    let sandbox = Sandbox::with(&Vec::from_iter((1..=60).flat_map(crate::joined::session)));
    assert_eq!(sandbox.counts(), [120, 0]);
    let checkup = sandbox.json("doctor");
    let suggested = checkup["suggested_config"].as_str().unwrap();
    assert!(suggested.contains("verifications from 120 to 60"), "{suggested}");
    sandbox.configure(suggested);
    assert_eq!(sandbox.counts(), [60, 0]);
}

#[test]
fn a_span_that_is_named_like_gpu_work_and_holds_none_of_it_is_not_suggested() {
    let suggestion = |inner_ms: i64| {
        let mut spans = steady(|_| 1000);
        spans.extend((1..=300).map(|n| {
            let inner = span(n, 5, 3, "forward", n * 20_000 + 5020, inner_ms).service("worker");
            inner.resource("host.name", "n1").resource("k8s.pod.name", "ocr-0")
        }));
        Sandbox::with(&spans).json("doctor")["suggested_config"].as_str().map(String::from)
    };
    assert_eq!(suggestion(2), None);
    assert!(suggestion(900).unwrap().contains("[spans.\"forward\"]\nphase = \"inference\""));
}

#[test]
fn a_busy_hour_shows_the_clock_of_each_host_that_takes_its_turn() {
    let call = |n: i64| {
        let (host, ahead_ms) = [("even", 0), ("odd", 700)][n as usize % 2];
        let served = span(n, 2, 1, "read", n * 100 + 5 + ahead_ms, 90).kind(SERVER).model("ocr");
        [
            span(n, 1, 0, "verify", n * 100, 100).kind(CLIENT),
            served.service("worker").resource("host.name", host),
        ]
    };
    let sandbox = Sandbox::with(&(1..=17_000).flat_map(call).collect::<Vec<_>>());
    assert_eq!(sandbox.json("doctor")["skew_ms"], serde_json::json!({"even": 0.0, "odd": 700.0}));
}
