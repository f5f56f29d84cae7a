//! Spans written by hand, as OTLP JSON.

use serde_json::{Value, json};

/// 2026-03-10T09:00:00Z. The tests' times count milliseconds from it.
pub const T0_MS: i64 = 1_773_133_200_000;

#[derive(Debug, Clone)]
pub struct Span {
    fields: Value,
    attributes: Vec<Value>,
    resource: Vec<Value>,
}

fn pair(key: &str, value: &str) -> Value {
    json!({"key": key, "value": {"stringValue": value}})
}

/// A span of the service `gateway`. A parent of 0 makes a root.
pub fn span(trace: i64, id: i64, parent: i64, name: &str, start_ms: i64, ms: i64) -> Span {
    let nanos = |ms: i64| ((T0_MS + ms) * 1_000_000).to_string();
    let fields = json!({
        "traceId": format!("{trace:032x}"), "spanId": format!("{id:016x}"), "parentSpanId": format!("{parent:016x}"),
        "name": name, "startTimeUnixNano": nanos(start_ms), "endTimeUnixNano": nanos(start_ms + ms),
    });
    Span { fields, attributes: vec![], resource: vec![pair("service.name", "gateway")] }
}

/// OTLP's kinds of span.
pub const INTERNAL: i64 = 1;
pub const SERVER: i64 = 2;
pub const CLIENT: i64 = 3;
pub const PRODUCER: i64 = 4;
pub const CONSUMER: i64 = 5;

impl Span {
    pub fn kind(self, kind: i64) -> Span {
        self.set("kind", kind)
    }

    pub fn failed(self) -> Span {
        self.set("status", json!({"code": 2}))
    }

    /// Links it to spans of other traces, each given as its trace and its id.
    pub fn links(self, targets: &[(i64, i64)]) -> Span {
        let link = |(trace, id): &(i64, i64)| json!({"traceId": format!("{trace:032x}"), "spanId": format!("{id:016x}")});
        self.set("links", Vec::from_iter(targets.iter().map(link)))
    }

    /// Adds events, each given as its name and its time.
    pub fn events(self, events: &[(&str, i64)]) -> Span {
        let event = |(name, ms): &(&str, i64)| json!({"name": name, "timeUnixNano": ((T0_MS + ms) * 1_000_000).to_string()});
        self.set("events", Vec::from_iter(events.iter().map(event)))
    }

    pub fn set(mut self, field: &str, value: impl Into<Value>) -> Span {
        self.fields[field] = value.into();
        self
    }

    pub fn attribute(mut self, key: &str, value: &str) -> Span {
        self.attributes.push(pair(key, value));
        self
    }

    pub fn model(self, model: &str) -> Span {
        self.attribute("kyc.model", model)
    }

    pub fn service(mut self, name: &str) -> Span {
        self.resource[0] = pair("service.name", name);
        self
    }

    pub fn resource(mut self, key: &str, value: &str) -> Span {
        self.resource.push(pair(key, value));
        self
    }

    pub fn request(&self) -> String {
        let mut span = self.fields.clone();
        span["attributes"] = self.attributes.clone().into();
        json!({"resourceSpans": [{"resource": {"attributes": self.resource}, "scopeSpans": [{"spans": [span]}]}]}).to_string()
    }
}

pub fn lines(spans: &[Span]) -> String {
    spans.iter().map(|span| span.request() + "\n").collect()
}

/// Spans as the body of one request to `serve`.
pub fn one_request(spans: &[Span]) -> String {
    let own = |span: &Span| {
        serde_json::from_str::<Value>(&span.request()).unwrap()["resourceSpans"][0].take()
    };
    json!({"resourceSpans": Vec::from_iter(spans.iter().map(own))}).to_string()
}
