//! `compact` and `purge`.

use std::time::Duration;

use anyhow::{Result, bail};
use gpublame_store::{Compaction, Purge, Store};
use gpublame_telemetry::text::counted;
use gpublame_telemetry::time::Window;

use crate::cli;
use crate::config::{self, Config};
use crate::output::{note, warn};

pub fn compact(store: &Store, compaction: Compaction) -> Result<()> {
    if !store.exists()? {
        note(format!("There is no store at {}.", store.root().display()));
        return Ok(());
    }
    let done = store.compact(compaction)?;
    done.damage.iter().for_each(|damage| warn(format!("{damage}. It was set aside.")));
    let mut summary = format!("Merged {} into {}.", counted(done.merged, "file"), done.written);
    if done.waiting > 0 {
        summary += &format!(
            " A later run deletes {}, once other readers are done.",
            counted(done.waiting, "replaced file")
        );
    }
    if compaction.expired_before.is_some() {
        summary += &format!(" Deleted {} past retention.", counted(done.expired, "file"));
    }
    note(summary);
    Ok(())
}

pub fn purge(store: Store, config: &Config, flags: cli::Purge) -> Result<()> {
    let purge = match flags.trace.is_empty() {
        true => Purge::Window(config::window(
            flags.since.as_deref(),
            flags.until.as_deref(),
            &config.zone(flags.tz.as_ref()),
            Window::ALL,
        )?),
        false => Purge::Traces(flags.trace.into_iter().collect()),
    };
    if !store.exists()? {
        bail!("there is no store at {}", store.root().display());
    }
    let store = flags.log_dir.into_iter().fold(store, Store::with_log_folder);
    let flush_interval = config.serve.flush_policy(&store).interval;
    let done = store.purge(&purge, 2 * flush_interval + Duration::from_secs(30))?;
    note(format!(
        "Removed {} and {}. Reports that were written earlier are unchanged.",
        counted(done.spans, "span"),
        counted(done.samples, "GPU sample")
    ));
    if store.is_remote() {
        note(format!(
            "Receivers may hold rows of the last {} s in their logs; purge again after that.",
            flush_interval.as_secs()
        ));
    }
    done.unsearched.iter().for_each(warn);
    if !done.unsearched.is_empty() {
        bail!("damaged files cannot be searched, and may hold more; delete them to be sure");
    }
    Ok(())
}
