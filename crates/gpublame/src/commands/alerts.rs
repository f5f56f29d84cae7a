//! `alerts`: the firings of a window.

use anyhow::Result;
use gpublame_store::{Snapshot, Store, Table};
use gpublame_telemetry::time::Time;
use gpublame_trace::Query;
use gpublame_watch::{Firing, Rules};

use crate::cli::Output;
use crate::config::Config;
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
    "slo",
    "site",
    "non_production",
];

/// A query's firings, and those of the named objectives beside it, by start.
fn with_objectives(
    config: &Config,
    query: &Query,
    replay: impl Fn(&Query, &Rules) -> Result<Vec<Firing>>,
) -> Result<Vec<Firing>> {
    let mut all = replay(query, &config.alerts)?;
    for objective in config.objectives_beside(query) {
        all.extend(replay(&objective, &config.alerts.for_another_objective())?);
    }
    all.sort_by_key(|firing| firing.start);
    Ok(all)
}

/// The firings of a session's window, from its reduced hours.
#[cfg(feature = "analysis")]
pub fn firings(
    session: &gpublame_analysis::Session,
    query: &Query,
    config: &Config,
) -> Result<Vec<Firing>> {
    with_objectives(config, query, |own, rules| {
        let since = gpublame_watch::traffic_needed_since(session.snapshot(), own, rules);
        let traffic = match own.slo == query.slo {
            true => session.activity(since)?,
            false => session.with_query(own)?.activity(since)?,
        };
        Ok(gpublame_watch::alerts_over(session.snapshot(), own, rules, traffic)?)
    })
}

#[cfg(feature = "analysis")]
pub fn run(store: &Store, config: &Config, query: &Query, output: &Output) -> Result<()> {
    let session = gpublame_analysis::Session::open(store, query)?;
    show(session.snapshot(), firings(&session, query, config)?, query, output)
}

/// The build for nodes has no reduced hours, so it replays every span.
#[cfg(not(feature = "analysis"))]
pub fn run(store: &Store, config: &Config, query: &Query, output: &Output) -> Result<()> {
    let snapshot = store.snapshot()?;
    let replay = |own: &Query, rules: &Rules| Ok(gpublame_watch::alerts(&snapshot, own, rules)?);
    show(&snapshot, with_objectives(config, query, replay)?, query, output)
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
                    "There are no GPU samples in this window, so only the verifications are watched.",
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
            clock(firing.fired),
            firing.end.map_or("still firing".into(), clock),
            firing.alert.name().into(),
            firing.severity.name().into(),
            cell(subject.model.as_ref()),
            cell(subject.pod.as_ref()),
            firing.action_in_words(),
            firing.summary_with_place(),
        ]
    };
    let mut page = Page::default();
    if let Some(last) = firings.last() {
        page.table(
            &["Start", "Fired", "End", "Alert", "Severity", "Model", "Pod", "Action", "What"],
            firings.iter().map(row),
        );
        page.heading(format!("More on the last: {}", last.command));
    }
    page
}
