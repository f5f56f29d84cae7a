//! What the traces of one root operation show of their own flaws. Doubts about the counts come from here.

use std::collections::BTreeMap;

use gpublame_telemetry::time::{MILLISECOND, MINUTE, Window};
use serde::{Deserialize, Serialize};

/// The thresholds that people give a tail sampler are round, so only these leading digits are tried.
const ROUND_THRESHOLDS: [u32; 12] = [100, 120, 150, 200, 250, 300, 400, 500, 600, 700, 750, 800];
/// A tail sampler is noticed if it keeps at most one in so many of the fast traces.
const LEAST_STEP: f64 = 3.0;
/// The step must lie this many standard deviations beyond chance, since dozens of thresholds are tried.
const SIGNIFICANCE: f64 = 4.0;
/// With fewer traces just under a threshold, those above it may be a cluster of their own, such as timeouts.
const LEAST_BELOW: f64 = 8.0;

/// Something that is counted of traces.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Flaw {
    /// The request shared its trace with others.
    SharesATrace,
    /// A consumer's span ended before the work on its message began.
    UntracedWork,
    /// It has the configured key's attribute and no usable hash of it.
    Unhashed,
    /// A key is configured, and none of its spans has that attribute.
    Keyless,
    /// It is a session of one request.
    Alone,
    /// It is a session that began as others do, and that its applicant left.
    Abandoned,
}

/// The flaws of some traces, and their durations.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Flaws {
    /// Only the minutes that have a flaw are listed.
    by_minute: BTreeMap<(Flaw, i64), usize>,
    /// How many traces that state no weight took so many milliseconds, cut to three digits.
    durations: BTreeMap<u32, usize>,
}

impl Flaws {
    /// Counts a flaw of the trace that began at a time.
    pub fn note(&mut self, flaw: Flaw, start_ns: i64) {
        *self.by_minute.entry((flaw, start_ns.div_euclid(MINUTE))).or_default() += 1;
    }

    /// Counts the duration of a trace whose sampling is not stated.
    pub fn note_duration(&mut self, duration_ns: i64) {
        let ms = u32::try_from(duration_ns / MILLISECOND).unwrap_or(0);
        let unit = 10u32.pow(ms.checked_ilog10().unwrap_or(0).saturating_sub(2));
        *self.durations.entry(ms / unit * unit).or_default() += 1;
    }

    /// Adds the counts of other traces.
    pub fn add(&mut self, other: &Flaws) {
        for (&key, count) in &other.by_minute {
            *self.by_minute.entry(key).or_default() += count;
        }
        for (&ms, count) in &other.durations {
            *self.durations.entry(ms).or_default() += count;
        }
    }

    /// How many traces have a flaw, in the minutes that a window touches.
    pub fn count(&self, flaw: Flaw, window: Window) -> usize {
        let minutes =
            window.since.div_euclid(MINUTE)..=window.until.saturating_sub(1).div_euclid(MINUTE);
        let own =
            self.by_minute.iter().filter(|(key, _)| key.0 == flaw && minutes.contains(&key.1));
        own.map(|(_, count)| count).sum()
    }

    /// The duration in milliseconds above which traces are suddenly commoner, and by what factor.
    /// No service behaves so by itself, and a tail sampler does.
    pub fn tail_step(&self) -> Option<(f64, f64)> {
        let thresholds =
            [1, 10, 100].into_iter().flat_map(|unit| ROUND_THRESHOLDS.map(|digits| digits * unit));
        let steps = thresholds.filter_map(|ms| Some((f64::from(ms), self.step_at(ms)?)));
        steps.max_by(|a, b| a.1.total_cmp(&b.1))
    }

    fn step_at(&self, threshold_ms: u32) -> Option<f64> {
        // These are the traces in each twentieth of the threshold, from four below it to four above.
        let bins: [f64; 8] = std::array::from_fn(|bin| {
            let edge = |bin: usize| threshold_ms * (16 + bin as u32) / 20;
            self.durations.range(edge(bin)..edge(bin + 1)).map(|(_, &count)| count as f64).sum()
        });
        let [farthest, far, near, below, above, next, ..] = bins;
        let level = (farthest + far + near + below) / 4.0;
        let is_beyond_chance = above - below >= SIGNIFICANCE * (above + below).sqrt();
        // The flank of a peak rises before the threshold, and a narrow cluster ends soon after it.
        let is_sudden = below <= farthest.max(far) + 2.0 * level.sqrt() && next <= 1.5 * above;
        let lasts = bins[4..].iter().all(|&count| count >= above / 4.0);
        let step = above / below.max(level).max(1.0);
        (4.0 * level >= LEAST_BELOW && is_beyond_chance && is_sudden && lasts && step >= LEAST_STEP)
            .then_some(step)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The quantiles of a log-logistic distribution, which has a long tail as latencies do.
    fn durations_ms(median: f64, shape: f64, count: u32) -> impl Iterator<Item = f64> {
        (1..count).map(move |rank| median * (f64::from(rank) / f64::from(count - rank)).powf(shape))
    }

    fn step(durations_ms: impl Iterator<Item = f64>) -> Option<f64> {
        let mut flaws = Flaws::default();
        durations_ms.for_each(|ms| flaws.note_duration((ms * 1e6) as i64));
        flaws.tail_step().map(|(threshold_ms, _)| threshold_ms)
    }

    #[test]
    fn a_sampler_that_keeps_all_slow_traces_shows_at_its_threshold() {
        let all = durations_ms(2000.0, 0.25, 20_000).enumerate();
        let kept = all.filter(|(rank, ms)| *ms >= 4000.0 || rank % 10 == 0);
        assert_eq!(step(kept.map(|(_, ms)| ms)), Some(4000.0));
    }

    #[test]
    fn no_peak_and_no_cluster_of_timeouts_is_taken_for_a_sampler() {
        for shape in [0.005, 0.02, 0.05, 0.1, 0.3] {
            for median in (900..2200).step_by(13) {
                let peak = durations_ms(f64::from(median), shape, 20_000);
                assert_eq!(step(peak), None, "{median} {shape}");
            }
        }
        let timeouts = durations_ms(30.0, 0.2, 2000).map(|ms| 5000.0 + ms);
        assert_eq!(step(durations_ms(3000.0, 0.2, 20_000).chain(timeouts)), None);
    }
}
