//! `import --tempo`, against a stub built from Tempo's API documentation and source.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::json;

use crate::support::*;
use crate::trace_stores::{HOUR, parameters};

/// 45 traces, a minute apart. It wants a tenant, and cuts a search short at 10 in silence.
fn tempo() -> String {
    stub(|request, _| {
        if request.headers.get("x-scope-orgid").is_none_or(|tenant| tenant != "kyc") {
            return (401, "no org id".into());
        }
        if let Some(id) = request.uri.path().strip_prefix("/api/traces/") {
            let id = i64::from_str_radix(id, 16).unwrap();
            return (
                200,
                span(id, 1, 0, "verify", id * 60_000, 900)
                    .request()
                    .replace("resourceSpans", "batches"),
            );
        }
        let query: HashMap<_, _> = request
            .uri
            .query()
            .unwrap()
            .split('&')
            .filter_map(|pair| pair.split_once('='))
            .collect();
        let [start, end] =
            ["start", "end"].map(|key| query[key].parse::<i64>().unwrap() - T0_MS / 1000);
        let found = (1..=45).filter(|id| (start..=end).contains(&(id * 60))).take(10);
        (200, json!({"traces": found.map(|id| json!({"traceID": format!("{id:x}")})).collect::<Vec<_>>()}).to_string())
    })
}

#[test]
fn every_trace_comes_in_spite_of_the_servers_limit() {
    let (sandbox, url) = (Sandbox::new(), tempo());
    let import = format!("import --tempo {url} --since 2026-03-10 --until 2026-03-11");
    sandbox.run(&import).says(1, &["401", "--header"]);
    sandbox.run(&format!("{import} -H 'X-Scope-OrgID: kyc'")).says(0, &["stored 45 spans"]);
}

#[test]
fn a_password_in_the_address_reaches_no_message() {
    let url = tempo().replace("//", "//me:hunter2@");
    let run = Sandbox::new().run(&format!("import --tempo {url} {HOUR}"));
    assert!(run.code == 1 && !run.err.contains("hunter2"), "{run:?}");
}

fn now_s() -> i64 {
    jiff::Timestamp::now().as_second() - T0_MS / 1000
}

/// A Tempo whose traces begin at these seconds and last for two. A search gives all that overlap it,
/// ends 30 s ago at the latest, and is refused above `max_limit`. `refusal` may refuse a trace by its id.
fn tempo_with(
    starts: Vec<i64>,
    max_limit: i64,
    refusal: impl Fn(i64) -> Option<u16> + Clone + Send + Sync + 'static,
) -> String {
    stub(move |request, _| {
        if let Some(id) = request.uri.path().strip_prefix("/api/traces/") {
            let id = i64::from_str_radix(id, 16).unwrap();
            let trace = span(id, 1, 0, "verify", starts[id as usize - 1] * 1000, 2000).request();
            return refusal(id).map_or((200, trace), |status| (status, "refused".into()));
        }
        let [start, end, limit] =
            ["start", "end", "limit"].map(|key| parameters(request)[key].parse::<i64>().unwrap());
        if limit > max_limit {
            return (400, format!("limit {limit} exceeds max limit {max_limit}"));
        }
        let range = start - T0_MS / 1000 - 2..=(end - T0_MS / 1000).min(now_s() - 30);
        let found =
            (1..).zip(&starts).filter(|(_, start)| range.contains(start)).take(limit as usize);
        let found = found.map(|(id, _)| json!({"traceID": format!("{id:x}")}));
        (200, json!({"traces": Vec::from_iter(found)}).to_string())
    })
}

fn import(url: String) -> Run {
    Sandbox::new().run(&format!("import --tempo {url} {HOUR}"))
}

#[test]
fn a_trace_that_is_refused_is_named_and_costs_only_itself() {
    let refusal = |id| [(3, 422), (40, 404)].into_iter().find(|own| own.0 == id).map(|own| own.1);
    let missing = [3, 40].map(|id| format!("trace {id:032x} is missing"));
    import(tempo_with((0..50).collect(), 1000, refusal))
        .says(1, &[&missing[0], &missing[1], "stored 48 spans; could not fetch 2 parts"]);
}

#[test]
fn a_busy_second_is_whole_below_the_servers_limit_and_reported_at_it() {
    let starts = |busy: usize| [vec![100; busy], vec![2000]].concat();
    import(tempo_with(vec![100; 240], 1000, |_| None)).says(0, &["stored 240 spans"]);
    import(tempo_with(starts(250), 300, |_| None)).says(0, &["stored 251 spans"]);
    import(tempo_with(starts(60), 45, |_| None)).says(1, &["at most 45 traces", "stored 46 spans"]);
}

#[test]
fn the_traces_of_the_last_half_minute_are_waited_for() {
    let start = now_s() - 29;
    let url = tempo_with(vec![start], 1000, |_| None);
    let until = jiff::Timestamp::from_second(T0_MS / 1000 + start + 1).unwrap();
    Sandbox::new()
        .run(&format!("import --tempo {url} --since -5m --until {until}"))
        .says(0, &["stored 1 span"]);
}

#[test]
fn traces_are_fetched_side_by_side() {
    // The first trace is refused as busy until another has been asked for.
    let others = Arc::new(AtomicUsize::new(0));
    let refusal =
        move |id| (others.fetch_add(usize::from(id > 1), SeqCst) == 0 && id == 1).then_some(503);
    import(tempo_with(vec![10, 20], 1000, refusal)).says(0, &["stored 2 spans"]);
}
