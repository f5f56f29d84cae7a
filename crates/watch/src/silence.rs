//! Notices that a source has stopped. It follows the clock, since a silent source has no times.

use gpublame_telemetry::text::millis;
use gpublame_telemetry::time::{HOUR, SECOND, ms};

use crate::firing::{Board, Finding, Latch};
use crate::{Kind, Subject};

/// A GPU or a target that has been silent for this much longer than the alert's duration has been
/// taken out of service, and is forgotten.
pub const FORGET_NS: i64 = HOUR;

#[derive(Debug, Default)]
pub struct Silence {
    pub heard_ns: i64,
    /// The running mean of the time between two signs of life, and how many there have been.
    every_ns: f64,
    signs: u32,
}

impl Silence {
    /// One that is expected from now on, whether or not it ever comes.
    pub fn expected(clock: i64) -> Silence {
        Silence { heard_ns: clock, every_ns: 0.0, signs: u32::MAX }
    }

    pub fn hear(&mut self, clock: i64) {
        if clock - self.heard_ns < SECOND / 10 {
            return;
        }
        if self.signs > 0 {
            self.every_ns +=
                ((clock - self.heard_ns) as f64 - self.every_ns) / f64::from(self.signs.min(20));
        }
        (self.heard_ns, self.signs) = (clock, self.signs.saturating_add(1));
    }

    /// Whether it has missed the alert's duration, and so many of its usual intervals.
    pub fn is_gone(&self, board: &Board, clock: i64, intervals: f64) -> bool {
        self.signs >= 3
            && clock - self.heard_ns
                > board
                    .rules
                    .of(Kind::TelemetryGone)
                    .duration_ns
                    .max((intervals * self.every_ns) as i64)
    }

    pub fn is_forgotten(&self, board: &Board, clock: i64) -> bool {
        clock - self.heard_ns > board.rules.of(Kind::TelemetryGone).duration_ns + FORGET_NS
    }

    pub fn judge(
        &self,
        board: &mut Board,
        latch: &mut Latch,
        clock: i64,
        intervals: f64,
        who: impl FnOnce() -> (String, Subject),
    ) {
        let began = self.is_gone(board, clock, intervals).then_some(self.heard_ns);
        latch.set(board, Kind::TelemetryGone, clock, began, || {
            let ((name, subject), silent_ms) = (who(), ms(clock - self.heard_ns));
            Finding {
                subject,
                value: silent_ms / 1e3,
                summary: format!("Nothing has come from {name} for {}.", millis(silent_ms)),
                ..Finding::default()
            }
        });
    }
}
