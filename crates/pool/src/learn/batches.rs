//! Dynamic batches: which calls formed one, how long the server waits for one to fill, and what it costs.

use crate::ServedCall;
use gpublame_telemetry::stats::{mean, quantile, share};

use super::{LEAST_CALLS, typical};

const MAX_BATCH: usize = 256;
/// Where no span shows the wait, calls that were sent together are still taken to be served together.
pub const LEAST_DELAY_MS: f64 = 1.0;

/// A model batches if this share of its calls ended with others, beyond the chance that two calls at work have of that.
const LEAST_BATCHED: f64 = 0.01;
const CHANCE_TO_END_TOGETHER: f64 = 0.02;

/// A batch counts with at most this many times the median of its size, and batches vary by at least this share.
const STRAY: f64 = 4.0;
const LEAST_SPREAD: f64 = 0.02;
/// A size's time is taken to be within so many standard errors of its own mean.
const OFF_THE_LINE: f64 = 2.0;

/// The size of each call's batch. A stated size may count the frames of one request, so the calls that the traces
/// show together are preferred. A replica had at most `at_once` batches at work.
pub fn sizes(calls: &[&ServedCall], at_once: usize, is_sampled: bool) -> Vec<usize> {
    let part =
        |test: fn(&ServedCall) -> bool| share(calls.iter().map(|call| test(call))).unwrap_or(0.0);
    // Calls may end together by chance, but not also begin together.
    let by_chance = CHANCE_TO_END_TOGETHER * at_once.saturating_sub(1) as f64;
    let mut surely_batched = calls.iter().filter(|call| call.split && call.batch_members > 1);
    let size: fn(&ServedCall) -> usize = match () {
        _ if is_sampled && part(|call| call.batch == 1) > 0.02 => {
            |call| (call.batch as usize).clamp(1, MAX_BATCH)
        }
        _ if surely_batched.nth(LEAST_CALLS - 1).is_some()
            || part(|call| call.batch_members > 1) > LEAST_BATCHED + by_chance =>
        {
            |call| usize::from(call.batch_members).min(MAX_BATCH)
        }
        _ => |_| 1,
    };
    calls.iter().map(|call| size(call)).collect()
}

/// A call that was served alone has waited out the delay, and the luckiest of them for nothing else.
pub fn delay_ms<'a>(sized: impl Iterator<Item = (usize, &'a ServedCall)>) -> f64 {
    let alone = sized.filter(|(size, _)| *size == 1).map(|(_, call)| call.wait_ms);
    quantile(&mut Vec::from_iter(alone), 0.05).unwrap_or(0.0).max(LEAST_DELAY_MS)
}

/// The mean time of the batches of one size.
struct Mean {
    size: f64,
    ms: f64,
    error: f64,
}

impl Mean {
    /// `times` has an entry for each call. A median would not do, since a batch averages its calls' sizes.
    fn of(size: usize, times: Vec<f64>) -> Option<Mean> {
        let most = STRAY * typical(times.clone())?;
        let times = times.iter().map(|ms| ms.min(most));
        let (ms, batches) = (mean(times.clone())?, times.len() as f64 / size as f64);
        let variance = mean(times.map(|own| (own - ms).powi(2)))?.max((LEAST_SPREAD * ms).powi(2));
        Some(Mean { size: size as f64, ms, error: (variance / batches).sqrt() })
    }
}

/// The straight line that passes nearest to the means, each by its own error.
fn line(means: &[Mean]) -> impl Fn(f64) -> f64 + use<> {
    let sum = |term: &dyn Fn(&Mean) -> f64| {
        means.iter().map(|it| term(it) / it.error.powi(2)).sum::<f64>()
    };
    let (size, ms) = (sum(&|it| it.size) / sum(&|_| 1.0), sum(&|it| it.ms) / sum(&|_| 1.0));
    let slope = sum(&|it| (it.size - size) * (it.ms - ms)) / sum(&|it| (it.size - size).powi(2));
    move |at| ms + slope * (at - size)
}

/// How a batch's time grows with its size, from 1. It never falls, and never grows faster than the size.
///
/// The largest batches decide what a replica can take, and are the rarest. So each size has the time that
/// a line through all gives it, unless its own is clearly off that.
pub fn growth(times: impl Iterator<Item = (usize, f64)>, largest: usize) -> Vec<f64> {
    let mut by_size = vec![Vec::new(); largest + 1];
    times.for_each(|(size, ms)| by_size[size].push(ms));
    let means = by_size.into_iter().enumerate().filter_map(|(size, times)| Mean::of(size, times));
    let means = Vec::from_iter(means);
    if means.len() < 2 {
        return (1..=largest).map(|size| size as f64).collect();
    }
    let line = line(&means);
    let known = Vec::from_iter(means.iter().map(|own| {
        let leeway = OFF_THE_LINE * own.error;
        (own.size, line(own.size).clamp(own.ms - leeway, own.ms + leeway))
    }));
    let at = |size: f64| {
        let before =
            known.partition_point(|point| point.0 <= size).saturating_sub(1).min(known.len() - 2);
        let [(a, low), (b, high)] = [known[before], known[before + 1]];
        (low + (high - low) * (size - a) / (b - a)).max(low * size.min(a) / a)
    };
    let grown = (1..=largest).scan(1.0, |before: &mut f64, size| {
        *before = (at(size as f64) / at(1.0)).clamp(*before, size as f64);
        Some(*before)
    });
    grown.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each row is a size, a number of batches and their mean time. They are in turn a fifth below and above it.
    fn grown(rows: &[(usize, usize, f64)]) -> f64 {
        let calls = rows.iter().flat_map(|&(size, batches, ms)| {
            (0..batches * size).map(move |call| (size, ms * [0.8, 1.2][call / size % 2]))
        });
        growth(calls, 4)[3]
    }

    #[test]
    fn a_few_slow_batches_do_not_bend_the_line_and_many_do() {
        let with = |batches| grown(&[(1, 4000, 100.0), (2, 2000, 150.0), (4, batches, 290.0)]);
        assert!(
            (with(4) - 2.5).abs() < 0.02 && (with(2000) - 2.9).abs() < 0.06,
            "{:?}",
            [4, 2000].map(with)
        );
    }

    #[test]
    fn batches_of_one_size_show_no_saving() {
        assert_eq!(grown(&[(4, 100, 300.0)]), 4.0);
    }
}
