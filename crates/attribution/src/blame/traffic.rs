//! The rate of calls to each replica, at any time and usually.

use gpublame_telemetry::time::{SECOND, Window};
use index_vec::IndexVec;

use crate::baseline::CallBaselines;
use crate::replicas::{CallIndex, Replica, ReplicaCalls};
use crate::rules::Rate;
use crate::thresholds::{BURST_DEVIATIONS, TRAFFIC_ROSE};
use gpublame_pool::ReplicaIndex;
use gpublame_telemetry::stats::weighted_quantile;

/// A call's arrival, with the sum of the weights of the replica's calls up to it.
#[derive(Clone, Copy)]
struct Arrival {
    time_ns: i64,
    calls: f64,
}

struct Arrivals {
    all: Vec<Arrival>,
    usual_rate: f64,
}

pub struct Traffic(IndexVec<ReplicaIndex, Arrivals>);

pub fn seconds(window: Window) -> f64 {
    window.length().max(1) as f64 / SECOND as f64
}

impl Traffic {
    pub fn of(work: &ReplicaCalls, usual: &CallBaselines) -> Traffic {
        let arrivals = |replica: &Replica| {
            // A replica that refuses its calls at once does not serve them.
            let is_served = |&&id: &&CallIndex| {
                !work.served[id].error
                    || usual[id]
                        .as_ref()
                        .is_some_and(|usual| work.served[id].work_ms() >= usual.work() / 2.0)
            };
            let calls = replica.calls.iter().filter(is_served).map(|&id| &work.served[id]);
            let mut all = Vec::with_capacity(replica.calls.len());
            all.extend(calls.map(|call| Arrival { time_ns: call.sent_ns, calls: call.weight }));
            all.sort_by_key(|arrival| arrival.time_ns);
            (1..all.len()).for_each(|at| all[at].calls += all[at - 1].calls);
            // Runs of equal numbers of calls, each weighted by its length, give the rate that held most
            // of the time, however thin the traffic.
            let rate = |run: &[Arrival]| {
                let (first, last) = (run[0], run[run.len() - 1]);
                let seconds = seconds(Window { since: first.time_ns, until: last.time_ns });
                ((last.calls - first.calls) / seconds, seconds)
            };
            let mut rates = Vec::from_iter(
                all.chunks((all.len() / 40).max(10)).filter(|run| run.len() > 1).map(rate),
            );
            rates.sort_by(|(a, _), (b, _)| a.total_cmp(b));
            let usual_rate = weighted_quantile(&rates, |(_, seconds)| *seconds, 0.5)
                .map_or(0.0, |(rate, _)| *rate);
            Arrivals { all, usual_rate }
        };
        Traffic(work.replicas.iter().map(arrivals).collect())
    }

    /// When the last call up to a time was sent to a replica, and when the next one was.
    pub fn around(&self, replica: ReplicaIndex, time_ns: i64) -> [Option<i64>; 2] {
        let all = &self.0[replica].all;
        let next = all.partition_point(|arrival| arrival.time_ns <= time_ns);
        [all[..next].last(), all.get(next)].map(|arrival| Some(arrival?.time_ns))
    }

    /// The times that a replica's last so many calls before a silence took to come, and its first so many after it.
    pub fn beside(
        &self,
        replica: ReplicaIndex,
        silence: Window,
        calls: usize,
    ) -> impl Iterator<Item = Window> {
        let all = &self.0[replica].all;
        let next = all.partition_point(|arrival| arrival.time_ns <= silence.since);
        let firsts = next.checked_sub(calls + 1).into_iter().chain([next]);
        firsts.filter_map(move |first| {
            Some(Window { since: all.get(first)?.time_ns, until: all.get(first + calls)?.time_ns })
        })
    }

    /// The calls a second to some replicas together.
    pub fn rate(&self, replicas: &[ReplicaIndex], during: Window) -> Rate {
        replicas.iter().map(|&replica| &self.0[replica]).fold(
            Rate::default(),
            |sum, Arrivals { all, usual_rate }| {
                let by = |time| {
                    all[..all.partition_point(|arrival| arrival.time_ns <= time)]
                        .last()
                        .map_or(0.0, |last| last.calls)
                };
                Rate {
                    now: sum.now + (by(during.until) - by(during.since)) / seconds(during),
                    usual: sum.usual + usual_rate,
                }
            },
        )
    }

    /// How many times their usual calls some replicas got, if that is clearly more than chance.
    pub fn burst_ratio(
        &self,
        replicas: &[ReplicaIndex],
        during: Window,
        weight: f64,
    ) -> Option<f64> {
        let (Rate { now, usual }, seconds) =
            (self.rate(replicas, during), seconds(during) / weight);
        // Twice the root of a Poisson count has a deviation of 1, even where the count is small.
        let is_clear =
            2.0 * ((now * seconds).sqrt() - (usual * seconds).sqrt()) >= BURST_DEVIATIONS;
        (is_clear && now >= TRAFFIC_ROSE * usual).then(|| now / usual)
    }
}
