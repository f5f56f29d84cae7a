//! The faults, and when and how hard each strikes.

use rand::RngExt;
use rand::seq::IndexedRandom;
use serde::Serialize;

use crate::cluster::{Cluster, FACE, LIVENESS, MODELS, OCR};
use crate::{Scenario, stream, workload};

/// Each fault has this long to itself, so that its queue has drained before the next.
const LEAST_SLOT_S: f64 = 600.0;
/// The delay that carries a typical verification past 8 s by itself.
const DECISIVE_S: f64 = 4.2;
/// The load, against what can be served, that a fault aims for.
const OVERLOAD: f64 = 1.06;

/// Something that goes wrong.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FaultKind {
    /// A GPU lowers its clock for heat.
    Heat,
    /// A bulk job sends a model more calls than it can serve.
    Surge,
    /// A leak fills a GPU's memory.
    FullMemory,
    /// A stage without a model slows down.
    SlowDependency,
    /// An untraced process takes turns on a GPU.
    Neighbour,
    /// A GPU's power limit is lowered.
    PowerLimit,
    /// A replica's work on the host slows down.
    SlowHost,
    /// A GPU slows down while its samples are missing.
    Unobserved,
    /// All replicas of a model but a few go away.
    LostReplicas,
    /// A slower version of a model is rolled out, and back.
    SlowerVersion,
    /// A new replica takes calls before it is warm.
    ColdStart,
}

impl FaultKind {
    /// Every kind.
    pub const ALL: [FaultKind; 11] = {
        use FaultKind::*;
        [
            Heat,
            Surge,
            FullMemory,
            SlowDependency,
            Neighbour,
            PowerLimit,
            SlowHost,
            Unobserved,
            LostReplicas,
            SlowerVersion,
            ColdStart,
        ]
    };

    /// The cause that a right answer gives.
    pub fn cause(self) -> &'static str {
        match self {
            FaultKind::Heat => "thermal_throttle",
            FaultKind::Surge | FaultKind::LostReplicas => "saturation",
            FaultKind::FullMemory => "vram_pressure",
            FaultKind::SlowDependency | FaultKind::SlowHost => "not_gpu",
            FaultKind::Neighbour => "noisy_neighbour",
            FaultKind::PowerLimit => "power_cap",
            FaultKind::Unobserved => "unknown",
            FaultKind::SlowerVersion => "slower_version",
            FaultKind::ColdStart => "cold_start",
        }
    }

    /// Whether it slows all the work on one GPU.
    pub(crate) fn slows_a_gpu(self) -> bool {
        use FaultKind::*;
        matches!(self, Heat | FullMemory | Neighbour | PowerLimit | Unobserved)
    }
}

#[derive(Debug, Clone)]
pub struct Fault {
    pub kind: FaultKind,
    pub start_s: f64,
    pub end_s: f64,
    /// The replica that the fault hits. For a fault of a whole model, it is any replica of that model.
    pub replica: usize,
    pub model: usize,
    pub gpu: usize,
    /// For a slow dependency, the index of that dependency.
    pub dependency: usize,
    /// How many times slower the work is. For a surge, calls a second; for a loss, replicas left.
    pub strength: f64,
}

impl Fault {
    pub fn is_on(&self, seconds: f64) -> bool {
        (self.start_s..self.end_s).contains(&seconds)
    }
}

/// The strength of the first fault that is on and matches, or 1.
pub fn factor(faults: &[Fault], seconds: f64, matches: impl Fn(&Fault) -> bool) -> f64 {
    faults
        .iter()
        .find(|fault| fault.is_on(seconds) && matches(fault))
        .map_or(1.0, |fault| fault.strength)
}

/// Spreads the scenario's faults over its duration, after a healthy start.
pub fn schedule(scenario: &Scenario, cluster: &mut Cluster) -> Vec<Fault> {
    let room =
        ((scenario.seconds() / LEAST_SLOT_S) as usize).saturating_sub(1).min(scenario.faults.len());
    let slot_s = scenario.seconds() / (room + 1) as f64;
    let mut random = stream(scenario.seed, 1);
    let mut faults = Vec::new();
    for (at, &kind) in scenario.faults[..room].iter().enumerate() {
        let start_s = slot_s * (at as f64 + 0.7 + random.random_range(0.0..0.2));
        let model = match kind {
            FaultKind::Surge => FACE,
            FaultKind::LostReplicas => LIVENESS,
            _ => [OCR, LIVENESS][(at / 2 + at / 4 + at % 2 + scenario.seed as usize % 2 + 1) % 2],
        };
        if kind == FaultKind::ColdStart {
            let gpu = cluster.add_gpu();
            cluster.add_replica(model, gpu);
            cluster.replicas.iter_mut().rev().take(1).for_each(|replica| replica.born_s = start_s);
        }
        let serving: Vec<usize> =
            cluster.serving(model).filter(|&r| cluster.replicas[r].born_s <= start_s).collect();
        // A neighbour needs memory to move into, and a leak memory to fill.
        let needs_room = matches!(kind, FaultKind::Neighbour | FaultKind::FullMemory);
        let roomy: Vec<usize> = serving
            .iter()
            .copied()
            .filter(|&r| !needs_room || cluster.gpu_of(r).resident < 0.6)
            .collect();
        let chosen =
            if kind == FaultKind::ColdStart { serving.last() } else { roomy.choose(&mut random) };
        let replica = chosen.copied().unwrap_or(serving[0]);

        let rate = workload::rate(scenario, start_s);
        let rate_each = rate / serving.len() as f64;
        let (spec, card) = (&MODELS[model], cluster.gpu_of(replica).card);
        let (work_s, used) = (spec.gpu_s * card.slowness, rate_each * spec.batched_s(card));
        let slowdown = (OVERLOAD / used).clamp(1.6, 1.0 + DECISIVE_S / work_s);
        let capacity: f64 =
            serving.iter().map(|&r| 1.0 / spec.batched_s(cluster.gpu_of(r).card)).sum();
        let dependency = random.random_range(0..workload::DEPENDENCIES.len());
        let strength = match kind {
            FaultKind::Surge => {
                (capacity * 0.98 / if scenario.shared_gpus { 2.0 } else { 1.0 } - rate).max(0.0)
            }
            FaultKind::LostReplicas => (serving.len() as f64 * used / 0.95).floor().max(1.0),
            FaultKind::SlowDependency => {
                1.0 + DECISIVE_S / workload::DEPENDENCIES[dependency].median_s
            }
            FaultKind::SlowHost => {
                1.0 + (slowdown - 1.0) * spec.batched_s(card) * spec.max_batch as f64 / spec.host_s
            }
            FaultKind::ColdStart => 1.0 + 1.5 * DECISIVE_S / work_s,
            FaultKind::SlowerVersion => slowdown.min(OVERLOAD * capacity / rate),
            _ => slowdown,
        };
        let length_s = match kind {
            FaultKind::ColdStart => 40.0,
            FaultKind::Surge => 180.0,
            // The fault lasts until the backlog is about as long as the gateway will wait.
            FaultKind::LostReplicas => {
                (25.0 / (serving.len() as f64 * used / strength - 1.0).max(0.1)).max(30.0)
            }
            _ => (60.0 / rate_each).clamp(240.0, 0.4 * slot_s),
        };
        let gpu = cluster.replicas[replica].gpu;
        faults.push(Fault {
            kind,
            start_s,
            end_s: start_s + length_s,
            replica,
            model,
            gpu,
            dependency,
            strength,
        });
    }
    faults
}
