//! Divides a slow call's excess among its suspects.
//!
//! A wait inherits the cause of what built the queue, also after the fault has ended. The queue is
//! worked out again without the time that slowdowns cost, and only what is left is load.

use std::cell::OnceCell;

use gpublame_telemetry::text::millis;
use gpublame_telemetry::time::{MINUTE, Window, ms};
use rustc_hash::FxHashMap;

use super::Contribution;
use super::excess::Excess;
use super::supply::XID_REACH_NS;
use crate::baseline::CallBaseline;
use crate::context::HourContext;
use crate::finding::{Cause, Finding, Reason};
use crate::replicas::CallIndex;
use crate::rules::{self, Evidence, Failure, FailureKind};
use crate::slowdowns::{SlowdownIndex, Symptom};
use crate::thresholds::{LIGHT_CALL, SPILL_NS};
use gpublame_pool::ServedCall;

/// Calls further apart than this were not in one queue, whatever sampling left out between them.
const LONGEST_LULL_NS: i64 = 3 * MINUTE;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Suspect {
    Slowdown(SlowdownIndex),
    /// Other traced calls were in the queue, in the batch, or on the GPU.
    Load,
    /// This call alone was slow, and those around it were not.
    Itself,
    Failure,
}

/// The state of Lindley's recursion when a call arrives.
#[derive(Clone, Copy)]
pub struct Queue {
    /// When the first call came that has been followed by an unbroken queue.
    began_ns: i64,
    /// Over the earlier calls of that queue, the most by which the time lost to slowdowns before a
    /// call's start exceeded its wait.
    slack_ms: f64,
}

/// Each call's queue, at its replica alone or at its whole process.
pub type Queues = FxHashMap<(CallIndex, bool), Queue>;

impl HourContext<'_> {
    pub(super) fn explain_call(&self, id: CallIndex, excess: &Excess) -> Vec<Contribution> {
        let (call, replica) = (&self.work.served[id], self.work.replica_of(id));
        let part = |ms, finding| Contribution {
            node: excess.node,
            ms,
            stage: None,
            model: Some(replica.model.clone()),
            operation: None,
            finding,
        };
        if let Some(delay) = self.batch_delay(id) {
            return vec![part(excess.ms, rules::judge(Evidence::BatchDelay(&delay)))];
        }
        let alike =
            self.work.turns(replica, Window { since: call.start_ns, until: call.start_ns + 1 });
        let turn = alike.clone().find(|&turn| replica.calls[turn] == id).unwrap_or(alike.start);

        let (mut waits, mut works, mut queue_began_ns) = (Vec::new(), Vec::new(), call.arrival_ns);
        if let Some(usual) = &self.usual[id] {
            (waits, queue_began_ns) = self.divide_wait(call, turn, usual);
            works = self.divide_work(call, turn, usual);
        }
        // The wait comes first, so a caller that gave up may never have seen the work. A gap in
        // front of the call is nothing but wait.
        let mut left = excess.ms;
        let mut parts = Vec::new();
        for list in [waits, if excess.whole { works } else { vec![] }] {
            let sum: f64 = list.iter().map(|(_, ms)| ms).sum();
            let scale = (left / sum).min(1.0);
            parts.extend(
                list.into_iter()
                    .map(|(suspect, ms)| (suspect, ms * scale))
                    .filter(|(_, ms)| *ms > 0.0),
            );
            left -= sum.min(left);
        }
        parts.extend(excess.wasted.then_some((Suspect::Failure, left)));

        let load = OnceCell::new();
        let load = || load.get_or_init(|| self.load_finding(id, queue_began_ns));
        let contribution = |(suspect, ms)| {
            let mut finding = match suspect {
                Suspect::Slowdown(slowdown) => self.inherited(id, slowdown, load),
                Suspect::Load => load().clone(),
                Suspect::Itself
                    if self.work_ratio(id) >= Some(LIGHT_CALL)
                        && self.has_heavier_inputs(id)
                        && load().reason == Some(Reason::Inputs) =>
                {
                    load().clone()
                }
                Suspect::Itself if let Some(throttled) = self.always_throttled(id, false) => {
                    throttled
                }
                Suspect::Itself => {
                    let usual_ms = self.usual[id].as_ref().map_or(0.0, CallBaseline::work);
                    self.at_its_replica(
                        id,
                        Evidence::LoneCall { took_ms: call.work_ms(), usual_ms },
                    )
                }
                Suspect::Failure => self.failed_call(id),
            };
            if excess.wasted {
                finding.evidence.push_str(" It was tried again.");
            }
            part(ms, finding)
        };
        parts.into_iter().map(contribution).collect()
    }

    fn at_its_replica(&self, id: CallIndex, evidence: Evidence) -> Finding {
        Finding {
            gpu: self.gpu_of(id),
            replica: Some(self.work.replica_of(id).name.clone()),
            ..rules::judge(evidence)
        }
    }

    /// The finding for time that a call lost to a slowdown, which may itself follow from the model's load.
    fn inherited<'f>(
        &self,
        id: CallIndex,
        slowdown: SlowdownIndex,
        load: impl Fn() -> &'f Finding,
    ) -> Finding {
        let (call, own, during) = (
            &self.work.served[id],
            self.slowdown_finding(slowdown),
            self.slowdowns[slowdown].during,
        );
        // Without retries the queue of a fault that is over would have drained.
        let is_over = during.until + SPILL_NS < call.sent_ns;
        if self.is_from_load(slowdown) || (is_over && load().reason == Some(Reason::RetryStorm)) {
            return load().clone();
        }
        if own.cause == Cause::Unknown {
            // Under sampling, a queue that no span shows looks like slow work.
            let may_be_a_queue = call.weight > 1.0 && !call.wait_measured;
            let mut whole = self.load_finding(id, during.since.min(call.sent_ns));
            if whole.reason == Some(Reason::Inputs) {
                return whole;
            } else if may_be_a_queue
                && whole.reason.is_some_and(|reason| reason != Reason::Undersized)
            {
                whole.doubt(
                    "The traces are sampled, so the calls that were ahead of it are not all seen.",
                );
                return whole;
            }
        }
        let mut finding = own.clone();
        if call.wait_ms > call.work_ms() / 2.0 {
            finding.evidence.push_str(&format!(
                " This call waited {} in the queue that built up.",
                millis(call.wait_ms)
            ));
            finding.measurements.wait_ms = Some(gpublame_telemetry::stats::rounded(call.wait_ms));
        }
        finding
    }

    fn divide_work(
        &self,
        call: &ServedCall,
        turn: usize,
        usual: &CallBaseline,
    ) -> Vec<(Suspect, f64)> {
        let slowdown = |symptom| {
            let holds = |&id: &SlowdownIndex| {
                self.slowdowns[id].symptom == symptom && self.slowdowns[id].calls.contains(&turn)
            };
            self.slowdowns_of(call.replica).find(holds).map(Suspect::Slowdown)
        };
        let is_its_pause = |&id: &SlowdownIndex| {
            self.slowdowns[id].symptom == Symptom::Pause
                && self.slowdowns[id].during.intersect(call.working()).length() > 0
        };
        if let Some(pause) = self.slowdowns_of(call.replica).find(is_its_pause) {
            return vec![(Suspect::Slowdown(pause), (call.work_ms() - usual.work()).max(0.0))];
        }
        let gpu = (call.gpu_ms - usual.gpu).max(0.0);
        let own = (call.alone_ms - usual.alone.ms).clamp(0.0, gpu);
        let mut parts = match slowdown(Symptom::Gpu) {
            Some(slowdown) => vec![(slowdown, gpu)],
            None => vec![
                (Suspect::Itself, own),
                (slowdown(Symptom::Version).unwrap_or(Suspect::Load), gpu - own),
            ],
        };
        parts.push((
            slowdown(Symptom::Host).unwrap_or(Suspect::Itself),
            (call.host_ms - usual.host.ms).max(0.0),
        ));
        parts.extend(
            slowdown(Symptom::Version)
                .map(|slowdown| (slowdown, usual.wait + usual.work() - usual.total())),
        );
        parts
    }

    /// Also gives the time at which the queue began.
    fn divide_wait(
        &self,
        call: &ServedCall,
        turn: usize,
        usual: &CallBaseline,
    ) -> (Vec<(Suspect, f64)>, i64) {
        // A queue in front of a process grows when any of its models is slow.
        let (process, is_at_process) =
            (self.work.replicas[call.replica].process, call.unseen_ms > 0.0);
        let replicas = if is_at_process {
            self.work.replicas_where(|other| other.process == process)
        } else {
            vec![call.replica]
        };
        let slowdowns =
            Vec::from_iter(replicas.into_iter().flat_map(|replica| self.slowdowns_of(replica)));
        let lost_in = |id: SlowdownIndex, window| {
            self.slowdowns[id].loss * ms(self.slowdowns[id].bounds.intersect(window).length())
        };
        let lost_before = |until| {
            slowdowns.iter().map(|&id| lost_in(id, Window { until, ..Window::ALL })).sum::<f64>()
        };

        // Between an earlier call and this one the wait grew by some amount. In health it would have grown
        // by that amount less the time lost.
        let queue = self.queue(
            &self.work.replicas[call.replica].calls[..=turn],
            is_at_process,
            lost_before,
        );
        let healthy_wait = (call.wait_ms - lost_before(call.start_ns) + queue.slack_ms).max(0.0);
        let during = Window { since: queue.began_ns, until: call.start_ns };
        let losses = Vec::from_iter(
            slowdowns.iter().map(|&id| (id, lost_in(id, during))).filter(|(_, ms)| *ms > 0.0),
        );
        let all_lost: f64 = losses.iter().map(|(_, ms)| ms).sum();
        let excess = (call.wait_ms - usual.wait).max(0.0);
        let inherited = (call.wait_ms - healthy_wait).min(all_lost).min(excess);
        let shares =
            losses.into_iter().map(|(id, ms)| (Suspect::Slowdown(id), inherited * ms / all_lost));
        (shares.chain([(Suspect::Load, excess - inherited)]).collect(), queue.began_ns)
    }

    /// The queue that the last of a replica's `calls` met. Each call's is worked out once, however long the backlog.
    fn queue(
        &self,
        calls: &[CallIndex],
        is_at_process: bool,
        lost_before: impl Fn(i64) -> f64,
    ) -> Queue {
        let (mut known, call) =
            (self.memos.queues.borrow_mut(), |turn: usize| &self.work.served[calls[turn]]);
        let met_no_queue = |turn: usize| {
            let no_wait = self.usual[calls[turn]].as_ref().map_or(0.0, |usual| {
                (1.5 * usual.wait).clamp(0.05 * usual.work(), 0.5 * usual.work())
            });
            call(turn).wait_ms <= no_wait
                || call(turn).arrival_ns - call(turn - 1).end_ns > LONGEST_LULL_NS
        };
        let first = (1..calls.len())
            .rfind(|&turn| known.contains_key(&(calls[turn], is_at_process)) || met_no_queue(turn))
            .unwrap_or(0);
        let empty = Queue { began_ns: call(first).arrival_ns, slack_ms: f64::NEG_INFINITY };
        let mut queue = known.get(&(calls[first], is_at_process)).copied().unwrap_or(empty);
        for (turn, &id) in calls.iter().enumerate().skip(first + 1) {
            let ahead = call(turn - 1);
            queue.slack_ms = queue.slack_ms.max(lost_before(ahead.start_ns) - ahead.wait_ms);
            known.insert((id, is_at_process), queue);
        }
        queue
    }

    pub(super) fn failed_call(&self, id: CallIndex) -> Finding {
        let (call, replica) = (&self.work.served[id], self.work.replica_of(id));
        // A GPU that has failed goes on failing calls, so its XID may be as old as the last call that it served.
        let [served_ns, _] = self.traffic().around(call.replica, call.sent_ns - 1);
        let since = served_ns.map_or(i64::MIN, |last| last - XID_REACH_NS);
        let xid_time = Window { since, until: call.end_ns + XID_REACH_NS };
        if let Some(failed) = replica
            .join
            .gpus
            .iter()
            .filter(|_| call.error)
            .find_map(|gpu| self.failed_gpu(&replica.name, gpu, xid_time))
        {
            return rules::judge(Evidence::FailedGpu(&failed));
        }
        let failure = Failure {
            kind: FailureKind::Call(
                self.gpu_of(id).map(|gpu| self.gpus.evidence_at(&gpu, call.end_ns).into()),
            ),
            took_ms: ms(call.end_ns - call.arrival_ns),
            name: replica.site.process(),
            stage: self.work.kind(call).stage.clone(),
            may_hide_a_model: true,
            is_in_the_caller: false,
        };
        self.at_its_replica(id, Evidence::Failure(&failure))
    }
}
