//! Alerts over a store and live, and the figures on `/metrics`.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::receiver::start;
use crate::support::*;

/// Two hours of a GPU every 10 s. It is healthy but for what `fields(minute)` gives.
fn history(fields: impl Fn(f64) -> Vec<(&'static str, f64)>) -> Sandbox {
    let sample = |n: i64| {
        let mut all = std::collections::BTreeMap::from([
            ("GPU_UTIL", 60.0),
            ("FB_USED", 8000.0),
            ("FB_TOTAL", 24000.0),
            ("GPU_TEMP", 70.0),
        ]);
        all.extend(fields(n as f64 / 6.0));
        let line = |(name, value)| {
            format!(
                "DCGM_FI_DEV_{name}{{UUID=\"GPU-a\",gpu=\"0\",Hostname=\"n1\",pod=\"ocr-0\"}} {value} {}\n",
                T0_MS + n * 10_000
            )
        };
        all.into_iter().filter(|(_, value)| !value.is_nan()).map(line).collect::<String>()
    };
    let sandbox = Sandbox::new();
    sandbox.import((0..720).map(sample).collect::<String>(), "").ok();
    sandbox
}

fn during(minutes: std::ops::Range<f64>, name: &'static str, value: f64) -> Sandbox {
    history(|minute| Vec::from_iter(minutes.contains(&minute).then_some((name, value))))
}

/// Each firing as `alert start end`.
fn firings(sandbox: &Sandbox, flags: &str) -> Vec<String> {
    let clock = |time: &Value| time.as_str().map_or("-", |time| &time[11..16]).to_owned();
    let words = |row: &Value| {
        format!(
            "{} {} {}",
            row["alert"].as_str().unwrap(),
            clock(&row["start"]),
            clock(&row["end"])
        )
    };
    sandbox.list(&format!("alerts {flags}")).iter().map(words).collect()
}

#[test]
fn only_an_xid_that_is_the_gpus_own_fault_pages() {
    for (code, expected) in
        [(79.0, ["critical", "inspect_gpu"]), (13.0, ["warning", "check_application"])]
    {
        let alerts = during(10.0..120.0, "XID_ERRORS", code).list("alerts");
        assert_eq!([&alerts[0]["severity"], &alerts[0]["action"]], expected);
    }
}

#[test]
fn each_threshold_fires_once_it_has_lasted_and_not_before() {
    let cases = [
        ("GPU_UTIL", 95.0, 16.0, "gpu_util_high 09:10 09:16"),
        ("GPU_UTIL", 100.0, 14.5, ""),
        ("GPU_UTIL", 90.0, 60.0, ""),
        ("GPU_UTIL", 0.0, 24.0, ""),
        ("GPU_UTIL", 0.0, 120.0, "gpu_util_low 09:00 -"),
        ("GPU_UTIL", 808_334_905.0, 60.0, ""),
        ("FB_USED", 21000.0, 12.0, "vram_usage 09:10 09:12"),
        ("FB_USED", 20400.0, 60.0, ""),
        ("GPU_TEMP", 84.0, 11.0, "temperature 09:10 09:11"),
        ("GPU_TEMP", 83.0, 60.0, ""),
        ("CLOCKS_EVENT_REASONS", 32.0, 120.0, "silent_throttling 09:10 -"),
        ("CLOCKS_EVENT_REASONS", 4.0, 120.0, ""),
        ("XID_ERRORS", 31.0, 120.0, "xid 09:10 09:20"),
    ];
    for (name, value, until, expected) in cases {
        assert_eq!(
            firings(&during(10.0..until, name, value), "").concat(),
            expected,
            "{name} at {value} until minute {until}"
        );
    }
    assert_eq!(
        firings(&during(0.0..120.0, "XID_ERRORS", 31.0), ""),
        [""; 0],
        "a code from before the data is old"
    );
}

#[test]
fn a_summary_gives_the_threshold_with_its_unit() {
    for (name, value, expected) in [
        ("GPU_UTIL", 95.0, "is 95% busy, above 90% for 5 min."),
        ("FB_USED", 21600.0, "has 90% of its memory in use, above 85%."),
        ("GPU_TEMP", 84.0, "is at 84 °C, above 83 °C."),
    ] {
        let alerts = during(10.0..30.0, name, value).list("alerts");
        assert_eq!(alerts[0]["summary"], format!("n1/0 {expected}"));
    }
}

#[test]
fn a_value_that_hovers_at_its_threshold_is_one_firing() {
    let hovering = history(|minute| {
        vec![
            ("GPU_TEMP", if minute % 1.0 < 0.3 { 84.0 } else { 79.0 }),
            ("GPU_UTIL", if minute % 1.0 == 0.5 { 80.0 } else { 99.0 }),
        ]
    });
    assert_eq!(firings(&hovering, ""), ["gpu_util_high 09:00 -", "temperature 09:00 10:59"]);
}

#[test]
fn throttling_is_one_firing_through_the_lulls_of_a_lightly_used_gpu() {
    let util = |minute: f64| if minute % 10.0 < 3.0 { 90.0 } else { 0.0 };
    let hot = history(|minute| vec![("CLOCKS_EVENT_REASONS", 32.0), ("GPU_UTIL", util(minute))]);
    let mut throttling = firings(&hot, "");
    throttling.retain(|firing| firing.starts_with("silent_throttling"));
    assert_eq!(throttling, ["silent_throttling 09:00 -"]);
}

#[test]
fn every_threshold_duration_and_severity_is_a_setting() {
    let sandbox = during(10.0..30.0, "GPU_TEMP", 78.0);
    sandbox.configure(
        "[alerts.temperature]\nthreshold = 75\nduration = \"15m\"\nseverity = \"critical\"",
    );
    let row = &sandbox.list("alerts")[0];
    assert_eq!(
        (&row["severity"], &row["fired"], &row["action"]),
        (&json!("critical"), &json!("2026-03-10T09:25:00Z"), &json!("alert_thermal_throttle"))
    );
    assert_eq!(
        firings(&sandbox, "--since 2026-03-10T09:28:00Z --until 2026-03-10T09:29:00Z"),
        ["temperature 09:10 -"]
    );
    assert_eq!(firings(&sandbox, "--since 2026-03-10T09:40:00Z"), [""; 0]);
    sandbox.configure("[alerts.temperature]\nthreshold = 75\nseverity = \"off\"");
    sandbox.run("alerts").says(0, &["No alert fired"]);
}

#[test]
fn a_leak_has_its_rate_its_pod_and_its_model_and_pages_only_when_memory_is_about_to_run_out() {
    let sandbox = history(|minute| vec![("FB_USED", 8000.0 + 120.0 * minute)]);
    sandbox.import(lines(&crate::blame::steady(|_| 1000)), "").ok();
    let rows = sandbox.list("alerts");
    let leak = &rows[0];
    let about = ["alert", "severity", "model", "pod", "node", "mib_per_hour", "seconds_until_full"]
        .map(|key| leak[key].clone());
    assert_eq!(
        Value::from_iter(about),
        json!(["vram_leak", "warning", "ocr", "ocr-0", "n1", 7200.0, 7100.0])
    );
    sandbox.run(&leak["command"].as_str().unwrap()["gpublame".len()..]).says(0, &["n1/0"]);
    let paging: Vec<_> = rows
        .iter()
        .filter(|row| row["severity"] == "critical")
        .map(|row| (row["alert"].clone(), row["fired"].clone()))
        .collect();
    assert_eq!(paging, [(json!("vram_exhaustion"), json!("2026-03-10T10:43:20Z"))]);
}

#[test]
fn a_leak_names_its_process_while_another_comes_and_goes() {
    let sample = |n: i64| {
        let line = |name: &str, labels: String, mib: i64| {
            format!(
                "gpublame.gpu.{name}{{gpu.uuid=\"GPU-a\"{labels}}} {mib} {}\n",
                T0_MS + n * 10_000
            )
        };
        let process = |pid: i64, mib| {
            line(
                "process.vram_used_mib",
                format!(",process.pid=\"{pid}\",process.executable.name=\"worker\""),
                mib,
            )
        };
        line("vram_used_mib", String::new(), 5000 + 5 * n)
            + &process(7, 4000 + 5 * n)
            + &process(100 + n / 12, 1000)
    };
    let sandbox = Sandbox::new();
    sandbox.import((0..200).map(sample).collect::<String>(), "").ok();
    assert_eq!(
        sandbox.list("alerts").iter().map(|row| &row["process"]).collect::<Vec<_>>(),
        ["worker (pid 7)"]
    );
}

#[test]
fn a_gap_is_telemetry_gone_and_the_breach_rate_names_the_model_that_is_blamed() {
    let gap = history(|minute| {
        if (30.0..45.0).contains(&minute) {
            ["GPU_UTIL", "FB_USED", "FB_TOTAL", "GPU_TEMP"].map(|name| (name, f64::NAN)).into()
        } else {
            vec![]
        }
    });
    assert_eq!(firings(&gap, ""), ["telemetry_gone 09:29 09:45"]);
    let rows = crate::blame::with_a_slow_quarter_hour().list("alerts");
    assert_eq!(
        Value::from_iter(
            ["alert", "severity", "model", "pod", "node"].map(|key| rows[0][key].clone())
        ),
        json!(["breach_rate", "critical", "ocr", "ocr-0", "n1"])
    );
    assert_eq!(rows.len(), 1);
}

/// One reading of the GPU `GPU-a` at a second.
pub fn reading(name: &str, second: i64, value: f64) -> String {
    let attributes = [("UUID", "GPU-a"), ("Hostname", "n1"), ("gpu", "0")]
        .map(|(key, value)| json!({"key": key, "value": {"stringValue": value}}));
    let point = json!({"timeUnixNano": ((T0_MS + second * 1000) * 1_000_000).to_string(), "asDouble": value, "attributes": attributes});
    json!({"resourceMetrics": [{"scopeMetrics": [{"metrics": [{"name": name, "gauge": {"dataPoints": [point]}}]}]}]}).to_string()
}

#[test]
fn a_webhook_hears_of_a_firing_once_and_of_its_end_even_after_an_outage() {
    let (sandbox, heard) = (Sandbox::new(), Arc::new(Mutex::new(Vec::<Value>::new())));
    let log = heard.clone();
    let url = stub(move |_, body| {
        let mut log = log.lock().unwrap();
        log.push(serde_json::from_str(&body).unwrap());
        (if log.len() == 1 { 503 } else { 200 }, String::new())
    });
    let served = sandbox.serve(&format!("--webhook {url}/hunter2"));
    for (second, celsius) in
        [(0, 88.0), (10, 70.0), (20, 89.0), (30, 70.0), (100, 70.0), (160, 70.0)]
    {
        served.post("/v1/metrics", reading("DCGM_FI_DEV_GPU_TEMP", second, celsius));
    }
    eventually(|| heard.lock().unwrap().len() == 3);
    let heard = heard.lock().unwrap();
    assert_eq!(
        heard.iter().map(|message| &message["status"]).collect::<Vec<_>>(),
        ["firing", "firing", "resolved"]
    );
    let alert = &heard[2]["alerts"][0];
    assert_eq!(
        (&alert["labels"]["alertname"], &alert["labels"]["node"], &alert["endsAt"]),
        (&json!("temperature"), &json!("n1"), &json!("2026-03-10T09:00:30Z"))
    );
    let log = sandbox.read("serve.log");
    assert!(log.contains("503") && !log.contains("hunter2"), "{log}");
}

#[test]
fn metrics_count_verifications_at_the_budget_and_split_a_shared_gpu_by_traced_time() {
    let (_sandbox, served) = start("settle = \"1s\"");
    (0..=6).for_each(|n| {
        drop(served.post("/v1/metrics", reading("DCGM_FI_DEV_GPU_UTIL", 10 * n, 80.0)))
    });
    let verification = |n: i64| {
        let call = |id, model: &str, start, ms| {
            span(n, id, 1, "infer", (n - 1) * 10_000 + start, ms)
                .model(model)
                .service(model)
                .resource("gpu.uuid", "GPU-a")
        };
        [
            span(n, 1, 0, "verify", (n - 1) * 10_000 + 1000, if n == 6 { 9000 } else { 8000 }),
            call(2, "ocr", 1000, 5000),
            call(3, "fa\"ce", 9000, 1000),
        ]
    };
    let spans = (1..=6).flat_map(verification).chain([span(9, 1, 0, "GET /healthz", 0, 1)]);
    let groups: Vec<Value> = spans
        .map(|span| {
            serde_json::from_str::<Value>(&span.request()).unwrap()["resourceSpans"][0].take()
        })
        .collect();
    // Each span comes twice.
    served.post(
        "/v1/traces",
        json!({"resourceSpans": ([&groups[..], &groups].concat())}).to_string(),
    );
    eventually(|| served.metric(&["verifications_total"]) >= Some(6.0));
    let figures: [(&[&str], f64); 7] = [
        (&["verifications_total"], 6.0),
        (&["breaches_total"], 1.0),
        (&["verification_duration_seconds_bucket", "le=\"8.0\""], 5.0),
        (&["model_calls_total", "fa\\\"ce"], 6.0),
        (&["model_gpu_utilization_percent", "ocr"], 50.0),
        (&["model_gpu_utilization_percent", "fa\\"], 10.0),
        (&["unattributed"], 20.0),
    ];
    for (pieces, value) in figures {
        assert_eq!(served.metric(pieces).map(f64::round), Some(value), "{pieces:?}");
    }
}

#[test]
fn the_models_on_metrics_are_bounded() {
    let (_sandbox, served) = start("settle = \"100ms\"");
    (1..=130).for_each(|n| {
        drop(
            served
                .post("/v1/traces", span(n, 1, 0, "infer", 0, 9).model(&format!("m{n}")).request()),
        )
    });
    eventually(|| served.metric(&["model_calls_total", "other"]) == Some(30.0));
    assert_eq!(served.get("/metrics").matches("gpublame_model_calls_total{").count(), 101);
}

#[test]
fn a_gpu_alerts_once_under_its_uuid_whichever_source_is_heard_first() {
    for (bare_ms, named_ms) in [(0, 4000), (4000, 0), (0, 200_000)] {
        let page = |labels: &str, first_ms: i64| {
            let line = |n: i64| {
                format!(
                    "DCGM_FI_DEV_GPU_TEMP{{{labels}gpu=\"1\",Hostname=\"n7\"}} 88 {}\n",
                    T0_MS + first_ms + n * 15_000
                )
            };
            (0..30).map(line).collect::<String>()
        };
        let sandbox = Sandbox::new();
        sandbox.import(page("", bare_ms) + &page("UUID=\"GPU-b\",", named_ms), "").ok();
        assert_eq!(firings(&sandbox, ""), ["temperature 09:00 -"]);
        assert_eq!(sandbox.list("alerts")[0]["gpu"], sandbox.list("gpus")[0]["gpu"]);
    }
}

#[test]
fn alerts_from_reduced_hours_agree_with_a_replay_of_every_span() {
    let sandbox = Sandbox::new();
    sandbox
        .run("simulate --verifications 9000 --duration 2h --start 2026-03-10T08:00:00Z --seed 11")
        .ok();
    let snapshot = gpublame_store::Store::open(sandbox.path("store")).unwrap().snapshot().unwrap();
    let mut rules = gpublame_watch::Rules::default();
    rules.command_flags = format!(" --store {}", sandbox.path("store").display());
    let replayed = gpublame_watch::alerts(&snapshot, &Default::default(), &rules).unwrap();
    let mut reduced = sandbox.list("alerts");
    assert!(replayed.iter().any(|firing| firing.alert == gpublame_watch::Alert::BreachRate));
    let second =
        |time: &Value| time.as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_second();
    for firing in replayed {
        let expected = serde_json::to_value(&firing).unwrap();
        // A receiver counts a trace once it has settled, which takes some seconds.
        let is_same = |row: &Value| {
            (second(&row["fired"]) - second(&expected["fired"])).abs() <= 30
                && ["alert", "gpu"].iter().all(|&key| row[key] == expected[key])
        };
        let found = reduced.remove(
            reduced
                .iter()
                .position(is_same)
                .unwrap_or_else(|| panic!("{expected} is not in {reduced:#?}")),
        );
        assert!(expected["gpu"].is_null() || found == expected, "{found} against {expected}");
    }
    // The clocks of the two tick up to a step apart, so only one may see a condition that barely lasts long enough.
    for extra in reduced {
        assert!(second(&extra["end"]) - second(&extra["fired"]) <= 10, "{extra}");
    }
}
