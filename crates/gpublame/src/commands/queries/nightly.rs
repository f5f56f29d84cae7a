//! `nightly`. After a kill at any point, the next run goes on from there.
//!
//! Retention deletes an hour only once its day has a report, and a report never gives way to one of less data.

mod days;
mod ledger;

use std::fs;
use std::path::Path;

use anyhow::{Context as _, Result, anyhow};
use gpublame_analysis::Query;
use gpublame_report::trend::{self, Day};
use gpublame_report::{Context, files};
use gpublame_store::{Snapshot, Store, Table};
use gpublame_telemetry::text::counted;
use gpublame_telemetry::time::{Time, plausible};
use gpublame_watch::notify::Hook;
use jiff::civil::Date;

use crate::Exit;
use crate::cli::Nightly;
use crate::commands::compact;
use crate::config::Config;
use crate::output::{Page, note, warn};
use days::{BUILDING, Record};
use ledger::{Ledger, State, date_of, inputs, stored_rows, window};

/// The most days that one run reports, the newest first.
const MAX_DAYS: usize = 60;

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
        command: &crate::command_line::as_typed(),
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
    let zone = &query.zone;
    let expired_before = compact::expired_before(store, config, &flags.retention)?;
    files::ensure_free(out, &trend::FILES)?;
    if flags.retention.dry_run {
        let records = if out.exists() { days::read_days(out)? } else { Default::default() };
        let mut ledger = Ledger::take(store, &records, yesterday, zone)?;
        let due = ledger.due(yesterday, flags.date).into_iter().take(MAX_DAYS);
        for date in due.filter(|&date| days::ensure_free(out, date).is_ok()) {
            note(format!("Would report {date}."));
            ledger.states.insert(date, State::Reported);
        }
        let is_expired = |hour| expired_before.is_some_and(|it| ledger.is_expired(hour, it, zone));
        return compact::preview(&ledger.snapshot, is_expired);
    }
    let _turn = days::take_turn(out).with_context(in_folder)?;
    let mut records = days::read_days(out)?;
    let compact = || compact::compact(store, config.store.compaction(store));

    // Retention comes first, since all that follows needs room. The day that is asked for anew needs its data.
    if let Some(before) = expired_before {
        let mut ledger = Ledger::take(store, &records, yesterday, zone)?;
        if let Some(state @ State::Reported) = flags.date.and_then(|it| ledger.states.get_mut(&it))
        {
            *state = State::Unreported;
        }
        super::keep_history(store, config);
        ledger.expire(store, before, zone)?;
    }
    // Compaction comes before the reports, so that the files which they remember stay as they are. If it
    // fails for want of room, the reports may yet let retention make some.
    let is_compacted = compact().is_ok();

    let mut ledger = Ledger::take(store, &records, yesterday, zone)?;
    let due = ledger.due(yesterday, flags.date);
    super::report::remember(store, out);
    let mut blocked = Vec::new();
    for &date in due.iter().take(MAX_DAYS) {
        if let Err(error) = days::ensure_free(out, date) {
            blocked.push(error);
            continue;
        }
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
                "The report of {date} stays, since the store has less of that day now. To replace it all the same, delete day.json and report.json in {}.",
                out.join(date.to_string()).display()
            ));
            continue;
        };
        days::publish(out, &record).with_context(in_folder)?;
        let is_anew = records.insert(date, record).is_some();
        note(format!("{} {date}.", if is_anew { "Reported anew:" } else { "Reported" }));
        if date == yesterday {
            super::tell_warnings(&warnings, config);
        }
    }
    days::discard_unpublished(out).with_context(in_folder)?;
    if due.len() > MAX_DAYS {
        warn(format!("The next run reports {} more.", counted(due.len() - MAX_DAYS, "day")));
    }
    if let Some(before) = expired_before {
        let waiting = ledger.expire(store, before, zone)?;
        if let Some(first) = waiting.first() {
            let days = counted(waiting.len(), "day");
            warn(format!("Retention waits for the reports of {days}, from {first} on."));
        }
    }
    let compacted = if is_compacted { Ok(()) } else { compact() };
    let all = Vec::from_iter(records.values().map(|record| record.day.clone()));
    let Some(Record { day, .. }) = records.get(&yesterday) else {
        return Err(blocked.into_iter().next().unwrap_or(anyhow!("{yesterday} has no record")));
    };
    let (index, outlook) = trend::write(&all, out)?;
    note(format!("Wrote {}", index.display()));

    let printed = Page::default()
        .line(format!("{yesterday}: {}", day.verdict))
        .line(&outlook.sentence)
        .print();
    let posted = hook.map_or(Ok(()), |hook| post(&hook, out, day, &outlook));
    let gate = flags.gate.after(
        [day.breach_rate, day.failure_rate.or(day.breach_rate.map(|_| 0.0))],
        day.leeway,
        Ok(()),
    );
    // The first error gives the exit code, and the others are told before it.
    let mut errors = [gate, compacted, posted].into_iter().filter_map(Result::err).chain(blocked);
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
