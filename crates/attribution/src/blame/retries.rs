//! Tries that failed. The pause before the next try is the failure's doing, and not the caller's.

use std::borrow::Cow;

use gpublame_telemetry::stats::IntervalSet;

use crate::order::Children;
use crate::order::done_by;
use crate::traces::{HourTraces, Node};

/// The most later siblings among which a retry is looked for.
const MAX_SIBLINGS: usize = 256;

#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub enum Try {
    #[default]
    Only,
    /// It failed, and was made again.
    Wasted,
    /// It follows one that failed, and was not wasted itself.
    Again,
}

/// Finds the retries among a trace's nodes, and stretches each failed try over the pause after it.
/// `children` are each node's, by start.
pub fn find<'a>(
    hour: &HourTraces,
    nodes: Cow<'a, [Node]>,
    children: &[Children],
) -> (Cow<'a, [Node]>, Vec<Try>) {
    let (mut stretched, mut tries) = (nodes.clone(), vec![Try::Only; nodes.len()]);
    // A message's sender never learns that its consumer failed.
    let has_failed = |at: usize| {
        nodes[at].error()
            || (hour.class(&nodes[at]).is_hop
                && children[at].iter().any(|&child| nodes[child].error()))
    };
    for (parent, siblings) in children
        .iter()
        .enumerate()
        .filter(|(_, siblings)| siblings.iter().any(|&at| has_failed(at)))
    {
        for (turn, &at) in siblings.iter().enumerate().filter(|(_, at)| has_failed(**at)) {
            let (node, class) = (&nodes[at], hour.class(&nodes[at]));
            let mut later = siblings[turn + 1..].iter().take(MAX_SIBLINGS).filter(|&&other| {
                nodes[other].start_ns() > node.start_ns()
                    && nodes[other].start_ns() >= done_by(node)
            });
            let is_last = later.clone().next().is_none();
            let again = later.find(|&&other| {
                let other = hour.class(&nodes[other]);
                (&other.stage, &other.operation.name) == (&class.stage, &class.operation.name)
            });
            let pause_ends = match again {
                Some(&again) => {
                    (tries[at], tries[again]) = (Try::Wasted, Try::Again);
                    // A message that asks to be taken later has the pause within its own hop.
                    let is_hop = hour.class(&nodes[again]).is_hop && class.is_hop;
                    let delay_ns = (nodes[again].self_ns() - stretched[at].self_ns()).max(0)
                        * i64::from(is_hop);
                    stretched.to_mut()[again].begin_later(delay_ns);
                    stretched[again].start_ns()
                }
                // Some callers pause after their last try too.
                None if is_last && tries[at] == Try::Again && nodes[parent].error() => {
                    nodes[parent].end_ns()
                }
                None => continue,
            };
            let pause_ns = (pause_ends - node.end_ns()).max(0);
            let own_ns = stretched[at].self_ns() + pause_ns;
            stretched.to_mut()[at].retime(node.end_ns() + pause_ns, own_ns);
        }
        let covered = IntervalSet::from_iter(
            siblings.iter().map(|&at| (stretched[at].start_ns(), stretched[at].end_ns())),
        );
        let node = stretched[parent];
        let own_ns = node.duration_ns() - covered.within(node.start_ns(), node.end_ns());
        stretched.to_mut()[parent].retime(node.end_ns(), own_ns);
    }
    (stretched, tries)
}
