//! All that the pages say of the capacity plan.

use gpublame_analysis::plan::{FleetModel, ModelPlan, ModelTest, Plan, times};
use gpublame_telemetry::text::{count, counted, list, millis};
use jiff::tz::TimeZone;

use crate::Document;
use crate::views::{Table, or_dash};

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

/// The plan if its back-test holds, and else why there is none to rely on.
pub fn trusted(document: &Document) -> Result<&Plan, &str> {
    match &document.capacity {
        Some(plan) if plan.back_test.holds => Ok(plan),
        Some(_) => Err("The replay of this window does not match what happened."),
        None => Err(document.no_capacity.as_deref().unwrap_or_default()),
    }
}

/// The overview's line on GPUs to buy.
pub struct Purchase {
    pub headline: String,
    pub reason: String,
}

impl Purchase {
    pub fn of(document: &Document) -> Purchase {
        let unknown = |reason| Purchase { headline: "GPUs to buy: unknown".into(), reason };
        let plan = match trusted(document) {
            Ok(plan) => plan,
            Err(why) => return unknown(why.into()),
        };
        let Some(order) = plan.orders.first() else { return unknown(plan.verdict.clone()) };
        let Some(purchase) = &order.fewest else {
            let headline = format!("GPUs to buy: none, {}", order.obstacle().unwrap_or_default());
            let reason = plan.sizing.as_ref().map(|sizing| sizing.sentence(1.0));
            return Purchase { headline, reason: reason.unwrap_or_default() };
        };
        if let Some(doubt) = plan.fleet.doubt() {
            return unknown(doubt);
        }
        let mut reason = format!(
            "The fleet has {}, and the usual peak takes {}: {}.",
            counted(plan.fleet.gpus, "GPU"),
            count(purchase.gpus),
            purchase.action()
        );
        let surge = plan
            .surge
            .as_ref()
            .and_then(|surge| Some((&surge.model, surge.order.fewest.as_ref()?)));
        reason.extend(surge.map(|(model, own)| {
            format!(" A surge like that at {model} takes {}: {}.", count(own.gpus), own.action())
        }));
        reason.extend(plan.headroom.iter().filter_map(|own| {
            Some(format!(" The objective holds up to {} this window's peak.", times(own.load?)))
        }));
        let more = |gpus: usize| if gpus == 0 { "none".into() } else { count(gpus) };
        let for_surges = surge
            .filter(|(_, own)| own.buy > purchase.buy)
            .map(|(_, own)| format!(", or {} to hold a surge", count(own.buy)));
        Purchase {
            headline: format!(
                "GPUs to buy: {}{}",
                more(purchase.buy),
                for_surges.unwrap_or_default()
            ),
            reason,
        }
    }
}

/// The capacity section, of one model or of all.
#[derive(Default)]
pub struct Capacity {
    pub verdict: String,
    pub is_doubtful: bool,
    /// What saves GPUs, what to buy, and how far to trust that.
    pub remedies: Vec<String>,
    pub shopping: Table,
    pub trust: Vec<String>,
    /// What that rests on. Each table has its heading.
    pub tables: Vec<(&'static str, Table)>,
    pub notes: Vec<String>,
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

fn table_of(mut rows: Vec<Vec<String>>, first_figure: usize) -> Table {
    let header = rows.remove(0);
    Table::new(&Vec::from_iter(header.iter().map(String::as_str)), first_figure, rows.into_iter())
}

fn back_test(plan: &Plan, is_shown: impl Fn(&str) -> bool) -> Table {
    let row = |test: &ModelTest| {
        vec![
            test.model.clone(),
            millis(test.observed_wait_ms),
            millis(test.replayed_wait_ms),
            or_dash(test.observed_p95_ms.map(millis)),
            or_dash(test.replayed_p95_ms.map(millis)),
        ]
    };
    let header = ["Model", "Wait, observed", "Wait, replayed", "p95, observed", "p95, replayed"];
    Table::new(&header, 1, plan.back_test.models.iter().filter(|it| is_shown(&it.model)).map(row))
}

impl Capacity {
    pub fn of(document: &Document, zone: &TimeZone, model: Option<&str>) -> Capacity {
        let Some(plan) = &document.capacity else {
            let verdict = document.no_capacity.clone().unwrap_or_default();
            return Capacity { verdict, ..Capacity::default() };
        };
        let is_shown = |name: &str| model.is_none_or(|model| name == model);
        let tables = [
            ("GPUs by model and card", table_of(plan.orders_table(zone), 1)),
            ("The fleet, and how it is known", fleet(plan, is_shown)),
            ("The window beside its replay", back_test(plan, is_shown)),
        ];
        let notes = [plan.back_test.sentence()]
            .into_iter()
            .chain(plan.limits.iter().map(|limit| limit.sentence.clone()))
            .chain(plan.warnings.iter().cloned());
        let verdict = [&plan.verdict]
            .into_iter()
            .chain(&plan.culprit_differs)
            .chain(plan.forecast.iter().map(|own| &own.sentence));
        Capacity {
            verdict: Vec::from_iter(verdict.map(String::as_str)).join(" "),
            is_doubtful: !plan.back_test.holds || plan.fleet.is_guessed,
            tables: tables.into_iter().filter(|(_, table)| !table.rows.is_empty()).collect(),
            notes: notes.collect(),
            remedies: plan.remedies_in_words(),
            shopping: table_of(plan.shopping_table(zone), usize::MAX),
            trust: [&plan.trust].into_iter().chain(&plan.undecided).cloned().collect(),
        }
    }
}
