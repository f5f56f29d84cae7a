//! A plan, as the terminal, JSON and HTML show it.

use gpublame_telemetry::time::Time;
use serde::Serialize;

use super::Routing;

/// The fields of `gpublame_analysis::plan::Plan`, which describes them.
#[doc(hidden)]
#[derive(Default)]
pub struct Answer {
    pub verdict: String,
    pub warnings: Vec<String>,
    pub load: f64,
    pub budget_ms: f64,
    pub verifications_a_second: f64,
    pub peak_verifications_a_second: f64,
    pub assumed_sample_rate: Option<f64>,
    pub predicted: Predicted,
    pub models: Vec<ModelPlan>,
    pub gpus: usize,
    pub cost: Option<Cost>,
    pub back_test: BackTest,
    pub headroom: Option<Headroom>,
    pub sizing: Option<Sizing>,
    pub colocations: Vec<Colocation>,
}

/// Figures of verifications. Each is None when there are none, or the cluster is overloaded.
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
    /// The utilisation, and the GPUs' own, at which the objective is lost. They are given only where the
    /// question changes nothing, and for the 16 models with most calls.
    pub breaks_at_utilisation: Option<f64>,
    pub breaks_at_gpu_util_pct: Option<f64>,
    /// Its calls a second and their p95 under steady loads. Only where the question changes nothing.
    pub curve: Vec<(f64, f64)>,
}

/// What some GPUs cost, in the currency of the config's prices.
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

/// The replay of one model's calls beside what was observed.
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
