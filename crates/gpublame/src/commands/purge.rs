//! `purge`. It succeeds only if it found all that was named, and nothing of it is left in the store.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use anyhow::{Result, bail};
use gpublame_store::{Purge, Purged, Store};
use gpublame_telemetry::TraceId;
use gpublame_telemetry::text::{count, counted, list};
use gpublame_telemetry::time::Window;

use super::keys::Secrets;
use crate::cli;
use crate::config::{self, Config};
use crate::output::{Page, note, warn};

/// A receiver gets two of its flush intervals, and this long besides, to flush its log.
const FLUSH_TIME: Duration = Duration::from_secs(30);
/// The most trace ids that a message names.
const IDS_SHOWN: usize = 5;

pub fn run(store: Store, config: &Config, flags: cli::Purge) -> Result<()> {
    let store = flags.log_dir.iter().cloned().fold(store, Store::with_log_folder);
    let secrets = (!flags.key.is_empty()).then(|| Secrets::of(&store)).transpose()?;
    let mut named = BTreeSet::from_iter(flags.trace.iter().copied());
    // A value may identify a person, so messages give only its position.
    let mut missing = Vec::new();
    for (number, value) in (1..).zip(&flags.key) {
        let found = secrets.as_ref().map(|it| it.find(&store, value, Window::ALL)).transpose()?;
        let found = found.unwrap_or_default();
        missing.extend(found.is_empty().then(|| format!("--key number {number}")));
        named.extend(found.into_iter().map(|(id, _)| id));
    }
    let purge = match &flags.since {
        Some(since) => {
            let zone = config.zone(flags.tz.as_ref());
            Purge::Window(config::window(Some(since), flags.until.as_deref(), &zone, Window::ALL)?)
        }
        None => Purge::Traces(named),
    };

    let flush_interval = config.serve.flush_policy(&store).interval;
    let done = match flags.dry_run {
        true => store.preview_purge(&purge)?,
        false => store.purge(&purge, 2 * flush_interval + FLUSH_TIME)?,
    };
    tell(&done, flags.dry_run)?;
    if store.is_remote() && !flags.dry_run {
        note(format!(
            "Receivers may hold rows of the last {} s in their logs; purge again after that.",
            flush_interval.as_secs()
        ));
    }
    let folders = BTreeSet::from_iter(store.report_folders()?.into_iter().chain(flags.reports));
    list_reports(&folders, &done.traces.iter().chain(&flags.trace).copied().collect())?;

    done.unsearched.iter().for_each(warn);
    if !done.unsearched.is_empty() {
        bail!("damaged files cannot be searched, and may hold more; delete them to be sure");
    }
    secrets.iter().try_for_each(Secrets::ensure_complete)?;
    let unknown = flags.trace.iter().filter(|id| !done.traces.contains(id));
    missing.extend(unknown.map(|id| format!("trace {id}")));
    if missing.is_empty() && done.spans + done.samples == 0 {
        missing.push("that time".into());
    }
    if !missing.is_empty() {
        bail!("nothing was found for {}", list(&missing));
    }
    Ok(())
}

fn some_ids(ids: &BTreeSet<TraceId>) -> String {
    let mut shown = Vec::from_iter(ids.iter().take(IDS_SHOWN).map(TraceId::to_string));
    shown.extend((ids.len() > IDS_SHOWN).then(|| format!("{} more", count(ids.len() - IDS_SHOWN))));
    list(&shown)
}

fn tell(done: &Purged, is_dry_run: bool) -> io::Result<()> {
    let spans = counted(done.spans, "span");
    let samples = counted(done.samples, "GPU sample");
    let ids = if done.traces.is_empty() {
        String::new()
    } else {
        format!(": {}", some_ids(&done.traces))
    };
    let what = format!("{spans} and {samples}, of {}{ids}.", counted(done.traces.len(), "trace"));
    for (attribute, others) in &done.sharing {
        warn(format!(
            "The store keeps {} with the same `{attribute}`: {}. `purge --key VALUE` removes all that have one value.",
            counted(others.len(), "other trace"),
            some_ids(others)
        ));
    }
    if is_dry_run {
        return Page::default().line(format!("Would remove {what} Nothing was changed.")).print();
    }
    note(format!("Removed {what}"));
    Ok(())
}

/// Names the files of reports that hold one of the ids. They are the user's to delete or to make anew.
fn list_reports(folders: &BTreeSet<PathBuf>, ids: &BTreeSet<TraceId>) -> io::Result<()> {
    let mut holding = BTreeSet::new();
    for folder in folders.iter().filter(|_| !ids.is_empty()) {
        if let Err(cause) = search(folder, ids, &mut holding) {
            warn(format!("The reports in {} cannot be searched: {cause}.", folder.display()));
        }
    }
    let mut page = Page::default();
    if !holding.is_empty() {
        page.line("These reports still hold the trace ids. Delete them, or report again:");
    }
    for path in holding {
        page.line(format!("  {}", path.display()));
    }
    // A closed pipe must not hide the error of a purge that did not finish.
    page.print().or_else(|cause| {
        if cause.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(cause) }
    })
}

/// Searches a report's folder, and the days' folders in it.
fn search(
    folder: &Path,
    ids: &BTreeSet<TraceId>,
    holding: &mut BTreeSet<PathBuf>,
) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let path = entry.path();
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type()?.is_dir() && name.parse::<jiff::civil::Date>().is_ok() {
            search(&path, ids, holding)?;
        } else if path.is_file() && [".html", ".md", ".json"].iter().any(|end| name.ends_with(end))
        {
            let bytes = fs::read(&path)?;
            let text = String::from_utf8_lossy(&bytes);
            let words =
                text.split(|c: char| !c.is_ascii_hexdigit()).filter(|word| word.len() == 32);
            if words.filter_map(TraceId::from_hex).any(|id| ids.contains(&id)) {
                holding.insert(path);
            }
        }
    }
    Ok(())
}
