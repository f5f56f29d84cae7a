//! What marks a model: how it is used, and what goes with its being slow.

use std::collections::BTreeMap;

use gpublame_telemetry::stats::mean;
use polars::prelude::DataFrame;
use serde::Serialize;

use super::ModelCharts;
use crate::Result;
use crate::frame::{reals, texts};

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

/// How evenly a model is used.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Pattern {
    pub peaky: bool,
    pub mean_calls_a_second: f64,
    pub peak_calls_a_second: f64,
}

impl Pattern {
    pub(super) fn of(model: &ModelCharts, step_s: i64) -> Option<Pattern> {
        let mean = mean(model.calls_a_second.iter().map(|rate| f64::from(rate.unwrap_or(0.0))))?;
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
            mean_calls_a_second: (mean * 100.0).round() / 100.0,
            peak_calls_a_second: (peak * 100.0).round() / 100.0,
        })
    }
}

#[derive(Default, Clone, Copy)]
struct Sums {
    /// The sum and the count, within the budget and breaching.
    sides: [(f64, f64); 2],
    /// The running means of the column and of the duration, and the sums of their deviations' products.
    means: [f64; 2],
    products: [f64; 3],
}

/// Each model's sums by GPU. Kinds of card differ in everything at once, which is no correlation.
#[derive(Default)]
pub struct Comparer(BTreeMap<(String, String), [Sums; COMPARED.len()]>);

impl Comparer {
    pub fn add(&mut self, calls: &DataFrame) -> Result<()> {
        let columns =
            COMPARED.iter().map(|(name, ..)| reals(calls, name)).collect::<Result<Vec<_>>>()?;
        let (durations, breaches) = (reals(calls, "duration_ms")?, reals(calls, "breach")?);
        let mut rows: BTreeMap<_, Vec<usize>> = BTreeMap::new();
        texts(calls, "model")?
            .zip(texts(calls, "gpu")?)
            .enumerate()
            .for_each(|(row, key)| rows.entry(key).or_default().push(row));
        for ((model, gpu), rows) in rows {
            let all = self
                .0
                .entry((model.unwrap_or_default().into(), gpu.unwrap_or_default().into()))
                .or_default();
            for (sums, column) in all.iter_mut().zip(&columns) {
                for (row, x) in rows.iter().filter_map(|&row| Some((row, column[row]?))) {
                    let (y, side) = (
                        durations[row].unwrap_or(0.0).max(1e-3).ln(),
                        &mut sums.sides[usize::from(breaches[row] == Some(1.0))],
                    );
                    *side = (side.0 + x, side.1 + 1.0);
                    let (count, before) =
                        (sums.sides[0].1 + sums.sides[1].1, [x - sums.means[0], y - sums.means[1]]);
                    sums.means = [0, 1].map(|at| sums.means[at] + before[at] / count);
                    let products = [
                        before[0] * (x - sums.means[0]),
                        before[0] * (y - sums.means[1]),
                        before[1] * (y - sums.means[1]),
                    ];
                    sums.products = [0, 1, 2].map(|at| sums.products[at] + products[at]);
                }
            }
        }
        Ok(())
    }

    pub fn of(&self, model: &str) -> Vec<Comparison> {
        let compare = |(at, (column, title, unit)): (usize, _)| {
            let sum = |part: &dyn Fn(&Sums) -> f64| {
                self.0
                    .iter()
                    .filter(|(key, _)| key.0 == model)
                    .map(|(_, all)| part(&all[at]))
                    .sum::<f64>()
            };
            let counts = [0, 1].map(|side| sum(&|sums| sums.sides[side].1));
            let [within_budget, breaching] = [0, 1].map(|side| {
                (counts[side] > 0.0)
                    .then(|| (10.0 * sum(&|sums| sums.sides[side].0) / counts[side]).round() / 10.0)
            });
            let [xx, xy, yy] = [0, 1, 2].map(|at| sum(&|sums| sums.products[at]));
            let correlation = (counts[0] + counts[1] >= LEAST_CALLS && xx * yy > 1e-9)
                .then(|| (100.0 * xy / (xx * yy).sqrt()).round() / 100.0);
            Comparison { column, title, unit, within_budget, breaching, correlation }
        };
        COMPARED.into_iter().enumerate().map(compare).collect()
    }
}
