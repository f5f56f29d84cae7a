//! One cluster under one load, and the figures that come of it.

use gpublame_telemetry::stats::weighted_quantile;
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus as Random;
use rayon::prelude::*;

use crate::traffic::Traffic;
use crate::{Figures, Interval, Predicted, Serving};
use gpublame_pool::cluster::{Cluster, Template};
use gpublame_pool::engine::{self, Durations, Outcome, Rules};
use gpublame_pool::learn::RUNNING_BATCH;

/// The arrivals of a prediction, and of each of the runs behind its interval.
const LONG_RUN: usize = 160_000;
const RESAMPLED_RUN: usize = 12_000;
/// A tenth run falls between the least and the greatest of nine with a chance of four in five. Each of
/// the nine takes what was learnt to be off by so many standard errors, which are the normal deciles.
const DECILES: [f64; 9] = [-1.28, -0.84, -0.52, -0.25, 0.0, 0.25, 0.52, 0.84, 1.28];
/// The standard error of a replica's speed, for each multiple of the load that it was seen at by which a
/// plan goes past that. The first is for calls that take turns, and the second for any other way to fill.
const DOUBT_PAST_THE_DATA: (f64, f64) = (0.01, 0.03);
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

/// The cluster as it would be if what was learnt were off by some standard errors. `reach` is each pool's load as a
/// multiple of what it was seen at.
fn doubted(cluster: &Cluster, reach: &[f64], errors: f64) -> Cluster {
    let mut other = cluster.clone();
    for (pool, reach) in other.pools.iter_mut().zip(reach) {
        let is_plain = pool.serving() == Serving::OneAtATime && pool.clocks.is_empty();
        let doubt = if is_plain { DOUBT_PAST_THE_DATA.0 } else { DOUBT_PAST_THE_DATA.1 };
        pool.speed /= (errors * doubt * (reach - 1.0).clamp(0.0, 4.0)).exp();
        // The times that were seen stay as they are, so an error in their slope counts only away from them.
        if pool.interference < RUNNING_BATCH {
            let other = (pool.interference + errors * pool.interference_error).clamp(0.0, 1.0);
            let slowed = |interference: f64| 1.0 + interference * (pool.usually_at_once - 1.0);
            pool.speed *= slowed(other) / slowed(pool.interference);
            pool.interference = other;
        }
    }
    other
}

impl Interval {
    fn of(figures: &Figures) -> Interval {
        let Figures { p50_ms, p95_ms, p99_ms, breach_rate } = *figures;
        Interval {
            p50_ms: [p50_ms; 2],
            p95_ms: [p95_ms; 2],
            p99_ms: [p99_ms; 2],
            breach_rate: [breach_rate; 2],
        }
    }

    /// Widens it to hold another run's figures. A run with none was overloaded.
    pub(crate) fn cover(&mut self, other: &Figures) {
        let ranges = [&mut self.p50_ms, &mut self.p95_ms, &mut self.p99_ms, &mut self.breach_rate];
        for ([low, high], figure) in
            ranges.into_iter().zip([other.p50_ms, other.p95_ms, other.p99_ms, other.breach_rate])
        {
            *low = low.iter().copied().chain(figure).reduce(f64::min);
            *high = high.zip(figure).map(|(high, figure)| high.max(figure));
        }
    }
}

impl<'a> Simulation<'a> {
    /// The figures of one short run. It has none if it is overloaded.
    pub fn briefly(&self, cluster: &Cluster, traffic: &Traffic, load: f64, seed: u64) -> Figures {
        let mut outcome = self.run(&self.rules(cluster), traffic, load, RESAMPLED_RUN, seed);
        outcome
            .overloaded
            .map_or_else(|| self.figures(&mut outcome.durations), |_| Figures::default())
    }

    pub fn breach_rate(&self, durations: &Durations) -> f64 {
        let (over, all) = durations.iter().fold((0.0, 1e-9), |(over, all), &(ms, weight)| {
            let weight = f64::from(weight);
            (over + weight * f64::from(f64::from(ms) > self.budget_ms), all + weight)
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

    pub fn rules(&self, cluster: &'a Cluster) -> Rules<'a> {
        Rules {
            cluster,
            templates: self.templates,
            with_incidents: self.with_incidents,
            with_timeouts: true,
            with_calls: false,
            budget_ms: self.budget_ms,
            longest_wait_ms: self.longest_wait_ms(),
            most_breaches: f64::INFINITY,
            autoscalers: &[],
        }
    }

    /// The same seed gives every cluster the same arrivals, so two differ by more than chance.
    pub fn run(
        &self,
        rules: &Rules,
        traffic: &Traffic,
        load: f64,
        count: usize,
        seed: u64,
    ) -> Outcome {
        let backlog_ms = |at| self.backlog_ms(rules.cluster, at, traffic, load);
        Outcome::of_backlog(rules.cluster, backlog_ms).unwrap_or_else(|| {
            let mut random = Random::seed_from_u64(seed);
            engine::run(rules, &traffic.draw(load, count, &mut random), &mut random)
        })
    }

    /// The milliseconds of each of a pool's replicas that a template takes, in full batches on busy cards.
    pub fn demand_ms(&self, cluster: &Cluster, at: usize) -> impl Fn(usize) -> f64 {
        let demand_ms = cluster.pools[at].demand_ms();
        move |template| {
            let jobs =
                || self.templates[template].jobs.iter().filter(|job| job.pool as usize == at);
            demand_ms([0, 1].map(|part| jobs().map(|job| f64::from(job.ms[part])).sum()))
        }
    }

    /// By how much a pool's work would pile up even if it came smoothly, if it would. A shortened run may not show that.
    pub fn backlog_ms(
        &self,
        cluster: &Cluster,
        at: usize,
        traffic: &Traffic,
        load: f64,
    ) -> Option<f64> {
        let profile = traffic.profile(self.demand_ms(cluster, at));
        let growths = || profile.iter().map(|(length, busy)| length * (load * busy - 1.0));
        let mut backlogs = growths().scan(0.0, |backlog: &mut f64, growth| {
            *backlog = (*backlog + growth).max(0.0);
            Some(*backlog)
        });
        let growth = growths().sum::<f64>();
        (growth > 0.0 || backlogs.any(|ms| ms > self.longest_wait_ms())).then_some(growth)
    }

    /// `reach` is each pool's load as a multiple of what it was seen at.
    pub fn predict(
        &self,
        cluster: &Cluster,
        traffic: &Traffic,
        load: f64,
        reach: &[f64],
    ) -> (Predicted, Outcome) {
        let other = |(seed, errors): (usize, f64)| {
            let (seed, cluster) = (seed as u64 + 1, doubted(cluster, reach, errors));
            let traffic = traffic.resampled(&mut Random::seed_from_u64(seed));
            self.briefly(&cluster, &traffic, load, seed)
        };
        let rules = Rules { with_calls: true, ..self.rules(cluster) };
        let (mut outcome, others): (_, Vec<Figures>) = rayon::join(
            || self.run(&rules, traffic, load, LONG_RUN, 0),
            || DECILES.into_par_iter().enumerate().map(other).collect(),
        );
        let figures = outcome.overloaded.is_none().then(|| self.figures(&mut outcome.durations));
        let interval = figures.map(|own| {
            let mut interval = Interval::of(&own);
            others.iter().for_each(|other| interval.cover(other));
            interval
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
