//! The charts over the whole window, and the choice of the GPUs in them.

use std::cmp::Reverse;

use gpublame_analysis::findings::{
    GpuCharts, GpuSummary, Incident, Line, ModelCharts, Percentiles, Report,
};

use crate::charts::{Chart, Shape};

/// More lines than this cannot be told apart.
pub const GPUS_SHOWN: usize = 8;
const NO_VERIFICATIONS: &str = "There are no verifications in this window.";
const NO_CALLS: &str = "The model has no calls in this window.";

/// The GPUs of a model, or all, with those that matter most first.
///
/// Each incident in turn names one GPU, so that one on many GPUs does not crowd out the others. Those of the
/// verdict begin, and faults of GPUs follow. An incident that names none has the GPUs of its model.
pub fn ranked_gpus<'a>(report: &'a Report, model: Option<&String>) -> Vec<&'a GpuSummary> {
    let findings = &report.findings;
    let is_own = |own: &&Incident| model.is_none_or(|model| own.involves(model));
    let mut incidents = Vec::from_iter(crate::incidents::with_pages(report).filter(is_own));
    incidents.sort_by_key(|own| {
        (!findings.verdict_incidents.contains(&own.number), !own.cause.is_gpu_fault())
    });
    let turn = |gpu: &GpuSummary| {
        let turns = incidents.iter().enumerate().filter_map(|(rank, incident)| {
            let position = match incident.gpus.is_empty() {
                false => incident.gpus.iter().position(|own| *own == gpu.gpu),
                true => {
                    let model = incident.model.as_ref()?;
                    let mut own = report.gpus.iter().filter(|own| own.models.contains(model));
                    own.position(|own| own.gpu == gpu.gpu)
                }
            };
            Some((position?, rank))
        });
        turns.min().unwrap_or((usize::MAX, 0))
    };
    let mut gpus = Vec::from_iter(
        report.gpus.iter().filter(|gpu| model.is_none_or(|model| gpu.models.contains(model))),
    );
    gpus.sort_by_cached_key(|gpu| (turn(gpu), Reverse((gpu.breaches, gpu.calls))));
    gpus
}

fn latency<'a>(title: &'static str, lines: &'a Percentiles, report: &Report) -> Chart<'a> {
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

fn of_gpus<'a>(report: &'a Report, gpus: &[&'a GpuSummary]) -> Vec<Chart<'a>> {
    if gpus.is_empty() {
        return vec![Chart::of_no_gpus()];
    }
    let chart = |title, unit, line: fn(&GpuCharts) -> &Line| {
        let series = gpus
            .iter()
            .take(GPUS_SHOWN)
            .filter_map(|gpu| Some((gpu.label.as_str(), line(report.charts.gpus.get(&gpu.gpu)?))));
        Chart::new(title, unit, series.collect())
    };
    let mut memory = chart("GPU memory in use, peak", "%", |gpu| &gpu.vram_max_pct);
    let fragmented = chart("", "%", |gpu| &gpu.fragmented_max_pct)
        .series
        .into_iter()
        .filter(|(_, line)| line.iter().any(Option::is_some));
    memory
        .series
        .extend(fragmented.map(|(name, line)| (format!("{name} fragmented").into(), line)));
    let mut charts = vec![
        chart("GPU utilisation, mean", "%", |gpu| &gpu.util_mean_pct)
            .or_uncollected("DCGM_FI_DEV_GPU_UTIL"),
        memory.or_uncollected("DCGM_FI_DEV_FB_USED"),
        chart("Temperature, peak", "°C", |gpu| &gpu.temp_max_c)
            .or_uncollected("DCGM_FI_DEV_GPU_TEMP"),
        chart("Throttled for heat", "%", |gpu| &gpu.throttled_pct)
            .or_uncollected("DCGM_FI_DEV_CLOCKS_EVENT_REASONS")
            .or_never(),
        chart("Clock under load, lowest", "MHz", |gpu| &gpu.busy_clock_min_mhz)
            .or_unknown(NO_CLOCK),
    ];
    if report.charts.step_s > 60 && charts[0].blank.is_none() {
        charts.insert(1, chart("GPU utilisation, busiest minute", "%", |gpu| &gpu.util_peak_pct));
    }
    charts
}

pub const NO_CLOCK: &str = "No sample of a busy GPU has it. Either they were all idle, or `DCGM_FI_DEV_SM_CLOCK` is not collected.";

pub fn of_index<'a>(report: &'a Report, gpus: &[&'a GpuSummary]) -> Vec<Chart<'a>> {
    let charts = &report.charts;
    let counts = vec![("verifications", &charts.verifications), ("breaches", &charts.breaches)];
    let counts = Chart::new("Verifications and breaches in each step", "", counts).of_counts();
    let own = [
        latency("Latency against the budget", &charts.latency, report).or_unknown(NO_VERIFICATIONS),
        Chart { culprits: vec![1], ..counts }.or_unknown(NO_VERIFICATIONS),
    ];
    own.into_iter().chain(of_gpus(report, gpus)).collect()
}

pub fn of_model<'a>(
    report: &'a Report,
    model: Option<&'a ModelCharts>,
    gpus: &[&'a GpuSummary],
    curve: Option<&'a [(f64, f64)]>,
) -> Vec<Chart<'a>> {
    let Some(model) = model else {
        return vec![Chart::new("Latency of a call", "ms", vec![]).or_unknown(NO_CALLS)];
    };
    let mut calls =
        vec![("mean", &model.calls_a_second), ("busiest minute", &model.peak_calls_a_second)];
    calls.retain(|(_, line)| !line.is_empty());
    let phases = vec![("work", &model.work_ms), ("wait", &model.wait_ms)];
    let own = [
        latency("Latency of a call", &model.latency, report),
        Chart::new("Waiting against working, mean", "ms", phases),
        Chart::new("Calls a second", "", calls).of_counts(),
    ];
    let load = vec![
        ("calls a second", &model.calls_a_second),
        ("observed in a step", &model.latency.p95_ms),
    ];
    let load = Chart {
        shape: Shape::Scatter,
        curve,
        ..Chart::new("p95 of a call against calls a second", "ms", load)
    };
    let load = load.with_budget(report.findings.budget_ms).or_unknown(NO_CALLS);
    let own = own.into_iter().map(|chart| chart.or_unknown(NO_CALLS));
    own.chain(of_gpus(report, gpus)).chain([load]).collect()
}
