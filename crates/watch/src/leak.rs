//! Tells a leak from the other ways in which memory grows.
//!
//! A leak raises the floor of the memory in use, again and again and no slower than before. A
//! warm-up slows down or ends soon, a reservation is flat, a new process is one step, a restart is a
//! fall, and a large batch is a spike above the floor. Memory that swings with model swaps stays under
//! its earlier peak, and so does memory that reached its peak at once and only dips less and less.

use std::collections::VecDeque;

use gpublame_telemetry::time::{HOUR, MINUTE, SECOND};

use crate::Rule;

/// The history keeps the lowest value of each bucket of this length.
const BUCKET_NS: i64 = 20 * SECOND;
/// Growth is searched for in windows from the shortest to the longest, each `LONGER` times the last.
const SHORTEST_NS: i64 = 4 * MINUTE;
pub const LONGEST_NS: i64 = 12 * HOUR;
const LONGER: f64 = 1.2;
/// A window is cut into this many parts, and each must have a higher floor than the one before.
const PARTS: usize = 6;
/// Each rise must be at least this share of the mean one, or the growth is a step.
const EVEN: f64 = 0.25;
/// The late growth must be at least this share of the growth before it, or it is levelling off.
const UNBROKEN: f64 = 0.75;
/// No runtime reserves more than this on purpose, so growth past it is not waited out as a warm-up.
const NEARLY_FULL: f64 = 0.95;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Leak {
    pub began: i64,
    pub grown_mib: f64,
    pub mib_per_hour: f64,
    /// The length of the window that shows the leak.
    over_ns: i64,
}

/// The memory of one GPU or of one process.
#[derive(Debug, Default)]
pub struct History {
    floors: VecDeque<(i64, f32)>,
    /// The highest value of each of those buckets.
    peaks: VecDeque<f32>,
    /// The lowest floor ever. Memory close to it cannot be leaking, which is cheap to test.
    lowest: Option<f32>,
    pub leak: Option<Leak>,
    /// Growth that has not lasted long enough yet.
    suspect: Option<Leak>,
    /// When it last leaked. The peak of a leak does not excuse the next one.
    leaked_ns: i64,
}

impl History {
    pub fn last_seen(&self) -> i64 {
        self.floors.back().map_or(i64::MIN, |last| last.0)
    }

    /// Adds a reading. `memory_share` is the share of the whole GPU's memory that is in use.
    pub fn add(&mut self, now: i64, mib: f64, memory_share: f64, rule: Rule) {
        self.lowest = Some((mib as f32).min(self.lowest.unwrap_or(f32::MAX)));
        if let Some(last) = self.floors.back_mut().filter(|last| now - last.0 < BUCKET_NS) {
            last.1 = last.1.min(mib as f32);
            self.peaks.back_mut().into_iter().for_each(|peak| *peak = peak.max(mib as f32));
            return;
        }
        self.floors.push_back((now, mib as f32));
        self.peaks.push_back(mib as f32);
        while self.floors.pop_front_if(|first| first.0 < now - LONGEST_NS - BUCKET_NS).is_some() {
            self.peaks.pop_front();
        }
        let (suspect, is_full) = (self.suspect.take(), memory_share >= NEARLY_FULL);
        self.leaked_ns = self.leak.map_or(self.leaked_ns, |_| now);
        self.leak = match self.leak {
            Some(leak) => self.goes_on(leak, now, mib, memory_share).then_some(leak),
            None if mib - f64::from(self.lowest.unwrap_or(0.0)) < rule.threshold => None,
            None => match self.find(now, rule) {
                Some((growth, has_lasted)) if has_lasted || is_full => Some(growth),
                growth => {
                    self.suspect = growth.map(|(growth, _)| growth);
                    // It may have filled the memory during a gap in the samples.
                    suspect.filter(|_| is_full)
                }
            },
        };
    }

    /// The first time and the lowest value from `start` up to `end`.
    fn floor(&self, start: i64, end: i64) -> Option<(i64, f64)> {
        let [first, end] =
            [start, end].map(|time| self.floors.partition_point(|point| point.0 < time));
        let lowest = self.floors.range(first..end).map(|point| point.1).reduce(f32::min)?;
        Some((self.floors[first].0, lowest.into()))
    }

    /// The highest value from `start` up to `end`.
    fn peak(&self, start: i64, end: i64) -> f64 {
        let [first, end] =
            [start, end].map(|time| self.floors.partition_point(|point| point.0 < time));
        self.peaks.range(first..end).copied().fold(0.0, f32::max).into()
    }

    /// The floors of a window's parts, if they rise evenly. Up to two parts may have no samples.
    fn rising(&self, now: i64, length_ns: i64) -> Option<Vec<(i64, f64)>> {
        let (start, part) = (now - length_ns, length_ns / PARTS as i64);
        let mut floors: Vec<(i64, f64)> = Vec::with_capacity(PARTS);
        for n in (0..PARTS as i64).rev() {
            match self.floor(start + n * part, start + (n + 1) * part) {
                Some(floor) if floors.last().is_some_and(|later| later.1 <= floor.1) => {
                    return None;
                }
                None if n == 0 => return None,
                floor => floors.extend(floor),
            }
        }
        floors.reverse();
        let mean = rate(&floors);
        (floors.len() >= PARTS - 2 && floors.windows(2).all(|pair| rate(pair) >= EVEN * mean))
            .then_some(floors)
    }

    /// Steady growth up to now, and whether it has outlasted a warm-up.
    fn find(&self, now: i64, rule: Rule) -> Option<(Leak, bool)> {
        let age = now - self.floors.front()?.0;
        let lengths = std::iter::successors(Some(SHORTEST_NS), |&length| {
            Some((length as f64 * LONGER) as i64)
        });
        let mut lengths: Vec<i64> = lengths
            .take_while(|&length| length <= LONGEST_NS)
            .chain([rule.duration_ns.max(SHORTEST_NS)])
            .filter(|&length| length <= age)
            .collect();
        lengths.sort_unstable();
        // The longest rising window decides, because a short piece of any curve looks straight.
        let (over_ns, floors) = lengths
            .into_iter()
            .rev()
            .find_map(|length| Some((length, self.rising(now, length)?)))?;
        let (last, newest) = (floors[floors.len() - 1], *self.floors.back()?);
        let (before, late) =
            (rate(&floors[1..floors.len() - 2]), rate(&floors[floors.len() - 3..]));
        let still_grows = rate(&[last, (newest.0, newest.1.into())]) >= late / 2.0;
        // The first part may have been flat for most of its length.
        let lasted =
            over_ns >= rule.duration_ns && rate(&floors[..2]) >= UNBROKEN * before.min(late);
        let grown_mib = f64::from(newest.1) - floors[0].1;
        let is_leak =
            late >= UNBROKEN * before && still_grows && last.1 - floors[0].1 >= rule.threshold;
        let earlier =
            self.floors.iter().filter(|(time, _)| (self.leaked_ns..floors[0].0).contains(time));
        let is_new =
            || earlier.map(|(_, mib)| f64::from(*mib)).all(|peak| last.1 - peak >= rule.threshold);
        let passes_its_peak = || {
            self.peak(floors[1].0, i64::MAX) - self.peak(floors[0].0, floors[1].0)
                >= rule.threshold / 2.0
        };
        (is_leak && is_new() && passes_its_peak()).then(|| {
            (
                Leak {
                    began: floors[0].0,
                    grown_mib,
                    mib_per_hour: rate(&floors[1..]) * HOUR as f64,
                    over_ns,
                },
                lasted,
            )
        })
    }

    /// Whether a leak goes on. It ends when memory falls, or stays level although there is room.
    fn goes_on(&self, leak: Leak, now: i64, mib: f64, memory_share: f64) -> bool {
        let part = leak.over_ns / PARTS as i64;
        let Some((_, before)) = self.floor(now - 4 * part, now - 2 * part) else { return true };
        let has_grown = self
            .floor(now - part, now + 1)
            .is_some_and(|(_, recent)| recent - before >= EVEN * leak.grown_mib / PARTS as f64);
        mib > before - leak.grown_mib / 10.0 && (has_grown || memory_share >= NEARLY_FULL)
    }
}

/// MiB a nanosecond, from the first point to the last.
fn rate(points: &[(i64, f64)]) -> f64 {
    points
        .first()
        .zip(points.last())
        .map_or(0.0, |(first, last)| (last.1 - first.1) / (last.0 - first.0).max(1) as f64)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Alert, Rules};

    const TOTAL: f64 = 24_000.0;

    /// The MiB in use at a minute, or NaN in a gap.
    type Curve = fn(f64) -> f64;

    /// The first leak in six hours of `mib(minute)`, with some noise, and the minute in which it was found.
    fn found(every_s: i64, mib: impl Fn(f64) -> f64) -> Option<(i64, Leak)> {
        let mut history = History::default();
        (0..6 * 3600 / every_s).find_map(|n| {
            let used = Some(mib((n * every_s) as f64 / 60.0)).filter(|mib| !mib.is_nan())?;
            let used = (used + (n * 7919 % 41) as f64).min(0.995 * TOTAL);
            history.add(
                n * every_s * SECOND,
                used,
                used / TOTAL,
                Rules::default().of(Alert::VramLeak),
            );
            history.leak.map(|leak| (n * every_s / 60, leak))
        })
    }

    #[test]
    fn growth_that_does_not_level_off_is_a_leak_with_its_rate() {
        let leaks: [(f64, i64, Curve); 7] = [
            (72_000.0, 20, |minute| {
                if (9.0..18.0).contains(&minute) { f64::NAN } else { 6000.0 + 1200.0 * minute }
            }),
            (3000.0, 16, |minute| 4000.0 + 50.0 * minute),
            (120.0, 120, |minute| 4000.0 + 2.0 * minute),
            (90_000.0, 70, |minute| 9000.0 + 1500.0 * (minute - 60.0).max(0.0)),
            (3072.0, 60, |minute| 4000.0 + 256.0 * (minute / 5.0).floor()),
            (1200.0, 40, |minute| 9000.0 * (minute / 3.0).min(1.0) + 20.0 * minute),
            (1200.0, 40, |minute| {
                4000.0 + 20.0 * minute + if minute % 1.5 < 0.4 { 3000.0 } else { 0.0 }
            }),
        ];
        for every_s in [1, 5, 30] {
            for (rate, by_minute, mib) in leaks {
                let (minute, leak) =
                    found(every_s, mib).unwrap_or_else(|| panic!("{rate} every {every_s} s"));
                assert!(
                    minute <= by_minute && (leak.mib_per_hour / rate - 1.0).abs() < 0.3,
                    "{rate} every {every_s} s: {minute} {leak:?}"
                );
            }
        }
    }

    #[test]
    fn a_warm_up_a_reservation_a_new_process_and_a_restart_are_not() {
        let others: [Curve; 9] = [
            |minute| if minute % 1.0 < 0.4 { 20_000.0 } else { 6000.0 + 30.0 * minute },
            |minute| if minute < 20.0 { 19_000.0 } else { 4000.0 + 150.0 * (minute % 90.0) },
            |minute| 2000.0 + 20_000.0 * (minute / 10.0).min(1.0),
            |minute| 2000.0 + 9000.0 * ((minute - 40.0) / 10.0).clamp(0.0, 1.0),
            |minute| 14_000.0 - 9000.0 * (-minute / 8.0).exp(),
            |_| 0.92 * TOTAL,
            |minute| if minute < 50.0 { 6000.0 } else { 0.98 * TOTAL },
            |minute| 9000.0 * (minute % 45.0 / 4.0).min(1.0),
            |minute| 6000.0 + 500.0 * (minute % 3.0),
        ];
        for every_s in [1, 5, 30] {
            for (at, mib) in others.into_iter().enumerate() {
                assert_eq!(found(every_s, mib), None, "{at} every {every_s} s");
            }
        }
    }
}
