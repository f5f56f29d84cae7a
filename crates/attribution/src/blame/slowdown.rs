//! The row of evidence for a slowdown.

use std::ops::Range;

use gpublame_telemetry::stats::{median, share};
use gpublame_telemetry::time::ms;
use gpublame_trace::JoinedBy;

use crate::context::HourContext;
use crate::finding::{Cause, Finding};
use crate::gpu::{GpuEvidence, SampleJoin};
use crate::replicas::Replica;
use crate::rules::{self, Evidence, GpuLink, SlowWork};
use crate::slowdowns::{Slowdown, SlowdownIndex, Symptom};
use gpublame_pool::ReplicaIndex;

/// A slowdown's figures are taken from about so many of its calls.
const MAX_SAMPLED: usize = 64;

impl HourContext<'_> {
    /// Joins every slowdown to the samples of each GPU that it may have been on.
    pub fn join_slowdowns<J: SampleJoin>(&self, join: &J) -> Result<(), J::Error> {
        for slowdown in &self.slowdowns {
            let gpus = &self.work.replicas[slowdown.replica].join.gpus;
            gpus.iter().for_each(|gpu| self.gpus.ask_about(gpu, slowdown));
        }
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
        let mut gpus = if matches!(slowdown.symptom, Symptom::Host | Symptom::Pause) {
            vec![]
        } else {
            self.gpu_evidence(slowdown)
        };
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
            replica: (finding.cause != Cause::SlowerVersion).then(|| replica.name.clone()),
            began_ns: Some(slowdown.during.since),
            ..finding
        }
    }

    fn slow_work(&self, slowdown: &Slowdown) -> SlowWork {
        let replica = &self.work.replicas[slowdown.replica];
        let calls = &replica.calls[slowdown.calls.clone()];
        let first = &self.work.served[calls[0]];
        let faster = self.usual[calls[0]].as_ref().and_then(|usual| usual.before.as_ref());
        let (some, siblings) =
            (calls.iter().step_by(calls.len() / MAX_SAMPLED + 1), self.siblings_then(slowdown));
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
            releases: faster
                .map(|faster| self.work.kind(first).release.names_beside(&faster.release))
                .unwrap_or_default(),
            slow_share: share(
                some.clone().filter_map(|&id| Some(self.work_ratio(id)? >= slowdown.ratio.sqrt())),
            )
            .unwrap_or(1.0),
            overlaps: replica.overlaps,
            idle_ms: self.idle_ms(replica, slowdown.calls.clone()).unwrap_or(0.0),
            usual_idle_ms: self.idle_ms(
                replica,
                slowdown.calls.start.saturating_sub(MAX_SAMPLED)..slowdown.calls.start,
            ),
            slow_siblings: siblings.iter().filter(|&&is_slow| is_slow).count(),
            healthy_siblings: siblings.iter().filter(|&&is_slow| !is_slow).count(),
            is_sampled: calls.iter().any(|&call| self.work.served[call].weight > 1.0),
            link: GpuLink::Unnamed,
            is_join_doubtful: is_joined_by_index(replica)
                && replica.join.gpu().is_some_and(|gpu| self.gpus.follows_the_calls(gpu).is_none()),
        }
    }

    /// For each replica of the same model that served on another device meanwhile, whether it was slow in the same way.
    fn siblings_then(&self, slowdown: &Slowdown) -> Vec<bool> {
        let own = &self.work.replicas[slowdown.replica];
        let is_slow = |id: ReplicaIndex| {
            let other = &self.work.replicas[id];
            let is_apart = other.process != own.process
                && (other.join.gpus.is_empty() || other.join.gpus != own.join.gpus);
            let alike = self
                .slowdowns_of(id)
                .map(|id| &self.slowdowns[id])
                .filter(|other| other.symptom == slowdown.symptom);
            let slow_ns: i64 =
                alike.map(|other| other.during.intersect(slowdown.during).length().max(0)).sum();
            (is_apart && !self.work.turns(other, slowdown.during).is_empty())
                .then_some(4 * slow_ns >= slowdown.during.length())
        };
        self.siblings(own).into_iter().filter_map(is_slow).collect()
    }

    /// The median time for which a replica had been idle before some of its calls.
    fn idle_ms(&self, replica: &Replica, turns: Range<usize>) -> Option<f64> {
        let (call, step) =
            (|turn: usize| &self.work.served[replica.calls[turn]], turns.len() / MAX_SAMPLED + 1);
        median(
            turns
                .filter(|&turn| turn > 0)
                .step_by(step)
                .map(|turn| ms(call(turn).start_ns - call(turn - 1).end_ns).max(0.0)),
        )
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
