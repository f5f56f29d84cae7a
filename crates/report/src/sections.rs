//! Capacity, alerts and change, for the index and for one model.

use gpublame_analysis::findings::{Difference, Pattern, Reading};
use gpublame_analysis::plan::{ModelPlan, times};
use gpublame_telemetry::text::{count, counted, millis, percent};
use gpublame_telemetry::time::{Time, stretch};
use gpublame_watch::Firing;

use crate::views::{Table, Tile, or_dash};
use crate::{Context, Document};

const ALERTS_SHOWN: usize = 20;

pub fn plan_of<'a>(document: &'a Document, model: &str) -> Option<&'a ModelPlan> {
    document.capacity.as_ref()?.models.iter().find(|own| own.model == model)
}

pub struct Capacity {
    pub verdict: String,
    pub is_doubtful: bool,
    pub table: Table,
    pub notes: Vec<String>,
}

impl Capacity {
    pub fn of(document: &Document, model: Option<&str>) -> Capacity {
        let header = [
            "Model",
            "Routing",
            "Replicas",
            "Needed",
            "Busy",
            "GPU utilisation",
            "Budget breaks at",
            "Wait, observed",
            "Wait, replayed",
        ];
        let Some(plan) = &document.capacity else {
            return Capacity {
                verdict: document.no_capacity.clone().unwrap_or_default(),
                is_doubtful: false,
                table: Table::new(&header, 2, [].into_iter()),
                notes: vec![],
            };
        };
        let pct = |pct: Option<f64>| or_dash(pct.map(|pct| format!("{pct:.0}%")));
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
                    or_dash(
                        plan.sizing
                            .as_ref()
                            .and_then(|sizing| sizing.replicas.get(&own.model))
                            .map(|&replicas| count(replicas)),
                    ),
                    pct(Some(100.0 * own.utilisation)),
                    pct(own.gpu_util_pct),
                    pct(own.breaks_at_gpu_util_pct),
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

/// The most severe, and a sentence on all.
pub fn alerts(document: &Document, context: &Context, model: Option<&str>) -> (Table, String) {
    let scope = &document.report.findings.scope;
    let mut all: Vec<&Firing> = document
        .alerts
        .iter()
        .filter(|firing| model.is_none_or(|model| firing.is_about(model)))
        .collect();
    all.sort_by_key(|firing| std::cmp::Reverse(firing.severity as u8));
    let row = |firing: &&Firing| {
        let began_before = scope.since.is_some_and(|since| firing.start <= since);
        let when = stretch(
            firing.start,
            firing.end.or(scope.until).unwrap_or(firing.start),
            context.zone,
            scope.since.zip(scope.until),
        );
        let when = match firing.end {
            None if began_before => "throughout".into(),
            None => when + " and on",
            Some(_) => when,
        };
        vec![
            firing.severity.name().into(),
            firing.name.name().into(),
            when,
            or_dash(firing.finding.subject.model.clone()),
            firing.finding.summary.clone(),
            firing.action.replace('_', " "),
        ]
    };
    let sentence = match all.len() {
        0 => "No alert fired.".into(),
        few @ ..=ALERTS_SHOWN => format!("{}, the most severe first.", counted(few, "firing")),
        many => format!(
            "The {ALERTS_SHOWN} most severe of {}. report.json lists all.",
            counted(many, "firing")
        ),
    };
    (
        Table::new(
            &["Severity", "Alert", "When", "Model", "What", "Action"],
            usize::MAX,
            all.iter().take(ALERTS_SHOWN).map(row),
        ),
        sentence,
    )
}

pub fn change(
    document: &Document,
    context: &Context,
    model: Option<&str>,
) -> Option<(Table, String)> {
    let change = document.change.as_ref()?;
    let row = |difference: &Difference| {
        let (name, figure): (_, fn(f64) -> String) = match difference.figure {
            "verifications" => ("Verifications", |n| count(n as u64)),
            "breach_rate" => ("Breach rate", percent),
            other => (other.trim_end_matches("_ms"), millis),
        };
        let way = if difference.now > difference.before { "▲ higher" } else { "▼ lower" };
        let reading = match difference.reading {
            Reading::Noise => "within noise".into(),
            Reading::Episode => format!("{way}, in a part of the period"),
            Reading::Change => format!("{way} throughout"),
        };
        vec![
            difference.model.as_ref().map_or(name.into(), |model| format!("{model}, {name}")),
            reading,
            figure(difference.before),
            figure(difference.now),
        ]
    };
    let own = change
        .differences
        .iter()
        .filter(|difference| model.is_none() || difference.model.as_deref() == model);
    let table = Table::new(&["Figure", "Reading", "Before", "Now"], 2, own.map(row));
    let clock =
        |time: Option<Time>| or_dash(time.map(|time| time.format(context.zone, "%Y-%m-%d %H:%M")));
    let period = format!("{} to {}", clock(change.since), clock(change.until));
    let sentence = if table.rows.is_empty() {
        format!("There is nothing to compare with from {period}.")
    } else {
        format!("Against {period}.")
    };
    Some((table, sentence))
}

pub fn pattern(pattern: Option<&Pattern>) -> Tile {
    let note = pattern.map(|pattern| {
        format!(
            "{} calls a second, and {} that at the peak",
            pattern.mean_calls_a_second,
            times(
                (10.0 * pattern.peak_calls_a_second / pattern.mean_calls_a_second.max(0.01))
                    .round()
                    / 10.0
            )
        )
    });
    Tile::new(
        "Pattern of use",
        or_dash(pattern.map(|pattern| if pattern.peaky { "Peaky" } else { "Steady" }.into())),
        note.unwrap_or_default(),
    )
}

pub fn correlation(r: Option<f64>) -> String {
    or_dash(r.map(|r| {
        let way = if r > 0.0 { "with it" } else { "against it" };
        match r.abs() {
            ..0.1 => format!("hardly ({r:+.2})"),
            ..0.3 => format!("weakly {way} ({r:+.2})"),
            ..0.6 => format!("{way} ({r:+.2})"),
            _ => format!("strongly {way} ({r:+.2})"),
        }
    }))
}
