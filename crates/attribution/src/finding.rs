//! How sure a cause is, and the numbers and sentences that go with it.

use crate::history::Change;
use gpublame_telemetry::time::Window;
use serde::{Deserialize, Serialize};

use gpublame_trace::Name;

pub use crate::cause::{Cause, Reason};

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
        pub struct Measurements {
            $($(#[$doc])* pub $name: Option<f64>,)*
        }

        impl Measurements {
            /// Each field's name, with a function that reads it.
            pub const COLUMNS: &[(&str, fn(&Measurements) -> Option<f64>)] = &[$((stringify!($name), |all| all.$name),)*];

            /// These figures, and where one is missing, the other's.
            pub(crate) fn or(self, other: Measurements) -> Measurements {
                Measurements { $($name: self.$name.or(other.$name),)* }
            }

            pub(crate) fn rounded(self) -> Measurements {
                Measurements { $($name: self.$name.map(gpublame_telemetry::stats::rounded),)* }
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
    /// The calls that the model got in the minute around, or in a surge during all of that.
    calls_a_second,
    /// The calls that it usually gets.
    usual_calls_a_second,
    /// The requests a second that reached the model, verifications or not, and how many usually do.
    verifications_a_second,
    /// See `verifications_a_second`.
    usual_verifications_a_second,
    /// The replicas that served the model.
    replicas,
    /// On how many a replay of its first attempts keeps the objective.
    replicas_needed,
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
    /// The median memory in use.
    vram_used_mib,
    /// The memory that was taken as the fault began.
    vram_taken_mib,
    /// The size of the batch that `took_ms` and `usual_ms` are of, if it held several calls.
    batch,
    /// The XID code with which the GPU failed.
    xid,
}

/// What a rule concludes from a row of evidence.
#[derive(Debug, Clone, Serialize)]
pub struct Finding {
    pub rule: &'static str,
    pub measurements: Measurements,
    pub cause: Cause,
    pub reason: Option<Reason>,
    /// When the fault lasted, where the evidence shows that. It begins at `i64::MIN` if the history does not reach back so far.
    pub fault: Option<Window>,
    /// The id of the lasting change that it is part of.
    pub change_id: Option<String>,
    pub confidence: Confidence,
    pub gpu: Option<Name>,
    /// The replica most to blame, where one is.
    pub replica: Option<Name>,
    pub evidence: String,
    pub next_step: String,
    /// It is the kind of thing that happens all day, and no fault.
    pub everyday: bool,
    /// It is no cause itself: the work was slow, or seemed so, because the pool was busy.
    pub follows_from_load: bool,
}

impl Finding {
    pub fn new(
        reason: Reason,
        confidence: Confidence,
        evidence: String,
        next_step: String,
    ) -> Finding {
        Finding {
            reason: Some(reason),
            confidence,
            ..Finding::without_reason(reason.cause(), evidence, next_step)
        }
    }

    /// Confidence covers the reason too, so this is never sure, and an unknown cause is only a lead.
    pub(crate) fn without_reason(cause: Cause, evidence: String, next_step: String) -> Finding {
        let confidence = if cause == Cause::Unknown { Confidence::Low } else { Confidence::Medium };
        Finding {
            rule: "",
            measurements: Measurements::default(),
            cause,
            reason: None,
            fault: None,
            change_id: None,
            confidence,
            gpu: None,
            replica: None,
            evidence,
            next_step,
            everyday: false,
            follows_from_load: false,
        }
    }

    pub(crate) fn unknown(evidence: String, next_step: String) -> Finding {
        Finding::without_reason(Cause::Unknown, evidence, next_step)
    }

    pub(crate) fn part_of(self, change: &Change) -> Finding {
        let fault = Window { since: change.began_ns.unwrap_or(i64::MIN), ..change.during };
        Finding { fault: Some(fault), change_id: Some(change.id.clone()), everyday: false, ..self }
    }

    /// Adds a reason for which the finding is not certain.
    pub fn doubt(&mut self, sentence: &str) {
        self.confidence = self.confidence.min(Confidence::Medium);
        self.evidence = format!("{} {sentence}", self.evidence);
    }
}
