//! `report`.

use std::path::Path;

use anyhow::Result;
use gpublame_analysis::findings::{Change, Findings};
use gpublame_analysis::plan::Question;
use gpublame_analysis::{Error, Query, Session};
use gpublame_report::{Context, Document};
use gpublame_store::Store;
use gpublame_telemetry::time::Window;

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
    let report = session.report()?;
    // The replay of the alerts keeps only one core busy, so it runs beside the plan.
    let (plan, alerts) = std::thread::scope(|scope| {
        let alerts = scope.spawn(|| alerts::firings(&session, query, &config.alerts));
        let plan = session.plan(&Question { prices: config.prices.clone(), ..Question::default() });
        (plan, alerts.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    });
    let (capacity, no_capacity) = match plan {
        Err(Error::NoPlan(why)) => (None, Some(why)),
        plan => (Some(plan?), None),
    };
    let scope = &report.findings.scope;
    let before = scope
        .since
        .zip(scope.until)
        .and_then(|(since, until)| earlier(Window { since: since.0, until: until.0 }));
    let before = before
        .map(|window| session.with_query(&Query { window, ..query.clone() })?.report())
        .transpose()?;
    let change = before.map(|before| Change::between(&before, &report));
    Ok(Document { report, capacity, no_capacity, alerts: alerts?, change })
}

/// `compare` is how far back the period to compare with lies, or else that it lies just before.
pub fn run(
    store: &Store,
    config: &Config,
    query: &Query,
    compare: Option<Option<i64>>,
    out: &Path,
    command: &str,
) -> Result<Findings> {
    let earlier = |window: Window| {
        compare.map(|back| back.unwrap_or(window.length())).map(|back| Window {
            since: window.since.saturating_sub(back),
            until: window.until.saturating_sub(back),
        })
    };
    let document = document(store, config, query, earlier)?;
    super::tell_scope(&document.report.findings.scope);
    document.report.findings.warnings.iter().for_each(warn);
    let context = Context {
        zone: &query.zone,
        command,
        trace_url: config.report.trace_url.as_deref(),
        has_trend: false,
    };
    note(format!("Wrote {}", gpublame_report::write(&document, &context, out)?.display()));
    Ok(document.report.findings)
}

/// This run's command, as it would be typed, but for a webhook's address.
pub fn command_line() -> String {
    let mut arguments =
        std::env::args_os().skip(1).map(|argument| argument.to_string_lossy().into_owned());
    let mut words = vec!["gpublame".to_owned()];
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--webhook" => drop(arguments.next()),
            _ if argument.starts_with("--webhook=") => {}
            _ => words.push(shell_word(&argument)),
        }
    }
    words.join(" ")
}

pub fn shell_word(text: &str) -> String {
    let is_plain = !text.is_empty()
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:=+%,@".contains(c));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
