//! The GPUs' series from Prometheus, or from anything that has its query API.
//!
//! A range selector in an instant query gives the samples as they were scraped. A range query would
//! give them resampled, repeated across gaps, and capped at 11,000 a series.

use gpublame_telemetry::time::{MILLISECOND, SECOND, Time, Window};
use serde::Deserialize;

use super::server::{Refused, parse, side_by_side};
use super::{Fetch, Server, Stop, paging};
use crate::gpu::metric_names;
use crate::gpu::prometheus_json::Answer;
use crate::json::List;

/// The statuses with which a server says that a query would read too much.
const TOO_MUCH: [u16; 2] = [413, 422];

#[derive(Deserialize)]
struct Reply<T> {
    data: T,
    /// Thanos and remote reads warn when a part of their data is out of reach.
    #[serde(default)]
    warnings: List<String>,
    /// A cluster of VictoriaMetrics says the same with this flag.
    #[serde(default, rename = "isPartial")]
    is_partial: bool,
}

#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Prometheus {
    /// The server takes no regex on a metric's name, as Google's and Azure's do not.
    asks_by_name: bool,
}

impl Prometheus {
    pub fn fetch<E>(&mut self, fetch: &mut Fetch<E>, window: Window) -> Result<(), Stop<E>> {
        let mut selectors = self.selectors(fetch.server, window);
        let mut pending = vec![window];
        while let Some(stretch) = pending.pop() {
            let refused = match query(fetch.server, &selectors, stretch) {
                Ok(bodies) => {
                    read(fetch, &bodies, stretch)?;
                    continue;
                }
                Err(refused) => refused,
            };
            match paging::halves(stretch, SECOND).filter(|_| refused.has_status(&TOO_MUCH)) {
                Some([early, late]) => pending.extend([late, early]),
                None if !self.asks_by_name && refused.has_status(&[400, 422, 501]) => {
                    self.asks_by_name = true;
                    selectors = self.selectors(fetch.server, window);
                    pending = vec![Window { since: stretch.since, ..window }];
                }
                None => return Err(refused.message.into()),
            }
        }
        Ok(())
    }

    /// The selectors that together match every metric that is stored.
    fn selectors(self, server: &Server, window: Window) -> Vec<String> {
        let all = || Vec::from_iter(metric_names::in_prometheus().map(String::from));
        if !self.asks_by_name {
            let stems = all().join("|").replace("_SECONDS_TOTAL", "_SECONDS(_TOTAL)?");
            return vec![format!("{{__name__=~\"({stems})(_total)?\"}}")];
        }
        // The list of names only saves requests, so a server need not have it.
        let range = [("start", seconds(window.since)), ("end", seconds(window.until))];
        let listed = server.get("/api/v1/label/__name__/values", &range).ok();
        let listed = listed.and_then(|body| parse::<Reply<Vec<String>>>(&body).ok());
        let mut names = listed.map(|reply| reply.data).unwrap_or_default();
        names.retain(|name| {
            metric_names::in_prometheus().any(|known| metric_names::is_spelling(name, known))
        });
        if names.is_empty() { all() } else { names }
    }
}

fn seconds(ns: i64) -> String {
    format!("{}.{:03}", ns / SECOND, ns % SECOND / MILLISECOND)
}

fn query(server: &Server, selectors: &[String], stretch: Window) -> Result<Vec<Vec<u8>>, Refused> {
    // Prometheus 3 leaves out the start of a range and Prometheus 2 does not, so it is a little
    // longer than the stretch. A sample that comes twice counts once.
    let range_ms = (stretch.until - 1) / MILLISECOND - stretch.since / MILLISECOND + 1;
    let get = |selector: &String| {
        let query =
            [("query", format!("{selector}[{range_ms}ms]")), ("time", seconds(stretch.until - 1))];
        server.get("/api/v1/query", &query)
    };
    side_by_side(selectors, get).into_iter().collect()
}

fn read<E>(fetch: &mut Fetch<E>, bodies: &[Vec<u8>], stretch: Window) -> Result<(), Stop<E>> {
    let mut all = Answer::default();
    for body in bodies {
        let reply: Reply<Answer> = parse(body)?;
        let flagged = reply.is_partial.then(|| "isPartial".to_owned());
        if let Some(warning) = reply.warnings.0.into_iter().next().or(flagged) {
            let (since, until) = (Time(stretch.since), Time(stretch.until));
            fetch.note_gap(format!(
                "it warns that its answer for {since:.0} to {until:.0} may be partial: {warning}"
            ));
        }
        all.append(reply.data);
    }
    all.read(&mut fetch.rows).map_err(|error| format!("its answer cannot be read: {error}"))?;
    fetch.hand_over()
}
