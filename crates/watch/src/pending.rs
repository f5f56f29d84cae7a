//! Holds the spans of each verification until no more are likely to come.

use std::borrow::Cow;
use std::collections::VecDeque;

use gpublame_telemetry::correlation::Correlation;
use gpublame_telemetry::relations::{LONGEST_PAUSE_NS, Relations};
use gpublame_telemetry::{Kind, Span, Text, TraceId};
use gpublame_trace::{
    End, Interner, Progress, Query, SpanRow, Tree, UsualParts, assemble, requests,
};
use rustc_hash::{FxHashMap, FxHashSet};

/// Past either limit, traces are evicted early, the oldest first.
const MAX_SPANS: usize = 100_000;
const MAX_INTERNER_BYTES: usize = 16 << 20;
/// A trace that lacks its root, or that goes on after it, is waited for this many times as long.
pub const PATIENCE: i64 = 6;

#[derive(Default)]
struct PendingTrace {
    rows: Vec<SpanRow>,
    /// When its last span came, and when it is next reviewed.
    last_seen: i64,
    due: i64,
    is_whole: bool,
    /// The parts of its verification that [`UsualParts`] has already counted.
    learnt: Progress,
    is_overdue: bool,
    /// Some of its spans have been counted in a verification that it links to.
    is_lent: bool,
}

/// Whether a verification is complete when it is passed to the sink.
#[derive(Debug, Clone, Copy)]
pub enum Completion {
    /// It has missed the budget and is still waited for. It is passed to the sink again later.
    Overdue,
    Done {
        lacks_a_part: bool,
        was_overdue: bool,
    },
}

/// Receives the traces that [`Pending`] releases, whether or not they are verifications.
pub trait TraceSink {
    /// Whether some root is known to have model calls beneath it.
    fn expects_calls(&self) -> bool;
    /// Sees a pending trace ahead of its release, as long as no root is known to have model calls.
    fn preview(&mut self, tree: &Tree, interner: &Interner);
    fn take(&mut self, tree: &Tree, interner: &Interner, completion: Completion);
}

#[derive(Default)]
pub struct Pending {
    pub interner: Interner,
    usual: UsualParts,
    /// When the first verification of several parts was reviewed. Learning the usual parts takes a while.
    learning_since: Option<i64>,
    next_preview: i64,
    relations: Relations,
    traces: FxHashMap<TraceId, PendingTrace>,
    /// The ids of the pending traces, in the order of arrival.
    order: VecDeque<TraceId>,
    /// One span of each process seen since the map was last drained.
    pub processes: FxHashMap<u32, SpanRow>,
    spans: usize,
    pub settle_ns: i64,
    /// How many traces were evicted early, for lack of room.
    pub early: u64,
}

impl Pending {
    pub fn new(query: &Query, key: Option<&str>, settle_ns: i64) -> Pending {
        let (interner, relations) = (Interner::new(&query.mapping), Relations::new(key));
        Pending { interner, relations, settle_ns, next_preview: i64::MIN, ..Pending::default() }
    }

    /// Swaps the learnt usual parts, and the interner that their symbols belong to, with another.
    pub fn swap_learning(&mut self, other: &mut Pending) {
        std::mem::swap(&mut self.interner, &mut other.interner);
        std::mem::swap(&mut self.usual, &mut other.usual);
    }

    pub fn add(&mut self, span: &Span, clock: i64, query: &Query) {
        let held = self.traces.entry(span.trace_id).or_insert_with(|| {
            self.order.push_back(span.trace_id);
            PendingTrace::default()
        });
        held.is_whole |= match &query.end {
            end if !end.is_past_the_root() => {
                span.parent.is_none() || query.roots.iter().any(|root| **root == *span.name)
            }
            End::Span(name) => **name == *span.name,
            _ => false,
        };
        (held.last_seen, held.due) =
            (clock, clock + self.settle_ns * if held.is_whole { 1 } else { PATIENCE });
        let (shared, correlation) = Correlation::split(&span.attributes);
        if !correlation.is_empty() {
            self.relations.add(span, correlation);
        }
        let row = span.with_texts(|kind, text| {
            self.interner.place(kind, if kind == Text::Attributes { &shared } else { text })
        });
        self.interner.note_stated_model(&row);
        self.processes.entry(row.resource).or_insert_with(|| row.clone());
        held.rows.push(row);
        self.spans += 1;
    }

    pub fn is_full(&self) -> bool {
        self.spans > MAX_SPANS || self.interner.bytes() > MAX_INTERNER_BYTES
    }

    pub fn is_nearly_full(&self) -> bool {
        self.interner.bytes() > MAX_INTERNER_BYTES / 2
    }

    /// Releases the traces that are due, and evicts more if room is short. Says whether the interner
    /// was emptied, which invalidates every earlier symbol.
    pub fn release(&mut self, clock: i64, query: &Query, sink: &mut impl TraceSink) -> bool {
        let starts_anew = self.interner.bytes() > MAX_INTERNER_BYTES;
        let room = if starts_anew {
            0
        } else if self.spans > MAX_SPANS {
            MAX_SPANS * 3 / 4
        } else {
            MAX_SPANS
        };
        let mut order = std::mem::take(&mut self.order);
        // A poll is due before the request that it asks about, whose work goes on. So now and then
        // the traces that are not due are shown too.
        let shows_all = clock >= self.next_preview;
        if shows_all {
            self.next_preview = clock.saturating_add(self.settle_ns / 2);
        }
        for &id in &order {
            if sink.expects_calls() {
                break;
            }
            if (shows_all || self.traces[&id].due <= clock) && self.first(id) == id {
                let rows = self.rows_of(id);
                if !rows.is_empty() && requests::split(&rows, &self.interner).is_none() {
                    sink.preview(&Tree::grow(&rows, &self.interner, &query.end), &self.interner);
                }
            }
        }
        for &id in &order {
            let Some(held) = self.traces.get(&id) else { continue };
            let (is_due, must_go) = (
                held.due <= clock,
                self.spans > room || clock.saturating_sub(held.last_seen) > LONGEST_PAUSE_NS,
            );
            self.early += u64::from(must_go && !is_due);
            if (must_go || is_due || shows_all)
                && self.release_requests(id, clock, must_go, query, sink)
            {
                continue;
            }
            if must_go {
                self.review(self.first(id), clock, true, query, sink);
            } else if is_due
                && self.first(id) == id
                && self.relations.leaders(id, |id| self.traces.contains_key(&id)).next().is_none()
            {
                self.review(id, clock, false, query, sink);
            }
        }
        order.retain(|id| self.traces.contains_key(id));
        self.order = order;
        if starts_anew {
            std::mem::take(&mut self.order).into_iter().for_each(|id| self.remove(id));
            (self.interner, self.usual, self.learning_since) =
                (Interner::new(&query.mapping), UsualParts::default(), None);
            self.processes.clear();
        }
        starts_anew
    }

    /// A trace that holds several requests may never fall idle, so each leaves it once it has settled.
    /// Says whether the trace is such a one.
    fn release_requests(
        &mut self,
        id: TraceId,
        clock: i64,
        must_go: bool,
        query: &Query,
        sink: &mut impl TraceSink,
    ) -> bool {
        let Some(held) = self.traces.get_mut(&id) else { return false };
        let Some(requests) = requests::split(&held.rows, &self.interner) else { return false };
        let is_idle = clock.saturating_sub(held.last_seen) >= self.settle_ns;
        let mut counted = FxHashSet::default();
        let grow = |rows| Tree::grow(rows, &self.interner, &query.end);
        let trees = Vec::from_iter(requests.iter().map(|request| grow(&request.rows)));
        for tree in &trees {
            self.usual.learn(&Progress::of(tree));
            sink.preview(tree, &self.interner);
        }
        for (request, tree) in requests.iter().zip(&trees) {
            let (root, progress) = (tree.root(), Progress::of(tree));
            let lacks_a_part = self.usual.lacks(&progress) || progress.is_stalled();
            let lacks_its_top = root.row.parent.is_some() && root.kind != Kind::Server;
            let has_settled = is_idle || root.end_ns.saturating_add(self.settle_ns) <= clock;
            if must_go || (has_settled && !lacks_a_part && !lacks_its_top) {
                let done = Completion::Done { lacks_a_part, was_overdue: false };
                sink.take(tree, &self.interner, done);
                counted.extend(request.rows.iter().map(|row| row.span_id));
            }
        }
        // The others stay as they came, since only that shows where each request begins.
        self.spans -= held.rows.extract_if(.., |row| counted.contains(&row.span_id)).count();
        held.due = held.due.max(clock.saturating_add(self.settle_ns));
        if held.rows.is_empty() {
            self.remove(id);
        }
        true
    }

    fn first(&self, id: TraceId) -> TraceId {
        if self.relations.is_empty() {
            id
        } else {
            self.relations.first(id, |id| self.traces.contains_key(&id))
        }
    }

    fn rows_of(&self, first: TraceId) -> Cow<'_, [SpanRow]> {
        let own = |id| self.traces.get(&id).map_or(&[][..], |held| &held.rows);
        if self.relations.is_empty() {
            return own(first).into();
        }
        assemble(first, &self.relations, |id| self.traces.contains_key(&id), |id| own(id).to_vec())
            .rows(&self.interner)
            .into()
    }

    /// Passes the verification that begins with a trace to the sink, unless more of it may come.
    fn review(
        &mut self,
        first: TraceId,
        clock: i64,
        must_go: bool,
        query: &Query,
        sink: &mut impl TraceSink,
    ) {
        let members = self.relations.verification(first, |id| self.traces.contains_key(&id));
        let last_seen = members
            .iter()
            .filter_map(|id| self.traces.get(id))
            .map(|held| held.last_seen)
            .max()
            .unwrap_or(clock);
        let (idle_ns, patience_ns) = (clock.saturating_sub(last_seen), PATIENCE * self.settle_ns);
        if !must_go && idle_ns < self.settle_ns {
            return;
        }
        let mut usual = std::mem::take(&mut self.usual);
        let (rows, held) = (self.rows_of(first), &self.traces[&first]);
        let (mut waits, mut is_overdue, mut progress) =
            (false, held.is_overdue, Progress::default());
        // A batch whose messages were all counted in their verifications is only a poll of the broker.
        if !rows.is_empty()
            && (!held.is_lent
                || rows.iter().any(|row| row.parent.is_none() && row.kind == Kind::Server))
        {
            let tree = Tree::grow(&rows, &self.interner, &query.end);
            progress = Progress::of(&tree);
            usual.learn_since(&progress, &held.learnt);
            let is_stalled = progress.is_stalled() && !tree.root().holds_call;
            let lacks_a_part = usual.lacks(&progress) || (is_stalled && sink.expects_calls());
            let is_learning = !progress.is_plain()
                && clock.saturating_sub(self.learning_since.unwrap_or(clock)) < patience_ns;
            let may_go_on =
                lacks_a_part || usual.may_go_on(&progress) || (tree.is_session() && !tree.finished);
            waits = !must_go
                && (is_learning
                    || if idle_ns < patience_ns {
                        may_go_on || is_stalled
                    } else {
                        may_go_on && !tree.failed
                    });
            // Time in a queue counts against the budget. A pause in a session is the person's, and does not.
            let queued_ns =
                if progress.has_unanswered() && idle_ns >= patience_ns { idle_ns } else { 0 };
            let is_late = query.is_breach(tree.root().duration_ns().saturating_add(queued_ns));
            if !waits {
                sink.take(
                    &tree,
                    &self.interner,
                    Completion::Done { lacks_a_part, was_overdue: is_overdue },
                );
            } else if !is_overdue
                && lacks_a_part
                && is_late
                && query.weight(tree.root().row.weight) == 1.0
            {
                sink.take(&tree, &self.interner, Completion::Overdue);
                is_overdue = true;
            }
        }
        self.usual = usual;
        self.learning_since = self.learning_since.or((!progress.is_plain()).then_some(clock));
        match self.traces.get_mut(&first).filter(|_| waits) {
            Some(held) => {
                (held.learnt, held.is_overdue, held.due) =
                    (progress, is_overdue, clock.saturating_add(self.settle_ns))
            }
            None => self.evict(first, &members),
        }
    }

    /// Removes a verification's traces, except a batch that other verifications still need.
    fn evict(&mut self, first: TraceId, members: &[TraceId]) {
        let is_known = |id| self.traces.contains_key(&id);
        let stays = |&id: &TraceId| {
            let mut leaders = self.relations.leaders(id, is_known);
            id != first
                && leaders.any(|edge| !edge.is_root || !members.contains(&edge.leader.trace_id))
        };
        let (staying, going): (Vec<TraceId>, Vec<TraceId>) =
            members.iter().copied().partition(stays);
        for id in staying {
            self.traces.entry(id).and_modify(|held| held.is_lent = true);
        }
        going.into_iter().for_each(|id| self.remove(id));
    }

    fn remove(&mut self, id: TraceId) {
        self.spans -= self.traces.remove(&id).map_or(0, |held| held.rows.len());
        self.relations.remove(id);
    }
}
