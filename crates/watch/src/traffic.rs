//! Counts verifications and model calls as their traces complete, and watches the breach rate.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use gpublame_telemetry::text::{count, exact_millis, millis, percent};
use gpublame_telemetry::time::{SECOND, ms};
use gpublame_trace::{Name, Operation, Query, Site, SiteKey, SpanRow, Tree, Vocabulary};
use prometheus_client::metrics::histogram::Histogram;
use rustc_hash::FxHashMap;

use crate::firing::{Board, Finding, Latch};
use crate::fleet::Fleet;
use crate::silence::Silence;
use crate::trailing::Trailing;
use crate::{Kind, Subject};

/// Further models are counted together, as `other`. Further roots and replicas are not followed.
const MAX_MODELS: usize = 100;
const MAX_OPERATIONS: usize = 1000;
const MAX_SITES: usize = 10_000;
/// Arrivals are random, so traffic has stopped only once this many usual gaps have passed.
const GAPS_OF_SILENCE: f64 = 20.0;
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
    /// The running mean of its calls in verifications within the budget.
    usual_ms: Option<f64>,
}

/// A replica, and the GPU that it is on.
struct Joined {
    site: Arc<Site>,
    model: Name,
    gpu: Option<Name>,
}

pub struct Traffic {
    pub verifications: Counts,
    pub breaches: f64,
    pub models: BTreeMap<Name, Model>,
    /// For the breach rate, and for silence.
    pub latches: [Latch; 2],
    roots: BTreeSet<Operation>,
    servers: BTreeSet<Operation>,
    joined: FxHashMap<SiteKey, Joined>,
    rate: Trailing,
    stored_breaches: Trailing,
    /// For each replica, the recent breaches in which its call had grown most.
    grown: BTreeMap<Arc<Site>, usize>,
    pub silence: Silence,
}

impl Traffic {
    pub fn new(query: &Query) -> Traffic {
        let (models, latches, roots, servers, joined, rate, stored_breaches, grown, silence) =
            Default::default();
        Traffic {
            verifications: Counts::new(query),
            breaches: 0.0,
            models,
            latches,
            roots,
            servers,
            joined,
            rate,
            stored_breaches,
            grown,
            silence,
        }
    }

    /// Makes each replica be joined to its GPU anew.
    pub fn forget_joins(&mut self) {
        self.joined.clear();
    }

    pub fn add(
        &mut self,
        rows: &[SpanRow],
        vocabulary: &Vocabulary,
        query: &Query,
        fleet: &mut Fleet,
        board: &Board,
        clock: i64,
    ) {
        let tree = Tree::grow(rows, vocabulary, &query.end);
        let root = tree.root();
        let sets =
            tree.branches.iter().flat_map(|branch| [branch.row.attributes, branch.row.resource]);
        if tree.may_be_no_call(vocabulary)
            || !query.admits(sets.map(|set| &vocabulary.sets[set as usize]))
        {
            return;
        }
        let (weight, is_breach) =
            (query.weight(root.row.weight), root.duration_ns() > query.budget_ns);
        let is_verification =
            self.is_verification(&tree, vocabulary, query) && tree.finished && !root.row.odd;
        let mut grew_most: Option<(f64, Arc<Site>)> = None;
        if self.joined.len() > MAX_SITES {
            self.forget_joins();
        }
        for (at, branch) in
            tree.branches.iter().enumerate().filter(|(_, branch)| branch.is_call && !branch.row.odd)
        {
            let (row, call) = (branch.row, tree.call(at, vocabulary));
            let joined = self.joined.entry(call.site).or_insert_with(|| {
                let site = call.site.site(vocabulary);
                let model = site.model.clone().filter(|model| {
                    self.models.len() < MAX_MODELS || self.models.contains_key(model)
                });
                if let Some(top) = tree
                    .lineage(at)
                    .last()
                    .filter(|&top| top != 0 && self.servers.len() < MAX_OPERATIONS)
                    .map(|top| tree.branches[top].row)
                {
                    self.servers.insert(vocabulary.operation(top.service, top.name));
                }
                Joined {
                    gpu: fleet.roster.join(&site, row.start_ns).gpu().cloned(),
                    site: site.into(),
                    model: model.unwrap_or("other".into()),
                }
            });
            let model = self.models.entry(joined.model.clone()).or_insert_with(|| Model {
                calls: Counts::new(query),
                throttle_events: [0; 3],
                usual_ms: None,
            });
            model.calls.add(row.duration_ns, call.error, weight);
            let (from, to, _) =
                call.phases.gpu.unwrap_or((call.phases.wait_ns.unwrap_or(0), row.duration_ns, 0));
            if let Some(gpu) = joined.gpu.as_ref().and_then(|name| fleet.named_by_call(name, clock))
            {
                gpu.add_call(
                    &joined.model,
                    &joined.site,
                    (row.start_ns + from, row.start_ns + to),
                    weight,
                );
            }
            let (took, usual) = (ms(row.duration_ns), model.usual_ms);
            match usual.map(|usual| took - usual) {
                _ if !is_verification || !branch.waited => {}
                _ if !is_breach => {
                    model.usual_ms =
                        Some(usual.map_or(took, |usual| usual + (took - usual) / 100.0))
                }
                Some(excess)
                    if excess >= ms(root.duration_ns() - query.budget_ns)
                        && grew_most.as_ref().is_none_or(|most| excess > most.0) =>
                {
                    grew_most = Some((excess, joined.site.clone()));
                }
                _ => {}
            }
        }
        if is_verification {
            let length_ns = board.rules.of(Kind::BreachRate).duration_ns;
            self.verifications.add(root.duration_ns(), root.row.error, weight);
            self.breaches += if is_breach { weight } else { 0.0 };
            self.rate.add(clock, f64::from(is_breach), weight, length_ns);
            self.stored_breaches.add(clock, f64::from(is_breach), 1.0, length_ns);
            if let Some((_, site)) = grew_most.filter(|_| self.grown.len() < MAX_SITES) {
                *self.grown.entry(site).or_default() += 1;
            }
        }
    }

    /// As in a query, but from what has been seen so far.
    fn is_verification(&mut self, tree: &Tree, vocabulary: &Vocabulary, query: &Query) -> bool {
        let root = tree.root();
        let operation = vocabulary.operation(root.row.service, root.row.name);
        if !query.roots.is_empty() {
            return query.roots.iter().any(|name| **name == *operation.name);
        }
        if root.row.parent.is_some()
            || tree.is_servers_own(vocabulary)
            || self.servers.contains(&operation)
        {
            return false;
        }
        if root.holds_call && self.roots.len() < MAX_OPERATIONS {
            self.roots.insert(operation.clone());
        }
        self.roots.contains(&operation)
    }

    pub fn tick(&mut self, board: &mut Board, query: &Query, clock: i64) {
        let (rule, [rate_latch, silence_latch]) =
            (board.rules.of(Kind::BreachRate), &mut self.latches);
        [&mut self.rate, &mut self.stored_breaches]
            .into_iter()
            .for_each(|trailing| trailing.forget(clock - rule.duration_ns));
        let (share, breaches) = (self.rate.mean().unwrap_or(0.0), self.stored_breaches.sum());
        // Once it fires, it goes on until the rate is clearly lower.
        let threshold = rule.threshold * if rate_latch.is_firing() { 0.8 } else { 1.0 };
        let began = self.rate.first_positive().filter(|_| {
            100.0 * share > threshold && breaches >= f64::from(board.rules.least_breaches())
        });
        rate_latch.set(board, Kind::BreachRate, clock, began, || {
            let mut by_model: BTreeMap<&Option<Name>, usize> = BTreeMap::new();
            self.grown
                .iter()
                .for_each(|(site, breaches)| *by_model.entry(&site.model).or_default() += breaches);
            let model = by_model
                .into_iter()
                .max_by_key(|pair| pair.1)
                .filter(|pair| 2.0 * pair.1 as f64 > breaches)
                .and_then(|pair| pair.0.as_deref());
            let site = self
                .grown
                .iter()
                .find(|(site, own)| site.model.as_deref() == model && 2.0 * **own as f64 > breaches)
                .map(|(site, _)| site);
            let lead = model
                .map(|model| format!(" In most of them, the calls of {model} had grown most."))
                .unwrap_or_default();
            let of_site = |part: fn(&Site) -> &Option<Name>| {
                site.and_then(|site| part(site).as_deref().map(String::from))
            };
            let (all, budget) =
                (count(self.stored_breaches.weight() as u64), exact_millis(ms(query.budget_ns)));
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
            self.grown.clear();
        }
        let who = || {
            (
                "the traced services".into(),
                Subject { source: Some("traces".into()), ..Subject::default() },
            )
        };
        self.silence.judge(board, silence_latch, clock, GAPS_OF_SILENCE, who);
    }
}
