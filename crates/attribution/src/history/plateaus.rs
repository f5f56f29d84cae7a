//! Cuts a series into the stretches in which it kept one level, and finds the healthy level among some.

use std::ops::Range;

use gpublame_telemetry::stats::{median, weighted_quantile};
use gpublame_telemetry::time::Window;
use serde::Serialize;

/// Two levels differ if they lie this many standard errors apart. Chance gives that about once in 15,000 times.
pub const STANDARD_ERRORS: f64 = 4.0;
/// The level at this quantile is taken to be healthy, which survives faults in five sixths of the calls.
const HEALTHY_QUANTILE: f64 = 0.15;
/// Levels within this share of that one are healthy too, since load alone moves a median that far.
const HEALTHY_RANGE: f64 = 0.15;

/// A typical time.
#[derive(Debug, Default, Clone, Copy, Serialize)]
pub struct Level {
    pub ms: f64,
    /// The deviation of the times' logarithms.
    pub spread: f64,
    pub count: usize,
}

impl Level {
    pub fn scaled(self, ratio: f64) -> Level {
        Level { ms: self.ms * ratio, ..self }
    }
}

/// The level of the faster ones among some levels. Its count is that of all.
pub fn healthy(levels: impl IntoIterator<Item = Level>) -> Option<Level> {
    let mut levels = Vec::from_iter(levels);
    levels.sort_by(|a, b| a.ms.total_cmp(&b.ms).then(a.count.cmp(&b.count)));
    let at =
        |levels: &[Level], share| weighted_quantile(levels, |own| own.count as f64, share).copied();
    let low = at(&levels, HEALTHY_QUANTILE)?;
    let spread = median(levels.iter().filter(|own| own.ms <= 2.0 * low.ms).map(|own| own.spread))?;
    let noise = HEALTHY_RANGE.max(STANDARD_ERRORS * spread / (low.count as f64).sqrt()).min(1.0);
    let mut kept =
        levels[..levels.partition_point(|own| own.ms <= low.ms * (1.0 + noise))].to_vec();
    let ms = at(&kept, 0.5)?.ms;
    kept.sort_by(|a, b| a.spread.total_cmp(&b.spread));
    Some(Level {
        ms,
        spread: at(&kept, 0.5)?.spread,
        count: levels.iter().map(|own| own.count).sum(),
    })
}

/// The value at a share of the total weight, of pairs of a value and its weight.
pub fn quantile_of(pairs: impl IntoIterator<Item = (f64, f64)>, share: f64) -> Option<f64> {
    let mut pairs = Vec::from_iter(pairs);
    pairs.sort_by(|a, b| a.0.total_cmp(&b.0));
    weighted_quantile(&pairs, |pair| pair.1, share).map(|pair| pair.0)
}

/// A figure over some time.
#[derive(Debug, Clone, Copy)]
pub struct Point {
    pub during: Window,
    /// Its logarithm, and the standard error of that.
    pub log: f64,
    pub error: f64,
    /// How many observations it rests on.
    pub count: f64,
}

impl Point {
    pub fn differs_from(&self, other: &Point, least_log: f64, errors: f64) -> bool {
        (self.log - other.log).abs() >= least_log.max(errors * self.error.hypot(other.error))
    }

    fn merged(self, later: Point) -> Point {
        let [own, other] = [self.error, later.error].map(|error| error.powi(-2));
        Point {
            during: Window { until: later.during.until, ..self.during },
            log: (own * self.log + other * later.log) / (own + other),
            error: (own + other).sqrt().recip(),
            count: self.count + later.count,
        }
    }
}

/// Neighbouring points that do not differ.
#[derive(Debug, Clone)]
pub struct Plateau {
    pub points: Range<usize>,
    pub whole: Point,
}

/// Merges neighbours until all differ by `least_log` and beyond chance. The most alike are merged first,
/// so that a step is not worn away one point at a time.
pub fn plateaus(points: &[Point], least_log: f64) -> Vec<Plateau> {
    let each = points.iter().enumerate();
    let mut all = Vec::from_iter(each.map(|(at, &whole)| Plateau { points: at..at + 1, whole }));
    for strictness in [0.25, 0.5, 0.75, 1.0] {
        let is_alike = |a: &Plateau, b: &Plateau| {
            !a.whole.differs_from(&b.whole, strictness * least_log, strictness * STANDARD_ERRORS)
        };
        let mut merged: Vec<Plateau> = Vec::new();
        for mut next in all {
            while let Some(last) = merged.pop_if(|last| is_alike(last, &next)) {
                let points = last.points.start..next.points.end;
                next = Plateau { points, whole: last.whole.merged(next.whole) };
            }
            merged.push(next);
        }
        all = merged;
    }
    all
}

#[cfg(test)]
pub mod tests {
    use gpublame_telemetry::time::HOUR;

    use super::*;

    /// A point an hour, with a little noise that repeats.
    pub fn hourly(values: impl IntoIterator<Item = f64>) -> Vec<Point> {
        let point = |(hour, value): (i64, f64)| Point {
            during: Window { since: hour * HOUR, until: (hour + 1) * HOUR },
            log: value.ln() + 0.01 * ((hour * 7 % 5) as f64 - 2.0),
            error: 0.03,
            count: 100.0,
        };
        (0..).zip(values).map(point).collect()
    }

    #[test]
    fn a_short_step_in_a_long_series_keeps_its_edges() {
        let values = (0..2000).map(|hour| if (900..903).contains(&hour) { 1.2 } else { 1.0 });
        let found = plateaus(&hourly(values), 0.05);
        let ranges = Vec::from_iter(found.into_iter().map(|plateau| plateau.points));
        assert_eq!(ranges, [0..900, 900..903, 903..2000]);
    }

    #[test]
    fn a_fifth_of_the_calls_is_enough_to_show_health() {
        let level = |(ms, count)| Level { ms, spread: 0.1, count };
        assert_eq!(healthy([(300.0, 800), (100.0, 200)].map(level)).map(|own| own.ms), Some(100.0));
    }
}
