//! Replays the window as it was, and holds the result against what was observed, model by model,
//! since errors cancel in the total.

use gpublame_telemetry::stats::mean;
use gpublame_telemetry::time::{Time, Window, ms};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus as Random;

use super::cluster::Cluster;
use super::engine::{self, Arrival, Durations, Outcome, Rules};
use super::observe::Observed;
use super::simulation::{Simulation, percentiles};
use super::traffic::Traffic;
use super::{BackTest, ModelTest, Routing};

/// A window with more arrivals than this is tested on its busiest stretch, and one with fewer several times.
const ARRIVALS: usize = 30_000;
/// It holds while p95 is within the first share, and each model's mean time within the second.
const TOLERANCE: (f64, f64) = (0.12, 0.2);
/// A difference below this share of the budget matters to nobody.
const NOISE_FLOOR: f64 = 0.01;

pub struct Replay<'a> {
    pub simulation: &'a Simulation<'a>,
    pub observed: &'a Observed,
    pub traffic: &'a Traffic,
    pub is_sampled: bool,
}

impl Replay<'_> {
    fn window(&self) -> Window {
        let whole = self.observed.window;
        let own = self.traffic.within(whole);
        let arrivals = own.arrivals_a_ms() * own.length_ms();
        self.traffic.busiest(
            (whole.length() as f64 * (2.0 * ARRIVALS as f64 / arrivals).min(1.0)).ceil() as i64,
            whole,
        )
    }

    /// Also gives how many times over the window was played.
    fn play(&self, cluster: &Cluster) -> (Outcome, usize) {
        let (window, mut random) = (self.window(), Random::seed_from_u64(0));
        let own: Vec<_> = self
            .observed
            .traces
            .iter()
            .enumerate()
            .filter(|(_, trace)| window.contains(trace.start_ns))
            .collect();
        // A pause between two rounds lets the queues drain.
        let round = |n: usize| {
            own.iter().map(move |&(template, trace)| Arrival {
                ms: 2.0 * n as f64 * ms(window.length()) + ms(trace.start_ns - window.since),
                real_ns: trace.start_ns,
                template,
                weight: 1.0,
            })
        };
        let rounds = if self.is_sampled { 1 } else { (ARRIVALS / own.len().max(1)).clamp(1, 20) };
        let arrivals: Vec<Arrival> = match self.is_sampled {
            // The traces that were left out took up the replicas too.
            true => self.traffic.within(window).draw(1.0, 2 * ARRIVALS + 1, &mut random),
            false => (0..rounds).flat_map(round).collect(),
        };
        let outcome = engine::run(
            &Rules {
                cluster,
                templates: self.simulation.templates,
                with_incidents: false,
                longest_wait_ms: 100.0 * self.simulation.longest_wait_ms(),
            },
            &arrivals,
            &mut random,
        );
        (outcome, rounds)
    }

    /// Each model's calls as they were: their durations, and their mean wait.
    fn as_observed(&self, cluster: &Cluster) -> Vec<(Durations, f64)> {
        let (observed, window) = (self.observed, self.window());
        let of_model = |pool: &super::cluster::Pool| {
            let calls = observed
                .traces
                .iter()
                .filter(|trace| window.contains(trace.start_ns))
                .flat_map(|trace| &observed.calls[trace.calls.clone()]);
            let calls = calls
                .filter(|call| observed.replicas[call.replica].model == pool.model)
                .map(|call| &call.served);
            (
                calls
                    .clone()
                    .map(|call| (ms(call.end_ns - call.arrival_ns) as f32, call.weight as f32))
                    .collect(),
                mean(calls.map(|call| call.wait_ms)).unwrap_or(0.0),
            )
        };
        cluster.pools.iter().map(of_model).collect()
    }

    /// Sampled traces do not show the order of calls, so each model gets the rule that gives its waits.
    pub fn fit_routing(&self, cluster: &mut Cluster) {
        let unknown: Vec<usize> = (0..cluster.pools.len())
            .filter(|&at| {
                !cluster.pools[at].is_routing_known && cluster.pools[at].servers.len() > 1
            })
            .collect();
        let (observed, mut best) = (
            self.as_observed(cluster),
            vec![(f64::INFINITY, Routing::Random); cluster.pools.len()],
        );
        for routing in [Routing::Random, Routing::InTurn, Routing::LeastBusy]
            .into_iter()
            .filter(|_| !unknown.is_empty())
        {
            unknown.iter().for_each(|&at| cluster.pools[at].routing = routing);
            let (outcome, _) = self.play(cluster);
            for &at in &unknown {
                let miss = (outcome.wait_ms(at) - observed[at].1).abs();
                if miss < best[at].0 {
                    best[at] = (miss, routing);
                }
            }
        }
        unknown.iter().for_each(|&at| cluster.pools[at].routing = best[at].1);
    }

    pub fn test(&self, cluster: &Cluster) -> BackTest {
        let (window, simulation, (mut outcome, rounds)) =
            (self.window(), self.simulation, self.play(cluster));
        // With random routing the window itself was one draw, so it is enough to lie among the rounds.
        let agrees = |observed: &[(f32, f32)],
                      replayed: &[(f32, f32)],
                      figure: fn(Durations) -> Option<f64>,
                      share: f64| {
            let Some((observed, whole)) = figure(observed.into()).zip(figure(replayed.into()))
            else {
                return observed.is_empty();
            };
            let each: Vec<f64> = replayed
                .chunks(replayed.len().div_ceil(rounds))
                .filter_map(|round| figure(round.into()))
                .collect();
            (observed - whole).abs()
                <= (share * observed)
                    .max(NOISE_FLOOR * simulation.budget_ms.min(simulation.scale_ms))
                || (each.iter().any(|&own| own <= observed)
                    && each.iter().any(|&own| own >= observed))
        };
        let test = |(at, (mut durations, wait_ms)): (usize, (Durations, f64))| {
            let mean_of =
                |durations: Durations| mean(durations.iter().map(|duration| f64::from(duration.0)));
            let (pool, own) = (&cluster.pools[at], &mut outcome.pools[at]);
            let moments = || {
                pool.servers
                    .iter()
                    .flat_map(|server| &server.serving)
                    .flat_map(|serving| [serving.since, serving.until])
                    .chain([window.since])
                    .filter(|&time| window.contains(time))
            };
            let counts = || {
                moments()
                    .map(|time| pool.servers.iter().filter(|server| server.serves_at(time)).count())
            };
            ModelTest {
                model: pool.model.to_string(),
                holds: agrees(&durations, &own.durations, mean_of, TOLERANCE.1),
                replicas: [counts().min().unwrap_or(0), counts().max().unwrap_or(0)],
                observed_wait_ms: wait_ms.round(),
                replayed_wait_ms: (own.wait_ms / own.calls.max(1e-9)).round(),
                observed_p95_ms: percentiles(&mut durations, [0.95])[0],
                replayed_p95_ms: percentiles(&mut own.durations, [0.95])[0],
            }
        };
        let models: Vec<ModelTest> =
            self.as_observed(cluster).into_iter().enumerate().map(test).collect();
        let verifications =
            self.observed.traces.iter().filter(|trace| window.contains(trace.start_ns));
        let mut durations: Durations = verifications
            .filter_map(|trace| Some((trace.duration_ms? as f32, trace.weight as f32)))
            .collect();
        let p95 = |mut durations: Durations| percentiles(&mut durations, [0.95])[0];
        let holds = outcome.overloaded.is_none()
            && agrees(&durations, &outcome.durations, p95, TOLERANCE.0);
        let (observed, replayed) =
            (simulation.figures(&mut durations), simulation.figures(&mut outcome.durations));
        BackTest {
            holds: holds && models.iter().all(|model| model.holds),
            since: Time(window.since),
            until: Time(window.until),
            observed,
            replayed,
            models,
        }
    }
}
