//! What spans do not say and the overlap of calls does: batches, waits, and shared GPUs.

use gpublame_pool::learn::crowding::{self, Law, Occupancy, RUNNING_BATCH, Stay};
use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use gpublame_telemetry::stats::IntervalSet;
use gpublame_telemetry::time::{MILLISECOND, Window, ms};
use gpublame_trace::Name;
use index_vec::IndexVec;

use super::{CallIndex, Replica, ReplicaCalls, Served};
use crate::thresholds::{BUSY_GAP, FULL_LOAD, HANDOVER_NS, HOPS_SLOW};
use gpublame_pool::{QUEUED, ReplicaIndex, ServedCall, concurrency, together};
use gpublame_telemetry::stats::union;

/// A call is compared with so many of the calls that began before it, and as many after.
const NEIGHBOURS: usize = 8;
/// Under sampling, a process's load is estimated over this long on each side of a gap.
const LOAD_REACH_NS: i64 = 30_000 * MILLISECOND;

fn batches<'a>(calls: &'a mut [CallIndex], served: &Served) -> Vec<&'a [CallIndex]> {
    calls.sort_by_key(|&call| (served[call].on_gpu.until, served[call].arrival_ns, call));
    let mut batches = Vec::with_capacity(calls.len());
    batches.extend(calls.chunk_by(|&a, &b| together(&served[a], &served[b])));
    batches
}

/// Finds a replica's batches and waits.
pub fn reconstruct(replica: &mut Replica, served: &mut Served) {
    let mut calls = replica.calls.clone();
    let mut batches = batches(&mut calls, served);
    replica.has_batches = batches.len() < replica.calls.len();
    for batch in batches.iter().filter(|batch| batch.len() > 1) {
        for &call in *batch {
            served[call].batch = served[call].batch.max(batch.len() as u32);
            served[call].batch_members = batch.len().try_into().unwrap_or(u16::MAX);
        }
    }
    if replica.calls.iter().any(|&call| !served[call].wait_measured) {
        // A batch cannot begin before its last member has come.
        let present = |batch: &[CallIndex]| {
            batch.iter().fold(Window::default(), |all, &call| Window {
                since: served[call].arrival_ns.max(all.since),
                until: served[call].end_ns.max(all.until),
            })
        };
        batches.sort_by_key(|batch| present(batch));
        let starts =
            concurrency::infer_starts(&Vec::from_iter(batches.iter().map(|batch| present(batch))));
        for (batch, start_ns) in batches.iter().zip(starts.unwrap_or_default()) {
            for &call in *batch {
                let call = &mut served[call];
                let latest = if call.split { call.on_gpu.since } else { call.end_ns };
                if !call.wait_measured && start_ns <= call.end_ns {
                    call.begin_after((start_ns.min(latest) - call.arrival_ns).max(0));
                }
            }
        }
        batches.sort_by_key(|batch| served[batch[0]].on_gpu.until);
    }
    replica.overlaps = batches
        .windows(2)
        .any(|pair| served[pair[1][0]].on_gpu.since < served[pair[0][0]].on_gpu.until);
    calls.sort_by_key(|&call| {
        (served[call].start_ns, served[call].arrival_ns, served[call].end_ns, call)
    });
    for call in calls.iter().map(|&call| &served[call]) {
        replica.longest_gap_ns = replica.longest_gap_ns.max(call.arrival_ns - call.sent_ns);
        replica.longest_work_ns = replica.longest_work_ns.max(call.end_ns - call.start_ns);
        replica.has_long_gaps |= has_a_long_gap(call);
    }
    replica.calls = calls;
}

fn has_a_long_gap(call: &ServedCall) -> bool {
    ms((call.arrival_ns - call.sent_ns).max(0)) > QUEUED * call.work_ms()
}

/// A server that takes one request at a time leaves the others in its socket's backlog, in a broker,
/// or in the queue of an outer model, where their spans cannot see them.
pub fn find_unseen_waits(work: &mut ReplicaCalls) {
    let processes: IndexVec<ReplicaIndex, OnceCell<Process>> =
        work.replicas.iter().map(|_| OnceCell::new()).collect();
    let mut found = Vec::new();
    for replica in work.replicas.iter().filter(|replica| replica.has_long_gaps) {
        let gap = |turn: usize| {
            let call = &work.served[replica.calls[turn]];
            Window { since: call.sent_ns, until: call.arrival_ns }
        };
        // It is None for a gap that is too short to matter.
        let was_held = |turn: usize| {
            let (call, gap) = (&work.served[replica.calls[turn]], gap(turn));
            let was_overtaken = || {
                let earlier = replica.calls[..turn].iter().rev().take(NEIGHBOURS);
                earlier.map(|&other| &work.served[other]).any(|other| {
                    other.sent_ns > gap.since + gap.length() / 10 && other.arrival_ns < gap.until
                })
            };
            has_a_long_gap(call).then(|| {
                !work.pauses_in(replica, gap).is_empty()
                    || processes[replica.process]
                        .get_or_init(|| Process::of(work, replica.process))
                        .was_full(call, gap, was_overtaken)
            })
        };
        let held = Vec::from_iter((0..replica.calls.len()).map(was_held));
        // Where most calls around one took as long to reach a free process, it was busy by chance.
        let was_on_its_way = |turn: usize| {
            let near = turn.saturating_sub(NEIGHBOURS)..held.len().min(turn + NEIGHBOURS + 1);
            let is_delayed = |&other: &usize| {
                held[other] == Some(false) && 2 * gap(other).length() >= gap(turn).length()
            };
            near.clone().filter(is_delayed).count() as f64 >= HOPS_SLOW * near.len() as f64
        };
        let waited =
            (0..held.len()).filter(|&turn| held[turn] == Some(true) && !was_on_its_way(turn));
        found.extend(waited.map(|turn| replica.calls[turn]));
    }
    for id in found {
        let call = &mut Arc::make_mut(&mut work.served)[id];
        (call.arrival_ns, call.unseen_ms) = (call.sent_ns, ms(call.arrival_ns - call.sent_ns));
        call.wait_ms += call.unseen_ms;
    }
}

/// When a process worked, on any of its models.
struct Process {
    busy: IntervalSet,
    /// The end of each call, with the work of all calls up to it, weighted by their sampling.
    ends: Vec<(i64, f64)>,
}

impl Process {
    fn of(work: &ReplicaCalls, process: ReplicaIndex) -> Process {
        let own = work.replicas.iter().filter(|other| other.process == process);
        let calls = own.flat_map(|other| work.calls_of(other));
        let mut ends =
            Vec::from_iter(calls.clone().map(|call| (call.end_ns, call.weight * call.work_ms())));
        ends.sort_by_key(|(end, _)| *end);
        (1..ends.len()).for_each(|at| ends[at].1 += ends[at - 1].1);
        Process { busy: union(calls.map(ServedCall::working)), ends }
    }

    /// Whether a call stood in line during the gap before its span, and was not on its way.
    fn was_full(&self, call: &ServedCall, gap: Window, was_overtaken: impl Fn() -> bool) -> bool {
        let ended_by = |time: i64| {
            self.ends[..self.ends.partition_point(|(end, _)| *end <= time)]
                .last()
                .copied()
                .unwrap_or_default()
        };
        if call.weight > 1.0 {
            // A sampler hides most of the calls that were ahead, so the load around it is estimated.
            let around = gap.widened(LOAD_REACH_NS);
            return ended_by(around.until).1 - ended_by(around.since).1
                >= FULL_LOAD * ms(around.length())
                && !was_overtaken();
        }
        let was_handed_over = ended_by(gap.until + HANDOVER_NS / 10).0 >= gap.until - HANDOVER_NS;
        let busy = self.busy.share_of(gap.since, gap.until);
        busy >= BUSY_GAP && (was_handed_over || !was_overtaken())
    }
}

/// How many batches some replicas had on their GPUs at each moment.
fn occupancy(users: &[&Replica], served: &Served) -> Occupancy {
    let mut on_gpu = Vec::new();
    for replica in users {
        let mut calls = replica.calls.clone();
        on_gpu.extend(batches(&mut calls, served).iter().map(|batch| served[batch[0]].on_gpu));
    }
    Occupancy::of(&on_gpu)
}

/// No span says which of a replica's several GPUs a batch was on, but together the batches had no more than all of them.
pub fn share_sets_of_gpus(replicas: &IndexVec<ReplicaIndex, Replica>, served: &mut Served) {
    let mut sets = BTreeMap::<_, Vec<&Replica>>::new();
    for replica in replicas.iter().filter(|replica| replica.join.gpus.len() > 1) {
        sets.entry(&replica.join.gpus).or_default().push(replica);
    }
    for (gpus, users) in sets {
        let occupancy = occupancy(&users, served);
        let share = occupancy.share_of(gpus.len());
        for &id in users.iter().flat_map(|replica| &replica.calls) {
            served[id].gpu_share = share.speed(served[id].on_gpu) as f32;
        }
    }
}

/// Finds what each call's GPU work would have taken alone. The batches on a GPU take turns, unless a pool's calls
/// show that they are one running batch, or threads whose host work runs side by side.
pub fn share_gpus(replicas: &IndexVec<ReplicaIndex, Replica>, served: &mut Served) {
    let mut devices: BTreeMap<(Option<&Name>, Option<ReplicaIndex>), Vec<&Replica>> =
        BTreeMap::new();
    for replica in replicas {
        // With no GPU known, the models of one process are taken to share one. A replica with no name of
        // its own may be many machines, and one with several GPUs is several devices.
        let process = (replica.join.gpus.is_empty() && replica.site.is_one_machine())
            .then_some(replica.process);
        if replica.join.gpu().is_some() || process.is_some() {
            devices.entry((replica.join.gpu(), process)).or_default().push(replica);
        }
    }
    let mut by_pool = BTreeMap::<_, (Vec<Occupancy>, Vec<(CallIndex, Stay)>)>::new();
    for users in devices.into_values().filter(|users| users.len() > 1 || users[0].overlaps) {
        let pool = Some(&users[0].pool).filter(|&pool| users.iter().all(|user| user.pool == *pool));
        let (occupancies, stays) = by_pool.entry(pool).or_default();
        for replica in &users {
            stays.extend(replica.calls.iter().map(|&id| {
                let ServedCall { on_gpu: during, gpu_ms: ms, kind, batch, .. } = served[id];
                let kind = (kind as usize) << 16 | batch as usize;
                (id, Stay { device: occupancies.len(), during, ms, kind })
            }));
        }
        occupancies.push(occupancy(&users, served));
    }
    for (pool, (occupancies, stays)) in by_pool {
        let is_whole = pool.is_some() && stays.iter().all(|&(id, _)| served[id].weight <= 1.0);
        let is_split = stays.iter().any(|&(id, _)| served[id].split);
        let all = || Vec::from_iter(stays.iter().map(|(_, stay)| *stay));
        let estimate =
            is_whole.then(|| crowding::estimate(&occupancies, &all(), is_split, 0.0)).flatten();
        let law = match estimate.map(|estimate| estimate.law) {
            Some(Law::Linear(share)) if share < RUNNING_BATCH => Law::Linear(share),
            Some(threads @ Law::Threads(_)) => threads,
            _ => Law::TURNS,
        };
        let speeds = |law| {
            let progress = Vec::from_iter(occupancies.iter().map(|device| device.progress(law)));
            Vec::from_iter(stays.iter().map(|(_, stay)| progress[stay.device].speed(stay.during)))
        };
        let by_law = speeds(law);
        let in_turns = if law == Law::TURNS { &by_law } else { &speeds(Law::TURNS) };
        for (at, &(id, stay)) in stays.iter().enumerate() {
            served[id].alone_ms = stay.ms * by_law[at];
            served[id].gpu_share = in_turns[at] as f32;
        }
    }
}
