//! How far a cluster goes, and how small it may be. Both are asked of the window's peak.

use rayon::prelude::*;

use super::cluster::Cluster;
use super::engine::Outcome;
use super::simulation::Simulation;
use super::traffic::Traffic;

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

impl Search<'_> {
    pub fn run(&self, cluster: &Cluster, load: f64) -> Outcome {
        // A large cluster needs a run of several minutes to fill.
        let count = (BREACHES / self.target)
            .max(self.peak.rate() * load * 300.0)
            .clamp(ARRIVALS.0, ARRIVALS.1);
        self.simulation.run(cluster, self.peak, load, count as usize, 0)
    }

    fn holds(&self, outcome: &Outcome) -> bool {
        outcome.overloaded.is_none()
            && self.simulation.breach_rate(&outcome.durations) <= self.target
    }

    /// The share of a model's capacity that the peak takes.
    fn pressure(&self, cluster: &Cluster, pool: usize) -> f64 {
        self.peak.mean_rate(self.simulation.demand_ms(cluster, pool))
    }

    /// The highest load that holds, with its outcome, and the outcome just past it.
    fn limit(
        &self,
        full: f64,
        cluster_at: impl Fn(f64) -> Cluster,
    ) -> Option<(f64, Outcome, Outcome)> {
        let (mut high, trial) =
            (full.clamp(2.0 * LOADS.0, LOADS.1), |load| self.run(&cluster_at(load), load));
        let (mut low, mut beyond) = (high * 0.6, None);
        let mut within = loop {
            match trial(low) {
                outcome if self.holds(&outcome) => break outcome,
                _ if low <= LOADS.0 => return None,
                outcome => (beyond, high, low) = (Some(outcome), low, (low / 2.5).max(LOADS.0)),
            }
        };
        while high / low > PRECISION {
            let middle = (low * high).sqrt();
            match trial(middle) {
                outcome if self.holds(&outcome) => (low, within) = (middle, outcome),
                outcome => (high, beyond) = (middle, Some(outcome)),
            }
        }
        Some((low, within, beyond.unwrap_or_else(|| trial(high))))
    }

    /// The multiple of the traffic that holds, and the model that then gives out.
    pub fn headroom(&self, cluster: &Cluster) -> Option<(f64, usize)> {
        let pressure =
            (0..cluster.pools.len()).map(|pool| self.pressure(cluster, pool)).fold(0.0, f64::max);
        self.limit(pressure.recip(), |_| cluster.clone())
            .map(|(load, _, beyond)| (load, beyond.bottleneck()))
    }

    /// A model's utilisations at which the target is lost, while the other models keep their present slack.
    pub fn breaking_point(&self, cluster: &Cluster, pool: usize) -> Option<(f64, f64)> {
        let counts = |load: f64| {
            Vec::from_iter(cluster.counts().into_iter().enumerate().map(|(at, count)| {
                if at == pool {
                    count
                } else {
                    ((count as f64 * load).ceil() as usize).clamp(count, MAX_REPLICAS)
                }
            }))
        };
        let (_, within, _) = self.limit(self.pressure(cluster, pool).recip(), |load| {
            cluster.with_counts(&counts(load))
        })?;
        Some(within.utilisation(cluster, pool))
    }

    /// The fewest replicas that hold the target, perhaps with any one lost. Otherwise the breach rate with no queue at all.
    pub fn fewest(&self, cluster: &Cluster, load: f64, with_spare: bool) -> Result<Cluster, f64> {
        let trial = |counts: &[usize]| self.run(&cluster.with_counts(counts), load);
        let least: Vec<usize> = (0..cluster.pools.len())
            .map(|pool| {
                ((load * self.pressure(cluster, pool) * cluster.pools[pool].servers.len() as f64)
                    as usize
                    + 1)
                .min(MAX_REPLICAS)
            })
            .collect();
        let mut roomy =
            cluster.with_counts(&Vec::from_iter(least.iter().map(|count| 4 * count + 8)));
        roomy.pools.iter_mut().for_each(|pool| pool.routing = super::Routing::InTurn);
        let floor = self.run(&roomy, load);
        if !self.holds(&floor) {
            return Err(self.simulation.breach_rate(&floor.durations));
        }

        let mut counts = least.clone();
        loop {
            let outcome = trial(&counts);
            if self.holds(&outcome) {
                break;
            }
            let pool = outcome.bottleneck();
            if counts[pool] > 20 * least[pool] + 100 {
                return Err(self.simulation.breach_rate(&outcome.durations));
            }
            counts[pool] += counts[pool].div_ceil(10);
        }
        let without =
            |counts: &[usize], pool: usize, lost: usize| {
                Vec::from_iter(counts.iter().enumerate().map(|(at, &count)| {
                    if at == pool { count.saturating_sub(lost) } else { count }
                }))
            };
        let holds = |counts: &[usize]| !counts.contains(&0) && self.holds(&trial(counts));
        let is_enough = |counts: &[usize]| {
            if with_spare {
                (0..counts.len()).into_par_iter().all(|pool| holds(&without(counts, pool, 1)))
            } else {
                holds(counts)
            }
        };
        counts.iter_mut().for_each(|count| *count += usize::from(with_spare));
        for pool in 0..counts.len() {
            let mut step = counts[pool].div_ceil(16);
            while step > 0 {
                let fewer = without(&counts, pool, step);
                if fewer[pool] >= least[pool] && is_enough(&fewer) {
                    counts = fewer
                } else {
                    step /= 2
                }
            }
        }
        Ok(cluster.with_counts(&counts))
    }
}
