//! An incident in a few sentences.

use gpublame_analysis::Confidence;
use gpublame_analysis::findings::{Figure, Findings, Incident, IncidentDetail};
use gpublame_telemetry::text::{count, counted, exact_millis, list, millis, percent};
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

/// What happened, and to whom.
pub fn what_happened(findings: &Findings, incident: &Incident, detail: &IncidentDetail) -> String {
    let (scope, summary) = (&findings.scope, &incident.summary);
    let lasted = millis(ms(incident.during().length()));
    let budget = exact_millis(findings.budget_ms);
    let harm =
        [(incident.breaches, format!("missed {budget}")), (incident.failures, "failed".into())];
    let harm = harm.iter().filter(|(size, _)| *size > 0);
    let harm = harm.map(|(size, what)| format!("{} {what}", counted(*size, "verification")));
    let harm = list(&Vec::from_iter(harm));
    let mut sentences = vec![match incident.confidence {
        Confidence::Low if incident.reason.is_some() => {
            format!("Within {lasted}, {harm}, perhaps because {summary}.")
        }
        _ => format!("Within {lasted}, {harm} while {summary}."),
    }];
    let is_named = |name: &str| summary.split(' ').any(|word| word == name);
    let place = [
        incident.model.as_ref().filter(|it| !is_named(it)).map(|it| format!("model {it}")),
        incident.replica.as_ref().filter(|it| !is_named(it)).map(|it| format!("replica {it}")),
    ];
    let place = String::from_iter(place.into_iter().flatten().map(|part| format!(", {part}")));
    sentences.push(format!("They were held up in stage {}{place}.", incident.stage));
    let began = traffic(detail, "verifications").and_then(|all| all.during).map(f64::from);
    if let Some(began) = began.filter(|&began| {
        incident.end.0 <= detail.until.0 + EDGE_NS && began >= incident.size() as f64 && began > 1.0
    }) {
        sentences.push(format!(
            "That is {} of the {} that began in that time.",
            percent(incident.size() as f64 / began),
            count(began as u64)
        ));
        let last = sentences.len() - 1;
        sentences.swap(last - 1, last);
    }
    let first = scope.since.max(scope.data_from);
    if first.is_some_and(|first| (0..EDGE_NS).contains(&(incident.start.0 - first.0))) {
        sentences.push("It may have begun before this report's data does.".into());
    }
    let last = scope.until.min(scope.data_through);
    if last.is_some_and(|last| incident.start <= last && last.0 - incident.end.0 < EDGE_NS) {
        sentences.push("It was still going on where this report's data ends.".into());
    }
    sentences.join(" ")
}
