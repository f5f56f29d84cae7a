//! `import` from Jaeger and from Prometheus, against stubs with the limits of their back ends.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use axum::http::request::Parts;
use gpublame_ingest::remote::{Follower, Server};
use serde_json::{Value, json};

use crate::support::*;

pub const HOUR: &str = "--since 2026-03-10T09:00:00Z --until 2026-03-10T10:00:00Z";

pub fn parameters(request: &Parts) -> HashMap<String, String> {
    let url = reqwest::Url::parse(&format!("http://stub{}", request.uri)).unwrap();
    url.query_pairs().into_owned().collect()
}

fn not_found() -> (u16, String) {
    (404, "404 page not found".into())
}

#[test]
fn jaeger_with_only_api_v3_gives_every_trace_and_says_404_for_none() {
    let url = stub(|request, _| {
        let query = parameters(request);
        let ms =
            |key: &str| query[key].parse::<jiff::Timestamp>().unwrap().as_millisecond() - T0_MS;
        match request.uri.path() {
            "/api/v3/services" => (200, json!({"services": ["gateway"]}).to_string()),
            "/api/v3/traces" => {
                let range = ms("query.start_time_min")..=ms("query.start_time_max");
                let ids = (1..=500).filter(|id| range.contains(&(id * 1000)));
                let ids = ids.take(query["query.num_traces"].parse().unwrap());
                match Vec::from_iter(ids.map(|id| span(id, 1, 0, "verify", id * 1000, 5))) {
                    spans if spans.is_empty() => {
                        (404, json!({"error": {"httpCode": 404}}).to_string())
                    }
                    spans => (200, format!("{{\"result\": {}}}", one_request(&spans))),
                }
            }
            _ => not_found(),
        }
    });
    for flags in ["", "--service gateway"] {
        Sandbox::new()
            .run(&format!("import --jaeger {url} {HOUR} {flags}"))
            .says(0, &["stored 500 spans"]);
    }
}

#[test]
fn jaeger_on_cassandra_gives_every_trace_though_it_counts_spans() {
    let starts = |id: i64| (0..5 + id % 9).map(move |n| (T0_MS + id * 5000 + n) * 1000);
    let url = stub(move |request, _| {
        if request.uri.path() == "/api/services" {
            return (200, json!({"data": ["gateway"]}).to_string());
        }
        let [start, end, limit] =
            ["start", "end", "limit"].map(|key| parameters(request)[key].parse::<i64>().unwrap());
        let rows = (1..=600)
            .rev()
            .flat_map(|id| starts(id).filter(|at| (start + 1..end).contains(at)).map(move |_| id));
        let trace = |id: i64| {
            let spans = (1..).zip(starts(id)).map(|(n, at)| json!({"traceID": format!("{id:x}"), "spanID": format!("{n:x}"), "startTime": at, "processID": "p"}));
            json!({"spans": Vec::from_iter(spans), "processes": {"p": {"serviceName": "gateway"}}})
        };
        let ids = BTreeSet::from_iter(rows.take(3 * limit as usize));
        (200, json!({"data": Vec::from_iter(ids.into_iter().map(trace))}).to_string())
    });
    let sandbox = Sandbox::new();
    sandbox.run(&format!("import --jaeger {url} {HOUR}")).ok();
    assert_eq!(sandbox.count("spans"), (1..=600).flat_map(starts).count());
}

/// The answer of a Prometheus with a sample every ten minutes from the tests' start on, for 30 hours.
fn samples(request: &Parts, name: &str) -> Value {
    let query = parameters(request);
    let end_ms = (query["time"].parse::<f64>().unwrap() * 1e3).round() as i64;
    let range_ms: i64 =
        query["query"].rsplit_once('[').unwrap().1.trim_end_matches("ms]").parse().unwrap();
    let times = (0..180)
        .map(|n| T0_MS + n * 600_000)
        .filter(|ms| (end_ms - range_ms + 1..=end_ms).contains(ms));
    let values = Vec::from_iter(times.map(|ms| json!([ms / 1000, "1"])));
    json!({"data": {"result": [{"metric": {"__name__": name, "UUID": "GPU-a"}, "values": values}]}})
}

#[test]
fn a_prometheus_that_takes_no_regex_on_names_is_asked_name_by_name() {
    const NAMES: [&str; 3] = ["DCGM_FI_DEV_GPU_UTIL_RATIO", "DCGM_FI_DEV_GPU_TEMP", "up"];
    for lists_names in [true, false] {
        let url = stub(move |request, _| {
            let Some(query) = parameters(request).remove("query") else {
                return if lists_names {
                    (200, json!({"data": NAMES}).to_string())
                } else {
                    not_found()
                };
            };
            match query.split_once('[').unwrap().0 {
                name if name.contains("=~") => (400, "no regex on __name__".into()),
                name if NAMES.contains(&name) => (200, samples(request, name).to_string()),
                _ => (200, json!({"data": {"result": []}}).to_string()),
            }
        });
        let sandbox = Sandbox::new();
        sandbox.run(&format!("import --prometheus {url} {HOUR}")).ok();
        assert_eq!(
            sandbox.sql("select sum(util_pct), sum(temp_c) from gpu_samples"),
            ["600.0,6.0"]
        );
    }
}

#[test]
fn a_partial_or_empty_answer_of_prometheus_is_no_success() {
    for (key, value) in [("warnings", json!(["a store is away"])), ("isPartial", json!(true))] {
        let url = stub(move |request, _| {
            let mut answer = samples(request, "DCGM_FI_DEV_GPU_TEMP");
            answer[key] = value.clone();
            (200, answer.to_string())
        });
        let import =
            |window: &str| Sandbox::new().run(&format!("import --prometheus {url} {window}"));
        import("--since 2026-03-10T09:00:00Z --until 2026-03-10T11:00:00Z").says(
            1,
            &["10:00:00Z to 2026-03-10T11:00:00Z may be partial", "stored 12 GPU samples"],
        );
    }
    let url = stub(|_, _| (200, json!({"data": {"result": []}}).to_string()));
    Sandbox::new()
        .run(&format!("import --prometheus {url} {HOUR}"))
        .says(1, &["has no series of a GPU"]);
}

#[test]
fn a_long_import_shows_progress_and_goes_on_where_it_stopped() {
    let (is_mended, asked) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicUsize::new(0)));
    let (mended, counter) = (is_mended.clone(), asked.clone());
    let url = stub(move |request, _| {
        match counter.fetch_add(1, SeqCst) % 100 < 26 || mended.load(SeqCst) {
            true => (200, samples(request, "DCGM_FI_DEV_GPU_TEMP").to_string()),
            false => (401, "the token has expired".into()),
        }
    });
    let sandbox = Sandbox::new();
    let import = |flags: &str| {
        asked.store(0, SeqCst);
        let window = "--since 2026-03-10T09:00:00Z --until 2026-03-11T15:00:00Z";
        (sandbox.run(&format!("import --prometheus {url} {window} {flags}")), asked.load(SeqCst))
    };
    import("").0.says(
        1,
        &[
            "24 of 30 hours",
            "from 2026-03-11T11:00:00Z on, was not fetched",
            "skips what is stored",
        ],
    );
    is_mended.store(true, SeqCst);
    assert_eq!(import("-H 'X-Scope-OrgID: other'").1, 30);
    let (run, requests) = import("");
    run.says(0, &["an earlier run stored 26 of 30 hours", "stored 24 GPU samples"]);
    assert_eq!((requests, sandbox.count("gpu_samples")), (4, 180));
    assert_eq!(import("").1, 30, "a finished import leaves nothing to resume");

    for forget in ["--restart", "purge"] {
        is_mended.store(false, SeqCst);
        assert_eq!(import("").0.code, 1);
        is_mended.store(true, SeqCst);
        if forget == "purge" {
            sandbox.run("purge --since 2026-03-10 --until 2026-03-11").ok();
        }
        assert_eq!(import(forget.trim_start_matches("purge")).1, 30, "{forget}");
    }
}

#[test]
fn a_large_file_that_a_failed_import_stored_is_not_read_again_unless_it_changed() {
    let (sandbox, padding) = (Sandbox::new(), " ".repeat(5 << 20));
    sandbox.write("large", span(1, 1, 0, "verify", 0, 5).request() + &padding);
    sandbox.run("import large small").says(1, &["large: stored 1 span", "small: No such file"]);
    sandbox.run("import large small").says(1, &["large: an earlier run stored it"]);
    sandbox.write("large", lines(&[2, 3].map(|id| span(id, 1, 0, "verify", 0, 5))) + &padding);
    sandbox.write("small", span(4, 1, 0, "verify", 0, 5).request());
    sandbox.run("import large small").ok();
    assert_eq!(sandbox.count("spans"), 4);
}

#[test]
fn following_prometheus_gets_samples_that_reach_it_minutes_late_and_each_once() {
    let is_late = Arc::new(AtomicBool::new(true));
    let late = is_late.clone();
    let url = stub(move |request, _| match late.load(SeqCst) {
        true => (200, json!({"data": {"result": []}}).to_string()),
        false => (200, samples(request, "DCGM_FI_DEV_GPU_TEMP").to_string()),
    });
    let (mut follower, (sender, given)) =
        (Follower::new(Server::new(&url, &[], drop).unwrap()), std::sync::mpsc::channel());
    for minute in 0..10 {
        is_late.store(minute < 5, SeqCst);
        let store = |rows: gpublame_telemetry::Batch| {
            sender.send(rows.len()).map_err(|error| error.to_string())
        };
        follower.fetch((T0_MS + minute * 60_000 + 1) * 1_000_000, store).unwrap();
    }
    assert_eq!(given.try_iter().sum::<usize>(), 1);
}
