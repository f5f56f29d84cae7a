//! What ties a span to other traces: its links, and the keyed hashes of its keys.
//!
//! Both differ from span to span, while attributes repeat and are stored as dictionaries. So a
//! [`Span`](crate::Span) carries them as the last two entries of its attributes, and the store and
//! every reader take them off before they look the attributes up.

use std::borrow::Cow;
use std::fmt;

use crate::{SpanId, TraceId};

/// The attribute under which a span carries its links.
pub(crate) const LINKS: &str = "gpublame.links";
/// The attribute under which a span carries the hashes of its keys.
pub(crate) const KEYS: &str = "gpublame.keys";
/// The most links that are kept of one span. OpenTelemetry's SDKs have the same limit by default.
pub const MAX_LINKS: usize = 128;

/// A span's reference to a span of another trace.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Link {
    /// The other trace.
    pub trace_id: TraceId,
    /// The span in it.
    pub span_id: SpanId,
}

impl Link {
    /// The link to a span, if both of its ids are valid.
    pub fn new(trace_id: Option<TraceId>, span_id: Option<SpanId>) -> Option<Link> {
        Some(Link { trace_id: trace_id?, span_id: span_id? })
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.trace_id, self.span_id)
    }
}

/// A span's links and keys, as the store's columns of those names hold them.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub struct Correlation<'a> {
    /// `TRACE-SPAN` in hex for each link, with commas between them.
    pub links: Option<&'a str>,
    /// `ATTRIBUTE=HASH` for each key, with commas between them.
    pub keys: Option<&'a str>,
}

impl<'a> Correlation<'a> {
    /// Splits a span's attributes into those that many spans share, and its own links and keys.
    pub fn split(attributes: &'a str) -> (Cow<'a, str>, Correlation<'a>) {
        let Some(mut open) = attributes.strip_suffix('}') else {
            return (attributes.into(), Correlation::default());
        };
        let [keys, links] = [KEYS, LINKS].map(|name| {
            let (head, value) = open.strip_suffix('"')?.rsplit_once('"')?;
            let before = head.strip_suffix("\":")?.strip_suffix(name)?.strip_suffix('"')?;
            open = before.strip_suffix(',').or((before == "{").then_some(before))?;
            Some(value)
        });
        let found = Correlation { links, keys };
        (if found.is_empty() { attributes.into() } else { format!("{open}}}").into() }, found)
    }

    /// Appends the links and keys to a span's attributes. [`Correlation::split`] is the inverse.
    pub(crate) fn append_to(self, mut attributes: String) -> String {
        for (name, value) in [(LINKS, self.links), (KEYS, self.keys)] {
            if let Some(value) = value {
                attributes.pop();
                let comma = if attributes == "{" { "" } else { "," };
                attributes = format!(r#"{attributes}{comma}"{name}":"{value}"}}"#);
            }
        }
        attributes
    }

    /// Whether the span has neither links nor keys.
    pub fn is_empty(self) -> bool {
        self == Correlation::default()
    }

    pub(crate) fn each_link(self) -> impl Iterator<Item = Link> {
        self.links.unwrap_or_default().split(',').filter_map(|link| {
            let (trace, span) = link.split_once('-')?;
            Link::new(TraceId::from_hex(trace), SpanId::from_hex(span))
        })
    }

    /// Each hashed attribute, with the hash of its value.
    pub fn each_key(self) -> impl Iterator<Item = (&'a str, u64)> {
        self.keys.unwrap_or_default().split(',').filter_map(|pair| {
            let (attribute, hash) = pair.split_once('=')?;
            Some((attribute, u64::from_str_radix(hash, 16).ok()?))
        })
    }

    /// The hash of one attribute's value.
    pub fn key(self, attribute: &str) -> Option<u64> {
        self.each_key().find(|(name, _)| *name == attribute).map(|(_, hash)| hash)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_appended_comes_off_again() {
        for attributes in ["{}", r#"{"a":"b"}"#] {
            for (links, keys) in
                [(None, None), (Some("1-2"), None), (None, Some("k=3")), (Some("1-2"), Some("k=3"))]
            {
                let correlation = Correlation { links, keys };
                let both = correlation.append_to(attributes.into());
                assert!(serde_json::from_str::<serde_json::Value>(&both).is_ok(), "{both}");
                assert_eq!(Correlation::split(&both), (attributes.into(), correlation));
            }
        }
    }

    #[test]
    fn an_attribute_that_only_looks_like_a_link_is_none() {
        for (key, value) in [("x,\"gpublame.links", "1-2"), ("x", "\",\"gpublame.links\":\"1-2")] {
            assert!(Correlation::split(&serde_json::json!({key: value}).to_string()).1.is_empty());
        }
    }
}
