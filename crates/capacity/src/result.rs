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
    pub fleet: Fleet,
    pub reach: f64,
    pub limits: Vec<Limit>,
    pub orders: Vec<Order>,
}

/// How a part of the fleet is known, from the most certain to the least.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Known {
    /// The config states it.
    Config,
    /// Spans name each pod or process.
    Names,
    /// Labels tie each replica to its GPU.
    Labels,
    /// Each replica's busy time rises and falls with one GPU's utilisation.
    Behaviour,
    /// A service or host is taken to be one replica, and a replica to have one GPU.
    Guess,
}

/// The pods and GPUs that a plan starts from.
#[derive(Debug, Default, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Fleet {
    /// A GPU that two models share counts once.
    pub gpus: usize,
    pub is_guessed: bool,
    pub models: Vec<FleetModel>,
}

/// One model's part of the fleet.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct FleetModel {
    pub model: String,
    pub pods: usize,
    pub pods_known_by: Known,
    pub gpus: usize,
    pub gpus_known_by: Known,
    pub cards: Vec<String>,
    /// The other models in its pods.
    pub scales_with: Vec<String>,
}

/// How a replica slows as it fills.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Serving {
    /// Calls wait their turn.
    OneAtATime,
    /// Several run at once, and share the GPU's time.
    SharedGpu,
    /// Calls that wait together are served together.
    DynamicBatches,
    /// Calls join a batch that is under way, and each slows all a little.
    RunningBatch,
    /// Calls were not seen to slow one another.
    SideBySide,
}

/// A limit that is no GPU's: the gateway's threads, a dependency that slows under load, or a timeout.
#[derive(Debug, Clone, Serialize)]
pub struct Limit {
    /// The service, the stage or the model.
    pub name: String,
    /// What the plan takes to be true of it.
    pub sentence: String,
}

/// The GPUs that hold the target at one multiple of the window's peak.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Order {
    pub load: f64,
    /// None if no number of GPUs holds the target.
    pub fewest: Option<Purchase>,
    /// With one more pod for each model, so that any one may be lost.
    pub with_spare: Option<Purchase>,
    /// What gives out instead, if that is the gateway or a dependency. If it is neither, the stages are too slow.
    pub limited_by: Option<String>,
}

/// A fleet, and the way there from today's.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Purchase {
    pub gpus: usize,
    pub buy: usize,
    /// These go from one model to another that uses the same kind of card.
    #[serde(rename = "move")]
    pub moved: usize,
    pub give_back: usize,
    pub cost: Option<Cost>,
    pub lines: Vec<PurchaseLine>,
}

/// The GPUs of one kind that the models of one kind of pod need.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct PurchaseLine {
    pub models: Vec<String>,
    pub card: Option<String>,
    pub gpus: usize,
    pub gpus_today: usize,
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
    pub serving: Serving,
    pub concurrency: usize,
    /// False where calls ran side by side and none was seen to wait.
    pub concurrency_known: bool,
    pub max_batch: usize,
    /// How many times as long its GPU work takes on a card that is busy all the time, where the clock then falls.
    pub slowness_when_busy: Option<f64>,
    pub shares_gpus_with: Vec<String>,
    /// The share of the time in which its replicas work. Above 1 it is what they would need.
    pub utilisation: f64,
    /// Its part of what its GPUs would report.
    pub gpu_util_pct: Option<f64>,
    pub wait_ms: Option<f64>,
    pub p95_ms: Option<f64>,
    /// Its utilisation, and the GPUs' own, at the load of [`Headroom`]. They are given only where the question
    /// changes nothing.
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
    /// It is there where the data has a quiet and a busy stretch.
    pub held_out: Option<HeldOut>,
}

/// A busy stretch, predicted from a quiet one alone.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct HeldOut {
    pub holds: bool,
    pub quiet: [Time; 2],
    pub busy: [Time; 2],
    /// The busy stretch's traffic as a multiple of the quiet one's.
    pub load: f64,
    pub observed: Figures,
    pub predicted: Figures,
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
    /// The share of the time in which a replica had a call at work. Sampled traces do not show it.
    pub observed_utilisation: Option<f64>,
    pub replayed_utilisation: f64,
    /// What its GPUs reported, and the share of the time in which the replay kept them busy.
    pub observed_gpu_util_pct: Option<f64>,
    pub replayed_gpu_util_pct: f64,
}

/// How far the cluster goes.
#[derive(Debug, Clone, Serialize)]
pub struct Headroom {
    /// The multiple of the window's peak up to which the objective holds. None if it holds at no load.
    pub load: Option<f64>,
    /// The model, dependency or gateway that gives out first.
    pub first_to_give_out: Option<String>,
    /// The GPUs that the objective does not need at the window's peak. None are offered while the fleet is a
    /// guess or the back-test misses.
    pub gpus_to_give_back: usize,
    /// No number of GPUs holds the objective, because the stages are too slow even with no queue.
    pub not_a_capacity_problem: bool,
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
    /// See [`Order::limited_by`].
    pub limited_by: Option<String>,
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
