//! Everything that a report draws over time, aggregated with polars an hour at a time.
//!
//! Buckets divide the hour, so none straddles two. A bucket keeps its peak wherever the peak is
//! what matters: the highest temperature and memory, the lowest clock under load.

use std::collections::BTreeMap;

use gpublame_store::Table;
use gpublame_telemetry::throttle;
use gpublame_telemetry::time::{MINUTE, SECOND, Time, Window};
use polars::prelude::*;
use serde::Serialize;

use super::tables;
use super::traits::{Comparer, Comparison, Pattern};
use crate::blame::Scene;
use crate::frame::{reals, texts};
use crate::survey::Overview;
use crate::{Result, Survey};

const STEPS_S: [i64; 13] = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600];
/// The step is the shortest that gives at most this many buckets, with this many traces in each.
const MOST_BUCKETS: i64 = 300;
const TRACES_A_BUCKET: i64 = 8;
/// At one bucket an hour, a chart shows at most the last 400 days of a window.
const MAX_BUCKETS: i64 = 400 * 24;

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
    pub latency: Percentiles,
    pub models: BTreeMap<String, ModelCharts>,
    pub gpus: BTreeMap<String, GpuCharts>,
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
    /// The share of samples with a thermal bit.
    pub throttled_pct: Line,
}

pub struct Builder<'a> {
    survey: &'a Survey<'a>,
    charts: Charts,
    comparer: Comparer,
}

/// Adds to each call the last sample of its GPU before it ended, if there is a recent one.
pub fn with_samples(scene: &Scene, calls: DataFrame) -> Result<LazyFrame> {
    let window = Window::hour(scene.number).intersect(scene.query.window).widened(5 * MINUTE);
    let mut samples = tables::samples(&Default::default(), window)?.0;
    for fleet in scene.watch.fleets() {
        samples.vstack_mut(&tables::samples(fleet, window)?.0)?;
    }
    join(calls, samples)
}

fn join(calls: DataFrame, samples: DataFrame) -> Result<LazyFrame> {
    let fields =
        ["util_pct", "vram_used_mib", "temp_c", "power_w", "sm_clock_mhz", "throttle_reasons"];
    let columns: Vec<Expr> =
        [col("gpu"), col("time").alias("sample_time")].into_iter().chain(fields.map(col)).collect();
    let options = AsOfOptions {
        tolerance_str: Some("1m".into()),
        left_by: Some(vec!["gpu".into()]),
        right_by: Some(vec!["gpu".into()]),
        allow_eq: true,
        ..Default::default()
    };
    let calls = calls.lazy().sort(["end", "trace_id"], Default::default());
    let samples = samples.lazy().select(columns).sort(["sample_time"], Default::default());
    Ok(calls.join(
        samples,
        [col("end")],
        [col("sample_time")],
        JoinArgs::new(JoinType::AsOf(Box::new(options))),
    ))
}

const PERCENTILES: [(&str, f64); 4] = [("p50", 0.5), ("p95", 0.95), ("p99", 0.99), ("max", 1.0)];

fn percentiles() -> [Expr; 4] {
    PERCENTILES.map(|(name, share)| {
        col("duration_ms").quantile(lit(share), QuantileMethod::Linear).alias(name)
    })
}

impl Percentiles {
    fn line(&mut self, name: &str) -> &mut Line {
        match name {
            "p50" => &mut self.p50_ms,
            "p95" => &mut self.p95_ms,
            "p99" => &mut self.p99_ms,
            _ => &mut self.max_ms,
        }
    }
}

impl<'a> Builder<'a> {
    pub fn new(survey: &'a Survey<'a>, Overview { roots, outline, scope }: &Overview) -> Self {
        let start = scope.since.max(scope.data_from).unwrap_or_default().0;
        let end = scope
            .until
            .min(scope.data_through.map(|last| Time(last.0 + 1)))
            .unwrap_or_default()
            .0
            .max(start);
        let roots = outline.roots.iter().filter(|(root, _)| roots.operations.contains(root));
        let traces = roots.map(|(_, counts)| (counts.traces + counts.rootless) as i64).sum::<i64>();
        let most = (traces / TRACES_A_BUCKET).clamp(20, MOST_BUCKETS);
        let step_s = STEPS_S
            .into_iter()
            .find(|step| (end - start) / (step * SECOND) <= most)
            .unwrap_or(3600);
        let step = step_s * SECOND;
        let first = (start / step).max(end / step - MAX_BUCKETS);
        let buckets = ((end + step - 1) / step - first) as usize;
        Builder {
            survey,
            charts: Charts { start: Time(first * step), step_s, buckets, ..Default::default() },
            comparer: Comparer::default(),
        }
    }

    /// Groups by a name, if any, and by the bucket of a time.
    fn by_bucket(
        &self,
        rows: LazyFrame,
        name: Expr,
        time: &str,
        figures: Vec<Expr>,
    ) -> Result<DataFrame> {
        let bucket = (col(time).cast(DataType::Int64) - lit(self.charts.start.0))
            .floor_div(lit(self.charts.step_s * SECOND));
        Ok(rows
            .with_columns([name.alias("name"), bucket.alias("bucket")])
            .group_by(["name", "bucket"])
            .agg(figures)
            .collect()?)
    }

    /// Writes a column into the line that `line` picks for each row's name.
    fn draw(
        &mut self,
        frame: &DataFrame,
        column: &str,
        line: impl for<'c> Fn(&'c mut Charts, &str) -> &'c mut Line,
    ) -> Result<()> {
        let buckets = self.charts.buckets;
        for ((name, bucket), value) in texts(frame, "name")?
            .zip(frame.column("bucket")?.i64()?.iter())
            .zip(reals(frame, column)?)
        {
            let line = line(&mut self.charts, name.unwrap_or_default());
            line.resize(buckets, None);
            if let Some(point) =
                bucket.and_then(|bucket| line.get_mut(usize::try_from(bucket).ok()?))
            {
                *point = value.map(|value| ((value * 100.0).round() / 100.0) as f32);
            }
        }
        Ok(())
    }

    pub fn add(&mut self, scene: &Scene) -> Result<()> {
        let counts = [len().alias("all"), col("breach").sum().alias("breaches")];
        let verifications = tables::verifications(scene)?.0.lazy();
        let frame = self.by_bucket(
            verifications,
            lit(""),
            "start",
            counts.into_iter().chain(percentiles()).collect(),
        )?;
        self.draw(&frame, "all", |charts, _| &mut charts.verifications)?;
        self.draw(&frame, "breaches", |charts, _| &mut charts.breaches)?;

        let calls = tables::calls(scene)?.0;
        let rate = (col("weight").sum() / lit(self.charts.step_s as f64)).alias("rate");
        let figures = [rate, col("wait_ms").mean(), col("work_ms").mean()]
            .into_iter()
            .chain(percentiles())
            .collect();
        let by_model =
            self.by_bucket(calls.clone().lazy(), col("model"), "trace_start", figures)?;
        fn model<'c>(charts: &'c mut Charts, name: &str) -> &'c mut ModelCharts {
            charts.models.entry(name.into()).or_default()
        }
        self.draw(&by_model, "rate", |charts, name| &mut model(charts, name).calls_a_second)?;
        self.draw(&by_model, "wait_ms", |charts, name| &mut model(charts, name).wait_ms)?;
        self.draw(&by_model, "work_ms", |charts, name| &mut model(charts, name).work_ms)?;
        if let Some(peaks) = self.busiest_minutes(
            calls.clone().lazy(),
            "model",
            "trace_start",
            col("weight").sum() / lit(60.0),
        )? {
            self.draw(&peaks, "peak", |charts, name| &mut model(charts, name).peak_calls_a_second)?;
        }
        for (percentile, _) in PERCENTILES {
            self.draw(&frame, percentile, |charts, _| charts.latency.line(percentile))?;
            self.draw(&by_model, percentile, |charts, name| {
                model(charts, name).latency.line(percentile)
            })?;
        }
        self.comparer.add(&with_samples(scene, calls)?.filter(col("in_verification")).collect()?)
    }

    /// The highest figure of any minute in each bucket, where buckets are longer.
    fn busiest_minutes(
        &self,
        rows: LazyFrame,
        name: &str,
        time: &str,
        figure: Expr,
    ) -> Result<Option<DataFrame>> {
        let minute =
            (col(time).cast(DataType::Int64).floor_div(lit(MINUTE)) * lit(MINUTE)).alias("minute");
        let minutes =
            || rows.with_column(minute).group_by([name, "minute"]).agg([figure.alias("peak")]);
        (self.charts.step_s > 60)
            .then(|| self.by_bucket(minutes(), col(name), "minute", vec![col("peak").max()]))
            .transpose()
    }

    pub fn finish(mut self) -> Result<Charts> {
        for hour in self.survey.hours(Table::GpuSamples) {
            let samples =
                tables::samples(&self.survey.shelf.fleet(hour)?, self.survey.query.window)?
                    .0
                    .lazy();
            let is_hot = col("throttle_reasons").and(lit(i64::from(throttle::THERMAL))).gt(lit(0));
            let figures = vec![
                col("util_pct").mean(),
                (col("vram_used_mib") * lit(100.0) / col("vram_total_mib")).max(),
                col("temp_c").max(),
                col("allocator_fragmented_mib").max(),
                col("vram_total_mib").max(),
                col("sm_clock_mhz").filter(col("util_pct").gt_eq(lit(50.0))).min(),
                (is_hot.cast(DataType::Float64).mean() * lit(100.0)).alias("hot"),
            ];
            let peaks =
                self.busiest_minutes(samples.clone(), "gpu", "time", col("util_pct").mean())?;
            let fragmented = col("allocator_fragmented_mib") * lit(100.0) / col("vram_total_mib");
            let frame = self
                .by_bucket(samples, col("gpu"), "time", figures)?
                .lazy()
                .with_column(fragmented)
                .collect()?;
            fn gpu<'c>(charts: &'c mut Charts, name: &str) -> &'c mut GpuCharts {
                charts.gpus.entry(name.into()).or_default()
            }
            peaks.iter().try_for_each(|peaks| {
                self.draw(peaks, "peak", |charts, name| &mut gpu(charts, name).util_peak_pct)
            })?;
            self.draw(&frame, "allocator_fragmented_mib", |charts, name| {
                &mut gpu(charts, name).fragmented_max_pct
            })?;
            self.draw(&frame, "util_pct", |charts, name| &mut gpu(charts, name).util_mean_pct)?;
            self.draw(&frame, "vram_used_mib", |charts, name| &mut gpu(charts, name).vram_max_pct)?;
            self.draw(&frame, "temp_c", |charts, name| &mut gpu(charts, name).temp_max_c)?;
            self.draw(&frame, "sm_clock_mhz", |charts, name| {
                &mut gpu(charts, name).busy_clock_min_mhz
            })?;
            self.draw(&frame, "hot", |charts, name| &mut gpu(charts, name).throttled_pct)?;
        }
        for (name, model) in &mut self.charts.models {
            model.comparisons = self.comparer.of(name);
            model.pattern = Pattern::of(model, self.charts.step_s);
        }
        Ok(self.charts)
    }
}
