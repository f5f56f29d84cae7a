//! The lasting changes, for a terminal.

use gpublame_analysis::findings::{Findings, LastingChange};
use gpublame_telemetry::text::counted;
use jiff::tz::TimeZone;

use super::analyze::cause_in_words;
use crate::output::Page;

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
            "  {} Cause {cause}, confidence {}.",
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
