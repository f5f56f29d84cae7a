//! From an hour's spans to its [`HourTraces`].

mod gaps;
mod late;
mod peers;
mod shape;

use std::collections::BTreeMap;

use gpublame_attribution::order::Order;
use gpublame_attribution::traces::{
    Call, HourTraces, MARGIN_NS, Node, Pause, SpanClass, SpanCounts, Trace, narrow,
};
use gpublame_store::{Snapshot, Table};
use gpublame_telemetry::conventions::Attribute;
use gpublame_telemetry::stats::quantile;
use gpublame_telemetry::time::{Window, hour_of, ms};
use gpublame_trace::roots::RootRole;
use gpublame_trace::tree::Shapes;
use gpublame_trace::{Interner, Name, ReplicaKey, SpanRow, Symbol, Tree};
use rustc_hash::{FxHashMap, FxHashSet};

pub use late::FARTHEST_NS;

use crate::scan::Spans;
use crate::{Query, Result};
use gaps::Gaps;
use late::LooseEnds;
use peers::Peers;
use shape::{Indexed, Kinds, Shape, SpanClassKey, index_of};

/// An hour's models are told apart up to this many. More are nearly always names that hold a request's id.
pub const MAX_MODELS: usize = 100;
pub const OTHER_MODELS: &str = "(other models)";

/// The size of an hour's lists is guessed from its first so many traces, times this.
const TRACES_TO_JUDGE_BY: usize = 2048;
const SPARE_ROOM: f64 = 1.05;

#[derive(Default)]
struct Builder {
    hour: HourTraces,
    kinds: Kinds,
    sites: Indexed<ReplicaKey>,
    /// The site of each process's spans that are no part of a call.
    process_sites: Vec<Option<u32>>,
    /// Traces that are a lone span, and a call only if its site serves others.
    doubtful: Vec<usize>,
    /// Each set of attributes has its number of spans here, and the last trace that had it.
    sets: Vec<(usize, usize)>,
    spans_by_dropped: FxHashMap<Symbol, usize>,
    skews: FxHashMap<Symbol, Vec<f32>>,
    peers: Peers,
    gaps: Gaps,
    loose_ends: LooseEnds,
}

/// Whether an hour would not fit in the query's memory.
pub fn is_too_large(snapshot: &Snapshot, hour: i64, query: &Query) -> bool {
    /// With the hours beside it and a plan that rests on it, it takes up to this many times its files' size.
    const GROWTH: u64 = 20;
    snapshot.bytes(Table::Spans, Window::hour(hour)) > query.memory_bytes / GROWTH
}

pub fn hour(
    snapshot: &Snapshot,
    number: i64,
    interner: Interner,
    query: &Query,
) -> Result<HourTraces> {
    let hour = Window::hour(number);
    let (mut builder, mut interner) = read(snapshot, hour, MARGIN_NS, interner, query)?;
    if std::mem::take(&mut builder.loose_ends).go_on(snapshot, hour)? {
        drop(builder);
        (builder, interner) = read(snapshot, hour, FARTHEST_NS, interner, query)?;
    }
    let mut traces = builder.finish(interner);
    limit_models(&mut traces);
    Ok(HourTraces { order: Order::learn(&traces), ..traces })
}

/// Reads the requests that begin in an hour, with those of their spans that start within a margin of it.
fn read(
    snapshot: &Snapshot,
    hour: Window,
    margin_ns: i64,
    interner: Interner,
    query: &Query,
) -> Result<(Builder, Interner)> {
    let spans = Spans::verifications(snapshot, interner, hour, hour.widened(margin_ns))?;
    let mut builder = Builder {
        hour: HourTraces::new(is_too_large(snapshot, hour_of(hour.since), query)),
        gaps: Gaps::new(snapshot.key()),
        ..Builder::default()
    };
    builder.hour.is_joined = spans.are_joined();
    let mut shapes = Shapes::default();
    let expected = spans.trace_count();
    let interner = spans.for_each_request(|rows, shares_a_trace, interner| {
        let (tree, shape) = shapes.grow(rows, interner, &query.end);
        if hour.contains(tree.root().row.start_ns) {
            let shape = shape.get_or_insert_with(|| Shape::of(&tree, interner, &mut builder.kinds));
            builder.gaps.add(builder.hour.traces.len(), &tree, shape, shares_a_trace, interner);
            builder.add(&tree, shape, interner);
            if builder.hour.traces.len() == TRACES_TO_JUDGE_BY {
                reserve(&mut builder.hour, expected);
            }
        }
    });
    Ok((builder, interner))
}

/// Makes room for so many traces like those so far. A list that grows step by step touches twice the memory.
fn reserve(hour: &mut HourTraces, traces: usize) {
    let times = SPARE_ROOM * traces as f64 / hour.traces.len() as f64;
    hour.traces.reserve_exact(traces.saturating_sub(hour.traces.len()));
    hour.nodes.reserve(times);
    hour.calls.reserve(times);
    hour.label_sets.reserve(times);
}

/// Gives one name to all models but those with most calls.
fn limit_models(hour: &mut HourTraces) {
    let mut calls: BTreeMap<Name, usize> =
        hour.sites.iter().filter_map(|site| Some((site.model.clone()?, 0))).collect();
    hour.summary.model_names = calls.len();
    if calls.len() <= MAX_MODELS {
        return;
    }
    hour.calls
        .iter()
        .filter_map(|call| hour.site(call.site).model.as_ref())
        .for_each(|model| *calls.entry(model.clone()).or_default() += 1);
    let mut ranked = Vec::from_iter(calls);
    ranked.sort_by_key(|(_, calls)| std::cmp::Reverse(*calls));
    let (others, name) = (
        FxHashSet::from_iter(ranked.drain(MAX_MODELS..).map(|(model, _)| model)),
        Name::from(OTHER_MODELS),
    );
    let stages = hour.classes.iter_mut().map(|class| &mut class.stage);
    let names = hour.sites.iter_mut().filter_map(|site| site.model.as_mut()).chain(stages);
    names.filter(|model| others.contains(*model)).for_each(|model| *model = name.clone());
}

fn span_counts(tree: &Tree, shape: &Shape) -> SpanCounts {
    let mut span_counts = SpanCounts { conflicts: tree.conflicts as u32, ..shape.span_counts };
    span_counts.spans += tree.left_out as u32;
    if !tree.strays.is_empty() {
        let rows = tree.branches.iter().map(|branch| branch.row).chain(tree.strays.iter().copied());
        let known: FxHashSet<_> = rows.map(|row| row.span_id).collect();
        let is_orphan = |row: &&&SpanRow| row.parent.is_none_or(|id| !known.contains(&id));
        span_counts.spans += tree.strays.len() as u32;
        span_counts.orphans += tree.strays.iter().filter(is_orphan).count() as u32;
        span_counts.odd += tree.strays.iter().filter(|row| row.odd).count() as u32;
    }
    span_counts
}

impl Builder {
    fn add(&mut self, tree: &Tree, shape: &Shape, interner: &Interner) {
        let (first_node, first_call, first_label) =
            (self.hour.nodes.len(), self.hour.calls.len(), self.hour.label_sets.len());
        self.sets.resize(interner.sets.len(), (0, usize::MAX));
        self.process_sites.resize(interner.sets.len(), None);
        self.add_labels(tree, shape);
        self.add_calls(tree, shape, interner);
        self.add_nodes(tree, shape, first_call, interner);
        for &(caller, callee) in &shape.hops {
            self.note_skew(tree.branches[caller].row, tree.branches[callee].row, interner);
        }
        self.peers.add(tree, &shape.clients, first_node, interner);
        self.loose_ends.add(tree);
        let root = tree.root();
        let trace = Trace {
            id: root.row.trace_id,
            start_ns: root.row.start_ns,
            duration_ns: root.duration_ns(),
            has_root: root.row.parent.is_none(),
            finished: tree.finished,
            lacks_a_part: false,
            is_stalled: false,
            is_session: tree.is_session(),
            ignores_sampling: shape.role == RootRole::Serving
                && shape.calls.iter().all(|call| call.ignores_sampling),
            parts: if self.hour.is_joined {
                tree.trace_count().try_into().unwrap_or(u8::MAX)
            } else {
                1
            },
            failed: tree.failed,
            was_refused: tree.failed
                && tree.branches.iter().any(|span| interner.was_refused(span.row)),
            has_invalid_times: root.row.odd,
            staged: shape.staged,
            weight: root.row.weight.unwrap_or(1.0),
            nodes: narrow(first_node..self.hour.nodes.len()),
            calls: narrow(first_call..self.hour.calls.len()),
            labels: narrow(first_label..self.hour.label_sets.len()),
            // It is known once the peers are resolved.
            root_class: 0,
            resource: root.row.resource as usize,
            span_counts: span_counts(tree, shape),
            pauses: tree
                .pauses()
                .map(|(start_ns, paused_ns)| Pause {
                    at_ns: start_ns - root.start_ns,
                    total_ns: paused_ns,
                })
                .collect(),
        };
        self.doubtful.extend(shape.may_be_no_call.then_some(self.hour.traces.len()));
        self.hour.traces.push(trace);
    }

    fn add_labels(&mut self, tree: &Tree, shape: &Shape) {
        let (number, root) = (self.hour.traces.len(), tree.root().row);
        let (label_sets, sets) = (&mut self.hour.label_sets, &mut self.sets[..]);
        for set in [root.attributes, root.resource] {
            label_sets.extend([set]);
            sets[set as usize].1 = number;
        }
        let mut add = |set: u32, spans: u32| {
            let (count, last_trace) = &mut sets[set as usize];
            *count += spans as usize;
            if std::mem::replace(last_trace, number) != number {
                label_sets.extend([set]);
            }
        };
        for (branch, &spans) in tree.branches.iter().zip(&shape.process_spans) {
            add(branch.row.attributes, 1);
            if spans > 0 {
                add(branch.row.resource, spans);
            }
        }
        for alike in tree.branches.chunk_by(|a, b| a.row.dropped_keys == b.row.dropped_keys) {
            *self.spans_by_dropped.entry(alike[0].row.dropped_keys).or_default() += alike.len();
        }
    }

    fn add_calls(&mut self, tree: &Tree, shape: &Shape, interner: &Interner) {
        for call in &shape.calls {
            let (site, batch) = tree.call_site(&call.spans, interner);
            let (row, phases) = (tree.branches[call.at].row, tree.phases(&call.spans));
            let callees = tree.time_in_callees(&call.spans);
            let callee_ns = callees.map_or(0, |(callee_ns, _)| callee_ns);
            let (since, until, gpu_ns) =
                phases.gpu.unwrap_or((0, row.duration_ns, row.duration_ns - callee_ns));
            self.hour.calls.extend([Call {
                site: index_of(&mut self.sites, site),
                class: call.class,
                start_ns: row.start_ns,
                duration_ns: row.duration_ns,
                wait_ns: phases.wait_ns.unwrap_or(0),
                on_gpu_ns: [since, until],
                gpu_ns,
                callee_ns,
                callee_class: callees.and_then(|(_, at)| shape.class_of(at)).unwrap_or(call.class),
                gap_ns: tree.gap_before(&call.spans),
                batch: batch.unwrap_or(0),
                resource: row.resource,
                wait_measured: phases.wait_ns.is_some(),
                split: phases.gpu.is_some(),
                ignores_sampling: call.ignores_sampling,
                caller_failed: tree.caller_failed(&call.spans),
                error: tree.call_failed(&call.spans, interner),
            }]);
        }
    }

    fn add_nodes(&mut self, tree: &Tree, shape: &Shape, first_call: usize, interner: &Interner) {
        let (origin, calls) =
            (tree.root().start_ns, self.hour.calls.get(first_call..self.hour.calls.len()));
        self.hour.nodes.extend(shape.nodes.iter().map(|node| {
            let branch = &tree.branches[node.at as usize];
            let site = match node.site_call {
                Some(call) => calls[call as usize].site,
                None => {
                    *self.process_sites[branch.row.resource as usize].get_or_insert_with(|| {
                        index_of(&mut self.sites, tree.site(node.at as usize, &[], interner))
                    })
                }
            };
            let stated_ns = branch.row.duration_ns;
            let cut_short =
                branch.duration_ns() < stated_ns && branch.duration_ns() < stated_ns / 10 * 9;
            Node {
                parent_and_flags: Node::pack(
                    node.parent,
                    [
                        branch.row.error || branch.is_given_up || interner.was_refused(branch.row),
                        cut_short,
                        node.remote,
                    ],
                ),
                class: node.class,
                site,
                times_ns: [
                    (branch.start_ns - origin) as f32,
                    (branch.end_ns - origin) as f32,
                    branch.own_ns as f32,
                    branch.path_ns as f32,
                ],
                call: node.call.map_or(0, |call| first_call as u32 + call + 1),
            }
        }));
    }

    /// On a hop that is nearly all the callee's, the two midpoints are the same moment.
    fn note_skew(&mut self, caller: &SpanRow, row: &SpanRow, interner: &Interner) {
        if (row.duration_ns..=row.duration_ns * 2).contains(&caller.duration_ns) {
            let ahead =
                (row.start_ns + row.duration_ns / 2) - (caller.start_ns + caller.duration_ns / 2);
            self.skews
                .entry(interner.stated(row, Attribute::Host).unwrap_or(row.service))
                .or_default()
                .push(ms(ahead) as f32);
        }
    }

    fn finish(mut self, interner: Interner) -> HourTraces {
        let hour = &mut self.hour;
        let roots = self.gaps.finish(hour, &self.kinds);
        self.peers.resolve(&mut hour.nodes, &mut self.kinds.classes);
        for trace in &mut hour.traces {
            trace.root_class = hour.nodes.at(trace.nodes.start as usize).class;
        }
        let mut certain = vec![0usize; self.sites.len()];
        if !self.doubtful.is_empty() {
            hour.calls.iter().for_each(|call| certain[call.site as usize] += 1);
        }
        let site = |trace: &Trace| hour.calls.at(trace.calls().start).site as usize;
        self.doubtful.iter().for_each(|&trace| certain[site(&hour.traces[trace])] -= 1);
        let mut no_calls = Vec::new();
        for trace in self.doubtful {
            let trace = &mut hour.traces[trace];
            if certain[site(trace)] == 0 {
                no_calls.push(trace.nodes.start as usize);
                trace.calls.end = trace.calls.start;
            }
        }
        if !no_calls.is_empty() {
            let mut no_calls = no_calls.into_iter().peekable();
            hour.nodes.update(|at, node| {
                if no_calls.next_if_eq(&at).is_some() {
                    node.call = 0;
                }
            });
        }

        let (summary, operation) =
            (&mut hour.summary, |(service, name)| interner.operation(service, name));
        summary.calls = hour.calls.len();
        summary.roots = self.kinds.roots.into_iter().map(operation).zip(roots).collect();
        summary.inferred_models =
            self.kinds.inferred_models.iter().map(|&model| interner.name(model).clone()).collect();
        summary.servers = self.kinds.servers.into_iter().map(operation).collect();
        for (set, &(spans, _)) in
            interner.sets.iter().zip(&self.sets).filter(|(_, counts)| counts.0 > 0)
        {
            set.keys().for_each(|key| *summary.kept_keys.entry(key.clone()).or_default() += spans);
        }
        for (keys, spans) in self.spans_by_dropped {
            for key in serde_json::from_str::<Vec<String>>(interner.name(keys)).unwrap_or_default()
            {
                *summary.dropped_keys.entry(key).or_default() += spans;
            }
        }
        summary.skew_ms = self
            .skews
            .into_iter()
            .filter_map(|(host, mut skews)| {
                Some((interner.name(host).clone(), quantile(&mut skews, 0.5)?))
            })
            .collect();
        let class = |SpanClassKey { stage, operation: key, is_leaf, is_hop, is_outgoing, role }| {
            SpanClass {
                stage: interner.name(stage).clone(),
                operation: operation(key),
                is_leaf,
                is_hop,
                is_outgoing,
                role,
            }
        };
        HourTraces {
            classes: self.kinds.classes.into_iter().map(class).collect(),
            sites: self.sites.iter().map(|key| key.site(&interner)).collect(),
            labels: interner.sets,
            ..self.hour
        }
    }
}
