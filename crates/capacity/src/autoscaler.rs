//! Replays the window under the autoscaler that `export hpa` writes, beside a fixed fleet.
//!
//! KEDA hands its metric to an HPA with the same behaviour, so one replay stands for both.

use gpublame_pool::engine::autoscaler::{Controller, Signal};
use std::collections::{BTreeMap, VecDeque};

use gpublame_telemetry::stats::rounded;
use gpublame_telemetry::time::{Window, ms};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus as Random;
use serde::Serialize;

use crate::{Basis, Result};
use gpublame_pool::cluster::{Cluster, Deployment, NO_LIMIT};
use gpublame_pool::engine::{self, Arrival, Outcome, Rules};

/// The targets that are tried for utilisation, in percent, and the step between them.
const TARGETS: (u32, u32, usize) = (10, 90, 5);
/// Those for the queue, as multiples of the calls that a pod works on at once.
const QUEUE_TARGETS: [f64; 12] = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0, 1.25, 1.5, 2.0, 3.0];
/// A short window is played over until it has the first number of arrivals. Of one with more than the
/// second, the busiest stretch is played.
const ARRIVALS: (f64, f64) = (20_000.0, 2_000_000.0);

/// An autoscaler, for every model.
#[derive(Debug, Clone)]
pub struct Autoscaler {
    /// What it looks at.
    pub signal: Signal,
    /// The percent of utilisation, or the calls a pod, to hold. With none, the cheapest that holds the objective is looked for.
    pub target: Option<f64>,
    /// The fewest pods of each model.
    pub min_replicas: u32,
    /// The most.
    pub max_replicas: u32,
    /// The time from asking for a pod to its first call. Its GPU is paid for meanwhile.
    pub start_up_ns: i64,
}

/// The window on one fleet.
#[derive(Debug, Clone, Copy, Serialize)]
#[allow(missing_docs)]
pub struct FleetRun {
    /// These two are None if a queue never drained.
    pub breaches: Option<f64>,
    pub breach_rate: Option<f64>,
    pub gpu_hours: Option<f64>,
}

/// The window under an [`Autoscaler`].
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Autoscaled {
    /// Whether it keeps to `target_breach_rate`. If no target does, the figures are those of the lowest.
    pub holds: bool,
    pub target_breach_rate: f64,
    pub signal: Signal,
    /// Each model's target for its utilisation, or else for its queue.
    pub targets_pct: BTreeMap<String, u32>,
    pub targets_calls: BTreeMap<String, f64>,
    /// The targets were looked for, and not given.
    pub is_searched: bool,
    pub min_replicas: u32,
    pub max_replicas: u32,
    pub start_up_ms: f64,
    /// The length of what was replayed.
    pub hours: f64,
    pub autoscaled: FleetRun,
    pub fixed_gpus: usize,
    pub fixed: FleetRun,
}

struct Trial<'a> {
    basis: &'a Basis<'a>,
    policy: &'a Autoscaler,
    fixed: Cluster,
    /// It has the most pods that each deployment may have.
    widest: Cluster,
    deployments: Vec<Deployment>,
    arrivals: Vec<Arrival>,
    allowed_breaches: f64,
}

impl Trial<'_> {
    /// The targets that are tried for a deployment, from the safest to the cheapest.
    fn ladder(&self, deployment: &Deployment) -> Vec<f64> {
        let at_once = |&at: &usize| {
            let pool = &self.fixed.pools[at];
            let batches = if pool.concurrency == NO_LIMIT {
                pool.usually_at_once
            } else {
                pool.concurrency as f64
            };
            batches * pool.max_batch() as f64
        };
        let at_once = deployment.iter().map(at_once).fold(1.0, f64::max);
        match self.policy.signal {
            Signal::Utilisation => {
                (TARGETS.0..=TARGETS.1).step_by(TARGETS.2).map(f64::from).collect()
            }
            Signal::Queue => {
                QUEUE_TARGETS.iter().map(|multiple| rounded(multiple * at_once)).collect()
            }
        }
    }

    /// Each deployment's target, by its place on its ladder.
    fn targets(&self, rungs: &[usize]) -> Vec<f64> {
        self.deployments.iter().zip(rungs).map(|(own, &rung)| self.ladder(own)[rung]).collect()
    }

    fn controller(&self, deployment: &Deployment, target: f64) -> Controller {
        let (min, max) = (self.policy.min_replicas as usize, self.policy.max_replicas as usize);
        let devices = self.widest.devices_of(deployment.iter().copied());
        Controller {
            deployment: deployment.clone(),
            signal: self.policy.signal,
            target: match self.policy.signal {
                Signal::Utilisation => {
                    target / 100.0 / self.basis.reported(&self.fixed.pools[deployment[0]])
                }
                Signal::Queue => target,
            },
            min,
            max,
            start_up_ms: ms(self.policy.start_up_ns),
            gpus_a_pod: devices.values().map(|server| server.gpus as f64).sum::<f64>() / max as f64,
            devices: devices.into_keys().collect(),
            ready: self.fixed.pods(deployment).clamp(min, max),
            starting: VecDeque::new(),
            readings: VecDeque::new(),
            wishes: VecDeque::new(),
        }
    }

    /// With no targets the fleet is fixed.
    fn play(&self, targets: &[f64], most_breaches: f64) -> Outcome {
        let controllers = self.deployments.iter().zip(targets);
        let controllers =
            Vec::from_iter(controllers.map(|(own, &target)| self.controller(own, target)));
        let simulation = self.basis.simulation();
        let rules = Rules {
            // A queue that builds while pods start may still drain.
            longest_wait_ms: simulation.longest_wait_ms() + 10.0 * ms(self.policy.start_up_ns),
            most_breaches,
            autoscalers: &controllers,
            ..simulation.rules(if targets.is_empty() { &self.fixed } else { &self.widest })
        };
        engine::run(&rules, &self.arrivals, &mut Random::seed_from_u64(0))
    }

    fn holds(&self, outcome: &Outcome) -> bool {
        outcome.overloaded.is_none() && outcome.breaches <= self.allowed_breaches
    }

    /// The highest target that holds for all models alike, then raised for each as far as that holds and saves GPU time.
    fn cheapest(&self) -> Option<(Vec<f64>, Outcome)> {
        let trial = |rungs: Vec<usize>| {
            let outcome = self.play(&self.targets(&rungs), self.allowed_breaches);
            self.holds(&outcome).then_some((rungs, outcome))
        };
        let height = self.ladder(&self.deployments[0]).len();
        let mut best =
            (0..height).rev().find_map(|rung| trial(vec![rung; self.deployments.len()]))?;
        for at in 0..self.deployments.len() {
            while best.0[at] + 1 < height {
                let mut higher = best.0.clone();
                higher[at] += 1;
                let Some(cheaper) = trial(higher).filter(|it| it.1.rented_ms < best.1.rented_ms)
                else {
                    break;
                };
                best = cheaper;
            }
        }
        Some((self.targets(&best.0), best.1))
    }
}

impl Basis<'_> {
    /// Replays the window, at the question's load and from its cluster, with and without an autoscaler.
    pub fn autoscale(&self, policy: &Autoscaler) -> Result<Autoscaled> {
        let min_replicas = policy.min_replicas.max(1);
        let policy = &Autoscaler {
            min_replicas,
            max_replicas: policy.max_replicas.max(min_replicas),
            ..policy.clone()
        };
        let fixed = self.as_asked()?;
        let load = self.question.load.unwrap_or(1.0);
        let windows = &self.as_it_came().windows;
        let whole = Window { until: windows[windows.len() - 1].until, ..windows[0] };
        let share = (ARRIVALS.1 / (load * self.traffic.arrivals())).min(1.0);
        let traffic = self.as_it_came().within(
            self.as_it_came().busiest((whole.length() as f64 * share).ceil() as i64, whole),
        );
        let rounds = (ARRIVALS.0 / (load * traffic.arrivals())).ceil().min(1000.0);
        let count = (rounds * load * traffic.arrivals()).ceil() as usize;
        let arrivals = traffic.draw(load, count, &mut Random::seed_from_u64(0));

        let deployments = fixed.deployments();
        let verifications =
            arrivals.iter().filter(|it| self.templates[it.template].is_verification).count();
        let trial = Trial {
            basis: self,
            policy,
            widest: fixed
                .with_pods(&deployments, &vec![policy.max_replicas as usize; deployments.len()]),
            fixed,
            deployments,
            arrivals,
            allowed_breaches: self.target() * verifications as f64,
        };
        let count = trial.deployments.len();
        let given = |targets: Vec<f64>| {
            let outcome = trial.play(&targets, f64::INFINITY);
            (targets, outcome)
        };
        let scaled = || match policy.target {
            Some(target) => given(vec![target; count]),
            None => trial.cheapest().unwrap_or_else(|| given(trial.targets(&vec![0; count]))),
        };
        let ((targets, autoscaled), fixed) = rayon::join(scaled, || trial.play(&[], f64::INFINITY));

        let hours = traffic.length_ms() / 3.6e6;
        let run = |outcome: &Outcome, gpu_hours: f64| {
            let drained = outcome.overloaded.is_none();
            FleetRun {
                breaches: drained.then(|| (outcome.breaches / rounds).round()),
                breach_rate: drained.then(|| self.simulation().breach_rate(&outcome.durations)),
                gpu_hours: drained.then(|| rounded(gpu_hours)),
            }
        };
        let of_models = trial.deployments.iter().zip(targets).flat_map(|(deployment, target)| {
            let fixed = &trial.fixed;
            deployment.iter().map(move |&at| (fixed.name(at).to_owned(), target))
        });
        let (of_utilisation, targets_calls): (BTreeMap<_, _>, _) =
            of_models.partition(|_| policy.signal == Signal::Utilisation);
        Ok(Autoscaled {
            signal: policy.signal,
            targets_calls,
            holds: trial.holds(&autoscaled),
            target_breach_rate: self.target(),
            targets_pct: of_utilisation
                .into_iter()
                .map(|(model, pct)| (model, pct.round() as u32))
                .collect(),
            is_searched: policy.target.is_none(),
            min_replicas: policy.min_replicas,
            max_replicas: policy.max_replicas,
            start_up_ms: ms(policy.start_up_ns),
            hours: rounded(hours),
            autoscaled: run(&autoscaled, autoscaled.rented_ms / 3.6e6 / rounds),
            fixed_gpus: trial.fixed.gpus(),
            fixed: run(&fixed, trial.fixed.gpus() as f64 * hours),
        })
    }
}
