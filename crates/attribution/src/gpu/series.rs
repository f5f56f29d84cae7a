//! One GPU's samples in an hour, with one row for each moment.

use std::collections::BTreeSet;
use std::ops::Range;

use gpublame_telemetry::columns::SampleColumns;
use gpublame_telemetry::throttle::{self, Reason};
use gpublame_telemetry::time::Window;
use gpublame_telemetry::{Field, Values};
use gpublame_trace::{Identity, Name};

/// Other fields may have so many rows between two readings of a counter.
const MAX_ROWS_BETWEEN: usize = 256;

/// A field's readings. A missing one is NaN.
#[derive(Debug, Clone)]
enum Column {
    /// Every row has this value, as with most fields.
    Steady(f64),
    Varying(Vec<f64>),
    /// No value loses a digit in half the room, as whole numbers do not.
    Narrow(Vec<f32>),
}

impl Default for Column {
    fn default() -> Self {
        Column::Steady(f64::NAN)
    }
}

impl Column {
    #[inline]
    fn get(&self, row: usize) -> f64 {
        match self {
            Column::Steady(value) => *value,
            Column::Varying(values) => values[row],
            Column::Narrow(values) => values[row].into(),
        }
    }

    fn is_empty(&self) -> bool {
        matches!(self, Column::Steady(value) if value.is_nan())
    }

    /// Adds `rows` to those that it has. `values` are theirs, or empty if all are missing.
    fn extend(&mut self, rows: Range<usize>, values: &[f64]) {
        let first = values.first().copied().unwrap_or(f64::NAN);
        let fits = |&value: &f64| f64::from(value as f32) == value || value.is_nan();
        if let Column::Steady(steady) = *self {
            let steady = if rows.start == 0 { first } else { steady };
            let is_same = |value: &f64| value.to_bits() == steady.to_bits();
            *self = match is_same(&first) && values.iter().all(is_same) {
                true => Column::Steady(steady),
                false if fits(&steady) => Column::Narrow(vec![steady as f32; rows.start]),
                false => Column::Varying(vec![steady; rows.start]),
            };
        }
        if let Column::Narrow(own) = self {
            if values.iter().all(fits) {
                own.extend(values.iter().map(|&value| value as f32));
                return own.resize(rows.end, f32::NAN);
            }
            *self = Column::Varying(own.iter().map(|&value| value.into()).collect());
        }
        if let Column::Varying(own) = self {
            own.extend_from_slice(values);
            own.resize(rows.end, f64::NAN);
        }
    }
}

#[derive(Debug, Default)]
pub struct Series {
    pub identity: Identity,
    pub times: Vec<i64>,
    columns: [Column; Field::ALL.len()],
    /// The pods that held the GPU, from each row at which they changed.
    holders: Vec<(usize, Vec<Name>)>,
    /// The rows that had impossible values, with a bit for each such field.
    rejected: Vec<(usize, u32)>,
}

struct Row<'a>(&'a Series, usize);

impl Values for Row<'_> {
    #[inline]
    fn stated(&self, field: Field) -> Option<f64> {
        Some(self.0.columns[field as usize].get(self.1)).filter(|value| !value.is_nan())
    }
}

impl Series {
    #[inline]
    pub fn get(&self, row: usize, field: Field) -> Option<f64> {
        Row(self, row).get(field)
    }

    pub(super) fn row(&self, row: usize) -> impl Values {
        Row(self, row)
    }

    /// Each time at which a field is stated, with its value.
    pub(super) fn stated(&self, field: Field) -> impl Iterator<Item = (i64, f64)> {
        let column = &self.columns[field as usize];
        let values =
            self.times.iter().enumerate().map(|(row, &time_ns)| (time_ns, column.get(row)));
        values.filter(|(_, value)| !value.is_nan())
    }

    /// How many rows from the first on it takes to see every value of a field.
    pub(super) fn telling_rows(&self, field: Field) -> usize {
        match self.columns[field as usize] {
            Column::Steady(_) => 1,
            Column::Varying(_) | Column::Narrow(_) => self.times.len(),
        }
    }

    pub fn has(&self, field: Field) -> bool {
        let stored = |field: Field| !self.columns[field as usize].is_empty();
        stored(field) || (field == Field::Util && stored(Field::EngineActive))
    }

    pub fn pods(&self, row: usize) -> &[Name] {
        &self.holders[self.holders.partition_point(|holder| holder.0 <= row) - 1].1
    }

    /// Each stretch of rows with the same pods.
    pub fn holds(&self) -> impl Iterator<Item = (Range<usize>, &[Name])> {
        let ends = self.holders.iter().skip(1).map(|holder| holder.0).chain([self.times.len()]);
        self.holders.iter().zip(ends).map(|((first, pods), end)| (*first..end, &pods[..]))
    }

    /// How many impossible values were left out.
    pub fn rejected(&self) -> usize {
        self.rejected.iter().map(|(_, bits)| bits.count_ones() as usize).sum()
    }

    /// The rows in a window.
    pub fn between(&self, window: Window) -> Range<usize> {
        let first = self.times.partition_point(|&time| time < window.since);
        first..self.times.partition_point(|&time| time < window.until).max(first)
    }

    /// The share of the time since the counter's last reading by which it has grown.
    #[inline]
    pub fn counter_share(&self, row: usize, reason: Reason) -> Option<f64> {
        let now = self.get(row, reason.counter())?;
        let mut earlier = (0..row).rev().take(MAX_ROWS_BETWEEN);
        let (then, before) =
            earlier.find_map(|row| Some((self.times[row], self.get(row, reason.counter())?)))?;
        throttle::counter_share(now - before, self.times[row] - then)
    }

    /// Adds stored rows with the same pods. They may be out of order until [`Series::merged`].
    pub(super) fn extend(&mut self, stored: &SampleColumns, rows: Range<usize>, pods: Vec<Name>) {
        let own = self.times.len()..self.times.len() + rows.len();
        self.times.extend_from_slice(&stored.times()[rows.clone()]);
        for (column, field) in self.columns.iter_mut().zip(Field::ALL) {
            column
                .extend(own.clone(), stored.readings(field).get(rows.clone()).unwrap_or_default());
        }
        if self.holders.last().is_none_or(|last| last.1 != pods) {
            self.holders.push((own.start, pods));
        }
        if stored.has_rejected() {
            let rejected = own.zip(rows.map(|row| stored.rejected(row)));
            self.rejected.extend(rejected.filter(|(_, bits)| *bits != 0));
        }
    }

    /// A copy has no spare room, which mimalloc leaves in a list that is only asked to shrink.
    fn trimmed(self) -> Series {
        Series { times: self.times.clone(), columns: self.columns.clone(), ..self }
    }

    /// Merges the rows of each moment. Of two readings the larger stays, as it does when samples arrive.
    pub(super) fn merged(identity: Identity, mut sources: Vec<Series>) -> Series {
        if let [only] = &sources[..]
            && only.times.is_sorted_by(|a, b| a < b)
        {
            return Series { identity, ..sources.remove(0) }.trimmed();
        }
        let mut times: Vec<i64> =
            sources.iter().flat_map(|source| &source.times).copied().collect();
        times.sort();
        times.dedup();
        let place = |time: &i64| times.partition_point(|other| other < time);
        let placed: Vec<(&Series, Vec<usize>)> = sources
            .iter()
            .map(|source| (source, source.times.iter().map(place).collect()))
            .collect();

        let columns = Field::ALL.map(|field| {
            let (mut column, mut values) = (Column::default(), Vec::new());
            for (source, places) in &placed {
                let own = &source.columns[field as usize];
                if !own.is_empty() {
                    values.resize(times.len(), f64::NAN);
                    for (row, &at) in places.iter().enumerate() {
                        values[at] = own.get(row).max(values[at]);
                    }
                }
            }
            column.extend(0..times.len(), &values);
            column
        });
        let (mut rejected, mut pods) = (vec![0; times.len()], vec![BTreeSet::new(); times.len()]);
        for (source, places) in &placed {
            source.rejected.iter().for_each(|&(row, bits)| rejected[places[row]] |= bits);
            for (rows, own) in source.holds() {
                places[rows].iter().for_each(|&at| pods[at].extend(own));
            }
        }
        let mut holders: Vec<(usize, BTreeSet<&Name>)> = pods.into_iter().enumerate().collect();
        holders.dedup_by(|next, kept| next.1 == kept.1);
        let owned =
            |(row, pods): (usize, BTreeSet<&Name>)| (row, pods.into_iter().cloned().collect());
        Series {
            identity,
            columns,
            holders: holders.into_iter().map(owned).collect(),
            rejected: rejected.into_iter().enumerate().filter(|(_, bits)| *bits != 0).collect(),
            times,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_column_keeps_every_digit_as_it_goes_from_steady_to_narrow_to_wide() {
        let parts: [&[f64]; 5] = [&[40.0; 2], &[41.0, 39.5], &[], &[16_777_217.0, 0.1], &[3.0; 2]];
        for first in 0..parts.len() {
            let (mut column, mut expected) = (Column::default(), Vec::new());
            for part in &parts[first..] {
                column.extend(expected.len()..expected.len() + 2, part);
                expected.extend([0, 1].map(|row| part.get(row).copied()));
                let stated = |row| Some(column.get(row)).filter(|value| !value.is_nan());
                assert_eq!(Vec::from_iter((0..expected.len()).map(stated)), expected);
            }
        }
    }
}
