//! `nightly`. After a kill at any point, the next run goes on from there.
//!
//! Retention deletes an hour only once its day has a report, and a report never gives way to one of less data.

mod days;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context as _, Result, anyhow};
use gpublame_analysis::Query;
use gpublame_report::Context;
use gpublame_report::trend::{self, Day};
use gpublame_store::{Compaction, Snapshot, Store, Table};
use gpublame_telemetry::text::counted;
use gpublame_telemetry::time::{Time, Window, nanos, plausible};
use gpublame_watch::notify::Hook;
use jiff::civil::Date;
use jiff::tz::TimeZone;

use crate::Exit;
use crate::cli::Nightly;
use crate::commands::upkeep;
use crate::config::Config;
use crate::output::{Page, note, warn};
use days::{BUILDING, Record};

/// The most days that one run reports, the newest first.
const MAX_DAYS: usize = 60;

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

fn stored_rows(snapshot: &Snapshot, window: Window) -> Result<[usize; 2]> {
    let [spans, samples] = Table::ALL.map(|table| snapshot.stored_rows(table, window));
    Ok([spans?, samples?])
}

/// The one or two days that an hour touches.
fn dates_of(hour: i64, zone: &TimeZone) -> [Date; 2] {
    let hour = Window::hour(hour);
    [hour.since, hour.until - 1].map(|ns| date_of(ns, zone))
}

/// How the store's data of a day stands to that day's report.
#[derive(Clone, Copy, PartialEq)]
enum State {
    Unreported,
    Reported,
    /// Retention, a purge or damage has taken some of what the report was made from.
    Shrunk,
}

/// The days, beside the store as it was at one moment.
struct Ledger {
    snapshot: Snapshot,
    states: BTreeMap<Date, State>,
}

impl Ledger {
    /// It has every day with data, and `yesterday`.
    fn take(
        store: &Store,
        records: &BTreeMap<Date, Record>,
        yesterday: Date,
        zone: &TimeZone,
    ) -> Result<Ledger> {
        let snapshot = store.snapshot()?;
        let hours = Table::ALL.into_iter().flat_map(|table| snapshot.hours(table));
        let hours = hours.filter(|&hour| plausible(Window::hour(hour).since));
        let dates =
            BTreeSet::from_iter(hours.flat_map(|hour| dates_of(hour, zone)).chain([yesterday]));
        let state = |date: Date| {
            let (Some(record), window) = (records.get(&date), window(date, zone)?) else {
                return Ok((date, State::Unreported));
            };
            if record.day.inputs == inputs(&snapshot, window) {
                return Ok((date, State::Reported));
            }
            let is_gone = |hour| !snapshot.has(Table::Spans, Window::hour(hour));
            let (then, now) =
                (record.stored_rows.unwrap_or_default(), stored_rows(&snapshot, window)?);
            let has_shrunk =
                record.day.first_hour.is_some_and(is_gone) || now[0] < then[0] || now[1] < then[1];
            anyhow::Ok((date, if has_shrunk { State::Shrunk } else { State::Unreported }))
        };
        Ok(Ledger { states: dates.into_iter().map(state).collect::<Result<_>>()?, snapshot })
    }

    /// Deletes the hours past retention whose days have their reports. Gives the days that must wait for one.
    fn expire(&self, store: &Store, before: i64, zone: &TimeZone) -> Result<BTreeSet<Date>> {
        let is_past = |hour: i64| Window::hour(hour).until <= before;
        let unreported = |hour: i64| {
            let dates = dates_of(hour, zone).into_iter();
            dates.filter(|date| self.states.get(date) == Some(&State::Unreported))
        };
        let files =
            store.expire(&self.snapshot, |hour| is_past(hour) && unreported(hour).count() == 0)?;
        if files > 0 {
            note(format!("Deleted {} past retention.", counted(files, "file")));
        }
        let hours = Table::ALL.into_iter().flat_map(|table| self.snapshot.hours(table));
        Ok(hours.filter(|&hour| is_past(hour)).flat_map(unreported).collect())
    }
}

/// Writes a day's report into the folder [`BUILDING`].
fn build(
    store: &Store,
    config: &Config,
    query: &Query,
    snapshot: &Snapshot,
    date: Date,
    out: &Path,
) -> Result<(Record, Vec<String>)> {
    let (own, before) = (window(date, &query.zone)?, window(date.yesterday()?, &query.zone)?);
    let stored_rows = Some(stored_rows(snapshot, own)?);
    let query = Query { window: own, ..query.clone() };
    let document = super::report::document(store, config, &query, |_| Some(before))?;
    let context = Context {
        zone: &query.zone,
        command: &super::report::command_line(),
        trace_url: config.report.trace_url.as_deref(),
        has_trend: true,
    };
    days::discard_unpublished(out)?;
    gpublame_report::write(&document, &context, &out.join(BUILDING))?;
    let first_hour = snapshot.hours(Table::Spans).find(|hour| own.hours().contains(hour));
    let day = Day::of(date, &document, first_hour, inputs(snapshot, own));
    Ok((Record { day, stored_rows }, document.report.findings.warnings))
}

pub fn run(store: &Store, config: &Config, flags: Nightly) -> Result<()> {
    let (query, out) = (config.query(flags.query)?, &flags.out);
    let hook = flags
        .webhook
        .as_ref()
        .or(config.report.webhook.as_ref())
        .map(|url| Hook::new(url).map(|hook| hook.with_format(config.report.webhook_format)))
        .transpose()
        .map_err(|cause| Exit::Usage(format!("--webhook: {cause}")))?;
    let yesterday =
        flags.date.map_or_else(|| date_of(Time::now().0, &query.zone).yesterday(), Ok)?;
    if !plausible(window(yesterday, &query.zone)?.since) {
        return Err(Exit::Usage("--date must lie between the years 2000 and 2200".into()).into());
    }
    let in_folder = || format!("cannot write to {}", out.display());
    let _turn = days::take_turn(out).with_context(in_folder)?;
    let (zone, mut records) = (&query.zone, days::read_days(out)?);
    let compaction = config.store.compaction(store, &flags.retention);
    let compact = || upkeep::compact(store, Compaction { expired_before: None, ..compaction });

    // Retention comes first, since all that follows needs room. The day that is asked for anew needs its data.
    if let Some(before) = compaction.expired_before {
        let mut ledger = Ledger::take(store, &records, yesterday, zone)?;
        if let Some(state @ State::Reported) = flags.date.and_then(|it| ledger.states.get_mut(&it))
        {
            *state = State::Unreported;
        }
        ledger.expire(store, before, zone)?;
    }
    // Compaction comes before the reports, so that the files which they remember stay as they are. If it
    // fails for want of room, the reports may yet let retention make some.
    let is_compacted = compact().is_ok();

    let mut ledger = Ledger::take(store, &records, yesterday, zone)?;
    let is_due =
        |&(&date, &state): &(&Date, &State)| state == State::Unreported || flags.date == Some(date);
    let due =
        Vec::from_iter(ledger.states.range(..=yesterday).rev().filter(is_due).map(|it| *it.0));
    for &date in due.iter().take(MAX_DAYS) {
        let built = (ledger.states.insert(date, State::Reported) != Some(State::Shrunk))
            .then(|| build(store, config, &query, &ledger.snapshot, date, out))
            .transpose()?;
        // Where the rows are known to be all there, other settings may find fewer verifications in them.
        let least = match records.get(&date) {
            Some(old) if flags.date == Some(date) && old.stored_rows.is_some() => None,
            Some(old) => Some(old.day.verifications),
            None => days::reported_verifications(out, date),
        };
        let Some((record, warnings)) = built.filter(|it| Some(it.0.day.verifications) >= least)
        else {
            warn(format!(
                "The report of {date} stays, since the store has less of that day now. To replace it all the same, delete {}.",
                out.join(date.to_string()).display()
            ));
            continue;
        };
        days::publish(out, &record).with_context(in_folder)?;
        let is_anew = records.insert(date, record).is_some();
        note(format!("{} {date}.", if is_anew { "Reported anew:" } else { "Reported" }));
        warnings.iter().filter(|_| date == yesterday).for_each(warn);
    }
    days::discard_unpublished(out).with_context(in_folder)?;
    if due.len() > MAX_DAYS {
        warn(format!("The next run reports {} more.", counted(due.len() - MAX_DAYS, "day")));
    }
    if let Some(before) = compaction.expired_before {
        let waiting = ledger.expire(store, before, zone)?;
        if let Some(first) = waiting.first() {
            let days = counted(waiting.len(), "day");
            warn(format!("Retention waits for the reports of {days}, from {first} on."));
        }
    }
    let compacted = if is_compacted { Ok(()) } else { compact() };
    let all = Vec::from_iter(records.values().map(|record| record.day.clone()));
    let day = &records.get(&yesterday).with_context(|| format!("{yesterday} has no record"))?.day;
    let (index, outlook) = trend::write(&all, out)?;
    note(format!("Wrote {}", index.display()));

    let printed = Page::default()
        .line(format!("{yesterday}: {}", day.verdict))
        .line(&outlook.sentence)
        .print();
    let posted = hook.map_or(Ok(()), |hook| post(&hook, out, day, &outlook));
    let gate = flags
        .gate
        .after([day.breach_rate, day.failure_rate.or(day.breach_rate.map(|_| 0.0))], Ok(()));
    // The first error gives the exit code, and the others are told before it.
    let mut errors = [gate, compacted, posted].into_iter().filter_map(Result::err);
    let first = errors.next();
    errors.for_each(|error| warn(format!("{error:#}")));
    first.map_or(printed.map_err(Into::into), Err)
}

/// Posts a verdict unless it is the one that was posted last.
fn post(hook: &Hook, out: &Path, day: &Day, outlook: &trend::Outlook) -> Result<()> {
    let (mark, text) = (out.join(".posted"), format!("{}: {}", day.date, day.verdict));
    if fs::read_to_string(&mark).is_ok_and(|posted| posted == text) {
        return Ok(());
    }
    let fields = serde_json::json!({
        "date": day.date, "verdict": day.verdict, "verifications": day.verifications,
        "breaches": day.breaches, "breach_rate": day.breach_rate, "headroom_used_up_on": outlook.headroom_used_up_on,
    });
    hook.tell(&[text.clone(), outlook.sentence.clone()], fields)
        .map_err(|cause| anyhow!("{cause}; the next run tries again"))?;
    fs::write(&mark, text).with_context(|| format!("cannot write {}", mark.display()))
}
