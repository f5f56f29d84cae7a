//! The spans of a run, each on its own host's clock.

use gpublame_telemetry::{Attributes, Event, Kind, RawSpan, SpanId, TraceId};
use rand::RngExt;

use crate::cluster::MODELS;
use crate::engine::{Call, HOP_S};
use crate::workload::DEPENDENCIES;
use crate::{FaultType, Simulation, Style, Telemetry, stream};

pub const ROOT: &str = "POST /v1/verifications";

const GATEWAY: usize = 0;
const MEDIA: usize = 1;
const FIRST_REPLICA: usize = 2;

/// A trace's spans, each with the place of its resource in [`resources`].
pub type Trace = Vec<(usize, RawSpan)>;

fn pairs(list: &[(&str, &str)]) -> Attributes {
    list.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

pub fn resources(simulation: &Simulation, style: Style) -> Vec<Attributes> {
    let process = |service, host: &str| {
        pairs(&[
            ("service.name", service),
            ("host.name", host),
            ("deployment.environment.name", "simulated"),
        ])
    };
    let workers = simulation.cluster.replicas.iter().map(|replica| {
        let gpu = &simulation.cluster.gpus[replica.gpu];
        let mut resource = process(MODELS[replica.model].service, &gpu.host());
        resource.extend(match style {
            Style::Sdk => pairs(&[("k8s.pod.name", &replica.pod), ("gpu.uuid", &gpu.uuid)]),
            Style::Triton => pairs(&[("k8s.pod.name", &replica.pod)]),
            Style::Bare => pairs(&[("gpu.index", &gpu.index.to_string())]),
        });
        resource
    });
    [process("kyc-gateway", "app-node-1"), process("media-store", "app-node-1")]
        .into_iter()
        .chain(workers)
        .collect()
}

/// The id of a verification's trace. Calls with no verification are numbered after them.
pub fn trace_id(simulation: &Simulation, number: usize) -> TraceId {
    TraceId(stream(simulation.scenario.seed, (1 << 32) + number as u64).random::<u128>() | 1)
}

/// Every trace that sampling keeps, in the order of their starts.
pub fn all(simulation: &Simulation, telemetry: Telemetry) -> impl Iterator<Item = Trace> {
    let verifications = simulation.workload.verifications.iter().map(|v| v.arrives_s).enumerate();
    let count = verifications.len();
    let extras =
        simulation.run.calls.iter().enumerate().filter(|(_, call)| call.verification.is_none());
    let mut starts: Vec<(usize, f64)> =
        verifications.chain(extras.map(|(at, call)| (count + at, call.sent_s))).collect();
    starts.sort_by(|a, b| a.1.total_cmp(&b.1));

    // OpenTelemetry's consistent sampling keeps a trace whose last 56 bits reach a threshold.
    let threshold = ((1.0 - telemetry.trace_share) * (1u64 << 56) as f64) as u64;
    let trace_state =
        if threshold == 0 { String::new() } else { format!("ot=th:{threshold:014x}") };
    starts.into_iter().filter_map(move |(number, _)| {
        let trace_id = trace_id(simulation, number);
        if (trace_id.0 as u64) & ((1 << 56) - 1) < threshold {
            return None;
        }
        let template = RawSpan { trace_id, trace_state: trace_state.clone(), ..Default::default() };
        let mut tracer = Tracer { simulation, style: telemetry.style, template, spans: Vec::new() };
        match number.checked_sub(count) {
            Some(call) => tracer.worker(None, &simulation.run.calls[call]),
            None => tracer.verification(number),
        }
        Some(tracer.spans)
    })
}

struct Tracer<'a> {
    simulation: &'a Simulation,
    style: Style,
    template: RawSpan,
    spans: Trace,
}

impl Tracer<'_> {
    fn clock(&self, resource: usize, seconds: f64) -> i64 {
        let cluster = &self.simulation.cluster;
        let skew = resource
            .checked_sub(FIRST_REPLICA)
            .map_or(0.0, |replica| cluster.skew_s[cluster.gpu_of(replica).node]);
        self.simulation.scenario.instant(seconds + skew)
    }

    fn add(
        &mut self,
        resource: usize,
        parent: Option<SpanId>,
        name: &str,
        kind: Kind,
        (start, end): (f64, f64),
    ) -> &mut RawSpan {
        let span_id = SpanId(
            stream(self.template.trace_id.0 as u64, self.spans.len() as u64).random::<u64>() | 1,
        );
        let (start_ns, end_ns) = (self.clock(resource, start), self.clock(resource, end));
        let span = RawSpan {
            span_id,
            parent,
            name: name.into(),
            kind,
            start_ns,
            end_ns,
            ..self.template.clone()
        };
        &mut self.spans.push_mut((resource, span)).1
    }

    fn stage(&mut self, root: SpanId, name: &str, times: (f64, f64), error: bool) -> SpanId {
        let labelled = self.style == Style::Sdk;
        let span = self.add(GATEWAY, Some(root), name, Kind::Client, times);
        span.error = error;
        if labelled {
            span.attributes = pairs(&[("kyc.stage", name)]);
        }
        span.span_id
    }

    fn verification(&mut self, number: usize) {
        let simulation = self.simulation;
        let outcome = &simulation.run.outcomes[number];
        let arrival = &simulation.workload.verifications[number];
        let times = (arrival.arrives_s, outcome.end_s);
        let root = self.add(GATEWAY, None, ROOT, Kind::Server, times);
        root.attributes =
            pairs(&[("http.response.status_code", if outcome.failed { "504" } else { "200" })]);
        if simulation.faults.iter().any(|fault| fault.kind == FaultType::HeavyInputs) {
            let client = if arrival.is_from_heavy_client() { "partner-api" } else { "mobile-app" };
            root.attributes.extend(pairs(&[("client.name", client)]));
        }
        root.error = outcome.failed;
        let root = root.span_id;

        for (at, (dependency, &(start, end))) in
            DEPENDENCIES.iter().zip(&outcome.dependencies).enumerate()
        {
            let client = self.stage(root, dependency.stage, (start, end), false);
            if at == 0 {
                self.add(
                    MEDIA,
                    Some(client),
                    "GET /media/{id}",
                    Kind::Server,
                    (start + HOP_S, end - HOP_S),
                );
            }
        }
        for call in outcome.calls.iter().map(|&call| &simulation.run.calls[call]) {
            let stage = MODELS[simulation.cluster.replicas[call.replica].model].stage;
            let times = (call.sent_s, call.answered_s.unwrap_or(call.done_s));
            let client = self.stage(root, stage, times, call.work.fails || call.timed_out());
            self.worker(Some(client), call);
        }
        self.add(
            GATEWAY,
            Some(root),
            "audit publish",
            Kind::Producer,
            (outcome.end_s - 0.002, outcome.end_s + 0.3),
        );
    }

    fn worker(&mut self, parent: Option<SpanId>, call: &Call) {
        let (style, resource) = (self.style, FIRST_REPLICA + call.replica);
        let model = MODELS[self.simulation.cluster.replicas[call.replica].model].name;
        let version = if call.new_version { "2" } else { "1" };
        let Some(arrived_s) = call.arrived_s else { return };
        let whole = (arrived_s, call.done_s);
        let name = if style == Style::Triton { "InferRequest" } else { "POST /infer" };
        let server = self.add(resource, parent, name, Kind::Server, whole);
        server.error = call.work.fails;
        let id = Some(server.span_id);
        match style {
            Style::Bare => {
                server.attributes = pairs(&[("model.name", model), ("model.version", version)])
            }
            Style::Sdk => {
                let batch = call.batch.to_string();
                server.attributes = pairs(&[
                    ("kyc.model", model),
                    ("kyc.model_version", version),
                    ("kyc.batch_size", &batch),
                ]);
                self.add(resource, id, "queue", Kind::Internal, (arrived_s, call.served_s));
                self.add(
                    resource,
                    id,
                    "preprocess",
                    Kind::Internal,
                    (call.served_s, call.on_gpu_s),
                );
                self.add(resource, id, "inference", Kind::Internal, (call.on_gpu_s, call.done_s));
            }
            Style::Triton => {
                let event = |(name, seconds): (&str, f64)| Event {
                    name: name.into(),
                    time_ns: self.clock(resource, seconds),
                    attributes: vec![],
                };
                let queued = vec![event(("QUEUE_START", arrived_s))];
                let computed = [
                    ("COMPUTE_START", call.served_s),
                    ("COMPUTE_INPUT_END", call.on_gpu_s),
                    ("COMPUTE_OUTPUT_START", call.done_s),
                    ("COMPUTE_END", call.done_s),
                ]
                .map(event);
                let request = self.add(resource, id, model, Kind::Server, whole);
                request.attributes =
                    pairs(&[("triton.model_name", model), ("triton.model_version", version)]);
                request.events = queued;
                let request = Some(request.span_id);
                self.add(
                    resource,
                    request,
                    "compute",
                    Kind::Server,
                    (call.served_s, call.done_s),
                )
                .events = computed.into();
            }
        }
    }
}
