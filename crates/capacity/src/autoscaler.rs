//! Replays the window under the autoscaler that `export hpa` writes, beside a fixed fleet.
//!
//! KEDA hands its metric to an HPA with the same behaviour, so one replay stands for both.

use std::collections::{BTreeMap, VecDeque};

use gpublame_attribution::stats::rounded;
use gpublame_telemetry::time::{MINUTE, Window, ms};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus as Random;
use serde::Serialize;

use crate::cluster::{Cluster, Deployment};
use crate::engine::{self, Arrival, Outcome, Rules};
use crate::{Basis, Result};

/// The exported autoscalers average utilisation over this many seconds.
pub const METRIC_WINDOW_S: u32 = 120;
/// A new replica takes minutes to load its model, so one is given up only after a quiet of this many seconds.
pub const SCALE_DOWN_AFTER_S: u32 = 600;
/// These are Kubernetes' defaults: how often it looks, how far off its target it lets the metric be, and
/// the pods that it may add at once where that is more than doubling.
pub const SYNC_MS: f64 = 15_000.0;
const TOLERANCE: f64 = 0.1;
const STEP_UP: usize = 4;
/// The targets that are tried, in percent, and the step between them.
const TARGETS: (u32, u32, u32) = (10, 90, 5);
/// A short window is played over until it has the first number of arrivals. Of one with more than the
/// second, the busiest stretch is played.
const ARRIVALS: (f64, f64) = (20_000.0, 2_000_000.0);

/// An autoscaler on GPU utilisation, for every model.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Autoscaler {
    /// The utilisation to hold. With none, the cheapest that holds the objective is looked for.
    pub target_pct: Option<u32>,
    /// The fewest pods of each model.
    pub min_replicas: u32,
    /// The most.
    pub max_replicas: u32,
    /// The time from asking for a pod to its first call. Its GPU is paid for meanwhile.
    pub start_up_ns: i64,
}

impl Default for Autoscaler {
    fn default() -> Self {
        Autoscaler { target_pct: None, min_replicas: 2, max_replicas: 10, start_up_ns: 3 * MINUTE }
    }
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
    /// Each model's target.
    pub targets_pct: BTreeMap<String, u32>,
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

/// One deployment's autoscaler during a run.
#[derive(Clone)]
pub struct Controller {
    pub deployment: Deployment,
    pub devices: Vec<usize>,
    /// The share of the time for which a pod's GPUs are to be busy.
    target: f64,
    min: usize,
    pub max: usize,
    start_up_ms: f64,
    gpus_a_pod: f64,
    ready: usize,
    /// When each pod that is starting will be ready.
    starting: VecDeque<f64>,
    /// The last looks: the time, and the devices' busy time by then.
    readings: VecDeque<(f64, f64)>,
    /// The pods that each of the last looks asked for.
    wishes: VecDeque<usize>,
}

fn push_within<T>(last: &mut VecDeque<T>, seconds: u32, value: T) {
    last.push_back(value);
    last.drain(..last.len().saturating_sub((f64::from(seconds) * 1e3 / SYNC_MS) as usize + 1));
}

impl Controller {
    /// Takes a look, and gives the pods that are ready.
    pub fn sync(&mut self, now_ms: f64, busy_ms: f64) -> usize {
        while self.starting.pop_front_if(|ready_ms| *ready_ms <= now_ms).is_some() {
            self.ready += 1;
        }
        push_within(&mut self.readings, METRIC_WINDOW_S, (now_ms, busy_ms));
        let ((then_ms, before_ms), pods) = (self.readings[0], self.ready + self.starting.len());
        let devices_a_pod = self.devices.len() as f64 / self.max as f64;
        let needed = (busy_ms - before_ms) / (now_ms - then_ms) / devices_a_pod / self.target;
        let is_near = now_ms == then_ms || (needed / pods as f64 - 1.0).abs() <= TOLERANCE;
        let wish = if is_near {
            pods
        } else {
            (needed.ceil() as usize).min((2 * pods).max(pods + STEP_UP))
        };
        let wish = wish.clamp(self.min, self.max);
        push_within(&mut self.wishes, SCALE_DOWN_AFTER_S, wish);

        let kept = pods.min(self.wishes.iter().copied().max().unwrap_or(pods));
        self.ready = self.ready.min(kept);
        self.starting.resize(kept.max(wish) - self.ready, now_ms + self.start_up_ms);
        self.ready
    }

    pub fn rented_gpus(&self) -> f64 {
        (self.ready + self.starting.len()) as f64 * self.gpus_a_pod
    }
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
    fn controller(&self, deployment: &Deployment, target_pct: u32) -> Controller {
        let (min, max) = (self.policy.min_replicas as usize, self.policy.max_replicas as usize);
        let devices = self.widest.devices_of(deployment.iter().copied());
        Controller {
            deployment: deployment.clone(),
            target: f64::from(target_pct)
                / 100.0
                / self.basis.reported(&self.fixed.pools[deployment[0]]),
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
    fn play(&self, targets: &[u32], most_breaches: f64) -> Outcome {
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
    fn cheapest(&self) -> Option<(Vec<u32>, Outcome)> {
        let trial = |targets: Vec<u32>| {
            let outcome = self.play(&targets, self.allowed_breaches);
            self.holds(&outcome).then_some((targets, outcome))
        };
        let ladder = (TARGETS.0..=TARGETS.1).rev().step_by(TARGETS.2 as usize);
        let mut best =
            ladder.into_iter().find_map(|target| trial(vec![target; self.deployments.len()]))?;
        for at in 0..self.deployments.len() {
            while best.0[at] < TARGETS.1 {
                let mut higher = best.0.clone();
                higher[at] += TARGETS.2;
                let Some(cheaper) = trial(higher).filter(|it| it.1.rented_ms < best.1.rented_ms)
                else {
                    break;
                };
                best = cheaper;
            }
        }
        Some(best)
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
        let (mut fixed, load) = (self.present(), self.question.load.unwrap_or(1.0));
        self.question.change(&mut fixed, self.observed, &mut Vec::new())?;
        let windows = &self.traffic.windows;
        let whole = Window { until: windows[windows.len() - 1].until, ..windows[0] };
        let share = (ARRIVALS.1 / (load * self.traffic.arrivals())).min(1.0);
        let traffic = self
            .traffic
            .within(self.traffic.busiest((whole.length() as f64 * share).ceil() as i64, whole));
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
        let given = |target: u32| {
            let targets = vec![target; trial.deployments.len()];
            let outcome = trial.play(&targets, f64::INFINITY);
            (targets, outcome)
        };
        let scaled = || match policy.target_pct {
            Some(target) => given(target),
            None => trial.cheapest().unwrap_or_else(|| given(TARGETS.0)),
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
        Ok(Autoscaled {
            holds: trial.holds(&autoscaled),
            target_breach_rate: self.target(),
            targets_pct: of_models.collect(),
            is_searched: policy.target_pct.is_none(),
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

#[cfg(test)]
mod tests {
    use super::*;

    /// The pods that are ready each minute, while the work would keep so many GPUs busy in each.
    fn pods(work: &[f64]) -> Vec<usize> {
        let mut controller = Controller {
            deployment: vec![0],
            devices: (0..10).collect(),
            target: 0.5,
            min: 2,
            max: 10,
            start_up_ms: 120_000.0,
            gpus_a_pod: 1.0,
            ready: 2,
            starting: VecDeque::new(),
            readings: VecDeque::new(),
            wishes: VecDeque::new(),
        };
        let mut busy_ms = 0.0;
        let looks = (0..4 * work.len()).map(|look| {
            let ready = controller.sync(look as f64 * SYNC_MS, busy_ms);
            busy_ms += SYNC_MS * work[look / 4].min(ready as f64);
            ready
        });
        Vec::from_iter(looks).into_iter().step_by(4).collect()
    }

    #[test]
    fn pods_come_after_their_start_up_and_go_after_a_long_quiet() {
        let ready = pods(&[&[1.0; 3][..], &[2.0; 7], &[0.2; 15]].concat());
        assert_eq!(ready[..6], [2; 6]);
        assert_eq!(ready[7..20], [4; 13]);
        assert_eq!(ready[23..], [2; 2]);
    }

    #[test]
    fn a_metric_within_a_tenth_of_the_target_changes_nothing() {
        assert_eq!(pods(&[1.09; 10]), [2; 10]);
        assert_eq!(pods(&[1.11; 10])[9], 3);
    }
}
