//! How far a cluster goes, and how small it may be. Both are asked of the window's peak.

use std::cell::RefCell;
use std::collections::BTreeMap;

use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus as Random;

use crate::simulation::Simulation;
use crate::traffic::Traffic;
use crate::{Routing, order};
use gpublame_pool::cluster::Cluster;
use gpublame_pool::engine::{self, Arrival, Outcome, Rules};

/// A trial has enough arrivals for about so many breaches at the target, within these bounds.
const BREACHES: f64 = 150.0;
const ARRIVALS: (f64, f64) = (15_000.0, 80_000.0);
/// The loads between which a limit is looked for, and how finely.
const LOADS: (f64, f64) = (0.05, 1000.0);
const PRECISION: f64 = 1.03;
const MAX_REPLICAS: usize = 100_000;

pub struct Search<'a> {
    pub simulation: &'a Simulation<'a>,
    pub peak: &'a Traffic,
    pub target: f64,
}

/// The arrivals of one load, which every cluster that is tried gets.
struct Trials<'a> {
    search: &'a Search<'a>,
    load: f64,
    arrivals: Vec<Arrival>,
    allowed_breaches: f64,
    /// Each pool's backlog, by its index, servers and concurrency. Trials differ in nothing else that it depends on.
    backlogs: RefCell<BTreeMap<[usize; 3], Option<f64>>>,
}

/// The highest load that holds.
pub struct Edge {
    pub load: f64,
    pub within: Outcome,
    /// The pool, or the gateway, that gives out just past it.
    pub gives_out: usize,
}

/// Why no number of GPUs is enough.
pub struct Hopeless {
    /// With hardly a queue at any model.
    pub breach_rate: f64,
    /// The dependency or the gateway that is to blame, if one is.
    pub limited_by: Option<usize>,
}

pub struct Fewest {
    pub cluster: Cluster,
    pub breach_rate: f64,
}

impl Trials<'_> {
    fn play(&self, cluster: &Cluster, most_breaches: f64) -> Outcome {
        let simulation = self.search.simulation;
        let backlog_ms = |at: usize| {
            let key = [at, cluster.pools[at].servers.len(), cluster.pools[at].concurrency];
            let compute = || simulation.backlog_ms(cluster, at, self.search.peak, self.load);
            *self.backlogs.borrow_mut().entry(key).or_insert_with(compute)
        };
        Outcome::of_backlog(cluster, backlog_ms).unwrap_or_else(|| {
            let rules = Rules { most_breaches, ..simulation.rules(cluster) };
            engine::run(&rules, &self.arrivals, &mut Random::seed_from_u64(0))
        })
    }

    /// A run that fails ends as soon as that is sure.
    fn run(&self, cluster: &Cluster) -> Result<Outcome, Outcome> {
        let outcome = self.play(cluster, self.allowed_breaches);
        if self.holds(&outcome) { Ok(outcome) } else { Err(outcome) }
    }

    fn holds(&self, outcome: &Outcome) -> bool {
        outcome.overloaded.is_none() && outcome.breaches <= self.allowed_breaches
    }

    /// `least` has the pods of each deployment that just carry the load.
    fn hopeless(&self, cluster: &Cluster, least: &[usize]) -> Option<Hopeless> {
        let pods = Vec::from_iter(least.iter().map(|count| 4 * count + 8));
        let mut roomy = cluster.with_pods(&cluster.deployments(), &pods);
        roomy.pools.iter_mut().for_each(|pool| pool.routing = Routing::InTurn);
        let floor = self.play(&roomy, f64::INFINITY);
        if self.holds(&floor) {
            return None;
        }
        let mut unbounded = roomy.clone();
        unbounded.gateway.threads = None;
        for pool in &mut unbounded.pools[cluster.model_count..] {
            (pool.concurrency, pool.interference) = (gpublame_pool::cluster::NO_LIMIT, 0.0);
        }
        let limit = floor.bottleneck(&roomy);
        let is_limited = limit >= cluster.model_count && self.run(&unbounded).is_ok();
        let breach_rate = self.search.simulation.breach_rate(&floor.durations);
        Some(Hopeless {
            breach_rate: if floor.overloaded.is_some() { 1.0 } else { breach_rate },
            limited_by: is_limited.then_some(limit),
        })
    }
}

impl Search<'_> {
    fn trials(&self, load: f64) -> Trials<'_> {
        // A large cluster needs a run of several minutes to fill.
        let count = (BREACHES / self.target).max(self.peak.rate() * load * 300.0);
        let count = count.clamp(ARRIVALS.0, ARRIVALS.1) as usize;
        let arrivals = self.peak.draw(load, count, &mut Random::seed_from_u64(0));
        let verifications =
            arrivals.iter().filter(|it| self.simulation.templates[it.template].is_verification);
        let weight: f64 = verifications.map(|arrival| f64::from(arrival.weight)).sum();
        Trials {
            search: self,
            load,
            arrivals,
            allowed_breaches: self.target * weight,
            backlogs: RefCell::default(),
        }
    }

    /// The share of a pool's capacity that the peak takes.
    fn pressure(&self, cluster: &Cluster, pool: usize) -> f64 {
        self.peak.mean_rate(self.simulation.demand_ms(cluster, pool))
    }

    /// None if the target holds at no load.
    pub fn headroom(&self, cluster: &Cluster) -> Option<Edge> {
        let pressure =
            (0..cluster.pools.len()).map(|pool| self.pressure(cluster, pool)).fold(0.0, f64::max);
        let trial = |load| self.trials(load).run(cluster);
        let mut high = pressure.recip().clamp(2.0 * LOADS.0, LOADS.1);
        let (mut low, mut beyond) = (high * 0.6, None);
        let mut within = loop {
            match trial(low) {
                Ok(outcome) => break outcome,
                Err(_) if low <= LOADS.0 => return None,
                Err(outcome) => {
                    (beyond, high, low) = (Some(outcome), low, (low / 2.5).max(LOADS.0))
                }
            }
        };
        while high / low > PRECISION {
            let middle = (low * high).sqrt();
            match trial(middle) {
                Ok(outcome) => (low, within) = (middle, outcome),
                Err(outcome) => (high, beyond) = (middle, Some(outcome)),
            }
        }
        let gives_out = beyond.as_ref().unwrap_or(&within).bottleneck(cluster);
        Some(Edge { load: low, within, gives_out })
    }

    /// The fewest pods that hold the target. A deployment keeps the pods that it has, as far as they go.
    pub fn fewest(&self, cluster: &Cluster, load: f64) -> Result<Fewest, Hopeless> {
        let (trials, deployments) = (self.trials(load), cluster.deployments());
        let least = Vec::from_iter(deployments.iter().map(|deployment| {
            let pods = load * cluster.pods(deployment) as f64;
            // A replica whose limit never showed is given no more than it was seen to take.
            let needs = deployment.iter().map(|&at| match cluster.pools[at].is_boundless() {
                true => pods.ceil() as usize,
                false => (pods * self.pressure(cluster, at)) as usize + 1,
            });
            needs.max().unwrap_or(1).min(MAX_REPLICAS)
        }));
        let trial = |pods: &[usize]| trials.run(&cluster.with_pods(&deployments, pods));

        let (mut pods, mut tries) = (least.clone(), 0);
        let mut best = loop {
            let failed = match trial(&pods) {
                Ok(outcome) => break outcome,
                Err(outcome) => outcome,
            };
            let pool = failed.bottleneck_among(cluster.model_count);
            let at = deployments.iter().position(|own| own.contains(&pool)).unwrap_or(0);
            // Trials that fail are short, so many are made before it is asked whether any can hold.
            tries += 1;
            if tries == 4 * deployments.len() + 4
                && let Some(why) = trials.hopeless(cluster, &least)
            {
                return Err(why);
            }
            if pods[at] > 20 * least[at] + 100 {
                let outcome = trials.play(&cluster.with_pods(&deployments, &pods), f64::INFINITY);
                let breach_rate = self.simulation.breach_rate(&outcome.durations);
                return Err(Hopeless { breach_rate, limited_by: None });
            }
            pods[at] += pods[at].div_ceil(16);
        };
        for at in 0..pods.len() {
            let mut step = pods[at].div_ceil(32);
            while step > 0 {
                let mut fewer = pods.clone();
                fewer[at] = pods[at].saturating_sub(step);
                match (fewer[at] >= least[at]).then(|| trial(&fewer)) {
                    Some(Ok(outcome)) => (pods, best) = (fewer, outcome),
                    _ => step /= 2,
                }
            }
        }
        let breach_rate = self.simulation.breach_rate(&best.durations);
        let mut needed = cluster.with_pods(&deployments, &pods);
        order::reuse_cards(cluster, &mut needed);
        Ok(Fewest { cluster: needed, breach_rate })
    }
}
