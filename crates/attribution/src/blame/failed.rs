//! Why a verification failed quickly. The span in which the error began is to blame.

use gpublame_telemetry::time::ms;

use super::Blame;
use super::Blamer;
use crate::finding::Finding;
use crate::rules::{self, Evidence, Failure, FailureKind};
use crate::traces::{Node, Trace};

/// The index of the last span to fail that has no failed child, or else the root's.
fn origin(nodes: &[Node]) -> usize {
    let mut has_failed_child = vec![false; nodes.len()];
    for (at, node) in nodes.iter().enumerate().skip(1).rev() {
        has_failed_child[node.parent()] |= node.error() || has_failed_child[at];
    }
    (0..nodes.len())
        .filter(|&at| nodes[at].error() && !has_failed_child[at])
        .max_by_key(|&at| nodes[at].end_ns())
        .unwrap_or(0)
}

impl Blamer<'_> {
    /// Whether the error began in a caller, and not in what it called.
    pub(super) fn has_given_up(&self, trace: &Trace) -> bool {
        let nodes = &*self.hour.nodes_of(trace);
        let class = self.hour.class(&nodes[origin(nodes)]);
        class.is_outgoing || class.is_hop
    }

    pub(super) fn blame_failure(&self, trace: &Trace) -> Blame {
        let nodes = &*self.hour.nodes_of(trace);
        let node = &nodes[origin(nodes)];
        let (class, site) = (self.hour.class(node), self.hour.site(node.site));
        let model = self.model_of(trace, &class.stage);
        let unserved = model
            .as_ref()
            .filter(|_| class.is_outgoing)
            .and_then(|model| self.unserved(trace, model, trace.during(node).since));
        let finding = match node.call().and_then(|call| self.call_id(call)) {
            _ if model.is_some() && trace.was_refused => {
                rules::judge(Evidence::Failure(&Failure {
                    kind: FailureKind::Refused,
                    took_ms: ms(node.duration_ns()),
                    name: format!("`{}` in {}", class.operation.name, class.operation.service),
                    stage: class.stage.clone(),
                    may_hide_a_model: true,
                    is_in_the_caller: false,
                }))
            }
            Some(call) => self.failed_call(call),
            None => unserved.unwrap_or_else(|| {
                let failure = Failure {
                    kind: FailureKind::Error,
                    took_ms: ms(node.duration_ns()),
                    name: format!("`{}` in {}", class.operation.name, class.operation.service),
                    stage: class.stage.clone(),
                    may_hide_a_model: model.is_some() || self.may_hide_a_model(trace, node),
                    is_in_the_caller: self.is_in_the_caller(trace, node),
                };
                let replica =
                    (!class.is_outgoing && site.is_one_machine()).then(|| site.replica().into());
                Finding { replica, ..rules::judge(Evidence::Failure(&failure)) }
            }),
        };
        let took_ms = ms(trace.duration_ns);
        Blame {
            site: self.site(trace),
            rivals: vec![],
            call: None,
            stage: self.usual_stage(&class.stage),
            model,
            operation: class.operation.clone(),
            finding,
            cured_ms: took_ms,
            healthy_ms: took_ms,
        }
    }
}
