//! What a plan takes from blame.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use gpublame_attribution::history::Factor;
use gpublame_capacity::{Incidents, Overload, Place, Standing};
use gpublame_telemetry::time::{HOUR, Time, Window};

use crate::findings::{Breach, Findings, Incident, LastingChange};
use crate::{Cause, Reason};

/// Fewer verifications than this are no incident that a plan heeds.
const LEAST_SIZE: usize = 3;

/// Traffic is no fault, and neither is slowness that nothing explains.
fn is_a_fault(cause: Cause, reason: Option<Reason>) -> bool {
    match reason {
        Some(Reason::Surge | Reason::Undersized | Reason::SharedGpu) => false,
        reason => reason.is_some() || cause == Cause::NotGpu,
    }
}

fn is_of_a_passing_fault(findings: &Findings, breach: &Breach) -> bool {
    is_a_fault(breach.cause, breach.reason)
        && findings.is_passing(breach.everyday, &breach.change_id)
        && (breach.failed || breach.cured_ms < breach.duration_ms)
}

impl Findings {
    /// A change that ended soon is not listed, and counts as an incident.
    fn is_passing(&self, everyday: bool, change_id: &Option<String>) -> bool {
        !everyday && self.changes.iter().all(|change| Some(&change.change_id) != change_id.as_ref())
    }
}

/// From the start of an incident's cause until its queue had drained, if it was a passing fault or one replica's.
fn time_of_a_fault(findings: &Findings, incident: &Incident) -> Option<Window> {
    let is_one = is_a_fault(incident.cause, incident.reason)
        || (incident.cause == Cause::Unknown && incident.replica.is_some());
    let until = incident
        .cause_until
        .unwrap_or(incident.end)
        .clamp(incident.end, Time(incident.end.0 + HOUR));
    (is_one
        && findings.is_passing(incident.everyday, &incident.change_id)
        && incident.size() >= LEAST_SIZE)
        .then_some(Window { since: incident.cause_since?.0, until: until.0 })
}

fn overloads(findings: &Findings, reason: Reason) -> Vec<Overload> {
    let is_one = |own: &&Incident| {
        own.reason == Some(reason)
            && findings.is_passing(own.everyday, &own.change_id)
            && own.size() >= LEAST_SIZE
    };
    let mut incidents = Vec::from_iter(findings.incidents.iter().filter(is_one));
    incidents.sort_by_key(|incident| Reverse(incident.size()));
    let overload = |incident: &Incident| {
        Some(Overload {
            place: Place { model: incident.model.clone()?, site: incident.site.clone() },
            during: Window {
                since: incident.cause_since.unwrap_or(incident.start).0,
                until: incident.cause_until.unwrap_or(incident.end).0,
            },
            replicas_needed: incident
                .measurements
                .replicas_needed
                .map(|replicas| replicas as usize),
        })
    };
    incidents.into_iter().filter_map(overload).collect()
}

fn standing(change: &LastingChange) -> Option<Standing> {
    Some(Standing {
        place: Place { model: change.model.clone()?, site: change.site.clone() },
        summary: change.summary.clone(),
        since_ns: change.since.0,
        factor: change.kind,
        ratio: Some(change.after / change.before).filter(|ratio| ratio.is_normal())?,
        is_of_one_replica: change.replica.is_some(),
    })
}

pub fn of(findings: &Findings) -> Incidents {
    let missed = findings.breach_list.iter().chain(&findings.failure_list);
    let of_work = findings.changes.iter().filter(|change| change.kind != Factor::Requests);
    Incidents {
        struck_ns: missed
            .filter(|breach| is_of_a_passing_fault(findings, breach))
            .map(|breach| breach.start.0)
            .collect(),
        faults: findings
            .incidents
            .iter()
            .filter_map(|incident| time_of_a_fault(findings, incident))
            .collect(),
        changed_ns: of_work
            .flat_map(|change| [Some(change.since), change.until])
            .filter_map(|edge| Some(edge?.0))
            .collect(),
        surges: overloads(findings, Reason::Surge),
        undersized: overloads(findings, Reason::Undersized),
        standing: findings
            .changes
            .iter()
            .filter(|change| change.stands())
            .filter_map(standing)
            .collect(),
    }
}

/// The window's breaches may have come of a fault, which a plan leaves out.
pub fn culprit_differs(incidents: &[Incident], first_to_give_out: &str) -> Option<String> {
    fn place(incident: &Incident) -> &str {
        incident.model.as_deref().unwrap_or(&incident.stage)
    }
    let mut breaches = BTreeMap::<&str, usize>::new();
    incidents.iter().for_each(|it| *breaches.entry(place(it)).or_default() += it.breaches);
    let (culprit, _) = breaches.into_iter().filter(|it| it.1 > 0).max_by_key(|it| it.1)?;
    let worst = incidents.iter().filter(|it| place(it) == culprit).max_by_key(|it| it.breaches)?;
    let why = match () {
        _ if worst.everyday => "that was everyday variation",
        _ if worst.change_id.is_some() => "that was a lasting change",
        _ => "that was an incident, which the plan leaves out",
    };
    (culprit != first_to_give_out).then(|| {
        format!("{culprit} caused the most breaches ({}), but {why}: as all traffic grows, {first_to_give_out} gives out first.", worst.summary)
    })
}
