//! From an hour's spans to its [`Hour`].

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::Hash;

use gpublame_telemetry::conventions::{Fact, Mapping};
use gpublame_telemetry::time::{Window, ms};

use super::{Call, Flaws, Hour, Name, Node, Operation, Site, Step, Trace};
use crate::query::End;
use crate::scan::SpanRow;
use crate::stats::median;
use crate::trace::{Tree, Vocabulary};

/// Gives each different value a place in a list.
struct Table<T> {
    places: HashMap<T, u32>,
    values: Vec<T>,
}

impl<T: Clone + Eq + Hash> Table<T> {
    fn new() -> Self {
        Table { places: HashMap::new(), values: Vec::new() }
    }

    fn place(&mut self, value: T) -> u32 {
        *self.places.entry(value).or_insert_with_key(|value| {
            self.values.push(value.clone());
            self.values.len() as u32 - 1
        })
    }
}

struct Builder<'a> {
    hour: Hour,
    vocabulary: Vocabulary<'a>,
    steps: Table<Step>,
    sites: Table<Site>,
    /// The site of each process's spans that are no part of a call.
    process_sites: HashMap<u32, u32>,
    /// Calls that are roots, and whose model is only their process's. A health check is one.
    doubtful_calls: HashSet<usize>,
    spans_by_set: HashMap<u32, usize>,
    spans_by_dropped: HashMap<&'a str, usize>,
    skews: BTreeMap<Name, Vec<f64>>,
}

/// `rows` are sorted by trace, and reach beyond the hour on both sides.
pub fn build<'a>(rows: &'a [SpanRow<'a>], hour: Window, mapping: &'a Mapping, end: &End) -> Hour {
    let top_start = |spans: &[SpanRow]| {
        spans
            .iter()
            .map(|span| (span.parent.is_some(), span.odd, span.start_ns))
            .min()
            .map(|top| top.2)
    };
    let traces = rows.chunk_by(|a, b| a.trace_id == b.trace_id);
    let traces = traces.filter(|spans| spans.iter().any(|span| hour.contains(span.start_ns)));
    let mut builder = Builder {
        hour: Hour::default(),
        vocabulary: Vocabulary::new(mapping),
        steps: Table::new(),
        sites: Table::new(),
        process_sites: HashMap::new(),
        doubtful_calls: HashSet::new(),
        spans_by_set: HashMap::new(),
        spans_by_dropped: HashMap::new(),
        skews: BTreeMap::new(),
    };
    let mut traces: Vec<&[SpanRow]> = traces.collect();
    traces.sort_by_cached_key(|spans| top_start(spans));
    for spans in traces {
        let tree = Tree::grow(spans, &mut builder.vocabulary, end);
        if hour.contains(tree.root().row.start_ns) {
            builder.add(&tree);
        }
    }
    builder.finish()
}

impl<'a> Builder<'a> {
    fn operation(&mut self, row: &SpanRow<'a>) -> Operation {
        Operation {
            service: self.vocabulary.word(row.service),
            name: self.vocabulary.word(row.name),
        }
    }

    fn add(&mut self, tree: &Tree<'a>) {
        let (first_node, first_call) = (self.hour.nodes.len(), self.hour.calls.len());
        let root = tree.root();
        let mut labels = vec![root.attributes, root.resource];
        // For each branch: its place among the nodes, and the call that it is a part of.
        let mut places: Vec<(u32, Option<u32>)> = Vec::with_capacity(tree.branches.len());
        for (at, branch) in tree.branches.iter().enumerate() {
            let (parent, above) = branch.parent.map_or((0, None), |parent| places[parent]);
            let call = if branch.is_call && !branch.row.odd {
                Some(self.add_call(tree, at))
            } else {
                above
            };
            places.push(((self.hour.nodes.len() - first_node) as u32, call));
            for set in [branch.attributes, branch.resource] {
                *self.spans_by_set.entry(set).or_default() += 1;
                if !labels.contains(&set) {
                    labels.push(set);
                }
            }
            *self.spans_by_dropped.entry(branch.row.dropped_keys).or_default() += 1;
            self.note_skew(tree, at);
            if branch.waited {
                self.add_node(tree, at, parent, call);
            }
        }

        let rows =
            || tree.branches.iter().map(|branch| branch.row).chain(tree.strays.iter().copied());
        let known: HashSet<_> = if tree.strays.is_empty() {
            HashSet::new()
        } else {
            rows().map(|row| row.span_id).collect()
        };
        let stray_orphans = tree
            .strays
            .iter()
            .filter(|row| row.parent.is_none_or(|id| !known.contains(&id)))
            .count();
        let trace = Trace {
            id: root.row.trace_id,
            start_ns: root.row.start_ns,
            duration_ns: root.duration_ns(),
            has_root: root.row.parent.is_none(),
            finished: tree.finished,
            failed: root.row.error,
            odd: root.row.odd,
            staged: tree
                .branches
                .iter()
                .any(|branch| self.vocabulary.of_span(branch, Fact::Stage).is_some()),
            weight: root.row.weight,
            nodes: first_node..self.hour.nodes.len(),
            calls: first_call..self.hour.calls.len(),
            labels,
            flaws: Flaws {
                spans: rows().count(),
                odd: rows().filter(|row| row.odd).count(),
                orphans: stray_orphans
                    + tree.branches.iter().filter(|branch| branch.adopted).count(),
                conflicts: rows().filter(|row| row.conflict).count(),
            },
        };
        let (operation, serving) = (self.operation(root.row), self.is_servers_own(tree));
        let counts = self.hour.outline.roots.entry(operation).or_default();
        counts.rootless += usize::from(!trace.has_root);
        counts.traces += usize::from(trace.has_root);
        counts.with_calls += usize::from(trace.has_root && root.holds_call);
        counts.serving += usize::from(trace.has_root && serving);
        counts.failed += usize::from(trace.has_root && trace.failed);
        counts.longest_ns = counts.longest_ns.max(trace.duration_ns);
        self.hour.traces.push(trace);
    }

    /// Whether the root is itself a call, or is Triton's span around one.
    fn is_servers_own(&self, tree: &Tree) -> bool {
        let is_tritons = |&at: &usize| {
            !tree.is_remote(at)
                && self.vocabulary.sets[tree.branches[at].attributes as usize]
                    .contains_key("triton.model_name")
        };
        tree.root().is_call || tree.root().children.iter().any(is_tritons)
    }

    fn add_node(&mut self, tree: &Tree<'a>, at: usize, parent: u32, call: Option<u32>) {
        let branch = &tree.branches[at];
        let mut waited = branch.children.iter().filter(|&&child| tree.branches[child].waited);
        let (first, second) = (waited.next(), waited.next());
        let step = Step {
            stage: branch.stage.clone(),
            operation: self.operation(branch.row),
            is_leaf: first.is_none(),
            is_hop: second.is_none() && first.is_some_and(|&child| tree.is_remote(child)),
        };
        let site = match (
            call.filter(|_| !tree.is_remote(at) || branch.is_call),
            self.process_sites.get(&branch.resource),
        ) {
            (Some(call), _) => self.hour.calls[call as usize].site,
            (None, Some(&site)) => site,
            (None, None) => {
                let site = self.site(tree, at, &[]);
                let site = self.sites.place(site);
                self.process_sites.insert(branch.resource, site);
                site
            }
        };
        let origin = tree.root().start_ns;
        self.hour.nodes.push(Node {
            parent,
            step: self.steps.place(step),
            site,
            start_ns: branch.start_ns - origin,
            end_ns: branch.end_ns - origin,
            own_ns: branch.own_ns,
            path_ns: branch.path_ns,
            call,
            error: branch.row.error,
            cut_short: branch.duration_ns() < branch.row.duration_ns / 10 * 9,
            remote: tree.is_remote(at),
        });
    }

    /// The first of `spans` that states a fact, or else the resource of the span `at`.
    fn fact(&self, tree: &Tree, at: usize, spans: &[usize], fact: Fact) -> Option<Name> {
        let stated = spans
            .iter()
            .find_map(|&span| self.vocabulary.in_set(tree.branches[span].attributes, fact));
        stated.or_else(|| self.vocabulary.in_set(tree.branches[at].resource, fact)).cloned()
    }

    fn site(&mut self, tree: &Tree<'a>, at: usize, spans: &[usize]) -> Site {
        let branch = &tree.branches[at];
        let resource = &self.vocabulary.sets[branch.resource as usize];
        let instance = resource.get("service.instance.id").or_else(|| resource.get("process.pid"));
        let index = self.fact(tree, at, spans, Fact::GpuIndex);
        Site {
            instance: instance.map(|text| text.as_str().into()),
            pod: self.fact(tree, at, spans, Fact::Pod),
            host: self.fact(tree, at, spans, Fact::Host),
            gpu_uuid: self.fact(tree, at, spans, Fact::GpuUuid),
            gpu_index: index.and_then(|index| index.trim_start_matches("cuda:").parse().ok()),
            service: self.vocabulary.word(branch.row.service),
            mapped_gpu: self.vocabulary.mapped_gpu(branch),
            ..Site::default()
        }
    }

    fn add_call(&mut self, tree: &Tree<'a>, at: usize) -> u32 {
        let branch = &tree.branches[at];
        let spans: Vec<usize> =
            tree.within_call(at).into_iter().chain(tree.lineage(at).skip(1)).collect();
        let site = Site {
            model: branch.model.clone(),
            version: self.fact(tree, at, &spans, Fact::Version),
            entry: Some(self.vocabulary.word(branch.row.name)),
            ..self.site(tree, at, &spans)
        };
        if let Some(top) = tree.lineage(at).last().filter(|&top| top != 0) {
            let operation = self.operation(tree.branches[top].row);
            self.hour.outline.servers.insert(operation);
        } else if at == 0
            && branch.children.is_empty()
            && self.vocabulary.of_span(branch, Fact::Model).is_none()
        {
            self.doubtful_calls.insert(self.hour.calls.len());
        }
        let call = Call {
            trace: self.hour.traces.len() as u32,
            site: self.sites.place(site),
            stage: branch.stage.clone(),
            start_ns: branch.row.start_ns,
            duration_ns: branch.row.duration_ns,
            phases: tree.phases(at, &self.vocabulary),
            gap_ns: tree.gap_before(at),
            batch: self
                .fact(tree, at, &spans, Fact::BatchSize)
                .and_then(|size| size.parse().ok())
                .filter(|&size| size > 0),
            error: spans
                .iter()
                .any(|&span| tree.branches[span].row.error && (span >= at || span != 0)),
        };
        self.hour.calls.push(call);
        self.hour.calls.len() as u32 - 1
    }

    /// On a hop that is nearly all the callee's, the two midpoints are the same moment.
    fn note_skew(&mut self, tree: &Tree, at: usize) {
        let Some(callee) = tree.callee(at).map(|callee| &tree.branches[callee]) else { return };
        let (caller, row) = (tree.branches[at].row, callee.row);
        if callee.waited
            && !caller.odd
            && !row.odd
            && (row.duration_ns..=row.duration_ns * 2).contains(&caller.duration_ns)
        {
            let ahead =
                (row.start_ns + row.duration_ns / 2) - (caller.start_ns + caller.duration_ns / 2);
            let host = self
                .vocabulary
                .stated(callee, Fact::Host)
                .cloned()
                .unwrap_or_else(|| row.service.into());
            self.skews.entry(host).or_default().push(ms(ahead));
        }
    }

    fn finish(mut self) -> Hour {
        let calls = self.hour.calls.iter().enumerate();
        let served: HashSet<u32> = calls
            .filter(|(at, _)| !self.doubtful_calls.contains(at))
            .map(|(_, call)| call.site)
            .collect();
        for &at in
            self.doubtful_calls.iter().filter(|&&at| !served.contains(&self.hour.calls[at].site))
        {
            let trace = &mut self.hour.traces[self.hour.calls[at].trace as usize];
            self.hour.nodes[trace.nodes.start].call = None;
            trace.calls = 0..0;
        }
        let outline = &mut self.hour.outline;
        outline.calls = self.hour.calls.len();
        for (set, spans) in self.spans_by_set {
            for key in self.vocabulary.sets[set as usize].keys() {
                *outline.kept_keys.entry(key.clone()).or_default() += spans;
            }
        }
        for (keys, spans) in self.spans_by_dropped {
            for key in serde_json::from_str::<Vec<String>>(keys).unwrap_or_default() {
                *outline.dropped_keys.entry(key).or_default() += spans;
            }
        }
        outline.skew_ms = self
            .skews
            .into_iter()
            .filter_map(|(host, skews)| Some((host, median(skews)?)))
            .collect();
        Hour {
            steps: self.steps.values,
            sites: self.sites.values,
            labels: self.vocabulary.sets,
            ..self.hour
        }
    }
}
