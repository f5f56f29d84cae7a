//! Recognises spans that are sent again, as by an exporter that timed out, so that they count once.
//!
//! Single spans are remembered, since a Collector may batch them anew. Whole batches are remembered
//! too, which reaches further back in heavy traffic.

use std::hash::{BuildHasher, RandomState};

use gpublame_telemetry::Span;
use rustc_hash::FxHashSet;

/// At least so many of the newest are remembered, and at most twice as many. Each just fills its hash
/// table, and together they take 12 MiB at most.
const SPANS: usize = 450_000;
const BATCHES: usize = 110_000;

#[derive(Default)]
struct Recent {
    newer: FxHashSet<u64>,
    older: FxHashSet<u64>,
}

impl Recent {
    fn is_new(&mut self, hash: u64, room: usize) -> bool {
        if self.newer.len() == room {
            self.older = std::mem::take(&mut self.newer);
        }
        !self.older.contains(&hash) && self.newer.insert(hash)
    }
}

#[derive(Default)]
pub struct Repeats {
    hasher: RandomState,
    spans: Recent,
    batches: Recent,
}

impl Repeats {
    /// The spans of a batch that have not come before.
    pub fn new_among<'a>(&mut self, batch: &'a [Span]) -> Vec<&'a Span> {
        // Zipkin's clients and servers share an id, so the kind and the times are part of a span's identity.
        let identity = |span: &Span| (span.trace_id, span.kind as u8, span.order());
        let hashes = Vec::from_iter(batch.iter().map(|it| self.hasher.hash_one(identity(it))));
        if batch.is_empty() || !self.batches.is_new(self.hasher.hash_one(&hashes), BATCHES) {
            return vec![];
        }
        let pairs = batch.iter().zip(hashes);
        pairs.filter(|(_, hash)| self.spans.is_new(*hash, SPANS)).map(|(span, _)| span).collect()
    }
}
