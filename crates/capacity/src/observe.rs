//! What a plan rests on: the traces, calls and replicas of the window, or of its busiest hours.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use gpublame_attribution::Cause;
use gpublame_attribution::context::HourContext;
use gpublame_attribution::gpu::SampleJoin;
use gpublame_attribution::replicas::{self, ServedCall, weight};
use gpublame_attribution::roles::Role;
use gpublame_attribution::slowdowns::{Slowdown, Symptom};
use gpublame_attribution::traces;
use gpublame_telemetry::stats::median;
use gpublame_telemetry::time::{MINUTE, Window, ms};
use gpublame_telemetry::{Field, Values};
use gpublame_trace::{Name, ReplicaId};

use super::dependencies::{self, Edge};

/// A slowdown is left out of the service times from this ratio, over so many calls and so many standard
/// errors. Less is the tail of everyday variation, and leaving that out would flatter the model.
const FAULT_RATIO: f64 = 1.2;
const FAULT_CALLS: usize = 5;
const FAULT_STANDARD_ERRORS: f64 = 6.0;
/// A minute is degraded when so many of its verifications, and such a share, breach for a fault outside the models.
const DEGRADED_BREACHES: usize = 3;
const DEGRADED_SHARE: f64 = 0.1;

pub struct Call {
    pub served: ServedCall,
    /// Its index among the observed replicas.
    pub replica: usize,
    /// By the caller's clock, so that calls to different hosts can be put in order.
    pub sent_ns: i64,
    /// How many times slower an incident made its host work and its GPU work.
    pub slowed: [f64; 2],
}

pub struct Trace {
    pub start_ns: i64,
    pub weight: f64,
    /// None if it is only load, and no verification that the query selects.
    pub duration_ms: Option<f64>,
    pub calls: Range<usize>,
    pub edges: Vec<Edge>,
}

pub struct Replica {
    pub model: Name,
    pub process: String,
    /// Its pod or process, if it surely has one machine. With no GPU known, all its models are taken to share one.
    pub machine: Option<Name>,
    pub gpu: Option<Name>,
    pub card: Option<Name>,
    /// Its incidents, each with what it did to host work and to GPU work.
    pub incidents: Vec<(Window, [f64; 2])>,
}

#[derive(Default)]
pub struct Gpu {
    /// Utilisation and traced time, summed over the samples from outside incidents.
    pub busy: f64,
    pub traced: f64,
    pub used_mib: Option<f64>,
    pub usable_mib: Option<f64>,
}

/// Hours are given to [`Observed::add`] in order, and then [`Observed::finish`] is called.
#[derive(Default)]
pub struct Observed {
    /// The time that was read call by call.
    pub(crate) window: Window,
    /// By start.
    pub(crate) traces: Vec<Trace>,
    pub(crate) calls: Vec<Call>,
    pub(crate) replicas: Vec<Replica>,
    pub(crate) gpus: BTreeMap<Name, Gpu>,
    /// The minutes of incidents outside the models.
    pub(crate) degraded_minutes: BTreeSet<i64>,
    /// The window's other hours, each with its rate of verifications as a multiple of that in `window`.
    pub(crate) other_hours: Vec<(Window, f64)>,
    indexes: BTreeMap<(ReplicaId, Vec<Name>), usize>,
}

fn is_a_fault(context: &HourContext, slowdown: &Slowdown) -> bool {
    let usual =
        context.usual[context.work.replicas[slowdown.replica].calls[slowdown.calls.start]].as_ref();
    let spread = usual.map_or(1.0, |usual| {
        if slowdown.symptom == Symptom::Gpu { usual.alone.spread } else { usual.host.spread }
    });
    matches!(slowdown.symptom, Symptom::Gpu | Symptom::Host)
        && slowdown.ratio >= FAULT_RATIO
        && slowdown.calls.len() >= FAULT_CALLS
        && slowdown.ratio.ln() * (slowdown.calls.len() as f64).sqrt()
            >= FAULT_STANDARD_ERRORS * spread
}

impl Observed {
    /// Adds the traces and GPUs of an hour.
    pub fn add<J: SampleJoin>(&mut self, context: &HourContext, join: &J) -> Result<(), J::Error> {
        let verifications = context.selected().filter(|(_, role)| *role == Role::Verification);
        let verifications = Vec::from_iter(verifications.map(|(trace, _)| trace));
        self.add_traces(context, &verifications);
        self.add_gpus(context);

        let breaches = Vec::from_iter(
            verifications
                .iter()
                .copied()
                .filter(|trace| context.query.is_breach(trace.duration_ns)),
        );
        let mut degraded = BTreeMap::<i64, usize>::new();
        for (trace, blame) in breaches.iter().zip(context.blame_all(&breaches, join)?) {
            let is_outside_models = blame.model.is_none() && blame.finding.cause == Cause::NotGpu;
            *degraded.entry(trace.start_ns / MINUTE).or_default() += usize::from(
                is_outside_models
                    && !blame.finding.everyday
                    && blame.cured_ms < ms(trace.duration_ns),
            );
        }
        degraded.retain(|&minute, &mut breaches| {
            let all =
                || verifications.iter().filter(|trace| trace.start_ns / MINUTE == minute).count();
            breaches >= DEGRADED_BREACHES && breaches as f64 >= DEGRADED_SHARE * all() as f64
        });
        self.degraded_minutes.extend(degraded.into_keys());
        Ok(())
    }

    /// Cuts the window to the verifications. There is nothing to plan from without any.
    pub fn finish(mut self, other_hours: Vec<(Window, f64)>) -> Option<Observed> {
        self.traces.sort_by_key(|trace| trace.start_ns);
        let window = Window {
            since: self.verifications().next()?.start_ns,
            until: self.verifications().last()?.start_ns + 1,
        };
        self.traces.retain(|trace| window.contains(trace.start_ns));
        Some(Observed { window, other_hours, ..self })
    }

    fn add_traces(&mut self, context: &HourContext, verifications: &[&traces::Trace]) {
        let (work, hour, query) = (&context.work, context.hour, context.query);
        let faults = Vec::from_iter(
            context.slowdowns.iter().filter(|slowdown| is_a_fault(context, slowdown)),
        );
        let part = |slowdown: &Slowdown| usize::from(slowdown.symptom == Symptom::Gpu);
        let (mut indexes, mut slowed) =
            (vec![None; work.replicas.len()], vec![[1.0; 2]; work.served.len()]);
        for fault in &faults {
            let calls = &work.replicas[fault.replica].calls[fault.calls.clone()];
            calls.iter().for_each(|call| slowed[call.index()][part(fault)] = fault.ratio);
        }
        // The verifications that were sampled already stand for the traces whose callers were not.
        let (role, mut verifications) =
            (context.roots.roles(hour, query), verifications.iter().peekable());
        let is_weighted = hour.traces.iter().any(|trace| weight(hour, trace, query) > 1.0);
        for trace in hour
            .traces
            .iter()
            .filter(|trace| query.window.contains(trace.start_ns) && !trace.has_invalid_times)
        {
            let is_verification =
                verifications.next_if(|next| std::ptr::eq(**next, trace)).is_some();
            if !is_verification
                && (trace.calls().is_empty() || (is_weighted && role(trace) == Role::Unsampled))
            {
                continue;
            }
            let (first, (edges, sent)) = (self.calls.len(), dependencies::compile(context, trace));
            for (id, sent_ns) in trace.calls().filter_map(|call| work.id(call)).zip(sent) {
                let served = work.served[id].clone();
                let replica = *indexes[served.replica.index()]
                    .get_or_insert_with(|| self.index(work.replica_of(id)));
                self.calls.push(Call { served, replica, sent_ns, slowed: slowed[id.index()] });
            }
            let (weight, duration_ms) =
                (weight(hour, trace, query), is_verification.then(|| ms(trace.duration_ns)));
            self.traces.push(Trace {
                start_ns: trace.start_ns,
                weight,
                duration_ms,
                calls: first..self.calls.len(),
                edges,
            });
        }
        for (fault, replica) in
            faults.into_iter().filter_map(|fault| Some((fault, indexes[fault.replica.index()]?)))
        {
            let mut ratios = [1.0; 2];
            ratios[part(fault)] = fault.ratio;
            self.replicas[replica]
                .incidents
                .push((fault.during.intersect(Window::hour(context.number)), ratios));
        }
    }

    fn add_gpus(&mut self, context: &HourContext) {
        for name in BTreeSet::from_iter(
            context.work.replicas.iter().filter_map(|replica| replica.join.gpu()),
        ) {
            let gpu = self.gpus.entry(name.clone()).or_default();
            if let Some(fit) = context.gpus.usual_fit(name) {
                (gpu.busy, gpu.traced) =
                    (gpu.busy + fit.overall * fit.support, gpu.traced + fit.support);
            }
            let samples = context
                .gpus
                .readings(name)
                .spread(Window::hour(context.number).intersect(context.query.window), 100);
            let used = median(samples.iter().filter_map(|sample| sample.get(Field::VramUsed)));
            gpu.used_mib = used.into_iter().chain(gpu.used_mib).reduce(f64::max);
            gpu.usable_mib = samples.iter().find_map(Values::usable_mib).or(gpu.usable_mib);
        }
    }

    fn index(&mut self, replica: &replicas::Replica) -> usize {
        *self.indexes.entry((replica.site.clone(), replica.join.gpus.clone())).or_insert_with(
            || {
                let (model, process, gpu, card) = (
                    replica.model.clone(),
                    replica.site.process(),
                    replica.join.gpu().cloned(),
                    replica.card.clone(),
                );
                let machine = replica
                    .site
                    .is_one_machine()
                    .then(|| format!("{} {}", replica.site.service, replica.name).into());
                self.replicas.push(Replica {
                    model,
                    process,
                    machine,
                    gpu,
                    card,
                    incidents: vec![],
                });
                self.replicas.len() - 1
            },
        )
    }

    pub(crate) fn met_incident(&self, trace: &Trace) -> bool {
        self.degraded_minutes.contains(&(trace.start_ns / MINUTE))
            || self.calls[trace.calls.clone()].iter().any(|call| call.slowed != [1.0; 2])
    }

    pub(crate) fn verifications(&self) -> impl Iterator<Item = &Trace> {
        self.traces.iter().filter(|trace| trace.duration_ms.is_some())
    }
}
