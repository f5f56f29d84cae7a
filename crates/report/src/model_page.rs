//! A model's page.

use askama::Template;
use gpublame_analysis::findings::{Findings, Model, Worst};
use gpublame_telemetry::text::{count, counted, exact_millis, list, millis, percent};

use crate::pages::{Common, Frame};
use crate::views::{Table, Tile, or_dash, pct};
use crate::waterfalls::{Scale, WaterfallView};
use crate::{Context, Document, sections};

#[derive(Template)]
#[template(path = "model.html")]
pub struct ModelPage<'a> {
    frame: Frame<'a>,
    page: Common<'a>,
    waterfalls: Vec<WaterfallView<'a>>,
    comparison: Table,
    replicas: Table,
}

fn model_verdict(findings: &Findings, model: &Model) -> String {
    let (name, all) = (&model.model, counted(findings.counts.breaches, "breach"));
    let causes: Vec<String> = model
        .causes
        .iter()
        .take(3)
        .map(|cause| format!("{} ({})", cause.cause.title(), count(cause.breaches)))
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
    pub fn new(document: &'a Document, context: &'a Context<'a>, model: &'a Model) -> Self {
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
        let comparisons = comparisons.map(|row| {
            let figure = |value: f64| {
                if row.unit == "ms" {
                    millis(value)
                } else if row.unit == "%" {
                    pct(value)
                } else {
                    format!("{} {}", count(value.round() as u64), row.unit)
                }
            };
            vec![
                if row.unit == "ms" {
                    row.title.into()
                } else {
                    format!("{}, as a call ended", row.title)
                },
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
            [
                gpublame_analysis::replica_in_words(&replica.service, &replica.replica),
                gpus,
                or_dash(replica.card.clone()),
            ]
            .into_iter()
            .chain(figures)
            .collect()
        });
        let worst =
            report.worst.iter().filter(|own| own.breach.model.as_ref() == Some(&model.model));
        let waterfall = |worst: &'a Worst| {
            Scale { report, context, width_ms: worst.waterfall.duration_ms }.of_an_incident(worst)
        };
        let verdict = vec![(model_verdict(&report.findings, model), None)];
        ModelPage {
            frame: Frame::new(document, context, model.model.clone(), Some(&model.model)),
            page: Common::new(document, context, Some(model), verdict, tiles),
            waterfalls: worst.map(waterfall).collect(),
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
            replicas: Table::new::<String>(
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
