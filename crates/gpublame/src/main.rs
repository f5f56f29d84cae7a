//! The command line: parse, resolve, call, print.

// The build for GPU nodes keeps every flag and setting, so that it can say where to find their commands.
#![cfg_attr(not(feature = "analysis"), allow(dead_code))]

mod allocator;
mod cli;
mod command_line;
mod commands;
mod config;
mod logging;
mod output;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::Parser;

/// A failure with an exit code of its own. Any other exits 1.
#[derive(Debug)]
enum Exit {
    /// Wrong usage: 2.
    Usage(String),
    /// A gate was missed: 3.
    Gate(String),
    /// The data cannot tell whether a gate was missed: 4.
    Unsure(String),
}

impl std::fmt::Display for Exit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (Exit::Usage(message) | Exit::Gate(message) | Exit::Unsure(message)) = self;
        f.write_str(message)
    }
}

impl std::error::Error for Exit {}

fn main() -> ExitCode {
    let cli = cli::Cli::parse();
    allocator::restart_frugal(&cli.command);
    let is_daemon = matches!(cli.command, cli::Command::Serve(_) | cli::Command::Agent(_));
    if let Some(format) = cli.log_format.or(is_daemon.then_some(cli::LogFormat::Text)) {
        logging::start(format);
    }
    let Err(error) = commands::run(cli) else { return ExitCode::SUCCESS };
    if error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    let (label, code) = match error.downcast_ref() {
        Some(Exit::Usage(_)) => ("error", 2),
        Some(Exit::Gate(_)) => ("gate missed", 3),
        Some(Exit::Unsure(_)) => ("gate cannot tell", 4),
        None => ("error", 1),
    };
    format!("{label}: {error:#}").lines().for_each(output::fail);
    ExitCode::from(code)
}
