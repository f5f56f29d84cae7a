//! Traces from Grafana Tempo: a search for their ids, and then each by its id.

use std::collections::HashSet;

use gpublame_telemetry::TraceId;
use gpublame_telemetry::time::{SECOND, Window};
use reqwest::StatusCode;
use serde::Deserialize;

use super::server::parse;
use super::{Fetch, Stop, paging};
use crate::document;
use crate::json::List;

#[derive(Deserialize)]
struct Search {
    #[serde(default)]
    traces: List<Found>,
}

#[derive(Deserialize)]
struct Found {
    #[serde(rename = "traceID")]
    id: TraceId,
}

pub(super) fn fetch<E>(
    fetch: &mut Fetch<E>,
    window: Window,
    services: &[String],
) -> Result<(), Stop<E>> {
    let tests = services
        .iter()
        .map(|name| format!("resource.service.name={}", serde_json::Value::from(name.as_str())));
    let traceql = format!("{{{}}}", tests.collect::<Vec<_>>().join(" || "));
    let mut seen = HashSet::new();
    let mut most = usize::MAX;
    paging::search(window, SECOND, |stretch, limit| {
        let found = loop {
            let limit = limit.min(most);
            let query = [
                ("q", traceql.clone()),
                ("start", (stretch.since / SECOND).to_string()),
                ("end", (stretch.until / SECOND).to_string()),
                ("limit", limit.to_string()),
            ];
            match fetch.server.get("/api/search", &query) {
                // Tempo refuses a limit above its `max_result_limit`. A round one keeps a cut answer recognisable.
                Err(refused)
                    if refused.status == Some(StatusCode::BAD_REQUEST)
                        && refused.message.contains("limit")
                        && limit > 1 =>
                {
                    most = if limit >= 20 { limit / 20 * 10 } else { limit / 2 };
                }
                answer => break parse::<Search>(&answer.map_err(String::from)?)?.traces.0,
            }
        };
        for id in found.iter().map(|trace| trace.id).filter(|&id| seen.insert(id)) {
            let trace =
                fetch.server.get(&format!("/api/traces/{id}"), &[]).map_err(String::from)?;
            document::read(&trace, &mut fetch.rows)
                .map_err(|error| format!("trace {id} cannot be read: {error}"))?;
            fetch.hand_over()?;
        }
        Ok(found.len())
    })
}
