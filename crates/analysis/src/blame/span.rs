//! The excess of a span that is no model call.

use gpublame_telemetry::text::millis;
use gpublame_telemetry::time::ms;

use super::excess::{self, Excess, Why};
use super::{Cause, Charge, Confidence, Finding, Scene};
use crate::gpu::JoinedBy;
use crate::reduce::{Node, Trace};

/// A time within this many deviations of the usual, and at most this many times it, is everyday variation.
const EVERYDAY_DEVIATIONS: f64 = 2.5;
const EVERYDAY_RATIO: f64 = 3.0;

impl Scene<'_> {
    pub(super) fn charge(&self, trace: &Trace, excess: &Excess, is_trifle: bool) -> Vec<Charge> {
        let node = &self.hour.nodes_of(trace)[excess.node];
        let step = self.hour.step(node);
        let (name, took) = (
            format!("`{}` in {}", step.operation.name, step.operation.service),
            millis(ms(node.own_ns())),
        );
        let mut operation = step.operation.clone();
        // In a model's stage, a span with nothing beneath it may hide a call.
        let unseen_cause = || match self.model_of(trace, &step.stage) {
            Some(_) => Cause::Unknown,
            None => self.cause_without_model(trace, node),
        };
        let mut finding = match excess.why {
            Why::Call(call) => return self.charge_call(call, excess),
            Why::Retried => Finding::new(unseen_cause(),
                Confidence::Medium,
                format!("{name} failed after {} and was tried again.", millis(excess.ms)),
                format!("Read the logs of {} for why it failed.", step.stage),
            ),
            Why::Lost(usual) => Finding::new(unseen_cause(),
                Confidence::Medium,
                format!("{name} took {took} against its usual {}, and the spans beneath it never came.", millis(usual.ms)),
                "Find out why spans are lost: a worker that was killed or never reached, or an exporter whose queue was full.".into(),
            ),
            Why::Own(usual) => {
                let (evidence, next_step) = match self.slow_hop(trace, excess, is_trifle) {
                    Some(hop) => {
                        operation = hop.end;
                        (hop.evidence, format!("Check the network, the CPU and the request backlog of {}.", operation.service))
                    }
                    None => (
                        format!("{name} took {took} of its own against its usual {}.", millis(usual.ms)),
                        format!("Look into `{}` in {}, and whatever it waits for; more GPUs will not help.", operation.name, operation.service),
                    ),
                };
                // Own time in a span that has children may be a wait for something that no span shows.
                let is_plain = step.is_leaf && excess.ms >= usual.ms / 2.0 && usual.count >= excess::LEAST_HISTORY && self.roots.has_models;
                let everyday = ms(node.own_ns()) <= usual.ms * (EVERYDAY_DEVIATIONS * usual.spread).exp().min(EVERYDAY_RATIO);
                let confidence = Confidence::high_if(is_plain && !everyday);
                Finding { everyday, ..Finding::new(self.cause_without_model(trace, node), confidence, evidence, next_step) }
            }
        };
        if finding.cause == Cause::Unknown && matches!(excess.why, Why::Own(_)) {
            finding.evidence.push_str(" No span says whether a model ran there, or on which GPU.");
            finding.next_step =
                "Run `gpublame doctor`, which says what to add to the spans or to the config."
                    .into();
        }
        vec![Charge {
            node: excess.node,
            ms: excess.ms,
            model: None,
            operation: Some(operation),
            finding,
        }]
    }

    /// Time outside model calls is not the GPU's, unless spans that name no model may have used one,
    /// or it may have been a queue that the traces at hand cannot show.
    pub(super) fn cause_without_model(&self, trace: &Trace, node: &Node) -> Cause {
        let step = self.hour.step(node);
        let has_model = self.model_of(trace, &step.stage).is_some();
        let join = self.roster.join(self.hour.site(node.site), trace.start_ns);
        let is_worker = !self
            .work
            .replicas
            .iter()
            .any(|replica| replica.site.service == step.operation.service);
        let holds_gpu = !has_model
            && is_worker
            && matches!(
                join.by,
                JoinedBy::Uuid | JoinedBy::Pod | JoinedBy::HostAndIndex | JoinedBy::Config
            );
        let unmapped = !self.roots.has_models && !self.roster.gpus.is_empty();
        let hidden_queue = has_model && step.is_hop && crate::work::weight(trace, self.query) > 1.0;
        if holds_gpu || unmapped || hidden_queue { Cause::Unknown } else { Cause::NotGpu }
    }
}
