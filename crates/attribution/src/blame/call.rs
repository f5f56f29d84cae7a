//! Divides a slow call's excess among its suspects.
//!
//! Slow work belongs to the slowdown or the change that the call is part of. Time that it lost to other
//! calls belongs to the factors whose return cures that queue in a replay.

use gpublame_telemetry::time::{Window, ms};

use super::causes::Moments;
use super::excess::Excess;
use super::{Blamer, Contribution};
use crate::finding::Finding;
use crate::gpu::GpuEvidence;
use crate::history::{CallBaseline, Factor};
use crate::replay::{Cure, Suspect, queued_ms};
use crate::replicas::CallIndex;
use crate::rules::{self, Evidence, Failure, FailureKind, SlowerCard};
use crate::slowdowns::Symptom;
use crate::thresholds::{LIGHT_CALL, MIN_SLOW_CALLS, XID_REACH_NS};

/// The factors that moved explain a queue only if together they cure this share of it.
const CURED: f64 = 0.5;
/// This share will do where it is enough to keep the budget.
const CURED_THE_BREACH: f64 = 0.25;

/// Where a part of a call's excess went.
#[derive(Debug, Clone, Copy)]
enum Source {
    /// Its own work was slow for this reason.
    Work(Suspect),
    /// It waited behind what this had built, and whether a replay shows that.
    Queue(Suspect, bool),
    /// It met other calls, and nothing had moved.
    Chance,
    /// This call alone was slow, and those around it were not.
    Itself,
    Failure,
}

#[derive(Clone, Copy)]
struct Part {
    source: Source,
    ms: f64,
    /// What undoing its source alone would save. Two factors may each be enough to cure a queue.
    saves_ms: f64,
}

impl Part {
    fn of(source: Source, ms: f64) -> Part {
        Part { source, ms, saves_ms: ms }
    }
}

impl Blamer<'_> {
    pub(super) fn explain_call(&self, id: CallIndex, excess: &Excess) -> Vec<Contribution> {
        let contribution = |Part { ms, saves_ms, .. }, finding| Contribution {
            node: excess.node,
            ms,
            saves_ms,
            stage: None,
            model: Some(self.work.replica_of(id).model.clone()),
            operation: None,
            call: Some(id),
            finding,
        };
        if let Some(delay) = self.batch_delay(id) {
            return vec![contribution(
                Part::of(Source::Chance, excess.ms),
                rules::judge(Evidence::BatchDelay(&delay)),
            )];
        }
        // The wait comes first, so a caller that gave up may never have seen the work. A gap in front of
        // the call is nothing but wait.
        let mut left = excess.ms;
        let mut parts = Vec::new();
        let lists = self.usual[id].as_ref().map(|usual| self.divide(id, usual)).unwrap_or_default();
        for list in lists.into_iter().take(if excess.whole { 2 } else { 1 }) {
            let sum: f64 = list.iter().map(|part| part.ms).sum();
            let scale = (left / sum).min(1.0);
            let scaled = list.into_iter().map(|part| Part {
                ms: part.ms * scale,
                saves_ms: part.saves_ms * scale,
                ..part
            });
            parts.extend(scaled.filter(|part| part.ms > 0.0));
            left -= sum.min(left);
        }
        parts.extend(excess.wasted.then_some(Part::of(Source::Failure, left)));
        let explained = parts.into_iter().map(|part| {
            let finding = self.finding(id, part.source);
            let mut finding = self.standing_like(id, &finding).cloned().unwrap_or(finding);
            if excess.wasted {
                finding.evidence.push_str(" It was tried again.");
            }
            contribution(part, finding)
        });
        explained.collect()
    }

    /// The parts of a call's wait, and those of its work.
    fn divide(&self, id: CallIndex, usual: &CallBaseline) -> [Vec<Part>; 2] {
        let call = &self.work.served[id];
        let overrun = usual.overrun(call);
        let waits = self.in_the_queue(id, overrun.waited);
        let slowdowns = || self.slowdowns_of(call.replica).map(|id| (id, &self.slowdowns[id]));
        let of_slowdown = |slowdown| Source::Work(Suspect::Slowdown(slowdown));
        let pause = slowdowns().find(|(_, own)| {
            own.symptom == Symptom::Pause && own.during.intersect(call.working()).length() > 0
        });
        if let Some((pause, _)) = pause {
            return [
                waits,
                vec![Part::of(of_slowdown(pause), (call.work_ms() - usual.work()).max(0.0))],
            ];
        }

        let is_a_cause = |&slowdown: &_| !self.causes.finding(slowdown).follows_from_load;
        let slow_gpu = self.slowdown_of(id, Symptom::Gpu);
        let is_heavy = self.usual.work_ratio(id, call) >= Some(LIGHT_CALL);
        let inputs = self.shifts.iter().position(|shift| {
            is_heavy
                && shift.pool == self.work.replica_of(id).pool_index
                && shift.moved.factor == Factor::MeanWork
                && shift.kept(call).is_some()
        });
        let mut crowded_ms = queued_ms(self, &self.causes.findings, id) - overrun.waited;
        let mut works = vec![Part::of(
            self.slowdown_of(id, Symptom::Host).map_or(Source::Itself, of_slowdown),
            overrun.host,
        )];
        match (slow_gpu.filter(is_a_cause), inputs) {
            (Some(slowdown), _) if self.slowdowns[slowdown].is_in_parallel => {
                works.push(Part::of(
                    of_slowdown(slowdown),
                    overrun.gpu + std::mem::take(&mut crowded_ms),
                ));
            }
            (Some(slowdown), _) => works.push(Part::of(of_slowdown(slowdown), overrun.gpu)),
            (None, Some(shift)) => {
                crowded_ms -= if slow_gpu.is_some() { overrun.gpu } else { 0.0 };
                works.push(Part::of(Source::Work(Suspect::Shift(shift)), overrun.gpu));
            }
            (None, None) if slow_gpu.is_none() => works.push(Part::of(Source::Itself, overrun.gpu)),
            (None, None) => {}
        }
        for &(change, ms) in &usual.standing {
            let own = slowdowns().find(|(_, own)| own.change == Some(change)).map(|(id, _)| id);
            works
                .extend(own.filter(is_a_cause).map(|slowdown| Part::of(of_slowdown(slowdown), ms)));
        }
        works.extend(self.in_the_queue(id, crowded_ms));
        [waits, works]
    }

    /// Divides time that a call lost to other calls. Each factor weighs by what it cures and by the work that it added.
    fn in_the_queue(&self, id: CallIndex, ms: f64) -> Vec<Part> {
        let share_of = |cures: &[Cure]| cures.iter().map(|cure| cure.share).sum::<f64>().min(1.0);
        // How the pool is built is a cause only of what nothing that moved explains.
        let all = self.causes.replay(id).cures(id);
        let mut moved = all.to_vec();
        moved.retain(
            |cure| !matches!(cure.suspect, Suspect::Shift(at) if self.shifts[at].is_built_in()),
        );
        let cures = if share_of(&moved) >= CURED { &moved } else { all };
        let call = &self.work.served[id];
        let trace = &self.hours[usize::from(call.hour)].traces[call.trace as usize];
        let late_ms = gpublame_telemetry::time::ms(trace.duration_ns - self.query.budget_ns);
        let cured = match share_of(cures) {
            share if share >= CURED_THE_BREACH && (0.0..=share * ms).contains(&late_ms) => {
                share.max(CURED)
            }
            share => share,
        };
        if cured < CURED {
            return vec![Part::of(Source::Chance, ms)];
        }
        let total: f64 = cures.iter().map(|cure| cure.share * cure.added_ms).sum();
        let parts = cures.iter().map(|cure| Part {
            source: Source::Queue(cure.suspect, cure.is_replayed),
            ms: ms * cured * cure.share * cure.added_ms / total,
            saves_ms: ms * cure.share,
        });
        parts.chain([Part::of(Source::Chance, ms * (1.0 - cured))]).collect()
    }

    fn finding(&self, id: CallIndex, source: Source) -> Finding {
        let call = &self.work.served[id];
        match source {
            Source::Work(Suspect::Slowdown(slowdown)) => self.causes.finding(slowdown).clone(),
            Source::Queue(Suspect::Slowdown(slowdown), _) => {
                let is_elsewhere = self.slowdowns[slowdown].replica != call.replica;
                rules::queued_behind(
                    self.causes.finding(slowdown),
                    &self.waited(id, true),
                    is_elsewhere,
                )
            }
            Source::Work(Suspect::Shift(shift)) => self.moved(id, shift, true),
            Source::Queue(Suspect::Shift(shift), is_replayed) => self.moved(id, shift, is_replayed),
            Source::Chance => self.unmoved(id),
            Source::Itself => {
                let usual_ms = self.usual[id].as_ref().map_or(0.0, CallBaseline::work);
                let gpu = self.gpu_during(id, |moments| moments.working);
                self.at_its_replica(
                    id,
                    Evidence::LoneCall { took_ms: call.work_ms(), usual_ms, gpu: gpu.as_ref() },
                )
            }
            Source::Failure => self.failed_call(id),
        }
    }

    /// The finding of a lasting change that has the same fault of the same GPU. Such a change wavers, and stays one fault.
    fn standing_like(&self, id: CallIndex, like: &Finding) -> Option<&Finding> {
        let own = self.slowdowns_of(self.work.served[id].replica);
        let current = own.filter(|&own| self.slowdowns[own].calls.contains(&self.work.turn(id)));
        current.map(|own| self.causes.finding(own)).find(|standing| {
            like.change_id.is_none()
                && standing.change_id.is_some()
                && like.cause.is_gpu_fault()
                && (standing.reason, &standing.gpu) == (like.reason, &like.gpu)
        })
    }

    /// What a call's GPU did at one of its moments, where that was joined.
    pub(super) fn gpu_during(
        &self,
        id: CallIndex,
        moment: fn(Moments) -> Window,
    ) -> Option<GpuEvidence> {
        let gpu = self.work.replica_of(id).join.gpu()?;
        self.gpus.evidence(gpu, moment(Moments::of(self, id)), &self.causes.joined)
    }

    pub(super) fn slower_card(&self, id: CallIndex) -> Option<SlowerCard> {
        let replica = self.work.replica_of(id);
        let (faster, extra_ms) =
            self.reference.fastest_card(&self.work.work_kind(&self.work.served[id]))?;
        Some(SlowerCard {
            replica: replica.name.clone(),
            card: replica.card.clone()?,
            faster_card: faster.clone(),
            extra_ms,
        })
    }

    fn at_its_replica(&self, id: CallIndex, evidence: Evidence) -> Finding {
        let replica = Some(self.work.replica_of(id).name.clone());
        Finding { gpu: self.gpu_of(id), replica, ..rules::judge(evidence) }
    }

    pub(super) fn failed_call(&self, id: CallIndex) -> Finding {
        let call = &self.work.served[id];
        let replica = self.work.replica_of(id);
        // A GPU that has failed goes on failing calls, so its XID may be as old as the last call that it served.
        let (earlier, later) = replica.calls.split_at(self.work.turn(id));
        let has_succeeded = |&other: &CallIndex| !self.work.served[other].error;
        let last = earlier.iter().rposition(has_succeeded);
        let failed_before = earlier.len() - last.map_or(0, |turn| turn + 1);
        let has_stopped = later
            .iter()
            .position(has_succeeded)
            .is_none_or(|next| failed_before + next >= MIN_SLOW_CALLS);
        let since =
            last.map_or(i64::MIN, |turn| self.work.served[earlier[turn]].sent_ns - XID_REACH_NS);
        let xid_time = Window { since, until: call.end_ns + XID_REACH_NS };
        let gpus = replica.join.gpus.iter().filter(|_| call.error && has_stopped);
        if let Some(failed) =
            gpus.into_iter().find_map(|gpu| self.gpus.failed(&replica.name, gpu, xid_time))
        {
            return rules::judge(Evidence::FailedGpu(&failed));
        }
        let failure = Failure {
            kind: FailureKind::Call(self.gpu_during(id, |moments| moments.ending).map(Box::new)),
            took_ms: ms(call.end_ns - call.arrival_ns),
            name: replica.site.process(),
            stage: self.work.kind(call).stage.clone(),
            may_hide_a_model: true,
            is_in_the_caller: false,
        };
        self.at_its_replica(id, Evidence::Failure(&failure))
    }
}
