//! The row of evidence for a slowdown.

use gpublame_trace::JoinedBy;

use crate::context::HourContext;
use crate::finding::{Cause, Finding};
use crate::gpu::{GpuEvidence, SampleJoin};
use crate::replicas::Replica;
use crate::rules::{self, Evidence, GpuLink, SlowWork};
use crate::slowdowns::{Slowdown, SlowdownIndex, Symptom};

impl HourContext<'_> {
    /// Joins every slowdown to the samples of each GPU that it may have been on.
    pub fn join_slowdowns<J: SampleJoin>(&self, join: &J) -> Result<(), J::Error> {
        self.slowdowns.iter().flat_map(|slowdown| self.gpu_evidence(slowdown)).for_each(drop);
        self.gpus.join_asked(join)
    }

    /// The evidence of each GPU that a slowdown may have been on.
    pub fn gpu_evidence(&self, slowdown: &Slowdown) -> Vec<GpuEvidence> {
        let gpus = &self.work.replicas[slowdown.replica].join.gpus;
        gpus.iter().map(|gpu| self.gpus.evidence_for(gpu, slowdown)).collect()
    }

    /// It may be asked only after [`HourContext::join_slowdowns`].
    pub fn slowdown_finding(&self, id: SlowdownIndex) -> &Finding {
        self.memos.findings[id].get_or_init(|| self.judge(&self.slowdowns[id]))
    }

    pub(super) fn judge(&self, slowdown: &Slowdown) -> Finding {
        let (replica, row) = (&self.work.replicas[slowdown.replica], self.slow_work(slowdown));
        let on = |link| rules::judge(Evidence::SlowWork(&SlowWork { link, ..row.clone() }));
        let mut gpus =
            if slowdown.symptom == Symptom::Host { vec![] } else { self.gpu_evidence(slowdown) };
        let labels = Vec::from_iter(gpus.iter().map(|gpu| gpu.label.clone()));
        let finding = match gpus.len() {
            0 if self.inventory.gpus.is_empty() => on(GpuLink::NoSamples),
            0 => Finding { gpu: replica.join.gpu().cloned(), ..on(GpuLink::Unnamed) },
            1 => {
                let gpu = gpus.remove(0);
                let is_contradicted = is_joined_by_index(replica)
                    && self.gpus.follows_the_calls(&gpu.gpu) == Some(false);
                match on(GpuLink::Known(gpu)) {
                    finding if is_contradicted && finding.cause != Cause::Unknown => {
                        on(GpuLink::Contradicted(labels[0].clone()))
                    }
                    finding => Finding { gpu: replica.join.gpu().cloned(), ..finding },
                }
            }
            _ => {
                let each = gpus.into_iter().map(|gpu| Finding {
                    gpu: Some(gpu.gpu.clone()),
                    ..on(GpuLink::Candidate(gpu))
                });
                let mut faults = each.filter(|finding| finding.cause.is_gpu_fault());
                match (faults.next(), faults.next()) {
                    (Some(mut only), None) => {
                        only.doubt(&format!(
                            "It may have run on any of {}; no other shows a fault.",
                            gpublame_telemetry::text::list(&labels)
                        ));
                        only
                    }
                    _ => on(GpuLink::Several(labels)),
                }
            }
        };
        Finding {
            replica: (slowdown.symptom != Symptom::Version).then(|| replica.name.clone()),
            ..finding
        }
    }

    fn slow_work(&self, slowdown: &Slowdown) -> SlowWork {
        let replica = &self.work.replicas[slowdown.replica];
        let calls = &replica.calls[slowdown.calls.clone()];
        let first = &self.work.served[calls[0]];
        let faster = self.usual[calls[0]].as_ref().and_then(|usual| usual.before.as_ref());
        SlowWork {
            symptom: slowdown.symptom,
            has_phases: first.split,
            model: replica.model.clone(),
            service: replica.site.service.clone(),
            process: replica.site.process(),
            ratio: slowdown.ratio,
            usual_ms: slowdown.usual_ms,
            calls: calls.len(),
            length_ns: slowdown.during.length(),
            model_age_ns: self.model_age_ns(slowdown),
            later_calls: replica.calls.len() - slowdown.calls.end,
            version: self.work.kind(first).version.clone().unwrap_or_default(),
            version_before: faster.map(|faster| faster.version.clone()).unwrap_or_default(),
            is_sampled: calls.iter().any(|&call| self.work.served[call].weight > 1.0),
            link: GpuLink::Unnamed,
            is_join_doubtful: is_joined_by_index(replica)
                && replica.join.gpu().is_some_and(|gpu| self.gpus.follows_the_calls(gpu).is_none()),
        }
    }

    /// See [`SlowWork::model_age_ns`].
    fn model_age_ns(&self, slowdown: &Slowdown) -> Option<i64> {
        let replica = (slowdown.calls.start == 0).then(|| &self.work.replicas[slowdown.replica])?;
        let age = |other: &Replica| {
            Some(slowdown.during.since - self.work.calls_of(other).next()?.start_ns)
        };
        let siblings = || self.work.replicas.iter().filter(|other| other.model == replica.model);
        let was_on_another_gpu =
            siblings().any(|other| other.site == replica.site && age(other) > Some(0));
        siblings().filter_map(age).max().filter(|_| !was_on_another_gpu)
    }
}

/// An index may be the process's own, under `CUDA_VISIBLE_DEVICES`, and not the host's.
fn is_joined_by_index(replica: &Replica) -> bool {
    matches!(replica.join.by, JoinedBy::HostAndIndex | JoinedBy::Config)
}
