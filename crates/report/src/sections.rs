//! The alerts, the change since the period before, and a model's pattern of use.

use gpublame_analysis::Cause;
use gpublame_analysis::findings::{Difference, Incident, Pattern, Reading};
use gpublame_analysis::plan::times;
use gpublame_telemetry::text::{count, counted, millis, percent};
use gpublame_telemetry::time::{MINUTE, Time, stretch};
use gpublame_watch::{Alert, Firing};

use crate::views::{Cell, Table, Tile, or_dash, rate};
use crate::{Context, Document, capacity, incidents};

const ALERTS_SHOWN: usize = 20;
/// An alert on a GPU goes with an incident if it fired within this time of it. Heat builds up before the first breach.
const NEAR_NS: i64 = 5 * MINUTE;

/// Whether an alert was firing during an incident. One on a GPU must be news about a GPU of the incident.
fn goes_with(firing: &Firing, incident: &Incident) -> bool {
    let is_news = incident.during().widened(NEAR_NS).contains(firing.fired.0);
    let is_about_it = firing.finding.subject.gpu.as_ref().is_none_or(|gpu| {
        is_news && firing.alert != Alert::GpuUtilLow && incident.gpus.contains(gpu)
    });
    is_about_it
        && firing.start <= incident.end
        && firing.end.is_none_or(|end| end >= incident.start)
}

/// The alert sees one idle GPU. The report also knows whether its models need it at the peak.
fn action(document: &Document, firing: &Firing) -> String {
    let findings = &document.report.findings;
    let is_idle = firing.alert == Alert::GpuUtilLow;
    let models = findings.models.iter().map(|own| &own.model);
    let reason = models.filter(|model| is_idle && firing.is_about(model)).find_map(|model| {
        let needs = capacity::needs_all_replicas(document, model)
            .map(|needed| format!("{model} needs {} at its peak", counted(needed, "replica")));
        let was_short = findings
            .incidents
            .iter()
            .any(|own| own.cause == Cause::Saturation && !own.everyday && own.involves(model));
        needs.or(was_short.then(|| format!("{model} ran out of capacity in this window")))
    });
    reason.map_or(firing.action.replace('_', " "), |reason| format!("keep it: {reason}"))
}

/// The most severe of some firings, and a sentence on all.
fn alert_table(
    document: &Document,
    context: &Context,
    is_wanted: impl Fn(&Firing) -> bool,
    links_to_incidents: bool,
) -> (Table, String) {
    let (report, scope) = (&document.report, &document.report.findings.scope);
    let mut all = Vec::from_iter(document.alerts.iter().filter(|firing| is_wanted(firing)));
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
        let cells = [
            firing.alert.name().into(),
            firing.severity.name().into(),
            when,
            or_dash(firing.finding.subject.model.clone()),
            firing.finding.summary.clone(),
            action(document, firing),
        ];
        let links = links_to_incidents
            .then(|| Cell::of_incidents(incidents::numbers(report, |own| goes_with(firing, own))));
        cells.map(Cell::from).into_iter().chain(links).collect()
    };
    let mut sentence = match all.len() {
        0 => "No alert fired.".into(),
        few @ ..=ALERTS_SHOWN => format!("{}, the most severe first.", counted(few, "firing")),
        many => format!(
            "The {ALERTS_SHOWN} most severe of {}. report.json lists all.",
            counted(many, "firing")
        ),
    };
    if report.gpus.is_empty() {
        sentence += " There are no GPU samples, so no alert on a GPU could fire.";
    }
    let header = ["Alert", "Severity", "When", "Model", "What", "Action", "Incident"];
    let header = &header[..header.len() - usize::from(!links_to_incidents)];
    (Table::new::<Cell>(header, usize::MAX, all.iter().take(ALERTS_SHOWN).map(row)), sentence)
}

pub fn alerts(document: &Document, context: &Context, model: Option<&str>) -> (Table, String) {
    alert_table(document, context, |firing| model.is_none_or(|model| firing.is_about(model)), true)
}

pub fn alerts_of_incident(
    document: &Document,
    context: &Context,
    incident: &Incident,
) -> (Table, String) {
    let (table, sentence) =
        alert_table(document, context, |firing| goes_with(firing, incident), false);
    (table, sentence.replace("No alert fired.", "No alert fired for it."))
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
        let ratio = pattern.peak_calls_a_second / pattern.mean_calls_a_second.max(1e-12);
        let (mean, peak) =
            (rate(pattern.mean_calls_a_second), times((10.0 * ratio).round() / 10.0));
        format!("{}, and {peak} that at the peak", mean.replacen(' ', " calls ", 1))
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
