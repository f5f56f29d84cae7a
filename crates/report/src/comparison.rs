//! The change since an earlier period: one sentence, and a table.

use gpublame_analysis::findings::{Change, Difference, Reading};
use gpublame_telemetry::text::{count, list, millis, percent};
use gpublame_telemetry::time::Time;
use jiff::tz::TimeZone;

use crate::views::{Table, or_dash};
use crate::{Context, Document};

/// The sentence names so many differences.
const NAMED: usize = 4;

/// A figure's name, and its values before and now.
fn in_words(difference: &Difference) -> [String; 3] {
    let (name, figure): (_, fn(f64) -> String) = match difference.figure {
        "verifications" => ("Verifications", |n| count(n as u64)),
        "breach_rate" => ("Breach rate", percent),
        "failure_rate" => ("Failure rate", percent),
        other => (other.trim_end_matches("_ms"), millis),
    };
    let name = difference.model.as_ref().map_or(name.into(), |model| format!("{model}, {name}"));
    [name, figure(difference.before), figure(difference.now)]
}

fn clause(difference: &Difference) -> String {
    let [name, before, now] = in_words(difference);
    let name = match &difference.model {
        Some(model) => format!("{model}'s {}", difference.figure.trim_end_matches("_ms")),
        None => name.to_lowercase(),
    };
    let way = if difference.now > difference.before { "rose" } else { "fell" };
    format!("{name} {way} from {before} to {now}")
}

/// What changed, for a model or for all, in one sentence.
pub fn sentence(change: &Change, zone: &TimeZone, model: Option<&str>) -> String {
    let clock = |time: Option<Time>| or_dash(time.map(|time| time.format(zone, "%Y-%m-%d %H:%M")));
    let period = format!("{} to {}", clock(change.since), clock(change.until));
    let mut judged =
        Vec::from_iter(of(change, model).filter(|own| own.reading != Reading::TooLittleData));
    if judged.is_empty() {
        return format!("There is too little data to compare with {period}.");
    }
    judged.retain(|own| own.reading != Reading::Noise);
    // Of each one's percentiles, the lowest that moved speaks for the others.
    judged.dedup_by(|a, b| {
        a.model == b.model && [a.figure, b.figure].iter().all(|it| it.ends_with("_ms"))
    });
    let mut clauses = Vec::from_iter(judged.into_iter().take(NAMED).map(clause));
    let cards = change.cards.iter().filter(|_| model.is_none());
    clauses.extend(
        cards.map(|[before, now]| format!("the cards went from {} to {}", list(before), list(now))),
    );
    let what =
        if clauses.is_empty() { "nothing changed beyond noise".into() } else { list(&clauses) };
    let hours = if change.is_partial { ", in the hours that both have data for" } else { "" };
    format!("Against {period}{hours}, {what}.")
}

fn of<'a>(change: &'a Change, model: Option<&str>) -> impl Iterator<Item = &'a Difference> {
    change.differences.iter().filter(move |own| model.is_none() || own.model.as_deref() == model)
}

pub fn section(
    document: &Document,
    context: &Context,
    model: Option<&str>,
) -> Option<(Table, String)> {
    let change = document.change.as_ref()?;
    let row = |difference: &Difference| {
        let way = if difference.now > difference.before { "▲ higher" } else { "▼ lower" };
        let reading = match difference.reading {
            Reading::Noise => "within noise".into(),
            Reading::TooLittleData => "too little data".into(),
            Reading::Episode => format!("{way}, in a part of the period"),
            Reading::Change => format!("{way} throughout"),
        };
        let [name, before, now] = in_words(difference);
        vec![name, reading, before, now]
    };
    let table = Table::new(&["Figure", "Reading", "Before", "Now"], 2, of(change, model).map(row));
    Some((table, sentence(change, context.zone, model)))
}
