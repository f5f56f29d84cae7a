//! From telemetry that lacks something to the remedy.

use crate::blame::{answers, is_sick, samples, steady};
use crate::support::*;

#[test]
fn a_newcomer_gets_to_the_right_blame_in_one_edit() {
    let sandbox = Sandbox::new();
    let foreign =
        lines(&steady(|n| if is_sick(n) { 4000 } else { 1000 })).replace("kyc.model", "acme.thing");
    sandbox.import(foreign, "").ok();
    sandbox.import(samples(0, "ocr-0", true), "").ok();
    sandbox
        .run("doctor")
        .says(0, &["No span names a model", "Dropped keys  acme.thing", "Suggested config"]);
    sandbox.configure(sandbox.json("doctor")["suggested_config"].as_str().unwrap());
    assert_eq!(answers(&sandbox, ""), ["read worker GPU-0 thermal_throttle"]);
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
