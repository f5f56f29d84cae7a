//! A table of results, which the command line can print in any format without knowing polars.

use std::io::Write;

use gpublame_telemetry::time::Time;
use polars::prelude::*;
use serde_json::Value;

use crate::Result;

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

/// Makes a frame of a list, a column at a time.
pub(crate) struct Columns<'a, T> {
    rows: &'a [T],
    columns: Vec<Column>,
}

impl<'a, T> Columns<'a, T> {
    pub fn of(rows: &'a [T]) -> Self {
        Columns { rows, columns: Vec::new() }
    }

    fn with(mut self, name: &str, column: impl IntoColumn) -> Self {
        self.columns.push(column.into_column().with_name(name.into()));
        self
    }

    pub fn optional_text<S: AsRef<str>>(
        self,
        name: &str,
        cell: impl Fn(&'a T) -> Option<S>,
    ) -> Self {
        let column = StringChunked::from_iter_options("".into(), self.rows.iter().map(cell));
        self.with(name, column)
    }

    pub fn text<S: AsRef<str>>(self, name: &str, cell: impl Fn(&'a T) -> S) -> Self {
        self.optional_text(name, |row| Some(cell(row)))
    }

    /// Text with few different values, each of which is held once.
    pub fn word<'w>(self, name: &str, cell: impl Fn(&'a T) -> &'w str) -> Self {
        let (mut places, mut words) = (rustc_hash::FxHashMap::default(), Vec::new());
        let place = |row| {
            *places.entry(cell(row)).or_insert_with_key(|&word| {
                words.push(word);
                words.len() as IdxSize - 1
            })
        };
        let places: Vec<IdxSize> = self.rows.iter().map(place).collect();
        let column = StringChunked::from_slice("".into(), &words).take(&places[..]);
        self.with(name, column.unwrap_or_default())
    }

    pub fn real<V: Into<Option<f64>>>(self, name: &str, cell: impl Fn(&'a T) -> V) -> Self {
        let cells: Vec<Option<f64>> = self.rows.iter().map(|row| cell(row).into()).collect();
        self.with(name, Series::new("".into(), cells))
    }

    pub fn integer<V: Into<Option<i64>>>(self, name: &str, cell: impl Fn(&'a T) -> V) -> Self {
        let cells: Vec<Option<i64>> = self.rows.iter().map(|row| cell(row).into()).collect();
        self.with(name, Series::new("".into(), cells))
    }

    pub fn count(self, name: &str, cell: impl Fn(&'a T) -> usize) -> Self {
        self.integer(name, |row| cell(row) as i64)
    }

    pub fn flag(self, name: &str, cell: impl Fn(&'a T) -> bool) -> Self {
        let cells: Vec<bool> = self.rows.iter().map(cell).collect();
        self.with(name, Series::new("".into(), cells))
    }

    pub fn time(self, name: &str, cell: impl Fn(&'a T) -> i64) -> Self {
        let cells = Int64Chunked::from_vec("".into(), self.rows.iter().map(cell).collect());
        self.with(
            name,
            cells.into_datetime(TimeUnit::Nanoseconds, Some(TimeZone::UTC)).into_series(),
        )
    }

    pub fn frame(self) -> Result<Frame> {
        Ok(Frame(DataFrame::new(self.rows.len(), self.columns)?))
    }
}

pub(crate) fn texts<'a>(
    frame: &'a DataFrame,
    name: &str,
) -> Result<impl Iterator<Item = Option<&'a str>> + use<'a>> {
    Ok(frame.column(name)?.str()?.iter())
}

/// A column of any kind of number.
pub(crate) fn reals(frame: &DataFrame, name: &str) -> Result<Vec<Option<f64>>> {
    Ok(frame.column(name)?.cast(&DataType::Float64)?.f64()?.iter().collect())
}
