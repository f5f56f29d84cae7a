use gpublame_telemetry::stats::mean;
use rand::SeedableRng;
use rand_distr::{Distribution, Exp1};

use super::*;
use crate::cluster::Edge;
use crate::cluster::tests::pool;
use crate::cluster::{self, Job, NO_LIMIT, Timeout};

/// Plays calls that come at random, each with exponential work of 1 ms.
fn play(rate: f64, cluster: &Cluster) -> Outcome {
    play_at(|_| rate, cluster)
}

/// The rate of arrivals depends on how many came before.
fn play_at(rate: impl Fn(usize) -> f64, cluster: &Cluster) -> Outcome {
    let mut random = Random::seed_from_u64(1);
    let mut draw = || -> f64 { Exp1.sample(&mut random) };
    let edges = [Edge { from: 0, to: 1, ms: 0.0 }, Edge { from: 1, to: 0, ms: 0.0 }];
    let template = |_| Template {
        jobs: [Job { ms: [0.0, draw() as f32], ..Job::default() }].into(),
        edges: edges.into(),
        is_verification: true,
    };
    let templates = Vec::from_iter((0..100_000).map(template));
    let arrivals = Vec::from_iter((0..templates.len()).scan(0.0, |ms, template| {
        *ms += draw() / rate(template);
        Some(Arrival { ms: *ms, real_ns: 0, template, weight: 1.0 })
    }));
    let rules = Rules {
        cluster,
        templates: &templates,
        with_incidents: false,
        with_timeouts: true,
        with_calls: false,
        budget_ms: 100.0,
        longest_wait_ms: 1000.0,
        most_breaches: f64::INFINITY,
        autoscalers: &[],
    };
    run(&rules, &arrivals, &mut random)
}

fn replicas(count: usize, change: impl Fn(&mut cluster::Pool)) -> Cluster {
    let mut pool = pool("m", 0..count);
    change(&mut pool);
    Cluster::of(vec![pool])
}

#[test]
fn it_agrees_with_queueing_theory() {
    let routed = |routing| replicas(2, |pool| pool.routing = routing);
    let crowded = |by| replicas(1, |pool| (pool.concurrency, pool.interference) = (NO_LIMIT, by));
    let mut two_threads = crowded(0.0);
    two_threads.gateway.threads = Some(2);
    let cases = [
        ("M/M/1", 0.6, replicas(1, |_| ()), 2.5),
        ("processor sharing", 0.6, crowded(1.0), 2.5),
        // Its population is negative binomial, which gives 1 / (1 - rate × interference).
        ("a running batch", 10.0, crowded(0.05), 2.0),
        ("two of M/M/1", 1.2, routed(Routing::Random), 2.5),
        ("M/M/2", 1.2, routed(Routing::SharedQueue), 1.0 / (1.0 - 0.36)),
        ("M/M/2 at the gateway", 1.2, two_threads, 1.0 / (1.0 - 0.36)),
        ("two of E2/M/1", 1.2, routed(Routing::InTurn), 1.0 / (1.0 - (3.4 - 5.8f64.sqrt()) / 2.0)),
    ];
    for (name, rate, cluster, theory) in cases {
        let played = mean(play(rate, &cluster).durations.iter().map(|one| one.0.into())).unwrap();
        assert!((played / theory - 1.0).abs() < 0.04, "{name}: {played} against {theory}");
    }
}

#[test]
fn retries_turn_a_busy_replica_into_a_collapsed_one() {
    let impatient =
        |retries| replicas(1, |pool| pool.timeout = Some(Timeout { ms: 10.0, retries }));
    let giving_up = play(0.7, &impatient(0));
    assert_eq!(giving_up.overloaded, None);
    // In M/M/1 the time of a call is exponential, here with a mean of 1 / 0.3.
    let failed = giving_up.breaches / giving_up.durations.len() as f64;
    assert!((failed / (-3.0f64).exp() - 1.0).abs() < 0.2, "{failed}");
    let retrying = play(0.7, &impatient(2));
    assert!(retrying.overloaded == Some(0) && retrying.retries > 0);
}

#[test]
fn a_burst_that_drains_is_no_overload() {
    let burst = |calls| move |call| if call < calls { 3.0 } else { 0.3 };
    let short = play_at(burst(5_000), &replicas(1, |_| ()));
    assert_eq!(short.overloaded, None);
    assert!(short.durations.iter().any(|&(ms, _)| ms > 3000.0));
    assert_eq!(play_at(burst(70_000), &replicas(1, |_| ())).overloaded, Some(0));
}
