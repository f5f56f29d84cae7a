mod crashes;
mod files;
mod logs;
mod readers;
mod suite;

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use gpublame_telemetry::time::{HOUR, Window};
use gpublame_telemetry::{Batch, Span, SpanId, TraceId};

use crate::{Compaction, FlushPolicy, Store, Table, Writer};

/// 2027-01-15T08:00:00Z.
const START: i64 = 500_000 * HOUR;
const AT_ONCE: Compaction = Compaction { expired_before: None, grace: Duration::ZERO };

/// A trace of one span for each number. Even ones lie in the hour of [`START`], odd ones in the next.
fn batch(numbers: Range<u64>) -> Batch {
    let span = |n: u64| Span {
        trace_id: TraceId(n.into()),
        span_id: SpanId(n),
        start_ns: START + n as i64 + n as i64 % 2 * HOUR,
        ..Default::default()
    };
    Batch { spans: numbers.map(span).collect(), samples: vec![] }
}

/// The stored spans' numbers, with repeats.
fn stored(store: &Store) -> Vec<u64> {
    let rows = store.snapshot().unwrap().rows(&[Table::Spans], Window::ALL).unwrap();
    let mut numbers: Vec<u64> = rows.spans.iter().map(|span| span.span_id.0).collect();
    numbers.sort();
    numbers
}

fn different(store: &Store) -> BTreeSet<u64> {
    stored(store).into_iter().collect()
}

fn start(store: &Store) -> Writer {
    Writer::start(
        store,
        FlushPolicy { interval: Duration::from_secs(3600), ..FlushPolicy::standard(store) },
        |_| {},
    )
    .unwrap()
}

/// An empty store that is deleted with the first of the two.
fn in_folder() -> (tempfile::TempDir, Store) {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path().join("store")).unwrap();
    (folder, store)
}
