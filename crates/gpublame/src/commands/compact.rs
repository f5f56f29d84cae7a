//! `compact`, and the retention that it shares with `nightly`.

use std::collections::BTreeMap;

use anyhow::Result;
use gpublame_store::{Compaction, Snapshot, Store, Table};
use gpublame_telemetry::text::{count, counted, millis};
use gpublame_telemetry::time::{DAY, Time, Window, ms};
use jiff::tz::TimeZone;

use crate::Exit;
use crate::cli::Retention;
use crate::cli::values::Period;
use crate::config::Config;
use crate::output::{Page, note, warn};

/// A store that is trimmed every day, or misses a day, never holds more than this beyond its retention.
const USUAL_EXCESS_NS: i64 = 2 * DAY;

/// Why a retention looks like a slip of the unit: `3m` for months, or `30h` for `30d`.
fn slip(period: Period, store: &Store) -> Result<Option<String>> {
    let length = millis(ms(period.ns));
    if period.is_in_minutes {
        return Ok(Some(format!(
            "a retention of {length} looks like a slip: `m` means minutes, and three months are 90d"
        )));
    }
    if period.ns % DAY == 0 {
        return Ok(None);
    }
    let snapshot = store.snapshot()?;
    let oldest = Table::ALL.into_iter().filter_map(|it| Some(snapshot.range(it)?.since)).min();
    let age_ns = oldest.map_or(0, |since| Time::now().0 - since);
    Ok((age_ns - period.ns > USUAL_EXCESS_NS).then(|| {
        let days = counted(age_ns / DAY, "day");
        format!("a retention of {length} looks like a slip: `h` means hours, and the store reaches back {days}")
    }))
}

/// The time by which an hour must have ended to be past retention. None keeps everything.
pub fn expired_before(store: &Store, config: &Config, flags: &Retention) -> Result<Option<i64>> {
    let Some(period) = flags.retention.or(config.store.retention) else { return Ok(None) };
    if !flags.force
        && let Some(why) = slip(period, store)?
    {
        if !flags.dry_run {
            let remedy =
                "Nothing was deleted. --dry-run shows what would be, and --force deletes it";
            return Err(Exit::Usage(format!("{why}. {remedy}")).into());
        }
        warn(format!("{why}. Without --dry-run it needs --force."));
    }
    Ok(Some(Time::now().0 - period.ns))
}

/// Prints, day by day, the hours that retention would delete.
pub fn preview(snapshot: &Snapshot, is_expired: impl Fn(i64) -> bool) -> Result<()> {
    let mut days = BTreeMap::<String, [usize; 2]>::new();
    for (column, table) in Table::ALL.into_iter().enumerate() {
        for hour in snapshot.hours(table).filter(|&hour| is_expired(hour)).map(Window::hour) {
            let date = Time(hour.since).format(&TimeZone::UTC, "%Y-%m-%d");
            days.entry(date).or_default()[column] += snapshot.stored_rows(table, hour)?;
        }
    }
    let [spans, samples] =
        [0, 1].map(|column| days.values().map(|rows| rows[column]).sum::<usize>());
    let mut page = Page::default();
    if !days.is_empty() {
        let rows =
            days.iter().map(|(date, rows)| vec![date.clone(), count(rows[0]), count(rows[1])]);
        page.table(&["Date (UTC)", "Spans", "GPU samples"], rows);
    }
    page.line(format!(
        "Would delete {} and {}. Nothing was changed.",
        counted(spans, "span"),
        counted(samples, "GPU sample")
    ));
    Ok(page.print()?)
}

pub fn run(store: &Store, config: &Config, flags: &Retention) -> Result<()> {
    let expired_before = expired_before(store, config, flags)?;
    if flags.dry_run {
        return preview(&store.snapshot()?, |hour| {
            Some(Window::hour(hour).until) <= expired_before
        });
    }
    #[cfg(feature = "analysis")]
    if let Some(before) = expired_before
        && store.exists()?
    {
        super::queries::keep_history(store, config, before);
    }
    compact(store, Compaction { expired_before, ..config.store.compaction(store) })
}

pub fn compact(store: &Store, compaction: Compaction) -> Result<()> {
    if !store.exists()? {
        note(format!("There is no store at {}.", store.root().display()));
        return Ok(());
    }
    let done = store.compact(compaction)?;
    done.damage.iter().for_each(|damage| warn(format!("{damage}. It was set aside.")));
    let mut summary = match done.merged {
        0 => "No files needed merging.".to_string(),
        merged => format!("Merged {} into {}.", counted(merged, "file"), done.written),
    };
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
