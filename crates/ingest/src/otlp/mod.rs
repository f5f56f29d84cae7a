//! OTLP traces and metrics, as protobuf and as JSON.
//!
//! A request is walked, and only one span or point is decoded at a time. Decoded whole, two bytes
//! could become three hundred.

pub mod json;
pub mod json_request;
pub mod protobuf;
mod wire;

use gpublame_telemetry::Attributes;

use crate::Rows;
use crate::gpu::series::{self, Labels};

/// The flag of a point that marks its series as stale.
const NO_RECORDED_VALUE: i64 = 1;
/// The most bytes in one span, point or resource, and the most attributes, events and nested values.
const MAX_ITEM_BYTES: usize = 16 << 20;
const MAX_VALUES: usize = 20_000;
const OVERSIZED: &str = "more than 16 MiB or 20,000 values";

/// Is called after each span and point, and may take the rows so far.
pub type Between<'a, E> = &'a mut dyn FnMut(&mut Rows) -> Result<(), E>;

/// A point of a gauge or a sum.
struct Point {
    attributes: Attributes,
    time_ns: i64,
    value: Option<f64>,
    flags: i64,
}

impl Point {
    fn read(self, metric: &str, resource: &Attributes, rows: &mut Rows) {
        match series::resolve(metric, Labels { own: &self.attributes, resource }, rows.options) {
            _ if self.flags & NO_RECORDED_VALUE != 0 => {}
            Ok(Some(series)) => series.add(self.time_ns, self.value, rows),
            Ok(None) => rows.tally.other_points += 1,
            Err(reason) => rows.reject_point(reason),
        }
    }
}
