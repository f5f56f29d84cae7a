//! What extraction keeps of an hour's spans. No budget, choice of roots or baseline changes it.
//!
//! A trace belongs to the hour of its root's start.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytemuck::{CheckedBitPattern, NoUninit};
use gpublame_telemetry::TraceId;
use gpublame_telemetry::time::{MILLISECOND, MINUTE, Window};
use gpublame_trace::roots::RootCounts;
use gpublame_trace::{Labels, Name, Operation, ReplicaId, SpanRole};
use serde::{Deserialize, Serialize};

use crate::order::Order;
use crate::spool::Spool;

/// How far beyond an hour its traces' spans are looked for. A longer trace is still counted, by its
/// root, but its later spans are not seen beneath it.
pub const MARGIN_NS: i64 = 20 * MINUTE;

#[derive(Debug, Default)]
pub struct HourTraces {
    pub classes: Vec<SpanClass>,
    pub sites: Vec<ReplicaId>,
    pub labels: Vec<Labels>,
    /// The indexes in `labels` of each trace's sets of attributes, one trace after another.
    pub label_sets: Spool<u32>,
    /// In the order of their earliest spans.
    pub traces: Vec<Trace>,
    pub nodes: Spool<Node>,
    pub calls: Spool<Call>,
    pub summary: HourSummary,
    pub order: Order,
    /// It is too large for the query's memory, so its longest lists, and those made from it, lie in files.
    pub is_on_disk: bool,
    /// Links or keys join some of its traces.
    pub is_joined: bool,
    /// Many of its joined verifications lack a part, as when each trace is sampled by itself.
    pub is_sampled_apart: bool,
    /// Many calls to a server that ignores sampling have no caller.
    pub has_unsampled_callers: bool,
}

/// What a query must know of every hour before it looks at any one.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct HourSummary {
    pub roots: BTreeMap<Operation, RootCounts>,
    pub calls: usize,
    /// The models that no attribute or setting names.
    pub inferred_models: BTreeSet<Name>,
    /// The most different model names that one hour had.
    pub model_names: usize,
    /// Operations that serve a model call or a message for another process.
    pub servers: BTreeSet<Operation>,
    /// How many spans have each attribute key, kept and dropped.
    pub kept_keys: BTreeMap<String, usize>,
    pub dropped_keys: BTreeMap<String, usize>,
    /// How far each host's clock is from its callers', as the median over its calls.
    pub skew_ms: BTreeMap<Name, f64>,
}

impl HourSummary {
    /// Adds another hour's summary. Of two clock skews the larger stays.
    pub fn add(&mut self, other: &HourSummary) {
        let other = other.clone();
        for (operation, theirs) in other.roots {
            self.roots.entry(operation).or_default().add(&theirs);
        }
        self.inferred_models.extend(other.inferred_models);
        self.calls += other.calls;
        self.model_names = self.model_names.max(other.model_names);
        self.servers.extend(other.servers);
        for (ours, theirs) in
            [(&mut self.kept_keys, other.kept_keys), (&mut self.dropped_keys, other.dropped_keys)]
        {
            theirs.into_iter().for_each(|(key, spans)| *ours.entry(key).or_default() += spans);
        }
        for (host, theirs) in other.skew_ms {
            let ours = self.skew_ms.entry(host).or_default();
            *ours = if theirs.abs() > ours.abs() { theirs } else { *ours };
        }
    }
}

/// A kind of span. Those of one kind are compared with one another.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct SpanClass {
    pub stage: Name,
    pub operation: Operation,
    /// It waited for no child.
    pub is_leaf: bool,
    /// It waited for one child alone, in another process, so its self time is the hop's.
    pub is_hop: bool,
    /// It is a client's span, or a producer's.
    pub is_outgoing: bool,
    pub role: SpanRole,
}

#[derive(Debug, Default)]
pub struct Trace {
    pub id: TraceId,
    pub start_ns: i64,
    pub duration_ns: i64,
    /// Its top span has no parent, or a caller that exports no spans. Otherwise the root was lost.
    pub has_root: bool,
    /// The span with which the config ends a verification has come.
    pub finished: bool,
    /// A message or a request that its kind usually has is missing.
    pub lacks_a_part: bool,
    /// It answered at once, and nobody has taken any of its messages.
    pub is_stalled: bool,
    /// All its spans come from a server that ignores sampling.
    pub ignores_sampling: bool,
    /// Its root stands for the requests that share a key.
    pub is_session: bool,
    /// How many traces it is made of.
    pub parts: u8,
    pub failed: bool,
    /// Some span in it was refused for load.
    pub was_refused: bool,
    /// Its root has impossible times.
    pub has_invalid_times: bool,
    /// Some span in it states a stage.
    pub staged: bool,
    /// As its root states it, or else 1.
    pub weight: f64,
    /// The spans that were waited for. The root is the first, and parents come before children.
    pub nodes: Range<u32>,
    pub calls: Range<u32>,
    /// Its sets of attributes, the root's and the root's resource's first.
    pub labels: Range<u32>,
    /// The class of its root, and the index in [`HourTraces::labels`] of that span's resource.
    pub root_class: u32,
    pub resource: usize,
    pub span_counts: SpanCounts,
    pub pauses: Box<[Pause]>,
}

/// In a verification of several requests, the time in which the person was acting is left out of the nodes' times.
#[derive(Debug, Clone, Copy)]
pub struct Pause {
    /// The time among the nodes' at which the person paused.
    pub at_ns: i64,
    /// The length of this pause and all before it.
    pub total_ns: i64,
}

/// Counts of a trace's spans.
#[derive(Debug, Default, Clone, Copy)]
pub struct SpanCounts {
    pub spans: u32,
    pub odd: u32,
    pub orphans: u32,
    pub conflicts: u32,
}

/// A span that its root waited for. Times are corrected, and count from the root's start.
#[derive(Debug, Clone, Copy, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub struct Node {
    /// Its parent's index among the trace's nodes, above [`Node::FLAGS`] bits of flags.
    pub parent_and_flags: u32,
    pub class: u32,
    pub site: u32,
    /// Its start, its end, its self time and its time on the critical path. Nodes are most of a
    /// query's memory, and seven digits are enough for blame.
    pub times_ns: [f32; 4],
    /// One more than [`Node::call`], or 0.
    pub call: u32,
}

/// A model call, waited for or not. Times are by its own host's clock. It is packed, since a spool takes no padding.
#[derive(Debug, Clone, Copy, NoUninit, CheckedBitPattern)]
#[repr(C, packed)]
pub struct Call {
    pub site: u32,
    pub class: u32,
    pub start_ns: i64,
    pub duration_ns: i64,
    /// It is 0 where no span shows a wait.
    pub wait_ns: i64,
    /// When it came to the GPU and left it, from its own start, and how long it worked there. Where no
    /// span says, all of the call counts as GPU work.
    pub on_gpu_ns: [i64; 2],
    pub gpu_ns: i64,
    /// How long it waited for a database or another service, which is no GPU work, and the class of
    /// the span that waited longest. With no such span, the class is its own.
    pub callee_ns: i64,
    pub callee_class: u32,
    /// See [`gpublame_trace::tree::CallFacts::gap_ns`].
    pub gap_ns: i64,
    /// The size of its batch, or 0 where no span says.
    pub batch: u32,
    /// The index of its resource in [`HourTraces::labels`].
    pub resource: u32,
    pub wait_measured: bool,
    /// Spans tell GPU work from host work.
    pub split: bool,
    /// Its server exports it even if its caller was not sampled.
    pub ignores_sampling: bool,
    /// Its caller gave up on it, or got an error.
    pub caller_failed: bool,
    pub error: bool,
}

/// Whether an attribute tells how a request ended. That follows from a fault, and so sets nothing apart.
pub fn is_an_outcome(key: &str) -> bool {
    ["status", "error", "exception", "batch", "celery.state", "retr"]
        .iter()
        .any(|word| key.contains(word))
}

pub fn wide(range: &Range<u32>) -> Range<usize> {
    range.start as usize..range.end as usize
}

pub fn narrow(range: Range<usize>) -> Range<u32> {
    range.start as u32..range.end as u32
}

impl HourTraces {
    pub fn new(is_on_disk: bool) -> HourTraces {
        HourTraces {
            is_on_disk,
            label_sets: Spool::new(is_on_disk),
            nodes: Spool::new(is_on_disk),
            calls: Spool::new(is_on_disk),
            ..HourTraces::default()
        }
    }

    #[inline]
    pub fn nodes_of(&self, trace: &Trace) -> Cow<'_, [Node]> {
        self.nodes.get(wide(&trace.nodes))
    }

    /// The node with some index among a trace's.
    #[inline]
    pub fn node(&self, trace: &Trace, at: usize) -> Node {
        self.nodes.at(trace.nodes.start as usize + at)
    }

    #[inline]
    pub fn calls_of(&self, trace: &Trace) -> Cow<'_, [Call]> {
        self.calls.get(trace.calls())
    }

    /// The indexes in `labels` of a trace's sets of attributes.
    #[inline]
    pub fn sets_of(&self, trace: &Trace) -> Cow<'_, [u32]> {
        self.label_sets.get(wide(&trace.labels))
    }

    pub fn class(&self, node: &Node) -> &SpanClass {
        &self.classes[node.class as usize]
    }

    pub fn stage_of(&self, call: &Call) -> &Name {
        &self.classes[call.class as usize].stage
    }

    pub fn site(&self, site: u32) -> &ReplicaId {
        &self.sites[site as usize]
    }

    pub fn root_of(&self, trace: &Trace) -> &Operation {
        &self.classes[trace.root_class as usize].operation
    }

    pub fn labels_of<'a>(&'a self, trace: &'a Trace) -> impl Iterator<Item = &'a Labels> + Clone {
        let sets = self.sets_of(trace);
        (0..sets.len()).map(move |at| &self.labels[sets[at] as usize])
    }
}

/// Hours in the order of time, each with its index among those given.
pub fn in_order<'a>(
    hours: &[&'a HourTraces],
) -> impl Iterator<Item = (usize, &'a HourTraces)> + use<'a> {
    let mut hours: Vec<_> = hours.iter().copied().enumerate().collect();
    hours.sort_by_key(|(_, hour)| hour.traces.first().map(|trace| trace.start_ns));
    hours.into_iter()
}

impl Trace {
    /// The indexes of its calls among the hour's.
    #[inline]
    pub fn calls(&self) -> Range<usize> {
        wide(&self.calls)
    }

    #[inline]
    pub fn end_ns(&self) -> i64 {
        self.start_ns
            .saturating_add(self.duration_ns)
            .saturating_add(self.pauses.last().map_or(0, |pause| pause.total_ns))
    }

    /// When one of its nodes ran, by the root's clock.
    pub fn during(&self, node: &Node) -> Window {
        let pause = self.pauses.iter().rfind(|pause| pause.at_ns as f32 as i64 <= node.start_ns());
        let origin = self.start_ns.saturating_add(pause.map_or(0, |pause| pause.total_ns));
        Window {
            since: origin.saturating_add(node.start_ns()),
            until: origin.saturating_add(node.end_ns()),
        }
    }
}

impl Node {
    const FLAGS: u32 = 3;

    pub fn pack(parent: u32, [error, cut_short, remote]: [bool; 3]) -> u32 {
        let flags = u32::from(error) | u32::from(cut_short) << 1 | u32::from(remote) << 2;
        parent << Node::FLAGS | flags
    }

    /// Its parent's index among the trace's nodes. The root is its own parent.
    #[inline]
    pub fn parent(&self) -> usize {
        (self.parent_and_flags >> Node::FLAGS) as usize
    }

    #[inline]
    pub fn error(&self) -> bool {
        self.parent_and_flags & 1 != 0
    }

    /// Its caller gave up on it, so its times here are less than it took.
    #[inline]
    pub fn cut_short(&self) -> bool {
        self.parent_and_flags & 2 != 0
    }

    #[inline]
    pub fn remote(&self) -> bool {
        self.parent_and_flags & 4 != 0
    }

    #[inline]
    pub fn start_ns(&self) -> i64 {
        self.times_ns[0] as i64
    }

    #[inline]
    pub fn end_ns(&self) -> i64 {
        self.times_ns[1] as i64
    }

    #[inline]
    pub fn duration_ns(&self) -> i64 {
        self.end_ns() - self.start_ns()
    }

    #[inline]
    pub fn self_ns(&self) -> i64 {
        self.times_ns[2] as i64
    }

    /// Takes some of its self time from its beginning.
    pub fn begin_later(&mut self, ns: i64) {
        self.times_ns[0] += ns as f32;
        self.times_ns[2] -= ns as f32;
    }

    /// Gives it another end and another self time.
    pub fn retime(&mut self, end_ns: i64, own_ns: i64) {
        (self.times_ns[1], self.times_ns[2]) = (end_ns as f32, own_ns as f32);
    }

    #[inline]
    pub fn start_ms(&self) -> f64 {
        self.ms(0)
    }

    #[inline]
    pub fn self_ms(&self) -> f64 {
        self.ms(2)
    }

    #[inline]
    pub fn path_ms(&self) -> f64 {
        self.ms(3)
    }

    #[inline]
    fn ms(&self, time: usize) -> f64 {
        f64::from(self.times_ns[time]) / MILLISECOND as f64
    }

    #[inline]
    pub fn path_ns(&self) -> i64 {
        self.times_ns[3] as i64
    }

    /// The index among the hour's calls of the call that it is, or is a part of.
    #[inline]
    pub fn call(&self) -> Option<usize> {
        (self.call as usize).checked_sub(1)
    }
}
