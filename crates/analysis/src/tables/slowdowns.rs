//! The tables `slowdowns` and `gpu_evidence`. A slowdown that crosses the end of an hour has a row in both hours.

use gpublame_attribution::context::HourContext;
use gpublame_attribution::slowdowns::{SlowdownIndex, Symptom};
use gpublame_telemetry::stats::rounded;
use gpublame_telemetry::time::Window;
use polars::prelude::DataFrame;

use crate::Result;
use crate::columns::Columns;
use gpublame_attribution::blame::Causes;

/// A slowdown's part of the hour and the window.
#[derive(Clone, Copy)]
struct Row {
    id: SlowdownIndex,
    during: Window,
}

fn rows(context: &HourContext) -> Vec<Row> {
    let (own, model) = (
        Window::hour(context.number).intersect(context.query.window),
        context.query.model.as_deref(),
    );
    let all = context.slowdowns.iter_enumerated().filter(|(_, slowdown)| {
        model.is_none_or(|model| *model == *context.work.replicas[slowdown.replica].model)
    });
    let mut rows = Vec::from_iter(
        all.map(|(id, slowdown)| Row { id, during: slowdown.during.intersect(own) })
            .filter(|row| row.during.length() > 0),
    );
    rows.sort_by_key(|row| row.during);
    rows
}

/// The columns that both tables begin with.
fn heads<'a, T>(context: &'a HourContext, rows: &'a [T], row: fn(&T) -> &Row) -> Columns<'a, T> {
    let replica = |r| &context.work.replicas[context.slowdowns[row(r).id].replica];
    Columns::of(rows)
        .text("slowdown_id", |r| format!("{}-{}", context.number, row(r).id.index()))
        .time("start", |r| row(r).during.since)
        .time("end", |r| row(r).during.until)
        .text("model", |r| &replica(r).model)
        .text("replica", |r| &replica(r).name)
}

pub fn slowdowns(context: &HourContext, causes: &Causes) -> Result<DataFrame> {
    let (slowdown, finding) = (|r: &Row| &context.slowdowns[r.id], |r: &Row| causes.finding(r.id));
    let symptom = |r: &Row| match slowdown(r).symptom {
        Symptom::Gpu => "work",
        Symptom::Host => "host_work",
        Symptom::Version => "version",
        Symptom::Pause => "pause",
    };
    heads(context, &rows(context), |row| row)
        .text("symptom", symptom)
        .count("calls", |r| slowdown(r).calls.len())
        .real("ratio", |r| rounded(slowdown(r).ratio))
        .real("usual_ms", |r| rounded(slowdown(r).usual_ms))
        .optional_text("gpu", |r| finding(r).gpu.as_ref())
        .text("cause", |r| finding(r).cause.name())
        .optional_text("reason", |r| finding(r).reason.map(|reason| reason.name()))
        .text("confidence", |r| finding(r).confidence.name())
        .text("rule", |r| finding(r).rule)
        .flag("from_load", |r| finding(r).follows_from_load)
        .text("evidence", |r| &finding(r).evidence)
        .optional_text("change_id", |r| finding(r).change_id.as_ref())
        .build()
}

/// A row for each slowdown and each GPU that it may have been on.
pub fn gpu_evidence(context: &HourContext, causes: &Causes) -> Result<DataFrame> {
    let each = |row: Row| causes.gpu_evidence(row.id).into_iter().map(move |gpu| (row, gpu));
    let pct = |share: Option<f64>| share.map(|share| rounded(100.0 * share));
    heads(context, &Vec::from_iter(rows(context).into_iter().flat_map(each)), |(row, _)| row)
        .text("gpu", |(_, e)| &e.gpu)
        .count("samples", |(_, e)| e.during.samples)
        .real("coverage_pct", |(_, e)| pct(Some(e.coverage.min(1.0))))
        .real("util_pct", |(_, e)| pct(e.during.util))
        .real("traced_pct", |(_, e)| pct(Some(e.traced_share)))
        .real("clock_mhz", |(_, e)| e.during.clock_mhz)
        .real("usual_clock_mhz", |(_, e)| e.usual.clock_mhz.or(e.usual.peers_clock_mhz))
        .real("temp_c", |(_, e)| e.during.temp_c.map(rounded))
        .real("power_w", |(_, e)| e.during.power_w.map(rounded))
        .real("power_limit_w", |(_, e)| e.during.power_limit_w.map(rounded))
        .real("thermal_throttled_pct", |(_, e)| pct(e.during.thermal_share))
        .real("power_capped_pct", |(_, e)| pct(e.during.power_share))
        .real("vram_pct", |(_, e)| pct(e.during.vram_share))
        .real("usual_vram_pct", |(_, e)| pct(e.usual.vram_share))
        .real("vram_taken_mib", |(_, e)| e.vram_taken_mib)
        .integer("new_xid", |(_, e)| e.new_xid.map(i64::from))
        .build()
}
