//! Answers do not depend on the order, batching or repetition of the input.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::blame::{is_sick, samples, steady};
use crate::support::*;

fn input() -> Vec<String> {
    let traces = lines(&steady(|n| if is_sick(n) { 4000 } else { 1000 }));
    traces
        .lines()
        .chain(samples(0, "ocr-0", true).lines())
        .map(|line| format!("{line}\n"))
        .collect()
}

fn answers(batches: &[&[String]]) -> [serde_json::Value; 3] {
    let sandbox = Sandbox::new();
    for batch in batches {
        let (traces, samples): (Vec<_>, Vec<_>) =
            batch.iter().cloned().partition(|line| line.starts_with('{'));
        sandbox.write("traces", traces.concat());
        sandbox.write("samples", samples.concat());
        sandbox.run("import traces samples").ok();
        // Leaves reduced hours behind, which the next batch must outdate.
        sandbox.run("analyze").ok();
    }
    ["analyze", "breaches", "gpus"].map(|command| sandbox.json(command))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3, max_shrink_iters: 0, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn shuffled_split_and_repeated_input_gives_the_same_answers(
        lines in Just(input()).prop_shuffle(),
        cut in 300..3000usize,
        overlap in 0..300usize,
    ) {
        prop_assert_eq!(answers(&[&lines[..cut + overlap], &lines[cut..]]), answers(&[&input()]));
    }
}
