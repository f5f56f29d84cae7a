//! What counts as a verification, and the flags that all queries share.

use serde_json::{Value, json};

use crate::blame::{is_sick, steady};
use crate::support::*;

fn verification(n: i64, ms: i64) -> [Span; 2] {
    [
        span(n, 1, 0, "verify", n * 60_000, ms),
        span(n, 2, 1, "read", n * 60_000, ms - 10).model("ocr"),
    ]
}

fn counts(sandbox: &Sandbox, flags: &str) -> Value {
    let findings = sandbox.json(&format!("analyze {flags}"));
    json!(["verifications", "breaches", "failed", "unfinished"].map(|key| &findings[key]))
}

#[test]
fn an_empty_store_an_empty_window_and_a_quiet_one_each_get_a_sentence() {
    for command in
        ["analyze", "breaches", "gpus", "doctor", "report --out out", "sql 'select * from calls'"]
    {
        Run::of(Sandbox::new().command(command).env_remove("GPUBLAME_STORE"))
            .says(0, &["The store is empty"]);
    }
    let sandbox = Sandbox::with(&verification(1, 900));
    sandbox
        .run("analyze --since 2026-03-11")
        .says(0, &["The store holds data from 2026-03-10T09:01:00Z"]);
    sandbox.run("analyze").says(0, &["None of 1 verification missed 8 s"]);
    sandbox.run("explain abc").says(1, &["is not in the store"]);
}

#[test]
fn a_breach_is_longer_than_the_budget_and_a_window_is_half_open() {
    let sandbox = Sandbox::with(&[verification(1, 8000), verification(2, 8001)].concat());
    assert_eq!(counts(&sandbox, ""), json!([2, 1, 0, 0]));
    assert_eq!(counts(&sandbox, "--budget 250ms"), json!([2, 2, 0, 0]));
    assert_eq!(
        counts(&sandbox, "--since 2026-03-10T10:01 --until 2026-03-10T10:02 --tz +01:00"),
        json!([1, 0, 0, 0])
    );
}

#[test]
fn an_outage_does_not_look_healthy_and_other_traces_do_not_count() {
    let ([root, call], [_, orphan]) = (verification(1, 50), verification(2, 50));
    let odd = span(4, 1, 0, "verify", 0, 9).set("startTimeUnixNano", 0);
    let sandbox = Sandbox::with(&[
        root.set("status", json!({"code": 2})),
        call,
        orphan,
        span(3, 1, 0, "GET /health", 0, 9000),
        odd,
    ]);
    assert_eq!(counts(&sandbox, ""), json!([1, 0, 1, 1]));
    assert_eq!(counts(&sandbox, "--root 'GET /health'")[1], 1);
}

#[test]
fn a_trace_that_crosses_the_hour_is_whole_and_a_late_span_is_seen() {
    let sandbox = Sandbox::with(&[span(1, 1, 0, "verify", 3_599_000, 9000)]);
    assert_eq!(sandbox.list("breaches")[0]["model"], Value::Null);
    sandbox.import(span(1, 2, 1, "read", 3_600_500, 7000).model("ocr").request(), "").ok();
    assert_eq!(sandbox.list("breaches")[0]["model"], "ocr");
}

#[test]
fn a_verification_may_last_to_its_final_span_or_to_a_named_one() {
    let sandbox = Sandbox::with(&[
        span(1, 1, 0, "accept", 0, 20),
        span(1, 2, 1, "decide", 500, 8500).set("kind", 5).model("ocr").service("w"),
        span(1, 3, 2, "archive", 9000, 3000).service("w"),
    ]);
    let took = |config| {
        sandbox.configure(&format!("[verification]\n{config}"));
        sandbox.sql("select duration_ms from verifications")
    };
    assert_eq!(
        ["", "ends = 'root'", "ends = 'last_span'", "end_span = 'decide'"].map(took),
        [["9000.0"], ["20.0"], ["12000.0"], ["9000.0"]]
    );
    assert!(took("end_span = 'never'").is_empty());
}

#[test]
fn where_and_by_divide_by_a_kept_attribute() {
    let placed = |n, ms, place| {
        verification(n, ms)
            .map(|span| span.resource("deployment.environment", place).attribute("doc", "x"))
    };
    let sandbox = Sandbox::with(
        &[placed(1, 900, "prod"), placed(2, 900, "prod"), placed(3, 9000, "staging")].concat(),
    );
    sandbox.run("analyze").says(0, &["prod and staging are mixed"]);
    assert_eq!(counts(&sandbox, "--where deployment.environment=prod"), json!([2, 0, 0, 0]));
    assert_eq!(counts(&sandbox, "--where deployment.environment!=prod"), json!([1, 1, 0, 0]));
    assert_eq!(
        sandbox.json("analyze --by deployment.environment")["groups"][0]["value"],
        "staging"
    );
    sandbox.run("analyze --by doc").says(0, &["`doc` was dropped on arrival"]);
}

#[test]
fn sampled_traces_are_weighted_and_the_error_budget_follows() {
    let rare = verification(1, 900).map(|span| span.set("traceState", "ot=th:c"));
    let sandbox = Sandbox::with(&[rare, verification(2, 9000)].concat());
    let findings = sandbox.json("analyze --objective 60%");
    assert_eq!(
        (&findings["breach_rate"], &findings["objective"]["error_budget_left"]),
        (&json!(0.2), &json!(0.5))
    );
    sandbox.run("analyze").says(0, &["Traces are sampled"]);
}

#[test]
fn exit_codes_tell_a_missed_gate_from_wrong_usage() {
    let sandbox = Sandbox::with(&[verification(1, 900), verification(2, 9000)].concat());
    sandbox.run("analyze --max-breach-rate 50%").ok();
    sandbox.run("analyze --max-breach-rate 0.1").says(3, &["the breach rate is 50%, above 10%"]);
    sandbox.run("analyze --max-breach-rate 0.1 --since 2030-01-01").says(3, &["no verification"]);
    sandbox.run("analyze --since soon").says(2, &["--since", "is not a time"]);
    sandbox.run("analyze --budget 8").says(2, &["with its unit"]);
    sandbox.run("sql 'select * from nowhere'").says(1, &["the tables are spans"]);
}

#[test]
fn the_command_that_analyze_suggests_gives_its_answer_when_pasted() {
    let sandbox = Sandbox::new();
    let spans = lines(&steady(|n| if is_sick(n) { 4000 } else { 1000 }));
    sandbox.import(spans, "--store 'other store'").ok();
    let said = sandbox.run("analyze --store 'other store' --budget 2s").ok();
    let suggested = said.lines().find_map(|line| line.split_once("): gpublame ")).unwrap().1;
    assert!(suggested.ends_with("/other store' --budget 2s"), "{suggested}");
    assert_eq!(sandbox.json(suggested)["budget_ms"], 2000.0);
}
