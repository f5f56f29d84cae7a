//! An hour's tables, aggregated into a few small frames. These are cached, and a window's figures are
//! queries over its hours' frames.

mod activity;
mod attributes;
mod durations;
mod gpus;
mod window;

use gpublame_attribution::site::site_of;
use gpublame_trace::Name;
use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use gpublame_attribution::roles::Role;
use gpublame_attribution::spool::Spool;
use gpublame_trace::activity::Activity;
use indexmap::IndexMap;
use polars::prelude::*;
use serde::{Deserialize, Serialize};

pub use attributes::{Attribute, AttributeCounts};
pub use gpus::{GpuRollups, mean_of, throttled_pct};
pub use window::{DataQuality, WindowRollups};

use self::durations::Durations;
use crate::columns::aggregate;
use crate::findings::Breach;
use crate::frame::Packed;
use crate::tables::{HourTables, TraceRow};
use crate::{Reason, Result};
use gpublame_telemetry::time::Window;

const ENVIRONMENT_KEYS: [&str; 2] = ["deployment.environment.name", "deployment.environment"];
/// The columns of `stage_times` that are fields of [`crate::findings::PathTime`].
pub const PHASES: [&str; 5] = ["wait_ms", "host_ms", "gpu_ms", "work_ms", "other_ms"];

/// A frame of sums. Percentiles are exact, so each row keeps its durations too.
#[derive(Serialize, Deserialize)]
struct Timed {
    sums: Packed,
    durations: Vec<Durations>,
}

#[derive(Serialize, Deserialize)]
pub struct HourRollups {
    /// It has a row for each role and group.
    traces: Timed,
    /// It has a row for each replica, stage and version.
    calls: Timed,
    /// It has a row for each stage on each side of the budget.
    stages: Packed,
    breaches: Vec<Arc<Breach>>,
    failures: Vec<Arc<Breach>>,
    pub attributes: AttributeCounts,
    /// Each attribute that names an environment, with each of its values in verifications.
    environments: BTreeSet<(String, String)>,
    /// The sites that the selected traces came from or went to.
    pub sites: BTreeSet<Name>,
    pub gpu_faults: Vec<GpuFault>,
    activity: Vec<Activity>,
}

/// A slowdown whose cause lay in a GPU, whether or not it made a verification late.
#[derive(Serialize, Deserialize)]
pub struct GpuFault {
    pub gpu: Name,
    pub reason: Reason,
    pub during: Window,
}

fn sum(name: &str) -> Expr {
    col(name).sum()
}

impl HourRollups {
    pub fn of(tables: &HourTables) -> Result<HourRollups> {
        Ok(HourRollups {
            traces: traces(tables)?,
            calls: calls(tables)?,
            stages: Packed(stages(tables)?),
            breaches: tables.breaches.clone(),
            failures: tables.failures.clone(),
            attributes: AttributeCounts::of(tables),
            environments: environments(tables),
            sites: sites(tables),
            gpu_faults: gpu_faults(tables),
            activity: activity::of(tables),
        })
    }

    pub fn encoded(&self) -> Result<Bytes> {
        Ok(postcard::to_stdvec(self)?.into_boxed_slice().into())
    }

    pub fn decoded(bytes: &[u8]) -> Result<HourRollups> {
        Ok(postcard::from_bytes(bytes)?)
    }
}

fn traces(tables: &HourTables) -> Result<Timed> {
    let kind = |row: &TraceRow| {
        (row.role as u8, row.role == Role::Unsampled && row.trace.ignores_sampling)
    };
    let mut groups = IndexMap::<_, Vec<_>, rustc_hash::FxBuildHasher>::default();
    tables
        .traces
        .iter()
        .for_each(|row| groups.entry((kind(row), row.group)).or_default().push(*row));
    let weight_of = |flag: &str| {
        (col("weight") * col(flag).cast(DataType::Float64)).sum().alias(format!("{flag}_weight"))
    };
    let figures = vec![
        len().alias("traces"),
        sum("invalid_spans"),
        sum("calls"),
        sum("breach"),
        sum("over_budget"),
        sum("failed"),
        sum("weight"),
        weight_of("breach"),
        weight_of("failed"),
        weight_of("missed"),
        col("weight").gt(lit(1.0)).sum().alias("sampled"),
        col("weight").min().alias("min_weight"),
        col("weight").max().alias("max_weight"),
    ];
    let sums = aggregate(
        groups.values().map(Vec::as_slice),
        |rows, wanted| tables.traces_table(rows, Some(wanted)),
        &["role", "group"],
        figures,
    )?;
    let durations = |rows: &Vec<TraceRow>| Durations::of(rows.iter().map(|r| r.trace.duration_ns));
    Ok(Timed { sums: Packed(sums), durations: groups.values().map(durations).collect() })
}

fn calls(tables: &HourTables) -> Result<Timed> {
    let labels = [
        "stage",
        "model",
        "replica",
        "process",
        "service",
        "joined_by",
        "gpu",
        "gpus",
        "card",
        "gpu_is_mostly_untraced",
    ];
    let figures = [len().alias("calls"), col("weight").max()];
    let sums = ["in_verification", "has_samples", "error", "wait_ms", "work_ms", "batch"].map(sum);
    let kinds = tables.calls.chunk_by(|a, b| a.kind == b.kind);
    let sums = aggregate(
        kinds.clone(),
        |rows, wanted| tables.calls_table(rows, Some(wanted)),
        &labels,
        [&figures[..], &sums].concat(),
    )?;
    let durations = kinds.map(|rows| Durations::of(rows.iter().map(|row| tables.duration_ns(row))));
    Ok(Timed { sums: Packed(sums), durations: durations.collect() })
}

fn stages(tables: &HourTables) -> Result<DataFrame> {
    let figures = [len().alias("verifications"), sum("offset_ms")];
    aggregate(
        tables.all_stage_rows().into_iter().map(Spool::into_vec),
        |rows, wanted| tables.stage_times_table(rows, Some(wanted)),
        &["stage", "over_budget"],
        [&figures[..], &PHASES.map(sum)].concat(),
    )
}

fn environments(tables: &HourTables) -> BTreeSet<(String, String)> {
    let (hour, verifications) =
        (tables.context.hour, tables.traces.iter().filter(|row| row.role == Role::Verification));
    let of_roots = rustc_hash::FxHashSet::from_iter(
        verifications.flat_map(|row| [hour.sets_of(row.trace)[0], row.trace.resource as u32]),
    );
    let environment = |set: u32| {
        ENVIRONMENT_KEYS
            .into_iter()
            .find_map(|key| Some((key.into(), hour.labels[set as usize].get(key)?.clone())))
    };
    of_roots.into_iter().filter_map(environment).collect()
}

fn sites(tables: &HourTables) -> BTreeSet<Name> {
    let context = tables.context;
    let roots =
        rustc_hash::FxHashSet::from_iter(tables.traces.iter().map(|row| row.trace.resource));
    let kinds = tables
        .calls
        .chunk_by(|a, b| a.kind == b.kind)
        .map(|alike| &context.work.kinds[alike[0].kind as usize]);
    let pools = kinds.map(|kind| context.work.replicas[kind.replica].pool.site.clone());
    roots.into_iter().map(|resource| site_of(&context.hour.labels[resource])).chain(pools).collect()
}

fn gpu_faults(tables: &HourTables) -> Vec<GpuFault> {
    let slowdowns = tables
        .context
        .slowdowns
        .iter_enumerated()
        .filter(|(_, slowdown)| slowdown.change.is_none());
    let fault = |(id, slowdown): (_, &gpublame_attribution::slowdowns::Slowdown)| {
        let finding = Some(tables.causes.finding(id))
            .filter(|it| it.cause.is_gpu_fault() && !it.follows_from_load)?;
        Some(GpuFault {
            gpu: finding.gpu.clone()?,
            reason: finding.reason?,
            during: slowdown.during,
        })
    };
    slowdowns.filter_map(fault).collect()
}
