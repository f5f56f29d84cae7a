//! One cluster under one load, and the figures that come of it.

use gpublame_attribution::stats::weighted_quantile;
use gpublame_telemetry::time::ms;
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus as Random;
use rayon::prelude::*;

use super::cluster::{Cluster, Template};
use super::engine::{self, Durations, Outcome, Rules};
use super::traffic::Traffic;
use super::{Figures, Interval, Predicted};

/// The arrivals of a prediction, and of each of the runs behind its interval.
const LONG_RUN: usize = 240_000;
const RESAMPLED_RUN: usize = 20_000;
/// A tenth run falls between the least and the greatest of nine with a chance of four in five.
const RESAMPLINGS: u64 = 9;
/// A queue this many budgets long is not going to drain.
const UNDRAINABLE: f64 = 15.0;

/// What all trials of a plan share.
pub struct Simulation<'a> {
    pub templates: &'a [Template],
    pub with_incidents: bool,
    pub budget_ms: f64,
    /// The budget, or the usual duration if that is longer.
    pub scale_ms: f64,
}

/// The duration at each share. It reorders `durations`.
pub fn percentiles<const N: usize>(
    durations: &mut Durations,
    shares: [f64; N],
) -> [Option<f64>; N] {
    durations.sort_unstable_by_key(|duration| duration.0.max(0.0).to_bits());
    let at = |share| weighted_quantile(durations, |&(_, weight)| weight.into(), share);
    shares.map(|share| at(share).map(|&(ms, _)| f64::from(ms).round()))
}

impl Simulation<'_> {
    pub fn breach_rate(&self, durations: &Durations) -> f64 {
        let (over, all) = durations.iter().fold((0.0, 1e-9), |(over, all), &(ms, weight)| {
            (
                over + f64::from(weight) * f64::from(f64::from(ms) > self.budget_ms),
                all + f64::from(weight),
            )
        });
        (1e5 * over / all).round() / 1e5
    }

    pub fn figures(&self, durations: &mut Durations) -> Figures {
        let [p50_ms, p95_ms, p99_ms] = percentiles(durations, [0.5, 0.95, 0.99]);
        Figures { p50_ms, p95_ms, p99_ms, breach_rate: p50_ms.map(|_| self.breach_rate(durations)) }
    }

    pub fn longest_wait_ms(&self) -> f64 {
        UNDRAINABLE * self.scale_ms
    }

    /// The same seed gives every cluster the same arrivals, so two differ by more than chance.
    pub fn run(
        &self,
        cluster: &Cluster,
        traffic: &Traffic,
        load: f64,
        count: usize,
        seed: u64,
    ) -> Outcome {
        let mut random = Random::seed_from_u64(seed);
        let rules = Rules {
            cluster,
            templates: self.templates,
            with_incidents: self.with_incidents,
            longest_wait_ms: self.longest_wait_ms(),
        };
        let mut outcome = engine::run(&rules, &traffic.draw(load, count, &mut random), &mut random);
        outcome.overloaded = outcome.overloaded.or_else(|| self.backlog(cluster, traffic, load));
        outcome
    }

    /// The milliseconds of each of a model's replicas, in full batches, that a template takes.
    pub fn demand_ms(&self, cluster: &Cluster, at: usize) -> impl Fn(usize) -> f64 {
        let pool = &cluster.pools[at];
        let speed = pool.servers.iter().map(|server| server.slowness.recip()).sum::<f64>();
        let scale = [(0, pool.servers.len() as f64), (1, speed)].map(|(part, replicas)| {
            pool.growth[part][pool.max_batch() - 1]
                / pool.max_batch() as f64
                / pool.speed
                / replicas
        });
        move |template| {
            let jobs = || self.templates[template].jobs.iter().filter(|job| job.pool == at);
            let [host, gpu] = [0, 1]
                .map(|part| scale[part] * jobs().map(|job| f64::from(job.ms[part])).sum::<f64>());
            ((host + gpu) / pool.concurrency as f64).max(gpu * pool.interference)
        }
    }

    /// A model whose work would pile up even if it came smoothly. A shortened run may not show that.
    fn backlog(&self, cluster: &Cluster, traffic: &Traffic, load: f64) -> Option<usize> {
        (0..cluster.pools.len()).find(|&at| {
            let profile = traffic.profile(self.demand_ms(cluster, at));
            let growths = || profile.iter().map(|(length, busy)| length * (load * busy - 1.0));
            growths().sum::<f64>() > 0.0
                || growths()
                    .scan(0.0, |backlog: &mut f64, growth| {
                        *backlog = (*backlog + growth).max(0.0);
                        Some(*backlog)
                    })
                    .any(|backlog| backlog > self.longest_wait_ms())
        })
    }

    pub fn predict(&self, cluster: &Cluster, traffic: &Traffic, load: f64) -> (Predicted, Outcome) {
        let other = |seed: u64| {
            let mut outcome = self.run(
                cluster,
                &traffic.resampled(&mut Random::seed_from_u64(seed)),
                load,
                RESAMPLED_RUN,
                seed,
            );
            match outcome.overloaded {
                None => self.figures(&mut outcome.durations),
                Some(_) => Default::default(),
            }
        };
        let long = || {
            let mut outcome = self.run(cluster, traffic, load, LONG_RUN, 0);
            (outcome.overloaded.is_none().then(|| self.figures(&mut outcome.durations)), outcome)
        };
        let ((figures, outcome), others) = rayon::join(long, || {
            (1..=RESAMPLINGS).into_par_iter().map(other).collect::<Vec<Figures>>()
        });
        let interval = figures.map(|figures| {
            let range = |figure: fn(&Figures) -> Option<f64>| {
                let all = || others.iter().chain([&figures]).map(figure);
                [
                    all().flatten().reduce(f64::min),
                    all().try_fold(0.0, |most: f64, other| Some(most.max(other?))),
                ]
            };
            Interval {
                p50_ms: range(|f| f.p50_ms),
                p95_ms: range(|f| f.p95_ms),
                p99_ms: range(|f| f.p99_ms),
                breach_rate: range(|f| f.breach_rate),
            }
        });
        (
            Predicted {
                overloaded: figures.is_none(),
                figures: figures.unwrap_or_default(),
                interval,
            },
            outcome,
        )
    }
}

impl Outcome {
    pub fn wait_ms(&self, pool: usize) -> f64 {
        self.pools[pool].wait_ms / self.pools[pool].calls.max(1e-9)
    }

    /// The model that calls wait longest for.
    pub fn bottleneck(&self) -> usize {
        self.overloaded
            .or((0..self.pools.len())
                .max_by(|&a, &b| self.pools[a].wait_ms.total_cmp(&self.pools[b].wait_ms)))
            .unwrap_or(0)
    }

    /// The share of the time in which a model's replicas work, and in which they are on their GPUs.
    pub fn utilisation(&self, cluster: &Cluster, at: usize) -> (f64, f64) {
        let (pool, sums) = (&cluster.pools[at], &self.pools[at]);
        let time = self.length_ms.max(ms(1)) * pool.servers.len() as f64;
        (
            (sums.busy_ms / pool.concurrency as f64).max(sums.gpu_ms * pool.interference) / time,
            (sums.gpu_ms / time).min(1.0),
        )
    }
}
