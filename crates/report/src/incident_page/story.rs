//! An incident in a few sentences.

use gpublame_analysis::Confidence;
use gpublame_analysis::findings::{Figure, Findings, Incident, IncidentDetail};
use gpublame_telemetry::text::{count, counted, exact_millis, millis, percent};
use gpublame_telemetry::time::{SECOND, Time, ms};

use crate::Context;

/// An incident that comes this near to an end of the data may reach beyond it.
const EDGE_NS: i64 = 15 * SECOND;

pub fn traffic<'a>(detail: &'a IncidentDetail, name: &str) -> Option<&'a Figure> {
    detail.traffic.subjects.first()?.figures.get(name)
}

/// `2026-03-10, 09:29:10 to 09:33:02 UTC`.
pub fn when(incident: &Incident, context: &Context) -> String {
    let [start, end] = [incident.start, incident.end];
    let date = |time: Time| time.format(context.zone, "%Y-%m-%d");
    let until = if date(start) == date(end) { "%H:%M:%S %Z" } else { "%Y-%m-%d, %H:%M:%S %Z" };
    format!(
        "{} to {}",
        start.format(context.zone, "%Y-%m-%d, %H:%M:%S"),
        end.format(context.zone, until)
    )
}

fn where_it_was(incident @ Incident { stage, model, .. }: &Incident) -> String {
    let replica = &incident.replica_in_words();
    let places = [
        (model.as_ref() != Some(stage)).then(|| format!("in the stage {stage}")),
        match (replica, model) {
            (Some(replica), Some(model)) => Some(format!("at {replica}, a replica of {model}")),
            (one, other) => one.as_ref().or(other.as_ref()).map(|name| format!("at {name}")),
        },
    ];
    format!("The trouble lay {}.", Vec::from_iter(places.into_iter().flatten()).join(", "))
}

/// What happened, and to whom.
pub fn what_happened(findings: &Findings, incident: &Incident, detail: &IncidentDetail) -> String {
    let (scope, summary) = (&findings.scope, &incident.summary);
    let lasted = millis(ms(incident.during().length()));
    let budget = exact_millis(findings.budget_ms);
    let harm = match (incident.breaches, incident.failures) {
        (0, failures) => format!("{} failed", counted(failures, "verification")),
        (breaches, failures) => {
            let failed = (failures > 0).then(|| format!(" and {} more failed", count(failures)));
            let all = counted(breaches, "verification");
            format!("{all} missed {budget}{}", failed.unwrap_or_default())
        }
    };
    let mut sentences = vec![match incident.confidence {
        Confidence::Low if incident.reason.is_some() => {
            format!("Within {lasted}, {harm}, perhaps because {summary}.")
        }
        _ => format!("Within {lasted}, {harm} while {summary}."),
    }];
    let began = traffic(detail, "verifications").and_then(|all| all.during).map(f64::from);
    if let Some(began) = began.filter(|&began| {
        incident.end.0 <= detail.until.0 + EDGE_NS && began >= incident.size() as f64 && began > 1.0
    }) {
        sentences.push(format!(
            "That is {} of the {} that began in that time.",
            percent(incident.size() as f64 / began),
            count(began as u64)
        ));
    }
    if incident.replica.is_some() || !summary.starts_with(&incident.stage) {
        sentences.push(where_it_was(incident));
    }
    let first = scope.since.max(scope.data_from);
    if first.is_some_and(|first| (0..EDGE_NS).contains(&(incident.start.0 - first.0))) {
        sentences.push("It may have begun before this report's data does.".into());
    }
    let last = scope.until.min(scope.data_through);
    if last.is_some_and(|last| incident.start <= last && last.0 - incident.end.0 < EDGE_NS) {
        sentences.push("It may have gone on after this report's data ends.".into());
    }
    sentences.join(" ")
}
