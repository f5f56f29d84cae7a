//! OTLP's protobuf messages to rows.

use base64::Engine;
use gpublame_telemetry::correlation::Link;
use gpublame_telemetry::{Attributes, Event, Kind, RawSpan, SpanId, TraceId};
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue, any_value};
use opentelemetry_proto::tonic::metrics::v1::{NumberDataPoint, number_data_point};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::{Span, status::StatusCode};
use prost::Message;
use serde_json::Value;

use super::wire::{Shape, bad, fields, is_modest, repeated, single};
use super::{Between, OVERSIZED, Point};
use crate::gpu::series::is_gpu_metric;
use crate::rows::Linked;
use crate::traces::{BAD_PARENT, BAD_SPAN_ID, BAD_TRACE_ID};
use crate::{Rows, Unreadable, json};

/// Decodes one span, point or resource. It is None if that is past the limits on size.
fn decode<M: Message + Default>(bytes: &[u8], shape: Shape) -> Result<Option<M>, Unreadable> {
    is_modest(bytes, shape).then(|| M::decode(bytes).map_err(bad)).transpose()
}

fn resource(group: &[u8]) -> Result<Attributes, Unreadable> {
    let resource: Resource = decode(single(group, 1)?, Shape::Resource)?
        .ok_or_else(|| format!("a resource has {OVERSIZED}"))?;
    Ok(attributes(resource.attributes))
}

/// Reads an `ExportTraceServiceRequest`.
pub fn traces<E: From<Unreadable>>(
    request: &[u8],
    rows: &mut Rows,
    between: Between<E>,
) -> Result<(), E> {
    for group in repeated(request, 1) {
        let group = group?;
        let resource = rows.resource(resource(group)?);
        for scope in repeated(group, 2) {
            for span in repeated(scope?, 2) {
                rows.span(&resource, decode(span?, Shape::Span)?.ok_or(OVERSIZED).and_then(raw));
                between(rows)?;
            }
        }
    }
    Ok(())
}

/// Reads an `ExportMetricsServiceRequest`. Points of other metrics are counted without being decoded.
pub fn metrics<E: From<Unreadable>>(
    request: &[u8],
    rows: &mut Rows,
    between: Between<E>,
) -> Result<(), E> {
    const GAUGE_AND_SUM: [u32; 2] = [5, 7];
    const HISTOGRAMS_AND_SUMMARY: [u32; 3] = [9, 10, 11];
    for group in repeated(request, 1) {
        let group = group?;
        let resource = resource(group)?;
        for scope in repeated(group, 2) {
            for metric in repeated(scope?, 2) {
                let metric = metric?;
                let name = std::str::from_utf8(single(metric, 1)?)
                    .map_err(|_| Unreadable::from("a metric's name is not UTF-8"))?;
                for (number, data) in fields(metric).flatten() {
                    if !GAUGE_AND_SUM.contains(&number) || !is_gpu_metric(name) {
                        let has_points = GAUGE_AND_SUM.contains(&number)
                            || HISTOGRAMS_AND_SUMMARY.contains(&number);
                        rows.tally.other_points +=
                            if has_points { repeated(data, 1).count() } else { 0 };
                        continue;
                    }
                    for bytes in repeated(data, 1) {
                        match decode(bytes?, Shape::Point)? {
                            Some(decoded) => point(decoded).read(name, &resource, rows),
                            None => rows.reject_point(OVERSIZED),
                        }
                        between(rows)?;
                    }
                }
            }
        }
    }
    Ok(())
}

/// Reads a message from a file, where nothing says which signal it holds.
///
/// The three signals share their outer field numbers. Within them, a span begins with its ids, a
/// metric has a name and data, and a log record has neither.
pub fn untagged(bytes: &[u8], rows: &mut Rows) -> Result<(), Unreadable> {
    let items = || {
        repeated(bytes, 1)
            .flatten()
            .flat_map(|group| repeated(group, 2).flatten())
            .flat_map(|scope| repeated(scope, 2).flatten())
    };
    let has = |item, number, test: fn(usize) -> bool| {
        single(item, number).is_ok_and(|field| test(field.len()))
    };
    let is_span = |item| {
        has(item, 1, |bytes| bytes == 16)
            && has(item, 2, |bytes| bytes == 8)
            && matches!(decode::<Span>(item, Shape::Span), Ok(Some(span)) if span.start_time_unix_nano > 0 || !span.name.is_empty())
    };
    let is_empty = || {
        bytes.is_empty()
            || (fields(bytes).all(|field| field.is_ok())
                && repeated(bytes, 1).next().is_some()
                && items().next().is_none())
    };
    match () {
        _ if items().any(is_span) => traces(bytes, rows, &mut |_| Ok(())),
        _ if items().any(|item| has(item, 1, |bytes| bytes > 0)) || is_empty() => {
            metrics(bytes, rows, &mut |_| Ok(()))
        }
        _ if LogsRequest::decode(bytes).is_ok_and(|logs| logs.holds_a_record()) => {
            rows.tally.log_batches += 1;
            Ok(())
        }
        _ => Err("it is not an OTLP protobuf message".into()),
    }
}

/// Just enough of OTLP's log messages to recognise them.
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

fn raw(span: Span) -> Result<Linked, &'static str> {
    let is_root = span.parent_span_id.iter().all(|&byte| byte == 0);
    let status = span.status.unwrap_or_default();
    let events = span.events.into_iter().map(|event| Event {
        name: event.name,
        time_ns: instant(event.time_unix_nano),
        attributes: attributes(event.attributes),
    });
    let links = span.links.iter().filter_map(|link| {
        Link::new(TraceId::from_bytes(&link.trace_id), SpanId::from_bytes(&link.span_id))
    });
    let raw = RawSpan {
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
    };
    Ok((raw, links.collect()))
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
        Some(any_value::Value::DoubleValue(x)) => json::double(x),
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
