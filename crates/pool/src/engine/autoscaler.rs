//! Kubernetes' horizontal pod autoscaler, on the utilisation of GPUs or on the length of the queue.

use std::collections::VecDeque;

use crate::cluster::Deployment;

/// The exported autoscalers average their metric over this many seconds.
pub const METRIC_WINDOW_S: u32 = 120;
/// A new replica takes minutes to load its model, so one is given up only after a quiet of this many seconds.
pub const SCALE_DOWN_AFTER_S: u32 = 600;
/// These are Kubernetes' defaults: how often it looks, how far off its target it lets the metric be, and
/// the pods that it may add at once where that is more than doubling.
pub const SYNC_MS: f64 = 15_000.0;
const TOLERANCE: f64 = 0.1;
const STEP_UP: usize = 4;

/// What an autoscaler looks at.
#[derive(Debug, Default, Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Signal {
    /// The share of the time for which a pod's GPUs are busy.
    #[default]
    Utilisation,
    /// The calls that wait or work at a pod. By Little's law, that is the time of the calls that ended in a second.
    Queue,
}

/// One deployment's autoscaler during a run.
#[derive(Clone)]
pub struct Controller {
    pub deployment: Deployment,
    pub devices: Vec<usize>,
    pub signal: Signal,
    /// The value to hold that at.
    pub target: f64,
    pub min: usize,
    pub max: usize,
    pub start_up_ms: f64,
    pub gpus_a_pod: f64,
    pub ready: usize,
    /// When each pod that is starting will be ready.
    pub starting: VecDeque<f64>,
    /// The last looks: the time, and the devices' busy time or the calls' time by then.
    pub readings: VecDeque<(f64, f64)>,
    /// The pods that each of the last looks asked for.
    pub wishes: VecDeque<usize>,
}

fn push_within<T>(last: &mut VecDeque<T>, seconds: u32, value: T) {
    last.push_back(value);
    last.drain(..last.len().saturating_sub((f64::from(seconds) * 1e3 / SYNC_MS) as usize + 1));
}

impl Controller {
    /// Takes a look, and gives the pods that are ready.
    pub fn sync(&mut self, now_ms: f64, busy_ms: f64) -> usize {
        while self.starting.pop_front_if(|ready_ms| *ready_ms <= now_ms).is_some() {
            self.ready += 1;
        }
        push_within(&mut self.readings, METRIC_WINDOW_S, (now_ms, busy_ms));
        let ((then_ms, before_ms), pods) = (self.readings[0], self.ready + self.starting.len());
        let devices_a_pod = match self.signal {
            Signal::Utilisation => self.devices.len() as f64 / self.max as f64,
            Signal::Queue => 1.0,
        };
        let needed = (busy_ms - before_ms) / (now_ms - then_ms) / devices_a_pod / self.target;
        let is_near = now_ms == then_ms || (needed / pods as f64 - 1.0).abs() <= TOLERANCE;
        let wish = if is_near {
            pods
        } else {
            (needed.ceil() as usize).min((2 * pods).max(pods + STEP_UP))
        };
        let wish = wish.clamp(self.min, self.max);
        push_within(&mut self.wishes, SCALE_DOWN_AFTER_S, wish);

        let kept = pods.min(self.wishes.iter().copied().max().unwrap_or(pods));
        self.ready = self.ready.min(kept);
        self.starting.resize(kept.max(wish) - self.ready, now_ms + self.start_up_ms);
        self.ready
    }

    pub fn rented_gpus(&self) -> f64 {
        (self.ready + self.starting.len()) as f64 * self.gpus_a_pod
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pods that are ready each minute, while the work would keep so many GPUs busy in each.
    fn pods(work: &[f64]) -> Vec<usize> {
        let mut controller = Controller {
            deployment: vec![0],
            devices: (0..10).collect(),
            signal: Signal::Utilisation,
            target: 0.5,
            min: 2,
            max: 10,
            start_up_ms: 120_000.0,
            gpus_a_pod: 1.0,
            ready: 2,
            starting: VecDeque::new(),
            readings: VecDeque::new(),
            wishes: VecDeque::new(),
        };
        let mut busy_ms = 0.0;
        let looks = (0..4 * work.len()).map(|look| {
            let ready = controller.sync(look as f64 * SYNC_MS, busy_ms);
            busy_ms += SYNC_MS * work[look / 4].min(ready as f64);
            ready
        });
        Vec::from_iter(looks).into_iter().step_by(4).collect()
    }

    #[test]
    fn pods_come_after_their_start_up_and_go_after_a_long_quiet() {
        let ready = pods(&[&[1.0; 3][..], &[2.0; 7], &[0.2; 15]].concat());
        assert_eq!(ready[..6], [2; 6]);
        assert_eq!(ready[7..20], [4; 13]);
        assert_eq!(ready[23..], [2; 2]);
    }

    #[test]
    fn a_metric_within_a_tenth_of_the_target_changes_nothing() {
        assert_eq!(pods(&[1.09; 10]), [2; 10]);
        assert_eq!(pods(&[1.11; 10])[9], 3);
    }
}
