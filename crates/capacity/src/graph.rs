//! A trace as its calls and the fixed delays between them.

use gpublame_attribution::order::{MAX_SIBLINGS, children};
use gpublame_attribution::replicas::ReplicaCalls;
use gpublame_attribution::traces::{HourTraces, Node, Trace};
use gpublame_pool::cluster::Edge;
use gpublame_telemetry::time::{Window, ms};
use gpublame_trace::Name;
use smallvec::{SmallVec, smallvec};

/// The most calls that one instant depends on.
const MAX_TERMS: usize = 64;
/// The most calls to dependencies that are told apart in one trace. Further ones are fixed delays.
const MAX_OUTSIDE_CALLS: usize = 32;

#[derive(Debug, Default, Clone, Copy)]
pub struct Sent {
    /// By the root's clock.
    pub time_ns: i64,
    /// How long its caller waited before it gave up.
    pub gave_up_ms: Option<f32>,
}

pub struct Graph<'a> {
    /// The edges into a call stand before those that leave it.
    pub edges: Vec<Edge>,
    /// One for each model call.
    pub sent: Vec<Sent>,
    /// The calls to services without a model, each with its stage. They are numbered after the model calls.
    pub outside: Vec<(&'a Name, Window)>,
    /// The root's time before its first child.
    pub lead_ms: f32,
    /// The site of the root.
    pub site: u32,
}

/// An instant: the latest of some calls' ends, each with a delay.
#[derive(Clone, Default)]
struct Instant(SmallVec<[(u32, f64); 4]>);

impl Instant {
    fn after(call: u32, ms: f64) -> Instant {
        Instant(smallvec![(call, ms)])
    }

    fn plus(mut self, ms: f64) -> Instant {
        self.0.iter_mut().for_each(|term| term.1 += ms);
        self
    }

    fn at_least(&mut self, other: &Instant, later_ms: f64) {
        for &(from, ms) in &other.0 {
            match self.0.iter_mut().find(|term| term.0 == from) {
                Some(term) => term.1 = term.1.max(ms + later_ms),
                None => self.0.push((from, ms + later_ms)),
            }
        }
        if self.0.len() > MAX_TERMS {
            self.0.drain(..self.0.len() - MAX_TERMS);
        }
    }

    fn edges(&self, to: u32) -> impl Iterator<Item = Edge> {
        self.0.iter().map(move |&(from, ms)| Edge { from, to, ms: ms as f32 })
    }
}

/// When a call came to its queue. A clock that is off by less than the hop has not been corrected,
/// so the call is taken to lie in the middle of its hop.
fn sent(hour: &HourTraces, trace: &Trace, nodes: &[Node], call: usize, unseen_ns: i64) -> Sent {
    let entry = std::iter::successors(Some(call), |&at| (at > 0).then(|| nodes[at].parent()))
        .map(|at| &nodes[at])
        .find(|node| node.remote());
    let hop = entry.map(|entry| (&nodes[entry.parent()], entry));
    let after_ns = match hop
        .filter(|(caller, entry)| hour.class(caller).is_hop && !entry.cut_short())
    {
        Some((caller, entry)) => {
            caller.start_ns() + (caller.self_ns() - unseen_ns).max(0) / 2 + nodes[call].start_ns()
                - entry.start_ns()
        }
        None => nodes[call].start_ns() - unseen_ns,
    };
    let gave_up = hop.filter(|(caller, entry)| caller.error() && entry.cut_short());
    Sent {
        time_ns: trace.start_ns + after_ns,
        gave_up_ms: gave_up.map(|(caller, _)| ms(caller.duration_ns()) as f32),
    }
}

fn holds_a_call(nodes: &[Node]) -> Vec<bool> {
    let mut holds = Vec::from_iter(nodes.iter().map(|node| node.call().is_some()));
    (1..nodes.len()).rev().for_each(|at| holds[nodes[at].parent()] |= holds[at]);
    holds
}

pub fn compile<'a>(hour: &'a HourTraces, work: &ReplicaCalls, trace: &Trace) -> Graph<'a> {
    let (nodes, served) = (&*hour.nodes_of(trace), |call| Some(&work.served[work.id(call)?]));
    let mut all_sent: Vec<Option<Sent>> = vec![None; trace.calls().len()];
    let (children, holds_a_call) = (children(nodes), holds_a_call(nodes));
    let (mut edges, mut outside) = (Vec::with_capacity(nodes.len() / 2), Vec::new());
    let mut starts = vec![Instant::default(); nodes.len()];
    let mut ends = starts.clone();
    starts[0] = Instant::after(0, 0.0);
    // Each node, with how many of its children have been gone through.
    let mut pending: SmallVec<[_; 16]> = smallvec![(0, 0)];
    while let Some((at, done)) = pending.pop() {
        let node = &nodes[at];
        if let Some((call, own)) = node
            .call()
            .and_then(|call| Some((call - trace.calls().start, served(call)?)))
            .filter(|(call, _)| all_sent[*call].is_none())
        {
            all_sent[call] = Some(sent(hour, trace, nodes, at, (own.unseen_ms * 1e6) as i64));
            // A queue in front of its span lies within the delays before and after it.
            let begins = starts[at].clone().plus(-own.unseen_ms);
            let early = begins.0.iter().map(|term| -term.1).fold(0.0, f64::max);
            edges.extend(begins.plus(early).edges(call as u32 + 1));
            // A caller that gave up on a queue would have had its answer from a shorter one.
            ends[at] = if node.cut_short() && own.wait_ms < own.work_ms() {
                starts[at].clone().plus(ms(node.duration_ns()))
            } else {
                Instant::after(call as u32 + 1, -early)
            };
            continue;
        }
        let leaves = at > 0 && !holds_a_call[at] && (hour.class(node).is_outgoing || node.remote());
        if leaves && done == 0 && outside.len() < MAX_OUTSIDE_CALLS {
            outside.push((&hour.class(node).stage, trace.during(node)));
            let call = (all_sent.len() + outside.len()) as u32;
            edges.extend(starts[at].edges(call));
            ends[at] = Instant::after(call, 0.0);
            continue;
        }
        let next = children[at].get(done).copied();
        let earlier =
            children[at][done.saturating_sub(MAX_SIBLINGS)..done].iter().filter(|&&sibling| {
                next.is_none_or(|next| hour.order.waits(&nodes[next], &nodes[sibling]))
            });
        let (mut ready, mut was_ready) = (Instant::default(), None);
        for &sibling in earlier {
            ready.at_least(&ends[sibling], 0.0);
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
    edges.extend(ends[0].edges(0));
    // A call that nobody waited for still takes up its replica.
    let sent = (1..).zip(trace.calls()).zip(all_sent).map(|((to, call), sent)| {
        sent.unwrap_or_else(|| {
            let after_ns = served(call).map_or(0, |own| own.arrival_ns - trace.start_ns).max(0);
            edges.push(Edge { from: 0, to, ms: ms(after_ns) as f32 });
            Sent { time_ns: trace.start_ns + after_ns, gave_up_ms: None }
        })
    });
    let lead_ms = children[0].first().map_or(0.0, |&first| nodes[first].start_ms() as f32);
    Graph { sent: sent.collect(), edges, outside, lead_ms, site: nodes[0].site }
}

/// What becomes of a call to a dependency.
#[derive(Clone, Copy)]
pub enum Outside {
    /// It stays a call, under this number.
    Call(u32),
    /// It takes so many milliseconds at any load.
    Delay(f64),
}

/// Turns the calls that are fixed delays into parts of the edges, and sorts those by `from`.
pub fn contract(edges: &[Edge], model_calls: usize, outside: &[Outside]) -> Box<[Edge]> {
    let place = |call: u32| (call as usize).checked_sub(model_calls + 1);
    let (mut ends, mut kept) =
        (vec![Instant::default(); outside.len()], Vec::with_capacity(edges.len()));
    for into_one in edges.chunk_by(|a, b| a.to == b.to) {
        let mut start = Instant::default();
        for edge in into_one {
            match place(edge.from) {
                Some(at) => start.at_least(&ends[at], edge.ms.into()),
                None => start.at_least(&Instant::after(edge.from, 0.0), edge.ms.into()),
            }
        }
        match place(into_one[0].to).map(|at| (at, outside[at])) {
            Some((at, Outside::Delay(ms))) => ends[at] = start.plus(ms),
            Some((at, Outside::Call(call))) => {
                kept.extend(start.edges(call));
                ends[at] = Instant::after(call, 0.0);
            }
            None => kept.extend(start.edges(into_one[0].to)),
        }
    }
    kept.sort_by_key(|edge| edge.from);
    kept.as_slice().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dependency_that_keeps_its_time_becomes_a_delay() {
        // A download, a model call and a database follow one another.
        let edge = |(from, to, ms)| Edge { from, to, ms };
        let edges = [(0, 2, 1.0), (2, 1, 2.0), (1, 3, 4.0), (3, 0, 8.0)].map(edge);
        assert_eq!(
            *contract(&edges, 1, &[Outside::Delay(100.0), Outside::Call(2)]),
            [(0, 1, 103.0), (1, 2, 4.0), (2, 0, 8.0)].map(edge)
        );
    }
}
