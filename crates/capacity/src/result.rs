//! A plan, as the terminal, JSON and HTML show it.

use gpublame_telemetry::time::Time;
use jiff::civil::Date;
use serde::Serialize;

use crate::{Autoscaled, Routing, Serving};

/// The answer to a [`crate::Question`].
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
    /// It is there only where the question changes nothing.
    pub headroom: Option<Headroom>,
    /// For the question's target, or where it changes nothing, for the objective.
    pub sizing: Option<Sizing>,
    /// For each pair of models that was put on one GPU.
    pub colocations: Vec<Colocation>,
    /// The pods and GPUs of today, which the question may then change.
    pub fleet: Fleet,
    /// The most calls that a replica gets in the plan, or at its headroom, as a multiple of what it had at the window's peak.
    pub reach: f64,
    /// The limits that are no GPU's.
    pub limits: Vec<Limit>,
    /// The peak that the orders are multiples of: that of the busiest weekdays, or with too few days known, the window's.
    pub usual_peak_verifications_a_second: f64,
    /// The GPUs for 1, 1.5, 2 and 3 times that peak, and for `load`.
    pub orders: Vec<Order>,
    /// It is there where the window had a surge, which the other orders leave out.
    pub surge: Option<SurgeOrder>,
    /// What would hold the objective with fewer GPUs. They are tried where the question asks for GPUs, or changes nothing.
    pub remedies: Vec<Remedy>,
    /// It is there where the store remembers enough days, and the question changes nothing.
    pub forecast: Option<Forecast>,
    /// How far the orders can be relied on, in a sentence.
    pub trust: String,
    /// What the data leaves open, and which measurement would decide it.
    pub undecided: Vec<String>,
    /// Why what caused most breaches is not what gives out first, where the two differ.
    pub culprit_differs: Option<String>,
    /// It is there where an autoscaler was tried.
    pub autoscaling: Option<Autoscaled>,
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
    /// Those whose kind is known, by kind.
    pub cards: std::collections::BTreeMap<String, usize>,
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

/// A limit that is no GPU's: the gateway's threads, a dependency that slows under load, or a timeout.
#[derive(Debug, Clone, Serialize)]
pub struct Limit {
    /// The service, the stage or the model.
    pub name: String,
    /// What the plan takes to be true of it.
    pub sentence: String,
}

/// The GPUs that hold the target at one multiple of the usual peak.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Order {
    pub load: f64,
    pub verifications_a_second: f64,
    /// None if no number of GPUs holds the target.
    pub fewest: Option<Purchase>,
    /// The fewest and the most GPUs that it may turn out to take, four times in five.
    pub gpus_range: Option<[usize; 2]>,
    /// With one more pod for each model, so that any one may be lost.
    pub with_spare: Option<Purchase>,
    /// What gives out instead, if that is the gateway or a dependency. If it is neither, the stages are too slow.
    pub limited_by: Option<String>,
}

/// The GPUs that would hold a surge like one that came.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct SurgeOrder {
    pub model: String,
    pub since: Time,
    pub until: Time,
    /// Its `load` counts all traces, verifications or not.
    #[serde(flatten)]
    pub order: Order,
}

/// What a [`Remedy`] changes.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum RemedyKind {
    Undo,
    Routing,
    Batching,
    Sharing,
}

/// A way to do with fewer GPUs than an order has.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Remedy {
    pub kind: RemedyKind,
    pub what: String,
    /// The flags with which `plan` tries it.
    pub flags: Option<String>,
    /// The order's load, the GPUs that it then takes, and how many fewer those are.
    pub load: f64,
    pub gpus: usize,
    pub saves: usize,
    pub saves_a_month: Option<f64>,
}

/// Where the peak is heading, and what to order for it. Each range holds the truth four times in five.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Forecast {
    pub sentence: String,
    /// The days that it rests on, and those that were left out as unusual.
    pub days: usize,
    pub odd_days: Vec<Date>,
    /// None unless the peak grows beyond noise.
    pub growth_a_week: Option<f64>,
    pub headroom_used_up_on: Option<Date>,
    pub headroom_used_up_between: [Option<Date>; 2],
    /// The earlier of those two, less the lead time.
    pub order_by: Option<Date>,
    /// The day that was asked about, the range of its peak in verifications a second, and its order.
    pub date: Option<Date>,
    pub peak_range: Option<[f64; 2]>,
    pub order: Option<Order>,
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
    /// What it costs in a month beyond today's fleet, in the currency of the prices.
    pub extra_a_month: Option<f64>,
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
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Cost {
    pub currency: Option<String>,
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
    /// The replay could not give some incident, so the minutes of incidents are left out of these figures.
    pub without_incidents: bool,
    /// It is there where the data has a quiet and a busy stretch.
    pub held_out: Option<HeldOut>,
    /// It is there where today's replicas are those that the window had throughout.
    pub today: Option<Today>,
}

/// What the answer's own model gives at the window's load, beside the verifications that met no incident.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Today {
    pub holds: bool,
    /// The minutes of incidents were left out.
    pub without_incidents: bool,
    pub observed: Figures,
    /// It has no figures if the model is overloaded.
    pub predicted: Figures,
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
    /// The GPUs that the objective needs neither at the window's peak nor at the usual one. None are offered while the fleet is a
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
