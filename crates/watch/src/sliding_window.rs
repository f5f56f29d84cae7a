//! Sums and means over a sliding time window, in bounded memory.

use std::collections::VecDeque;

use gpublame_telemetry::time::SECOND;

/// A window is kept as this many buckets.
const BUCKETS: i64 = 60;
/// A run above a threshold outlasts a dip while its mean over this long stays above.
const DIP_NS: i64 = 30 * SECOND;

#[derive(Debug, Default)]
pub struct SlidingWindow {
    /// Each bucket's first time, its sum and its weight.
    buckets: VecDeque<(i64, f64, f64)>,
    /// The first time that was added.
    pub since: Option<i64>,
}

impl SlidingWindow {
    pub fn add(&mut self, now: i64, value: f64, weight: f64, length_ns: i64) {
        self.since.get_or_insert(now);
        match self.buckets.back_mut().filter(|last| now - last.0 < length_ns / BUCKETS) {
            Some(last) => (last.1, last.2) = (last.1 + value * weight, last.2 + weight),
            None => self.buckets.push_back((now, value * weight, weight)),
        }
        self.forget(now - length_ns);
    }

    pub fn forget(&mut self, before: i64) {
        while self.buckets.pop_front_if(|first| first.0 < before).is_some() {}
    }

    pub fn sum(&self) -> f64 {
        self.buckets.iter().map(|bucket| bucket.1).sum()
    }

    pub fn weight(&self) -> f64 {
        self.buckets.iter().map(|bucket| bucket.2).sum()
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
        self.buckets.iter().find(|bucket| bucket.1 > 0.0).map(|bucket| bucket.0)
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
