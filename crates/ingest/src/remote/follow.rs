//! Keeps up with a Prometheus that scrapes dcgm-exporter.

use std::collections::BTreeMap;

use gpublame_telemetry::time::{HOUR, MINUTE, Window};
use gpublame_telemetry::{Batch, GpuId};

use super::{Server, Source, import};
use crate::Options;

/// Follows a Prometheus, and gives each of its samples once.
#[derive(Debug)]
pub struct Follower {
    /// The server.
    pub server: Server,
    fetched_until: Option<i64>,
    newest: BTreeMap<GpuId, i64>,
}

impl Follower {
    /// One that begins a few minutes back.
    pub fn new(server: Server) -> Follower {
        Follower { server, fetched_until: None, newest: BTreeMap::new() }
    }

    /// Fetches what is new. What `store` refuses, or an outage hides, comes with the next call.
    pub fn fetch(
        &mut self,
        now: i64,
        store: impl Fn(Batch) -> Result<(), String>,
    ) -> Result<(), String> {
        /// A scrape is stamped when it begins and can be queried when it has ended.
        const OVERLAP_NS: i64 = MINUTE;
        const LONGEST_OUTAGE_NS: i64 = 6 * HOUR;
        let since = *self.fetched_until.get_or_insert(now - 4 * MINUTE) - OVERLAP_NS;
        let window = Window { since: since.max(now - LONGEST_OUTAGE_NS), until: now };
        self.newest.retain(|_, newest| *newest >= window.since - OVERLAP_NS);
        let mut sink = |mut rows: Batch| {
            rows.samples.retain(|sample| {
                self.newest.get(&sample.id).is_none_or(|&newest| sample.time_ns > newest)
            });
            rows.samples.sort_by_key(|sample| sample.time_ns);
            let times: Vec<_> =
                rows.samples.iter().map(|sample| (sample.id.clone(), sample.time_ns)).collect();
            store(rows).map(|()| self.newest.extend(times))
        };
        import(Source::Prometheus, &self.server, window, &[], &Options::default(), &mut sink)?
            .stopped
            .map_or(Ok(()), Err)?;
        self.fetched_until = Some(now);
        Ok(())
    }
}
