//! Which days the reports cover, and so which hours retention may delete.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use gpublame_store::{Snapshot, Store, Table};
use gpublame_telemetry::text::counted;
use gpublame_telemetry::time::{Time, Window, nanos, plausible};
use jiff::civil::Date;
use jiff::tz::TimeZone;

use super::days::Record;
use crate::output::note;

/// It has 23 or 25 hours where the clocks change.
pub fn window(date: Date, zone: &TimeZone) -> Result<Window> {
    let midnight =
        |date: Date| date.to_zoned_datetime(zone.clone()).map(|start| nanos(start.timestamp()));
    Ok(Window { since: midnight(date)?, until: midnight(date.tomorrow()?)? })
}

pub fn date_of(ns: i64, zone: &TimeZone) -> Date {
    zone.to_datetime(Time(ns).timestamp()).date()
}

pub fn inputs(snapshot: &Snapshot, window: Window) -> String {
    Table::ALL.map(|table| format!("{:032x}", snapshot.fingerprint(table, window))).concat()
}

pub fn stored_rows(snapshot: &Snapshot, window: Window) -> Result<[usize; 2]> {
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
pub enum State {
    Unreported,
    Reported,
    /// Retention, a purge or damage has taken some of what the report was made from.
    Shrunk,
}

/// The days, beside the store as it was at one moment.
pub struct Ledger {
    pub snapshot: Snapshot,
    pub states: BTreeMap<Date, State>,
}

impl Ledger {
    /// It has every day with data, and `yesterday`.
    pub fn take(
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

    /// The days that need a report, the newest first. `asked` is one that the user wants anew.
    pub fn due(&self, yesterday: Date, asked: Option<Date>) -> Vec<Date> {
        let days = self.states.range(..=yesterday).rev();
        let due = days.filter(|&(&date, &state)| state == State::Unreported || asked == Some(date));
        due.map(|(&date, _)| date).collect()
    }

    fn unreported(&self, hour: i64, zone: &TimeZone) -> impl Iterator<Item = Date> {
        let dates = dates_of(hour, zone).into_iter();
        dates.filter(|date| self.states.get(date) == Some(&State::Unreported))
    }

    /// Whether an hour is past retention, and its days have their reports.
    pub fn is_expired(&self, hour: i64, before: i64, zone: &TimeZone) -> bool {
        Window::hour(hour).until <= before && self.unreported(hour, zone).next().is_none()
    }

    /// Deletes the hours past retention whose days have their reports. Gives the days that must wait for one.
    pub fn expire(&self, store: &Store, before: i64, zone: &TimeZone) -> Result<BTreeSet<Date>> {
        let is_past = |hour: i64| Window::hour(hour).until <= before;
        let files = store.expire(&self.snapshot, |hour| self.is_expired(hour, before, zone))?;
        if files > 0 {
            note(format!("Deleted {} past retention.", counted(files, "file")));
        }
        let hours = Table::ALL.into_iter().flat_map(|table| self.snapshot.hours(table));
        Ok(hours
            .filter(|&hour| is_past(hour))
            .flat_map(|hour| self.unreported(hour, zone))
            .collect())
    }
}
