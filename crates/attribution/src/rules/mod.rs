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
mod from_load;
mod full_pool;
mod gpu_fault;
mod heavier_inputs;
mod held;
mod host_work;
mod idle_clocks;
mod idle_gpu;
mod imbalance;
mod lone_call;
mod longest_stage;
mod missing_spans;
mod more_calls;
mod noisy_neighbour;
mod out_of_memory;
mod pause;
mod queue;
mod replica_lost;
mod retry_storm;
mod shared_gpu;
mod slow_hop;
mod slow_span;
mod slow_upload;
mod slow_work;
mod slower_card;
mod slower_version;
mod surge;
mod throttling;
mod unaccounted_wait;
mod undersized;
mod unexplained;
mod usual_power_limit;

pub use evidence::*;
pub use held::Held;
pub use longest_stage::too_slow_in_health;
pub use missing_spans::{Incomplete, Lack};
pub use queue::*;
pub use slow_hop::Side;

use gpublame_telemetry::text::percent;

use crate::finding::{Confidence, Finding, Reason};
use crate::slowdowns::Symptom;

/// A rule gives None for evidence that it does not explain, or that is of another kind.
type Rule = fn(Evidence) -> Option<Finding>;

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
    // What follows from load comes before all that a busy server can look like.
    ("from_load", from_load::judge),
    ("cpu_fallback", cpu_fallback::judge),
    ("idle_gpu", idle_gpu::judge),
    ("noisy_neighbour", noisy_neighbour::judge),
    ("usual_power_limit", usual_power_limit::judge),
    ("heavier_inputs", heavier_inputs::judge),
    ("low_clock", throttling::judge_without_reason),
    ("unexplained_slowdown", unexplained::judge),
    // A call waited, or ran together with others. Each factor whose return cures that has a row of its own, and
    // what none cures is a row too.
    ("batch_wait", batch_wait::judge),
    ("always_throttled", always_throttled::judge),
    ("unaccounted_wait", unaccounted_wait::judge),
    ("gpu_fault", gpu_fault::judge),
    ("replica_lost", replica_lost::judge),
    ("surge", surge::judge),
    ("more_calls", more_calls::judge),
    ("imbalance", imbalance::judge),
    ("retry_storm", retry_storm::judge),
    ("shared_gpu", shared_gpu::judge),
    ("undersized", undersized::judge),
    ("chance_queue", undersized::judge_chance),
    // One call was slow or failed.
    ("lone_call", lone_call::judge),
    ("failure", failure::judge),
    // The time went to a span outside all model calls.
    ("held", held::judge),
    ("full_pool", full_pool::judge),
    ("slow_upload", slow_upload::judge),
    ("missing_children", missing_spans::judge_self_time),
    ("slow_hop", slow_hop::judge),
    ("slow_span", slow_span::judge),
    // A finding about a pool was drawn from traces that lack some of its calls.
    ("missing_spans", missing_spans::judge),
    // Nothing was slower than usual.
    ("slower_card", slower_card::judge),
    ("longest_stage", longest_stage::judge),
];

/// The finding of the first rule that explains the evidence.
pub fn first_match(evidence: Evidence) -> Option<Finding> {
    let (rule, finding) = RULES.iter().find_map(|(name, rule)| Some((*name, rule(evidence)?)))?;
    Some(Finding {
        rule,
        measurements: finding.measurements.clone().or(evidence.measurements()).rounded(),
        ..finding
    })
}

/// As [`first_match`], for the kinds of evidence whose last rule takes all that is left.
pub fn judge(evidence: Evidence) -> Finding {
    let finding = match evidence {
        Evidence::SlowWork(work) => slow_work::judge(work),
        _ => first_match(evidence),
    };
    finding.unwrap_or_else(|| {
        Finding::unknown("No rule explains this.".into(), "Run `gpublame doctor`.".into())
    })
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
