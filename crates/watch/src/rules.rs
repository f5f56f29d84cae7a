//! The kinds of alert, and their settings.

use gpublame_telemetry::time::{MINUTE, parse_duration};
use serde::{Deserialize, Deserializer, Serialize};

/// How urgent an alert is.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// It never fires.
    Off,
    /// It can wait for a weekly review.
    Info,
    /// It can wait for working hours.
    Warning,
    /// It pages.
    Critical,
}

impl Severity {
    /// The name in labels and in the config.
    pub fn name(self) -> &'static str {
        match self {
            Severity::Off => "off",
            Severity::Info => "info",
            Severity::Warning => "warning",
            Severity::Critical => "critical",
        }
    }
}

/// When an alert fires. What the two figures mean is said at each [`Kind`].
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct Rule {
    pub threshold: f64,
    pub duration_ns: i64,
    pub severity: Severity,
}

/// What the config changes of a rule.
#[derive(Debug, Default, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Change {
    #[serde(deserialize_with = "threshold")]
    threshold: Option<f64>,
    #[serde(deserialize_with = "duration")]
    duration: Option<i64>,
    severity: Option<Severity>,
}

fn threshold<'de, D: Deserializer<'de>>(from: D) -> Result<Option<f64>, D::Error> {
    let value = f64::deserialize(from)?;
    if (0.0..1e7).contains(&value) {
        Ok(Some(value))
    } else {
        Err(serde::de::Error::custom("expected a number from 0 up"))
    }
}

fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<Option<i64>, D::Error> {
    match String::deserialize(from)?.as_str() {
        "0" | "0s" | "0m" => Ok(Some(0)),
        text => parse_duration(text)
            .map(|ns| Some(ns.min(7 * 24 * 60 * MINUTE)))
            .map_err(serde::de::Error::custom),
    }
}

macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident $name:ident $action:literal $threshold:literal $minutes:literal $severity:ident,)*) => {
        /// A kind of alert.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
        #[serde(rename_all = "snake_case")]
        pub enum Kind { $($(#[$doc])* $kind,)* }

        impl Kind {
            /// Every kind.
            pub const ALL: [Kind; [$($action),*].len()] = [$(Kind::$kind),*];

            /// The name that scripts see.
            pub fn name(self) -> &'static str { match self { $(Kind::$kind => stringify!($name),)* } }

            /// What to do about it.
            pub fn action(self) -> &'static str { match self { $(Kind::$kind => $action,)* } }
        }

        /// The `[alerts]` table of the config.
        #[derive(Debug, Default, Clone, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Rules {
            /// The Alertmanager that `serve` tells.
            pub alertmanager: Option<String>,
            /// The webhook that `serve` tells.
            pub webhook: Option<String>,
            /// Its format, where its address does not show that.
            pub webhook_format: Option<crate::notify::Format>,
            #[serde(deserialize_with = "duration")]
            resolve_after: Option<i64>,
            least_breaches: Option<u32>,
            failure_rate: Change,
            $($name: Change,)*
        }

        impl Rules {
            /// The rule for a kind.
            #[inline]
            pub fn of(&self, kind: Kind) -> Rule {
                match kind {
                    $(Kind::$kind => Rule {
                        threshold: self.$name.threshold.unwrap_or($threshold),
                        duration_ns: self.$name.duration.unwrap_or($minutes * MINUTE),
                        severity: self.$name.severity.unwrap_or(Severity::$severity),
                    },)*
                }
            }
        }
    };
}

kinds! {
    /// Utilisation is below the threshold, averaged over the duration.
    GpuUtilLow gpu_util_low "consider_consolidation" 30.0 30 Info,
    /// Utilisation is above the threshold for the duration.
    GpuUtilHigh gpu_util_high "scale_out" 90.0 5 Warning,
    /// The percentage of memory in use is above the threshold for the duration.
    VramUsage vram_usage "alert_memory_pressure" 85.0 0 Warning,
    /// The temperature in °C is above the threshold for the duration.
    Temperature temperature "alert_thermal_throttle" 83.0 0 Warning,
    /// Memory has grown by the threshold in MiB, at an even pace, for longer than a warm-up of the duration.
    VramLeak vram_leak "find_leak" 128.0 15 Warning,
    /// A leak would fill the memory within the threshold in minutes, and has been so for the duration.
    VramExhaustion vram_exhaustion "restart_worker" 30.0 0 Critical,
    /// The GPU is throttled for more than the threshold's percentage of its busy time, over the duration.
    SilentThrottling silent_throttling "check_cooling_and_power" 50.0 2 Warning,
    /// A new XID code has appeared. It stays firing for the duration.
    Xid xid "inspect_gpu" 0.0 10 Critical,
    /// More than the threshold's percentage of the verifications of the last duration missed the budget.
    BreachRate breach_rate "analyze_breaches" 5.0 5 Critical,
    /// A GPU, a scrape target or the traces have been silent for the duration.
    TelemetryGone telemetry_gone "check_telemetry" 0.0 5 Warning,
}

/// Any alert. Programs match on [`Kind`], so that never gains a variant.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Alert {
    /// One of the ten kinds.
    Of(Kind),
    /// More than the threshold's percentage of the verifications of the last duration failed.
    FailureRate,
}

impl From<Kind> for Alert {
    fn from(kind: Kind) -> Alert {
        Alert::Of(kind)
    }
}

impl Serialize for Alert {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(self.name())
    }
}

impl Alert {
    /// Every alert.
    pub fn all() -> impl Iterator<Item = Alert> {
        Kind::ALL.into_iter().map(Alert::Of).chain([Alert::FailureRate])
    }

    /// Its kind, or the nearest one.
    pub fn kind(self) -> Kind {
        if let Alert::Of(kind) = self { kind } else { Kind::BreachRate }
    }

    /// The name that scripts see.
    pub fn name(self) -> &'static str {
        if let Alert::Of(kind) = self { kind.name() } else { "failure_rate" }
    }

    /// What to do about it.
    pub fn action(self) -> &'static str {
        if let Alert::Of(kind) = self { kind.action() } else { "analyze_failures" }
    }
}

impl Rules {
    /// The rule for any alert. That for failures has the defaults of that for breaches.
    pub fn rule(&self, alert: Alert) -> Rule {
        let Alert::Of(kind) = alert else {
            return Rules { breach_rate: self.failure_rate.clone(), ..Rules::default() }
                .of(Kind::BreachRate);
        };
        self.of(kind)
    }

    /// An alert resolves once its condition has been gone for this long, so that it does not flap.
    pub fn resolve_after_ns(&self) -> i64 {
        self.resolve_after.unwrap_or(2 * MINUTE)
    }

    /// `breach_rate` needs at least this many breaches, and `failure_rate` as many failures, so that thin traffic fires neither.
    pub fn least_breaches(&self) -> u32 {
        self.least_breaches.unwrap_or(3)
    }
}
