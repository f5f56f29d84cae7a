//! The one definition of frozen samples, for the batch job and the live alerts.
//!
//! An exporter that has lost its GPU may go on serving its last values. A real power sensor never
//! stands still for long, so readings that repeat to the last digit are missing readings.

use crate::time::MINUTE;
use crate::{Field, Values};

/// Exporters collect as seldom as once a minute, and a range query repeats a scrape until the next one.
const MIN_FROZEN_NS: i64 = 3 * MINUTE;
const MIN_REPEATS: u32 = 6;
/// A source whose power is in whole watts is trusted to vary once it has done so this often.
const MIN_CHANGES: u32 = 10;
const LIVELY: [Field; 5] =
    [Field::Power, Field::Util, Field::Temp, Field::SmClock, Field::VramUsed];

/// Follows one GPU's samples in the order of time.
#[derive(Debug, Default, Clone)]
pub struct Repeats {
    readings: [Option<f64>; LIVELY.len()],
    since_ns: i64,
    repeats: u32,
    changes: u32,
}

impl Repeats {
    /// Adds a sample. If it is frozen, gives the time of the first sample with these readings.
    /// An idle GPU may really stand still, so the caller must know that it had work.
    #[inline]
    pub fn add(&mut self, time_ns: i64, sample: &impl Values) -> Option<i64> {
        let (watts, readings) =
            (sample.stated(Field::Power)?, LIVELY.map(|field| sample.stated(field)));
        if readings != self.readings {
            *self = Repeats {
                readings,
                since_ns: time_ns,
                repeats: 0,
                changes: self.changes.saturating_add(1),
            };
            return None;
        }
        self.repeats = self.repeats.saturating_add(1);
        let is_a_sensor = (2.0 * watts).fract() != 0.0 || self.changes > MIN_CHANGES;
        (is_a_sensor && self.repeats >= MIN_REPEATS && time_ns - self.since_ns >= MIN_FROZEN_NS)
            .then_some(self.since_ns)
    }
}

/// A quick test of a GPU's times and watts, in order. If it fails, [`Repeats`] would find nothing in them.
#[inline]
pub fn may_freeze(power: impl Iterator<Item = (i64, f64)>) -> bool {
    let (mut run, mut longest_ns) = ((0, f64::NAN), 0);
    power.for_each(|(time_ns, watts)| {
        run = if watts == run.1 { run } else { (time_ns, watts) };
        longest_ns = longest_ns.max(time_ns - run.0);
    });
    longest_ns >= MIN_FROZEN_NS
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::GpuSample;
    use crate::time::SECOND;

    /// The second at which samples 10 s apart are first found frozen.
    fn found(watts: impl Fn(i64) -> f64) -> Option<i64> {
        let mut repeats = Repeats::default();
        let seconds = (0..100).map(|n| 10 * n);
        let found = seconds.clone().find(|&second| {
            let mut sample = GpuSample::default();
            sample.record(Field::Power, watts(second));
            repeats.add(second * SECOND, &sample).is_some()
        });
        assert!(found.is_none() || may_freeze(seconds.map(|at| (at * SECOND, watts(at)))));
        found
    }

    #[test]
    fn a_sensor_that_stands_still_for_three_minutes_is_frozen_and_a_slow_exporter_is_not() {
        assert_eq!(found(|_| 71.23), Some(180));
        assert_eq!(found(|second| 71.23 + (second / 170) as f64), None);
    }

    #[test]
    fn whole_watts_count_only_once_they_have_been_seen_to_vary() {
        assert_eq!(found(|_| 70.0), None);
        assert_eq!(found(|second| 70.0 + second.min(200) as f64), Some(380));
    }
}
