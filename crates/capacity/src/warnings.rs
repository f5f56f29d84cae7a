//! What limits a plan.

use std::collections::BTreeSet;

use gpublame_telemetry::text::{counted, list};
use gpublame_telemetry::time::Time;

use crate::{Basis, Plan, Serving, times};

/// With fewer verifications than this, a plan rests on little.
pub const ENOUGH_VERIFICATIONS: usize = 500;
/// A replica's load swings by about this much within a peak, so a plan that goes no further has seen it.
pub const SEEN: f64 = 1.2;

fn naming(
    names: impl Iterator<Item = String>,
    sentence: impl Fn(String) -> String,
) -> Option<String> {
    let names = Vec::from_iter(BTreeSet::from_iter(names));
    (!names.is_empty()).then(|| sentence(list(&names)))
}

pub fn of(basis: &Basis, plan: &Plan) -> Vec<String> {
    let (observed, question, back_test) = (basis.observed, basis.question, &plan.back_test);
    let verifications = observed.verifications().count();
    let changed = back_test.models.iter().filter(|model| model.replicas[0] != model.replicas[1]);
    let changed =
        changed.map(|it| format!("{} had {} to {}", it.model, it.replicas[0], it.replicas[1]));
    let absent =
        basis.facts.models.keys().filter(|name| plan.models.iter().all(|it| it.model != **name));
    let cards = basis.cluster.cards().into_keys().filter(|_| !basis.query.prices.cards.is_empty());
    let cards = cards.map(|card| card.as_deref().unwrap_or("cards of unknown kind").to_owned());
    let unlimited = |serving| {
        let models =
            plan.models.iter().filter(move |it| it.serving == serving && !it.concurrency_known);
        models.map(|model| model.model.clone())
    };
    let had_incidents = !observed.degraded_minutes.is_empty()
        || !observed.surges.is_empty()
        || basis
            .cluster
            .pools
            .iter()
            .flat_map(|pool| &pool.servers)
            .any(|it| !it.incidents.is_empty());
    let (since, until) = (Time(observed.window.since), Time(observed.window.until));
    [
        (!back_test.holds).then(|| back_test.sentence()),
        (plan.reach > SEEN).then(|| format!(
            "This reaches past what was seen: a replica gets {} the calls that it had at the window's peak. \
             A limit that only such a load meets is not in the plan.",
            times(plan.reach)
        )),
        naming(unlimited(Serving::RunningBatch), |models| format!(
            "No call to {models} was seen to wait, so its running batch is taken to have room for all. \
             If it has a limit, give --concurrency."
        )),
        naming(unlimited(Serving::SideBySide), |models| format!(
            "Calls to {models} never slowed one another, so its limit is unknown. An order gives a replica \
             of it no more calls than it had."
        )),
        (verifications < ENOUGH_VERIFICATIONS)
            .then(|| format!("The plan rests on only {}.", counted(verifications, "verification"))),
        naming(changed, |changes| format!(
            "Replicas came and went: {changes}. The back-test follows that, and the plan has a fixed number."
        )),
        naming(absent.cloned(), |models| format!("[fleet] names {models}, which this window has no call to.")),
        naming(cards.filter(|card| basis.query.prices.of(card).is_none()), |cards| {
            format!("There is no cost, because [prices] has none for {cards}.")
        }),
        (had_incidents && !question.with_incidents).then(|| match basis.traffic.is_mostly_struck {
            true => "Incidents fill most of the window, so their slow work is in the plan. Choose a calmer time with --since and --until.".into(),
            false => "The window's incidents are left out of the service times and of the peak; --with-incidents keeps them.".into(),
        }),
        ((!basis.query.conditions.is_empty() || basis.query.slo.is_some()) && verifications < observed.traces.len()).then(|| {
            "The GPUs serve other traffic too. The plan is for all that they serve, and its latencies are those of this query's verifications.".into()
        }),
        basis.is_calibrated.then(|| {
            "The traces do not show which calls met on a replica, so their work is fitted to the replay. \
             The replay is then no test of it."
                .into()
        }),
        (!observed.other_hours.is_empty()).then(|| format!(
            "Times and bursts are those of the busiest hours since the last lasting change, {since:.0} to {until:.0}. The other hours count by their totals."
        )),
    ]
    .into_iter()
    .flatten()
    .collect()
}
