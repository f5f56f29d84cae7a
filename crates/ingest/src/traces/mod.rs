//! The trace formats other than OTLP.

pub mod console;
pub mod jaeger;
pub mod zipkin;

pub const BAD_TRACE_ID: &str = "no valid trace id";
pub const BAD_SPAN_ID: &str = "no valid span id";
pub const BAD_PARENT: &str = "a parent id that is not valid";

/// Both formats count in microseconds.
const MICROSECOND: i64 = 1000;

/// Removes the tag that stands for a field of OTLP, and gives its value.
fn take(tags: &mut gpublame_telemetry::Attributes, key: &str) -> Option<String> {
    tags.iter().position(|(name, _)| name == key).map(|at| tags.remove(at).1)
}

/// Removes the tags that hold a span's status, and says whether it failed, and with what words.
fn take_status(tags: &mut gpublame_telemetry::Attributes) -> (bool, String) {
    let error = take(tags, "error").filter(|value| value != "false");
    let code = take(tags, "otel.status_code");
    let failed = error.is_some() || code.is_some_and(|code| code == "ERROR");
    let message = take(tags, "otel.status_description").or(error.filter(|text| text != "true"));
    (failed, message.unwrap_or_default())
}
