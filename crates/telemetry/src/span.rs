//! A span as a format hands it over ([`RawSpan`]) and as it is stored ([`Span`]).

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{SpanId, TraceId};

/// Keys and values. Every value is text: `7` and `"7"` are the same attribute.
pub type Attributes = Vec<(String, String)>;

/// The role of a span in a call between processes.
#[derive(
    Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[allow(missing_docs)]
pub enum Kind {
    #[default]
    Unspecified,
    Internal,
    Server,
    Client,
    Producer,
    Consumer,
}

impl Kind {
    const ALL: [Kind; 6] = [
        Kind::Unspecified,
        Kind::Internal,
        Kind::Server,
        Kind::Client,
        Kind::Producer,
        Kind::Consumer,
    ];

    /// The kind with this number in OTLP.
    pub fn from_otlp(number: i64) -> Kind {
        usize::try_from(number).ok().and_then(|n| Kind::ALL.get(n).copied()).unwrap_or_default()
    }

    /// Reads `client`, `CLIENT` or `SPAN_KIND_CLIENT`.
    pub fn from_name(name: &str) -> Kind {
        let name = name.strip_prefix("SPAN_KIND_").unwrap_or(name);
        Kind::ALL
            .into_iter()
            .find(|kind| kind.name().eq_ignore_ascii_case(name))
            .unwrap_or_default()
    }

    /// The name in the store.
    pub fn name(self) -> &'static str {
        match self {
            Kind::Unspecified => "unspecified",
            Kind::Internal => "internal",
            Kind::Server => "server",
            Kind::Client => "client",
            Kind::Producer => "producer",
            Kind::Consumer => "consumer",
        }
    }
}

/// The span events with which Triton divides a request into phases.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum PhaseEvent {
    QueueStart,
    ComputeStart,
    ComputeInputEnd,
    ComputeOutputStart,
    ComputeEnd,
}

impl PhaseEvent {
    /// The name of each event and of its column in the store, in the order of [`Span::marks`].
    pub const NAMES: [(&str, &str); 5] = [
        ("QUEUE_START", "queue_start_ns"),
        ("COMPUTE_START", "compute_start_ns"),
        ("COMPUTE_INPUT_END", "compute_input_end_ns"),
        ("COMPUTE_OUTPUT_START", "compute_output_start_ns"),
        ("COMPUTE_END", "compute_end_ns"),
    ];
}

/// Something that happened during a span.
#[derive(Debug, Default, Clone, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct Event {
    pub name: String,
    pub time_ns: i64,
    pub attributes: Attributes,
}

/// A span as it arrived. It may hold personal data, so only the allow-list can make a [`Span`] of it.
#[derive(Debug, Default, Clone, PartialEq)]
#[allow(missing_docs)]
pub struct RawSpan {
    pub trace_id: TraceId,
    pub span_id: SpanId,
    pub parent: Option<SpanId>,
    /// The parent did not wait for this span (Jaeger's `FOLLOWS_FROM`).
    pub follows: bool,
    pub name: String,
    pub kind: Kind,
    pub start_ns: i64,
    pub end_ns: i64,
    pub error: bool,
    pub status_message: String,
    pub trace_state: String,
    pub attributes: Attributes,
    pub events: Vec<Event>,
}

/// Nanoseconds from a span's start to each [`PhaseEvent`].
pub type PhaseOffsets = [Option<i64>; PhaseEvent::NAMES.len()];

/// One of the text fields of a [`Span`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Text {
    Name,
    Service,
    Attributes,
    Resource,
    DroppedKeys,
}

/// A stored span. Its times are as they arrived; skew is corrected on reading.
///
/// Many spans share few texts, so a `Span<u32>` holds the texts' indexes in an interner instead.
#[derive(Debug, Default, Clone, PartialEq, PartialOrd, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Span<T = Arc<str>> {
    pub trace_id: TraceId,
    pub span_id: SpanId,
    pub parent: Option<SpanId>,
    pub follows: bool,
    pub name: T,
    pub service: T,
    pub kind: Kind,
    pub start_ns: i64,
    pub duration_ns: i64,
    /// Its timestamps are invalid. Such a span is stored, and never counts as a breach.
    pub odd: bool,
    pub error: bool,
    /// How many spans this one stands for, where its tracestate says.
    pub weight: Option<f64>,
    /// The offsets of its phase events. It is None when the span has no such event.
    pub marks: Option<Box<PhaseOffsets>>,
    /// The kept attributes, as a JSON object with sorted keys, and then any [`crate::correlation`].
    pub attributes: T,
    /// The kept attributes of the resource, as a JSON object with sorted keys.
    pub resource: T,
    /// The keys whose values were dropped, as a JSON list.
    pub dropped_keys: T,
}

impl Span {
    /// The length of its texts together.
    pub fn text_bytes(&self) -> usize {
        [&self.name, &self.service, &self.attributes, &self.resource, &self.dropped_keys]
            .iter()
            .map(|text| text.len())
            .sum()
    }
}

impl<T> Span<T> {
    /// The order of a trace's spans, both in the store and among siblings. Ties are broken by duration
    /// before the random id, so that traces of one kind have one order.
    #[inline]
    pub fn order(&self) -> (i64, i64, SpanId) {
        (self.start_ns, self.duration_ns, self.span_id)
    }

    /// Nanoseconds from the span's start to the [`PhaseEvent`] with this index.
    pub fn mark(&self, mark: usize) -> Option<i64> {
        self.marks.as_ref()?[mark]
    }

    /// A copy of the span with each text field passed through `convert`.
    pub fn with_texts<'a, U>(&'a self, mut convert: impl FnMut(Text, &'a T) -> U) -> Span<U> {
        Span {
            trace_id: self.trace_id,
            span_id: self.span_id,
            parent: self.parent,
            follows: self.follows,
            name: convert(Text::Name, &self.name),
            service: convert(Text::Service, &self.service),
            kind: self.kind,
            start_ns: self.start_ns,
            duration_ns: self.duration_ns,
            odd: self.odd,
            error: self.error,
            weight: self.weight,
            marks: self.marks.clone(),
            attributes: convert(Text::Attributes, &self.attributes),
            resource: convert(Text::Resource, &self.resource),
            dropped_keys: convert(Text::DroppedKeys, &self.dropped_keys),
        }
    }
}
