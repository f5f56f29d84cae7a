//! Replays the window as it was, and holds the result against what was observed, model by model,
//! since errors cancel in the total.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_attribution::thresholds::MOSTLY_UNTRACED;
use gpublame_telemetry::stats::mean;
use gpublame_telemetry::stats::{rounded, union};
use gpublame_telemetry::time::{MINUTE, Time, Window, ms};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus as Random;

use crate::observe::Trace;
use crate::simulation::percentiles;
use crate::{BackTest, Basis, Figures, ModelTest, Today};
use gpublame_pool::cluster::{Cluster, Pool};
use gpublame_pool::engine::{self, Arrival, Durations, Outcome, Rules};

/// A window with more arrivals than twice this is tested on its busiest stretch, and one with fewer several times.
const ARRIVALS: usize = 20_000;
/// It holds while p95 is within the first share, and each model's mean time within the second.
const TOLERANCE: (f64, f64) = (0.12, 0.2);
/// The replicas' utilisation may be off by this share of the time.
const UTILISATION_TOLERANCE: f64 = 0.1;
/// A difference below this share of the budget matters to nobody.
const NOISE_FLOOR: f64 = 0.01;
const LEAST_SAMPLES: usize = 20;

pub struct Replay<'a> {
    basis: &'a Basis<'a>,
    pub window: Window,
    /// The minutes of incidents are left out.
    is_calm: bool,
}

/// A model's calls as they were.
pub struct Seen {
    pub durations: Durations,
    pub wait_ms: f64,
    /// The share of the window in which its replicas, one with another, had a call at work.
    utilisation: Option<f64>,
    gpu_util: Option<f64>,
}

fn duration((_, trace): (usize, &Trace)) -> Option<(f32, f32)> {
    Some((trace.duration_ms? as f32, trace.weight as f32))
}

fn p95(mut durations: Durations) -> Option<f64> {
    percentiles(&mut durations, [0.95])[0]
}

impl<'a> Replay<'a> {
    pub fn of(basis: &'a Basis) -> Self {
        let whole = basis.observed.window;
        let share = (2.0 * ARRIVALS as f64 / basis.traffic.within(whole).arrivals()).min(1.0);
        Replay::within(
            basis,
            basis.traffic.busiest((whole.length() as f64 * share).ceil() as i64, whole),
        )
    }

    pub fn within(basis: &'a Basis, window: Window) -> Self {
        Replay { basis, window, is_calm: false }
    }

    fn counts(&self, time_ns: i64) -> bool {
        self.window.contains(time_ns)
            && !(self.is_calm && self.basis.observed.is_in_an_incident(time_ns))
    }

    pub fn traces(&self) -> impl Iterator<Item = (usize, &'a Trace)> + Clone {
        let all = self.basis.observed.traces.iter().enumerate();
        all.filter(|(_, trace)| self.counts(trace.start_ns))
    }

    /// Plays at least about `count` arrivals. Also gives how many times over that was the window.
    pub fn play(&self, count: usize) -> (Outcome, usize) {
        let (basis, window, mut random) = (self.basis, self.window, Random::seed_from_u64(0));
        // A pause between two rounds lets the queues drain.
        let round = |n: usize| {
            self.traces().map(move |(template, trace)| Arrival {
                ms: 2.0 * n as f64 * ms(window.length()) + ms(trace.start_ns - window.since),
                real_ns: trace.start_ns,
                template,
                weight: 1.0,
            })
        };
        let rounds =
            if basis.is_sampled { 1 } else { (count / self.traces().count().max(1)).clamp(1, 20) };
        let arrivals: Vec<Arrival> = match basis.is_sampled {
            // The traces that were left out took up the replicas too.
            true => basis.as_it_came().within(window).draw(1.0, 2 * count + 1, &mut random),
            false => (0..rounds).flat_map(round).collect(),
        };
        let simulation = basis.simulation();
        let rules = Rules {
            with_incidents: false,
            with_timeouts: false,
            with_calls: true,
            longest_wait_ms: 100.0 * simulation.longest_wait_ms(),
            ..simulation.rules(&basis.cluster)
        };
        let mut outcome = engine::run(&rules, &arrivals, &mut random);
        if !basis.is_sampled {
            outcome.length_ms = rounds as f64 * ms(window.length());
        }
        (outcome, rounds)
    }

    pub fn as_observed(&self) -> Vec<Seen> {
        let (observed, models) = (self.basis.observed, self.basis.cluster.models());
        let pools =
            BTreeMap::from_iter(models.iter().enumerate().map(|(at, pool)| (&pool.model, at)));
        let pools =
            Vec::from_iter(observed.replicas.iter().map(|replica| pools.get(&replica.model)));
        let mut calls = vec![Vec::new(); models.len()];
        for call in self.traces().flat_map(|(_, trace)| &observed.calls[trace.calls.clone()]) {
            pools[call.replica].into_iter().for_each(|&pool| calls[pool].push(call));
        }
        let seen = |(pool, mut calls): (&Pool, Vec<&gpublame_pool::Call>)| {
            let served = calls.iter().map(|call| &call.served);
            let duration =
                served.clone().map(|it| (ms(it.end_ns - it.arrival_ns) as f32, it.weight as f32));
            let (durations, wait_ms) =
                (duration.collect(), mean(served.map(|it| it.wait_ms)).unwrap_or(0.0));
            calls.sort_by_key(|call| call.replica);
            let active = calls.chunk_by(|a, b| a.replica == b.replica).map(|own| {
                union(own.iter().map(|call| call.served.working()))
                    .share_of(self.window.since, self.window.until)
            });
            let is_whole = !self.basis.is_sampled && !self.basis.is_calibrated;
            let utilisation = is_whole.then(|| active.sum::<f64>() / pool.servers.len() as f64);
            Seen { durations, wait_ms, utilisation, gpu_util: self.gpu_util(pool) }
        };
        models.iter().zip(calls).map(seen).collect()
    }

    /// The mean utilisation that a pool's GPUs reported outside its incidents, if it had all of them throughout.
    fn gpu_util(&self, pool: &Pool) -> Option<f64> {
        let incidents = pool.incidents();
        let mut shares = Vec::new();
        for server in &pool.servers {
            let samples = &self.basis.observed.gpus.get(server.gpu.as_ref()?)?.utilisation;
            let counts = |time: i64| self.counts(time) && !incidents.contains(time);
            let share =
                |&(time, busy): &(i64, f64)| if server.serves_at(time) { busy } else { 0.0 };
            shares.extend(samples.iter().filter(|sample| counts(sample.0)).map(share));
        }
        mean(shares.iter().copied()).filter(|_| shares.len() >= LEAST_SAMPLES)
    }

    fn share_that_counts(&self) -> f64 {
        let minutes = (self.window.since..self.window.until).step_by(MINUTE as usize);
        gpublame_telemetry::stats::share(minutes.map(|time_ns| self.counts(time_ns)))
            .unwrap_or(1.0)
            .max(0.1)
    }

    pub fn verifications(&self) -> Durations {
        self.traces().filter_map(duration).collect()
    }

    /// With random routing the window itself was one draw, so it is enough to lie among the rounds.
    fn agrees(
        &self,
        observed: &Durations,
        (replayed, rounds): (&Durations, usize),
        figure: fn(Durations) -> Option<f64>,
        share: f64,
    ) -> bool {
        let Some((observed, whole)) = figure(observed.clone()).zip(figure(replayed.clone())) else {
            return observed.is_empty();
        };
        let each = || {
            replayed
                .chunks(replayed.len().div_ceil(rounds))
                .filter_map(|round| figure(round.into()))
        };
        let simulation = self.basis.simulation();
        (observed - whole).abs() <= (share * observed).max(NOISE_FLOOR * simulation.budget_ms)
            || (each().any(|own| own <= observed) && each().any(|own| own >= observed))
    }

    /// The fewest and the most servers that a pool had at once.
    pub fn replicas(&self, pool: &Pool) -> [usize; 2] {
        let changes = pool
            .servers
            .iter()
            .flat_map(|server| &server.serving)
            .flat_map(|it| [it.since, it.until]);
        let moments = changes.chain([self.window.since]).filter(|&time| self.window.contains(time));
        let counts =
            moments.map(|time| pool.servers.iter().filter(|it| it.serves_at(time)).count());
        [counts.clone().min().unwrap_or(0), counts.max().unwrap_or(0)]
    }

    /// Holds `rounds` plays of the window on a cluster against what was observed.
    pub fn compare(&self, cluster: &Cluster, mut outcome: Outcome, rounds: usize) -> BackTest {
        let mean_of = |durations: Durations| mean(durations.iter().map(|it| f64::from(it.0)));
        let test = |(at, mut seen): (usize, Seen)| {
            let (pool, own) = (&self.basis.cluster.pools[at], &outcome.pools[at]);
            // The observed share is of all servers that the window had, and the replay may have fewer.
            let utilisation =
                own.active_ms / outcome.length_ms.max(1.0) / pool.servers.len() as f64;
            let on_gpu = outcome.device_share(cluster, at) / self.share_that_counts()
                * cluster.pools[at].servers.len() as f64
                / pool.servers.len() as f64;
            // A GPU may report less than its spans hold. If it reports far more, the plan lacks work or GPUs.
            let is_as_busy =
                seen.utilisation.is_none_or(|it| (it - utilisation).abs() <= UTILISATION_TOLERANCE)
                    && seen
                        .gpu_util
                        .is_none_or(|it| it <= MOSTLY_UNTRACED * on_gpu + UTILISATION_TOLERANCE);
            ModelTest {
                model: pool.model.to_string(),
                holds: is_as_busy
                    && self.agrees(&seen.durations, (&own.durations, rounds), mean_of, TOLERANCE.1),
                replicas: self.replicas(pool),
                observed_wait_ms: seen.wait_ms.round(),
                replayed_wait_ms: outcome.wait_ms(at).round(),
                observed_p95_ms: percentiles(&mut seen.durations, [0.95])[0],
                replayed_p95_ms: percentiles(&mut own.durations.clone(), [0.95])[0],
                observed_utilisation: seen.utilisation.map(rounded),
                replayed_utilisation: rounded(utilisation),
                observed_gpu_util_pct: seen.gpu_util.map(|share| (100.0 * share).round()),
                replayed_gpu_util_pct: (100.0 * on_gpu).round(),
            }
        };
        let models = Vec::from_iter(self.as_observed().into_iter().enumerate().map(test));
        let (mut durations, simulation) = (self.verifications(), self.basis.simulation());

        BackTest {
            holds: outcome.overloaded.is_none()
                && self.agrees(&durations, (&outcome.durations, rounds), p95, TOLERANCE.0)
                && models.iter().all(|model| model.holds),
            since: Time(self.window.since),
            until: Time(self.window.until),
            observed: simulation.figures(&mut durations),
            replayed: simulation.figures(&mut outcome.durations),
            models,
            without_incidents: self.is_calm,
            held_out: None,
            today: None,
        }
    }

    /// A replay keeps each trace's own arrival and incident, and so can hide what the answer's model gets wrong.
    pub fn today(&self) -> Option<Today> {
        let (basis, cluster) = (self.basis, self.basis.present());
        let mut pools = basis.cluster.models().iter().zip(cluster.models());
        if !pools.all(|(seen, today)| self.replicas(seen) == [today.servers.len(); 2]) {
            return None;
        }
        let is_left_out = |&(at, trace): &(usize, &Trace)| {
            !basis.question.with_incidents
                && basis.observed.met_incident(trace, &basis.templates[at])
        };
        // The queue behind an incident outlasts it, so its minute and the next are left out.
        let struck = self.traces().filter(is_left_out).map(|(_, trace)| trace.start_ns / MINUTE);
        let struck = BTreeSet::from_iter(struck.flat_map(|minute| [minute, minute + 1]));
        let calm = self.traces().filter(|(_, trace)| !struck.contains(&(trace.start_ns / MINUTE)));
        let mut observed = Vec::from_iter(calm.filter_map(duration));
        let all = self.verifications().len();
        if 2 * observed.len() < all {
            return None;
        }
        let simulation = basis.simulation();
        let traffic = basis.traffic.within(self.window).without(&struck);
        let rounds = (ARRIVALS as f64 / traffic.arrivals().max(1.0)).ceil().max(1.0);
        let count = (rounds * traffic.arrivals()).ceil() as usize;
        let mut outcome = simulation.run(&simulation.rules(&cluster), &traffic, 1.0, count, 0);
        let is_stable = outcome.overloaded.is_none();
        Some(Today {
            without_incidents: !struck.is_empty(),
            holds: is_stable
                && self.agrees(&observed, (&outcome.durations, rounds as usize), p95, TOLERANCE.0),
            observed: simulation.figures(&mut observed),
            predicted: if is_stable {
                simulation.figures(&mut outcome.durations)
            } else {
                Figures::default()
            },
        })
    }

    pub fn as_it_was(&self) -> BackTest {
        let (outcome, rounds) = self.play(ARRIVALS);
        self.compare(&self.basis.cluster, outcome, rounds)
    }

    pub fn test(&self) -> BackTest {
        // No answer rests on an incident, so one that the replay cannot give, such as a stuck balancer, is no miss.
        let calm = Replay { is_calm: true, ..*self };
        let [all, left] = [self, &calm].map(|replay| replay.traces().count());
        let may_leave_out = left < all
            && 4 * left > all
            && !self.basis.is_sampled
            && !self.basis.question.with_incidents;
        let test = self.as_it_was();
        let test = (!test.holds && may_leave_out)
            .then(|| calm.as_it_was())
            .filter(|calm| calm.holds)
            .unwrap_or(test);
        let today = self.today();
        BackTest {
            holds: test.holds && today.as_ref().is_none_or(|today| today.holds),
            today,
            ..test
        }
    }
}
