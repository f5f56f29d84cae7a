//! How the batches on one GPU slow one another.
//!
//! A long call meets more others than a short one, whatever the GPU does, so time against overlap
//! misleads. The calls that began just before one cannot depend on its own size. The right law is the
//! one under which its work does not depend on their number.

use gpublame_telemetry::stats::{Bookmark, mean, median};
use gpublame_telemetry::time::{Window, ms};

/// An interference below this is that of a running batch, and from this on that of threads.
pub const RUNNING_BATCH: f64 = 0.25;
/// The most calls that a law is fitted to, and the fewest that must have overlapped.
const MAX_CALLS: usize = 6000;
const LEAST_OVERLAPS: usize = 20;
/// From this many at once, calls cannot be taking turns on a GPU that keeps up, unless the fit says so.
const CROWDED: f64 = 3.0;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Law {
    /// Each further batch adds this share to the time of all.
    Linear(f64),
    /// This share of a call is GPU work, on which calls take turns. The rest runs side by side.
    Threads(f64),
}

impl Law {
    /// The batches take turns on the GPU.
    pub const TURNS: Law = Law::Linear(1.0);

    /// For each number of batches from 0: how much longer each takes, and how busy the GPU is.
    fn table(self, most: usize) -> Vec<(f64, f64)> {
        // With threads the GPU idles only while all are on the host, which Erlang's loss formula gives.
        let rows = (1..=most).scan(1.0, |idle: &mut f64, count| {
            let count = count as f64;
            Some(match self {
                Law::Linear(share) => (1.0 + share * (count - 1.0), 1.0),
                Law::Threads(share) => {
                    let away = *idle * (1.0 - share) / share;
                    *idle = away / (count + away);
                    (count * share / (1.0 - *idle), 1.0 - *idle)
                }
            })
        });
        [(1.0, 0.0)].into_iter().chain(rows).collect()
    }
}

/// How many batches were on a GPU at each moment.
#[derive(Default)]
pub struct Occupancy {
    /// Each change, with the number from then on.
    edges: Vec<(i64, usize)>,
    starts: Vec<i64>,
    most: usize,
}

/// A quantity that was followed through the changes of an [`Occupancy`].
pub struct Sweep<'a, F> {
    edges: &'a [(i64, usize)],
    values: Vec<f64>,
    bookmark: Bookmark,
    /// Gives the next value from a value, the number of batches and the milliseconds that pass.
    step: F,
}

impl<F: Fn(f64, usize, f64) -> f64> Sweep<'_, F> {
    pub fn at(&self, time_ns: i64) -> f64 {
        let last =
            self.bookmark.partition_point(self.edges, |edge| edge.0 <= time_ns).checked_sub(1);
        last.map_or(0.0, |at| {
            (self.step)(self.values[at], self.edges[at].1, ms(time_ns - self.edges[at].0))
        })
    }

    /// The share of its full speed at which a batch ran, if the sweep is of progress.
    pub fn speed(&self, during: Window) -> f64 {
        let progress = self.at(during.until) - self.at(during.since);
        if during.length() > 0 && progress > 0.0 { progress / ms(during.length()) } else { 1.0 }
    }
}

impl Occupancy {
    pub fn of(batches: &[Window]) -> Occupancy {
        let batches = || batches.iter().filter(|batch| batch.length() > 0);
        Occupancy::after(batches().flat_map(|it| [(it.since, 1), (it.until, -1)]).collect())
    }

    /// As it would be if each batch had come so much later, and left when it did.
    fn delayed(&self, delay_ns: i64) -> Occupancy {
        let ends =
            self.edges.windows(2).filter(|pair| pair[1].1 < pair[0].1).map(|pair| (pair[1].0, -1));
        Occupancy::after(
            self.starts.iter().map(|start| (start + delay_ns, 1)).chain(ends).collect(),
        )
    }

    fn after(mut changes: Vec<(i64, isize)>) -> Occupancy {
        changes.sort();
        let (mut starts, mut present) = (Vec::with_capacity(changes.len() / 2), 0);
        starts.extend(changes.iter().filter(|change| change.1 > 0).map(|change| change.0));
        let edges = Vec::from_iter(changes.iter().map(|&(time, change)| {
            present += change;
            (time, present.max(0) as usize)
        }));
        Occupancy { most: edges.iter().map(|edge| edge.1).max().unwrap_or(0), edges, starts }
    }

    fn sweep<F: Fn(f64, usize, f64) -> f64>(&self, step: F) -> Sweep<'_, F> {
        let later = self.edges.windows(2).scan(0.0, |value, pair| {
            *value = step(*value, pair[0].1, ms(pair[1].0 - pair[0].0));
            Some(*value)
        });
        Sweep {
            edges: &self.edges,
            values: [0.0].into_iter().chain(later).collect(),
            bookmark: Bookmark::default(),
            step,
        }
    }

    /// Whether two batches were ever on it at once.
    pub fn has_overlaps(&self) -> bool {
        self.most > 1
    }

    /// The work that a batch present all along would have done.
    pub fn progress(&self, law: Law) -> Sweep<'_, impl Fn(f64, usize, f64) -> f64 + use<>> {
        let table = law.table(self.most);
        self.sweep(move |done, present, ms| done + ms / table[present].0)
    }

    /// The GPU time that a batch present all along would have had, if the batches were spread over so many GPUs.
    pub fn share_of(&self, gpus: usize) -> Sweep<'_, impl Fn(f64, usize, f64) -> f64 + use<>> {
        self.sweep(move |had, present, ms| had + ms * gpus as f64 / present.max(gpus) as f64)
    }

    /// The share of the last moments in which the GPU was busy, as a moving average.
    pub fn lately(
        &self,
        law: Law,
        memory_ms: f64,
    ) -> Sweep<'_, impl Fn(f64, usize, f64) -> f64 + use<>> {
        let table = law.table(self.most);
        self.sweep(move |lately, present, ms| {
            table[present].1 + (lately - table[present].1) * (-ms / memory_ms).exp()
        })
    }

    fn present(&self, time_ns: i64) -> usize {
        let last = self.edges.partition_point(|edge| edge.0 <= time_ns).checked_sub(1);
        last.map_or(0, |at| self.edges[at].1)
    }

    fn starts_before(&self, time_ns: i64, reach_ns: i64) -> usize {
        let before = |time: i64| self.starts.partition_point(|&start| start < time);
        before(time_ns) - before(time_ns - reach_ns)
    }
}

/// A healthy call's time on a GPU.
#[derive(Clone, Copy)]
pub struct Stay {
    pub device: usize,
    pub during: Window,
    pub ms: f64,
    /// Calls with one number are alike but for chance: one replica's, in batches of one size.
    pub kind: usize,
}

#[derive(Debug, Clone, Copy)]
pub struct Estimate {
    pub law: Law,
    pub error: f64,
    /// The least and the most that each further batch may add, by the same calls.
    pub bounds: [f64; 2],
    /// By how many standard errors the calls slowed one another at all.
    pub significance: f64,
}

struct Fit<'a> {
    devices: &'a [Occupancy],
    /// By GPU and kind, each with the number that began just before it, less its kind's mean.
    stays: Vec<(Stay, f64)>,
}

impl Fit<'_> {
    /// Each call's work, if its first `host_ms` ran beside all else and the rest was slowed by a law.
    fn work(&self, law: Law, host_ms: f64) -> Vec<f64> {
        let host_ns = (host_ms * 1e6) as i64;
        let on_device = self.stays.chunk_by(|a, b| a.0.device == b.0.device).flat_map(|stays| {
            let whole = &self.devices[stays[0].0.device];
            let delayed = (host_ns > 0).then(|| whole.delayed(host_ns));
            let progress = delayed.as_ref().unwrap_or(whole).progress(law);
            Vec::from_iter(stays.iter().map(|(stay, _)| {
                let rest = Window { since: stay.during.since + host_ns, ..stay.during };
                let share = (rest.length() as f64 / stay.during.length().max(1) as f64).max(0.0);
                stay.ms * (1.0 - share + share * progress.speed(rest))
            }))
        });
        on_device.collect()
    }

    /// How far, in standard errors, the calls' work still rises with the number of calls before them.
    fn misfit(&self, work: Vec<f64>) -> f64 {
        let mut residuals = Vec::from_iter(work.into_iter().map(f64::ln));
        let mut rest = &mut residuals[..];
        for alike in self.stays.chunk_by(|a, b| a.0.kind == b.0.kind) {
            let logs = rest.split_off_mut(..alike.len()).unwrap_or_default();
            let middle = median(logs.iter().copied()).unwrap_or(0.0);
            logs.iter_mut().for_each(|log| *log -= middle);
        }
        // Stray calls, as in a warm-up, count no more than ordinary ones.
        let bound = median(residuals.iter().map(|it| it.abs())).map_or(0.0, |it| 2.5 * it) + 1e-3;
        let terms =
            residuals.iter().zip(&self.stays).map(|(it, stay)| it.clamp(-bound, bound) * stay.1);
        let (sum, squares) = terms.fold((0.0, 1e-9), |(a, b), term| (a + term, b + term * term));
        sum / f64::sqrt(squares)
    }

    /// The number, from 0 to 1, for whose work the misfit falls to a level. Small numbers are found more finely.
    fn crossing(&self, work: impl Fn(f64) -> Vec<f64>, level: f64) -> f64 {
        if self.misfit(work(1.0)) > level {
            return 1.0;
        }
        let (mut low, mut high) = (0.0f64, 1.0);
        for _ in 0..8 {
            let middle = low.midpoint(high);
            *if self.misfit(work(middle * middle)) > level { &mut low } else { &mut high } = middle;
        }
        low.midpoint(high).powi(2)
    }

    /// The share of a call that is GPU work, where the rest comes first. Under a balancer that spreads calls, a
    /// newcomer's host work covers much of its overlap, so the mere number of calls would understate the share.
    fn gpu_share(&self, interference: f64) -> f64 {
        let usual_ms = mean(self.work(Law::Linear(interference), 0.0)).unwrap_or(0.0);
        self.crossing(|share| self.work(Law::TURNS, (1.0 - share) * usual_ms), 0.0)
    }
}

/// `stays` are in the order of time. `hidden` is how many calls a sampler left out for each that it kept.
/// None if too few calls overlapped.
pub fn estimate(
    devices: &[Occupancy],
    stays: &[Stay],
    is_split: bool,
    hidden: f64,
) -> Option<Estimate> {
    let stays = stays.iter().filter(|stay| stay.ms > 0.0 && devices[stay.device].has_overlaps());
    let mut stays = Vec::from_iter(stays.copied());
    // The calls of a few GPUs cost less to follow than a few calls of each.
    stays.sort_by_key(|stay| stay.device);
    stays.truncate(MAX_CALLS);
    stays.sort_by_key(|stay| (stay.device, stay.kind));
    let present = |stay: &Stay| {
        devices[stay.device].present(stay.during.since.midpoint(stay.during.until)) as f64
    };
    if stays.iter().filter(|stay| present(stay) > 1.0).count() < LEAST_OVERLAPS {
        return None;
    }
    let reach_ns = median(stays.iter().map(|stay| stay.during.length() as f64))? as i64;
    let ahead =
        |stay: &Stay| devices[stay.device].starts_before(stay.during.since, reach_ns) as f64;
    let centred = stays.chunk_by(|a, b| a.kind == b.kind).flat_map(|alike| {
        let usual = mean(alike.iter().map(ahead)).unwrap_or(0.0);
        alike.iter().map(move |stay| (*stay, ahead(stay) - usual))
    });
    let fit = Fit { devices, stays: centred.collect() };

    // The calls that the sampler left out were there all along, and seem a part of each call's own work.
    let others = mean(stays.iter().map(present))? - 1.0;
    let unseen = hidden * others;
    let [low, share, high] = [2.0, 0.0, -2.0].map(|level| {
        let share = fit.crossing(|share| fit.work(Law::Linear(share), 0.0), level);
        (share / (1.0 - share * unseen).max(1e-3)).min(1.0)
    });
    let significance = fit.misfit(fit.work(Law::Linear(0.0), 0.0));
    let is_crowded = 1.0 + others + unseen >= CROWDED;
    let (law, error) = match () {
        _ if high >= 0.95 && (low >= RUNNING_BATCH || !is_crowded) => {
            (Law::TURNS, (1.0 - low) / 4.0)
        }
        _ if significance < 2.0 => (Law::Linear(0.0), high / 2.0),
        _ if share < RUNNING_BATCH || is_split => (Law::Linear(share), (high - low) / 3.0),
        _ if hidden > 0.0 => (Law::Threads(share.sqrt()), (high - low) / 6.0),
        _ => (Law::Threads(fit.gpu_share(share)), (high - low) / 6.0),
    };
    Some(Estimate { law, error, bounds: [low, high], significance })
}

#[cfg(test)]
mod tests {
    use rand::rngs::Xoshiro256PlusPlus as Random;
    use rand::{RngExt, SeedableRng};

    use super::*;

    /// Calls of 0.5 to 1.5 s that come at random, played in steps of 10 ms. Each first spends
    /// `host_steps` on the host.
    fn learnt(law: Law, rate: f64, host_steps: i64) -> Law {
        let (mut random, table) = (Random::seed_from_u64(1), law.table(200));
        let (mut running, mut calls) = (Vec::<(i64, f64)>::new(), Vec::new());
        for step in 0..(400_000.0 / rate) as i64 {
            if random.random_bool(rate / 100.0) {
                running.push((step, random.random_range(50.0..150.0) - host_steps as f64));
            }
            let on_gpu = running.partition_point(|call| call.0 + host_steps <= step);
            running[..on_gpu].iter_mut().for_each(|call| call.1 -= table[on_gpu].0.recip());
            let ended = running.extract_if(.., |call| call.1 <= 0.0);
            calls.extend(
                ended.map(|call| Window {
                    since: call.0 * 10_000_000,
                    until: (step + 1) * 10_000_000,
                }),
            );
        }
        let stay = |&during: &Window| Stay { device: 0, during, ms: ms(during.length()), kind: 0 };
        let stays = Vec::from_iter(calls.iter().map(stay));
        estimate(&[Occupancy::of(&calls)], &stays, false, 0.0).unwrap().law
    }

    #[test]
    fn it_tells_turns_threads_a_running_batch_and_no_slowing_apart() {
        assert_eq!(learnt(Law::TURNS, 0.5, 0), Law::TURNS);
        assert_eq!(learnt(Law::Linear(0.0), 5.0, 0), Law::Linear(0.0));
        let threads = learnt(Law::TURNS, 0.7, 30);
        assert!(matches!(threads, Law::Threads(0.64..0.76)), "{threads:?}");
        let batch = learnt(Law::Linear(0.05), 6.0, 0);
        assert!(matches!(batch, Law::Linear(0.04..0.06)), "{batch:?}");
    }
}
