//! Why one verification was slow.
//!
//! The stage to blame is the one whose cure would have saved most. Its excess is then traced to
//! suspects, and each suspect is held against the evidence. A cause needs both a symptom in the
//! calls and evidence for it; with either missing the cause is unknown.

mod call;
mod excess;
mod finding;
mod gpu_causes;
mod gpu_watch;
mod hops;
mod load;
mod slowdown;

use std::cell::OnceCell;
use std::collections::BTreeMap;

use gpublame_telemetry::text::{exact_millis, millis};
use gpublame_telemetry::time::ms;

pub use finding::{Cause, Confidence, Finding};
pub use gpu_watch::Watch;

use crate::Query;
use crate::gpu::{Fleet, JoinedBy, Roster};
use crate::reduce::{Hour, Name, Node, Operation, Trace};
use crate::work::baseline::{Baseline, Usual};
use crate::work::episodes::{self, Episode};
use crate::work::{Work, group};
use excess::{Excess, Excesses, Why};

/// A stage, or a cause within it, is clearly the one if it weighs this many times the next.
const CLEAR_LEAD: f64 = 2.0;
/// Where even a healthy run misses the budget, an excess below this share of the total is beside the point.
const MINOR_EXCESS: f64 = 0.2;

/// The answer for one verification.
#[derive(Debug, Clone)]
pub struct Blame {
    pub stage: Name,
    pub model: Option<Name>,
    pub operation: Operation,
    pub finding: Finding,
    /// What it would have taken without this cause, and with everything healthy.
    pub cured_ms: f64,
    pub healthy_ms: f64,
}

/// An hour with all that surrounds it.
pub struct Scene<'a> {
    pub query: &'a Query,
    pub roster: &'a Roster,
    pub hour: &'a Hour,
    /// The hour itself, and its neighbours.
    hours: Vec<&'a Hour>,
    pub work: Work,
    baseline: Baseline,
    /// By call, as in `work`.
    pub usual: Vec<Option<Usual>>,
    episodes: Vec<Episode>,
    findings: Vec<OnceCell<Finding>>,
    pub watch: Watch<'a>,
    /// Whether any span in the store names a model.
    has_models: bool,
    hops: OnceCell<hops::Hops>,
    traffic: OnceCell<load::Traffic>,
    /// The commonest model of each stage, and stage of each model.
    stage_models: OnceCell<Vec<(Name, Name)>>,
}

/// What a [`Scene`] is made of.
pub struct Setting<'a> {
    pub query: &'a Query,
    pub roster: &'a Roster,
    /// The hour itself first.
    pub hours: Vec<&'a Hour>,
    /// In the order of time.
    pub fleets: Vec<&'a Fleet>,
    pub work: Work,
    pub baseline: Baseline,
    pub has_models: bool,
}

/// A share of a stage's excess, with its explanation.
struct Charge {
    ms: f64,
    model: Option<Name>,
    /// The span or the end of a hop to name, unless it is the call's span that grew most.
    operation: Option<Operation>,
    finding: Finding,
}

impl<'a> Scene<'a> {
    pub fn new(
        Setting { query, roster, hours, fleets, work, baseline, has_models }: Setting<'a>,
    ) -> Self {
        let usual = baseline.usual_for_all(&work);
        let episodes = episodes::find(&work, &usual);
        Scene {
            query,
            roster,
            hour: hours[0],
            hours,
            watch: Watch::new(fleets, roster, &work, &episodes),
            findings: vec![OnceCell::new(); episodes.len()],
            work,
            baseline,
            usual,
            episodes,
            has_models,
            hops: OnceCell::new(),
            traffic: OnceCell::new(),
            stage_models: OnceCell::new(),
        }
    }

    /// Blames a trace of the hour.
    pub fn blame(&self, trace: &Trace) -> Blame {
        let group = group(self.hour, trace, self.query);
        let excesses = Excesses::of(self, trace, &group);
        let (total_ms, budget_ms) = (ms(trace.duration_ns), ms(self.query.budget_ns));
        let healthy_ms = excesses.total_without(|_| true);
        let ranking = excesses.rank_stages();
        let is_hopeless = healthy_ms > budget_ms;
        let worst = ranking
            .first()
            .filter(|_| !is_hopeless || total_ms - healthy_ms > MINOR_EXCESS * total_ms);
        let Some(worst) = worst else { return self.blame_length(trace, healthy_ms) };

        let charges = excesses.in_stage(&worst.stage).flat_map(|excess| self.charge(trace, excess));
        let mut suspects: BTreeMap<_, (f64, Charge)> = BTreeMap::new();
        let mut all_ms = 0.0;
        for charge in charges {
            let service = charge.operation.as_ref().map(|operation| operation.service.clone());
            let gpu = charge.finding.gpu.clone().filter(|_| charge.finding.cause.is_of_a_gpu());
            let (key, ms) = ((charge.finding.cause, gpu, charge.model.clone(), service), charge.ms);
            all_ms += ms;
            let before = suspects.remove(&key);
            let sum = ms + before.as_ref().map_or(0.0, |before| before.0);
            suspects.insert(
                key,
                (
                    sum,
                    before
                        .map(|before| before.1)
                        .filter(|before| before.ms >= ms)
                        .unwrap_or(charge),
                ),
            );
        }
        let of_cause = |cause| {
            suspects.iter().filter(|(key, _)| key.0 == cause).map(|(_, (ms, _))| ms).sum::<f64>()
        };
        let first = suspects.values().max_by(|a, b| a.0.total_cmp(&b.0));
        let Some((suspect_ms, charge)) = first else { return self.blame_length(trace, healthy_ms) };

        let mut finding = charge.finding.clone();
        let cause_ms =
            if finding.cause.is_of_a_gpu() { *suspect_ms } else { of_cause(finding.cause) };
        let rival = ranking.get(1).filter(|next| worst.score_ms < CLEAR_LEAD * next.score_ms);
        if let Some(rival) = rival {
            finding.doubt(&format!(
                "{} was also {} slower than usual.",
                rival.stage,
                millis(rival.score_ms)
            ));
        }
        if cause_ms < CLEAR_LEAD * (all_ms - cause_ms) {
            finding.doubt(&format!(
                "That explains {} of the stage's excess of {}.",
                millis(cause_ms),
                millis(all_ms)
            ));
        }
        if rival.is_some() && cause_ms < all_ms - cause_ms {
            finding.confidence = Confidence::Low;
        }
        if is_hopeless {
            finding.doubt(&self.hopeless(healthy_ms));
        }
        let stage = self.usual_stage(&worst.stage);
        Blame {
            model: charge.model.clone().or_else(|| self.model_of(trace, &stage)),
            operation: charge
                .operation
                .clone()
                .unwrap_or_else(|| excesses.grew_most(&worst.stage, charge.model.as_ref())),
            stage,
            finding,
            cured_ms: total_ms - worst.saves_ms.min(cause_ms),
            healthy_ms,
        }
    }

    fn hopeless(&self, healthy_ms: f64) -> String {
        format!(
            "Even a healthy run takes {}, more than the budget of {}.",
            millis(healthy_ms),
            exact_millis(ms(self.query.budget_ns))
        )
    }

    /// Nothing was slower than usual, so the longest stage is all that can be named.
    fn blame_length(&self, trace: &Trace, healthy_ms: f64) -> Blame {
        let nodes = self.hour.nodes_of(trace);
        let mut on_path: BTreeMap<&Name, i64> = BTreeMap::new();
        nodes.iter().for_each(|node| {
            *on_path.entry(&self.hour.step(node).stage).or_default() += node.path_ns
        });
        let length = |node: &&Node| (on_path[&self.hour.step(node).stage], node.path_ns);
        let node = nodes.iter().max_by_key(length).unwrap_or(&nodes[0]);
        let step = self.hour.step(node);
        let model = self.model_of(trace, &step.stage);
        let call = node.call.and_then(|call| self.work.place(call as usize));

        let share = format!(
            "{} is the longest stage, with {}.",
            step.stage,
            millis(ms(on_path[&step.stage]))
        );
        let evidence = match self.baseline.own(step, &None) {
            _ if trace.duration_ns <= self.query.budget_ns => {
                format!("Nothing was slower than usual. {share}")
            }
            Some(usual) if usual.count >= excess::LEAST_HISTORY => {
                format!("{} {share}", self.hopeless(healthy_ms))
            }
            _ => format!("There are too few other verifications to tell what is usual. {share}"),
        };
        let next_step = format!(
            "Make {} faster, run stages side by side, or raise the budget; if this was an incident, import the hours before it.",
            step.stage
        );
        let cause =
            if model.is_none() { self.cause_without_model(trace, node) } else { Cause::Unknown };
        let plain = || Finding {
            gpu: call.and_then(|call| self.gpu_of(call)),
            ..Finding::new(cause, Confidence::Low, evidence, next_step)
        };
        let finding = call.and_then(|call| self.always_held_back(call)).unwrap_or_else(plain);
        Blame {
            stage: step.stage.clone(),
            model,
            operation: step.operation.clone(),
            finding,
            cured_ms: ms(trace.duration_ns),
            healthy_ms,
        }
    }

    fn charge(&self, trace: &Trace, excess: &Excess) -> Vec<Charge> {
        let node = &self.hour.nodes_of(trace)[excess.node];
        let step = self.hour.step(node);
        let (name, took) = (
            format!("{} in {}", step.operation.name, step.operation.service),
            millis(ms(node.own_ns)),
        );
        let mut operation = step.operation.clone();
        let mut finding = match excess.why {
            Why::Call(call) => return self.charge_call(call, excess),
            Why::Retried => Finding::new(
                if self.model_of(trace, &step.stage).is_some() { Cause::Unknown } else { self.cause_without_model(trace, node) },
                Confidence::Medium,
                format!("{name} failed after {} and was tried again.", millis(excess.ms)),
                format!("Read the logs of {} for why it failed.", step.stage),
            ),
            Why::Lost(usual) => Finding::new(
                if self.model_of(trace, &step.stage).is_some() { Cause::Unknown } else { self.cause_without_model(trace, node) },
                Confidence::Medium,
                format!("{name} took {took} against its usual {}, and the spans beneath it never came.", millis(usual.ms)),
                "Find out why spans are lost: a worker that was killed or never reached, or an exporter whose queue was full.".into(),
            ),
            Why::Own(usual) => {
                let (evidence, next_step) = match self.slow_hop(trace, excess) {
                    Some(hop) => {
                        operation = hop.end;
                        (hop.evidence, format!("Check the network, the CPU and the request backlog of {}.", operation.service))
                    }
                    None => (
                        format!("{name} took {took} of its own against its usual {}.", millis(usual.ms)),
                        format!("Look at {} and what it calls for {}; more GPUs will not help.", operation.service, operation.name),
                    ),
                };
                // Own time in a span that has children may be a wait for something that no span shows.
                let is_plain = step.is_leaf && excess.ms >= usual.ms / 2.0 && usual.count >= excess::LEAST_HISTORY && self.has_models;
                let confidence = if is_plain { Confidence::High } else { Confidence::Medium };
                Finding::new(self.cause_without_model(trace, node), confidence, evidence, next_step)
            }
        };
        if finding.cause == Cause::Unknown && matches!(excess.why, Why::Own(_)) {
            finding.evidence.push_str(" No span says whether a model ran there, or on which GPU.");
            finding.next_step =
                "Run `gpublame doctor`, which says what to add to the spans or to the config."
                    .into();
        }
        vec![Charge { ms: excess.ms, model: None, operation: Some(operation), finding }]
    }

    /// Time outside model calls is not the GPU's, unless spans that name no model may have used one,
    /// or it may have been a queue that the traces at hand cannot show.
    fn cause_without_model(&self, trace: &Trace, node: &Node) -> Cause {
        let step = self.hour.step(node);
        let has_model = self.model_of(trace, &step.stage).is_some();
        let join = self.roster.join(self.hour.site(node.site), trace.start_ns);
        let is_worker = !self
            .work
            .replicas
            .iter()
            .any(|replica| replica.site.service == step.operation.service);
        let holds_gpu = !has_model
            && is_worker
            && matches!(
                join.by,
                JoinedBy::Uuid | JoinedBy::Pod | JoinedBy::HostAndIndex | JoinedBy::Config
            );
        let unmapped = !self.has_models && !self.roster.gpus.is_empty();
        let hidden_queue = has_model && step.is_hop && crate::work::weight(trace, self.query) > 1.0;
        if holds_gpu || unmapped || hidden_queue { Cause::Unknown } else { Cause::NotGpu }
    }

    fn gpu_of(&self, call: usize) -> Option<Name> {
        self.work.replicas[self.work.served[call].replica].join.gpu().cloned()
    }

    /// Each stage with each of its models, the commonest first.
    fn stage_models(&self) -> &[(Name, Name)] {
        self.stage_models.get_or_init(|| {
            let mut counts: BTreeMap<(&Name, &Name), usize> = BTreeMap::new();
            for call in &self.work.served {
                *counts
                    .entry((&call.stage, &self.work.replicas[call.replica].model))
                    .or_default() += 1;
            }
            let mut pairs: Vec<_> = counts.into_iter().collect();
            pairs.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
            pairs.into_iter().map(|((stage, model), _)| (stage.clone(), model.clone())).collect()
        })
    }

    fn model_of(&self, trace: &Trace, stage: &Name) -> Option<Name> {
        let calls = self.hour.calls[trace.calls.clone()].iter().filter(|call| call.stage == *stage);
        let own = calls
            .max_by_key(|call| call.duration_ns)
            .and_then(|call| self.hour.site(call.site).model.clone());
        own.or_else(|| {
            self.stage_models().iter().find(|pair| pair.0 == *stage).map(|pair| pair.1.clone())
        })
    }

    /// A call whose parent was lost has its model's name for a stage. Other traces know the real one.
    fn usual_stage(&self, stage: &Name) -> Name {
        self.stage_models()
            .iter()
            .find(|pair| pair.1 == *stage)
            .map_or(stage, |pair| &pair.0)
            .clone()
    }
}
