//! All that the pages say of the capacity plan.

use gpublame_analysis::plan::{FleetModel, ModelPlan, ModelTest, Order, Plan, PurchaseLine, times};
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
        let Some(order) = plan.orders.first() else { return unknown(plan.verdict.clone()) };
        let Some(purchase) = &order.fewest else {
            let headline = format!("GPUs to buy: none, {}", order.obstacle().unwrap_or_default());
            let reason = plan.sizing.as_ref().map(|sizing| sizing.sentence(1.0));
            return Purchase { headline, reason: reason.unwrap_or_default() };
        };
        if let Some(doubt) = plan.fleet.doubt() {
            return unknown(doubt);
        }
        let change = |line: &PurchaseLine| {
            (line.gpus != line.gpus_today)
                .then(|| format!("{} from {} to {}", line.name(), line.gpus_today, line.gpus))
        };
        let changes = Vec::from_iter(purchase.lines.iter().filter_map(change));
        let changes = (!changes.is_empty()).then(|| format!(": {}", list(&changes)));
        let spare = order.with_spare.as_ref().map(|with_spare| {
            format!(" With a spare for each model it takes {}.", count(with_spare.gpus))
        });
        Purchase {
            headline: match purchase.buy {
                0 if purchase.moved > 0 => format!("GPUs to buy: none, but {}", purchase.action()),
                0 => "GPUs to buy: none".into(),
                more => format!("GPUs to buy: {}", count(more)),
            },
            reason: format!(
                "The fleet has {}, and the objective at this window's peak takes {}{}.{}",
                counted(plan.fleet.gpus, "GPU"),
                count(purchase.gpus),
                changes.unwrap_or_default(),
                spare.unwrap_or_default()
            ),
        }
    }
}

/// The capacity section, of one model or of all.
#[derive(Default)]
pub struct Capacity {
    pub verdict: String,
    pub is_doubtful: bool,
    /// Each has its heading.
    pub tables: Vec<(&'static str, Table)>,
    pub notes: Vec<String>,
}

/// The mean of the figures that the table of GPUs gives for a model's GPUs.
fn measured_utilisation(document: &Document, model: &String) -> Option<f64> {
    let own = document.report.gpus.iter().filter(|gpu| gpu.models.contains(model));
    mean(own.filter_map(|gpu| gpu.util_mean_pct))
}

fn fleet(plan: &Plan, is_shown: impl Fn(&str) -> bool) -> Table {
    let row = |(own, served): (&FleetModel, &ModelPlan)| {
        let fellows = (!own.scales_with.is_empty()).then(|| list(&own.scales_with));
        vec![
            own.model.clone()
                + &fellows.map(|it| format!(", in one pod with {it}")).unwrap_or_default(),
            format!("{}, by {}", count(own.pods), own.pods_known_by.words()),
            format!("{}, by {}", count(own.gpus), own.gpus_known_by.words()),
            or_dash((!own.cards.is_empty()).then(|| list(&own.cards))),
            served.serving.words().into(),
            served.routing.name().replace('_', " ")
                + if served.routing_known { "" } else { " (assumed)" },
        ]
    };
    let models = plan.fleet.models.iter().zip(&plan.models).filter(|it| is_shown(&it.0.model));
    let header = ["Model", "Pods", "GPUs", "Cards", "Serves", "Routing"];
    Table::new(&header, header.len(), models.map(row))
}

fn orders(plan: &Plan) -> Table {
    let row = |order: &Order| {
        let load = format!("{}\u{a0}peak", times(order.load));
        let Some(fewest) = &order.fewest else {
            return vec![
                load,
                order.obstacle().unwrap_or_default(),
                or_dash(None),
                or_dash(None),
                or_dash(None),
            ];
        };
        let [gpus, with_spare] = [Some(fewest), order.with_spare.as_ref()].map(|purchase| {
            purchase.map(|own| match own.cost {
                Some(cost) => format!("{}, at {:.2} an hour", count(own.gpus), cost.an_hour),
                None => count(own.gpus),
            })
        });
        let with_spare = with_spare
            .zip(order.with_spare.as_ref())
            .map(|(gpus, own)| format!("{gpus}: {}", own.shopping_list()));
        let lines = fewest.lines.iter().filter(|line| line.gpus > 0);
        let lines =
            Vec::from_iter(lines.map(|line| format!("{} for {}", count(line.gpus), line.name())));
        vec![load, fewest.shopping_list(), or_dash(gpus), or_dash(with_spare), lines.join(", ")]
    };
    let header = ["Load", "To do", "GPUs", "With a spare for each", "By model and card"];
    Table::new(&header, header.len(), plan.orders.iter().map(row))
}

fn back_test(document: &Document, plan: &Plan, is_shown: impl Fn(&str) -> bool) -> Table {
    let row = |test: &ModelTest| {
        vec![
            test.model.clone(),
            or_dash(measured_utilisation(document, &test.model).map(pct)),
            millis(test.observed_wait_ms),
            millis(test.replayed_wait_ms),
            or_dash(test.observed_p95_ms.map(millis)),
            or_dash(test.replayed_p95_ms.map(millis)),
        ]
    };
    let header = [
        "Model",
        "Mean utilisation",
        "Wait, observed",
        "Wait, replayed",
        "p95, observed",
        "p95, replayed",
    ];
    Table::new(&header, 1, plan.back_test.models.iter().filter(|it| is_shown(&it.model)).map(row))
}

impl Capacity {
    pub fn of(document: &Document, model: Option<&str>) -> Capacity {
        let Some(plan) = &document.capacity else {
            let verdict = document.no_capacity.clone().unwrap_or_default();
            return Capacity { verdict, ..Capacity::default() };
        };
        let is_shown = |name: &str| model.is_none_or(|model| name == model);
        let tables = [
            ("The fleet, and how it is known", fleet(plan, is_shown)),
            ("The GPUs that hold the objective", orders(plan)),
            ("The window beside its replay", back_test(document, plan, is_shown)),
        ];
        let notes = [plan.back_test.sentence()]
            .into_iter()
            .chain(plan.limits.iter().map(|limit| limit.sentence.clone()))
            .chain(plan.warnings.iter().cloned());
        let verdict = [&plan.verdict].into_iter().chain(&plan.culprit_differs);
        Capacity {
            verdict: Vec::from_iter(verdict.map(String::as_str)).join(" "),
            is_doubtful: !plan.back_test.holds || plan.fleet.is_guessed,
            tables: tables.into_iter().filter(|(_, table)| !table.rows.is_empty()).collect(),
            notes: notes.collect(),
        }
    }
}
