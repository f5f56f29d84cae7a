//! Rows to Parquet bytes, and what a Parquet file's footer says.

use std::path::Path;

use arrow_array::RecordBatch;
use arrow_schema::ArrowError;
use gpublame_telemetry::time::{Window, hour_of};
use gpublame_telemetry::{Batch, GpuSample, Span, schema};
use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::file::metadata::{KeyValue, ParquetMetaDataReader};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::reader::ChunkReader;
use parquet::file::statistics::Statistics;

use crate::{Error, FORMAT, Result, Table};

const FORMAT_KEY: &str = "gpublame.format";
/// Small enough that a query for an hour's margin skips most of the neighbouring hour.
const ROW_GROUP: usize = 65_536;

/// One file's bytes for each table and hour that the batch has rows of.
pub fn encode(batch: &Batch) -> Result<Vec<(Table, i64, Vec<u8>)>> {
    let mut spans: Vec<&Span> = batch.spans.iter().collect();
    spans.sort_unstable_by_key(|span| (span.start_ns, span.trace_id, span.span_id));
    let mut samples: Vec<&GpuSample> = batch.samples.iter().collect();
    samples.sort_by_key(|sample| (hour_of(sample.time_ns), &sample.id, sample.time_ns));

    let mut files = Vec::new();
    for rows in spans.chunk_by(|a, b| hour_of(a.start_ns) == hour_of(b.start_ns)) {
        files.push((
            Table::Spans,
            hour_of(rows[0].start_ns),
            write(Table::Spans, rows, schema::spans)?,
        ));
    }
    for rows in samples.chunk_by(|a, b| hour_of(a.time_ns) == hour_of(b.time_ns)) {
        let bytes = write(Table::GpuSamples, rows, schema::samples)?;
        files.push((Table::GpuSamples, hour_of(rows[0].time_ns), bytes));
    }
    Ok(files)
}

type Columns<T> = fn(&[T]) -> std::result::Result<RecordBatch, ArrowError>;

fn write<T>(table: Table, rows: &[T], columns: Columns<T>) -> Result<Vec<u8>> {
    let schema = columns(&[]).map_err(Error::encode)?.schema();
    let mut writer =
        ArrowWriter::try_new(Vec::new(), schema, Some(properties(table))).map_err(Error::encode)?;
    for group in rows.chunks(ROW_GROUP) {
        writer.write(&columns(group).map_err(Error::encode)?).map_err(Error::encode)?;
        writer.flush().map_err(Error::encode)?;
    }
    writer.into_inner().map_err(Error::encode)
}

fn properties(table: Table) -> WriterProperties {
    let time = table.time_column();
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_key_value_metadata(Some(vec![KeyValue::new(FORMAT_KEY.into(), FORMAT.to_string())]))
        .set_statistics_enabled(EnabledStatistics::Chunk);
    // Ids are PLAIN: polars cannot decode the delta encoding of fixed-size binary.
    let encodings = [
        ("trace_id", Encoding::PLAIN),
        ("span_id", Encoding::PLAIN),
        ("parent_span_id", Encoding::PLAIN),
        ("duration_ns", Encoding::PLAIN),
        (time, Encoding::DELTA_BINARY_PACKED),
    ];
    for (column, encoding) in encodings {
        properties = properties
            .set_column_dictionary_enabled(column.into(), false)
            .set_column_encoding(column.into(), encoding);
    }
    properties.build()
}

/// Checks a file's format, and gives the time that its rows cover.
pub fn inspect(table: Table, path: &Path, file: &impl ChunkReader) -> Result<Option<Window>> {
    let footer =
        ParquetMetaDataReader::new().parse_and_finish(file).map_err(|e| Error::damaged(path, e))?;
    let mut pairs = footer.file_metadata().key_value_metadata().into_iter().flatten();
    let found = pairs
        .find(|pair| pair.key == FORMAT_KEY)
        .and_then(|pair| pair.value.as_ref()?.parse().ok());
    Error::refuse_newer(
        path,
        found.ok_or_else(|| Error::damaged(path, "gpublame did not write it"))?,
    )?;

    let columns = footer.row_groups().iter().flat_map(|group| group.columns());
    let times = columns.filter(|column| column.column_descr().name() == table.time_column());
    let ranges = times.filter_map(|column| match column.statistics()? {
        Statistics::Int64(range) => Some((*range.min_opt()?, *range.max_opt()?)),
        _ => None,
    });
    let range = ranges.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
    Ok(range.map(|(since, last)| Window { since, until: last.saturating_add(1) }))
}
