//! Leaves out the rows of a request that would harm the store.

use std::collections::{BTreeSet, HashMap};

use gpublame_telemetry::time::{Time, Window, hour_of};
use gpublame_telemetry::{Batch, TraceId};

use super::Limits;
use crate::Tally;

/// The most different hours in one request, since each hour becomes a file of its own.
const MAX_HOURS: usize = 200;
const MAX_SPANS_A_TRACE: usize = 100_000;
/// Spans are counted by trace only in a batch of at least this many.
const LARGE_TRACE: usize = 100;

pub struct Sieve {
    near: Window,
    hours: BTreeSet<i64>,
    spans: HashMap<TraceId, usize>,
    pub tally: Tally,
}

impl Sieve {
    pub fn new(limits: &Limits) -> Sieve {
        let now = Time::now().0;
        let near = Window {
            since: now.saturating_sub(limits.age_ns),
            until: now.saturating_add(limits.ahead_ns),
        };
        Sieve { near, hours: BTreeSet::new(), spans: HashMap::new(), tally: Tally::default() }
    }

    fn objection(&mut self, time_ns: i64) -> Option<&'static str> {
        match hour_of(time_ns) {
            // A span with no time at all is kept, and flagged.
            _ if time_ns != 0 && !self.near.contains(time_ns) => Some("a time too far from now"),
            hour if self.hours.len() >= MAX_HOURS && !self.hours.contains(&hour) => {
                Some("a time beyond the 200 different hours of one request")
            }
            hour => {
                self.hours.insert(hour);
                None
            }
        }
    }

    pub fn sift(&mut self, mut rows: Batch) -> Batch {
        for run in rows
            .spans
            .chunk_by(|a, b| a.trace_id == b.trace_id)
            .filter(|run| run.len() >= LARGE_TRACE)
        {
            self.spans.entry(run[0].trace_id).or_default();
        }
        rows.spans.retain(|span| {
            let is_surplus = self.spans.get_mut(&span.trace_id).is_some_and(|seen| {
                *seen += 1;
                *seen > MAX_SPANS_A_TRACE
            });
            let reason = self
                .objection(span.start_ns)
                .or(is_surplus.then_some("100,000 others of its trace before it"));
            reason
                .inspect(|reason| *self.tally.rejected_spans.entry(reason).or_default() += 1)
                .is_none()
        });
        rows.samples.retain(|sample| {
            self.objection(sample.time_ns)
                .inspect(|reason| *self.tally.rejected_points.entry(reason).or_default() += 1)
                .is_none()
        });
        rows
    }
}
