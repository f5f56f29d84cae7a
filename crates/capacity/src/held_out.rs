//! Predicts the busiest stretch from a quiet one alone. Unlike a replay, that can show what was learnt wrongly.

use gpublame_telemetry::stats::rounded;
use gpublame_telemetry::time::{Time, Window};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus as Random;

use crate::back_test::Replay;
use crate::traffic::PEAK_NS;
use crate::{Basis, HeldOut, Observed};
use gpublame_pool::engine::{self, Rules};

/// The busy stretch has at least this many times the quiet one's traffic.
pub const MIN_CONTRAST: f64 = 1.3;
/// Each has at least so many verifications, and of the quiet one at most so many are learnt from.
pub const VERIFICATIONS: (usize, usize) = (200, 8000);
/// The busy stretch is played over until about so many have arrived, and at least so many times.
const ARRIVALS: f64 = 20_000.0;
const LEAST_ROUNDS: f64 = 3.0;
/// A stretch in which more than this share of the traces met an incident says nothing about load.
const MOST_STRUCK: f64 = 0.1;

/// The first part of a stretch, if it has enough verifications.
fn part(observed: &Observed, stretch: Window) -> Option<Observed> {
    let own = observed.verifications().filter(|trace| stretch.contains(trace.start_ns));
    let (before, last) = own.take(VERIFICATIONS.1).enumerate().last()?;
    observed
        .within(Window { until: last.start_ns + 1, ..stretch })
        .filter(|_| before >= VERIFICATIONS.0)
}

/// `elsewhere` is a quiet stretch from outside the hours that were read call by call.
pub fn test(basis: &Basis, elsewhere: Option<&Observed>) -> Option<HeldOut> {
    let (observed, whole) = (basis.observed, basis.observed.window);
    let busy = basis.traffic.busiest(PEAK_NS.min(whole.length() / 3), whole);
    let (replay, traffic) = (Replay::within(basis, busy), basis.traffic.within(busy));
    let struck = replay
        .traces()
        .filter(|&(at, trace)| observed.met_incident(trace, &basis.templates[at]))
        .count();
    let count = replay.verifications().len();
    let is_steady = |pool| matches!(replay.replicas(pool), [fewest, most] if fewest == most);
    if count < VERIFICATIONS.0
        || struck as f64 > MOST_STRUCK * count as f64
        || !basis.cluster.models().iter().all(is_steady)
    {
        return None;
    }
    let sides = [Window { until: busy.since, ..whole }, Window { since: busy.until, ..whole }];
    let stretches =
        sides.map(|side| basis.traffic.longest_below(traffic.rate() / MIN_CONTRAST, side));
    let own = stretches.into_iter().flatten().max_by_key(|stretch| stretch.length());
    let quiet = own
        .and_then(|stretch| part(observed, stretch))
        .or_else(|| part(elsewhere?, Window::ALL))?;

    let learnt = Basis::leaning(
        &quiet,
        basis.query,
        basis.question,
        basis.facts,
        gpublame_pool::learn::Lean::Likeliest,
    )
    .ok()?;
    let (mut cluster, then) = (learnt.present(), basis.cluster.at(busy.since));
    let load = traffic.rate() / learnt.traffic.rate();
    if load < MIN_CONTRAST
        || !cluster.models().iter().map(|it| &it.model).eq(then.models().iter().map(|it| &it.model))
    {
        return None;
    }
    for deployment in cluster.deployments() {
        cluster.resize(&deployment, then.pods(&deployment), None);
    }
    cluster.pools.iter_mut().zip(then.models()).for_each(|(pool, seen)| pool.batch_like(seen));
    let rounds = (ARRIVALS / traffic.arrivals()).round().max(LEAST_ROUNDS);
    let mut random = Random::seed_from_u64(0);
    let count = (rounds * traffic.arrivals()).ceil() as usize;
    let arrivals = traffic.with_work_of(&learnt.traffic)?.draw(1.0, count, &mut random);
    let simulation = learnt.simulation();
    let longest_wait_ms = 100.0 * simulation.longest_wait_ms();
    let rules = Rules { with_calls: true, longest_wait_ms, ..simulation.rules(&cluster) };
    let test =
        replay.compare(&cluster, engine::run(&rules, &arrivals, &mut random), rounds as usize);
    Some(HeldOut {
        holds: test.holds,
        quiet: [quiet.window.since, quiet.window.until].map(Time),
        busy: [test.since, test.until],
        load: rounded(load),
        observed: test.observed,
        predicted: test.replayed,
        models: test.models,
    })
}
