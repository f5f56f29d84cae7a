//! How many calls a replica works on at once, for blame and for capacity plans.
//!
//! Where no span shows a wait, [`infer_starts`] finds the queue that explains the calls' overlap.
//! [`measure`] then reads the concurrency off the starts, whether they were stated or inferred.

use crate::learn::crowding::{Law, Occupancy, RUNNING_BATCH};
use gpublame_telemetry::stats::{Bookmark, fraction, median, quantile};
use gpublame_telemetry::time::{Window, ms};

use crate::{ServedCall, together};
use gpublame_telemetry::stats::Line;

/// With the right concurrency, only clock error lets a call overtake an earlier one, which is rarer than this.
const MAX_OVERTAKING: f64 = 0.03;
/// Waiting does not make work faster. If the calls that waited would have worked in less than this share
/// of the others' time, they did not wait. The margin allows for the spread of work times.
const MIN_WORK_RATIO: f64 = 0.72;
/// A millisecond in a queue costs a call a millisecond. If it costs less than this, there was no queue.
const MIN_WAIT_COST: f64 = 0.4;
/// With fewer calls that overlap, their lowest tenth is a single call.
const MIN_OVERLAPS: usize = 20;
/// Fewer calls than this show nothing typical.
const MIN_CALLS: usize = 10;
/// The most calls at once that a replica is tried for. One that takes more has no queue to infer.
const MAX_INFERRED: usize = 16;
/// The concurrency of a replica that runs calls side by side and was never seen to queue one.
const UNLIMITED: usize = 64;

/// When each batch began, given when it arrived and ended, by arrival. None if no queue fits them.
pub fn infer_starts(batches: &[Window]) -> Option<Vec<i64>> {
    let in_order = |concurrency| {
        Some(first_come_first_served(batches, concurrency)).filter(|starts| {
            is_plausible(batches, starts) && (concurrency == 1 || waits_cost_time(batches, starts))
        })
    };
    behind_a_lock(batches).or_else(|| {
        let (concurrency, starts) =
            (1..=MAX_INFERRED).find_map(|count| Some((count, in_order(count)?)))?;
        (concurrency == 1 || !is_a_running_batch(batches, &starts)).then_some(starts)
    })
}

/// A running batch that is near its limit ends its calls in order, as a queue does. It is one if the calls'
/// work varies far less with no queue than with it.
fn is_a_running_batch(batches: &[Window], starts: &[i64]) -> bool {
    let least_spread = |stays: &[Window], shares: &[f64]| {
        let occupancy = Occupancy::of(stays);
        let spread = |&share: &f64| {
            let progress = occupancy.progress(Law::Linear(share));
            let mut work =
                Vec::from_iter(stays.iter().map(|&stay| ms(stay.length()) * progress.speed(stay)));
            let [low, high] =
                [0.16, 0.84].map(|share| quantile(&mut work, share).unwrap_or(0.0).max(1e-3));
            (high / low).ln()
        };
        shares.iter().map(spread).fold(f64::INFINITY, f64::min)
    };
    let working = batches.iter().zip(starts).map(|(&batch, &since)| Window { since, ..batch });
    let shares = Vec::from_iter((0..12).map(|step| RUNNING_BATCH * 0.75f64.powi(step)));
    2.0 * least_spread(batches, &shares)
        < least_spread(&Vec::from_iter(working), &[0.0, RUNNING_BATCH, 1.0])
}

/// Behind a lock, calls run one at a time in any order, and each begins when the one before it ended.
/// None if the calls that waited would then have worked much faster than the others.
fn behind_a_lock(batches: &[Window]) -> Option<Vec<i64>> {
    let mut by_end = Vec::from_iter(0..batches.len());
    by_end.sort_by_key(|&batch| batches[batch].until);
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

/// Whether calls clearly took longer the longer they would have waited. In a running batch each further
/// call slows the others by a little, which any high enough limit would pass off as a short queue.
fn waits_cost_time(batches: &[Window], starts: &[i64]) -> bool {
    let waited = batches.iter().zip(starts).filter(|(batch, start)| **start > batch.since);
    let points =
        Vec::from_iter(waited.map(|(batch, start)| (ms(start - batch.since), ms(batch.length()))));
    points.len() < MIN_CALLS
        || Line::through(&points).is_none_or(|line| line.slope - 2.0 * line.error >= MIN_WAIT_COST)
}

/// How the replicas of one model take their calls.
#[derive(Debug, PartialEq)]
pub struct Concurrency {
    /// How many batches a replica works on while calls wait.
    pub batches: usize,
    /// Calls were seen to wait, so that number is no guess.
    pub is_limit_seen: bool,
    /// How many batches were commonly at work at once, and how many at the most but for strays.
    pub usual: f64,
    pub most: usize,
    /// How far that number varied, as a share of what calls that come at random would give.
    pub variation: f64,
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
        let [among_starts, among_ends] = <[Bookmark; 2]>::default();
        let at_work = |during: Window| {
            let is_by_then = |&time: &i64| time <= during.since.midpoint(during.until);
            among_starts.partition_point(&starts, is_by_then) as f64
                - among_ends.partition_point(&ends, is_by_then) as f64
        };
        for (turn, call) in batches.iter().enumerate() {
            overlapping.push(at_work(call.working()).max(1.0));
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
    let typical = |values: Vec<f64>| (values.len() >= MIN_CALLS).then(|| median(values)).flatten();
    let usual = quantile(&mut overlapping, 0.5).unwrap_or(1.0);
    let most = quantile(&mut overlapping, 0.98).map_or(1, |batches| batches.round() as usize);
    // A call that waits for its batch to fill may do so beside a free instance.
    let limit = typical(while_waiting).map(|batches| most.max(batches.round() as usize));
    let batches = limit.unwrap_or(if most > 1 { UNLIMITED } else { 1 });
    let turnaround_ms = typical(turnarounds).filter(|_| batches == 1);
    // The middle two thirds of a count span twice its root.
    let [low, high] = [0.16, 0.84].map(|share| quantile(&mut overlapping, share).unwrap_or(1.0));
    let variation = (high - low) / (2.0 * usual.sqrt());
    Concurrency { batches, is_limit_seen: limit.is_some(), variation, usual, most, turnaround_ms }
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

    #[test]
    fn a_running_batch_has_no_queue() {
        // Each call takes 2 s, and 20 ms more for each other call that came within a second of it.
        let hash = |n: u64| xxhash_rust::xxh3::xxh3_64(&n.to_le_bytes()) % 400_000;
        let mut arrivals = Vec::from_iter((0..2000).map(|n| hash(n) as i64));
        arrivals.sort_unstable();
        let call = |&since: &i64| {
            let near = arrivals.iter().filter(|&&other| (other - since).abs() < 1000).count();
            Window {
                since: since * MILLISECOND,
                until: (since + 2000 + 20 * near as i64) * MILLISECOND,
            }
        };
        assert_eq!(infer_starts(&Vec::from_iter(arrivals.iter().map(call))), None);
    }
}
