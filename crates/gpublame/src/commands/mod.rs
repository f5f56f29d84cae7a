//! Runs a command.

mod agent;
mod alerting;
mod alerts;
mod compact;
#[cfg(feature = "analysis")]
mod diagnose;
mod import;
mod keys;
mod live;
#[cfg(feature = "analysis")]
mod live_pages;
mod manuals;
mod names;
mod purge;
#[cfg(feature = "analysis")]
mod queries;
mod serve;
mod status;

use std::path::Path;

use anyhow::{Context, Result, bail};
use gpublame_store::Store;

use crate::cli::{Cli, Command, Export};
use crate::config::{self, Config};
use crate::output;

const DEFAULT_STORE: &str = "./gpublame-data";

/// Whether a command is of no use without a store that has been filled.
fn needs_store(command: &Command) -> bool {
    match command {
        Command::Serve(_) | Command::Import(_) | Command::Simulate(_) | Command::Demo { .. } => {
            false
        }
        Command::Agent(_) | Command::Config | Command::Manuals { .. } => false,
        Command::Status(flags) => flags.scrape.is_empty() && flags.nvml.nvml_lib.is_none(),
        Command::Export(Export::Rules { .. } | Export::Dcgm { .. }) => false,
        Command::Export(Export::Grafana { query, .. }) => query.model.is_none(),
        Command::Export(Export::Hpa(flags)) => flags.deployment.is_empty() || flags.from_plan,
        _ => true,
    }
}

pub fn run(cli: Cli) -> Result<()> {
    let Cli { mut command, store: named_store, config, .. } = cli;
    let root = named_store.as_deref().unwrap_or(Path::new(DEFAULT_STORE));
    let mut config = Config::read(config.as_deref())?;
    // Rules may be exported far from their store, so they name none that the user has not.
    if named_store.is_some() || !matches!(command, Command::Export(_)) {
        config.suggest_store(root);
    }
    let must_exist =
        needs_store(&command) && (named_store.is_some() || matches!(command, Command::Purge(_)));
    let mut opened = None::<Store>;
    if must_exist || command.query_flags().is_some() {
        let store = config.open(root)?;
        if must_exist && !store.exists()? {
            bail!("there is no store at {}; `serve` or `import` makes one", root.display());
        }
        opened = Some(match command.query_flags() {
            Some(flags) => keys::for_conditions(store, flags)?,
            None => store,
        });
    }
    let store = || opened.clone().map_or_else(|| config.open(root), Ok);
    match command {
        Command::Serve(flags) => serve::run(&store()?, &config, &flags),
        Command::Import(flags) => import::run(&store()?, &config, &flags),
        Command::Agent(flags) => agent::run(&flags),
        Command::Status(flags) => status::run(&store()?, named_store.is_some(), &config, &flags),
        Command::Alerts { query, output } => {
            alerts::run(&store()?, &config, &config.query(query)?, &output)
        }
        Command::Compact(flags) => compact::run(&store()?, &config, &flags),
        Command::Purge(flags) => purge::run(store()?, &config, flags),
        Command::Config => {
            output::write(None, |out| Ok(out.write_all(config::TEMPLATE.as_bytes())?))
        }
        Command::Manuals { out } => {
            manuals::write(&out).with_context(|| format!("cannot write to {}", out.display()))
        }
        #[cfg(feature = "analysis")]
        Command::Demo { out } => queries::demo::run(&out, named_store, config),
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
