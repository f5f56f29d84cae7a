//! What the page's script draws, as JSON.

use gpublame_analysis::findings::{GpuCharts, GpuSummary, Line, ModelCharts, Percentiles, Report};
use gpublame_telemetry::time::{SECOND, Time};
use serde::Serialize;

use crate::Context;
use crate::views::Incidents;

/// More lines than this cannot be told apart.
pub const GPUS_SHOWN: usize = 8;

#[derive(Debug, Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Shape {
    Lines,
    /// Lines in which no value means none, and not unknown.
    Counts,
    /// The second series against the first.
    Scatter,
}

#[derive(Debug, Serialize)]
pub struct Chart<'a> {
    pub title: &'static str,
    unit: &'static str,
    shape: Shape,
    series: Vec<(&'a str, &'a Line)>,
    budget_ms: Option<f64>,
}

impl<'a> Chart<'a> {
    fn new(title: &'static str, unit: &'static str, series: Vec<(&'a str, &'a Line)>) -> Self {
        Chart { title, unit, shape: Shape::Lines, series, budget_ms: None }
    }

    fn latency(title: &'static str, lines: &'a Percentiles, report: &Report) -> Self {
        let series = vec![("p50", &lines.p50_ms), ("p95", &lines.p95_ms), ("p99", &lines.p99_ms)];
        Chart { budget_ms: Some(report.findings.budget_ms), ..Chart::new(title, "ms", series) }
    }

    fn has_data(&self) -> bool {
        self.series.iter().any(|(_, line)| line.iter().any(Option::is_some))
    }
}

fn of_gpus<'a>(report: &'a Report, gpus: &[&'a GpuSummary]) -> Vec<Chart<'a>> {
    let chart = |title, unit, line: fn(&GpuCharts) -> &Line| {
        let series = gpus
            .iter()
            .take(GPUS_SHOWN)
            .filter_map(|gpu| Some((gpu.label.as_str(), line(report.charts.gpus.get(&gpu.gpu)?))));
        Chart::new(title, unit, series.collect())
    };
    let throttled = chart("Samples throttled for heat", "%", |gpu| &gpu.throttled_pct);
    let ever_throttled =
        throttled.series.iter().any(|(_, line)| line.iter().any(|value| *value > Some(0.0)));
    let always = [
        chart("GPU utilisation, mean", "%", |gpu| &gpu.util_mean_pct),
        chart("GPU memory in use, peak", "%", |gpu| &gpu.vram_max_pct),
        chart("Temperature, peak", "°C", |gpu| &gpu.temp_max_c),
        chart("Clock under load, lowest", "MHz", |gpu| &gpu.busy_clock_min_mhz),
    ];
    always.into_iter().chain(ever_throttled.then_some(throttled)).collect()
}

pub fn of_index<'a>(report: &'a Report, gpus: &[&'a GpuSummary]) -> Vec<Chart<'a>> {
    let charts = &report.charts;
    let counts = vec![("verifications", &charts.verifications), ("breaches", &charts.breaches)];
    let own = [
        Chart::latency("Latency against the budget", &charts.latency, report),
        Chart {
            shape: Shape::Counts,
            ..Chart::new("Verifications and breaches in each step", "", counts)
        },
    ];
    own.into_iter().chain(of_gpus(report, gpus)).filter(Chart::has_data).collect()
}

pub fn of_model<'a>(
    report: &'a Report,
    model: &'a ModelCharts,
    gpus: &[&'a GpuSummary],
) -> Vec<Chart<'a>> {
    let own = [
        Chart::latency("Latency of a call", &model.latency, report),
        Chart::new(
            "Waiting against working, mean",
            "ms",
            vec![("work", &model.work_ms), ("wait", &model.wait_ms)],
        ),
        Chart {
            shape: Shape::Counts,
            ..Chart::new("Calls a second", "", vec![("calls a second", &model.calls_a_second)])
        },
    ];
    let load = vec![("calls a second", &model.calls_a_second), ("p95", &model.latency.p95_ms)];
    let load = Chart {
        shape: Shape::Scatter,
        budget_ms: Some(report.findings.budget_ms),
        ..Chart::new("Load against latency: p95 at each step's calls a second", "ms", load)
    };
    own.into_iter().chain(of_gpus(report, gpus)).chain([load]).filter(Chart::has_data).collect()
}

/// The data of a page's charts. No `<` is left in it, so it cannot end its script element.
pub fn json(report: &Report, context: &Context, charts: &[Chart], incidents: &Incidents) -> String {
    // A browser knows zones by name. One that is only an offset is added to the times instead.
    let zone = context.zone.iana_name();
    let offset =
        zone.map_or(context.zone.to_offset(report.charts.start.timestamp()).seconds(), |_| 0);
    let seconds = |time: Time| time.0 / SECOND + i64::from(offset);
    let marks: Vec<_> = incidents
        .shown
        .iter()
        .map(|shown| (shown.number, seconds(shown.incident.start), seconds(shown.incident.end)))
        .collect();

    #[derive(Serialize)]
    struct Data<'a> {
        start: i64,
        step: i64,
        buckets: usize,
        zone: &'a str,
        incidents: Vec<(usize, i64, i64)>,
        charts: &'a [Chart<'a>],
    }
    let all = &report.charts;
    let data = Data {
        start: seconds(all.start),
        step: all.step_s,
        buckets: all.buckets,
        zone: zone.unwrap_or("UTC"),
        incidents: marks,
        charts,
    };
    serde_json::to_string(&data).unwrap_or_default().replace('<', "\\u003c")
}
