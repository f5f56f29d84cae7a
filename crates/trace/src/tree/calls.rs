//! Where each model call ran, and how it divides into waiting, host work and GPU work.

use gpublame_telemetry::conventions::{Attribute, Phase};
use gpublame_telemetry::{Kind, PhaseEvent};
use serde::{Deserialize, Serialize};

use super::{SpanNode, Tree};
use crate::interner::AttributeValues;
use crate::{Interner, ReplicaKey};
use gpublame_telemetry::stats::IntervalSet;

/// A call with more siblings before it is not taken for its caller's first, which bounds the search.
const MAX_EARLIER_SIBLINGS: usize = 64;

/// What the spans say of a call's phases. Times are nanoseconds from the call's start.
#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Phases {
    /// The time in a queue.
    pub wait_ns: Option<i64>,
    /// When GPU work began and ended, and how much of that time it took.
    pub gpu: Option<(i64, i64, i64)>,
}

/// What a trace says of one of its calls.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct CallFacts {
    pub site: ReplicaKey,
    pub phases: Phases,
    /// The time that passed before its process took it up and that no span shows: the gap of the
    /// hop, the time in a broker, or in the queue of the model that called it. It is a wait if the replica turns out to have been busy.
    pub gap_ns: i64,
    pub batch: Option<u32>,
    pub error: bool,
}

/// The indexes of the spans that describe a call. They are the same in all traces of one shape.
#[derive(Debug)]
pub struct CallSpans {
    /// The call, its descendants in the same process, and then its ancestors there.
    all: Vec<usize>,
    /// These three are among the call and its descendants, and have valid timestamps.
    with_events: Vec<usize>,
    queue: Vec<usize>,
    inference: Vec<usize>,
    /// The client spans within it that wait for another service, such as a database or a hosted model.
    callees: Vec<usize>,
    /// The outermost span of its process.
    top: usize,
    /// The `compute` span of a model that has a queue of its own and calls this one before any other.
    outer_compute: Option<usize>,
}

/// The first start and the last end of some intervals, and the time that they cover.
fn covered(times: impl Iterator<Item = (i64, i64)> + Clone) -> Option<(i64, i64, i64)> {
    let (from, to) = times.clone().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))?;
    Some((from, to, times.collect::<IntervalSet>().within(from, to)))
}

impl Tree<'_> {
    /// Reads the call whose span has the index `at`.
    pub fn call(&self, at: usize, interner: &Interner) -> CallFacts {
        let spans = &self.call_spans(at, interner);
        let (site, batch) = self.call_site(spans, interner);
        let (phases, gap_ns) = (self.phases(spans), self.gap_before(spans));
        CallFacts { site, phases, gap_ns, batch, error: self.call_failed(spans, interner) }
    }

    /// Finds the spans of the call at the index `at`. The result holds for every tree of this shape.
    pub fn call_spans(&self, at: usize, interner: &Interner) -> CallSpans {
        let mut all = self.within_call(at);
        let timed = Vec::from_iter(all.iter().copied().filter(|&at| !self.branches[at].row.odd));
        let [queue, inference] = [Phase::Queue, Phase::Inference].map(|phase| {
            let is_named = |&at: &usize| interner.phase(self.branches[at].row) == Some(phase);
            timed.iter().copied().skip(1).filter(is_named).collect()
        });
        let is_callee = |&span: &usize| {
            let node = &self.branches[span];
            span != at && node.kind == Kind::Client && interner.is_a_request(node.row)
        };
        let callees = timed.iter().copied().filter(is_callee).collect();
        all.extend(self.lineage(at).skip(1));
        let is_first = |&(span, above): &(usize, usize)| {
            let mut children = self.branches[above].children.iter().take(MAX_EARLIER_SIBLINGS);
            children.find(|&&child| self.branches[child].holds_call) == Some(&span)
        };
        let steps = self.lineage(at).zip(self.lineage(at).skip(1));
        let outer_compute = steps.take_while(is_first).map(|(_, above)| above).find(|&span| {
            self.branches[span].row.mark(PhaseEvent::ComputeStart as usize).is_some()
        });
        CallSpans {
            all,
            with_events: timed
                .into_iter()
                .filter(|&at| self.branches[at].row.marks.is_some())
                .collect(),
            queue,
            inference,
            callees,
            top: self.branches[at].process_top,
            outer_compute,
        }
    }

    /// Where a call ran, and the size of its batch.
    pub fn call_site(&self, spans: &CallSpans, interner: &Interner) -> (ReplicaKey, Option<u32>) {
        let at = spans.all[0];
        let (node, values) = (&self.branches[at], self.values(at, &spans.all, interner));
        let site = ReplicaKey {
            model: node.model,
            version: values[Attribute::Version as usize],
            entry: Some(node.row.name),
            ..self.site_by(at, &values, interner)
        };
        let batch = values[Attribute::BatchSize as usize].and_then(|size| interner.number(size));
        (site, batch.filter(|&size| size > 0))
    }

    /// Whether one of a call's spans ended in an error. The root's counts only if it is the call.
    #[inline]
    pub fn call_failed(&self, spans: &CallSpans, interner: &Interner) -> bool {
        let at = spans.all[0];
        let failed = |row| interner.has_failed(row);
        spans.all.iter().any(|&span| failed(self.branches[span].row) && (span >= at || span != 0))
    }

    /// Whether the span in another process that made a call ended in an error, as it does on a timeout.
    #[inline]
    pub fn caller_failed(&self, spans: &CallSpans) -> bool {
        self.branches[spans.top].parent.is_some_and(|caller| self.branches[caller].row.error)
    }

    /// The replica of a span, from the first of `spans` that identifies it, or else from its resource.
    pub fn site(&self, at: usize, spans: &[usize], interner: &Interner) -> ReplicaKey {
        self.site_by(at, &self.values(at, spans, interner), interner)
    }

    #[inline]
    fn site_by(&self, at: usize, values: &AttributeValues, interner: &Interner) -> ReplicaKey {
        let lineage = self.lineage(at).map(|span| self.branches[span].row);
        ReplicaKey::within(self.branches[at].row, values, lineage, interner)
    }

    fn values(&self, at: usize, spans: &[usize], interner: &Interner) -> AttributeValues {
        let sets = spans.iter().map(|&span| self.branches[span].row.attributes);
        interner.first_stated(sets, self.branches[at].row.resource)
    }

    /// Whether the root is itself a stated call, or is Triton's span around one. A root whose model is
    /// only inferred may be a whole service in one process.
    pub fn is_servers_own(&self, interner: &Interner) -> bool {
        let root = self.root();
        let is_tritons =
            |&at: &usize| !self.is_remote(at) && interner.ignores_sampling(self.branches[at].row);
        (root.is_call
            && (!root.model_is_inferred
                || interner.framework(root.row).is_some_and(|(_, it)| it.serves_models)))
            || root.children.iter().any(is_tritons)
    }

    /// If a span is a call or a consumer that works for another process, the span with which its own
    /// process took that work. Such an operation is no verification where it comes with no context.
    pub fn served_operation(&self, at: usize) -> Option<usize> {
        let node = &self.branches[at];
        let top = (node.is_call || node.kind == Kind::Consumer).then_some(node.process_top)?;
        self.branches[top].parent.filter(|&parent| parent > 0 || !self.is_session()).map(|_| top)
    }

    /// How many traces its spans come from.
    pub fn trace_count(&self) -> usize {
        let entries = self.branches.iter().filter(|node| node.remote || node.parent == Some(0));
        let ids: rustc_hash::FxHashSet<_> =
            entries.chain([self.root()]).map(|node| node.row.trace_id).collect();
        ids.len()
    }

    /// Whether the root is a lone span that has a model only through its process, as a health check does.
    pub fn may_be_no_call(&self, interner: &Interner) -> bool {
        self.root().is_call
            && self.root().children.is_empty()
            && interner.of_span(self.root().row, Attribute::Model).is_none()
            && !self.root().model_is_inferred
            && interner.framework(self.root().row).is_none()
    }

    /// A call and its descendants in the same process.
    fn within_call(&self, call: usize) -> Vec<usize> {
        let mut found = vec![call];
        let mut next = 0;
        while let Some(&at) = found.get(next) {
            found.extend(
                self.branches[at].children.iter().copied().filter(|&child| !self.is_remote(child)),
            );
            next += 1;
        }
        found
    }

    /// A call's phases, from Triton's events or from the names of its children.
    pub fn phases(&self, spans: &CallSpans) -> Phases {
        let row = |at: &usize| self.branches[*at].row;
        let (start, length) = (row(&spans.all[0]).start_ns, row(&spans.all[0]).duration_ns);
        let offset = |ns: i64| ns.saturating_sub(start).clamp(0, length);

        let mark =
            |mark: PhaseEvent| {
                spans.with_events.iter().map(row).find_map(|row| {
                    Some(offset(row.start_ns.saturating_add(row.mark(mark as usize)?)))
                })
            };
        if let Some(computing) = mark(PhaseEvent::ComputeStart) {
            let from = mark(PhaseEvent::ComputeInputEnd).unwrap_or(computing).max(computing);
            let to = mark(PhaseEvent::ComputeOutputStart)
                .or(mark(PhaseEvent::ComputeEnd))
                .unwrap_or(length)
                .max(from);
            let wait_ns = computing - mark(PhaseEvent::QueueStart).unwrap_or(0).min(computing);
            return Phases { wait_ns: Some(wait_ns), gpu: Some((from, to, to - from)) };
        }

        let times =
            |at: &usize| (offset(row(at).start_ns), offset(row(at).start_ns + row(at).duration_ns));
        let phase = |named: &[usize]| match named {
            [only] => Some(times(only)).map(|(from, to)| (from, to, to - from)),
            several => covered(several.iter().map(times)),
        };
        Phases { wait_ns: phase(&spans.queue).map(|(_, _, ns)| ns), gpu: phase(&spans.inference) }
    }

    /// How long a call waited for other services, and the index of the span that waited longest.
    pub fn time_in_callees(&self, spans: &CallSpans) -> Option<(i64, usize)> {
        let times = |&at: &usize| {
            let row = self.branches[at].row;
            (row.start_ns, row.start_ns + row.duration_ns)
        };
        let longest = spans.callees.iter().max_by_key(|&&at| self.branches[at].row.duration_ns)?;
        let (start_ns, end_ns) = times(&spans.all[0]);
        let waits = IntervalSet::from_iter(spans.callees.iter().map(times));
        Some((waits.within(start_ns, end_ns), *longest))
    }

    /// See [`CallFacts::gap_ns`].
    pub fn gap_before(&self, &CallSpans { top, outer_compute, .. }: &CallSpans) -> i64 {
        let in_outer_queue = outer_compute.and_then(|at| {
            let compute = &self.branches[at];
            Some(
                compute
                    .row
                    .start_ns
                    .saturating_sub(self.branches[compute.parent?].row.start_ns)
                    .max(0),
            )
        });
        self.gap_of_hop(top).saturating_add(in_outer_queue.unwrap_or(0))
    }

    fn gap_of_hop(&self, top: usize) -> i64 {
        let SpanNode { row, kind, parent: Some(parent), adopted, is_moved, .. } =
            self.branches[top]
        else {
            return 0;
        };
        let caller = self.branches[parent].row;
        let is_hop = self.callee(parent) == Some(top);
        match () {
            _ if caller.odd || row.odd || adopted || is_moved => 0,
            _ if kind == Kind::Consumer || row.follows => {
                (row.start_ns - caller.start_ns - caller.duration_ns).max(0)
            }
            // A caller that gave up, or a router, did not see the end, so only the starts can be compared.
            _ if is_hop
                && (caller.error || caller.duration_ns < self.branches[parent].duration_ns()) =>
            {
                (row.start_ns + self.branches[top].shift_ns
                    - caller.start_ns
                    - self.branches[parent].shift_ns)
                    .max(0)
            }
            _ if is_hop => (caller.duration_ns - row.duration_ns).max(0),
            _ => 0,
        }
    }
}
