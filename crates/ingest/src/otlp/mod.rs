//! OTLP traces and metrics, as protobuf and as JSON.
//!
//! A request is walked, and only one span or point is decoded at a time. Decoded whole, two bytes
//! could become three hundred.

pub mod json;
mod json_request;
pub mod protobuf;
mod wire;

use gpublame_telemetry::Attributes;

use crate::gpu::series::{self, Labels};
use crate::{Rows, Unreadable};

/// The flag of a point that marks its series as stale.
const NO_RECORDED_VALUE: i64 = 1;
/// The most bytes in one span, point or resource, and the most attributes, events and nested values.
const MAX_ITEM_BYTES: usize = 16 << 20;
const MAX_VALUES: usize = 20_000;
const OVERSIZED: &str = "more than 16 MiB or 20,000 values";

/// Is called after each span and point, and may take the rows so far.
pub type Between<'a, E> = &'a mut dyn FnMut(&mut Rows) -> Result<(), E>;

/// What a request holds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Signal {
    /// Spans.
    Traces,
    /// Points, of which those about GPUs are kept.
    Metrics,
}

/// Reads the plain body of an export request.
pub fn read_request<E: From<Unreadable>>(
    signal: Signal,
    is_json: bool,
    body: &[u8],
    rows: &mut Rows,
    between: Between<E>,
) -> Result<(), E> {
    match signal {
        _ if body.is_empty() => Ok(()),
        _ if is_json => json_request::read(body, signal == Signal::Traces, rows, between),
        Signal::Traces => protobuf::traces(body, rows, between),
        Signal::Metrics => protobuf::metrics(body, rows, between),
    }
}

/// A point of a gauge or a sum.
pub(crate) struct Point {
    pub attributes: Attributes,
    pub time_ns: i64,
    pub value: Option<f64>,
    pub flags: i64,
}

impl Point {
    pub fn read(self, metric: &str, resource: &Attributes, rows: &mut Rows) {
        match series::resolve(metric, Labels { own: &self.attributes, resource }, rows.options) {
            _ if self.flags & NO_RECORDED_VALUE != 0 => {}
            Ok(Some(series)) => series.add(self.time_ns, self.value, rows),
            Ok(None) => rows.tally.other_points += 1,
            Err(reason) => rows.reject_point(reason),
        }
    }
}
