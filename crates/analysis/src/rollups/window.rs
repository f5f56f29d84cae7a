//! A window's figures, as lazy queries over its hours' rollups.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use polars::prelude::*;
use serde::Deserialize;

use super::{Durations, HourRollups, PHASES, Timed, sum};
use crate::findings::{Breach, Counts, Group, Latency, PathTime, Replica};
use crate::frame::{Packed, records, stacked};
use crate::{Query, Result};

/// The most values of an attribute that are counted apart, those with most verifications.
const MAX_GROUPS: u32 = 1000;
const OTHER_GROUPS: &str = "(other values)";

pub struct WindowRollups<'a> {
    traces: LazyFrame,
    /// With `--model`, the second has only that model's calls.
    all_calls: LazyFrame,
    calls: LazyFrame,
    stages: LazyFrame,
    /// The durations of the traces and of the calls, by the frames' column `row`.
    trace_durations: Vec<&'a Durations>,
    call_durations: Vec<&'a Durations>,
    /// These two are by start.
    pub breaches: Vec<Arc<Breach>>,
    pub failures: Vec<Arc<Breach>>,
    environments: BTreeSet<(String, String)>,
}

/// What the warnings are about.
#[derive(Deserialize)]
pub struct DataQuality {
    pub traces: usize,
    pub unfinished: usize,
    pub invalid_roots: usize,
    pub invalid_spans: usize,
    /// The verifications that are weighted, and the least and the largest weight.
    pub sampled: usize,
    pub min_weight: Option<f64>,
    pub max_weight: Option<f64>,
    pub over_budget: usize,
    /// The weighted share of verifications that were breaches or failures.
    pub missed_rate: Option<f64>,
    /// Calls in traces that are a model server's own.
    pub loose_calls: usize,
    /// Traces of which a sampler left out the caller, and those of which it left out a part.
    pub without_caller: usize,
    pub without_part: usize,
    #[serde(skip)]
    pub environments: BTreeSet<(String, String)>,
    /// The GPUs on which most calls were in hours with far more work than traces show.
    #[serde(skip)]
    pub mostly_untraced: Vec<String>,
}

/// A record with the name that it was grouped by.
#[derive(Deserialize)]
pub struct Named<T> {
    pub name: Option<String>,
    #[serde(flatten)]
    pub figures: T,
}

/// A record with the rows that it sums.
#[derive(Deserialize)]
struct OfRows<T> {
    row: Vec<usize>,
    #[serde(flatten)]
    figures: T,
}

impl<T> OfRows<T> {
    /// The record, with the percentiles of its rows' durations.
    fn timed(mut self, all: &[&Durations], latency: fn(&mut T) -> &mut Latency) -> T {
        *latency(&mut self.figures) =
            Latency::of(&Vec::from_iter(self.row.iter().map(|&at| all[at])));
        self.figures
    }
}

#[derive(Deserialize)]
pub struct ModelFigures {
    pub calls: usize,
    pub gpu_coverage: f64,
    #[serde(flatten)]
    pub latency: Latency,
}

pub struct StageFigures {
    pub models: Vec<String>,
    pub within_budget: PathTime,
    pub breaching: PathTime,
}

fn real(value: Expr) -> Expr {
    value.cast(DataType::Float64)
}

fn rounded(value: Expr) -> Expr {
    real(value).round(3, RoundMode::HalfAwayFromZero)
}

fn has_role(role: &str) -> Expr {
    col("role").eq(lit(role))
}

fn counts() -> [Expr; 7] {
    [
        col("row").implode(true),
        sum("traces").alias("verifications"),
        sum("breach").alias("breaches"),
        sum("failed"),
        (sum("breach_weight") / sum("weight")).alias("breach_rate"),
        (sum("failed_weight") / sum("weight")).alias("failure_rate"),
        sum("weight").round(0, RoundMode::HalfAwayFromZero).alias("estimated_verifications"),
    ]
}

fn only<T: serde::de::DeserializeOwned>(query: LazyFrame) -> Result<T> {
    records(query)?.pop().ok_or_else(|| crate::Error::Polars("a sum has no row".into()))
}

/// The records of a query with the column `name`, by that name and in the query's order.
fn by_name<T: serde::de::DeserializeOwned>(query: LazyFrame) -> Result<BTreeMap<String, Vec<T>>> {
    let mut all = BTreeMap::<_, Vec<T>>::new();
    records(query)?.into_iter().for_each(|Named { name, figures }| {
        all.entry(name.unwrap_or_default()).or_default().push(figures)
    });
    Ok(all)
}

impl<'a> WindowRollups<'a> {
    pub fn of(hours: &'a [HourRollups], query: &Query) -> Result<Self> {
        let stack = |frame: fn(&HourRollups) -> &Packed| {
            // A query takes time for each chunk, and a long window has thousands.
            let mut all = stacked(hours.iter().map(|hour| frame(hour).0.clone()))?.collect()?;
            all.rechunk_mut();
            Result::Ok(all.with_row_index("row".into(), None)?.lazy())
        };
        let durations = |timed: fn(&HourRollups) -> &Timed| {
            hours.iter().flat_map(|hour| &timed(hour).durations).collect()
        };
        let by_start = |list: fn(&HourRollups) -> &Vec<Arc<Breach>>| {
            let mut all = Vec::from_iter(hours.iter().flat_map(|hour| list(hour).iter().cloned()));
            all.sort_by_key(|breach| (breach.start, breach.trace_id));
            all
        };
        let all_calls = stack(|hour| &hour.calls.sums)?;
        Ok(WindowRollups {
            traces: stack(|hour| &hour.traces.sums)?,
            calls: all_calls.clone().filter(
                query.model.as_deref().map_or(lit(true), |model| col("model").eq(lit(model))),
            ),
            all_calls,
            stages: stack(|hour| &hour.stages)?,
            trace_durations: durations(|hour| &hour.traces),
            call_durations: durations(|hour| &hour.calls),
            breaches: by_start(|hour| &hour.breaches),
            failures: by_start(|hour| &hour.failures),
            environments: hours.iter().flat_map(|hour| hour.environments.clone()).collect(),
        })
    }

    fn verifications(&self) -> LazyFrame {
        self.traces.clone().filter(has_role("verification"))
    }

    pub fn counts(&self) -> Result<Counts> {
        let counts: OfRows<Counts> = only(self.verifications().select(counts()))?;
        Ok(counts.timed(&self.trace_durations, |counts| &mut counts.latency))
    }

    /// The groups with most breaches come first.
    pub fn groups(&self) -> Result<Vec<Group>> {
        let largest_first =
            SortMultipleOptions::default().with_order_descending_multi([true, true, false]);
        let sizes = self.verifications().group_by(["group"]).agg([sum("breach"), sum("traces")]);
        let ranks = sizes
            .sort(["traces", "breach", "group"], largest_first.clone())
            .with_row_index("rank", None)
            .select([col("group"), col("rank")]);
        let ranked = self.verifications().join(
            ranks,
            [col("group")],
            [col("group")],
            JoinArgs { nulls_equal: true, ..JoinArgs::new(JoinType::Inner) },
        );
        let value = when(col("rank").lt(lit(MAX_GROUPS)))
            .then(col("group"))
            .otherwise(lit(OTHER_GROUPS))
            .alias("value");
        let groups = ranked.group_by([value]).agg(counts());
        let groups = records(groups.sort(["breaches", "verifications", "value"], largest_first))?;
        let timed =
            |own: OfRows<Group>| own.timed(&self.trace_durations, |it| &mut it.counts.latency);
        Ok(groups.into_iter().map(timed).collect())
    }

    pub fn models(&self) -> Result<Vec<Named<ModelFigures>>> {
        let coverage = (real(sum("has_samples")) / real(sum("calls"))).alias("gpu_coverage");
        let models = self.calls.clone().group_by([col("model").alias("name")]);
        let models = models.agg([col("row"), sum("calls"), coverage]);
        let timed = |own: OfRows<Named<ModelFigures>>| {
            own.timed(&self.call_durations, |it| &mut it.figures.latency)
        };
        Ok(records(models.sort(["name"], Default::default()))?.into_iter().map(timed).collect())
    }

    /// Each model's replicas. Their GPUs' labels are still to be filled in.
    pub fn replicas(&self) -> Result<BTreeMap<String, Vec<Replica>>> {
        let (keys, mean) = (["model", "replica", "service", "gpus"], |name| {
            rounded(real(sum(name)) / real(sum("calls")))
        });
        let figures = [
            ["process", "joined_by", "card"].map(|name| col(name).first()),
            ["wait_ms", "work_ms", "batch"].map(mean),
        ];
        let replicas =
            self.calls.clone().group_by(keys).agg(
                [figures.as_flattened(), &[sum("calls"), sum("error").alias("errors")]].concat(),
            );
        let gpus = col("gpus").str().split(lit("\n"));
        by_name(replicas.sort(keys, Default::default()).with_columns([
            col("model").alias("name"),
            gpus.clone(),
            gpus.alias("gpu_labels"),
        ]))
    }

    /// The stages, in the order in which they usually begin.
    pub fn stages(&self) -> Result<Vec<(String, StageFigures)>> {
        #[derive(Deserialize)]
        struct Model {
            model: String,
        }
        let on_the_way = self
            .all_calls
            .clone()
            .filter(col("in_verification").gt(lit(0)))
            .group_by([col("stage").alias("name"), col("model")]);
        let mut models =
            by_name::<Model>(on_the_way.agg([len()]).sort(["model"], Default::default()))?;

        #[derive(Deserialize)]
        struct Sides {
            within: f64,
            over: f64,
        }
        let sides = [
            (real(sum("traces")) - real(sum("over_budget"))).alias("within"),
            real(sum("over_budget")).alias("over"),
        ];
        let Sides { within, over } = only(self.verifications().select(sides))?;
        let side = |over_budget: bool, verifications: f64| {
            let mean = |phase| {
                rounded(
                    real(col(phase)).filter(col("over_budget").eq(lit(over_budget))).sum()
                        / lit(verifications.max(1.0)),
                )
            };
            let offset =
                (real(col("offset_ms")).sum() / real(sum("verifications"))).alias("offset");
            let stages = self
                .stages
                .clone()
                .group_by([col("stage").alias("name")])
                .agg([&PHASES.map(mean)[..], &[offset]].concat());
            records::<Named<PathTime>>(stages.sort(["offset", "name"], Default::default()))
        };
        let stage = |(within, over): (Named<PathTime>, Named<PathTime>)| {
            let name = within.name.unwrap_or_default();
            let models = models.remove(&name).into_iter().flatten().map(|own| own.model).collect();
            (name, StageFigures { models, within_budget: within.figures, breaching: over.figures })
        };
        Ok(side(false, within)?.into_iter().zip(side(true, over)?).map(stage).collect())
    }

    pub fn quality(&self) -> Result<DataQuality> {
        let of = |role, name: &str| col(name).filter(has_role(role));
        let figures = [
            sum("traces"),
            sum("invalid_spans"),
            sum("over_budget"),
            (sum("missed_weight") / of("verification", "weight").sum()).alias("missed_rate"),
            of("unfinished", "traces").sum().alias("unfinished"),
            of("invalid_times", "traces").sum().alias("invalid_roots"),
            of("without_caller", "traces").sum().alias("without_caller"),
            of("without_part", "traces").sum().alias("without_part"),
            of("other", "calls").sum().alias("loose_calls"),
            of("verification", "sampled").sum(),
            of("verification", "min_weight").min(),
            of("verification", "max_weight").max(),
        ];
        let is_untraced = col("gpu_is_mostly_untraced").and(col("weight").lt_eq(lit(1.0)));
        let share =
            (real(col("calls").filter(is_untraced).sum()) / real(sum("calls"))).alias("share");
        let gpus = self
            .calls
            .clone()
            .filter(col("gpu").is_not_null())
            .group_by([col("gpu").alias("name")])
            .agg([share]);
        let mostly_untraced =
            by_name::<serde_json::Map<_, _>>(gpus.filter(col("share").gt(lit(0.5))))?
                .into_keys()
                .collect();
        Ok(DataQuality {
            environments: self.environments.clone(),
            mostly_untraced,
            ..only(self.traces.clone().select(figures))?
        })
    }
}
