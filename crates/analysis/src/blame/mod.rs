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
mod pools;
mod retries;
mod scene;
mod slowdown;
mod span;
mod unreached;

use std::collections::BTreeMap;

use gpublame_telemetry::text::{exact_millis, millis};
use gpublame_telemetry::time::ms;

pub use finding::{Cause, Confidence, Finding};
pub use gpu_watch::Watch;
pub use hops::NEAR_NS;
pub use scene::{Scene, Setting};

use crate::reduce::{Name, Node, Operation, Trace};
use crate::work::group;
use excess::{Excesses, Ranked};

/// A stage, or a cause within it, is clearly the one if it weighs this many times the next.
const CLEAR_LEAD: f64 = 2.0;
/// Where even a healthy run misses the budget, an excess below this share of the total is beside the point.
const MINOR_EXCESS: f64 = 0.2;

/// What everyday variation weighs against a fault. Most slow verifications had some bad luck too,
/// and bad luck is not what anyone can mend.
const EVERYDAY_WEIGHT: f64 = 0.4;
/// Stages that cost less than this share of the worst one's cost are not looked into.
const NEGLIGIBLE: f64 = 0.05;
/// An excess below this share of the largest in its stage cannot be the one to blame.
const TRIFLE: f64 = 0.001;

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

/// A share of a span's excess, with its explanation.
struct Charge {
    /// The span's place among the trace's nodes.
    node: usize,
    ms: f64,
    /// The stage to name, where the span only waited behind another stage's fault.
    stage: Option<Name>,
    model: Option<Name>,
    /// The span or the end of a hop to name, unless it is the call's span that grew most.
    operation: Option<Operation>,
    finding: Finding,
}

impl Charge {
    fn weight(&self) -> f64 {
        self.ms * if self.finding.everyday { EVERYDAY_WEIGHT } else { 1.0 }
    }

    /// Whether one remedy would cure both.
    fn is_same_fault(&self, other: &Charge) -> bool {
        let service =
            |charge: &Charge| charge.operation.as_ref().map(|operation| operation.service.clone());
        let cause = self.finding.cause;
        let same_place = match self.finding.gpu.as_ref().filter(|_| cause.is_of_a_gpu()) {
            Some(gpu) => other.finding.gpu.as_ref() == Some(gpu),
            None => self.model == other.model && service(self) == service(other),
        };
        cause == other.finding.cause && same_place
    }
}

/// A stage that cost time, with the charges against it.
struct Case {
    stage: Ranked,
    charges: Vec<Charge>,
    /// Its cost, with everyday variation counted for less.
    score: f64,
}

impl Case {
    fn new(stage: Ranked, mut charges: Vec<Charge>) -> Case {
        /// A stage with more parts than this is judged by its largest.
        const MAX_CHARGES: usize = 256;
        charges.sort_by(|a, b| b.weight().total_cmp(&a.weight()));
        charges.truncate(MAX_CHARGES);
        let (weight, ms) = charges
            .iter()
            .fold((0.0, 1e-9), |(weight, ms), charge| (weight + charge.weight(), ms + charge.ms));
        Case { score: stage.score_ms * weight / ms, stage, charges }
    }

    fn sum(&self, like: &Charge, of: impl Fn(&Charge) -> f64) -> f64 {
        self.charges.iter().filter(|charge| charge.is_same_fault(like)).map(of).sum()
    }

    /// The largest charge of the fault that weighs most.
    fn main_charge(&self) -> Option<&Charge> {
        self.charges
            .iter()
            .rev()
            .max_by(|a, b| self.sum(a, Charge::weight).total_cmp(&self.sum(b, Charge::weight)))
    }
}

impl Scene<'_> {
    /// Blames a trace of the hour.
    pub fn blame(&self, trace: &Trace) -> Blame {
        let group = group(self.hour, trace, self.query);
        let excesses = Excesses::of(self, trace, &group);
        let (total_ms, healthy_ms) =
            (ms(trace.duration_ns), excesses.total_without(|excess| excess.ms));
        let is_hopeless = healthy_ms > ms(self.query.budget_ns);
        if is_hopeless && total_ms - healthy_ms <= MINOR_EXCESS * total_ms {
            return self.blame_length(trace, healthy_ms);
        }

        let mut ranking = excesses.rank_stages();
        let least_ms = NEGLIGIBLE * ranking.first().map_or(0.0, |worst| worst.score_ms);
        ranking.retain(|stage| stage.score_ms >= least_ms);
        let case = |stage: Ranked| {
            let own = || excesses.in_stage(&stage.stage);
            let trifle_ms = TRIFLE * own().map(|excess| excess.ms).fold(0.0, f64::max);
            let charges = own()
                .flat_map(|excess| self.charge(trace, excess, excess.ms < trifle_ms))
                .collect();
            Case::new(stage, charges)
        };
        let mut cases: Vec<Case> = ranking.into_iter().map(case).collect();
        cases.sort_by(|a, b| b.score.total_cmp(&a.score));
        let Some((worst, charge)) =
            cases.first().and_then(|worst| Some((worst, worst.main_charge()?)))
        else {
            return self.blame_length(trace, healthy_ms);
        };

        let mut finding = charge.finding.clone();
        let rival = cases
            .get(1)
            .filter(|next| worst.score < CLEAR_LEAD * next.score)
            .map(|next| &next.stage);
        if let Some(rival) = rival {
            finding.doubt(&format!(
                "{} was also {} slower than usual.",
                rival.stage,
                millis(rival.score_ms)
            ));
        }
        let weight = worst.sum(charge, Charge::weight);
        let others = worst.charges.iter().map(Charge::weight).sum::<f64>() - weight;
        if weight < CLEAR_LEAD * others {
            let (own, all) = (
                worst.sum(charge, |charge| charge.ms),
                worst.charges.iter().map(|charge| charge.ms).sum(),
            );
            finding.doubt(&format!(
                "That explains {} of the stage's excess of {}.",
                millis(own),
                millis(all)
            ));
        }
        if rival.is_some() && weight < others {
            finding.confidence = Confidence::Low;
        }
        if is_hopeless {
            finding.doubt(&self.hopeless(healthy_ms));
        }

        // A slow service or GPU may sit beneath several stages, and its cure helps them all.
        let mut cuts: BTreeMap<usize, f64> = BTreeMap::new();
        for cured in
            cases.iter().flat_map(|case| &case.charges).filter(|other| other.is_same_fault(charge))
        {
            *cuts.entry(cured.node).or_default() += cured.ms;
        }
        let stage = self.usual_stage(charge.stage.as_ref().unwrap_or(&worst.stage.stage));
        Blame {
            model: charge.model.clone().or_else(|| self.model_of(trace, &stage)),
            operation: charge
                .operation
                .clone()
                .unwrap_or_else(|| excesses.grew_most(&worst.stage.stage, charge.model.as_ref())),
            stage,
            finding,
            cured_ms: excesses
                .total_without(|excess| cuts.get(&excess.node).copied().unwrap_or(0.0)),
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
            *on_path.entry(&self.hour.step(node).stage).or_default() += node.path_ns()
        });
        let length = |node: &&Node| (on_path[&self.hour.step(node).stage], node.path_ns());
        let node = nodes.iter().max_by_key(length).unwrap_or(&nodes[0]);
        let step = self.hour.step(node);
        let model = self.model_of(trace, &step.stage);
        let call = node.call().and_then(|call| self.work.place(call));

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
}
