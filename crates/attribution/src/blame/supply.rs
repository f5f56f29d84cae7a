//! Which of a model's replicas were serving at some time, and what had become of the others.

use std::collections::BTreeMap;

use gpublame_telemetry::stats::mean;
use gpublame_telemetry::time::{MINUTE, Window};
use gpublame_telemetry::{Values, xid};
use gpublame_trace::Name;

use crate::context::HourContext;
use crate::release::workload;
use crate::rules::FailedGpu;
use crate::thresholds::{ACTIVE_UTIL, EXPECTED_CALLS, STARVED};
use crate::traces::MARGIN_NS;
use gpublame_pool::ReplicaIndex;

/// An XID shows within this long of the last call that its GPU served, since exporters collect only so often.
pub const XID_REACH_NS: i64 = 2 * MINUTE;
/// A queue may have begun by chance this long before a replica was lost.
const SLACK_NS: i64 = MINUTE / 2;
/// So many calls on each side of a silence show whether a replica was getting its share.
const CALLS_BESIDE: usize = 4;
/// So many samples show whether a pod that gets no calls is idle.
const IDLE_SAMPLES: usize = 18;

#[derive(Debug, Default)]
pub struct Supply {
    /// The replicas that served. One that changed its GPU has several indexes.
    pub serving: Vec<Vec<ReplicaIndex>>,
    /// Those that had stopped getting calls, less as many as came new since.
    pub lost: Vec<Name>,
    /// The pods of the same workload that hold a GPU, and get no calls.
    pub idle_pods: Vec<Name>,
    pub failed_gpu: Option<FailedGpu>,
}

impl HourContext<'_> {
    /// The supply while a queue grew. A replica is lost if it was silent from the start and for most of that
    /// time, since the queue outlasts its return.
    pub(super) fn supply(&self, model: &Name, during: Window) -> Supply {
        let mut by_name = BTreeMap::<&Name, Vec<ReplicaIndex>>::new();
        for (id, replica) in
            self.work.replicas.iter_enumerated().filter(|(_, replica)| replica.model == *model)
        {
            by_name.entry(&replica.name).or_default().push(id);
        }
        let each = |ids: &[ReplicaIndex], time_ns| {
            Vec::from_iter(ids.iter().map(|&id| self.traffic().around(id, time_ns)))
        };
        let last_by = |ids: &[ReplicaIndex], time_ns| {
            each(ids, time_ns).into_iter().filter_map(|[last, _]| last).max()
        };
        by_name.retain(|_, ids| last_by(ids, during.until) > Some(during.since - MARGIN_NS));

        let (mut supply, count, mut first_loss) =
            (Supply::default(), by_name.len() as f64, i64::MAX);
        for (name, ids) in by_name {
            let probe_ns = during.until.min(during.since + SLACK_NS.max(during.length() / 2));
            let next = each(&ids, probe_ns).into_iter().filter_map(|[_, next]| next).min();
            let silence = last_by(&ids, probe_ns)
                .map(|since| Window { since, until: next.unwrap_or(i64::MAX) });
            let is_long = |silence: &Window| {
                silence.since <= during.since + SLACK_NS
                    && self.demand(model).stored_calls(*silence)
                        >= EXPECTED_CALLS * (count - 1.0).max(1.0)
            };
            let Some(silence) = silence.filter(|silence| {
                is_long(silence) && !self.is_starved(model, &ids, *silence, count)
            }) else {
                supply.serving.push(ids);
                continue;
            };
            let gpus = ids.iter().flat_map(|&id| &self.work.replicas[id].join.gpus);
            let xid_time =
                Window { since: silence.since, until: during.until }.widened(XID_REACH_NS);
            supply.failed_gpu = supply
                .failed_gpu
                .or_else(|| gpus.into_iter().find_map(|gpu| self.failed_gpu(name, gpu, xid_time)));
            supply.lost.push(name.clone());
            first_loss = first_loss.min(silence.since);
        }
        let new = supply.serving.iter().filter(|ids| {
            first_loss < i64::MAX && last_by(ids, first_loss - XID_REACH_NS).is_none()
        });
        let is_young = self
            .demand(model)
            .stored_calls(Window { since: i64::MIN, until: first_loss - XID_REACH_NS })
            < EXPECTED_CALLS * count;
        supply.lost.truncate(supply.lost.len().saturating_sub(if is_young {
            0
        } else {
            new.count()
        }));
        self.add_uncalled_pods(&mut supply, during);
        supply
    }

    /// Whether a replica's calls just before or after a silence were far sparser than its share, as one of `count`.
    /// It was there then, and only seldom chosen.
    fn is_starved(&self, model: &Name, ids: &[ReplicaIndex], silence: Window, count: f64) -> bool {
        let mut sides = ids.iter().flat_map(|&id| self.traffic().beside(id, silence, CALLS_BESIDE));
        sides.any(|side| {
            self.demand(model).stored_calls(side) >= STARVED * count * CALLS_BESIDE as f64
        })
    }

    /// A pod that never got a call shows only in the labels of its GPU.
    fn add_uncalled_pods(&self, supply: &mut Supply, during: Window) {
        let pods =
            supply.serving.iter().filter_map(|ids| self.work.replicas[ids[0]].site.pod.as_deref());
        let (Some(own), near) = (pods.map(workload).next(), during.widened(XID_REACH_NS)) else {
            return;
        };
        for (gpu, device) in &self.inventory.gpus {
            let holds = device.holds.iter().filter(|hold| {
                hold.start_ns <= during.since && hold.end_ns >= during.until - MINUTE
            });
            for pod in holds
                .map(|hold| &hold.pod)
                .filter(|pod| workload(pod) == own && !self.gpus.traced_pods.contains(*pod))
            {
                let samples = self.gpus.readings(gpu).spread(near, IDLE_SAMPLES);
                let failed = self
                    .failed_gpu(pod, gpu, Window { since: i64::MIN, ..near })
                    .filter(|_| samples.is_empty());
                supply.lost.extend(failed.is_some().then(|| pod.clone()));
                supply.failed_gpu = supply.failed_gpu.take().or(failed);
                let is_idle = mean(samples.iter().filter_map(Values::busy))
                    .is_some_and(|util| util < ACTIVE_UTIL);
                supply.idle_pods.extend(is_idle.then(|| pod.clone()));
            }
        }
    }

    /// A replica's GPU, if it reported a fault of its own in a window.
    pub(super) fn failed_gpu(
        &self,
        replica: &Name,
        gpu: &Name,
        window: Window,
    ) -> Option<FailedGpu> {
        let code = self.gpus.xid_in(gpu, window).filter(|&code| xid::is_gpu_fault(code))?;
        Some(FailedGpu {
            replica: replica.clone(),
            gpu: gpu.clone(),
            label: self.inventory.label(gpu),
            code,
        })
    }
}
