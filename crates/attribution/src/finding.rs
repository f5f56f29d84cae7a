//! A cause, how sure it is, and the numbers and sentences that go with it.

use serde::{Deserialize, Serialize};

use gpublame_trace::Name;

/// Why a stage was slow.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// GPU work slowed while the GPU was slowed for heat.
    ThermalThrottle,
    /// GPU work slowed while its clock was lowered to keep within its power limit.
    PowerCap,
    /// GPU work slowed while memory had run out.
    VramPressure,
    /// GPU work slowed while work that no trace accounts for used that GPU.
    NoisyNeighbour,
    /// Replicas worked at their usual speed, and more traced work came than they could serve.
    Saturation,
    /// A model's new version takes longer than the one before it.
    SlowerVersion,
    /// A replica was slow in its first calls, and then recovered.
    ColdStart,
    /// The time went to a stage without a model, or to host work while the GPU sat idle.
    NotGpu,
    /// The evidence is missing or does not decide.
    Unknown,
}

impl Cause {
    /// The name that scripts see.
    pub fn name(self) -> &'static str {
        match self {
            Cause::ThermalThrottle => "thermal_throttle",
            Cause::PowerCap => "power_cap",
            Cause::VramPressure => "vram_pressure",
            Cause::NoisyNeighbour => "noisy_neighbour",
            Cause::Saturation => "saturation",
            Cause::SlowerVersion => "slower_version",
            Cause::ColdStart => "cold_start",
            Cause::NotGpu => "not_gpu",
            Cause::Unknown => "unknown",
        }
    }

    /// The name that people see.
    pub fn title(self) -> &'static str {
        match self {
            Cause::ThermalThrottle => "throttled for heat",
            Cause::PowerCap => "throttled for power",
            Cause::VramPressure => "out of memory",
            Cause::NoisyNeighbour => "shared with untraced work",
            Cause::Saturation => "more calls than capacity",
            Cause::SlowerVersion => "slower version",
            Cause::ColdStart => "cold start",
            Cause::NotGpu => "not the GPU",
            Cause::Unknown => "unknown",
        }
    }

    /// Whether the fault lay in a GPU itself.
    pub fn is_gpu_fault(self) -> bool {
        self.is_reported_by_the_gpu() || self == Cause::NoisyNeighbour
    }

    /// Whether a GPU's own samples state it, so that few calls are enough to show it.
    pub(crate) fn is_reported_by_the_gpu(self) -> bool {
        match self {
            Cause::ThermalThrottle | Cause::PowerCap | Cause::VramPressure => true,
            Cause::NoisyNeighbour
            | Cause::Saturation
            | Cause::SlowerVersion
            | Cause::ColdStart
            | Cause::NotGpu
            | Cause::Unknown => false,
        }
    }

    /// The cause of time that was spent outside all known model calls.
    pub(crate) fn outside_calls(may_hide_a_model: bool) -> Cause {
        if may_hide_a_model { Cause::Unknown } else { Cause::NotGpu }
    }

    /// Whether breaches with this cause are told apart by GPU. The others are a whole model's or a service's.
    pub fn is_of_a_gpu(self) -> bool {
        !matches!(self, Cause::Saturation | Cause::SlowerVersion | Cause::NotGpu)
    }
}

/// How far an answer can be relied on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Confidence {
    /// A lead, or no answer.
    Low,
    /// The best reading of indirect or divided evidence.
    Medium,
    /// One stage and one cause stand out, and the evidence for the cause is direct.
    High,
}

impl Confidence {
    /// The name that scripts and people see.
    pub fn name(self) -> &'static str {
        match self {
            Confidence::Low => "low",
            Confidence::Medium => "medium",
            Confidence::High => "high",
        }
    }

    pub(crate) fn high_if(sure: bool) -> Confidence {
        if sure { Confidence::High } else { Confidence::Medium }
    }
}

macro_rules! measurements {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// The numbers that a cause rests on. Each is None where its rule does not use it, or no sample has it.
        #[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
        #[non_exhaustive]
        pub struct Measurements {
            $($(#[$doc])* pub $name: Option<f64>,)*
        }

        impl Measurements {
            /// Each field's name, with a function that reads it.
            pub const COLUMNS: &[(&str, fn(&Measurements) -> Option<f64>)] = &[$((stringify!($name), |all| all.$name),)*];

            pub(crate) fn rounded(self) -> Measurements {
                Measurements { $($name: self.$name.map(crate::stats::rounded),)* }
            }
        }
    };
}

measurements! {
    /// How long the slow work or span took.
    took_ms,
    /// How long it takes in health.
    usual_ms,
    /// How long the call or request waited in a queue.
    wait_ms,
    /// The calls that the model got just before.
    calls_a_second,
    /// The calls that it usually gets.
    usual_calls_a_second,
    /// How many GPU samples the figures below rest on.
    gpu_samples,
    /// The GPU's mean utilisation.
    util_pct,
    /// The share of the time in which a traced call was on the GPU.
    traced_pct,
    /// The median clock while the GPU was busy.
    clock_mhz,
    /// The same in health.
    usual_clock_mhz,
    /// The median temperature while it was busy.
    temp_c,
    /// The median power while it was busy.
    power_w,
    /// The share of the busy time in which it was throttled for heat.
    thermal_throttled_pct,
    /// The share of the busy time in which it was at its power cap.
    power_capped_pct,
    /// The median share of its memory in use.
    vram_pct,
    /// The same in health.
    usual_vram_pct,
}

/// What a rule concludes from a row of evidence.
#[derive(Debug, Clone)]
#[doc(hidden)]
pub struct Finding {
    pub rule: &'static str,
    pub measurements: Measurements,
    pub cause: Cause,
    pub confidence: Confidence,
    pub gpu: Option<Name>,
    /// The replica most to blame, where one is.
    pub replica: Option<Name>,
    pub evidence: String,
    pub next_step: String,
    /// It is the kind of thing that happens all day, and no fault.
    pub everyday: bool,
}

impl Finding {
    /// An unknown cause is never more than a lead.
    pub fn new(
        cause: Cause,
        confidence: Confidence,
        evidence: String,
        next_step: String,
    ) -> Finding {
        let confidence = if cause == Cause::Unknown { Confidence::Low } else { confidence };
        Finding {
            rule: "",
            measurements: Measurements::default(),
            cause,
            confidence,
            gpu: None,
            replica: None,
            evidence,
            next_step,
            everyday: false,
        }
    }

    pub(crate) fn unknown(evidence: String, next_step: String) -> Finding {
        Finding::new(Cause::Unknown, Confidence::Low, evidence, next_step)
    }

    /// Adds a reason for which the finding is not certain.
    pub fn doubt(&mut self, sentence: &str) {
        self.confidence = self.confidence.min(Confidence::Medium);
        self.evidence = format!("{} {sentence}", self.evidence);
    }
}
