//! `plan`, against small queues that are worked out here and share no code with it.

use serde_json::Value;

use crate::support::*;

/// Seeded numbers from 0 to 1.
struct Dice(u64);

impl Dice {
    fn roll(&mut self) -> f64 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        ((self.0 >> 11) as f64 + 0.5) / (1u64 << 53) as f64
    }

    /// Random moments in milliseconds: for each stretch, so many at so many a second.
    fn arrivals(&mut self, stretches: &[(usize, f64)]) -> Vec<i64> {
        let rates = stretches.iter().flat_map(|&(count, rate)| std::iter::repeat_n(rate, count));
        let times = rates.scan(0.0, |now, rate| {
            *now -= 1000.0 * self.roll().ln() / rate;
            Some(*now as i64)
        });
        times.collect()
    }

    /// Within a fifth of a time.
    fn about(&mut self, ms: f64) -> i64 {
        (ms * (0.8 + 0.4 * self.roll())) as i64
    }
}

/// A call's arrival, start and end.
type Served = [i64; 3];

/// First come, first served by some workers. `work` gives a call's time from its start.
fn queue(arrivals: &[i64], workers: usize, mut work: impl FnMut(i64) -> i64) -> Vec<Served> {
    let mut free = vec![0; workers];
    let serve = |&arrival: &i64| {
        let worker = free.iter_mut().min().unwrap();
        let start = arrival.max(*worker);
        *worker = start + work(start);
        [arrival, start, *worker]
    };
    arrivals.iter().map(serve).collect()
}

/// Each call needs 100 steps, and a step takes 10 ms and 0.4 ms more for each call in it.
fn running_batch(arrivals: &[i64]) -> Vec<Served> {
    let (mut now, mut next, mut running, mut served) = (0.0, 0, Vec::new(), Vec::new());
    while served.len() < arrivals.len() {
        if running.is_empty() {
            now = f64::max(now, arrivals[next] as f64);
        }
        while arrivals.get(next).is_some_and(|&arrival| arrival as f64 <= now) {
            running.push((arrivals[next], 100));
            next += 1;
        }
        now += 10.0 + 0.4 * running.len() as f64;
        running.iter_mut().for_each(|call| call.1 -= 1);
        served
            .extend(running.extract_if(.., |call| call.1 == 0).map(|it| [it.0, it.0, now as i64]));
    }
    served
}

fn p95(served: &[Served]) -> f64 {
    let mut times = Vec::from_iter(served.iter().map(|call| call[2] - call[0]));
    times.sort_unstable();
    times[times.len() * 95 / 100] as f64
}

fn call(trace: i64, start: i64, end: i64) -> Span {
    span(trace, 2, 1, "read", start, end - start).model("ocr").service("worker")
}

fn on_pod(span: Span) -> Span {
    span.resource("k8s.pod.name", "worker-0").resource("gpu.uuid", "GPU-a")
}

/// Verifications that are one call each.
fn bare(served: &[Served], place: fn(Span) -> Span) -> Vec<Span> {
    let trace = |(n, &[arrival, _, end]): (i64, &Served)| {
        [span(n, 1, 0, "verify", arrival, end - arrival), place(call(n, arrival, end))]
    };
    (1..).zip(served).flat_map(trace).collect()
}

#[track_caller]
fn assert_near(value: &Value, expected: f64, share: f64) {
    let near = value.as_f64().is_some_and(|value| (value / expected - 1.0).abs() <= share);
    assert!(near, "{value} against {expected}");
}

#[test]
fn a_running_batch_slows_a_little_and_the_plan_says_how_far_it_reaches() {
    let mut dice = Dice(1);
    let sandbox = Sandbox::with(&bare(&running_batch(&dice.arrivals(&[(2000, 6.0)])), on_pod));
    let plan = sandbox.json("plan --load 2");
    assert_eq!(plan["models"][0]["serving"], "running_batch");
    let truth = p95(&running_batch(&dice.arrivals(&[(10_000, 12.0)])));
    assert_near(&plan["predicted"]["p95_ms"], truth, 0.08);
    assert_eq!((&plan["reach"], &plan["back_test"]["holds"]), (&2.0.into(), &true.into()));
    assert_eq!(sandbox.sql("select median(wait_ms) from calls"), ["0.0"]);
    // A step's time grows without end from 25 calls a second.
    sandbox.run("plan --load 4.5").says(0, &["ocr is overloaded", "reaches past what was seen"]);
}

#[test]
fn a_card_at_its_power_limit_slows_as_it_gets_busier() {
    // The clock falls with the share of the last three seconds in which the card worked.
    let slowness = |calls: &[(i64, i64)], now: i64| {
        let recent = calls.iter().rev().take(20);
        let busy: i64 = recent.map(|call| (call.1.min(now) - call.0.max(now - 3000)).max(0)).sum();
        1.0 + 0.5 * (busy as f64 / 3000.0 - 0.3).max(0.0)
    };
    let play = |count, rate| {
        let (mut dice, mut calls) = (Dice(2), Vec::new());
        let served = queue(&dice.arrivals(&[(count, rate)]), 1, |start| {
            let ms = dice.about(200.0 * slowness(&calls, start));
            calls.push((start, start + ms));
            ms
        });
        (served, calls)
    };
    let (served, calls) = play(2000, 1.8);
    let sandbox = Sandbox::with(&bare(&served, on_pod));
    let without_samples = sandbox.json("plan --load 1.7");
    let sample = |now: i64| {
        let begun = &calls[..calls.partition_point(|call| call.0 < now)];
        let busy = begun.iter().map(|call| (call.1.min(now) - call.0.max(now - 1000)).max(0));
        let values = [
            ("GPU_UTIL", busy.sum::<i64>() / 10),
            ("SM_CLOCK", (1500.0 / slowness(begun, now)) as i64),
        ];
        values.map(|(name, value)| {
            format!("DCGM_FI_DEV_{name}{{UUID=\"GPU-a\"}} {value} {}\n", T0_MS + now)
        })
    };
    sandbox.import(String::from_iter((0..1100).step_by(5).flat_map(|s| sample(1000 * s))), "").ok();
    let (plan, truth) = (sandbox.json("plan --load 1.7"), p95(&play(40_000, 1.7 * 1.8).0));
    assert_near(&plan["models"][0]["slowness_when_busy"], 1.35, 0.08);
    // The card ends up busy 80% of the time, where each percent of its speed is several of the P95.
    let interval = [0, 1].map(|end| plan["predicted"]["interval"]["p95_ms"][end].as_f64().unwrap());
    assert!(interval[0] <= truth && truth <= interval[1], "{truth} is outside {interval:?}");
    assert_near(&plan["predicted"]["p95_ms"], truth, 0.25);
    assert!(without_samples["predicted"]["p95_ms"].as_f64().unwrap() < 0.75 * truth);
}

#[test]
fn the_gateways_threads_give_out_before_the_gpu() {
    let mut dice = Dice(3);
    let served = queue(&dice.arrivals(&[(1500, 2.0)]), 8, |_| dice.about(2500.0));
    let trace = |(n, &[arrival, start, end]): (i64, &Served)| {
        let download = span(n, 3, 1, "download", start, end - start - 20).kind(CLIENT);
        [span(n, 1, 0, "verify", arrival, end - arrival), download, on_pod(call(n, end - 20, end))]
    };
    let sandbox = Sandbox::with(&Vec::from_iter((1..).zip(&served).flat_map(trace)));
    let plan = sandbox.json("plan");
    assert_eq!(plan["limits"][0]["sentence"], "gateway works on 8 verifications at once.");
    assert_eq!(plan["headroom"]["first_to_give_out"], "gateway");
    assert_eq!(plan["orders"][2]["limited_by"], "gateway", "{}", plan["orders"]);
    let truth = p95(&queue(&dice.arrivals(&[(40_000, 2.6)]), 8, |_| dice.about(2500.0)));
    assert_near(&sandbox.json("plan --load 1.3")["predicted"]["p95_ms"], truth, 0.12);
}

#[test]
fn a_dependency_with_a_queue_gives_out_and_one_without_keeps_its_time() {
    let with_connections = |connections| {
        let mut dice = Dice(4);
        let served = queue(&dice.arrivals(&[(1500, 2.0)]), connections, |_| dice.about(800.0));
        let trace = |(n, &[arrival, _, end]): (i64, &Served)| {
            let screen = span(n, 3, 1, "screen", arrival, end - arrival).kind(CLIENT);
            [
                span(n, 1, 0, "verify", arrival, end + 20 - arrival),
                screen,
                on_pod(call(n, end, end + 20)),
            ]
        };
        Sandbox::with(&Vec::from_iter((1..).zip(&served).flat_map(trace)))
    };
    let narrow = with_connections(3);
    assert_eq!(narrow.json("plan")["headroom"]["first_to_give_out"], "screen");
    narrow
        .run("plan --load 2")
        .says(0, &["screen is overloaded, and it has no GPU", "takes 3 calls at once"]);
    let plan = with_connections(100).json("plan --load 2");
    assert_eq!(plan["limits"], Value::Array(vec![]));
    assert_near(&plan["predicted"]["p50_ms"], 820.0, 0.02);
}

#[test]
fn a_timeout_is_learnt_from_the_calls_that_met_it_and_its_retries_collapse_a_busy_replica() {
    let mut dice = Dice(5);
    let served = queue(&dice.arrivals(&[(1000, 1.0)]), 1, |_| dice.about(300.0));
    let attempt = |n: i64, id: i64, start: i64, waited: i64, took: i64| {
        let server = span(n, id + 1, id, "read", start + 1, took - 2).kind(SERVER).model("ocr");
        [span(n, id, 1, "ask", start, waited).kind(CLIENT), on_pod(server.service("worker"))]
    };
    let mut spans = Vec::new();
    for (n, &[arrival, _, end]) in (1..).zip(&served) {
        spans.push(span(n, 1, 0, "verify", arrival, end - arrival));
        spans.extend(attempt(n, 2, arrival, end - arrival, end - arrival));
    }
    // Four calls after the others hang, are given up after 3 s, and are made again.
    for n in 2000..2004 {
        let start = served[999][2] + 8000 * (n - 1999);
        let [client, server] = attempt(n, 2, start, 3000, 4000);
        spans.extend([span(n, 1, 0, "verify", start, 4400), client.failed(), server]);
        spans.extend(attempt(n, 4, start + 3010, 1390, 1390));
    }
    let sandbox = Sandbox::with(&spans);
    sandbox
        .run("plan --load 2.9")
        .says(0, &["ocr collapses", "give up after 3.0 s, and try 2 times"]);
    sandbox.configure("[fleet.models.ocr]\ntimeout = \"10m\"");
    assert_eq!(sandbox.json("plan --load 2.9")["predicted"]["overloaded"], false);
}

#[test]
fn a_guessed_fleet_is_called_one_and_the_config_states_the_truth() {
    let play = |count, rate, replicas: usize| {
        let (mut dice, mut served) = (Dice(6), Vec::new());
        let mut shares = vec![Vec::new(); replicas];
        for arrival in dice.arrivals(&[(count, rate)]) {
            shares[(dice.roll() * replicas as f64) as usize].push(arrival);
        }
        shares.iter().for_each(|own| served.extend(queue(own, 1, |_| dice.about(400.0))));
        served
    };
    let sandbox = Sandbox::with(&bare(&play(2000, 3.0, 4), |span| span));
    let guess = sandbox.json("plan");
    assert!(
        guess["verdict"].as_str().unwrap().starts_with("The fleet of 1 GPU is a guess"),
        "{guess}"
    );
    assert_eq!(guess["headroom"]["gpus_to_give_back"], 0);

    sandbox
        .configure("[fleet.models.ocr]\nreplicas = 4\ngpus = 4\ncard = \"L4\"\n[prices]\nL4 = 0.5");
    let plan = sandbox.json("plan --load 2");
    assert_eq!((&plan["fleet"]["gpus"], &plan["fleet"]["is_guessed"]), (&4.into(), &false.into()));
    assert_eq!(plan["cost"]["an_hour"], 2.0);
    assert_near(&plan["predicted"]["p95_ms"], p95(&play(40_000, 6.0, 4)), 0.15);
}

#[test]
fn a_quiet_stretch_predicts_the_busy_one_unless_load_changes_the_work() {
    let held_out = |busy_ms: i64| {
        let mut dice = Dice(7);
        let arrivals = dice.arrivals(&[(1200, 1.0), (1200, 2.0)]);
        let work =
            |start| dice.about(50.0) + if start < arrivals[1200] { 150 } else { busy_ms - 50 };
        let plan = Sandbox::with(&bare(&queue(&arrivals, 1, work), on_pod)).json("plan --load 1");
        assert_near(&plan["back_test"]["held_out"]["load"], 2.0, 0.1);
        assert_eq!(plan["back_test"]["holds"], plan["back_test"]["held_out"]["holds"]);
        plan["back_test"]["holds"].clone()
    };
    // The change is too small to be an incident, and a replay of the whole window would not notice it.
    assert_eq!([held_out(200), held_out(230)], [true, false]);
}

#[test]
fn a_quiet_stretch_in_which_no_calls_met_does_not_fail_the_plan_of_a_batching_server() {
    let mut dice = Dice(9);
    let mut arrivals = Vec::from_iter((0..1500).map(|n| n * 1000));
    arrivals.extend(dice.arrivals(&[(3000, 3.5)]).iter().map(|ms| 1_500_000 + ms));
    let (mut served, mut free) = (Vec::new(), 0);
    while let waiting @ [first, ..] = &arrivals[served.len()..] {
        let start = free.max(*first);
        let batch = &waiting[..waiting.partition_point(|&arrival| arrival <= start).min(4)];
        free = start + dice.about(280.0 + 20.0 * batch.len() as f64);
        served.extend(batch.iter().map(|&arrival| [arrival, start, free]));
    }
    let plan = Sandbox::with(&bare(&served, on_pod)).json("plan --load 1");
    assert_eq!(plan["back_test"]["held_out"]["holds"], true, "{}", plan["back_test"]);
}

#[test]
fn an_autoscaler_saves_gpu_hours_and_one_that_starts_too_slowly_holds_no_target() {
    let mut dice = Dice(8);
    let arrivals = dice.arrivals(&[(1500, 0.5), (1800, 3.0), (1500, 0.5)]);
    let mut spans = Vec::new();
    for pod in 0..5 {
        let own = Vec::from_iter(arrivals.iter().copied().skip(pod).step_by(5));
        for (n, [arrival, _, end]) in
            (10_000 * pod as i64 + 1..).zip(queue(&own, 1, |_| dice.about(800.0)))
        {
            let call = call(n, arrival, end).resource("k8s.pod.name", &format!("worker-{pod}"));
            spans.extend([span(n, 1, 0, "verify", arrival, end - arrival), call]);
        }
    }
    let sandbox = Sandbox::with(&spans);
    let replay = &sandbox.json("plan --autoscale --min 2 --start-up 10s")["autoscaling"];
    let hours = |fleet: &str| replay[fleet]["gpu_hours"].as_f64().unwrap();
    assert!(replay["holds"] == true && hours("autoscaled") < 0.8 * hours("fixed"), "{replay}");
    assert_near(&replay["fixed"]["gpu_hours"], 5.0 * 6600.0 / 3600.0, 0.05);
    let target = format!("averageValue: \"{}\"", replay["targets_pct"]["ocr"]);
    sandbox.run("export hpa --from-plan --min 2 --start-up 10s").says(0, &[&target]);

    let slow = sandbox.json("plan --autoscale 70 --min 1 --start-up 10m");
    assert!(slow["autoscaling"]["autoscaled"]["breach_rate"].as_f64().unwrap() > 0.2);
    sandbox.run("export hpa --from-plan --min 1 --max 2").says(1, &["no target holds"]);
}
