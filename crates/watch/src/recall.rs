//! Primes a new watch from the store, so that it counts like a query from its first trace on.

use gpublame_store::{Result, Snapshot, Table};
use gpublame_telemetry::Span;
use gpublame_telemetry::time::{HOUR, MINUTE, SECOND, Time, Window};
use gpublame_trace::{Interner, Tree};

use crate::Watch;
use crate::pending::{Completion, Pending, TraceSink};
use crate::root_chooser::RootChooser;

/// The newest spans are read for this long a time, or for less if they take more than `BYTES` in the store.
const LONGEST_NS: i64 = 10 * MINUTE;
const BYTES: u64 = 1 << 20;
const MAX_SPANS: usize = 50_000;

/// A bounded sample of a store's newest spans, for [`Watch::learn`].
pub fn recent_spans(snapshot: &Snapshot) -> Result<Vec<Span>> {
    let Some(until) = snapshot.range(Table::Spans).map(|data| data.until.min(Time::now().0)) else {
        return Ok(vec![]);
    };
    let bytes = snapshot.bytes(Table::Spans, Window { since: until - HOUR, until });
    let length_ns =
        (HOUR as f64 * BYTES as f64 / bytes.max(1) as f64).clamp(SECOND as f64, LONGEST_NS as f64);
    let (window, mut spans) = (Window { since: until - length_ns as i64, until }, Vec::new());
    snapshot.spans(window, None, |heads, packed| {
        if let Some(columns) = (spans.len() < MAX_SPANS).then(|| snapshot.unpack(packed)).flatten()
        {
            let own = columns.spans(&heads.trace_ids).filter(|span| window.contains(span.start_ns));
            spans.extend(own.take(MAX_SPANS - spans.len()));
        }
    })?;
    Ok(spans)
}

struct Learner<'a>(&'a mut RootChooser);

impl TraceSink for Learner<'_> {
    fn expects_calls(&self) -> bool {
        true
    }

    fn preview(&mut self, _: &Tree, _: &Interner) {}

    fn take(&mut self, tree: &Tree, interner: &Interner, _: Completion) {
        self.0.learn(tree, interner);
    }
}

impl Watch {
    /// Learns from earlier spans which roots are verifications and which parts they have. It counts nothing.
    pub fn learn(&mut self, spans: &[Span]) {
        let mut earlier = Pending::new(&self.query, self.key.as_deref(), self.pending.settle_ns);
        earlier.swap_learning(&mut self.pending);
        // A full interner would be emptied, which would invalidate the symbols of the pending traces.
        for span in spans {
            if !earlier.is_nearly_full() {
                earlier.add(span, 0, &self.query);
            }
        }
        earlier.release(i64::MAX, &self.query, &mut Learner(&mut self.traffic.root_chooser));
        earlier.swap_learning(&mut self.pending);
    }
}
