//! Traces from Grafana Tempo: a search for their ids, and then each by its id.

use std::time::Duration;

use gpublame_telemetry::TraceId;
use gpublame_telemetry::time::{SECOND, Time, Window};
use serde::Deserialize;

use super::paging::{LIMIT, Page, Pager};
use super::server::{parse, side_by_side};
use super::{Fetch, Seen, Server, Stop};
use crate::document;
use crate::json::List;

/// Tempo 3 moves the end of a search back to 30 s ago, in silence. The rest allows for whole seconds.
const CUT_OFF_NS: i64 = 32 * SECOND;
/// The most traces that are held before they are read.
const TRACES_AT_A_TIME: usize = 32;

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

pub(super) struct Tempo {
    /// When the import began. Nothing later is asked for.
    began_ns: i64,
    /// The largest limit that the server takes, once it has refused one.
    max_limit: Option<usize>,
    pager: Pager,
    seen: Seen<TraceId>,
}

impl Tempo {
    pub fn new(began_ns: i64) -> Tempo {
        Tempo { began_ns, max_limit: None, pager: Pager::default(), seen: Seen::default() }
    }

    /// The time until a search finds the stretch's last traces.
    pub fn wait(&self, stretch: Window) -> Duration {
        let ready_ns = stretch.until.min(self.began_ns) + CUT_OFF_NS;
        Duration::from_nanos((ready_ns - Time::now().0).max(0) as u64)
    }

    pub fn fetch<E>(&mut self, fetch: &mut Fetch<E>, window: Window) -> Result<(), Stop<E>> {
        if window.since >= self.began_ns {
            return Ok(());
        }
        std::thread::sleep(self.wait(window));
        let window = Window { until: window.until.min(self.began_ns), ..window };
        let tests = fetch.services.iter().map(|name| {
            format!("resource.service.name={}", serde_json::Value::from(name.as_str()))
        });
        let traceql = format!("{{{}}}", Vec::from_iter(tests).join(" || "));
        self.seen.begin_stretch();
        let crowded = self.pager.search(window, SECOND, |stretch, limit| {
            let mut ids = search(fetch.server, &traceql, stretch, limit, &mut self.max_limit)?;
            let is_full = ids.len() >= limit.min(self.max_limit.unwrap_or(limit));
            let page = Page { traces: ids.iter().copied().collect(), is_full };
            ids.retain(|&id| self.seen.is_new(id));
            ids.chunks(TRACES_AT_A_TIME).try_for_each(|ids| fetch_traces(fetch, ids)).map(|()| page)
        })?;
        for moment in crowded {
            // Tempo refuses a limit that is too high, so a round number below the limit is no sign of a cap.
            let takes_more = moment.traces >= LIMIT || self.max_limit.is_some();
            if moment.is_certain || !takes_more {
                fetch.note_gap(moment.to_string());
            }
        }
        Ok(())
    }
}

/// The traces that overlap a stretch. A limit that the server refuses is lowered to `max_limit`.
fn search(
    server: &Server,
    traceql: &str,
    stretch: Window,
    limit: usize,
    max_limit: &mut Option<usize>,
) -> Result<Vec<TraceId>, String> {
    loop {
        let limit = limit.min(max_limit.unwrap_or(limit));
        let query = [
            ("q", traceql.into()),
            ("start", (stretch.since / SECOND).to_string()),
            ("end", (stretch.until / SECOND).to_string()),
            ("limit", limit.to_string()),
        ];
        match server.get("/api/search", &query) {
            Err(refused)
                if refused.has_status(&[400]) && refused.message.contains("limit") && limit > 1 =>
            {
                // The refusal reads "limit 200 exceeds max limit 50".
                let stated = refused.message.rsplit_once("max limit ").and_then(|(_, rest)| {
                    rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
                });
                *max_limit =
                    Some(stated.filter(|most| (1..limit).contains(most)).unwrap_or(limit / 2));
            }
            answer => {
                return Ok(parse::<Search>(&answer?)?
                    .traces
                    .0
                    .iter()
                    .map(|trace| trace.id)
                    .collect());
            }
        }
    }
}

/// Fetches traces side by side. One that is too large, hidden or expired costs only itself.
fn fetch_traces<E>(fetch: &mut Fetch<E>, ids: &[TraceId]) -> Result<(), Stop<E>> {
    let server = fetch.server;
    let answers = side_by_side(ids, |id| server.get(&format!("/api/traces/{id}"), &[]));
    let is_down = ids.len() == TRACES_AT_A_TIME
        && answers
            .iter()
            .all(|answer| answer.as_ref().is_err_and(|refused| refused.has_status(&[500])));
    let mut stopped = None;
    for (id, answer) in ids.iter().zip(answers) {
        let before = fetch.rows.tally.spans;
        let read = match answer {
            Ok(trace) => document::read(&trace, &mut fetch.rows).map_err(|error| error.to_string()),
            Err(refused) => {
                let is_general =
                    refused.status.is_none() || refused.has_status(&[401, 429, 502, 503]);
                if is_down || is_general {
                    stopped = Some(refused.message);
                    continue;
                }
                Err(refused.message)
            }
        };
        match read {
            Err(cause) => fetch.note_gap(format!("trace {id} is missing: {cause}")),
            Ok(()) if fetch.rows.tally.spans == before => {
                fetch.note_gap(format!("trace {id} is missing: it came with no span"));
            }
            Ok(()) => fetch.hand_over()?,
        }
    }
    stopped.map_or(Ok(()), |cause| Err(Stop::Server(cause)))
}
