//! Findings as tables, for `sql` and for every format that has rows.

use std::sync::Arc;

use polars::prelude::DataFrame;

use super::{Breach, Findings, GpuSummary, Incident, LastingChange};
use crate::columns::Columns;
use crate::frame::Frame;
use crate::{Measurements, Result};

impl Findings {
    /// A row a breach.
    pub fn breaches_table(&self) -> Result<Frame> {
        breaches_table(&self.breach_list).map(Frame)
    }

    /// A row for each verification that failed within the budget.
    pub fn failures_table(&self) -> Result<Frame> {
        failures_table(&self.failure_list).map(Frame)
    }

    /// A row a lasting change.
    pub fn changes_table(&self) -> Result<Frame> {
        changes_table(&self.changes).map(Frame)
    }

    /// A row an incident.
    pub fn incidents_table(&self) -> Result<Frame> {
        incidents_table(&self.incidents).map(Frame)
    }
}

fn with_measurements<'a, T>(
    columns: Columns<'a, T>,
    of: fn(&T) -> &Measurements,
) -> Result<DataFrame> {
    Measurements::COLUMNS
        .iter()
        .fold(columns, |columns, (name, get)| columns.real(name, |row| get(of(row))))
        .build()
}

pub fn breaches_table(breaches: &[Arc<Breach>]) -> Result<DataFrame> {
    let columns = Columns::of(breaches)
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
        .optional_text("reason", |b| b.reason.map(|reason| reason.name()))
        .text("rule", |b| &b.rule)
        .optional_text("site", |b| b.site.as_ref())
        .optional_text("change_id", |b| b.change_id.as_ref());
    with_measurements(columns, |b| &b.measurements)
}

/// A failure has the columns of a breach, but for those that say how long it would have taken.
pub fn failures_table(failures: &[Arc<Breach>]) -> Result<DataFrame> {
    Ok(breaches_table(failures)?.drop_many(["cured_ms", "healthy_ms"]))
}

pub fn incidents_table(incidents: &[Incident]) -> Result<DataFrame> {
    let columns = Columns::of(incidents)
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
        .optional_text("reason", |i| i.reason.map(|reason| reason.name()))
        .count("failures", |i| i.failures)
        .optional_text("consequences", Incident::consequences_in_words)
        .optional_text("differences", Incident::differences_in_words)
        .text("rule", |i| &i.rule)
        .optional_time("cause_since", |i| i.cause_since.map(|time| time.0))
        .count("failed", |i| i.failed)
        .optional_text("site", |i| i.site.as_ref())
        .optional_text("change_id", |i| i.change_id.as_ref())
        .text("status", |i| i.status.name());
    with_measurements(columns, |i| &i.measurements)
}

pub fn changes_table(changes: &[LastingChange]) -> Result<DataFrame> {
    Columns::of(changes)
        .time("since", |c| c.since.0)
        .optional_time("until", |c| c.until.map(|time| time.0))
        .text("stage", |c| &c.stage)
        .optional_text("model", |c| c.model.as_ref())
        .text("factor", |c| c.factor)
        .real("before", |c| c.before)
        .real("after", |c| c.after)
        .text("cause", |c| c.cause.name())
        .optional_text("reason", |c| c.reason.map(|reason| reason.name()))
        .count("breaches", |c| c.breaches)
        .count("saved", |c| c.saved)
        .real("gpu_seconds", |c| c.gpu_seconds)
        .optional_text("site", |c| c.site.as_ref())
        .text("service", |c| &c.service)
        .optional_text("replica", |c| c.replica.as_ref())
        .optional_text("gpu", |c| c.gpu.as_ref())
        .flag("gradual", |c| c.gradual)
        .flag("accepted", |c| c.accepted)
        .text("confidence", |c| c.confidence.name())
        .text("evidence", |c| &c.evidence)
        .text("next_step", |c| &c.next_step)
        .optional_text("came_with", LastingChange::came_with_in_words)
        .text("change_id", |c| &c.change_id)
        .build()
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
