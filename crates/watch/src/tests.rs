//! The time for one trace grows no faster than its spans, whatever its shape.

use std::time::{Duration, Instant};

use gpublame_telemetry::time::HOUR;
use gpublame_telemetry::{Kind, Span, SpanId};
use gpublame_trace::Query;

use crate::{Rules, SETTLE_NS, Watch};

const START: i64 = 500_000 * HOUR;

/// For a span's id and the trace's size: its parent, name and kind, and whether it states a model.
type Shape = fn(u64, u64) -> (u64, &'static str, Kind, bool);

/// The least time of three runs in which a watch counts one trace of this shape.
fn time(shape: Shape, size: u64) -> Duration {
    let span = |id: u64| {
        let (parent, name, kind, is_call) = shape(id, size);
        Span {
            span_id: SpanId(id),
            parent: (id > 1).then_some(SpanId(parent)),
            start_ns: START + id as i64,
            duration_ns: HOUR * if id == 1 || kind == Kind::Consumer { 2 } else { 1 }
                - 2 * id as i64,
            name: if id == 1 { "verify" } else { name }.into(),
            kind,
            attributes: if is_call && id > 2 { r#"{"kyc.model":"m"}"# } else { "{}" }.into(),
            ..Default::default()
        }
    };
    let spans = Vec::from_iter((1..=size).map(span));
    let run = |_| {
        let mut watch = Watch::new(&Query::default(), &Rules::default(), SETTLE_NS);
        let began = Instant::now();
        watch.add(&spans, &[], START);
        watch.finish(START);
        assert_eq!(watch.traffic.verifications.all, 1.0);
        began.elapsed()
    };
    (0..3).map(run).min().unwrap()
}

#[test]
fn thirty_times_the_spans_take_far_less_than_nine_hundred_times_as_long() {
    let shapes: [Shape; 5] = [
        // A chain with a call at each level.
        |id, _| ((id - 1) - (id - 1) % 2 + u64::from(id == 2), "step", Kind::Internal, id % 2 == 1),
        // Calls that follow many siblings.
        |id, size| (1, "step", Kind::Internal, id > size / 2),
        // Phases that each state the model.
        |id, size| (2.min(id - 1), if id < size { "queue" } else { "step" }, Kind::Internal, true),
        // Messages that outlive their sender, side by side and in a chain.
        |id, _| (2.min(id - 1), "task", if id > 2 { Kind::Consumer } else { Kind::Server }, true),
        |id, _| (id - 1, "task", if id > 2 { Kind::Consumer } else { Kind::Server }, true),
    ];
    for (at, shape) in shapes.into_iter().enumerate() {
        let (small, large) = (time(shape, 2000), time(shape, 60_000));
        assert!(large < 300 * small, "shape {at}: {small:?} and {large:?}");
    }
}
