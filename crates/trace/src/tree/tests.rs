use gpublame_telemetry::conventions::Mapping;
use gpublame_telemetry::time::{HOUR, MILLISECOND};
use gpublame_telemetry::{Kind, Span, SpanId};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Shapes, Tree};
use crate::End;
use crate::Interner;

const START: i64 = 500_000 * HOUR;

/// Any parent at all: none, itself, a descendant, or a span that never came.
fn any_span() -> impl Strategy<Value = Span<&'static str>> {
    let texts = |choices: &'static [&'static str]| proptest::sample::select(choices);
    let names = texts(&["a", "queue", "inference", "POST", "a http send"]);
    let attributes = texts(&[
        "{}",
        r#"{"kyc.model":"m"}"#,
        r#"{"kyc.model":"n"}"#,
        r#"{"kyc.stage":"s"}"#,
        r#"{"host.name":"z"}"#,
        r#"{"http.status_code":"202"}"#,
        r#"{"http.method":"POST","server.address":"p","url.template":"/predict"}"#,
    ]);
    let resources = texts(&["{}", r#"{"host.name":"x"}"#, r#"{"host.name":"y"}"#]);
    (0..16u64, -50..100i64, 0..200i64, 0..6i64, 0..12, names, attributes, resources).prop_map(
        |(parent, start, length, kind, flaw, name, attributes, resource)| Span {
            parent: (parent > 0).then_some(SpanId(parent)),
            start_ns: if flaw == 0 { 0 } else { START + start * MILLISECOND },
            duration_ns: length * MILLISECOND,
            kind: Kind::from_otlp(kind),
            odd: flaw == 0,
            follows: flaw == 1,
            error: flaw == 2,
            name,
            attributes,
            resource,
            ..Default::default()
        },
    )
}

fn placed(spans: &[Span<&str>]) -> (Vec<crate::SpanRow>, Interner) {
    let mut interner = Interner::new(&Mapping::default());
    (
        spans.iter().map(|span| span.with_texts(|kind, text| interner.place(kind, text))).collect(),
        interner,
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_critical_path_sums_to_the_root_on_any_tree(mut rows in proptest::collection::vec(any_span(), 1..14)) {
        (1..).zip(&mut rows).for_each(|(id, row)| row.span_id = SpanId(id));
        let (rows, interner) = placed(&rows);
        for end in [End::Root, End::LastSpan, End::Span("a".into())] {
            let tree = Tree::grow(&rows, &interner, &end);
            prop_assert!(tree.branches.iter().all(|node| node.path_ns >= 0));
            prop_assert_eq!(tree.branches.iter().map(|node| node.path_ns).sum::<i64>(), tree.root().duration_ns());
            prop_assert_eq!(tree.branches.len() + tree.strays.len() + tree.left_out, rows.len());
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// Each trace is the one before it with another span's times, and now and then its other fields too.
    #[test]
    fn a_remembered_shape_gives_the_tree_that_grows_afresh(
        mut trace in proptest::collection::vec(any_span(), 2..9),
        changes in proptest::collection::vec((0..8usize, 0..14, any_span()), 20),
    ) {
        let mut spans = Vec::new();
        for (at, field, other) in changes {
            let count = trace.len();
            let span = &mut trace[at % count];
            match field {
                0 => span.attributes = other.attributes,
                1 => span.resource = other.resource,
                2 => span.kind = other.kind,
                3 => *span = other,
                4 => span.parent = other.parent,
                5 => (span.error, span.follows) = (other.error, other.follows),
                _ => (span.start_ns, span.duration_ns, span.odd) = (other.start_ns, other.duration_ns, other.odd),
            }
            for (id, span) in (1..).zip(&trace) {
                // Mostly a whole tree, whose root outlasts the others.
                let parent = span.parent.filter(|_| id > 1).map(|parent| SpanId(1 + parent.0 % id));
                let duration_ns = span.duration_ns + i64::from(id == 1) * 200 * MILLISECOND;
                spans.push(Span { span_id: SpanId(id), parent, duration_ns, ..span.clone() });
            }
        }
        let (rows, interner) = placed(&spans);
        for end in [End::Root, End::LastSpan] {
            let mut shapes = Shapes::<()>::default();
            for rows in rows.chunks(trace.len()) {
                let ((remembered, _), fresh) = (shapes.grow(rows, &interner, &end), Tree::grow(rows, &interner, &end));
                prop_assert_eq!(derived(&remembered), derived(&fresh));
            }
        }
    }
}

/// All that a tree holds.
fn derived(tree: &Tree) -> String {
    format!("{tree:?}")
}

#[test]
fn a_trace_that_only_looks_like_the_one_before_it_gets_its_own_tree() {
    let span = |id: u64, parent: u64, name, start_ms: i64, kind| Span {
        span_id: SpanId(id),
        parent: (parent > 0).then_some(SpanId(parent)),
        start_ns: START + start_ms * MILLISECOND,
        duration_ns: (100 - 2 * start_ms) * MILLISECOND,
        name,
        kind,
        attributes: "{}",
        resource: "{}",
        ..Default::default()
    };
    let usual = [
        span(1, 0, "verify", 0, Kind::Server),
        span(2, 1, "check", 5, Kind::Internal),
        span(3, 1, "check", 10, Kind::Internal),
        Span {
            attributes: r#"{"http.method":"GET","server.address":"a"}"#,
            ..span(4, 2, "GET", 20, Kind::Client)
        },
        span(5, 1, "verify http send", 40, Kind::Internal),
    ];
    let changes: [fn(&mut [Span<&str>; 5]); 8] = [
        |spans| spans[3].parent = Some(SpanId(3)),
        |spans| spans[3].parent = Some(SpanId(5)),
        |spans| spans[3].parent = Some(SpanId(9)),
        |spans| spans[3].attributes = r#"{"http.method":"GET","server.address":"b"}"#,
        |spans| spans[3].error = true,
        |spans| spans[3].resource = r#"{"host.name":"x"}"#,
        |spans| spans[2].start_ns = START,
        |spans| spans[2].span_id = SpanId(2),
    ];
    for (number, change) in changes.into_iter().enumerate() {
        let mut other = usual.clone();
        change(&mut other);
        let (rows, interner) =
            placed(&[&usual, &usual, &other, &other, &usual, &other].map(Clone::clone).concat());
        let mut shapes = Shapes::<()>::default();
        for rows in rows.chunks(usual.len()) {
            let fresh = derived(&Tree::grow(rows, &interner, &End::Root));
            assert_eq!(derived(&shapes.grow(rows, &interner, &End::Root).0), fresh, "{number}");
        }
    }
}

#[test]
fn a_shape_is_known_again_at_other_times_unless_they_change_its_stages() {
    let span = |id: u64, parent: u64, name, start_ms: i64, ms: i64| Span {
        span_id: SpanId(id),
        parent: (parent > 0).then_some(SpanId(parent)),
        start_ns: START + start_ms * MILLISECOND,
        duration_ns: ms * MILLISECOND,
        name,
        attributes: if name == "read" { r#"{"kyc.model":"m"}"# } else { "{}" },
        resource: "{}",
        ..Default::default()
    };
    let trace = |lookup_start_ms| {
        [
            span(1, 0, "verify", 0, 100),
            span(2, 1, "checks", 0, 80),
            span(3, 2, "read", 0, 40),
            span(4, 2, "lookup", lookup_start_ms, 20),
            span(5, 1, "decide", 80, 20),
        ]
    };
    let (rows, interner) = placed(&[50, 10, 55, 15].map(trace).concat());
    let mut shapes = Shapes::default();
    let mut seen = Vec::new();
    for (number, rows) in rows.chunks(5).enumerate() {
        let (tree, note) = shapes.grow(rows, &interner, &End::Root);
        seen.push((&**interner.name(tree.branches[2].stage), *note.get_or_insert(number)));
    }
    assert_eq!(seen, [("checks", 0), ("read", 1), ("checks", 0), ("read", 1)]);
}

#[test]
fn a_chain_of_any_depth_needs_no_stack() {
    let link = |id: u64| Span {
        span_id: SpanId(id),
        parent: (id > 1).then(|| SpanId(id - 1)),
        start_ns: START + id as i64,
        duration_ns: HOUR - 2 * id as i64,
        ..Default::default()
    };
    let (rows, interner) = placed(&(1..=50_000).map(link).collect::<Vec<_>>());
    let tree = Tree::grow(&rows, &interner, &End::Root);
    assert_eq!(tree.branches.iter().map(|node| node.path_ns).sum::<i64>(), HOUR - 2);
}
