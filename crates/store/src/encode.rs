//! Rows to Parquet files.

use arrow_array::RecordBatch;
use arrow_schema::ArrowError;
use bytes::Bytes;
use gpublame_telemetry::time::hour_of;
use gpublame_telemetry::{Batch, GpuSample, Span, TraceId, schema};
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowSchemaConverter, ArrowWriter};
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::file::metadata::{KeyValue, RowGroupMetaData};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::TypePtr;
use rustc_hash::FxHashMap;

use crate::names::Names;
use crate::{Error, FORMAT, Result, Table, footer};

/// The footer's entries: the format, each column chunk's CRC-32, the files that this one replaces,
/// and the rule by which its span names were masked.
pub const FORMAT_KEY: &str = "gpublame.format";
pub const CHECKSUMS_KEY: &str = "gpublame.checksums";
pub const REPLACES_KEY: &str = "gpublame.replaces";
pub const NAMES_KEY: &str = "gpublame.names";

/// Small enough that a query for an hour's margin skips most of the neighbouring hour.
const ROW_GROUP: usize = 32_768;

const PIECE_BYTES: usize = 2 << 20;

/// The footer's entries that its rows do not determine.
pub type Entries = [(&'static str, String); 2];

pub fn entries(replaces: &[String], names: Names) -> Entries {
    [(REPLACES_KEY, replaces.join("/")), (NAMES_KEY, names.mark().into())]
}

/// One file for each table and hour that the batch has rows of, without exact repeats.
pub fn files(batch: &Batch, replaces: &[String], names: Names) -> Result<Vec<(Table, i64, Bytes)>> {
    let entries = &entries(replaces, names);
    let mut files = Vec::new();
    for rows in in_order(&batch.spans).chunk_by(|a, b| hour_of(a.start_ns) == hour_of(b.start_ns)) {
        files.push((
            Table::Spans,
            hour_of(rows[0].start_ns),
            write(Table::Spans, rows, schema::spans, |span| span.text_bytes(), entries)
                .map_err(Error::encode)?,
        ));
    }
    let mut samples: Vec<&GpuSample> = batch.samples.iter().collect();
    samples.sort_by_key(|sample| (hour_of(sample.time_ns), &sample.id, sample.time_ns));
    let mut different: Vec<&GpuSample> = Vec::with_capacity(samples.len());
    for sample in samples {
        /// The most rows of one GPU and moment among which a repeat is looked for.
        const ALIKE: usize = 64;
        let mut alike =
            different.iter().rev().take(ALIKE).take_while(|other| other.time_ns == sample.time_ns);
        if !alike.any(|other| *other == sample) {
            different.push(sample);
        }
    }
    for rows in different.chunk_by(|a, b| hour_of(a.time_ns) == hour_of(b.time_ns)) {
        files.push((
            Table::GpuSamples,
            hour_of(rows[0].time_ns),
            write(
                Table::GpuSamples,
                rows,
                schema::samples,
                |sample| 256 * (2 + sample.pods.len() + sample.processes.len()),
                entries,
            )
            .map_err(Error::encode)?,
        ));
    }
    Ok(files)
}

/// Within an hour a trace's spans stand together, and traces in the order in which they began.
fn in_order(spans: &[Span]) -> Vec<&Span> {
    let mut began: FxHashMap<(TraceId, i64), i64> = FxHashMap::default();
    let key = |span: &Span| (span.trace_id, hour_of(span.start_ns));
    for span in spans {
        let first = began.entry(key(span)).or_insert(span.start_ns);
        *first = span.start_ns.min(*first);
    }
    let mut order: Vec<(i64, &Span)> = spans.iter().map(|span| (began[&key(span)], span)).collect();
    order.sort_unstable_by(|(a_began, a), (b_began, b)| {
        let place = |span: &Span| (span.trace_id, span.order());
        a_began
            .cmp(b_began)
            .then_with(|| place(a).cmp(&place(b)))
            .then_with(|| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal))
    });
    order.dedup();
    order.into_iter().map(|(_, span)| span).collect()
}

type Columns<T> = fn(&[T]) -> std::result::Result<RecordBatch, ArrowError>;

fn write<T>(
    table: Table,
    rows: &[T],
    columns: Columns<T>,
    text_bytes: fn(&T) -> usize,
    entries: &Entries,
) -> parquet::errors::Result<Bytes> {
    let options =
        ArrowWriterOptions::new().with_properties(properties(table)).with_skip_arrow_metadata(true);
    let mut writer =
        ArrowWriter::try_new_with_options(Vec::new(), columns(&[])?.schema(), options)?;
    for group in rows.chunks(ROW_GROUP) {
        // In pieces, because each row's texts are spelt out on their way to the dictionaries.
        let longest = group.iter().map(text_bytes).max().unwrap_or(0);
        group
            .chunks((PIECE_BYTES / longest.max(256)).max(1))
            .try_for_each(|piece| writer.write(&columns(piece)?))?;
        writer.flush()?;
    }
    finish(writer.into_serialized_writer()?.0, entries)
}

/// Writes the footer.
pub fn finish(
    mut writer: SerializedFileWriter<Vec<u8>>,
    entries: &Entries,
) -> parquet::errors::Result<Bytes> {
    writer.flush()?;
    let checksums = checksums(writer.inner(), writer.flushed_row_groups()).unwrap_or_default();
    let own = [(CHECKSUMS_KEY, checksums), (FORMAT_KEY, FORMAT.to_string())];
    for (key, value) in own.into_iter().chain(entries.iter().cloned()) {
        writer.append_key_value_metadata(KeyValue::new(key.into(), value));
    }
    let mut file = writer.into_inner()?;
    footer::seal(&mut file);
    Ok(file.into())
}

/// The value of [`CHECKSUMS_KEY`]. None if a column lies outside the file.
pub fn checksums(file: &[u8], groups: &[RowGroupMetaData]) -> Option<String> {
    let checksum = |(start, length): (u64, u64)| {
        let bytes = file.get(start as usize..)?.get(..length as usize)?;
        Some(format!("{:08x}", crc32fast::hash(bytes)))
    };
    let chunks = groups.iter().flat_map(|group| group.columns());
    chunks.map(|chunk| checksum(chunk.byte_range())).collect()
}

/// The columns of a table in today's format.
pub fn parquet_schema(table: Table) -> parquet::errors::Result<TypePtr> {
    let columns = match table {
        Table::Spans => schema::spans(&[])?,
        Table::GpuSamples => schema::samples(&[])?,
    }
    .schema();
    Ok(ArrowSchemaConverter::new().convert(&columns)?.root_schema_ptr())
}

pub fn properties(table: Table) -> WriterProperties {
    let time = table.time_column();
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_data_page_row_count_limit(ROW_GROUP)
        .set_offset_index_disabled(true)
        .set_statistics_enabled(EnabledStatistics::Chunk);
    if table == Table::Spans {
        // These columns get no statistics, since their minimum and maximum would prune nothing.
        for column in
            ["trace_id", "span_id", "parent_span_id", "attributes", "resource", "dropped_keys"]
        {
            properties =
                properties.set_column_statistics_enabled(column.into(), EnabledStatistics::None);
        }
    }
    // Ids are never delta-encoded: polars cannot decode that for fixed-size binary.
    let encodings = [
        ("span_id", Encoding::PLAIN),
        ("duration_ns", Encoding::DELTA_BINARY_PACKED),
        (time, Encoding::DELTA_BINARY_PACKED),
    ];
    for (column, encoding) in encodings {
        properties = properties
            .set_column_dictionary_enabled(column.into(), false)
            .set_column_encoding(column.into(), encoding);
    }
    if table == Table::Spans {
        for column in ["trace_id", "parent_span_id"] {
            properties = properties.set_column_encoding(column.into(), Encoding::PLAIN);
        }
        // Encoded, these are nearly random. zstd would gain little, and slow every query.
        for column in ["trace_id", "span_id", "parent_span_id", "duration_ns", time] {
            properties =
                properties.set_column_compression(column.into(), Compression::UNCOMPRESSED);
        }
    }
    properties.build()
}
