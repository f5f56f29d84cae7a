//! The parts that both kinds of page show, with every figure already in words.

use gpublame_analysis::WaterfallSpan;
use gpublame_analysis::findings::{Findings, Incident, Latency, PathTime, Stage, Worst};
use gpublame_telemetry::text::millis;
use gpublame_telemetry::time::stretch;

use crate::Context;

/// The most incidents, stages and bars of a waterfall on a page. `report.json` has all.
const INCIDENTS_SHOWN: usize = 12;
const STAGES_SHOWN: usize = 14;
const SPANS_SHOWN: usize = 80;

/// The classes and names of the parts of a [`PathTime`].
pub const PHASES: [(&str, &str); 5] = [
    ("wait", "Waiting"),
    ("host", "Host work"),
    ("gpu", "GPU work"),
    ("work", "Model work, undivided"),
    ("other", "No model"),
];

pub fn or_dash(text: Option<String>) -> String {
    text.unwrap_or("–".into())
}

pub fn percentiles(latency: Latency) -> [String; 3] {
    [latency.p50_ms, latency.p95_ms, latency.p99_ms].map(|ms| or_dash(ms.map(millis)))
}

/// A headline figure.
pub struct Tile {
    pub label: String,
    pub value: String,
    pub note: String,
    pub is_bad: bool,
}

impl Tile {
    pub fn new(label: &str, value: String, note: String) -> Tile {
        Tile { label: label.into(), value, note, is_bad: false }
    }

    pub fn latency(label: &str, latency: Latency) -> Tile {
        let [p50, p95, p99] = percentiles(latency);
        Tile::new(label, p95, format!("p50 {p50} · p99 {p99}"))
    }
}

/// A plain table. Columns from `first_figure` on are set to the right.
pub struct Table {
    pub header: Vec<String>,
    pub rows: Vec<Vec<String>>,
    pub first_figure: usize,
}

impl Table {
    pub fn new(
        header: &[&str],
        first_figure: usize,
        rows: impl Iterator<Item = Vec<String>>,
    ) -> Table {
        Table {
            header: header.iter().map(ToString::to_string).collect(),
            rows: rows.collect(),
            first_figure,
        }
    }

    pub fn class(&self, column: &usize) -> &'static str {
        if *column >= self.first_figure { "figure" } else { "" }
    }
}

pub struct IncidentView<'a> {
    /// Its mark on the charts.
    pub number: usize,
    pub incident: &'a Incident,
    pub when: String,
    pub size: String,
    pub link: Option<String>,
}

/// The largest incidents, in the order of time.
pub struct Incidents<'a> {
    pub shown: Vec<IncidentView<'a>>,
    /// What is said of the others.
    pub rest: Option<String>,
}

impl<'a> Incidents<'a> {
    pub fn of(findings: &'a Findings, context: &Context, model: Option<&str>) -> Self {
        let (mut largest, rest) = findings.main_incidents(model, INCIDENTS_SHOWN);
        largest.sort_by_key(|incident| incident.start);
        let view = |(number, incident): (usize, &'a Incident)| IncidentView {
            number,
            incident,
            link: context.link(&incident.worst_trace_id),
            when: stretch(
                incident.start,
                incident.end,
                context.zone,
                findings.scope.since.zip(findings.scope.until),
            ),
            size: incident.size_in_words(),
        };
        Incidents { shown: (1..).zip(largest).map(view).collect(), rest }
    }
}

/// A piece of a bar.
pub struct Segment {
    pub class: &'static str,
    pub width_pct: f64,
    pub title: String,
}

pub struct Bar {
    pub segments: Vec<Segment>,
    pub total: String,
}

pub struct StageView<'a> {
    pub stage: &'a Stage,
    pub within_budget: Bar,
    pub breaching: Bar,
}

/// Where the budget goes.
pub struct Budget<'a> {
    pub stages: Vec<StageView<'a>>,
    pub legend: Vec<(&'static str, &'static str)>,
}

impl<'a> Budget<'a> {
    pub fn of(findings: &'a Findings, model: Option<&str>) -> Self {
        let longest =
            |stage: &Stage| stage.within_budget.total_ms().max(stage.breaching.total_ms());
        let mut stages: Vec<&Stage> = findings
            .stages
            .iter()
            .filter(|stage| model.is_none_or(|model| stage.models.iter().any(|own| own == model)))
            .collect();
        let mut lengths: Vec<f64> = stages.iter().map(|stage| longest(stage)).collect();
        lengths.sort_by(|a, b| b.total_cmp(a));
        let scale = lengths.first().copied().unwrap_or(0.0).max(1e-9);
        let least = lengths.get(STAGES_SHOWN).copied().unwrap_or(0.0).max(scale / 100.0);
        stages.retain(|stage| longest(stage) > least);

        let bar = |time: PathTime| {
            let segment = |((class, name), ms): ((&'static str, &str), f64)| Segment {
                class,
                width_pct: 100.0 * ms / scale,
                title: format!("{name}: {}", millis(ms)),
            };
            let total = if time.total_ms() > 0.0 { millis(time.total_ms()) } else { "–".into() };
            Bar {
                segments: PHASES
                    .into_iter()
                    .zip(time.parts())
                    .filter(|part| part.1 > 0.0)
                    .map(segment)
                    .collect(),
                total,
            }
        };
        let occurs = |phase: usize| {
            stages.iter().any(|stage| {
                stage.within_budget.parts()[phase] + stage.breaching.parts()[phase] > 0.0
            })
        };
        Budget {
            legend: (0..PHASES.len())
                .filter(|&phase| occurs(phase))
                .map(|phase| PHASES[phase])
                .collect(),
            stages: stages
                .iter()
                .map(|&stage| StageView {
                    stage,
                    within_budget: bar(stage.within_budget),
                    breaching: bar(stage.breaching),
                })
                .collect(),
        }
    }
}

pub struct SpanView<'a> {
    pub span: &'a WaterfallSpan,
    pub class: &'static str,
    pub left_pct: f64,
    pub width_pct: f64,
    pub took: String,
}

pub struct WaterfallView<'a> {
    pub worst: &'a Worst,
    pub title: String,
    pub budget_pct: f64,
    pub spans: Vec<SpanView<'a>>,
    pub hidden: usize,
    pub link: Option<String>,
}

impl<'a> WaterfallView<'a> {
    pub fn of(worst: &'a Worst, findings: &Findings, context: &Context) -> Self {
        let (breach, waterfall) = (&worst.breach, &worst.waterfall);
        let place = |ms: f64| (100.0 * ms / waterfall.duration_ms.max(1e-9)).clamp(0.0, 100.0);
        let mut lengths: Vec<f64> = waterfall.spans.iter().map(|span| span.duration_ms).collect();
        lengths.sort_by(|a, b| b.total_cmp(a));
        let least = lengths.get(SPANS_SHOWN).copied().unwrap_or(-1.0);
        let view = |span: &'a WaterfallSpan| SpanView {
            span,
            class: match (span.on_path, span.waited) {
                (true, _) if span.stage == breach.stage => "blamed",
                (true, _) => "on-path",
                (false, true) => "beside",
                (false, false) => "unwaited",
            },
            left_pct: place(span.start_ms),
            width_pct: place(span.start_ms + span.duration_ms) - place(span.start_ms),
            took: millis(span.duration_ms),
        };
        let spans: Vec<SpanView> =
            waterfall.spans.iter().filter(|span| span.duration_ms > least).map(view).collect();
        let (who, when) = (
            breach.model.as_ref().unwrap_or(&breach.stage),
            breach.start.format(context.zone, "%Y-%m-%d %H:%M:%S"),
        );
        WaterfallView {
            worst,
            title: format!(
                "{} at {when} · {who} · {}",
                millis(breach.duration_ms),
                breach.root_cause.title()
            ),
            budget_pct: place(findings.budget_ms),
            link: context.link(&breach.trace_id),
            hidden: waterfall.spans.len() - spans.len(),
            spans,
        }
    }
}
