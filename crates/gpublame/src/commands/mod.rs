//! Runs a command.

mod analyze;
mod demo;
mod doctor;
mod explain;
mod import;
mod listings;
mod serve;
mod simulate;

use std::path::Path;

use anyhow::Result;
use gpublame_analysis::findings::{Findings, RootsChosen};
use gpublame_analysis::{Query, Survey};
use gpublame_store::Store;
use gpublame_telemetry::text::{list, percent};

use crate::Exit;
use crate::cli::{Cli, Command, Gate};
use crate::config::Config;
use crate::output::{self, Page, note, warn};

const DEFAULT_STORE: &str = "./gpublame-data";
/// The most roots that are named on standard error.
const ROOTS_SHOWN: usize = 8;

pub fn run(cli: Cli) -> Result<()> {
    let config = Config::read(cli.config.as_deref())?;
    if let Command::Demo { out } = &cli.command {
        return demo::run(out, cli.store, &config);
    }
    let store = Store::open(cli.store.unwrap_or(DEFAULT_STORE.into()))?;
    match cli.command {
        Command::Demo { .. } => Ok(()),
        Command::Serve(flags) => serve::run(&store, &config, &flags),
        Command::Import(flags) => import::run(&store, &config, &flags),
        Command::Simulate(flags) => simulate::run(&store, &config, &flags),
        Command::Analyze { query, output, gate } => {
            let query = config.query(query)?;
            let findings = findings(&survey(&store, &query)?)?;
            gate.after(
                &findings,
                output.object(&findings, findings.incidents_table()?, || {
                    analyze::page(&findings, &query.zone)
                }),
            )
        }
        Command::Breaches { query, output, gate } => {
            let query = config.query(query)?;
            let findings = findings(&survey(&store, &query)?)?;
            note(&findings.verdict);
            gate.after(
                &findings,
                output.rows(findings.breaches_table()?, |_| {
                    listings::breaches(&findings, &query.zone)
                }),
            )
        }
        Command::Explain { trace_id, query, output } => {
            let explanation = gpublame_analysis::explain(&store, &config.query(query)?, trace_id)?;
            explanation.warnings.iter().for_each(warn);
            output.object(&explanation, explanation.waterfall.path_table()?, || {
                explain::page(&explanation)
            })
        }
        Command::Gpus { query, output } => {
            let query = config.query(query)?;
            listings::gpus(&survey(&store, &query)?, &output)
        }
        Command::Report { out, query, gate } => {
            let findings = report(&store, &config.query(query)?, &out, &command_line())?;
            gate.after(
                &findings,
                Page::default().line(&findings.verdict).print().map_err(Into::into),
            )
        }
        Command::Doctor { query, output } => {
            let query = config.query(query)?;
            let checkup = survey(&store, &query)?.checkup()?;
            output.object(&checkup, checkup.advice_table()?, || doctor::page(&checkup))
        }
        Command::Sql { sql, query, output } => {
            let query = config.query(query)?;
            let survey = Survey::open(&store, &query)?;
            let frame = survey.sql(&sql)?;
            survey.damage().iter().for_each(warn);
            if frame.height() == 0 || survey.scope()?.data_from.is_none() {
                note(survey.scope()?.nothing_found("such rows"));
            }
            output.rows(frame, output::page_of)
        }
    }
}

/// Opens the store for a query, and says what that came to cover.
fn survey<'a>(store: &'a Store, query: &'a Query) -> Result<Survey<'a>> {
    let survey = Survey::open(store, query)?;
    let scope = survey.scope()?;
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
    Ok(survey)
}

fn findings(survey: &Survey) -> Result<Findings> {
    let findings = survey.findings()?;
    findings.warnings.iter().for_each(warn);
    Ok(findings)
}

fn report(store: &Store, query: &Query, out: &Path, command: &str) -> Result<Findings> {
    let report = survey(store, query)?.report()?;
    report.findings.warnings.iter().for_each(warn);
    let index = gpublame_report::write(
        &report,
        &gpublame_report::Context { zone: &query.zone, command },
        out,
    )?;
    note(format!("Wrote {}", index.display()));
    Ok(report.findings)
}

/// This run's command, as it would be typed.
fn command_line() -> String {
    let arguments =
        std::env::args_os().skip(1).map(|argument| shell_word(&argument.to_string_lossy()));
    ["gpublame".to_owned()].into_iter().chain(arguments).collect::<Vec<_>>().join(" ")
}

fn shell_word(text: &str) -> String {
    let is_plain = !text.is_empty()
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:=+%,@".contains(c));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

impl Gate {
    /// A missed gate outranks the trouble of printing, so that `| head` cannot open it.
    fn after(&self, findings: &Findings, printed: Result<()>) -> Result<()> {
        match (self.max_breach_rate, findings.counts.breach_rate) {
            (Some(_), None) => Err(Exit::Gate("there is no verification to measure".into()).into()),
            (Some(most), Some(rate)) if rate > most => Err(Exit::Gate(format!(
                "the breach rate is {}, above {}",
                percent(rate),
                percent(most)
            ))
            .into()),
            _ => printed,
        }
    }
}
