//! Dynamic batches: which calls formed one, how long the server waits for one to fill, and what it costs.

use gpublame_attribution::replicas::ServedCall;
use gpublame_telemetry::stats::{quantile, share};

use super::{LEAST_CALLS, typical};

const MAX_BATCH: usize = 256;
/// Where no span shows the wait, calls that were sent together are still taken to be served together.
const LEAST_DELAY_MS: f64 = 1.0;

/// A model batches if this share of its calls ended with others, beyond the chance that two calls at work have of that.
const LEAST_BATCHED: f64 = 0.01;
const CHANCE_TO_END_TOGETHER: f64 = 0.02;

pub type Size = fn(&ServedCall) -> usize;

/// A stated size may count the frames of one request. It is a batch of calls where traces show such.
/// A replica had at most `at_once` batches at work.
pub fn size(calls: &[&ServedCall], at_once: usize, is_sampled: bool) -> Size {
    let part =
        |test: fn(&ServedCall) -> bool| share(calls.iter().map(|call| test(call))).unwrap_or(0.0);
    // Calls may end together by chance, but not also begin together.
    let by_chance = CHANCE_TO_END_TOGETHER * at_once.saturating_sub(1) as f64;
    let surely_batched = calls.iter().filter(|call| call.split && call.batch_members > 1).count();
    match () {
        _ if is_sampled && part(|call| call.batch == 1) > 0.02 => {
            |call| (call.batch as usize).clamp(1, MAX_BATCH)
        }
        _ if part(|call| call.batch_members > 1) > LEAST_BATCHED + by_chance
            || surely_batched >= LEAST_CALLS =>
        {
            |call| usize::from(call.batch_members).min(MAX_BATCH)
        }
        _ => |_| 1,
    }
}

/// A call that was served alone has waited out the delay, and the luckiest of them for nothing else.
pub fn delay_ms(calls: &[&ServedCall], size: Size) -> f64 {
    let alone = calls.iter().filter(|call| size(call) == 1).map(|call| call.wait_ms);
    quantile(&mut Vec::from_iter(alone), 0.05).unwrap_or(0.0).max(LEAST_DELAY_MS)
}

/// How a batch's time grows with its size, from 1. It never falls, and never grows faster than the size.
pub fn growth(times: impl Iterator<Item = (usize, f64)>, largest: usize) -> Vec<f64> {
    let mut by_size = vec![Vec::new(); largest + 1];
    times.for_each(|(size, ms)| by_size[size].push(ms));
    let known = by_size.into_iter().enumerate();
    let known = Vec::from_iter(known.filter_map(|(size, times)| Some((size, typical(times)?))));
    let at = |size: usize| {
        let before = known.partition_point(|point| point.0 <= size).saturating_sub(1);
        match known[before.min(known.len().saturating_sub(2))..] {
            [(a, low), (b, high), ..] => {
                let on_the_line = low + (high - low) * (size as f64 - a as f64) / (b - a) as f64;
                on_the_line.max(low * size.min(a) as f64 / a as f64)
            }
            _ => size as f64,
        }
    };
    let grown = (1..=largest).scan(1.0, |before: &mut f64, size| {
        *before = (at(size) / at(1)).clamp(*before, size as f64);
        Some(*before)
    });
    grown.collect()
}
