//! From an hour's spans to its [`Hour`].

use std::hash::Hash;
use std::num::NonZeroU32;

use gpublame_store::Snapshot;
use gpublame_telemetry::conventions::Fact;
use gpublame_telemetry::stats::quantile;
use gpublame_telemetry::time::{Window, ms};
use gpublame_trace::{SiteKey, Tree, Vocabulary, Word};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Call, Flaws, Hour, MARGIN_NS, Node, RootCounts, Step, Trace};
use crate::scan::Spans;
use crate::{Query, Result};

/// Gives each different value a place in a list.
#[derive(Default)]
struct Table<T> {
    places: FxHashMap<T, u32>,
    values: Vec<T>,
}

impl<T: Copy + Eq + Hash> Table<T> {
    fn place(&mut self, value: T) -> u32 {
        *self.places.entry(value).or_insert_with(|| {
            self.values.push(value);
            self.values.len() as u32 - 1
        })
    }
}

/// A service and a span's name.
type OperationKey = (Word, Word);

#[derive(Default)]
struct Builder {
    hour: Hour,
    /// The stage, the operation, and whether it is a leaf and a hop.
    steps: Table<(Word, OperationKey, bool, bool)>,
    sites: Table<SiteKey>,
    /// The site of each process's spans that are no part of a call.
    process_sites: Vec<Option<u32>>,
    /// Traces that are a lone span, and a call only if its site serves others.
    doubtful: Vec<usize>,
    roots: FxHashMap<OperationKey, RootCounts>,
    servers: FxHashSet<OperationKey>,
    /// For each set of attributes: its spans, and the last trace that had it.
    sets: Vec<(usize, usize)>,
    spans_by_dropped: FxHashMap<Word, usize>,
    skews: FxHashMap<Word, Vec<f32>>,
    /// For each branch of the tree at hand: its place among the nodes, and the call that it is a part of.
    places: Vec<(u32, Option<u32>)>,
}

pub fn build(snapshot: &Snapshot, number: i64, query: &Query) -> Result<Hour> {
    let (hour, reach) = (Window::hour(number), Window::hour(number).widened(MARGIN_NS));
    let mut spans = Spans::read(snapshot, &query.mapping, hour, None)?;
    spans.complete(Window { since: reach.since, until: hour.since })?;
    spans.complete(Window { since: hour.until, until: reach.until })?;
    let mut builder = Builder::default();
    builder.hour.nodes.reserve_exact(spans.len());
    builder.hour.traces.reserve_exact(spans.trace_count());
    let vocabulary = spans.for_each_trace(|rows, vocabulary| {
        let tree = Tree::grow(rows, vocabulary, &query.end);
        if hour.contains(tree.root().row.start_ns) {
            builder.add(&tree, vocabulary);
        }
    });
    Ok(builder.finish(vocabulary))
}

impl Builder {
    fn add(&mut self, tree: &Tree, vocabulary: &Vocabulary) {
        let (first_node, first_call, first_label) =
            (self.hour.nodes.len(), self.hour.calls.len(), self.hour.label_sets.len());
        let (root, number) = (tree.root(), self.hour.traces.len());
        self.hour.label_sets.extend([root.row.attributes, root.row.resource]);
        let mut flaws = Flaws {
            spans: tree.branches.len() + tree.strays.len(),
            conflicts: tree.conflicts,
            ..Flaws::default()
        };
        let mut staged = false;
        self.places.clear();
        self.sets.resize(vocabulary.sets.len(), (0, usize::MAX));
        self.process_sites.resize(vocabulary.sets.len(), None);
        for alike in tree.branches.chunk_by(|a, b| a.row.dropped_keys == b.row.dropped_keys) {
            *self.spans_by_dropped.entry(alike[0].row.dropped_keys).or_default() += alike.len();
        }
        for (at, branch) in tree.branches.iter().enumerate() {
            let (parent, above) = branch.parent.map_or((0, None), |parent| self.places[parent]);
            let call = if branch.is_call && !branch.row.odd {
                Some(self.add_call(tree, at, vocabulary))
            } else {
                above
            };
            self.places.push(((self.hour.nodes.len() - first_node) as u32, call));
            for set in [branch.row.attributes, branch.row.resource] {
                let (spans, last_trace) = &mut self.sets[set as usize];
                *spans += 1;
                if std::mem::replace(last_trace, number) != number && at > 0 {
                    self.hour.label_sets.push(set);
                }
            }

            flaws.odd += usize::from(branch.row.odd);
            flaws.orphans += usize::from(branch.adopted);
            staged = staged || vocabulary.of_span(branch.row, Fact::Stage).is_some();
            self.note_skew(tree, at, vocabulary);
            if branch.waited {
                self.add_node(tree, at, parent, call, vocabulary);
            }
        }
        if !tree.strays.is_empty() {
            let known: FxHashSet<_> = tree
                .branches
                .iter()
                .map(|branch| branch.row)
                .chain(tree.strays.iter().copied())
                .map(|row| row.span_id)
                .collect();
            flaws.orphans += tree
                .strays
                .iter()
                .filter(|row| row.parent.is_none_or(|id| !known.contains(&id)))
                .count();
            flaws.odd += tree.strays.iter().filter(|row| row.odd).count();
        }
        let trace = Trace {
            id: root.row.trace_id,
            start_ns: root.row.start_ns,
            duration_ns: root.duration_ns(),
            has_root: root.row.parent.is_none(),
            finished: tree.finished,
            failed: root.row.error,
            odd: root.row.odd,
            staged,
            weight: root.row.weight,
            nodes: first_node..self.hour.nodes.len(),
            calls: first_call..self.hour.calls.len(),
            labels: first_label..self.hour.label_sets.len(),
            flaws,
        };
        self.doubtful
            .extend((!trace.calls.is_empty() && tree.may_be_no_call(vocabulary)).then_some(number));
        let counts = self.roots.entry((root.row.service, root.row.name)).or_default();
        counts.rootless += usize::from(!trace.has_root);
        counts.traces += usize::from(trace.has_root);
        counts.with_calls += usize::from(trace.has_root && root.holds_call);
        counts.serving += usize::from(trace.has_root && tree.is_servers_own(vocabulary));
        counts.failed += usize::from(trace.has_root && trace.failed);
        counts.longest_ns = counts.longest_ns.max(trace.duration_ns);
        self.hour.traces.push(trace);
    }

    fn step(&mut self, tree: &Tree, at: usize) -> u32 {
        let branch = &tree.branches[at];
        let mut waited = branch.children.iter().filter(|&&child| tree.branches[child].waited);
        let (first, second) = (waited.next(), waited.next());
        let is_hop = second.is_none() && first.is_some_and(|&child| tree.is_remote(child));
        self.steps.place((
            branch.stage,
            (branch.row.service, branch.row.name),
            first.is_none(),
            is_hop,
        ))
    }

    fn add_node(
        &mut self,
        tree: &Tree,
        at: usize,
        parent: u32,
        call: Option<u32>,
        vocabulary: &Vocabulary,
    ) {
        let (branch, origin, step) =
            (&tree.branches[at], tree.root().start_ns, self.step(tree, at));
        let site = match call.filter(|_| !tree.is_remote(at) || branch.is_call) {
            Some(call) => self.hour.calls[call as usize].site,
            None => *self.process_sites[branch.row.resource as usize]
                .get_or_insert_with(|| self.sites.place(tree.site(at, &[], vocabulary))),
        };
        self.hour.nodes.push(Node {
            parent,
            step,
            site,
            times_ns: [
                branch.start_ns - origin,
                branch.end_ns - origin,
                branch.own_ns,
                branch.path_ns,
            ]
            .map(|ns| ns as f32),
            call: call.and_then(|call| NonZeroU32::new(call + 1)),
            error: branch.row.error,
            cut_short: branch.duration_ns() < branch.row.duration_ns / 10 * 9,
            remote: tree.is_remote(at),
        });
    }

    fn add_call(&mut self, tree: &Tree, at: usize, vocabulary: &Vocabulary) -> u32 {
        let (row, facts) = (tree.branches[at].row, tree.call(at, vocabulary));
        if let Some(top) =
            tree.lineage(at).last().filter(|&top| top != 0).map(|top| tree.branches[top].row)
        {
            self.servers.insert((top.service, top.name));
        }
        let call = Call {
            site: self.sites.place(facts.site),
            step: self.step(tree, at),
            start_ns: row.start_ns,
            duration_ns: row.duration_ns,
            phases: facts.phases,
            gap_ns: facts.gap_ns,
            batch: facts.batch,
            error: facts.error,
        };
        self.hour.calls.push(call);
        self.hour.calls.len() as u32 - 1
    }

    /// On a hop that is nearly all the callee's, the two midpoints are the same moment.
    fn note_skew(&mut self, tree: &Tree, at: usize, vocabulary: &Vocabulary) {
        let Some(callee) = tree.callee(at).map(|callee| &tree.branches[callee]) else { return };
        let (caller, row) = (tree.branches[at].row, callee.row);
        if callee.waited
            && !caller.odd
            && !row.odd
            && (row.duration_ns..=row.duration_ns * 2).contains(&caller.duration_ns)
        {
            let ahead =
                (row.start_ns + row.duration_ns / 2) - (caller.start_ns + caller.duration_ns / 2);
            self.skews
                .entry(vocabulary.stated(row, Fact::Host).unwrap_or(row.service))
                .or_default()
                .push(ms(ahead) as f32);
        }
    }

    fn finish(mut self, vocabulary: Vocabulary) -> Hour {
        let hour = &mut self.hour;
        let mut certain = vec![0usize; self.sites.values.len()];
        hour.calls.iter().for_each(|call| certain[call.site as usize] += 1);
        let site = |trace: &Trace| hour.calls[trace.calls.start].site as usize;
        self.doubtful.iter().for_each(|&trace| certain[site(&hour.traces[trace])] -= 1);
        for trace in self.doubtful {
            let trace = &mut hour.traces[trace];
            if certain[site(trace)] == 0 {
                (hour.nodes[trace.nodes.start].call, trace.calls) = (None, 0..0);
            }
        }
        hour.calls.shrink_to_fit();

        let (outline, operation) =
            (&mut hour.outline, |(service, name)| vocabulary.operation(service, name));
        outline.calls = hour.calls.len();
        outline.roots =
            self.roots.into_iter().map(|(key, counts)| (operation(key), counts)).collect();
        outline.servers = self.servers.into_iter().map(operation).collect();
        for (set, &(spans, _)) in
            vocabulary.sets.iter().zip(&self.sets).filter(|(_, counts)| counts.0 > 0)
        {
            set.keys().for_each(|key| *outline.kept_keys.entry(key.clone()).or_default() += spans);
        }
        for (keys, spans) in self.spans_by_dropped {
            for key in
                serde_json::from_str::<Vec<String>>(vocabulary.name(keys)).unwrap_or_default()
            {
                *outline.dropped_keys.entry(key).or_default() += spans;
            }
        }
        outline.skew_ms = self
            .skews
            .into_iter()
            .filter_map(|(host, mut skews)| {
                Some((vocabulary.name(host).clone(), quantile(&mut skews, 0.5)?))
            })
            .collect();
        let step = |(stage, key, is_leaf, is_hop)| Step {
            stage: vocabulary.name(stage).clone(),
            operation: operation(key),
            is_leaf,
            is_hop,
        };
        Hour {
            steps: self.steps.values.into_iter().map(step).collect(),
            sites: self.sites.values.iter().map(|key| key.site(&vocabulary)).collect(),
            labels: vocabulary.sets,
            ..self.hour
        }
    }
}
