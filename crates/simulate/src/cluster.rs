//! The models, and the GPUs and replicas that serve them.

use rand::RngExt;

use crate::{Scenario, stream, workload};

pub const OCR: usize = 0;
pub const LIVENESS: usize = 1;
pub const FACE: usize = 2;

/// The share of the time that a replica works at the peak of the day, without batching.
const PEAK_USE: f64 = 0.66;
/// What each further call adds to a batch's GPU time, as a share of the first.
pub const BATCH_STEP: f64 = 0.6;
pub const IDLE_CLOCK_MHZ: f64 = 300.0;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Routing {
    InTurn,
    Random,
}

#[derive(Debug)]
pub struct Model {
    pub name: &'static str,
    pub stage: &'static str,
    pub service: &'static str,
    /// Median seconds on the host, and on the faster card.
    pub host_s: f64,
    pub gpu_s: f64,
    /// The spread of the GPU time, as the deviation of its logarithm.
    pub spread: f64,
    pub max_batch: usize,
    pub routing: Routing,
}

#[rustfmt::skip]
pub const MODELS: [Model; 3] = [
    Model { name: "paddleocr", stage: "ocr", service: "ocr-worker", host_s: 0.08, gpu_s: 0.7, spread: 0.22, max_batch: 2, routing: Routing::Random },
    Model { name: "liveness", stage: "liveness", service: "liveness-worker", host_s: 0.1, gpu_s: 0.9, spread: 0.08, max_batch: 1, routing: Routing::InTurn },
    Model { name: "arcface", stage: "face_match", service: "face-worker", host_s: 0.04, gpu_s: 0.35, spread: 0.15, max_batch: 4, routing: Routing::InTurn },
];

impl Model {
    /// Seconds that a call takes up of a replica whose batches are full.
    pub fn batched_s(&self, card: &Card) -> f64 {
        let size = self.max_batch as f64;
        (self.host_s + self.gpu_s * card.slowness * (1.0 + BATCH_STEP * (size - 1.0))) / size
    }
}

#[derive(Debug)]
pub struct Card {
    pub name: &'static str,
    pub slowness: f64,
    pub vram_mib: f64,
    pub clock_mhz: f64,
    pub idle_w: f64,
    pub limit_w: f64,
    /// What it would draw at its full clock and load, as a share of its limit.
    pub appetite: f64,
}

const A10: Card = Card {
    name: "NVIDIA A10",
    slowness: 1.0,
    vram_mib: 23028.0,
    clock_mhz: 1695.0,
    idle_w: 22.0,
    limit_w: 150.0,
    appetite: 0.93,
};
const T4: Card = Card {
    name: "Tesla T4",
    slowness: 1.4,
    vram_mib: 15360.0,
    clock_mhz: 1590.0,
    idle_w: 11.0,
    limit_w: 70.0,
    appetite: 0.93,
};
const L4: Card = Card {
    name: "NVIDIA L4",
    slowness: 1.1,
    vram_mib: 23034.0,
    clock_mhz: 2040.0,
    idle_w: 16.0,
    limit_w: 72.0,
    appetite: 1.2,
};

impl Card {
    /// Watts at a utilisation, and at a share of the full clock.
    pub fn draw_w(&self, util: f64, pace: f64) -> f64 {
        self.idle_w + (self.appetite * self.limit_w - self.idle_w) * util * pace
    }

    /// The share of its full clock at which it stays within its power limit.
    pub fn pace_at(&self, util: f64) -> f64 {
        ((self.limit_w - self.idle_w) / (self.draw_w(util, 1.0) - self.idle_w)).min(1.0)
    }
}

#[derive(Debug)]
pub struct Gpu {
    pub uuid: String,
    pub node: usize,
    pub index: u32,
    pub card: &'static Card,
    /// The share of memory in use while nothing is wrong.
    pub resident: f64,
}

impl Gpu {
    pub fn host(&self) -> String {
        format!("gpu-node-{}", self.node + 1)
    }
}

#[derive(Debug)]
pub struct Replica {
    pub model: usize,
    pub gpu: usize,
    pub pod: String,
    /// When it starts to serve.
    pub born_s: f64,
}

#[derive(Debug, Default)]
pub struct Cluster {
    pub gpus: Vec<Gpu>,
    pub replicas: Vec<Replica>,
    /// How far each node's clock is ahead of the gateway's, in seconds.
    pub skew_s: Vec<f64>,
    seed: u64,
    same_cards: bool,
    small_cards: bool,
}

impl Cluster {
    pub fn sized_for(scenario: &Scenario, small_cards: bool) -> Cluster {
        let mut cluster = Cluster {
            seed: scenario.seed,
            same_cards: scenario.same_cards,
            small_cards,
            ..Default::default()
        };
        let peak = workload::peak_rate(scenario);
        for (at, model) in MODELS.iter().enumerate() {
            let shares = scenario.shared_gpus;
            let guest_s = if shares && at == OCR { MODELS[FACE].gpu_s } else { 0.0 };
            let mean_slowness = (0..3).map(|at| cluster.card(at).slowness).sum::<f64>() / 3.0;
            let needed = peak * (model.host_s + (model.gpu_s + guest_s) * mean_slowness) / PEAK_USE;
            if shares && at == FACE {
                let hosts: Vec<usize> =
                    cluster.serving(OCR).map(|replica| cluster.replicas[replica].gpu).collect();
                hosts.into_iter().for_each(|gpu| cluster.add_replica(at, gpu));
                continue;
            }
            for _ in 0..(needed.ceil() as usize).max(2) {
                let gpu = cluster.add_gpu();
                cluster.add_replica(at, gpu);
            }
        }
        cluster
    }

    /// Every third GPU is of the slower kind.
    fn card(&self, gpu: usize) -> &'static Card {
        match gpu % 3 {
            _ if self.small_cards => &L4,
            2 if !self.same_cards => &T4,
            _ => &A10,
        }
    }

    /// Adds a GPU. Two make a node.
    pub fn add_gpu(&mut self) -> usize {
        let at = self.gpus.len();
        let mut random = stream(self.seed, 0x100 + at as u64);
        let hex = format!("{:032x}", random.random::<u128>());
        let uuid = format!(
            "GPU-{}-{}-{}-{}-{}",
            &hex[..8],
            &hex[8..12],
            &hex[12..16],
            &hex[16..20],
            &hex[20..]
        );
        // Some runtimes take nearly all memory on purpose, and it does no harm.
        let resident = if at % 4 == 1 { 0.92 } else { random.random_range(0.25..0.5) };
        let card = self.card(at);
        self.gpus.push(Gpu { uuid, node: at / 2, index: at as u32 % 2, card, resident });
        if at.is_multiple_of(2) {
            self.skew_s.push(random.random_range(-0.3..0.3));
        }
        at
    }

    pub fn add_replica(&mut self, model: usize, gpu: usize) {
        let pod = format!("{}-{}", MODELS[model].service, self.serving(model).count());
        self.replicas.push(Replica { model, gpu, pod, born_s: 0.0 });
    }

    /// The replicas of a model.
    pub fn serving(&self, model: usize) -> impl Iterator<Item = usize> + Clone {
        (0..self.replicas.len()).filter(move |&replica| self.replicas[replica].model == model)
    }

    pub fn gpu_of(&self, replica: usize) -> &Gpu {
        &self.gpus[self.replicas[replica].gpu]
    }
}
