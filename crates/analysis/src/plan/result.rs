//! A plan, as the terminal, JSON and HTML show it.

use gpublame_telemetry::time::Time;
use serde::Serialize;

use super::Routing;

/// The answer to a [`super::Question`].
#[derive(Debug, Default, Clone, Serialize)]
pub struct Plan {
    /// What to know, in a sentence or two.
    pub verdict: String,
    /// What limits the answer.
    pub warnings: Vec<String>,
    /// The multiple of the window's traffic.
    pub load: f64,
    /// The budget.
    pub budget_ms: f64,
    /// At that load: over the window, and in its busiest ten minutes.
    pub verifications_a_second: f64,
    #[allow(missing_docs)]
    pub peak_verifications_a_second: f64,
    /// The share of traces that the GPUs' utilisation suggests, where traced work cannot explain it. The load is scaled by it.
    pub assumed_sample_rate: Option<f64>,
    /// Over the whole window, for the cluster in `models`.
    pub predicted: Predicted,
    /// That cluster.
    pub models: Vec<ModelPlan>,
    /// Its GPUs.
    pub gpus: usize,
    /// Their price, where the config has one for every card.
    pub cost: Option<Cost>,
    /// Whether the replay can be trusted.
    pub back_test: BackTest,
    /// Only where the question changes nothing.
    pub headroom: Option<Headroom>,
    /// For the question's target, or where it changes nothing, for the objective.
    pub sizing: Option<Sizing>,
    /// For each pair of models that was put on one GPU.
    pub colocations: Vec<Colocation>,
}

/// Each is None of nothing, and of an overloaded cluster.
#[derive(Debug, Default, Clone, Copy, Serialize)]
#[allow(missing_docs)]
pub struct Figures {
    pub p50_ms: Option<f64>,
    pub p95_ms: Option<f64>,
    pub p99_ms: Option<f64>,
    pub breach_rate: Option<f64>,
}

/// What the verifications would take.
#[derive(Debug, Default, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Predicted {
    /// Some queue would grow without draining.
    pub overloaded: bool,
    #[serde(flatten)]
    pub figures: Figures,
    pub interval: Option<Interval>,
}

/// The range that other windows of the same cluster would give four times in five. An upper end of None is overload.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Interval {
    pub p50_ms: [Option<f64>; 2],
    pub p95_ms: [Option<f64>; 2],
    pub p99_ms: [Option<f64>; 2],
    pub breach_rate: [Option<f64>; 2],
}

/// One model in a plan.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct ModelPlan {
    pub model: String,
    pub replicas: usize,
    pub observed_replicas: usize,
    pub cards: Vec<String>,
    pub routing: Routing,
    /// False where the traces could not show it.
    pub routing_known: bool,
    pub concurrency: usize,
    pub max_batch: usize,
    pub shares_gpus_with: Vec<String>,
    /// The share of the time in which its replicas work. Above 1 it is what they would need.
    pub utilisation: f64,
    /// Its part of what its GPUs would report.
    pub gpu_util_pct: Option<f64>,
    pub wait_ms: Option<f64>,
    pub p95_ms: Option<f64>,
    /// The same two at which the objective is lost. Only where the question changes nothing.
    pub breaks_at_utilisation: Option<f64>,
    pub breaks_at_gpu_util_pct: Option<f64>,
    /// Its calls a second and their p95 under steady loads. Only where the question changes nothing.
    pub curve: Vec<(f64, f64)>,
}

/// In the currency of the config's prices.
#[derive(Debug, Clone, Copy, Serialize)]
#[allow(missing_docs)]
pub struct Cost {
    pub an_hour: f64,
    pub a_thousand_verifications: f64,
}

/// The window's replay beside what was observed.
#[derive(Debug, Default, Clone, Serialize)]
#[allow(missing_docs)]
pub struct BackTest {
    pub holds: bool,
    pub since: Time,
    pub until: Time,
    pub observed: Figures,
    pub replayed: Figures,
    pub models: Vec<ModelTest>,
}

/// The same for one model's calls.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct ModelTest {
    pub model: String,
    pub holds: bool,
    /// The fewest and the most that served at once.
    pub replicas: [usize; 2],
    pub observed_wait_ms: f64,
    pub replayed_wait_ms: f64,
    pub observed_p95_ms: Option<f64>,
    pub replayed_p95_ms: Option<f64>,
}

/// How far the cluster goes.
#[derive(Debug, Clone, Serialize)]
pub struct Headroom {
    /// The multiple of the window's peak up to which the objective holds. None if it holds at no load.
    pub load: Option<f64>,
    /// The model that gives out first.
    pub first_to_give_out: Option<String>,
    /// The GPUs that the objective does not need at the window's peak.
    pub gpus_to_give_back: usize,
}

/// The fewest GPUs that hold a breach rate at the peak.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Sizing {
    pub target_breach_rate: f64,
    /// They hold it with any one replica lost.
    pub with_spare: bool,
    /// None if no number does.
    pub gpus: Option<usize>,
    pub replicas: std::collections::BTreeMap<String, usize>,
    /// At the peak with those replicas, or else with no queue at all.
    pub peak_breach_rate: f64,
    pub cost: Option<Cost>,
}

/// Whether two models' memory fits one GPU. Each figure is None without samples.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Colocation {
    pub models: [String; 2],
    pub needs_mib: Option<f64>,
    pub has_mib: Option<f64>,
    pub fits: Option<bool>,
}
