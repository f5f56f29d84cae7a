//! The rows that gpublame stores, and the definitions that its other crates share. It does no I/O.

pub mod columns;
pub mod conventions;
pub mod correlation;
pub mod dcgm;
mod endpoint;
pub mod filter;
pub mod frameworks;
pub mod frozen;
mod ids;
pub mod key;
pub mod mask;
pub mod recurrence;
pub mod relations;
pub mod retry;
mod sample;
mod sampling;
pub mod schema;
mod span;
pub mod stats;
pub mod text;
pub mod throttle;
pub mod time;
pub mod xid;

pub use ids::{SpanId, TraceId};
pub use sample::{Field, GpuId, GpuSample, Process, Values};
pub use span::{Attributes, Event, Kind, PhaseEvent, PhaseOffsets, RawSpan, Span, Text};

use serde::{Deserialize, Serialize};

/// Rows on their way to the store.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    /// Spans that have passed the [`filter::AttributeFilter`].
    pub spans: Vec<Span>,
    /// GPU samples.
    pub samples: Vec<GpuSample>,
}

impl Batch {
    /// The number of rows of both kinds.
    pub fn len(&self) -> usize {
        self.spans.len() + self.samples.len()
    }

    /// Whether there is no row.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Moves the rows of `other` to the end of this batch.
    pub fn append(&mut self, mut other: Batch) {
        self.spans.append(&mut other.spans);
        self.samples.append(&mut other.samples);
    }
}
