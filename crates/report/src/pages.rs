//! What every page has, and what the overview and the models' pages share.

use gpublame_analysis::findings::{Findings, GpuSummary, Model, Report};
use gpublame_telemetry::text::count;
use gpublame_telemetry::time::Time;

use crate::capacity::{self, Capacity};
use crate::charts::{Chart, Data, Grid};
use crate::incidents::{self, Incidents};
use crate::pipeline::Pipeline;
use crate::views::{Cell, Table, Tile, or_dash, pct, step};
use crate::window_charts::{self, GPUS_SHOWN};
use crate::{Context, Document, page_name, sections};

/// So many incidents are told with their next step, and the others are rows of a table.
const CARDS: usize = 3;
/// The most rows in the table of GPUs. `report.json` has all.
const GPUS_LISTED: usize = 200;

/// The head and the foot of a page.
pub struct Frame<'a> {
    pub findings: &'a Findings,
    pub context: &'a Context<'a>,
    pub title: String,
    pub window: String,
    /// The model that the page is about.
    model: Option<&'a str>,
}

impl<'a> Frame<'a> {
    pub fn new(
        document: &'a Document,
        context: &'a Context<'a>,
        title: String,
        model: Option<&'a str>,
    ) -> Self {
        let findings = &document.report.findings;
        let window = |(since, until): (Time, Time)| {
            let clock =
                |time: Time, zone| time.format(context.zone, &format!("%Y-%m-%d %H:%M{zone}"));
            format!("{} to {}", clock(since, ""), clock(until, " %Z"))
        };
        let window =
            findings.scope.since.zip(findings.scope.until).map_or("No data".into(), window);
        Frame { findings, context, title, window, model }
    }

    pub fn page_of(&self, model: &str) -> String {
        page_name(model)
    }

    pub fn is_of_a_model(&self) -> bool {
        self.model.is_some()
    }

    pub fn is_about(&self, model: &str) -> bool {
        self.model == Some(model)
    }

    /// With `--model`, the other models are named and have no page.
    pub fn has_page(&self, model: &str) -> bool {
        self.findings.models.iter().any(|own| own.model == model)
    }
}

/// The sections over the whole window, for one model or for all.
pub struct Common<'a> {
    /// Each piece may lead to an incident.
    pub verdict: Vec<(String, Option<usize>)>,
    pub tiles: Vec<Tile>,
    pub pipeline: Pipeline<'a>,
    pub incidents: Incidents<'a>,
    pub charts: Vec<Chart<'a>>,
    pub chart_data: String,
    pub chart_note: String,
    pub gpus: (Table, String),
    pub capacity: Capacity,
    pub alerts: (Table, String),
    pub change: Option<(Table, String)>,
}

fn gpu_table(report: &Report, gpus: &[&GpuSummary]) -> (Table, String) {
    let row = |gpu: &&GpuSummary| {
        let memory = gpu.vram_max_mib.zip(gpu.vram_total_mib).map(|(used, all)| 100.0 * used / all);
        let faults = incidents::numbers(report, |incident| {
            incident.cause.is_gpu_fault() && incident.gpus.contains(&gpu.gpu)
        });
        let names = [
            gpu.label.clone(),
            or_dash(gpu.card.clone()),
            or_dash(Some(gpu.models.join(", ")).filter(|models| !models.is_empty())),
        ];
        let figures = [
            count(gpu.breaches),
            count(gpu.calls),
            or_dash(gpu.util_mean_pct.map(pct)),
            or_dash(memory.map(pct)),
            or_dash(gpu.temp_max_c.map(|degrees| format!("{degrees:.0} °C"))),
            or_dash(gpu.thermal_throttled_pct.map(pct)),
            or_dash(gpu.power_capped_pct.map(pct)),
        ];
        let names = names.map(Cell::from).into_iter().chain([Cell::of_incidents(faults)]);
        names.chain(figures.map(Cell::from)).collect()
    };
    let header = [
        "GPU",
        "Card",
        "Models",
        "Its faults",
        "Breaches caused",
        "Calls",
        "Mean utilisation",
        "Peak memory",
        "Peak temperature",
        "Throttled for heat",
        "At its power limit",
    ];
    let note = match gpus.len() {
        0 => "No GPU has samples that are tied to these calls.".into(),
        1..=GPUS_LISTED => "Those of incidents come first.".into(),
        many => format!("The first {GPUS_LISTED} of {}. report.json lists all.", count(many)),
    };
    (Table::new::<Cell>(&header, 4, gpus.iter().take(GPUS_LISTED).map(row)), note)
}

fn chart_note(report: &Report, gpus: &[&GpuSummary], is_of_a_model: bool) -> String {
    let mut note = format!("A step is {}.", step(report.charts.step_s));
    if !report.incident_details.is_empty() {
        note += " An incident's number leads to its own page, which has finer steps. Where numbers are crowded, zooming shows more.";
    }
    if gpus.len() > GPUS_SHOWN {
        note += &format!(
            " For the {} GPUs, a chart has their mean, those of incidents, the one that differs most, and the range of the others in grey.",
            count(gpus.len())
        );
    }
    let has_allocator = gpus
        .iter()
        .filter_map(|gpu| report.charts.gpus.get(&gpu.gpu))
        .any(|gpu| gpu.fragmented_max_pct.iter().any(Option::is_some));
    if is_of_a_model && !has_allocator {
        note += " Fragmentation is unknown: the driver cannot see it, and the worker exports no allocator statistics.";
    }
    note
}

impl<'a> Common<'a> {
    pub fn new(
        document: &'a Document,
        context: &'a Context<'a>,
        model: Option<&'a Model>,
        verdict: Vec<(String, Option<usize>)>,
        tiles: Vec<Tile>,
    ) -> Self {
        let (report, name) = (&document.report, model.map(|model| model.model.as_str()));
        let gpus = window_charts::ranked_gpus(report, model.map(|model| &model.model));
        let charts = match name {
            Some(name) => {
                let (own, curve) =
                    (report.charts.models.get(name), capacity::curve(document, name));
                window_charts::of_model(report, own, &gpus, curve)
            }
            None => window_charts::of_index(report, &gpus),
        };
        let grid = Grid::new(report.charts.start, report.charts.step_s, report.charts.buckets);
        Common {
            verdict,
            tiles,
            pipeline: Pipeline::of(report, name),
            incidents: Incidents::of(report, context, name, CARDS),
            chart_data: Data::new(grid, &charts).within(report, context, name).json(),
            chart_note: chart_note(report, &gpus, model.is_some()),
            charts,
            gpus: gpu_table(report, &gpus),
            capacity: Capacity::of(document, context.zone, name),
            alerts: sections::alerts(document, context, name),
            change: crate::comparison::section(document, context, name),
        }
    }
}
