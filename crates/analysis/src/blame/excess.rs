//! How much longer than usual each part of a trace took, and what curing it would have saved.
//!
//! The longest stage is often innocent, and a slow one beside a slower sibling costs nothing. So
//! the trace is replayed with parts made healthy, and the totals are compared.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use gpublame_telemetry::time::ms;

use super::Scene;
use super::retries::{self, Try};
use crate::reduce::{Name, Node, Operation, Trace};
use crate::work::baseline::Typical;
use gpublame_trace::tree::path::leeway_ns;

/// With fewer earlier times than this, "usual" is a guess.
pub const LEAST_HISTORY: usize = 10;
/// The most stages of one trace that are replayed, those with the largest excess.
const MAX_STAGES: usize = 12;

#[derive(Debug, Clone, Copy)]
pub enum Why {
    /// A model call, by its place in the scene's work.
    Call(usize),
    /// A span's own time, which usually takes this.
    Own(Typical),
    /// A span whose children are missing, and which usually takes this with them.
    Lost(Typical),
    /// A try that failed.
    Retried,
    /// The time before a message that was sent again was taken.
    Backoff,
}

#[derive(Debug, Clone, Copy)]
pub struct Excess {
    /// Its place among the trace's nodes.
    pub node: usize,
    pub ms: f64,
    pub why: Why,
    /// The try was thrown away, so all of it is excess.
    pub wasted: bool,
    /// The node is cured as a whole, and not just in its own time.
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
    /// else been healthy. Two slow siblings hide each other in the first, and neither does in the second.
    pub score_ms: f64,
}

pub struct Excesses<'a, 's> {
    scene: &'a Scene<'s>,
    nodes: Cow<'a, [Node]>,
    group: &'a Option<Name>,
    /// For each node, by start.
    children: Vec<Vec<usize>>,
    list: Vec<Excess>,
}

/// Asynchronous frameworks lose the context, so a handler's span can stand beside the call that it
/// waits for, and not above it. It then only repeats that call's time.
fn shadows(leaf: &Node, other: &Node) -> bool {
    let apart = (leaf.start_ns() - other.start_ns()).abs() + (leaf.end_ns() - other.end_ns()).abs();
    leaf.call().is_none() && !leaf.remote() && !other.remote() && apart <= other.duration_ns() / 50
}

impl<'a, 's> Excesses<'a, 's> {
    pub fn of(scene: &'a Scene<'s>, trace: &Trace, group: &'a Option<Name>) -> Self {
        let nodes = scene.hour.nodes_of(trace);
        let mut children = vec![Vec::new(); nodes.len()];
        let mut on_path: Vec<bool> = nodes.iter().map(|node| node.path_ns() > 0).collect();
        // The call that each node leads to, if it is the only thing beneath it.
        let mut leads_to: Vec<Option<usize>> =
            nodes.iter().map(|node| scene.work.place(node.call()?)).collect();
        for at in (1..nodes.len()).rev() {
            let parent = nodes[at].parent();
            children[parent].push(at);
            on_path[parent] |= on_path[at];
            leads_to[parent] = leads_to[parent].or(leads_to[at]);
        }
        children
            .iter_mut()
            .for_each(|list| list.sort_by_key(|&child| (nodes[child].start_ns(), child)));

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
        children.iter_mut().for_each(|list| list.retain(|&child| !passed_over[child]));

        let (nodes, tries) = retries::find(scene.hour, nodes, &children);
        let mut excesses =
            Excesses { scene, nodes: nodes.clone(), group, children, list: Vec::new() };
        for (at, node) in nodes.iter().enumerate() {
            passed_over[at] |= at > 0 && passed_over[node.parent()];
            if passed_over[at] {
                continue;
            }
            let wasted = tries[at] == Try::Wasted;
            let (why, ms, whole) = match (
                leads_to[at],
                scene.baseline.without_its_children(scene.hour.step(node), group),
            ) {
                (call, _) if wasted => {
                    (call.map_or(Why::Retried, Why::Call), ms(node.duration_ns()), true)
                }
                (Some(call), _) if node.call().is_some() => {
                    let usual =
                        scene.usual[call].as_ref().map_or(f64::INFINITY, |usual| usual.total());
                    (Why::Call(call), ms(node.duration_ns()) - usual, true)
                }
                (_, Some(usual)) => (Why::Lost(usual), ms(node.duration_ns()) - usual.ms, true),
                (call, None) => {
                    let usual = excesses.usual_own(node);
                    let ms = ms(node.own_ns()) - usual.ms;
                    // The gap in front of a call may have turned out to be its queue.
                    let queued = call
                        .filter(|&call| scene.work.served[call].unseen_ms > ms / 2.0 && ms > 0.0);
                    let is_backoff = tries[at] == Try::Again && scene.hour.step(node).is_hop;
                    (
                        queued.map_or(
                            if is_backoff { Why::Backoff } else { Why::Own(usual) },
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
    fn usual_own(&self, node: &Node) -> Typical {
        let unknown = Typical {
            ms: if node.error() { 0.0 } else { ms(node.own_ns()) },
            spread: 0.0,
            count: 0,
        };
        self.scene.baseline.own(self.scene.hour.step(node), self.group).unwrap_or(unknown)
    }

    /// The excesses beneath a node.
    pub fn beneath(&self, top: usize) -> impl Iterator<Item = &Excess> {
        let ancestors = |at| {
            std::iter::successors(Some(at), |&at: &usize| (at > 0).then(|| self.nodes[at].parent()))
        };
        self.list.iter().filter(move |excess| {
            ancestors(excess.node)
                .skip(1)
                .take_while(|&above| above >= top)
                .any(|above| above == top)
        })
    }

    fn stage(&self, excess: &Excess) -> &'a Name {
        &self.scene.hour.step(&self.nodes[excess.node]).stage
    }

    /// The trace's length with so much cut from each excess. A span is taken to have waited for all
    /// siblings that ended before it began.
    pub fn total_without(&self, cut_ms: impl Fn(&Excess) -> f64) -> f64 {
        let mut cuts = vec![(0.0, false); self.nodes.len()];
        self.list.iter().for_each(|excess| cuts[excess.node] = (cut_ms(excess), excess.whole));
        let mut lengths = vec![0.0; self.nodes.len()];
        for (at, node) in self.nodes.iter().enumerate().rev() {
            let (cut, whole) = cuts[at];
            if whole || self.children[at].is_empty() {
                lengths[at] = ms(node.duration_ns()) - cut;
                continue;
            }
            let pace = 1.0 - cut / ms(node.own_ns()).max(cut).max(1e-9);
            let paced = |gap_ns: i64| ms(gap_ns) * if gap_ns > 0 { pace } else { 1.0 };
            // When the siblings so far were all done, as it was and as it would have been.
            let (mut was_ready, mut ready) = (node.start_ns(), 0.0f64);
            let mut running = BinaryHeap::new();
            let mut ends = Vec::new();
            for &child in &self.children[at] {
                let span = &self.nodes[child];
                while let Some(&Reverse((done_by, place))) = running.peek()
                    && done_by <= span.start_ns()
                {
                    running.pop();
                    let (was, would): (i64, f64) = ends[place];
                    (was_ready, ready) = (was_ready.max(was), ready.max(would));
                }
                let leeway = leeway_ns(span.duration_ns(), span.remote());
                running.push(Reverse((span.end_ns() - leeway, ends.len())));
                ends.push((
                    span.end_ns(),
                    (ready + paced(span.start_ns() - was_ready)).max(0.0) + lengths[child],
                ));
            }
            let (was_done, done) = ends
                .iter()
                .fold((node.start_ns(), 0.0f64), |(a, b), end| (a.max(end.0), b.max(end.1)));
            lengths[at] = done + paced(node.end_ns() - was_done);
        }
        lengths[0]
    }

    /// The stages that cost time, the worst first.
    pub fn rank_stages(&self) -> Vec<Ranked> {
        let stages: BTreeSet<&Name> = self.list.iter().map(|excess| self.stage(excess)).collect();
        let sum = |stage: &Name| {
            self.list
                .iter()
                .filter(|excess| self.stage(excess) == stage)
                .map(|excess| excess.ms)
                .sum::<f64>()
        };
        let mut stages: Vec<(f64, &Name)> =
            stages.into_iter().map(|stage| (sum(stage), stage)).collect();
        stages.sort_by(|a, b| b.0.total_cmp(&a.0));

        let curing = |cured: &dyn Fn(&Name) -> bool| {
            self.total_without(|excess| if cured(self.stage(excess)) { excess.ms } else { 0.0 })
        };
        let (as_it_was, healthy) = (curing(&|_| false), curing(&|_| true));
        let rank = |&(_, stage): &(f64, &Name)| {
            let (saves_ms, costs_ms) = (
                as_it_was - curing(&|other| other == stage),
                curing(&|other| other != stage) - healthy,
            );
            Ranked { stage: stage.clone(), score_ms: (saves_ms + costs_ms) / 2.0 }
        };
        let mut ranking: Vec<Ranked> = stages
            .iter()
            .take(MAX_STAGES)
            .map(rank)
            .filter(|stage| stage.score_ms > 1e-3)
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

    /// The span of a stage whose own time grew most, within the calls of a model if it has any.
    pub fn grew_most(&self, stage: &Name, model: Option<&Name>) -> Operation {
        let hour = self.scene.hour;
        let of_model =
            |node: &Node| node.call().is_some() && hour.site(node.site).model.as_ref() == model;
        let growth = |node: &Node| ms(node.own_ns()) - self.usual_own(node).ms;
        let in_stage = self.nodes.iter().filter(|node| hour.step(node).stage == *stage);
        let node = in_stage
            .max_by(|a, b| of_model(a).cmp(&of_model(b)).then(growth(a).total_cmp(&growth(b))));
        hour.step(node.unwrap_or(&self.nodes[0])).operation.clone()
    }
}
