//! Each pool's calls in the order in which they were sent, the requests behind them, and when each
//! replica was taking its share.

use std::borrow::Cow;
use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytemuck::{CheckedBitPattern, NoUninit};
use gpublame_pool::{ReplicaIndex, Served, ServedCall};
use gpublame_telemetry::stats::{mean, median};
use gpublame_telemetry::time::Window;
use gpublame_trace::{Name, Query};
use rayon::prelude::*;

use super::{CallIndex, ReplicaCalls};
use crate::site::PoolId;
use crate::spool::Spool;
use crate::traces::HourTraces;

/// A replica that should have had this many calls, and had none, is absent. Random routing skips it
/// that often once in 20,000 times.
const EXPECTED_CALLS: f64 = 10.0;
/// The number of calls on each side of a silence that show whether a replica was getting its share.
const CALLS_BESIDE: usize = 4;
/// A replica whose calls beside a silence were this many times sparser than usual was seldom chosen,
/// and not absent. Chance gives that twice in a thousand times.
const STARVED: f64 = 3.0;

/// A backlog has grown, or more calls were served, from so many standard deviations of a count.
const BACKLOG_DEVIATIONS: f64 = 4.0;

/// What one trace asked of a pool.
#[derive(Debug, Clone, Copy, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub struct Request {
    /// When the trace began. A burst that some queue upstream lets go does not show in these times.
    pub start_ns: i64,
    pub weight: f64,
    pub first_attempts: u32,
    pub calls: u32,
}

/// A replica by its name. One that changed its GPU has several indexes.
#[derive(Debug)]
pub struct Member {
    pub name: Name,
    pub replicas: Vec<ReplicaIndex>,
    /// The places among the pool's calls of those that it served. One that it refused at once is left out.
    pub places: Vec<usize>,
    /// When it was taking calls. An end is open where the pool's calls do not show it.
    pub serving: Vec<Window>,
}

#[derive(Debug)]
pub struct PoolCalls {
    pub id: PoolId,
    pub replicas: Vec<ReplicaIndex>,
    pub members: Vec<Member>,
    pub calls: Vec<CallIndex>,
    /// When each of `calls` was sent.
    pub sent_ns: Vec<i64>,
    served: Arc<Served>,
    /// Only a backlog needs the calls' ends in order.
    sorted_ends_ns: OnceLock<Vec<i64>>,
    /// They are by start.
    pub requests: Spool<Request>,
    starts_ns: Vec<i64>,
    /// The weights of the requests before each, and of their calls.
    totals: Spool<[f64; 2]>,
}

pub fn of(work: &ReplicaCalls, hours: &[&HourTraces], query: &Query) -> Vec<PoolCalls> {
    let mut pools = BTreeMap::<&PoolId, Vec<ReplicaIndex>>::new();
    for (id, replica) in work.replicas.iter_enumerated() {
        pools.entry(&replica.pool).or_default().push(id);
    }
    pools
        .into_par_iter()
        .map(|(id, replicas)| PoolCalls::of(work, id, replicas, hours, query))
        .collect()
}

impl PoolCalls {
    fn of(
        work: &ReplicaCalls,
        id: &PoolId,
        replicas: Vec<ReplicaIndex>,
        hours: &[&HourTraces],
        query: &Query,
    ) -> PoolCalls {
        let all = replicas.iter().flat_map(|&replica| &work.replicas[replica].calls);
        let count = replicas.iter().map(|&replica| work.replicas[replica].calls.len()).sum();
        let mut by_time = Vec::with_capacity(count);
        by_time.extend(all.map(|&call| (work.served[call].sent_ns, call)));
        by_time.sort();
        let (sent_ns, calls): (Vec<i64>, Vec<CallIndex>) = by_time.into_iter().unzip();
        let served = calls.iter().map(|&call| &work.served[call]);
        let (requests, is_on_disk) = (requests(served, hours, query), hours[0].is_on_disk);
        let mut totals = Vec::with_capacity(requests.len() + 1);
        totals.push([0.0; 2]);
        totals.extend(requests.iter().scan([0.0; 2], |sum, request| {
            *sum = [sum[0] + request.weight, sum[1] + request.weight * f64::from(request.calls)];
            Some(*sum)
        }));
        PoolCalls {
            id: id.clone(),
            members: members(work, &replicas, &calls, &sent_ns),
            starts_ns: requests.iter().map(|request| request.start_ns).collect(),
            requests: Spool::of(requests, is_on_disk),
            totals: Spool::of(totals, is_on_disk),
            replicas,
            calls,
            sent_ns,
            served: work.served.clone(),
            sorted_ends_ns: OnceLock::new(),
        }
    }

    /// From its first call to its last.
    pub fn seen(&self) -> Window {
        Window { since: self.sent_ns[0], until: self.sent_ns[self.sent_ns.len() - 1] + 1 }
    }

    /// The places of the calls that were sent in a window.
    pub fn places(&self, window: Window) -> std::ops::Range<usize> {
        let before = |time: i64| self.sent_ns.partition_point(|&sent| sent < time);
        before(window.since)..before(window.until.max(window.since))
    }

    fn places_of_requests(&self, window: Window) -> Range<usize> {
        let before = |time: i64| self.starts_ns.partition_point(|&start| start < time);
        before(window.since)..before(window.until.max(window.since))
    }

    pub fn requests_in(&self, window: Window) -> Cow<'_, [Request]> {
        self.requests.get(self.places_of_requests(window))
    }

    /// The requests that began in a window, and their calls, both weighted by sampling.
    pub fn asked_in(&self, window: Window) -> [f64; 2] {
        let Range { start, end } = self.places_of_requests(window);
        let [before, after] = [start, end].map(|place| self.totals.at(place));
        [0, 1].map(|what| after[what] - before[what])
    }

    pub fn serving_at(&self, time_ns: i64) -> usize {
        self.members.iter().filter(|member| member.serves_at(time_ns)).count()
    }

    /// How many calls had ended before an instant.
    fn ended_by(&self, time_ns: i64) -> usize {
        let ends_ns = self.sorted_ends_ns.get_or_init(|| {
            let mut ends_ns =
                Vec::from_iter(self.calls.iter().map(|&call| self.served[call].end_ns));
            ends_ns.sort_unstable();
            ends_ns
        });
        ends_ns.partition_point(|&end| end < time_ns)
    }

    /// How many calls had been sent and had not ended.
    fn in_flight(&self, time_ns: i64) -> f64 {
        self.sent_ns.partition_point(|&sent| sent < time_ns) as f64 - self.ended_by(time_ns) as f64
    }

    /// The calls in flight at a window's start and at its end, if they rose all through it and beyond chance.
    pub fn growing_backlog(&self, window: Window) -> Option<[f64; 2]> {
        let window = window.intersect(self.seen());
        let counts = [0, 1, 2, 3, 4]
            .map(|quarter| self.in_flight(window.since + window.length() / 4 * quarter));
        let [first, .., last] = counts;
        let has_grown = last - first >= BACKLOG_DEVIATIONS * (first + BACKLOG_DEVIATIONS).sqrt();
        (has_grown && counts.is_sorted_by(|a, b| a < b)).then_some([first, last])
    }

    /// Whether the backlog only grew although the pool served more calls than in as long a time before.
    /// A pool that has become slower serves fewer.
    pub fn is_overloaded(&self, window: Window) -> bool {
        let window = window.intersect(self.seen());
        let [before, since, until] = [window.since - window.length(), window.since, window.until]
            .map(|time| self.ended_by(time) as f64);
        self.growing_backlog(window).is_some()
            && crate::shifts::deviations(until - since, since - before) >= BACKLOG_DEVIATIONS
    }
}

impl Member {
    pub fn serves_at(&self, time_ns: i64) -> bool {
        self.serving.iter().any(|window| window.contains(time_ns))
    }

    /// When it had stopped serving, if it served before an instant and not then.
    pub fn silent_since(&self, time_ns: i64) -> Option<i64> {
        let last = self.serving.iter().rfind(|window| window.since <= time_ns)?;
        (!last.contains(time_ns)).then_some(last.until)
    }
}

fn requests<'a>(
    all: impl ExactSizeIterator<Item = &'a ServedCall>,
    hours: &[&HourTraces],
    query: &Query,
) -> Vec<Request> {
    let key = |call: &ServedCall| (call.trace_start_ns, call.hour, call.trace);
    let mut calls = Vec::with_capacity(all.len());
    let asked = all.filter(|call| call.has_caller);
    calls.extend(asked.map(|call| (key(call), call.is_retry)));
    calls.sort_by_key(|(key, ..)| *key);
    let mut requests = Vec::with_capacity(calls.len());
    requests.extend(calls.chunk_by(|a, b| a.0 == b.0).map(|of_trace| {
        let ((start_ns, hour, trace), _) = of_trace[0];
        let weight = query.weight(Some(hours[usize::from(hour)].traces[trace as usize].weight));
        let first_attempts = of_trace.iter().filter(|(.., is_retry)| !is_retry).count() as u32;
        Request { start_ns, weight, first_attempts, calls: of_trace.len() as u32 }
    }));
    requests
}

fn members(
    work: &ReplicaCalls,
    replicas: &[ReplicaIndex],
    calls: &[CallIndex],
    sent_ns: &[i64],
) -> Vec<Member> {
    let mut by_name = BTreeMap::<&Name, Vec<ReplicaIndex>>::new();
    for &replica in replicas {
        by_name.entry(&work.replicas[replica].name).or_default().push(replica);
    }
    let mut member_of = vec![0; work.replicas.len()];
    for (member, own) in by_name.values().enumerate() {
        own.iter().for_each(|replica| member_of[replica.index()] = member);
    }

    let usual_ms = LazyCell::new(|| {
        let all = replicas.iter().flat_map(|&replica| work.calls_of(&work.replicas[replica]));
        median(all.filter(|call| !call.error).map(|call| call.work_ms())).unwrap_or(0.0)
    });
    let mut places = vec![Vec::new(); by_name.len()];
    for (place, call) in calls.iter().map(|&call| &work.served[call]).enumerate() {
        if !call.error || 2.0 * call.work_ms() >= *usual_ms {
            places[member_of[call.replica.index()]].push(place);
        }
    }
    let count = by_name.len();
    let member = |((name, replicas), places): ((&Name, _), Vec<usize>)| Member {
        name: name.clone(),
        replicas,
        serving: serving(&places, sent_ns, count),
        places,
    };
    by_name.into_iter().zip(places).map(member).collect()
}

/// When a replica was taking calls. Its silences are measured in the calls that the others got meanwhile.
fn serving(places: &[usize], sent_ns: &[i64], members: usize) -> Vec<Window> {
    let Some((&first, &last)) = places.first().zip(places.last()) else { return vec![] };
    let gaps = Vec::from_iter(places.windows(2).map(|pair| (pair[1] - pair[0]) as f64));
    let middle = median(gaps.iter().copied()).unwrap_or(members as f64);
    let ordinary = gaps.iter().copied().filter(|&gap| gap <= EXPECTED_CALLS * middle.max(2.0));
    let usual_gap = mean(ordinary).unwrap_or(middle);
    let is_starved = |side: Option<&[f64]>| {
        side.and_then(|gaps| mean(gaps.iter().copied())) >= Some(STARVED * usual_gap.max(2.0))
    };
    // The silence lies before the call with the index `next`.
    let is_absent = |next: usize, missed: usize| {
        let before = next.checked_sub(CALLS_BESIDE + 1).and_then(|at| gaps.get(at..next - 1));
        missed as f64 >= EXPECTED_CALLS * (usual_gap - 1.0).max(1.0)
            && !is_starved(before)
            && !is_starved(gaps.get(next..next + CALLS_BESIDE))
    };
    let mut since = if is_absent(0, first) { sent_ns[first] } else { i64::MIN };
    let mut windows = Vec::new();
    for next in
        (1..places.len()).filter(|&next| is_absent(next, places[next] - places[next - 1] - 1))
    {
        windows.push(Window { since, until: sent_ns[places[next - 1]] + 1 });
        since = sent_ns[places[next]];
    }
    let has_left = is_absent(places.len(), sent_ns.len() - last - 1);
    windows.push(Window { since, until: if has_left { sent_ns[last] + 1 } else { i64::MAX } });
    windows
}

#[cfg(test)]
mod tests {
    use super::*;

    fn serving_of(places: impl Iterator<Item = usize>) -> Vec<(i64, i64)> {
        let sent_ns = Vec::from_iter(0..1000);
        let windows = serving(&Vec::from_iter(places), &sent_ns, 8);
        windows.iter().map(|window| (window.since, window.until)).collect()
    }

    #[test]
    fn one_replica_of_eight_is_absent_while_the_others_take_its_calls() {
        let places = (0..1000).step_by(8).filter(|place| !(400..600).contains(place));
        assert_eq!(serving_of(places), [(i64::MIN, 393), (600, i64::MAX)]);
    }

    #[test]
    fn a_replica_that_is_seldom_chosen_is_not_absent() {
        let places = (0..400).step_by(8).chain((400..1000).step_by(90));
        assert_eq!(serving_of(places), [(i64::MIN, i64::MAX)]);
    }
}
