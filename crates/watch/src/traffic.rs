//! Counts verifications and model calls as their traces complete, and watches the rates of breaches and failures.

use std::collections::BTreeMap;

use gpublame_telemetry::text::{count, exact_millis, millis, percent};
use gpublame_telemetry::time::{SECOND, ms};
use gpublame_trace::{Interner, Name, Query, ReplicaId, ReplicaKey, Tree};
use prometheus_client::metrics::histogram::Histogram;
use rustc_hash::FxHashMap;

use crate::firing::{AlertState, Alerter, Finding};
use crate::fleet::Fleet;
use crate::pending::{Completion, TraceSink};
use crate::rate::Rate;
use crate::root_chooser::RootChooser;
use crate::staleness::Staleness;
use crate::{Alert, Subject};

/// Models past the limit are counted together, as `other`. Replicas past theirs are not followed.
const MAX_MODELS: usize = 100;
const MAX_REPLICAS: usize = 10_000;
/// Arrivals are random, so traffic has stopped only once this many usual gaps have passed.
const STALE_AFTER_GAPS: f64 = 20.0;
const BUCKETS_S: [f64; 18] = [
    0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 12.0, 30.0,
    60.0,
];

/// Counts are weighted by sampling, and histograms are of the traces that came.
pub struct Counts {
    pub all: f64,
    pub failed: f64,
    pub durations: Histogram,
}

impl Counts {
    fn new(query: &Query) -> Counts {
        let mut edges: Vec<f64> =
            BUCKETS_S.into_iter().chain([query.budget_ns as f64 / SECOND as f64]).collect();
        edges.sort_by(f64::total_cmp);
        edges.dedup();
        Counts { all: 0.0, failed: 0.0, durations: Histogram::new(edges) }
    }

    fn add(&mut self, duration_ns: i64, failed: bool, weight: f64) {
        self.all += weight;
        self.failed += if failed { weight } else { 0.0 };
        self.durations.observe(duration_ns as f64 / SECOND as f64);
    }
}

pub struct Model {
    pub calls: Counts,
    pub throttle_events: [u64; 3],
}

/// A replica, and the GPU that it is on.
struct Joined {
    site: ReplicaId,
    model: Name,
    gpu: Option<Name>,
}

pub struct Traffic {
    pub verifications: Counts,
    pub breaches: f64,
    pub models: BTreeMap<Name, Model>,
    /// The states of `breach_rate`, `failure_rate` and `telemetry_gone` for traces, in that order.
    pub states: [AlertState; 3],
    /// When the newest breach began, and the newest failure.
    pub newest_bad_ns: [Option<i64>; 2],
    pub root_chooser: RootChooser,
    /// When the first trace was released that was no verification.
    pub passed_over_since: Option<i64>,
    has_unsampled_callers: bool,
    joined: FxHashMap<ReplicaKey, Joined>,
    breach_rate: Rate,
    failure_rate: Rate,
    /// For each replica, the recent breaches that a query has blamed on it. Only a replay knows any.
    blamed: BTreeMap<ReplicaId, usize>,
    pub staleness: Staleness,
}

/// The sink that counts released traces, with everything that it borrows for that.
pub struct Counter<'a> {
    pub traffic: &'a mut Traffic,
    pub query: &'a Query,
    pub fleet: &'a mut Fleet,
    pub alerter: &'a Alerter,
    pub clock: i64,
}

impl TraceSink for Counter<'_> {
    fn expects_calls(&self) -> bool {
        self.traffic.root_chooser.has_calls()
    }

    fn preview(&mut self, tree: &Tree, interner: &Interner) {
        if tree.root().holds_call || tree.answered_early {
            self.traffic.root_chooser.learn(tree, interner);
        }
    }

    fn take(&mut self, tree: &Tree, interner: &Interner, completion: Completion) {
        let Counter { traffic, query, fleet, alerter, clock } = self;
        let root = tree.root();
        let sets = tree.branches.iter().flat_map(|node| [node.row.attributes, node.row.resource]);
        if tree.may_be_no_call(interner)
            || !query.admits(sets.map(|set| &interner.sets[set as usize]))
        {
            return;
        }
        traffic.root_chooser.learn(tree, interner);
        let (weight, is_chosen) = (
            query.weight(root.row.weight),
            traffic.root_chooser.is_verification(tree, interner) && !root.row.odd,
        );
        // The alert counts an overdue verification at once. The counters wait, so that they agree with a query.
        let Completion::Done { lacks_a_part, was_overdue } = completion else {
            if is_chosen {
                traffic.add_to_rates(alerter, *clock, [true, false], 1, weight);
                traffic.note_bad([true, false], root.row.start_ns.min(*clock));
            }
            return;
        };
        let is_whole =
            !lacks_a_part || (weight == 1.0 && query.is_decided(root.duration_ns(), tree.failed));
        let is_verification = is_chosen && tree.finished && is_whole;
        traffic.add_calls(tree, interner, query, fleet, *clock);
        if !is_verification {
            traffic.passed_over_since.get_or_insert(*clock);
            return;
        }
        let is_breach = query.is_breach(root.duration_ns());
        traffic.verifications.add(root.duration_ns(), tree.failed, weight);
        traffic.breaches += if is_breach { weight } else { 0.0 };
        if !was_overdue {
            traffic.add_to_rates(alerter, *clock, [is_breach, tree.failed], 1, weight);
        }
        traffic.note_bad([is_breach, tree.failed], root.row.start_ns.min(*clock));
    }
}

impl Traffic {
    pub fn new(query: &Query) -> Traffic {
        Traffic {
            verifications: Counts::new(query),
            breaches: 0.0,
            models: BTreeMap::new(),
            states: Default::default(),
            newest_bad_ns: [None; 2],
            root_chooser: RootChooser::new(query),
            passed_over_since: None,
            has_unsampled_callers: false,
            joined: FxHashMap::default(),
            breach_rate: Rate::default(),
            failure_rate: Rate::default(),
            blamed: BTreeMap::new(),
            staleness: Staleness::default(),
        }
    }

    /// Counts verifications that all ended in the same way.
    pub fn add_to_rates(
        &mut self,
        alerter: &Alerter,
        clock: i64,
        [late, failed]: [bool; 2],
        count: u32,
        weight: f64,
    ) {
        self.breach_rate.add(alerter.rules.of(Alert::BreachRate), clock, late, count, weight);
        self.failure_rate.add(alerter.rules.of(Alert::FailureRate), clock, failed, count, weight);
    }

    fn note_bad(&mut self, late_and_failed: [bool; 2], start_ns: i64) {
        for (newest_ns, is_bad) in self.newest_bad_ns.iter_mut().zip(late_and_failed) {
            *newest_ns = is_bad.then_some(start_ns).max(*newest_ns);
        }
    }

    /// Notes the replica that a query has blamed a breach on.
    pub fn blame(&mut self, site: ReplicaId) {
        if self.blamed.len() < MAX_REPLICAS {
            *self.blamed.entry(site).or_default() += 1;
        }
    }

    /// Clears the cached joins, so that each replica is joined to its GPU again.
    pub fn forget_joins(&mut self) {
        self.joined.clear();
    }

    /// Counts a trace's calls.
    fn add_calls(
        &mut self,
        tree: &Tree,
        interner: &Interner,
        query: &Query,
        fleet: &mut Fleet,
        clock: i64,
    ) {
        let root = tree.root();
        let weight = query.weight(root.row.weight);
        let lacks_its_caller = root.row.parent.is_some() && tree.is_servers_own(interner);
        if self.joined.len() > MAX_REPLICAS {
            self.forget_joins();
        }
        for (at, node) in
            tree.branches.iter().enumerate().filter(|(_, node)| node.is_call && !node.row.odd)
        {
            let (row, call) = (node.row, tree.call(at, interner));
            let joined = self.joined.entry(call.site).or_insert_with(|| {
                let site = call.site.site(interner);
                let model = site.model.clone().filter(|model| {
                    self.models.len() < MAX_MODELS || self.models.contains_key(model)
                });
                Joined {
                    gpu: fleet.inventory.join(&site, row.start_ns).gpu().cloned(),
                    site,
                    model: model.unwrap_or("other".into()),
                }
            });
            // A server that ignores sampling sends each call, with or without its caller.
            self.has_unsampled_callers |= lacks_its_caller && interner.ignores_sampling(row);
            let is_unsampled = self.has_unsampled_callers && interner.ignores_sampling(row);
            let weight = if is_unsampled { 1.0 } else { weight };
            let model = self
                .models
                .entry(joined.model.clone())
                .or_insert_with(|| Model { calls: Counts::new(query), throttle_events: [0; 3] });
            model.calls.add(row.duration_ns, call.error, weight);
            let (from, to, _) =
                call.phases.gpu.unwrap_or((call.phases.wait_ns.unwrap_or(0), row.duration_ns, 0));
            if let Some(gpu) = joined.gpu.as_ref().and_then(|name| fleet.named_by_call(name, clock))
            {
                // A call from the future would make every other model seem to have left the GPU.
                let start_ns = row.start_ns.min(clock);
                let on_gpu = (start_ns + from, start_ns + to);
                gpu.add_call(&joined.model, &joined.site, on_gpu, weight);
            }
        }
    }

    pub fn tick(&mut self, alerter: &mut Alerter, query: &Query, clock: i64) {
        let [rate_state, failure_state, stale_state] = &mut self.states;
        let (rule, failures) = (alerter.rules.of(Alert::FailureRate), &mut self.failure_rate);
        let began = failures.too_high_since(alerter, rule, failure_state, clock);
        failure_state.set(alerter, Alert::FailureRate, clock, began, || {
            let [failed, all] =
                [failures.stored.sum(), failures.stored.weight()].map(|n| count(n as u64));
            let summary = format!(
                "{failed} of {all} verifications ({}) failed within {}.",
                percent(failures.share()),
                millis(ms(rule.duration_ns))
            );
            Finding { value: 100.0 * failures.share(), summary, ..Finding::default() }
        });

        let rule = alerter.rules.of(Alert::BreachRate);
        let began = self.breach_rate.too_high_since(alerter, rule, rate_state, clock);
        let (share, breaches) = (self.breach_rate.share(), self.breach_rate.stored.sum());
        rate_state.set(alerter, Alert::BreachRate, clock, began, || {
            let mut by_model: BTreeMap<&Option<Name>, usize> = BTreeMap::new();
            self.blamed
                .iter()
                .for_each(|(site, breaches)| *by_model.entry(&site.model).or_default() += breaches);
            let model = by_model
                .into_iter()
                .max_by_key(|pair| pair.1)
                .filter(|pair| 2.0 * pair.1 as f64 > breaches)
                .and_then(|pair| pair.0.as_deref());
            let site = self
                .blamed
                .iter()
                .find(|(site, own)| site.model.as_deref() == model && 2.0 * **own as f64 > breaches)
                .map(|(site, _)| site);
            let lead = model
                .map(|model| format!(" Most of them are blamed on {model}."))
                .unwrap_or_default();
            let of_site = |part: fn(&ReplicaId) -> &Option<Name>| {
                site.and_then(|site| part(site).as_deref().map(String::from))
            };
            let (all, budget) =
                (count(self.breach_rate.stored.weight() as u64), exact_millis(ms(query.budget_ns)));
            Finding {
                subject: Subject {
                    model: model.map(String::from),
                    pod: of_site(|site| &site.pod),
                    node: of_site(|site| &site.host),
                    ..Subject::default()
                },
                value: 100.0 * share,
                summary: format!(
                    "{} of {all} verifications ({}) missed {budget} within {}.{lead}",
                    count(breaches as u64),
                    percent(share),
                    millis(ms(rule.duration_ns))
                ),
                ..Finding::default()
            }
        });
        if breaches == 0.0 {
            self.blamed.clear();
        }
        for (newest_ns, rate) in
            self.newest_bad_ns.iter_mut().zip([&self.breach_rate, &self.failure_rate])
        {
            newest_ns.take_if(|_| rate.stored.sum() == 0.0);
        }
        let subject = || Subject { source: Some("traces".into()), ..Subject::default() };
        let who = || ("the traced services".into(), subject());
        self.staleness.judge(alerter, stale_state, clock, STALE_AFTER_GAPS, who);
    }
}
