//! How a card that meets its power limit slows as it gets busier.
//!
//! Only the card's own clock is evidence of this. Calls that were slow in busy moments are not, since
//! slow calls make a moment busy.

use gpublame_telemetry::stats::Line;
use gpublame_telemetry::stats::quantile;

/// The times over which a card may average its load.
pub const MEMORIES_MS: [f64; 5] = [1000.0, 1700.0, 3000.0, 5500.0, 10_000.0];
const LEAST_SAMPLES: usize = 30;
/// The clock must fall by so many standard errors, and at full load by this share.
const SIGNIFICANCE: f64 = 5.0;
const LEAST_FALL: f64 = 0.03;
/// A card that was this busy in so many samples has shown its lowest clock, however many others show it idle.
const FULL: (f64, usize) = (0.85, 3);

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ClockCurve {
    pub memory_ms: f64,
    /// Its time grows with the busy share beyond `knee`, by `slope`, and by at most `most`.
    pub knee: f64,
    pub slope: f64,
    pub most: f64,
}

/// A sample of a GPU at work.
pub struct ClockPoint {
    /// How busy the traces show it over each of [`MEMORIES_MS`], unless they are sampled.
    pub lately: Option<[f64; MEMORIES_MS.len()]>,
    /// Its own utilisation, from 0 to 1. It goes with the clock even where both are stale.
    pub busy: f64,
    pub clock_mhz: f64,
}

impl ClockCurve {
    pub fn slowness(&self, lately: f64) -> f64 {
        1.0 + (self.slope * (lately - self.knee).max(0.0)).min(self.most)
    }

    /// For a model that feels only a share of the clock's fall, because it mostly waits for memory.
    pub fn scaled(self, share: f64) -> ClockCurve {
        ClockCurve { slope: self.slope * share, most: self.most * share, ..self }
    }

    pub fn fit(points: &[ClockPoint]) -> Option<ClockCurve> {
        let mut clocks = Vec::from_iter(points.iter().map(|point| point.clock_mhz));
        let highest = quantile(&mut clocks, 0.98)?;
        clocks.sort_by(f64::total_cmp);
        // The very lowest may be a stray.
        let lowest = *clocks.get(1 + clocks.len() / 1000)?;
        if points.len() < LEAST_SAMPLES || highest < lowest * (1.0 + LEAST_FALL) {
            return None;
        }
        let traced = MEMORIES_MS.into_iter().enumerate().filter_map(|(at, memory_ms)| {
            Some((
                memory_ms,
                points.iter().map(|point| Some(point.lately?[at])).collect::<Option<_>>()?,
            ))
        });
        let own = (MEMORIES_MS[0], Vec::from_iter(points.iter().map(|point| point.busy)));
        let loads: Vec<(f64, Vec<f64>)> = traced.chain([own]).collect();
        let fits = loads.iter().flat_map(|load| {
            (0..=16).filter_map(move |step| {
                let knee = f64::from(step) / 20.0;
                let pair = |(busy, point): (&f64, &ClockPoint)| {
                    ((busy - knee).max(0.0), highest / point.clock_mhz.clamp(lowest, highest))
                };
                Some((
                    load,
                    knee,
                    Line::through(&Vec::from_iter(load.1.iter().zip(points).map(pair)))?,
                ))
            })
        });
        let ((memory_ms, busy), knee, line) =
            fits.min_by(|a, b| a.2.residual.total_cmp(&b.2.residual))?;
        let slope = line.slope / line.at_zero;
        let was_full = busy.iter().filter(|&&busy| busy >= FULL.0).count() >= FULL.1;
        let most = if was_full { highest / lowest / line.at_zero - 1.0 } else { f64::INFINITY };
        let curve = ClockCurve { memory_ms: *memory_ms, knee, slope, most };
        (line.slope >= SIGNIFICANCE * line.error && curve.slowness(1.0) >= 1.0 + LEAST_FALL)
            .then_some(curve)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fitted(clock: fn(f64) -> f64) -> Option<ClockCurve> {
        let point = |n: i32| {
            let [busy, other] = [n, n * 37 % 70].map(|n| f64::from(n) / 100.0);
            ClockPoint {
                lately: Some([other, other, other, other, busy]),
                busy: other,
                clock_mhz: clock(busy),
            }
        };
        ClockCurve::fit(&Vec::from_iter((0..70).map(point)))
    }

    #[test]
    fn a_clock_that_falls_with_load_is_followed_past_what_was_seen() {
        let curve = fitted(|busy| 1500.0 / (1.0 + 0.5 * (busy - 0.3).max(0.0))).unwrap();
        assert_eq!((curve.memory_ms, curve.slowness(0.2)), (10_000.0, 1.0));
        assert!((curve.slowness(0.9) - 1.3).abs() < 0.01, "{curve:?}");
    }

    #[test]
    fn a_steady_clock_and_one_that_rises_with_load_give_no_curve() {
        assert_eq!([fitted(|_| 1500.0), fitted(|busy| 900.0 + 600.0 * busy)], [None, None]);
    }
}
