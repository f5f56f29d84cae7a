//! Keeps up with a Prometheus that scrapes the GPUs' exporters.

use std::collections::BTreeMap;

use gpublame_telemetry::time::{HOUR, MINUTE, Window};
use gpublame_telemetry::{Batch, Field, GpuId, GpuSample, Values};

use super::prometheus::Prometheus;
use super::{Api, History, Server};
use crate::Options;

/// A scrape is stamped when it begins and can be queried when it has ended.
const OVERLAP_NS: i64 = MINUTE;
/// Remote write may deliver samples minutes late, so now and then this much is asked for again.
const SWEEP_NS: i64 = 10 * MINUTE;
const SWEEP_EVERY_NS: i64 = 2 * MINUTE;
const FIRST_NS: i64 = 5 * MINUTE;
const LONGEST_OUTAGE_NS: i64 = 6 * HOUR;

/// Follows a Prometheus, and gives each of its samples once, or again when it has gained readings.
#[derive(Debug)]
pub struct Follower {
    /// The server.
    pub server: Server,
    api: Prometheus,
    /// From where the first call asked to where the last good one did.
    fetched: Option<Window>,
    swept_ns: i64,
    /// The number of readings that each recent sample was given with.
    given: BTreeMap<(i64, GpuId), usize>,
}

fn readings(sample: &GpuSample) -> usize {
    Field::ALL.iter().filter(|&&field| sample.stated(field).is_some()).count()
}

impl Follower {
    /// One that begins a few minutes back.
    pub fn new(server: Server) -> Follower {
        Follower {
            server,
            api: Prometheus::default(),
            fetched: None,
            swept_ns: 0,
            given: BTreeMap::new(),
        }
    }

    /// Fetches what is new. What `store` refuses, or an outage hides, comes with the next call.
    pub fn fetch(
        &mut self,
        now: i64,
        store: impl Fn(Batch) -> Result<(), String>,
    ) -> Result<(), String> {
        let fetched =
            *self.fetched.get_or_insert(Window { since: now - FIRST_NS, until: now - FIRST_NS });
        let sweeps = now - self.swept_ns >= SWEEP_EVERY_NS;
        let since = fetched.until - if sweeps { SWEEP_NS } else { OVERLAP_NS };
        let earliest = fetched.since.max(now - LONGEST_OUTAGE_NS);
        let kept_since = earliest.max(fetched.until - SWEEP_NS) - OVERLAP_NS;
        self.given = self.given.split_off(&(kept_since, GpuId::default()));
        let mut sink = |mut rows: Batch| {
            let entry =
                |sample: &GpuSample| ((sample.time_ns, sample.id.clone()), readings(sample));
            rows.samples.retain(|sample| {
                let (key, count) = entry(sample);
                self.given.get(&key).is_none_or(|&given| count > given)
            });
            rows.samples.sort_by_key(|sample| sample.time_ns);
            let entries = Vec::from_iter(rows.samples.iter().map(entry));
            store(rows).map(|()| self.given.extend(entries))
        };
        let (server, options) = (&self.server, &Options::default());
        let mut history =
            History { server, services: &[], options, api: Api::Prometheus(self.api) };
        let outcome =
            history.fetch_all(Window { since: since.max(earliest), until: now }, &mut sink)?;
        outcome.stopped.map_or(Ok(()), Err)?;
        if let Api::Prometheus(api) = history.api {
            self.api = api;
        }
        self.fetched = Some(Window { until: now, ..fetched });
        self.swept_ns = if sweeps { now } else { self.swept_ns };
        Ok(())
    }
}
