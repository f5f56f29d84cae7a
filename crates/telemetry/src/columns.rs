//! The store's columns, read back. Texts come as dictionaries, so that each is looked at once.
//!
//! A column that may be null may also be absent, and is then null in every row.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::types::Int32Type;
use arrow_array::{
    Array, BooleanArray, DictionaryArray, FixedSizeBinaryArray, Float64Array, Int64Array,
    RecordBatch, StringArray, TimestampNanosecondArray,
};

use crate::schema::POD_SEPARATOR;
use crate::{Field, GpuId, GpuSample, Kind, Mark, Span, SpanId, Text, TraceId};

/// A file lacks a column, or has it in another type.
#[derive(Debug, thiserror::Error)]
#[error("its column `{0}` is missing or of the wrong type")]
pub struct BadColumn(&'static str);

fn optional<A: Array + Clone + 'static>(
    batch: &RecordBatch,
    name: &'static str,
) -> Result<Option<A>, BadColumn> {
    let typed =
        |column: &Arc<dyn Array>| column.as_any().downcast_ref().cloned().ok_or(BadColumn(name));
    batch.column_by_name(name).map(typed).transpose()
}

fn required<A: Array + Clone + 'static>(
    batch: &RecordBatch,
    name: &'static str,
) -> Result<A, BadColumn> {
    optional(batch, name)?.ok_or(BadColumn(name))
}

fn integer(column: &Option<Int64Array>, row: usize) -> Option<i64> {
    column.as_ref().filter(|column| column.is_valid(row)).map(|column| column.value(row))
}

fn ids(
    column: FixedSizeBinaryArray,
    name: &'static str,
    bytes: i32,
) -> Result<FixedSizeBinaryArray, BadColumn> {
    if column.value_length() == bytes { Ok(column) } else { Err(BadColumn(name)) }
}

#[derive(Debug)]
struct Texts {
    column: DictionaryArray<Int32Type>,
    values: Vec<Arc<str>>,
}

impl Texts {
    fn optional(batch: &RecordBatch, name: &'static str) -> Result<Option<Texts>, BadColumn> {
        let Some(column) = optional::<DictionaryArray<Int32Type>>(batch, name)? else {
            return Ok(None);
        };
        let values: &StringArray =
            column.values().as_any().downcast_ref().ok_or(BadColumn(name))?;
        Ok(Some(Texts {
            values: values.iter().map(|text| text.unwrap_or_default().into()).collect(),
            column,
        }))
    }

    fn required(batch: &RecordBatch, name: &'static str) -> Result<Texts, BadColumn> {
        Texts::optional(batch, name)?
            .filter(|texts| texts.column.null_count() == 0)
            .ok_or(BadColumn(name))
    }

    #[inline]
    fn key(&self, row: usize) -> usize {
        self.column.keys().values()[row] as usize
    }

    fn get(column: &Option<Texts>, row: usize) -> Option<&Arc<str>> {
        column
            .as_ref()
            .filter(|texts| texts.column.is_valid(row))
            .map(|texts| &texts.values[texts.key(row)])
    }
}

/// The column `trace_id`.
#[derive(Debug)]
pub struct TraceIds(FixedSizeBinaryArray);

impl TraceIds {
    /// Takes the column.
    pub fn of(batch: &RecordBatch) -> Result<TraceIds, BadColumn> {
        ids(required(batch, "trace_id")?, "trace_id", 16).map(TraceIds)
    }

    /// Each run of rows with one id.
    pub fn runs(&self) -> impl Iterator<Item = (TraceId, Range<usize>)> {
        let mut end = 0;
        self.0.value_data().as_chunks::<16>().0.chunk_by(|a, b| a == b).map(move |run| {
            end += run.len();
            (TraceId(u128::from_be_bytes(run[0])), end - run.len()..end)
        })
    }
}

/// The trace and the start of some rows of the table `spans`, which is enough to put them in order.
#[derive(Debug)]
pub struct SpanHeads {
    /// The spans of one trace mostly stand together.
    pub trace_ids: TraceIds,
    starts: TimestampNanosecondArray,
}

impl SpanHeads {
    /// The columns that it needs.
    pub const COLUMNS: [&str; 2] = ["trace_id", "start"];

    /// Takes the columns.
    pub fn of(batch: &RecordBatch) -> Result<SpanHeads, BadColumn> {
        Ok(SpanHeads { trace_ids: TraceIds::of(batch)?, starts: required(batch, "start")? })
    }

    /// Each row's start.
    pub fn starts(&self) -> &[i64] {
        self.starts.values()
    }
}

/// Some rows of the table `spans`, but for their trace ids.
#[derive(Debug)]
pub struct SpanColumns {
    span_ids: FixedSizeBinaryArray,
    parents: Option<FixedSizeBinaryArray>,
    /// In the order of [`Text`].
    texts: [Texts; 5],
    kinds: (Texts, Vec<Kind>),
    starts: TimestampNanosecondArray,
    durations: Int64Array,
    error: BooleanArray,
    odd: BooleanArray,
    follows: BooleanArray,
    weights: Option<Float64Array>,
    marks: Option<[Option<Int64Array>; 5]>,
}

impl SpanColumns {
    /// Takes the columns.
    pub fn of(batch: &RecordBatch) -> Result<SpanColumns, BadColumn> {
        let texts = |name| Texts::required(batch, name);
        let mut marks: [Option<Int64Array>; 5] = Default::default();
        for (column, (_, name)) in marks.iter_mut().zip(Mark::NAMES) {
            *column = optional(batch, name)?;
        }
        let kinds = texts("kind")?;
        let known = kinds.values.iter().map(|name| Kind::from_name(name)).collect();
        Ok(SpanColumns {
            span_ids: ids(required(batch, "span_id")?, "span_id", 8)?,
            parents: optional(batch, "parent_span_id")?
                .map(|column| ids(column, "parent_span_id", 8))
                .transpose()?,
            texts: [
                texts("name")?,
                texts("service")?,
                texts("attributes")?,
                texts("resource")?,
                texts("dropped_keys")?,
            ],
            kinds: (kinds, known),
            starts: required(batch, "start")?,
            durations: required(batch, "duration_ns")?,
            error: required(batch, "error")?,
            odd: required(batch, "odd")?,
            follows: required(batch, "follows")?,
            weights: optional(batch, "weight")?,
            marks: marks.iter().any(Option::is_some).then_some(marks),
        })
    }

    /// Each row's start.
    pub fn starts(&self) -> &[i64] {
        self.starts.values()
    }

    /// The different values of a text.
    pub fn dictionary(&self, text: Text) -> &[Arc<str>] {
        &self.texts[text as usize].values
    }

    /// A row. `convert` is given each text's place in its dictionary.
    #[inline]
    pub fn span<T>(
        &self,
        row: usize,
        trace_id: TraceId,
        mut convert: impl FnMut(Text, usize) -> T,
    ) -> Span<T> {
        let id = |column: &FixedSizeBinaryArray| {
            SpanId(u64::from_be_bytes(column.value_data().as_chunks().0[row]))
        };
        let mut text = |text: Text| convert(text, self.texts[text as usize].key(row));
        let marks = self
            .marks
            .as_ref()
            .map(|columns| columns.each_ref().map(|column| integer(column, row)));
        Span {
            trace_id,
            span_id: id(&self.span_ids),
            parent: self.parents.as_ref().filter(|column| column.is_valid(row)).map(id),
            follows: self.follows.values().value(row),
            name: text(Text::Name),
            service: text(Text::Service),
            kind: self.kinds.1[self.kinds.0.key(row)],
            start_ns: self.starts.value(row),
            duration_ns: self.durations.value(row),
            odd: self.odd.values().value(row),
            error: self.error.values().value(row),
            weight: self
                .weights
                .as_ref()
                .filter(|column| column.is_valid(row))
                .map(|column| column.value(row)),
            marks: marks.filter(|marks| marks.iter().any(Option::is_some)).map(Box::new),
            attributes: text(Text::Attributes),
            resource: text(Text::Resource),
            dropped_keys: text(Text::DroppedKeys),
        }
    }

    /// Every row.
    pub fn spans(&self, ids: &TraceIds) -> impl Iterator<Item = Span> {
        let rows = ids.runs().flat_map(|(id, rows)| rows.map(move |row| (row, id)));
        rows.map(|(row, id)| self.span(row, id, |text, key| self.dictionary(text)[key].clone()))
    }
}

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
    /// For each [`Field`]. A missing value is NaN, and a column of nothing else is empty.
    readings: Vec<Vec<f64>>,
}

impl SampleColumns {
    /// The columns that say which GPU a row is of, and who held it.
    pub const IDENTITY: [&str; 7] = ["time", "uuid", "host", "gpu_index", "mig", "card", "pods"];

    /// Takes the columns.
    pub fn of(batch: &RecordBatch) -> Result<SampleColumns, BadColumn> {
        let read = |field: Field| {
            let values = match field.is_integer() {
                true => optional::<Int64Array>(batch, field.column())?
                    .map(|column| column.unary(|value| value as f64)),
                false => optional::<Float64Array>(batch, field.column())?,
            };
            Ok(values.map_or(vec![], |column| match column.null_count() {
                0 => column.values().to_vec(),
                _ => column.iter().map(|value| value.unwrap_or(f64::NAN)).collect(),
            }))
        };
        Ok(SampleColumns {
            times: required(batch, "time")?,
            uuids: Texts::optional(batch, "uuid")?,
            hosts: Texts::optional(batch, "host")?,
            indexes: optional(batch, "gpu_index")?,
            migs: optional(batch, "mig")?,
            cards: Texts::optional(batch, "card")?,
            pods: Texts::optional(batch, "pods")?,
            processes: Texts::optional(batch, "processes")?,
            rejected: optional(batch, "rejected")?,
            readings: Field::ALL.into_iter().map(read).collect::<Result<_, _>>()?,
        })
    }

    /// Each row's time.
    pub fn times(&self) -> &[i64] {
        self.times.values()
    }

    /// A field's readings. One that is missing is NaN, and if all are, there are none.
    pub fn readings(&self, field: Field) -> &[f64] {
        &self.readings[field as usize]
    }

    /// A bit for each field of a row that had an impossible value.
    pub fn rejected(&self, row: usize) -> u32 {
        integer(&self.rejected, row).unwrap_or(0) as u32
    }

    /// Each run of rows with one GPU and the same pods, and its first row without readings.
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
            mark_changes(texts.column.keys().values(), &texts.column, &mut begins);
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
            for field in Field::ALL {
                if let Some(&value) = self.readings(field).get(row).filter(|value| !value.is_nan())
                {
                    sample.record(field, value);
                }
            }
            sample.rejected |= self.rejected(row);
            sample.processes = Texts::get(&self.processes, row)
                .and_then(|json| serde_json::from_str(json).ok())
                .unwrap_or_default();
            sample
        })
    }
}
