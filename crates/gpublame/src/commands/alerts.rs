//! `alerts`: the firings of a window.

use anyhow::Result;
use gpublame_store::{Snapshot, Store, Table};
use gpublame_telemetry::time::Time;
use gpublame_trace::Query;
use gpublame_watch::{Firing, Rules};

use crate::cli::Output;
use crate::output::{Listing, Page, cell, note, warn};

const COLUMNS: &[&str] = &[
    "alert",
    "severity",
    "gpu",
    "model",
    "pod",
    "node",
    "source",
    "start",
    "fired",
    "end",
    "action",
    "value",
    "mib_per_hour",
    "seconds_until_full",
    "process",
    "summary",
    "command",
];

/// The firings of a session's window, from its reduced hours.
#[cfg(feature = "analysis")]
pub fn firings(
    session: &gpublame_analysis::Session,
    query: &Query,
    rules: &Rules,
) -> Result<Vec<Firing>> {
    let since = gpublame_watch::traffic_needed_since(session.snapshot(), query, rules);
    let traffic = session.activity(since)?;
    Ok(gpublame_watch::alerts_over(session.snapshot(), query, rules, traffic)?)
}

#[cfg(feature = "analysis")]
pub fn run(store: &Store, rules: &Rules, query: &Query, output: &Output) -> Result<()> {
    let session = gpublame_analysis::Session::open(store, query)?;
    show(session.snapshot(), firings(&session, query, rules)?, query, output)
}

/// The build for nodes has no reduced hours, so it replays every span.
#[cfg(not(feature = "analysis"))]
pub fn run(store: &Store, rules: &Rules, query: &Query, output: &Output) -> Result<()> {
    let snapshot = store.snapshot()?;
    show(&snapshot, gpublame_watch::alerts(&snapshot, query, rules)?, query, output)
}

fn show(snapshot: &Snapshot, firings: Vec<Firing>, query: &Query, output: &Output) -> Result<()> {
    let ranges = || Table::ALL.into_iter().filter_map(|table| snapshot.range(table));
    match ranges().map(|range| range.since).min().zip(ranges().map(|range| range.until).max()) {
        None => note("The store is empty. Fill it with `gpublame import` or `gpublame serve`."),
        Some((since, until)) if since >= query.window.until || until <= query.window.since => {
            note(format!(
                "There is no data in this window. The store holds data from {:.0} to {:.0}.",
                Time(since),
                Time(until - 1)
            ));
        }
        Some((since, until)) => {
            note(format!(
                "Window: {:.3} to {:.3}",
                Time(since.max(query.window.since)),
                Time(until.min(query.window.until))
            ));
            if !snapshot.has(Table::GpuSamples, query.window) {
                warn(
                    "There are no GPU samples in this window, so only the breach rate is watched.",
                );
            }
            if firings.is_empty() {
                note("No alert fired.");
            }
        }
    }
    snapshot
        .damage(query.window)
        .iter()
        .for_each(|damage| warn(format!("The answer is partial: {damage}.")));
    output.rows(Listing::of(COLUMNS, &firings)?, |_| page(&firings, query))
}

fn page(firings: &[Firing], query: &Query) -> Page {
    let clock = |time: Time| time.format(&query.zone, "%Y-%m-%d %H:%M:%S");
    let row = |firing: &Firing| {
        let subject = &firing.finding.subject;
        vec![
            clock(firing.start),
            firing.end.map_or("still firing".into(), clock),
            firing.alert.name().into(),
            firing.severity.name().into(),
            cell(subject.model.as_ref()),
            cell(subject.pod.as_ref()),
            firing.action.into(),
            firing.finding.summary.clone(),
        ]
    };
    let mut page = Page::default();
    if let Some(last) = firings.last() {
        page.table(
            &["Start", "End", "Alert", "Severity", "Model", "Pod", "Action", "What"],
            firings.iter().map(row),
        );
        page.heading(format!("More on the last: {}", last.command));
    }
    page
}
