//! Puts the traces of one verification together, so that their spans form one tree.
//!
//! A span that links to another trace becomes the child of the span that it links to. The requests
//! of a session become the children of a root that stands for the session.

use std::cmp::Reverse;

use gpublame_telemetry::relations::{MAX_TRACES, Relations};
use gpublame_telemetry::{Kind, SpanId, TraceId};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Interner, SpanRow};

/// The id of the root that stands for a session.
pub(crate) const SESSION: SpanId = SpanId(u64::MAX);

/// The spans of the verification that begins with the trace `first`, as [`Relations::first`] gives it.
/// `rows_of` gives a trace's spans, and `is_known` says whether a trace has any.
pub fn assemble(
    first: TraceId,
    relations: &Relations,
    is_known: impl Fn(TraceId) -> bool,
    rows_of: impl FnMut(TraceId) -> Vec<SpanRow>,
) -> Assembly {
    let mut builder =
        Builder { relations, rows_of, rows: vec![], ids: FxHashSet::default(), added: vec![] };
    let session = relations.session(first, &is_known);
    let requests = if session.is_empty() { &[first][..] } else { &session };
    let tops = Vec::from_iter(
        requests.iter().filter_map(|&request| builder.add_request(request, &is_known)),
    );
    Assembly { rows: builder.rows, tops: if session.is_empty() { vec![] } else { tops }, first }
}

/// The spans of one verification. [`Assembly::rows`] puts them under one root.
#[derive(Debug)]
pub struct Assembly {
    rows: Vec<SpanRow>,
    /// In a session, the index of each request's top span, and whether the request is alone in its process.
    tops: Vec<(usize, bool)>,
    first: TraceId,
}

struct Builder<'a, F> {
    relations: &'a Relations,
    rows_of: F,
    rows: Vec<SpanRow>,
    ids: FxHashSet<SpanId>,
    /// Each span that has been added for its link.
    added: Vec<(TraceId, SpanId)>,
}

/// Spans of one trace that were added together.
struct Piece {
    trace: TraceId,
    /// Its span ids were xored with this salt, which is 0 unless they collided with earlier ones.
    salt: u64,
    /// The ids of the trace's other spans, whose followers are not this verification's.
    others: FxHashSet<SpanId>,
}

/// The ids of some spans and of all beneath them.
fn subtrees(rows: &[SpanRow], tops: impl Iterator<Item = SpanId>) -> FxHashSet<SpanId> {
    let (mut pending, mut found) = (Vec::from_iter(tops), FxHashSet::default());
    let mut children = FxHashMap::<_, Vec<SpanId>>::default();
    if !pending.is_empty() {
        rows.iter().for_each(|row| children.entry(row.parent).or_default().push(row.span_id));
    }
    while let Some(id) = pending.pop() {
        if found.insert(id) {
            pending.extend(children.get(&Some(id)).into_iter().flatten());
        }
    }
    found
}

impl<F: FnMut(TraceId) -> Vec<SpanRow>> Builder<'_, F> {
    /// Adds a trace with all that follow it, and gives its entry in [`Assembly::tops`].
    fn add_request(
        &mut self,
        trace: TraceId,
        is_known: impl Fn(TraceId) -> bool,
    ) -> Option<(usize, bool)> {
        let mut rows = (self.rows_of)(trace);
        let mut linking =
            self.relations.leaders(trace, is_known).map(|edge| edge.follower.span_id).peekable();
        let by_id: FxHashMap<SpanId, &SpanRow> = match linking.peek() {
            Some(_) => rows.iter().map(|row| (row.span_id, row)).collect(),
            None => FxHashMap::default(),
        };
        // A consumer beneath its own process's poll of the broker belongs only to the trace that it links to.
        let is_beneath_a_poll = |id: &SpanId| {
            let pair = by_id.get(id).and_then(|row| Some((row, by_id.get(&row.parent?)?)));
            pair.is_some_and(|(row, parent)| {
                parent.resource == row.resource && parent.kind != Kind::Producer
            })
        };
        let others = subtrees(&rows, linking.filter(is_beneath_a_poll));
        rows.retain(|row| !others.contains(&row.span_id));
        let rank = |(_, row): &(usize, &SpanRow)| {
            (row.parent.is_none(), row.duration_ns, Reverse(row.span_id))
        };
        let (top, top_row) = rows.iter().enumerate().max_by_key(rank)?;
        let (top, is_alone) =
            (self.rows.len() + top, rows.iter().all(|row| row.resource == top_row.resource));

        let mut pending = vec![self.add(trace, rows, others)];
        while let Some(piece) = pending.pop() {
            for edge in self.relations.followers(piece.trace) {
                let follower = (edge.follower.trace_id, edge.follower.span_id);
                // Where a poll and the work beneath it both link to a message, the work is its consumer.
                let has_work_beneath = edge.is_root
                    && self
                        .relations
                        .followers(piece.trace)
                        .iter()
                        .take(MAX_TRACES)
                        .any(|other| !other.is_root && other.follower.trace_id == follower.0);
                let is_new =
                    follower.0 != trace && !has_work_beneath && !self.added.contains(&follower);
                if is_new
                    && !piece.others.contains(&edge.leader.span_id)
                    && self.added.len() < MAX_TRACES
                {
                    self.added.push(follower);
                    let mut rows = (self.rows_of)(follower.0);
                    // A lone client span only fetched the message from its broker.
                    if rows.iter().all(|row| row.kind == Kind::Client) {
                        continue;
                    }
                    let own = (!edge.is_root).then(|| subtrees(&rows, [follower.1].into_iter()));
                    let others = rows.extract_if(.., |row| {
                        own.as_ref().is_some_and(|own| !own.contains(&row.span_id))
                    });
                    let (others, start) =
                        (others.map(|row| row.span_id).collect(), self.rows.len());
                    let added = self.add(follower.0, rows, others);
                    for row in self.rows[start..]
                        .iter_mut()
                        .filter(|row| row.span_id.0 == follower.1.0 ^ added.salt)
                    {
                        row.parent = Some(SpanId(edge.leader.span_id.0 ^ piece.salt));
                        // A link does not imply that anybody waited, so the span is treated as a consumer.
                        row.kind = Kind::Consumer;
                    }
                    pending.push(added);
                }
            }
        }
        Some((top, is_alone && self.added.is_empty()))
    }

    fn add(&mut self, trace: TraceId, rows: Vec<SpanRow>, others: FxHashSet<SpanId>) -> Piece {
        // A span's id need only be unique within its trace.
        let is_taken = rows.iter().any(|row| self.ids.contains(&row.span_id));
        let salt =
            if is_taken { (self.rows.len() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) } else { 0 };
        for mut row in rows {
            row.span_id.0 ^= salt;
            row.parent = row.parent.map(|parent| SpanId(parent.0 ^ salt));
            self.ids.insert(row.span_id);
            self.rows.push(row);
        }
        Piece { trace, salt, others }
    }
}

impl Assembly {
    /// The verification's spans. In a session, a read-only request to a single process is a poll, and is left out.
    pub fn rows(self, interner: &Interner) -> Vec<SpanRow> {
        let Assembly { mut rows, tops, first } = self;
        let is_poll = |&(top, is_alone): &(usize, bool)| {
            is_alone && interner.hints(rows[top].name).only_reads
        };
        let (polls, requests): (Vec<_>, Vec<_>) = tops.into_iter().partition(is_poll);
        let requests = Vec::from_iter(requests.into_iter().map(|(top, _)| rows[top].clone()));
        let (Some(earliest), Some(latest)) = (requests.first(), requests.last()) else {
            rows.retain(|row| polls.is_empty() || row.trace_id == first);
            return rows;
        };
        let polls = Vec::from_iter(polls.into_iter().map(|(top, _)| rows[top].trace_id));
        rows.retain(|row| !polls.contains(&row.trace_id));
        let consumers = rows.iter().filter(|row| row.kind == Kind::Consumer);
        let mut taken: FxHashSet<SpanId> = consumers.filter_map(|row| row.parent).collect();
        for request in &requests {
            // A consumer joined only by the key goes under the latest producer that has no consumer yet.
            let is_free = |row: &&SpanRow| {
                row.kind == Kind::Producer
                    && (request.kind == Kind::Consumer && row.start_ns <= request.start_ns)
                    && interner.shape(row).task == interner.shape(request).task
                    && !taken.contains(&row.span_id)
            };
            let parent = rows
                .iter()
                .filter(is_free)
                .max_by_key(|row| row.start_ns)
                .map_or(SESSION, |row| row.span_id);
            taken.insert(parent);
            rows.iter_mut()
                .filter(|row| row.span_id == request.span_id)
                .for_each(|row| row.parent = Some(parent));
        }
        let timed = requests.iter().filter(|row| !row.odd);
        let start_ns = timed.clone().map(|row| row.start_ns).min().unwrap_or(earliest.start_ns);
        let end_ns =
            timed.clone().map(|row| row.start_ns + row.duration_ns).max().unwrap_or(start_ns);
        rows.push(SpanRow {
            trace_id: first,
            span_id: SESSION,
            kind: Kind::Internal,
            start_ns,
            duration_ns: end_ns - start_ns,
            odd: timed.count() == 0,
            error: latest.error,
            marks: None,
            ..earliest.clone()
        });
        rows
    }
}
