//! The store's columns, read back. Texts come as dictionaries, so that each is looked at once.
//!
//! A column that may be null may also be absent, and is then null in every row.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::types::Int32Type;
use arrow_array::{
    Array, BooleanArray, DictionaryArray, FixedSizeBinaryArray, Float64Array, Int32Array,
    Int64Array, RecordBatch, StringArray, TimestampNanosecondArray,
};

use crate::schema::POD_SEPARATOR;
use crate::{Field, GpuId, GpuSample, Kind, Mark, Marks, Span, SpanId, Text, TraceId};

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

#[inline]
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

/// A column of ids in which neighbours repeat. A file holds it as a dictionary, or plainly.
#[derive(Debug)]
struct RepeatedIds<const BYTES: usize> {
    keys: Int32Array,
    values: FixedSizeBinaryArray,
}

impl<const BYTES: usize> RepeatedIds<BYTES> {
    fn optional(batch: &RecordBatch, name: &'static str) -> Result<Option<Self>, BadColumn> {
        if let Ok(Some(column)) = optional::<DictionaryArray<Int32Type>>(batch, name) {
            let values = column.values().as_any().downcast_ref().cloned().ok_or(BadColumn(name))?;
            let values = ids(values, name, BYTES as i32)?;
            return Ok(Some(RepeatedIds { keys: column.keys().clone(), values }));
        }
        let Some(column) = optional(batch, name)? else { return Ok(None) };
        let values = ids(column, name, BYTES as i32)?;
        let mut keys = Vec::with_capacity(values.len());
        for run in values.value_data().as_chunks::<BYTES>().0.chunk_by(|a, b| a == b) {
            keys.resize(keys.len() + run.len(), keys.len() as i32);
        }
        let keys = Int32Array::try_new(keys.into(), values.nulls().cloned());
        Ok(Some(RepeatedIds { keys: keys.map_err(|_| BadColumn(name))?, values }))
    }

    #[inline]
    fn values(&self) -> &[[u8; BYTES]] {
        self.values.value_data().as_chunks().0
    }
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
    fn keys(&self) -> &[i32] {
        self.column.keys().values()
    }

    fn get(column: &Option<Texts>, row: usize) -> Option<&Arc<str>> {
        column
            .as_ref()
            .filter(|texts| texts.column.is_valid(row))
            .map(|texts| &texts.values[texts.keys()[row] as usize])
    }
}

/// The column `trace_id`.
#[derive(Debug)]
pub struct TraceIds(RepeatedIds<16>);

impl TraceIds {
    /// Takes the column.
    pub fn of(batch: &RecordBatch) -> Result<TraceIds, BadColumn> {
        let ids = RepeatedIds::optional(batch, "trace_id")?;
        ids.filter(|ids| ids.keys.null_count() == 0).map(TraceIds).ok_or(BadColumn("trace_id"))
    }

    /// Each run of rows with one id.
    pub fn runs(&self) -> impl Iterator<Item = (TraceId, Range<usize>)> {
        let (values, mut end) = (self.0.values(), 0);
        self.0.keys.values().chunk_by(|a, b| a == b).map(move |run| {
            end += run.len();
            (TraceId(u128::from_be_bytes(values[run[0] as usize])), end - run.len()..end)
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
    parents: Option<RepeatedIds<8>>,
    /// In the order of [`Text`].
    texts: [Texts; 5],
    kinds: (Texts, Vec<Kind>),
    starts: TimestampNanosecondArray,
    durations: Int64Array,
    /// `follows`, `odd` and `error`, where they are set in some row.
    flags: [Option<BooleanArray>; 3],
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
        let flag = |name| {
            required::<BooleanArray>(batch, name).map(|set| (set.true_count() > 0).then_some(set))
        };
        let kinds = texts("kind")?;
        let known = kinds.values.iter().map(|name| Kind::from_name(name)).collect();
        Ok(SpanColumns {
            span_ids: ids(required(batch, "span_id")?, "span_id", 8)?,
            parents: RepeatedIds::optional(batch, "parent_span_id")?,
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
            flags: [flag("follows")?, flag("odd")?, flag("error")?],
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
    pub fn span<T>(
        &self,
        row: usize,
        trace_id: TraceId,
        convert: impl FnMut(Text, usize) -> T,
    ) -> Span<T> {
        self.reader(row..row + 1, trace_id, convert)(0)
    }

    /// Some rows of one trace, which is quicker than to read each with [`SpanColumns::span`].
    #[inline]
    pub fn run<T>(
        &self,
        rows: Range<usize>,
        trace_id: TraceId,
        convert: impl FnMut(Text, usize) -> T,
    ) -> impl Iterator<Item = Span<T>> {
        (0..rows.len()).map(self.reader(rows, trace_id, convert))
    }

    /// Reads a row by its place among `rows`. The columns are cut to them once.
    #[inline]
    fn reader<T>(
        &self,
        rows: Range<usize>,
        trace_id: TraceId,
        mut convert: impl FnMut(Text, usize) -> T,
    ) -> impl FnMut(usize) -> Span<T> {
        let ids = &self.span_ids.value_data().as_chunks().0[rows.clone()];
        let parents = self.parents.as_ref().map(|parents| (&parents.keys, parents.values()));
        let keys = self.texts.each_ref().map(|texts| &texts.keys()[rows.clone()]);
        let kinds = &self.kinds.0.keys()[rows.clone()];
        let (starts, durations) =
            (&self.starts.values()[rows.clone()], &self.durations.values()[rows.clone()]);
        let [follows, odd, error] = self.flags.each_ref().map(Option::as_ref);
        let id = |bytes| SpanId(u64::from_be_bytes(bytes));
        #[inline(always)]
        move |at| {
            let row = rows.start + at;
            let flag =
                |column: Option<&BooleanArray>| column.is_some_and(|set| set.values().value(row));
            let mut text = |text: Text| convert(text, keys[text as usize][at] as usize);
            Span {
                trace_id,
                span_id: id(ids[at]),
                parent: parents
                    .filter(|(keys, _)| keys.is_valid(row))
                    .map(|(keys, ids)| id(ids[keys.value(row) as usize])),
                follows: flag(follows),
                name: text(Text::Name),
                service: text(Text::Service),
                kind: self.kinds.1[kinds[at] as usize],
                start_ns: starts[at],
                duration_ns: durations[at],
                odd: flag(odd),
                error: flag(error),
                weight: self
                    .weights
                    .as_ref()
                    .filter(|column| column.is_valid(row))
                    .map(|column| column.value(row)),
                attributes: text(Text::Attributes),
                resource: text(Text::Resource),
                dropped_keys: text(Text::DroppedKeys),
                marks: self.marks.as_ref().and_then(|columns| marks(columns, row)),
            }
        }
    }

    /// Every row.
    pub fn spans(&self, ids: &TraceIds) -> impl Iterator<Item = Span> {
        let spell = |text, key: usize| self.dictionary(text)[key].clone();
        ids.runs().flat_map(move |(id, rows)| self.run(rows, id, spell))
    }
}

fn marks(columns: &[Option<Int64Array>; 5], row: usize) -> Option<Box<Marks>> {
    let marks = columns.each_ref().map(|column| integer(column, row));
    marks.iter().any(Option::is_some).then(|| Box::new(marks))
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
