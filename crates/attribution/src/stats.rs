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

/// A straight line by least squares.
#[derive(Debug, Clone, Copy)]
pub struct Line {
    pub at_zero: f64,
    pub slope: f64,
    /// The slope's standard error, and the sum of the squared residuals.
    pub error: f64,
    pub residual: f64,
}

impl Line {
    /// There is none through fewer than three points, or points with one x.
    pub fn through(points: &[(f64, f64)]) -> Option<Line> {
        let count = points.len() as f64;
        let (mean_x, mean_y) =
            points.iter().fold((0.0, 0.0), |(a, b), (x, y)| (a + x / count, b + y / count));
        let (mut xx, mut xy, mut yy) = (0.0, 0.0, 0.0);
        for (x, y) in points.iter().map(|(x, y)| (x - mean_x, y - mean_y)) {
            (xx, xy, yy) = (xx + x * x, xy + x * y, yy + y * y);
        }
        let (slope, residual) = (xy / xx, (yy - xy * xy / xx).max(0.0));
        (count > 2.0 && xx > 1e-9).then(|| Line {
            at_zero: mean_y - slope * mean_x,
            slope,
            error: (residual / (count - 2.0) / xx).sqrt(),
            residual,
        })
    }
}
