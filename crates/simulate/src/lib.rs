//! A simulated KYC cluster with faults of known cause: the source of sample data and of the tests' truth.
//!
//! A verification fetches its media, runs OCR and liveness side by side, matches the face, screens
//! for sanctions and saves the result. The same scenario always gives the same data.

mod cluster;
mod device;
mod engine;
mod faults;
mod gpu_samples;
mod kinds;
pub mod otlp;
mod traces;
mod truth;
mod workload;

use gpublame_telemetry::Batch;
use gpublame_telemetry::filter::AttributeFilter;
use gpublame_telemetry::time::{DAY, SECOND};

pub use kinds::FaultType;
pub use truth::{Injected, Label, Truth};

use cluster::Cluster;
use engine::Run;
use faults::Fault;
use workload::Workload;

/// What happens in the cluster.
#[derive(Debug, Clone)]
pub struct Scenario {
    /// How many verifications arrive.
    pub verifications: usize,
    /// The seed of every random draw.
    pub seed: u64,
    /// When the first may arrive, in nanoseconds since 1970.
    pub start_ns: i64,
    /// For how long they arrive.
    pub duration_ns: i64,
    /// Face match runs on the GPUs of OCR instead of its own.
    pub shared_gpus: bool,
    /// All GPUs are of the faster kind.
    pub same_cards: bool,
}

impl Scenario {
    /// A day from `start_ns`.
    pub fn day(verifications: usize, seed: u64, start_ns: i64) -> Scenario {
        Scenario {
            verifications,
            seed,
            start_ns,
            duration_ns: DAY,

            shared_gpus: false,
            same_cards: false,
        }
    }

    fn seconds(&self) -> f64 {
        self.duration_ns as f64 / SECOND as f64
    }

    /// A moment of the simulation, to the microsecond.
    fn instant(&self, seconds: f64) -> i64 {
        self.start_ns + (seconds * 1e6).round() as i64 * 1000
    }
}

/// What goes wrong in a [`Scenario`], and on which cards.
#[derive(Debug, Clone, Default)]

pub struct Conditions {
    /// The faults, in order. As many are injected as the duration has room for.
    pub faults: Vec<FaultType>,
    /// A fault that stays, and the nanoseconds after the start at which it begins.
    pub lasting: Option<(FaultType, i64)>,
    /// All GPUs are small cards, which meet their power limit whenever they are busy.
    pub small_cards: bool,
    /// Each fault is only just strong enough to be seen, and breaks only a tight budget.
    pub mild: bool,
    /// Two faults happen at a time.
    pub in_pairs: bool,
}

/// How the workers are traced.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Style {
    /// A span for each phase, with the GPU's UUID and the batch's size.
    Sdk,
    /// Triton's spans and events. Only the pod is known.
    Triton,
    /// One span a call, with the host and the GPU's index.
    Bare,
}

/// Which fields the GPU samples hold.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fields {
    /// Every field that blame can use.
    All,
    /// dcgm-exporter's defaults: the clock, but no throttle reasons and no limits.
    DcgmDefaults,
    /// A plain nvidia-smi log: no clock either.
    Basic,
}

/// What is recorded of the simulation.
#[derive(Debug, Clone, Copy)]
pub struct Telemetry {
    /// How the workers are traced.
    pub style: Style,
    /// The share of traces that is kept, from 0 to 1.
    pub trace_share: f64,
    /// The fields of a GPU sample.
    pub fields: Fields,
    /// Seconds between GPU samples.
    pub sample_every_s: u32,
}

impl Default for Telemetry {
    fn default() -> Self {
        Telemetry { style: Style::Sdk, trace_share: 1.0, fields: Fields::All, sample_every_s: 1 }
    }
}

/// A finished simulation.
#[derive(Debug)]
pub struct Simulation {
    scenario: Scenario,
    cluster: Cluster,
    faults: Vec<Fault>,
    workload: Workload,
    run: Run,
}

impl Simulation {
    /// Sizes a cluster to the scenario's load and runs it.
    pub fn run(scenario: Scenario, conditions: &Conditions) -> Simulation {
        let mut cluster = Cluster::sized_for(&scenario, conditions.small_cards);
        let faults = faults::schedule(&scenario, conditions, &mut cluster);
        let workload = Workload::draw(&scenario, &cluster, &faults);
        let run = engine::run(&cluster, &workload, &faults);
        Simulation { scenario, cluster, faults, workload, run }
    }

    /// How many GPUs the cluster has.
    pub fn gpus(&self) -> usize {
        self.cluster.gpus.len()
    }

    /// The rows that a receiver would store, in batches of a size fit for one file.
    pub fn batches<'a>(
        &'a self,
        telemetry: Telemetry,
        filter: &'a AttributeFilter,
    ) -> impl Iterator<Item = Batch> + 'a {
        const ROWS: usize = 250_000;
        let resources: Vec<_> = traces::resources(self, telemetry.style)
            .into_iter()
            .map(|r| filter.resource(r))
            .collect();
        let mut spans = traces::all(self, telemetry)
            .flatten()
            .map(move |(at, raw)| filter.span(&resources[at], raw));
        let mut samples = gpu_samples::all(self, telemetry);
        std::iter::from_fn(move || {
            let batch = Batch {
                spans: spans.by_ref().take(ROWS).collect(),
                samples: samples.by_ref().take(ROWS).collect(),
            };
            (!batch.is_empty()).then_some(batch)
        })
    }
}

/// A generator for one purpose, so that a change to one draw moves no other.
fn stream(seed: u64, purpose: u64) -> rand::rngs::Xoshiro256PlusPlus {
    rand::SeedableRng::seed_from_u64(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ purpose)
}

#[cfg(test)]
mod tests {
    use gpublame_telemetry::time::HOUR;

    use super::*;

    fn hour(seed: u64, faults: &[FaultType]) -> Simulation {
        let scenario = Scenario { duration_ns: HOUR, ..Scenario::day(2000, seed, 500_000 * HOUR) };
        Simulation::run(scenario, &Conditions { faults: faults.into(), ..Default::default() })
    }

    fn rows(simulation: &Simulation) -> Vec<Batch> {
        simulation.batches(Telemetry::default(), &AttributeFilter::default()).collect()
    }

    #[test]
    fn a_seed_fixes_every_row() {
        assert!(rows(&hour(1, FaultType::USUAL)) == rows(&hour(1, FaultType::USUAL)));
        assert!(rows(&hour(1, &[])) != rows(&hour(2, &[])));
    }

    #[test]
    fn a_healthy_cluster_holds_its_budget_with_about_twenty_spans_a_verification() {
        let healthy = hour(3, &[]);
        assert!(healthy.truth(8 * SECOND).breaches.len() < 20);
        let spans: usize = rows(&healthy).iter().map(|batch| batch.spans.len()).sum();
        assert!((18..26).contains(&(spans / 2000)), "{spans}");
    }

    #[test]
    fn every_kind_of_fault_causes_breaches() {
        for &kind in FaultType::ALL {
            let conditions = Conditions { faults: vec![kind], ..Default::default() };
            let busy = Scenario { duration_ns: HOUR / 2, ..Scenario::day(4000, 4, 500_000 * HOUR) };
            let simulation = Simulation::run(busy, &conditions);
            assert!(simulation.truth(8 * SECOND).labels.len() >= 3, "{kind:?}");
        }
    }

    #[test]
    fn a_lasting_fault_causes_breaches_to_the_end() {
        let lasting = Some((FaultType::SlowDependency, HOUR / 4));
        let truth =
            Simulation::run(hour(6, &[]).scenario, &Conditions { lasting, ..Default::default() })
                .truth(8 * SECOND);
        assert_eq!(
            [truth.faults[0].start.0, truth.faults[0].end.0],
            [2_000_001 * (HOUR / 4), 500_001 * HOUR]
        );
        assert!(truth.labels.len() > 500, "{}", truth.labels.len());
    }

    #[test]
    fn two_faults_at_once_strike_two_stages_and_each_has_breaches_of_its_own() {
        let faults = vec![FaultType::Heat, FaultType::Network];
        let conditions = Conditions { faults, in_pairs: true, ..Default::default() };
        let truth = Simulation::run(hour(5, &[]).scenario, &conditions).truth(8 * SECOND);
        let [first, second] = &truth.faults[..] else { panic!("{:?}", truth.faults) };
        assert!(first.start.0.max(second.start.0) < first.end.0.min(second.end.0));
        assert_ne!(first.stage, second.stage);
        assert!([0, 1].iter().all(|&at| truth.labels.values().any(|label| label.fault == at)));
    }
}
