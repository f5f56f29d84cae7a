//! `import --tempo`, against a stub built from Tempo's API documentation.

use std::collections::HashMap;

use serde_json::json;

use crate::support::*;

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
    let run = Sandbox::new().run(&format!("import --tempo {url} --since -1h"));
    assert!(run.code == 1 && !run.err.contains("hunter2"), "{run:?}");
}
