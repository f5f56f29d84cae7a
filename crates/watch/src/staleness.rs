//! Notices that a source has stopped sending. It follows the wall clock, since no timestamps arrive then.

use gpublame_telemetry::text::millis;
use gpublame_telemetry::time::{HOUR, SECOND, ms};

use crate::firing::{AlertState, Alerter, Finding};
use crate::{Alert, Subject};

/// A GPU or a target that has been silent for this much longer than the alert's duration has been
/// taken out of service, and is forgotten.
pub const FORGET_NS: i64 = HOUR;

#[derive(Debug, Default)]
pub struct Staleness {
    pub last_seen_ns: i64,
    /// The running mean of the time between two arrivals, and the number of arrivals.
    every_ns: f64,
    arrivals: u32,
}

impl Staleness {
    /// The state of a source that is expected from now on, even if it never sends anything.
    pub fn expected(clock: i64) -> Staleness {
        Staleness { last_seen_ns: clock, every_ns: 0.0, arrivals: u32::MAX }
    }

    pub fn observe(&mut self, clock: i64) {
        if clock - self.last_seen_ns < SECOND / 10 {
            return;
        }
        if self.arrivals > 0 {
            self.every_ns += ((clock - self.last_seen_ns) as f64 - self.every_ns)
                / f64::from(self.arrivals.min(20));
        }
        (self.last_seen_ns, self.arrivals) = (clock, self.arrivals.saturating_add(1));
    }

    /// Whether the source has been silent for the alert's duration, and for `intervals` of its usual ones.
    pub fn is_gone(&self, alerter: &Alerter, clock: i64, intervals: f64) -> bool {
        let duration_ns = alerter.rules.of(Alert::TelemetryGone).duration_ns;
        let longest_gap_ns = duration_ns.max((intervals * self.every_ns) as i64);
        self.arrivals >= 3 && clock - self.last_seen_ns > longest_gap_ns
    }

    pub fn is_forgotten(&self, alerter: &Alerter, clock: i64) -> bool {
        clock - self.last_seen_ns > alerter.rules.of(Alert::TelemetryGone).duration_ns + FORGET_NS
    }

    pub fn judge(
        &self,
        alerter: &mut Alerter,
        state: &mut AlertState,
        clock: i64,
        intervals: f64,
        who: impl FnOnce() -> (String, Subject),
    ) {
        let began = self.is_gone(alerter, clock, intervals).then_some(self.last_seen_ns);
        state.set(alerter, Alert::TelemetryGone, clock, began, || {
            let ((name, subject), silent_ms) = (who(), ms(clock - self.last_seen_ns));
            Finding {
                subject,
                value: silent_ms / 1e3,
                summary: format!("Nothing has come from {name} for {}.", millis(silent_ms)),
                ..Finding::default()
            }
        });
    }
}
