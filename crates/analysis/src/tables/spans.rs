//! The table `spans`: a row a stored span, with repeats counted once.

use gpublame_store::Snapshot;
use gpublame_telemetry::columns::SpanColumns;
use gpublame_telemetry::conventions::{Attribute, Mapping};
use gpublame_telemetry::time::{Window, ms};
use gpublame_telemetry::{Text, TraceId};
use gpublame_trace::tree::distinct;
use gpublame_trace::{Interner, SpanRow};
use polars::prelude::{Column, DataFrame, IdxCa, IntoLazy, PolarsResult};

use super::Wanted;
use crate::Result;
use crate::columns::Columns;
use crate::frame::stacked;
use crate::scan::{Spans, symbols};

/// Whether some span in a window is stored more than once.
pub fn has_repeats(snapshot: &Snapshot, window: Window) -> Result<bool> {
    let mut found = false;
    Spans::read(snapshot, Interner::new(&Mapping::default()), window)?
        .for_each(|rows, interner| found |= distinct(rows, interner).0.len() < rows.len());
    Ok(found)
}

/// The stored columns that a column of the table is made of. None if it needs the ids.
fn sources(column: &str) -> Option<&[&str]> {
    Some(match column {
        "trace_id" | "span_id" | "parent_span_id" => return None,
        "duration_ms" => &["duration_ns"],
        "model" | "gpu" | "stage" | "pod" | "host" => {
            &["name", "service", "kind", "attributes", "resource"]
        }
        _ => &[],
    })
}

/// The spans that start in a window. If none is stored twice, only the columns that are wanted are read.
pub fn spans(
    snapshot: &Snapshot,
    mapping: &Mapping,
    window: Window,
    wanted: &[&str],
    may_repeat: bool,
) -> Result<DataFrame> {
    let mut interner = Interner::new(mapping);
    let stored: Option<Vec<_>> =
        wanted.iter().map(|&column| Some([&[column], sources(column)?].concat())).collect();
    let all = match stored.filter(|_| !may_repeat) {
        Some(stored) => {
            let mut frames = vec![table(&[], &interner, Some(wanted))];
            snapshot.span_columns(window, &stored.concat(), |columns| {
                frames.push(without_ids(&columns, window, &mut interner, wanted));
            })?;
            stacked(frames.into_iter().collect::<Result<Vec<_>>>()?)?
        }
        None => {
            let mut rows = Vec::new();
            let add = |own: &[SpanRow], interner: &Interner| {
                rows.extend(distinct(own, interner).0.into_iter().map(|(_, row)| row.clone()))
            };
            let interner = Spans::read(snapshot, interner, window)?.for_each(add);
            table(&rows, &interner, Some(wanted))?.lazy()
        }
    };
    let in_order = polars::prelude::SortMultipleOptions::default().with_maintain_order(true);
    Ok(if wanted.contains(&"start") { all.sort(["start"], in_order) } else { all }.collect()?)
}

/// The rows of a row group that start in a window. Most differ only in their times, so the other columns
/// are worked out for one row of each kind.
fn without_ids(
    stored: &SpanColumns,
    window: Window,
    interner: &mut Interner,
    wanted: &[&str],
) -> Result<DataFrame> {
    let (symbols, (numbers, firsts)) = (symbols(stored, interner), stored.alike());
    let example =
        |&row: &usize| stored.span(row, TraceId(0), |text, key| symbols[text as usize][key]);
    let (starts, durations) = (stored.starts(), stored.durations());
    let rows = Vec::from_iter((0..starts.len()).filter(|&row| window.contains(starts[row])));
    let times = Columns::some(&rows, Some(wanted))
        .time("start", |&row| starts[row])
        .real("duration_ms", |&row| ms(durations[row]))
        .build()?;
    let kinds = table(&Vec::from_iter(firsts.iter().map(example)), interner, Some(wanted))?;
    let numbers = IdxCa::from_vec("".into(), rows.iter().map(|&row| numbers[row]).collect());
    let column = |own: &Column| times.column(own.name()).cloned().or_else(|_| own.take(&numbers));
    Ok(DataFrame::new(
        rows.len(),
        kinds.columns().iter().map(column).collect::<PolarsResult<_>>()?,
    )?)
}

pub fn table(rows: &[SpanRow], interner: &Interner, wanted: Wanted) -> Result<DataFrame> {
    let name = |word| &**interner.name(word);
    let stated = |span, fact| interner.stated(span, fact).map(name);
    let mapped = |span| {
        interner
            .of_span(span, Attribute::Model)
            .or(interner.of_process(span, Attribute::Model))
            .map(name)
    };
    let by_index = |span| {
        Some(
            format!("{}/{}", stated(span, Attribute::Host)?, stated(span, Attribute::GpuIndex)?)
                .into(),
        )
    };
    Columns::some(rows, wanted)
        .text("trace_id", |s| s.trace_id.to_string())
        .text("span_id", |s| s.span_id.to_string())
        .optional_text("parent_span_id", |s| s.parent.map(|id| id.to_string()))
        .label("name", |s| Some(name(s.name)))
        .label("service", |s| Some(name(s.service)))
        .time("start", |s| s.start_ns)
        .real("duration_ms", |s| ms(s.duration_ns))
        .label("model", |s| stated(s, Attribute::Model).or(mapped(s)))
        .optional_text("gpu", |s| {
            stated(s, Attribute::GpuUuid).map(std::borrow::Cow::from).or_else(|| by_index(s))
        })
        .label("stage", |s| stated(s, Attribute::Stage))
        .label("pod", |s| stated(s, Attribute::Pod))
        .label("host", |s| stated(s, Attribute::Host))
        .label("kind", |s| Some(s.kind.name()))
        .flag("error", |s| s.error)
        .flag("odd", |s| s.odd)
        .real("weight", |s| s.weight)
        .label("attributes", |s| Some(interner.text(Text::Attributes, s.attributes)))
        .label("resource", |s| Some(interner.text(Text::Resource, s.resource)))
        .build()
}
