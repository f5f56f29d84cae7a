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
use crate::scan::Spans;
use crate::{Error, Result, Survey};
use gpublame_telemetry::Text;
use gpublame_trace::tree::distinct;
use gpublame_trace::{SpanRow, Vocabulary};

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
            "verifications" => self.by_scene(|scene| Ok(tables::verifications(scene)?.0)),
            "calls" => {
                self.by_scene(|scene| Ok(with_samples(scene, tables::calls(scene)?.0)?.collect()?))
            }
            _ => Ok(self.findings()?.breaches_table()?.0),
        }
    }

    /// An hour with no rows gives the columns of a table that has none.
    fn hourly(&self, table: Table, rows: impl Fn(i64) -> Result<Frame>) -> Result<DataFrame> {
        let hours = Some(self.hours(table)).filter(|hours| !hours.is_empty()).unwrap_or(vec![-1]);
        stacked(hours.into_iter().map(|hour| Ok(rows(hour)?.0)).collect::<Result<_>>()?)
    }

    fn by_scene(&self, rows: impl Fn(&Scene) -> Result<DataFrame> + Sync) -> Result<DataFrame> {
        let (mut frames, hours) = (
            Vec::new(),
            Some(self.hours(Table::Spans)).filter(|hours| !hours.is_empty()).unwrap_or(vec![-1]),
        );
        self.overview()?;
        self.visit(&hours, |_| Ok(()), |scene, ()| rows(scene).map(|frame| frames.push(frame)))?;
        stacked(frames)
    }

    fn spans(&self, window: Window) -> Result<Frame> {
        let mut spans: Vec<SpanRow> = Vec::new();
        let vocabulary =
            Spans::read(&self.shelf.snapshot, Vocabulary::new(&self.query.mapping), window)?
                .for_each(|rows, vocabulary| {
                    spans.extend(
                        distinct(rows, vocabulary).0.into_iter().map(|(_, row)| row.clone()),
                    );
                });
        spans.sort_by_cached_key(|span| span.start_ns);
        let stated = |span, fact| vocabulary.stated(span, fact).map(|word| vocabulary.name(word));
        let mapped = |span| {
            vocabulary
                .of_span(span, Fact::Model)
                .or(vocabulary.of_process(span, Fact::Model))
                .map(|word| vocabulary.name(word))
        };
        let by_index = |span| {
            Some(format!("{}/{}", stated(span, Fact::Host)?, stated(span, Fact::GpuIndex)?).into())
        };
        Columns::of(&spans)
            .text("trace_id", |s| s.trace_id.to_string())
            .text("span_id", |s| s.span_id.to_string())
            .optional_text("parent_span_id", |s| s.parent.map(|id| id.to_string()))
            .word("name", |s| vocabulary.name(s.name))
            .word("service", |s| vocabulary.name(s.service))
            .time("start", |s| s.start_ns)
            .real("duration_ms", |s| ms(s.duration_ns))
            .optional_text("model", |s| stated(s, Fact::Model).or(mapped(s)))
            .optional_text("gpu", |s| stated(s, Fact::GpuUuid).cloned().or_else(|| by_index(s)))
            .optional_text("stage", |s| stated(s, Fact::Stage))
            .optional_text("pod", |s| stated(s, Fact::Pod))
            .optional_text("host", |s| stated(s, Fact::Host))
            .text("kind", |s| s.kind.name())
            .flag("error", |s| s.error)
            .flag("odd", |s| s.odd)
            .real("weight", |s| s.weight)
            .word("attributes", |s| vocabulary.text(Text::Attributes, s.attributes))
            .word("resource", |s| vocabulary.text(Text::Resource, s.resource))
            .frame()
    }
}
