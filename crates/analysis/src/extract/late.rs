//! Finds out whether an hour's verifications go on beyond its margins, as they do behind a long backlog.

use gpublame_attribution::traces::MARGIN_NS;
use gpublame_store::Snapshot;
use gpublame_telemetry::time::{HOUR, Window};
use gpublame_telemetry::{Kind, TraceId};
use gpublame_trace::Tree;
use rustc_hash::FxHashSet;

use crate::Result;

/// How far beyond an hour the rest of an incomplete verification is looked for. The margins already
/// touch both neighbouring hours, so a cached hour depends on no further file.
pub const FARTHEST_NS: i64 = HOUR;

/// The traces at which an hour's verifications break off.
#[derive(Default)]
pub struct LooseEnds {
    /// Each has a message that nobody has taken, or lacks the span that ends it.
    open: FxHashSet<TraceId>,
    /// Each begins with a span whose caller or sender has not been seen.
    headless: FxHashSet<TraceId>,
}

impl LooseEnds {
    pub fn add(&mut self, tree: &Tree) {
        let root = tree.root();
        let untaken = tree
            .branches
            .iter()
            .filter(|node| node.kind == Kind::Producer && node.children.is_empty());
        self.open.extend(untaken.map(|node| node.row.trace_id));
        self.open.extend((!tree.finished).then_some(root.row.trace_id));
        if root.row.parent.is_some() || root.kind == Kind::Consumer {
            self.headless.insert(root.row.trace_id);
        }
    }

    /// Whether the rest of some verification lies between the hour's margins and [`FARTHEST_NS`].
    pub fn go_on(mut self, snapshot: &Snapshot, hour: Window) -> Result<bool> {
        let (near, far) = (hour.widened(MARGIN_NS), hour.widened(FARTHEST_NS));
        let after = Window { since: near.until, until: far.until };
        if !self.open.is_empty() {
            let later = snapshot.relations(after)?;
            if self.open.iter().any(|&id| !later.followers(id).is_empty()) {
                return Ok(true);
            }
        }
        if !self.headless.is_empty() {
            let own = snapshot.relations(hour)?;
            let links = self.headless.iter().flat_map(|&id| own.leaders(id, |_| true));
            let senders = Vec::from_iter(links.map(|edge| edge.leader.trace_id));
            self.headless.extend(senders);
        }
        let before = Window { since: far.since, until: near.since };
        Ok(holds_any(snapshot, after, &self.open)? || holds_any(snapshot, before, &self.headless)?)
    }
}

fn holds_any(snapshot: &Snapshot, window: Window, traces: &FxHashSet<TraceId>) -> Result<bool> {
    let mut found = false;
    if !traces.is_empty() {
        snapshot.spans(window, Some(&|id| traces.contains(&id)), |heads, _| {
            let own = heads.trace_ids.runs().filter(|(id, _)| traces.contains(id));
            found |= own.flat_map(|(_, rows)| rows).any(|row| window.contains(heads.starts()[row]));
        })?;
    }
    Ok(found)
}
