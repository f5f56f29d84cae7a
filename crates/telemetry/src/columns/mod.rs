//! Reads the store's Arrow columns. Text columns are dictionary-encoded, so each value is parsed once.
//!
//! A column that may be null may also be absent, and is then null in every row.

mod samples;
mod spans;

use std::sync::Arc;

use arrow_array::types::Int32Type;
use arrow_array::{Array, DictionaryArray, Int64Array, RecordBatch, StringArray};

pub use samples::SampleColumns;
pub use spans::{SpanColumns, SpanHeads, SpanLabels, TraceIds};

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
