//! How far a cluster goes, and how small it may be. Both are asked of the window's peak.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus as Random;

use crate::simulation::Simulation;
use crate::traffic::Traffic;
use crate::{Routing, purchase};
use gpublame_pool::cluster::{Cluster, Template};
use gpublame_pool::engine::{self, Arrival, Outcome, Rules};

/// A trial has enough arrivals for about so many breaches at the target, within these bounds.
const BREACHES: f64 = 150.0;
const ARRIVALS: (f64, f64) = (15_000.0, 80_000.0);
/// The loads between which a limit is looked for, and how finely.
const LOADS: (f64, f64) = (0.05, 1000.0);
const PRECISION: f64 = 1.03;
const MAX_REPLICAS: usize = 100_000;

#[derive(Clone, Copy)]
pub struct Search<'a> {
    pub simulation: &'a Simulation<'a>,
    pub peak: &'a Traffic,
    pub target: f64,
}

/// The arrivals of one load, which every cluster that is tried gets.
pub struct Trials<'a> {
    search: &'a Search<'a>,
    pub load: f64,
    arrivals: Vec<Arrival>,
    /// Each arrival's own copy. Read in order, they come from the processor's cache.
    templates: Vec<Template>,
    allowed_breaches: f64,
    backlogs: Mutex<BTreeMap<PoolAtSpeed, Option<f64>>>,
}

/// A pool's index, and the bits of what a millisecond of each kind of work takes of one of its replicas.
type PoolAtSpeed = (usize, [u64; 2]);

/// The highest load that holds.
pub struct Edge {
    pub load: f64,
    pub within: Outcome,
    /// The pool, or the gateway, that gives out just past it.
    pub gives_out: usize,
}

/// Why no number of GPUs is enough.
#[derive(Clone)]
pub struct Hopeless {
    /// With hardly a queue at any model.
    pub breach_rate: f64,
    /// The dependency or the gateway that is to blame, if one is.
    pub limited_by: Option<usize>,
}

#[derive(Clone)]
pub struct Fewest {
    /// Those of each deployment.
    pub pods: Vec<usize>,
    pub cluster: Cluster,
    pub breach_rate: f64,
}

impl Trials<'_> {
    fn play(&self, cluster: &Cluster, most_breaches: f64) -> Outcome {
        let simulation = self.search.simulation;
        let backlog_ms = |at: usize| {
            let key =
                (at, [[1.0, 0.0], [0.0, 1.0]].map(cluster.pools[at].demand_ms()).map(f64::to_bits));
            let compute = || simulation.backlog_ms(cluster, at, self.search.peak, self.load);
            *self
                .backlogs
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .entry(key)
                .or_insert_with(compute)
        };
        Outcome::of_backlog(cluster, backlog_ms).unwrap_or_else(|| {
            let rules =
                Rules { most_breaches, templates: &self.templates, ..simulation.rules(cluster) };
            engine::run(&rules, &self.arrivals, &mut Random::seed_from_u64(0))
        })
    }

    /// A run that fails ends as soon as that is sure.
    pub fn run(&self, cluster: &Cluster) -> Result<Outcome, Outcome> {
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
    pub fn trials(&self, load: f64) -> Trials<'_> {
        // A large cluster needs a run of several minutes to fill.
        let count = (BREACHES / self.target).max(self.peak.rate() * load * 300.0);
        let count = count.clamp(ARRIVALS.0, ARRIVALS.1) as usize;
        let mut arrivals = self.peak.draw(load, count, &mut Random::seed_from_u64(0));
        let templates = Vec::from_iter(arrivals.iter_mut().enumerate().map(|(at, arrival)| {
            self.simulation.templates[std::mem::replace(&mut arrival.template, at)].clone()
        }));
        let verifications = arrivals.iter().filter(|it| templates[it.template].is_verification);
        let weight: f64 = verifications.map(|arrival| f64::from(arrival.weight)).sum();
        Trials {
            search: self,
            load,
            arrivals,
            templates,
            allowed_breaches: self.target * weight,
            backlogs: Mutex::default(),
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
}

impl Trials<'_> {
    /// Its verifications a second.
    pub fn rate(&self) -> f64 {
        self.load * self.search.peak.rate()
    }

    /// The share of a pool's capacity that its load takes.
    pub fn pressure(&self, cluster: &Cluster, pool: usize) -> f64 {
        self.load * self.search.pressure(cluster, pool)
    }

    /// The pods of each deployment that just carry the load.
    fn least(&self, cluster: &Cluster) -> Vec<usize> {
        let least = |deployment: &Vec<usize>| {
            let pods = cluster.pods(deployment) as f64;
            // A replica whose limit never showed is given no more than it was seen to take.
            let needs = deployment.iter().map(|&at| match cluster.pools[at].is_boundless() {
                true => (pods * self.load).ceil() as usize,
                false => (pods * self.pressure(cluster, at)) as usize + 1,
            });
            needs.max().unwrap_or(1).min(MAX_REPLICAS)
        };
        cluster.deployments().iter().map(least).collect()
    }

    /// Adds pods where calls lose most time, until the target holds.
    pub fn grown(
        &self,
        cluster: &Cluster,
        from: &[usize],
    ) -> Result<(Vec<usize>, Outcome), Hopeless> {
        let deployments = cluster.deployments();
        let least = larger(&self.least(cluster), from);
        let mut pods = least.clone();
        for tries in 1.. {
            let failed = match self.run(&cluster.with_pods(&deployments, &pods)) {
                Ok(outcome) => return Ok((pods, outcome)),
                Err(outcome) => outcome,
            };
            // Trials that fail are short, so many are made before it is asked whether any can hold.
            if tries == 4 * deployments.len() + 4
                && let Some(why) = self.hopeless(cluster, &least)
            {
                return Err(why);
            }
            let pool = failed.bottleneck_among(cluster.model_count);
            let at = deployments.iter().position(|own| own.contains(&pool)).unwrap_or(0);
            if pods[at] > 20 * least[at] + 100 {
                break;
            }
            pods[at] += pods[at].div_ceil(16);
        }
        let outcome = self.play(&cluster.with_pods(&deployments, &pods), f64::INFINITY);
        Err(Hopeless {
            breach_rate: self.search.simulation.breach_rate(&outcome.durations),
            limited_by: None,
        })
    }

    /// Takes pods away while the target holds. Also gives the last run that held, if any pod went.
    pub fn shrunk(
        &self,
        cluster: &Cluster,
        from: &[usize],
        at_least: &[usize],
    ) -> (Vec<usize>, Option<Outcome>) {
        let deployments = cluster.deployments();
        let least = larger(&self.least(cluster), at_least);
        let mut pods = from.to_vec();
        let mut best = None;
        // A deployment for which blame advised a number comes down to it first.
        let mut turns = Vec::from_iter(0..pods.len());
        turns.sort_by_key(|&at| at_least[at] == 0);
        for at in turns {
            let mut step = pods[at].div_ceil(32);
            while step > 0 {
                let mut fewer = pods.clone();
                fewer[at] = pods[at].saturating_sub(step);
                match (fewer[at] >= least[at])
                    .then(|| self.run(&cluster.with_pods(&deployments, &fewer)))
                {
                    Some(Ok(outcome)) => (pods, best) = (fewer, Some(outcome)),
                    _ => step /= 2,
                }
            }
        }
        (pods, best)
    }

    /// The fewest pods that hold the target. A deployment keeps the pods that it has, as far as they go.
    pub fn fewest(&self, cluster: &Cluster, at_least: &[usize]) -> Result<Fewest, Hopeless> {
        let (enough, held) = self.grown(cluster, at_least)?;
        let (pods, best) = self.shrunk(cluster, &enough, at_least);
        let breach_rate = self.search.simulation.breach_rate(&best.unwrap_or(held).durations);
        Ok(Fewest { cluster: purchase::resized(cluster, &pods), pods, breach_rate })
    }
}

fn larger(a: &[usize], b: &[usize]) -> Vec<usize> {
    a.iter().zip(b).map(|(a, b)| *a.max(b)).collect()
}
