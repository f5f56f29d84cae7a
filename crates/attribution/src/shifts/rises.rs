//! Finds the stretches in which more was seen than chance would give, with Page's CUSUM for counts.

use std::ops::Range;

/// The search is tuned to a rise of this ratio. A larger one is found sooner, and a smaller one if it lasts.
const TUNED_RATIO: f64 = 1.2;
/// A rise has ended when the odds for it have fallen by this much from their peak, in logarithms.
const RELAPSE: f64 = 6.0;
/// A rise must lie this many standard deviations above what was expected. An hour of random arrivals
/// seldom holds one.
const DEVIATIONS: f64 = 4.0;
/// A rise's height at one observation is taken from so many on each side.
const NEIGHBOURS: usize = 20;

/// Counts whose variance is what was expected. Other figures are scaled so that the same holds.
#[derive(Debug, Clone, Copy)]
pub struct Observation {
    pub time_ns: i64,
    pub seen: f64,
    pub expected: f64,
}

fn sums(all: &[Observation]) -> [f64; 2] {
    [
        all.iter().map(|own| own.seen).sum(),
        all.iter().map(|own| own.expected).sum::<f64>().max(1e-9),
    ]
}

/// By how many times more was seen than expected.
pub fn ratio(all: &[Observation]) -> f64 {
    let [seen, expected] = sums(all);
    seen / expected
}

/// By how many standard deviations. Twice the root of a count has a deviation of 1, even where it is small.
pub fn deviations(seen: f64, expected: f64) -> f64 {
    2.0 * (seen.sqrt() - expected.sqrt())
}

/// For each observation's time, the share of what was seen around it that was expected.
pub fn expected_shares(all: &[Observation]) -> Vec<(i64, f64)> {
    let near = |at: usize| &all[at.saturating_sub(NEIGHBOURS)..all.len().min(at + NEIGHBOURS + 1)];
    let starts = (0..all.len()).step_by(NEIGHBOURS / 4);
    starts.map(|at| (all[at].time_ns, ratio(near(at)).recip().min(1.0))).collect()
}

/// The logarithm of the odds that an observation gives for a rise of some ratio.
fn odds(own: &Observation, ratio: f64, log_ratio: f64) -> f64 {
    own.seen * log_ratio - own.expected * (ratio - 1.0)
}

/// The run with the best odds for a rise of some ratio.
fn likeliest(all: &[Observation], ratio: f64) -> Range<usize> {
    let log_ratio = ratio.ln();
    let mut best = (0.0, 0..0);
    let mut first = 0;
    let mut score = 0.0;
    for (at, own) in all.iter().enumerate() {
        score += odds(own, ratio, log_ratio);
        if score <= 0.0 {
            (first, score) = (at + 1, 0.0);
        } else if score > best.0 {
            best = (score, first..at + 1);
        }
    }
    best.1
}

/// The runs of observations, in order, in which more was seen than chance explains.
pub fn rises(all: &[Observation]) -> Vec<Range<usize>> {
    let log_ratio = TUNED_RATIO.ln();
    let mut found = Vec::new();
    let mut first = 0;
    while first < all.len() {
        let mut score = 0.0;
        let mut peak = (0.0, first);
        for (at, own) in all.iter().enumerate().skip(first) {
            score += odds(own, TUNED_RATIO, log_ratio);
            if score > peak.0 {
                peak = (score, at + 1);
            }
            if score <= 0.0 || score < peak.0 - RELAPSE {
                break;
            }
        }
        let mut run = first..peak.1;
        first = peak.1.max(first + 1);
        // Most runs have so little in them that no part of them could count.
        if run.is_empty() || deviations(sums(&all[run.clone()])[0], 0.0) < DEVIATIONS {
            continue;
        }
        // The edges are drawn again for the height that the run really has.
        for _ in 0..2 {
            let within = likeliest(&all[run.clone()], ratio(&all[run.clone()]).max(TUNED_RATIO));
            run = run.start + within.start..run.start + within.end;
        }
        let [seen, expected] = sums(&all[run.clone()]);
        if deviations(seen, expected) >= DEVIATIONS {
            first = run.end;
            found.push(run);
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Arrivals at random, at a multiple of the expected rate that depends on how many came before.
    fn arrivals(count: usize, rate: impl Fn(usize) -> f64) -> Vec<Observation> {
        let arrival = |at: usize| {
            let uniform = xxhash_rust::xxh3::xxh3_64(&at.to_le_bytes()) as f64 / u64::MAX as f64;
            Observation { time_ns: at as i64, seen: 1.0, expected: -uniform.ln() / rate(at) }
        };
        (0..count).map(arrival).collect()
    }

    #[test]
    fn random_arrivals_have_no_rise() {
        assert_eq!(rises(&arrivals(3000, |_| 1.0)), []);
    }

    #[test]
    fn a_sharp_burst_and_a_mild_long_rise_are_both_found() {
        let rate = |at| match at {
            500..560 => 4.0,
            2000..5000 => 1.18,
            _ => 1.0,
        };
        let found = rises(&arrivals(6000, rate));
        let covered = |range: Range<usize>| {
            range.filter(|at| found.iter().any(|run| run.contains(at))).count()
        };
        assert!(covered(500..560) >= 50 && covered(2000..5000) >= 2000, "{found:?}");
        assert!(covered(600..1800) < 100, "{found:?}");
    }
}
