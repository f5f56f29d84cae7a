//! Finds a process's GPU by correlating its busy time with each GPU's utilisation.
//!
//! Stages that run side by side get the same requests at the same moments, and all follow the day's
//! load, so a high correlation proves nothing. The process must explain utilisation that no other
//! process and no slow trend explains (a partial correlation), and no other GPU may fit nearly as well.

use std::cell::OnceCell;

use gpublame_telemetry::stats::{IntervalSet, median};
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
/// Beside a process that fits the GPU better, it must explain this much more of the variance. Less may
/// be the other's rounding, which a stage that runs beside it happens to mend.
const LEAST_GAIN: f64 = 0.05;
/// A GPU works no longer than the process that feeds it. Utilisation that rises this many times as
/// steeply as busy time is another's, however well the two correlate.
const STEEPEST: f64 = 2.0;
/// A request that takes this many times as long as most may hang, so samples during it say nothing.
const STUCK: f64 = 8.0;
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
    busy: IntervalSet,
    /// The steps of busy time from the start of its life to each step. Most processes have a label, and need none.
    sums: OnceCell<Vec<f32>>,
    stuck: IntervalSet,
}

impl Activity {
    pub fn of(busy: Vec<(i64, i64)>, within: Window) -> Activity {
        let (since, until) =
            busy.iter().fold((i64::MAX, i64::MIN), |(a, b), it| (a.min(it.0), b.max(it.1)));
        let usual_ns = median(busy.iter().map(|(start, end)| (end - start) as f64)).unwrap_or(0.0);
        let longest_ns = ((STUCK * usual_ns) as i64).max(SECOND);
        let stuck = busy.iter().copied().filter(|(start, end)| end - start > longest_ns).collect();
        let (life, busy) =
            (Window { since, until }.intersect(within), IntervalSet::from_iter(busy));
        Activity { life, busy, sums: OnceCell::new(), stuck }
    }

    fn sums(&self) -> &[f32] {
        self.sums.get_or_init(|| {
            let steps = (0..=self.life.length() / STEP_NS + 1)
                .map(|step| self.busy.within(self.life.since, self.life.since + step * STEP_NS));
            steps.map(|ns| ns as f32 / STEP_NS as f32).collect()
        })
    }

    /// The share of the time from `start` to `end` in which it was busy.
    fn share(&self, start: i64, end: i64) -> f64 {
        let sums = self.sums();
        let sum = |time: i64| {
            let steps = ((time - self.life.since) as f64 / STEP_NS as f64).max(0.0);
            let at = |step: usize| f64::from(sums[step.min(sums.len() - 1)]);
            let (before, after) = (at(steps as usize), at(steps as usize + 1));
            before + (after - before) * steps.fract()
        };
        (sum(end) - sum(start)) * STEP_NS as f64 / (end - start) as f64
    }

    /// The samples that cover no time in which it was stuck, at any lag between two. None if too few are left.
    fn unstuck(
        &self,
        samples: impl Iterator<Item = Sample>,
        lags_ns: (i64, i64),
    ) -> Option<Vec<Sample>> {
        let is_telling = |sample: &Sample| {
            self.stuck.within(sample.time_ns - lags_ns.1 - SECOND, sample.time_ns - lags_ns.0) == 0
        };
        Some(Vec::from_iter(samples.filter(is_telling))).filter(|left| left.len() >= SAMPLES.0)
    }

    /// Its share of the second that each sample covers.
    fn at(&self, samples: &[Sample], lag_ns: i64) -> Vec<f64> {
        samples
            .iter()
            .map(|sample| self.share(sample.time_ns - lag_ns - SECOND, sample.time_ns - lag_ns))
            .collect()
    }
}

fn deviation(values: &[f64]) -> f64 {
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / values.len() as f64).sqrt()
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
        let own = all.get(from(process.life.since)..from(process.life.until))?;
        let every_ns = median(
            own.windows(2).take(SAMPLES.1).map(|pair| (pair[1].time_ns - pair[0].time_ns) as f64),
        )? as i64;
        let oldest_ns = every_ns.clamp(SECOND, LAGS_NS.1);
        let samples = own.iter().copied().step_by(own.len().div_ceil(SAMPLES.1));
        let samples = process.unstuck(samples, (0, oldest_ns))?;
        let utils = Vec::from_iter(samples.iter().map(|sample| sample.util));
        let lags = (LAGS_NS.0..=oldest_ns).step_by(LAG_STEP_NS as usize);
        let fits = lags.map(|lag_ns| (lag_ns, correlation(&process.at(&samples, lag_ns), &utils)));
        let (lag_ns, r) = fits.max_by(|a, b| a.1.total_cmp(&b.1))?;
        Some(Fit { gpu, samples, utils, lag_ns, r })
    }

    /// The same on the samples at which a rival was not stuck, where it has a fair chance.
    fn fair_to(&self, process: &Activity, rival: &Activity) -> Fit {
        let lags_ns = (self.lag_ns - SECOND, self.lag_ns + SECOND);
        let samples = rival.unstuck(self.samples.iter().copied(), lags_ns);
        let samples = samples.unwrap_or_else(|| self.samples.clone());
        let utils = Vec::from_iter(samples.iter().map(|sample| sample.util));
        let r = correlation(&process.at(&samples, self.lag_ns), &utils);
        Fit { samples, utils, r, ..*self }
    }

    /// A correlation in standard errors, by Fisher's transformation.
    fn score(&self, r: f64) -> f64 {
        r.atanh() * (self.samples.len() as f64 - 4.0).sqrt()
    }

    fn is_clear(&self, partial: f64) -> bool {
        partial >= LEAST_PARTIAL && self.score(partial) >= SIGNIFICANCE.1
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
        let trend = Vec::from_iter(self.samples.iter().map(trend));
        let slope = self.r * deviation(&self.utils) / 100.0 / deviation(&own);
        if slope > STEEPEST || !self.is_clear(self.beside(&own, &trend).0) {
            return None;
        }
        let mut fit = self.r;
        for (_, rival) in processes.iter().enumerate().filter(|(other, _)| *other != process) {
            let fair = self.fair_to(processes[process], rival);
            let own = processes[process].at(&fair.samples, self.lag_ns);
            // The rival may fit best at another lag, as the stage before this one does.
            let best = Fit::of(rival, self.gpu, &self.samples).map(|fit| fit.lag_ns);
            for lag_ns in [Some(self.lag_ns), best].into_iter().flatten() {
                let rival = rival.at(&fair.samples, lag_ns);
                let ((partial, together), alone) =
                    (fair.beside(&own, &rival), correlation(&rival, &fair.utils));
                let adds_little = alone > fair.r && together.powi(2) - alone.powi(2) < LEAST_GAIN;
                if !fair.is_clear(partial) || adds_little {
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
        let busy = IntervalSet::from_iter(calls.concat());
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
    fn requests_that_hang_while_the_gpu_idles_do_not_hide_it() {
        let work = calls(1, 0, 150);
        let hangs = (0..20).map(|n| ((100 + 9 * n) * SECOND, (105 + 9 * n) * SECOND));
        let spans = Vec::from_iter(work.iter().copied().chain(hangs));
        // The stage after it counts its finished calls, and so follows the GPU through the hangs.
        for later_ms in [2, 150] {
            let later = calls(1, 150, later_ms);
            assert_eq!(found(&[&spans, &later], &[sampled(&[&work], 1, 0)]), [Some(0), None]);
        }
    }

    #[test]
    fn twins_and_a_handful_of_samples_give_no_match() {
        let one = calls(1, 0, 300);
        assert_eq!(found(&[&one], &[sampled(&[&one], 1, 0), sampled(&[&one], 1, 0)]), [None]);
        assert_eq!(found(&[&one], &[sampled(&[&one], 60, 0)]), [None]);
    }
}
