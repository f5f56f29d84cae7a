//! One GPU's samples over a few hours, lined up on demand so that its fields can be compared.

use gpublame_telemetry::frozen::{Repeats, may_freeze};
use gpublame_telemetry::stats::{IntervalSet, median};
use gpublame_telemetry::throttle::Reason;
use gpublame_telemetry::time::{SECOND, Window};
use gpublame_telemetry::{Field, Values, xid};

use super::Series;

/// Fields come from different files and moments. One this near to a sample counts as part of it.
const NEAR_NS: i64 = 30 * SECOND;
/// The usual interval is taken from an hour's first readings, at most this many.
const MAX_GAPS: usize = 100;
/// Thinning keeps this many together, so that a call that falls just beside one sample is in the next.
const IN_A_ROW: usize = 9;

#[derive(Debug, Clone, Copy)]
pub struct Reading {
    pub time_ns: i64,
    values: [f32; Field::ALL.len()],
    counter_shares: [Option<f32>; Reason::ALL.len()],
}

impl Reading {
    /// See [`Series::counter_share`].
    pub fn counter_share(&self, reason: Reason) -> Option<f64> {
        self.counter_shares[reason as usize].map(f64::from)
    }
}

impl Values for Reading {
    #[inline]
    fn stated(&self, field: Field) -> Option<f64> {
        Some(f64::from(self.values[field as usize])).filter(|value| !value.is_nan())
    }
}

/// The readings are the moments that have a utilisation, or all moments if none has one.
#[derive(Debug, Default)]
pub struct Readings<'a> {
    /// Each hour's series in order, with the fields that it has.
    hours: Vec<(&'a Series, Vec<Field>)>,
    has_utilisation: bool,
    /// The usual time between two readings.
    pub every_ns: i64,
    /// The times at which the readings only repeated earlier ones. They are left out.
    pub frozen: IntervalSet,
}

impl<'a> Readings<'a> {
    pub fn of(hours: impl Iterator<Item = &'a Series>) -> Readings<'a> {
        let hours: Vec<_> = hours
            .map(|series| {
                (series, Field::ALL.into_iter().filter(|&field| series.has(field)).collect())
            })
            .collect();
        let mut readings = Readings {
            has_utilisation: hours.iter().any(|(series, _)| series.has(Field::Util)),
            hours,
            every_ns: NEAR_NS,
            frozen: IntervalSet::default(),
        };
        if may_freeze(readings.with(Field::Power).flat_map(|series| series.stated(Field::Power))) {
            readings.frozen = frozen(readings.with(Field::Power));
        }
        let mut gaps = Vec::new();
        for (series, _) in &readings.hours {
            let times: Vec<i64> = (0..series.times.len())
                .filter(|&row| readings.counts(series, row))
                .take(MAX_GAPS)
                .map(|row| series.times[row])
                .collect();
            gaps.extend(times.windows(2).map(|pair| (pair[1] - pair[0]) as f64));
        }
        readings.every_ns = median(gaps).map_or(NEAR_NS, |ns| ns as i64);
        readings
    }

    fn counts(&self, series: &Series, row: usize) -> bool {
        (!self.has_utilisation || series.get(row, Field::Util).is_some())
            && !self.frozen.contains(series.times[row])
    }

    /// The hours that have a field.
    fn with(&self, field: Field) -> impl Iterator<Item = &'a Series> {
        self.hours.iter().map(|(series, _)| *series).filter(move |series| series.has(field))
    }

    /// Each XID code with the time at which it first showed. A failed GPU may report nothing else. One that is
    /// there from the first sample on is of unknown age, and has the earliest time.
    pub(super) fn xids(&self) -> Vec<(i64, u32)> {
        let first_ns = self.hours.iter().find_map(|(series, _)| series.times.first());
        let mut earlier = None;
        let change = |(time_ns, code)| {
            let new = xid::new_code(Some(earlier.replace(code)), Some(code))?;
            Some((if Some(&time_ns) == first_ns { i64::MIN } else { time_ns }, new))
        };
        let codes =
            |series: &'a Series| series.stated(Field::Xid).take(series.telling_rows(Field::Xid));
        self.with(Field::Xid).flat_map(codes).filter_map(change).collect()
    }

    fn reading((series, fields): &(&Series, Vec<Field>), row: usize) -> Reading {
        let mut reading = Reading {
            time_ns: series.times[row],
            values: [f32::NAN; Field::ALL.len()],
            counter_shares: Default::default(),
        };
        let time_ns = reading.time_ns;
        let row_with = |field: Field| {
            let has_it = |&other: &usize| series.get(other, field).is_some();
            let near =
                || series.between(Window { since: time_ns, until: time_ns + 1 }.widened(NEAR_NS));
            Some(row).filter(has_it).or_else(|| {
                near().filter(has_it).min_by_key(|&other| (series.times[other] - time_ns).abs())
            })
        };
        for (field, row) in fields.iter().filter_map(|&field| Some((field, row_with(field)?))) {
            reading.values[field as usize] = series.get(row, field).unwrap_or(f64::NAN) as f32;
            if let Some(reason) = Reason::ALL.into_iter().find(|reason| reason.counter() == field) {
                reading.counter_shares[reason as usize] =
                    series.counter_share(row, reason).map(|share| share as f32);
            }
        }
        reading
    }

    pub fn between(&self, window: Window) -> Vec<Reading> {
        self.spread(window, usize::MAX)
    }

    pub fn is_empty_in(&self, window: Window) -> bool {
        self.rows(window, usize::MAX).next().is_none()
    }

    /// The readings in a window, thinned evenly to about `most`.
    pub fn spread(&self, window: Window, most: usize) -> Vec<Reading> {
        self.rows(window, most).map(|(hour, row)| Readings::reading(hour, row)).collect()
    }

    fn rows(
        &self,
        window: Window,
        most: usize,
    ) -> impl Iterator<Item = (&(&'a Series, Vec<Field>), usize)> {
        let rows: usize = self.hours.iter().map(|(series, _)| series.between(window).len()).sum();
        // An odd step does not fall in with a load that comes every so many seconds.
        let step = (rows.div_ceil(most) | 1) * IN_A_ROW;
        self.hours.iter().flat_map(move |hour| {
            let all = hour.0.between(window);
            all.clone().step_by(step).flat_map(move |first| {
                let some =
                    (first..all.end.min(first + step)).filter(|&row| self.counts(hour.0, row));
                some.take(IN_A_ROW).map(move |row| (hour, row))
            })
        })
    }

    pub fn last_before(&self, time_ns: i64) -> Option<Reading> {
        self.hours.iter().rev().find_map(|hour| {
            Some(Readings::reading(
                hour,
                hour.0
                    .between(Window { since: i64::MIN, until: time_ns + 1 })
                    .rfind(|&row| self.counts(hour.0, row))?,
            ))
        })
    }
}

/// The times at which a GPU's samples only repeated an earlier one. `series` are in the order of time.
pub fn frozen<'a>(series: impl Iterator<Item = &'a Series>) -> IntervalSet {
    let mut repeats = Repeats::default();
    let rows = series.flat_map(|series| {
        series.times.iter().enumerate().map(move |(row, &time_ns)| (time_ns, series.row(row)))
    });
    rows.filter_map(|(time_ns, row)| Some((repeats.add(time_ns, &row)? + 1, time_ns + 1))).collect()
}
