//! A GPU whose batches slow one another, and which may slow as it gets busier.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::learn::ClockCurve;

#[derive(Default)]
pub struct Device {
    /// How many batches its servers can put on it at once.
    pub concurrency: usize,
    pub interference: f64,
    pub clocks: Option<ClockCurve>,
    /// The weighted time in which a batch was on it.
    pub busy_ms: f64,
    /// It rises with each change, which makes the events that were planned before stale.
    pub version: u32,
    /// The work that a batch present all along would have done by `since`.
    progress: f64,
    since: f64,
    /// The share of the last moments in which it was busy.
    lately: f64,
    /// Each batch, by the progress at which it ends. The bits of a number that is not negative sort as it does.
    running: BinaryHeap<Reverse<(u64, u32)>>,
}

impl Device {
    /// Whether a batch's time is known when it begins.
    pub fn is_simple(&self) -> bool {
        self.concurrency == 1 && self.clocks.is_none()
    }

    fn stretch(&self) -> f64 {
        1.0 + self.interference * self.running.len().saturating_sub(1) as f64
    }

    /// Brings it up to now. The time since the last change counts `weight` times.
    pub fn advance(&mut self, now: f64, weight: f64) {
        let (passed, busy) = (now - self.since, f64::from(!self.running.is_empty()));
        self.progress += busy * passed / self.stretch();
        self.busy_ms += busy * passed * weight;
        if let Some(clocks) = self.clocks {
            self.lately = busy + (self.lately - busy) * (-passed / clocks.memory_ms).exp();
        }
        self.since = now;
    }

    pub fn take_on(&mut self, batch: u32, work_ms: f64) {
        let work_ms = work_ms * self.clocks.map_or(1.0, |clocks| clocks.slowness(self.lately));
        self.running.push(Reverse(((self.progress + work_ms.max(0.0)).to_bits(), batch)));
    }

    /// Takes off the batch that ends first.
    pub fn let_go(&mut self) -> Option<u32> {
        self.running.pop().map(|Reverse((_, batch))| batch)
    }

    /// When the next batch ends, if nothing changes until then.
    pub fn next_end(&mut self) -> Option<f64> {
        self.version = self.version.wrapping_add(1);
        let &Reverse((bits, _)) = self.running.peek()?;
        Some(self.since + (f64::from_bits(bits) - self.progress) * self.stretch())
    }
}
