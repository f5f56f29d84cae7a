//! Which fault caused which breach, found by serving the same requests again without faults.

use std::collections::BTreeMap;

use gpublame_telemetry::TraceId;
use gpublame_telemetry::time::Time;
use serde::Serialize;

use crate::cluster::MODELS;
use crate::engine::{self, Run};
use crate::faults::{Fault, FaultKind};
use crate::workload::DEPENDENCIES;
use crate::{Simulation, traces};

/// A breach is labelled when the fault's own stage accounts for this share of the time saved without faults.
const CLEAR_SHARE: f64 = 0.7;

/// A fault that was injected.
#[derive(Debug, Clone, Serialize)]
pub struct Injected {
    /// What went wrong.
    pub kind: FaultKind,
    /// The cause that a right answer gives.
    pub cause: &'static str,
    /// When it began.
    pub start: Time,
    /// When it ended. Its queue lasts longer.
    pub end: Time,
    /// The stage that it struck.
    pub stage: &'static str,
    /// That stage's model.
    pub model: Option<&'static str>,
    /// The UUID and the `host/index` of the GPU at fault, if one is.
    pub gpu: Option<[String; 2]>,
}

/// What caused one breach.
#[derive(Debug, Clone, Serialize)]
pub struct Label {
    /// The index of the fault in [`Truth::faults`].
    pub fault: usize,
    /// The stage to blame. On a shared GPU it need not be the fault's own.
    pub stage: &'static str,
}

/// What really happened.
#[derive(Debug, Clone, Serialize)]
pub struct Truth {
    /// The faults, in order.
    pub faults: Vec<Injected>,
    /// Every verification that was longer than the budget.
    pub breaches: Vec<TraceId>,
    /// The breaches that would not have happened without one fault, in one stage.
    pub labels: BTreeMap<TraceId, Label>,
}

impl Simulation {
    /// The faults that were injected, in order.
    pub fn faults(&self) -> Vec<Injected> {
        self.faults.iter().map(|fault| self.describe(fault)).collect()
    }

    /// The truth about this run, at a budget.
    pub fn truth(&self, budget_ns: i64) -> Truth {
        let cured = engine::run(&self.cluster, &self.workload, &[]);
        let faults = self.faults();
        let (mut breaches, mut labels) = (Vec::new(), BTreeMap::new());
        for (number, verification) in self.workload.verifications.iter().enumerate() {
            let (end_s, cured_end_s) =
                (self.run.outcomes[number].end_s, cured.outcomes[number].end_s);
            let misses = |end_s| {
                self.scenario.instant(end_s) - self.scenario.instant(verification.arrives_s)
                    > budget_ns
            };
            if !misses(end_s) {
                continue;
            }
            let trace_id = traces::trace_id(self, number);
            breaches.push(trace_id);
            let Some(at) = self.faults.iter().rposition(|fault| fault.start_s < end_s) else {
                continue;
            };
            let fault = &self.faults[at];
            let sharing = self
                .cluster
                .replicas
                .iter()
                .filter(|replica| fault.kind.slows_a_gpu() && replica.gpu == fault.gpu);
            let mut struck = [faults[at].stage]
                .into_iter()
                .chain(sharing.map(|replica| MODELS[replica.model].stage));
            let gain = |stage| {
                self.stage_seconds(&self.run, number, stage)
                    - self.stage_seconds(&cured, number, stage)
            };
            let is_recent = verification.arrives_s < 2.0 * fault.end_s - fault.start_s;
            let stage = struck.find(|&stage| gain(stage) >= CLEAR_SHARE * (end_s - cured_end_s));
            if let Some(stage) = stage.filter(|_| is_recent && !misses(cured_end_s)) {
                labels.insert(trace_id, Label { fault: at, stage });
            }
        }
        Truth { faults, breaches, labels }
    }

    fn stage_seconds(&self, run: &Run, number: usize, stage: &str) -> f64 {
        let outcome = &run.outcomes[number];
        let calls = outcome.calls.iter().map(|&call| &run.calls[call]);
        let own =
            calls.filter(|call| MODELS[self.cluster.replicas[call.replica].model].stage == stage);
        let dependencies =
            DEPENDENCIES.iter().zip(&outcome.dependencies).filter(|(d, _)| d.stage == stage);
        let calls_s: f64 =
            own.map(|call| call.answered_s.unwrap_or(call.done_s) - call.sent_s).sum();
        calls_s + dependencies.map(|(_, (start, end))| end - start).sum::<f64>()
    }

    fn describe(&self, fault: &Fault) -> Injected {
        let (model, gpu) = (&MODELS[fault.model], &self.cluster.gpus[fault.gpu]);
        let has_model = fault.kind != FaultKind::SlowDependency;
        Injected {
            kind: fault.kind,
            cause: fault.kind.cause(),
            start: Time(self.scenario.instant(fault.start_s.floor())),
            end: Time(self.scenario.instant(fault.end_s.ceil())),
            stage: if has_model { model.stage } else { DEPENDENCIES[fault.dependency].stage },
            model: has_model.then_some(model.name),
            gpu: fault
                .kind
                .slows_a_gpu()
                .then(|| [gpu.uuid.clone(), format!("{}/{}", gpu.host(), gpu.index)]),
        }
    }
}
