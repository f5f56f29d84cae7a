//! The alerts, and a model's pattern of use.

use gpublame_analysis::Cause;
use gpublame_analysis::findings::{Incident, Pattern};
use gpublame_analysis::plan::times;
use gpublame_telemetry::text::counted;
use gpublame_telemetry::time::{MINUTE, Time, stretch};
use gpublame_watch::{Alert, Firing};

use crate::views::{Cell, Table, Tile, or_dash, rate};
use crate::{Context, Document, capacity, incidents};

const ALERTS_SHOWN: usize = 20;
/// An alert on a GPU goes with an incident if it fired within this time of it. Heat builds up before the first breach.
const NEAR_NS: i64 = 5 * MINUTE;
/// An alert on a rate fires within this time of the verification that tipped it.
const SETTLED_NS: i64 = MINUTE;

/// Whether an alert is an incident's own, and not one that another incident set off.
fn goes_with(firing: &Firing, incident: &Incident) -> bool {
    let subject = &firing.finding.subject;
    let is_about_it = match firing.alert {
        Alert::TelemetryGone => subject.gpu.as_ref().is_none_or(|gpu| incident.gpus.contains(gpu)),
        Alert::GpuUtilLow => false,
        Alert::BreachRate | Alert::FailureRate | Alert::BurnRate => {
            let has_its_kind = match firing.alert {
                Alert::BreachRate => incident.breaches > 0,
                Alert::FailureRate => incident.failed > 0,
                _ => true,
            };
            // The budget burns over hours, so that alert is an incident's only if its trouble began with it.
            let began_with_it =
                firing.alert != Alert::BurnRate || firing.start.0 >= incident.start.0 - NEAR_NS;
            has_its_kind
                && began_with_it
                && (incident.start.0..=incident.end.0 + SETTLED_NS).contains(&firing.fired.0)
                && subject.model.as_ref().is_none_or(|model| incident.involves(model))
                && (subject.site.is_none() || subject.site == incident.site)
        }
        of_a_gpu => {
            (of_a_gpu == Alert::GpuUtilHigh || incident.cause.is_gpu_fault())
                && incident.during().widened(NEAR_NS).contains(firing.fired.0)
                && subject.gpu.as_ref().is_some_and(|gpu| incident.gpus.contains(gpu))
        }
    };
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
    reason.map_or(firing.action_in_words(), |reason| format!("keep it: {reason}"))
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
        let date = |time: Time| time.format(context.zone, "%F");
        let last = scope.until.map(|until| Time(until.0 - 1));
        let is_one_day =
            [scope.since, last].iter().flatten().all(|&edge| date(edge) == date(firing.fired));
        let cells = [
            firing.alert.title().into(),
            firing.severity.name().into(),
            firing
                .fired
                .format(context.zone, if is_one_day { "%H:%M:%S" } else { "%Y-%m-%d %H:%M" }),
            when,
            or_dash(firing.finding.subject.model.clone()),
            firing.summary_with_place(),
            action(document, firing),
            // A pager and the config know it by this name.
            firing.alert.name().into(),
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
    let header =
        ["Alert", "Severity", "Fired", "Trouble", "Model", "What", "Action", "Rule", "Incident"];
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
    let was_firing = |it: &Firing| {
        it.alert.is_a_rate()
            && it.fired < incident.start
            && it.end.is_none_or(|end| end > incident.start)
    };
    let earlier = if document.alerts.iter().any(was_firing) {
        " One on the rate was still firing from before."
    } else {
        ""
    };
    (table, sentence.replace("No alert fired.", &format!("No alert fired for it.{earlier}")))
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
