//! What marks a model: how it is used, and what goes with its being slow.

use std::collections::BTreeMap;

use gpublame_telemetry::stats::mean;
use polars::prelude::*;
use serde::{Deserialize, Serialize};

use super::ModelCharts;
use super::grid::shortened;
use crate::Result;
use crate::frame::{records, stacked};

/// A model is peaky from this ratio of its peak to its mean, beyond what chance gives.
const PEAKY: f64 = 2.0;
/// Fewer calls than this show no correlation.
const LEAST_CALLS: f64 = 30.0;

/// Columns, with their titles and units.
const COMPARED: [(&str, &str, &str); 7] = [
    ("wait_ms", "Wait", "ms"),
    ("work_ms", "Work", "ms"),
    ("util_pct", "GPU utilisation", "%"),
    ("vram_used_mib", "GPU memory in use", "MiB"),
    ("temp_c", "Temperature", "°C"),
    ("power_w", "Power", "W"),
    ("sm_clock_mhz", "Clock", "MHz"),
];

/// The mean of a column of the table `calls`, in verifications within the budget and in breaches.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Comparison {
    pub column: &'static str,
    pub title: &'static str,
    pub unit: &'static str,
    pub within_budget: Option<f64>,
    pub breaching: Option<f64>,
    /// Its correlation with the logarithm of a call's duration, within each GPU.
    pub correlation: Option<f64>,
}

impl Comparison {
    /// Those of a model that no verification calls.
    pub(super) fn of_nothing() -> Vec<Comparison> {
        COMPARED
            .map(|(column, title, unit)| Comparison {
                column,
                title,
                unit,
                within_budget: None,
                breaching: None,
                correlation: None,
            })
            .into()
    }
}

/// How evenly a model is used.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Pattern {
    pub peaky: bool,
    pub mean_calls_a_second: f64,
    pub peak_calls_a_second: f64,
}

impl Pattern {
    /// `has_data` says of each bucket whether it counts. A long time with no data is no lull.
    pub(super) fn of(model: &ModelCharts, has_data: &[bool], step_s: i64) -> Option<Pattern> {
        let rates = model.calls_a_second.iter().zip(has_data).filter(|(_, has_data)| **has_data);
        let mean = mean(rates.map(|(rate, _)| f64::from(rate.unwrap_or(0.0))))?;
        let peak = f64::from(
            model
                .peak_calls_a_second
                .iter()
                .chain(&model.calls_a_second)
                .flatten()
                .copied()
                .reduce(f32::max)?,
        );
        let by_chance = 3.0 * (mean / step_s.min(60) as f64).sqrt();
        Some(Pattern {
            peaky: peak - by_chance >= PEAKY * mean,
            mean_calls_a_second: shortened(mean),
            peak_calls_a_second: shortened(peak),
        })
    }
}

/// The columns of [`moments`] that are no sums.
pub const MOMENT_KEYS: [&str; 3] = ["model", "gpu", "breach"];

/// The sums from which means and correlations follow, for each compared column, model and GPU.
/// `x` is the column, and `y` is the logarithm of a call's duration.
pub fn moments(calls: DataFrame) -> Result<DataFrame> {
    let log_duration = (col("duration_ms") + lit(1e-3)).log(lit(std::f64::consts::E)).alias("y");
    let calls = calls.lazy().filter(col("in_verification")).with_column(log_duration);
    let sums = COMPARED.map(|(column, ..)| {
        let (x, y) = (col(column), when(col(column).is_null()).then(lit(NULL)).otherwise(col("y")));
        let terms = [
            ("x", x.clone()),
            ("y", y.clone()),
            ("xx", x.clone() * x.clone()),
            ("xy", x.clone() * y.clone()),
            ("yy", y.clone() * y),
        ];
        let count = x.count().cast(DataType::Float64).alias(format!("{column}_n"));
        [&terms.map(|(name, term)| term.sum().alias(format!("{column}_{name}")))[..], &[count]]
            .concat()
    });
    let names = COMPARED.map(|(column, ..)| col(column));
    let calls = calls.select([&["model", "gpu", "breach", "y"].map(col)[..], &names].concat());
    Ok(calls.group_by_stable(MOMENT_KEYS).agg(sums.concat()).collect()?)
}

/// Each model's comparisons, from its hours' [`moments`].
pub(super) fn comparisons(hours: Vec<DataFrame>) -> Result<BTreeMap<String, Vec<Comparison>>> {
    #[derive(Deserialize)]
    struct Row {
        model: String,
        within_budget: Option<f64>,
        breaching: Option<f64>,
        correlation: Option<f64>,
    }
    let (moments, mut all) = (stacked(hours)?, BTreeMap::<_, Vec<_>>::new());
    for (column, title, unit) in COMPARED {
        let (own, sum) =
            (|name: &str| col(format!("{column}_{name}")), |name: &str| col(name).sum());
        // Kinds of card differ in everything at once, which is no correlation. So deviations are from each GPU's own means.
        let deviations =
            |ab, a, b| (own(ab).sum() - own(a).sum() * own(b).sum() / own("n").sum()).alias(ab);
        let breaching =
            |name| own(name).filter(col("breach")).sum().alias(format!("breaching_{name}"));
        let sums = [
            own("n").sum().alias("n"),
            own("x").sum().alias("x"),
            own("xx").sum().alias("squares"),
            breaching("n"),
            breaching("x"),
        ];
        let figures = [
            &sums[..],
            &[deviations("xx", "x", "x"), deviations("xy", "x", "y"), deviations("yy", "y", "y")],
        ]
        .concat();
        let by_gpu = moments
            .clone()
            .group_by(["model", "gpu"])
            .agg(figures)
            .with_columns(["xx", "xy", "yy"].map(|name| col(name).fill_nan(lit(0.0))));
        // A column that never changes is left with nothing but rounding error.
        let varies = sum("n")
            .gt_eq(lit(LEAST_CALLS))
            .and(sum("xx").gt(sum("squares") * lit(1e-10)))
            .and(sum("yy").gt(lit(1e-6)));
        let round = |value: Expr, decimals| value.round(decimals, RoundMode::HalfAwayFromZero);
        let by_model = by_gpu.group_by(["model"]).agg([
            round((sum("x") - sum("breaching_x")) / (sum("n") - sum("breaching_n")), 1)
                .alias("within_budget"),
            round(sum("breaching_x") / sum("breaching_n"), 1).alias("breaching"),
            when(varies)
                .then(round(sum("xy") / (sum("xx") * sum("yy")).sqrt(), 2))
                .otherwise(lit(NULL))
                .alias("correlation"),
        ]);
        for Row { model, within_budget, breaching, correlation } in records(by_model)? {
            all.entry(model).or_default().push(Comparison {
                column,
                title,
                unit,
                within_budget,
                breaching,
                correlation,
            });
        }
    }
    Ok(all)
}
