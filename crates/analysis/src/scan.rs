//! Parquet bytes from the store to columns, with polars.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use gpublame_store::{Part, Snapshot, Table};
use gpublame_telemetry::time::Window;
use gpublame_telemetry::{Kind, Mark, SpanId, TraceId};
use polars::prelude::*;

use crate::Result;

/// Reads a snapshot. A damaged file is passed over and remembered, so that the answer can say so.
pub struct Scanner {
    pub snapshot: Snapshot,
    damage: RefCell<BTreeSet<String>>,
}

impl Scanner {
    pub fn new(snapshot: Snapshot) -> Scanner {
        let damage = snapshot.damage().iter().map(ToString::to_string).collect();
        Scanner { snapshot, damage: RefCell::new(damage) }
    }

    pub fn damage(&self) -> Vec<String> {
        self.damage.borrow().iter().cloned().collect()
    }

    /// The rows in a window that meet a condition. They may repeat.
    pub fn scan(
        &self,
        table: Table,
        window: Window,
        condition: Option<Expr>,
    ) -> Result<Vec<DataFrame>> {
        let mut readable: Vec<(&Part, Vec<u8>)> = Vec::new();
        let note = |problem: String| {
            self.damage.borrow_mut().insert(problem);
        };
        for part in self.snapshot.parts(table, window) {
            match part.read(window) {
                Ok(bytes) => readable.extend(bytes.map(|bytes| (part, bytes.into()))),
                Err(error @ gpublame_store::Error::Damaged { .. }) => note(error.to_string()),
                Err(error) => return Err(error.into()),
            }
        }
        let (parts, buffers): (Vec<&Part>, Vec<_>) =
            readable.into_iter().map(|(part, bytes)| (part, bytes.into())).unzip();
        let at =
            |ns: i64| lit(ns).cast(DataType::Datetime(TimeUnit::Nanoseconds, Some(TimeZone::UTC)));
        let time = || col(table.time_column());
        let last = if window.until == i64::MAX { i64::MAX } else { window.until - 1 };
        let wanted = time()
            .gt_eq(at(window.since))
            .and(time().lt_eq(at(last)))
            .and(condition.unwrap_or(lit(true)));
        let read = |buffers: &[_]| {
            let options = ScanArgsParquet {
                hive_options: polars::io::HiveOptions::new_disabled(),
                allow_missing_columns: true,
                ..Default::default()
            };
            LazyFrame::scan_parquet_sources(ScanSources::Buffers(Arc::from(buffers)), options)?
                .filter(wanted.clone())
                .collect()
        };
        let mut frames = Vec::new();
        match (!buffers.is_empty()).then(|| read(&buffers)) {
            Some(Ok(frame)) => frames.push(frame),
            // One at a time, to find the file that is at fault.
            Some(Err(_)) => {
                for (part, buffer) in parts.iter().zip(buffers.chunks(1)) {
                    match read(buffer) {
                        Ok(frame) => frames.push(frame),
                        Err(error) => {
                            note(format!("{} is damaged: {error}", part.path().display()))
                        }
                    }
                }
            }
            None => {}
        }
        Ok(frames)
    }
}

/// A stored span, borrowed from its columns.
#[derive(Debug, Clone, Default, PartialEq, PartialOrd)]
pub struct SpanRow<'a> {
    pub trace_id: TraceId,
    pub span_id: SpanId,
    pub parent: Option<SpanId>,
    pub name: &'a str,
    pub service: &'a str,
    pub kind: Kind,
    pub start_ns: i64,
    pub duration_ns: i64,
    pub error: bool,
    pub odd: bool,
    pub follows: bool,
    pub weight: Option<f64>,
    pub marks: [Option<i64>; 5],
    pub attributes: &'a str,
    pub resource: &'a str,
    pub dropped_keys: &'a str,
    /// Another span had this id and other times.
    pub conflict: bool,
}

pub fn texts<'a>(
    frame: &'a DataFrame,
    name: &str,
) -> Result<impl Iterator<Item = Option<&'a str>> + use<'a>> {
    Ok(frame.column(name)?.str()?.iter())
}

pub fn integers<'a>(
    frame: &'a DataFrame,
    name: &str,
) -> Result<impl Iterator<Item = Option<i64>> + use<'a>> {
    let column = frame.column(name)?;
    Ok(match column.dtype() {
        DataType::Datetime(..) => column.datetime()?.physical().iter(),
        _ => column.i64()?.iter(),
    })
}

/// A column of any kind of number.
pub fn reals(frame: &DataFrame, name: &str) -> Result<Vec<Option<f64>>> {
    Ok(frame.column(name)?.cast(&DataType::Float64)?.f64()?.iter().collect())
}

fn fill<'a, T>(
    rows: &mut [SpanRow<'a>],
    values: impl Iterator<Item = T>,
    set: impl Fn(&mut SpanRow<'a>, T),
) {
    rows.iter_mut().zip(values).for_each(|(row, value)| set(row, value));
}

fn fill_from<'a>(rows: &mut [SpanRow<'a>], frame: &'a DataFrame) -> Result<()> {
    let ids = |name| PolarsResult::Ok(frame.column(name)?.binary()?.iter());
    let flags =
        |name| PolarsResult::Ok(frame.column(name)?.bool()?.iter().map(Option::unwrap_or_default));
    let text = |name| Result::Ok(texts(frame, name)?.map(Option::unwrap_or_default));
    fill(rows, ids("trace_id")?, |row, id| {
        row.trace_id = id.and_then(TraceId::from_bytes).unwrap_or_default()
    });
    fill(rows, ids("span_id")?, |row, id| {
        row.span_id = id.and_then(SpanId::from_bytes).unwrap_or_default()
    });
    fill(rows, ids("parent_span_id")?, |row, id| row.parent = id.and_then(SpanId::from_bytes));
    fill(rows, text("name")?, |row, text| row.name = text);
    fill(rows, text("service")?, |row, text| row.service = text);
    fill(rows, text("kind")?, |row, text| row.kind = Kind::from_name(text));
    fill(rows, text("attributes")?, |row, text| row.attributes = text);
    fill(rows, text("resource")?, |row, text| row.resource = text);
    fill(rows, text("dropped_keys")?, |row, text| row.dropped_keys = text);
    fill(rows, integers(frame, "start")?, |row, ns| row.start_ns = ns.unwrap_or_default());
    fill(rows, integers(frame, "duration_ns")?, |row, ns| row.duration_ns = ns.unwrap_or_default());
    fill(rows, flags("error")?, |row, flag| row.error = flag);
    fill(rows, flags("odd")?, |row, flag| row.odd = flag);
    fill(rows, flags("follows")?, |row, flag| row.follows = flag);
    fill(rows, frame.column("weight")?.f64()?.iter(), |row, weight| row.weight = weight);
    for (at, (_, column)) in Mark::NAMES.iter().enumerate() {
        if frame.column(column)?.null_count() < frame.height() {
            fill(rows, integers(frame, column)?, |row, ns| row.marks[at] = ns);
        }
    }
    Ok(())
}

/// The spans of some frames, sorted by trace, one for each id.
///
/// Of spans that share an id the longest stays, and then the one with the most attributes (a file
/// imported again under a wider allow-list). The choice does not depend on the order of arrival.
pub fn span_rows(frames: &[DataFrame]) -> Result<Vec<SpanRow<'_>>> {
    let mut rows = Vec::new();
    for frame in frames {
        let start = rows.len();
        rows.resize(start + frame.height(), SpanRow::default());
        fill_from(&mut rows[start..], frame)?;
    }
    rows.sort_by_cached_key(|row| (row.trace_id, row.span_id));
    rows.dedup_by(|next, kept| {
        if (next.trace_id, next.span_id) != (kept.trace_id, kept.span_id) {
            return false;
        }
        // Jaeger cuts times to microseconds, so one span from two sources differs a little.
        let differs = |a: i64, b: i64| a.abs_diff(b) > 2000;
        let conflict = kept.conflict
            || differs(next.start_ns, kept.start_ns)
            || differs(next.duration_ns, kept.duration_ns);
        kept.conflict = false;
        let rank =
            |row: &SpanRow| (!row.odd, row.duration_ns, row.attributes.len() + row.resource.len());
        if (rank(next), &*next) > (rank(kept), &*kept) {
            std::mem::swap(next, kept);
        }
        kept.conflict = conflict;
        true
    });
    Ok(rows)
}
