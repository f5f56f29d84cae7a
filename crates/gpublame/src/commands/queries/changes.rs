//! The lasting changes, for a terminal and as a gate.

use anyhow::Result;
use gpublame_analysis::findings::{Canary, Findings, LastingChange};
use gpublame_telemetry::text::{counted, percent};
use jiff::tz::TimeZone;

use super::analyze::cause_in_words;
use crate::Exit;
use crate::output::{Page, note};

/// How many changes there are, and how far back one could have been seen.
pub fn summary(findings: &Findings, zone: &TimeZone) -> String {
    let Some(from) = findings.history_from else {
        return findings.scope.nothing_found("history");
    };
    let found = match findings.changes.len() {
        0 => "No lasting change touches the window".into(),
        all => {
            let standing = findings.changes.iter().filter(|change| change.stands()).count();
            format!("{} in the window, {standing} still standing", counted(all, "lasting change"))
        }
    };
    format!("{found}. The history begins on {}.", from.format(zone, "%Y-%m-%d at %H:%M"))
}

pub fn page(changes: &[LastingChange], zone: &TimeZone) -> Page {
    let mut page = Page::default();
    for change in changes {
        page.heading(change.sentence(zone));
        if change.accepted {
            page.line("  The config accepts it as the new normal.");
            continue;
        }
        let cause = cause_in_words(change.cause, change.reason);
        page.line(format!(
            "  {} Cause: {cause}, confidence {}.",
            change.cost_in_words(),
            change.confidence.name()
        ));
        page.line(format!("  {}", change.evidence));
        if let Some(came_with) = change.came_with_in_words() {
            page.line(format!("  {came_with}"));
        }
        page.line(format!("  Next: {}", change.next_step));
    }
    page
}

/// Fails if a standing change or a newest version is slower by more than a share, or if a version's interval
/// reaches past that.
pub fn gate(findings: &Findings, canaries: &[Canary], limit: f64) -> Result<()> {
    canaries.iter().for_each(|canary| note(canary.sentence()));
    let above = percent(limit);
    let standing = findings.changes.iter().filter(|change| change.stands());
    for change in standing {
        if let Some(slowdown) = change.slowdown().filter(|&slowdown| slowdown > limit) {
            let why =
                format!("{}, which is {} slower, above {above}", change.summary, percent(slowdown));
            return Err(Exit::Gate(why).into());
        }
    }
    let name = |canary: &Canary| format!("{} {}", canary.model, canary.release);
    let is_slower = |canary: &&Canary| canary.slowdown.is_some_and(|[least, ..]| least > limit);
    if let Some(canary) = canaries.iter().find(is_slower) {
        return Err(Exit::Gate(format!("{} is slower by more than {above}", name(canary))).into());
    }
    let is_unsure = |canary: &&Canary| canary.slowdown.is_none_or(|[.., most]| most > limit);
    if let Some(canary) = canaries.iter().find(is_unsure) {
        let why = format!(
            "there are too few calls to tell whether {} is slower by more than {above}",
            name(canary)
        );
        return Err(Exit::Unsure(why).into());
    }
    if findings.counts.verifications == 0 && findings.models.is_empty() {
        return Err(Exit::Unsure("there is no call to measure".into()).into());
    }
    if canaries.is_empty() {
        note("No model has a version beside an earlier one in this window.");
    }
    Ok(())
}
