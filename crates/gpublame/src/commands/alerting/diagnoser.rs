//! Has the alerts on rates diagnosed, one at a time, by this program's hidden command `diagnose`.
//!
//! A process of its own can be bounded and can fail without harm to the receiver.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use gpublame_store::Store;
use gpublame_telemetry::text::clip;
use gpublame_telemetry::time::{Time, Window};
use gpublame_watch::{Alert, Diagnosis, Trouble};
use serde::{Deserialize, Serialize};

use crate::cli::Serve;
use crate::config::Config;

/// What `diagnose` reads, as one line, from its standard input. It ends when that is closed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Request {
    pub window: Window,
    /// When the alert fired.
    pub fired: Time,
    pub is_of_failures: bool,
    pub budget_ns: Option<i64>,
    /// Rows in a receiver's own log are not in the store yet.
    pub log_folder: Option<OsString>,
    pub command_flags: String,
    pub timeout: Duration,
    pub memory_bytes: u64,
}

pub struct Diagnoser {
    /// How long a new alert waits for its diagnosis.
    pub wait: Duration,
    every: Duration,
    program: PathBuf,
    arguments: Vec<OsString>,
    request: Request,
    running: Option<(Trouble, JoinHandle<Result<Diagnosis>>)>,
    /// When each firing alert was last analysed.
    analysed: Vec<(Trouble, Instant)>,
}

fn is_same(a: &Trouble, b: &Trouble) -> bool {
    (a.alert, a.fired) == (b.alert, b.fired)
}

/// Half of what the container may use, since the kernel would kill the receiver with the analysis.
fn spare_memory_bytes() -> Option<u64> {
    let limit = std::fs::read_to_string("/sys/fs/cgroup/memory.max").ok()?;
    Some(limit.trim().parse::<u64>().ok()? / 2)
}

impl Diagnoser {
    /// None if the config turns it off, or the build has no analysis.
    pub fn new(store: &Store, config: &Config, flags: &Serve) -> Option<Diagnoser> {
        let settings = &config.diagnosis;
        if !cfg!(feature = "analysis") || !settings.is_enabled() {
            return None;
        }
        let mut arguments = vec!["diagnose".into(), "--store".into(), store.root().into()];
        arguments.extend(config.path.iter().flat_map(|path| ["--config".into(), path.into()]));
        Some(Diagnoser {
            wait: settings.wait(),
            every: settings.interval(),
            program: std::env::current_exe().unwrap_or("gpublame".into()),
            arguments,
            request: Request {
                window: Window::ALL,
                fired: Time::default(),
                is_of_failures: false,
                budget_ns: flags.budget,
                log_folder: flags.log_dir.clone().map(Into::into),
                command_flags: config.command_flags().into(),
                timeout: settings.timeout(),
                memory_bytes: settings.memory_bytes().min(spare_memory_bytes().unwrap_or(u64::MAX)),
            },
            running: None,
            analysed: Vec::new(),
        })
    }

    /// Gives the outcome of an analysis that has ended, or else starts one that is due. It never waits.
    pub fn poll(&mut self, troubles: &[Trouble]) -> Option<(Trouble, Result<Diagnosis>)> {
        if let Some((trouble, thread)) = self.running.take_if(|(_, thread)| thread.is_finished()) {
            self.analysed.push((trouble, Instant::now()));
            return Some((trouble, thread.join().unwrap_or_else(|_| Err(anyhow!("it crashed")))));
        }
        self.analysed.retain(|(_, at)| at.elapsed() < self.every);
        let is_due = |it: &&Trouble| !self.analysed.iter().any(|(done, _)| is_same(done, it));
        let trouble = *troubles.iter().find(is_due).filter(|_| self.running.is_none())?;
        let request = Request {
            window: trouble.window,
            fired: trouble.fired,
            is_of_failures: trouble.alert == Alert::FailureRate,
            ..self.request.clone()
        };
        let mut command = Command::new(&self.program);
        command.args(&self.arguments).env_remove("GPUBLAME_LOG_FORMAT");
        command.envs([("POLARS_MAX_THREADS", "1"), ("RAYON_NUM_THREADS", "1")]);
        self.running = Some((trouble, thread::spawn(move || run(command, &request))));
        None
    }
}

fn run(mut command: Command, request: &Request) -> Result<Diagnosis> {
    let command = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().context("cannot start the analysis")?;
    let mut input = child.stdin.take().context("the analysis has no input")?;
    // If it has ended before it read this, its own error says why.
    let _ = writeln!(input, "{}", serde_json::to_string(request)?);
    let output = child.wait_with_output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    let failure =
        (!output.status.success()).then(|| match said.trim().trim_start_matches("error: ") {
            "" => format!("the analysis ended with {}", output.status),
            said => clip(said, 500).to_owned(),
        });
    let newest = serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter()
        .map_while(Result::ok)
        .last();
    let Some(diagnosis) = newest else {
        bail!("{}", failure.unwrap_or("the analysis gave no answer".into()))
    };
    if let Some(cause) = failure {
        crate::output::warn(format!("The diagnosis has no page: {cause}."));
    }
    Ok(diagnosis)
}
