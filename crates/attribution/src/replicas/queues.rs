//! What spans do not say and the overlap of calls does: batches, waits, and shared GPUs.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use gpublame_telemetry::stats::{IntervalSet, sort_nearly_sorted};
use gpublame_telemetry::time::{MILLISECOND, Window, ms};
use gpublame_trace::Name;
use index_vec::IndexVec;

use super::{CallIndex, Replica, ReplicaIndex, Served, ServedCall, concurrency};
use crate::stats::union;
use crate::thresholds::{BUSY_GAP, QUEUED};

/// Calls of one batch leave the GPU together, but for the time that it takes to end their spans.
pub(super) fn together(a: &ServedCall, b: &ServedCall) -> bool {
    let leeway = (a.on_gpu.length().min(b.on_gpu.length()) / 100).min(2 * MILLISECOND);
    let near = |x: i64, y: i64| (x - y).abs() <= leeway;
    near(a.on_gpu.until, b.on_gpu.until)
        && (near(a.on_gpu.since, b.on_gpu.since) || !(a.split || a.wait_measured))
}

pub(super) fn sort_by<I: Ord + Copy, K: Ord + Copy>(calls: &mut [I], key: impl Fn(I) -> K) {
    let mut keyed: Vec<(K, I)> = calls.iter().map(|&call| (key(call), call)).collect();
    sort_nearly_sorted(&mut keyed, |&pair| pair);
    calls.iter_mut().zip(keyed).for_each(|(slot, (_, call))| *slot = call);
}

fn batches<'a>(calls: &'a mut [CallIndex], served: &Served) -> Vec<&'a [CallIndex]> {
    sort_by(calls, |call| (served[call].on_gpu.until, served[call].arrival_ns));
    let mut batches = Vec::with_capacity(calls.len());
    batches.extend(calls.chunk_by(|&a, &b| together(&served[a], &served[b])));
    batches
}

/// Finds a replica's batches and waits.
pub fn reconstruct(replica: &mut Replica, served: &mut Served) {
    let mut calls = replica.calls.clone();
    let mut batches = batches(&mut calls, served);
    for batch in &batches {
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
    }
    batches.sort_by_key(|batch| served[batch[0]].on_gpu.until);
    replica.overlaps = batches
        .windows(2)
        .any(|pair| served[pair[1][0]].on_gpu.since < served[pair[0][0]].on_gpu.until);
    sort_by(&mut calls, |call| {
        (served[call].start_ns, served[call].arrival_ns, served[call].end_ns)
    });
    replica.calls = calls;
}

/// A server that takes one request at a time leaves the others in its socket's backlog, in a broker,
/// or in the queue of an outer model, where their spans cannot see them.
pub fn find_unseen_waits(replicas: &IndexVec<ReplicaIndex, Replica>, served: &mut Served) {
    let busy: IndexVec<ReplicaIndex, OnceCell<IntervalSet>> =
        replicas.iter().map(|_| OnceCell::new()).collect();
    for replica in replicas {
        for &call in &replica.calls {
            let ServedCall { arrival_ns, gap_ns, .. } = served[call];
            let earlier = arrival_ns - gap_ns;
            // The process may have been busy with another of its models.
            let of_process = || {
                let own = replicas.iter().filter(|other| other.process == replica.process);
                union(own.flat_map(|other| &other.calls).map(|&call| served[call].working()))
            };
            if ms(gap_ns) > QUEUED * served[call].work_ms()
                && busy[replica.process].get_or_init(of_process).share_of(earlier, arrival_ns)
                    >= BUSY_GAP
            {
                let call = &mut served[call];
                (call.arrival_ns, call.unseen_ms) = (earlier, ms(call.gap_ns));
                call.wait_ms += call.unseen_ms;
            }
        }
    }
}

/// Divides the time of each GPU evenly among the batches that were on it.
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
    for users in devices.into_values().filter(|users| users.len() > 1 || users[0].overlaps) {
        let mut edges: Vec<(i64, i32)> = Vec::new();
        for replica in &users {
            let mut calls = replica.calls.clone();
            for batch in batches(&mut calls, served) {
                let Window { since: from, until: to } = served[batch[0]].on_gpu;
                edges.extend([(from, 1), (to, -1)]);
            }
        }
        edges.sort_unstable();
        // Each edge gets the fair share that a batch present all along would have had by then, and how many are present.
        let mut progress: Vec<(i64, f64, i32)> = Vec::with_capacity(edges.len());
        let share_at = |(since, share, present): (i64, f64, i32), now: i64| {
            share + (now - since) as f64 / f64::from(present.max(1))
        };
        for (now, change) in edges {
            let last = progress.last().copied().unwrap_or((now, 0.0, 0));
            progress.push((now, share_at(last, now), last.2 + change));
        }
        let share = |now: i64| {
            share_at(
                progress[progress.partition_point(|edge| edge.0 <= now).saturating_sub(1)],
                now,
            )
        };
        for &call in users.iter().flat_map(|replica| &replica.calls) {
            let call = &mut served[call];
            let Window { since: from, until: to } = call.on_gpu;
            if to > from {
                call.alone_ms = call.gpu_ms * (share(to) - share(from)) / (to - from) as f64;
            }
        }
    }
}
