//! Queues in front of a service that runs no model: in its broker, its socket, or its pool of threads.
//! Such a wait is put down to whatever kept the workers.

use std::collections::BTreeMap;
use std::rc::Rc;

use gpublame_telemetry::time::{Window, ms};
use gpublame_trace::Name;

use super::excess::{Excess, Excesses};
use super::{Contribution, NEAR_NS};
use crate::context::HourContext;
use crate::replicas::group;
use crate::rules::{self, Evidence, PoolWait};
use crate::thresholds::{HANDOVER_NS, KEPT_WORKERS, POOL_WAIT_SHARE};
use crate::traces::Trace;

/// So many of the longest requests before the wait's end are asked what kept them, unless their traces
/// have more spans than the second number.
const WITNESSES: usize = 8;
const MAX_WITNESS_SPANS: usize = 1000;
/// The most requests on each side of a wait that are looked at.
const MAX_REQUESTS: usize = 4000;

/// A request in the hands of a service's worker.
#[derive(Clone, Copy)]
pub struct Request {
    during: Window,
    trace: usize,
    node: usize,
}

/// Each service's requests in the hour, by their ends. They are gathered when they are first needed.
pub type Pools = BTreeMap<Name, Rc<[Request]>>;

impl HourContext<'_> {
    fn requests(&self, service: &Name) -> Rc<[Request]> {
        let gather = || {
            let serves = Vec::from_iter(
                self.hour
                    .classes
                    .iter()
                    .map(|class| !class.is_outgoing && class.operation.service == *service),
            );
            let (mut requests, mut taken) = (Vec::new(), Vec::new());
            for (index, trace) in self.hour.traces.iter().enumerate() {
                // A thread pool takes a request only after its span has begun, and then the first child begins.
                let nodes = self.hour.nodes_of(trace);
                taken.clear();
                taken.resize(nodes.len(), None);
                for child in nodes
                    .iter()
                    .skip(1)
                    .filter(|child| serves[nodes[child.parent()].class as usize])
                {
                    let (first, since) = (&mut taken[child.parent()], trace.during(child).since);
                    *first = Some(since.min(first.unwrap_or(since)));
                }
                for (at, node) in nodes
                    .iter()
                    .enumerate()
                    .filter(|(at, node)| (*at == 0 || node.remote()) && serves[node.class as usize])
                {
                    let whole = trace.during(node);
                    requests.push(Request {
                        during: Window { since: taken[at].unwrap_or(whole.since), ..whole },
                        trace: index,
                        node: at,
                    });
                }
            }
            requests.sort_by_key(|request| request.during.until);
            requests.into()
        };
        self.memos.pools.borrow_mut().entry(service.clone()).or_insert_with(gather).clone()
    }

    /// Explains the time before a span's first child as a wait for a worker, if it was one.
    pub(super) fn explain_pool_wait(&self, trace: &Trace, excess: &Excess) -> Option<Contribution> {
        let nodes = self.hour.nodes_of(trace);
        let (node, child) = (&nodes[excess.node], &nodes[excess.first_child?]);
        let wait = Window { since: trace.during(node).since, until: trace.during(child).since };
        let is_entry = excess.node == 0 || node.remote();
        let server =
            if self.hour.class(node).is_outgoing { child } else { is_entry.then_some(node)? };
        if ms(wait.length()) < POOL_WAIT_SHARE * excess.ms
            || wait.length() < 2 * HANDOVER_NS
            || server.call().is_some()
        {
            return None;
        }
        let operation = &self.hour.class(server).operation;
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
        let finding = rules::first_match(Evidence::PoolWait(&PoolWait {
            service: operation.service.clone(),
            is_the_caller: operation.service == self.hour.root_of(trace).service,
            wait_ms: ms(wait.length()),
            in_hand: (1..=5)
                .map(|part| in_hand(wait.since + wait.length() * part / 6))
                .sum::<usize>() as f64
                / 5.0,
            most_in_hand: starts.iter().map(|&start| in_hand(start)).max()?,
            was_handed_over: before(wait.until + HANDOVER_NS / 10)
                > before(wait.until - HANDOVER_NS),
        }))?;

        let is_witness = |request: &&Request| {
            request.during.since < wait.until
                && self.hour.traces[request.trace].nodes.len() <= MAX_WITNESS_SPANS
        };
        let mut earlier = Vec::from_iter(near.iter().filter(is_witness));
        earlier.sort_by_key(|request| std::cmp::Reverse(request.during.length()));
        earlier.truncate(WITNESSES);
        Some(match self.what_kept(&earlier) {
            Some(mut kept) => {
                kept.finding.doubt(&format!("That kept the workers. {}", finding.evidence));
                kept.finding.measurements.wait_ms = finding.measurements.wait_ms;
                Contribution { node: excess.node, ms: excess.ms, ..kept }
            }
            None => Contribution::whole(excess, operation, finding),
        })
    }

    /// The largest contribution of the stage in which some requests lost most, if that was much of their time.
    fn what_kept(&self, requests: &[&Request]) -> Option<Contribution> {
        let mut by_stage: BTreeMap<&Name, (f64, &Trace, Excess)> = BTreeMap::new();
        for request in requests {
            let trace = &self.hour.traces[request.trace];
            let group = group(self.hour, trace, self.query);
            for &excess in Excesses::of(self, trace, &group).beneath(request.node) {
                let stage = &self.hour.class(&self.hour.nodes_of(trace)[excess.node]).stage;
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
            .filter(|(_, (sum, ..))| *sum >= KEPT_WORKERS * all_ms)
            .max_by(|(_, (a, ..)), (_, (b, ..))| a.total_cmp(b))?;
        let contribution =
            self.explain(trace, &excess, true).into_iter().max_by(|a, b| a.ms.total_cmp(&b.ms))?;
        let operation = contribution.operation.clone().unwrap_or_else(|| {
            self.hour.class(&self.hour.nodes_of(trace)[excess.node]).operation.clone()
        });
        (!contribution.finding.everyday).then(|| Contribution {
            stage: Some(stage.clone()),
            operation: Some(operation),
            ..contribution
        })
    }
}
