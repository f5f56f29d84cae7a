//! The order: what moves it, what leaves it alone, and what saves GPUs before any is bought.

use serde_json::{Value, json};

use crate::support::*;

fn simulated(flags: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    let hours = "--start 2026-03-02 --duration 2h --verifications 4400 --gpu-interval 10";
    sandbox.run(&format!("simulate {hours} {flags}")).ok();
    sandbox
}

fn gpus(order: &Value) -> u64 {
    order["fewest"]["gpus"].as_u64().unwrap_or_else(|| panic!("{order} has no GPUs"))
}

fn gpus_of(order: &Value, model: &str) -> u64 {
    let lines = order["fewest"]["lines"].as_array().unwrap().iter();
    lines.filter(|line| line["models"][0] == model).map(|line| line["gpus"].as_u64().unwrap()).sum()
}

#[test]
fn faults_change_the_order_for_three_times_the_load_by_one_gpu_at_most() {
    let order = |flags: &str| {
        gpus(&simulated(&format!("--seed 5 {flags}")).json("plan --load 3")["orders"][3])
    };
    let healthy = order("--healthy");
    for faults in [
        "heat,surge,full_memory,slow_dependency,neighbour,power_limit,slow_host",
        "unobserved,lost_replicas,slower_version,cold_start,power_brake,network",
        "clocks_set,sticky,batch_wait,idle_clocks,heavy_inputs,gpu_fault,slow_gateway",
        "cpu_fallback,more_calls,pause,retry_storm,frozen_samples,cooling",
    ] {
        let struck = order(&format!("--faults {faults}"));
        assert!(struck.abs_diff(healthy) <= 1, "{struck} against {healthy} with {faults}");
    }
}

#[test]
fn a_surge_is_a_line_of_its_own_with_the_replicas_that_blame_advises() {
    let sandbox = simulated("--faults surge");
    sandbox.configure("[prices]\ncurrency = \"EUR\"\nA10 = 1.0\nT4 = 0.5");
    let plan = sandbox.json("plan");
    let advised =
        sandbox.sql("select cast(replicas_needed as int) from incidents where reason = 'surge'");
    assert_eq!(advised, [gpus_of(&plan["surge"], "arcface").to_string()]);
    assert!(gpus_of(&plan["orders"][0], "arcface") < gpus_of(&plan["surge"], "arcface"));
    for order in plan["orders"].as_array().unwrap() {
        let [fewest, most] = [0, 1].map(|end| order["gpus_range"][end].as_u64().unwrap());
        assert!((fewest..=most).contains(&gpus(order)) && most - fewest <= 3, "{order}");
    }
    sandbox.run("plan").says(
        0,
        &["A surge as at 00:", " EUR", "there are 4 NVIDIA A10 and 2 Tesla T4", "This rests on"],
    );
    assert_eq!(sandbox.json("plan --with-incidents")["surge"], Value::Null);
}

#[test]
fn a_standing_change_is_in_the_order_with_what_undoing_it_saves() {
    let healthy = simulated("--healthy").json("plan");
    let changed = simulated("--lasting slower_version --lasting-after 80m").json("plan");
    let remedy = &changed["remedies"][0];
    assert_eq!(remedy["kind"], "undo");
    let at_its_load = |plan: &Value| {
        gpus(
            plan["orders"]
                .as_array()
                .unwrap()
                .iter()
                .find(|order| order["load"] == remedy["load"])
                .unwrap(),
        )
    };
    assert!(at_its_load(&changed) > at_its_load(&healthy), "{changed}");
    assert!(remedy["gpus"].as_u64().unwrap().abs_diff(at_its_load(&healthy)) <= 1, "{remedy}");
}

#[test]
fn a_remedy_saves_what_its_flags_save() {
    let sandbox = simulated("--healthy");
    let plan = sandbox.json("plan --budget 6500ms");
    let remedy = plan["remedies"].as_array().unwrap().iter().find(|own| own["kind"] == "routing");
    let remedy = remedy.unwrap_or_else(|| panic!("{}", plan["remedies"]));
    let flags = format!("--load {} {}", remedy["load"], remedy["flags"].as_str().unwrap());
    let tried = sandbox.json(&format!("plan --budget 6500ms --target-breach-rate 1% {flags}"));
    assert!(remedy["saves"].as_u64() > Some(0));
    assert!(
        tried["gpus"].as_u64() <= remedy["gpus"].as_u64(),
        "{remedy} against {}",
        tried["gpus"]
    );

    assert_eq!(sandbox.json("plan --batch paddleocr=1")["models"][2]["max_batch"], 1);
    sandbox
        .run("plan --batch paddleocr=9:20ms")
        .says(2, &["largest batch of paddleocr that was seen has 2"]);
}

/// An hour on each day from 2026-03-10, with so many verifications, whose call takes 3 s of one of two replicas.
fn days(counts: impl Iterator<Item = i64>) -> Sandbox {
    let mut spans = Vec::new();
    for (day, count) in (0..).zip(counts) {
        for n in 0..count {
            let trace = 1 + n + 10_000 * day;
            let start = day * 86_400_000 + n * 3_600_000 / count;
            let call = span(trace, 2, 1, "read", start, 3000).model("ocr").service("worker");
            let pod = format!("ocr-{}", n % 2);
            spans.push(span(trace, 1, 0, "verify", start, 3100));
            spans.push(
                call.resource("k8s.pod.name", &pod).resource("gpu.uuid", &format!("GPU-{pod}")),
            );
        }
    }
    Sandbox::with(&spans)
}

#[test]
fn the_order_is_for_the_usual_peak_and_a_forecast_for_a_day_ahead() {
    // Traffic grows by 3% a day, and the last day is a holiday.
    let grown = |day: i32| 700.0 * 1.03f64.powi(day);
    let sandbox = days((0..9).map(|day| if day == 8 { 250 } else { grown(day) as i64 }));
    let plan = sandbox.json("plan --since 2026-03-18 --by-date 2026-05-17 --lead-days 14");
    let forecast = &plan["forecast"];
    let is_near = |value: &Value, an_hour: f64| {
        (value.as_f64().unwrap() * 3600.0 / an_hour - 1.0).abs() < 0.06
    };
    assert!(
        is_near(&plan["orders"][0]["verifications_a_second"], grown(8)),
        "{}",
        plan["orders"][0]
    );
    assert!(is_near(&forecast["order"]["verifications_a_second"], grown(68)), "{forecast}");
    assert_eq!(forecast["odd_days"], json!(["2026-03-18"]));
    // The peak of that day keeps 4.4 replicas busy, and two give out at 2,400 an hour, on 2026-04-21.
    assert!((5..=6).contains(&gpus(&forecast["order"])), "{forecast}");
    let [earliest, latest] =
        [0, 1].map(|end| forecast["headroom_used_up_between"][end].as_str().unwrap());
    assert!("2026-04-12" < earliest && earliest < latest && latest < "2026-04-27", "{forecast}");
    assert!(forecast["order_by"].as_str() < Some(earliest));
    sandbox.run("plan --until 2026-03-13 --by-date 2026-05-17").says(1, &["needs 5 whole days"]);

    sandbox.run("nightly --out out --date 2026-03-18").ok();
    let trend = sandbox.read("out/index.html");
    assert!(trend.contains("80% range, top") && trend.contains("right: it held"));
}

#[test]
fn an_autoscaler_on_the_queue_is_replayed_and_exported_with_its_targets() {
    let sandbox = simulated("--healthy");
    let replay = &sandbox.json("plan --autoscale --scale-on queue --min 1")["autoscaling"];
    assert_eq!([&replay["holds"], &replay["signal"]], [&json!(true), &json!("queue")]);
    assert!(
        replay["autoscaled"]["gpu_hours"].as_f64() < replay["fixed"]["gpu_hours"].as_f64(),
        "{replay}"
    );
    let target = replay["targets_calls"]["liveness"].as_f64().unwrap();
    sandbox.run("export hpa --from-plan --scale-on queue --min 1 --keda").says(
        0,
        &[&format!("threshold: \"{target}\""), "gpublame_model_call_duration_seconds_sum"],
    );
}

#[test]
fn a_timeout_that_only_a_surge_met_is_still_a_limit() {
    let sandbox = Sandbox::new();
    sandbox.run("simulate --verifications 900 --start 2026-03-10T09:00:00Z --duration 50m --gpu-interval 10").ok();
    let limits = sandbox.json("plan --load 1.2")["limits"].to_string();
    assert!(limits.contains("arcface has callers that give up after 30.0 s"), "{limits}");
}
