//! The kinds of alert, and their settings.

use gpublame_telemetry::time::{MINUTE, parse_duration};
use serde::{Deserialize, Deserializer, Serialize};

/// How urgent an alert is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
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

/// When an alert fires. What the two figures mean is said at each [`Alert`].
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

fn one_or_more<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected an address, or a list of them")]
    enum Addresses {
        One(String),
        Several(Vec<String>),
    }
    Ok(match Addresses::deserialize(from)? {
        Addresses::One(address) => vec![address],
        Addresses::Several(addresses) => addresses,
    })
}

macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident $name:ident $action:literal $threshold:literal $minutes:literal $severity:ident,)*) => {
        /// A kind of alert.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum Alert { $($(#[$doc])* $kind,)* }

        impl Alert {
            /// Every kind.
            pub const ALL: [Alert; [$($action),*].len()] = [$(Alert::$kind),*];

            /// The name that scripts see.
            pub fn name(self) -> &'static str { match self { $(Alert::$kind => stringify!($name),)* } }

            /// What to do about it.
            pub fn action(self) -> &'static str { match self { $(Alert::$kind => $action,)* } }
        }

        /// The `[alerts]` table of the config.
        #[derive(Debug, Default, Clone, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Rules {
            /// The Alertmanagers that `serve` tells.
            #[serde(deserialize_with = "one_or_more")]
            pub alertmanager: Vec<String>,
            /// What an alert's command needs in order to find the same store and give the same answer.
            #[serde(skip)]
            pub command_flags: String,
            /// The address of the folder of `nightly`, with no `/` at its end.
            #[serde(skip)]
            pub base_url: Option<String>,
            /// The webhook that `serve` tells.
            pub webhook: Option<String>,
            /// Its format, where its address does not show that.
            pub webhook_format: Option<crate::notify::Format>,
            #[serde(deserialize_with = "duration")]
            resolve_after: Option<i64>,
            least_breaches: Option<u32>,
            /// Every other kind is off.
            #[serde(skip)]
            only: Option<Alert>,
            $($name: Change,)*
        }

        impl Rules {
            /// The rule for a kind.
            #[inline]
            pub fn of(&self, kind: Alert) -> Rule {
                match kind {
                    $(Alert::$kind => Rule {
                        threshold: self.$name.threshold.unwrap_or($threshold),
                        duration_ns: self.$name.duration.unwrap_or($minutes * MINUTE),
                        severity: match self.only {
                            Some(only) if only != kind => Severity::Off,
                            _ => self.$name.severity.unwrap_or(Severity::$severity),
                        },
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
    /// More than the threshold's percentage of the verifications of the last duration failed.
    FailureRate failure_rate "analyze_failures" 5.0 5 Critical,
    /// The error budget is spent more than the threshold times too fast, over the duration and over its last twelfth.
    BurnRate burn_rate "analyze_breaches" 2.0 360 Critical,
}

impl Alert {
    /// Whether it is about a share of the verifications, for which the analysis can find a cause.
    pub fn is_a_rate(self) -> bool {
        matches!(self, Alert::BreachRate | Alert::FailureRate)
    }
}

impl Rules {
    /// The rules for a named objective beside the main one. Only `burn_rate` follows it.
    pub fn for_another_objective(&self) -> Rules {
        Rules { only: Some(Alert::BurnRate), ..self.clone() }
    }

    /// The flags of an alert's command, which name its objective once.
    pub fn flags_for(&self, slo: Option<&str>) -> String {
        let flag = slo.map(|name| format!(" --slo {name}"));
        let flag = flag.filter(|flag| !self.command_flags.contains(flag));
        self.command_flags.clone() + &flag.unwrap_or_default()
    }

    pub(crate) fn watches_gpus(&self) -> bool {
        self.only.is_none()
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

impl Alert {
    /// Its name for people.
    pub fn title(self) -> &'static str {
        match self {
            Alert::GpuUtilLow => "GPU idle",
            Alert::GpuUtilHigh => "GPU busy",
            Alert::VramUsage => "Memory nearly full",
            Alert::Temperature => "Temperature",
            Alert::VramLeak => "Memory leak",
            Alert::VramExhaustion => "Memory running out",
            Alert::SilentThrottling => "Throttling",
            Alert::Xid => "GPU error",
            Alert::BreachRate => "Breach rate",
            Alert::FailureRate => "Failure rate",
            Alert::BurnRate => "Error budget",
            Alert::TelemetryGone => "Telemetry gone",
        }
    }
}

impl Rules {
    /// The address of an objective's trend page, if the config has a base URL.
    pub fn page_of(&self, slo: Option<&str>) -> Option<String> {
        let folder = slo.map(|name| format!("slos/{name}/")).unwrap_or_default();
        self.base_url.as_ref().map(|base| format!("{base}/{folder}index.html"))
    }
}
