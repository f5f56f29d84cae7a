//! Span names that an earlier release has masked. Queries mask them again, so that they meet the new
//! names of the same operation. The files keep them as they are, since some were stored unmasked on purpose.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int32Type;
use arrow_array::{RecordBatch, StringArray};
use arrow_schema::ArrowError;
use gpublame_telemetry::mask;

/// By which rule a file's names were masked.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Names {
    Current,
    /// Some of them may be from format 1.
    Earlier,
}

impl Names {
    /// The value of [`crate::encode::NAMES_KEY`]. A file of format 1 has none.
    pub fn mark(self) -> &'static str {
        if self == Names::Current { "2" } else { "1" }
    }

    pub fn of_mark(mark: Option<&str>) -> Names {
        if mark == Some(Names::Current.mark()) { Names::Current } else { Names::Earlier }
    }
}

/// Masks the column `name`, if it was read.
pub fn masked(batch: RecordBatch) -> Result<RecordBatch, ArrowError> {
    let (schema, mut columns) = (batch.schema(), batch.columns().to_vec());
    if let Ok(at) = schema.index_of("name")
        && let Some(column) = columns[at].as_dictionary_opt::<Int32Type>()
        && let Some(names) = column.values().as_string_opt::<i32>()
    {
        let names = StringArray::from_iter(names.iter().map(|name| name.map(mask::name)));
        columns[at] = Arc::new(column.with_values(Arc::new(names)));
    }
    RecordBatch::try_new(schema, columns)
}
