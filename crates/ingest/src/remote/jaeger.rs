//! Traces from Jaeger's query service: through the API of its UI, or through API v3 where that is gone.

use std::collections::HashSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use gpublame_telemetry::time::{MILLISECOND, Time, Window};
use serde::Deserialize;

use super::paging::{Page, Pager};
use super::server::parse;
use super::{Fetch, Seen, Server, Stop};
use crate::json::List;
use crate::traces::jaeger::Trace;
use crate::{Rows, document};

/// On Cassandra a search reads three rows of an index for each trace of its limit, a row for each span
/// of the service. A span that was sent twice has two rows, so an answer counts as full well before that.
const SPANS_A_TRACE_WHEN_FULL: usize = 2;
/// On Elasticsearch an answer holds no more spans than this by default.
const MAX_SPANS: usize = 10_000;

#[derive(Deserialize)]
struct Answer<T> {
    #[serde(alias = "services")]
    data: Option<Vec<T>>,
    #[serde(default)]
    errors: List<serde_json::Value>,
}

#[derive(Clone, Copy)]
enum Version {
    Ui,
    V3,
}

#[derive(Default)]
pub(super) struct Jaeger {
    /// The API and the services, once the server has been asked for them.
    known: Option<(Version, Vec<String>)>,
    pager: Pager,
    /// The hashes of spans. A trace is found once for each of its services, and not always whole.
    seen: Seen<u64>,
}

/// Finds which API the server has, and the services to search.
fn discover(server: &Server, wanted: &[String]) -> Result<(Version, Vec<String>), String> {
    let mut first_cause = None;
    for (version, path) in [(Version::Ui, "/api/services"), (Version::V3, "/api/v3/services")] {
        // For a path that it does not know, the server may give the UI's page.
        let listed = match server.get(path, &[]) {
            Err(refused) if !refused.has_status(&[404]) => return Err(refused.into()),
            answer => answer.map_err(String::from).and_then(|body| parse::<Answer<String>>(&body)),
        };
        match listed {
            Ok(_) if !wanted.is_empty() => return Ok((version, wanted.to_vec())),
            Ok(answer) => {
                let mut services = answer.data.unwrap_or_default();
                // Jaeger traces its own queries, ours among them.
                let own = ["jaeger", "jaeger-query", "jaeger-all-in-one"];
                services.retain(|name| !own.contains(&name.as_str()));
                return Ok((version, services));
            }
            Err(cause) => first_cause = first_cause.or(Some(cause)),
        }
    }
    match first_cause {
        Some(cause) if wanted.is_empty() => {
            Err(format!("{cause}; /api/v3/services is not there either"))
        }
        _ => Ok((Version::Ui, wanted.to_vec())),
    }
}

impl Version {
    /// Reads the answer to one search into `rows`.
    fn search(
        self,
        server: &Server,
        service: &str,
        stretch: Window,
        limit: usize,
        rows: &mut Rows,
    ) -> Result<(), String> {
        // Stores differ on whether the ends belong to the range, so it is a microsecond wider.
        let (since, until) = (stretch.since - 1000, stretch.until);
        match self {
            Version::Ui => {
                let query = [
                    ("service", service.into()),
                    ("start", (since / 1000).to_string()),
                    ("end", (until / 1000).to_string()),
                    ("limit", limit.to_string()),
                ];
                let answer: Answer<Trace> = parse(&server.get("/api/traces", &query)?)?;
                if let Some(error) = answer.errors.0.first() {
                    return Err(format!("it reports an error: {error}"));
                }
                answer.data.into_iter().flatten().for_each(|trace| trace.read(rows));
                Ok(())
            }
            Version::V3 => {
                let query = [
                    ("query.service_name", service.into()),
                    ("query.start_time_min", Time(since).to_string()),
                    ("query.start_time_max", Time(until).to_string()),
                    ("query.num_traces", limit.to_string()),
                ];
                match server.get("/api/v3/traces", &query) {
                    // No match is a 404 with an error in JSON, which a missing route's is not.
                    Err(refused) if refused.has_status(&[404]) && refused.message.contains('{') => {
                        Ok(())
                    }
                    answer => document::read(&answer?, rows)
                        .map_err(|error| format!("its answer cannot be read: {error}")),
                }
            }
        }
    }
}

impl Jaeger {
    pub fn fetch<E>(&mut self, fetch: &mut Fetch<E>, window: Window) -> Result<(), Stop<E>> {
        let known = self.known.take().map_or_else(|| discover(fetch.server, fetch.services), Ok)?;
        let (version, services) = self.known.insert(known);
        self.seen.begin_stretch();
        for service in services.iter() {
            let crowded = self.pager.search(window, MILLISECOND, |stretch, limit| {
                let mut answer = Rows::new(fetch.rows.options);
                version.search(fetch.server, service, stretch, limit, &mut answer)?;
                let mut spans = answer.take().spans;
                let traces = HashSet::from_iter(spans.iter().map(|span| span.trace_id));
                let indexed = spans.iter().filter(|span| {
                    *span.service == **service && stretch.widened(1000).contains(span.start_ns)
                });
                let is_full = traces.len() >= limit
                    || indexed.count() >= SPANS_A_TRACE_WHEN_FULL * limit
                    || (spans.len() == MAX_SPANS && traces.len() > 1);
                spans.retain(|span| {
                    let key = (span.trace_id, span.span_id, span.start_ns, span.duration_ns);
                    let hasher = BuildHasherDefault::<DefaultHasher>::default();
                    self.seen.is_new(hasher.hash_one((key, &span.service)))
                });
                fetch.rows.adopt(spans);
                // A span that cannot be read has no id to count it by, so one answer's count stands for all.
                for (reason, count) in answer.tally.rejected_spans {
                    let known = fetch.rows.tally.rejected_spans.entry(reason).or_default();
                    *known = count.max(*known);
                }
                fetch.hand_over().map(|()| Page { traces, is_full })
            })?;
            crowded.iter().for_each(|moment| fetch.note_gap(moment.to_string()));
        }
        Ok(())
    }
}
