//! Named objectives, the burn rate, and environments that are not production.

use serde_json::{Value, json};

use crate::support::*;

const CONFIG: &str = r#"
[slos.acme]
where = ["tenant=acme"]
budget = "2s"

[slos.globex]
root = "verify"
where = ["tenant=globex"]
objective = "90%"
"#;

fn verification(n: i64, every_ms: i64, ms: i64) -> [Span; 2] {
    let call = span(n + 1, 2, 1, "read", n * every_ms, ms).model("ocr").service("worker");
    [span(n + 1, 1, 0, "verify", n * every_ms, ms), call]
}

/// Seven hours, in which every so-manieth verification is late.
fn steady(every_ms: i64, late_one_in: i64) -> Sandbox {
    let own = |n: i64| verification(n, every_ms, if n % late_one_in == 1 { 9000 } else { 500 });
    Sandbox::with(&Vec::from_iter((0..7 * 3_600_000 / every_ms).flat_map(own)))
}

/// Two tenants by turns. A fifth of the verifications take 3 s, which only one of them has bought as late.
fn tenants(count: i64) -> Vec<Span> {
    let own = |n: i64| {
        let [root, call] = verification(n, 12_000, if n % 10 < 2 { 3000 } else { 500 });
        [root.attribute("tenant", ["acme", "globex"][n as usize % 2]), call]
    };
    (0..count).flat_map(own).collect()
}

fn firings(sandbox: &Sandbox, flags: &str) -> Vec<Value> {
    let brief = |row: &Value| json!([row["alert"], row["severity"], row["slo"], row["site"]]);
    sandbox.list(&format!("alerts {flags}")).iter().map(brief).collect()
}

#[test]
fn a_steady_three_percent_pages_once_and_thin_traffic_or_the_allowance_never() {
    assert_eq!(firings(&steady(15_000, 33), ""), [json!(["burn_rate", "critical", null, null])]);
    assert_eq!(firings(&steady(15_000, 100), ""), [] as [Value; 0]);
    assert_eq!(firings(&steady(240_000, 25), ""), [] as [Value; 0]);
}

#[test]
fn staging_pages_only_for_an_objective_that_names_it() {
    let own = |n: i64| {
        let (environment, ms) = if n % 5 == 0 { ("staging", 9000) } else { ("production", 500) };
        verification(n, 6000, ms).map(|span| span.resource("deployment.environment", environment))
    };
    let sandbox = Sandbox::with(&Vec::from_iter((0..200).flat_map(own)));
    let warnings =
        ["breach_rate", "burn_rate"].map(|alert| json!([alert, "warning", null, "staging"]));
    assert_eq!(firings(&sandbox, ""), warnings);
    sandbox.configure("[slos.rehearsal]\nwhere = [\"deployment.environment=staging\"]");
    assert!(firings(&sandbox, "").contains(&json!([
        "burn_rate",
        "critical",
        "rehearsal",
        "staging"
    ])));
}

#[test]
fn each_objective_has_its_own_answer_alert_and_nightly_report() {
    let sandbox = Sandbox::new();
    sandbox.configure(CONFIG);
    sandbox.import(lines(&tenants(600)), "").ok();
    let counts = |flags: &str| {
        let found = sandbox.json(&format!("analyze {flags}"));
        json!([found["verifications"], found["breaches"], found["objective"]["target"]])
    };
    assert_eq!(counts("--slo acme"), json!([300, 60, 0.99]));
    assert_eq!(counts("--slo globex"), json!([300, 0, 0.9]));
    assert_eq!(counts("--slo acme --budget 4s"), json!([300, 0, 0.99]));
    sandbox.run("analyze --slo initech").says(2, &["acme and globex"]);

    let [alert] = &sandbox.list("alerts")[..] else { panic!() };
    assert_eq!([&alert["alert"], &alert["slo"]], ["burn_rate", "acme"]);
    assert!(alert["command"].as_str().unwrap().ends_with("--slo acme"));

    let run = sandbox.run("nightly --out out --date 2026-03-10");
    run.says(0, &["acme: 99% within 2 s was missed: 60 of 300", "globex: 90% within 8 s held"]);
    let files = sandbox.files("out/slos/globex");
    assert!(files.len() >= 5);
    for file in files {
        assert!(!std::fs::read_to_string(&file).unwrap().contains("acme"), "{file:?}");
    }
}

#[test]
fn serve_counts_each_objective_apart() {
    let sandbox = Sandbox::new();
    sandbox.configure(&format!("[serve]\nsettle = \"100ms\"\n{CONFIG}"));
    let served = sandbox.serve("");
    served.post("/v1/traces", one_request(&tenants(20)));
    eventually(|| served.metric(&["gpublame_verifications_total"]) == Some(20.0));
    let of = |counter: &str, name: &str| served.metric(&[counter, name, "production=\"true\""]);
    for (name, breaches) in [("acme", 2.0), ("globex", 0.0)] {
        assert_eq!(of("slo_verifications_total", name), Some(10.0));
        assert_eq!(of("slo_breaches_total", name), Some(breaches));
    }
}

#[test]
fn a_name_that_could_leave_the_folder_and_a_bad_condition_are_refused() {
    let sandbox = Sandbox::new();
    for (toml, says) in [
        ("[slos.\"../x\"]", "no name for an objective"),
        ("[slos.a]\nwhere = [\"b\"]", "line 2: expected KEY=VALUE"),
    ] {
        sandbox.configure(toml);
        sandbox.run("config").says(1, &[says]);
    }
}
