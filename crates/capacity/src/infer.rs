//! From the observed calls to a cluster and the work that it is given.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_telemetry::stats::{mean, median, quantile, share};
use gpublame_telemetry::time::{MINUTE, Window};

use super::Routing;
use super::cluster::{Cluster, Job, Pool, Server, Template};
use super::observe::{Call, Observed};
use gpublame_attribution::replicas::{ServedCall, concurrency};
use gpublame_trace::Name;

/// With fewer calls than this, a kind of call has no time of its own.
const LEAST_CALLS: usize = 10;
const MAX_BATCH: usize = 256;
/// A replica has stopped when it has had no call for this many of its usual gaps, and for half a minute.
const GAPS_OF_ABSENCE: f64 = 25.0;
/// A replica this much off its kind of card has a speed of its own.
const OWN_SPEED: f64 = 0.1;

fn typical(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.collect();
    quantile(&mut values, 0.5).filter(|&value| values.len() >= LEAST_CALLS && value > 0.0)
}

/// How much longer than alone a call was on its GPU if others took equal shares.
fn crowding(call: &ServedCall) -> f64 {
    if call.alone_ms > 0.0 { (call.gpu_ms / call.alone_ms).max(1.0) } else { 1.0 }
}

/// What is measured of one model.
struct Measured<'a> {
    observed: &'a Observed,
    /// In the order in which they were sent.
    calls: Vec<&'a Call>,
    replicas: Vec<usize>,
    is_sampled: bool,
}

impl Measured<'_> {
    fn of(&self, replica: usize) -> impl Iterator<Item = &Call> {
        self.calls.iter().copied().filter(move |call| call.replica == replica)
    }

    /// A stated size may count the frames of one request. It is a batch of calls where traces show such.
    fn batch_size(&self) -> fn(&ServedCall) -> usize {
        let part = |test: fn(&ServedCall) -> bool| {
            share(self.calls.iter().map(|call| test(&call.served))).unwrap_or(0.0)
        };
        match () {
            _ if self.is_sampled && part(|call| call.batch == 1) > 0.02 => {
                |call| (call.batch as usize).min(MAX_BATCH)
            }
            _ if part(|call| call.batch_members > 1) > 0.01 => {
                |call| usize::from(call.batch_members).min(MAX_BATCH)
            }
            _ => |_| 1,
        }
    }

    /// From 0, where calls on one GPU do not slow each other, to 1, where they take turns.
    fn interference(&self) -> f64 {
        let calls = |is_crowded: bool| {
            self.calls.iter().map(|call| &call.served).filter(move |call| {
                if is_crowded { crowding(call) > 1.4 } else { crowding(call) < 1.02 }
            })
        };
        let slowdown = typical(calls(true).map(|call| call.gpu_ms))
            .zip(typical(calls(false).map(|call| call.gpu_ms)))
            .map(|(crowded, alone)| crowded / alone);
        // Calls that were alone are the short ones, so the ratio errs high.
        match slowdown
            .zip(typical(calls(true).map(crowding)))
            .map_or(1.0, |(slowdown, crowding)| (slowdown - 1.0) / (crowding - 1.0))
        {
            ..0.2 => 0.0,
            0.8.. => 1.0,
            between => between,
        }
    }

    /// When a replica was in service.
    fn serving(&self, replica: usize) -> Vec<Window> {
        let (window, times): (_, Vec<i64>) =
            (self.observed.window, self.of(replica).map(|call| call.sent_ns).collect());
        let absence = (median(times.windows(2).map(|pair| (pair[1] - pair[0]) as f64))
            .unwrap_or(0.0)
            * GAPS_OF_ABSENCE) as i64;
        // It is absent only if the others had calls meanwhile.
        let place = |time: i64| self.calls.partition_point(|call| call.sent_ns < time);
        let is_absent = |from: i64, to: i64| {
            to - from > absence.max(MINUTE / 2)
                && place(to) - place(from) > 8 * self.replicas.len().min(12)
        };
        let stretch = |times: &[i64]| {
            let (first, last) = (times[0], times[times.len() - 1]);
            Window {
                since: if is_absent(window.since, first) { first } else { i64::MIN },
                until: if is_absent(last, window.until) { last + 1 } else { i64::MAX },
            }
        };
        times.chunk_by(|&a, &b| !is_absent(a, b)).map(stretch).collect()
    }
}

/// How a batch's time grows with its size, from 1. It never falls, and never grows faster than the size.
fn growth(times: &[(usize, f64)], largest: usize) -> Vec<f64> {
    let of_size =
        |size: usize| typical(times.iter().filter(|time| time.0 == size).map(|time| time.1));
    let known: Vec<(usize, f64)> =
        (1..=largest).filter_map(|size| Some((size, of_size(size)?))).collect();
    let at = |size: usize| match known[known
        .partition_point(|point| point.0 <= size)
        .saturating_sub(1)
        .min(known.len().saturating_sub(2))..]
    {
        [(a, low), (b, high), ..] => (low
            + (high - low) * (size as f64 - a as f64) / (b - a) as f64)
            .max(low * size.min(a) as f64 / a as f64),
        _ => size as f64,
    };
    (1..=largest)
        .scan(1.0, |before: &mut f64, size| {
            *before = (at(size) / at(1)).clamp(*before, size as f64);
            Some(*before)
        })
        .collect()
}

/// The cluster with every replica that was seen, and each trace as work for it.
pub fn infer(observed: &Observed, is_sampled: bool) -> (Cluster, Vec<Template>) {
    let models: BTreeSet<&Name> = observed.replicas.iter().map(|replica| &replica.model).collect();
    let (mut cluster, mut jobs) = (Cluster::default(), vec![Job::default(); observed.calls.len()]);
    let mut devices: BTreeMap<Result<&Name, usize>, usize> = BTreeMap::new();
    for model in models {
        let mut replicas: Vec<usize> = (0..observed.replicas.len())
            .filter(|&at| observed.replicas[at].model == *model)
            .collect();
        replicas.sort_by_key(|&at| &observed.replicas[at].process);
        let mut places: Vec<usize> = (0..observed.calls.len())
            .filter(|&at| observed.replicas[observed.calls[at].replica].model == *model)
            .collect();
        places.sort_by_key(|&at| observed.calls[at].sent_ns);
        let measured = Measured {
            observed,
            calls: places.iter().map(|&at| &observed.calls[at]).collect(),
            replicas,
            is_sampled,
        };
        let (size, interference) = (measured.batch_size(), measured.interference());
        let of_replica = |&replica| measured.of(replica).map(|call| &call.served).collect();
        let concurrency = concurrency::measure(measured.replicas.iter().map(of_replica));
        // Under sampling, the call that was ahead is mostly not the one that the traces show.
        let (concurrency, turnaround_ms) =
            (concurrency.batches, concurrency.turnaround_ms.filter(|_| !is_sampled).unwrap_or(0.0));

        // Each call's times are freed of its incident and its neighbours, then of its replica's speed, then of its batch.
        let healthy = |call: &Call| {
            [
                call.served.host_ms / call.slowed[0],
                call.served.gpu_ms
                    / call.slowed[1]
                    / (1.0 + interference * (crowding(&call.served) - 1.0)),
            ]
        };
        let usual_size = median(measured.calls.iter().map(|call| size(&call.served) as f64))
            .unwrap_or(1.0) as usize;
        let speed = |test: &dyn Fn(usize) -> bool| {
            typical(
                measured
                    .calls
                    .iter()
                    .filter(|call| size(&call.served) == usual_size && test(call.replica))
                    .map(|call| healthy(call)[1]),
            )
        };
        let overall = speed(&|_| true);
        let slowness = |test: &dyn Fn(usize) -> bool| {
            speed(test).zip(overall).map(|(own, overall)| own / overall)
        };
        let cards: BTreeSet<&Option<Name>> =
            measured.replicas.iter().map(|&at| &observed.replicas[at].card).collect();
        let cards: BTreeMap<Option<Name>, f64> = cards
            .into_iter()
            .map(|card| {
                (card.clone(), slowness(&|at| observed.replicas[at].card == *card).unwrap_or(1.0))
            })
            .collect();
        let server = |&at: &usize| {
            let (replica, count) = (&observed.replicas[at], devices.len());
            let (of_card, is_sure) =
                (cards[&replica.card], measured.of(at).count() >= 10 * LEAST_CALLS);
            let slowness = slowness(&|other| other == at)
                .filter(|own| is_sure && (own / of_card).ln().abs() > OWN_SPEED)
                .unwrap_or(of_card);
            let device = *devices
                .entry(replica.gpu.as_ref().or(replica.machine.as_ref()).ok_or(at))
                .or_insert(count);
            Server {
                device,
                gpu: replica.gpu.clone(),
                card: replica.card.clone(),
                slowness,
                serving: measured.serving(at),
                incidents: replica.incidents.clone(),
            }
        };
        let servers: Vec<Server> = measured.replicas.iter().map(server).collect();
        let mut of_replica = vec![1.0; observed.replicas.len()];
        measured
            .replicas
            .iter()
            .zip(&servers)
            .for_each(|(&at, server)| of_replica[at] = server.slowness);
        let on_usual_card = |call: &Call| {
            let [host, gpu] = healthy(call);
            [host, gpu / of_replica[call.replica]]
        };
        let largest = measured.calls.iter().map(|call| size(&call.served)).max().unwrap_or(1);
        let growth = [0, 1].map(|part| {
            growth(
                &Vec::from_iter(
                    measured
                        .calls
                        .iter()
                        .map(|call| (size(&call.served), on_usual_card(call)[part])),
                ),
                largest,
            )
        });

        // A batcher's delay and the cost of handing a call over are what even the luckiest calls wait.
        let work_ms = mean(measured.calls.iter().map(|call| call.served.work_ms())).unwrap_or(0.0);
        let least_wait_ms = quantile(
            &mut Vec::from_iter(measured.calls.iter().map(|call| call.served.wait_ms)),
            0.1,
        )
        .unwrap_or(0.0)
        .min(0.1 * work_ms);
        for (&at, call) in places.iter().zip(&measured.calls) {
            let [host, gpu] =
                [0, 1].map(|part| on_usual_card(call)[part] / growth[part][size(&call.served) - 1]);
            let turnaround = turnaround_ms.max(-0.5 * (host + gpu));
            let (host_ms, gpu_ms) =
                ((host + turnaround).max(0.0), gpu + (host + turnaround).min(0.0));
            jobs[at] = Job {
                pool: cluster.pools.len(),
                server: measured.replicas.iter().position(|&at| at == call.replica).unwrap_or(0),
                ms: [host_ms, gpu_ms].map(|ms| ms as f32),
                slowed: call.slowed.map(|ratio| ratio as f32),
                beside_ms: (least_wait_ms - turnaround) as f32,
            };
        }
        let serving = |time: i64| {
            measured
                .replicas
                .iter()
                .zip(&servers)
                .filter(|(_, server)| server.serves_at(time))
                .map(|(&at, _)| at)
                .collect()
        };
        let routing =
            Routing::of(&measured.calls, observed.replicas.len(), serving).filter(|_| !is_sampled);
        cluster.pools.push(Pool {
            model: model.clone(),
            calls: places.len(),
            routing: routing.unwrap_or(Routing::Random),
            is_routing_known: routing.is_some(),
            concurrency,
            growth,
            interference,
            speed: 1.0,
            cards,
            servers,
        });
    }
    // One replica shows no rule, and its balancer is most likely that of the other models.
    let known: Vec<Routing> = cluster
        .pools
        .iter()
        .filter(|pool| pool.is_routing_known)
        .map(|pool| pool.routing)
        .collect();
    let usual = known.iter().copied().min_by_key(|&routing| {
        (std::cmp::Reverse(known.iter().filter(|&&other| other == routing).count()), routing)
    });
    cluster
        .pools
        .iter_mut()
        .filter(|pool| !pool.is_routing_known)
        .for_each(|pool| pool.routing = usual.unwrap_or(Routing::Random));
    let template = |trace: &super::observe::Trace| Template {
        jobs: jobs[trace.calls.clone()].into(),
        edges: trace.edges.clone(),
        is_verification: trace.duration_ms.is_some(),
    };
    (cluster, observed.traces.iter().map(template).collect())
}
