//! Which span waited for which, for blame and for capacity plans.
//!
//! One trace cannot show whether a span waited for a sibling or only happened to start after it.
//! Many can: it waited if spans of the two kinds hardly ever overlap.

use gpublame_trace::tree::path::leeway_ns;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::traces::{HourTraces, Node};

/// The most traces of an hour that the order is learnt from.
const MAX_TRACES: usize = 1000;
/// The most earlier siblings, or kinds of them, that a span is held against.
pub const MAX_SIBLINGS: usize = 64;
/// Two kinds run one after the other if this share of their spans do. Clocks and timeouts blur the rest.
const NEARLY_ALWAYS: f64 = 0.9;

/// The happens-before relation between kinds of sibling spans. A kind is a stage and an operation.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Order {
    /// The kind of each span class.
    kinds: Vec<u32>,
    /// The sorted pairs of kinds of which the second often starts while the first still runs.
    concurrent: Vec<(u32, u32)>,
}

/// The indexes of one node's children.
pub type Children = SmallVec<[usize; 4]>;

/// The children of each node, by start.
pub fn children(nodes: &[Node]) -> Vec<Children> {
    let mut children = Vec::from_iter(nodes.iter().map(|_| Children::new()));
    (1..nodes.len()).for_each(|at| children[nodes[at].parent()].push(at));
    children.iter_mut().for_each(|list| list.sort_by_key(|&child| nodes[child].start_ns()));
    children
}

/// The earliest time at which a span that waited for this one may seem to start.
pub fn done_by(node: &Node) -> i64 {
    node.end_ns() - leeway_ns(node.duration_ns(), node.remote())
}

fn is_before(earlier: &Node, later: &Node) -> bool {
    let leeway = leeway_ns(earlier.duration_ns(), earlier.remote() || later.remote());
    earlier.start_ns() <= later.start_ns() && earlier.end_ns() - leeway <= later.start_ns()
}

impl Order {
    pub fn learn(hour: &HourTraces) -> Order {
        let mut first = FxHashMap::default();
        let kinds = (0..)
            .zip(&hour.classes)
            .map(|(at, class)| *first.entry((&class.stage, &class.operation)).or_insert(at));
        let mut order = Order { kinds: kinds.collect(), concurrent: vec![] };
        let mut lead = FxHashMap::<_, f64>::default();
        for trace in hour.traces.iter().step_by(hour.traces.len() / MAX_TRACES + 1) {
            let nodes = &*hour.nodes_of(trace);
            for siblings in children(nodes) {
                let siblings = &siblings[..siblings.len().min(MAX_SIBLINGS)];
                for (turn, earlier) in siblings.iter().map(|&at| &nodes[at]).enumerate() {
                    for later in siblings[turn + 1..].iter().map(|&at| &nodes[at]) {
                        let pair = (order.kind(earlier), order.kind(later));
                        *lead.entry(pair).or_default() +=
                            f64::from(is_before(earlier, later)) - NEARLY_ALWAYS;
                    }
                }
            }
        }
        order.concurrent.extend(
            lead.into_iter().filter(|&((a, b), lead)| a != b && lead < -1e-9).map(|(pair, _)| pair),
        );
        order.concurrent.sort_unstable();
        order
    }

    pub fn kind(&self, node: &Node) -> u32 {
        self.kinds[node.class as usize]
    }

    /// A span that begins just as another ends has waited for it, whatever others of their kinds do.
    pub fn waits(&self, later: &Node, earlier: &Node) -> bool {
        let is_usual =
            self.concurrent.binary_search(&(self.kind(earlier), self.kind(later))).is_err();
        is_before(earlier, later)
            && (is_usual || later.start_ns() - earlier.end_ns() <= earlier.duration_ns() / 100)
    }
}
