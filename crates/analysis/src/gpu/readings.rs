//! One GPU's samples over a few hours, lined up on demand so that its fields can be compared.

use gpublame_telemetry::stats::median;
use gpublame_telemetry::time::SECOND;
use gpublame_telemetry::{Field, Values};

use super::Series;

/// Fields come from different files and moments. One this near to a sample counts as part of it.
const NEAR_NS: i64 = 30 * SECOND;
/// The most gaps that the usual one is taken from.
const MAX_GAPS: usize = 100;
/// Thinning keeps this many together, so that a call that falls just beside one sample is in the next.
const IN_A_ROW: usize = 9;

#[derive(Debug, Clone, Copy)]
pub struct Reading {
    pub time_ns: i64,
    values: [f32; Field::ALL.len()],
    /// Seven digits are too few for them.
    counters: [f64; 2],
}

impl Values for Reading {
    #[inline]
    fn stated(&self, field: Field) -> Option<f64> {
        let value = match field {
            Field::ThermalViolation => self.counters[0],
            Field::PowerViolation => self.counters[1],
            _ => self.values[field as usize].into(),
        };
        Some(value).filter(|value| !value.is_nan())
    }
}

/// The moments with a utilisation, or all if none has one.
#[derive(Debug, Default)]
pub struct Readings<'a> {
    /// In order, each with the fields that it has.
    hours: Vec<(&'a Series, Vec<Field>)>,
    has_utilisation: bool,
    /// The usual time between two.
    pub every_ns: i64,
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
        };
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
        !self.has_utilisation || series.get(row, Field::Util).is_some()
    }

    fn reading((series, fields): &(&Series, Vec<Field>), row: usize) -> Reading {
        let mut reading = Reading {
            time_ns: series.times[row],
            values: [f32::NAN; Field::ALL.len()],
            counters: [f64::NAN; 2],
        };
        for &field in fields {
            let nearest = || {
                let known = series
                    .between(reading.time_ns - NEAR_NS, reading.time_ns + NEAR_NS)
                    .filter_map(|other| Some((series.times[other], series.get(other, field)?)));
                known.min_by_key(|(time, _)| (time - reading.time_ns).abs()).map(|(_, value)| value)
            };
            match (field, series.get(row, field).or_else(nearest).unwrap_or(f64::NAN)) {
                (Field::ThermalViolation, value) => reading.counters[0] = value,
                (Field::PowerViolation, value) => reading.counters[1] = value,
                (_, value) => reading.values[field as usize] = value as f32,
            }
        }
        reading
    }

    /// Those from `start` to `end`, both included.
    pub fn between(&self, start: i64, end: i64) -> Vec<Reading> {
        self.spread(start, end, usize::MAX)
    }

    /// The same, thinned evenly to about `most`.
    pub fn spread(&self, start: i64, end: i64, most: usize) -> Vec<Reading> {
        self.rows(start, end, most).map(|(hour, row)| Readings::reading(hour, row)).collect()
    }

    /// The time and [`Values::busy`] of all readings, thinned in the same way.
    pub fn utilisation(&self, most: usize) -> impl Iterator<Item = (i64, Option<f64>)> {
        self.rows(i64::MIN, i64::MAX, most).map(|((series, _), row)| {
            let busy = series.get(row, Field::Util).map(|pct| f64::from(pct as f32) / 100.0);
            (series.times[row], busy)
        })
    }

    fn rows(
        &self,
        start: i64,
        end: i64,
        most: usize,
    ) -> impl Iterator<Item = (&(&'a Series, Vec<Field>), usize)> {
        let rows: usize =
            self.hours.iter().map(|(series, _)| series.between(start, end).len()).sum();
        // An odd step does not fall in with a load that comes every so many seconds.
        let step = (rows.div_ceil(most) | 1) * IN_A_ROW;
        self.hours.iter().flat_map(move |hour| {
            let all = hour.0.between(start, end);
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
                hour.0.between(i64::MIN, time_ns).rfind(|&row| self.counts(hour.0, row))?,
            ))
        })
    }
}
