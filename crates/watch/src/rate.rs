//! The share of recent verifications that went wrong in one way.

use crate::Rule;
use crate::firing::{AlertState, Alerter};
use crate::sliding_window::SlidingWindow;

/// A firing alert goes on until the rate is below this share of its threshold.
pub const HYSTERESIS: f64 = 0.8;

#[derive(Default)]
pub struct Rate {
    weighted: SlidingWindow,
    pub stored: SlidingWindow,
}

impl Rate {
    pub fn add(&mut self, rule: Rule, clock: i64, went_wrong: bool, count: u32, weight: f64) {
        self.weighted.add(clock, f64::from(went_wrong), weight, rule.duration_ns);
        self.stored.add(clock, f64::from(went_wrong), count.into(), rule.duration_ns);
    }

    pub fn share(&self) -> f64 {
        self.weighted.mean().unwrap_or(0.0)
    }

    pub fn advance(&mut self, rule: Rule, clock: i64) {
        self.weighted.forget(clock - rule.duration_ns);
        self.stored.forget(clock - rule.duration_ns);
    }

    /// Advances the clock. If the rate is too high, gives the time of the first that went wrong.
    pub fn too_high_since(
        &mut self,
        alerter: &Alerter,
        rule: Rule,
        state: &AlertState,
        clock: i64,
    ) -> Option<i64> {
        self.advance(rule, clock);
        let threshold = rule.threshold * if state.is_firing() { HYSTERESIS } else { 1.0 };
        self.weighted.first_positive().filter(|_| {
            100.0 * self.share() > threshold
                && self.stored.sum() >= f64::from(alerter.rules.least_breaches())
        })
    }
}
