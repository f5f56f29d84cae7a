//! Stored spans, gathered trace by trace. They stay in their columns until a trace is asked for.

use std::ops::Range;

use gpublame_store::Snapshot;
use gpublame_telemetry::columns::SpanColumns;
use gpublame_telemetry::conventions::Mapping;
use gpublame_telemetry::time::Window;
use gpublame_telemetry::{Text, TraceId};
use gpublame_trace::{SpanRow, Vocabulary};
use rustc_hash::FxHashMap;

use crate::Result;

struct Group {
    columns: SpanColumns,
    /// For each [`Text`], the place in the vocabulary of each value in its dictionary.
    places: [Vec<u32>; 5],
    window: Window,
}

/// Rows of one trace that stand together.
struct Run {
    trace: u32,
    group: u32,
    rows: Range<u32>,
}

pub struct Spans<'a> {
    snapshot: &'a Snapshot,
    pub vocabulary: Vocabulary,
    groups: Vec<Group>,
    places: FxHashMap<TraceId, u32>,
    /// Each trace's earliest start, and its id.
    traces: Vec<(i64, TraceId)>,
    runs: Vec<Run>,
}

impl<'a> Spans<'a> {
    /// The spans that start in a window, perhaps those of one trace alone.
    pub fn read(
        snapshot: &'a Snapshot,
        mapping: &Mapping,
        window: Window,
        only: Option<TraceId>,
    ) -> Result<Spans<'a>> {
        let mut spans = Spans {
            snapshot,
            vocabulary: Vocabulary::new(mapping),
            groups: vec![],
            places: FxHashMap::default(),
            traces: vec![],
            runs: vec![],
        };
        match only {
            Some(id) => {
                spans.places.insert(id, 0);
                spans.traces.push((i64::MAX, id));
                spans.complete(window)?;
            }
            None => snapshot.spans(window, None, |columns| spans.add(columns, window, true))?,
        }
        Ok(spans)
    }

    /// Adds what a window holds of the traces so far.
    pub fn complete(&mut self, window: Window) -> Result<()> {
        let mut groups = Vec::new();
        self.snapshot.spans(window, Some(&|id| self.places.contains_key(&id)), |columns| {
            groups.push(columns)
        })?;
        groups.into_iter().for_each(|columns| self.add(columns, window, false));
        Ok(())
    }

    fn add(&mut self, columns: SpanColumns, window: Window, with_new_traces: bool) {
        for (id, rows) in columns.trace_ids.runs() {
            let Some(&first) = columns.starts()[rows.clone()]
                .iter()
                .filter(|&&start| window.contains(start))
                .min()
            else {
                continue;
            };
            let trace = match self.places.get(&id) {
                Some(&trace) => trace,
                None if with_new_traces => {
                    self.traces.push((first, id));
                    *self.places.entry(id).or_insert(self.traces.len() as u32 - 1)
                }
                None => continue,
            };
            let earliest = &mut self.traces[trace as usize].0;
            *earliest = first.min(*earliest);
            self.runs.push(Run {
                trace,
                group: self.groups.len() as u32,
                rows: rows.start as u32..rows.end as u32,
            });
        }
        let texts =
            [Text::Name, Text::Service, Text::Attributes, Text::Resource, Text::DroppedKeys];
        let places = texts.map(|text| {
            columns
                .dictionary(text)
                .iter()
                .map(|value| self.vocabulary.place(text, value))
                .collect()
        });
        self.groups.push(Group { columns, places, window });
    }

    /// How many rows there are, repeats included.
    pub fn len(&self) -> usize {
        self.runs.iter().map(|run| run.rows.len()).sum()
    }

    /// Visits each trace's rows, in the order of their earliest starts. Columns are freed on the way.
    pub fn for_each_trace(mut self, mut visit: impl FnMut(&[SpanRow], &Vocabulary)) -> Vocabulary {
        self.runs.sort_by_cached_key(|run| self.traces[run.trace as usize]);
        let mut groups: Vec<(usize, Option<Group>)> =
            self.groups.into_iter().map(|group| (0, Some(group))).collect();
        self.runs.iter().for_each(|run| groups[run.group as usize].0 += 1);
        let mut rows = Vec::new();
        for runs in self.runs.chunk_by(|a, b| a.trace == b.trace) {
            rows.clear();
            for run in runs {
                let (runs_left, slot) = &mut groups[run.group as usize];
                let Some(Group { columns, places, window }) = slot else { continue };
                let inside = run
                    .rows
                    .clone()
                    .map(|row| row as usize)
                    .filter(|&row| window.contains(columns.starts()[row]));
                rows.extend(
                    inside.map(|row| columns.span(row, |text, key| places[text as usize][key])),
                );
                *runs_left -= 1;
                slot.take_if(|_| *runs_left == 0);
            }
            visit(&rows, &self.vocabulary);
        }
        self.vocabulary
    }
}
