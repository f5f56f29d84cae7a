//! Counting live: its time for large traces, and its result however the spans arrive.

use std::time::{Duration, Instant};

use gpublame_telemetry::time::{HOUR, MILLISECOND, SECOND};
use gpublame_telemetry::{Kind, Span, SpanId, TraceId};
use gpublame_trace::Query;
use rand::prelude::*;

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

/// Verifications at a gateway and a model server that both leak their context: each request is recorded
/// beneath the one before it on its connection. Each span comes with the time at which it is exported.
fn leaked_traffic(count: u64, rng: &mut StdRng) -> Vec<(i64, Span)> {
    const EXPORT_NS: i64 = 5 * SECOND;
    let phases = [(); 2].map(|()| rng.random_range(0..EXPORT_NS));
    let mut connections = [[None::<(TraceId, SpanId)>; 3]; 2];
    let mut exports = Vec::new();
    for n in 1..=count {
        let mut caller = (TraceId(n.into()), None);
        for (hop, (service, name)) in
            [("gateway", "POST /check"), ("reader", "POST /infer")].into_iter().enumerate()
        {
            let (id, margin_ns) = (SpanId(10 * n + 2 * hop as u64), hop as i64 * 10 * MILLISECOND);
            let connection = &mut connections[hop][rng.random_range(0..3)];
            let leaked = connection.filter(|_| rng.random_bool(0.8));
            let (trace_id, parent) = leaked.map_or(caller, |(trace, span)| (trace, Some(span)));
            *connection = Some((trace_id, id));
            let served = Span {
                trace_id,
                span_id: id,
                parent,
                start_ns: START + n as i64 * SECOND + margin_ns,
                duration_ns: 500 * MILLISECOND - 2 * margin_ns,
                name: name.into(),
                service: service.into(),
                kind: if leaked.is_some() { Kind::Internal } else { Kind::Server },
                attributes: r#"{"http.method":"POST"}"#.into(),
                resource: format!(r#"{{"service.name":"{service}"}}"#).into(),
                ..Default::default()
            };
            let client = (hop == 0).then(|| Span {
                span_id: SpanId(id.0 + 1),
                parent: Some(id),
                start_ns: served.start_ns + 5 * MILLISECOND,
                duration_ns: served.duration_ns - 10 * MILLISECOND,
                name: "POST".into(),
                kind: Kind::Client,
                ..served.clone()
            });
            caller = (trace_id, Some(SpanId(id.0 + 1)));
            for span in [served].into_iter().chain(client) {
                let end_ns = span.start_ns + span.duration_ns;
                exports.push((end_ns + (phases[hop] - end_ns).rem_euclid(EXPORT_NS), span));
            }
        }
    }
    exports
}

#[test]
fn requests_under_a_leaked_context_count_once_however_their_exports_fall() {
    for seed in 0..100 {
        let mut exports = leaked_traffic(40, &mut StdRng::seed_from_u64(seed));
        let mut watch = Watch::new(&Query::default(), &Rules::default(), SETTLE_NS);
        for clock in (0..180).map(|second| START + second * SECOND) {
            let due = exports.extract_if(.., |(at, _)| *at <= clock).map(|(_, span)| span);
            watch.add(&Vec::from_iter(due), &[], clock);
            watch.tick(clock);
        }
        assert_eq!(watch.traffic.verifications.all, 40.0, "seed {seed}");
    }
}

#[test]
fn requests_that_share_a_trace_are_counted_when_the_watch_ends() {
    let exports = leaked_traffic(40, &mut StdRng::seed_from_u64(0));
    let spans = Vec::from_iter(exports.into_iter().map(|(_, span)| span));
    let mut watch = Watch::new(&Query::default(), &Rules::default(), SETTLE_NS);
    let clock = START + 50 * SECOND;
    watch.add(&spans, &[], clock);
    watch.finish(clock);
    assert_eq!(watch.traffic.verifications.all, 40.0);
}
