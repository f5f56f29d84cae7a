//! Plays single calls through one pool, with no trace around them.

use gpublame_telemetry::stats::share;
use rand::SeedableRng;

use super::{Arrival, Random, Rules, run};
use crate::cluster::{Cluster, Edge, Job, Template};

/// Few calls are played again with other luck at the balancer, until about so many have been played.
const ENOUGH_CALLS: usize = 4000;

/// A call, and when it comes.
#[derive(Debug, Clone, Copy)]
pub struct Sent {
    pub time_ns: i64,
    pub job: Job,
}

/// The time that each call loses to the others: in a queue, in a batch, or on a shared GPU. `calls` are by time.
pub fn lost_ms(cluster: &Cluster, calls: &[Sent]) -> Vec<f64> {
    play(cluster, calls, 0)
}

/// The share of some calls that may be expected to lose more than `slack_ms`.
pub fn late_share(cluster: &Cluster, calls: &[Sent], slack_ms: f64) -> f64 {
    let rounds = ENOUGH_CALLS.div_ceil(calls.len().max(1)) as u64;
    let lost_ms = (0..rounds).flat_map(|seed| play(cluster, calls, seed));
    share(lost_ms.map(|ms| ms > slack_ms)).unwrap_or(0.0)
}

fn play(cluster: &Cluster, calls: &[Sent], seed: u64) -> Vec<f64> {
    let template = |sent: &Sent| Template {
        jobs: [sent.job].into(),
        edges: [Edge { from: 0, to: 1, ms: 0.0 }].into(),
        is_verification: false,
    };
    let arrival = |(template, sent): (usize, &Sent)| Arrival {
        ms: gpublame_telemetry::time::ms(sent.time_ns - calls[0].time_ns),
        real_ns: sent.time_ns,
        template,
        weight: 1.0,
    };
    let rules = Rules {
        cluster,
        templates: &Vec::from_iter(calls.iter().map(template)),
        with_incidents: false,
        with_timeouts: false,
        with_calls: true,
        budget_ms: f64::INFINITY,
        longest_wait_ms: f64::INFINITY,
        most_breaches: f64::INFINITY,
        autoscalers: &[],
    };
    let arrivals = Vec::from_iter(calls.iter().enumerate().map(arrival));
    let outcome = run(&rules, &arrivals, &mut Random::seed_from_u64(seed));
    let mut lost_ms = vec![0.0; calls.len()];
    for (&(took_ms, _), &at) in outcome.pools[0].durations.iter().zip(&outcome.pools[0].arrivals) {
        let job = calls[at].job;
        lost_ms[at] = f64::from(took_ms - job.ms[0] - job.ms[1] - job.beside_ms).max(0.0);
    }
    lost_ms
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Routing;
    use crate::cluster::{Pool, Server};

    #[test]
    fn the_late_share_of_a_short_burst_does_not_hang_on_the_balancers_luck() {
        let job = Job { pool: 0, server: 0, ms: [0.0, 100.0], slowed: [1.0; 2], beside_ms: 0.0 };
        let pair = [Sent { time_ns: 0, job }; 2];
        for replicas in 2..8 {
            let pool = Pool::new("reader".into(), (0..replicas).map(Server::numbered).collect());
            let cluster = Cluster::of(vec![Pool { routing: Routing::Random, ..pool }]);
            // One call of the two waits if both meet the same replica.
            let expected = 0.5 / replicas as f64;
            assert!((late_share(&cluster, &pair, 50.0) - expected).abs() < 0.02, "{replicas}");
        }
    }
}
