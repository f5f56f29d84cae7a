//! `plan`, against what the simulator and hand-made queues really do.

use serde_json::Value;

use crate::support::*;

fn simulated(flags: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("simulate --start 2026-03-10T09:00:00Z --duration 1h {flags}")).ok();
    sandbox
}

fn model<'a>(plan: &'a Value, name: &str) -> &'a Value {
    plan["models"].as_array().unwrap().iter().find(|model| model["model"] == name).unwrap()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

#[track_caller]
fn assert_near(value: &Value, expected: f64, share: f64) {
    assert!((number(value) / expected - 1.0).abs() <= share, "{value} against {expected}");
}

/// A call of 500 ms each second, to one replica that never queues.
fn steady(count: i64) -> Vec<Span> {
    let trace = |n: i64| {
        let call = span(n + 1, 2, 1, "read", 1000 * n + 50, 500)
            .model("ocr")
            .service("worker")
            .resource("gpu.uuid", "GPU-a");
        [span(n + 1, 1, 0, "verify", 1000 * n, 600), call]
    };
    (0..count).flat_map(trace).collect()
}

#[test]
fn it_predicts_a_heavier_hour_with_batches_bursts_and_shared_gpus() {
    for shared in ["", "--shared-gpus"] {
        let [light, heavy] = [("1500", 1), ("3000", 2)].map(|(count, seed)| {
            simulated(&format!("--healthy --verifications {count} --seed {seed} {shared}"))
        });
        let (plan, truth) = (light.json("plan --load 2"), heavy.json("analyze"));
        assert_eq!(plan["back_test"]["holds"], true, "{shared}");
        for figure in ["p50_ms", "p95_ms"] {
            assert_near(&plan["predicted"][figure], number(&truth[figure]), 0.08);
            // The interval is for chance alone, so it is narrow, and the other hour lies in it or close by.
            let [low, high] = [0, 1].map(|end| number(&plan["predicted"]["interval"][figure][end]));
            assert!(low < high && high < 1.25 * low, "{low} to {high}");
            assert!(
                (0.97 * low..=1.03 * high).contains(&number(&truth[figure])),
                "{low} to {high}"
            );
        }
        let (ocr, face) = (model(&plan, "paddleocr"), model(&plan, "arcface"));
        assert_eq!([&ocr["routing"], &face["routing"]], ["random", "in_turn"]);
        assert_eq!([&ocr["max_batch"], &ocr["concurrency"]], [2, 1]);
        assert_eq!(face["shares_gpus_with"][0] == "paddleocr", !shared.is_empty());
    }
}

#[test]
fn an_overloaded_plan_has_no_percentile_and_replicas_or_speed_mend_it() {
    let sandbox = Sandbox::with(&steady(600));
    let plan = sandbox.json("plan --load 2.2");
    assert_eq!(
        (&plan["predicted"]["overloaded"], &plan["predicted"]["p95_ms"]),
        (&true.into(), &Value::Null)
    );
    assert_near(&model(&plan, "ocr")["utilisation"], 1.1, 0.01);
    for (flag, p50_ms) in
        [("--replicas ocr=2 --routing ocr=in_turn", 600.0), ("--speedup ocr=2", 350.0)]
    {
        let plan = sandbox.json(&format!("plan --load 2.2 {flag}"));
        assert_near(&plan["predicted"]["p50_ms"], p50_ms, 0.01);
        assert_near(&model(&plan, "ocr")["utilisation"], 0.55, 0.01);
    }
    assert_near(&sandbox.json("plan")["headroom"]["load"], 2.0, 0.04);
}

#[test]
fn the_fewest_gpus_hold_the_peak_and_have_a_price() {
    let sandbox = simulated("--healthy --verifications 2000");
    sandbox.configure("[prices]\n\"NVIDIA A10\" = 2.0\n\"Tesla T4\" = 2.0");
    let plan = sandbox.json("plan --load 4 --target-breach-rate 1%");
    let (sizing, gpus) = (&plan["sizing"], number(&plan["sizing"]["gpus"]));
    assert!(
        number(&sizing["peak_breach_rate"]) <= 0.01
            && number(&plan["predicted"]["breach_rate"]) <= 0.011,
        "{plan}"
    );
    assert_near(&sizing["cost"]["an_hour"], 2.0 * gpus, 0.0);
    assert_near(&sizing["cost"]["a_thousand_verifications"], 2.0 * gpus / 8.0, 0.01);
    let spare = sandbox.json("plan --load 4 --target-breach-rate 1% --spare");
    assert!(number(&spare["sizing"]["gpus"]) > gpus);
    // The order for the load that was asked about is that same fleet, and its sums add up.
    let (order, today) = (&plan["orders"][4], number(&plan["fleet"]["gpus"]));
    assert_eq!(order["load"], 4.0);
    assert_eq!(
        [&order["fewest"]["gpus"], &order["with_spare"]["gpus"]],
        [&sizing["gpus"], &spare["sizing"]["gpus"]]
    );
    for purchase in plan["orders"].as_array().unwrap().iter().map(|order| &order["fewest"]) {
        let lines = purchase["lines"].as_array().unwrap().iter().map(|line| number(&line["gpus"]));
        assert_eq!(lines.sum::<f64>(), number(&purchase["gpus"]));
        assert_eq!(
            today + number(&purchase["buy"]) - number(&purchase["give_back"]),
            number(&purchase["gpus"])
        );
    }

    let hopeless = sandbox.json("plan --budget 3s");
    assert!(hopeless["verdict"].as_str().unwrap().starts_with("This is not a capacity problem"));
    assert_eq!(hopeless["headroom"]["not_a_capacity_problem"], true);
    sandbox
        .run("plan --budget 3s --target-breach-rate 1%")
        .says(0, &["No number of GPUs holds 1%"]);
}

#[test]
fn a_card_has_its_measured_times_and_two_models_must_fit_together() {
    let sandbox = simulated("--healthy --verifications 2000");
    let busy = |card: &str| {
        number(
            &model(&sandbox.json(&format!("plan --replicas liveness=2:{card}")), "liveness")["utilisation"],
        )
    };
    // The simulator's T4 takes 1.4 times the 0.9 s on the GPU, and the same 0.1 s on the host.
    assert_near(&(busy("T4") / busy("A10")).into(), 1.36, 0.03);
    let refused = sandbox.run("plan --replicas liveness=2:H100");
    assert!(refused.code != 0 && refused.err.contains("Tesla T4"), "{refused:?}");
    assert_eq!(sandbox.json("plan --colocate paddleocr,arcface")["colocations"][0]["fits"], false);
}

#[test]
fn incidents_are_in_the_back_test_and_not_in_the_plan() {
    let sandbox = simulated("--verifications 2700 --seed 3");
    let plan = sandbox.json("plan");
    assert_eq!(plan["back_test"]["holds"], true, "{}", plan["back_test"]);
    // Callers timed out, and a surge struck one model. Neither is the other models' load or work.
    assert_eq!(plan["predicted"]["overloaded"], false);
    assert_near(&model(&plan, "liveness")["utilisation"], 0.45, 0.05);
    assert!(plan["sizing"]["gpus"].is_number(), "{}", plan["verdict"]);
    let with = sandbox.json("plan --load 1 --with-incidents");
    assert!(
        number(&with["predicted"]["breach_rate"]) > 2.0 * number(&plan["predicted"]["breach_rate"])
    );
}

#[test]
fn a_back_test_that_misses_is_said_loudly() {
    let sandbox = simulated("--healthy --verifications 3600");
    sandbox
        .run("plan --routing liveness=random --concurrency liveness=8")
        .says(0, &["BACK-TEST MISSES"]);
}

#[test]
fn sampled_traces_do_not_understate_the_load() {
    let sandbox = simulated("--healthy --verifications 6000 --sample-rate 0.2");
    assert_near(&sandbox.json("plan --load 1")["verifications_a_second"], 6000.0 / 3600.0, 0.1);
    // Here no tracestate says so, and only the GPU does.
    let sandbox = Sandbox::with(
        &steady(600)
            .into_iter()
            .enumerate()
            .filter(|(at, _)| at / 2 % 4 == 0)
            .map(|(_, span)| span)
            .collect::<Vec<_>>(),
    );
    let samples = (0..600)
        .map(|n| format!("DCGM_FI_DEV_GPU_UTIL{{UUID=\"GPU-a\"}} 50 {}\n", T0_MS + 1000 * n));
    sandbox.import(samples.collect::<String>(), "").ok();
    let plan = sandbox.json("plan --load 1");
    assert!(plan["verdict"].as_str().unwrap().contains("--sample-rate"), "{plan}");
    assert_near(&plan["verifications_a_second"], 1.0, 0.1);
}

#[test]
fn too_little_data_or_a_wrong_name_gets_a_sentence() {
    Sandbox::with(&steady(5)).run("plan").says(1, &["needs 20 verifications"]);
    let refused = Sandbox::with(&steady(50)).run("plan --replicas orc=2");
    assert!(refused.code != 0 && refused.err.contains("ocr"), "{refused:?}");
}
