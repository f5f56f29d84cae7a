//! The alerts on one objective's verifications.
//!
//! Production is judged as a whole. Environments that plainly are not production are judged apart, and page nobody.

use std::collections::BTreeMap;

use gpublame_telemetry::text::{count, exact_millis, millis, percent};
use gpublame_telemetry::time::ms;
use gpublame_trace::{Name, Origin, Query, ReplicaId};

use crate::burn::{Burn, SHORT_WINDOWS};
use crate::firing::{AlertState, Alerter, Finding};
use crate::rate::Rate;
use crate::sliding_window::SlidingWindow;
use crate::{Alert, Rules, Subject};

/// The most replicas and sites whose recent breaches are followed.
const MAX_REPLICAS: usize = 10_000;
const MAX_SITES: usize = 100;

/// Some verifications that all ended in the same way.
#[derive(Clone, Copy)]
pub struct Outcome {
    pub late: bool,
    pub failed: bool,
    pub count: u32,
    pub weight: f64,
}

impl Outcome {
    pub fn of_one(late: bool, failed: bool, weight: f64) -> Outcome {
        Outcome { late, failed, count: 1, weight }
    }
}

/// Counters since the start, weighted by sampling.
#[derive(Default, Clone, Copy)]
pub struct Totals {
    pub verifications: f64,
    pub breaches: f64,
    pub failed: f64,
    /// Those that failed within the budget.
    pub failures: f64,
}

/// The rates of production, or of all other environments.
#[derive(Default)]
pub struct Rates {
    pub totals: Totals,
    /// The states of `breach_rate`, `failure_rate` and `burn_rate`, in that order.
    pub states: [AlertState; 3],
    /// When the newest breach began, and the newest failure.
    pub newest_bad_ns: [Option<i64>; 2],
    breach_rate: Rate,
    failure_rate: Rate,
    burn: Burn,
    /// Each site's recent breaches and failures.
    by_site: BTreeMap<Name, SlidingWindow>,
    /// For each replica, the recent breaches that a query has blamed on it. Only a replay knows any.
    blamed: BTreeMap<ReplicaId, usize>,
}

pub struct Objective {
    pub query: Query,
    /// Those of production, and those of the other environments.
    pub rates: [Rates; 2],
}

impl Objective {
    pub fn new(query: &Query) -> Objective {
        Objective { query: query.clone(), rates: Default::default() }
    }

    pub fn of(&mut self, origin: &Origin) -> &mut Rates {
        &mut self.rates[usize::from(origin.non_production)]
    }

    /// Only the main objective has `breach_rate` and `failure_rate`, so that one outage does not fire each once for each objective.
    pub fn tick(&mut self, alerter: &mut Alerter, is_main: bool, clock: i64) {
        for (rates, non_production) in self.rates.iter_mut().zip([false, true]) {
            rates.by_site.retain(|_, recent| {
                recent.forget(clock - site_memory_ns(&alerter.rules));
                recent.sum() > 0.0
            });
            let subject =
                || Subject { slo: self.query.slo.clone(), non_production, ..Subject::default() };
            if is_main {
                rates.judge_rates(alerter, &self.query, subject, clock);
            }
            rates.judge_burn(alerter, &self.query, subject, clock);
        }
    }
}

/// An alert names the site of most breaches and failures within this time.
fn site_memory_ns(rules: &Rules) -> i64 {
    let short_ns = rules.of(Alert::BurnRate).duration_ns / SHORT_WINDOWS;
    short_ns.max(rules.of(Alert::BreachRate).duration_ns)
}

/// The site with most of the recent breaches and failures, if one has most.
fn main_site(by_site: &BTreeMap<Name, SlidingWindow>) -> Option<String> {
    let all: f64 = by_site.values().map(SlidingWindow::sum).sum();
    let (site, _) = by_site.iter().find(|(_, recent)| 2.0 * recent.sum() > all)?;
    (!site.is_empty()).then(|| site.to_string())
}

impl Rates {
    /// Adds to the counters of `/metrics`.
    pub fn count(&mut self, Outcome { late, failed, weight, .. }: Outcome) {
        self.totals.verifications += weight;
        self.totals.breaches += weight * f64::from(late);
        self.totals.failed += weight * f64::from(failed);
        self.totals.failures += weight * f64::from(failed && !late);
    }

    /// Adds to the rates that the alerts judge.
    pub fn add(&mut self, rules: &Rules, clock: i64, site: &Name, outcome: Outcome) {
        let Outcome { late, failed, count, weight } = outcome;
        if count == 0 {
            return;
        }
        self.breach_rate.add(rules.of(Alert::BreachRate), clock, late, count, weight);
        self.failure_rate.add(rules.of(Alert::FailureRate), clock, failed, count, weight);
        self.burn.add(rules.of(Alert::BurnRate), clock, late || failed, count, weight);
        if (late || failed) && (self.by_site.len() < MAX_SITES || self.by_site.contains_key(site)) {
            let recent = self.by_site.entry(site.clone()).or_default();
            recent.add(clock, 1.0, weight, site_memory_ns(rules));
        }
    }

    pub fn note_bad(&mut self, outcome: Outcome, start_ns: i64) {
        for (newest_ns, is_bad) in self.newest_bad_ns.iter_mut().zip([outcome.late, outcome.failed])
        {
            *newest_ns = is_bad.then_some(start_ns).max(*newest_ns);
        }
    }

    /// Notes the replica that a query has blamed a breach on.
    pub fn blame(&mut self, replica: ReplicaId) {
        if self.blamed.len() < MAX_REPLICAS {
            *self.blamed.entry(replica).or_default() += 1;
        }
    }

    fn judge_burn(
        &mut self,
        alerter: &mut Alerter,
        query: &Query,
        subject: impl Fn() -> Subject,
        clock: i64,
    ) {
        let rule = alerter.rules.of(Alert::BurnRate);
        let [.., state] = &mut self.states;
        let is_firing = state.is_firing() || alerter.has_restored(Alert::BurnRate, &subject);
        let began = self.burn.too_fast_since(rule, query, is_firing, clock);
        state.set(alerter, Alert::BurnRate, clock, began, || {
            let (value, summary) = self.burn.describe(rule, query);
            let subject = Subject { site: main_site(&self.by_site), ..subject() };
            Finding { subject, value, summary, ..Finding::default() }
        });
    }

    fn judge_rates(
        &mut self,
        alerter: &mut Alerter,
        query: &Query,
        subject: impl Fn() -> Subject,
        clock: i64,
    ) {
        let [breach_state, failure_state, _] = &mut self.states;
        let finding = |rate: &Rate, what: &str, duration_ns: i64| Finding {
            subject: Subject { site: main_site(&self.by_site), ..subject() },
            value: 100.0 * rate.share(),
            summary: format!(
                "{} of {} verifications ({}) {what} within {}.",
                count(rate.stored.sum() as u64),
                count(rate.stored.weight() as u64),
                percent(rate.share()),
                millis(ms(duration_ns))
            ),
            ..Finding::default()
        };
        let rule = alerter.rules.of(Alert::FailureRate);
        let began = self.failure_rate.too_high_since(alerter, rule, failure_state, clock);
        failure_state.set(alerter, Alert::FailureRate, clock, began, || {
            finding(&self.failure_rate, "failed", rule.duration_ns)
        });

        let rule = alerter.rules.of(Alert::BreachRate);
        let began = self.breach_rate.too_high_since(alerter, rule, breach_state, clock);
        let breaches = self.breach_rate.stored.sum();
        breach_state.set(alerter, Alert::BreachRate, clock, began, || {
            let what = format!("missed {}", exact_millis(ms(query.budget_ns)));
            with_culprit(
                finding(&self.breach_rate, &what, rule.duration_ns),
                &self.blamed,
                breaches,
            )
        });
        if breaches == 0.0 {
            self.blamed.clear();
        }
        for (newest_ns, rate) in
            self.newest_bad_ns.iter_mut().zip([&self.breach_rate, &self.failure_rate])
        {
            newest_ns.take_if(|_| rate.stored.sum() == 0.0);
        }
    }
}

/// Names the model, and the replica, that most of some breaches are blamed on.
fn with_culprit(
    mut finding: Finding,
    blamed: &BTreeMap<ReplicaId, usize>,
    breaches: f64,
) -> Finding {
    let is_most = |own: usize| 2.0 * own as f64 > breaches;
    let mut by_model: BTreeMap<&Option<Name>, usize> = BTreeMap::new();
    blamed.iter().for_each(|(replica, own)| *by_model.entry(&replica.model).or_default() += own);
    let most = by_model.into_iter().max_by_key(|(_, own)| *own).filter(|(_, own)| is_most(*own));
    let Some((Some(model), _)) = most else { return finding };
    finding.summary += &format!(" Most of them are blamed on {model}.");
    finding.subject.model = Some(model.to_string());
    let replica =
        blamed.iter().find(|(it, own)| it.model.as_ref() == Some(model) && is_most(**own));
    if let Some((replica, _)) = replica {
        finding.subject.pod = replica.pod.as_deref().map(String::from);
        finding.subject.node = replica.host.as_deref().map(String::from);
    }
    finding
}
