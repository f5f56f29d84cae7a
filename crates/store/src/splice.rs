//! Joins files of spans by copying their row groups as they are, which is many times quicker than decoding them.

use bytes::Bytes;
use parquet::column::writer::ColumnCloseResult;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::writer::SerializedFileWriter;

use crate::part::Part;
use crate::{Error, Result, Table, encode};

/// Row groups that are smaller than this on average slow every query, and so are encoded anew.
const LEAST_ROWS: usize = 4096;

/// The file that has the rows of all the parts. None if they have to be decoded: to drop repeats, to make
/// larger row groups, to bring an earlier format up to date, or to find the one that is damaged.
pub fn joined(parts: &[&Part], entries: &encode::Entries) -> Result<Option<Bytes>> {
    if parts.iter().any(|part| part.table != Table::Spans) {
        return Ok(None);
    }
    let Ok(files) = parts.iter().map(|part| part.whole()).collect::<Result<Vec<_>>>() else {
        return Ok(None);
    };
    let groups = Vec::from_iter(files.iter().flat_map(|(_, footer)| footer.row_groups()));
    let rows: usize = groups.iter().map(|group| group.num_rows() as usize).sum();
    let schema = encode::span_schema().map_err(Error::encode)?;
    let fits = rows >= LEAST_ROWS * groups.len()
        && groups.iter().all(|group| group.schema_descr().root_schema() == &*schema)
        && has_no_repeats(parts);
    if !fits {
        return Ok(None);
    }
    let copied = || {
        let properties = encode::properties(Table::Spans).into();
        let mut writer = SerializedFileWriter::new(Vec::new(), schema, properties)?;
        files.iter().try_for_each(|(bytes, footer)| copy(bytes, footer, &mut writer))?;
        encode::finish(writer, entries)
    };
    copied().map(Some).map_err(Error::encode)
}

fn has_no_repeats(parts: &[&Part]) -> bool {
    let Ok(ids) = parts.iter().map(|part| part.span_ids()).collect::<Result<Vec<_>>>() else {
        return false;
    };
    let mut ids = ids.concat();
    ids.sort_unstable();
    ids.is_sorted_by(|a, b| a < b)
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
