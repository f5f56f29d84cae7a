//! The rows of evidence for the excess of a span that is no model call.

use gpublame_telemetry::time::ms;
use gpublame_trace::{JoinedBy, Operation, SpanRole};

use super::Blamer;
use super::Contribution;
use super::excess::{Excess, Why};
use crate::finding::Finding;
use crate::history::Level;
use crate::rules::{self, Evidence, Failure, FailureKind, Incomplete, Side, SlowSpan};
use crate::traces::{Node, Trace};

impl Blamer<'_> {
    /// Explains an excess. One that is mere noise is not compared with other traces.
    pub(super) fn explain(
        &self,
        trace: &Trace,
        excess: &Excess,
        is_noise: bool,
    ) -> Vec<Contribution> {
        let held = (!is_noise).then(|| self.held(trace, excess)).flatten();
        let rest = 1.0 - held.as_ref().map_or(0.0, |held| held.ms / excess.ms);
        let mut parts = self.explain_by_itself(trace, excess, is_noise);
        let node = &self.hour.node(trace, excess.node);
        let stage = &self.hour.class(node).stage;
        let is_weighted = self.query.weight(Some(trace.weight)) > 1.0;
        let lack = excess
            .call
            .and_then(|_| self.causes.completeness.lack(stage, trace.during(node), is_weighted));
        for part in &mut parts {
            part.ms *= rest;
            part.saves_ms *= rest;
            let row = lack.map(|lack| Incomplete { stage, lack, finding: &part.finding });
            if let Some(finding) =
                row.and_then(|row| rules::first_match(Evidence::Incomplete(&row)))
            {
                // The span that stands nearest to the missing ones is the only place that is known.
                *part = Contribution {
                    finding,
                    stage: None,
                    operation: None,
                    model: part.model.take(),
                    ..*part
                };
            }
        }
        parts.extend(held);
        parts.retain(|part| part.ms > 0.0);
        parts
    }

    /// What an excess would be put down to if nothing had held it up, and no span were missing.
    fn explain_by_itself(
        &self,
        trace: &Trace,
        excess: &Excess,
        is_noise: bool,
    ) -> Vec<Contribution> {
        let node = &self.hour.node(trace, excess.node);
        let class = self.hour.class(node);
        let (kind, took_ns) = match excess.why {
            Why::Call(call) => return self.explain_call(call, excess),
            Why::SelfTime(_)
                if let Some(call) = excess.call
                    && class.is_hop
                    && !is_noise
                    && self.batch_delay(call).is_some() =>
            {
                return self.explain_call(call, excess);
            }
            Why::SelfTime(_)
                if class.role == SpanRole::Message
                    && !is_noise
                    && let Some(call) = excess.call
                    && let Some(parts) = self.explain_shared_queue(trace, excess, call) =>
            {
                return parts;
            }
            Why::SelfTime(usual) => {
                return vec![self.explain_self_time(trace, excess, usual, is_noise)];
            }
            Why::Lost(usual) if !node.error() => {
                (FailureKind::ChildrenLost { usual_ms: usual.ms }, node.duration_ns())
            }
            Why::Lost(_) => (FailureKind::NeverArrived, node.duration_ns()),
            Why::Backoff => (FailureKind::Backoff, node.self_ns()),
            Why::Retried => (FailureKind::Retried { cost_ms: excess.ms }, node.duration_ns()),
        };
        let model = self.model_of(trace, &class.stage);
        let unreached = model.as_ref().filter(|_| class.is_leaf && !is_noise);
        unreached.and_then(|model| self.explain_unreached(trace, excess, model)).unwrap_or_else(
            || {
                let failure = Failure {
                    kind,
                    took_ms: ms(took_ns),
                    name: format!("`{}` in {}", class.operation.name, class.operation.service),
                    stage: class.stage.clone(),
                    // In a model's stage, a span with nothing beneath it may hide a call.
                    may_hide_a_model: model.is_some() || self.may_hide_a_model(trace, node),
                    is_in_the_caller: self.is_in_the_caller(trace, node),
                };
                vec![Contribution::whole(
                    excess,
                    &class.operation,
                    rules::judge(Evidence::Failure(&failure)),
                )]
            },
        )
    }

    fn explain_self_time(
        &self,
        trace: &Trace,
        excess: &Excess,
        usual: Level,
        is_noise: bool,
    ) -> Contribution {
        let nodes = &*self.hour.nodes_of(trace);
        let (node, class) = (&nodes[excess.node], self.hour.class(&nodes[excess.node]));
        let callee = excess.first_child.filter(|_| class.is_hop).map(|child| &nodes[child]);
        let site = self.site(trace);
        let callee_name = callee.map(|callee| self.hour.site(callee.site).replica());
        let change = self.reference.change_of_span(
            (&site, class, callee_name.as_deref()),
            trace.start_ns,
            node.self_ms(),
        );
        let mut span = SlowSpan {
            has_lasted: change.is_some(),
            operation: class.operation.clone(),
            self_ms: ms(node.self_ns()),
            usual,
            role: class.role,
            may_lack_children: self.may_lack_children(trace, excess.node),
            spare_gpus: match class.is_leaf && class.is_outgoing && class.role == SpanRole::Other {
                true => self.causes.completeness.spare_gpus,
                false => 0,
            },
            is_leaf: class.is_leaf,
            has_models: self.roots.has_models,
            may_hide_a_model: self.may_hide_a_model(trace, node),
            is_in_the_caller: self.is_in_the_caller(trace, node),
            leads_to_a_model: false,
            is_sampled: trace.weight > 1.0 || self.query.sample_rate.is_some(),
            hop: None,
        };
        if !span.is_everyday()
            && !is_noise
            && let Some(contribution) = self.explain_pool_wait(trace, excess)
        {
            return contribution;
        }
        span.leads_to_a_model = callee.is_some_and(|callee| {
            excess.call.is_some_and(|call| {
                self.work.replica_of(call).site.service == self.hour.class(callee).operation.service
            })
        });
        span.hop = callee.map(|callee| self.hop(trace, [node, callee], excess.ms, is_noise));
        let side = span.hop.as_ref().map(rules::Hop::side);
        let is_the_callers = matches!(side, Some(Side::Caller | Side::CallersPool));
        let end = callee.filter(|_| !is_the_callers).unwrap_or(node);
        let finding = rules::judge(Evidence::SlowSpan(&span));
        let finding = match change {
            Some(change) => finding.part_of(change),
            None if finding.everyday => finding,
            None => Finding {
                fault: self.reference.slow_span_around(&site, class, trace.start_ns),
                ..finding
            },
        };
        // The time of a call that no traced server took is its peer's, and no replica's.
        let site = (callee.is_some() || !class.is_outgoing).then(|| self.hour.site(end.site));
        let replica = site
            .filter(|site| site.is_one_machine() || site.host.is_some())
            .map(|site| site.replica().into());
        let own = Contribution::whole(
            excess,
            &self.hour.class(end).operation,
            Finding { replica, ..finding },
        );
        // A fault of the gateway, of a broker or of a dependency counts against no model.
        let (stage, operation) = match span.hop.and_then(|hop| hop.broker) {
            Some((broker, _)) if side == Some(Side::Broker) => {
                (broker.clone(), Operation { service: broker.clone(), name: broker })
            }
            _ if self.model_of(trace, &class.stage).is_none() => return own,
            _ if is_the_callers => {
                let mut line =
                    std::iter::successors(Some(excess.node), |&at| Some(nodes[at].parent()));
                let entry = line.find(|&at| at == 0 || nodes[at].remote()).unwrap_or(0);
                let entry = self.hour.class(&nodes[entry]);
                (entry.stage.clone(), entry.operation.clone())
            }
            _ if class.role == SpanRole::Dependency => {
                (class.operation.name.clone(), class.operation.clone())
            }
            _ => return own,
        };
        let replica = own.finding.replica.clone().filter(|_| is_the_callers);
        let finding = Finding { replica, ..own.finding };
        Contribution { stage: Some(stage), operation: Some(operation), finding, ..own }
    }

    /// Whether a span is the own work of the service that took the verification, and no call to another.
    pub(super) fn is_in_the_caller(&self, trace: &Trace, node: &Node) -> bool {
        let class = self.hour.class(node);
        let is_the_roots = class.operation.service == self.hour.root_of(trace).service;
        !class.is_outgoing && !class.is_hop && (is_the_roots || class.role == SpanRole::Gateway)
    }

    /// Whether a span with children may have had more, whose spans were lost.
    fn may_lack_children(&self, trace: &Trace, at: usize) -> bool {
        let nodes = &*self.hour.nodes_of(trace);
        let class = self.hour.class(&nodes[at]);
        let children = nodes.iter().skip(1).filter(|node| node.parent() == at).count();
        let has_fewer = !trace.failed && self.causes.completeness.lacks_children(class, children);
        !class.is_leaf && (trace.span_counts.orphans > 0 || has_fewer)
    }

    /// Time outside model calls is not the GPU's, unless spans that name no model may have used one.
    pub(super) fn may_hide_a_model(&self, trace: &Trace, node: &Node) -> bool {
        let class = self.hour.class(node);
        let has_model = self.model_of(trace, &class.stage).is_some();
        let join = self.inventory.join(self.hour.site(node.site), trace.start_ns);
        let is_worker = !self
            .work
            .replicas
            .iter()
            .any(|replica| replica.site.service == class.operation.service);
        let holds_gpu = !has_model
            && is_worker
            && matches!(
                join.by,
                JoinedBy::Uuid | JoinedBy::Pod | JoinedBy::HostAndIndex | JoinedBy::Config
            );
        let unmapped = !self.roots.has_models && !self.inventory.gpus.is_empty();
        // Where models are known only by their names, a worker with another name may run one too.
        let may_be_unnamed = !has_model
            && is_worker
            && class.is_leaf
            && node.remote()
            && !class.is_outgoing
            && self.inventory.gpus.is_empty()
            && !self.hour.summary.inferred_models.is_empty();
        // A model server that sends no spans is known only by the route that is asked of it.
        let is_untraced_model = class.is_leaf
            && class.is_outgoing
            && gpublame_trace::names::is_inference(&class.operation.name);
        let is_elsewhere = matches!(class.role, SpanRole::Dependency | SpanRole::Upload);
        !is_elsewhere && (holds_gpu || unmapped || may_be_unnamed || is_untraced_model)
    }
}
