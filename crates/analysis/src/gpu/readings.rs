//! One GPU's samples over a few hours, lined up so that its fields can be compared.

use gpublame_telemetry::time::SECOND;
use gpublame_telemetry::{Field, Values};

use super::Series;
use gpublame_telemetry::stats::median;

/// Fields come from different files and moments. One this near to a sample counts as part of it.
const NEAR_NS: i64 = 30 * SECOND;

#[derive(Debug, Clone, Copy)]
pub struct Reading {
    pub time_ns: i64,
    values: [f64; Field::ALL.len()],
}

impl Values for Reading {
    fn stated(&self, field: Field) -> Option<f64> {
        Some(self.values[field as usize]).filter(|value| !value.is_nan())
    }
}

#[derive(Debug, Default)]
pub struct Readings {
    rows: Vec<Reading>,
    /// The usual time between two.
    pub every_ns: i64,
}

impl Readings {
    /// `hours` are in order. The moments with a utilisation are kept, or all if none has one.
    pub fn of<'a>(hours: impl Iterator<Item = &'a Series>) -> Readings {
        let mut all: Vec<Reading> = Vec::new();
        for series in hours {
            let read = |(row, &time_ns)| Reading {
                time_ns,
                values: Field::ALL.map(|field| series.get(row, field).unwrap_or(f64::NAN)),
            };
            all.extend(series.times.iter().enumerate().map(read));
        }
        let mut rows: Vec<Reading> =
            all.iter().filter(|row| row.busy().is_some()).copied().collect();
        if rows.is_empty() {
            rows.clone_from(&all);
        }
        for field in Field::ALL {
            let known: Vec<&Reading> = all.iter().filter(|row| row.get(field).is_some()).collect();
            for row in rows.iter_mut().filter(|row| !known.is_empty() && row.get(field).is_none()) {
                let after = known.partition_point(|other| other.time_ns < row.time_ns);
                let beside = known[after.saturating_sub(1)..known.len().min(after + 1)].iter();
                let nearest = beside
                    .map(|other| ((other.time_ns - row.time_ns).abs(), other))
                    .min_by_key(|near| near.0);
                if let Some((_, other)) = nearest.filter(|near| near.0 <= NEAR_NS) {
                    row.values[field as usize] = other.values[field as usize];
                }
            }
        }
        let every_ns =
            median(rows.windows(2).map(|pair| (pair[1].time_ns - pair[0].time_ns) as f64));
        Readings { rows, every_ns: every_ns.map_or(NEAR_NS, |ns| ns as i64) }
    }

    pub fn all(&self) -> &[Reading] {
        &self.rows
    }

    /// Those from `start` to `end`, both included.
    pub fn between(&self, start: i64, end: i64) -> &[Reading] {
        let first = self.rows.partition_point(|row| row.time_ns < start);
        &self.rows[first..self.rows.partition_point(|row| row.time_ns <= end).max(first)]
    }
}
