//! OTLP's protobuf messages to rows.

use base64::Engine;
use gpublame_telemetry::{Attributes, Event, Kind, RawSpan, SpanId, TraceId};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue, any_value};
use opentelemetry_proto::tonic::metrics::v1::{NumberDataPoint, metric, number_data_point};
use opentelemetry_proto::tonic::trace::v1::{Span, status::StatusCode};
use prost::Message;
use serde_json::Value;

use super::Point;
use crate::traces::{BAD_PARENT, BAD_SPAN_ID, BAD_TRACE_ID};
use crate::{Rows, Unreadable, json};

pub fn traces(request: ExportTraceServiceRequest, rows: &mut Rows) {
    for group in request.resource_spans {
        let resource = rows.resource(attributes(group.resource.unwrap_or_default().attributes));
        for span in group.scope_spans.into_iter().flat_map(|scope| scope.spans) {
            rows.span(&resource, raw(span));
        }
    }
}

pub fn metrics(request: ExportMetricsServiceRequest, rows: &mut Rows) {
    for group in request.resource_metrics {
        let resource = attributes(group.resource.unwrap_or_default().attributes);
        for metric in group.scope_metrics.into_iter().flat_map(|scope| scope.metrics) {
            let (points, others) = match metric.data {
                Some(metric::Data::Gauge(gauge)) => (gauge.data_points, 0),
                Some(metric::Data::Sum(sum)) => (sum.data_points, 0),
                Some(metric::Data::Histogram(other)) => (vec![], other.data_points.len()),
                Some(metric::Data::ExponentialHistogram(other)) => {
                    (vec![], other.data_points.len())
                }
                Some(metric::Data::Summary(other)) => (vec![], other.data_points.len()),
                None => (vec![], 0),
            };
            rows.tally.other_points += others;
            super::read_metric(&metric.name, &resource, points.into_iter().map(point), rows);
        }
    }
}

/// Reads a message from a file, where nothing says which signal it holds.
///
/// The three signals share their outer field numbers and differ in the wire types within, so a
/// message decodes as its own signal only, or as one whose ids have the wrong length.
pub fn untagged(bytes: &[u8], rows: &mut Rows) -> Result<(), Unreadable> {
    if let Ok(request) = ExportTraceServiceRequest::decode(bytes) {
        let mut spans =
            request.resource_spans.iter().flat_map(|g| &g.scope_spans).flat_map(|s| &s.spans);
        if spans.any(|span| span.trace_id.len() == 16 && span.span_id.len() == 8) {
            traces(request, rows);
            return Ok(());
        }
    }
    match ExportMetricsServiceRequest::decode(bytes) {
        Ok(request) if bytes.is_empty() || !request.resource_metrics.is_empty() => {
            metrics(request, rows)
        }
        _ if LogsRequest::decode(bytes).is_ok_and(|logs| logs.holds_a_record()) => {
            rows.tally.log_batches += 1
        }
        _ => return Err("it is not an OTLP protobuf message".into()),
    }
    Ok(())
}

/// As much of OTLP's logs as tells them from other bytes.
#[derive(Message)]
struct LogsRequest {
    #[prost(message, repeated, tag = 1)]
    resources: Vec<LogsLevel<LogsLevel<LogRecord>>>,
}

#[derive(Message)]
struct LogsLevel<T: Message + Default + std::fmt::Debug> {
    #[prost(message, repeated, tag = 2)]
    inner: Vec<T>,
}

#[derive(Message)]
struct LogRecord {
    #[prost(fixed64, tag = 1)]
    time: u64,
}

impl LogsRequest {
    fn holds_a_record(&self) -> bool {
        self.resources
            .iter()
            .flat_map(|resource| &resource.inner)
            .any(|scope| !scope.inner.is_empty())
    }
}

fn instant(ns: u64) -> i64 {
    i64::try_from(ns).unwrap_or(i64::MAX)
}

fn raw(span: Span) -> Result<RawSpan, &'static str> {
    let is_root = span.parent_span_id.iter().all(|&byte| byte == 0);
    let status = span.status.unwrap_or_default();
    let events = span.events.into_iter().map(|event| Event {
        name: event.name,
        time_ns: instant(event.time_unix_nano),
        attributes: attributes(event.attributes),
    });
    Ok(RawSpan {
        trace_id: TraceId::from_bytes(&span.trace_id).ok_or(BAD_TRACE_ID)?,
        span_id: SpanId::from_bytes(&span.span_id).ok_or(BAD_SPAN_ID)?,
        parent: if is_root {
            None
        } else {
            Some(SpanId::from_bytes(&span.parent_span_id).ok_or(BAD_PARENT)?)
        },
        follows: false,
        name: span.name,
        kind: Kind::from_otlp(span.kind.into()),
        start_ns: instant(span.start_time_unix_nano),
        end_ns: instant(span.end_time_unix_nano),
        error: status.code == StatusCode::Error as i32,
        status_message: status.message,
        trace_state: span.trace_state,
        attributes: attributes(span.attributes),
        events: events.collect(),
    })
}

fn point(point: NumberDataPoint) -> Point {
    let value = point.value.map(|value| match value {
        number_data_point::Value::AsDouble(x) => x,
        number_data_point::Value::AsInt(n) => n as f64,
    });
    let time_ns = instant(point.time_unix_nano);
    Point { attributes: attributes(point.attributes), time_ns, value, flags: point.flags.into() }
}

fn attributes(list: Vec<KeyValue>) -> Attributes {
    list.into_iter().map(|pair| (pair.key, json::text(plain(pair.value)))).collect()
}

/// prost refuses messages nested more than 100 deep, which bounds the recursion.
fn plain(value: Option<AnyValue>) -> Value {
    match value.and_then(|value| value.value) {
        Some(any_value::Value::StringValue(text)) => text.into(),
        Some(any_value::Value::BoolValue(flag)) => flag.into(),
        Some(any_value::Value::IntValue(n)) => n.into(),
        Some(any_value::Value::DoubleValue(x)) => super::json::double(x),
        Some(any_value::Value::BytesValue(bytes)) => {
            base64::engine::general_purpose::STANDARD.encode(bytes).into()
        }
        Some(any_value::Value::ArrayValue(list)) => {
            list.values.into_iter().map(|item| plain(Some(item))).collect()
        }
        Some(any_value::Value::KvlistValue(map)) => {
            map.values.into_iter().map(|p| (p.key, plain(p.value))).collect()
        }
        _ => Value::Null,
    }
}
