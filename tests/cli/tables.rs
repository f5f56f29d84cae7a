//! The derived tables, SQL over them, and the cache that holds them.

use std::path::PathBuf;
use std::time::SystemTime;

use serde_json::{Value, json};

use crate::blame::{is_sick, samples, steady};
use crate::support::*;

/// Fifteen calls take four times as long while their GPU is throttled for heat.
fn throttled() -> Sandbox {
    let sandbox = Sandbox::with(&steady(|n| if is_sick(n) { 4000 } else { 1000 }));
    sandbox.import(samples(0, "ocr-0", true), "").ok();
    sandbox
}

fn cached(sandbox: &Sandbox) -> Vec<(PathBuf, SystemTime)> {
    let stamped = |file: PathBuf| (file.clone(), file.metadata().unwrap().modified().unwrap());
    sandbox.files("store/reduced").into_iter().map(stamped).collect()
}

#[test]
fn a_cause_can_be_followed_through_the_tables_as_numbers() {
    let sandbox = throttled();
    let joined = "select s.replica, s.calls, s.cause, e.gpu, e.clock_mhz, e.usual_clock_mhz, e.thermal_throttled_pct
                  from slowdowns s join gpu_evidence e on s.slowdown_id = e.slowdown_id";
    assert_eq!(sandbox.sql(joined), ["ocr-0,15,thermal_throttle,GPU-0,400.0,1600.0,100.0"]);
    assert_eq!(
        sandbox.blamed("rule, clock_mhz, usual_clock_mhz, temp_c"),
        ["throttling,400.0,1600.0,90.0"]
    );
    assert_eq!(
        sandbox.sql("select rule, breaches, clock_mhz from incidents"),
        ["throttling,15,400.0"]
    );
    let incident = &sandbox.json("analyze")["incidents"][0];
    assert_eq!(incident["measurements"]["clock_mhz"], 400.0);
    assert!(incident["evidence"].as_str().unwrap().contains("400 MHz"), "{incident}");
}

#[test]
fn the_stage_times_of_a_verification_add_up_to_its_duration() {
    let sums = "select count(*), max(abs(path_ms - duration_ms)) < 0.01 as same from verifications
                join (select trace_id, sum(path_ms) as path_ms from stage_times group by trace_id) t using (trace_id)";
    assert_eq!(throttled().sql(sums), ["300,true"]);
}

#[test]
fn a_condition_on_time_gives_the_rows_that_a_window_gives_and_reads_no_other_hour() {
    let sandbox = throttled();
    let late = "where start >= '2026-03-10 10:00:00'";
    assert_eq!(sandbox.sql(&format!("select count(*) from verifications {late}")), ["121"]);
    let hours_with_tables = cached(&sandbox)
        .into_iter()
        .filter(|(file, _)| file.extension().is_some_and(|it| it == "parquet"));
    assert_eq!(hours_with_tables.count(), 1);
    for (condition, rows) in [
        (late, "484"),
        ("where not start < '2026-03-10 10:00:00'", "484"),
        ("where start >= '2026-03-10 10:00:00' or name = 'verify'", "663"),
        ("where start between '2026-03-10 09:59:00' and '2026-03-10 10:00:01'", "14"),
        ("where start < '2026-03-10 09:00:00'", "0"),
    ] {
        assert_eq!(
            sandbox.sql(&format!("select count(*) from spans {condition}")),
            [rows],
            "{condition}"
        );
    }
    let zoned = "select * from spans where start > '2026-03-10T10:00:00Z'";
    Run::of(sandbox.command("sql").arg(zoned)).says(1, &["write a time in UTC"]);
    // A limit comes before the condition here, so the first hour must still be read.
    assert_eq!(
        sandbox.sql(&format!(
            "select count(*) from (select start from spans order by start limit 720) t {late}"
        )),
        ["4"]
    );
}

#[test]
fn sql_gives_the_same_rows_before_and_after_the_hours_are_reduced() {
    let sandbox = throttled();
    let each = || {
        let tables = gpublame_analysis::SQL_TABLES.iter();
        let mut rows =
            Vec::from_iter(tables.flat_map(|table| sandbox.sql(&format!("select * from {table}"))));
        rows.extend(sandbox.sql("select service, name, count(*), max(duration_ms) from spans group by service, name order by name"));
        // Without the ids, these are made from the stored columns alone once no span is known to repeat.
        for columns in
            ["start, kind, error, weight", "name, model, gpu, stage, pod, host, odd, duration_ms"]
        {
            rows.extend(sandbox.sql(&format!("select {columns} from spans order by {columns}")));
        }
        rows
    };
    let before = each();
    sandbox.run("reduce").says(0, &["reduced/*/*/TABLE."]);
    assert!(before.len() > 2000 && before == each());
}

#[test]
fn queries_with_different_budgets_keep_their_own_cache_until_there_are_too_many() {
    let sandbox = throttled();
    let both = || {
        ["8s", "6s"]
            .map(|budget| sandbox.json(&format!("analyze --budget {budget}"))["breaches"].clone())
    };
    assert_eq!(both(), [15, 300]);
    let files = cached(&sandbox);
    assert_eq!(both(), [15, 300]);
    assert_eq!(cached(&sandbox), files);

    (10..20).for_each(|budget| drop(sandbox.json(&format!("analyze --budget {budget}s"))));
    sandbox.run("compact").ok();
    let rollups = cached(&sandbox)
        .into_iter()
        .filter(|(file, _)| file.to_string_lossy().contains("hour=09/rollups"));
    assert_eq!(rollups.count(), 8);
}

#[test]
fn with_a_model_every_table_counts_the_same_breaches() {
    let sandbox = throttled();
    for (model, breaches) in [("ocr", 15), ("other", 0)] {
        let count = |rows: &str| {
            sandbox.list(&format!("sql 'select count(*) as n from {rows}' --model {model}"))[0]["n"]
                .clone()
        };
        let counts = [
            count("breaches"),
            count("verifications where breach"),
            sandbox.json(&format!("analyze --model {model}"))["breaches"].clone(),
        ];
        assert_eq!(counts, [breaches; 3]);
    }
}

#[test]
fn past_a_hundred_model_names_the_rest_count_together_and_the_likely_cause_is_named() {
    let verification = |n: i64| {
        [
            span(n, 1, 0, "verify", n * 1000, 500),
            span(n, 2, 1, "read", n * 1000, 400).model(&format!("ocr-{n}")),
        ]
    };
    let sandbox = Sandbox::with(&Vec::from_iter((1..=300).flat_map(verification)));
    let models = sandbox.json("analyze")["models"].as_array().unwrap().clone();
    let others = models
        .iter()
        .find(|model| model["model"] == "(other models)")
        .map(|model: &Value| &model["calls"]);
    assert_eq!((models.len(), others), (101, Some(&json!(200))));
    for command in ["analyze", "plan"] {
        sandbox.run(command).says(0, &["300 model names", "a request's id"]);
    }
}
