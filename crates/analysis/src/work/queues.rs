//! What spans do not say and the overlap of calls does: batches, waits, and shared GPUs.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use gpublame_telemetry::time::{MILLISECOND, ms};

use super::{Replica, Served};
use crate::reduce::Name;
use gpublame_telemetry::stats::{Stretches, fraction, quantile, sort_nearly_sorted};

/// The most calls at once that a replica is tried for. One that takes more has no queue to infer.
const MAX_CONCURRENCY: usize = 16;
/// With the right concurrency hardly any call overtakes one that came before it...
const OVERTAKING: f64 = 0.03;
/// ...and the calls that waited do not come out much faster than those that did not.
const LEAST_WORK_RATIO: f64 = 0.72;
/// With fewer calls that overlap, their lowest tenth shows nothing.
const LEAST_OVERLAPS: usize = 20;
/// A gap before a call is a wait if its replica was busy for this much of it.
const BUSY_GAP: f64 = 0.7;

/// Calls of one batch leave the GPU together, but for the time that it takes to end their spans.
fn together(a: &Served, b: &Served) -> bool {
    let leeway =
        ((a.on_gpu.1 - a.on_gpu.0).min(b.on_gpu.1 - b.on_gpu.0) / 100).min(2 * MILLISECOND);
    let near = |x: i64, y: i64| (x - y).abs() <= leeway;
    near(a.on_gpu.1, b.on_gpu.1) && (near(a.on_gpu.0, b.on_gpu.0) || !(a.split || a.wait_measured))
}

fn sort_by<K: Ord + Copy>(calls: &mut [usize], key: impl Fn(usize) -> K) {
    let mut keyed: Vec<(K, usize)> = calls.iter().map(|&call| (key(call), call)).collect();
    sort_nearly_sorted(&mut keyed, |&pair| pair);
    calls.iter_mut().zip(keyed).for_each(|(place, (_, call))| *place = call);
}

fn batches<'a>(calls: &'a mut [usize], served: &[Served]) -> Vec<&'a [usize]> {
    sort_by(calls, |call| (served[call].on_gpu.1, served[call].arrival_ns));
    let mut batches = Vec::with_capacity(calls.len());
    batches.extend(calls.chunk_by(|&a, &b| together(&served[a], &served[b])));
    batches
}

/// Finds a replica's batches and waits.
pub fn reconstruct(replica: &mut Replica, served: &mut [Served]) {
    let mut calls = replica.calls.clone();
    let mut batches = batches(&mut calls, served);
    for batch in &batches {
        for &call in *batch {
            served[call].batch = served[call].batch.max(batch.len() as u32);
            served[call].mates = batch.len().try_into().unwrap_or(u16::MAX);
        }
    }
    if replica.calls.iter().any(|&call| !served[call].wait_measured) {
        // A batch cannot begin before its last member has come.
        let times = |batch: &[usize]| {
            batch.iter().fold((0, 0), |(a, e), &call| {
                (served[call].arrival_ns.max(a), served[call].end_ns.max(e))
            })
        };
        batches.sort_by_key(|batch| times(batch));
        let times: Vec<(i64, i64)> = batches.iter().map(|batch| times(batch)).collect();
        let in_order = || {
            (1..=MAX_CONCURRENCY)
                .map(|lanes| starts(&times, lanes))
                .find(|starts| is_plausible(&times, starts))
        };
        let starts = starts_behind_a_lock(&times).or_else(in_order);
        for (batch, start_ns) in batches.iter().zip(starts.unwrap_or_default()) {
            for &call in *batch {
                let call = &mut served[call];
                let latest = if call.split { call.on_gpu.0 } else { call.end_ns };
                if !call.wait_measured && start_ns <= call.end_ns {
                    call.begin_after((start_ns.min(latest) - call.arrival_ns).max(0));
                }
            }
        }
    }
    batches.sort_by_key(|batch| served[batch[0]].on_gpu.1);
    replica.overlaps =
        batches.windows(2).any(|pair| served[pair[1][0]].on_gpu.0 < served[pair[0][0]].on_gpu.1);
    sort_by(&mut calls, |call| {
        (served[call].start_ns, served[call].arrival_ns, served[call].end_ns)
    });
    replica.calls = calls;
}

/// A server that takes one request at a time leaves the others in its socket's backlog, in a broker,
/// or in the queue of an outer model, where their spans cannot see them.
pub fn find_unseen_waits(replicas: &[Replica], served: &mut [Served]) {
    for replica in replicas {
        let shared = OnceCell::new();
        for &call in &replica.calls {
            let Served { arrival_ns, gap_ns, .. } = served[call];
            let earlier = arrival_ns - gap_ns;
            // The process may have been busy with another of its models.
            let of_process = || {
                let own = replicas
                    .iter()
                    .filter(|other| other.is_same_process(replica))
                    .flat_map(|other| &other.calls);
                own.map(|&call| (served[call].start_ns, served[call].end_ns)).collect::<Stretches>()
            };
            if ms(gap_ns) > 0.1 * served[call].work_ms()
                && shared.get_or_init(of_process).share_of(earlier, arrival_ns) >= BUSY_GAP
            {
                let call = &mut served[call];
                (call.arrival_ns, call.unseen_ms) = (earlier, ms(call.gap_ns));
                call.wait_ms += call.unseen_ms;
            }
        }
    }
}

/// One at a time, in any order, as behind a lock: each begins when the one that left before it ended.
/// None if the calls that waited would then have worked much faster than the others.
fn starts_behind_a_lock(times: &[(i64, i64)]) -> Option<Vec<i64>> {
    let mut by_end = Vec::from_iter(0..times.len());
    sort_by(&mut by_end, |call| times[call].1);
    let (mut starts, mut waited, mut direct) = (vec![0; times.len()], Vec::new(), Vec::new());
    let (mut freed, mut busy_since) = (0, 0);
    for call in by_end {
        let (arrival, end) = times[call];
        // A call that was there while the lock stood free was held up by something else.
        let was_passed_over = arrival < busy_since - (end - arrival) / 10;
        starts[call] = if was_passed_over { arrival } else { arrival.max(freed) };
        if arrival >= freed {
            direct.push(ms(end - arrival));
            busy_since = arrival;
        } else {
            waited.push(ms(end - freed));
        }
        freed = end;
    }
    // Calls that run side by side often end just after one another, which shows in the lowest tenth.
    let fits = quantile(&mut waited, 0.1)
        .zip(quantile(&mut direct, 0.1))
        .is_some_and(|(waited, direct)| waited >= LEAST_WORK_RATIO * direct);
    (fits && waited.len() >= LEAST_OVERLAPS).then_some(starts)
}

/// First come, first served on `lanes` lanes: the nth to arrive begins once `n - lanes` have left.
fn starts(times: &[(i64, i64)], lanes: usize) -> Vec<i64> {
    let mut ends: Vec<i64> = times.iter().map(|time| time.1).collect();
    ends.sort_unstable();
    let freed = |n: usize| n.checked_sub(lanes).map_or(0, |left| ends[left]);
    times.iter().enumerate().map(|(n, time)| time.0.max(freed(n))).collect()
}

fn is_plausible(times: &[(i64, i64)], starts: &[i64]) -> bool {
    let (mut waited, mut direct) = (Vec::new(), Vec::new());
    let (mut overtook, mut latest_end) = (0, 0);
    for (&(arrival, end), &start) in times.iter().zip(starts) {
        // It would have begun only when, or after, it ended.
        overtook += usize::from(start > arrival && end < latest_end && start >= end);
        latest_end = latest_end.max(end);
        if start > arrival { &mut waited } else { &mut direct }.push(ms(end - start));
    }
    // The lower quartiles, because a queue is often the mark of a time when work was slow.
    let fits = quantile(&mut waited, 0.25)
        .zip(quantile(&mut direct, 0.25))
        .is_none_or(|(waited, direct)| waited >= LEAST_WORK_RATIO * direct);
    // A few calls show nothing about speed.
    (fits || waited.len() < 5) && fraction(overtook, waited.len()) <= OVERTAKING
}

/// Divides the time of each GPU evenly among the batches that were on it.
pub fn share_gpus(replicas: &[Replica], served: &mut [Served]) {
    let mut devices: BTreeMap<Result<&Name, usize>, Vec<&Replica>> = BTreeMap::new();
    for (at, replica) in replicas.iter().enumerate() {
        // A replica with no name of its own may be many machines, and one with several GPUs is several devices.
        let is_one_device = replica.join.gpus.is_empty() && replica.site.is_one_machine();
        if replica.join.gpu().is_some() || is_one_device {
            // With no GPU known, the models of one process are taken to share one.
            let first =
                || replicas.iter().position(|other| other.is_same_process(replica)).unwrap_or(at);
            devices.entry(replica.join.gpu().ok_or_else(first)).or_default().push(replica);
        }
    }
    for users in devices.into_values().filter(|users| users.len() > 1 || users[0].overlaps) {
        let mut edges: Vec<(i64, i32)> = Vec::new();
        for replica in &users {
            let mut calls = replica.calls.clone();
            for batch in batches(&mut calls, served) {
                let (from, to) = served[batch[0]].on_gpu;
                edges.extend([(from, 1), (to, -1)]);
            }
        }
        edges.sort_unstable();
        // At each edge: the fair share that a batch present all along would have had, and how many are present.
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
            let (from, to) = call.on_gpu;
            if to > from {
                call.alone_ms = call.gpu_ms * (share(to) - share(from)) / (to - from) as f64;
            }
        }
    }
}
