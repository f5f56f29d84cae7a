//! All that the pages say of the capacity plan.

use gpublame_analysis::plan::{ModelPlan, Plan};
use gpublame_telemetry::stats::mean;
use gpublame_telemetry::text::{count, counted, list, millis};

use crate::Document;
use crate::views::{Table, or_dash, pct};

fn plan_of<'a>(document: &'a Document, model: &str) -> Option<&'a ModelPlan> {
    document.capacity.as_ref()?.models.iter().find(|own| own.model == model)
}

fn replicas_needed(plan: &Plan, model: &str) -> Option<usize> {
    plan.sizing.as_ref()?.replicas.get(model).copied()
}

/// A model's predicted p95 of a call against its calls a second.
pub fn curve<'a>(document: &'a Document, model: &str) -> Option<&'a [(f64, f64)]> {
    plan_of(document, model).map(|own| &own.curve[..])
}

/// How many replicas a model needs, if that leaves none of its own to spare.
pub fn needs_all_replicas(document: &Document, model: &str) -> Option<usize> {
    let has = plan_of(document, model)?.replicas;
    replicas_needed(document.capacity.as_ref()?, model).filter(|&needed| needed >= has)
}

/// The overview's line on GPUs to buy.
pub struct Purchase {
    pub headline: String,
    pub reason: String,
}

impl Purchase {
    pub fn of(document: &Document) -> Purchase {
        let unknown = |reason| Purchase { headline: "GPUs to buy: unknown".into(), reason };
        let Some(plan) = &document.capacity else {
            return unknown(document.no_capacity.clone().unwrap_or_default());
        };
        if !plan.back_test.holds {
            return unknown("The replay of this window does not match what happened.".into());
        }
        let Some(sizing) = &plan.sizing else { return unknown(plan.verdict.clone()) };
        let Some(needed) = sizing.gpus else {
            let headline = "GPUs to buy: no number is enough".into();
            return Purchase { headline, reason: plan.verdict.clone() };
        };
        let changes = Vec::from_iter(plan.models.iter().filter_map(|own| {
            let needed = replicas_needed(plan, &own.model).filter(|&n| n != own.replicas)?;
            Some(format!("{} from {} to {needed}", own.model, own.replicas))
        }));
        let changes = (!changes.is_empty()).then(|| format!(" Replicas: {}.", list(&changes)));
        Purchase {
            headline: match needed.saturating_sub(plan.gpus) {
                0 => "GPUs to buy: none".into(),
                more => format!("GPUs to buy: {}", count(more)),
            },
            reason: format!(
                "The objective at this window's peak takes {}, and the fleet has {}.{}",
                counted(needed, "GPU"),
                count(plan.gpus),
                changes.unwrap_or_default()
            ),
        }
    }
}

/// The capacity section, of one model or of all.
pub struct Capacity {
    pub verdict: String,
    pub is_doubtful: bool,
    pub table: Table,
    pub notes: Vec<String>,
}

/// The mean of the figures that the table of GPUs gives for a model's GPUs.
fn measured_utilisation(document: &Document, model: &String) -> Option<f64> {
    let own = document.report.gpus.iter().filter(|gpu| gpu.models.contains(model));
    mean(own.filter_map(|gpu| gpu.util_mean_pct))
}

impl Capacity {
    pub fn of(document: &Document, model: Option<&str>) -> Capacity {
        let header = [
            "Model",
            "Routing",
            "Replicas",
            "Needed",
            "Mean utilisation",
            "Budget breaks at",
            "Wait, observed",
            "Wait, replayed",
        ];
        let Some(plan) = &document.capacity else {
            return Capacity {
                verdict: document.no_capacity.clone().unwrap_or_default(),
                is_doubtful: false,
                table: Table::default(),
                notes: vec![],
            };
        };
        let rows = plan
            .models
            .iter()
            .zip(&plan.back_test.models)
            .filter(|(own, _)| model.is_none_or(|model| own.model == model))
            .map(|(own, test)| {
                vec![
                    own.model.clone(),
                    own.routing.name().replace('_', " ")
                        + if own.routing_known { "" } else { " (assumed)" },
                    count(own.replicas),
                    or_dash(replicas_needed(plan, &own.model).map(count)),
                    or_dash(measured_utilisation(document, &own.model).map(pct)),
                    or_dash(own.breaks_at_gpu_util_pct.map(pct)),
                    millis(test.observed_wait_ms),
                    millis(test.replayed_wait_ms),
                ]
            });
        let notes = plan
            .back_test
            .holds
            .then(|| plan.back_test.sentence())
            .into_iter()
            .chain(plan.cost.map(|cost| cost.sentence()))
            .chain(plan.warnings.iter().cloned());
        Capacity {
            verdict: plan.verdict.clone(),
            is_doubtful: !plan.back_test.holds,
            table: Table::new(&header, 2, rows),
            notes: notes.collect(),
        }
    }
}
