//! What the telemetry lacks, and the exact attribute, flag or config line that mends it.

mod advice;
mod guesses;
mod notes;
mod trial;

use std::collections::{BTreeMap, BTreeSet};

use gpublame_store::Table;
use gpublame_telemetry::Field;
use gpublame_telemetry::time::{MINUTE, SECOND, Time};
use gpublame_trace::Name;
use serde::Serialize;

use crate::columns::Columns;
use crate::findings::Doubt;
use crate::frame::Frame;
use crate::session::Overview;
use crate::{Result, Scope, Session};
use gpublame_telemetry::stats::{fraction, median};
use notes::{Notes, Service, Unnamed};

/// Samples are missing when none comes for this many of the usual intervals, and for a minute.
const GAP_INTERVALS: i64 = 3;

/// The state of the telemetry in a window.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Checkup {
    #[serde(flatten)]
    pub scope: Scope,
    #[serde(flatten)]
    pub counts: Counts,
    /// Shares from 0 to 1. Those of calls are None where there is no call.
    pub shares: Shares,
    /// How many calls were tied to their GPU in each way.
    pub joins: BTreeMap<&'static str, usize>,
    /// How far each host's clock is ahead of its callers'.
    pub skew_ms: BTreeMap<String, f64>,
    pub gpus: Vec<Sampling>,
    /// How many spans have each key, in the hours that the window touches.
    pub stored_keys: BTreeMap<String, usize>,
    pub dropped_keys: BTreeMap<String, usize>,
    /// The models that no attribute or setting names.
    pub inferred_models: Vec<String>,
    /// What could make the counts wrong, as `analyze` says it. These lead the advice too.
    pub doubts: Vec<Doubt>,
    /// The most serious first.
    pub advice: Vec<Advice>,
    /// TOML to add to the config. Its comments say what each part changed when it was tried on the data.
    /// None if there is nothing to add.
    pub suggested_config: Option<String>,
}

/// Counts over the window.
#[derive(Debug, Default, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Counts {
    pub traces: usize,
    pub spans: usize,
    pub verifications: usize,
    pub calls: usize,
    /// Calls that came to their server with no trace context.
    pub calls_without_context: usize,
    pub lost_roots: usize,
    /// Spans whose parent never came, in traces whose root did.
    pub orphan_spans: usize,
    pub odd_spans: usize,
    /// Span ids that came twice with different times.
    pub conflicting_spans: usize,
    pub sampled_verifications: usize,
    /// Client spans beneath which the server span that such calls usually have is missing.
    pub missing_server_spans: usize,
}

/// What share of the telemetry has each thing that blame uses.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Shares {
    /// Of verifications: those with a call that names its model.
    pub model: Option<f64>,
    /// Of calls: those in a trace that states its stages. The others get theirs from span names.
    pub stage: Option<f64>,
    pub wait: Option<f64>,
    pub phases: Option<f64>,
    pub gpu: Option<f64>,
    pub samples: Option<f64>,
}

/// How one GPU is sampled.
#[derive(Debug, Default, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Sampling {
    pub gpu: String,
    pub label: String,
    pub every_s: Option<f64>,
    pub gaps: Vec<(Time, Time)>,
    pub fields: BTreeSet<&'static str>,
    pub rejected_values: usize,
}

/// A lack and its remedy.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Advice {
    pub problem: String,
    pub remedy: String,
}

impl Checkup {
    /// A row for each piece of advice.
    pub fn advice_table(&self) -> Result<Frame> {
        Columns::of(&self.advice)
            .text("problem", |advice| &advice.problem)
            .text("remedy", |advice| &advice.remedy)
            .frame()
    }
}

impl Session<'_> {
    /// Examines the window's telemetry.
    pub fn checkup(&self) -> Result<Checkup> {
        let (notes, Overview { summary, scope, .. }) = (self.notes()?, self.overview()?);
        let of_calls =
            |part| (notes.counts.calls > 0).then(|| fraction(notes.sum(part), notes.counts.calls));
        let shares = Shares {
            model: (notes.counts.verifications > 0)
                .then(|| fraction(notes.with_models, notes.counts.verifications)),
            stage: of_calls(|service| service.staged),
            wait: of_calls(|service| service.wait),
            phases: of_calls(|service| service.phases),
            gpu: of_calls(|service| service.gpu),
            samples: of_calls(|service| service.samples),
        };
        let mut checkup = Checkup {
            scope: scope.clone(),
            counts: notes.counts.clone(),
            shares,
            joins: notes.joins.clone(),
            skew_ms: summary
                .skew_ms
                .iter()
                .map(|(host, ms)| (host.to_string(), (ms * 10.0).round() / 10.0))
                .collect(),
            gpus: self.sampling()?,
            stored_keys: summary.kept_keys.clone(),
            dropped_keys: summary.dropped_keys.clone(),
            inferred_models: summary.inferred_models.iter().map(ToString::to_string).collect(),
            doubts: self.findings()?.doubts,
            advice: vec![],
            suggested_config: None,
        };
        checkup.suggested_config = self.suggestion(&checkup, &notes)?;
        checkup.advice = advice::all(&checkup, &notes, summary, self.query, self.damage());
        Ok(checkup)
    }

    fn sampling(&self) -> Result<Vec<Sampling>> {
        let mut all: BTreeMap<Name, (Sampling, Option<i64>)> = BTreeMap::new();
        for hour in self.hours(Table::GpuSamples) {
            for (name, series) in self.cache.fleet(hour)?.gpus {
                let (gpu, last) = all.entry(name.clone()).or_default();
                (gpu.gpu, gpu.label) = (name.to_string(), self.inventory.label(&name));
                gpu.rejected_values += series.rejected();
                gpu.fields.extend(
                    Field::ALL.into_iter().filter(|&field| series.has(field)).map(Field::column),
                );
                let rows = (0..series.times.len()).filter(|&row| {
                    !series.has(Field::Util) || series.get(row, Field::Util).is_some()
                });
                let times = rows
                    .map(|row| series.times[row])
                    .filter(|&time| self.query.window.contains(time));
                let times: Vec<i64> = last.iter().copied().chain(times).collect();
                *last = times.last().copied();
                let every = median(times.windows(2).map(|pair| (pair[1] - pair[0]) as f64));
                gpu.every_s =
                    [gpu.every_s, every.map(|ns| (ns / SECOND as f64 * 10.0).round() / 10.0)]
                        .into_iter()
                        .flatten()
                        .reduce(f64::min);
                let longest =
                    (GAP_INTERVALS * SECOND * gpu.every_s.unwrap_or(0.0).ceil() as i64).max(MINUTE);
                gpu.gaps.extend(
                    times
                        .windows(2)
                        .filter(|pair| pair[1] - pair[0] > longest)
                        .map(|pair| (Time(pair[0]), Time(pair[1]))),
                );
            }
        }
        let mut gpus: Vec<Sampling> =
            all.into_values().filter(|(_, last)| last.is_some()).map(|(gpu, _)| gpu).collect();
        gpus.sort_by(|a, b| a.label.cmp(&b.label));
        Ok(gpus)
    }
}
