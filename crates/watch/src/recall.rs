//! Primes a new watch from the store, so that it counts like a query from its first trace on.

use gpublame_store::{Result, Snapshot, Table};
use gpublame_telemetry::Span;
use gpublame_telemetry::time::{HOUR, MINUTE, SECOND, Window, plausible};
use gpublame_trace::{Interner, Tree};

use crate::Watch;
use crate::pending::{Completion, Pending, TraceSink};
use crate::root_chooser::RootChooser;

/// The newest spans are read for this long a time, or for less if they take more than `BYTES` in the store.
const LONGEST_NS: i64 = 10 * MINUTE;
const BYTES: u64 = 1 << 20;
const MAX_SPANS: usize = 50_000;
/// In a long outage no recent trace has a model call. These are the hours with spans that are then
/// tried, counted back from the newest.
const HOURS_BACK: [usize; 9] = [0, 1, 2, 4, 8, 16, 32, 64, 128];

/// Bounded samples of a store's spans from before a time, the newest first. Learn from them until
/// [`Watch::knows_calls`].
pub fn spans_to_learn_from(
    snapshot: &Snapshot,
    until: i64,
) -> impl Iterator<Item = Result<Vec<Span>>> {
    let hours = snapshot.hours(Table::Spans).rev().map(Window::hour);
    let hours = Vec::from_iter(hours.filter(|hour| hour.since < until && plausible(hour.since)));
    let earlier = HOURS_BACK.into_iter().filter_map(move |back| hours.get(back).copied());
    let first_of = move |hour: Window| {
        let since = starts(snapshot, hour)?.since;
        sample(snapshot, Window { since, until: since + length_ns(snapshot, hour) })
    };
    std::iter::once_with(move || spans_before(snapshot, until)).chain(earlier.map(first_of))
}

/// From the first start in a window to the last. It is the window itself if that has no span.
fn starts(snapshot: &Snapshot, window: Window) -> Result<Window> {
    let mut found: Option<Window> = None;
    snapshot.span_columns(window, &[], |columns| {
        for &start in columns.starts().iter().filter(|&&start| window.contains(start)) {
            let Window { since, until } = found.unwrap_or(Window { since: start, until: start });
            found = Some(Window { since: since.min(start), until: until.max(start + 1) });
        }
    })?;
    Ok(found.unwrap_or(window))
}

fn length_ns(snapshot: &Snapshot, hour: Window) -> i64 {
    let bytes = snapshot.bytes(Table::Spans, hour).max(1);
    (HOUR as f64 * BYTES as f64 / bytes as f64).clamp(SECOND as f64, LONGEST_NS as f64) as i64
}

fn spans_before(snapshot: &Snapshot, until: i64) -> Result<Vec<Span>> {
    let mut hours = snapshot.hours(Table::Spans).map(Window::hour);
    let Some(hour) = hours.rfind(|hour| hour.since < until && plausible(hour.since)) else {
        return Ok(vec![]);
    };
    let until = starts(snapshot, Window { until: until.min(hour.until), ..hour })?.until;
    let length_ns = length_ns(snapshot, Window { since: until - HOUR, until });
    sample(snapshot, Window { since: until - length_ns, until })
}

fn sample(snapshot: &Snapshot, window: Window) -> Result<Vec<Span>> {
    let mut spans = Vec::new();
    snapshot.spans(window, None, |heads, packed| {
        if let Some(columns) = (spans.len() < MAX_SPANS).then(|| snapshot.decode(&packed)).flatten()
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
    /// Whether it has learnt what a verification is: a root with model calls, or one that the query names.
    pub fn knows_calls(&self) -> bool {
        self.traffic.root_chooser.has_calls() || !self.query.roots.is_empty()
    }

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
