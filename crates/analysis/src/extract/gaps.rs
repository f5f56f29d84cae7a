//! What an hour's traces lack, which shows only beside one another.

use gpublame_attribution::traces::{HourTraces, Trace};
use gpublame_telemetry::stats::share;
use gpublame_trace::flaws::Flaw;
use gpublame_trace::roots::RootCounts;
use gpublame_trace::{Interner, Query, Symbol, Tree, UsualParts};
use rustc_hash::{FxHashMap, FxHashSet};

use super::shape::{Kinds, Shape, Top};

/// If this share of an hour's traces lack a root or a part, a sampler left them out. A process that
/// is killed loses only its last few seconds.
const SAMPLED_OUT: f64 = 0.2;

/// The traces whose top is one operation.
#[derive(Default)]
struct Root {
    counts: RootCounts,
    /// The counts, the span's name and the indexes of those whose caller may export no span.
    uncalled: RootCounts,
    name: Symbol,
    uncalled_traces: Vec<usize>,
    /// The indexes of those that state a weight of 1.
    surely_kept: Vec<usize>,
}

/// A trace of several parts, with the indexes of its root and of its progress among the kinds'.
struct InParts {
    trace: usize,
    root: usize,
    progress: usize,
}

#[derive(Default)]
pub struct Gaps {
    /// The configured key.
    key: Option<String>,
    /// Whether each list of dropped keys has that one.
    lists_key: FxHashMap<Symbol, bool>,
    roots: Vec<Root>,
    in_parts: Vec<InParts>,
}

impl Gaps {
    pub fn new(key: Option<&str>) -> Gaps {
        Gaps { key: key.map(String::from), ..Gaps::default() }
    }

    /// Notes the hour's trace with the index `trace`.
    pub fn add(
        &mut self,
        trace: usize,
        tree: &Tree,
        shape: &Shape,
        shares_a_trace: bool,
        interner: &Interner,
    ) {
        let of_the_key = self.flaw_of_the_key(tree, interner);
        let root = shape.root as usize;
        self.roots.resize_with(self.roots.len().max(root + 1), Root::default);
        self.in_parts.extend(shape.progress.map(|at| InParts {
            trace,
            root,
            progress: at as usize,
        }));
        let own = &mut self.roots[root];
        let row = tree.root().row;
        match shape.top(tree) {
            Top::Uncalled => {
                own.uncalled.count(tree, shape.role, true, interner);
                own.uncalled_traces.push(trace);
                own.name = row.name;
            }
            top => own.counts.count(tree, shape.role, top == Top::Root, interner),
        }
        let flaws = [
            shares_a_trace.then_some(Flaw::SharesATrace),
            shape.has_untraced_work.then_some(Flaw::UntracedWork),
            of_the_key,
        ];
        flaws.into_iter().flatten().for_each(|flaw| own.counts.flaws.note(flaw, row.start_ns));
        own.surely_kept.extend((row.weight == Some(1.0)).then_some(trace));
        // A timeout makes a step in the durations too, so a trace with an error is left out.
        if row.weight.is_none() && !tree.branches.iter().any(|span| span.row.error) {
            own.counts.flaws.note_duration(tree.root().duration_ns());
        }
    }

    fn flaw_of_the_key(&mut self, tree: &Tree, interner: &Interner) -> Option<Flaw> {
        let key = self.key.as_ref()?;
        if tree.is_session() {
            return (tree.root().children.len() == 1).then_some(Flaw::Alone);
        }
        let has_key = tree.branches.iter().any(|node| {
            let dropped = node.row.dropped_keys;
            let lists_key = || {
                serde_json::from_str::<Vec<String>>(interner.name(dropped))
                    .is_ok_and(|keys| keys.contains(key))
            };
            *self.lists_key.entry(dropped).or_insert_with(lists_key)
                || interner.sets[node.row.attributes as usize].contains_key(key)
        });
        Some(if has_key { Flaw::Unhashed } else { Flaw::Keyless })
    }

    /// Marks the hour's traces, and gives the counts of each of the kinds' roots.
    pub fn finish(mut self, hour: &mut HourTraces, kinds: &Kinds) -> Vec<RootCounts> {
        for (root, &(service, _)) in self.roots.iter_mut().zip(&kinds.roots) {
            // If other traces show its caller, then these have lost theirs.
            if kinds.callees.contains(&(service, root.name)) {
                root.counts.add(&root.uncalled.without_roots());
            } else {
                root.counts.add(&root.uncalled);
                root.uncalled_traces.iter().for_each(|&trace| hour.traces[trace].has_root = true);
            }
            // A weight of 1 on only some of a root's traces is a tail sampler's, and so the last word.
            if root.surely_kept.len() < root.counts.traces + root.counts.rootless {
                root.surely_kept.iter().for_each(|&at| hour.traces[at].weight = Query::SURELY_KEPT);
            }
        }
        self.find_missing_parts(hour, kinds);
        let is_served =
            |trace: &&Trace| hour.calls_of(trace).iter().any(|call| call.ignores_sampling);
        let served = hour.traces.iter().filter(is_served);
        let callers_missing = served.map(|trace| trace.ignores_sampling && !trace.has_root);
        // With no caller at all, it is the callers' spans that do not arrive.
        hour.has_unsampled_callers =
            share(callers_missing).is_some_and(|share| (SAMPLED_OUT..1.0).contains(&share));
        self.roots.into_iter().map(|root| root.counts).collect()
    }

    fn find_missing_parts(&mut self, hour: &mut HourTraces, kinds: &Kinds) {
        let mut usual = UsualParts::default();
        self.in_parts.iter().for_each(|own| usual.learn(&kinds.progress[own.progress]));
        let lacks = Vec::from_iter(kinds.progress.iter().map(|progress| usual.lacks(progress)));
        let whole = self.in_parts.iter().filter(|own| !lacks[own.progress]);
        let first_steps = FxHashSet::from_iter(whole.map(|own| own.root));
        for own in &self.in_parts {
            let progress = &kinds.progress[own.progress];
            let trace = &mut hour.traces[own.trace];
            trace.lacks_a_part = lacks[own.progress];
            trace.is_stalled = progress.is_stalled();
            if trace.lacks_a_part
                && trace.is_session
                && !progress.has_unanswered()
                && first_steps.contains(&own.root)
            {
                self.roots[own.root].counts.flaws.note(Flaw::Abandoned, trace.start_ns);
            }
        }
        let lacking = self.in_parts.iter().map(|own| lacks[own.progress]);
        hour.is_sampled_apart = hour.is_joined && share(lacking) >= Some(SAMPLED_OUT);
    }
}
