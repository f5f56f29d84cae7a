//! The commands that need polars.

mod analyze;
mod changes;
pub mod demo;
mod doctor;
mod explain;
mod export;
mod gate;
mod listings;
mod nightly;
mod plan;
mod report;
mod simulate;

use anyhow::Result;
use gpublame_analysis::findings::{Findings, RootsChosen};
use gpublame_analysis::{Query, Reduced, Scope, Session, Shard};
use gpublame_store::Store;
use gpublame_telemetry::text::{counted, list};
use gpublame_telemetry::time::Window;

use crate::cli::Command;
use crate::config::Config;
use crate::output::{Page, note, warn};
use crate::{Exit, command_line};

/// The most roots that are named on standard error.
const ROOTS_SHOWN: usize = 8;

pub fn run(command: Command, store: &Store, config: &Config) -> Result<()> {
    match command {
        Command::Plan(flags) => plan::run(store, config, flags),
        Command::Export(export) => export::run(store, config, export),
        Command::Reduce { shard, query } => {
            let shard = shard
                .map_or(Ok(Shard::WHOLE), |text| text.parse())
                .map_err(|cause| Exit::Usage(cause.into()))?;
            let query = config.query(query)?;
            if !query.cache {
                return Err(Exit::Usage(
                    "`reduce` fills the cache, so it does not take --no-cache".into(),
                )
                .into());
            }
            let mut session = Session::open(store, &query)?;
            let Reduced { whole, in_part } = session.reduce(shard)?;
            let shared = (in_part > 0).then(|| format!(", and {in_part} in part"));
            note(format!("Reduced {}{}.", counted(whole, "hour"), shared.unwrap_or_default()));
            session.damage().iter().for_each(warn);
            Ok(Page::default().line(session.table_files("TABLE").to_string_lossy()).print()?)
        }
        Command::Simulate(flags) => simulate::run(store, config, &flags),
        Command::Analyze { query, output, gate } => {
            let query = config.query(query)?;
            let findings = told(Session::open(store, &query)?.findings_with_status()?, config);
            gate.judge(
                &findings,
                output.object(&findings, findings.incidents_table()?, || {
                    analyze::page(&findings, &query.zone, config.command_flags())
                }),
            )
        }
        Command::Breaches { failures, query, output, gate } => {
            let query = config.query(query)?;
            let findings = told(Session::open(store, &query)?.findings()?, config);
            note(&findings.verdict);
            let (list, table) = if failures {
                (&findings.failure_list, findings.failures_table())
            } else {
                (&findings.breach_list, findings.breaches_table())
            };
            gate.judge(
                &findings,
                output.rows(table?, |_| listings::breaches(list, &findings, &query.zone)),
            )
        }
        Command::Changes { max_slowdown, query, output } => {
            let query = config.query(query)?;
            let session = Session::open(store, &query)?;
            let findings = told(session.findings()?, config);
            note(changes::summary(&findings, &query.zone));
            let printed = output
                .rows(findings.changes_table()?, |_| changes::page(&findings.changes, &query.zone));
            // A gate outranks the trouble of printing, so that `| head` cannot open it.
            let gate = |limit| changes::gate(&findings, &session.canaries()?, limit);
            max_slowdown.map_or(Ok(()), gate).and(printed)
        }
        Command::Explain { trace_id, key, query, output } => {
            let query = config.query(query)?;
            let explanation = match trace_id {
                Some(id) => gpublame_analysis::explain(store, &query, id)?,
                None => explain::of_key(store, &query, &key.unwrap_or_default())?,
            };
            explanation.warnings.iter().for_each(warn);
            output.object(&explanation, explanation.waterfall.path_table()?, || {
                explain::page(&explanation)
            })
        }
        Command::Gpus { query, output } => {
            let query = config.query(query)?;
            listings::gpus(&Session::open(store, &query)?, &output)
        }
        Command::Report { out, compare, query, gate } => {
            let (findings, change) = report::run(
                store,
                config,
                &config.query(query)?,
                compare,
                &out,
                &command_line::as_typed(),
            )?;
            let mut page = Page::default();
            for line in change.iter().chain([&findings.verdict]) {
                page.line(line);
            }
            gate.judge(&findings, page.print().map_err(Into::into))
        }
        Command::Nightly(flags) => nightly::run(store, config, flags),
        Command::Doctor { query, output } => {
            let query = config.query(query)?;
            let mut checkup = Session::open(store, &query)?.checkup()?;
            for advice in &mut checkup.advice {
                advice.remedy = command_line::completed(&advice.remedy, &config.place_flags);
            }
            tell_scope(&checkup.scope);
            output.object(&checkup, checkup.advice_table()?, || doctor::page(&checkup))
        }
        Command::Sql { sql, query, output } => {
            let query = config.query(query)?;
            let session = Session::open(store, &query)?;
            let rows = output.all_rows(session.sql_rows(&sql)?);
            session.damage().iter().for_each(warn);
            if rows? == 0 || !store.exists()? {
                note(session.scope()?.nothing_found("such rows"));
            }
            Ok(())
        }
        other => unreachable!("{other:?} needs no polars"),
    }
}

/// Brings the history up to date before retention deletes spans. A full disk must not stop retention, so a failure is only told.
pub fn keep_history(store: &Store, config: &Config, expired_before: i64) {
    let query =
        Query { window: Window { until: expired_before, ..Window::ALL }, ..config.default_query() };
    if let Err(error) = Session::open(store, &query).and_then(|mut session| session.keep_history())
    {
        warn(format!("The history may lack the hours that retention deletes now: {error}"));
    }
}

fn tell_warnings(warnings: &[String], config: &Config) {
    warnings.iter().for_each(|text| warn(command_line::completed(text, &config.place_flags)));
}

/// Says what a query came to cover.
fn tell_scope(scope: &Scope) {
    if let Some((since, until)) = scope.since.zip(scope.until) {
        note(format!("Window: {since:.3} to {until:.3}"));
    }
    let mut roots: Vec<String> =
        scope.roots.iter().take(ROOTS_SHOWN).map(|root| format!("`{root}`")).collect();
    roots.extend(
        (scope.roots.len() > ROOTS_SHOWN)
            .then(|| format!("{} more", scope.roots.len() - ROOTS_SHOWN)),
    );
    match scope.roots_chosen {
        _ if roots.is_empty() => {}
        RootsChosen::EveryRoot => {
            note(format!("Verifications: every root, which is {}", list(&roots)))
        }
        _ => note(format!("Verifications: roots named {}", list(&roots))),
    }
}

/// Says what some findings cover, and what limits them.
fn told(findings: Findings, config: &Config) -> Findings {
    tell_scope(&findings.scope);
    tell_warnings(&findings.warnings, config);
    findings
}
