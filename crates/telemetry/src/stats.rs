//! Order statistics over small lists.

/// The value at a share of the way through, between the two nearest. It reorders `values`.
pub fn quantile<T: Copy + Into<f64>>(values: &mut [T], share: f64) -> Option<f64> {
    let place = share * values.len().checked_sub(1)? as f64;
    let (_, low, above) =
        values.select_nth_unstable_by(place as usize, |a, b| (*a).into().total_cmp(&(*b).into()));
    let low: f64 = (*low).into();
    let high = above.iter().map(|&value| value.into()).reduce(f64::min).unwrap_or(low);
    Some(low + (high - low) * place.fract())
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

/// `part / whole`, or 0 of nothing.
pub fn fraction(part: usize, whole: usize) -> f64 {
    if whole == 0 { 0.0 } else { part as f64 / whole as f64 }
}

/// Stretches of time, sorted and without overlaps.
#[derive(Debug, Default)]
pub struct Stretches(Vec<(i64, i64)>);

impl FromIterator<(i64, i64)> for Stretches {
    fn from_iter<I: IntoIterator<Item = (i64, i64)>>(stretches: I) -> Self {
        let mut list: Vec<_> = stretches.into_iter().filter(|(start, end)| start < end).collect();
        list.sort_unstable();
        list.dedup_by(|next, kept| {
            let overlaps = next.0 <= kept.1;
            if overlaps {
                kept.1 = kept.1.max(next.1);
            }
            overlaps
        });
        Stretches(list)
    }
}

impl Stretches {
    /// How much of the time from `start` to `end` they cover.
    pub fn within(&self, start: i64, end: i64) -> i64 {
        let first = self.0.partition_point(|stretch| stretch.1 <= start);
        let inside = self.0[first..].iter().take_while(|stretch| stretch.0 < end);
        inside.map(|stretch| stretch.1.min(end) - stretch.0.max(start)).sum::<i64>().max(0)
    }

    /// The same, as a share.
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
    fn overlapping_stretches_count_once() {
        let stretches: Stretches = [(5, 9), (0, 6), (20, 30)].into_iter().collect();
        assert_eq!(stretches.within(2, 25), 12);
    }
}
