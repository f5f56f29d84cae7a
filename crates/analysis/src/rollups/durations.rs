//! Exact percentiles of many lists of durations, found without putting the lists together.

use gpublame_telemetry::stats::rounded;
use gpublame_telemetry::time::ms;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::findings::Latency;

/// Durations in order, each as the bits of its milliseconds. Those of a number that is not negative sort as it does.
pub struct Durations(Box<[u32]>);

impl Durations {
    pub fn of(durations_ns: impl Iterator<Item = i64>) -> Durations {
        let mut bits: Box<[u32]> =
            durations_ns.map(|ns| (ms(ns.max(0)) as f32).to_bits()).collect();
        bits.sort_unstable();
        Durations(bits)
    }

    fn count_below(&self, bits: u32) -> usize {
        self.0.partition_point(|&own| own < bits)
    }
}

/// The steps between them are stored, since those take half the room.
impl Serialize for Durations {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut last = 0;
        serializer.collect_seq(self.0.iter().map(|&bits| bits - std::mem::replace(&mut last, bits)))
    }
}

impl<'de> Deserialize<'de> for Durations {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (mut all, mut last) = (Box::<[u32]>::deserialize(deserializer)?, 0u32);
        for step in &mut all {
            last = last.saturating_add(*step);
            *step = last;
        }
        Ok(Durations(all))
    }
}

/// The duration that has so many before it. It is found a bit at a time, from the highest.
fn ranked_ms(lists: &[&Durations], rank: usize) -> f64 {
    let count_below = |bits| lists.iter().map(|list| list.count_below(bits)).sum::<usize>();
    let with_bit = |found: u32, bit: u32| match found | 1 << bit {
        higher if count_below(higher) <= rank => higher,
        _ => found,
    };
    f32::from_bits((0..u32::BITS).rev().fold(0, with_bit)).into()
}

impl Latency {
    /// A percentile that falls between two durations is interpolated.
    pub(super) fn of(lists: &[&Durations]) -> Latency {
        let count: usize = lists.iter().map(|list| list.0.len()).sum();
        let at = |share: f64| {
            let place = count.checked_sub(1)? as f64 * share;
            let [low, high] =
                [place.floor(), place.ceil()].map(|rank| ranked_ms(lists, rank as usize));
            Some(rounded(f64::from((low + place.fract() * (high - low)) as f32)))
        };
        Latency { p50_ms: at(0.5), p95_ms: at(0.95), p99_ms: at(0.99) }
    }
}

#[cfg(test)]
mod tests {
    use gpublame_telemetry::stats::quantile;
    use gpublame_telemetry::time::MILLISECOND;
    use xxhash_rust::xxh3::xxh3_64_with_seed;

    use super::*;

    #[test]
    fn the_percentiles_of_cached_lists_are_those_of_all_their_durations_together() {
        for seed in 0..200 {
            let draw = |what: u64, below: u64| xxh3_64_with_seed(&what.to_le_bytes(), seed) % below;
            // Few different values make many ties, and some lists are empty.
            let values = [1, 3, 9000][seed as usize % 3];
            let list = |at: u64| {
                Vec::from_iter((0..draw(at, 40)).map(|n| draw(100 * at + n, values) as u32))
            };
            let lists = Vec::from_iter((1..=draw(0, 6)).map(list));
            let cached = Vec::from_iter(lists.iter().map(|list| {
                let own = Durations::of(list.iter().map(|&ms| i64::from(ms) * MILLISECOND));
                postcard::from_bytes(&postcard::to_stdvec(&own).unwrap()).unwrap()
            }));
            let Latency { p50_ms, p95_ms, p99_ms } = Latency::of(&Vec::from_iter(&cached));
            let expected = [0.5, 0.95, 0.99].map(|share| quantile(&mut lists.concat(), share));
            assert_eq!([p50_ms, p95_ms, p99_ms], expected.map(|ms| ms.map(rounded)), "{seed}");
        }
    }
}
