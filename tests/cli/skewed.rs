//! Whatever the clocks say and whichever spans are lost, a busy hour gets an answer.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::support::*;

const HOUR_MS: i64 = 3_600_000;
const PROBES: i64 = 8500;

/// How the telemetry of the gateway and of two workers is flawed.
#[derive(Debug)]
struct Flaws {
    /// Each worker's clock against the gateway's.
    skews_ms: [i64; 2],
    /// When a burst of a minute begins, which makes calls queue.
    burst_ms: i64,
    /// A cycle of spans, which says of each whether it is lost.
    lost: Vec<bool>,
}

fn flaws() -> impl Strategy<Value = Flaws> {
    let skew =
        || prop_oneof![-3000..3000i64, -HOUR_MS / 2..HOUR_MS / 2, -30 * HOUR_MS..30 * HOUR_MS];
    let burst = prop_oneof![Just(0), Just(HOUR_MS - 60_000), 0..HOUR_MS];
    let lost =
        (0.0..0.4).prop_flat_map(|share| prop::collection::vec(prop::bool::weighted(share), 101));
    ([skew(), skew()], burst, lost).prop_map(|(skews_ms, burst_ms, lost)| Flaws {
        skews_ms,
        burst_ms,
        lost,
    })
}

fn busy_hour(flaws: &Flaws) -> Vec<Span> {
    let burst = (flaws.burst_ms..flaws.burst_ms + 60_000).step_by(150);
    let mut arrivals = Vec::from_iter((0..HOUR_MS).step_by(6000).chain(burst));
    arrivals.sort();
    let mut free_ms = [0; 2];
    let mut spans = Vec::new();
    for (n, arrival) in (1..).zip(arrivals) {
        let replica = n as usize % 2;
        let start = free_ms[replica].max(arrival + 10);
        let end = start + 400 + n % 50;
        free_ms[replica] = end;
        let of_worker = |id, parent, name, from: i64, to: i64| {
            span(n, id, parent, name, from + flaws.skews_ms[replica], to - from)
                .service("worker")
                .resource("host.name", &format!("n{replica}"))
        };
        spans.extend([
            span(n, 1, 0, "verify", arrival, end + 20 - arrival).kind(SERVER),
            span(n, 2, 1, "read", arrival + 5, end - arrival).kind(CLIENT),
            of_worker(3, 2, "infer", arrival + 10, end).kind(SERVER).model("ocr"),
            of_worker(4, 3, "queue", arrival + 10, start),
            of_worker(5, 3, "inference", start, end),
        ]);
    }
    let mut lost = flaws.lost.iter().cycle();
    spans.retain(|_| lost.next() == Some(&false));
    let probe = |n| span(100_000 + n, 1, 0, "GET /healthz", n * HOUR_MS / PROBES, 1).kind(SERVER);
    spans.into_iter().chain((0..PROBES).map(probe)).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 8, max_shrink_iters: 0, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn skewed_clocks_and_lost_spans_in_a_busy_hour_get_an_answer_and_a_report(flaws in flaws()) {
        let sandbox = Sandbox::with(&busy_hour(&flaws));
        let found = sandbox.json("analyze --budget 2s");
        sandbox.run("report --budget 2s --out out").ok();
        let report: serde_json::Value = serde_json::from_str(&sandbox.read("out/report.json")).unwrap();
        prop_assert!(found["breaches"].as_u64() > Some(0));
        prop_assert_eq!(&report["verdict"], &found["verdict"]);
    }
}
