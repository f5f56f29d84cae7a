//! The findings, for a terminal.

use std::collections::BTreeSet;

use gpublame_analysis::findings::{Findings, Incident, Latency};
use gpublame_analysis::{Cause, Reason};
use gpublame_telemetry::text::{count, millis, percent};
use gpublame_telemetry::time::stretch;
use jiff::tz::TimeZone;

use crate::output::{Page, cell};

/// The most incidents and groups that a terminal gets. JSON and CSV have all.
const INCIDENTS_SHOWN: usize = 10;
const GROUPS_SHOWN: usize = 20;

fn percentiles(latency: Latency) -> [String; 3] {
    [latency.p50_ms, latency.p95_ms, latency.p99_ms].map(|ms| cell(ms.map(millis)))
}

/// A reason is named only where it says more than its cause.
pub fn cause_in_words(cause: Cause, reason: Option<Reason>) -> String {
    let detail =
        reason.filter(|reason| *reason != Reason::Xid && !reason.title().contains(cause.title()));
    detail.map_or(cause.title().into(), |reason| {
        format!("{} ({})", cause.title(), reason.name().replace('_', " "))
    })
}

/// `flags` are those that a suggested command needs in order to give the same answer.
pub fn page(findings: &Findings, zone: &TimeZone, flags: &str) -> Page {
    let mut page = Page::default();
    page.line(&findings.verdict);
    if findings.counts.verifications == 0 {
        return page;
    }
    let [p50, p95, p99] = percentiles(findings.counts.latency);
    page.heading(format!("Latency    p50 {p50}, p95 {p95}, p99 {p99}"));
    page.line(format!("Objective  {}", findings.objective.sentence(findings.budget_ms)));
    page.line(format!(
        "Data       through {}",
        cell(findings.scope.data_through.map(|time| format!("{time:.0}")))
    ));

    let models = findings.models.iter().map(|model| {
        let head = [
            model.model.clone(),
            count(model.breaches),
            percent(model.share),
            cell(model.causes.first().map(|cause| cause.cause.title())),
        ];
        head.into_iter().chain([count(model.calls)]).chain(percentiles(model.latency)).collect()
    });
    if !findings.models.is_empty() {
        page.line("").table(
            &["Model", "Breaches", "Share", "Main cause", "Calls", "p50", "p95", "p99"],
            models,
        );
    }
    let mut others: Vec<_> = findings
        .stages
        .iter()
        .filter(|stage| stage.models.is_empty() && stage.breaches > 0)
        .collect();
    others.sort_by_key(|stage| std::cmp::Reverse(stage.breaches));
    if !others.is_empty() {
        let share = |breaches: usize| percent(breaches as f64 / findings.counts.breaches as f64);
        let rows = others
            .iter()
            .take(GROUPS_SHOWN)
            .map(|stage| vec![stage.stage.clone(), count(stage.breaches), share(stage.breaches)]);
        page.line("").table(&["Stage without a model", "Breaches", "Share"], rows);
    }
    if let Some(key) = &findings.by {
        let rows = findings.groups.iter().take(GROUPS_SHOWN).map(|group| {
            let counts = &group.counts;
            let head = [
                cell(group.value.as_ref()),
                count(counts.verifications),
                count(counts.breaches),
                cell(counts.breach_rate.map(percent)),
            ];
            head.into_iter().chain(percentiles(counts.latency)).collect()
        });
        page.line("").table(&[key, "Verifications", "Breaches", "Rate", "p50", "p95", "p99"], rows);
    }

    let standing = Vec::from_iter(findings.changes.iter().filter(|change| change.stands()));
    if !standing.is_empty() {
        page.heading(format!("Standing changes (gpublame changes{flags})"));
        for change in standing.into_iter().take(INCIDENTS_SHOWN) {
            page.line(format!("  {} {}", change.sentence(zone), change.cost_in_words()));
        }
    }

    let (largest, rest) = findings.main_incidents(None, INCIDENTS_SHOWN);
    for incident in largest {
        let when = stretch(
            incident.start,
            incident.end,
            zone,
            findings.scope.since.zip(findings.scope.until),
        );
        page.heading(format!("{when}  {}", incident.title()));
        let (cause, confidence) =
            (cause_in_words(incident.cause, incident.reason), incident.confidence.name());
        page.line(format!(
            "  {}. Cause: {cause}, confidence {confidence}.",
            incident.size_in_words()
        ));
        page.line(format!("  {}", incident.evidence));
        let parts = [
            ("Since", incident.lasting_since().map(|time| time.format(zone, "%Y-%m-%d %H:%M"))),
            ("Again", incident.recurrence_in_words(zone)),
            ("What changed", incident.differences_in_words()),
            ("With it", incident.consequences_in_words()),
            ("Next", Some(incident.next_step.clone())),
        ];
        for (label, text) in parts.into_iter().filter_map(|(label, text)| Some((label, text?))) {
            page.line(format!("  {label}: {text}"));
        }
        page.line(format!(
            "  Worst ({}): gpublame explain {}{flags}",
            millis(incident.worst_ms),
            incident.worst_trace_id
        ));
    }
    let ended =
        BTreeSet::from_iter(findings.ended.iter().filter(|own| !own.everyday).map(Incident::title));
    if !ended.is_empty() {
        page.heading("Not seen since the day before");
        for title in ended.iter().take(INCIDENTS_SHOWN) {
            page.line(format!("  {title}"));
        }
    }
    if let Some(rest) = rest {
        page.heading(format!("{rest} --format csv lists all."));
    }
    page
}
