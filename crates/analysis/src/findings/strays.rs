//! Tells the time that a store's data covers from the few rows that a wrong clock dated far from it.

use std::ops::Range;

use gpublame_store::Table;
use gpublame_telemetry::time::{Time, Window, hour_of, plausible};

use crate::{Result, Scope, Session};

/// Old rows are strays only if more than a year lies between them and the rest.
const LONG_GAP_HOURS: i64 = 366 * 24;

/// The positions of the hours that are no strays. `hours` are in order.
///
/// Rows from the future are strays if the gap before them is longer than they are. So traffic that was
/// simulated into the future, and runs on from the present, is not.
fn main_part(hours: &[i64], now: i64, bytes: impl Fn(&[i64]) -> u64) -> Range<usize> {
    let gap = |at: usize| hours[at] - hours[at - 1] - 1;
    let end = (1..hours.len())
        .find(|&at| hours[at] > now + 1 && gap(at) > (hours.len() - at) as i64)
        .unwrap_or(hours.len());
    let start = (1..end)
        .rfind(|&at| gap(at) > LONG_GAP_HOURS && bytes(&hours[..at]) < bytes(&hours[at..end]))
        .unwrap_or(0);
    start..end
}

impl Session<'_> {
    /// What the query covers if strays are left aside, and a warning if its window has any.
    pub(super) fn scope_without_strays(&self) -> Result<(Scope, Option<String>)> {
        let (snapshot, mut scope) = (&self.cache.snapshot, self.scope()?.clone());
        let dated = |table| {
            Vec::from_iter(snapshot.hours(table).filter(|&h| plausible(Window::hour(h).since)))
        };
        let table = if dated(Table::Spans).is_empty() { Table::GpuSamples } else { Table::Spans };
        let bytes =
            |some: &[i64]| some.iter().map(|&h| snapshot.bytes(table, Window::hour(h))).sum();
        let hours = dated(table);
        let main = main_part(&hours, hour_of(self.opened.0), bytes);
        if main.len() == hours.len() {
            return Ok((scope, None));
        }
        let since = self.rows_in(table, hours[main.start])?.since;
        let until = self.rows_in(table, hours[main.end - 1])?.until;
        let window = self.query.window;
        (scope.data_from, scope.data_through) = (Some(Time(since)), Some(Time(until - 1)));
        // A window that holds nothing but strays was chosen in order to see them.
        if window.intersect(Window { since, until }).length() == 0 {
            return Ok((self.scope()?.clone(), None));
        }
        if window.since == i64::MIN {
            scope.since = Some(Time(since));
        }
        if window.until == i64::MAX {
            scope.until = Some(Time(until));
        }
        let mut strays = hours[..main.start].iter().chain(&hours[main.end..]);
        let warning = strays.find(|hour| window.hours().contains(hour)).map(|&hour| {
            format!(
                "Some rows are dated {:.0}, far from all others, so a clock was probably wrong. They are counted, and left off the charts.",
                Time(Window::hour(hour).since)
            )
        });
        Ok((scope, warning))
    }

    /// The part of an hour from its first row to its last.
    fn rows_in(&self, table: Table, hour: i64) -> Result<Window> {
        let (snapshot, whole) = (&self.cache.snapshot, Window::hour(hour));
        let mut seen = Window { since: whole.until, until: whole.since };
        let mut see = |ns: i64| {
            if whole.contains(ns) {
                seen = Window { since: seen.since.min(ns), until: seen.until.max(ns + 1) };
            }
        };
        if table == Table::Spans {
            snapshot
                .span_columns(whole, &[], |rows| rows.starts().iter().for_each(|&ns| see(ns)))?;
        } else {
            snapshot
                .samples(whole, false, |rows| rows.samples().for_each(|row| see(row.time_ns)))?;
        }
        Ok(if seen.length() > 0 { seen } else { whole })
    }
}

#[cfg(test)]
mod tests {
    fn main_part(hours: &[i64]) -> &[i64] {
        &hours[super::main_part(hours, 500_000, |some| some.len() as u64)]
    }

    #[test]
    fn only_rows_that_are_far_off_are_strays() {
        assert_eq!(main_part(&[300_000, 499_000, 499_001, 900_000, 900_001]), [499_000, 499_001]);
        assert_eq!(main_part(&[499_999, 500_000, 500_005]), [499_999, 500_000]);
        // A store that rested for years, and traffic that runs on into the future, have none.
        for hours in [&[300_000, 300_001, 499_000][..], &[500_000, 500_001, 500_002, 500_003], &[]]
        {
            assert_eq!(main_part(hours), hours);
        }
    }
}
