use gpublame_telemetry::conventions::Mapping;
use gpublame_telemetry::time::{HOUR, MILLISECOND};
use gpublame_telemetry::{Kind, Span, SpanId};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::Tree;
use crate::End;
use crate::Vocabulary;

const START: i64 = 500_000 * HOUR;

/// Any parent at all: none, itself, a descendant, or a span that never came.
fn any_span() -> impl Strategy<Value = Span<&'static str>> {
    let texts = |choices: &'static [&'static str]| proptest::sample::select(choices);
    let names = texts(&["a", "queue", "inference"]);
    let attributes =
        texts(&["{}", r#"{"kyc.model":"m"}"#, r#"{"kyc.model":"n"}"#, r#"{"kyc.stage":"s"}"#]);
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

fn placed(spans: &[Span<&str>]) -> (Vec<crate::SpanRow>, Vocabulary) {
    let mut vocabulary = Vocabulary::new(&Mapping::default());
    (
        spans
            .iter()
            .map(|span| span.with_texts(|kind, text| vocabulary.place(kind, text)))
            .collect(),
        vocabulary,
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_critical_path_sums_to_the_root_on_any_tree(mut rows in proptest::collection::vec(any_span(), 1..14)) {
        (1..).zip(&mut rows).for_each(|(id, row)| row.span_id = SpanId(id));
        let (rows, vocabulary) = placed(&rows);
        for end in [End::Root, End::LastSpan, End::Span("a".into())] {
            let tree = Tree::grow(&rows, &vocabulary, &end);
            prop_assert!(tree.branches.iter().all(|branch| branch.path_ns >= 0));
            prop_assert_eq!(tree.branches.iter().map(|branch| branch.path_ns).sum::<i64>(), tree.root().duration_ns());
            prop_assert_eq!(tree.branches.len() + tree.strays.len(), rows.len());
        }
    }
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
    let (rows, vocabulary) = placed(&(1..=50_000).map(link).collect::<Vec<_>>());
    let tree = Tree::grow(&rows, &vocabulary, &End::Root);
    assert_eq!(tree.branches.iter().map(|branch| branch.path_ns).sum::<i64>(), HOUR - 2);
}
