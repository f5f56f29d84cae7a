//! Results as tables, for `sql`, for the charts, and for every format that has rows.

use gpublame_telemetry::Field;
use gpublame_telemetry::time::{Window, ms};

use super::tally::rounded;
use super::{Findings, GpuSummary};
use crate::Result;
use crate::blame::Scene;
use crate::frame::{Columns, Frame};
use crate::gpu::Fleet;
use crate::roots::Role;
use crate::work::weight;
use gpublame_trace::values;

impl Findings {
    /// A row a breach.
    pub fn breaches_table(&self) -> Result<Frame> {
        Columns::of(&self.breach_list)
            .text("trace_id", |b| b.trace_id.to_string())
            .time("start", |b| b.start.0)
            .real("duration_ms", |b| b.duration_ms)
            .text("stage", |b| &b.stage)
            .optional_text("model", |b| b.model.as_ref())
            .text("service", |b| &b.service)
            .text("operation", |b| &b.operation)
            .optional_text("gpu", |b| b.gpu.as_ref())
            .text("cause", |b| b.cause.name())
            .text("confidence", |b| b.confidence.name())
            .text("evidence", |b| &b.evidence)
            .text("next_step", |b| &b.next_step)
            .real("cured_ms", |b| b.cured_ms)
            .real("healthy_ms", |b| b.healthy_ms)
            .flag("failed", |b| b.failed)
            .flag("everyday", |b| b.everyday)
            .optional_text("group", |b| b.group.as_ref())
            .optional_text("replica", |b| b.replica.as_ref())
            .frame()
    }

    /// A row an incident.
    pub fn incidents_table(&self) -> Result<Frame> {
        Columns::of(&self.incidents)
            .time("start", |i| i.start.0)
            .time("end", |i| i.end.0)
            .text("stage", |i| &i.stage)
            .optional_text("model", |i| i.model.as_ref())
            .text("service", |i| &i.service)
            .optional_text("gpu", |i| i.gpu.as_ref())
            .text("cause", |i| i.cause.name())
            .text("confidence", |i| i.confidence.name())
            .flag("everyday", |i| i.everyday)
            .count("breaches", |i| i.breaches)
            .count("saved", |i| i.saved)
            .text("evidence", |i| &i.evidence)
            .text("next_step", |i| &i.next_step)
            .text("worst_trace_id", |i| i.worst_trace_id.to_string())
            .optional_text("replica", |i| i.replica.as_ref())
            .frame()
    }
}

impl GpuSummary {
    /// A row a GPU.
    pub fn table(gpus: &[GpuSummary]) -> Result<Frame> {
        let joined = |names: &[String]| (!names.is_empty()).then(|| names.join(", "));
        Columns::of(gpus)
            .text("gpu", |g| &g.gpu)
            .optional_text("host", |g| g.host.as_ref())
            .integer("index", |g| g.index.map(i64::from))
            .optional_text("card", |g| g.card.as_ref())
            .optional_text("models", |g| joined(&g.models))
            .optional_text("pods", |g| joined(&g.pods))
            .count("samples", |g| g.samples)
            .time("first", |g| g.first.0)
            .time("last", |g| g.last.0)
            .real("util_mean_pct", |g| g.util_mean_pct)
            .real("util_max_pct", |g| g.util_max_pct)
            .real("vram_max_mib", |g| g.vram_max_mib)
            .real("vram_total_mib", |g| g.vram_total_mib)
            .real("temp_max_c", |g| g.temp_max_c)
            .real("power_mean_w", |g| g.power_mean_w)
            .real("thermal_throttled_pct", |g| g.thermal_throttled_pct)
            .real("power_capped_pct", |g| g.power_capped_pct)
            .count("xid_events", |g| g.xid_events)
            .count("rejected_values", |g| g.rejected_values)
            .count("calls", |g| g.calls)
            .count("breaches", |g| g.breaches)
            .frame()
    }
}

/// A row for each verification of an hour.
pub fn verifications(scene: &Scene) -> Result<Frame> {
    let (hour, query) = (scene.hour, scene.query);
    let traces: Vec<_> = scene
        .selected()
        .filter(|(_, role)| *role == Role::Verification)
        .map(|(trace, _)| trace)
        .collect();
    Columns::of(&traces)
        .text("trace_id", |t| t.id.to_string())
        .time("start", |t| t.start_ns)
        .real("duration_ms", |t| ms(t.duration_ns))
        .text("root", |t| &hour.root_of(t).name)
        .text("service", |t| &hour.root_of(t).service)
        .flag("breach", |t| t.duration_ns > query.budget_ns)
        .flag("failed", |t| t.failed)
        .real("weight", |t| weight(hour, t, query))
        .count("spans", |t| t.flaws.spans as usize)
        .optional_text("group", |t| values(hour.labels_of(t), query.by.as_ref()?).next())
        .frame()
}

/// A row for each model call of an hour.
pub fn calls(scene: &Scene) -> Result<Frame> {
    let (work, query) = (&scene.work, scene.query);
    let mut rows = Vec::new();
    for (trace, role) in scene.selected() {
        let served =
            trace.calls().filter_map(|call| work.place(call)).map(|at| (at, &work.served[at]));
        rows.extend(
            served.map(|(at, call)| {
                (trace, role, call, &work.replicas[call.replica], &scene.usual[at])
            }),
        );
    }
    rows.retain(|row| query.model.as_ref().is_none_or(|model| **model == *row.3.model));
    Columns::of(&rows)
        .text("trace_id", |r| r.0.id.to_string())
        .time("trace_start", |r| r.0.start_ns)
        .flag("in_verification", |r| r.1 == Role::Verification)
        .flag("breach", |r| r.1 == Role::Verification && r.0.duration_ns > query.budget_ns)
        .text("stage", |r| &work.kind(r.2).stage)
        .text("model", |r| &r.3.model)
        .optional_text("version", |r| work.kind(r.2).version.as_ref())
        .text("service", |r| &r.3.site.service)
        .optional_text("pod", |r| r.3.site.pod.as_ref())
        .optional_text("host", |r| r.3.site.host.as_ref())
        .optional_text("gpu", |r| r.3.join.gpu())
        .text("joined_by", |r| r.3.joined_by())
        .optional_text("card", |r| r.3.card.as_ref())
        .time("start", |r| r.2.arrival_ns)
        .time("end", |r| r.2.end_ns)
        .real("duration_ms", |r| ms(r.2.end_ns - r.2.arrival_ns))
        .real("wait_ms", |r| rounded(r.2.wait_ms))
        .flag("wait_inferred", |r| !r.2.wait_measured)
        .real("work_ms", |r| rounded(r.2.work_ms()))
        .real("host_ms", |r| r.2.split.then(|| rounded(r.2.host_ms)))
        .real("gpu_ms", |r| r.2.split.then(|| rounded(r.2.gpu_ms)))
        .real("usual_work_ms", |r| r.4.as_ref().map(|usual| rounded(usual.work())))
        .integer("batch", |r| i64::from(r.2.batch))
        .flag("error", |r| r.2.error)
        .real("weight", |r| r.2.weight)
        .text("replica", |r| &r.3.name)
        .frame()
}

/// A row for each GPU and moment of an hour that lies in the window, by GPU and then by time.
pub fn samples(fleet: &Fleet, window: Window) -> Result<Frame> {
    let rows = fleet
        .gpus
        .iter()
        .flat_map(|(name, series)| (0..series.times.len()).map(move |row| (name, series, row)));
    let rows: Vec<_> =
        rows.filter(|(_, series, row)| window.contains(series.times[*row])).collect();
    let mut columns = Columns::of(&rows)
        .time("time", |(_, series, row)| series.times[*row])
        .text("gpu", |(name, ..)| name)
        .optional_text("host", |(_, series, _)| series.identity.id.host.as_ref())
        .integer("gpu_index", |(_, series, _)| series.identity.id.index.map(i64::from))
        .optional_text("card", |(_, series, _)| series.identity.card.as_ref())
        .optional_text("pod", |(_, series, row)| {
            series.pods(*row).first().filter(|_| series.pods(*row).len() == 1)
        });
    for field in Field::ALL {
        columns = match field.is_integer() {
            true => columns.integer(field.column(), |(_, series, row)| {
                series.get(*row, field).map(|value| value as i64)
            }),
            false => columns.real(field.column(), |(_, series, row)| series.get(*row, field)),
        };
    }
    columns.frame()
}
