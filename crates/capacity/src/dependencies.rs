//! A trace as its model calls and the fixed delays between them.

use gpublame_attribution::context::HourContext;
use gpublame_attribution::order::{MAX_SIBLINGS, children};
use gpublame_attribution::traces::{HourTraces, Node, Trace};
use gpublame_telemetry::time::ms;

/// The most calls that one instant depends on.
const MAX_TERMS: usize = 64;

/// `to` begins no sooner than `ms` after `from` has ended. Calls count from 1, and 0 is the
/// trace's start as `from` and its end as `to`.
#[derive(Debug, Clone, Copy)]
pub struct Edge {
    pub from: u32,
    pub to: u32,
    pub ms: f32,
}

/// An instant: the latest of some calls' ends, each with a delay.
#[derive(Clone, Default)]
struct Instant(Vec<(u32, f64)>);

impl Instant {
    fn plus(mut self, ms: f64) -> Instant {
        self.0.iter_mut().for_each(|term| term.1 += ms);
        self
    }

    fn at_least(&mut self, other: &Instant) {
        for &(from, ms) in &other.0 {
            match self.0.iter_mut().find(|term| term.0 == from) {
                Some(term) => term.1 = term.1.max(ms),
                None => self.0.push((from, ms)),
            }
        }
        self.0.drain(..self.0.len().saturating_sub(MAX_TERMS));
    }
}

/// When a call came to its queue. A clock that is off by less than the hop has not been corrected,
/// so the call is taken to lie in the middle of its hop.
fn by_callers_clock(hour: &HourTraces, nodes: &[Node], call: usize, unseen_ns: i64) -> i64 {
    let entry = std::iter::successors(Some(call), |&at| (at > 0).then(|| nodes[at].parent()))
        .map(|at| &nodes[at])
        .find(|node| node.remote());
    match entry
        .map(|entry| (&nodes[entry.parent()], entry))
        .filter(|(caller, entry)| hour.class(caller).is_hop && !entry.cut_short())
    {
        Some((caller, entry)) => {
            caller.start_ns() + (caller.self_ns() - unseen_ns).max(0) / 2 + nodes[call].start_ns()
                - entry.start_ns()
        }
        None => nodes[call].start_ns() - unseen_ns,
    }
}

/// The edges, by `from`, and for each of the trace's calls when it was sent, by the root's clock.
pub fn compile(context: &HourContext, trace: &Trace) -> (Vec<Edge>, Vec<i64>) {
    let (nodes, served) = (context.hour.nodes_of(trace), |call: usize| {
        context.work.id(call).map(|at| &context.work.served[at])
    });
    let mut sent: Vec<Option<i64>> = vec![None; trace.calls().len()];
    let (children, mut edges) = (children(nodes), Vec::new());
    let (mut starts, mut ends) =
        (vec![Instant::default(); nodes.len()], vec![Instant::default(); nodes.len()]);
    starts[0] = Instant(vec![(0, 0.0)]);
    // Each node, with how many of its children have been gone through.
    let mut pending = vec![(0, 0)];
    while let Some((at, done)) = pending.pop() {
        let node = &nodes[at];
        if let Some((call, own)) = node
            .call()
            .and_then(|call| Some((call - trace.calls().start, served(call)?)))
            .filter(|(call, _)| sent[*call].is_none())
        {
            sent[call] = Some(
                trace.start_ns
                    + by_callers_clock(context.hour, nodes, at, (own.unseen_ms * 1e6) as i64),
            );
            // A queue in front of its span lies within the delays before and after it.
            let begins = starts[at].clone().plus(-own.unseen_ms);
            let early = begins.0.iter().map(|term| -term.1).fold(0.0, f64::max);
            edges.extend(begins.0.iter().map(|&(from, ms)| Edge {
                from,
                to: call as u32 + 1,
                ms: (ms + early) as f32,
            }));
            // A caller that gave up on a queue would have had its answer from a shorter one.
            ends[at] = if node.cut_short() && own.wait_ms < own.work_ms() {
                starts[at].clone().plus(ms(node.duration_ns()))
            } else {
                Instant(vec![(call as u32 + 1, -early)])
            };
            continue;
        }
        let next = children[at].get(done).copied();
        let earlier =
            children[at][done.saturating_sub(MAX_SIBLINGS)..done].iter().filter(|&&sibling| {
                next.is_none_or(|next| context.hour.order.waits(&nodes[next], &nodes[sibling]))
            });
        let (mut ready, mut was_ready) = (Instant::default(), None);
        for &sibling in earlier {
            ready.at_least(&ends[sibling]);
            was_ready = was_ready.max(Some(nodes[sibling].end_ns()));
        }
        let (ready, was_ready) = was_ready
            .map_or_else(|| (starts[at].clone(), node.start_ns()), |was_ready| (ready, was_ready));
        match next {
            Some(child) => {
                starts[child] = ready.plus(ms(nodes[child].start_ns() - was_ready));
                pending.extend([(at, done + 1), (child, 0)]);
            }
            None => ends[at] = ready.plus(ms(node.end_ns() - was_ready)),
        }
    }
    edges.extend(ends[0].0.iter().map(|&(from, ms)| Edge { from, to: 0, ms: ms as f32 }));
    // A call that nobody waited for still takes up its replica.
    let sent = (1..)
        .zip(trace.calls())
        .zip(sent)
        .map(|((to, call), sent)| {
            sent.unwrap_or_else(|| {
                let after_ns = served(call).map_or(0, |own| own.arrival_ns - trace.start_ns).max(0);
                edges.push(Edge { from: 0, to, ms: ms(after_ns) as f32 });
                trace.start_ns + after_ns
            })
        })
        .collect();
    edges.sort_by_key(|edge| edge.from);
    (edges, sent)
}
