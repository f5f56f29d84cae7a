//! Plays single calls through one pool, with no trace around them.

use rand::SeedableRng;

use super::{Arrival, Random, Rules, run};
use crate::cluster::{Cluster, Edge, Job, Template};

/// A call, and when it comes.
#[derive(Debug, Clone, Copy)]
pub struct Sent {
    pub time_ns: i64,
    pub job: Job,
}

/// The time that each call loses to the others: in a queue, in a batch, or on a shared GPU. `calls` are by time.
pub fn lost_ms(cluster: &Cluster, calls: &[Sent]) -> Vec<f64> {
    let template = |sent: &Sent| Template {
        jobs: vec![sent.job],
        edges: vec![Edge { from: 0, to: 1, ms: 0.0 }],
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
    let outcome = run(&rules, &arrivals, &mut Random::seed_from_u64(0));
    let mut lost_ms = vec![0.0; calls.len()];
    for (&(took_ms, _), &at) in outcome.pools[0].durations.iter().zip(&outcome.pools[0].arrivals) {
        let job = calls[at].job;
        lost_ms[at] = f64::from(took_ms - job.ms[0] - job.ms[1] - job.beside_ms).max(0.0);
    }
    lost_ms
}
