//! The limits on the callers' side: the gateway's threads, and timeouts with their retries.

use std::collections::BTreeMap;

use gpublame_telemetry::stats::{median, quantile, share};
use gpublame_telemetry::time::{MILLISECOND, ms};

use crate::observe::{Observed, Trace};
use gpublame_pool::Call;
use gpublame_pool::cluster::{Gateway, Timeout};

/// A verification has waited for a thread if its first step came this much later than usual.
const WAITED_MS: f32 = 50.0;
/// So many must have waited, and this share of them beside the same number of others.
const LEAST_WAITS: usize = 10;
const AGREEING: f64 = 0.7;
/// So many calls must have been given up, most of them within this share of one time.
const LEAST_TIMEOUTS: usize = 3;
const SAME_TIMEOUT: f64 = 0.05;
/// A call that ends soon after its caller does not show as given up, so only one this much longer was awaited.
const OUTLASTED: f64 = 1.25;
/// A call that is sent no later than this after another was given up is its retry.
const LONGEST_BACKOFF_MS: f64 = 5000.0;

/// Also gives the time that a verification takes to its first step when a thread is free.
pub fn gateway(observed: &Observed, is_sampled: bool) -> (Gateway, f32) {
    let mut leads = Vec::from_iter(observed.verifications().map(|trace| trace.lead_ms));
    let usual_ms = quantile(&mut leads, 0.1).unwrap_or(0.0) as f32;
    let mut by_replica = BTreeMap::<usize, Vec<&Trace>>::new();
    observed
        .verifications()
        .for_each(|trace| by_replica.entry(trace.gateway).or_default().push(trace));

    // For each verification that waited, this is how many its replica was working on.
    let mut beside = Vec::new();
    for traces in by_replica.values().filter(|_| !is_sampled) {
        let sorted = |after_ms: &dyn Fn(&Trace) -> f64| {
            let time = |trace: &&Trace| trace.start_ns + (after_ms(trace) * 1e6) as i64;
            let mut times = Vec::from_iter(traces.iter().map(time));
            times.sort();
            times
        };
        let starts = sorted(&|trace| (trace.lead_ms - usual_ms).max(0.0).into());
        let ends = sorted(&|trace| trace.duration_ms.unwrap_or(0.0));
        for trace in traces.iter().filter(|trace| trace.lead_ms > usual_ms + WAITED_MS) {
            let time = trace.start_ns + ((trace.lead_ms - usual_ms) / 2.0) as i64 * MILLISECOND;
            let by_then = |times: &[i64]| times.partition_point(|&other| other <= time) as f64;
            beside.push(by_then(&starts) - by_then(&ends));
        }
    }
    let limit = median(beside.iter().copied()).filter(|&limit| {
        beside.len() >= LEAST_WAITS
            && limit > 1.0
            && share(beside.iter().map(|&count| count == limit)) >= Some(AGREEING)
            && share(beside.iter().map(|&count| count > limit + 1.0)) < Some(0.02)
    });
    let busiest = by_replica.iter().max_by_key(|(_, traces)| traces.len());
    let name = busiest.map(|(&at, _)| observed.gateways[at].service.clone()).unwrap_or_default();
    // A replica that lived for only a part of the window replaced another.
    let lived_ns: i64 =
        by_replica.values().map(|all| all[all.len() - 1].start_ns - all[0].start_ns).sum();
    let replicas = (lived_ns as f64 / observed.window.length() as f64).round().max(1.0);
    (Gateway { name, threads: limit.map(|limit| (limit * replicas) as usize) }, usual_ms)
}

/// Each item of `traces` is one trace's calls to one model.
pub fn timeout<'a>(traces: impl Iterator<Item = Vec<&'a Call>>) -> Option<Timeout> {
    let (mut waits, mut retries) = (Vec::new(), 0);
    for mut calls in traces {
        calls.sort_by_key(|call| call.sent_ns);
        // Each call that was given up and not yet made again has its end here, and the tries before it.
        let mut open = Vec::<(i64, u8)>::new();
        for call in calls {
            let follows = |&(end_ns, _): &(i64, u8)| {
                (-100.0..=LONGEST_BACKOFF_MS).contains(&ms(call.sent_ns - end_ns))
            };
            let before =
                open.iter().position(follows).map_or(0, |at| open.remove(at).1.saturating_add(1));
            retries = retries.max(before);
            if let Some(waited_ms) = call.gave_up_ms {
                waits.push(f64::from(waited_ms));
                open.push((call.sent_ns + waited_ms as i64 * MILLISECOND, before));
            }
        }
    }
    let ms = median(waits.iter().copied())?;
    let alike = waits.iter().filter(|&&other| (other / ms - 1.0).abs() <= SAME_TIMEOUT).count();
    (alike >= LEAST_TIMEOUTS && 2 * alike > waits.len()).then_some(Timeout { ms, retries })
}

/// Whether callers waited longer than a timeout before the first call that they gave up, or after the last.
/// It then held only for a time. `calls` are one model's, in order.
pub fn was_waived(timeout: Timeout, calls: &[&Call]) -> bool {
    let is_awaited = |call: &&&Call| call.gave_up_ms.is_none();
    let outside =
        calls.iter().take_while(is_awaited).chain(calls.iter().rev().take_while(is_awaited));
    let longer = outside
        .filter(|call| ms(call.served.end_ns - call.served.arrival_ns) > OUTLASTED * timeout.ms);
    longer.count() >= LEAST_TIMEOUTS
}
