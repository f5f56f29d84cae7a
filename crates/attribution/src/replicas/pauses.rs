//! Finds the times at which a whole process stood still, as in a garbage collection or a frozen container.
//!
//! No span begins or ends in a pause, and at its end several calls are released at once. One long call
//! looks different: it lets one other call in, and no more.

use std::collections::BTreeMap;

use gpublame_telemetry::stats::median;
use gpublame_telemetry::time::{MILLISECOND, Window, ms};

use super::ReplicaCalls;
use crate::thresholds::{MIN_PAUSE_NS, PAUSE_IN_CALLS, SLOW_AFTER_A_PAUSE};
use gpublame_pool::{ReplicaIndex, ServedCall};

/// A process's usual work is taken from about so many calls.
const MAX_SAMPLED: usize = 64;
/// So many calls after a pause show whether the process is back to its usual speed.
const CALLS_AFTER: usize = 5;

pub fn find(work: &ReplicaCalls) -> BTreeMap<ReplicaIndex, Vec<Window>> {
    let mut processes = BTreeMap::<_, Vec<_>>::new();
    work.replicas
        .iter()
        .filter(|replica| replica.site.is_one_machine())
        .for_each(|replica| processes.entry(replica.process).or_default().push(replica));
    let of_process = |(process, replicas): (ReplicaIndex, Vec<&super::Replica>)| {
        let calls = replicas.iter().flat_map(|replica| work.calls_of(replica));
        let usual = |replica: &&super::Replica| {
            median(
                replica
                    .calls
                    .iter()
                    .step_by(replica.calls.len() / MAX_SAMPLED + 1)
                    .map(|&id| work.served[id].work_ms()),
            )
        };
        let usual_ms = replicas.iter().filter_map(usual).reduce(f64::max)?;
        let shortest_ns = MIN_PAUSE_NS.max((PAUSE_IN_CALLS * usual_ms) as i64 * MILLISECOND);
        let may_have_held = |replica: &&super::Replica| {
            replica.longest_gap_ns >= shortest_ns / 2 || replica.longest_work_ns >= shortest_ns
        };
        let found = replicas
            .iter()
            .any(may_have_held)
            .then(|| pauses(calls.collect(), usual_ms, shortest_ns))?;
        (!found.is_empty()).then_some((process, found))
    };
    processes.into_iter().filter_map(of_process).collect()
}

fn pauses(mut calls: Vec<&ServedCall>, usual_ms: f64, shortest_ns: i64) -> Vec<Window> {
    calls.sort_by_key(|call| call.arrival_ns);
    let mut by_end = calls.clone();
    by_end.sort_by_key(|call| call.end_ns);
    let mut events = Vec::from_iter(calls.iter().flat_map(|call| [call.arrival_ns, call.end_ns]));
    // A process that was not there yet holds its first calls just as one that stands still does.
    events.extend(calls.iter().map(|call| call.sent_ns).min());
    events.sort_unstable();

    let pause = |pair: &[i64]| {
        let silence = Some(Window { since: pair[0], until: pair[1] })
            .filter(|silence| silence.length() >= shortest_ns)?;
        let released_by = silence.until + (silence.length() / 200).max(2 * MILLISECOND);
        let [arrived, ended] = [
            (&calls, (|call| call.arrival_ns) as fn(&ServedCall) -> i64),
            (&by_end, |call| call.end_ns),
        ]
        .map(|(all, time)| {
            all.partition_point(|call| time(call) < silence.until)
                ..all.partition_point(|call| time(call) <= released_by)
        });
        let held = Vec::from_iter(
            calls[arrived]
                .iter()
                .filter(|call| call.sent_ns < silence.until - silence.length() / 10),
        );
        let stuck = Vec::from_iter(
            by_end[ended.clone()].iter().filter(|call| call.start_ns <= silence.since),
        );
        // Calls that were sent together may also be delayed together, and those of one batch always end together.
        let are_apart = |mut times: Vec<i64>| {
            times.sort_unstable();
            times
                .last()
                .zip(times.first())
                .is_some_and(|(last, first)| ms(last - first) > usual_ms / 10.0)
        };
        let is_released = (held.len() > stuck.len()
            && (!stuck.is_empty() || are_apart(held.iter().map(|call| call.sent_ns).collect())))
            || are_apart(
                stuck.iter().filter(|call| call.split).map(|call| call.on_gpu.since).collect(),
            )
            || (stuck.len() > 1 && held.len() > 1);
        // The process stopped at the latest when it first left a call untaken, or with a call in hand, at once.
        let first_sent = held.iter().map(|call| call.sent_ns).min().filter(|_| stuck.is_empty());
        let own = Window { since: silence.since.max(first_sent.unwrap_or(i64::MIN)), ..silence };
        let after = median(
            by_end[ended.end..].iter().take(CALLS_AFTER).map(|call| call.host_ms + call.alone_ms),
        );
        let is_usual_again = after.is_none_or(|after| {
            after <= (SLOW_AFTER_A_PAUSE * usual_ms).max(ms(own.length()) / PAUSE_IN_CALLS)
        });
        (is_released && is_usual_again && own.length() >= shortest_ns / 2).then_some(own)
    };
    events.windows(2).filter_map(pause).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each call is given as when it was sent, when its span began and when it ended. They usually take 100 ms.
    fn found(times_ms: &[[i64; 3]]) -> Vec<[i64; 2]> {
        let call = |times: &[i64; 3]| {
            let [sent_ns, arrival_ns, end_ns] = times.map(|time| time * MILLISECOND);
            ServedCall {
                sent_ns,
                arrival_ns,
                start_ns: arrival_ns,
                end_ns,
                alone_ms: ms(end_ns - arrival_ns),
                ..Default::default()
            }
        };
        let calls = Vec::from_iter(times_ms.iter().map(call));
        pauses(calls.iter().collect(), 100.0, 300 * MILLISECOND)
            .iter()
            .map(|pause| [pause.since, pause.until].map(|ns| ns / MILLISECOND))
            .collect()
    }

    #[test]
    fn calls_that_were_sent_apart_and_all_begin_at_once_were_held_by_a_pause() {
        assert_eq!(found(&[[0, 0, 100], [1000, 5000, 5100], [2000, 5001, 5200]]), [[1000, 5000]]);
        assert_eq!(found(&[[0, 0, 5000], [1000, 5000, 5100], [2000, 5001, 5200]]), [[0, 5000]]);
    }

    #[test]
    fn one_long_call_with_a_backlog_and_a_slow_network_are_no_pause() {
        assert_eq!(found(&[[0, 0, 5000], [1000, 5000, 5100], [2000, 5100, 5200]]), [[0; 2]; 0]);
        assert_eq!(
            found(&[[1000, 5000, 5100], [1001, 5001, 5200], [2000, 6000, 6100]]),
            [[0; 2]; 0]
        );
    }
}
