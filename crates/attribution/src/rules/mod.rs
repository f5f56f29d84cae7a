//! The rules that turn a row of [`Evidence`] into a cause.
//!
//! A rule is a pure function in a file of its own, with its tests. It decides from numbers, and makes
//! its sentences from the same numbers. No threshold proves anything by itself: a GPU at 85 °C may run
//! at its full clock, and runtimes reserve most of the memory on purpose. So a rule about a GPU is
//! asked only once work is known to be slow, and compares the GPU with its healthy self.

mod always_throttled;
mod batch_wait;
mod cold_start;
mod cpu_fallback;
mod evidence;
mod failure;
mod full_pool;
mod gpu_fault;
mod heavier_inputs;
mod host_work;
mod idle_clocks;
mod idle_gpu;
mod imbalance;
mod lone_call;
mod longest_stage;
mod more_calls;
mod noisy_neighbour;
mod out_of_memory;
mod pause;
mod replica_lost;
mod retry_storm;
mod shared_gpu;
mod slow_hop;
mod slow_span;
mod slower_version;
mod surge;
mod throttling;
mod unaccounted_wait;
mod undersized;
mod unexplained;
mod usual_power_limit;
mod wait;

pub use evidence::*;
pub use longest_stage::too_slow_in_health;
pub use wait::*;

use gpublame_telemetry::text::{counted, percent};

use crate::finding::{Cause, Confidence, Finding, Reason};
use crate::slowdowns::Symptom;
use crate::thresholds::{MIN_COVERAGE, MIN_SLOW_CALLS};

/// A rule gives None for evidence that it does not explain, or that is of another kind.
type Rule = fn(Evidence) -> Option<Finding>;

pub const USUAL_POWER_LIMIT: &str = "usual_power_limit";

/// Every rule, under the name that results show. The first that gives a finding wins.
const RULES: &[(&str, Rule)] = &[
    // A replica worked slowly. The GPU's own faults come before a cold start, and a cold start comes
    // before the rest, because loading a model takes memory and leaves the GPU idle.
    ("pause", pause::judge),
    ("idle_clocks", idle_clocks::judge),
    ("throttling", throttling::judge),
    ("slower_version", slower_version::judge),
    ("out_of_memory", out_of_memory::judge),
    ("cold_start", cold_start::judge),
    ("host_work", host_work::judge),
    ("cpu_fallback", cpu_fallback::judge),
    ("low_clock", throttling::judge_without_reason),
    ("idle_gpu", idle_gpu::judge),
    ("noisy_neighbour", noisy_neighbour::judge),
    (USUAL_POWER_LIMIT, usual_power_limit::judge),
    ("unexplained_slowdown", unexplained::judge),
    // A call waited, or ran together with others, and no slowdown accounts for it. Of the five things that
    // may have changed, the one that raised the load most wins. Retries come after, since they follow any queue.
    ("batch_wait", batch_wait::judge),
    ("always_throttled", always_throttled::judge),
    ("unaccounted_wait", unaccounted_wait::judge),
    ("gpu_fault", gpu_fault::judge),
    ("replica_lost", replica_lost::judge),
    ("surge", surge::judge),
    ("more_calls", more_calls::judge),
    ("heavier_inputs", heavier_inputs::judge),
    ("imbalance", imbalance::judge),
    ("retry_storm", retry_storm::judge),
    ("shared_gpu", shared_gpu::judge),
    ("undersized", undersized::judge),
    ("chance_queue", undersized::judge_chance),
    // One call was slow or failed.
    ("lone_call", lone_call::judge),
    ("failure", failure::judge),
    // The time went to a span outside all model calls.
    ("full_pool", full_pool::judge),
    ("slow_hop", slow_hop::judge),
    ("slow_span", slow_span::judge),
    // Nothing was slower than usual.
    ("longest_stage", longest_stage::judge),
];

/// The finding of the first rule that explains the evidence.
pub fn first_match(evidence: Evidence) -> Option<Finding> {
    let (rule, mut finding) =
        RULES.iter().find_map(|(name, rule)| Some((*name, rule(evidence)?)))?;
    if let Evidence::SlowWork(work) = evidence {
        add_caveats(&mut finding, work);
    }
    Some(Finding { rule, measurements: evidence.measurements(), ..finding })
}

/// As [`first_match`], for the kinds of evidence whose last rule takes all that is left.
pub fn judge(evidence: Evidence) -> Finding {
    first_match(evidence).unwrap_or_else(|| {
        Finding::unknown("No rule explains this.".into(), "Run `gpublame doctor`.".into())
    })
}

/// Lowers the confidence in a slowdown's cause where it rests on few samples, few calls or a weak join.
fn add_caveats(finding: &mut Finding, work: &SlowWork) {
    let is_named =
        !matches!(finding.cause, Cause::Unknown | Cause::ColdStart | Cause::SlowerVersion);
    if let Some(gpu) = work.gpu().filter(|_| finding.cause != Cause::ColdStart) {
        if is_named && (gpu.coverage < MIN_COVERAGE || gpu.during.samples < 2) {
            finding.doubt(&format!("That rests on {}.", counted(gpu.during.samples, "sample")));
        }
        if let Some(code) = gpu.new_xid {
            finding.evidence.push_str(&format!(" The driver reported XID {code} then."));
        }
        if is_named && work.is_join_doubtful {
            finding.doubt("The GPU is known only by its index, which may be the process's and not the host's.");
        }
    }
    if is_named && work.calls < MIN_SLOW_CALLS && !finding.cause.is_reported_by_the_gpu() {
        finding.doubt("Only one or two calls show it.");
    }
}

/// A reason, with the clause that gives its evidence. A rule puts it after the symptom.
struct Verdict {
    reason: Option<Reason>,
    confidence: Confidence,
    clause: String,
    next_step: String,
}

impl Verdict {
    fn after(self, symptom: &str) -> Finding {
        let evidence = format!("{symptom}{}.", self.clause);
        match self.reason {
            Some(reason) => Finding::new(reason, self.confidence, evidence, self.next_step),
            None => Finding::unknown(evidence, self.next_step),
        }
    }

    fn of(self, work: &SlowWork) -> Finding {
        self.after(&format!("{}; ", work.symptom_in_words()))
    }
}

fn whole_percent(share: f64) -> String {
    percent((share * 100.0).round() / 100.0)
}

/// Slow GPU work on a known GPU, which is what most rules are about.
fn on_a_gpu(evidence: Evidence<'_>) -> Option<(&SlowWork, &crate::gpu::GpuEvidence)> {
    let Evidence::SlowWork(work) = evidence else { return None };
    Some((work, work.gpu().filter(|_| work.symptom == Symptom::Gpu)?))
}

#[cfg(test)]
mod examples;
