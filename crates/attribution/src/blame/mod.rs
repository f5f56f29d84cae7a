//! Why one verification was slow.
//!
//! The stage to blame is the one whose return to its baseline would have saved most. Its excess time
//! is divided among suspects, and for each a row of evidence goes to the rules. A cause needs both a
//! symptom in the calls and evidence for it; with either missing the cause is unknown.

mod batching;
mod call;
mod causes;
mod excess;
mod factors;
mod failed;
mod held;
mod hops;
mod pools;
mod queue;
mod retries;
mod span;
mod unreached;

use gpublame_telemetry::stats::rounded;
use std::collections::BTreeMap;

use gpublame_telemetry::text::millis;
use gpublame_telemetry::time::ms;
use gpublame_trace::{Name, Operation};

pub use causes::Causes;
pub use factors::FactorReading;

use crate::context::HourContext;

use crate::finding::{Cause, Confidence, Finding, Reason};
use crate::replicas::{CallIndex, group};
use crate::rules::{self, Evidence, NoExcess};
use crate::site::{Cohort, site_of};

use crate::thresholds::*;
use crate::traces::{HourTraces, Node, Trace};
use excess::{Excesses, Ranked};

/// A stage with more excesses or contributions than this is judged by its largest.
const MAX_CONTRIBUTIONS: usize = 256;
/// The most causes that lost which an answer names.
const MAX_RIVALS: usize = 5;

/// Blames the traces of one of a context's hours. Those of the hours beside it are asked only what kept a worker.
#[derive(Clone, Copy)]
struct Blamer<'a> {
    causes: &'a Causes<'a>,
    hour: &'a HourTraces,
    /// That hour's index among the context's.
    slot: usize,
}

impl<'a> std::ops::Deref for Blamer<'a> {
    type Target = HourContext<'a>;

    fn deref(&self) -> &HourContext<'a> {
        self.causes.context
    }
}

/// The answer for one verification.
#[derive(Debug, Clone)]
pub struct Blame {
    /// The site of the verification's root.
    pub site: Name,
    pub stage: Name,
    pub model: Option<Name>,
    pub operation: Operation,
    pub finding: Finding,
    /// What it would have taken without this cause, and with everything healthy.
    pub cured_ms: f64,
    pub healthy_ms: f64,
    /// What else cost it time, the weightiest first.
    pub rivals: Vec<Rival>,
    call: Option<CallIndex>,
}

/// A cause that lost.
#[derive(Debug, Clone, serde::Serialize)]
pub struct Rival {
    pub stage: Name,
    pub cause: Cause,
    pub reason: Option<Reason>,
    /// It is everyday variation, which weighs less than a fault.
    pub everyday: bool,
    /// Its weight, as a share of that of the cause that won.
    pub weight: f64,
    pub evidence: String,
}

/// A share of a span's excess, with its explanation.
struct Contribution {
    /// The span's index among the trace's nodes.
    node: usize,
    ms: f64,
    /// What undoing its cause alone would save.
    saves_ms: f64,
    call: Option<CallIndex>,
    /// The stage to name, where the span only waited behind another stage's fault.
    stage: Option<Name>,
    model: Option<Name>,
    /// The span or the end of a hop to name, unless it is the call's span that grew most.
    operation: Option<Operation>,
    finding: Finding,
}

impl Contribution {
    /// All of an excess, outside any model's call.
    fn whole(excess: &excess::Excess, operation: &Operation, finding: Finding) -> Contribution {
        Contribution {
            node: excess.node,
            ms: excess.ms,
            saves_ms: excess.ms,
            call: None,
            stage: None,
            model: None,
            operation: Some(operation.clone()),
            finding,
        }
    }

    fn weight(&self) -> f64 {
        self.ms * if self.finding.everyday { EVERYDAY_WEIGHT } else { 1.0 }
    }

    /// Whether one remedy would cure both.
    fn is_same_fault(&self, other: &Contribution) -> bool {
        let service = |contribution: &Contribution| {
            contribution.operation.as_ref().map(|operation| operation.service.clone())
        };
        let cause = self.finding.cause;
        let same_place = match self.finding.gpu.as_ref().filter(|_| cause.is_gpu_fault()) {
            Some(gpu) => other.finding.gpu.as_ref() == Some(gpu),
            // A surge reaches every model on its way, such as each step of an ensemble.
            None if [self, other].iter().all(|one| one.finding.reason == Some(Reason::Surge)) => {
                true
            }
            None => self.model == other.model && service(self) == service(other),
        };
        let same_reason = self.finding.reason.zip(other.finding.reason).is_none_or(|(a, b)| a == b);
        cause == other.finding.cause && same_reason && same_place
    }
}

/// A stage that cost time, with the contributions to that.
struct Candidate {
    stage: Ranked,
    contributions: Vec<Contribution>,
    /// Its cost, with everyday variation counted for less.
    score: f64,
}

impl Candidate {
    fn new(stage: Ranked, mut contributions: Vec<Contribution>) -> Candidate {
        contributions.sort_by(|a, b| b.weight().total_cmp(&a.weight()));
        contributions.truncate(MAX_CONTRIBUTIONS);
        let (weight, ms) = contributions.iter().fold((0.0, 1e-9), |(weight, ms), contribution| {
            (weight + contribution.weight(), ms + contribution.ms)
        });
        Candidate { score: stage.score_ms * weight / ms, stage, contributions }
    }

    fn sum(&self, like: &Contribution, of: impl Fn(&Contribution) -> f64) -> f64 {
        self.contributions
            .iter()
            .filter(|contribution| contribution.is_same_fault(like))
            .map(of)
            .sum()
    }

    /// The largest contribution of a lasting change.
    fn lasting(&self) -> Option<&Contribution> {
        self.contributions
            .iter()
            .find(|own| own.finding.change_id.is_some() && !own.finding.everyday)
    }

    /// The largest contribution of the fault that weighs most.
    fn main_contribution(&self) -> Option<&Contribution> {
        let weighed =
            self.contributions.iter().rev().map(|one| (one, self.sum(one, Contribution::weight)));
        weighed.max_by(|(_, a), (_, b)| a.total_cmp(b)).map(|(main, _)| main)
    }
}

/// The other causes that cost a verification time, each against the one that won.
fn rivals(candidates: &[Candidate], main: &Contribution) -> Vec<Rival> {
    let score = |candidate: &Candidate, like: &Contribution| {
        let all: f64 = candidate.contributions.iter().map(Contribution::weight).sum();
        candidate.score * candidate.sum(like, Contribution::weight) / all.max(1e-9)
    };
    let won = score(&candidates[0], main).max(1e-9);
    let mut named = vec![main];
    let mut rivals = Vec::new();
    for candidate in candidates {
        for other in candidate.contributions.iter().take(MAX_RIVALS) {
            if !named.iter().any(|known| known.is_same_fault(other)) {
                named.push(other);
                let Finding { cause, reason, everyday, evidence, .. } = other.finding.clone();
                let weight = rounded(score(candidate, other) / won);
                rivals.push(Rival {
                    stage: candidate.stage.stage.clone(),
                    cause,
                    reason,
                    everyday,
                    weight,
                    evidence,
                });
            }
        }
    }
    rivals.retain(|rival| rival.weight >= NEGLIGIBLE_STAGE);
    rivals.sort_by(|a, b| b.weight.total_cmp(&a.weight));
    rivals.truncate(MAX_RIVALS);
    rivals
}

impl<'a> Blamer<'a> {
    fn new(causes: &'a Causes<'a>, slot: usize) -> Self {
        Blamer { causes, hour: causes.context.hours[slot], slot }
    }

    /// The id of one of its hour's calls.
    fn call_id(&self, call: usize) -> Option<CallIndex> {
        self.work.id_in(self.slot, call)
    }

    fn site(&self, trace: &Trace) -> Name {
        site_of(&self.hour.labels[trace.resource])
    }

    fn cohort(&self, trace: &Trace) -> Cohort {
        Cohort { site: self.site(trace), group: group(self.hour, trace, self.query) }
    }

    /// The model of a trace's longest call in a stage, or else the stage's commonest.
    fn model_of(&self, trace: &Trace, stage: &Name) -> Option<Name> {
        let all = self.hour.calls_of(trace);
        let calls = all.iter().filter(|call| self.hour.stage_of(call) == stage);
        let own = calls
            .max_by_key(|call| call.duration_ns)
            .and_then(|call| self.hour.site(call.site).model.clone());
        own.or_else(|| self.model_by_stage.get(stage).cloned())
    }

    /// A call whose parent was lost has its model's name for a stage. Other traces know the real one.
    fn usual_stage(&self, stage: &Name) -> Name {
        self.stage_by_model.get(stage).unwrap_or(stage).clone()
    }

    fn blame(&self, trace: &Trace) -> Blame {
        let cohort = self.cohort(trace);
        let excesses = Excesses::of(self, trace, &cohort);
        let (total_ms, healthy_ms) =
            (ms(trace.duration_ns), excesses.total_without(|excess| excess.ms));
        // A verification that failed within the budget is blamed on its error, unless that was a timeout.
        if trace.failed
            && !self.query.is_breach(trace.duration_ns)
            && (total_ms < CLEAR_LEAD * healthy_ms || !self.has_given_up(trace))
        {
            return self.blame_failure(trace);
        }
        let is_infeasible = healthy_ms > ms(self.query.budget_ns);
        if is_infeasible && total_ms - healthy_ms <= MINOR_EXCESS * total_ms {
            return self.blame_length(trace, healthy_ms);
        }

        let mut ranking = excesses.rank_stages();
        let least_ms = NEGLIGIBLE_STAGE * ranking.first().map_or(0.0, |worst| worst.score_ms);
        ranking.retain(|stage| stage.score_ms >= least_ms);
        let candidate = |stage: Ranked| {
            let mut own = Vec::from_iter(excesses.in_stage(&stage.stage));
            own.sort_by(|a, b| b.ms.total_cmp(&a.ms));
            own.truncate(MAX_CONTRIBUTIONS);
            let contributions = own.iter().flat_map(|excess| {
                self.explain(trace, excess, excess.ms < NOISE_FLOOR * own[0].ms)
            });
            let contributions = contributions.collect();
            Candidate::new(stage, contributions)
        };
        let mut candidates: Vec<Candidate> = ranking.into_iter().map(candidate).collect();
        candidates.sort_by(|a, b| b.score.total_cmp(&a.score));
        // A slow service or GPU may sit beneath several stages, and its cure helps them all.
        let cured_ms = |candidates: &[Candidate], like: &Contribution| {
            let mut cuts: BTreeMap<usize, f64> = BTreeMap::new();
            let all = candidates.iter().flat_map(|candidate| &candidate.contributions);
            for cured in all.filter(|other| other.is_same_fault(like)) {
                *cuts.entry(cured.node).or_default() += cured.saves_ms;
            }
            excesses
                .total_without(|excess| cuts.get(&excess.node).map_or(0.0, |ms| ms.min(excess.ms)))
        };
        // Nobody can mend bad luck. So it gives way to a lasting change without which the budget would have held.
        let main = candidates.first().and_then(Candidate::main_contribution);
        let is_bad_luck = self.query.is_breach(trace.duration_ns)
            && main.is_some_and(|main| main.finding.everyday);
        let tipped_it = candidates.iter().filter(|_| is_bad_luck).position(|candidate| {
            candidate
                .lasting()
                .is_some_and(|own| cured_ms(&candidates, own) <= ms(self.query.budget_ns))
        });
        if let Some(at) = tipped_it {
            candidates[..=at].rotate_right(1);
        }
        let chosen =
            if tipped_it.is_some() { Candidate::lasting } else { Candidate::main_contribution };
        let Some((worst, contribution)) =
            candidates.first().and_then(|worst| Some((worst, chosen(worst)?)))
        else {
            return self.blame_length(trace, healthy_ms);
        };

        let mut finding = contribution.finding.clone();
        let rival = candidates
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
        let weight = worst.sum(contribution, Contribution::weight);
        let others = worst.contributions.iter().map(Contribution::weight).sum::<f64>() - weight;
        if weight < CLEAR_LEAD * others {
            let (own, all) = (
                worst.sum(contribution, |contribution| contribution.ms),
                worst.contributions.iter().map(|contribution| contribution.ms).sum(),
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
        if is_infeasible {
            finding.doubt(&rules::too_slow_in_health(healthy_ms, ms(self.query.budget_ns)));
        }

        let stage = self.usual_stage(contribution.stage.as_ref().unwrap_or(&worst.stage.stage));
        Blame {
            site: cohort.site.clone(),
            rivals: rivals(&candidates, contribution),
            call: contribution.call,
            model: contribution.model.clone().or_else(|| self.model_of(trace, &stage)),
            operation: contribution.operation.clone().unwrap_or_else(|| {
                excesses.grew_most(&worst.stage.stage, contribution.model.as_ref())
            }),
            stage,
            finding,
            cured_ms: cured_ms(&candidates, contribution),
            healthy_ms,
        }
    }

    /// Nothing was slower than usual, so the longest stage is all that can be named.
    fn blame_length(&self, trace: &Trace, healthy_ms: f64) -> Blame {
        let nodes = &*self.hour.nodes_of(trace);
        let mut on_path: BTreeMap<&Name, i64> = BTreeMap::new();
        nodes.iter().for_each(|node| {
            *on_path.entry(&self.hour.class(node).stage).or_default() += node.path_ns()
        });
        let length = |node: &&Node| (on_path[&self.hour.class(node).stage], node.path_ns());
        let node = nodes.iter().max_by_key(length).unwrap_or(&nodes[0]);
        let class = self.hour.class(node);
        let model = self.model_of(trace, &class.stage);
        let call = node.call().and_then(|call| self.call_id(call));
        let everyone = Cohort { site: self.site(trace), group: None };
        let row = NoExcess {
            longest_stage: class.stage.clone(),
            stage_ms: ms(on_path[&class.stage]),
            healthy_ms,
            budget_ms: ms(self.query.budget_ns),
            is_breach: self.query.is_breach(trace.duration_ns),
            history: self.reference.self_time(class, &everyone).map_or(0, |usual| usual.count),
            may_hide_a_model: model.is_some() || self.may_hide_a_model(trace, node),
            gpu: call.and_then(|call| self.gpu_during(call, |moments| moments.working)),
            slower_card: call.and_then(|call| self.slower_card(call)),
        };
        let finding = rules::judge(Evidence::NoExcess(&row));
        let replica = call
            .filter(|_| finding.cause.is_gpu_fault())
            .map(|call| self.work.replica_of(call).name.clone())
            .or(finding.replica.clone());
        let finding = Finding { gpu: call.and_then(|call| self.gpu_of(call)), replica, ..finding };
        Blame {
            site: everyone.site,
            rivals: vec![],
            call,
            stage: class.stage.clone(),
            model,
            operation: class.operation.clone(),
            finding,
            cured_ms: ms(trace.duration_ns),
            healthy_ms,
        }
    }
}
