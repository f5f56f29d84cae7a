//! The columns of the table `spans`.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::types::Int32Type;
use arrow_array::{
    Array, ArrayRef, BooleanArray, DictionaryArray, FixedSizeBinaryArray, Float64Array, Int32Array,
    Int64Array, RecordBatch, StringArray, TimestampNanosecondArray,
};

use super::{BadColumn, Texts, integer, optional, required};
use crate::correlation::Correlation;
use crate::{Kind, PhaseEvent, PhaseOffsets, Span, SpanId, Text, TraceId};

fn ids(
    column: FixedSizeBinaryArray,
    name: &'static str,
    bytes: i32,
) -> Result<FixedSizeBinaryArray, BadColumn> {
    if column.value_length() == bytes { Ok(column) } else { Err(BadColumn(name)) }
}

/// A column of ids with many consecutive repeats. A file stores it either as a dictionary or plain.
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

/// The column `parent_span_id`. The key of a row with no parent lies past the ids.
#[derive(Debug)]
struct Parents {
    keys: Vec<i32>,
    ids: FixedSizeBinaryArray,
}

impl Parents {
    fn of(batch: &RecordBatch) -> Result<Parents, BadColumn> {
        let Some(column) = RepeatedIds::<8>::optional(batch, "parent_span_id")? else {
            let ids = FixedSizeBinaryArray::new_null(8, 0);
            return Ok(Parents { keys: vec![i32::MAX; batch.num_rows()], ids });
        };
        let mut keys = column.keys.values().to_vec();
        if let Some(nulls) = column.keys.nulls() {
            (!nulls.inner()).set_indices().for_each(|row| keys[row] = i32::MAX);
        }
        Ok(Parents { keys, ids: column.values })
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

/// Some rows of the table `spans`, without their trace ids.
#[derive(Debug)]
pub struct SpanColumns {
    span_ids: FixedSizeBinaryArray,
    parents: Parents,
    /// The text columns, in the order of [`Text`].
    texts: [Texts; 5],
    kinds: (Texts, Vec<Kind>),
    starts: TimestampNanosecondArray,
    durations: Int64Array,
    /// The columns `follows`, `odd` and `error`. Each is None if no row has it set.
    flags: [Option<BooleanArray>; 3],
    /// The rows that have one of them set, in order.
    flagged: Vec<usize>,
    weights: Option<Float64Array>,
    marks: Option<[Option<Int64Array>; 5]>,
    links: Option<Texts>,
    keys: Option<Texts>,
}

impl SpanColumns {
    /// Takes the columns.
    pub fn of(batch: &RecordBatch) -> Result<SpanColumns, BadColumn> {
        let texts = |name| Texts::required(batch, name);
        let mut marks: [Option<Int64Array>; 5] = Default::default();
        for (column, (_, name)) in marks.iter_mut().zip(PhaseEvent::NAMES) {
            *column = optional(batch, name)?;
        }
        let flag = |name| {
            required::<BooleanArray>(batch, name).map(|set| (set.true_count() > 0).then_some(set))
        };
        let flags = [flag("follows")?, flag("odd")?, flag("error")?];
        let mut flagged =
            Vec::from_iter(flags.iter().flatten().flat_map(|set| set.values().set_indices()));
        flagged.sort();
        let kinds = texts("kind")?;
        let known = kinds.values.iter().map(|name| Kind::from_name(name)).collect();
        Ok(SpanColumns {
            span_ids: ids(required(batch, "span_id")?, "span_id", 8)?,
            parents: Parents::of(batch)?,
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
            flags,
            flagged,
            weights: optional(batch, "weight")?,
            marks: marks.iter().any(Option::is_some).then_some(marks),
            links: Texts::optional(batch, "links")?,
            keys: Texts::optional(batch, "keys")?,
        })
    }

    /// Takes a batch that has only some of the columns. The others are blank in every row.
    pub fn of_some(batch: &RecordBatch) -> Result<SpanColumns, BadColumn> {
        let rows = batch.num_rows();
        let keys = Int32Array::from(vec![0; rows]);
        let text = |text| {
            Arc::new(DictionaryArray::new(keys.clone(), Arc::new(StringArray::from(vec![text]))))
                as ArrayRef
        };
        let flags: ArrayRef = Arc::new(BooleanArray::new_null(rows));
        let blanks: [(&[&str], ArrayRef); 5] = [
            (&["span_id"], Arc::new(FixedSizeBinaryArray::new_null(8, rows))),
            (&["duration_ns"], Arc::new(Int64Array::new_null(rows))),
            (&["name", "service", "kind", "dropped_keys"], text("")),
            (&["attributes", "resource"], text("{}")),
            (&["follows", "odd", "error"], flags),
        ];
        let own = batch
            .schema_ref()
            .fields()
            .iter()
            .map(|field| field.name().as_str())
            .zip(batch.columns().iter().cloned());
        let blanks = blanks
            .iter()
            .flat_map(|(names, blank)| names.iter().map(|&name| (name, blank.clone())));
        // Of two columns with one name, the first is found.
        SpanColumns::of(
            &RecordBatch::try_from_iter(own.chain(blanks)).map_err(|_| BadColumn("start"))?,
        )
    }

    /// A row's links and keys. Files of format 1 have none.
    pub fn correlation(&self, row: usize) -> Correlation<'_> {
        let [links, keys] =
            [&self.links, &self.keys].map(|column| Texts::get(column, row).map(|text| &**text));
        Correlation { links, keys }
    }

    /// Each row's start.
    pub fn starts(&self) -> &[i64] {
        self.starts.values()
    }

    /// Each row's duration.
    pub fn durations(&self) -> &[i64] {
        self.durations.values()
    }

    /// Numbers the sets of rows that agree in their texts, kind, flags and weight. Gives each row's
    /// number, and the first row with each number.
    pub fn alike(&self) -> (Vec<u32>, Vec<usize>) {
        let mut numbers = vec![0; self.starts.len()];
        for texts in self.texts.iter().chain([&self.kinds.0]).filter(|it| it.values.len() > 1) {
            subdivide(&mut numbers, texts.keys().iter().copied());
        }
        for flags in self.flags.iter().flatten() {
            subdivide(&mut numbers, flags.values().iter());
        }
        if let Some(weights) = &self.weights {
            subdivide(&mut numbers, weights.iter().map(|weight| weight.map(f64::to_bits)));
        }
        let mut firsts = Vec::new();
        for (row, &number) in numbers.iter().enumerate() {
            if number as usize == firsts.len() {
                firsts.push(row);
            }
        }
        (numbers, firsts)
    }

    /// The distinct values of a text column.
    pub fn dictionary(&self, text: Text) -> &[Arc<str>] {
        &self.texts[text as usize].values
    }

    /// Reads one row. `convert` gets the index of each text in its dictionary.
    pub fn span<T>(
        &self,
        row: usize,
        trace_id: TraceId,
        convert: impl FnMut(Text, usize) -> T,
    ) -> Span<T> {
        let mut span = self.reader(row..row + 1, trace_id, convert)(0);
        self.add_the_rare(row, &mut span);
        span
    }

    /// Reads several rows of one trace, which is faster than calling [`SpanColumns::span`] for each.
    pub fn run<T>(
        &self,
        rows: Range<usize>,
        trace_id: TraceId,
        convert: impl FnMut(Text, usize) -> T,
    ) -> impl Iterator<Item = Span<T>> {
        let mut read = self.reader(rows.clone(), trace_id, convert);
        rows.enumerate().map(move |(at, row)| {
            let mut span = read(at);
            self.add_the_rare(row, &mut span);
            span
        })
    }

    /// The same, to the end of a list, and faster still.
    #[inline]
    pub fn append<T>(
        &self,
        rows: Range<usize>,
        trace_id: TraceId,
        convert: impl FnMut(Text, usize) -> T,
        spans: &mut Vec<Span<T>>,
    ) {
        let first = spans.len();
        spans.extend((0..rows.len()).map(self.reader(rows.clone(), trace_id, convert)));
        let next_flagged = self.flagged.get(self.flagged.partition_point(|&row| row < rows.start));
        if self.weights.is_some()
            || self.marks.is_some()
            || next_flagged.is_some_and(|row| rows.contains(row))
        {
            rows.zip(&mut spans[first..]).for_each(|(row, span)| self.add_the_rare(row, span));
        }
    }

    /// Gives a reader of rows by their index within `rows`. It leaves out what few spans have.
    #[inline]
    fn reader<T>(
        &self,
        rows: Range<usize>,
        trace_id: TraceId,
        mut convert: impl FnMut(Text, usize) -> T,
    ) -> impl FnMut(usize) -> Span<T> {
        let ids = &self.span_ids.value_data().as_chunks().0[rows.clone()];
        let parents =
            (&self.parents.keys[rows.clone()], self.parents.ids.value_data().as_chunks().0);
        let keys = self.texts.each_ref().map(|texts| &texts.keys()[rows.clone()]);
        let kinds = (&self.kinds.0.keys()[rows.clone()], &self.kinds.1[..]);
        let (starts, durations) = (&self.starts()[rows.clone()], &self.durations()[rows]);
        let id = |&bytes: &[u8; 8]| SpanId(u64::from_be_bytes(bytes));
        #[inline(always)]
        move |at| {
            let mut text = |text: Text| convert(text, keys[text as usize][at] as usize);
            Span {
                trace_id,
                span_id: id(&ids[at]),
                parent: parents.1.get(parents.0[at] as usize).map(id),
                follows: false,
                name: text(Text::Name),
                service: text(Text::Service),
                kind: kinds.1[kinds.0[at] as usize],
                start_ns: starts[at],
                duration_ns: durations[at],
                odd: false,
                error: false,
                weight: None,
                attributes: text(Text::Attributes),
                resource: text(Text::Resource),
                dropped_keys: text(Text::DroppedKeys),
                marks: None,
            }
        }
    }

    /// Adds what [`SpanColumns::reader`] leaves out.
    fn add_the_rare<T>(&self, row: usize, span: &mut Span<T>) {
        [span.follows, span.odd, span.error] =
            self.flags.each_ref().map(|set| set.as_ref().is_some_and(|set| set.value(row)));
        let weights = self.weights.as_ref().filter(|column| column.is_valid(row));
        span.weight = weights.map(|column| column.value(row));
        span.marks = self.marks.as_ref().and_then(|columns| marks(columns, row));
    }

    /// Every row, with its correlation among its attributes.
    pub fn spans(&self, ids: &TraceIds) -> impl Iterator<Item = Span> {
        let spell = |text, key: usize| self.dictionary(text)[key].clone();
        let spans = ids.runs().flat_map(move |(id, rows)| self.run(rows, id, spell));
        spans.enumerate().map(|(row, mut span)| {
            let correlation = self.correlation(row);
            if !correlation.is_empty() {
                span.attributes = correlation.append_to(span.attributes.to_string()).into();
            }
            span
        })
    }
}

/// The attributes and resources of some rows of the table `spans`.
#[derive(Debug)]
pub struct SpanLabels([Texts; 2]);

impl SpanLabels {
    /// The columns that it needs.
    pub const COLUMNS: [&str; 2] = ["attributes", "resource"];

    /// Takes the columns.
    pub fn of(batch: &RecordBatch) -> Result<SpanLabels, BadColumn> {
        let [attributes, resource] = SpanLabels::COLUMNS.map(|name| Texts::required(batch, name));
        Ok(SpanLabels([attributes?, resource?]))
    }

    /// Each pair of attributes and resource that some row has.
    pub fn distinct(&self) -> impl Iterator<Item = [&Arc<str>; 2]> {
        let [attributes, resources] = &self.0;
        // Most pairs repeat, and are found in a small table of the recent ones without hashing.
        const RECENT: usize = 4096;
        let (width, mut recent) = (resources.values.len(), [usize::MAX; RECENT]);
        let mut pairs = rustc_hash::FxHashSet::default();
        for (&set, &resource) in attributes.keys().iter().zip(resources.keys()) {
            let pair = set as usize * width + resource as usize;
            if recent[pair % RECENT] != pair {
                recent[pair % RECENT] = pair;
                pairs.insert(pair);
            }
        }
        pairs
            .into_iter()
            .map(move |pair| [&attributes.values[pair / width], &resources.values[pair % width]])
    }
}

/// Gives rows with one number different ones where their values differ. New numbers rise from 0 with the rows.
fn subdivide<V: Eq + std::hash::Hash>(numbers: &mut [u32], values: impl Iterator<Item = V>) {
    let mut known = rustc_hash::FxHashMap::default();
    for (number, value) in numbers.iter_mut().zip(values) {
        let key = (*number, value);
        *number = known.get(&key).copied().unwrap_or_else(|| {
            let new = known.len() as u32;
            known.insert(key, new);
            new
        });
    }
}

fn marks(columns: &[Option<Int64Array>; 5], row: usize) -> Option<Box<PhaseOffsets>> {
    let marks = columns.each_ref().map(|column| integer(column, row));
    marks.iter().any(Option::is_some).then(|| Box::new(marks))
}
