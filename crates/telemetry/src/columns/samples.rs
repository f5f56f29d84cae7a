//! The columns of the table `gpu_samples`.

use std::ops::Range;

use arrow_array::{Array, Float64Array, Int64Array, RecordBatch, TimestampNanosecondArray};

use super::{BadColumn, Texts, integer, optional, required};
use crate::schema::POD_SEPARATOR;
use crate::{Field, GpuId, GpuSample};

/// Some rows of the table `gpu_samples`.
#[derive(Debug)]
pub struct SampleColumns {
    times: TimestampNanosecondArray,
    uuids: Option<Texts>,
    hosts: Option<Texts>,
    indexes: Option<Int64Array>,
    migs: Option<Int64Array>,
    cards: Option<Texts>,
    pods: Option<Texts>,
    processes: Option<Texts>,
    rejected: Option<Int64Array>,
    /// The readings of each [`Field`]. A missing value is NaN, and a column with no value is empty.
    readings: Vec<Float64Array>,
    /// The fields that have a value in some row.
    fields: Vec<Field>,
}

impl SampleColumns {
    /// The columns that identify a row's GPU and its pods.
    pub const IDENTITY: [&str; 7] = ["time", "uuid", "host", "gpu_index", "mig", "card", "pods"];

    /// Takes the columns.
    pub fn of(batch: &RecordBatch) -> Result<SampleColumns, BadColumn> {
        let read = |field: Field| {
            let values = match field.is_integer() {
                true => optional::<Int64Array>(batch, field.column())?
                    .map(|column| column.unary(|value| value as f64)),
                false => optional::<Float64Array>(batch, field.column())?,
            };
            Ok(match values {
                Some(column) if column.null_count() == 0 => column,
                some => {
                    Vec::from_iter(some.iter().flatten().map(|value| value.unwrap_or(f64::NAN)))
                        .into()
                }
            })
        };
        let readings: Vec<Float64Array> =
            Field::ALL.into_iter().map(read).collect::<Result<_, _>>()?;
        Ok(SampleColumns {
            times: required(batch, "time")?,
            uuids: Texts::optional(batch, "uuid")?,
            hosts: Texts::optional(batch, "host")?,
            indexes: optional(batch, "gpu_index")?,
            migs: optional(batch, "mig")?,
            cards: Texts::optional(batch, "card")?,
            pods: Texts::optional(batch, "pods")?,
            processes: Texts::optional(batch, "processes")?,
            rejected: optional::<Int64Array>(batch, "rejected")?
                .filter(|bits| bits.values().iter().any(|&bits| bits != 0)),
            fields: Field::ALL
                .into_iter()
                .filter(|&field| !readings[field as usize].is_empty())
                .collect(),
            readings,
        })
    }

    /// Each row's time.
    pub fn times(&self) -> &[i64] {
        self.times.values()
    }

    /// A field's readings, with NaN for a missing one. The slice is empty if all are missing.
    pub fn readings(&self, field: Field) -> &[f64] {
        self.readings[field as usize].values()
    }

    /// Whether some row had an impossible value.
    pub fn has_rejected(&self) -> bool {
        self.rejected.is_some()
    }

    /// A bit for each field of a row that had an impossible value.
    pub fn rejected(&self, row: usize) -> u32 {
        integer(&self.rejected, row).unwrap_or(0) as u32
    }

    /// Each run of consecutive rows with the same GPU and pods, with its first row stripped of readings.
    pub fn runs(&self) -> Vec<(GpuSample, Range<usize>)> {
        fn mark_changes<T: PartialEq>(values: &[T], column: &dyn Array, begins: &mut [bool]) {
            values
                .windows(2)
                .zip(&mut begins[1..])
                .for_each(|(pair, begins)| *begins |= pair[0] != pair[1]);
            for (start, end) in column.nulls().into_iter().flat_map(|nulls| nulls.valid_slices()) {
                (begins[start], begins[end]) = (true, true);
            }
        }
        let mut begins = vec![false; self.times.len() + 1];
        (begins[0], begins[self.times.len()]) = (true, true);
        for texts in [&self.uuids, &self.hosts, &self.cards, &self.pods].into_iter().flatten() {
            mark_changes(texts.keys(), &texts.column, &mut begins);
        }
        for numbers in [&self.indexes, &self.migs].into_iter().flatten() {
            mark_changes(numbers.values(), numbers, &mut begins);
        }
        let edges: Vec<usize> = (0..begins.len()).filter(|&row| begins[row]).collect();
        edges.windows(2).map(|edge| (self.identity(edge[0]), edge[0]..edge[1])).collect()
    }

    fn identity(&self, row: usize) -> GpuSample {
        let text = |column| Texts::get(column, row).map(ToString::to_string);
        let number = |column| integer(column, row).map(|number| number as u32);
        let id = GpuId {
            uuid: text(&self.uuids),
            host: text(&self.hosts),
            index: number(&self.indexes),
            mig: number(&self.migs),
        };
        let mut sample = GpuSample::new(self.times.value(row), id);
        sample.card = text(&self.cards);
        sample.pods.extend(
            Texts::get(&self.pods, row)
                .iter()
                .flat_map(|pods| pods.split(POD_SEPARATOR))
                .map(String::from),
        );
        sample
    }

    /// Every row.
    pub fn samples(&self) -> impl Iterator<Item = GpuSample> {
        (0..self.times.len()).map(|row| {
            let mut sample = self.identity(row);
            self.refill(row, &mut sample);
            sample
        })
    }

    /// Turns a sample of the same run into this row, which saves copying the names.
    pub fn refill(&self, row: usize, sample: &mut GpuSample) {
        sample.clear(self.times.value(row));
        for &field in &self.fields {
            let value = self.readings(field)[row];
            if !value.is_nan() {
                sample.record(field, value);
            }
        }
        sample.rejected |= self.rejected(row);
        sample.processes = Texts::get(&self.processes, row)
            .and_then(|json| serde_json::from_str(json).ok())
            .unwrap_or_default();
    }
}
