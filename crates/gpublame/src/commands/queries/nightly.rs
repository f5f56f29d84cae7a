//! `nightly`. A kill at any point leaves every day whole or absent, and the next run goes on from there.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{Context as _, Result, anyhow, bail};
use gpublame_analysis::Query;
use gpublame_report::Context;
use gpublame_report::trend::{self, Day};
use gpublame_store::{Compaction, Snapshot, Store, Table};
use gpublame_telemetry::text::counted;
use gpublame_telemetry::time::{Time, Window, nanos, plausible};
use gpublame_watch::notify::{Hook, chat_text};
use jiff::civil::Date;
use jiff::tz::TimeZone;

use crate::Exit;
use crate::cli::Nightly;
use crate::commands::upkeep;
use crate::config::Config;
use crate::output::{Page, note, warn};

/// The most days that one run reports, the newest first.
const MAX_DAYS: usize = 60;
const SUMMARY: &str = "day.json";
/// A day is built in the first, and the one that it replaces waits in the second for a moment.
const BUILDING: &str = ".building";
const REPLACED: &str = ".replaced";

/// It has 23 or 25 hours where the clocks change.
fn window(date: Date, zone: &TimeZone) -> Result<Window> {
    let midnight =
        |date: Date| date.to_zoned_datetime(zone.clone()).map(|start| nanos(start.timestamp()));
    Ok(Window { since: midnight(date)?, until: midnight(date.tomorrow()?)? })
}

fn date_of(ns: i64, zone: &TimeZone) -> Date {
    zone.to_datetime(Time(ns).timestamp()).date()
}

fn inputs(snapshot: &Snapshot, window: Window) -> String {
    Table::ALL.map(|table| format!("{:032x}", snapshot.fingerprint(table, window))).concat()
}

pub fn run(store: &Store, config: &Config, flags: Nightly) -> Result<()> {
    let (query, out) = (config.query(flags.query)?, &flags.out);
    let hook = flags
        .webhook
        .as_ref()
        .or(config.report.webhook.as_ref())
        .map(|url| Hook::new(url))
        .transpose()
        .map_err(|cause| Exit::Usage(format!("--webhook: {cause}")))?;
    let yesterday =
        flags.date.map_or_else(|| date_of(Time::now().0, &query.zone).yesterday(), Ok)?;
    if !plausible(window(yesterday, &query.zone)?.since) {
        return Err(Exit::Usage("--date must lie between the years 2000 and 2200".into()).into());
    }
    let in_folder = || format!("cannot write to {}", out.display());
    let _turn = take_turn(out).with_context(in_folder)?;

    // Before the reports, so that the files which they remember stay as they are. Retention comes after them.
    let compaction = config.store.compaction(store, &flags.retention);
    upkeep::compact(store, Compaction { expired_before: None, ..compaction })?;
    let (snapshot, mut days) = (store.snapshot()?, read_days(out)?);
    let hours: Vec<Window> = snapshot
        .hours(Table::Spans)
        .map(Window::hour)
        .filter(|hour| plausible(hour.since))
        .collect();
    let dates: BTreeSet<Date> = hours
        .iter()
        .flat_map(|hour| [hour.since, hour.until - 1])
        .map(|ns| date_of(ns, &query.zone))
        .chain([yesterday])
        .collect();
    let mut due = Vec::new();
    for &date in dates.range(..=yesterday).rev() {
        let window = window(date, &query.zone)?;
        // A day that retention has begun to delete is better as it was.
        let has_changed = |day: &Day| {
            day.inputs != inputs(&snapshot, window)
                && day.first_hour.is_none_or(|hour| snapshot.has(Table::Spans, Window::hour(hour)))
        };
        if days.get(&date).is_none_or(has_changed) || flags.date == Some(date) {
            due.push((date, window));
        }
    }
    for &(date, own) in due.iter().take(MAX_DAYS) {
        let before = window(date.yesterday()?, &query.zone)?;
        let document = super::report::document(
            store,
            config,
            &Query { window: own, ..query.clone() },
            |_| Some(before),
        )?;
        let context = Context {
            zone: &query.zone,
            command: &super::report::command_line(),
            trace_url: config.report.trace_url.as_deref(),
            has_trend: true,
        };
        let day = Day::of(
            date,
            &document,
            snapshot.hours(Table::Spans).find(|hour| own.hours().contains(hour)),
            inputs(&snapshot, own),
        );
        gpublame_report::write(&document, &context, &out.join(BUILDING))?;
        publish(out, &day).with_context(in_folder)?;
        note(format!(
            "{} {date}.",
            if days.insert(date, day).is_some() { "Reported anew:" } else { "Reported" }
        ));
        document.report.findings.warnings.iter().filter(|_| date == yesterday).for_each(warn);
    }
    let (index, outlook) = trend::write(&Vec::from_iter(days.values().cloned()), out)?;
    note(format!("Wrote {}", index.display()));
    match due.len().saturating_sub(MAX_DAYS) {
        0 if compaction.expired_before.is_some() => upkeep::compact(store, compaction)?,
        0 => {}
        left => warn(format!(
            "The next run reports {} more, and retention waits for that.",
            counted(left, "day")
        )),
    }

    let day = days.get(&yesterday).context("yesterday has no report")?;
    let printed = Page::default()
        .line(format!("{yesterday}: {}", day.verdict))
        .line(&outlook.sentence)
        .print();
    let posted = hook.map_or(Ok(()), |hook| post(&hook, out, day, &outlook));
    let gate = flags
        .gate
        .after([day.breach_rate, day.failure_rate.or(day.breach_rate.map(|_| 0.0))], Ok(()));
    if let (Err(error), Err(_)) = (&posted, &gate) {
        warn(format!("{error:#}"));
    }
    gate.and(posted).and(printed.map_err(Into::into))
}

/// Waits for any other run, and clears up after one that was killed.
fn take_turn(out: &Path) -> io::Result<File> {
    fs::create_dir_all(out.join(REPLACED))?;
    let lock = File::options().create(true).append(true).open(out.join(".lock"))?;
    lock.lock()?;
    for entry in fs::read_dir(out.join(REPLACED))? {
        let (old, own) = entry.map(|entry| (entry.path(), out.join(entry.file_name())))?;
        if own.exists() { fs::remove_dir_all(old)? } else { fs::rename(old, own)? }
    }
    fs::remove_dir_all(out.join(BUILDING))
        .or_else(|cause| if cause.kind() == ErrorKind::NotFound { Ok(()) } else { Err(cause) })
        .map(|()| lock)
}

fn publish(out: &Path, day: &Day) -> io::Result<()> {
    let (new, own, old) = (
        out.join(BUILDING),
        out.join(day.date.to_string()),
        out.join(REPLACED).join(day.date.to_string()),
    );
    fs::write(new.join(SUMMARY), serde_json::to_string_pretty(day)? + "\n")?;
    [new.join(SUMMARY), new.clone()].iter().try_for_each(|path| File::open(path)?.sync_all())?;
    let replaces = own.exists();
    if replaces {
        fs::rename(&own, &old)?;
    }
    fs::rename(new, own)?;
    File::open(out)?.sync_all()?;
    if replaces { fs::remove_dir_all(old) } else { Ok(()) }
}

fn read_days(out: &Path) -> Result<BTreeMap<Date, Day>> {
    let mut days = BTreeMap::new();
    for entry in fs::read_dir(out)? {
        let folder = entry?.path();
        let Some(date) = folder.file_name().and_then(|name| name.to_str()?.parse::<Date>().ok())
        else {
            continue;
        };
        let path = folder.join(SUMMARY);
        let json = fs::read(&path)
            .map_err(anyhow::Error::from)
            .and_then(|bytes| Ok(serde_json::from_slice::<serde_json::Value>(&bytes)?));
        if let Some(found) = json
            .as_ref()
            .ok()
            .and_then(|json| json["format"].as_u64())
            .filter(|&found| found > trend::FORMAT.into())
        {
            bail!(
                "{} has format {found}, and this gpublame reads up to {}; upgrade it",
                path.display(),
                trend::FORMAT
            );
        }
        match json.and_then(|json| Ok(serde_json::from_value(json)?)) {
            Ok(day) => drop(days.insert(date, Day { date, ..day })),
            Err(cause) => warn(format!(
                "cannot read {}: {cause}. The day is reported anew if the store still has it.",
                path.display()
            )),
        }
    }
    Ok(days)
}

/// Posts a verdict unless it is the one that was posted last.
fn post(hook: &Hook, out: &Path, day: &Day, outlook: &trend::Outlook) -> Result<()> {
    let (mark, text) = (out.join(".posted"), format!("{}: {}", day.date, day.verdict));
    if fs::read_to_string(&mark).is_ok_and(|posted| posted == text) {
        return Ok(());
    }
    let message = serde_json::json!({
        "text": chat_text(&format!("{text}\n{}", outlook.sentence)), "date": day.date, "verdict": day.verdict, "verifications": day.verifications,
        "breaches": day.breaches, "breach_rate": day.breach_rate, "headroom_used_up_on": outlook.headroom_used_up_on,
    });
    hook.post(&message).map_err(|cause| anyhow!("{cause}; the next run tries again"))?;
    fs::write(&mark, text).with_context(|| format!("cannot write {}", mark.display()))
}
