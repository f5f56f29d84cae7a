//! A table of results, which the command line can print in any format without knowing polars.

use std::io::Write;

use gpublame_telemetry::time::Time;
use polars::prelude::*;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use crate::Result;
use crate::columns::Columns;

/// Named, typed columns.
#[derive(Debug, Clone)]
pub struct Frame(pub(crate) DataFrame);

impl Frame {
    /// A frame of JSON values. A column is of numbers where all that it holds are, and otherwise of text.
    pub fn of_values(names: &[&str], rows: &[Vec<Value>]) -> Result<Frame> {
        let mut columns = Columns::of(rows);
        for (at, name) in names.iter().enumerate() {
            columns = match rows.iter().all(|row| row[at].is_null() || row[at].is_number()) {
                true => columns.real(name, |row| row[at].as_f64()),
                false => columns.optional_text(name, |row| {
                    (!row[at].is_null())
                        .then(|| row[at].as_str().map_or_else(|| row[at].to_string(), String::from))
                }),
            };
        }
        columns.frame()
    }

    /// The names of the columns.
    pub fn columns(&self) -> Vec<&str> {
        self.0.get_column_names().into_iter().map(|name| name.as_str()).collect()
    }

    /// The number of rows.
    pub fn height(&self) -> usize {
        self.0.height()
    }

    /// The rows. Times are RFC 3339 in UTC, and what is missing or not a number is null.
    pub fn rows(&self) -> impl Iterator<Item = Vec<Value>> {
        (0..self.height()).map(|row| {
            self.0
                .columns()
                .iter()
                .map(|column| column.get(row).map_or(Value::Null, value))
                .collect()
        })
    }

    /// Writes a Parquet file.
    pub fn write_parquet(mut self, out: impl Write) -> Result<()> {
        ParquetWriter::new(out).finish(&mut self.0)?;
        Ok(())
    }
}

fn value(cell: AnyValue) -> Value {
    let nanoseconds = |count: i64, unit| match unit {
        TimeUnit::Nanoseconds => count,
        TimeUnit::Microseconds => count.saturating_mul(1000),
        TimeUnit::Milliseconds => count.saturating_mul(1_000_000),
    };
    match cell {
        AnyValue::Null => Value::Null,
        AnyValue::Boolean(flag) => flag.into(),
        AnyValue::Datetime(count, unit, _) | AnyValue::DatetimeOwned(count, unit, _) => {
            Time(nanoseconds(count, unit)).to_string().into()
        }
        AnyValue::List(items) => items.rechunk().iter().map(value).collect(),
        cell if cell.dtype().is_integer() => {
            cell.extract::<i64>().map_or_else(|| cell.to_string().into(), Value::from)
        }
        cell if cell.dtype().is_float() || cell.dtype().is_decimal() => {
            cell.extract::<f64>().into()
        }
        cell => cell.str_value().into_owned().into(),
    }
}

/// Runs a query whose result is small, and reads each row into a struct with the columns' names.
pub(crate) fn records<T: DeserializeOwned>(query: LazyFrame) -> Result<Vec<T>> {
    let frame = Frame(query.collect()?);
    let names = frame.columns();
    let record = |row: Vec<Value>| {
        serde_json::from_value(names.iter().map(|name| name.to_string()).zip(row).collect())
    };
    let records: serde_json::Result<_> = frame.rows().map(record).collect();
    records.map_err(|error| crate::Error::Polars(error.to_string()))
}

/// Puts frames with the same columns one after another. There must be one at least.
pub(crate) fn vstacked(frames: impl IntoIterator<Item = DataFrame>) -> Result<DataFrame> {
    let mut frames = frames.into_iter();
    let mut all = frames.next().unwrap_or_default();
    frames.try_for_each(|frame| all.vstack_mut_owned(frame).map(drop))?;
    Ok(all)
}

/// The same, to begin a query with.
pub(crate) fn stacked(frames: impl IntoIterator<Item = DataFrame>) -> Result<LazyFrame> {
    vstacked(frames).map(DataFrame::lazy)
}

/// Writes Parquet that carries the store's format version.
pub(crate) fn parquet_writer<W: Write>(
    out: W,
    compression: ParquetCompression,
) -> ParquetWriter<W> {
    let format = ("gpublame.format".into(), gpublame_store::FORMAT.to_string());
    ParquetWriter::new(out)
        .with_compression(compression)
        .with_key_value_metadata(Some(KeyValueMetadata::from_static(vec![format])))
}

/// Reads some columns of a Parquet file, or all.
pub(crate) fn from_parquet(
    bytes: impl AsRef<[u8]> + Send + Sync,
    columns: Option<&[&str]>,
) -> PolarsResult<DataFrame> {
    let columns = columns.map(|names| names.iter().map(|&name| name.into()).collect());
    ParquetReader::new(std::io::Cursor::new(bytes)).with_columns(columns).finish()
}

/// A smaller frame would take longer to decompress, column by column, than to read.
const COMPRESSED_FROM_BYTES: usize = 1 << 16;

/// A small frame within a cached value.
#[derive(Clone)]
pub(crate) struct Packed(pub DataFrame);

impl Serialize for Packed {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let mut bytes = Vec::new();
        let compression = match self.0.estimated_size() < COMPRESSED_FROM_BYTES {
            true => ParquetCompression::Uncompressed,
            false => ParquetCompression::Zstd(None),
        };
        let written = parquet_writer(&mut bytes, compression).finish(&mut self.0.clone());
        written.map_err(serde::ser::Error::custom)?;
        serializer.serialize_bytes(&bytes)
    }
}

impl<'de> Deserialize<'de> for Packed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        from_parquet(<&[u8]>::deserialize(deserializer)?, None)
            .map(Packed)
            .map_err(serde::de::Error::custom)
    }
}
