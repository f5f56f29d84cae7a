//! The excess of a span that is no model call.

use gpublame_telemetry::text::millis;
use gpublame_telemetry::time::ms;

use super::excess::{self, Excess, Why};
use super::{Cause, Charge, Confidence, Finding, Scene};
use crate::gpu::JoinedBy;
use crate::reduce::{Node, Step, Trace};
use crate::work::baseline::Typical;

/// A time within this many deviations of the usual, and at most this many times it, is everyday variation.
const EVERYDAY_DEVIATIONS: f64 = 2.5;
const EVERYDAY_RATIO: f64 = 3.0;

fn named(step: &Step) -> String {
    format!("`{}` in {}", step.operation.name, step.operation.service)
}

impl Scene<'_> {
    /// Explains an excess. A trifle is not compared with other traces.
    pub(super) fn charge(&self, trace: &Trace, excess: &Excess, is_trifle: bool) -> Vec<Charge> {
        let node = &self.hour.nodes_of(trace)[excess.node];
        let step = self.hour.step(node);
        let model = match excess.why {
            Why::Call(call) => return self.charge_call(call, excess),
            Why::Own(usual) => return vec![self.charge_own(trace, excess, usual, is_trifle)],
            _ => self.model_of(trace, &step.stage),
        };
        if let Some(charges) = model
            .as_ref()
            .filter(|_| step.is_leaf && !is_trifle)
            .and_then(|model| self.charge_unreached(trace, excess, model))
        {
            return charges;
        }
        let (name, took) = (named(step), millis(ms(node.duration_ns())));
        let read_the_logs = format!("Read the logs of {} for why it failed.", step.stage);
        let (evidence, next_step) = match excess.why {
            Why::Lost(usual) if !node.error() => (
                format!("{name} took {took} against its usual {}, and the spans beneath it never came.", millis(usual.ms)),
                "Find out why spans are lost: a worker that was killed or never reached, or an exporter whose queue was full.".into(),
            ),
            Why::Lost(_) => (format!("{name} failed after {took}, and no span of {} shows that it arrived.", step.stage), read_the_logs),
            Why::Backoff => (format!("{name} was sent again after a try that failed, and was taken {} later.", millis(ms(node.own_ns()))), read_the_logs),
            _ => (format!("{name} failed after {took} and was tried again, which cost {} in all.", millis(excess.ms)), read_the_logs),
        };
        // In a model's stage, a span with nothing beneath it may hide a call.
        let cause =
            if model.is_some() { Cause::Unknown } else { self.cause_without_model(trace, node) };
        let finding = Finding::new(cause, Confidence::Medium, evidence, next_step);
        vec![Charge {
            node: excess.node,
            ms: excess.ms,
            stage: None,
            model: None,
            operation: Some(step.operation.clone()),
            finding,
        }]
    }

    fn charge_own(
        &self,
        trace: &Trace,
        excess: &Excess,
        usual: Typical,
        is_trifle: bool,
    ) -> Charge {
        let node = &self.hour.nodes_of(trace)[excess.node];
        let step = self.hour.step(node);
        let everyday = ms(node.own_ns())
            <= usual.ms * (EVERYDAY_DEVIATIONS * usual.spread).exp().min(EVERYDAY_RATIO);
        if let Some(charge) = (!everyday && !is_trifle && !step.is_leaf)
            .then(|| self.charge_pool(trace, excess))
            .flatten()
        {
            return charge;
        }
        let (operation, site, mut evidence, mut next_step) =
            match self.slow_hop(trace, excess, is_trifle) {
                Some(hop) => {
                    let next_step = format!(
                        "Check the network, the CPU and the request backlog of {}.",
                        hop.end.service
                    );
                    (hop.end, Some(hop.site), hop.evidence, next_step)
                }
                None => (
                    step.operation.clone(),
                    // The time of a call that no traced server took is its peer's, and no replica's.
                    (!step.is_outgoing).then_some(node.site),
                    format!(
                        "{} took {} of its own against its usual {}.",
                        named(step),
                        millis(ms(node.own_ns())),
                        millis(usual.ms)
                    ),
                    format!(
                        "Look into {}, and whatever it waits for; more GPUs will not help.",
                        named(step)
                    ),
                ),
            };
        let cause = self.cause_without_model(trace, node);
        if cause == Cause::Unknown {
            evidence.push_str(" No span says whether a model ran there, or on which GPU.");
            next_step =
                "Run `gpublame doctor`, which says what to add to the spans or to the config."
                    .into();
        }
        // Own time in a span that has children may be a wait for something that no span shows.
        let is_plain = step.is_leaf
            && excess.ms >= usual.ms / 2.0
            && usual.count >= excess::LEAST_HISTORY
            && self.roots.has_models;
        let site = site
            .map(|site| self.hour.site(site))
            .filter(|site| site.is_one_machine() || site.host.is_some());
        let finding = Finding {
            everyday,
            replica: site.map(|site| site.replica().into()),
            ..Finding::new(cause, Confidence::high_if(is_plain && !everyday), evidence, next_step)
        };
        Charge {
            node: excess.node,
            ms: excess.ms,
            stage: None,
            model: None,
            operation: Some(operation),
            finding,
        }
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
        // Where models are known only by their names, a worker with another name may run one too.
        let may_be_unnamed = !has_model
            && is_worker
            && step.is_leaf
            && node.remote()
            && !step.is_outgoing
            && self.roster.gpus.is_empty()
            && !self.hour.outline.inferred_models.is_empty();
        let hidden_queue =
            has_model && step.is_hop && crate::work::weight(self.hour, trace, self.query) > 1.0;
        // A model server that sends no spans is known only by the route that is asked of it.
        let is_untraced_model = step.is_leaf
            && step.is_outgoing
            && gpublame_trace::names::is_inference(&step.operation.name);
        if holds_gpu || unmapped || may_be_unnamed || hidden_queue || is_untraced_model {
            Cause::Unknown
        } else {
            Cause::NotGpu
        }
    }
}
