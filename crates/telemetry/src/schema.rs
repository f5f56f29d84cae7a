//! Rows as Arrow columns. These names and types are the store's format.

use std::sync::Arc;

use arrow_array::{
    ArrayRef, BooleanArray, FixedSizeBinaryArray, Float64Array, Int64Array, RecordBatch,
    StringArray, TimestampNanosecondArray,
};
use arrow_schema::ArrowError;

use crate::correlation::Correlation;
use crate::{Field, GpuSample, PhaseEvent, Span, SpanId, Values};

/// What stands between the names in the column `pods`. A pod's name cannot hold it.
pub const POD_SEPARATOR: &str = ",";

fn texts<'a>(values: impl Iterator<Item = &'a str>) -> ArrayRef {
    Arc::new(StringArray::from_iter_values(values))
}

fn optional_texts<T: AsRef<str>>(values: impl Iterator<Item = Option<T>>) -> ArrayRef {
    Arc::new(StringArray::from_iter(values))
}

fn integers(values: impl Iterator<Item = Option<i64>>) -> ArrayRef {
    Arc::new(Int64Array::from_iter(values))
}

fn flags(values: impl Iterator<Item = bool>) -> ArrayRef {
    Arc::new(BooleanArray::from_iter(values.map(Some)))
}

fn times(values: impl Iterator<Item = i64>) -> ArrayRef {
    Arc::new(TimestampNanosecondArray::from_iter_values(values).with_timezone("UTC"))
}

fn ids<const N: usize>(
    values: impl Iterator<Item = Option<[u8; N]>>,
) -> Result<ArrayRef, ArrowError> {
    Ok(Arc::new(FixedSizeBinaryArray::try_from_sparse_iter_with_size(values, N as i32)?))
}

/// The columns of the table `spans`.
pub fn spans(rows: &[&Span]) -> Result<RecordBatch, ArrowError> {
    let each = || rows.iter();
    let split = Vec::from_iter(each().map(|s| Correlation::split(&s.attributes)));
    let mut columns = vec![
        ("trace_id", ids(each().map(|s| Some(s.trace_id.to_bytes())))?, false),
        ("span_id", ids(each().map(|s| Some(s.span_id.to_bytes())))?, false),
        ("parent_span_id", ids(each().map(|s| s.parent.map(SpanId::to_bytes)))?, true),
        ("name", texts(each().map(|s| &*s.name)), false),
        ("service", texts(each().map(|s| &*s.service)), false),
        ("kind", texts(each().map(|s| s.kind.name())), false),
        ("start", times(each().map(|s| s.start_ns)), false),
        ("duration_ns", integers(each().map(|s| Some(s.duration_ns))), false),
        ("error", flags(each().map(|s| s.error)), false),
        ("odd", flags(each().map(|s| s.odd)), false),
        ("follows", flags(each().map(|s| s.follows)), false),
        ("weight", Arc::new(Float64Array::from_iter(each().map(|s| s.weight))), true),
        ("attributes", texts(split.iter().map(|(shared, _)| &**shared)), false),
        ("resource", texts(each().map(|s| &*s.resource)), false),
        ("dropped_keys", texts(each().map(|s| &*s.dropped_keys)), false),
    ];
    for (at, (_, column)) in PhaseEvent::NAMES.into_iter().enumerate() {
        columns.push((column, integers(each().map(|s| s.mark(at))), true));
    }
    columns.push(("links", optional_texts(split.iter().map(|(_, own)| own.links)), true));
    columns.push(("keys", optional_texts(split.iter().map(|(_, own)| own.keys)), true));
    RecordBatch::try_from_iter_with_nullable(columns)
}

/// The columns of the table `gpu_samples`.
pub fn samples(rows: &[&GpuSample]) -> Result<RecordBatch, ArrowError> {
    let each = || rows.iter();
    let processes = |s: &&GpuSample| {
        Some(&s.processes)
            .filter(|list| !list.is_empty())
            .and_then(|list| serde_json::to_string(list).ok())
    };
    let pods = |s: &&GpuSample| (!s.pods.is_empty()).then(|| s.pods.join(POD_SEPARATOR));
    let mut columns = vec![
        ("time", times(each().map(|s| s.time_ns)), false),
        ("gpu", optional_texts(each().map(|s| s.id.name())), true),
        ("uuid", optional_texts(each().map(|s| s.id.uuid.as_ref())), true),
        ("host", optional_texts(each().map(|s| s.id.host.as_ref())), true),
        ("gpu_index", integers(each().map(|s| s.id.index.map(i64::from))), true),
        ("mig", integers(each().map(|s| s.id.mig.map(i64::from))), true),
        ("card", optional_texts(each().map(|s| s.card.as_ref())), true),
        ("pods", optional_texts(each().map(pods)), true),
        ("processes", optional_texts(each().map(processes)), true),
        ("rejected", integers(each().map(|s| Some(s.rejected.into()))), false),
    ];
    for field in Field::ALL {
        let values = each().map(|s| s.stated(field));
        let column = match field.is_integer() {
            true => integers(values.map(|value| value.map(|v| v as i64))),
            false => Arc::new(Float64Array::from_iter(values)),
        };
        columns.push((field.column(), column, true));
    }
    RecordBatch::try_from_iter_with_nullable(columns)
}
