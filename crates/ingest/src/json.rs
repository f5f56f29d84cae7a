//! JSON values in every spelling that telemetry uses.
//!
//! `opentelemetry-proto`'s own serde support refuses valid OTLP (empty lists, quoted doubles,
//! nulls), drops metric points in silence, and cannot read Tempo's dialect. So the readers here
//! take a number quoted or bare, and null as absent.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use gpublame_telemetry::{SpanId, TraceId};
use serde::de::{self, Deserialize, Deserializer, Visitor};
use serde_json::Value;

use crate::Unreadable;

/// A field for which null is the same as absent.
#[derive(Debug, Default)]
pub struct OrNull<T>(pub T);

impl<'de, T: Deserialize<'de> + Default> Deserialize<'de> for OrNull<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Ok(OrNull(Option::deserialize(from)?.unwrap_or_default()))
    }
}

/// A list that may be null.
pub type List<T> = OrNull<Vec<T>>;

/// A number, quoted or bare, that keeps all 64 bits of an integer.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub enum Number {
    #[default]
    Missing,
    Whole(i128),
    Real(f64),
}

impl Number {
    pub fn real(self) -> Option<f64> {
        match self {
            Number::Missing => None,
            Number::Whole(n) => Some(n as f64),
            Number::Real(x) => Some(x),
        }
    }

    /// The number times `unit`, saturating at the limits of an `i64`. A missing number is 0, as in protobuf.
    pub fn scaled(self, unit: i64) -> i64 {
        match self {
            Number::Missing => 0,
            Number::Whole(n) => {
                n.saturating_mul(unit.into()).clamp(i64::MIN.into(), i64::MAX.into()) as i64
            }
            Number::Real(x) => (x.trunc() as i64)
                .saturating_mul(unit)
                .saturating_add((x.fract() * unit as f64) as i64),
        }
    }
}

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Spellings;
        impl Visitor<'_> for Spellings {
            type Value = Number;
            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a number")
            }
            fn visit_unit<E>(self) -> Result<Number, E> {
                Ok(Number::Missing)
            }
            fn visit_i64<E>(self, n: i64) -> Result<Number, E> {
                Ok(Number::Whole(n.into()))
            }
            fn visit_u64<E>(self, n: u64) -> Result<Number, E> {
                Ok(Number::Whole(n.into()))
            }
            fn visit_f64<E>(self, x: f64) -> Result<Number, E> {
                Ok(Number::Real(x))
            }
            fn visit_str<E: de::Error>(self, text: &str) -> Result<Number, E> {
                let number =
                    text.parse().map(Number::Whole).or_else(|_| text.parse().map(Number::Real));
                // The text stays out of the message, which may reach a log.
                number.map_err(|_| {
                    E::custom("a string that is not a number stands where a number belongs")
                })
            }
        }
        from.deserialize_any(Spellings)
    }
}

/// A double as JSON. A whole one is written as an integer, since some SDKs have only doubles.
pub fn double(x: f64) -> Value {
    match serde_json::Number::from_f64(x) {
        Some(_) if x.fract() == 0.0 && x.abs() < 1e15 => (x as i64).into(),
        Some(number) => number.into(),
        None => x.to_string().into(),
    }
}

/// An attribute's value as text.
pub fn text(value: Value) -> String {
    match value {
        Value::String(text) => text,
        Value::Null => String::new(),
        Value::Number(x) if x.is_f64() => x.as_f64().map_or(Value::Null, double).to_string(),
        other => other.to_string(),
    }
}

/// Hex is also valid base64, so the length decides: 24 characters are base64, 32 are hex.
pub fn trace_id(text: &str) -> Option<TraceId> {
    base64(text, 24).map_or_else(|| TraceId::from_hex(text), |bytes| TraceId::from_bytes(&bytes))
}

/// As [`trace_id`], with 12 and 16 characters.
pub fn span_id(text: &str) -> Option<SpanId> {
    base64(text, 12).map_or_else(|| SpanId::from_hex(text), |bytes| SpanId::from_bytes(&bytes))
}

/// A parent's id. Empty or zero means a root; anything else unreadable is an error, because taking
/// it for a root would invent a verification.
pub fn parent_id(text: &str) -> Result<Option<SpanId>, &'static str> {
    let zero = text.bytes().all(|b| b == b'0') || text == "AAAAAAAAAAA=";
    if zero { Ok(None) } else { span_id(text).map(Some).ok_or(crate::traces::BAD_PARENT) }
}

fn base64(text: &str, padded_length: usize) -> Option<Vec<u8>> {
    let is_base64 = text.len() <= padded_length && !text.bytes().all(|b| b.is_ascii_hexdigit());
    let bare = is_base64.then(|| text.trim_end_matches('='))?;
    STANDARD_NO_PAD.decode(bare).or_else(|_| URL_SAFE_NO_PAD.decode(bare)).ok()
}

/// serde quotes the value that it did not expect, which may be personal data. This leaves its kind.
fn without_values(message: &str) -> String {
    const QUOTING: [&str; 4] =
        ["invalid type", "invalid value", "unknown variant", "unknown field"];
    if !QUOTING.iter().any(|start| message.starts_with(start)) {
        return message.into();
    }
    let (found, expected) = message.rsplit_once(", expected ").unwrap_or((message, "another"));
    let kind = found.split(['"', '`']).next().unwrap_or_default().trim_end();
    format!("{kind}, expected {expected}")
}

pub fn unreadable(error: &serde_json::Error) -> Unreadable {
    let message = error.to_string();
    let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
    let cause = if error.is_eof() {
        "it ends in the middle of a value".into()
    } else {
        without_values(cause)
    };
    Unreadable {
        line: Some(error.line()),
        cause: format!("bad JSON at column {}: {cause}", error.column()),
    }
}
