//! Runs a command.

mod agent;
mod alerting;
mod alerts;
#[cfg(feature = "analysis")]
mod diagnose;
mod import;
mod live;
mod manuals;
#[cfg(feature = "analysis")]
mod queries;
mod serve;
mod status;
mod upkeep;

use std::path::Path;

use anyhow::{Context, Result, bail};

use crate::cli::{Cli, Command};
use crate::config::{self, Config};
use crate::output;

const DEFAULT_STORE: &str = "./gpublame-data";

pub fn run(cli: Cli) -> Result<()> {
    let config = Config::read(cli.config.as_deref())?;
    let store = || config.open(cli.store.as_deref().unwrap_or(Path::new(DEFAULT_STORE)));
    match cli.command {
        Command::Serve(flags) => serve::run(&store()?, &config, &flags),
        Command::Import(flags) => import::run(&store()?, &config, &flags),
        Command::Agent(flags) => agent::run(&flags),
        Command::Status(flags) => status::run(&store()?, cli.store.is_some(), &config, &flags),
        Command::Alerts { query, output } => {
            alerts::run(&store()?, &config.alerts, &config.query(query)?, &output)
        }
        Command::Compact(flag) => {
            upkeep::compact(&store()?, config.store.compaction(&store()?, &flag))
        }
        Command::Purge(flags) => upkeep::purge(store()?, &config, flags),
        Command::Config => {
            output::write(None, |out| Ok(out.write_all(config::TEMPLATE.as_bytes())?))
        }
        Command::Manuals { out } => {
            manuals::write(&out).with_context(|| format!("cannot write to {}", out.display()))
        }
        #[cfg(feature = "analysis")]
        Command::Demo { out } => queries::demo::run(&out, cli.store, &config),
        #[cfg(feature = "analysis")]
        Command::Diagnose => diagnose::run(store()?, &config),
        #[cfg(feature = "analysis")]
        command => queries::run(command, &store()?, &config),
        #[cfg(not(feature = "analysis"))]
        _ => Err(not_in_this_build("this command")),
    }
}

#[cfg(not(feature = "analysis"))]
pub fn not_in_this_build(what: &str) -> anyhow::Error {
    anyhow::anyhow!(
        "{what} is not in the build for GPU nodes. Use the full build: `gpublame` in the archive of `make dist`, or `cargo install` with its default features"
    )
}

/// The bearer token from a file, or else from the environment. No flag takes it, because flags show in `ps`.
fn token(file: Option<&Path>) -> Result<Option<String>> {
    let (text, source) = match file {
        Some(path) => (
            gpublame_ingest::file::read_text(path)
                .with_context(|| format!("cannot read {}", path.display()))?,
            path.display().to_string(),
        ),
        None => match std::env::var_os("GPUBLAME_TOKEN") {
            Some(text) => (text.to_string_lossy().into_owned(), "GPUBLAME_TOKEN".into()),
            None => return Ok(None),
        },
    };
    // An empty token is probably a secret that failed to mount, and must not turn authentication off.
    if text.trim().is_empty() || !text.trim().bytes().all(|b| b.is_ascii_graphic()) {
        bail!("{source} must hold one token, of printable ASCII with no space");
    }
    Ok(Some(text.trim().into()))
}

/// A future that completes at SIGTERM or SIGINT. It needs a runtime, and catches both signals from now on.
fn stop_signal() -> Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! { _ = terminate.recv() => {} _ = interrupt.recv() => {} }
    })
}
