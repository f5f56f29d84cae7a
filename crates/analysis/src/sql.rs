//! Ad-hoc SQL, with polars. A table is built only if the query names it.

use gpublame_store::Table;
use gpublame_telemetry::conventions::Fact;
use gpublame_telemetry::text::list;
use gpublame_telemetry::time::{Window, ms};
use polars::prelude::*;
use polars::sql::{SQLContext, extract_table_identifiers};

use crate::blame::Scene;
use crate::findings::{tables, with_samples};
use crate::frame::{Columns, Frame};
use crate::scan::span_rows;
use crate::trace::Vocabulary;
use crate::{Error, Result, Survey};

/// The tables that a query may name.
pub const TABLES: [&str; 6] =
    ["spans", "gpu_samples", "gpu_owners", "verifications", "calls", "breaches"];

fn stacked(mut frames: Vec<DataFrame>) -> Result<DataFrame> {
    let mut all = frames.remove(0);
    for frame in frames {
        all.vstack_mut_owned(frame)?;
    }
    Ok(all)
}

impl Survey<'_> {
    /// Runs a query over the window's rows.
    pub fn sql(&self, query: &str) -> Result<Frame> {
        let explain = |error: PolarsError| {
            let text = error.to_string();
            let cause = text.split("\n\nResolved plan").next().unwrap_or(&text).trim();
            let hint = if cause.contains("relation") {
                format!("; the tables are {}", list(&TABLES))
            } else {
                String::new()
            };
            Error::Sql(format!("the query failed: {cause}{hint}"))
        };
        let named = extract_table_identifiers(query, false, true).map_err(explain)?;
        let lists_tables =
            query.trim_start().get(..4).is_some_and(|word| word.eq_ignore_ascii_case("show"));
        let words: Vec<&str> = query
            .split(|c: char| !c.is_alphanumeric() && c != '_')
            .filter(|word| !word.is_empty())
            .collect();
        let mut context = SQLContext::new();
        for table in TABLES {
            // Subqueries within expressions are not among the identifiers, so the text is searched too.
            let follows_from = words.windows(2).any(|pair| {
                ["from", "join"].iter().any(|w| pair[0].eq_ignore_ascii_case(w)) && pair[1] == table
            });
            if lists_tables {
                context.register(table, DataFrame::empty().lazy());
            } else if follows_from || named.iter().any(|name| name == table) {
                context.register(table, self.table(table)?.lazy());
            }
        }
        Ok(Frame(context.execute(query).and_then(LazyFrame::collect).map_err(explain)?))
    }

    fn table(&self, name: &str) -> Result<DataFrame> {
        let window = self.query.window;
        match name {
            "spans" => {
                self.hourly(Table::Spans, |hour| self.spans(Window::hour(hour).intersect(window)))
            }
            "gpu_samples" => self.hourly(Table::GpuSamples, |hour| {
                tables::samples(&self.shelf.fleet(hour)?, window)
            }),
            "gpu_owners" => {
                let holds = self
                    .roster
                    .gpus
                    .iter()
                    .flat_map(|(gpu, entry)| entry.holds.iter().map(move |hold| (gpu, hold)));
                let holds: Vec<_> = holds
                    .filter(|(_, hold)| hold.start_ns < window.until && hold.end_ns >= window.since)
                    .collect();
                let columns = Columns::of(&holds).text("gpu", |h| h.0).text("pod", |h| &h.1.pod);
                Ok(columns.time("start", |h| h.1.start_ns).time("end", |h| h.1.end_ns).frame()?.0)
            }
            "verifications" => self.by_scene(|scene| Ok(tables::verifications(self, scene)?.0)),
            "calls" => self.by_scene(|scene| {
                Ok(with_samples(self, scene, tables::calls(self, scene)?.0)?.collect()?)
            }),
            _ => Ok(self.findings()?.breaches_table()?.0),
        }
    }

    /// An hour with no rows gives the columns of a table that has none.
    fn hourly(&self, table: Table, rows: impl Fn(i64) -> Result<Frame>) -> Result<DataFrame> {
        let hours = Some(self.hours(table)).filter(|hours| !hours.is_empty()).unwrap_or(vec![-1]);
        stacked(hours.into_iter().map(|hour| Ok(rows(hour)?.0)).collect::<Result<_>>()?)
    }

    fn by_scene(&self, rows: impl Fn(&Scene) -> Result<DataFrame>) -> Result<DataFrame> {
        let mut frames = Vec::new();
        self.visit(
            Some(self.hours(Table::Spans)).filter(|hours| !hours.is_empty()).unwrap_or(vec![-1]),
            |scene| {
                frames.push(rows(scene)?);
                Ok(())
            },
        )?;
        stacked(frames)
    }

    fn spans(&self, window: Window) -> Result<Frame> {
        let scanned = self.shelf.scanner.scan(Table::Spans, window, None)?;
        let mut vocabulary = Vocabulary::new(&self.query.mapping);
        let mut spans = span_rows(&scanned)?;
        spans.sort_by_key(|span| span.start_ns);
        let sets: Vec<_> = spans
            .iter()
            .map(|span| (span, [vocabulary.set(span.attributes), vocabulary.set(span.resource)]))
            .collect();
        let stated =
            |sets: &[u32; 2], fact| sets.iter().find_map(|&set| vocabulary.in_set(set, fact));
        let mapping = &self.query.mapping;
        let mapped = |span: &crate::scan::SpanRow| {
            [mapping.spans.get(span.name), mapping.services.get(span.service)].into_iter().flatten()
        };
        Columns::of(&sets)
            .text("trace_id", |(s, _)| s.trace_id.to_string())
            .text("span_id", |(s, _)| s.span_id.to_string())
            .optional_text("parent_span_id", |(s, _)| s.parent.map(|id| id.to_string()))
            .text("name", |(s, _)| s.name)
            .text("service", |(s, _)| s.service)
            .time("start", |(s, _)| s.start_ns)
            .real("duration_ms", |(s, _)| ms(s.duration_ns))
            .optional_text("model", |(s, sets)| {
                stated(sets, Fact::Model)
                    .map(|m| &**m)
                    .or_else(|| mapped(s).find_map(|m| m.model.as_deref()))
            })
            .optional_text("gpu", |(_, sets)| {
                let by_index = || {
                    Some(format!("{}/{}", stated(sets, Fact::Host)?, stated(sets, Fact::GpuIndex)?))
                };
                stated(sets, Fact::GpuUuid).map(ToString::to_string).or_else(by_index)
            })
            .optional_text("stage", |(_, sets)| stated(sets, Fact::Stage))
            .optional_text("pod", |(_, sets)| stated(sets, Fact::Pod))
            .optional_text("host", |(_, sets)| stated(sets, Fact::Host))
            .text("kind", |(s, _)| s.kind.name())
            .flag("error", |(s, _)| s.error)
            .flag("odd", |(s, _)| s.odd)
            .real("weight", |(s, _)| s.weight)
            .text("attributes", |(s, _)| s.attributes)
            .text("resource", |(s, _)| s.resource)
            .frame()
    }
}
