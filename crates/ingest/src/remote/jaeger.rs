//! Traces from Jaeger's query service, through the API of its UI.

use std::collections::HashSet;

use gpublame_telemetry::time::{MILLISECOND, Window};
use serde::Deserialize;

use super::server::parse;
use super::{Fetch, Stop, paging};
use crate::json::List;
use crate::traces::jaeger::Trace;

#[derive(Deserialize)]
struct Answer<T> {
    data: Option<Vec<T>>,
    #[serde(default)]
    errors: List<serde_json::Value>,
}

pub(super) fn fetch<E>(
    fetch: &mut Fetch<E>,
    window: Window,
    services: &[String],
) -> Result<(), Stop<E>> {
    let mut services = services.to_vec();
    if services.is_empty() {
        let listed = fetch.server.get("/api/services", &[]).map_err(String::from)?;
        services = parse::<Answer<String>>(&listed)?.data.unwrap_or_default();
        // Jaeger traces its own queries, ours among them.
        services.retain(|name| {
            !["jaeger", "jaeger-query", "jaeger-all-in-one"].contains(&name.as_str())
        });
    }
    // A trace is found once for each of its services.
    let mut seen = HashSet::new();
    for service in services {
        paging::search(window, MILLISECOND, |stretch, limit| {
            // Stores differ on whether the ends belong to the range, so it is a microsecond wider.
            let query = [
                ("service", service.clone()),
                ("start", (stretch.since / 1000 - 1).to_string()),
                ("end", (stretch.until / 1000).to_string()),
                ("limit", limit.to_string()),
            ];
            let answer: Answer<Trace> =
                parse(&fetch.server.get("/api/traces", &query).map_err(String::from)?)?;
            if let Some(error) = answer.errors.0.first() {
                return Err(Stop::Server(format!("it reports an error: {error}")));
            }
            let traces = answer.data.unwrap_or_default();
            let found = traces.len();
            for trace in traces
                .into_iter()
                .filter(|trace| trace.id.is_empty() || seen.insert(trace.id.clone()))
            {
                trace.read(&mut fetch.rows);
            }
            fetch.hand_over().map(|()| found)
        })?;
    }
    Ok(())
}
