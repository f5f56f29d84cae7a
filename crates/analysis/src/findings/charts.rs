//! Everything that a report draws over time, as lazy queries over each hour's tables.
//!
//! Buckets divide the hour, so none straddles two. A bucket keeps its peak wherever the peak is
//! what matters: the highest temperature and memory, the lowest clock under load.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use bytes::Bytes;
use gpublame_store::Table;
use gpublame_telemetry::throttle::Reason;
use gpublame_telemetry::time::{DAY, MINUTE, SECOND, Time, Window};
use polars::prelude::*;
use serde::Serialize;

use super::correlations::{self, Comparison, Pattern};
use super::examples;
use super::grid::{Drawn, Grid};
use crate::frame::{from_parquet, stacked};
use crate::rollups::{mean_of, throttled_pct};
use crate::tables::Derived;
use crate::{Result, Scope, Session};

/// The step is the shortest that gives at most this many buckets, with this many traces in each.
const MOST_BUCKETS: i64 = 300;
const TRACES_A_BUCKET: i64 = 8;
/// So long a time without a verification is taken to be one without data.
const GAP_S: i64 = 2 * 3600;

/// A value for each bucket, or None where there is no data.
pub type Line = Vec<Option<f32>>;

/// The lines of a window.
#[derive(Debug, Default, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Charts {
    /// The first bucket's start.
    pub start: Time,
    pub step_s: i64,
    pub buckets: usize,
    pub verifications: Line,
    pub breaches: Line,
    pub failed: Line,
    pub latency: Percentiles,
    pub models: BTreeMap<String, ModelCharts>,
    pub gpus: BTreeMap<String, GpuCharts>,
}

impl Charts {
    /// For each bucket, whether it lies outside every long stretch without a verification.
    pub fn has_data(&self) -> Vec<bool> {
        let runs = self.verifications.chunk_by(|a, b| a.is_some() == b.is_some());
        let each = |run: &[Option<f32>]| {
            let is_gap = run[0].is_none() && run.len() as i64 * self.step_s >= GAP_S;
            std::iter::repeat_n(!is_gap, run.len())
        };
        runs.flat_map(each).collect()
    }
}

/// Percentiles of a duration.
#[derive(Debug, Default, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Percentiles {
    pub p50_ms: Line,
    pub p95_ms: Line,
    pub p99_ms: Line,
    pub max_ms: Line,
}

/// A model's lines. Wait and work are means.
#[derive(Debug, Default, Clone, Serialize)]
#[allow(missing_docs)]
pub struct ModelCharts {
    pub calls_a_second: Line,
    /// The same in the busiest minute of each bucket. It is empty where a bucket is no longer than that.
    pub peak_calls_a_second: Line,
    pub pattern: Option<Pattern>,
    pub latency: Percentiles,
    pub wait_ms: Line,
    pub work_ms: Line,
    pub comparisons: Vec<Comparison>,
}

/// A GPU's lines.
#[derive(Debug, Default, Clone, Serialize)]
#[allow(missing_docs)]
pub struct GpuCharts {
    pub util_mean_pct: Line,
    /// As [`ModelCharts::peak_calls_a_second`].
    pub util_peak_pct: Line,
    pub fragmented_max_pct: Line,
    pub vram_max_pct: Line,
    pub temp_max_c: Line,
    pub busy_clock_min_mhz: Line,
    /// The share of the time in which it was throttled for heat.
    pub throttled_pct: Line,
    /// The same for its power limit.
    pub power_capped_pct: Line,
}

const PERCENTILES: [Drawn<Percentiles>; 4] = [
    ("p50", |own| &mut own.p50_ms),
    ("p95", |own| &mut own.p95_ms),
    ("p99", |own| &mut own.p99_ms),
    ("max", |own| &mut own.max_ms),
];
const TRAFFIC: [Drawn<Charts>; 3] = [
    ("all", |own| &mut own.verifications),
    ("breach", |own| &mut own.breaches),
    ("failed", |own| &mut own.failed),
];
const MODELS: [Drawn<ModelCharts>; 4] = [
    ("rate", |own| &mut own.calls_a_second),
    ("wait_ms", |own| &mut own.wait_ms),
    ("work_ms", |own| &mut own.work_ms),
    ("peak", |own| &mut own.peak_calls_a_second),
];
const GPUS: [Drawn<GpuCharts>; 8] = [
    ("util", |own| &mut own.util_mean_pct),
    ("peak", |own| &mut own.util_peak_pct),
    ("fragmented", |own| &mut own.fragmented_max_pct),
    ("vram_pct", |own| &mut own.vram_max_pct),
    ("temp_c", |own| &mut own.temp_max_c),
    ("busy_clock_mhz", |own| &mut own.busy_clock_min_mhz),
    ("throttled", |own| &mut own.throttled_pct),
    ("capped", |own| &mut own.power_capped_pct),
];

fn percentiles() -> Vec<Expr> {
    let at =
        |name, share| col("duration_ms").quantile(lit(share), QuantileMethod::Linear).alias(name);
    vec![at("p50", 0.5), at("p95", 0.95), at("p99", 0.99), col("duration_ms").max().alias("max")]
}

impl Grid {
    fn verifications(self, rows: LazyFrame) -> LazyFrame {
        rows.group_by([self.bucket("start")]).agg(
            [vec![len().alias("all"), col("breach").sum(), col("failed").sum()], percentiles()]
                .concat(),
        )
    }

    /// Calls are first gathered by minute where buckets are longer, which gives each bucket's busiest minute.
    fn models(self, calls: LazyFrame) -> LazyFrame {
        let rate = |length_ns: i64| col("weight").sum() / lit(length_ns as f64 / SECOND as f64);
        let (keys, calls) = (
            [col("name"), col("bucket")],
            calls.with_columns([col("model").alias("name"), self.bucket("trace_start")]),
        );
        let figures = [
            vec![rate(self.step_ns).alias("rate"), col("wait_ms").mean(), col("work_ms").mean()],
            percentiles(),
        ]
        .concat();
        let buckets = calls.clone().group_by(keys.clone()).agg(figures);
        if self.step_ns <= MINUTE {
            return buckets;
        }
        let minute = col("trace_start").cast(DataType::Int64).floor_div(lit(MINUTE));
        let minutes = calls
            .group_by([col("name"), minute])
            .agg([col("bucket").first(), rate(MINUTE).alias("peak")]);
        buckets.join(
            minutes.group_by(keys.clone()).agg([col("peak").max()]),
            keys.clone(),
            keys,
            JoinType::Inner.into(),
        )
    }

    fn gpus(self, rollups: LazyFrame) -> LazyFrame {
        let mut figures = vec![
            mean_of("util_pct").alias("util"),
            (col("allocator_fragmented_mib").max() * lit(100.0) / col("vram_total_mib").max())
                .alias("fragmented"),
            col("vram_pct").max(),
            col("temp_c").max(),
            col("busy_clock_mhz").min(),
            throttled_pct(Reason::Thermal).alias("throttled"),
            throttled_pct(Reason::Power).alias("capped"),
        ];
        figures.extend((self.step_ns > MINUTE).then(|| {
            (col("util_pct_sum") / col("util_pct_count").cast(DataType::Float64))
                .max()
                .alias("peak")
        }));
        rollups.group_by([col("gpu").alias("name"), self.bucket("first")]).agg(figures)
    }
}

impl Session<'_> {
    /// The grid covers the hours of the window that have verifications, or failing any, all its data.
    fn grid(&self, scope: &Scope) -> Result<Grid> {
        let overview = self.overview()?;
        let mut window = Window {
            since: scope.since.max(scope.data_from).unwrap_or_default().0,
            until: scope
                .until
                .min(scope.data_through.map(|last| Time(last.0 + 1)))
                .unwrap_or_default()
                .0,
        };
        let mut busy = Vec::new();
        for hour in self.hours(Table::Spans).into_iter().filter(|h| window.hours().contains(h)) {
            if overview.verifications_in(&*self.cache.summary(hour)?) > 0 {
                busy.push(Window::hour(hour));
            }
        }
        if let Some((first, last)) = busy.first().zip(busy.last()) {
            // Some time with no verification is drawn too, since it may be an outage.
            let busy = Window { since: first.since, until: last.until };
            window = window.intersect(busy.widened(busy.length().max(DAY)));
        }
        let verifications = overview.verifications_in(&overview.summary) as i64;
        Ok(Grid::over(window, (verifications / TRACES_A_BUCKET).min(MOST_BUCKETS)))
    }

    /// The lines, and the verifications of the hour that has most, from which typical ones can be chosen.
    pub(super) fn charts(&self, scope: &Scope) -> Result<(Charts, DataFrame)> {
        let grid = self.grid(scope)?;
        let charts = Charts {
            start: Time(grid.start_ns),
            step_s: grid.step_ns / SECOND,
            buckets: grid.buckets,
            ..Default::default()
        };
        let so_far = Mutex::new((charts, Vec::new(), (0, i64::MIN, Bytes::new())));
        let mut tables = vec![Derived::Verifications, Derived::Calls, Derived::Moments];
        if self.query.cache && self.is_short_of_memory() {
            // An incident's page may need this one, and then has no room to work the hour out again.
            tables.push(Derived::StageTimes);
        }
        self.keep_rollups(&tables, |hour, table, file| {
            let read = |columns| from_parquet(file.clone(), columns).map(DataFrame::lazy);
            let frame = match table {
                Derived::Verifications => {
                    grid.verifications(read(Some(&["start", "duration_ms", "breach", "failed"]))?)
                }
                Derived::Calls => grid.models(read(Some(&[
                    "trace_start",
                    "model",
                    "duration_ms",
                    "wait_ms",
                    "work_ms",
                    "weight",
                ]))?),
                Derived::Moments => read(None)?,
                _ => return Ok(()),
            };
            let frame = frame.collect()?;
            let (charts, moments, busiest) =
                &mut *so_far.lock().unwrap_or_else(PoisonError::into_inner);
            match table {
                Derived::Verifications => {
                    let count = frame.column("all")?.as_materialized_series().sum::<u64>()?;
                    if (count, hour) > (busiest.0, busiest.1) {
                        *busiest = (count, hour, file);
                    }
                    grid.draw(&frame, &TRAFFIC, charts, |charts, _| charts)?;
                    grid.draw(&frame, &PERCENTILES, charts, |charts, _| &mut charts.latency)
                }
                Derived::Calls => {
                    grid.draw(&frame, &MODELS, &mut charts.models, |models, name| {
                        models.entry(name.into()).or_default()
                    })?;
                    grid.draw(&frame, &PERCENTILES, &mut charts.models, |models, name| {
                        &mut models.entry(name.into()).or_default().latency
                    })
                }
                _ => {
                    moments.push((hour, frame));
                    Ok(())
                }
            }
        })?;
        let (mut charts, mut moments, (.., busiest)) =
            so_far.into_inner().unwrap_or_else(PoisonError::into_inner);
        moments.sort_by_key(|(hour, _)| *hour);
        let mut comparisons =
            correlations::comparisons(moments.into_iter().map(|(_, frame)| frame).collect())?;
        let has_data = charts.has_data();
        for (name, model) in &mut charts.models {
            model.comparisons = comparisons.remove(name).unwrap_or_else(Comparison::of_nothing);
            model.pattern = Pattern::of(model, &has_data, charts.step_s);
        }
        let rollups = stacked(
            self.all_gpu_rollups(grid.step_ns.min(MINUTE))?.into_iter().map(|hour| hour.buckets.0),
        )?;
        grid.draw(&grid.gpus(rollups).collect()?, &GPUS, &mut charts.gpus, |gpus, name| {
            gpus.entry(name.into()).or_default()
        })?;
        Ok((charts, from_parquet(busiest, Some(&examples::COLUMNS))?))
    }
}
