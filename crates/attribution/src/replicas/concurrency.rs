//! How many calls a replica works on at once, for blame and for capacity plans.
//!
//! Where no span shows a wait, [`infer_starts`] finds the queue that explains the calls' overlap.
//! [`measure`] then reads the concurrency off the starts, whether they were stated or inferred.

use gpublame_telemetry::stats::{fraction, median, quantile, share};
use gpublame_telemetry::time::{Window, ms};

use super::ServedCall;
use super::queues::{sort_by, together};
use crate::thresholds::{MAX_OVERTAKING, MIN_HISTORY, MIN_OVERLAPS, MIN_WORK_RATIO};

/// The most calls at once that a replica is tried for. One that takes more has no queue to infer.
const MAX_INFERRED: usize = 16;
/// The concurrency of a replica that runs calls side by side and was never seen to queue one.
const UNLIMITED: usize = 64;

/// When each batch began, given when it arrived and ended, by arrival. None if no queue fits them.
pub(super) fn infer_starts(batches: &[Window]) -> Option<Vec<i64>> {
    let in_order =
        (1..=MAX_INFERRED).map(|concurrency| first_come_first_served(batches, concurrency));
    behind_a_lock(batches)
        .or_else(|| in_order.into_iter().find(|starts| is_plausible(batches, starts)))
}

/// Behind a lock, calls run one at a time in any order, and each begins when the one before it ended.
/// None if the calls that waited would then have worked much faster than the others.
fn behind_a_lock(batches: &[Window]) -> Option<Vec<i64>> {
    let mut by_end = Vec::from_iter(0..batches.len());
    sort_by(&mut by_end, |batch| batches[batch].until);
    let (mut starts, mut waited, mut direct) = (vec![0; batches.len()], Vec::new(), Vec::new());
    let (mut freed, mut busy_since) = (0, 0);
    for batch in by_end {
        let Window { since: arrival, until: end } = batches[batch];
        // A call that was there while the lock stood free was held up by something else.
        let was_passed_over = arrival < busy_since - (end - arrival) / 10;
        starts[batch] = if was_passed_over { arrival } else { arrival.max(freed) };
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
        .is_some_and(|(waited, direct)| waited >= MIN_WORK_RATIO * direct);
    (fits && waited.len() >= MIN_OVERLAPS).then_some(starts)
}

/// The nth batch to arrive begins once `n - concurrency` have left.
fn first_come_first_served(batches: &[Window], concurrency: usize) -> Vec<i64> {
    let mut ends: Vec<i64> = batches.iter().map(|batch| batch.until).collect();
    ends.sort_unstable();
    let freed = |n: usize| n.checked_sub(concurrency).map_or(0, |left| ends[left]);
    batches.iter().enumerate().map(|(n, batch)| batch.since.max(freed(n))).collect()
}

fn is_plausible(batches: &[Window], starts: &[i64]) -> bool {
    let (mut waited, mut direct) = (Vec::new(), Vec::new());
    let (mut overtook, mut latest_end) = (0, 0);
    for (&Window { since: arrival, until: end }, &start) in batches.iter().zip(starts) {
        // It would have begun only when, or after, it ended.
        overtook += usize::from(start > arrival && end < latest_end && start >= end);
        latest_end = latest_end.max(end);
        if start > arrival { &mut waited } else { &mut direct }.push(ms(end - start));
    }
    // The lower quartiles are compared, because a queue is often the mark of a time when work was slow.
    let fits = quantile(&mut waited, 0.25)
        .zip(quantile(&mut direct, 0.25))
        .is_none_or(|(waited, direct)| waited >= MIN_WORK_RATIO * direct);
    // A few calls show nothing about speed.
    (fits || waited.len() < 5) && fraction(overtook, waited.len()) <= MAX_OVERTAKING
}

/// How the replicas of one model take their calls.
#[derive(Debug, PartialEq)]
pub struct Concurrency {
    /// How many batches a replica works on while calls wait.
    pub batches: usize,
    /// With one at a time, the time from one's end to the next one's start. It is negative where host
    /// work overlaps the next call.
    pub turnaround_ms: Option<f64>,
}

/// Each item of `replicas` is one replica's calls.
pub fn measure<'a>(replicas: impl Iterator<Item = Vec<&'a ServedCall>>) -> Concurrency {
    let (mut while_waiting, mut overlapping, mut turnarounds) =
        (Vec::new(), Vec::new(), Vec::new());
    for mut batches in replicas {
        batches.sort_by_key(|call| (call.on_gpu.until, call.arrival_ns));
        batches.dedup_by(|next, kept| next.batch_members > 1 && together(next, kept));
        let sorted = |time: fn(&ServedCall) -> i64| {
            let mut times: Vec<i64> = batches.iter().map(|call| time(call)).collect();
            times.sort_unstable();
            times
        };
        let (starts, ends) = (sorted(|call| call.start_ns), sorted(|call| call.end_ns));
        let at_work = |during: Window| {
            let by_then = |times: &[i64]| {
                times.partition_point(|&time| time <= during.since.midpoint(during.until)) as f64
            };
            by_then(&starts) - by_then(&ends)
        };
        for (turn, call) in batches.iter().enumerate() {
            overlapping.push(at_work(call.working()) > 1.0);
            if call.has_queued() {
                while_waiting
                    .extend(Some(at_work(call.waiting())).filter(|&batches| batches > 0.0));
                let before = turn.checked_sub(1).map(|before| batches[before].end_ns);
                turnarounds.extend(
                    before.filter(|&end| end > call.arrival_ns).map(|end| ms(call.start_ns - end)),
                );
            }
        }
    }
    let typical =
        |values: Vec<f64>| (values.len() >= MIN_HISTORY).then(|| median(values)).flatten();
    let unseen = if share(overlapping) > Some(0.02) { UNLIMITED } else { 1 };
    let batches = typical(while_waiting).map_or(unseen, |batches| batches.round() as usize);
    Concurrency { batches, turnaround_ms: typical(turnarounds).filter(|_| batches == 1) }
}

#[cfg(test)]
mod tests {
    use gpublame_telemetry::time::MILLISECOND;

    use super::*;

    #[test]
    fn the_concurrency_that_is_inferred_for_blame_is_the_one_that_a_plan_measures() {
        for workers in [1, 2, 3] {
            // Bursts of six calls come 3 ms apart, and each takes 100 ms of one worker.
            let arrivals =
                Vec::from_iter((0..60).map(|n| (n / 6 * 1000 + n % 6 * 3) * MILLISECOND));
            let mut calls: Vec<Window> = Vec::new();
            for (n, &since) in arrivals.iter().enumerate() {
                let start =
                    n.checked_sub(workers).map_or(since, |freed| calls[freed].until.max(since));
                calls.push(Window { since, until: start + 100 * MILLISECOND });
            }
            let served = calls.iter().zip(infer_starts(&calls).unwrap()).map(|(call, start_ns)| {
                ServedCall {
                    arrival_ns: call.since,
                    start_ns,
                    end_ns: call.until,
                    on_gpu: Window { since: start_ns, ..*call },
                    wait_ms: ms(start_ns - call.since),
                    gpu_ms: ms(call.until - start_ns),
                    ..Default::default()
                }
            });
            let served = Vec::from_iter(served);
            assert!(served.iter().all(|call| call.gpu_ms == 100.0));
            assert_eq!(measure([served.iter().collect()].into_iter()).batches, workers);
        }
    }
}
