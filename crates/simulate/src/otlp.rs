//! A simulation as OTLP JSON lines, one request a line, as a Collector's file exporter writes them.

use std::collections::BTreeMap;
use std::io::{self, Write};

use gpublame_telemetry::{Attributes, Field, GpuId, GpuSample, RawSpan, Values};
use serde_json::{Value, json};

use crate::{Simulation, Telemetry, gpu_samples, traces};

const TRACES_A_LINE: usize = 50;
const SAMPLES_A_LINE: usize = 1000;

const DCGM_NAMES: [(Field, &str); 9] = [
    (Field::Util, "DCGM_FI_DEV_GPU_UTIL"),
    (Field::VramUsed, "DCGM_FI_DEV_FB_USED"),
    (Field::VramFree, "DCGM_FI_DEV_FB_FREE"),
    (Field::Temp, "DCGM_FI_DEV_GPU_TEMP"),
    (Field::Power, "DCGM_FI_DEV_POWER_USAGE"),
    (Field::SmClock, "DCGM_FI_DEV_SM_CLOCK"),
    (Field::PowerLimit, "DCGM_FI_DEV_POWER_MGMT_LIMIT"),
    (Field::ThrottleReasons, "DCGM_FI_DEV_CLOCKS_EVENT_REASONS"),
    (Field::Xid, "DCGM_FI_DEV_XID_ERRORS"),
];

fn write_lines<T>(
    mut items: impl Iterator<Item = T>,
    a_line: usize,
    out: &mut dyn Write,
    request: impl Fn(Vec<T>) -> Value,
) -> io::Result<()> {
    loop {
        let line: Vec<T> = items.by_ref().take(a_line).collect();
        if line.is_empty() {
            return Ok(());
        }
        out.write_all((request(line).to_string() + "\n").as_bytes())?;
    }
}

/// Writes the traces.
pub fn write_traces(
    simulation: &Simulation,
    telemetry: Telemetry,
    out: &mut dyn Write,
) -> io::Result<()> {
    let resources = traces::resources(simulation, telemetry.style);
    write_lines(traces::all(simulation, telemetry), TRACES_A_LINE, out, |traces| {
        let mut by_resource: BTreeMap<usize, Vec<Value>> = BTreeMap::new();
        for (resource, raw) in traces.into_iter().flatten() {
            by_resource.entry(resource).or_default().push(span(raw));
        }
        let group = |(at, spans): (usize, _)| json!({"resource": {"attributes": attributes(&resources[at])}, "scopeSpans": [{"spans": spans}]});
        json!({"resourceSpans": by_resource.into_iter().map(group).collect::<Value>()})
    })
}

/// Writes the GPU samples under dcgm-exporter's names. A shared GPU is repeated for each pod.
pub fn write_samples(
    simulation: &Simulation,
    telemetry: Telemetry,
    out: &mut dyn Write,
) -> io::Result<()> {
    write_lines(gpu_samples::all(simulation, telemetry), SAMPLES_A_LINE, out, |samples| {
        let mut by_gpu: BTreeMap<(&GpuId, Option<&String>), Vec<&GpuSample>> = BTreeMap::new();
        for sample in &samples {
            for pod in sample.pods.iter().map(Some).chain(sample.pods.is_empty().then_some(None)) {
                by_gpu.entry((&sample.id, pod)).or_default().push(sample);
            }
        }
        json!({"resourceMetrics": by_gpu.into_iter().map(|((_, pod), samples)| gpu(pod, &samples)).collect::<Value>()})
    })
}

fn gpu(pod: Option<&String>, samples: &[&GpuSample]) -> Value {
    let GpuSample { id, card, .. } = samples[0];
    let labels = [
        ("UUID", id.uuid.clone()),
        ("Hostname", id.host.clone()),
        ("gpu", id.index.map(|index| index.to_string())),
        ("modelName", card.clone()),
        ("pod", pod.cloned()),
    ];
    let labels: Attributes =
        labels.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect();
    let metrics = DCGM_NAMES.iter().filter(|(field, _)| samples[0].get(*field).is_some()).map(|&(field, name)| {
        let point = |sample: &&GpuSample| json!({"timeUnixNano": sample.time_ns.to_string(), "asDouble": sample.get(field)});
        json!({"name": name, "gauge": {"dataPoints": samples.iter().map(point).collect::<Value>()}})
    });
    json!({"resource": {"attributes": attributes(&labels)}, "scopeMetrics": [{"metrics": metrics.collect::<Value>()}]})
}

fn attributes(pairs: &Attributes) -> Value {
    pairs.iter().map(|(key, value)| json!({"key": key, "value": {"stringValue": value}})).collect()
}

fn span(raw: RawSpan) -> Value {
    let mut span = json!({
        "traceId": raw.trace_id,
        "spanId": raw.span_id,
        "name": raw.name,
        "kind": raw.kind as u8,
        "startTimeUnixNano": raw.start_ns.to_string(),
        "endTimeUnixNano": raw.end_ns.to_string(),
    });
    let event = |event: &gpublame_telemetry::Event| json!({"name": event.name, "timeUnixNano": event.time_ns.to_string()});
    let optional = [
        ("parentSpanId", raw.parent.map(|id| json!(id))),
        ("traceState", (!raw.trace_state.is_empty()).then(|| json!(raw.trace_state))),
        ("attributes", (!raw.attributes.is_empty()).then(|| attributes(&raw.attributes))),
        ("events", (!raw.events.is_empty()).then(|| raw.events.iter().map(event).collect())),
        ("status", raw.error.then(|| json!({"code": 2}))),
    ];
    for (key, value) in optional.into_iter().filter_map(|(key, value)| Some((key, value?))) {
        span[key] = value;
    }
    span
}
