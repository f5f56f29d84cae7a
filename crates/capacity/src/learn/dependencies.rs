//! The services without a model that slow under load. The others keep their times.

use gpublame_pool::{ServedCall, concurrency};
use gpublame_telemetry::time::{MINUTE, Window, ms};
use gpublame_trace::Name;

use crate::observe::Observed;
use gpublame_pool::cluster::{NO_LIMIT, Pool, Server};
use gpublame_pool::learn::crowding::{self, Law, Occupancy, Stay};

/// Calls must have slowed one another by so many standard errors. Neighbouring calls share their luck,
/// so the errors are understated.
const SIGNIFICANCE: f64 = 6.0;
/// A dependency is judged by so many calls in a row, where it had most.
const MAX_CALLS: usize = 6000;

/// `calls` are sorted by start. Also gives the work of each.
pub fn learn(
    observed: &Observed,
    name: &Name,
    calls: &[Window],
    server: Server,
) -> Option<(Pool, Vec<f64>)> {
    let busiest = calls.windows(calls.len().clamp(1, MAX_CALLS)).step_by(100);
    let some = busiest.min_by_key(|some| some[some.len() - 1].since - some[0].since)?;
    let is_healthy = |call: &&Window| !observed.degraded_minutes.contains(&(call.since / MINUTE));
    let stay = |&during: &Window| Stay { device: 0, during, ms: ms(during.length()), kind: 0 };
    let stays = Vec::from_iter(some.iter().filter(is_healthy).map(stay));
    let slowing = crowding::estimate(&[Occupancy::of(some)], &stays, true, 0.0)
        .filter(|slowing| slowing.significance >= SIGNIFICANCE)?;

    let pool = Pool::new(name.clone(), vec![server]);
    if let Some((concurrency, work)) = behind_a_queue(calls) {
        return Some((Pool { concurrency, interference: 0.0, ..pool }, work));
    }
    let (Law::Linear(interference) | Law::Threads(interference)) = slowing.law;
    let occupancy = Occupancy::of(calls);
    let progress = occupancy.progress(slowing.law);
    let work = calls.iter().map(|&call| ms(call.length()) * progress.speed(call)).collect();
    Some((
        Pool { concurrency: NO_LIMIT, interference, interference_error: slowing.error, ..pool },
        work,
    ))
}

/// The size of a pool of connections or threads that calls were seen to wait for, and each call's work.
fn behind_a_queue(calls: &[Window]) -> Option<(usize, Vec<f64>)> {
    let served = |(call, start_ns): (&Window, i64)| {
        let start_ns = start_ns.min(call.until);
        ServedCall {
            arrival_ns: call.since,
            start_ns,
            end_ns: call.until,
            on_gpu: Window { since: start_ns, ..*call },
            wait_ms: ms(start_ns - call.since),
            gpu_ms: ms(call.until - start_ns),
            ..ServedCall::default()
        }
    };
    let served = Vec::from_iter(calls.iter().zip(concurrency::infer_starts(calls)?).map(served));
    let limit = concurrency::measure([served.iter().collect()].into_iter());
    limit.is_limit_seen.then(|| (limit.batches, served.iter().map(|call| call.gpu_ms).collect()))
}
