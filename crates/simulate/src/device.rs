//! One GPU during a run. The batches on it share its time evenly.

use crate::cluster::Card;

/// The driver holds the mean power over about this long within the limit.
const POWER_WINDOW_S: f64 = 4.0;

#[derive(Debug, Default)]
pub struct Device {
    /// Each replica that is using it, and the seconds of work that it has left.
    jobs: Vec<(usize, f64)>,
    speed: f64,
    updated_s: f64,
    recent_util: f64,
    /// It counts the updates, so that a plan made before the last one can be dropped.
    pub epoch: u64,
    /// Each change of the share of its clock that its usual power limit allows.
    paces: Vec<(f64, f64)>,
}

impl Device {
    /// Brings it up to the present, and gives the replicas whose work is done.
    pub fn update(
        &mut self,
        now: f64,
        card: &Card,
        slowdown: f64,
        new_job: Option<(usize, f64)>,
    ) -> Vec<usize> {
        let (passed_s, was_busy) = (now - self.updated_s, f64::from(!self.jobs.is_empty()));
        self.recent_util +=
            (was_busy - self.recent_util) * (1.0 - (-passed_s / POWER_WINDOW_S).exp());
        self.jobs.iter_mut().for_each(|job| job.1 -= passed_s * self.speed);
        let finished = self.jobs.extract_if(.., |job| job.1 < 1e-7).map(|job| job.0).collect();
        self.jobs.extend(new_job);
        let pace = card.pace_at(self.recent_util / slowdown);
        if pace != self.pace(now) {
            self.paces.push((now, pace));
        }
        (self.speed, self.updated_s) = (pace / (slowdown * self.jobs.len().max(1) as f64), now);
        self.epoch += 1;
        finished
    }

    /// When the next batch will be done, if nothing changes.
    pub fn next_end_s(&self) -> Option<f64> {
        let least = self.jobs.iter().map(|job| job.1).reduce(f64::min)?;
        Some(self.updated_s + least / self.speed)
    }

    /// The share of its clock that its usual power limit allowed at a moment.
    pub fn pace(&self, seconds: f64) -> f64 {
        let before = &self.paces[..self.paces.partition_point(|change| change.0 <= seconds)];
        before.last().map_or(1.0, |change| change.1)
    }
}
