//! `import`: says of each input what was stored, and what was not.

mod checkpoint;
mod history;

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use gpublame_ingest::remote::{Server, Source, header_lines};
use gpublame_ingest::{Options, Tally, Unreadable, file};
use gpublame_store::Store;
use gpublame_telemetry::Batch;
use gpublame_telemetry::recurrence::NameScreen;
use gpublame_telemetry::text::{count, counted, list};
use gpublame_telemetry::time::{Time, Window, plausible};
use indicatif::{ProgressBar, ProgressStyle};

use self::checkpoint::Checkpoint;
use crate::Exit;
use crate::cli::Import;
use crate::config::{self, Config};
use crate::output::{note, warn};

/// How deep folders are searched, which also ends a loop of links.
const MAX_DEPTH: usize = 16;
/// The checkpoint is saved after so many bytes of files. Fewer are read again in no time.
const CHECKPOINT_BYTES: u64 = 4 << 20;
const NO_GPU_METRIC: &str = "it has no metric that gpublame reads: those of NVIDIA's GPUs from dcgm-exporter, \
                             Triton, nvidia_gpu_exporter or OpenTelemetry";

struct Run<'a> {
    store: &'a Store,
    options: Options,
    names: NameScreen,
    total: Tally,
    inputs: usize,
    failed: usize,
    checkpoint: Checkpoint<'a>,
    has_resumed: bool,
    /// The size of the files that were read since the checkpoint was saved.
    unsaved_bytes: u64,
}

pub fn run(store: &Store, config: &Config, flags: &Import) -> Result<()> {
    let zone = config.zone(flags.tz.as_ref());
    let at = flags.at.as_ref().map(|at| config::instant("--at", at, &zone)).transpose()?;
    if at.is_some_and(|at| !plausible(at)) {
        return Err(Exit::Usage("--at must lie between the years 2000 and 2200".into()).into());
    }
    // The config's zone is for display. A log's zone is its host's, which only the flag can give.
    let options = Options {
        filter: super::keys::attribute_filter(store, config)?,
        host: flags.host.clone(),
        at,
        zone: flags.tz.clone(),
        columns: flags.columns.clone(),
    };
    let headers = header_lines(&flags.header).map_err(anyhow::Error::msg)?;
    let servers = [
        (Source::Prometheus, &flags.prometheus),
        (Source::Jaeger, &flags.jaeger),
        (Source::Tempo, &flags.tempo),
    ];
    let servers = servers.into_iter().filter_map(|(source, url)| {
        Some(Server::new(url.as_ref()?, &flags.header, note).map(|server| (source, server)))
    });
    let servers: Vec<(Source, Server)> = servers.collect::<Result<_, _>>().map_err(Exit::Usage)?;
    let window = config::window(
        flags.since.as_deref(),
        flags.until.as_deref(),
        &zone,
        Window { since: 0, until: Time::now().0 },
    )?;

    let (attributes, zone) = (&config.attributes, flags.tz.as_ref());
    let settings =
        (format!("{attributes:?} {zone:?}"), store.key(), &flags.host, at, &flags.columns);
    let mut run = Run {
        store,
        options,
        names: super::names::screen(store, config),
        total: Tally::default(),
        inputs: 0,
        failed: 0,
        checkpoint: Checkpoint::load(store, settings, flags.restart),
        has_resumed: false,
        unsaved_bytes: 0,
    };
    for path in &flags.files {
        run.path(path, 0)?;
    }
    for (source, server) in &servers {
        run.server(*source, server, window, flags, &headers)?;
    }
    if run.inputs > 1 {
        note(format!("In all: {} from {}.", stored(&run.total), counted(run.inputs, "input")));
    }
    match (run.inputs, run.failed) {
        (0, _) => bail!(
            "there is no file to import in {}",
            list(&flags.files.iter().map(|path| path.display().to_string()).collect::<Vec<_>>())
        ),
        (_, 0)
            if servers.is_empty()
                && !run.has_resumed
                && run.total.spans + run.total.samples == 0 =>
        {
            bail!("no input holds a span or a GPU sample")
        }
        (_, 0) => {
            run.checkpoint.finish();
            Ok(())
        }
        (inputs, failed) => bail!(
            "{} of {} could not be imported whole. Importing again is safe: {}",
            count(failed),
            counted(inputs, "input"),
            if run.checkpoint.can_resume() {
                "it skips what is stored"
            } else {
                "repeats count once"
            }
        ),
    }
}

fn stored(tally: &Tally) -> String {
    let parts = [(tally.spans, "span"), (tally.samples, "GPU sample")];
    let parts: Vec<String> =
        parts.into_iter().filter(|part| part.0 > 0).map(|(n, noun)| counted(n, noun)).collect();
    if parts.is_empty() { "stored nothing".into() } else { format!("stored {}", list(&parts)) }
}

/// A progress bar, which is drawn only on a terminal.
fn progress(name: &str, length: Option<u64>, template: &str) -> Result<ProgressBar> {
    let (bar, template) = match length {
        Some(length) => (ProgressBar::new(length), template),
        None => (ProgressBar::new_spinner(), "{spinner} {msg} {elapsed}"),
    };
    let bar = bar
        .with_style(ProgressStyle::with_template(template)?)
        .with_message(gpublame_telemetry::text::printable(name).into_owned());
    bar.enable_steady_tick(Duration::from_millis(200));
    Ok(bar)
}

impl Run<'_> {
    fn write(&self, mut batch: Batch) -> gpublame_store::Result<()> {
        self.names.apply(&mut batch.spans);
        self.store.write(&batch)
    }

    fn path(&mut self, path: &Path, depth: usize) -> Result<()> {
        let name = path.display().to_string();
        if path == Path::new("-") {
            return self.file("standard input", io::stdin().lock(), None, true);
        }
        let opened = match path.is_dir() {
            true if depth == MAX_DEPTH => {
                Err(io::Error::other(format!("folders are searched only {MAX_DEPTH} deep")))
            }
            true => match fs::read_dir(path).and_then(|entries| {
                entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<PathBuf>>>()
            }) {
                Ok(mut entries) => {
                    let is_store = |entry: &Path| {
                        fs::canonicalize(entry).is_ok_and(|entry| {
                            fs::canonicalize(self.store.root()).is_ok_and(|store| store == entry)
                        })
                    };
                    entries.retain(|entry| {
                        !entry
                            .file_name()
                            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
                            && !is_store(entry)
                    });
                    entries.sort();
                    return entries.iter().try_for_each(|entry| self.path(entry, depth + 1));
                }
                Err(error) => Err(error),
            },
            false => File::open(path),
        };
        match opened {
            Ok(file) => match file.metadata().ok().filter(|about| about.is_file()) {
                Some(about) => self.resumable_file(path, file, &about, depth == 0),
                None => self.file(&name, file, None, depth == 0),
            },
            Err(error) => {
                self.tell(&name, &Tally::default(), &[format!("{name}: {error}")], "");
                Ok(())
            }
        }
    }

    /// Reads a file, unless an earlier run has stored it and it has not changed since.
    fn resumable_file(
        &mut self,
        path: &Path,
        file: File,
        about: &Metadata,
        is_named: bool,
    ) -> Result<()> {
        let name = path.display().to_string();
        let part = (fs::canonicalize(path).ok(), about.len(), about.modified().ok());
        if self.checkpoint.has(&part) {
            note(format!("{name}: an earlier run stored it. --restart reads it again."));
            (self.inputs, self.has_resumed) = (self.inputs + 1, true);
            return Ok(());
        }
        let before = (self.failed, self.total.spans + self.total.samples);
        self.file(&name, file, Some(about.len()), is_named)?;
        if self.failed == before.0 && self.total.spans + self.total.samples > before.1 {
            self.checkpoint.add(&part);
            self.unsaved_bytes += about.len();
        }
        if self.unsaved_bytes >= CHECKPOINT_BYTES {
            self.unsaved_bytes = 0;
            self.checkpoint.save();
        }
        Ok(())
    }

    /// `is_named` says that the user named this very file, and not just its folder.
    fn file(
        &mut self,
        name: &str,
        input: impl Read,
        bytes: Option<u64>,
        is_named: bool,
    ) -> Result<()> {
        let bar = progress(name, bytes, "{msg} {wide_bar} {bytes}/{total_bytes} {eta}")?;
        let outcome =
            file::read(bar.wrap_read(input), &self.options, &mut |batch| self.write(batch));
        bar.finish_and_clear();
        let outcome = outcome.with_context(|| format!("{name} is stored only in part"))?;

        let place = |problem: &Unreadable| match problem.line {
            Some(line) => format!("{name}, line {line}: {problem}"),
            None => format!("{name}: {problem}"),
        };
        let mut errors: Vec<String> =
            outcome.problems.iter().chain(&outcome.stopped).map(place).collect();
        let has_rows = outcome.tally.spans
            + outcome.tally.samples
            + outcome.tally.other_points
            + outcome.tally.log_batches
            > 0;
        match outcome.torn {
            Some(place) if has_rows => {
                warn(format!("{name}, {place}: the last record is cut short, and was left out."))
            }
            Some(place) => errors.push(format!("{name}, {place}: it is cut short")),
            None => {}
        }
        if outcome.tally.spans + outcome.tally.samples == 0 && outcome.tally.other_points > 0 {
            // A Collector's folder may well hold a file of other metrics.
            match is_named {
                true => errors.push(format!("{name}: {NO_GPU_METRIC}")),
                false => warn(format!("{name}: {NO_GPU_METRIC}.")),
            }
        }
        let mut lost = String::new();
        if outcome.bad_records > 0 {
            lost += &format!("; left out {}", counted(outcome.bad_records, "bad record"));
        }
        if outcome.stopped.is_some() && has_rows {
            lost += "; nothing after the error was read";
        }
        self.tell(name, &outcome.tally, &errors, &lost);
        Ok(())
    }

    fn tell(&mut self, name: &str, tally: &Tally, errors: &[String], lost: &str) {
        let mut summary = format!("{name}: {}{lost}", stored(tally));
        for (reasons, noun) in
            [(&tally.rejected_spans, "span"), (&tally.rejected_points, "GPU reading")]
        {
            reasons.iter().for_each(|(reason, &n)| {
                summary += &format!("; left out {} with {reason}", counted(n, noun))
            });
        }
        let asides = [
            (
                tally.odd_spans,
                format!("flagged {} with impossible times", counted(tally.odd_spans, "span")),
            ),
            (
                tally.other_points,
                format!("passed over {} of other metrics", counted(tally.other_points, "point")),
            ),
            (
                tally.log_batches,
                format!("passed over {} of logs", counted(tally.log_batches, "batch")),
            ),
        ];
        asides
            .into_iter()
            .filter(|aside| aside.0 > 0)
            .for_each(|aside| summary += &format!("; {}", aside.1));
        errors.iter().for_each(|error| note(format!("error: {error}")));
        note(summary + ".");
        self.total.add(tally);
        self.inputs += 1;
        self.failed += usize::from(!errors.is_empty() || tally.lost_data());
    }
}
