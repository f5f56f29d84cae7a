//! Order statistics over small lists.

#[doc(hidden)]
pub use IntervalSet as Stretches;

/// The quantile at `share` (0 to 1), interpolated between the two nearest values. It reorders `values`.
pub fn quantile<T: Copy + Into<f64>>(values: &mut [T], share: f64) -> Option<f64> {
    let place = share * values.len().checked_sub(1)? as f64;
    let (_, low, above) =
        values.select_nth_unstable_by(place as usize, |a, b| (*a).into().total_cmp(&(*b).into()));
    let low: f64 = (*low).into();
    let high = above.iter().map(|&value| value.into()).reduce(f64::min).unwrap_or(low);
    Some(low + (high - low) * place.fract())
}

/// Several quantiles, as [`quantile`] gives them and in less time. `shares` must rise.
pub fn quantiles<const N: usize>(values: &mut [f32], shares: [f64; N]) -> Option<[f64; N]> {
    // Whole numbers are quicker to compare. This maps a float to one in the same order, and back.
    let flip = |bits: i32| bits ^ ((bits >> 31) as u32 >> 1) as i32;
    let turn = |value: f32| f32::from_bits(flip(value.to_bits() as i32) as u32);
    let key = |value: &f32| value.to_bits() as i32;
    let last = values.len().checked_sub(1)?;
    values.iter_mut().for_each(|value| *value = turn(*value));
    let mut first = 0;
    let found = shares.map(|share| {
        let place = share * last as f64;
        let (_, &mut low, above) =
            values[first..].select_nth_unstable_by_key(place as usize - first, key);
        let high = above.iter().map(key).min().map_or(low, |bits| f32::from_bits(bits as u32));
        first = place as usize;
        let [low, high] = [low, high].map(|value| f64::from(turn(value)));
        low + (high - low) * place.fract()
    });
    values.iter_mut().for_each(|value| *value = turn(*value));
    Some(found)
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

/// An insertion sort for nearly sorted lists, such as times of arrival. It falls back to a full sort.
#[inline]
pub fn sort_nearly_sorted<T: Copy, K: Ord>(list: &mut [T], key: impl Fn(&T) -> K) {
    let mut moves_left = 8 * list.len();
    for at in 1..list.len() {
        if key(&list[at - 1]) <= key(&list[at]) {
            continue;
        }
        let (value, mut place) = (list[at], at);
        while place > 0 && key(&list[place - 1]) > key(&value) {
            list[place] = list[place - 1];
            place -= 1;
        }
        list[place] = value;
        let Some(left) = moves_left.checked_sub(at - place) else { return list.sort_by_key(key) };
        moves_left = left;
    }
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
        sort_nearly_sorted(&mut list, |stretch| stretch.0);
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
        let begun =
            |list: &[(i64, i64, i64)], time: i64| list.partition_point(|stretch| stretch.0 < time);
        let before = |count: usize, time: i64| {
            count
                .checked_sub(1)
                .map_or(0, |last| self.0[last].2 + (self.0[last].1.min(time) - self.0[last].0))
        };
        let first = begun(&self.0, start);
        // Most ranges are short, so the end is first looked for among the next few intervals.
        let near = self
            .0
            .get(first..first + 4)
            .filter(|near| near[3].0 >= end)
            .unwrap_or(&self.0[first..]);
        (before(first + begun(near, end), end) - before(first, start)).max(0)
    }

    /// Gives [`IntervalSet::share_of`] for ranges that come by their starts, in less time.
    pub fn shares_in_order(&self) -> impl FnMut(i64, i64) -> f64 {
        let mut rest = &self.0[..];
        move |start, end| {
            rest = &rest[rest.iter().take_while(|stretch| stretch.1 <= start).count()..];
            let begun = rest.iter().take_while(|stretch| stretch.0 < end);
            let ns: i64 = begun.map(|stretch| stretch.1.min(end) - stretch.0.max(start)).sum();
            ns.max(0) as f64 / (end - start).max(1) as f64
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantile_lies_between_its_neighbours() {
        assert_eq!(quantile(&mut [4.0, 1.0, 2.0, 3.0], 0.5), Some(2.5));
        assert_eq!(quantile(&mut [4.0, 1.0], 1.0), Some(4.0));
        assert_eq!(median([]), None);
    }

    #[test]
    fn quantiles_together_are_those_taken_one_by_one() {
        for count in 0..70 {
            let mut values = Vec::from_iter((0..count).map(|at| (at * 37 % 23) as f32 / 3.0 - 2.0));
            let shares = [0.0, 0.16, 0.5, 0.5, 0.99, 1.0];
            let together = quantiles(&mut values, shares);
            let apart = shares.map(|share| quantile(&mut values, share));
            assert_eq!(together.map_or([None; 6], |all| all.map(Some)), apart);
        }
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

    #[test]
    fn shares_in_order_are_those_taken_one_by_one() {
        let stretches: IntervalSet = [(0, 6), (8, 9), (20, 30), (31, 32)].into_iter().collect();
        for length in [1, 3, 25] {
            let mut share_of = stretches.shares_in_order();
            for start in -5..40 {
                assert_eq!(
                    share_of(start, start + length),
                    stretches.share_of(start, start + length)
                );
            }
        }
    }

    #[test]
    fn a_list_far_from_sorted_is_sorted_too() {
        let mut list = Vec::from_iter((0..100).rev());
        sort_nearly_sorted(&mut list, |&value| value);
        assert!(list.is_sorted());
    }
}
