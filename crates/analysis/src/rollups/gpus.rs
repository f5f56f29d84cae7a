//! An hour of GPU samples, aggregated by GPU and bucket of time.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_telemetry::Field;
use gpublame_telemetry::throttle::{BUSY_UTIL, Reason};
use gpublame_telemetry::time::{MINUTE, Window};
use gpublame_trace::Name;
use polars::prelude::*;
use serde::{Deserialize, Serialize};

use crate::columns::aggregate;
use crate::frame::Packed;
use crate::tables::{SampleRow, larger, sample_rows, samples, throttle_columns};
use crate::{Result, Session};

#[derive(Serialize, Deserialize)]
pub struct GpuRollups {
    pub buckets: Packed,
    pub events: BTreeMap<Name, GpuEvents>,
}

/// What is no number, and so is kept as it is.
#[derive(Default, Serialize, Deserialize)]
pub struct GpuEvents {
    pub pods: BTreeSet<Name>,
    pub rejected_values: usize,
    /// The XID field of the first sample, and then each code that differs from the one before it.
    pub xids: Vec<Option<f64>>,
}

/// The mean of a column of samples, over some buckets.
pub fn mean_of(name: &str) -> Expr {
    let count = col(format!("{name}_count")).sum().cast(DataType::Float64);
    when(count.clone().gt(lit(0.0)))
        .then(col(format!("{name}_sum")).sum() / count)
        .otherwise(lit(NULL))
}

/// The percentage of the time for which a reason held, over some buckets.
pub fn throttled_pct(reason: Reason) -> Expr {
    let [bit, counter] = throttle_columns(reason).map(|name| mean_of(&name));
    larger(bit, counter) * lit(100.0)
}

impl Session<'_> {
    /// The buckets are `step_ns` long, which must divide the hour. Those of a whole hour's minutes are cached.
    pub(crate) fn gpu_rollups(&self, hour: i64, step_ns: i64) -> Result<GpuRollups> {
        let key = (step_ns == MINUTE && self.cache.is_whole(hour))
            .then(|| self.cache.samples_key(hour, "gpus"));
        if let Some(cached) = key.as_ref().and_then(|key| self.cache.cached(key)) {
            return Ok(cached);
        }
        let (fleet, window) =
            (self.cache.fleet(hour)?, Window::hour(hour).intersect(self.query.window));
        let rows = sample_rows(&fleet, window);
        let bucket = |row: &SampleRow| (row.gpu_number, row.time_ns().div_euclid(step_ns));
        let buckets = aggregate(
            rows.chunk_by(|a, b| bucket(a) == bucket(b)),
            |rows, wanted| samples(rows, Some(wanted)),
            &["gpu"],
            figures(),
        )?;

        let events = fleet.gpus.iter().map(|(name, series)| {
            let rows = series.between(window);
            let holds =
                series.holds().filter(|(own, _)| own.start < rows.end && own.end > rows.start);
            let codes = rows.clone().map(|row| series.get(row, Field::Xid));
            let mut xids = Vec::from_iter(
                codes
                    .enumerate()
                    .filter(|(row, code)| *row == 0 || code.is_some())
                    .map(|(_, code)| code),
            );
            xids.dedup();
            (
                name.clone(),
                GpuEvents {
                    pods: holds.flat_map(|(_, pods)| pods.iter().cloned()).collect(),
                    rejected_values: series.rejected(),
                    xids,
                },
            )
        });
        let rollups = GpuRollups { buckets: Packed(buckets), events: events.collect() };
        key.filter(|_| !fleet.gpus.is_empty()).inspect(|key| self.cache.put(key, &rollups));
        Ok(rollups)
    }
}

fn figures() -> Vec<Expr> {
    let time = col("time").cast(DataType::Int64);
    let mut figures = vec![
        len().alias("samples"),
        time.clone().min().alias("first"),
        time.max().alias("last"),
        (col("vram_used_mib") * lit(100.0) / col("vram_total_mib")).max().alias("vram_pct"),
        when(col("util_pct").gt_eq(lit(100.0 * BUSY_UTIL)))
            .then(col("sm_clock_mhz"))
            .otherwise(lit(NULL))
            .min()
            .alias("busy_clock_mhz"),
    ];
    figures.extend(
        ["util_pct", "vram_used_mib", "vram_total_mib", "temp_c", "allocator_fragmented_mib"]
            .map(|name| col(name).max()),
    );
    for name in Reason::ALL
        .into_iter()
        .flat_map(throttle_columns)
        .chain(["util_pct", "power_w"].map(String::from))
    {
        figures.extend([
            col(&name).sum().alias(format!("{name}_sum")),
            col(&name).count().alias(format!("{name}_count")),
        ]);
    }
    figures
}
