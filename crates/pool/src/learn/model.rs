//! One model's pool, and the work of its calls.
//!
//! Each call's times are freed of its incident, of its neighbours on the GPU and of the card's clock,
//! then of its replica's speed, and then of its batch.

use std::collections::BTreeMap;

use crate::{Call, concurrency, together};
use gpublame_telemetry::stats::Line;
use gpublame_telemetry::stats::{mean, median, quantile, share};
use gpublame_telemetry::time::Window;
use gpublame_trace::Name;

use super::crowding::{self, Estimate, Law, Occupancy, Stay};
use super::faults::{self, Fault, Work};
use super::{ClockCurve, LEAST_CALLS, batches, typical};
use crate::Routing;
use crate::cluster::{Job, NO_LIMIT, Pool, Server};

/// A replica this much off its kind of card has a speed of its own.
const OWN_SPEED: f64 = 0.1;
/// A replica that may run more batches than this, and commonly runs so many, has a running batch.
/// Its calls end together only by chance.
const MANY_BATCHES: (usize, f64) = (8, 3.0);
/// A model feels all of a clock's fall, unless its calls show with this standard error that it feels
/// less than this share.
const FELT: (f64, f64) = (0.15, 0.7);

/// The calls leave a replica's law open if the laws that fit differ by this ratio in a call's time.
const UNDECIDED: f64 = 1.5;
/// They also do if at least so many batches were at work, and their number varied by less than this share of chance.
const STEADY: (f64, f64) = (3.0, 0.6);

/// Which of the laws that fit is taken, where the calls leave that open.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Lean {
    Likeliest,
    /// The one by which calls slow one another least, and the one by which they do most.
    SideBySide,
    Turns,
}

pub struct Model<'a> {
    pub name: Name,
    /// Its calls in the order in which they were sent.
    pub calls: Vec<&'a Call>,

    /// Its replicas' indexes among the observed, and a server for each.
    pub replicas: Vec<usize>,
    pub servers: Vec<Server>,
    /// The place among those of each call's server.
    places: Vec<usize>,
    concurrency: concurrency::Concurrency,
    /// The size of each call's batch.
    sizes: Vec<usize>,
    is_sampled: bool,
    pub crowding: Option<Estimate>,
    /// The ratios that replace those with which slowdowns were found.
    faults: BTreeMap<Fault, f64>,
}

impl<'a> Model<'a> {
    pub fn new(
        name: Name,
        calls: Vec<&'a Call>,
        replicas: Vec<usize>,
        servers: Vec<Server>,
        is_sampled: bool,
    ) -> Self {
        let mut place_of = vec![0; replicas.iter().max().map_or(0, |last| last + 1)];
        replicas.iter().enumerate().for_each(|(place, &replica)| place_of[replica] = place);
        let places: Vec<usize> = calls.iter().map(|call| place_of[call.replica]).collect();
        let mut by_server = vec![Vec::new(); servers.len()];
        calls.iter().zip(&places).for_each(|(call, &place)| by_server[place].push(&*call.served));
        let concurrency = concurrency::measure(by_server.into_iter());
        let sizes =
            match concurrency.batches > MANY_BATCHES.0 && concurrency.usual >= MANY_BATCHES.1 {
                true => vec![1; calls.len()],
                false => {
                    let served = Vec::from_iter(calls.iter().map(|call| &*call.served));
                    batches::sizes(&served, concurrency.most, is_sampled)
                }
            };

        Model {
            name,
            calls,
            replicas,
            servers,
            places,
            concurrency,
            sizes,
            is_sampled,
            crowding: None,
            faults: BTreeMap::new(),
        }
    }

    fn each(&self) -> impl Iterator<Item = (&'a Call, usize)> + Clone {
        self.calls.iter().copied().zip(self.places.iter().copied())
    }

    /// How many times slower a fault made a call's host work and its GPU work.
    fn slowed(&self, call: &Call, place: usize) -> [f64; 2] {
        let [host, gpu] = call.slowed;
        [host, self.faults.get(&(place, gpu.to_bits())).copied().unwrap_or(gpu)]
    }

    /// Takes from each slowdown what the load explains. It says whether one turned out to be no fault.
    pub fn review_faults(
        &mut self,
        devices: &[Occupancy],
        curves: &BTreeMap<Option<Name>, ClockCurve>,
    ) -> bool {
        let feels_load = self.crowding.is_some() || !curves.is_empty();
        if !feels_load || self.calls.iter().all(|call| call.slowed[1] == 1.0) {
            return false;
        }
        let calls = self.each().zip(self.kinds()).zip(self.alone_ms(devices, curves).0);
        let calls = calls.map(|(((call, place), kind), ms)| Work {
            kind,
            fault: (call.slowed[1] != 1.0).then_some((place, call.slowed[1].to_bits())),
            ms: ms * call.slowed[1],
        });
        self.faults = faults::ratios(&Vec::from_iter(calls));
        for (place, server) in self.servers.iter_mut().enumerate() {
            server.incidents.retain_mut(|(_, ratios)| {
                ratios[1] =
                    self.faults.get(&(place, ratios[1].to_bits())).copied().unwrap_or(ratios[1]);
                *ratios != [1.0; 2]
            });
        }
        self.faults.values().any(|&ratio| ratio == 1.0)
    }

    /// Adds each of its batches to the list of its GPU.
    pub fn occupy(&self, devices: &mut [Vec<Window>]) {
        let mut batched = Vec::new();
        for ((call, place), size) in self.each().zip(&self.sizes) {
            match size {
                1 => devices[self.servers[place].device].push(call.served.on_gpu),
                _ => batched.push((place, &*call.served)),
            }
        }
        batched.sort_by_key(|(place, call)| (*place, call.on_gpu.until));
        batched.dedup_by(|next, kept| next.0 == kept.0 && together(next.1, kept.1));
        batched
            .iter()
            .for_each(|&(place, call)| devices[self.servers[place].device].push(call.on_gpu));
    }

    /// Whether spans, and not an inference, show when its calls waited.
    pub fn shows_waits(&self) -> bool {
        self.calls.iter().all(|call| call.served.wait_measured)
    }

    /// How many calls were commonly at work at once on what seems one replica.
    pub fn usually_at_once(&self) -> f64 {
        self.concurrency.usual
    }

    /// Calls that were never seen to overlap are taken to take turns.
    pub fn law(&self) -> Law {
        self.crowding.map_or(Law::TURNS, |crowding| crowding.law)
    }

    /// How much each call was slowed by its card's clock, if it felt all of that.
    fn clock_slowness(
        &self,
        devices: &[Occupancy],
        curves: &BTreeMap<Option<Name>, ClockCurve>,
    ) -> Vec<f64> {
        let sweep = |server: &Server| {
            let curve = curves.get(&server.card).filter(|_| !self.is_sampled)?;
            Some((curve, devices[server.device].lately(self.law(), curve.memory_ms)))
        };
        let sweeps = Vec::from_iter(self.servers.iter().map(sweep));
        let slowness = |(call, place): (&Call, usize)| {
            let own = sweeps[place].as_ref();
            own.map_or(1.0, |(curve, lately)| curve.slowness(lately.at(call.served.on_gpu.since)))
        };
        self.each().map(slowness).collect()
    }

    /// A number for each call, which is the same for one replica's calls in batches of one size.
    fn kinds(&self) -> impl Iterator<Item = usize> {
        self.sizes.iter().zip(&self.places).map(|(size, place)| size * self.servers.len() + place)
    }

    pub fn fit_crowding(
        &mut self,
        devices: &[Occupancy],
        curves: &BTreeMap<Option<Name>, ClockCurve>,
    ) {
        if !devices.iter().any(Occupancy::has_overlaps) {
            return self.crowding = None;
        }
        let calls = self.each().zip(self.kinds().zip(self.clock_slowness(devices, curves)));
        let healthy = calls.filter(|((call, place), _)| {
            self.slowed(call, *place) == [1.0; 2] && !call.served.error
        });
        let mut stays = Vec::with_capacity(self.calls.len());
        stays.extend(healthy.map(|((call, place), (kind, slowness))| Stay {
            device: self.servers[place].device,
            during: call.served.on_gpu,
            ms: call.served.gpu_ms / slowness,
            kind,
        }));
        let is_split = share(self.calls.iter().map(|call| call.served.split)) > Some(0.5);
        let weight = mean(self.calls.iter().map(|call| call.served.weight)).unwrap_or(1.0);
        self.crowding = crowding::estimate(devices, &stays, is_split, weight - 1.0);
    }

    /// The least and the most that each further batch may add to the time of all, if the calls leave that open.
    fn open_bounds(&self) -> Option<[f64; 2]> {
        let concurrency::Concurrency { variation, usual, most, is_limit_seen, .. } =
            self.concurrency;
        let Some(Estimate { bounds, .. }) = self.crowding else {
            return (!is_limit_seen).then_some([0.0, 1.0]);
        };
        if usual >= STEADY.0 && variation < STEADY.1 {
            return Some([0.0, 1.0]);
        }
        let [least, greatest] = bounds.map(|share| 1.0 + share * (usual - 1.0).max(1.0));
        (greatest >= UNDECIDED * least && most > 1).then_some(bounds)
    }

    /// Takes one of the laws that fit, and says whether there were several.
    pub fn lean(&mut self, lean: Lean) -> bool {
        let Some(bounds) = self.open_bounds() else { return false };
        if lean != Lean::Likeliest {
            let law = Law::Linear(bounds[usize::from(lean == Lean::Turns)]);
            self.crowding = Some(Estimate { law, error: 0.0, bounds, significance: 0.0 });
        }
        // A limit that no span shows is a part of what is open.
        if lean == Lean::SideBySide && !(self.concurrency.is_limit_seen && self.shows_waits()) {
            self.concurrency.batches = NO_LIMIT;
            self.concurrency.is_limit_seen = true;
        }
        true
    }

    /// The share of the clock's fall that shows in the calls' work.
    fn felt(&self, work: &[f64], slowness: &[f64]) -> f64 {
        let points =
            self.kinds().zip(work.iter().zip(slowness)).filter(|(_, (work, _))| **work > 0.0);
        let mut points =
            Vec::from_iter(points.map(|(kind, (work, slowness))| (kind, slowness.ln(), work.ln())));
        points.sort_by_key(|point| point.0);
        let centred = points.chunk_by(|a, b| a.0 == b.0).flat_map(|alike| {
            let x = mean(alike.iter().map(|point| point.1)).unwrap_or(0.0);
            let y = mean(alike.iter().map(|point| point.2)).unwrap_or(0.0);
            alike.iter().map(move |point| (point.1 - x, point.2 - y))
        });
        let line = Line::through(&Vec::from_iter(centred));
        line.filter(|line| line.error <= FELT.0 && line.slope < FELT.1)
            .map_or(1.0, |line| line.slope.max(0.0))
    }

    /// Each call's GPU work, had it been alone on a card at its full clock, and the share of the clock's fall that it feels.
    fn alone_ms(
        &self,
        devices: &[Occupancy],
        curves: &BTreeMap<Option<Name>, ClockCurve>,
    ) -> (Vec<f64>, f64) {
        let sweep = |server: &Server| devices[server.device].progress(self.law());
        let sweeps = Vec::from_iter(self.servers.iter().map(sweep));
        let mut work = Vec::from_iter(self.each().map(|(call, place)| {
            call.served.gpu_ms / self.slowed(call, place)[1]
                * sweeps[place].speed(call.served.on_gpu)
        }));
        if curves.is_empty() {
            return (work, 1.0);
        }
        let slowness = self.clock_slowness(devices, curves);
        let felt = self.felt(&work, &slowness);
        work.iter_mut()
            .zip(slowness)
            .for_each(|(work, slowness)| *work /= 1.0 + felt * (slowness - 1.0));
        (work, felt)
    }

    /// Sets each server's slowness, and gives each kind of card's.
    fn measure_speeds(&mut self, work: &[f64]) -> BTreeMap<Option<Name>, f64> {
        let usual_size = median(self.sizes.iter().map(|&size| size as f64));
        let mut times = vec![Vec::new(); self.servers.len()];
        for ((&size, &place), &ms) in self.sizes.iter().zip(&self.places).zip(work) {
            times[place].extend((Some(size as f64) == usual_size).then_some(ms));
        }
        let overall = typical(times.concat());
        let slowness = |times: Vec<f64>| typical(times).zip(overall).map(|(own, all)| own / all);
        let mut of_cards = BTreeMap::<Option<Name>, Vec<f64>>::new();
        for (server, times) in self.servers.iter().zip(&times) {
            of_cards.entry(server.card.clone()).or_default().extend(times);
        }
        let cards =
            of_cards.into_iter().map(|(card, times)| (card, slowness(times).unwrap_or(1.0)));
        let cards = BTreeMap::from_iter(cards);
        for (server, times) in self.servers.iter_mut().zip(times) {
            let (of_card, is_sure) = (cards[&server.card], times.len() >= 10 * LEAST_CALLS);
            let own =
                slowness(times).filter(|own| is_sure && (own / of_card).ln().abs() > OWN_SPEED);
            server.slowness = own.unwrap_or(of_card);
        }
        cards
    }

    pub fn routing(&self, all_replicas: usize) -> Option<Routing> {
        let servers = self.replicas.iter().copied().zip(&self.servers);
        (!self.is_sampled).then(|| Routing::of(&self.calls, all_replicas, servers)).flatten()
    }

    /// Also gives a job for each call.
    pub fn pool(
        &mut self,
        at: usize,
        devices: &[Occupancy],
        curves: &BTreeMap<Option<Name>, ClockCurve>,
    ) -> (Pool, Vec<Job>) {
        let (gpu_ms, felt) = self.alone_ms(devices, curves);
        let cards = self.measure_speeds(&gpu_ms);
        let (interference, gpu_share) = match self.law() {
            Law::Linear(interference) => (interference, 1.0),
            Law::Threads(gpu_share) => (1.0, gpu_share),
        };
        let work = Vec::from_iter(self.each().zip(gpu_ms).map(|((call, place), gpu_ms)| {
            let gpu_ms = gpu_ms / self.servers[place].slowness;
            [call.served.host_ms / call.slowed[0] + (1.0 - gpu_share) * gpu_ms, gpu_share * gpu_ms]
        }));
        let served = self.calls.iter().map(|call| &*call.served);
        let sizes = || self.sizes.iter().copied();
        let largest = sizes().max().unwrap_or(1);
        let growth = [0, 1]
            .map(|part| batches::growth(sizes().zip(work.iter().map(|work| work[part])), largest));

        // The cost of handing a call over is what even the luckiest calls wait.
        let (batch_delay_ms, handover_ms) = match largest {
            1 => {
                let work_ms = mean(served.clone().map(|call| call.work_ms())).unwrap_or(0.0);
                let mut waits = Vec::from_iter(served.map(|call| call.wait_ms));
                (0.0, quantile(&mut waits, 0.1).unwrap_or(0.0).min(0.1 * work_ms))
            }
            _ => (batches::delay_ms(sizes().zip(served)), 0.0),
        };
        // Under sampling, the call that was ahead is mostly not the one that the traces show.
        let turnaround_ms =
            self.concurrency.turnaround_ms.filter(|_| !self.is_sampled).unwrap_or(0.0);
        let jobs = self.each().zip(sizes().zip(work)).map(|((call, server), (size, work))| {
            let [host, gpu] = [0, 1].map(|part| work[part] / growth[part][size - 1]);
            let turnaround = turnaround_ms.max(-0.5 * (host + gpu));
            let ms = [(host + turnaround).max(0.0), gpu + (host + turnaround).min(0.0)];
            Job {
                pool: at as u32,
                server: server as u32,
                ms: ms.map(|ms| ms as f32),
                slowed: self.slowed(call, server).map(|ratio| ratio as f32),
                beside_ms: (handover_ms - turnaround) as f32,
            }
        });
        let jobs = jobs.collect();
        let concurrency = match &self.concurrency {
            measured if measured.is_limit_seen => measured.batches,
            // Batches fill only while their calls cannot begin.
            measured if measured.most == 1 || largest > 1 => measured.most,
            _ => NO_LIMIT,
        };
        let own_curves = curves.iter().filter(|(card, _)| felt > 0.0 && cards.contains_key(card));
        let clocks = own_curves
            .map(|(card, curve)| (card.clone(), curve.scaled((felt / gpu_share).min(1.0))));
        let pool = Pool {
            concurrency,
            growth,
            batch_delay_ms,
            interference,
            interference_error: self.crowding.map_or(0.0, |crowding| crowding.error),
            usually_at_once: self.concurrency.usual,
            gpu_share,
            clocks: clocks.collect(),
            cards,
            ..Pool::new(self.name.clone(), self.servers.clone())
        };
        (pool, jobs)
    }
}
