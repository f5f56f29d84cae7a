//! The JSON of the console exporters of OpenTelemetry's Python SDK, which is not OTLP.

use std::collections::BTreeMap;

use gpublame_telemetry::correlation::Link;
use gpublame_telemetry::time::nanos;
use gpublame_telemetry::{Attributes, Event, Kind, RawSpan, SpanId, TraceId};
use serde::Deserialize;
use serde_json::Value;

use super::{BAD_SPAN_ID, BAD_TRACE_ID};
use crate::Rows;
use crate::json::{self, List, Number, OrNull};
use crate::otlp::Point;
use crate::rows::Linked;

type Text = OrNull<String>;
type Map = OrNull<BTreeMap<String, Value>>;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Span {
    name: Text,
    context: OrNull<Context>,
    kind: Text,
    parent_id: Text,
    start_time: Text,
    end_time: Text,
    status: OrNull<Status>,
    attributes: Map,
    events: List<SpanEvent>,
    links: List<SpanLink>,
    resource: Map,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Context {
    trace_id: Text,
    span_id: Text,
    trace_state: Text,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    status_code: Text,
    description: Text,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct SpanEvent {
    name: Text,
    timestamp: Text,
    attributes: Map,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct SpanLink {
    context: OrNull<Context>,
}

fn attributes(map: impl IntoIterator<Item = (String, Value)>) -> Attributes {
    map.into_iter().map(|(key, value)| (key, json::text(value))).collect()
}

/// Older versions of the SDK write a resource's attributes with nothing around them.
fn resource(OrNull(mut map): Map) -> Attributes {
    match map.remove("attributes") {
        Some(Value::Object(inner)) => attributes(inner),
        _ => attributes(map),
    }
}

fn hex(id: &Text) -> &str {
    id.0.trim_start_matches("0x")
}

fn time(text: &Text) -> Result<i64, &'static str> {
    text.0.parse().map(nanos).map_err(|_| "a time that cannot be read")
}

/// Turns Python's `['{key=ot, value=th:8}']` into the header's `ot=th:8`.
fn trace_state(text: &str) -> String {
    let pairs = text
        .split("{key=")
        .skip(1)
        .filter_map(|pair| Some(pair.rsplit_once('}')?.0.replacen(", value=", "=", 1)));
    Vec::from_iter(pairs).join(",")
}

impl Span {
    pub fn read(mut self, rows: &mut Rows) {
        let resource = rows.resource(resource(std::mem::take(&mut self.resource)));
        rows.span(&resource, self.raw());
    }

    fn raw(self) -> Result<Linked, &'static str> {
        let (context, status) = (self.context.0, self.status.0);
        let event = |event: SpanEvent| {
            let time_ns = time(&event.timestamp)?;
            Ok(Event { name: event.name.0, time_ns, attributes: attributes(event.attributes.0) })
        };
        let links = self.links.0.iter().map(|link| &link.context.0).filter_map(|to| {
            Link::new(TraceId::from_hex(hex(&to.trace_id)), SpanId::from_hex(hex(&to.span_id)))
        });
        let raw = RawSpan {
            trace_id: TraceId::from_hex(hex(&context.trace_id)).ok_or(BAD_TRACE_ID)?,
            span_id: SpanId::from_hex(hex(&context.span_id)).ok_or(BAD_SPAN_ID)?,
            parent: json::parent_id(hex(&self.parent_id))?,
            follows: false,
            name: self.name.0,
            kind: Kind::from_name(self.kind.0.trim_start_matches("SpanKind.")),
            start_ns: time(&self.start_time)?,
            end_ns: time(&self.end_time)?,
            error: status.status_code.0.trim().eq_ignore_ascii_case("error"),
            status_message: status.description.0,
            trace_state: trace_state(&context.trace_state.0),
            attributes: attributes(self.attributes.0),
            events: self.events.0.into_iter().map(event).collect::<Result<_, &str>>()?,
        };
        Ok((raw, links.collect()))
    }
}

/// One export of metrics. Each level has only one of the lists.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Metrics {
    #[serde(rename = "resource_metrics", alias = "scope_metrics", alias = "metrics")]
    inner: List<Metrics>,
    resource: Map,
    name: Text,
    data: OrNull<Data>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Data {
    data_points: List<DataPoint>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct DataPoint {
    attributes: Map,
    time_unix_nano: Number,
    value: Number,
}

impl Metrics {
    pub fn read(self, rows: &mut Rows) {
        for group in self.inner.0 {
            let resource = resource(group.resource);
            for metric in group.inner.0.into_iter().flat_map(|scope| scope.inner.0) {
                for point in metric.data.0.data_points.0 {
                    let (time_ns, value) = (point.time_unix_nano.scaled(1), point.value.real());
                    Point { attributes: attributes(point.attributes.0), time_ns, value, flags: 0 }
                        .read(&metric.name.0, &resource, rows);
                }
            }
        }
    }
}
