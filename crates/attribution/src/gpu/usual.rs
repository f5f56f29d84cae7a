//! A GPU in health, and at its best.

use gpublame_trace::Name;
use serde::Serialize;

use super::{SampleStats, UtilisationFit};
use crate::thresholds::{EQUALLY_BUSY, MIN_BASELINE_SAMPLES, MIN_UTIL_SAMPLES};

/// What the history says of a GPU around one hour.
#[derive(Debug, Default, Serialize)]
pub struct GpuReference {
    pub card: Option<Name>,
    /// The stretches in which the work on it was at its reference.
    pub usual: SampleStats,
    pub best: BestGpu,
}

/// A GPU while the work on it was at its reference.
#[derive(Debug, Default, Clone)]
pub struct UsualGpu {
    pub clock_mhz: Option<f64>,
    /// The usual clock of other cards of its kind. It is given only where the GPU's own may be wrong.
    pub peers_clock_mhz: Option<f64>,
    /// Its power at the utilisation of [`SampleStats::peak_util`].
    pub power_w: Option<f64>,
    pub top_power_w: Option<f64>,
    pub vram_share: Option<f64>,
    pub thermal_share: f64,
    pub power_share: f64,
    pub fit: Option<UtilisationFit>,
}

/// A GPU at its best. A fault that fills most of its samples leaves this as it was.
#[derive(Debug, Default, Clone, Copy, Serialize)]
pub struct BestGpu {
    pub clock_mhz: Option<f64>,
    pub power_limit_w: Option<f64>,
    /// What it usually draws at work under that limit.
    pub power_w: Option<f64>,
}

impl UsualGpu {
    /// `during` is what it will be compared with.
    pub fn of(usual: &SampleStats, during: &SampleStats) -> UsualGpu {
        if usual.samples < MIN_BASELINE_SAMPLES {
            return UsualGpu::default();
        }
        let has_worked = usual.util.is_none() || usual.used_samples >= MIN_UTIL_SAMPLES;
        let peaks = usual.peak_util.zip(during.peak_util);
        let is_as_busy =
            peaks.is_some_and(|(usual, now)| (usual - now).abs() <= EQUALLY_BUSY * now);
        UsualGpu {
            // It is the upper quartile, in case slow work that no trace saw is among the samples.
            clock_mhz: usual.high_clock_mhz.filter(|_| has_worked),
            peers_clock_mhz: None,
            power_w: usual.peak_power_w.filter(|_| has_worked && is_as_busy),
            top_power_w: usual.top_power_w,
            vram_share: usual.vram_share,
            thermal_share: usual.thermal_share.unwrap_or(0.0),
            power_share: usual.power_share.unwrap_or(0.0),
            fit: usual.fit(),
        }
    }
}

impl BestGpu {
    pub fn of(stats: &SampleStats) -> BestGpu {
        BestGpu {
            clock_mhz: stats.best_clock_mhz,
            power_limit_w: stats.top_power_limit_w,
            power_w: stats.power_w.filter(|_| stats.power_limit_w == stats.top_power_limit_w),
        }
    }

    pub fn or_better(self, other: BestGpu) -> BestGpu {
        let is_less_limited =
            (other.power_limit_w, other.power_w) > (self.power_limit_w, self.power_w);
        BestGpu {
            clock_mhz: self.clock_mhz.into_iter().chain(other.clock_mhz).reduce(f64::max),
            ..if is_less_limited { other } else { self }
        }
    }
}
