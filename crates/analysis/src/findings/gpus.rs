//! Each GPU over the window.

use std::collections::BTreeSet;

use gpublame_store::Table;
use gpublame_telemetry::throttle::Reason;
use gpublame_telemetry::time::{MINUTE, Time};
use gpublame_telemetry::xid;
use polars::prelude::*;
use serde::{Deserialize, Serialize};

use super::Findings;
use crate::frame::{records, stacked};
use crate::rollups::{GpuRollups, mean_of, throttled_pct};
use crate::{Result, Session};

/// A GPU over the window. A figure is None where no sample has its field.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct GpuSummary {
    pub gpu: String,
    /// `host/index`, where both are known.
    pub label: String,
    pub host: Option<String>,
    pub index: Option<u32>,
    pub card: Option<String>,
    pub models: Vec<String>,
    pub pods: Vec<String>,
    pub samples: usize,
    pub first: Time,
    pub last: Time,
    pub util_mean_pct: Option<f64>,
    pub util_max_pct: Option<f64>,
    pub vram_max_mib: Option<f64>,
    pub vram_total_mib: Option<f64>,
    pub temp_max_c: Option<f64>,
    pub power_mean_w: Option<f64>,
    /// The share of the time, by the violation counter or by the bits, whichever gives more.
    pub thermal_throttled_pct: Option<f64>,
    pub power_capped_pct: Option<f64>,
    /// How often a new XID code appeared.
    pub xid_events: usize,
    /// Impossible values and blank markers, in the hours that the window touches.
    pub rejected_values: usize,
    pub calls: usize,
    /// Breaches whose cause lay in this GPU.
    pub breaches: usize,
}

/// The figures of a [`GpuSummary`] that come from samples.
fn figures() -> [Expr; 11] {
    let two_decimals = |value: Expr| value.round(2, RoundMode::HalfAwayFromZero);
    let time = |ns: Expr| ns.cast(DataType::Datetime(TimeUnit::Nanoseconds, None));
    [
        col("samples").sum(),
        time(col("first").min()),
        time(col("last").max()),
        two_decimals(mean_of("util_pct")).alias("util_mean_pct"),
        col("util_pct").max().alias("util_max_pct"),
        col("vram_used_mib").max().alias("vram_max_mib"),
        col("vram_total_mib").max(),
        col("temp_c").max().alias("temp_max_c"),
        two_decimals(mean_of("power_w")).alias("power_mean_w"),
        two_decimals(throttled_pct(Reason::Thermal)).alias("thermal_throttled_pct"),
        two_decimals(throttled_pct(Reason::Power)).alias("power_capped_pct"),
    ]
}

impl Session<'_> {
    /// Each hour's GPU rollups, with buckets of this length.
    pub(super) fn all_gpu_rollups(&self, step_ns: i64) -> Result<Vec<GpuRollups>> {
        let hours = self.some_hours(Table::GpuSamples);
        self.cache.map_hours(Table::GpuSamples, &hours, |hour| self.gpu_rollups(hour, step_ns))
    }

    /// A row for each GPU with samples in the window. With a model or conditions, only the GPUs that served those calls.
    pub fn gpus(&self, findings: &Findings) -> Result<Vec<GpuSummary>> {
        let hours = self.all_gpu_rollups(MINUTE)?;
        let minutes = stacked(hours.iter().map(|hour| hour.buckets.0.clone()))?;
        let is_of_all = self.query.model.is_none() && self.query.conditions.is_empty();
        let complete = |sampled: GpuSummary| {
            let name = &*sampled.gpu;
            let (identity, events) = (&self.inventory.gpus.get(name)?.identity, || {
                hours.iter().filter_map(|hour| hour.events.get(name))
            });
            let replicas = findings
                .models
                .iter()
                .flat_map(|model| model.replicas.iter().map(move |replica| (model, replica)));
            let users =
                Vec::from_iter(replicas.filter(|(_, replica)| replica.gpus.contains(&sampled.gpu)));
            let mut earlier = None;
            let is_new = |&&code: &&Option<f64>| {
                xid::new_code(earlier.replace(code.or(earlier.flatten())), code).is_some()
            };
            (is_of_all || !users.is_empty()).then(|| GpuSummary {
                label: self.inventory.label(name),
                host: identity.id.host.clone(),
                index: identity.id.index,
                card: identity.card.as_deref().map(String::from),
                models: Vec::from_iter(BTreeSet::from_iter(
                    users.iter().map(|(model, _)| model.model.clone()),
                )),
                pods: Vec::from_iter(BTreeSet::from_iter(
                    events().flat_map(|own| &own.pods).map(ToString::to_string),
                )),
                xid_events: events().flat_map(|own| &own.xids).filter(is_new).count(),
                rejected_values: events().map(|own| own.rejected_values).sum(),
                calls: users
                    .iter()
                    .filter(|(_, replica)| replica.gpus.len() == 1)
                    .map(|(_, replica)| replica.calls)
                    .sum(),
                breaches: findings
                    .breach_list
                    .iter()
                    .filter(|b| b.cause.is_gpu_fault() && b.gpu.as_deref() == Some(name))
                    .count(),
                ..sampled.clone()
            })
        };
        let mut gpus = Vec::from_iter(
            records(minutes.group_by(["gpu"]).agg(figures()))?.into_iter().filter_map(complete),
        );
        gpus.sort_by(|a, b| (&a.host, a.index, &a.gpu).cmp(&(&b.host, b.index, &b.gpu)));
        Ok(gpus)
    }
}
