//! Reads one Parquet file: its footer, and then only the row groups and columns that are asked for.

use std::hash::BuildHasher;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use arrow_schema::{DataType, Field, Schema};
use bytes::{Buf, Bytes};
use gpublame_telemetry::columns::{SampleColumns, SpanColumns, SpanHeads, SpanLabels, TraceIds};
use gpublame_telemetry::time::Window;
use gpublame_telemetry::{Batch, Span, TraceId};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use parquet::errors::ParquetError;
use parquet::file::metadata::{
    ColumnChunkMetaData, ParquetMetaData, ParquetMetaDataReader, RowGroupMetaData,
};
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::statistics::Statistics;

use crate::encode::{self, CHECKSUMS_KEY, FORMAT_KEY, NAMES_KEY, REPLACES_KEY};
use crate::labels::{self, KeyLabel};
use crate::names::{self, Names};
use crate::objects::{Object, Objects};
use crate::{Error, Result, Table, footer, layout};
use rustc_hash::FxBuildHasher;

/// So much of a file's end is fetched at first. It mostly holds the footer.
const TAIL: u64 = 64 << 10;

/// Some of one table's rows of one hour.
#[derive(Debug, Clone)]
pub struct Part {
    pub table: Table,
    pub object: Object,
    objects: Arc<dyn Objects>,
    /// The whole file, if its rows are still in the log.
    fresh: Option<Bytes>,
    summary: OnceLock<Summary>,
}

/// What a footer says.
#[derive(Debug, Clone)]
pub struct Summary {
    pub covers: Window,
    pub rows: usize,
    /// The names of the files that this one replaces.
    pub replaces: Vec<String>,
    pub names: Names,
}

/// What to read. Whole row groups are read, so other rows come with those that are wanted.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub window: Window,
    pub columns: Option<&'a (dyn Fn(&str) -> bool + Sync)>,
    pub traces: Option<&'a (dyn Fn(TraceId) -> bool + Sync)>,
    /// Unless it is empty, only row groups with a value in one of these columns are read.
    pub any_of: &'a [&'a str],
}

impl Wanted<'_> {
    pub const ALL: Wanted<'static> =
        Wanted { window: Window::ALL, columns: None, traces: None, any_of: &[] };
}

/// Pieces of a file, by where they start.
#[derive(Clone)]
struct Pieces(Vec<(u64, Bytes)>);

impl Pieces {
    fn from(&self, start: u64) -> Option<Bytes> {
        let (at, bytes) =
            self.0.iter().find(|(at, bytes)| (*at..at + bytes.len() as u64).contains(&start))?;
        Some(bytes.slice((start - at) as usize..))
    }
}

impl Length for Pieces {
    fn len(&self) -> u64 {
        self.0.iter().map(|(at, bytes)| at + bytes.len() as u64).max().unwrap_or(0)
    }
}

impl ChunkReader for Pieces {
    type T = bytes::buf::Reader<Bytes>;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Self::T> {
        Ok(self.from(start).unwrap_or_default().reader())
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        let bytes = self.from(start).filter(|bytes| bytes.len() >= length);
        Ok(bytes
            .ok_or_else(|| ParquetError::EOF("a page lies outside its column".into()))?
            .slice(..length))
    }
}

/// A part with its footer.
struct Opened<'a> {
    part: &'a Part,
    tail: (u64, Bytes),
    metadata: ArrowReaderMetadata,
    checksums: String,
}

/// A row group's columns, fetched and checked, and not decoded yet.
pub struct Group {
    metadata: ArrowReaderMetadata,
    number: usize,
    columns: Vec<usize>,
    pieces: Pieces,
    /// Whether its span names are to be masked when they are decoded.
    pub masks_names: bool,
    /// The values of keys that are to be shown among its attributes.
    pub labels: Option<Arc<[KeyLabel]>>,
}

impl Part {
    pub fn stored(table: Table, object: Object, objects: &Arc<dyn Objects>) -> Part {
        Part { table, object, objects: objects.clone(), fresh: None, summary: OnceLock::new() }
    }

    pub fn logged(table: Table, bytes: Bytes, objects: &Arc<dyn Objects>) -> Part {
        let object = Object {
            key: format!("{}/{:08x}", layout::LOG, crc32fast::hash(&bytes)),
            size: bytes.len() as u64,
            modified_ns: 0,
        };
        Part { fresh: Some(bytes), ..Part::stored(table, object, objects) }
    }

    pub fn name(&self) -> &str {
        self.object.key.rsplit('/').next().unwrap_or_default()
    }

    pub fn path(&self) -> PathBuf {
        self.objects.path(&self.object.key)
    }

    pub fn damaged(&self, cause: impl ToString) -> Error {
        Error::damaged(&self.path(), cause)
    }

    pub fn summary(&self) -> Result<&Summary> {
        if self.summary.get().is_none() {
            self.open()?;
        }
        self.summary.get().ok_or_else(|| self.damaged("it has no footer"))
    }

    fn last(&self, bytes: u64) -> Result<(u64, Bytes)> {
        let range = self.object.size.saturating_sub(bytes)..self.object.size;
        match &self.fresh {
            Some(whole) => Ok((0, whole.clone())),
            None if range.is_empty() => Ok((0, Bytes::new())),
            None => {
                Ok((range.start, self.objects.get_ranges(&self.object.key, &[range])?.remove(0)))
            }
        }
    }

    fn open(&self) -> Result<Opened<'_>> {
        let mut tail = self.last(TAIL)?;
        let length = footer::length(&tail.1).unwrap_or(0) as u64;
        if (TAIL..=self.object.size).contains(&length) {
            tail = self.last(length)?;
        }
        let footer = footer::checked(&tail.1).ok_or_else(|| {
            self.damaged("its footer fails its checksum, or gpublame did not write it")
        })?;
        let footer = Arc::new(
            ParquetMetaDataReader::decode_metadata(footer).map_err(|cause| self.damaged(cause))?,
        );
        let entry = |key: &str| {
            footer
                .file_metadata()
                .key_value_metadata()?
                .iter()
                .find(|pair| pair.key == key)?
                .value
                .as_deref()
        };
        let format = entry(FORMAT_KEY).and_then(|text| text.parse().ok());
        Error::refuse_newer(
            &self.path(),
            format.ok_or_else(|| self.damaged("it names no format"))?,
        )?;

        let covers = footer.row_groups().iter().map(|group| self.covers(group));
        let covers = covers
            .reduce(|a, b| Window { since: a.since.min(b.since), until: a.until.max(b.until) });
        let replaces = entry(REPLACES_KEY)
            .unwrap_or_default()
            .split_terminator('/')
            .map(String::from)
            .collect();
        let summary = Summary {
            covers: covers.ok_or_else(|| self.damaged("it has no rows"))?,
            rows: footer.file_metadata().num_rows() as usize,
            replaces,
            names: Names::of_mark(entry(NAMES_KEY)),
        };

        let checksums = entry(CHECKSUMS_KEY).unwrap_or_default().to_owned();
        let with_dictionaries = |plain: ArrowReaderMetadata| {
            // Ids that were written plainly would have to be hashed to make a dictionary.
            let has_dictionary = |column: usize| {
                let mut chunks =
                    footer.row_groups().iter().map(|group| group.columns().get(column));
                chunks.all(|chunk| chunk.is_some_and(|c| c.dictionary_page_offset().is_some()))
            };
            let fields = plain.schema().fields().iter().enumerate().map(|(column, field)| {
                let values = field.data_type().clone();
                let is_id = matches!(values, DataType::FixedSizeBinary(_));
                if values == DataType::Utf8 || (is_id && has_dictionary(column)) {
                    let dictionary = DataType::Dictionary(DataType::Int32.into(), values.into());
                    Field::new(field.name(), dictionary, field.is_nullable())
                } else {
                    Field::clone(field)
                }
            });
            let schema = Schema::new(fields.collect::<Vec<_>>());
            ArrowReaderMetadata::try_new(
                footer.clone(),
                ArrowReaderOptions::new().with_schema(schema.into()),
            )
        };
        let metadata = ArrowReaderMetadata::try_new(footer.clone(), ArrowReaderOptions::new())
            .and_then(with_dictionaries)
            .map_err(|cause| self.damaged(cause))?;
        self.summary.get_or_init(|| summary);
        Ok(Opened { part: self, tail, metadata, checksums })
    }

    fn covers(&self, group: &RowGroupMetaData) -> Window {
        let times = group
            .columns()
            .iter()
            .find(|column| column.column_descr().name() == self.table.time_column());
        match times.and_then(ColumnChunkMetaData::statistics) {
            Some(Statistics::Int64(range)) => range.min_opt().zip(range.max_opt()),
            _ => None,
        }
        .map_or(Window::ALL, |(&since, last)| Window { since, until: last.saturating_add(1) })
    }

    /// Fetches the row groups that hold something wanted.
    pub fn fetch(&self, wanted: Wanted) -> Result<Vec<Group>> {
        let meets = |covers: Window| {
            covers.since < wanted.window.until && covers.until > wanted.window.since
                || wanted.window.contains(covers.since)
        };
        if self.summary.get().is_some_and(|summary| !meets(summary.covers)) {
            return Ok(vec![]);
        }
        let opened = self.open()?;
        let groups = opened.metadata.metadata().row_groups();
        let mut numbers: Vec<usize> =
            (0..groups.len()).filter(|&number| meets(self.covers(&groups[number]))).collect();
        if !wanted.any_of.is_empty() {
            numbers.retain(|&number| {
                let mut chunks = groups[number].columns().iter();
                chunks.any(|chunk| {
                    wanted.any_of.contains(&chunk.column_descr().name())
                        && !is_null(chunk, &groups[number])
                })
            });
        }
        if let Some(is_wanted) = wanted.traces {
            for group in opened.fetch(&std::mem::take(&mut numbers), &|name| name == "trace_id")? {
                let ids = TraceIds::of(&self.decode(&group, |_| true)?)
                    .map_err(|cause| self.damaged(cause))?;
                numbers.extend(ids.runs().any(|(id, _)| is_wanted(id)).then_some(group.number));
            }
        }
        opened.fetch(&numbers, wanted.columns.unwrap_or(&|_| true))
    }

    fn decode(&self, group: &Group, is_wanted: impl Fn(&str) -> bool) -> Result<RecordBatch> {
        let schema = group.metadata.parquet_schema();
        let rows = group.metadata.metadata().row_group(group.number).num_rows();
        let reader = ParquetRecordBatchReaderBuilder::new_with_metadata(
            group.pieces.clone(),
            group.metadata.clone(),
        )
        .with_row_groups(vec![group.number])
        .with_projection(ProjectionMask::leaves(
            schema,
            group
                .columns
                .iter()
                .copied()
                .filter(|&column| is_wanted(schema.columns()[column].name())),
        ))
        .with_batch_size(rows.clamp(1, 1 << 20) as usize)
        .build();
        let batch = reader
            .map_err(|cause| self.damaged(cause))?
            .next()
            .map(|batch| if group.masks_names { batch.and_then(names::masked) } else { batch })
            .map(|batch| match &group.labels {
                Some(own) => labels::labelled(batch?, own),
                None => batch,
            })
            .transpose()
            .map_err(|cause| self.damaged(cause))?;
        batch
            .filter(|batch| batch.num_rows() as i64 == rows)
            .ok_or_else(|| self.damaged("a row group lacks rows"))
    }

    pub fn heads(&self, group: &Group) -> Result<SpanHeads> {
        let batch = self.decode(group, |name| SpanHeads::COLUMNS.contains(&name))?;
        SpanHeads::of(&batch).map_err(|cause| self.damaged(cause))
    }

    pub fn span_columns(&self, group: &Group) -> Result<SpanColumns> {
        SpanColumns::of(&self.decode(group, |name| name != "trace_id")?)
            .map_err(|cause| self.damaged(cause))
    }

    pub fn some_span_columns(&self, group: &Group) -> Result<SpanColumns> {
        SpanColumns::of_some(&self.decode(group, |_| true)?).map_err(|cause| self.damaged(cause))
    }

    pub fn labels(&self, group: &Group) -> Result<SpanLabels> {
        SpanLabels::of(&self.decode(group, |_| true)?).map_err(|cause| self.damaged(cause))
    }

    pub fn spans(&self, group: &Group) -> Result<Vec<Span>> {
        Ok(self.span_columns(group)?.spans(&self.heads(group)?.trace_ids).collect())
    }

    pub fn samples(&self, group: &Group) -> Result<SampleColumns> {
        SampleColumns::of(&self.decode(group, |_| true)?).map_err(|cause| self.damaged(cause))
    }

    /// The file and its footer, with every column checked.
    pub fn whole(&self) -> Result<(Bytes, Arc<ParquetMetaData>)> {
        let (opened, (_, bytes)) = (self.open()?, self.last(self.object.size)?);
        let footer = opened.metadata.metadata().clone();
        match encode::checksums(&bytes, footer.row_groups()) == Some(opened.checksums) {
            true => Ok((bytes, footer)),
            false => Err(self.damaged("a column fails its checksum")),
        }
    }

    /// A number for each row, which is the same for its repeats: a span's id, or a hash of a sample's GPU and time.
    pub fn row_keys(&self) -> Result<Vec<u64>> {
        let is_key = |name: &str| match self.table {
            Table::Spans => name == "span_id",
            Table::GpuSamples => SampleColumns::IDENTITY.contains(&name),
        };
        let mut all = Vec::new();
        for group in self.fetch(Wanted { columns: Some(&is_key), ..Wanted::ALL })? {
            if self.table == Table::GpuSamples {
                let samples = self.samples(&group)?;
                for (sample, rows) in samples.runs() {
                    let gpu = FxBuildHasher.hash_one(&sample.id);
                    all.extend(samples.times()[rows].iter().map(|&time_ns| gpu ^ time_ns as u64));
                }
            } else {
                let batch = self.decode(&group, |_| true)?;
                let ids = batch.columns().first().and_then(|ids| ids.as_fixed_size_binary_opt());
                let ids = ids.ok_or_else(|| self.damaged("it has no span ids"))?.value_data();
                all.extend(ids.as_chunks().0.iter().map(|&id| u64::from_be_bytes(id)));
            }
        }
        Ok(all)
    }

    /// All of its rows.
    pub fn rows(&self) -> Result<Batch> {
        let mut rows = Batch::default();
        for group in self.fetch(Wanted::ALL)? {
            match self.table {
                Table::Spans => rows.spans.extend(self.spans(&group)?),
                Table::GpuSamples => rows.samples.extend(self.samples(&group)?.samples()),
            }
        }
        Ok(rows)
    }
}

fn is_null(chunk: &ColumnChunkMetaData, group: &RowGroupMetaData) -> bool {
    chunk.statistics().and_then(Statistics::null_count_opt) == Some(group.num_rows() as u64)
}

impl Opened<'_> {
    /// A column of nothing but nulls is never fetched.
    fn fetch(&self, numbers: &[usize], is_wanted: &dyn Fn(&str) -> bool) -> Result<Vec<Group>> {
        let (part, footer) = (self.part, self.metadata.metadata());
        let mut chunks: Vec<(usize, usize, Range<u64>)> = Vec::new();
        for (place, group) in numbers.iter().map(|&number| footer.row_group(number)).enumerate() {
            for (column, chunk) in group
                .columns()
                .iter()
                .enumerate()
                .filter(|(_, chunk)| is_wanted(chunk.column_descr().name()))
            {
                let start = u64::try_from(
                    chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset()),
                )
                .ok();
                let range = start
                    .zip(u64::try_from(chunk.compressed_size()).ok())
                    .map(|(start, length)| start..start + length);
                let range = range
                    .filter(|range| !range.is_empty() && range.end <= part.object.size)
                    .ok_or_else(|| part.damaged("a column lies outside it"))?;
                chunks.extend((!is_null(chunk, group)).then_some((place, column, range)));
            }
        }
        let (tail_start, tail) = &self.tail;
        let missing: Vec<Range<u64>> = chunks
            .iter()
            .map(|chunk| chunk.2.clone())
            .filter(|range| range.start < *tail_start)
            .collect();
        let mut fetched = if missing.is_empty() {
            vec![]
        } else {
            part.objects.get_ranges(&part.object.key, &missing)?
        }
        .into_iter();

        let empty = |&number: &usize| Group {
            metadata: self.metadata.clone(),
            number,
            columns: vec![],
            pieces: Pieces(vec![]),
            masks_names: false,
            labels: None,
        };
        let mut groups: Vec<Group> = numbers.iter().map(empty).collect();
        for (place, column, range) in chunks {
            let bytes = match range.start.checked_sub(*tail_start) {
                Some(start) => tail.slice(start as usize..(range.end - tail_start) as usize),
                None => fetched.next().unwrap_or_default(),
            };
            let at = 8 * (numbers[place] * footer.row_group(0).num_columns() + column);
            if self.checksums.get(at..at + 8) != Some(&format!("{:08x}", crc32fast::hash(&bytes))) {
                return Err(
                    part.damaged(format!("the column at byte {} fails its checksum", range.start))
                );
            }
            groups[place].columns.push(column);
            groups[place].pieces.0.push((range.start, bytes));
        }
        Ok(groups)
    }
}

/// An hour's parts, but for those that another of them replaces.
pub fn current(parts: &[Part]) -> Vec<&Part> {
    let successors =
        parts.iter().filter(|part| parts.len() > 1 && layout::generation(part.name()) > 0);
    // One that cannot be read replaces nothing, and is reported by whoever needs its rows.
    let replaced: std::collections::HashSet<&String> = successors
        .filter_map(|part| part.summary().ok())
        .flat_map(|summary| &summary.replaces)
        .collect();
    parts.iter().filter(|part| !replaced.contains(&part.name().to_owned())).collect()
}
