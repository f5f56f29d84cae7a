//! Small statistics that attribution and capacity share.

use gpublame_telemetry::stats::IntervalSet;
use gpublame_telemetry::time::Window;

/// The item at a share of the total weight. The items must be in order.
pub fn weighted_quantile<T>(sorted: &[T], weight: impl Fn(&T) -> f64, share: f64) -> Option<&T> {
    let mut left = share * sorted.iter().map(&weight).sum::<f64>();
    sorted.iter().find(|item| {
        left -= weight(item);
        left <= 0.0
    })
}

/// The time that some windows cover together.
pub fn union(windows: impl Iterator<Item = Window>) -> IntervalSet {
    windows.map(|window| (window.since, window.until)).collect()
}

/// Rounds to three decimals, which for milliseconds is the microsecond.
pub fn rounded(value: f64) -> f64 {
    (value * 1e3).round() / 1e3
}
