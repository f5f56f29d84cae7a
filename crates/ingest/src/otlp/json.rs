//! OTLP as JSON, with the dialects of Tempo and Grafana: base64 ids, enums by name, older keys.
//! Keys in snake case, as protobuf's own JSON printers can write them, are read too.

use gpublame_telemetry::correlation::Link;
use gpublame_telemetry::{Attributes, Event, Kind, RawSpan};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::Rows;
use crate::gpu::series::is_gpu_metric;
use crate::json::{self, List, Number, OrNull};
use crate::rows::Linked;
use crate::traces::{BAD_SPAN_ID, BAD_TRACE_ID};

type Text = OrNull<String>;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ResourceSpans {
    resource: OrNull<Resource>,
    #[serde(rename = "scopeSpans", alias = "scope_spans")]
    scopes: List<ScopeSpans>,
    #[serde(rename = "instrumentationLibrarySpans", alias = "instrumentation_library_spans")]
    libraries: List<ScopeSpans>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Resource {
    attributes: List<KeyValue>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct ScopeSpans {
    spans: List<Span>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Span {
    #[serde(alias = "traceId")]
    trace_id: Text,
    #[serde(alias = "spanId")]
    span_id: Text,
    #[serde(alias = "parentSpanId")]
    parent_span_id: Text,
    #[serde(alias = "traceState")]
    trace_state: Text,
    name: Text,
    kind: Value,
    #[serde(alias = "startTimeUnixNano")]
    start_time_unix_nano: Number,
    #[serde(alias = "endTimeUnixNano")]
    end_time_unix_nano: Number,
    attributes: List<KeyValue>,
    events: List<SpanEvent>,
    links: List<SpanLink>,
    status: OrNull<Status>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct SpanLink {
    #[serde(alias = "traceId")]
    trace_id: Text,
    #[serde(alias = "spanId")]
    span_id: Text,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct SpanEvent {
    name: Text,
    #[serde(alias = "timeUnixNano")]
    time_unix_nano: Number,
    attributes: List<KeyValue>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    code: Value,
    message: Text,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct KeyValue {
    key: Text,
    value: OrNull<AnyValue>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct AnyValue {
    #[serde(
        alias = "stringValue",
        alias = "bytesValue",
        alias = "boolValue",
        alias = "bool_value"
    )]
    string_value: Value,
    #[serde(alias = "intValue")]
    int_value: Number,
    #[serde(alias = "doubleValue")]
    double_value: Number,
    #[serde(alias = "arrayValue")]
    array_value: Option<Values<OrNull<AnyValue>>>,
    #[serde(alias = "kvlistValue")]
    kvlist_value: Option<Values<KeyValue>>,
}

#[derive(Debug, Deserialize)]
struct Values<T> {
    values: Option<Vec<T>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ResourceMetrics {
    resource: OrNull<Resource>,
    #[serde(
        rename = "scopeMetrics",
        alias = "scope_metrics",
        alias = "instrumentationLibraryMetrics"
    )]
    scopes: List<ScopeMetrics>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct ScopeMetrics {
    metrics: List<Metric>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Metric {
    name: Text,
    #[serde(alias = "sum")]
    gauge: Option<Points<Point>>,
    #[serde(alias = "exponentialHistogram", alias = "summary")]
    histogram: Option<Points<IgnoredAny>>,
}

#[derive(Debug, Deserialize)]
struct Points<T> {
    #[serde(rename = "dataPoints", alias = "data_points")]
    points: Option<Vec<T>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Point {
    attributes: List<KeyValue>,
    #[serde(alias = "timeUnixNano")]
    time_unix_nano: Number,
    #[serde(alias = "asDouble")]
    as_double: Number,
    #[serde(alias = "asInt")]
    as_int: Number,
    flags: Number,
}

impl ResourceSpans {
    pub fn read(self, rows: &mut Rows) {
        let resource = rows.resource(self.resource.0.attributes());
        for span in
            self.scopes.0.into_iter().chain(self.libraries.0).flat_map(|scope| scope.spans.0)
        {
            rows.span(&resource, span.raw());
        }
    }
}

impl ResourceMetrics {
    pub fn read(self, rows: &mut Rows) {
        let resource = self.resource.0.attributes();
        for metric in self.scopes.0.into_iter().flat_map(|scope| scope.metrics.0) {
            rows.tally.other_points +=
                metric.histogram.and_then(|other| other.points).map_or(0, |p| p.len());
            let points = metric.gauge.and_then(|gauge| gauge.points).unwrap_or_default();
            match is_gpu_metric(&metric.name.0) {
                true => {
                    points.into_iter().for_each(|point| point.read(&metric.name.0, &resource, rows))
                }
                false => rows.tally.other_points += points.len(),
            }
        }
    }
}

impl Resource {
    pub(super) fn attributes(self) -> Attributes {
        attributes(self.attributes)
    }
}

impl Point {
    pub(super) fn read(self, metric: &str, resource: &Attributes, rows: &mut Rows) {
        let (time_ns, value) =
            (self.time_unix_nano.scaled(1), self.as_double.real().or(self.as_int.real()));
        super::Point {
            attributes: attributes(self.attributes),
            time_ns,
            value,
            flags: self.flags.scaled(1),
        }
        .read(metric, resource, rows);
    }
}

impl Span {
    pub(super) fn raw(self) -> Result<Linked, &'static str> {
        let kind = json::text(self.kind);
        let status = self.status.0;
        let events = self.events.0.into_iter().map(|event| Event {
            name: event.name.0,
            time_ns: event.time_unix_nano.scaled(1),
            attributes: attributes(event.attributes),
        });
        let links = self.links.0.iter().filter_map(|link| {
            Link::new(json::trace_id(&link.trace_id.0), json::span_id(&link.span_id.0))
        });
        let raw = RawSpan {
            trace_id: json::trace_id(&self.trace_id.0).ok_or(BAD_TRACE_ID)?,
            span_id: json::span_id(&self.span_id.0).ok_or(BAD_SPAN_ID)?,
            parent: json::parent_id(&self.parent_span_id.0)?,
            follows: false,
            name: self.name.0,
            kind: kind.parse().map_or_else(|_| Kind::from_name(&kind), Kind::from_otlp),
            start_ns: self.start_time_unix_nano.scaled(1),
            end_ns: self.end_time_unix_nano.scaled(1),
            error: matches!(json::text(status.code).as_str(), "2" | "STATUS_CODE_ERROR" | "ERROR"),
            status_message: status.message.0,
            trace_state: self.trace_state.0,
            attributes: attributes(self.attributes),
            events: events.collect(),
        };
        Ok((raw, links.collect()))
    }
}

fn attributes(list: List<KeyValue>) -> Attributes {
    list.0.into_iter().map(|pair| (pair.key.0, json::text(pair.value.0.plain()))).collect()
}

impl AnyValue {
    /// serde_json refuses text nested more than 128 deep, which bounds the recursion.
    fn plain(self) -> Value {
        if let Some(list) = self.array_value {
            list.values.into_iter().flatten().map(|item| item.0.plain()).collect()
        } else if let Some(map) = self.kvlist_value {
            map.values
                .into_iter()
                .flatten()
                .map(|pair| (pair.key.0, pair.value.0.plain()))
                .collect()
        } else if self.int_value != Number::Missing {
            self.int_value.scaled(1).into()
        } else {
            self.double_value.real().map_or(self.string_value, json::double)
        }
    }
}
