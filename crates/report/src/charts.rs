//! What the page's script draws, as JSON.

use std::borrow::Cow;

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
    series: Vec<(Cow<'a, str>, &'a Line)>,
    budget_ms: Option<f64>,
    /// The series that starts hidden, because it would flatten the others.
    hidden: Option<&'static str>,
    /// A line through a scatter.
    curve: Option<&'a [(f64, f64)]>,
}

impl<'a> Chart<'a> {
    pub fn new(title: &'static str, unit: &'static str, series: Vec<(&'a str, &'a Line)>) -> Self {
        let series = series.into_iter().map(|(name, line)| (name.into(), line)).collect();
        Chart {
            title,
            unit,
            shape: Shape::Lines,
            series,
            budget_ms: None,
            hidden: None,
            curve: None,
        }
    }

    pub fn with_budget(self, budget_ms: f64) -> Self {
        Chart { budget_ms: Some(budget_ms), ..self }
    }

    pub fn is_over_time(&self) -> bool {
        !matches!(self.shape, Shape::Scatter)
    }

    fn latency(title: &'static str, lines: &'a Percentiles, report: &Report) -> Self {
        let series = vec![
            ("p50", &lines.p50_ms),
            ("p95", &lines.p95_ms),
            ("p99", &lines.p99_ms),
            ("slowest", &lines.max_ms),
        ];
        Chart {
            hidden: Some("slowest"),
            ..Chart::new(title, "ms", series).with_budget(report.findings.budget_ms)
        }
    }

    pub fn has_data(&self) -> bool {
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
    let mut memory = chart("GPU memory in use, peak", "%", |gpu| &gpu.vram_max_pct);
    let fragmented = chart("", "%", |gpu| &gpu.fragmented_max_pct)
        .series
        .into_iter()
        .filter(|(_, line)| line.iter().any(Option::is_some));
    memory
        .series
        .extend(fragmented.map(|(name, line)| (format!("{name} fragmented").into(), line)));
    let always = [
        chart("GPU utilisation, mean", "%", |gpu| &gpu.util_mean_pct),
        chart("GPU utilisation, busiest minute", "%", |gpu| &gpu.util_peak_pct),
        memory,
        chart("Temperature, peak", "°C", |gpu| &gpu.temp_max_c),
    ];
    let clock = chart("Clock under load, lowest", "MHz", |gpu| &gpu.busy_clock_min_mhz);
    always.into_iter().chain(ever_throttled.then_some(throttled)).chain([clock]).collect()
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
    curve: Option<&'a [(f64, f64)]>,
) -> Vec<Chart<'a>> {
    let mut calls =
        vec![("mean", &model.calls_a_second), ("busiest minute", &model.peak_calls_a_second)];
    calls.retain(|(_, line)| !line.is_empty());
    let own = [
        Chart::latency("Latency of a call", &model.latency, report),
        Chart::new(
            "Waiting against working, mean",
            "ms",
            vec![("work", &model.work_ms), ("wait", &model.wait_ms)],
        ),
        Chart { shape: Shape::Counts, ..Chart::new("Calls a second", "", calls) },
    ];
    let load = vec![
        ("calls a second", &model.calls_a_second),
        ("observed in a step", &model.latency.p95_ms),
    ];
    let load = Chart {
        shape: Shape::Scatter,
        curve,
        budget_ms: Some(report.findings.budget_ms),
        ..Chart::new("p95 of a call against calls a second", "ms", load)
    };
    own.into_iter().chain(of_gpus(report, gpus)).chain([load]).filter(Chart::has_data).collect()
}

/// The data of a page's charts. Times are seconds.
#[derive(Serialize)]
pub struct Data<'a> {
    pub start: i64,
    pub step: i64,
    pub buckets: usize,
    pub zone: &'a str,
    /// Each one's number, start and end.
    pub incidents: Vec<(usize, i64, i64)>,
    pub charts: &'a [Chart<'a>],
}

impl<'a> Data<'a> {
    pub fn of(
        report: &Report,
        context: &Context<'a>,
        charts: &'a [Chart<'a>],
        incidents: &Incidents,
    ) -> Self {
        // A browser knows zones by name. One that is only an offset is added to the times instead.
        let (zone, all) = (context.zone.iana_name(), &report.charts);
        let offset = zone.map_or(context.zone.to_offset(all.start.timestamp()).seconds(), |_| 0);
        let seconds = |time: Time| time.0 / SECOND + i64::from(offset);
        let incidents = incidents
            .shown
            .iter()
            .map(|shown| (shown.number, seconds(shown.incident.start), seconds(shown.incident.end)))
            .collect();
        Data {
            start: seconds(all.start),
            step: all.step_s,
            buckets: all.buckets,
            zone: zone.unwrap_or("UTC"),
            incidents,
            charts,
        }
    }

    /// No `<` is left in it, so it cannot end its script element.
    pub fn json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default().replace('<', "\\u003c")
    }
}
