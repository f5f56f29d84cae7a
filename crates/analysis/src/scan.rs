//! Stored spans, gathered trace by trace. A row group is decoded when its first trace is reached and
//! freed after its last, so it is mostly still in the processor's cache.

use std::collections::hash_map::Entry;
use std::ops::Range;

use gpublame_store::{PackedSpans, Snapshot};
use gpublame_telemetry::columns::{SpanColumns, SpanHeads};
use gpublame_telemetry::relations::Relations;
use gpublame_telemetry::time::Window;
use gpublame_telemetry::{Text, TraceId};
use gpublame_trace::requests::Untangler;
use gpublame_trace::{Interner, SpanRow, assemble};
use rustc_hash::FxHashMap;

use crate::Result;

struct Group {
    packed: Option<PackedSpans>,
    /// The decoded columns, with their [`symbols`].
    columns: Option<(SpanColumns, [Vec<u32>; 5])>,
    window: Window,
    runs_left: usize,
    /// The earliest start of the trace that begins last in it.
    last_start_ns: i64,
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
    interner: Interner,
    groups: Vec<Group>,
    places: FxHashMap<TraceId, u32>,
    /// Each trace's earliest start, and its id.
    traces: Vec<(i64, TraceId)>,
    runs: Vec<Run>,
    relations: Relations,
    /// Only the verification that this trace is part of is wanted.
    only: Option<TraceId>,
}

impl<'a> Spans<'a> {
    fn none(snapshot: &'a Snapshot, interner: Interner) -> Spans<'a> {
        let (groups, places, traces, runs, relations, only) = Default::default();
        Spans { snapshot, interner, groups, places, traces, runs, relations, only }
    }

    /// The spans that start in a window, trace by trace.
    pub fn read(snapshot: &'a Snapshot, interner: Interner, window: Window) -> Result<Spans<'a>> {
        let mut spans = Spans::none(snapshot, interner);
        snapshot.spans(window, None, |heads, packed| spans.add(&heads, packed, window, true))?;
        Ok(spans)
    }

    /// The verifications with a span in `window`, with their other spans in `reach`. Where links or
    /// keys join traces, all others in `reach` come too, because any trace there may be part of one.
    pub fn verifications(
        snapshot: &'a Snapshot,
        interner: Interner,
        window: Window,
        reach: Window,
    ) -> Result<Spans<'a>> {
        let relations = snapshot.relations(reach)?;
        if !relations.is_empty() {
            return Ok(Spans { relations, ..Spans::read(snapshot, interner, reach)? });
        }
        let mut spans = Spans::read(snapshot, interner, window)?;
        spans.complete(Window { since: reach.since, until: window.since })?;
        spans.complete(Window { since: window.until, until: reach.until })?;
        Ok(spans)
    }

    /// What a window holds of the verification that a trace is part of.
    pub fn one_verification(
        snapshot: &'a Snapshot,
        interner: Interner,
        window: Window,
        id: TraceId,
    ) -> Result<Spans<'a>> {
        let relations = snapshot.relations(window)?;
        if !relations.is_empty() {
            return Ok(Spans {
                relations,
                only: Some(id),
                ..Spans::read(snapshot, interner, window)?
            });
        }
        let mut spans = Spans::none(snapshot, interner);
        spans.places.insert(id, 0);
        spans.traces.push((i64::MAX, id));
        spans.complete(window)?;
        Ok(spans)
    }

    /// Adds what a window holds of the traces so far.
    fn complete(&mut self, window: Window) -> Result<()> {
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
        let (runs_before, starts, mut last_start_ns) = (self.runs.len(), heads.starts(), i64::MIN);
        for (id, rows) in heads.trace_ids.runs() {
            let (count, first) = count_and_first(&starts[rows.clone()], window);
            if count == 0 {
                continue;
            }
            let trace = match self.places.entry(id) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) if with_new_traces => {
                    self.traces.push((first, id));
                    *new.insert(self.traces.len() as u32 - 1)
                }
                Entry::Vacant(_) => continue,
            };
            let earliest = &mut self.traces[trace as usize].0;
            *earliest = first.min(*earliest);
            last_start_ns = last_start_ns.max(first);
            self.runs.push(Run {
                trace,
                group: self.groups.len() as u32,
                rows: rows.start as u32..rows.end as u32,
                is_cut: count < rows.len(),
            });
        }
        let runs_left = self.runs.len() - runs_before;
        self.groups.push(Group {
            packed: Some(packed),
            columns: None,
            window,
            runs_left,
            last_start_ns,
        });
    }

    pub fn trace_count(&self) -> usize {
        self.traces.len()
    }

    /// Whether links or keys join some of the traces.
    pub fn are_joined(&self) -> bool {
        !self.relations.is_empty()
    }

    /// Visits the rows of each request in the order of their earliest starts, and says of each whether it
    /// had to be untangled from others.
    pub fn for_each_request(self, mut visit: impl FnMut(&[SpanRow], bool, &Interner)) -> Interner {
        let mut untangler = Untangler::default();
        let interner = self.for_each(|rows, interner| {
            untangler.push(rows, interner, &mut |rows, shared| visit(rows, shared, interner));
        });
        untangler.finish(&interner, &mut |rows, shared| visit(rows, shared, &interner));
        interner
    }

    /// Visits the rows of each trace, or of each set of joined traces, in the order of their earliest starts.
    pub fn for_each(mut self, mut visit: impl FnMut(&[SpanRow], &Interner)) -> Interner {
        self.runs.sort_by_key(|run| self.traces[run.trace as usize]);
        if self.are_joined() {
            return self.for_each_joined(visit);
        }
        let mut rows = Vec::new();
        for runs in self.runs.chunk_by(|a, b| a.trace == b.trace) {
            rows.clear();
            for run in runs {
                let (group, id) =
                    (&mut self.groups[run.group as usize], self.traces[run.trace as usize].1);
                if let Some(packed) = group.packed.take() {
                    group.columns = decode(&packed, self.snapshot, &mut self.interner);
                }
                group.read(run, id, &mut rows);
                group.runs_left -= 1;
                group.columns.take_if(|_| group.runs_left == 0);
            }
            if !rows.is_empty() {
                visit(&rows, &self.interner);
            }
        }
        self.interner
    }

    /// A batch is read once for each verification in it, so a group is freed by the time of its spans.
    fn for_each_joined(self, mut visit: impl FnMut(&[SpanRow], &Interner)) -> Interner {
        let Spans { snapshot, mut interner, mut groups, places, traces, runs, relations, only } =
            self;
        let mut runs_of: Vec<&[Run]> = vec![&[]; traces.len()];
        let in_order = || runs.chunk_by(|a, b| a.trace == b.trace);
        in_order().for_each(|own| runs_of[own[0].trace as usize] = own);
        let is_known = |id| places.contains_key(&id);
        let (only, mut decoded) =
            (only.map(|id| relations.first(id, is_known)), Vec::<usize>::new());
        for (start_ns, first) in in_order().map(|own| traces[own[0].trace as usize]) {
            if only.unwrap_or_else(|| relations.first(first, is_known)) != first {
                continue;
            }
            let passed =
                Vec::from_iter(decoded.extract_if(.., |at| groups[*at].last_start_ns < start_ns));
            passed.into_iter().for_each(|at| groups[at].columns = None);
            let rows_of = |id| {
                let mut rows = Vec::new();
                for run in places.get(&id).map_or(&[][..], |&trace| runs_of[trace as usize]) {
                    let group = &mut groups[run.group as usize];
                    if let (None, Some(packed)) = (&group.columns, &group.packed) {
                        group.columns = decode(packed, snapshot, &mut interner);
                        group.packed.take_if(|_| group.columns.is_none());
                        decoded.push(run.group as usize);
                    }
                    group.read(run, id, &mut rows);
                }
                rows
            };
            let rows = assemble(first, &relations, is_known, rows_of).rows(&interner);
            if !rows.is_empty() {
                visit(&rows, &interner);
            }
        }
        interner
    }
}

impl Group {
    /// Adds a run's rows, unless the group turned out to be damaged.
    #[inline]
    fn read(&self, run: &Run, id: TraceId, rows: &mut Vec<SpanRow>) {
        let Some((columns, places)) = &self.columns else { return };
        let places = places.each_ref().map(Vec::as_slice);
        let (own, first) = (run.rows.start as usize..run.rows.end as usize, rows.len());
        columns.append(own, id, |text, key| places[text as usize][key], rows);
        if run.is_cut {
            rows.extract_if(first.., |row| !self.window.contains(row.start_ns)).for_each(drop);
        }
    }
}

/// How many starts lie in a window, and the earliest of those.
fn count_and_first(starts: &[i64], window: Window) -> (usize, i64) {
    if let [first, .., last] = *starts
        && starts.is_sorted()
        && window.contains(first)
        && window.contains(last)
    {
        return (starts.len(), first);
    }
    let inside = starts.iter().filter(|&&start| window.contains(start));
    inside.fold((0, i64::MAX), |(count, first), &start| (count + 1, first.min(start)))
}

fn decode(
    packed: &PackedSpans,
    snapshot: &Snapshot,
    interner: &mut Interner,
) -> Option<(SpanColumns, [Vec<u32>; 5])> {
    let columns = snapshot.decode(packed)?;
    let places = symbols(&columns, interner);
    Some((columns, places))
}

/// For each [`Text`], the interner's symbol for each value in its dictionary.
pub fn symbols(columns: &SpanColumns, interner: &mut Interner) -> [Vec<u32>; 5] {
    [Text::Name, Text::Service, Text::Attributes, Text::Resource, Text::DroppedKeys].map(|text| {
        columns.dictionary(text).iter().map(|value| interner.place(text, value)).collect()
    })
}
