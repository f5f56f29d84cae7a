//! Counts verifications and model calls as their traces complete, and passes each verification to its objectives.

use std::collections::BTreeMap;

use gpublame_telemetry::time::SECOND;
use gpublame_trace::{Interner, Name, Origin, Query, ReplicaId, ReplicaKey, Tree};
use prometheus_client::metrics::histogram::Histogram;
use rustc_hash::FxHashMap;

use crate::Subject;
use crate::firing::{AlertState, Alerter};
use crate::fleet::Fleet;
use crate::objective::{Objective, Outcome};
use crate::pending::{Completion, TraceSink};
use crate::root_chooser::RootChooser;
use crate::staleness::Staleness;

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
    pub main: Objective,
    /// The named objectives beside it, each with its own choice of roots if it names any.
    pub others: Vec<(Objective, Option<RootChooser>)>,
    /// The state of `telemetry_gone` for traces.
    pub silence: AlertState,
    pub root_chooser: RootChooser,
    /// When the first trace was released that was no verification.
    pub passed_over_since: Option<i64>,
    has_unsampled_callers: bool,
    joined: FxHashMap<ReplicaKey, Joined>,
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
        let sets = sets.map(|set| &interner.sets[set as usize]);
        if tree.may_be_no_call(interner) || !query.admits(sets.clone()) {
            return;
        }
        traffic.root_chooser.learn(tree, interner);
        let (weight, is_chosen) = (
            query.weight(root.row.weight),
            traffic.root_chooser.is_verification(tree, interner) && !root.row.odd,
        );
        let origin = Origin::of(&interner.sets[root.row.resource as usize], query);
        let start_ns = root.row.start_ns.min(*clock);
        // The alert counts an overdue verification at once. The counters wait, so that they agree with a query.
        let Completion::Done { lacks_a_part, was_overdue } = completion else {
            if is_chosen {
                let rates = traffic.main.of(&origin);
                let overdue = Outcome::of_one(true, false, weight);
                rates.add(&alerter.rules, *clock, &origin.site, overdue);
                rates.note_bad(overdue, start_ns);
            }
            return;
        };
        // None if the verification is not known to have ended in any way.
        let outcome = |query: &Query| {
            let is_whole = !lacks_a_part
                || (weight == 1.0 && query.is_decided(root.duration_ns(), tree.failed));
            let outcome = Outcome::of_one(query.is_breach(root.duration_ns()), tree.failed, weight);
            (tree.finished && is_whole).then_some(outcome)
        };
        for (objective, roots) in &mut traffic.others {
            let has_its_root = roots.as_mut().map_or(is_chosen, |roots| {
                roots.learn(tree, interner);
                roots.is_verification(tree, interner) && !root.row.odd
            });
            if !has_its_root || !objective.query.admits(sets.clone()) {
                continue;
            }
            let abandoned = was_overdue.then_some(Outcome::of_one(true, false, weight));
            if let Some(outcome) = outcome(&objective.query).or(abandoned) {
                let origin =
                    Origin::of(&interner.sets[root.row.resource as usize], &objective.query);
                let rates = objective.of(&origin);
                rates.count(outcome);
                rates.add(&alerter.rules, *clock, &origin.site, outcome);
            }
        }
        traffic.add_calls(tree, interner, query, fleet, *clock);
        let Some(outcome) = outcome(query).filter(|_| is_chosen) else {
            traffic.passed_over_since.get_or_insert(*clock);
            return;
        };
        traffic.verifications.add(root.duration_ns(), tree.failed, weight);
        traffic.breaches += if outcome.late { weight } else { 0.0 };
        let rates = traffic.main.of(&origin);
        rates.count(outcome);
        if !was_overdue {
            rates.add(&alerter.rules, *clock, &origin.site, outcome);
        }
        rates.note_bad(outcome, start_ns);
    }
}

impl Traffic {
    pub fn new(query: &Query) -> Traffic {
        Traffic {
            verifications: Counts::new(query),
            breaches: 0.0,
            models: BTreeMap::new(),
            main: Objective::new(query),
            others: vec![],
            silence: AlertState::default(),
            root_chooser: RootChooser::new(query),
            passed_over_since: None,
            has_unsampled_callers: false,
            joined: FxHashMap::default(),
            staleness: Staleness::default(),
        }
    }

    /// The main objective, and then the named ones.
    pub fn objectives(&self) -> impl Iterator<Item = &Objective> {
        [&self.main].into_iter().chain(self.others.iter().map(|(objective, _)| objective))
    }

    /// The states of all alerts on the traffic.
    pub fn states(&self) -> impl Iterator<Item = &AlertState> {
        let rates = self.objectives().flat_map(|objective| &objective.rates);
        rates.flat_map(|rates| &rates.states).chain([&self.silence])
    }

    pub fn states_mut(&mut self) -> impl Iterator<Item = &mut AlertState> {
        let others = self.others.iter_mut().map(|(objective, _)| objective);
        let rates = [&mut self.main].into_iter().chain(others).flat_map(|own| &mut own.rates);
        rates.flat_map(|rates| &mut rates.states).chain([&mut self.silence])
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

    pub fn tick(&mut self, alerter: &mut Alerter, clock: i64) {
        self.main.tick(alerter, true, clock);
        self.others.iter_mut().for_each(|(objective, _)| objective.tick(alerter, false, clock));
        let subject = || Subject { source: Some("traces".into()), ..Subject::default() };
        let who = || ("the traced services".into(), subject());
        self.staleness.judge(alerter, &mut self.silence, clock, STALE_AFTER_GAPS, who);
    }
}
