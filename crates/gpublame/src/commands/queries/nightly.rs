//! `nightly`. After a kill at any point, the next run goes on from there.
//!
//! Retention deletes an hour only once its day has a report, and a report never gives way to one of less data.

mod days;
mod ledger;
mod series;

use std::fs;
use std::path::Path;

use anyhow::{Context as _, Result, anyhow};
use gpublame_report::files;
use gpublame_report::trend::{self, Day, Month};
use gpublame_store::Store;
use gpublame_telemetry::text::counted;
use gpublame_telemetry::time::{Time, plausible};
use gpublame_watch::notify::Hook;
use serde_json::{Value, json};

use crate::Exit;
use crate::cli::Nightly;
use crate::commands::compact;
use crate::config::Config;
use crate::output::{Page, note, warn};
use days::Record;
use ledger::{Ledger, State, date_of, window};
use series::{MAX_DAYS, Series};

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
        super::keep_history(store, config, before);
        ledger.expire(store, before, zone)?;
    }
    // Compaction comes before the reports, so that the files which they remember stay as they are. If it
    // fails for want of room, the reports may yet let retention make some.
    let is_compacted = compact().is_ok();

    super::report::remember(store, out);
    // The named objectives come first, so that a day's own report shows that theirs are done.
    let mut named = Vec::new();
    let mut blocked = Vec::new();
    for query in config.objectives_beside(&query) {
        let name = query.slo.clone().unwrap_or_default();
        let folder = out.join(trend::folder_of(&name));
        files::ensure_free(&folder, &trend::FILES)?;
        let _turn = days::take_turn(&folder).with_context(in_folder)?;
        let mut records = days::read_days(&folder)?;
        let series = Series { store, config, query: &query, out: &folder, named: &[] };
        series.catch_up(&mut records, yesterday, flags.date, &mut blocked)?;
        named.push((name, series.write_trend(&records)?.0));
    }
    let series = Series { store, config, query: &query, out, named: &named };
    let ledger = series.catch_up(&mut records, yesterday, flags.date, &mut blocked)?;
    if let Some(before) = expired_before {
        let waiting = ledger.expire(store, before, zone)?;
        if let Some(first) = waiting.first() {
            let days = counted(waiting.len(), "day");
            warn(format!("Retention waits for the reports of {days}, from {first} on."));
        }
    }
    let compacted = if is_compacted { Ok(()) } else { compact() };
    let Some(Record { day, .. }) = records.get(&yesterday) else {
        return Err(blocked.into_iter().next().unwrap_or(anyhow!("{yesterday} has no record")));
    };
    let (all, outlook) = series.write_trend(&records)?;
    let message = series.message(yesterday, &all);
    let lines = message.text(config.report.base_url.as_deref());
    let links = message.links(config.report.base_url.as_deref());
    let mut page = Page::default();
    for line in &lines {
        page.line(line);
    }
    let printed = page.print();
    let posted = hook.map_or(Ok(()), |hook| {
        post(&hook, out, &lines, &links, fields(day, &all, &named, &outlook))
    });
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

/// What a program gets beside the message's text.
fn fields(day: &Day, all: &[Day], named: &[(String, Vec<Day>)], outlook: &trend::Outlook) -> Value {
    let figures = |days: &[Day]| {
        let own = days.iter().find(|own| own.date == day.date)?;
        let left = Month::through(day.date, days)
            .and_then(|month| Some(1.0 - month.share_of(month.spent)?));
        Some(json!({
            "verdict": own.verdict, "verifications": own.verifications, "breaches": own.breaches,
            "breach_rate": own.breach_rate, "failed": own.failed, "error_budget_left": left, "news": own.news,
        }))
    };
    let mut fields = figures(all).unwrap_or_default();
    fields["date"] = json!(day.date);
    fields["headroom_used_up_on"] = json!(outlook.headroom_used_up_on);
    fields["slos"] =
        named.iter().map(|(name, days)| (name.clone(), json!(figures(days)))).collect();
    fields
}

/// Posts a day's message, unless it was posted last with the same verdict.
fn post(hook: &Hook, out: &Path, lines: &[String], links: &[String], fields: Value) -> Result<()> {
    let mark = out.join(".posted");
    let text = ["date", "verdict"].map(|key| fields[key].as_str().unwrap_or_default()).join(": ");
    if fs::read_to_string(&mark).is_ok_and(|posted| posted == text) {
        return Ok(());
    }
    hook.tell(lines, &Vec::from_iter(links.iter().map(String::as_str)), fields)
        .map_err(|cause| anyhow!("{cause}; the next run tries again"))?;
    fs::write(&mark, text).with_context(|| format!("cannot write {}", mark.display()))
}
