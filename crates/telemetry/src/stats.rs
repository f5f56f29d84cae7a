//! Order statistics over small lists.

use std::cell::Cell;

use crate::time::Window;

/// The quantile at `share` (0 to 1), interpolated between the two nearest values. It reorders `values`.
pub fn quantile<T: Copy + Into<f64>>(values: &mut [T], share: f64) -> Option<f64> {
    let place = share * values.len().checked_sub(1)? as f64;
    let (_, low, above) =
        values.select_nth_unstable_by(place as usize, |a, b| (*a).into().total_cmp(&(*b).into()));
    let low: f64 = (*low).into();
    let high = above.iter().map(|&value| value.into()).reduce(f64::min).unwrap_or(low);
    Some(low + (high - low) * place.fract())
}

/// Searches one sorted list again and again, and looks first near the last answer.
#[derive(Debug, Default)]
pub struct Bookmark(Cell<usize>);

impl Bookmark {
    const REACH: usize = 8;

    /// The same as [`slice::partition_point`].
    #[inline]
    pub fn partition_point<T>(&self, list: &[T], is_before: impl Fn(&T) -> bool) -> usize {
        let (low, high) = (self.0.get().saturating_sub(Self::REACH), self.0.get() + Self::REACH);
        let found = match list.get(low..=high) {
            Some([first, near @ .., last]) if is_before(first) && !is_before(last) => {
                low + 1 + near.partition_point(is_before)
            }
            _ => list.partition_point(is_before),
        };
        self.0.set(found);
        found
    }
}

/// The middle value.
pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    quantile(&mut values.into_iter().collect::<Vec<_>>(), 0.5)
}

/// The arithmetic mean.
pub fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (sum, n) = values.into_iter().fold((0.0, 0.0), |(sum, n), value| (sum + value, n + 1.0));
    (n > 0.0).then(|| sum / n)
}

/// The share of the flags that are set.
pub fn share(flags: impl IntoIterator<Item = bool>) -> Option<f64> {
    mean(flags.into_iter().map(f64::from))
}

/// `part / whole`, or 0 when `whole` is 0.
pub fn fraction(part: usize, whole: usize) -> f64 {
    if whole == 0 { 0.0 } else { part as f64 / whole as f64 }
}

/// Sorted, disjoint time intervals. Each is its start, its end, and the total length of those before it.
#[derive(Debug, Default)]
pub struct IntervalSet(Vec<(i64, i64, i64)>);

impl FromIterator<(i64, i64)> for IntervalSet {
    fn from_iter<I: IntoIterator<Item = (i64, i64)>>(stretches: I) -> Self {
        let stretches = stretches.into_iter();
        let mut list = Vec::with_capacity(stretches.size_hint().0);
        list.extend(
            stretches.filter(|(start, end)| start < end).map(|(start, end)| (start, end, 0)),
        );
        list.sort_by_key(|stretch| stretch.0);
        list.dedup_by(|next, kept| {
            let overlaps = next.0 <= kept.1;
            if overlaps {
                kept.1 = kept.1.max(next.1)
            } else {
                next.2 = kept.2 + (kept.1 - kept.0)
            }
            overlaps
        });
        IntervalSet(list)
    }
}

impl IntervalSet {
    /// How many nanoseconds from `start` to `end` the intervals cover.
    pub fn within(&self, start: i64, end: i64) -> i64 {
        let before = |time: i64| {
            let last = self.0.partition_point(|stretch| stretch.0 < time).checked_sub(1);
            last.map(|at| self.0[at])
                .map_or(0, |(start, end, earlier)| earlier + end.min(time) - start)
        };
        (before(end) - before(start)).max(0)
    }

    /// Whether an instant lies in one of the intervals.
    #[inline]
    pub fn contains(&self, time: i64) -> bool {
        !self.0.is_empty() && self.within(time, time + 1) > 0
    }

    /// The share of the time from `start` to `end` that the intervals cover, from 0 to 1.
    pub fn share_of(&self, start: i64, end: i64) -> f64 {
        self.within(start, end) as f64 / (end - start).max(1) as f64
    }
}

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
    /// Its height at an x of zero.
    pub at_zero: f64,
    /// Its rise for each unit of x.
    pub slope: f64,
    /// The slope's standard error.
    pub error: f64,
    /// The sum of the squared residuals.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bookmark_changes_no_search() {
        let (list, bookmark) = (Vec::from_iter((0..100).map(|at| at / 3)), Bookmark::default());
        for limit in (0..36).flat_map(|from| (0..36).flat_map(move |to| [from, to])) {
            let is_before = |&value: &i32| value < limit;
            assert_eq!(bookmark.partition_point(&list, is_before), list.partition_point(is_before));
        }
    }

    #[test]
    fn a_quantile_lies_between_its_neighbours() {
        assert_eq!(quantile(&mut [4.0, 1.0, 2.0, 3.0], 0.5), Some(2.5));
        assert_eq!(quantile(&mut [4.0, 1.0], 1.0), Some(4.0));
        assert_eq!(median([]), None);
    }

    #[test]
    fn overlapping_stretches_count_once() {
        let stretches: IntervalSet = [(5, 9), (0, 6), (20, 30)].into_iter().collect();
        assert_eq!(
            [(2, 25), (10, 15), (25, 22), (-9, 99)]
                .map(|(start, end)| stretches.within(start, end)),
            [12, 0, 0, 19]
        );
    }
}
