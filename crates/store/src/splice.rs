//! Joins files by copying their row groups as they are, which is many times quicker than decoding them.

use bytes::Bytes;
use gpublame_telemetry::time::Window;
use parquet::column::writer::ColumnCloseResult;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::writer::SerializedFileWriter;

use crate::part::Part;
use crate::{Error, Result, Table, encode};

/// Row groups that are smaller than this on average slow every query, and so are encoded anew.
const LEAST_ROWS: usize = 4096;

/// The file that has the rows of all the parts. None if they have to be decoded: to drop repeats, to make
/// larger row groups, to bring an earlier format up to date, or to find the one that is damaged.
pub fn joined(table: Table, parts: &[&Part], entries: &encode::Entries) -> Result<Option<Bytes>> {
    let Ok(files) = parts.iter().map(|part| part.whole()).collect::<Result<Vec<_>>>() else {
        return Ok(None);
    };
    let groups = Vec::from_iter(files.iter().flat_map(|(_, footer)| footer.row_groups()));
    let rows: usize = groups.iter().map(|group| group.num_rows() as usize).sum();
    let schema = encode::parquet_schema(table).map_err(Error::encode)?;
    let fits = rows >= LEAST_ROWS * groups.len()
        && groups.iter().all(|group| group.schema_descr().root_schema() == &*schema)
        && (follow_one_another(parts) || have_different_keys(parts));
    if !fits {
        return Ok(None);
    }
    let copied = || {
        let properties = encode::properties(table).into();
        let mut writer = SerializedFileWriter::new(Vec::new(), schema, properties)?;
        files.iter().try_for_each(|(bytes, footer)| copy(bytes, footer, &mut writer))?;
        encode::finish(writer, entries)
    };
    copied().map(Some).map_err(Error::encode)
}

/// No file repeats a row of its own, so files that share no moment have no repeats at all.
fn follow_one_another(parts: &[&Part]) -> bool {
    let covers = |part: &&Part| part.summary().map_or(Window::ALL, |summary| summary.covers);
    parts.iter().map(covers).is_sorted_by(|a, b| a.until <= b.since)
}

fn have_different_keys(parts: &[&Part]) -> bool {
    let Ok(keys) = parts.iter().map(|part| part.row_keys()).collect::<Result<Vec<_>>>() else {
        return false;
    };
    let mut keys = keys.concat();
    keys.sort_unstable();
    keys.is_sorted_by(|a, b| a < b)
}

fn copy(
    file: &Bytes,
    footer: &ParquetMetaData,
    writer: &mut SerializedFileWriter<Vec<u8>>,
) -> parquet::errors::Result<()> {
    for group in footer.row_groups() {
        let mut copy = writer.next_row_group()?;
        for chunk in group.columns() {
            let written = ColumnCloseResult {
                bytes_written: chunk.compressed_size() as u64,
                rows_written: group.num_rows() as u64,
                metadata: chunk.clone(),
                bloom_filter: None,
                column_index: None,
                offset_index: None,
            };
            copy.append_column(file, written)?;
        }
        copy.close()?;
    }
    Ok(())
}
