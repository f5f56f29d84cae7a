//! What an analysis finds: the one result that the terminal, JSON and HTML are views of.

mod canaries;
mod change;
mod changes;
mod charts;
pub(crate) mod correlations;
mod costs;
mod details;
mod distinctions;
mod doubts;
mod examples;
mod gpu_panels;
mod gpus;
mod grid;
mod grouping;
mod incidents;
mod panels;
mod recurrence;
mod steps;
mod strays;
mod summing;
mod tables;
mod words;

use std::sync::Arc;

use gpublame_telemetry::TraceId;
use gpublame_telemetry::time::Time;

use serde::{Deserialize, Serialize};

pub use canaries::Canary;
pub use change::{Change, Difference, Reading};
pub use changes::LastingChange;
pub use charts::{Charts, GpuCharts, Line, ModelCharts, Percentiles};
pub use correlations::{Comparison, Pattern};
pub use costs::{Completion, Costs, GpuCost};
pub use details::IncidentDetail;
pub use distinctions::Distinction;
pub use doubts::{Doubt, Leeway};
pub use examples::Typical;
pub use gpus::GpuSummary;
pub use incidents::size_in_words;
pub use panels::{Figure, Panel, Subject};
pub use recurrence::Status;
pub(crate) use tables::{breaches_table, changes_table, failures_table, incidents_table};

use crate::{Cause, Confidence, Measurements, Reason, Scope, Waterfall};
pub use gpublame_trace::roots::RootsChosen;

/// The version of [`Findings`] and [`Report`] as JSON. Fields are added, and never renamed.
pub const SCHEMA: u32 = 1;

/// The answer to a query.
#[derive(Debug, Clone, Serialize)]
pub struct Findings {
    /// See [`SCHEMA`].
    pub schema: u32,
    /// What to know, in a sentence or two.
    pub verdict: String,
    /// The numbers of the incidents that the verdict names, in its order.
    pub verdict_incidents: Vec<usize>,
    /// What the query covers.
    #[serde(flatten)]
    pub scope: Scope,
    /// The budget.
    pub budget_ms: f64,
    /// The counts over the whole window.
    #[serde(flatten)]
    pub counts: Counts,
    /// Traces that look like verifications and whose root, or final span, never came.
    pub unfinished: usize,
    /// How the window stands against the objective.
    pub objective: Objective,
    /// What could make the counts wrong, the gravest first. The verdict opens with that one.
    pub doubts: Vec<Doubt>,
    /// How far the true rates may lie from those in `counts`.
    #[serde(skip)]
    pub leeway: Leeway,
    /// What limits the answer.
    pub warnings: Vec<String>,
    /// The models, those that caused most breaches first.
    pub models: Vec<Model>,
    /// The stages, in the order in which they usually begin.
    pub stages: Vec<Stage>,
    /// The incidents, by start.
    pub incidents: Vec<Incident>,
    /// The incidents of the day before the window that did not go on. Their numbers are that day's.
    pub ended: Vec<Incident>,
    /// The lasting changes that touch the window, those that caused most breaches first.
    pub changes: Vec<LastingChange>,
    /// The start of the history that health was learnt from.
    pub history_from: Option<Time>,
    /// The attribute that `groups` divide by.
    pub by: Option<String>,
    /// The counts for each of its values.
    pub groups: Vec<Group>,
    /// A row a breach, by start.
    #[serde(skip)]
    pub breach_list: Vec<Arc<Breach>>,
    /// A row for each verification that failed within the budget, by start.
    #[serde(skip)]
    pub failure_list: Vec<Arc<Breach>>,
}

/// Exact counts of stored verifications.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Counts {
    /// Those whose root started in the window.
    pub verifications: usize,
    /// Those that were longer than the budget.
    pub breaches: usize,
    /// Those that ended in an error, however quickly.
    pub failed: usize,
    /// Breaches over verifications, each weighted by its sampling. None without verifications.
    pub breach_rate: Option<f64>,
    /// The same for those that failed.
    pub failure_rate: Option<f64>,
    /// How many verifications the stored ones stand for.
    pub estimated_verifications: f64,
    /// Their durations.
    #[serde(flatten)]
    pub latency: Latency,
}

/// Exact percentiles of stored durations. Each is None when there are no durations.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Latency {
    pub p50_ms: Option<f64>,
    pub p95_ms: Option<f64>,
    pub p99_ms: Option<f64>,
}

/// The objective and its error budget.
#[derive(Debug, Clone, Serialize)]
pub struct Objective {
    /// Its name in the config, if it has one.
    pub slo: Option<String>,
    /// The share of verifications that should succeed within the budget.
    pub target: f64,
    /// Whether they did.
    pub met: Option<bool>,
    /// The share that was late or failed, weighted by sampling.
    pub missed_rate: Option<f64>,
    /// The verifications that failed within the budget. They spend the error budget as breaches do.
    pub failures: usize,
    /// The breaches and failures that the target allows in this window.
    pub allowed_breaches: f64,
    /// The share of those that is unspent. It is negative once overspent.
    pub error_budget_left: Option<f64>,
}

/// The verifications with one value of an attribute.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Group {
    /// None for those that lack the attribute.
    pub value: Option<String>,
    /// Their counts.
    #[serde(flatten)]
    pub counts: Counts,
}

/// A verification that missed the budget or failed, and its blame.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Breach {
    pub trace_id: TraceId,
    pub start: Time,
    pub duration_ms: f64,
    /// The stage most to blame, and its model.
    pub stage: String,
    pub model: Option<String>,
    /// The span in it whose self time grew most, or the end to blame for a slow hop.
    pub service: String,
    pub operation: String,
    /// The replica most to blame. None where no one replica is.
    pub replica: Option<String>,
    /// The GPU at fault, or else the one that the call ran on.
    pub gpu: Option<String>,
    pub cause: Cause,
    /// What happened, within the cause. None where the evidence gives the cause alone.
    pub reason: Option<Reason>,
    pub confidence: Confidence,
    pub evidence: String,
    pub next_step: String,
    /// What it would have taken without this cause.
    pub cured_ms: f64,
    /// What it would have taken with every stage healthy.
    pub healthy_ms: f64,
    pub failed: bool,
    /// It is put down to everyday variation, such as a chance queue at the usual load, and to no fault.
    pub everyday: bool,
    /// Its value of the attribute that the query divides by.
    pub group: Option<String>,
    /// The rule that gave the cause, and the numbers that it read.
    pub rule: String,
    pub measurements: Measurements,
    /// When the fault began, and until when it was seen, where the evidence shows that.
    pub fault_start: Option<Time>,
    pub fault_end: Option<Time>,
    /// The lasting change that caused it.
    pub change_id: Option<String>,
    /// The environment, region, cluster and namespace of its root, as far as that states them.
    pub site: Option<String>,
}

/// The breaches and failures of one event. Its place and cause are those of most of them.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Incident {
    /// Its rank in the window, from 1. Faults come before minor everyday variation, and the larger first.
    pub number: usize,
    /// What was the case, as a clause: "gpu-node-1/0 was throttled for heat".
    pub summary: String,
    /// From its first breach's start to its last one's end.
    pub start: Time,
    pub end: Time,
    pub stage: String,
    pub model: Option<String>,
    pub service: String,
    /// The replica, where nearly all its breaches name the same.
    pub replica: Option<String>,
    /// The GPU, where all its breaches name the same, and that GPU as `host/index`.
    pub gpu: Option<String>,
    pub gpu_label: Option<String>,
    pub cause: Cause,
    /// What happened, within the cause. None where the evidence gives the cause alone.
    pub reason: Option<Reason>,
    /// The median of its breaches' confidence.
    pub confidence: Confidence,
    /// Its breaches are everyday variation, or the slowest of that, and no fault.
    pub everyday: bool,
    pub breaches: usize,
    /// Those of them that curing it would have brought within the budget.
    pub saved: usize,
    pub evidence: String,
    pub next_step: String,
    pub worst_trace_id: TraceId,
    pub worst_ms: f64,
    /// The rule and the numbers behind `evidence`.
    pub rule: String,
    pub measurements: Measurements,
    /// Its verifications that failed within the budget, and so are no breaches.
    pub failures: usize,
    /// The other places and causes that the same event reached, the largest first. Their breaches count above too.
    pub consequences: Vec<Consequence>,
    /// The few attributes that set its verifications apart from the healthy ones before it.
    pub differences: Vec<Distinction>,
    /// The replicas and the GPUs that its own cause was found at, those with most breaches first.
    pub replicas: Vec<String>,
    pub gpus: Vec<String>,
    /// Its two slowest verifications, and the slowest that failed.
    pub worst_trace_ids: Vec<TraceId>,
    /// When its cause began, also if that was before the window. None if that is not known.
    pub cause_since: Option<Time>,
    /// Until when its cause was seen, where the evidence shows that.
    #[serde(skip)]
    pub cause_until: Option<Time>,
    /// The lasting change that caused it.
    pub change_id: Option<String>,
    pub site: Option<String>,
    /// All its verifications that ended in an error, slow or not.
    pub failed: usize,
    /// See [`crate::Session::findings_with_status`], which sets these two.
    pub status: Status,
    /// When it began on the earlier days, if it recurs.
    #[serde(skip)]
    pub earlier_starts: Vec<Time>,
}

/// A part of an incident with a place or a cause of its own.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Consequence {
    pub summary: String,
    pub stage: String,
    pub model: Option<String>,
    pub replica: Option<String>,
    pub gpu: Option<String>,
    pub cause: Cause,
    pub reason: Option<Reason>,
    pub breaches: usize,
    pub failures: usize,
}

/// A model's calls, those outside verifications included, and the breaches that it caused.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Model {
    pub model: String,
    /// No attribute or setting names it, so it is named after its service or task.
    pub inferred: bool,
    pub breaches: usize,
    /// Its share of all breaches.
    pub share: f64,
    /// The commonest first.
    pub causes: Vec<CauseCount>,
    pub calls: usize,
    #[serde(flatten)]
    pub latency: Latency,
    /// The share of its calls that have a GPU sample within a minute.
    pub gpu_coverage: f64,
    pub replicas: Vec<Replica>,
}

/// How many breaches had a cause.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct CauseCount {
    pub cause: Cause,
    pub breaches: usize,
}

/// One process serving a model. Times are means.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Replica {
    /// Its pod, else its host, instance id or address, as in `breaches` and `calls`.
    pub replica: String,
    pub process: String,
    pub service: String,
    /// What tied it to its GPU, as in `calls`.
    pub joined_by: String,
    /// The GPUs that it may have run on, and their names as `host/index`.
    pub gpus: Vec<String>,
    pub gpu_labels: Vec<String>,
    pub card: Option<String>,
    pub calls: usize,
    pub errors: usize,
    pub wait_ms: f64,
    pub work_ms: f64,
    pub batch: f64,
}

/// Where the budget goes.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Stage {
    pub stage: String,
    pub models: Vec<String>,
    /// The breaches that it is blamed for.
    pub breaches: usize,
    /// Its mean time on the critical path, in verifications within the budget and in breaches.
    pub within_budget: PathTime,
    pub breaching: PathTime,
}

/// Time on the critical path, by phase.
#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct PathTime {
    pub wait_ms: f64,
    pub host_ms: f64,
    pub gpu_ms: f64,
    /// A model's work that no span divides between host and GPU.
    pub work_ms: f64,
    /// Time outside model calls.
    pub other_ms: f64,
}

impl PathTime {
    /// The phases, in the order of the fields.
    pub fn parts(&self) -> [f64; 5] {
        [self.wait_ms, self.host_ms, self.gpu_ms, self.work_ms, self.other_ms]
    }

    /// All phases together.
    pub fn total_ms(&self) -> f64 {
        self.parts().iter().sum()
    }
}

/// The findings with all that a report shows beside them.
#[derive(Debug, Clone, Serialize)]
pub struct Report {
    /// The findings.
    #[serde(flatten)]
    pub findings: Findings,
    /// A row a GPU.
    pub gpus: Vec<GpuSummary>,
    /// Everything that is drawn over time.
    pub charts: Charts,
    /// The worst breach of each of the largest incidents, for the whole and for each model.
    pub worst: Vec<Worst>,
    /// The names of the stages in their order. Those of one step run side by side.
    pub steps: Vec<Vec<String>>,
    /// The main incidents, close up, by number.
    pub incident_details: Vec<IncidentDetail>,
    /// What the window cost, in customers and in GPU time.
    pub costs: Costs,
    /// Flags that give another command this store and query. They are quoted for a shell, and each follows a space.
    #[serde(skip)]
    pub query_flags: String,
}

/// A breach with its waterfall.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Worst {
    pub breach: Breach,
    pub waterfall: Waterfall,
}
