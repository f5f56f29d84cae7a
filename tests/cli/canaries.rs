//! The gate on releases, and `--by` on a model's own attribute.

use crate::support::*;

/// A model of version 1.0, and then `reader`, a third of whose calls go to a canary that takes so long.
fn with_canary(count: i64, canary_ms: i64) -> Sandbox {
    let own = |n: i64| {
        let (version, ms) = if n % 3 == 0 { ("1.10", canary_ms) } else { ("1.9", 2000) };
        let ms = ms + n * 7 % 11 * 20;
        let call = |id, model: &str, start, ms, version| {
            let call = span(n, id, 1, "infer", n * 5000 + start, ms).model(model).service(model);
            call.attribute("kyc.model_version", version)
                .resource("k8s.pod.name", &format!("{model}-{version}"))
        };
        [
            span(n, 1, 0, "verify", n * 5000, 1000 + ms),
            call(2, "face", 0, 1000, "1.0"),
            call(3, "reader", 1000, ms, version),
        ]
    };
    Sandbox::with(&Vec::from_iter((1..=count).flat_map(own)))
}

#[test]
fn the_gate_closes_on_a_slower_canary_opens_on_an_equal_one_and_waits_for_enough_calls() {
    let gate = "changes --max-slowdown 10%";
    let slower = with_canary(300, 2500);
    slower.run(gate).says(3, &["reader 1.10 takes 24% longer than 1.9", "95% interval"]);
    slower.run("changes --max-slowdown 150%").ok();
    slower.run(&format!("{gate} --since 2026-03-11")).says(4, &["no call"]);
    with_canary(300, 2000).run(gate).ok();
    with_canary(30, 2500).run(gate).says(4, &["too few calls"]);
}

#[test]
fn by_takes_the_value_of_the_model_in_question() {
    let found = with_canary(30, 2500).json("analyze --model reader --by kyc.model_version");
    let groups = found["groups"].as_array().unwrap();
    let canary = groups.iter().find(|group| group["value"] == "1.10").unwrap();
    assert_eq!((groups.len(), &canary["verifications"]), (2, &10.into()));
}

#[test]
fn a_hot_gpu_under_the_old_version_does_not_excuse_the_new_one() {
    let slowdown = |faults: &str| {
        let sandbox = Sandbox::new();
        let traffic =
            "--verifications 2700 --duration 1h --start 2026-03-10T09:00:00Z --gpu-interval 5";
        sandbox
            .run(&format!(
                "simulate {traffic} --lasting slower_version --lasting-after 45m {faults}"
            ))
            .ok();
        let said = sandbox.run("changes --model paddleocr --max-slowdown 500%").err;
        let (before, _) = said.split_once("% longer than").unwrap();
        before.rsplit(' ').next().unwrap().parse::<f64>().unwrap()
    };
    let (calm, hot) = (slowdown(""), slowdown("--faults heat"));
    assert!(calm > 20.0 && (hot - calm).abs() < 5.0, "{hot}% against {calm}%");
}
