//! The JSON of Jaeger's query API and of its UI's download.

use std::collections::HashMap;

use gpublame_telemetry::correlation::Link;
use gpublame_telemetry::filter::Resource;
use gpublame_telemetry::{Attributes, Event, Kind, RawSpan, SpanId, TraceId};
use serde::Deserialize;

use super::{BAD_SPAN_ID, BAD_TRACE_ID, MICROSECOND, take, take_status};
use crate::Rows;
use crate::json::{self, List, Number, OrNull};
use crate::rows::Linked;

/// A process's id means something only within its trace.
pub type Processes = OrNull<HashMap<String, Process>>;

#[derive(Debug, Deserialize)]
pub struct Trace {
    spans: List<Span>,
    #[serde(default)]
    processes: Processes,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Process {
    service_name: String,
    tags: List<Tag>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Span {
    #[serde(rename = "traceID")]
    trace_id: String,
    #[serde(rename = "spanID")]
    span_id: String,
    #[serde(rename = "parentSpanID")]
    parent_span_id: OrNull<String>,
    operation_name: OrNull<String>,
    references: List<Reference>,
    start_time: Number,
    duration: Number,
    tags: List<Tag>,
    logs: List<Log>,
    #[serde(rename = "processID")]
    process_id: OrNull<String>,
    process: Option<Process>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Reference {
    #[serde(rename = "refType")]
    kind: String,
    #[serde(rename = "traceID")]
    trace_id: String,
    #[serde(rename = "spanID")]
    span_id: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Tag {
    key: String,
    value: serde_json::Value,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Log {
    timestamp: Number,
    fields: List<Tag>,
}

impl Trace {
    pub fn new(spans: Vec<Span>, processes: Processes) -> Trace {
        Trace { spans: OrNull(spans), processes }
    }

    pub fn read(self, rows: &mut Rows) {
        let processes =
            self.processes.0.into_iter().map(|(id, process)| (id, process.resource(rows)));
        let processes: HashMap<String, Resource> = processes.collect();
        let unknown = rows.resource(vec![]);
        for mut span in self.spans.0 {
            let own = span.process.take().map(|process| process.resource(rows));
            let resource = own.as_ref().or(processes.get(&span.process_id.0)).unwrap_or(&unknown);
            rows.span(resource, span.raw());
        }
    }
}

impl Process {
    fn resource(self, rows: &Rows) -> Resource {
        let mut tags = attributes(self.tags);
        tags.push(("service.name".into(), self.service_name));
        rows.resource(tags)
    }
}

impl Span {
    fn raw(self) -> Result<Linked, &'static str> {
        let trace_id = TraceId::from_hex(&self.trace_id).ok_or(BAD_TRACE_ID)?;
        let in_trace = |r: &&Reference| {
            r.trace_id.is_empty() || TraceId::from_hex(&r.trace_id) == Some(trace_id)
        };
        let reference =
            self.references.0.iter().filter(in_trace).min_by_key(|r| r.kind != "CHILD_OF");
        let mut tags = attributes(self.tags);
        let (error, status_message) = take_status(&mut tags);
        let events = self.logs.0.into_iter().map(|log| {
            let mut attributes = attributes(log.fields);
            let name = take(&mut attributes, "event").or_else(|| take(&mut attributes, "message"));
            Event {
                name: name.unwrap_or_default(),
                time_ns: log.timestamp.scaled(MICROSECOND),
                attributes,
            }
        });
        let start_ns = self.start_time.scaled(MICROSECOND);
        // Jaeger has a link as a reference to another trace.
        let links = self.references.0.iter().filter_map(|r| {
            Link::new(TraceId::from_hex(&r.trace_id), SpanId::from_hex(&r.span_id))
        });
        let raw = RawSpan {
            trace_id,
            span_id: SpanId::from_hex(&self.span_id).ok_or(BAD_SPAN_ID)?,
            parent: json::parent_id(reference.map_or(&self.parent_span_id.0, |r| &r.span_id))?,
            follows: reference.is_some_and(|r| r.kind == "FOLLOWS_FROM"),
            name: self.operation_name.0,
            kind: Kind::from_name(&take(&mut tags, "span.kind").unwrap_or_default()),
            start_ns,
            end_ns: start_ns.saturating_add(self.duration.scaled(MICROSECOND)),
            error,
            status_message,
            trace_state: take(&mut tags, "w3c.tracestate").unwrap_or_default(),
            attributes: tags,
            events: events.collect(),
        };
        Ok((raw, links.collect()))
    }
}

fn attributes(tags: List<Tag>) -> Attributes {
    tags.0.into_iter().map(|tag| (tag.key, json::text(tag.value))).collect()
}
