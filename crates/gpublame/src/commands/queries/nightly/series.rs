//! One query's folder of days: the reports that are due, and the trend page over all of them.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context as _, Result};
use gpublame_analysis::Query;
use gpublame_report::Context;
use gpublame_report::trend::{self, Day, Message, Outlook};
use gpublame_store::{Snapshot, Store, Table};
use gpublame_telemetry::text::counted;
use jiff::civil::Date;

use super::days::{self, BUILDING, Record};
use super::ledger::{Ledger, State, inputs, stored_rows, window};
use crate::commands::queries::{report, tell_warnings};
use crate::config::Config;
use crate::output::{note, warn};

/// The most days that one run reports: the newest of those that are due.
pub const MAX_DAYS: usize = 60;

type Records = BTreeMap<Date, Record>;

pub struct Series<'a> {
    pub store: &'a Store,
    pub config: &'a Config,
    pub query: &'a Query,
    pub out: &'a Path,
    /// The days of the named objectives whose folders lie within this one.
    pub named: &'a [(String, Vec<Day>)],
}

impl Series<'_> {
    pub fn message(&self, date: Date, days: &[Day]) -> Message {
        Message::of(date, self.query.slo.as_deref(), days, self.named)
    }

    /// Writes a day's report into the folder [`BUILDING`]. Gives its record and its warnings.
    fn build(
        &self,
        snapshot: &Snapshot,
        records: &Records,
        date: Date,
    ) -> Result<(Record, Vec<String>)> {
        let zone = &self.query.zone;
        let own = window(date, zone)?;
        let before = window(date.yesterday()?, zone)?;
        let stored_rows = Some(stored_rows(snapshot, own)?);
        let query = Query { window: own, ..self.query.clone() };
        let mut document = report::document(self.store, self.config, &query, |_| Some(before))?;
        document.report.query_flags = self.config.alerts.flags_for(query.slo.as_deref());
        let first_hour = snapshot.hours(Table::Spans).find(|hour| own.hours().contains(hour));
        let is_simulated = self.store.is_simulated()?;
        let day = Day {
            is_simulated,
            ..Day::of(date, &document, zone, first_hour, inputs(snapshot, own))
        };
        let earlier = records.range(..date).map(|(_, record)| record.day.clone());
        let message = self.message(date, &Vec::from_iter(earlier.chain([day.clone()])));
        let context = Context {
            zone,
            command: &crate::command_line::as_typed(),
            trace_url: self.config.report.trace_url.as_deref(),
            is_simulated,
            message: Some(&message),
        };
        days::discard_unpublished(self.out)?;
        gpublame_report::write(&document, &context, &self.out.join(BUILDING))?;
        Ok((Record { day, stored_rows }, document.report.findings.warnings))
    }

    /// Reports the days that are due, the oldest first, since each message counts the month so far.
    /// `asked` is a day that the user wants anew. `blocked` gets the error of each day whose folder is not free.
    pub fn catch_up(
        &self,
        records: &mut Records,
        yesterday: Date,
        asked: Option<Date>,
        blocked: &mut Vec<anyhow::Error>,
    ) -> Result<Ledger> {
        let out = self.out;
        let in_folder = || format!("cannot write to {}", out.display());
        let of = self.query.slo.as_ref().map(|name| format!(" for {name}")).unwrap_or_default();
        let mut ledger = Ledger::take(self.store, records, yesterday, &self.query.zone)?;
        let due = ledger.due(yesterday, asked);
        for &date in due.iter().take(MAX_DAYS).rev() {
            if let Err(error) = days::ensure_free(out, date) {
                blocked.push(error);
                continue;
            }
            let built = (ledger.states.insert(date, State::Reported) != Some(State::Shrunk))
                .then(|| self.build(&ledger.snapshot, records, date))
                .transpose()?;
            // Where the rows are known to be all there, other settings may find fewer verifications in them.
            let least = match records.get(&date) {
                Some(old) if asked == Some(date) && old.stored_rows.is_some() => None,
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
            note(format!("{} {date}{of}.", if is_anew { "Reported anew:" } else { "Reported" }));
            if date == yesterday {
                tell_warnings(&warnings, self.config);
            }
        }
        days::discard_unpublished(out).with_context(in_folder)?;
        if due.len() > MAX_DAYS {
            warn(format!(
                "The next run reports {} more{of}.",
                counted(due.len() - MAX_DAYS, "day")
            ));
        }
        Ok(ledger)
    }

    /// Writes the trend page, and links each day to its neighbours. Gives the days in order, and the outlook.
    pub fn write_trend(&self, records: &Records) -> Result<(Vec<Day>, Outlook)> {
        let days = Vec::from_iter(records.values().map(|record| record.day.clone()));
        let Some(last) = days.last() else { return Ok(Default::default()) };
        let names = Vec::from_iter(self.named.iter().map(|(name, _)| name.as_str()));
        let (index, outlook) =
            trend::write(&days, &self.message(last.date, &days), &names, self.out)?;
        trend::link_days(&Vec::from_iter(records.keys().copied()), self.out)?;
        note(format!("Wrote {}", index.display()));
        Ok((days, outlook))
    }
}
