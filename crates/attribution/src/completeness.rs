//! How complete the spans of each stage are, minute by minute.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_telemetry::stats::{IntervalSet, fraction};
use gpublame_telemetry::time::{MINUTE, Window};
use gpublame_trace::{Name, SpanRole};

use rustc_hash::FxHashMap;

use crate::context::HourContext;
use crate::rules::Lack;
use crate::traces::{HourTraces, SpanClass, Trace};

/// From this share of calls with no server span, a replica that seems free may have been busy.
const MISSING: f64 = 0.05;
/// One call without its span may have gone to a worker that was killed, and says nothing of the others.
const LEAST_MISSING: usize = 3;

#[derive(Debug, Default, Clone, Copy)]
struct Calls {
    all: usize,
    missing: usize,
}

#[derive(Debug, Default)]
pub struct Completeness<'a> {
    /// The calls to traced servers, by stage and minute.
    calls: BTreeMap<(&'a Name, i64), Calls>,
    /// The number of children that most spans of a class have.
    usual_children: FxHashMap<&'a SpanClass, usize>,
    /// Most GPUs do far more work than traces show.
    seems_sampled: bool,
    /// The GPUs that are left once every traced replica has its own.
    pub spare_gpus: usize,
}

/// The whole hour counts, since spans may be lost through all of a fault.
fn usual_children(hour: &HourTraces) -> FxHashMap<&SpanClass, usize> {
    let mut families = vec![BTreeMap::<usize, usize>::new(); hour.classes.len()];
    let mut children = Vec::new();
    for nodes in hour.traces.iter().filter(|trace| !trace.failed).map(|trace| hour.nodes_of(trace))
    {
        children.clear();
        children.resize(nodes.len(), 0);
        nodes.iter().skip(1).for_each(|node| children[node.parent()] += 1);
        for (node, &size) in nodes.iter().zip(&children).filter(|(_, size)| **size > 0) {
            *families[node.class as usize].entry(size).or_default() += 1;
        }
    }
    let of_most = |sizes: BTreeMap<usize, usize>| {
        let all: usize = sizes.values().sum();
        sizes.into_iter().find(|(_, spans)| 2 * spans > all).map(|(size, _)| size)
    };
    let classes = hour.classes.iter().zip(families);
    classes.filter_map(|(class, sizes)| Some((class, of_most(sizes)?))).collect()
}

impl<'a> Completeness<'a> {
    /// That of the traces which ran at some times.
    pub fn of(context: &HourContext<'a>, times: &IntervalSet) -> Completeness<'a> {
        let mut found =
            Completeness { usual_children: usual_children(context.hour), ..Default::default() };
        let mut classes = context.hours.iter().flat_map(|hour| &hour.classes);
        let may_lack_any = classes.any(|class| class.role == SpanRole::Unanswered);
        for &hour in context.hours.iter().filter(|_| may_lack_any) {
            let mut by_class = BTreeMap::<(u32, i64), Calls>::new();
            let is_near = |trace: &&Trace| times.within(trace.start_ns, trace.end_ns() + 1) > 0;
            for trace in hour.traces.iter().filter(is_near) {
                for node in &*hour.nodes_of(trace) {
                    let class = hour.class(node);
                    let is_missing = class.role == SpanRole::Unanswered && !node.error();
                    if is_missing || class.is_hop {
                        let minute = trace.during(node).since.div_euclid(MINUTE);
                        let calls = by_class.entry((node.class, minute)).or_default();
                        calls.all += 1;
                        calls.missing += usize::from(is_missing);
                    }
                }
            }
            for ((class, minute), own) in by_class {
                let stage = &hour.classes[class as usize].stage;
                let calls = found.calls.entry((stage, minute)).or_default();
                calls.all += own.all;
                calls.missing += own.missing;
            }
        }
        let replicas = &context.work.replicas;
        let joined = BTreeSet::from_iter(replicas.iter().filter_map(|replica| replica.join.gpu()));
        let untraced = joined.iter().filter(|gpu| context.gpus.is_mostly_untraced(gpu)).count();
        found.seems_sampled = 2 * untraced > joined.len();
        if replicas.iter().all(|replica| replica.join.gpu().is_some()) {
            found.spare_gpus =
                context.inventory.gpus.keys().filter(|gpu| !joined.contains(gpu)).count();
        }
        found
    }

    /// What the traces of a stage lacked in the minutes around a window. `is_weighted` says that their sampling is stated.
    pub fn lack(&self, stage: &Name, during: Window, is_weighted: bool) -> Option<Lack> {
        let around = during.widened(MINUTE / 2);
        let minutes = around.since.div_euclid(MINUTE)..=around.until.div_euclid(MINUTE);
        let near = self.calls.range((stage, *minutes.start())..=(stage, *minutes.end()));
        let (all, missing) =
            near.fold((0, 0), |sums, (_, own)| (sums.0 + own.all, sums.1 + own.missing));
        let share = fraction(missing, all);
        if missing >= LEAST_MISSING && share >= MISSING {
            return Some(Lack::ServerSpans(share));
        }
        (self.seems_sampled && !is_weighted).then_some(Lack::Traces)
    }

    /// Whether a span has fewer children than most of its class.
    pub fn lacks_children(&self, class: &SpanClass, children: usize) -> bool {
        self.usual_children.get(class).is_some_and(|&usual| children < usual)
    }
}
