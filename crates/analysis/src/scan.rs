//! Stored spans, gathered trace by trace. A row group is decoded when its first trace is reached and
//! freed after its last, so it is mostly still in the processor's cache.

use std::ops::Range;

use gpublame_store::{PackedSpans, Snapshot};
use gpublame_telemetry::columns::{SpanColumns, SpanHeads};
use gpublame_telemetry::conventions::Mapping;
use gpublame_telemetry::time::Window;
use gpublame_telemetry::{Text, TraceId};
use gpublame_trace::{SpanRow, Vocabulary};
use rustc_hash::FxHashMap;

use crate::Result;

struct Group {
    packed: Option<PackedSpans>,
    /// With, for each [`Text`], the place in the vocabulary of each value in its dictionary.
    columns: Option<(SpanColumns, [Vec<u32>; 5])>,
    window: Window,
    runs_left: usize,
}

/// Rows of one trace that stand together.
struct Run {
    trace: u32,
    group: u32,
    rows: Range<u32>,
    /// Some of them start outside the group's window.
    is_cut: bool,
}

pub struct Spans<'a> {
    snapshot: &'a Snapshot,
    vocabulary: Vocabulary,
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
            None => snapshot
                .spans(window, None, |heads, packed| spans.add(&heads, packed, window, true))?,
        }
        Ok(spans)
    }

    /// Adds what a window holds of the traces so far.
    pub fn complete(&mut self, window: Window) -> Result<()> {
        let mut groups = Vec::new();
        self.snapshot.spans(
            window,
            Some(&|id| self.places.contains_key(&id)),
            |heads, packed| groups.push((heads, packed)),
        )?;
        groups.into_iter().for_each(|(heads, packed)| self.add(&heads, packed, window, false));
        Ok(())
    }

    fn add(
        &mut self,
        heads: &SpanHeads,
        packed: PackedSpans,
        window: Window,
        with_new_traces: bool,
    ) {
        let (runs_before, starts) = (self.runs.len(), heads.starts());
        for (id, rows) in heads.trace_ids.runs() {
            let (count, first) = count_and_first(&starts[rows.clone()], window);
            if count == 0 {
                continue;
            }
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
                is_cut: count < rows.len(),
            });
        }
        let runs_left = self.runs.len() - runs_before;
        self.groups.push(Group { packed: Some(packed), columns: None, window, runs_left });
    }

    /// How many rows there are, repeats included.
    pub fn len(&self) -> usize {
        self.runs.iter().map(|run| run.rows.len()).sum()
    }

    pub fn trace_count(&self) -> usize {
        self.traces.len()
    }

    /// Visits each trace's rows, in the order of their earliest starts.
    pub fn for_each_trace(mut self, mut visit: impl FnMut(&[SpanRow], &Vocabulary)) -> Vocabulary {
        self.runs.sort_by_key(|run| self.traces[run.trace as usize]);
        let mut rows = Vec::new();
        for runs in self.runs.chunk_by(|a, b| a.trace == b.trace) {
            rows.clear();
            for run in runs {
                let group = &mut self.groups[run.group as usize];
                if let Some(columns) =
                    group.packed.take().and_then(|packed| self.snapshot.unpack(packed))
                {
                    let places = places(&columns, &mut self.vocabulary);
                    group.columns = Some((columns, places));
                }
                let Some((columns, places)) = &group.columns else { continue };
                let id = self.traces[run.trace as usize].1;
                let places = places.each_ref().map(Vec::as_slice);
                let all =
                    columns.run(run.rows.start as usize..run.rows.end as usize, id, |text, key| {
                        places[text as usize][key]
                    });
                if run.is_cut {
                    rows.extend(all.filter(|row| group.window.contains(row.start_ns)));
                } else {
                    rows.extend(all);
                }
                group.runs_left -= 1;
                group.columns.take_if(|_| group.runs_left == 0);
            }
            if !rows.is_empty() {
                visit(&rows, &self.vocabulary);
            }
        }
        self.vocabulary
    }
}

/// How many starts lie in a window, and the earliest of those.
fn count_and_first(starts: &[i64], window: Window) -> (usize, i64) {
    let edges = |(first, last): (i64, i64), &start: &i64| (first.min(start), last.max(start));
    let (first, last) = starts.iter().fold((i64::MAX, i64::MIN), edges);
    if window.contains(first) && window.contains(last) {
        return (starts.len(), first);
    }
    let inside = starts.iter().filter(|&&start| window.contains(start));
    inside.fold((0, i64::MAX), |(count, first), &start| (count + 1, first.min(start)))
}

fn places(columns: &SpanColumns, vocabulary: &mut Vocabulary) -> [Vec<u32>; 5] {
    [Text::Name, Text::Service, Text::Attributes, Text::Resource, Text::DroppedKeys].map(|text| {
        columns.dictionary(text).iter().map(|value| vocabulary.place(text, value)).collect()
    })
}
