//! What a pass through the window counts, for the checkup and for each trial of a guess.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_attribution::context::HourContext;
use gpublame_attribution::replicas::weight;
use gpublame_attribution::roles::Role;
use gpublame_attribution::traces::Trace;
use gpublame_telemetry::stats::fraction;
use gpublame_telemetry::time::ms;
use gpublame_trace::{Name, Operation, SpanRole};

use super::Counts;
use crate::{Result, Session};

/// One service's calls, and how many of them have each thing.
#[derive(Debug, Default, Clone)]
pub struct Service {
    pub calls: usize,
    pub staged: usize,
    pub versioned: usize,
    pub batched: usize,
    pub queued: usize,
    /// The sums of its calls' waits and of their GPU work.
    pub wait_ms: f64,
    pub gpu_ms: f64,
    pub wait: usize,
    pub phases: usize,
    pub gpu: usize,
    pub several_gpus: usize,
    pub samples: usize,
    pub loose: usize,
    /// Its GPUs' utilisation does not follow its calls.
    pub misjoined: bool,
}

/// A kind of span outside all calls, which may be a call that nothing names.
#[derive(Debug, Default, Clone)]
pub struct Unnamed {
    pub spans: usize,
    pub stage: Name,
    /// Its process is entered from another here.
    pub is_entry: bool,
    /// The sums of their durations and of their own times.
    pub ms: f64,
    pub own_ms: f64,
}

/// The calls that have their server's span, and those that did not fail and lack it.
#[derive(Debug, Default, Clone)]
pub struct Hops {
    answered: usize,
    missing: usize,
}

impl Hops {
    pub fn missing_share(&self) -> f64 {
        fraction(self.missing, self.answered + self.missing)
    }
}

#[derive(Default, Clone)]
pub struct Notes {
    pub counts: Counts,
    pub with_models: usize,
    pub breaches: usize,
    pub inferred_models: usize,
    pub has_sessions: bool,
    /// The verifications of each root, and the traces of each hour.
    pub by_root: BTreeMap<Operation, usize>,
    pub by_hour: BTreeMap<i64, usize>,
    pub joins: BTreeMap<&'static str, usize>,
    pub services: BTreeMap<Name, Service>,
    pub unnamed: BTreeMap<Operation, Unnamed>,
    /// The names of spans within calls.
    pub inner_names: BTreeSet<Name>,
    /// The calls to traced servers in each stage.
    pub hops: BTreeMap<Name, Hops>,
    pub outlived_by_calls: usize,
    /// The GPUs whose readings stood still during calls, with the number of those calls.
    pub frozen: BTreeMap<String, usize>,
}

impl Session<'_> {
    pub(super) fn notes(&self) -> Result<Notes> {
        let mut notes = Notes {
            inferred_models: self.overview()?.summary.inferred_models.len(),
            ..Notes::default()
        };
        self.visit_in_order(&self.hours(gpublame_store::Table::Spans), |context| {
            notes.add(context);
            Ok(())
        })?;
        Ok(notes)
    }
}

impl Notes {
    /// A count over all services.
    pub fn sum(&self, part: fn(&Service) -> usize) -> usize {
        self.services.values().map(part).sum()
    }

    fn add(&mut self, context: &HourContext) {
        let hour = context.hour;
        for (trace, role) in context.selected() {
            let counts = &mut self.counts;
            counts.traces += 1;
            *self.by_hour.entry(context.number).or_default() += 1;
            self.has_sessions |= trace.is_session;
            counts.spans += trace.span_counts.spans as usize;
            counts.odd_spans += trace.span_counts.odd as usize;
            counts.conflicting_spans += trace.span_counts.conflicts as usize;
            counts.orphan_spans +=
                if trace.has_root { trace.span_counts.orphans as usize } else { 0 };
            counts.lost_roots += usize::from(!trace.has_root && role == Role::Unfinished);
            if role == Role::Verification {
                counts.verifications += 1;
                self.breaches += usize::from(context.query.is_breach(trace.duration_ns));
                *self.by_root.entry(hour.root_of(trace).clone()).or_default() += 1;
                counts.sampled_verifications +=
                    usize::from(weight(hour, trace, context.query) > 1.0);
                self.with_models += usize::from(!trace.calls().is_empty());
                self.outlived_by_calls += usize::from(
                    !trace.calls().is_empty()
                        && hour.nodes_of(trace).iter().all(|node| node.call().is_none()),
                );
                self.add_spans(context, trace);
            }
            let is_loose = trace.has_root
                && role == Role::Other
                && context.roots.servers_own.contains(hour.root_of(trace));
            for call in trace
                .calls()
                .filter_map(|call| context.work.id(call))
                .map(|call| &context.work.served[call])
            {
                let (replica, counts) = (&context.work.replicas[call.replica], &mut self.counts);
                let service = self.services.entry(replica.site.service.clone()).or_default();
                counts.calls += 1;
                counts.calls_without_context += usize::from(is_loose);
                *self.joins.entry(replica.joined_by()).or_default() += 1;
                service.calls += 1;
                service.loose += usize::from(is_loose);
                service.staged += usize::from(trace.staged);
                service.versioned +=
                    usize::from(context.work.kind(call).release.model_version.is_some());
                service.batched += usize::from(call.batch > 1);
                service.queued += usize::from(call.has_queued());
                service.wait_ms += call.wait_ms;
                service.gpu_ms += call.gpu_ms;
                service.wait += usize::from(call.wait_measured);
                service.phases += usize::from(call.split);
                service.several_gpus += usize::from(replica.join.gpus.len() > 1);
                let is_frozen =
                    |gpu: &&Name| context.gpus.readings(gpu).frozen.contains(call.start_ns);
                let frozen = replica.join.gpu().filter(is_frozen);
                frozen.into_iter().for_each(|gpu| {
                    *self.frozen.entry(context.inventory.label(gpu)).or_default() += 1
                });
                service.samples += usize::from(
                    frozen.is_none()
                        && replica
                            .join
                            .gpus
                            .iter()
                            .any(|gpu| context.gpus.sampled(gpu).contains(call.start_ns)),
                );
                if let Some(gpu) = replica.join.gpu() {
                    service.gpu += 1;
                    service.misjoined |= context.gpus.follows_the_calls(gpu) == Some(false);
                }
            }
        }
    }

    fn add_spans(&mut self, context: &HourContext, trace: &Trace) {
        let (hour, nodes) = (context.hour, context.hour.nodes_of(trace));
        for node in &nodes[1..] {
            let class = hour.class(node);
            if class.is_outgoing {
                let is_missing = class.role == SpanRole::Unanswered && !node.error();
                let hops = self.hops.entry(class.stage.clone()).or_default();
                hops.answered += usize::from(class.is_hop);
                hops.missing += usize::from(is_missing);
                self.counts.missing_server_spans += usize::from(is_missing);
                continue;
            }
            if node.call().is_some() {
                self.inner_names.extend(
                    (nodes[node.parent()].call() == node.call())
                        .then(|| class.operation.name.clone()),
                );
                continue;
            }
            let unnamed = self
                .unnamed
                .entry(class.operation.clone())
                .or_insert_with(|| Unnamed { stage: class.stage.clone(), ..Default::default() });
            unnamed.spans += 1;
            unnamed.ms += ms(node.duration_ns());
            unnamed.own_ms += node.self_ms();
            unnamed.is_entry |= node.remote();
        }
    }
}
