//! The GPUs of each incident: the culprit's, and those of the replicas that it is drawn beside.

use gpublame_attribution::gpu::frozen;
use std::collections::BTreeSet;

use gpublame_store::Table;
use gpublame_telemetry::throttle::{BUSY_UTIL, Reason};
use polars::prelude::*;

use super::panels::{MAX_SUBJECTS, Panel, Period, Source, mean, named};
use super::{Findings, Incident};
use crate::frame::stacked;
use crate::tables::{larger, sample_rows_of, samples, throttle_columns};
use crate::{Result, Session};

fn gpu_figures() -> Vec<(&'static str, Expr)> {
    let throttled = |reason| {
        let [bit, counter] = throttle_columns(reason).map(|name| col(name).mean());
        larger(bit, counter) * lit(100.0)
    };
    // An idle card lowers its clock by design, so only the clock under load is evidence.
    let is_idle = col("util_pct").lt(lit(100.0 * BUSY_UTIL));
    vec![
        mean("util_pct"),
        ("clock_mhz", when(is_idle).then(lit(NULL)).otherwise(col("sm_clock_mhz")).median()),
        ("temp_c", col("temp_c").median()),
        ("vram_pct", (col("vram_used_mib") * lit(100.0) / col("vram_total_mib")).median()),
        mean("power_w"),
        ("thermal_throttled_pct", throttled(Reason::Thermal)),
        ("power_capped_pct", throttled(Reason::Power)),
    ]
}

/// The GPUs to draw for one incident.
pub struct Choice<'a> {
    period: &'a Period,
    culprits: Vec<String>,
    /// The culprits come first.
    wanted: Vec<String>,
    /// How many GPUs the model has.
    all: usize,
}

impl<'a> Choice<'a> {
    pub fn of(
        findings: &Findings,
        incident: &Incident,
        period: &'a Period,
        replicas: &Panel,
    ) -> Self {
        let model = findings.models.iter().find(|own| incident.model.as_ref() == Some(&own.model));
        let known = model.map_or(&[][..], |model| &model.replicas);
        let gpus_of = |name: &str| {
            let own = known.iter().filter(|replica| replica.replica == name);
            Vec::from_iter(own.flat_map(|replica| replica.gpus.clone()))
        };
        let culprits = match incident.cause.is_gpu_fault() {
            true => incident.gpus.clone(),
            false => incident.replica.as_deref().map(gpus_of).unwrap_or_default(),
        };
        let mut wanted = Vec::from_iter(culprits.iter().take(MAX_SUBJECTS).cloned());
        wanted.extend(replicas.subjects.iter().flat_map(|replica| gpus_of(&replica.name)));
        let all =
            BTreeSet::from_iter(known.iter().flat_map(|own| &own.gpus).chain(&culprits)).len();
        Choice { period, culprits, wanted, all }
    }

    fn needs(&self, hour: i64) -> bool {
        !self.wanted.is_empty() && self.period.drawn.hours().contains(&hour)
    }
}

impl Session<'_> {
    /// A panel for each choice. An hour's samples are read once for all.
    pub(super) fn gpu_panels(&self, choices: &[Choice]) -> Result<Vec<Panel>> {
        let figures = gpu_figures();
        let inputs = figures.iter().flat_map(|(_, figure)| figure.clone().meta().root_names());
        let inputs = Vec::from_iter(inputs);
        let columns =
            Vec::from_iter(inputs.iter().map(|name| name.as_str()).chain(["gpu", "time"]));
        let mut hours = self.hours(Table::GpuSamples);
        hours.retain(|&hour| choices.iter().any(|choice| choice.needs(hour)));
        let hours: Vec<Vec<Option<DataFrame>>> =
            self.cache.map_hours(Table::GpuSamples, &hours, |hour| {
                let fleet = self.cache.fleet(hour)?;
                let frame = |choice: &Choice| {
                    let is_wanted = |gpu: &str| choice.wanted.iter().any(|own| own == gpu);
                    let mut rows = sample_rows_of(&fleet, choice.period.drawn, is_wanted);
                    // A reading that only repeats an earlier one is a missing reading.
                    let stale =
                        Vec::from_iter(fleet.gpus.iter().map(|(gpu, series)| {
                            frozen(is_wanted(gpu).then_some(series).into_iter())
                        }));
                    rows.retain(|row| !stale[row.gpu_number as usize].contains(row.time_ns()));
                    samples(&rows, Some(&columns))
                };
                choices
                    .iter()
                    .map(|choice| choice.needs(hour).then(|| frame(choice)).transpose())
                    .collect()
            })?;
        let panel = |(at, choice): (usize, &Choice)| {
            let frames = Vec::from_iter(hours.iter().filter_map(|hour| hour[at].clone()));
            if frames.is_empty() {
                return Ok(Panel::default());
            }
            let mut panel = choice.period.panel(Source {
                rows: named(stacked(frames)?, col("gpu"), "time"),
                figures: figures.clone(),
                rows_a_bucket: 1,
                first: &choice.wanted,
                importance: len(),
                culprits: &choice.culprits,
            })?;
            panel.left_out = choice.all.saturating_sub(panel.subjects.len());
            panel.subjects.iter_mut().for_each(|gpu| gpu.name = self.inventory.label(&gpu.name));
            Ok(panel)
        };
        choices.iter().enumerate().map(panel).collect()
    }
}
