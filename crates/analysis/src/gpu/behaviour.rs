//! Finds a process's GPU by correlating its busy time with each GPU's utilisation.
//!
//! Stages that run side by side get the same requests at the same moments, and all follow the day's
//! load, so a high correlation proves nothing. The process must explain utilisation that no other
//! process and no slow trend explains (a partial correlation), and no other GPU may fit nearly as well.

use gpublame_telemetry::stats::{Stretches, median};
use gpublame_telemetry::time::{MILLISECOND, SECOND, Window};

/// Busy time is kept in steps of this, and a sample's utilisation is that of the second before it.
const STEP_NS: i64 = 100 * MILLISECOND;
/// A sample may be as old as its interval when it is stamped, and its host's clock may be a little
/// behind. Lags between those bounds are tried in steps of this.
const LAG_STEP_NS: i64 = 300 * MILLISECOND;
const LAGS_NS: (i64, i64) = (-900 * MILLISECOND, 30 * SECOND);
/// Load that changes over this long is the same for all replicas.
const TREND_NS: i64 = 30 * SECOND;
/// With fewer samples a GPU is not tried, and more than the second number show no more.
const SAMPLES: (usize, usize) = (16, 600);
/// How many standard errors a correlation must lie above zero. The best of a hundred lags on a hundred
/// GPUs reaches four by chance. The second is for a partial correlation, where no search is made.
const SIGNIFICANCE: (f64, f64) = (5.0, 3.5);
/// A partial correlation below this is the noise of two measures of one load, however significant.
const LEAST_PARTIAL: f64 = 0.3;
/// The process, alone or with one that shares the GPU, must correlate this well with utilisation.
/// A stage that merely comes after the GPU's own stays below it.
const LEAST_FIT: f64 = 0.75;
/// How many standard errors the GPU must lead another that also passes.
const LEAD: f64 = 4.0;

#[derive(Debug, Clone, Copy)]
pub struct Sample {
    pub time_ns: i64,
    pub util: f64,
}

/// When a process was busy.
pub struct Activity {
    /// From its first work to its last.
    life: Window,
    /// The steps of busy time from the start of its life to each step.
    sums: Vec<f32>,
}

impl Activity {
    pub fn of(busy: Vec<(i64, i64)>, within: Window) -> Activity {
        let (since, until) =
            busy.iter().fold((i64::MAX, i64::MIN), |(a, b), it| (a.min(it.0), b.max(it.1)));
        let (life, busy) = (Window { since, until }.intersect(within), Stretches::from_iter(busy));
        let steps = (0..=life.length() / STEP_NS + 1)
            .map(|step| busy.within(life.since, life.since + step * STEP_NS));
        Activity { life, sums: steps.map(|ns| ns as f32 / STEP_NS as f32).collect() }
    }

    /// The share of the time from `start` to `end` in which it was busy.
    fn share(&self, start: i64, end: i64) -> f64 {
        let sum = |time: i64| {
            self.sums[((time - self.life.since + STEP_NS / 2) / STEP_NS)
                .clamp(0, self.sums.len() as i64 - 1) as usize]
        };
        f64::from(sum(end) - sum(start)) * STEP_NS as f64 / (end - start) as f64
    }

    /// Its share of the second that each sample covers.
    fn at(&self, samples: &[Sample], lag_ns: i64) -> Vec<f64> {
        samples
            .iter()
            .map(|sample| self.share(sample.time_ns - lag_ns - SECOND, sample.time_ns - lag_ns))
            .collect()
    }
}

/// Pearson's correlation, or 0 where either side is constant.
fn correlation(xs: &[f64], ys: &[f64]) -> f64 {
    let [mean_x, mean_y] = [xs, ys].map(|values| values.iter().sum::<f64>() / values.len() as f64);
    let (mut xx, mut yy, mut xy) = (0.0, 0.0, 0.0);
    for (x, y) in xs.iter().zip(ys).map(|(x, y)| (x - mean_x, y - mean_y)) {
        (xx, yy, xy) = (xx + x * x, yy + y * y, xy + x * y);
    }
    if xx > 1e-6 && yy > 1e-6 { (xy / (xx * yy).sqrt()).clamp(-0.9999, 0.9999) } else { 0.0 }
}

/// A process against one GPU, at the lag that fits best.
struct Fit {
    gpu: usize,
    samples: Vec<Sample>,
    utils: Vec<f64>,
    lag_ns: i64,
    r: f64,
}

impl Fit {
    fn of(process: &Activity, gpu: usize, all: &[Sample]) -> Option<Fit> {
        let from = |time| all.partition_point(|sample| sample.time_ns < time);
        let own = all
            .get(from(process.life.since)..from(process.life.until))
            .filter(|own| own.len() >= SAMPLES.0)?;
        let every_ns = median(
            own.windows(2).take(SAMPLES.1).map(|pair| (pair[1].time_ns - pair[0].time_ns) as f64),
        )? as i64;
        let samples = Vec::from_iter(own.iter().copied().step_by(own.len().div_ceil(SAMPLES.1)));
        let utils = Vec::from_iter(samples.iter().map(|sample| sample.util));
        let lags = (LAGS_NS.0..=every_ns.clamp(SECOND, LAGS_NS.1)).step_by(LAG_STEP_NS as usize);
        let fits = lags.map(|lag_ns| (lag_ns, correlation(&process.at(&samples, lag_ns), &utils)));
        let (lag_ns, r) = fits.max_by(|a, b| a.1.total_cmp(&b.1))?;
        Some(Fit { gpu, samples, utils, lag_ns, r })
    }

    /// A correlation in standard errors, by Fisher's transformation.
    fn score(&self, r: f64) -> f64 {
        r.atanh() * (self.samples.len() as f64 - 4.0).sqrt()
    }

    /// The correlation once a rival's part in both is taken out, and that of the two together.
    fn beside(&self, own: &[f64], rival: &[f64]) -> (f64, f64) {
        let (with_own, with_gpu) = (correlation(own, rival), correlation(rival, &self.utils));
        let partial = (self.r - with_own * with_gpu)
            / ((1.0 - with_own.powi(2)) * (1.0 - with_gpu.powi(2))).sqrt();
        let partial = partial.clamp(-0.9999, 0.9999);
        (partial, (1.0 - (1.0 - with_gpu.max(0.0).powi(2)) * (1.0 - partial.powi(2))).sqrt())
    }

    /// Whether the process explains what nothing else does, and if so how well the GPU is explained.
    fn stands(&self, process: usize, processes: &[&Activity]) -> Option<f64> {
        let own = processes[process].at(&self.samples, self.lag_ns);
        let trend = |sample: &Sample| {
            processes[process].share(sample.time_ns - TREND_NS, sample.time_ns + TREND_NS)
        };
        let is_clear =
            |partial: f64| partial >= LEAST_PARTIAL && self.score(partial) >= SIGNIFICANCE.1;
        if !is_clear(self.beside(&own, &Vec::from_iter(self.samples.iter().map(trend))).0) {
            return None;
        }
        let mut fit = self.r;
        for (_, rival) in processes.iter().enumerate().filter(|(other, _)| *other != process) {
            // The rival may fit best at another lag, as the stage before this one does.
            let lags =
                [Some(self.lag_ns), Fit::of(rival, self.gpu, &self.samples).map(|fit| fit.lag_ns)];
            for lag_ns in lags.into_iter().flatten() {
                let (partial, together) = self.beside(&own, &rival.at(&self.samples, lag_ns));
                if !is_clear(partial) {
                    return None;
                }
                fit = if lag_ns == self.lag_ns { fit.max(together) } else { fit };
            }
        }
        Some(fit)
    }
}

/// The index of the GPU that a process runs on, if one is clear of its rivals. Samples are in the order of time.
pub fn gpu_of(process: usize, processes: &[&Activity], gpus: &[&[Sample]]) -> Option<usize> {
    let fits = gpus
        .iter()
        .enumerate()
        .filter_map(|(gpu, samples)| Fit::of(processes[process], gpu, samples));
    let mut fits = Vec::from_iter(
        fits.filter(|fit| fit.r >= LEAST_PARTIAL && fit.score(fit.r) >= SIGNIFICANCE.1),
    );
    fits.sort_by(|a, b| b.r.total_cmp(&a.r));
    let (best, others) = fits.split_first()?;
    let is_close = |other: &&Fit| best.score(best.r) - best.score(other.r) < LEAD;
    let is_clear = best.score(best.r) >= SIGNIFICANCE.0
        && best.stands(process, processes) >= Some(LEAST_FIT)
        && !others.iter().filter(is_close).any(|other| other.stands(process, processes).is_some());
    is_clear.then_some(best.gpu)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ten minutes of calls of a given length, which come at pseudo-random moments.
    fn calls(seed: u64, delay_ms: i64, ms: i64) -> Vec<(i64, i64)> {
        let start = |n: u64| {
            (xxhash_rust::xxh3::xxh3_64_with_seed(&n.to_le_bytes(), seed) % 600_000) as i64
                + delay_ms
        };
        (0..600).map(|n| (start(n) * MILLISECOND, (start(n) + ms) * MILLISECOND)).collect()
    }

    fn sampled(calls: &[&[(i64, i64)]], every_s: usize, age_s: i64) -> Vec<Sample> {
        let busy = Stretches::from_iter(calls.concat());
        let util =
            |second: i64| (100.0 * busy.share_of((second - 1) * SECOND, second * SECOND)).round();
        (0..600)
            .step_by(every_s)
            .map(|second| Sample { time_ns: second * SECOND, util: util(second - age_s) })
            .collect()
    }

    fn found(processes: &[&[(i64, i64)]], gpus: &[Vec<Sample>]) -> Vec<Option<usize>> {
        let activities =
            Vec::from_iter(processes.iter().map(|calls| Activity::of(calls.to_vec(), Window::ALL)));
        let (activities, gpus) =
            (Vec::from_iter(&activities), Vec::from_iter(gpus.iter().map(Vec::as_slice)));
        (0..processes.len()).map(|process| gpu_of(process, &activities, &gpus)).collect()
    }

    #[test]
    fn stages_side_by_side_each_find_their_own_gpu_even_in_old_samples() {
        let (long, short, other) = (calls(1, 0, 400), calls(1, 0, 200), calls(2, 0, 300));
        for (every_s, age_s) in [(1, 0), (10, 6)] {
            let gpus = [&short, &other, &long].map(|calls| sampled(&[calls], every_s, age_s));
            assert_eq!(found(&[&long, &short, &other], &gpus), [Some(2), Some(0), Some(1)]);
        }
    }

    #[test]
    fn a_process_whose_gpu_has_no_samples_does_not_take_its_neighbours() {
        let (long, short, later) = (calls(1, 0, 400), calls(1, 0, 300), calls(1, 400, 300));
        assert_eq!(
            found(&[&long, &short, &later], &[sampled(&[&long], 1, 0)]),
            [Some(0), None, None]
        );
    }

    #[test]
    fn two_processes_may_share_a_gpu_and_one_with_two_gpus_gets_neither() {
        let (one, two) = (calls(1, 0, 200), calls(2, 0, 200));
        assert_eq!(found(&[&one, &two], &[sampled(&[&one, &two], 1, 0)]), [Some(0), Some(0)]);
        assert_eq!(
            found(&[&[&one[..], &two].concat()], &[sampled(&[&one], 1, 0), sampled(&[&two], 1, 0)]),
            [None]
        );
    }

    #[test]
    fn twins_and_a_handful_of_samples_give_no_match() {
        let one = calls(1, 0, 300);
        assert_eq!(found(&[&one], &[sampled(&[&one], 1, 0), sampled(&[&one], 1, 0)]), [None]);
        assert_eq!(found(&[&one], &[sampled(&[&one], 60, 0)]), [None]);
    }
}
