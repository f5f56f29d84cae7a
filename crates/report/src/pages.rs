//! The index and a model's page.

use askama::Template;
use gpublame_analysis::findings::{Findings, GpuSummary, Model};
use gpublame_telemetry::text::{count, counted, exact_millis, list, millis, percent};
use gpublame_telemetry::time::Time;

use crate::charts::{self, Chart, GPUS_SHOWN};
use crate::sections::{self, Capacity};
use crate::views::{Budget, Incidents, Table, Tile, WaterfallView, or_dash, percentiles};
use crate::{Context, Document, page_name};

const WATERFALLS_SHOWN: usize = 4;
const GROUPS_SHOWN: usize = 50;

/// What every page has.
pub struct Common<'a> {
    findings: &'a Findings,
    context: Context<'a>,
    title: String,
    verdict: String,
    window: String,
    tiles: Vec<Tile>,
    budget: Budget<'a>,
    incidents: Incidents<'a>,
    charts: Vec<Chart<'a>>,
    chart_data: String,
    chart_note: String,
    gpus: Table,
    capacity: Capacity,
    alerts: (Table, String),
    change: Option<(Table, String)>,
    waterfalls: Vec<WaterfallView<'a>>,
    /// Each model's name and page.
    links: Vec<(&'a str, String)>,
    current: Option<&'a str>,
}

impl Common<'_> {
    fn page_of(&self, model: &str) -> String {
        page_name(model)
    }

    fn is_current(&self, model: &str) -> bool {
        self.current == Some(model)
    }
}

fn gpu_table(gpus: &[&GpuSummary]) -> Table {
    let whole =
        |value: Option<f64>, unit: &str| or_dash(value.map(|value| format!("{value:.0}{unit}")));
    let row = |gpu: &&GpuSummary| {
        vec![
            gpu.label.clone(),
            or_dash(gpu.card.clone()),
            or_dash(Some(gpu.models.join(", ")).filter(|models| !models.is_empty())),
            count(gpu.breaches),
            count(gpu.calls),
            whole(gpu.util_mean_pct, "%"),
            whole(
                gpu.vram_max_mib.zip(gpu.vram_total_mib).map(|(used, total)| 100.0 * used / total),
                "%",
            ),
            whole(gpu.temp_max_c, " °C"),
            or_dash(gpu.thermal_throttled_pct.map(|pct| percent(pct / 100.0))),
        ]
    };
    let header = [
        "GPU",
        "Card",
        "Models",
        "Breaches",
        "Calls",
        "Mean utilisation",
        "Peak memory",
        "Peak temperature",
        "Throttled for heat",
    ];
    Table::new(&header, 3, gpus.iter().map(row))
}

fn common<'a>(
    document: &'a Document,
    context: &Context<'a>,
    model: Option<&'a Model>,
    verdict: String,
    tiles: Vec<Tile>,
) -> Common<'a> {
    let report = &document.report;
    let (findings, name) = (&report.findings, model.map(|model| model.model.as_str()));
    let mut gpus: Vec<&GpuSummary> = report
        .gpus
        .iter()
        .filter(|gpu| model.is_none_or(|model| gpu.models.contains(&model.model)))
        .collect();
    gpus.sort_by_key(|gpu| std::cmp::Reverse((gpu.breaches, gpu.calls > 0)));
    let charts = match name {
        Some(name) => report
            .charts
            .models
            .get(name)
            .map(|own| {
                charts::of_model(
                    report,
                    own,
                    &gpus,
                    sections::plan_of(document, name).map(|plan| &plan.curve[..]),
                )
            })
            .unwrap_or_default(),
        None => charts::of_index(report, &gpus),
    };
    let incidents = Incidents::of(findings, context, name);
    let worst =
        report.worst.iter().filter(|worst| name.is_none() || worst.breach.model.as_deref() == name);
    let clock = |time: Option<Time>| time.map(|time| time.format(context.zone, "%Y-%m-%d %H:%M"));
    let zone = findings.scope.until.unwrap_or_default().format(context.zone, "%Z");
    let shown = match gpus.len() {
        0 => " There is no GPU evidence to draw.".into(),
        n if n > GPUS_SHOWN => {
            format!(" Of {n} GPUs, the {GPUS_SHOWN} with most breaches are drawn.")
        }
        _ => String::new(),
    };
    let has_allocator = gpus
        .iter()
        .filter_map(|gpu| report.charts.gpus.get(&gpu.gpu))
        .any(|gpu| gpu.fragmented_max_pct.iter().any(Option::is_some));
    let unseen = if name.is_some() && !has_allocator {
        " Fragmentation is unknown: the driver cannot see it, and the worker exports no allocator statistics."
    } else {
        ""
    };
    Common {
        findings,
        context: *context,
        title: name.unwrap_or("Verifications").into(),
        verdict,
        window: clock(findings.scope.since)
            .zip(clock(findings.scope.until))
            .map_or("No data".into(), |(since, until)| format!("{since} to {until} {zone}")),
        tiles,
        budget: Budget::of(findings, name),
        chart_data: charts::Data::of(report, context, &charts, &incidents).json(),
        chart_note: format!(
            "A step is {}. Numbered bands are the incidents below.{shown}{unseen}",
            millis(report.charts.step_s as f64 * 1e3).replace(".0 ", " ")
        ),
        incidents,
        charts,
        gpus: gpu_table(&gpus),
        capacity: Capacity::of(document, name),
        alerts: sections::alerts(document, context, name),
        change: sections::change(document, context, name),
        waterfalls: worst
            .take(WATERFALLS_SHOWN)
            .map(|worst| WaterfallView::of(worst, findings, context))
            .collect(),
        links: findings
            .models
            .iter()
            .map(|model| (model.model.as_str(), page_name(&model.model)))
            .collect(),
        current: name,
    }
}

/// A row of the ranking: a model, or a stage without one.
struct Ranked<'a> {
    name: &'a str,
    is_model: bool,
    breaches: usize,
    share_pct: f64,
    cells: [String; 5],
}

#[derive(Template)]
#[template(path = "index.html")]
pub struct IndexPage<'a> {
    page: Common<'a>,
    ranking: Vec<Ranked<'a>>,
    groups: Table,
}

impl<'a> IndexPage<'a> {
    pub fn new(document: &'a Document, context: &Context<'a>) -> Self {
        let findings = &document.report.findings;
        let (counts, objective) = (&findings.counts, &findings.objective);
        let trouble =
            format!("{} failed · {} unfinished", count(counts.failed), count(findings.unfinished));
        let spent = objective.error_budget_left.map(|left| {
            if left >= 0.0 {
                format!("{} left", percent(left))
            } else {
                format!("{:.1}× spent", 1.0 - left)
            }
        });
        let target =
            format!("{} within {}", percent(objective.target), exact_millis(findings.budget_ms));
        let tiles = vec![
            Tile::new("Verifications", count(counts.verifications), trouble),
            Tile::new(
                "Breaches",
                count(counts.breaches),
                format!("{} of verifications", or_dash(counts.breach_rate.map(percent))),
            ),
            Tile::latency("Latency, p95", counts.latency),
            Tile {
                is_bad: objective.met == Some(false),
                ..Tile::new("Error budget", or_dash(spent), format!("objective: {target}"))
            },
        ];

        let share = |breaches: usize| breaches as f64 / counts.breaches.max(1) as f64;
        let rank = |name, is_model, breaches, cells: [String; 3]| {
            let [cause, calls, p95] = cells;
            Ranked {
                name,
                is_model,
                breaches,
                share_pct: 100.0 * share(breaches),
                cells: [count(breaches), percent(share(breaches)), cause, calls, p95],
            }
        };
        let models = findings.models.iter().map(|model| {
            let causes: Vec<String> = model
                .causes
                .iter()
                .take(2)
                .map(|cause| format!("{} ({})", cause.root_cause.title(), count(cause.breaches)))
                .collect();
            let causes = or_dash(Some(causes.join(", ")).filter(|causes| !causes.is_empty()));
            rank(
                model.model.as_str(),
                true,
                model.breaches,
                [causes, count(model.calls), or_dash(model.latency.p95_ms.map(millis))],
            )
        });
        let stages =
            findings.stages.iter().filter(|stage| stage.models.is_empty() && stage.breaches > 0);
        let stages = stages.map(|stage| {
            rank(
                stage.stage.as_str(),
                false,
                stage.breaches,
                ["a stage without a model".into(), or_dash(None), or_dash(None)],
            )
        });
        let mut ranking: Vec<Ranked> = models.chain(stages).collect();
        ranking.sort_by_key(|row| std::cmp::Reverse(row.breaches));

        let groups = findings.groups.iter().take(GROUPS_SHOWN).map(|group| {
            let counts = &group.counts;
            let head = [
                or_dash(group.value.clone()),
                count(counts.verifications),
                count(counts.breaches),
                or_dash(counts.breach_rate.map(percent)),
            ];
            head.into_iter().chain(percentiles(counts.latency)).collect()
        });
        let groups = Table::new(
            &[
                findings.by.as_deref().unwrap_or(""),
                "Verifications",
                "Breaches",
                "Rate",
                "p50",
                "p95",
                "p99",
            ],
            1,
            groups,
        );
        IndexPage {
            page: common(document, context, None, findings.verdict.clone(), tiles),
            ranking,
            groups,
        }
    }
}

#[derive(Template)]
#[template(path = "model.html")]
pub struct ModelPage<'a> {
    page: Common<'a>,
    comparison: Table,
    replicas: Table,
}

fn model_verdict(findings: &Findings, model: &Model) -> String {
    let (name, all) = (&model.model, counted(findings.counts.breaches, "breach"));
    let causes: Vec<String> = model
        .causes
        .iter()
        .take(3)
        .map(|cause| format!("{} ({})", cause.root_cause.title(), count(cause.breaches)))
        .collect();
    match (model.breaches, findings.counts.breaches) {
        (0, 0) => format!(
            "No verification missed {}, so {name} caused no breach.",
            exact_millis(findings.budget_ms)
        ),
        (0, _) => format!("{name} caused none of the {all}."),
        (own, _) => format!(
            "{name} caused {} of {all} ({}): {}.",
            count(own),
            percent(model.share),
            list(&causes)
        ),
    }
}

impl<'a> ModelPage<'a> {
    pub fn new(document: &'a Document, context: &Context<'a>, model: &'a Model) -> Self {
        let report = &document.report;
        let coverage = if model.gpu_coverage > 0.0 {
            "of calls have a GPU sample"
        } else {
            "there is no GPU evidence"
        };
        let tiles = vec![
            Tile::new(
                "Calls",
                count(model.calls),
                format!("on {}", counted(model.replicas.len(), "replica")),
            ),
            Tile {
                is_bad: model.breaches > 0,
                ..Tile::new(
                    "Breaches caused",
                    count(model.breaches),
                    format!("{} of all", percent(model.share)),
                )
            },
            Tile::latency("Latency of a call, p95", model.latency),
            sections::pattern(
                report.charts.models.get(&model.model).and_then(|charts| charts.pattern.as_ref()),
            ),
            Tile::new("GPU evidence", percent(model.gpu_coverage), coverage.into()),
        ];

        let comparisons = report
            .charts
            .models
            .get(&model.model)
            .into_iter()
            .flat_map(|charts| &charts.comparisons);
        let comparisons =
            comparisons.filter(|row| row.within_budget.or(row.breaching).is_some()).map(|row| {
                let figure = |value: f64| {
                    if row.unit == "ms" {
                        millis(value)
                    } else {
                        format!("{} {}", count(value.round() as u64), row.unit)
                    }
                };
                vec![
                    row.title.into(),
                    or_dash(row.within_budget.map(figure)),
                    or_dash(row.breaching.map(figure)),
                    sections::correlation(row.correlation),
                ]
            });
        let replicas = model.replicas.iter().map(|replica| {
            let mut gpus =
                or_dash(Some(replica.gpu_labels.join(" or ")).filter(|gpus| !gpus.is_empty()));
            if replica.joined_by == "behaviour" {
                gpus += " (by behaviour)";
            }
            let figures = [
                count(replica.calls),
                count(replica.errors),
                millis(replica.wait_ms),
                millis(replica.work_ms),
                format!("{:.1}", replica.batch),
            ];
            [replica.replica.clone(), gpus, or_dash(replica.card.clone())]
                .into_iter()
                .chain(figures)
                .collect()
        });
        ModelPage {
            page: common(
                document,
                context,
                Some(model),
                model_verdict(&report.findings, model),
                tiles,
            ),
            comparison: Table::new(
                &[
                    "Mean of a call",
                    "Within the budget",
                    "Breaching",
                    "Moves with a call's duration",
                ],
                1,
                comparisons,
            ),
            replicas: Table::new(
                &[
                    "Replica",
                    "GPU",
                    "Card",
                    "Calls",
                    "Errors",
                    "Mean wait",
                    "Mean work",
                    "Mean batch",
                ],
                3,
                replicas,
            ),
        }
    }
}
