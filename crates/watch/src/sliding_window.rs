//! Sums and means over a sliding time window, in bounded memory.

use std::collections::VecDeque;

use gpublame_telemetry::time::SECOND;

/// A window is kept as this many buckets.
const BUCKETS: i64 = 60;
/// A run above a threshold outlasts a dip while its mean over this long stays above.
const DIP_NS: i64 = 30 * SECOND;

#[derive(Debug, Default, Clone, Copy)]
struct Total {
    sum: f64,
    weight: f64,
}

impl std::ops::AddAssign for Total {
    fn add_assign(&mut self, other: Total) {
        (self.sum, self.weight) = (self.sum + other.sum, self.weight + other.weight);
    }
}

#[derive(Debug)]
struct Bucket {
    first_ns: i64,
    own: Total,
    /// The total of this bucket and the later ones, when they were last added up.
    onward: Total,
}

/// The buckets are added up once for each time that all are replaced. Nothing is ever subtracted, so no
/// rounding error outlives its bucket, and a window of zeros sums to exactly 0.
#[derive(Debug, Default)]
pub struct SlidingWindow {
    buckets: VecDeque<Bucket>,
    /// How many of them were there when they were last added up, and what has come since.
    summed: usize,
    newer: Total,
    /// The first time that was added.
    pub since: Option<i64>,
}

impl SlidingWindow {
    pub fn add(&mut self, now: i64, value: f64, weight: f64, length_ns: i64) {
        self.since.get_or_insert(now);
        let own = Total { sum: value * weight, weight };
        self.newer += own;
        match self.buckets.back_mut().filter(|last| now - last.first_ns < length_ns / BUCKETS) {
            Some(last) => last.own += own,
            None => self.buckets.push_back(Bucket { first_ns: now, own, onward: Total::default() }),
        }
        self.forget(now - length_ns);
    }

    pub fn forget(&mut self, before: i64) {
        while self.buckets.pop_front_if(|first| first.first_ns < before).is_some() {
            self.summed = self.summed.saturating_sub(1);
            if self.summed == 0 {
                self.add_up();
            }
        }
    }

    fn add_up(&mut self) {
        let mut onward = Total::default();
        for bucket in self.buckets.iter_mut().rev() {
            onward += bucket.own;
            bucket.onward = onward;
        }
        (self.summed, self.newer) = (self.buckets.len(), Total::default());
    }

    fn total(&self) -> Total {
        let mut total = self.buckets.front().map_or(Total::default(), |first| first.onward);
        total += self.newer;
        total
    }

    pub fn sum(&self) -> f64 {
        self.total().sum
    }

    pub fn weight(&self) -> f64 {
        self.total().weight
    }

    pub fn mean(&self) -> Option<f64> {
        Some(self.weight()).filter(|&weight| weight > 0.0).map(|weight| self.sum() / weight)
    }

    /// Whether the first value was added at least `length_ns` ago.
    pub fn covers(&self, now: i64, length_ns: i64) -> bool {
        self.since.is_some_and(|since| now - since >= length_ns)
    }

    /// The time of the oldest value above 0.
    pub fn first_positive(&self) -> Option<i64> {
        self.buckets.iter().find(|bucket| bucket.own.sum > 0.0).map(|bucket| bucket.first_ns)
    }
}

/// Tracks since when a value has been above a threshold. It tolerates brief dips, which any busy GPU shows.
#[derive(Debug, Default)]
pub struct Above(SlidingWindow);

impl Above {
    /// The start of the run, if this value is in one.
    pub fn add(&mut self, now: i64, value: f64, threshold: f64) -> Option<i64> {
        if value > threshold || self.0.since.is_some() {
            self.0.add(now, value, 1.0, DIP_NS);
        }
        if value <= threshold && self.0.mean().is_some_and(|mean| mean <= threshold) {
            self.0 = SlidingWindow::default();
        }
        self.0.since.filter(|_| value > threshold)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sums_are_those_of_the_buckets_that_are_left_and_exactly_0_once_only_zeros_are() {
        for every_ns in [SECOND / 3, SECOND, 7 * SECOND, 90 * SECOND] {
            let mut window = SlidingWindow::default();
            for step in 0..2000 {
                let value = if step < 1000 { (step * 7919 % 101) as f64 / 7.0 } else { 0.0 };
                window.add(step * every_ns, value, 0.1 + (step % 3) as f64, 60 * SECOND);
                let mut plain = Total::default();
                window.buckets.iter().for_each(|bucket| plain += bucket.own);
                assert!((window.sum() - plain.sum).abs() <= 1e-12 * plain.sum, "step {step}");
                assert!((window.weight() - plain.weight).abs() < 1e-9, "step {step}");
            }
            window.forget(i64::MAX);
            assert_eq!((window.sum(), window.mean()), (0.0, None));
        }
    }
}
