//! OTLP traces and metrics, as protobuf and as JSON.

pub mod json;
pub mod protobuf;

use gpublame_telemetry::Attributes;

use crate::Rows;
use crate::gpu::series::{self, Labels};

/// The flag of a point that marks its series as stale.
const NO_RECORDED_VALUE: i64 = 1;

/// A point of a gauge or a sum.
struct Point {
    attributes: Attributes,
    time_ns: i64,
    value: Option<f64>,
    flags: i64,
}

/// Reads one metric's points. Those of other metrics are counted without being decoded.
fn read_metric(
    name: &str,
    resource: &Attributes,
    points: impl Iterator<Item = Point>,
    rows: &mut Rows,
) {
    if !series::is_gpu_metric(name) {
        rows.tally.other_points += points.count();
        return;
    }
    for point in points.filter(|point| point.flags & NO_RECORDED_VALUE == 0) {
        match series::resolve(name, Labels { own: &point.attributes, resource }, rows.options) {
            Ok(Some(series)) => series.add(point.time_ns, point.value, rows),
            Ok(None) => rows.tally.other_points += 1,
            Err(reason) => rows.reject_point(reason),
        }
    }
}
