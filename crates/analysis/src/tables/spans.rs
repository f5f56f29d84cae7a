//! The table `spans`: a row a stored span, with repeats counted once.

use gpublame_store::Snapshot;
use gpublame_telemetry::columns::SpanColumns;
use gpublame_telemetry::conventions::{Attribute, Mapping};
use gpublame_telemetry::time::{Window, ms};
use gpublame_telemetry::{Text, TraceId};
use gpublame_trace::tree::distinct;
use gpublame_trace::{Interner, SpanRow};
use polars::prelude::{Column, DataFrame, IdxCa, PolarsResult};

use super::Wanted;
use crate::Result;
use crate::columns::Columns;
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
            let mut rows = RowsWithoutIds::default();
            let add = |columns| rows.add(&columns, window, &mut interner);
            snapshot.span_columns(window, &stored.concat(), add)?;
            rows.table(&interner, wanted)?
        }
        None => {
            let mut rows = Vec::new();
            let add = |own: &[SpanRow], interner: &Interner| {
                rows.extend(distinct(own, interner).0.into_iter().map(|(_, row)| row.clone()))
            };
            let interner = Spans::read(snapshot, interner, window)?.for_each(add);
            table(&rows, &interner, Some(wanted))?
        }
    };
    let in_order = polars::prelude::SortMultipleOptions::default().with_maintain_order(true);
    Ok(if wanted.contains(&"start") { all.sort(["start"], in_order)? } else { all })
}

/// Most spans differ only in their ids and times, so the other columns are worked out for one example of each kind.
#[derive(Default)]
struct RowsWithoutIds {
    examples: Vec<SpanRow>,
    /// Each row's index among the examples, its start and its duration.
    numbers: Vec<u32>,
    times: Vec<(i64, i64)>,
}

impl RowsWithoutIds {
    /// Adds the rows of a row group that start in a window.
    fn add(&mut self, stored: &SpanColumns, window: Window, interner: &mut Interner) {
        let (symbols, (numbers, firsts)) = (symbols(stored, interner), stored.alike());
        let known = self.examples.len() as u32;
        let example = |row| stored.span(row, TraceId(0), |text, key| symbols[text as usize][key]);
        self.examples.extend(firsts.into_iter().map(example));
        let times = stored.starts().iter().copied().zip(stored.durations().iter().copied());
        for (number, times) in
            numbers.into_iter().zip(times).filter(|(_, times)| window.contains(times.0))
        {
            self.numbers.push(known + number);
            self.times.push(times);
        }
    }

    fn table(self, interner: &Interner, wanted: &[&str]) -> Result<DataFrame> {
        let times = Columns::some(&self.times, Some(wanted))
            .time("start", |&(start_ns, _)| start_ns)
            .real("duration_ms", |&(_, duration_ns)| ms(duration_ns))
            .build()?;
        let numbers = IdxCa::from_vec("".into(), self.numbers);
        let column =
            |own: &Column| times.column(own.name()).cloned().or_else(|_| own.take(&numbers));
        let examples = table(&self.examples, interner, Some(wanted))?;
        let columns = examples.columns().iter().map(column).collect::<PolarsResult<_>>()?;
        Ok(DataFrame::new(numbers.len(), columns)?)
    }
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
