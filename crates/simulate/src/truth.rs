//! Which fault caused which breach, found by serving the same requests again without faults.

use std::collections::BTreeMap;

use gpublame_telemetry::TraceId;
use gpublame_telemetry::time::Time;
use serde::Serialize;

use crate::cluster::MODELS;
use crate::engine::{self, Run};
use crate::faults::{Fault, STALL_S};
use crate::workload::DEPENDENCIES;
use crate::{FaultType, Simulation, traces};

/// A breach is labelled when the fault's own stage accounts for this share of the time saved without faults.
const CLEAR_SHARE: f64 = 0.7;

/// A fault that was injected.
#[derive(Debug, Clone, Serialize)]
pub struct Injected {
    /// What went wrong.
    pub kind: FaultType,
    /// The cause that a right answer gives.
    pub cause: &'static str,
    /// The reason that a right answer gives.
    pub reason: Option<&'static str>,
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
            let slot = self
                .faults
                .iter()
                .filter(|fault| fault.start_s < end_s)
                .filter_map(|fault| fault.slot)
                .max();
            let mut culprits = (0..faults.len())
                .filter(|&at| self.faults[at].slot.is_none_or(|own| Some(own) == slot))
                .filter_map(|at| {
                    Some(Label {
                        fault: at,
                        stage: self.struck_stage(&self.faults[at], &cured, number)?,
                    })
                });
            if let (Some(label), None, false) =
                (culprits.next(), culprits.next(), misses(cured_end_s))
            {
                labels.insert(trace_id, label);
            }
        }
        Truth { faults, breaches, labels }
    }

    /// The stage in which a fault cost a verification most of the time that it lost, if there is one.
    fn struck_stage(&self, fault: &Fault, cured: &Run, number: usize) -> Option<&'static str> {
        let (arrives_s, end_s) =
            (self.workload.verifications[number].arrives_s, self.run.outcomes[number].end_s);
        // The first minute of a retry storm is as much the doing of the stall that set it off.
        let is_early =
            fault.kind == FaultType::RetryStorm && arrives_s < fault.start_s + STALL_S + 60.0;
        if is_early || end_s <= fault.start_s || arrives_s >= 2.0 * fault.end_s - fault.start_s {
            return None;
        }
        let sharing = self
            .cluster
            .replicas
            .iter()
            .filter(|replica| is_of_a_gpu(fault) && fault.gpus.contains(&replica.gpu));
        let gain = |stage| {
            self.stage_seconds(&self.run, number, stage) - self.stage_seconds(cured, number, stage)
        };
        [stage_of(fault)]
            .into_iter()
            .chain(sharing.map(|replica| MODELS[replica.model].stage))
            .find(|&stage| gain(stage) >= CLEAR_SHARE * (end_s - cured.outcomes[number].end_s))
    }

    fn stage_seconds(&self, run: &Run, number: usize, stage: &str) -> f64 {
        let outcome = &run.outcomes[number];
        if stage == traces::ROOT {
            return outcome.stalled_s;
        }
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
        let (model, gpu) = (&MODELS[fault.model], &self.cluster.gpus[fault.gpus[0]]);
        Injected {
            kind: fault.kind,
            cause: fault.kind.cause(),
            reason: fault.kind.reason(),
            start: Time(self.scenario.instant(fault.start_s.floor())),
            end: Time(self.scenario.instant(fault.end_s.ceil())),
            stage: stage_of(fault),
            model: (stage_of(fault) == model.stage).then_some(model.name),
            gpu: (is_of_a_gpu(fault) && fault.gpus.len() == 1)
                .then(|| [gpu.uuid.clone(), format!("{}/{}", gpu.host(), gpu.index)]),
        }
    }
}

fn is_of_a_gpu(fault: &Fault) -> bool {
    fault.kind.slows_a_gpu() || fault.kind == FaultType::GpuFault
}

fn stage_of(fault: &Fault) -> &'static str {
    match fault.kind {
        FaultType::SlowDependency => DEPENDENCIES[fault.dependency].stage,
        FaultType::SlowGateway => traces::ROOT,
        _ => MODELS[fault.model].stage,
    }
}
