//! A client that ends before its server begins did not wait: it sent a message.
//!
//! Workflow engines write such pairs. They are read as a producer and its consumer. A clock that is
//! ahead also starts a server late, but then its span still fits in the client's.

use gpublame_telemetry::Kind;
use gpublame_telemetry::time::MILLISECOND;

use super::wrappers::ROUNDING_NS;
use super::{SpanNode, Tree};

/// A span shorter than this marks a moment, and covers no work.
pub(super) const INSTANT_NS: i64 = MILLISECOND;

fn is_sender(tree: &Tree, client: &SpanNode) -> bool {
    let callees = client.children.iter().map(|&child| &tree.branches[child]);
    let callees = callees.filter(|callee| callee.remote && !callee.row.odd);
    let (Some(first), Some(last)) = (callees.clone().next(), callees.clone().next_back()) else {
        return false;
    };
    let extent_ns = callees.map(|callee| callee.end_ns).max().unwrap_or(0) - first.start_ns;
    let has_not_waited = last.start_ns >= client.end_ns || client.duration_ns() < INSTANT_NS;
    has_not_waited && extent_ns > 2 * client.duration_ns() + ROUNDING_NS
}

/// Turns senders into producers and their servers into consumers, and drops the markers between them.
pub(super) fn find(tree: &mut Tree) {
    let mut markers = Vec::new();
    for at in 1..tree.branches.len() {
        let node = &tree.branches[at];
        let parent = &tree.branches[node.parent.unwrap_or(0)];
        let was_sent = parent.kind == Kind::Producer && parent.row.kind == Kind::Client;
        let is_instant = node.duration_ns() < INSTANT_NS;
        let kind = match node.kind {
            // One that is an instant sent its message too, even if nobody has taken that yet.
            Kind::Client if was_sent && is_instant => Kind::Producer,
            Kind::Client if !node.row.error && !node.row.odd && is_sender(tree, node) => {
                Kind::Producer
            }
            _ if was_sent && is_instant && node.children.is_empty() => {
                markers.push(at);
                continue;
            }
            Kind::Server if was_sent => Kind::Consumer,
            _ => continue,
        };
        tree.branches[at].kind = kind;
    }
    tree.splice_out(&markers);
}
