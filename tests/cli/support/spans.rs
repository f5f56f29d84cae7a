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

impl Span {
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
