//! Holds each trace's spans until no more are likely to come.

use std::collections::VecDeque;

use gpublame_telemetry::{Span, TraceId};
use gpublame_trace::{Query, SpanRow, Vocabulary};
use rustc_hash::FxHashMap;

/// Past either limit, traces are let go early, the oldest first.
const MAX_SPANS: usize = 100_000;
const MAX_VOCABULARY_BYTES: usize = 16 << 20;
/// A trace that lacks its root, or that goes on after it, is waited for this many times as long.
const PATIENCE: i64 = 6;

struct Held {
    rows: Vec<SpanRow>,
    due: i64,
    is_whole: bool,
}

pub struct Pending {
    pub vocabulary: Vocabulary,
    traces: FxHashMap<TraceId, Held>,
    /// Each trace once, in the order of arrival.
    order: VecDeque<TraceId>,
    spans: usize,
    pub settle_ns: i64,
    /// How many traces were let go before their time.
    pub early: u64,
}

impl Pending {
    pub fn new(query: &Query, settle_ns: i64) -> Pending {
        Pending {
            vocabulary: Vocabulary::new(&query.mapping),
            traces: FxHashMap::default(),
            order: VecDeque::new(),
            spans: 0,
            settle_ns,
            early: 0,
        }
    }

    pub fn add(&mut self, span: &Span, clock: i64, query: &Query) {
        let held = self.traces.entry(span.trace_id).or_insert_with(|| {
            self.order.push_back(span.trace_id);
            Held { rows: Vec::new(), due: 0, is_whole: false }
        });
        held.is_whole |= match &query.end {
            gpublame_trace::End::Root => {
                span.parent.is_none() || query.roots.iter().any(|root| **root == *span.name)
            }
            gpublame_trace::End::Span(name) => **name == *span.name,
            gpublame_trace::End::LastSpan => false,
        };
        held.due = clock + self.settle_ns * if held.is_whole { 1 } else { PATIENCE };
        held.rows.push(span.with_texts(|kind, text| self.vocabulary.place(kind, text)));
        self.spans += 1;
    }

    pub fn is_full(&self) -> bool {
        self.spans > MAX_SPANS || self.vocabulary.bytes() > MAX_VOCABULARY_BYTES
    }

    /// Lets go of the traces that are due, and of as many more as make room. Says whether the
    /// vocabulary was emptied, after which its words mean something else.
    pub fn release(
        &mut self,
        clock: i64,
        query: &Query,
        mut take: impl FnMut(&[SpanRow], &Vocabulary),
    ) -> bool {
        let starts_anew = self.vocabulary.bytes() > MAX_VOCABULARY_BYTES;
        let room = if starts_anew {
            0
        } else if self.spans > MAX_SPANS {
            MAX_SPANS * 3 / 4
        } else {
            MAX_SPANS
        };
        self.order.retain(|id| {
            let is_due = self.traces.get(id).is_some_and(|held| held.due <= clock);
            let Some(held) =
                (is_due || self.spans > room).then(|| self.traces.remove(id)).flatten()
            else {
                return true;
            };
            self.spans -= held.rows.len();
            self.early += u64::from(!is_due);
            take(&held.rows, &self.vocabulary);
            false
        });
        if starts_anew {
            self.vocabulary = Vocabulary::new(&query.mapping);
        }
        starts_anew
    }
}
