//! Zipkin's JSON, version 2.
//!
//! A server's span may share the id of its client's. That half gets an id of its own, derived from
//! the shared one so that a second import gives the same, and goes under the client with its
//! children.

use std::collections::{BTreeMap, HashMap, HashSet};

use gpublame_telemetry::{Attributes, Event, Kind, RawSpan, SpanId, TraceId};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{BAD_SPAN_ID, BAD_TRACE_ID, MICROSECOND, take, take_status};
use crate::Rows;
use crate::json::{self, List, Number, OrNull};

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Span {
    trace_id: String,
    id: String,
    parent_id: OrNull<String>,
    name: OrNull<String>,
    kind: OrNull<String>,
    timestamp: Number,
    duration: Number,
    shared: OrNull<bool>,
    local_endpoint: OrNull<Endpoint>,
    tags: OrNull<BTreeMap<String, serde_json::Value>>,
    annotations: List<Annotation>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Endpoint {
    service_name: OrNull<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Annotation {
    timestamp: Number,
    value: String,
}

/// Whether an item of a list is a Zipkin span.
pub fn is_span(item: &str) -> bool {
    #[derive(Deserialize)]
    struct Ids {
        #[serde(rename = "traceId")]
        _trace: IgnoredAny,
        #[serde(rename = "id")]
        _span: IgnoredAny,
    }
    item.starts_with('{') && serde_json::from_str::<Ids>(item).is_ok()
}

type Key = (Option<TraceId>, Option<SpanId>);

pub fn read(spans: Vec<Span>, rows: &mut Rows) {
    let spans = without_fragments(spans);
    let clients: HashSet<Key> = spans.iter().filter(|span| !span.shared.0).map(Span::key).collect();
    let halves = spans.iter().filter(|span| span.shared.0 && clients.contains(&span.key()));
    let servers: HashSet<(Key, String)> =
        halves.map(|span| (span.key(), span.service().to_owned())).collect();

    for span in spans {
        let (service, shared) = (span.service().to_owned(), span.shared.0);
        let is_server = |trace, id| servers.contains(&((Some(trace), id), service.clone()));
        let mut resource = vec![("service.name".to_owned(), service.clone())];
        let raw = span.raw().map(|mut raw| {
            if shared && is_server(raw.trace_id, Some(raw.span_id)) {
                (raw.parent, raw.span_id) = (Some(raw.span_id), server_half(raw.span_id));
            } else if is_server(raw.trace_id, raw.parent) {
                raw.parent = raw.parent.map(server_half);
            }
            // Zipkin has no resource, so exporters write its attributes as tags.
            let of_process = |(key, _): &mut (String, String)| {
                ["host.", "k8s."].iter().any(|p| key.starts_with(p))
            };
            resource.extend(raw.attributes.extract_if(.., of_process));
            (raw, vec![])
        });
        rows.span(&rows.resource(resource), raw);
    }
}

fn server_half(id: SpanId) -> SpanId {
    SpanId((id.0 ^ 0x5e27_e25e_27e2_5e27).max(1))
}

/// Folds late fragments, which repeat an id with no times, into the span that they add to.
fn without_fragments(spans: Vec<Span>) -> Vec<Span> {
    let (mut whole, fragments): (Vec<_>, Vec<_>) =
        spans.into_iter().partition(|s| s.timestamp != Number::Missing);
    let places =
        whole.iter().enumerate().map(|(at, span)| ((span.key(), span.service().to_owned()), at));
    let places: HashMap<_, _> = places.collect();
    for fragment in fragments {
        match places.get(&(fragment.key(), fragment.service().to_owned())) {
            Some(&at) => {
                whole[at].tags.0.extend(fragment.tags.0);
                whole[at].annotations.0.extend(fragment.annotations.0);
            }
            None => whole.push(fragment),
        }
    }
    whole
}

impl Span {
    fn key(&self) -> Key {
        (TraceId::from_hex(&self.trace_id), SpanId::from_hex(&self.id))
    }

    fn service(&self) -> &str {
        &self.local_endpoint.0.service_name.0
    }

    fn raw(self) -> Result<RawSpan, &'static str> {
        let (trace_id, span_id) = self.key();
        let mut tags: Attributes =
            self.tags.0.into_iter().map(|(key, value)| (key, json::text(value))).collect();
        let (error, status_message) = take_status(&mut tags);
        let event = |a: Annotation| Event {
            name: a.value,
            time_ns: a.timestamp.scaled(MICROSECOND),
            attributes: vec![],
        };
        let start_ns = self.timestamp.scaled(MICROSECOND);
        Ok(RawSpan {
            trace_id: trace_id.ok_or(BAD_TRACE_ID)?,
            span_id: span_id.ok_or(BAD_SPAN_ID)?,
            parent: json::parent_id(&self.parent_id.0)?,
            follows: false,
            name: self.name.0,
            kind: Kind::from_name(&self.kind.0),
            start_ns,
            end_ns: start_ns.saturating_add(self.duration.scaled(MICROSECOND)),
            error,
            status_message,
            trace_state: take(&mut tags, "w3c.tracestate").unwrap_or_default(),
            attributes: tags,
            events: self.annotations.0.into_iter().map(event).collect(),
        })
    }
}
