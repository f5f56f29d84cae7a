//! Time lost to other traced calls: what else may lie behind it, and the row of evidence for a wait.

use std::collections::BTreeSet;
use std::rc::Rc;

use gpublame_telemetry::stats::{mean, median};
use gpublame_telemetry::text::millis;
use gpublame_telemetry::time::{MINUTE, SECOND, Window, ms};
use gpublame_trace::Name;
use rustc_hash::FxHashMap;

use super::demand::{self, ModelDemand};
use super::supply::Supply;
use super::traffic::{Traffic, seconds};
use crate::context::HourContext;
use crate::finding::{Cause, Confidence, Finding, Reason};
use crate::gpu::on_the_grid;
use crate::replicas::{CallIndex, Replica};
use crate::rules::{self, Demand, Evidence, Inputs, Wait};
use crate::slowdowns::{Slowdown, SlowdownIndex, Symptom};
use crate::thresholds::*;
use gpublame_pool::{ReplicaIndex, ServedCall};

/// The time before a call over which its replica's speed is measured.
const LOOK_BACK_NS: i64 = MINUTE;
/// The most calls around one that it is compared with.
const MAX_COMPARED: usize = 256;
/// The most calls of a sibling or a co-tenant that its mean is taken from.
const MAX_SAMPLED: usize = 16;
/// Inputs are compared over whole multiples of this, so that neighbouring calls share the work.
const INPUTS_GRID_NS: i64 = 30 * SECOND;

/// What was asked of a model while a queue grew, and who was there to serve it.
pub struct ModelLoad {
    window: Window,
    demand: Demand,
    pub supply: Supply,
    inputs: Option<Inputs>,
}

#[derive(Default)]
pub struct Loads {
    loads: FxHashMap<(Name, Window), Rc<ModelLoad>>,
    inputs: FxHashMap<(Name, Window), Option<Inputs>>,
}

impl HourContext<'_> {
    pub(super) fn traffic(&self) -> &Traffic {
        self.memos.traffic.get_or_init(|| Traffic::of(&self.work, &self.usual))
    }

    /// The model must have a replica.
    pub(super) fn demand(&self, model: &Name) -> &ModelDemand {
        &self.memos.demand.get_or_init(|| demand::of(self))[model]
    }

    pub(super) fn siblings(&self, replica: &Replica) -> Vec<ReplicaIndex> {
        self.work.replicas_where(|other| other.model == replica.model)
    }

    /// Whether a slowdown is only a symptom of load. A busy server slows a little, as its host work
    /// competes. So where calls rose by more than they slowed, and no GPU shows a fault, load came first.
    pub fn is_from_load(&self, id: SlowdownIndex) -> bool {
        *self.memos.from_load[id].get_or_init(|| {
            let (slowdown, served) = (&self.slowdowns[id], &self.work.served);
            let replica = &self.work.replicas[slowdown.replica];
            let calls = &replica.calls[slowdown.calls.clone()];
            // Its calls came earlier than they were served, by the time that they queued.
            let arrivals = calls.iter().map(|&call| served[call].arrival_ns);
            let came = arrivals
                .clone()
                .min()
                .zip(arrivals.max())
                .map_or(slowdown.during, |(since, until)| Window { since, until });
            let rose = |during| {
                self.traffic().burst_ratio(&self.siblings(replica), during, served[calls[0]].weight)
                    > Some(slowdown.ratio)
            };
            self.slowdown_finding(id).rule == rules::USUAL_POWER_LIMIT
                || slowdown.symptom == Symptom::Gpu
                    && matches!(self.slowdown_finding(id).cause, Cause::Unknown | Cause::NotGpu)
                    && (rose(came)
                        || rose(Window { since: came.until - SPILL_NS, ..came })
                        || self.is_made_up_for(slowdown))
        })
    }

    /// Whether the other models on its device seem faster by about what this one lost. How they divide
    /// the device is assumed, and only their sum is measured, so then nothing was slow.
    fn is_made_up_for(&self, slowdown: &Slowdown) -> bool {
        let own = &self.work.replicas[slowdown.replica];
        let lost_ms = |replica: &Replica| {
            let lost = |&id: &CallIndex| {
                let (call, usual) = (&self.work.served[id], self.usual[id].as_ref()?);
                Some((call.alone_ms - usual.alone.ms) / f64::from(call.batch_members.max(1)))
            };
            replica.calls[self.work.turns(replica, slowdown.during)]
                .iter()
                .filter_map(lost)
                .sum::<f64>()
        };
        let shares_it = |other: &&Replica| match own.join.gpu() {
            Some(gpu) => other.join.gpu() == Some(gpu),
            None => other.process == own.process,
        };
        let own_ms = lost_ms(own);
        own_ms > 0.0
            && self.work.replicas.iter().filter(shares_it).map(lost_ms).sum::<f64>() < own_ms / 2.0
    }

    pub(super) fn load_finding(&self, id: CallIndex, queue_began_ns: i64) -> Finding {
        if let Some(throttled) = self.always_throttled(id, true) {
            return throttled;
        }
        let (call, replica) = (&self.work.served[id], self.work.replica_of(id));
        let (siblings, own) =
            (self.siblings(replica), rules::judge(Evidence::Wait(&self.wait(id, queue_began_ns))));
        let queued = Window { since: queue_began_ns - SPILL_NS, until: call.start_ns };
        let inherited = match own.reason {
            Some(Reason::Surge | Reason::MoreCalls | Reason::Xid | Reason::Inputs) => None,
            Some(Reason::RetryStorm) => self.fault_behind_retries(call, &siblings),
            Some(Reason::ReplicaLost | Reason::Imbalance) => {
                self.spill_over(call, &siblings, queued)
            }
            _ => self.spill_over(call, &siblings, queued).or_else(|| self.slow_in_parallel(id)),
        };
        inherited.unwrap_or_else(|| {
            // Too many calls, or too heavy ones, are a whole model's matter and no one replica's.
            let is_here = own.cause == Cause::Unknown || own.reason == Some(Reason::Imbalance);
            let replica = own.replica.clone().or(is_here.then(|| replica.name.clone()));
            Finding { gpu: own.gpu.clone().or_else(|| self.gpu_of(id)), replica, ..own }
        })
    }

    pub(super) fn model_load(&self, replica: &Replica, queued: Window) -> Rc<ModelLoad> {
        let (model, queued) = (&replica.model, on_the_grid(queued));
        if let Some(known) = self.memos.loads.borrow().loads.get(&(model.clone(), queued)) {
            return known.clone();
        }
        let window = self.demand(model).widened(queued);
        let mut demand = self.demand(model).during(window);
        // A burst of some seconds is lost in the rate of a whole minute.
        if !demand.is_a_surge(SURGE_DEVIATIONS) {
            demand = Some(self.demand(model).during(queued))
                .filter(|burst| burst.is_a_surge(BURST_DEVIATIONS))
                .unwrap_or(demand);
        }
        let inputs = (demand.work_each.ratio() >= WORK_ROSE).then(|| {
            let [since, until] = [window.since, window.until]
                .map(|time| (time + INPUTS_GRID_NS / 2) / INPUTS_GRID_NS * INPUTS_GRID_NS);
            let (memo, window) =
                (&mut self.memos.loads.borrow_mut().inputs, Window { since, until });
            memo.entry((model.clone(), window))
                .or_insert_with(|| self.inputs(&self.siblings(replica), window))
                .clone()
        });
        let load = Rc::new(ModelLoad {
            window,
            demand,
            supply: self.supply(model, queued),
            inputs: inputs.flatten(),
        });
        self.memos.loads.borrow_mut().loads.insert((model.clone(), queued), load.clone());
        load
    }

    /// Whether heavier inputs came to a call's model around its time.
    pub(super) fn has_heavier_inputs(&self, id: CallIndex) -> bool {
        let call = &self.work.served[id];
        self.model_load(
            self.work.replica_of(id),
            Window { since: call.start_ns, until: call.start_ns },
        )
        .inputs
        .is_some()
    }

    /// The weighted number of the calls that a replica began in a window, and the mean of some figure of theirs.
    fn sampled(
        &self,
        replica: &Replica,
        window: Window,
        figure: impl Fn(&ServedCall) -> f64,
    ) -> (f64, f64) {
        let calls = &replica.calls[self.work.turns(replica, window)];
        let some =
            calls.iter().step_by(calls.len() / MAX_SAMPLED + 1).map(|&id| &self.work.served[id]);
        (
            calls.len() as f64 * mean(some.clone().map(|call| call.weight)).unwrap_or(0.0),
            mean(some.map(figure)).unwrap_or(0.0),
        )
    }

    fn wait(&self, id: CallIndex, queue_began_ns: i64) -> Wait {
        let (call, replica) = (&self.work.served[id], self.work.replica_of(id));
        let (gpu, waiting) = (replica.join.gpu(), call.waiting());
        let load = self.model_load(
            replica,
            Window { since: queue_began_ns.min(call.sent_ns), until: call.sent_ns },
        );
        let ModelLoad { window, supply, .. } = &*load;

        let (begun, work_ms) = self.sampled(replica, *window, ServedCall::work_ms);
        let busy_ns = replica.busy(&self.work.served).within(window.since, window.until);
        let busy_ms =
            if call.weight > 1.0 { ms(window.length()).min(begun * work_ms) } else { ms(busy_ns) };
        let siblings = Vec::from_iter(
            supply.serving.iter().filter(|ids| !ids.contains(&call.replica)).flatten().copied(),
        );
        let others = supply.serving.len().saturating_sub(1) + supply.idle_pods.len();
        let (replica_rate, sibling_rate) = (
            self.traffic().rate(&[call.replica], *window).now,
            self.traffic().rate(&siblings, *window).now / others.max(1) as f64,
        );
        let took_ms =
            |other: &ReplicaIndex| {
                self.sampled(&self.work.replicas[*other], *window, |call| {
                    ms(call.end_ns - call.sent_ns)
                })
                .1
            };
        let of_process = self.work.replicas.iter().filter(|other| other.process == replica.process);
        let in_process: f64 = of_process
            .map(|own| own.busy(&self.work.served).share_of(waiting.since, waiting.until))
            .sum();
        let co_tenants = self.work.replicas.iter().filter(|other| {
            other.model != replica.model && gpu.is_some() && other.join.gpu() == gpu
        });
        let on_gpu = |other| {
            self.sampled(other, *window, |call| {
                call.alone_ms / f64::from(call.batch_members.max(1))
            })
        };
        let mut wait = Wait {
            model: replica.model.clone(),
            process: replica.site.process(),
            wait_ms: call.wait_ms,
            work_ms: call.work_ms(),
            usual_work_ms: self.usual[id].as_ref().map_or(call.work_ms(), |usual| usual.work()),
            demand: load.demand,
            inputs: load.inputs.clone(),
            capacity: 1e3 * begun / busy_ms.max(1.0),
            replicas: supply.serving.len().max(1),
            lost_replicas: supply.lost.clone(),
            idle_pods: supply.idle_pods.clone(),
            failed_gpu: supply.failed_gpu.clone(),
            replica_rate,
            sibling_rate: (others > 0).then_some(sibling_rate),
            sibling_ms: if replica_rate >= IMBALANCE * sibling_rate {
                median(siblings.iter().map(took_ms)).unwrap_or(0.0)
            } else {
                0.0
            },
            counted_s: seconds(*window) / call.weight,
            traced_share: in_process.max(
                gpu.map_or(0.0, |gpu| self.gpus.traced(gpu).share_of(waiting.since, waiting.until)),
            ),
            is_sampled: call.weight > 1.0
                || gpu.is_some_and(|gpu| self.gpus.is_mostly_untraced(gpu)),
            util: None,
            co_tenant_share: co_tenants
                .clone()
                .map(on_gpu)
                .map(|(calls, ms)| calls * ms)
                .sum::<f64>()
                / ms(window.length()),
            co_tenants: Vec::from_iter(BTreeSet::from_iter(
                co_tenants.map(|other| other.model.clone()),
            )),
        };
        if let Some(gpu) = gpu.filter(|_| wait.is_sampled && !wait.is_accounted_for()) {
            wait.util = self.gpus.stats(gpu, on_the_grid(waiting)).util;
        }
        wait
    }

    /// Retries are a storm of their own only once the fault that set them off is over.
    fn fault_behind_retries(
        &self,
        call: &ServedCall,
        siblings: &[ReplicaIndex],
    ) -> Option<Finding> {
        let slowdowns = siblings.iter().flat_map(|&replica| self.slowdowns_of(replica));
        let is_a_fault = |&id: &SlowdownIndex| {
            self.slowdowns[id].during.widened(SPILL_NS).contains(call.sent_ns)
                && !self.is_from_load(id)
                && self.slowdown_finding(id).reason.is_some()
        };
        let mut finding = self
            .slowdown_finding(
                slowdowns
                    .filter(is_a_fault)
                    .max_by_key(|&id| self.slowdowns[id].during.length())?,
            )
            .clone();
        finding.doubt(&format!(
            "Its calls were given up and tried again, and this one waited {} behind them.",
            millis(call.wait_ms)
        ));
        Some(finding)
    }

    /// A balancer that avoids a slow replica loads the healthy ones, and their queues are its doing.
    fn spill_over(
        &self,
        call: &ServedCall,
        siblings: &[ReplicaIndex],
        queued: Window,
    ) -> Option<Finding> {
        let others = siblings
            .iter()
            .filter(|&&other| other != call.replica)
            .flat_map(|&other| self.slowdowns_of(other));
        let overlap = |&id: &SlowdownIndex| self.slowdowns[id].during.intersect(queued).length();
        let was_avoided = |Slowdown { replica, during, calls, .. }: &Slowdown| {
            let (own, all) =
                (self.traffic().rate(&[*replica], *during), self.traffic().rate(siblings, *during));
            calls.len() as f64 >= EXPECTED_CALLS / 2.0
                && own.now * all.usual < TRAFFIC_FELL * own.usual * all.now
        };
        // The time that the slow replica lost must be enough to have built this queue.
        let lost_enough = |id: &SlowdownIndex| {
            CLEAR_LEAD * self.slowdowns[*id].loss * ms(overlap(id)) >= call.wait_ms.max(1.0)
        };
        let avoided = others.filter(|id| lost_enough(id) && was_avoided(&self.slowdowns[*id]));
        let mut finding = self.slowdown_finding(avoided.max_by_key(overlap)?).clone();
        let process = self.work.replicas[call.replica].site.process();
        finding.doubt(&format!(
            "Its calls went to the other replicas, and this one waited {} at {process}.",
            millis(call.wait_ms)
        ));
        Some(finding)
    }

    /// A replica that runs calls side by side holds more of them at once when it slows down. So if
    /// calls overlap far more than usual and no more of them came, the overlap is not the cause.
    fn slow_in_parallel(&self, id: CallIndex) -> Option<Finding> {
        let (call, replica, usual) =
            (&self.work.served[id], self.work.replica_of(id), self.usual[id].as_ref()?);
        let runs_in_parallel = usual.alone.ms < PARALLEL_SHARE * usual.gpu;
        if !runs_in_parallel
            || call.batch != 1
            || call.gpu_ms <= call.wait_ms.max(SLOW_IN_PARALLEL * usual.gpu)
        {
            return None;
        }
        let sharing = self.work.replicas_where(|other| {
            std::ptr::eq(other, replica)
                || (replica.join.gpu().is_some() && other.join.gpus == replica.join.gpus)
        });
        let rate = self
            .traffic()
            .rate(&sharing, Window { since: call.start_ns - LOOK_BACK_NS, until: call.end_ns });
        let calls = self.work.turns(
            replica,
            Window { since: call.start_ns, until: call.start_ns }.widened(LOOK_BACK_NS / 2),
        );
        let some = replica.calls[calls.clone()].iter().step_by(calls.len() / MAX_COMPARED + 1);
        let ratio = median(some.map(|&other| self.work.served[other].gpu_ms / usual.gpu))?;
        (rate.now < TRAFFIC_ROSE * rate.usual && ratio >= SLOW_IN_PARALLEL).then(|| {
            let during = on_the_grid(call.working());
            let slowdown = Slowdown {
                replica: call.replica,
                symptom: Symptom::Gpu,
                calls,
                during,
                bounds: during,
                ratio,
                usual_ms: usual.gpu,
                loss: 0.0,
            };
            let finding = self.judge(&slowdown);
            Finding { confidence: finding.confidence.min(Confidence::Medium), ..finding }
        })
    }

    /// A GPU that was throttled through all the data at hand shows no slowdown, so each call's GPU is asked.
    pub(super) fn always_throttled(&self, id: CallIndex, has_queued: bool) -> Option<Finding> {
        let (call, replica) = (&self.work.served[id], self.work.replica_of(id));
        let gpu = self.gpus.evidence_if_throttled(
            replica.join.gpu()?,
            Window { since: call.arrival_ns, until: call.end_ns },
        )?;
        let finding = rules::first_match(Evidence::GpuOfCall { gpu: &gpu, has_queued })?;
        Some(Finding { gpu: Some(gpu.gpu), replica: Some(replica.name.clone()), ..finding })
    }
}
