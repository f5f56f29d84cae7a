//! Queues in front of a service that runs no model: in its broker, its socket, or its pool of threads.
//!
//! A request waited for a worker if the service had as many requests in hand as it ever has, and this
//! one began as another ended. The wait is then put down to whatever kept those workers.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use gpublame_telemetry::text::{counted, millis};
use gpublame_telemetry::time::{MILLISECOND, Window, ms};

use super::excess::{Excess, Excesses};
use super::{Cause, Charge, Confidence, Finding, NEAR_NS, Scene};
use crate::reduce::{Name, Node, Trace};
use crate::work::group;

/// The wait must be this share of the excess that it is to explain.
const MOST_OF_IT: f64 = 0.5;
/// A pool is full at this share of the most requests that it held within the minute around.
const FULL: f64 = 0.85;
/// A worker takes its next request within this long of ending the last.
const HANDOVER_NS: i64 = 50 * MILLISECOND;
/// So many of the longest requests before the wait's end are asked what kept them.
const WITNESSES: usize = 8;
/// The most requests around a wait that are looked at.
const MAX_REQUESTS: usize = 4000;
/// A fault kept the workers if it was this share of those requests' time.
const KEPT_THEM: f64 = 0.3;

/// A request in the hands of a service's worker.
#[derive(Clone, Copy)]
struct Request {
    during: Window,
    trace: usize,
    node: usize,
}

/// Each service's requests in the hour, by their ends. They are gathered when they are first needed.
#[derive(Default)]
pub struct Pools(RefCell<BTreeMap<Name, Rc<[Request]>>>);

/// The first span beneath a node. A thread pool takes a request only after its span has begun.
fn first_child(nodes: &[Node], at: usize) -> Option<usize> {
    (at + 1..nodes.len())
        .filter(|&other| nodes[other].parent() == at)
        .min_by_key(|&child| nodes[child].start_ns())
}

impl Scene<'_> {
    fn requests(&self, service: &Name) -> Rc<[Request]> {
        let gather = || {
            let mut requests = Vec::new();
            for (index, trace) in self.hour.traces.iter().enumerate() {
                let nodes = self.hour.nodes_of(trace);
                for (at, node) in nodes.iter().enumerate() {
                    let step = self.hour.step(node);
                    if (at == 0 || node.remote())
                        && !step.is_outgoing
                        && step.operation.service == *service
                    {
                        let taken = first_child(nodes, at)
                            .filter(|_| !step.is_leaf)
                            .map_or(node, |child| &nodes[child]);
                        let during =
                            Window { since: trace.during(taken).since, ..trace.during(node) };
                        requests.push(Request { during, trace: index, node: at });
                    }
                }
            }
            requests.sort_by_key(|request| request.during.until);
            requests.into()
        };
        self.pools.0.borrow_mut().entry(service.clone()).or_insert_with(gather).clone()
    }

    /// Charges the time before a span's first child as a wait for a worker, if it was one.
    pub(super) fn charge_pool(&self, trace: &Trace, excess: &Excess) -> Option<Charge> {
        let nodes = self.hour.nodes_of(trace);
        let (node, child) = (&nodes[excess.node], &nodes[first_child(nodes, excess.node)?]);
        let wait = Window { since: trace.during(node).since, until: trace.during(child).since };
        let is_entry = excess.node == 0 || node.remote();
        let server =
            if self.hour.step(node).is_outgoing { child } else { is_entry.then_some(node)? };
        if ms(wait.length()) < MOST_OF_IT * excess.ms
            || wait.length() < 2 * HANDOVER_NS
            || server.call().is_some()
        {
            return None;
        }
        let operation = &self.hour.step(server).operation;
        let (all, around) = (self.requests(&operation.service), wait.widened(NEAR_NS / 2));
        let before = |time: i64| all.partition_point(|request| request.during.until <= time);
        let middle = before(wait.until);
        let near = &all[before(around.since).max(middle.saturating_sub(MAX_REQUESTS))
            ..before(around.until).min(middle + MAX_REQUESTS)];
        let mut starts = Vec::from_iter(near.iter().map(|request| request.during.since));
        starts.sort_unstable();
        let in_hand = |time: i64| {
            starts
                .partition_point(|&start| start <= time)
                .saturating_sub(near.partition_point(|request| request.during.until <= time))
        };
        let most = starts.iter().map(|&start| in_hand(start)).max()?;
        let held = (1..=5).map(|part| in_hand(wait.since + wait.length() * part / 6)).sum::<usize>()
            as f64
            / 5.0;
        let was_handed_over =
            before(wait.until + HANDOVER_NS / 10) > before(wait.until - HANDOVER_NS);
        if held < FULL * most as f64 || !was_handed_over {
            return None;
        }

        let waited = format!(
            "This request waited {} for a worker of {}, which had {} in hand.",
            millis(ms(wait.length())),
            operation.service,
            counted(held.round() as usize, "request")
        );
        let mut earlier =
            Vec::from_iter(near.iter().filter(|request| request.during.since < wait.until));
        earlier.sort_by_key(|request| std::cmp::Reverse(request.during.length()));
        earlier.truncate(WITNESSES);
        let charge = match self.what_kept(&earlier) {
            Some(mut charge) => {
                charge.finding.doubt(&format!("That kept the workers. {waited}"));
                charge
            }
            None => {
                let next_step = format!(
                    "Give {} more workers or threads; more GPUs will not help.",
                    operation.service
                );
                let finding = Finding::new(Cause::NotGpu, Confidence::Medium, waited, next_step);
                Charge {
                    node: 0,
                    ms: 0.0,
                    stage: None,
                    model: None,
                    operation: Some(operation.clone()),
                    finding,
                }
            }
        };
        Some(Charge { node: excess.node, ms: excess.ms, ..charge })
    }

    /// The largest charge of the stage in which some requests lost most, if that was much of their time.
    fn what_kept(&self, requests: &[&Request]) -> Option<Charge> {
        let mut by_stage: BTreeMap<&Name, (f64, &Trace, Excess)> = BTreeMap::new();
        for request in requests {
            let trace = &self.hour.traces[request.trace];
            let group = group(self.hour, trace, self.query);
            for &excess in Excesses::of(self, trace, &group).beneath(request.node) {
                let stage = &self.hour.step(&self.hour.nodes_of(trace)[excess.node]).stage;
                let (sum, largest_in, largest) =
                    by_stage.entry(stage).or_insert((0.0, trace, excess));
                *sum += excess.ms;
                if excess.ms > largest.ms {
                    (*largest_in, *largest) = (trace, excess);
                }
            }
        }
        let all_ms = ms(requests.iter().map(|request| request.during.length()).sum());
        let (stage, (_, trace, excess)) = by_stage
            .into_iter()
            .filter(|(_, (sum, ..))| *sum >= KEPT_THEM * all_ms)
            .max_by(|a, b| a.1.0.total_cmp(&b.1.0))?;
        let charge =
            self.charge(trace, &excess, true).into_iter().max_by(|a, b| a.ms.total_cmp(&b.ms))?;
        let operation = charge.operation.clone().unwrap_or_else(|| {
            self.hour.step(&self.hour.nodes_of(trace)[excess.node]).operation.clone()
        });
        (!charge.finding.everyday).then(|| Charge {
            stage: Some(stage.clone()),
            operation: Some(operation),
            ..charge
        })
    }
}
