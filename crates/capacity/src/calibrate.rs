//! Fits what sampled traces, and replicas without names, do not show.
//!
//! Such a call's time holds waits and neighbours that no span accounts for. Taken as work, they would
//! count twice. So the work is shrunk, in its size and its spread, until the replay gives the times that were seen.

use gpublame_telemetry::stats::mean;

use crate::{Basis, Routing};
use gpublame_pool::engine::Durations;

const ROUNDS: usize = 6;
const ARRIVALS: usize = 12_000;
/// The fit starts from work that leaves the replicas no busier than this.
const FIRST_UTILISATION: f64 = 0.8;

/// The mean and the variance of logarithms.
fn moments(values: impl Iterator<Item = f32> + Clone) -> Option<(f64, f64)> {
    let logs = values.filter(|&value| value > 0.0).map(|value| f64::from(value).ln());
    let middle = mean(logs.clone())?;
    Some((middle, mean(logs.map(|log| (log - middle).powi(2)))?))
}

fn of_calls(durations: &Durations) -> Option<(f64, f64)> {
    moments(durations.iter().map(|duration| duration.0))
}

/// Multiplies a pool's work by a factor, and the variance of its logarithm by another.
fn reshape(basis: &mut Basis, pool: usize, factor: f64, variance: f64) {
    let Some((middle, _)) = of_work(basis, pool) else { return };
    let jobs = basis.templates.iter_mut().flat_map(|template| &mut template.jobs);
    for job in jobs.filter(|job| job.pool as usize == pool && job.ms[1] > 0.0) {
        let off = f64::from(job.ms[1]).ln() - middle;
        job.ms[1] = (factor * (middle + off * variance.sqrt()).exp()) as f32;
        if basis.cluster.pools[pool].gpu_share < 1.0 {
            let share = basis.cluster.pools[pool].gpu_share as f32;
            job.ms[0] = job.ms[1] * (1.0 - share) / share;
        }
    }
}

fn of_work(basis: &Basis, pool: usize) -> Option<(f64, f64)> {
    let jobs = basis.templates.iter().flat_map(|template| &template.jobs);
    moments(jobs.filter(|job| job.pool as usize == pool).map(|job| job.ms[1]))
}

/// Where spans show the waits, each model gets the rule that gives them.
fn fit_routing(basis: &mut Basis, pools: &[usize]) {
    let mut best = vec![(f64::INFINITY, Routing::Random); pools.len()];
    let observed = basis.replay().as_observed();
    for routing in [Routing::Random, Routing::InTurn, Routing::LeastBusy] {
        pools.iter().for_each(|&at| basis.cluster.pools[at].routing = routing);
        let outcome = basis.replay().play(ARRIVALS).0;
        for (best, &at) in best.iter_mut().zip(pools) {
            let miss = (outcome.wait_ms(at) - observed[at].wait_ms).abs();
            *best = if miss < best.0 { (miss, routing) } else { *best };
        }
    }
    pools
        .iter()
        .zip(best)
        .for_each(|(&at, (_, routing))| basis.cluster.pools[at].routing = routing);
}

fn fit_work(basis: &mut Basis, pools: &[usize], rounds: usize) {
    let observed = basis.replay().as_observed();
    for _ in 0..rounds {
        let outcome = basis.replay().play(ARRIVALS).0;
        for &at in pools {
            let seen =
                of_calls(&observed[at].durations).zip(of_calls(&outcome.pools[at].durations));
            let Some(((seen, replayed), (_, spread))) = seen.zip(of_work(basis, at)) else {
                continue;
            };
            // Near its limit, a little more work makes a pool's calls much longer.
            let step = (1.0 - outcome.utilisation(&basis.cluster, at)).clamp(0.15, 1.0);
            let variance = 1.0 + 0.7 * (seen.1 - replayed.1) / spread.max(1e-6);
            reshape(
                basis,
                at,
                (step * (seen.0 - replayed.0)).exp().clamp(0.7, 1.2),
                variance.clamp(0.3, 1.2),
            );
        }
    }
}

/// `blurred` are the pools whose work is overstated.
pub fn fit(basis: &mut Basis, blurred: &[usize]) {
    let (observed, cluster) = (basis.observed, basis.cluster.clone());
    let calls_of = |at: usize| {
        let model = &cluster.pools[at].model;
        observed.calls.iter().filter(move |call| observed.replicas[call.replica].model == *model)
    };
    let unknown = Vec::from_iter((0..cluster.model_count).filter(|&at| {
        basis.is_sampled
            && !cluster.pools[at].is_routing_known
            && cluster.pools[at].servers.len() > 1
    }));
    let in_order = unknown.iter().map(|&at| {
        let mut calls = Vec::from_iter(calls_of(at));
        calls.sort_by_key(|call| call.sent_ns);
        calls.iter().map(|call| call.replica).collect()
    });
    let routing = if Routing::spreads_calls(in_order) { Routing::InTurn } else { Routing::Random };
    unknown.iter().for_each(|&at| basis.cluster.pools[at].routing = routing);

    for &at in blurred {
        let present = cluster.at(basis.peak_ns());
        let busy = basis.peak.mean_rate(basis.simulation().demand_ms(&present, at));
        reshape(basis, at, (FIRST_UTILISATION / busy).min(1.0), 1.0);
    }
    fit_work(basis, blurred, if blurred.is_empty() { 0 } else { ROUNDS });
    // The waits of a pool that shares its GPU among calls say little about its balancer.
    let shows_waits = |&at: &usize| {
        cluster.pools[at].concurrency == 1 && calls_of(at).any(|call| call.served.wait_measured)
    };
    let with_waits = Vec::from_iter(unknown.into_iter().filter(shows_waits));
    if !with_waits.is_empty() {
        fit_routing(basis, &with_waits);
        fit_work(basis, blurred, usize::from(!blurred.is_empty()));
    }
}
