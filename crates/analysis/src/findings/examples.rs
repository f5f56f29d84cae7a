//! Verifications that stand for others: the worst of an incident, and typical healthy ones.

use gpublame_telemetry::TraceId;
use gpublame_telemetry::time::Time;
use polars::prelude::*;
use serde::{Deserialize, Serialize};

use super::{Breach, Findings, Worst};
use crate::explain::waterfall_at;
use crate::frame::records;
use crate::{Result, Session, Waterfall};

/// The columns of the table `verifications` from which typical ones are chosen.
pub const COLUMNS: [&str; 6] =
    ["trace_id", "start", "duration_ms", "over_budget", "breach", "failed"];

/// A verification that succeeded within the budget, and took about the median time of those that did.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
#[non_exhaustive]
pub struct Typical {
    pub trace_id: TraceId,
    pub waterfall: Waterfall,
}

impl Session<'_> {
    /// One of some verifications, unless none of them was healthy.
    pub(super) fn typical(&self, verifications: LazyFrame) -> Result<Option<Typical>> {
        let healthy = verifications.filter(col("over_budget").or(col("failed")).not());
        Ok(self.of_median_duration(healthy, 1)?.pop())
    }

    /// Up to `count` of some verifications, healthy or not.
    pub(super) fn of_median_duration(
        &self,
        verifications: LazyFrame,
        count: usize,
    ) -> Result<Vec<Typical>> {
        #[derive(Deserialize)]
        struct Row {
            trace_id: TraceId,
            start: Time,
            duration_ms: f64,
        }
        let sorted =
            verifications.sort(["duration_ms", "trace_id"], Default::default()).collect()?;
        let middle = sorted.slice((sorted.height().saturating_sub(count) / 2) as i64, count);
        let mut found = Vec::new();
        for Row { trace_id, start, duration_ms } in records(middle.lazy())? {
            let waterfall = waterfall_at(&self.cache, trace_id, start, duration_ms)?;
            found.extend(waterfall.map(|waterfall| Typical { trace_id, waterfall }));
        }
        Ok(found)
    }

    /// The breach or failure with this trace id, with its waterfall.
    pub(super) fn worst(&self, findings: &Findings, id: TraceId) -> Result<Option<Worst>> {
        let mut all = findings.breach_list.iter().chain(&findings.failure_list);
        let Some(breach) = all.find(|breach| breach.trace_id == id) else { return Ok(None) };
        let waterfall = waterfall_at(&self.cache, id, breach.start, breach.duration_ms)?;
        Ok(waterfall.map(|waterfall| Worst { breach: Breach::clone(breach), waterfall }))
    }
}
