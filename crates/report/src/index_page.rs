//! The overview.

use askama::Template;
use gpublame_telemetry::text::{count, exact_millis, millis, percent};

use crate::capacity::Purchase;
use crate::pages::{Common, Frame};
use crate::views::{Table, Tile, or_dash, percentiles};
use crate::{Context, Document, answers, costs, incidents};

const GROUPS_SHOWN: usize = 50;

/// A row of the ranking: a model, or a stage without one.
struct Ranked<'a> {
    name: &'a str,
    is_model: bool,
    breaches: usize,
    share_pct: f64,
    incidents: Vec<usize>,
    cells: [String; 5],
}

#[derive(Template)]
#[template(path = "index.html")]
pub struct IndexPage<'a> {
    frame: Frame<'a>,
    answers: [answers::Answer; 3],
    purchase: Purchase,
    page: Common<'a>,
    ranking: Vec<Ranked<'a>>,
    groups: Table,
    costs: Vec<costs::Part>,
}

impl<'a> IndexPage<'a> {
    pub fn new(document: &'a Document, context: &'a Context<'a>) -> Self {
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
        let rank = |name: &'a str, is_model, breaches, cells: [String; 3]| {
            let [cause, calls, p95] = cells;
            Ranked {
                name,
                is_model,
                breaches,
                incidents: incidents::numbers(&document.report, |incident| match is_model {
                    true => incident.involves(name),
                    false => incident.model.is_none() && incident.stage == name,
                }),
                share_pct: 100.0 * share(breaches),
                cells: [count(breaches), percent(share(breaches)), cause, calls, p95],
            }
        };
        let models = findings.models.iter().map(|model| {
            let causes: Vec<String> = model
                .causes
                .iter()
                .take(2)
                .map(|cause| format!("{} ({})", cause.cause.title(), count(cause.breaches)))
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
        let groups = Table::new::<String>(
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
            frame: Frame::new(document, context, "Verifications".into(), None),
            answers: answers::of(document),
            purchase: Purchase::of(document),
            page: Common::new(
                document,
                context,
                None,
                incidents::verdict(&document.report, context),
                tiles,
            ),
            ranking,
            groups,
            costs: costs::parts(&document.report),
        }
    }
}
