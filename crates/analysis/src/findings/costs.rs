//! From latency to money: how completion falls with latency, and the GPU time that a verification takes.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use gpublame_store::Table;
use gpublame_telemetry::time::ms;
use polars::prelude::*;
use serde::{Deserialize, Serialize};

use super::Incident;
use crate::columns::Columns;
use crate::frame::{from_parquet, records};

use crate::tables::Derived;
use crate::{Result, Session};

/// The edges between the bands of latency, in budgets.
const EDGES: [f64; 6] = [0.25, 0.5, 0.75, 1.0, 1.5, 2.0];
/// The band of those that failed within the budget.
const FAILURES: usize = EDGES.len() + 1;
/// An estimate needs so many known outcomes on each side.
const LEAST_KNOWN: usize = 20;
/// An interval is this many standard errors to each side, which holds 95%.
const ERRORS: f64 = 2.0;

/// The verifications of one band of latency whose outcome is known.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Completion {
    /// They took longer than the first, and up to the second.
    pub from_ms: f64,
    pub to_ms: Option<f64>,
    /// They failed within the budget.
    pub failures: bool,
    pub verifications: usize,
    pub completed: usize,
}

/// The GPU time of a model's calls in verifications, on one kind of card and for one value of `--by`.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct GpuCost {
    pub model: String,
    pub card: Option<String>,
    pub group: Option<String>,
    /// Calls that were on a GPU together share its time. It is weighted by sampling.
    pub gpu_seconds: f64,
    /// The same for each verification of the group, whether or not it called the model.
    pub gpu_seconds_each: f64,
    /// None for a card with no price.
    pub cost: Option<f64>,
    pub cost_a_thousand: Option<f64>,
}

/// What a window cost, in customers and in GPU time.
#[derive(Debug, Default, Clone, Serialize)]
pub struct Costs {
    /// It is empty unless the config names an outcome.
    pub completion: Vec<Completion>,
    /// The largest first.
    pub gpu_costs: Vec<GpuCost>,
    /// That of the costs, if the config names one.
    pub currency: Option<String>,
    #[serde(skip)]
    budget_ms: f64,
}

#[derive(Deserialize)]
struct Band {
    band: usize,
    group: Option<String>,
    weight: f64,
    known: usize,
    completed: usize,
}

#[derive(Deserialize)]
struct Work {
    model: String,
    card: Option<String>,
    group: Option<String>,
    gpu_seconds: f64,
}

fn bands(verifications: DataFrame, budget_ms: f64) -> Result<Vec<Band>> {
    let is_above = |edge: f64| col("duration_ms").gt(lit(edge * budget_ms)).cast(DataType::Int64);
    let by_latency = EDGES.into_iter().map(is_above).reduce(|a, b| a + b).unwrap_or(lit(0));
    let is_failure = col("failed").and(col("over_budget").not());
    let band = when(is_failure).then(lit(FAILURES as i64)).otherwise(by_latency).alias("band");
    let figures =
        [col("weight").sum(), col("completed").count().alias("known"), col("completed").sum()];
    records(verifications.lazy().with_column(band).group_by(["band", "group"]).agg(figures))
}

fn work(calls: DataFrame) -> Result<Vec<Work>> {
    let seconds = (col("gpu_seconds") * col("weight")).sum().alias("gpu_seconds");
    records(
        calls
            .lazy()
            .filter(col("in_verification"))
            .group_by(["model", "card", "group"])
            .agg([seconds]),
    )
}

fn completion(bands: &[Band], budget_ms: f64) -> Vec<Completion> {
    let of_band = |at: usize| {
        let own = bands.iter().filter(|own| own.band == at);
        let edge = |at: usize| EDGES.get(at).map(|edge| edge * budget_ms);
        let failures = at == FAILURES;
        Completion {
            from_ms: at.checked_sub(1).and_then(edge).unwrap_or(0.0),
            to_ms: edge(at).or(failures.then_some(budget_ms)),
            failures,
            verifications: own.clone().map(|own| own.known).sum(),
            completed: own.map(|own| own.completed).sum(),
        }
    };
    (0..=FAILURES).map(of_band).filter(|own| own.verifications > 0).collect()
}

impl Costs {
    /// The share of some bands' verifications that completed, and its variance. None if there are too few.
    fn rate(&self, is_wanted: impl Fn(&Completion) -> bool) -> Option<(f64, f64)> {
        let own = Vec::from_iter(self.completion.iter().filter(|own| is_wanted(own)));
        let known: usize = own.iter().map(|own| own.verifications).sum();
        let completed: usize = own.iter().map(|own| own.completed).sum();
        // Two made-up cases of each kind keep the interval of a share near 0 or 1 from being too narrow.
        let adjusted = (completed + 2) as f64 / (known + 4) as f64;
        let variance = adjusted * (1.0 - adjusted) / (known + 4) as f64;
        (known >= LEAST_KNOWN).then_some((completed as f64 / known as f64, variance))
    }

    /// How many more of an incident's customers would have completed at the rate of those in time: the
    /// interval's lower end, the estimate and the upper end. None with too few known outcomes.
    pub fn customers_lost(&self, incident: &Incident) -> Option<[f64; 3]> {
        let is_late = |own: &Completion| own.from_ms >= self.budget_ms;
        let (usual, usual_variance) = self.rate(|own| !own.failures && !is_late(own))?;
        let mut lost = 0.0;
        let mut variance = (incident.size() as f64).powi(2) * usual_variance;
        let kinds = [
            (incident.breaches, self.rate(is_late)),
            (incident.failures, self.rate(|own| own.failures)),
        ];
        for (count, rate) in kinds.into_iter().filter(|(count, _)| *count > 0) {
            let (rate, own_variance) = rate?;
            lost += count as f64 * (usual - rate);
            variance += (count as f64).powi(2) * own_variance;
        }
        let most = incident.size() as f64;
        Some(
            [-ERRORS, 0.0, ERRORS].map(|errors| (lost + errors * variance.sqrt()).clamp(0.0, most)),
        )
    }

    pub(crate) fn completion_table(&self) -> Result<DataFrame> {
        Columns::of(&self.completion)
            .real("from_ms", |own| own.from_ms)
            .real("to_ms", |own| own.to_ms)
            .flag("failures", |own| own.failures)
            .count("verifications", |own| own.verifications)
            .count("completed", |own| own.completed)
            .build()
    }

    pub(crate) fn gpu_costs_table(&self) -> Result<DataFrame> {
        Columns::of(&self.gpu_costs)
            .text("model", |own| &own.model)
            .optional_text("card", |own| own.card.as_ref())
            .optional_text("group", |own| own.group.as_ref())
            .real("gpu_seconds", |own| own.gpu_seconds)
            .real("gpu_seconds_each", |own| own.gpu_seconds_each)
            .real("cost", |own| own.cost)
            .real("cost_a_thousand", |own| own.cost_a_thousand)
            .build()
    }
}

/// Keeps six decimals, so that a sum does not depend on the order of its terms.
fn trimmed(value: f64) -> f64 {
    (value * 1e6).round() / 1e6
}

impl Session<'_> {
    /// What the window cost.
    pub fn costs(&self) -> Result<Costs> {
        let budget_ms = ms(self.query.budget_ns);
        let so_far = Mutex::new((Vec::new(), BTreeMap::<_, f64>::new()));
        let lock = || so_far.lock().unwrap_or_else(PoisonError::into_inner);
        let tables = [Derived::Verifications, Derived::Calls];
        self.for_each_table(&self.hours(Table::Spans), &tables, |_, table, file| {
            if table == Derived::Verifications {
                let columns =
                    ["duration_ms", "failed", "weight", "group", "over_budget", "completed"];
                let own = bands(from_parquet(file, Some(&columns))?, budget_ms)?;
                lock().0.extend(own);
            } else {
                let columns =
                    ["in_verification", "model", "card", "weight", "group", "gpu_seconds"];
                for own in work(from_parquet(file, Some(&columns))?)? {
                    *lock().1.entry((own.model, own.card, own.group)).or_default() +=
                        own.gpu_seconds;
                }
            }
            Ok(())
        })?;
        let (bands, work) = std::mem::take(&mut *lock());
        let mut traffic = BTreeMap::<&Option<String>, f64>::new();
        bands.iter().for_each(|own| *traffic.entry(&own.group).or_default() += own.weight);

        let mut gpu_costs = Vec::new();
        for ((model, card, group), seconds) in work {
            let each = seconds / traffic.get(&group).copied().unwrap_or(1.0);
            let price = card.as_ref().and_then(|card| self.query.prices.of(card));
            let cost_of = |seconds: f64| price.map(|an_hour| trimmed(an_hour * seconds / 3600.0));
            gpu_costs.push(GpuCost {
                gpu_seconds: trimmed(seconds),
                gpu_seconds_each: trimmed(each),
                cost: cost_of(seconds),
                cost_a_thousand: cost_of(1000.0 * each),
                model,
                card,
                group,
            });
        }
        gpu_costs.sort_by(|a, b| b.gpu_seconds.total_cmp(&a.gpu_seconds));
        Ok(Costs {
            completion: completion(&bands, budget_ms),
            gpu_costs,
            currency: self.query.prices.currency.clone(),
            budget_ms,
        })
    }
}
