//! Queues in front of a service that runs no model: in its broker, its socket, or its pool of threads.
//! Such a wait is put down to whatever kept the workers.

use crate::context::HourContext;
use crate::site::site_of;
use gpublame_telemetry::stats::IntervalSet;
use std::collections::BTreeMap;

use gpublame_telemetry::time::{Window, ms};
use gpublame_trace::{Name, SpanRole};

use super::Blamer;
use super::Contribution;
use super::excess::{Excess, Excesses};
use super::hops::NEAR_NS;
use crate::rules::{self, Evidence, PoolWait};
use crate::thresholds::{HANDOVER_NS, KEPT_WORKERS, POOL_WAIT_SHARE};
use crate::traces::{HourTraces, Node, Trace};

/// How many long requests are inspected for the cause of a full pool, and the most spans that their traces may have.
const WITNESSES: usize = 8;
const MAX_WITNESS_SPANS: usize = 1000;
/// The most requests on each side of a wait that are looked at.
const MAX_REQUESTS: usize = 4000;

/// A request in the hands of a service's worker.
#[derive(Clone, Copy)]
struct Request {
    during: Window,
    /// Its hour's index among the context's, its trace's in that hour, and its span's in that trace.
    slot: u8,
    trace: u32,
    node: u32,
}

/// The requests of each site's services, by their ends.
pub struct Requests(BTreeMap<(Name, Name), Vec<Request>>);

/// Whether a span is the request's body, or middleware. No worker need have taken the request when it begins.
fn stands_before_the_work(hour: &HourTraces, nodes: &[Node], node: &Node) -> bool {
    let class = hour.class(node);
    let is_middleware =
        class.role == SpanRole::Gateway && class.stage == hour.class(&nodes[0]).stage;
    class.role == SpanRole::Upload || (is_middleware && !node.remote())
}

impl Requests {
    /// Those of the traces that ran at some times.
    pub fn of(context: &HourContext, times: &IntervalSet) -> Requests {
        let mut all = BTreeMap::<_, Vec<Request>>::new();
        for (slot, hour) in context.hours.iter().enumerate() {
            let mut by_class = rustc_hash::FxHashMap::<_, Vec<Request>>::default();
            let mut taken = Vec::new();
            let traces = (0..).zip(&hour.traces);
            for (index, trace) in
                traces.filter(|(_, trace)| times.within(trace.start_ns, trace.end_ns() + 1) > 0)
            {
                // A thread pool takes a request only after its span has begun, and then the first child begins.
                let nodes = &*hour.nodes_of(trace);
                taken.clear();
                taken.resize(nodes.len(), i64::MAX);
                for (at, child) in nodes.iter().enumerate().skip(1).rev() {
                    let is_work = !stands_before_the_work(hour, nodes, child);
                    let began_ns = if is_work { trace.during(child).since } else { taken[at] };
                    taken[child.parent()] = began_ns.min(taken[child.parent()]);
                }
                let entries = nodes.iter().enumerate().filter(|(at, node)| {
                    (*at == 0 || node.remote()) && !hour.class(node).is_outgoing
                });
                for (at, node) in entries {
                    let whole = trace.during(node);
                    let during = Window {
                        since: if taken[at] < i64::MAX { taken[at] } else { whole.since },
                        ..whole
                    };
                    by_class.entry((trace.resource, node.class)).or_default().push(Request {
                        during,
                        slot: slot as u8,
                        trace: index,
                        node: at as u32,
                    });
                }
            }
            for ((resource, class), requests) in by_class {
                let service = hour.classes[class as usize].operation.service.clone();
                all.entry((site_of(&hour.labels[resource]), service)).or_default().extend(requests);
            }
        }
        all.values_mut().for_each(|requests| {
            requests.sort_by_key(|request| (request.during.until, request.during.since))
        });
        Requests(all)
    }
}

impl Blamer<'_> {
    /// Explains the time before a span's first child as a wait for a worker, if it was one.
    pub(super) fn explain_pool_wait(&self, trace: &Trace, excess: &Excess) -> Option<Contribution> {
        let nodes = &*self.hour.nodes_of(trace);
        let node = &nodes[excess.node];
        let mut since = trace.during(node).since;
        let mut child = &nodes[excess.first_child?];
        // A framework reads the body before it asks for a worker.
        if stands_before_the_work(self.hour, nodes, child) && self.hour.class(child).is_leaf {
            since = trace.during(child).until;
            let children = nodes.iter().skip(1).filter(|other| other.parent() == excess.node);
            let later = children.filter(|other| !std::ptr::eq(*other, child));
            child = later.min_by_key(|other| other.start_ns())?;
        }
        let wait = Window { since, until: trace.during(child).since };
        let is_entry =
            excess.node == 0 || node.remote() || stands_before_the_work(self.hour, nodes, node);
        let server =
            if self.hour.class(node).is_outgoing { child } else { is_entry.then_some(node)? };
        if ms(wait.length()) < POOL_WAIT_SHARE * excess.ms
            || wait.length() < 2 * HANDOVER_NS
            || server.call().is_some()
        {
            return None;
        }
        let operation = &self.hour.class(server).operation;
        let all = self.causes.requests().0.get(&(self.site(trace), operation.service.clone()))?;
        let around = wait.widened(NEAR_NS / 2);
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
            is_the_caller: self.hour.class(server).role == SpanRole::Gateway
                || operation.service == self.hour.root_of(trace).service,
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
                && self.hours[usize::from(request.slot)].traces[request.trace as usize].nodes.len()
                    <= MAX_WITNESS_SPANS
        };
        let mut earlier = Vec::from_iter(near.iter().filter(is_witness));
        earlier.sort_by_key(|request| std::cmp::Reverse(request.during.length()));
        earlier.truncate(WITNESSES);
        Some(match self.what_kept(&earlier) {
            Some(mut kept) => {
                kept.finding.doubt(&format!("That kept the workers. {}", finding.evidence));
                kept.finding.measurements.wait_ms = finding.measurements.wait_ms;
                Contribution { node: excess.node, ms: excess.ms, saves_ms: excess.ms, ..kept }
            }
            None => Contribution::whole(excess, operation, finding),
        })
    }

    /// The largest contribution of the stage in which some requests lost most, if that was much of their time.
    fn what_kept(&self, requests: &[&Request]) -> Option<Contribution> {
        let mut by_stage: BTreeMap<&Name, (f64, (Blamer, &Trace), Excess)> = BTreeMap::new();
        for request in requests {
            let blamer = Blamer::new(self.causes, request.slot.into());
            let trace = &blamer.hour.traces[request.trace as usize];
            let cohort = blamer.cohort(trace);
            for &excess in Excesses::of(&blamer, trace, &cohort).beneath(request.node as usize) {
                let stage = &blamer.hour.class(&blamer.hour.node(trace, excess.node)).stage;
                let (sum, largest_in, largest) =
                    by_stage.entry(stage).or_insert((0.0, (blamer, trace), excess));
                *sum += excess.ms;
                if excess.ms > largest.ms {
                    (*largest_in, *largest) = ((blamer, trace), excess);
                }
            }
        }
        let all_ms = ms(requests.iter().map(|request| request.during.length()).sum());
        let (stage, (_, (blamer, trace), excess)) = by_stage
            .into_iter()
            .filter(|(_, (sum, ..))| *sum >= KEPT_WORKERS * all_ms)
            .max_by(|(_, (a, ..)), (_, (b, ..))| a.total_cmp(b))?;
        let contribution = blamer
            .explain(trace, &excess, true)
            .into_iter()
            .max_by(|a, b| a.ms.total_cmp(&b.ms))?;
        let operation = contribution.operation.clone().unwrap_or_else(|| {
            blamer.hour.class(&blamer.hour.node(trace, excess.node)).operation.clone()
        });
        (!contribution.finding.everyday).then(|| Contribution {
            stage: Some(stage.clone()),
            operation: Some(operation),
            ..contribution
        })
    }
}
