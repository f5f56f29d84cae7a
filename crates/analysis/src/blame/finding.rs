//! A cause, how sure it is, and the words that go with it.

use serde::{Deserialize, Serialize};

use crate::reduce::Name;

/// Why a stage was slow.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// GPU work slowed while the GPU was slowed for heat.
    ThermalThrottle,
    /// GPU work slowed while its clock was held down for power.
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
            Cause::PowerCap => "held down for power",
            Cause::VramPressure => "out of memory",
            Cause::NoisyNeighbour => "shared with untraced work",
            Cause::Saturation => "more calls than capacity",
            Cause::SlowerVersion => "slower version",
            Cause::ColdStart => "cold start",
            Cause::NotGpu => "not the GPU",
            Cause::Unknown => "unknown",
        }
    }

    /// Whether the fault is one GPU's, as against a whole model's or a service's.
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

#[derive(Debug, Clone)]
pub struct Finding {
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
            cause,
            confidence,
            gpu: None,
            replica: None,
            evidence,
            next_step,
            everyday: false,
        }
    }

    /// Adds a reason for which the finding is not certain.
    pub fn doubt(&mut self, sentence: &str) {
        self.confidence = self.confidence.min(Confidence::Medium);
        self.evidence = format!("{} {sentence}", self.evidence);
    }
}
