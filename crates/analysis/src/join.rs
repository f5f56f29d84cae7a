//! The join of intervals to GPU samples, on which every cause that lies in a GPU rests.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_attribution::blame::Causes;
use gpublame_attribution::context::HourContext;
use gpublame_attribution::gpu::{GpuUsage, Interval, Joined, Reading, SampleStats};
use gpublame_attribution::thresholds::{ACTIVE_UTIL, BUSY_UTIL, EQUALLY_BUSY, UNTOUCHED_UTIL};
use gpublame_attribution::traces::Trace;
use gpublame_telemetry::throttle::{self, Reason};
use gpublame_telemetry::time::{MINUTE, SECOND, Window};
use gpublame_telemetry::{Field, Values};
use gpublame_trace::Name;
use polars::prelude::*;

use crate::Result;
use crate::columns::Columns;
use crate::frame::records;

/// Intervals are joined a few at a time, which touch about this many minutes together.
const MAX_MINUTES: usize = 4096;

/// A clock is a card's best at this quantile, which leaves out the moments in which it had just woken.
const BEST_QUANTILE: f64 = 0.97;
/// Traced calls have nearly filled a sample's second from this share.
const FILLED: f64 = 0.8;

/// A window, and about how many of each GPU's samples in it are used.
type Thinning = Option<(Window, usize)>;

/// Joins all that the blame of some of an hour's traces needs, and then judges and replays the hour.
pub fn causes<'a>(context: &'a HourContext<'a>, traces: &[&Trace]) -> Result<Causes<'a>> {
    let joined = join(&context.gpus, Causes::intervals(context, traces), None)?;
    Ok(Causes::of(context, traces, joined))
}

/// The statistics of each interval that has samples.
pub fn join(gpus: &GpuUsage, intervals: Vec<Interval>, thinning: Thinning) -> Result<Joined> {
    let mut intervals = Vec::from_iter(BTreeSet::from_iter(intervals));
    intervals.retain(|interval| !gpus.readings(&interval.gpu).is_empty_in(interval.window));
    let mut rest = &intervals[..];
    let mut all = Joined::default();
    while !rest.is_empty() {
        let touched = rest.iter().scan(0, |sum, interval| {
            Some(std::mem::replace(sum, *sum + minutes(interval).count()))
        });
        let some = rest
            .split_off(..touched.take_while(|&before| before < MAX_MINUTES).count())
            .unwrap_or_default();
        let mut frame = statistics(joined(gpus, some, thinning)?)?.collect()?;
        let indexes = frame.drop_in_place("interval")?;
        let found = indexes.i64()?.into_no_null_iter().map(|at| some[at as usize].clone());
        all.0.extend(found.zip(records::<SampleStats>(frame.lazy())?));
    }
    Ok(all)
}

/// The minutes that an interval touches.
fn minutes(interval: &Interval) -> impl Iterator<Item = (&Name, i64)> {
    let Window { since, until } = interval.window;
    (since.div_euclid(MINUTE)..=(until - 1).div_euclid(MINUTE))
        .map(|minute| (&interval.gpu, minute))
}

/// Each interval with each of its samples, in the order of time. The join's key is a GPU and a minute.
fn joined(gpus: &GpuUsage, intervals: &[Interval], thinning: Thinning) -> Result<LazyFrame> {
    let keys = Vec::from_iter(BTreeSet::from_iter(intervals.iter().flat_map(minutes)));
    let parts = intervals
        .iter()
        .enumerate()
        .flat_map(|(id, interval)| minutes(interval).map(move |key| (id, interval.window, key)));
    let parts = Vec::from_iter(parts);
    let intervals = Columns::of(&parts)
        .count("key", |(.., key)| keys.partition_point(|other| other < key))
        .count("interval", |(id, ..)| *id)
        .integer("since", |(_, window, _)| window.since)
        .integer("until", |(_, window, _)| window.until);

    let mut by_gpu = BTreeMap::<&Name, Vec<Window>>::new();
    for &(gpu, minute) in &keys {
        by_gpu
            .entry(gpu)
            .or_default()
            .push(Window { since: minute * MINUTE, until: (minute + 1) * MINUTE });
    }
    let readings = by_gpu.into_iter().flat_map(|(gpu, minutes)| {
        let all = gpus.readings(gpu);
        let own = match thinning {
            Some((window, most)) => all.spread(window, most),
            None => minutes.into_iter().flat_map(|minute| all.between(minute)).collect(),
        };
        let keys = &keys;
        own.into_iter().filter_map(move |reading| {
            let key = keys.binary_search(&(gpu, reading.time_ns.div_euclid(MINUTE))).ok()?;
            Some(Sample { key, traced: gpus.traced_share(gpu, &reading), reading })
        })
    });
    let join =
        JoinArgs { maintain_order: MaintainOrderJoin::Left, ..JoinArgs::new(JoinType::Inner) };
    let joined = samples(&Vec::from_iter(readings))?.lazy().join(
        intervals.build()?.lazy(),
        [col("key")],
        [col("key")],
        join,
    );
    Ok(joined.filter(col("time").gt_eq(col("since")).and(col("time").lt(col("until")))))
}

struct Sample {
    key: usize,
    reading: Reading,
    /// The share of its second in which a traced call was on the GPU.
    traced: f64,
}

fn samples(rows: &[Sample]) -> Result<DataFrame> {
    // A small model never makes a GPU very busy, so then any samples with some work count as busy.
    let level = |util: f64| usize::from(util >= ACTIVE_UTIL) + usize::from(util >= BUSY_UTIL);
    let mut columns = Columns::of(rows)
        .count("key", |s| s.key)
        .integer("time", |s| s.reading.time_ns)
        .count("level", |s| level(s.reading.busy().unwrap_or(1.0)))
        .real("util", |s| s.reading.busy())
        .real("traced", |s| s.reading.busy().map(|_| s.traced))
        .real("vram_share", |s| s.reading.fullness())
        .real("vram_time_s", |s| {
            s.reading.get(Field::VramUsed).map(|_| (s.reading.time_ns / SECOND) as f64)
        })
        .real("clocks_set", |s| s.reading.has_reason(throttle::APPLICATION_CLOCKS).map(f64::from))
        .real("brake", |s| s.reading.has_reason(throttle::POWER_BRAKE).map(f64::from));
    for field in Field::ALL {
        columns = columns.real(field.column(), |s| s.reading.get(field));
    }
    for reason in Reason::ALL {
        let [bit, counter] = crate::tables::throttle_columns(reason);
        columns = columns
            .real(&bit, |s| s.reading.has_reason(reason.bits()).map(f64::from))
            .real(&counter, |s| s.reading.counter_share(reason));
    }
    columns.build()
}

/// A row for each interval, with the fields of [`SampleStats`].
fn statistics(joined: LazyFrame) -> Result<LazyFrame> {
    let (field, of_interval) =
        (|field: Field| col(field.column()), |figure: Expr| figure.over([col("interval")]));
    let busy = |value: Expr| value.filter(col("is_busy"));
    let ratio = |part: Expr, whole: Expr| {
        when(whole.clone().gt(lit(0.0))).then(part / whole).otherwise(lit(NULL))
    };
    let throttled = |reason| {
        let [bit, counter] = crate::tables::throttle_columns(reason).map(col);
        // A counter adds up all the time, and an idle GPU is not throttled.
        let counter = ratio(counter.mean(), col("is_busy").mean());
        crate::tables::larger(
            busy(bit).mean(),
            when(counter.clone().gt(lit(1.0))).then(lit(1.0)).otherwise(counter),
        )
    };
    let peak_power = field(Field::Power).filter(col("is_peak"));
    let quantile =
        |own: Field, share: f64| busy(field(own)).quantile(lit(share), QuantileMethod::Linear);
    let with_calls = col("traced").gt_eq(lit(FILLED));
    let without_calls = col("traced").eq(lit(0.0));
    let figures = [
        len().alias("samples"),
        col("util").mean(),
        col("traced").mean().alias("traced_share"),
        ratio(col("util").sum(), col("traced").sum()).alias("util_per_traced"),
        ratio((col("util") * col("traced")).sum(), (col("traced") * col("traced")).sum())
            .alias("util_during_calls"),
        col("traced").sum().alias("traced_samples"),
        with_calls.clone().sum().alias("samples_with_calls"),
        without_calls.clone().sum().alias("samples_without_calls"),
        col("util").filter(with_calls).mean().alias("util_with_calls"),
        col("util").filter(without_calls).mean().alias("util_without_calls"),
        quantile(Field::SmClock, 0.75).alias("high_clock_mhz"),
        quantile(Field::SmClock, BEST_QUANTILE).alias("best_clock_mhz"),
        quantile(Field::Power, 0.9).alias("top_power_w"),
        busy(field(Field::PowerLimit)).max().alias("top_power_limit_w"),
        busy(field(Field::SmClock)).median().alias("clock_mhz"),
        busy(field(Field::MaxSmClock)).median().alias("max_clock_mhz"),
        busy(field(Field::Temp)).median(),
        busy(field(Field::SlowdownTemp)).median(),
        busy(field(Field::Power)).median(),
        busy(field(Field::PowerLimit)).median(),
        (lit(1.0) / busy(lit(1.0) / field(Field::SmClock)).mean()).alias("effective_clock_mhz"),
        col("util").gt(lit(UNTOUCHED_UTIL)).sum().alias("used_samples"),
        col("util").max().alias("peak_util"),
        when(peak_power.clone().count().gt(lit(1)))
            .then(peak_power.median())
            .otherwise(lit(NULL))
            .alias("peak_power_w"),
        throttled(Reason::Thermal).alias("thermal_share"),
        throttled(Reason::Power).alias("power_share"),
        busy(col("clocks_set")).mean().alias("clocks_set_share"),
        busy(col("brake")).mean().alias("brake_share"),
        field(Field::SmClock).min().alias("lowest_clock_mhz"),
        col("vram_share").median(),
        field(Field::VramUsed).median(),
        col("vram_time_s").median(),
        field(Field::SmClock).max().alias("any_clock_mhz"),
        field(Field::ThrottleReasons).max().alias("any_reasons"),
    ];
    let (level, peak) = (of_interval(col("level").max())?, of_interval(col("util").max())?);
    Ok(joined
        .with_columns([
            col("level").eq(level).and(col("level").gt(lit(0))).alias("is_busy"),
            col("util")
                .gt_eq(peak * lit(1.0 - EQUALLY_BUSY))
                .and(col("level").gt(lit(0)))
                .alias("is_peak"),
        ])
        .group_by(["interval"])
        .agg(figures))
}
