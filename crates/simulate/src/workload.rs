//! What arrives, and how much work each call is. It is drawn before the run, so that a second run
//! without faults serves the very same requests.

use std::f64::consts::TAU;

use gpublame_telemetry::time::{DAY, SECOND};
use rand::{Rng, RngExt};
use rand_distr::{Exp1, StandardNormal};

use crate::cluster::{Cluster, FACE, MODELS};
use crate::faults::Fault;
use crate::{FaultType, Scenario, stream};

/// The share of calls that fail at the first try.
const FAILURES: f64 = 0.004;
/// A job searches for duplicate faces this often, for this long, at this share of ArcFace's capacity.
const PEAK_EVERY_S: f64 = 900.0;
const PEAK_LENGTH_S: f64 = 45.0;
const PEAK_SHARE: f64 = 0.25;

/// The share of verifications that come from the client whose inputs may grow.
pub const HEAVY_SHARE: f64 = 0.25;

/// A stage without a model.
pub struct Dependency {
    pub stage: &'static str,
    pub median_s: f64,
    spread: f64,
}

pub const DEPENDENCIES: [Dependency; 3] = [
    Dependency { stage: "fetch_media", median_s: 1.4, spread: 0.2 },
    Dependency { stage: "sanctions", median_s: 1.0, spread: 0.2 },
    Dependency { stage: "persist", median_s: 0.25, spread: 0.25 },
];

/// One call's work, against its model's median.
#[derive(Debug, Clone, Copy)]
pub struct Work {
    pub size: f32,
    /// A draw from 0 to 1, which decides where random routing sends the call.
    pub lot: f32,
    pub fails: bool,
}

#[derive(Debug)]
pub struct Verification {
    pub arrives_s: f64,
    pub dependencies_s: [f32; 3],
    pub work: [Work; 3],
}

impl Verification {
    pub fn is_from_heavy_client(&self) -> bool {
        // Face match is routed in turn, which leaves its lot free.
        f64::from(self.work[FACE].lot) < HEAVY_SHARE
    }
}

/// A call that belongs to no verification, and arrives with no trace context.
#[derive(Debug)]
pub struct Extra {
    pub arrives_s: f64,
    pub model: usize,
    pub work: Work,
    pub from_fault: bool,
}

#[derive(Debug)]
pub struct Workload {
    pub verifications: Vec<Verification>,
    pub extras: Vec<Extra>,
}

/// The daily curve: half above the mean at 14:00 UTC, and half below it at 02:00.
fn curve(scenario: &Scenario, seconds: f64) -> f64 {
    let day = (scenario.start_ns.rem_euclid(DAY) / SECOND) as f64 + seconds;
    1.0 + 0.5 * (TAU * (day / 86_400.0 - 1.0 / 3.0)).sin()
}

fn curve_points(scenario: &Scenario) -> impl Iterator<Item = f64> {
    (0..1000).map(|n| curve(scenario, scenario.seconds() * f64::from(n) / 1000.0))
}

fn rate_scale(scenario: &Scenario) -> f64 {
    scenario.verifications as f64
        / scenario.seconds()
        / (curve_points(scenario).sum::<f64>() / 1000.0)
}

/// Verifications a second.
pub fn rate(scenario: &Scenario, seconds: f64) -> f64 {
    rate_scale(scenario) * curve(scenario, seconds)
}

pub fn peak_rate(scenario: &Scenario) -> f64 {
    rate_scale(scenario) * curve_points(scenario).fold(0.0, f64::max)
}

fn varied(random: &mut impl Rng, spread: f64) -> f64 {
    (spread * random.sample::<f64, _>(StandardNormal)).exp()
}

fn work(random: &mut impl Rng, model: usize) -> Work {
    Work {
        size: varied(random, MODELS[model].spread) as f32,
        lot: random.random(),
        fails: random.random_bool(FAILURES),
    }
}

impl Workload {
    pub fn draw(scenario: &Scenario, cluster: &Cluster, faults: &[Fault]) -> Workload {
        let mut random = stream(scenario.seed, 2);
        let mut verifications = Vec::with_capacity(scenario.verifications);
        while verifications.len() < scenario.verifications {
            let arrives_s = random.random_range(0.0..scenario.seconds());
            if random.random_range(0.0..1.5) < curve(scenario, arrives_s) {
                let dependencies_s =
                    DEPENDENCIES.map(|d| (d.median_s * varied(&mut random, d.spread)) as f32);
                verifications.push(Verification {
                    arrives_s,
                    dependencies_s,
                    work: [0, 1, 2].map(|m| work(&mut random, m)),
                });
            }
        }
        verifications.sort_by(|a, b| a.arrives_s.total_cmp(&b.arrives_s));

        let mut extras = Vec::new();
        let mut send = |model, from_s: f64, to_s: f64, rate: f64, from_fault| {
            let mut arrives_s = from_s;
            loop {
                arrives_s += random.sample::<f64, _>(Exp1) / rate;
                if arrives_s >= to_s.min(scenario.seconds()) {
                    break;
                }
                extras.push(Extra { arrives_s, model, work: work(&mut random, model), from_fault });
            }
        };
        let capacity =
            cluster.serving(FACE).count() as f64 / (MODELS[FACE].host_s + MODELS[FACE].gpu_s);
        for peak in 0..(scenario.seconds() / PEAK_EVERY_S).ceil() as usize {
            let from_s = (peak as f64 + 0.2) * PEAK_EVERY_S;
            send(
                FACE,
                from_s,
                from_s + PEAK_LENGTH_S,
                (PEAK_SHARE * capacity).min(3.0 * rate(scenario, from_s)),
                false,
            );
        }
        for surge in faults.iter().filter(|fault| fault.kind == FaultType::Surge) {
            send(surge.model, surge.start_s, surge.end_s, surge.strength, true);
        }
        Workload { verifications, extras }
    }
}
