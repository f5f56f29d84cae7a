//! The one definition of throttled, for the batch job, the live alerts and the exported rules.
//!
//! A GPU reports throttling in two ways. NVML's clock event bits, which DCGM and nvidia-smi pass on
//! unchanged, hold for the moment of the sample. The violation counters add up the time between samples.

use crate::time::SECOND;
use crate::{Field, Values};

/// An idle GPU lowers its clock by itself, so throttling counts only from this utilisation (0 to 1).
pub const BUSY_UTIL: f64 = 0.5;
/// A clock below this share of its usual value has fallen far. Healthy cards that meet their power
/// limit under load lose about a fifth of their clock, which stays above it.
pub const CLOCK_FELL_FAR: f64 = 0.7;

/// Nothing is running.
pub const IDLE: u32 = 0x1;
/// An administrator has set the clocks.
pub const APPLICATION_CLOCKS: u32 = 0x2;
/// The driver holds power at its limit. It flickers on healthy cards under load.
pub const SW_POWER_CAP: u32 = 0x4;
/// The board slowed itself, for heat or for power.
pub const HW_SLOWDOWN: u32 = 0x8;
/// The clock follows another GPU's.
pub const SYNC_BOOST: u32 = 0x10;
/// The driver lowered the clock for heat.
pub const SW_THERMAL: u32 = 0x20;
/// The board lowered the clock for heat.
pub const HW_THERMAL: u32 = 0x40;
/// The power supply asked the board to slow down.
pub const POWER_BRAKE: u32 = 0x80;

/// The bits that mean heat.
pub const THERMAL: u32 = SW_THERMAL | HW_THERMAL;
/// The bits that mean power.
pub const POWER: u32 = SW_POWER_CAP | POWER_BRAKE;

/// A reason for throttling that a GPU reports, both by bits and by a counter.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// The GPU is too hot.
    Thermal,
    /// The GPU is at its power limit, or its power supply asked it to slow down.
    Power,
}

impl Reason {
    /// Every reason.
    pub const ALL: [Reason; 2] = [Reason::Thermal, Reason::Power];

    /// The mask of the clock event bits that report this reason.
    pub fn bits(self) -> u32 {
        match self {
            Reason::Thermal => THERMAL,
            Reason::Power => POWER,
        }
    }

    /// The counter of the seconds for which this reason has held.
    pub fn counter(self) -> Field {
        match self {
            Reason::Thermal => Field::ThermalViolation,
            Reason::Power => Field::PowerViolation,
        }
    }

    /// The share of a sample's time (0 to 1) for which the GPU reported this reason: the larger of
    /// its bit and of its [`counter_share`]. It is None when the GPU reports neither.
    pub fn share(self, sample: &impl Values, counter_share: Option<f64>) -> Option<f64> {
        let by_bit = sample.has_reason(self.bits()).map(f64::from);
        by_bit.into_iter().chain(counter_share).reduce(f64::max)
    }
}

/// The share of the time between two samples (0 to 1) by which a violation counter grew.
/// It is None when no time has passed, or when the counter fell, which means that it was reset.
pub fn counter_share(grown_s: f64, elapsed_ns: i64) -> Option<f64> {
    (grown_s >= 0.0 && elapsed_ns > 0)
        .then(|| (grown_s * SECOND as f64 / elapsed_ns as f64).min(1.0))
}

/// How much of a sample's time a GPU lost to throttling, and why.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Throttled {
    /// The share of the sample's time, from 0 to 1.
    pub share: f64,
    /// The reason, if the GPU was throttled and says why.
    pub reason: Option<Reason>,
}

/// Judges one sample. `counter_share` gives the [`counter_share`] of each reason's counter, and
/// `clock_fell` says that the GPU was busy with its clock below [`CLOCK_FELL_FAR`] of the usual.
///
/// Heat, the power brake and a hardware slowdown always count. The power cap is routine under load,
/// so it counts only when the clock fell. A fallen clock alone counts if the GPU reports no bits.
pub fn throttled(
    sample: &impl Values,
    counter_share: impl Fn(Reason) -> Option<f64>,
    clock_fell: bool,
) -> Throttled {
    let share = |reason: Reason| reason.share(sample, counter_share(reason)).unwrap_or(0.0);
    let has = |bits| sample.has_reason(bits) == Some(true);
    let thermal = share(Reason::Thermal);
    let power = if clock_fell { share(Reason::Power) } else { 0.0 };
    let power = power.max(has(POWER_BRAKE).into());
    let has_no_bits = sample.get(Field::ThrottleReasons).is_none();
    let unexplained = f64::from(has(HW_SLOWDOWN) || (clock_fell && has_no_bits));
    let reason = if thermal >= power { Reason::Thermal } else { Reason::Power };
    let explained = thermal.max(power);
    Throttled { share: explained.max(unexplained), reason: (explained > 0.0).then_some(reason) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::GpuSample;

    fn judge(bits: Option<u32>, counters: [f64; 2], clock_fell: bool) -> (f64, Option<Reason>) {
        let mut sample = GpuSample::default();
        bits.map(|bits| sample.record(Field::ThrottleReasons, bits.into()));
        let found = throttled(&sample, |reason| Some(counters[reason as usize]), clock_fell);
        (found.share, found.reason)
    }

    #[test]
    fn a_reason_holds_for_the_larger_of_its_bit_and_its_counter() {
        assert_eq!(judge(Some(0), [0.4, 0.0], false), (0.4, Some(Reason::Thermal)));
        assert_eq!(judge(Some(SW_THERMAL), [0.4, 0.0], false), (1.0, Some(Reason::Thermal)));
        assert_eq!(Reason::Thermal.share(&GpuSample::default(), None), None);
    }

    #[test]
    fn the_power_cap_counts_only_with_a_fallen_clock_and_the_brake_always() {
        assert_eq!(judge(Some(SW_POWER_CAP), [0.0, 0.9], false), (0.0, None));
        assert_eq!(judge(Some(SW_POWER_CAP), [0.0; 2], true), (1.0, Some(Reason::Power)));
        assert_eq!(judge(Some(0), [0.0, 0.6], true), (0.6, Some(Reason::Power)));
        assert_eq!(judge(Some(POWER_BRAKE), [0.0; 2], false), (1.0, Some(Reason::Power)));
    }

    #[test]
    fn a_hardware_slowdown_or_a_fallen_clock_with_no_bits_has_no_reason() {
        assert_eq!(judge(Some(HW_SLOWDOWN), [0.0; 2], false), (1.0, None));
        assert_eq!(judge(None, [0.0; 2], true), (1.0, None));
        assert_eq!(judge(Some(APPLICATION_CLOCKS), [0.0; 2], true), (0.0, None));
    }

    #[test]
    fn a_counter_that_was_reset_says_nothing_and_none_exceeds_the_time() {
        assert_eq!(counter_share(5.0, 10 * SECOND), Some(0.5));
        assert_eq!(counter_share(-5.0, 10 * SECOND), None);
        assert_eq!(counter_share(5.0, 0), None);
        assert_eq!(counter_share(11.0, 10 * SECOND), Some(1.0));
    }
}
