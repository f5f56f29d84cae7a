//! `report`.

use std::path::Path;
use std::sync::OnceLock;

use anyhow::Result;
use gpublame_analysis::findings::{Findings, Report};
use gpublame_analysis::plan::Question;
use gpublame_analysis::{Error, Query, Session};
use gpublame_report::{Context, Document, MAIN_FILES, change_in_words, files};
use gpublame_store::{Store, Table};
use gpublame_telemetry::time::{DAY, Window};

use crate::commands::alerts;
use crate::config::Config;
use crate::output::{note, warn};

/// `earlier` gives the period to compare a window with.
pub fn document(
    store: &Store,
    config: &Config,
    query: &Query,
    earlier: impl FnOnce(Window) -> Option<Window>,
) -> Result<Document> {
    let session = Session::open(store, query)?;
    let report = Report { query_flags: config.command_flags().into(), ..session.brief_report()? };
    // The replay of the alerts keeps only one core busy, so it runs beside the incidents' details and the plan.
    let alerts = OnceLock::new();
    let replayed = || alerts.get_or_init(|| alerts::firings(&session, query, config));
    let (plan, report) = std::thread::scope(|scope| {
        scope.spawn(replayed);
        if session.is_short_of_memory() {
            // The details and the plan need the memory that the replay takes, and so wait for it.
            replayed();
        }
        session.complete(report).map(|report| {
            let facts = config.fleet.facts();
            (session.plan(&report.findings, &Question::default(), &facts, None), report)
        })
    })?;
    let (capacity, no_capacity) = match plan {
        Err(Error::NoPlan(why)) => (None, Some(why)),
        plan => (Some(plan?), None),
    };
    let scope = &report.findings.scope;
    let before = scope
        .since
        .zip(scope.until)
        .and_then(|(since, until)| earlier(Window { since: since.0, until: until.0 }));
    let change = before.map(|window| session.compare(&report, window)).transpose()?;
    // A report on some of the traffic shows only the GPUs that served it.
    let is_own =
        |gpu: &String| query.conditions.is_empty() || report.gpus.iter().any(|own| own.gpu == *gpu);
    let mut alerts = alerts.into_inner().transpose()?.unwrap_or_default();
    alerts.retain(|firing| firing.finding.subject.gpu.as_ref().is_none_or(is_own));
    Ok(Document { report, capacity, no_capacity, alerts, change })
}

/// `compare` is how far back the period to compare with lies. By default that is the same hours of the nearest
/// earlier day, or the time just before if the store has nothing of those. Gives the findings, and what changed.
pub fn run(
    store: &Store,
    config: &Config,
    query: &Query,
    compare: Option<Option<i64>>,
    out: &Path,
    command: &str,
) -> Result<(Findings, Option<String>)> {
    let snapshot = store.snapshot()?;
    let earlier = |window: Window| {
        let back = |ns: i64| Window {
            since: window.since.saturating_sub(ns),
            until: window.until.saturating_sub(ns),
        };
        let like_hours = back(window.length().saturating_add((-window.length()).rem_euclid(DAY)));
        let usual =
            if snapshot.has(Table::Spans, like_hours) { like_hours } else { back(window.length()) };
        compare.map(|ns| ns.map_or(usual, back))
    };
    files::ensure_free(out, &MAIN_FILES)?;
    let document = document(store, config, query, earlier)?;
    let change = document.change.as_ref().map(|change| change_in_words(change, &query.zone, None));
    Ok((write(document, store, config, query, out, command)?, change))
}

pub fn write(
    document: Document,
    store: &Store,
    config: &Config,
    query: &Query,
    out: &Path,
    command: &str,
) -> Result<Findings> {
    super::tell_scope(&document.report.findings.scope);
    super::tell_warnings(&document.report.findings.warnings, config);
    let context = Context {
        zone: &query.zone,
        command,
        trace_url: config.report.trace_url.as_deref(),
        is_simulated: store.is_simulated()?,
        message: None,
    };
    let written = gpublame_report::write(&document, &context, out)?;
    written.kept.iter().for_each(|path| tell_kept(path));
    remember(store, out);
    note(format!("Wrote {}", written.index.display()));
    Ok(document.report.findings)
}

pub fn tell_kept(path: &Path) {
    warn(format!(
        "{} stays in place of the report's page, since gpublame did not write it, or it was edited.",
        path.display()
    ));
}

/// Tells the store where its reports are. One that cannot be written to is still reported on.
pub fn remember(store: &Store, out: &Path) {
    if store.exists().unwrap_or(false)
        && let Err(cause) = store.remember_report(out)
    {
        warn(format!("`purge` will search this report only if --reports names it: {cause}."));
    }
}
