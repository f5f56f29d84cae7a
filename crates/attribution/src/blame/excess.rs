//! How much longer than its baseline each part of a trace took, and what that cost the whole.
//!
//! The longest stage is often innocent, and a slow one beside a slower sibling costs nothing. So
//! the trace is replayed with parts made healthy, and the counterfactual totals are compared.

use crate::site::Cohort;
use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use gpublame_telemetry::time::ms;
use gpublame_trace::{Name, Operation};
use smallvec::SmallVec;

use super::Blamer;
use super::retries::{self, Try};
use crate::history::Level;
use crate::order::{self, MAX_SIBLINGS};
use crate::replicas::CallIndex;
use crate::traces::{Node, Trace};

/// The most stages of one trace that are replayed, those with the largest excess.
const MAX_STAGES: usize = 12;
/// A difference below this is an error of rounding.
const NO_TIME_MS: f64 = 1e-3;

/// What kind of time an excess is.
#[derive(Debug, Clone, Copy)]
pub enum Why {
    /// A model call.
    Call(CallIndex),
    /// A span's self time, which usually takes this.
    SelfTime(Level),
    /// A span whose children are missing, and which usually takes this with them.
    Lost(Level),
    /// A try that failed.
    Retried,
    /// The time before a message that was sent again was taken.
    Backoff,
}

#[derive(Debug, Clone, Copy)]
pub struct Excess {
    /// The indexes among the trace's nodes of the span, and of its earliest child.
    pub node: usize,
    pub first_child: Option<usize>,
    /// A model call beneath the span.
    pub call: Option<CallIndex>,
    pub ms: f64,
    pub why: Why,
    /// The try was thrown away, so all of it is excess.
    pub wasted: bool,
    /// The excess lies in the span's whole duration, and not just in its self time.
    pub whole: bool,
    on_path: bool,
}

impl Excess {
    /// The same time, as nothing but a wait in front of a call.
    pub fn as_a_wait(&self) -> Excess {
        Excess { wasted: false, whole: false, ..*self }
    }
}

#[derive(Debug)]
pub struct Ranked {
    pub stage: Name,
    /// The mean of what curing it alone would have saved, and of what it would have cost had all
    /// else been healthy. Slow siblings hide each other in the first, so the one that ended last
    /// gets the second in full: it stands for the time that they lost together.
    pub score_ms: f64,
}

/// When a span ended, and when it would have, counted from its parent's start.
#[derive(Clone, Copy)]
struct End {
    was_ns: i64,
    would_ms: f64,
}

impl End {
    fn max(self, other: End) -> End {
        End { was_ns: self.was_ns.max(other.was_ns), would_ms: self.would_ms.max(other.would_ms) }
    }
}

pub struct Excesses<'a, 's> {
    context: &'a Blamer<'s>,
    nodes: Cow<'a, [Node]>,
    cohort: &'a Cohort,
    /// The children of each node, by start.
    children: Vec<order::Children>,
    list: Vec<Excess>,
}

/// Asynchronous frameworks lose the context, so a handler's span can stand beside the call that it
/// waits for, and not above it. It then only repeats that call's time.
fn shadows(leaf: &Node, other: &Node) -> bool {
    let apart = (leaf.start_ns() - other.start_ns()).abs() + (leaf.end_ns() - other.end_ns()).abs();
    leaf.call().is_none() && !leaf.remote() && !other.remote() && apart <= other.duration_ns() / 50
}

impl<'a, 's> Excesses<'a, 's> {
    pub fn of(context: &'a Blamer<'s>, trace: &Trace, cohort: &'a Cohort) -> Self {
        let nodes = context.hour.nodes_of(trace);
        let mut children = order::children(&nodes);
        let mut on_path: Vec<bool> = nodes.iter().map(|node| node.path_ns() > 0).collect();
        // The call that each node leads to, if it is the only thing beneath it.
        let mut leads_to: Vec<Option<CallIndex>> =
            nodes.iter().map(|node| context.call_id(node.call()?)).collect();
        for at in (1..nodes.len()).rev() {
            let parent = nodes[at].parent();
            on_path[parent] |= on_path[at];
            leads_to[parent] = leads_to[parent].or(leads_to[at]);
        }

        let mut passed_over = vec![false; nodes.len()];
        for list in &children {
            for pair in list.windows(2) {
                for (one, other) in [(pair[0], pair[1]), (pair[1], pair[0])] {
                    passed_over[one] |= children[one].is_empty()
                        && !children[other].is_empty()
                        && shadows(&nodes[one], &nodes[other]);
                }
            }
        }
        children.iter_mut().for_each(|list| list.retain(|child| !passed_over[*child]));

        let (nodes, tries) = retries::find(context.hour, nodes, &children);
        let mut excesses =
            Excesses { context, nodes: nodes.clone(), cohort, children, list: Vec::new() };
        for (at, node) in nodes.iter().enumerate() {
            passed_over[at] |= at > 0 && passed_over[node.parent()];
            if passed_over[at] {
                continue;
            }
            let wasted = tries[at] == Try::Wasted;
            let (why, ms, whole) = match (
                leads_to[at],
                context.reference.without_its_children(context.hour.class(node), cohort),
            ) {
                (call, _) if wasted => {
                    (call.map_or(Why::Retried, Why::Call), ms(node.duration_ns()), true)
                }
                (Some(call), _) if node.call().is_some() => {
                    let usual = context.usual[call]
                        .as_ref()
                        .map_or(f64::INFINITY, |usual| usual.healthy_total());
                    (Why::Call(call), ms(node.duration_ns()) - usual, true)
                }
                (_, Some(usual)) => (Why::Lost(usual), ms(node.duration_ns()) - usual.ms, true),
                (call, None) => {
                    let usual = excesses.usual_own(node);
                    let ms = ms(node.self_ns()) - usual.ms;
                    // The gap in front of a call may have turned out to be its queue.
                    let queued = call
                        .filter(|&call| context.work.served[call].unseen_ms > ms / 2.0 && ms > 0.0);
                    let is_backoff = tries[at] == Try::Again && context.hour.class(node).is_hop;
                    (
                        queued.map_or(
                            if is_backoff { Why::Backoff } else { Why::SelfTime(usual) },
                            Why::Call,
                        ),
                        ms,
                        false,
                    )
                }
            };
            passed_over[at] = whole;
            if ms > 0.0 {
                excesses.list.push(Excess {
                    node: at,
                    first_child: excesses.children[at].first().copied(),
                    call: leads_to[at],
                    ms,
                    why,
                    wasted,
                    whole,
                    on_path: on_path[at] || (tries[at] != Try::Only && on_path[node.parent()]),
                });
            }
        }
        excesses
    }

    /// With no history a span is taken to be as it always is, unless it failed.
    fn usual_own(&self, node: &Node) -> Level {
        let unknown = Level {
            ms: if node.error() { 0.0 } else { ms(node.self_ns()) },
            spread: 0.0,
            count: 0,
        };
        self.context
            .reference
            .self_time(self.context.hour.class(node), self.cohort)
            .unwrap_or(unknown)
    }

    /// The excesses beneath a node.
    pub fn beneath(&self, top: usize) -> impl Iterator<Item = &Excess> {
        let mut is_beneath = vec![false; self.nodes.len()];
        for (at, node) in self.nodes.iter().enumerate().skip(top + 1) {
            is_beneath[at] = node.parent() == top || is_beneath[node.parent()];
        }
        self.list.iter().filter(move |excess| is_beneath[excess.node])
    }

    fn stage(&self, excess: &Excess) -> &'a Name {
        &self.context.hour.class(&self.nodes[excess.node]).stage
    }

    /// The trace's length with so much cut from each excess.
    pub fn total_without(&self, cut_ms: impl Fn(&Excess) -> f64) -> f64 {
        let mut cuts = vec![(0.0, false); self.nodes.len()];
        self.list.iter().for_each(|excess| cuts[excess.node] = (cut_ms(excess), excess.whole));
        let mut lengths = vec![0.0; self.nodes.len()];
        for (at, node) in self.nodes.iter().enumerate().rev() {
            let (cut, whole) = cuts[at];
            lengths[at] = match whole || self.children[at].is_empty() {
                true => ms(node.duration_ns()) - cut,
                false => {
                    self.replay(at, 1.0 - cut / ms(node.self_ns()).max(cut).max(1e-9), &lengths)
                }
            };
        }
        lengths[0]
    }

    /// A span's length if its children had these lengths, and its self time were multiplied by `pace`.
    fn replay(&self, at: usize, pace: f64, lengths: &[f64]) -> f64 {
        let (node, children, order) =
            (&self.nodes[at], &self.children[at], &self.context.hour.order);
        let start = End { was_ns: node.start_ns(), would_ms: 0.0 };
        let after = |ready: End, time_ns: i64| {
            ready.would_ms
                + ms(time_ns - ready.was_ns) * if time_ns > ready.was_ns { pace } else { 1.0 }
        };
        let (mut running, mut ends) = (BinaryHeap::new(), SmallVec::<[End; 16]>::new());
        // Of each kind of sibling, this has the last that has ended, and the latest end of them all.
        let mut ended = SmallVec::<[(&Node, End); 16]>::new();
        for (turn, &child) in children.iter().enumerate() {
            let span = &self.nodes[child];
            while let Some(&Reverse((done_by, earlier))) = running.peek()
                && done_by <= span.start_ns()
            {
                running.pop();
                let (sibling, end): (&Node, End) = (&self.nodes[children[earlier]], ends[earlier]);
                let alike =
                    ended.iter().position(|(other, _)| order.kind(other) == order.kind(sibling));
                let before =
                    alike.or((ended.len() == MAX_SIBLINGS).then_some(0)).map(|at| ended.remove(at));
                ended.push((sibling, before.map_or(end, |(_, before)| before.max(end))));
            }
            let awaited = ended.iter().filter(|(sibling, _)| order.waits(span, sibling));
            let ready = awaited.fold(start, |ready, (_, end)| ready.max(*end));
            running
                .extend((turn + 1 < children.len()).then(|| Reverse((order::done_by(span), turn))));
            ends.push(End {
                was_ns: span.end_ns(),
                would_ms: after(ready, span.start_ns()).max(0.0) + lengths[child],
            });
        }
        after(ends.into_iter().fold(start, End::max), node.end_ns())
    }

    /// The stages that cost time, the worst first.
    pub fn rank_stages(&self) -> Vec<Ranked> {
        let mut sums: BTreeMap<&Name, f64> = BTreeMap::new();
        self.list
            .iter()
            .for_each(|excess| *sums.entry(self.stage(excess)).or_default() += excess.ms);
        let mut stages = Vec::from_iter(sums.into_iter().map(|(stage, sum)| (sum, stage)));
        stages.sort_by(|(a, _), (b, _)| b.total_cmp(a));

        let curing = |cured: &dyn Fn(&Name) -> bool| {
            self.total_without(|excess| if cured(self.stage(excess)) { excess.ms } else { 0.0 })
        };
        let (as_it_was, healthy) = (curing(&|_| false), curing(&|_| true));
        let rank = |&(_, stage): &(f64, &Name)| {
            let (saves_ms, costs_ms) = (
                as_it_was - curing(&|other| other == stage),
                curing(&|other| other != stage) - healthy,
            );
            let (mean_ms, ended_last) = ((saves_ms + costs_ms) / 2.0, saves_ms > NO_TIME_MS);
            let score_ms = if ended_last { mean_ms.max(costs_ms) } else { mean_ms };
            Ranked { stage: stage.clone(), score_ms }
        };
        let mut ranking: Vec<Ranked> = stages
            .iter()
            .take(MAX_STAGES)
            .map(rank)
            .filter(|stage| stage.score_ms > NO_TIME_MS)
            .collect();
        ranking.sort_by(|a, b| b.score_ms.total_cmp(&a.score_ms));
        ranking
    }

    /// A stage's excesses on the critical path, or all of them if none is on it.
    pub fn in_stage<'n>(&'n self, stage: &'n Name) -> impl Iterator<Item = &'n Excess> {
        let own = move || self.list.iter().filter(move |excess| self.stage(excess) == stage);
        let any_on_path = own().any(|excess| excess.on_path);
        own().filter(move |excess| excess.on_path || !any_on_path)
    }

    /// The span of a stage whose self time grew most, within the calls of a model if it has any.
    pub fn grew_most(&self, stage: &Name, model: Option<&Name>) -> Operation {
        let hour = self.context.hour;
        let of_model =
            |node: &Node| node.call().is_some() && hour.site(node.site).model.as_ref() == model;
        let growth = |node: &Node| ms(node.self_ns()) - self.usual_own(node).ms;
        let in_stage = self.nodes.iter().filter(|node| hour.class(node).stage == *stage);
        let node = in_stage
            .max_by(|a, b| of_model(a).cmp(&of_model(b)).then(growth(a).total_cmp(&growth(b))));
        hour.class(node.unwrap_or(&self.nodes[0])).operation.clone()
    }
}
