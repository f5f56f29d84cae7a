//! The row of evidence for a slowdown, and its finding.

use std::ops::Range;

use gpublame_pool::ReplicaIndex;
use gpublame_telemetry::stats::{median, share};
use gpublame_telemetry::time::{MINUTE, Window, ms};

use crate::context::HourContext;
use crate::finding::{Cause, Finding};
use crate::gpu::{GpuEvidence, Joined};
use crate::history::Factor;
use crate::replicas::{CallIndex, Replica};
use crate::rules::{self, Evidence, GpuLink, SlowWork};
use crate::shifts::Shift;
use crate::slowdowns::{Slowdown, Symptom};

/// A replica's usual idle time is that before so many calls.
const CALLS_BEFORE: usize = 64;

/// The evidence of each GPU that a slowdown may have been on.
pub fn gpu_evidence(
    context: &HourContext,
    slowdown: &Slowdown,
    joined: &Joined,
) -> Vec<GpuEvidence> {
    let gpus = &context.work.replicas[slowdown.replica].join.gpus;
    gpus.iter().map(|gpu| context.gpus.evidence_for(gpu, slowdown, joined)).collect()
}

/// A lasting change has been judged already, on all of its evidence.
pub fn finding(context: &HourContext, slowdown: &Slowdown, joined: &Joined) -> Finding {
    let replica = &context.work.replicas[slowdown.replica];
    let finding = match slowdown.change.map(|at| &context.reference.changes[at]) {
        Some(change) => {
            let own = replica.join.gpu().and_then(|gpu| change.finding_by_gpu.get(gpu));
            own.unwrap_or(&change.finding).clone().part_of(change)
        }
        None => {
            // A slowdown that was there at the first call at hand began earlier.
            let spell = context.reference.slow_work_around(
                &replica.pool,
                &replica.name,
                slowdown.during.since,
            );
            let since = spell
                .filter(|_| slowdown.calls.start == 0)
                .map_or(slowdown.during.since, |spell| spell.since);
            let fault = Some(Window { since, ..slowdown.during });
            Finding { fault, ..rules::judge(Evidence::SlowWork(&row(context, slowdown, joined))) }
        }
    };
    Finding {
        gpu: finding
            .gpu
            .clone()
            .filter(|gpu| replica.join.gpus.contains(gpu))
            .or(replica.join.gpu().cloned()),
        replica: (finding.cause != Cause::SlowerVersion).then(|| replica.name.clone()),
        ..finding
    }
}

fn row(context: &HourContext, slowdown: &Slowdown, joined: &Joined) -> SlowWork {
    let work = &context.work;
    let replica = &work.replicas[slowdown.replica];
    let calls = &replica.calls[slowdown.calls.clone()];
    let siblings = siblings_then(context, slowdown);
    let is_slow = |&id: &CallIndex| {
        Some(context.usual.work_ratio(id, &work.served[id])? >= slowdown.ratio.sqrt())
    };
    let follows_the_calls = replica
        .join
        .gpu()
        .filter(|_| replica.is_joined_by_index())
        .map(|gpu| context.gpus.follows_the_calls(gpu));
    let shifts = Vec::from_iter(shifts_then(context, slowdown));
    let first = slowdown.calls.start;
    SlowWork {
        symptom: slowdown.symptom,
        has_phases: work.served[calls[0]].split,
        batch: gpublame_telemetry::stats::median(
            calls.iter().map(|&call| work.served[call].batch.into()),
        )
        .map_or(1, |size| size as u32),
        model: replica.model.clone(),
        service: replica.site.service.clone(),
        process: replica.site.process(),
        ratio: slowdown.ratio,
        usual_ms: slowdown.usual_ms,
        calls: calls.len(),
        length_ns: slowdown.during.length(),
        model_age_ns: model_age_ns(context, slowdown),
        later_calls: replica.calls.len() - slowdown.calls.end,
        releases: Default::default(),
        slow_share: share(calls.iter().filter_map(is_slow)).unwrap_or(1.0),
        overlaps: replica.overlaps,
        idle_ms: idle_ms(context, replica, slowdown.calls.clone()).unwrap_or(0.0),
        usual_idle_ms: idle_ms(context, replica, first.saturating_sub(CALLS_BEFORE)..first),
        slow_siblings: siblings.iter().filter(|&&is_slow| is_slow).count(),
        healthy_siblings: siblings.iter().filter(|&&is_slow| !is_slow).count(),
        is_sampled: calls.iter().any(|&call| work.served[call].weight > 1.0),
        may_hide_a_queue: calls.iter().any(|&call| !work.served[call].is_timed()),
        load_ratio: shifts
            .iter()
            .filter(|shift| shift.moved.factor != Factor::MeanWork)
            .map(|shift| shift.load_ratio())
            .reduce(f64::max),
        inputs: shifts.iter().find_map(|shift| shift.moved.inputs.clone()),
        is_made_up_for: is_made_up_for(context, slowdown),
        is_overloaded: replica.overlaps && work.pool_of(replica).is_overloaded(slowdown.during),
        link: match context.inventory.gpus.is_empty() {
            true => GpuLink::NoSamples,
            false => GpuLink::of(gpu_evidence(context, slowdown, joined)),
        },
        is_join_doubtful: follows_the_calls == Some(None),
        is_join_contradicted: follows_the_calls == Some(Some(false)),
    }
}

/// The shifts of load at a slowdown's replica while most of its calls came, or just before.
fn shifts_then<'a>(
    context: &'a HourContext,
    slowdown: &'a Slowdown,
) -> impl Iterator<Item = &'a Shift> {
    let replica = &context.work.replicas[slowdown.replica];
    let calls = &replica.calls[slowdown.calls.clone()];
    let pool = context.work.pool_of(replica);
    context.shifts.iter().filter(move |shift| {
        let is_here = shift.member.is_none_or(|member| {
            pool.members.get(member).is_some_and(|own| own.replicas.contains(&slowdown.replica))
        });
        // A backlog takes about as long to drain as it took to build.
        let reach = Window {
            until: shift.during.until + shift.during.length().min(5 * MINUTE),
            ..shift.during
        }
        .widened(MINUTE / 6);
        let within = || {
            calls.iter().filter(|&&call| reach.contains(context.work.served[call].sent_ns)).count()
        };
        shift.pool == replica.pool_index && is_here && 2 * within() >= calls.len()
    })
}

/// For each replica of the same pool that served on another device meanwhile, whether it was slow in the same way.
fn siblings_then(context: &HourContext, slowdown: &Slowdown) -> Vec<bool> {
    let own = &context.work.replicas[slowdown.replica];
    let is_slow = |&id: &ReplicaIndex| {
        let other = &context.work.replicas[id];
        let is_apart = other.process != own.process
            && (other.join.gpus.is_empty() || other.join.gpus != own.join.gpus);
        let alike = context.slowdowns_of(id).map(|id| &context.slowdowns[id]);
        let alike =
            alike.filter(|other| other.symptom == slowdown.symptom && other.change.is_none());
        let slow_ns: i64 =
            alike.map(|other| other.during.intersect(slowdown.during).length()).sum();
        (is_apart && !context.work.turns(other, slowdown.during).is_empty())
            .then_some(4 * slow_ns >= slowdown.during.length())
    };
    context.work.pool_of(own).replicas.iter().filter_map(is_slow).collect()
}

/// Whether the other models on its device seem faster by about what this one lost. How they divide
/// the device is assumed, and only their sum is measured, so then nothing was slow.
fn is_made_up_for(context: &HourContext, slowdown: &Slowdown) -> bool {
    let work = &context.work;
    let own = &work.replicas[slowdown.replica];
    let lost_ms = |replica: &Replica| {
        let lost = |&id: &CallIndex| {
            let call = &work.served[id];
            Some(
                (call.alone_ms - context.usual[id].as_ref()?.alone.ms)
                    / f64::from(call.batch_members.max(1)),
            )
        };
        replica.calls[work.turns(replica, slowdown.during)].iter().filter_map(lost).sum::<f64>()
    };
    let shares_it = |other: &&Replica| match own.join.gpu() {
        Some(gpu) => other.join.gpu() == Some(gpu),
        None => other.process == own.process,
    };
    let own_ms = lost_ms(own);
    slowdown.symptom == Symptom::Gpu
        && own_ms > 0.0
        && work.replicas.iter().filter(shares_it).map(lost_ms).sum::<f64>() < own_ms / 2.0
}

/// The median time for which a replica had been idle before some of its calls.
fn idle_ms(context: &HourContext, replica: &Replica, turns: Range<usize>) -> Option<f64> {
    let call = |turn: usize| &context.work.served[replica.calls[turn]];
    median(
        turns
            .filter(|&turn| turn > 0)
            .map(|turn| ms(call(turn).start_ns - call(turn - 1).end_ns).max(0.0)),
    )
}

/// See [`SlowWork::model_age_ns`].
fn model_age_ns(context: &HourContext, slowdown: &Slowdown) -> Option<i64> {
    let work = &context.work;
    let replica = (slowdown.calls.start == 0).then(|| &work.replicas[slowdown.replica])?;
    let age = |other: &Replica| Some(slowdown.during.since - work.calls_of(other).next()?.start_ns);
    let siblings = || work.pool_of(replica).replicas.iter().map(|&id| &work.replicas[id]);
    let was_on_another_gpu =
        siblings().any(|other| other.site == replica.site && age(other) > Some(0));
    siblings().filter_map(age).max().filter(|_| !was_on_another_gpu)
}
