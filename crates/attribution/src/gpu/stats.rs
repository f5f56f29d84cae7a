//! The statistics of a GPU's samples over an interval.
//!
//! This crate only names the [`Interval`]s. The caller joins them to the samples, and hands back
//! [`Joined`]. [`SampleStats`] is stored in profiles, so it is part of the store's format.

use gpublame_telemetry::stats::weighted_quantile;
use gpublame_telemetry::time::Window;
use gpublame_trace::Name;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::thresholds::{MIN_BASELINE_SAMPLES, MIN_UTIL_SAMPLES, MOSTLY_UNTRACED};

/// One GPU's samples within a window.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Interval {
    pub gpu: Name,
    pub window: Window,
}

/// The statistics of each interval that has samples.
#[derive(Default)]
pub struct Joined(pub FxHashMap<Interval, SampleStats>);

impl Joined {
    pub fn get(&self, interval: &Interval) -> SampleStats {
        self.0.get(interval).cloned().unwrap_or_default()
    }
}

/// Shares run from 0 to 1, and each figure is None where no sample has its field.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SampleStats {
    pub samples: usize,
    /// The means of utilisation, and of the share of each sample's second in which a traced call was on the GPU.
    pub util: Option<f64>,
    pub traced_share: Option<f64>,
    /// These three are the fields of a [`UtilisationFit`].
    pub util_per_traced: Option<f64>,
    pub util_during_calls: Option<f64>,
    pub traced_samples: f64,
    /// The samples in seconds that traced calls nearly filled, and in seconds with none; and their mean utilisation.
    pub samples_with_calls: usize,
    pub samples_without_calls: usize,
    pub util_with_calls: Option<f64>,
    pub util_without_calls: Option<f64>,
    /// These six are medians of the samples in which the GPU was busy.
    pub clock_mhz: Option<f64>,
    pub max_clock_mhz: Option<f64>,
    pub temp_c: Option<f64>,
    pub slowdown_temp_c: Option<f64>,
    pub power_w: Option<f64>,
    pub power_limit_w: Option<f64>,
    /// The harmonic mean of the busy clock, by which work slows where the clock swings.
    pub effective_clock_mhz: Option<f64>,
    /// The upper quartile of the busy clock, and its best but for the moments in which the card had just woken.
    pub high_clock_mhz: Option<f64>,
    pub best_clock_mhz: Option<f64>,
    /// The power that it drew when it was busiest, and the highest limit that it had.
    pub top_power_w: Option<f64>,
    pub top_power_limit_w: Option<f64>,
    /// How many samples show more than a trace of utilisation.
    pub used_samples: usize,
    /// The highest utilisation, and the median power of two or more samples that were about as busy.
    pub peak_util: Option<f64>,
    pub peak_power_w: Option<f64>,
    /// The shares of the busy time in which it was throttled for heat, throttled for power, or set by hand.
    pub thermal_share: Option<f64>,
    pub power_share: Option<f64>,
    pub clocks_set_share: Option<f64>,
    /// The share of the busy time in which the power brake was on.
    pub brake_share: Option<f64>,
    /// The lowest clock of any sample, busy or not.
    pub lowest_clock_mhz: Option<f64>,
    /// The medians of the memory in use, and of the times at which that was read.
    pub vram_share: Option<f64>,
    pub vram_used_mib: Option<f64>,
    pub vram_time_s: Option<f64>,
    /// These two show whether any sample, busy or not, has a clock or throttle reasons.
    pub any_clock_mhz: Option<f64>,
    pub any_reasons: Option<f64>,
}

/// A regression of utilisation on traced GPU work.
#[derive(Debug, Clone, Copy)]
pub struct UtilisationFit {
    /// All utilisation over all traced time. It holds when samples are stale, but not when traces are sampled.
    pub overall: f64,
    /// Utilisation in the very seconds of traced work. It holds under sampling.
    pub during_calls: f64,
    /// How many samples' worth of traced work it rests on.
    pub support: f64,
}

type Figure = fn(&SampleStats) -> Option<f64>;
type Weight = fn(&SampleStats) -> f64;

impl SampleStats {
    pub fn fit(&self) -> Option<UtilisationFit> {
        Some(UtilisationFit {
            overall: self.util_per_traced?,
            during_calls: self.util_during_calls?,
            support: self.traced_samples,
        })
    }

    /// Whether far more work ran on the GPU than traces show, as when they are sampled.
    pub fn is_mostly_untraced(&self) -> bool {
        self.fit().is_some_and(|fit| {
            fit.overall > MOSTLY_UNTRACED && fit.support >= MIN_UTIL_SAMPLES as f64
        })
    }

    /// Whether utilisation bears out that the calls ran on this GPU, if the samples can tell.
    pub fn follows_the_calls(&self) -> Option<bool> {
        let has_enough =
            self.samples_with_calls.min(self.samples_without_calls) >= 2 * MIN_BASELINE_SAMPLES;
        let (with, without) =
            self.util_with_calls.zip(self.util_without_calls).filter(|_| has_enough)?;
        match with {
            _ if with >= 1.5 * without && with - without >= 0.1 => Some(true),
            // A GPU that is idle under a call did not run it. Anything between may be stale samples.
            _ if with < 0.02 => Some(false),
            _ => None,
        }
    }

    /// As it would be if each traced call stood for `weight` calls.
    pub fn weighted(&self, weight: f64) -> SampleStats {
        SampleStats {
            traced_share: self.traced_share.map(|share| (share * weight).min(1.0)),
            util_per_traced: self.util_per_traced.map(|ratio| ratio / weight),
            ..self.clone()
        }
    }

    /// The statistics of several intervals together. A median is that of their medians.
    pub fn pooled(all: &[&SampleStats]) -> SampleStats {
        let pairs = |figure: Figure, weight: Weight| {
            let pairs = all.iter().filter_map(move |own| Some((figure(own)?, weight(own))));
            pairs.filter(|(_, weight)| *weight > 0.0)
        };
        let mean = |figure: Figure, weight: Weight| {
            let total: f64 = pairs(figure, weight).map(|(_, weight)| weight).sum();
            (total > 0.0).then(|| {
                pairs(figure, weight).map(|(value, weight)| value * weight).sum::<f64>() / total
            })
        };
        let quantile = |figure: Figure, weight: Weight, share: f64| {
            let mut sorted = Vec::from_iter(pairs(figure, weight));
            sorted.sort_by(|a, b| a.0.total_cmp(&b.0));
            weighted_quantile(&sorted, |pair| pair.1, share).map(|pair| pair.0)
        };
        let every: Weight = |own| own.samples as f64;
        let busy: Weight =
            |own| if own.util.is_some() { own.used_samples } else { own.samples } as f64;
        let traced: Weight = |own| own.traced_samples;
        let median = |figure: Figure| quantile(figure, busy, 0.5);
        let highest = |figure: Figure| all.iter().filter_map(|own| figure(own)).reduce(f64::max);
        let sum = |count: fn(&SampleStats) -> usize| all.iter().map(|own| count(own)).sum();
        SampleStats {
            samples: sum(|own| own.samples),
            util: mean(|own| own.util, every),
            traced_share: mean(|own| own.traced_share, every),
            util_per_traced: mean(|own| own.util_per_traced, traced),
            util_during_calls: mean(|own| own.util_during_calls, traced),
            traced_samples: all.iter().map(|own| own.traced_samples).sum(),
            samples_with_calls: sum(|own| own.samples_with_calls),
            samples_without_calls: sum(|own| own.samples_without_calls),
            util_with_calls: mean(|own| own.util_with_calls, |own| own.samples_with_calls as f64),
            util_without_calls: mean(
                |own| own.util_without_calls,
                |own| own.samples_without_calls as f64,
            ),
            clock_mhz: median(|own| own.clock_mhz),
            max_clock_mhz: median(|own| own.max_clock_mhz),
            temp_c: median(|own| own.temp_c),
            slowdown_temp_c: median(|own| own.slowdown_temp_c),
            power_w: median(|own| own.power_w),
            power_limit_w: median(|own| own.power_limit_w),
            effective_clock_mhz: median(|own| own.effective_clock_mhz),
            high_clock_mhz: quantile(|own| own.high_clock_mhz, busy, 0.75),
            best_clock_mhz: highest(|own| own.best_clock_mhz),
            top_power_w: quantile(|own| own.top_power_w, busy, 0.75),
            top_power_limit_w: highest(|own| own.top_power_limit_w),
            used_samples: sum(|own| own.used_samples),
            peak_util: median(|own| own.peak_util),
            peak_power_w: median(|own| own.peak_power_w),
            thermal_share: mean(|own| own.thermal_share, busy),
            power_share: mean(|own| own.power_share, busy),
            clocks_set_share: mean(|own| own.clocks_set_share, busy),
            brake_share: mean(|own| own.brake_share, busy),
            lowest_clock_mhz: quantile(|own| own.lowest_clock_mhz, every, 0.5),
            vram_share: quantile(|own| own.vram_share, every, 0.5),
            vram_used_mib: quantile(|own| own.vram_used_mib, every, 0.5),
            vram_time_s: quantile(|own| own.vram_time_s, every, 0.5),
            any_clock_mhz: highest(|own| own.any_clock_mhz),
            any_reasons: highest(|own| own.any_reasons),
        }
    }
}
