//! The charts over the whole window, and the choice of the GPUs in them.

use gpublame_telemetry::stats::mean;
use std::borrow::Cow;
use std::cmp::Reverse;

use gpublame_analysis::findings::{
    GpuCharts, GpuSummary, Incident, Line, ModelCharts, Percentiles, Report,
};

use crate::charts::{Chart, Shape};

/// More lines than this cannot be told apart. Of more GPUs, one fewer are named.
pub const GPUS_SHOWN: usize = 4;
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

/// One figure of some lines in each bucket.
fn summed(lines: &[&Line], figure: fn(Vec<f64>) -> Option<f64>) -> Line {
    let buckets = lines.iter().map(|line| line.len()).max().unwrap_or(0);
    let at = |bucket: usize| {
        figure(lines.iter().filter_map(|line| Some(f64::from((*line.get(bucket)?)?))).collect())
    };
    (0..buckets)
        .map(|bucket| at(bucket).map(|value| ((value * 100.0).round() / 100.0) as f32))
        .collect()
}

/// The charts of some GPUs, which are in the order of [`ranked_gpus`].
struct GpuLines<'a, 'g> {
    report: &'a Report,
    gpus: &'g [&'a GpuSummary],
}

impl<'a> GpuLines<'a, '_> {
    fn had_a_fault(&self, gpu: &GpuSummary) -> bool {
        crate::incidents::with_pages(self.report)
            .any(|own| own.cause.is_gpu_fault() && own.gpus.contains(&gpu.gpu))
    }

    /// A line for each of a few GPUs. Of many it has the mean, the culprits, the one that differs most, and the range of the rest.
    fn chart(
        &self,
        title: &'static str,
        unit: &'static str,
        line: fn(&GpuCharts) -> &Line,
    ) -> Chart<'a> {
        let of_gpu =
            |&gpu: &&'a GpuSummary| Some((gpu, line(self.report.charts.gpus.get(&gpu.gpu)?)));
        let mut peers = Vec::from_iter(self.gpus.iter().filter_map(of_gpu));
        let labelled = |some: Vec<(&'a GpuSummary, &'a Line)>| {
            Chart::new(
                title,
                unit,
                some.into_iter().map(|(gpu, line)| (gpu.label.as_str(), line)).collect(),
            )
        };
        if peers.len() <= GPUS_SHOWN {
            return labelled(peers);
        }
        let lines =
            |some: &[(&GpuSummary, &'a Line)]| Vec::from_iter(some.iter().map(|(_, line)| *line));
        let middle = summed(&lines(&peers), mean);
        let distance = |line: &Line| -> f32 {
            line.iter()
                .zip(&middle)
                .filter_map(|(own, all)| Some(((*own)? - (*all)?).powi(2)))
                .sum()
        };
        let mut named = Vec::from_iter(
            peers.extract_if(.., |(gpu, _)| self.had_a_fault(gpu)).take(GPUS_SHOWN - 2),
        );
        let furthest =
            (0..peers.len()).max_by(|&a, &b| distance(peers[a].1).total_cmp(&distance(peers[b].1)));
        named.extend(furthest.filter(|&at| distance(peers[at].1) > 0.0).map(|at| peers.remove(at)));

        let mut chart = labelled(named);
        chart.series.insert(0, (format!("mean of {}", self.gpus.len()).into(), Cow::Owned(middle)));
        chart.range = Some([chart.series.len(), chart.series.len() + 1]);
        chart.series.push((
            "others, highest".into(),
            Cow::Owned(summed(&lines(&peers), |all| all.into_iter().reduce(f64::max))),
        ));
        chart.series.push((
            "others, lowest".into(),
            Cow::Owned(summed(&lines(&peers), |all| all.into_iter().reduce(f64::min))),
        ));
        chart
    }

    /// Utilisation, memory and temperature.
    fn main(&self) -> Vec<Chart<'a>> {
        if self.gpus.is_empty() {
            return vec![Chart::of_no_gpus()];
        }
        let mut memory = self.chart("GPU memory in use, peak", "%", |gpu| &gpu.vram_max_pct);
        let fragmented = self.chart("", "%", |gpu| &gpu.fragmented_max_pct);
        let shown = fragmented.series.into_iter().take(if fragmented.range.is_some() {
            1
        } else {
            GPUS_SHOWN
        });
        let known = shown.filter(|(_, line)| line.iter().any(Option::is_some));
        memory.series.extend(known.map(|(name, line)| (format!("{name} fragmented").into(), line)));
        vec![
            self.chart("GPU utilisation, mean", "%", |gpu| &gpu.util_mean_pct)
                .or_uncollected("DCGM_FI_DEV_GPU_UTIL"),
            memory.or_uncollected("DCGM_FI_DEV_FB_USED"),
            self.chart("Temperature, peak", "°C", |gpu| &gpu.temp_max_c)
                .or_uncollected("DCGM_FI_DEV_GPU_TEMP"),
        ]
    }

    /// Throttling, the clock, and the busiest minutes.
    fn further(&self) -> Vec<Chart<'a>> {
        if self.gpus.is_empty() {
            return vec![];
        }
        let throttled = |title, line| {
            self.chart(title, "%", line)
                .or_uncollected("DCGM_FI_DEV_CLOCKS_EVENT_REASONS")
                .or_never()
        };
        let mut charts = vec![
            throttled("Throttled for heat", |gpu| &gpu.throttled_pct),
            throttled("Throttled by its power limit", |gpu| &gpu.power_capped_pct),
            self.chart("Clock under load, lowest", "MHz", |gpu| &gpu.busy_clock_min_mhz)
                .or_unknown(NO_CLOCK),
        ];
        let busiest = self
            .chart("GPU utilisation, busiest minute", "%", |gpu| &gpu.util_peak_pct)
            .or_unknown("");
        charts.extend(Some(busiest).filter(|chart| chart.blank.is_none()));
        charts
    }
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
    let gpus = GpuLines { report, gpus };
    own.into_iter().chain(gpus.main()).chain(gpus.further()).collect()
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
    let phases = Chart::new("Waiting against working, mean", "ms", phases).or_unknown(NO_CALLS);
    let gpus = GpuLines { report, gpus };
    own.chain(gpus.main()).chain([phases]).chain(gpus.further()).chain([load]).collect()
}
