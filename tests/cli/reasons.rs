//! What happened within a cause, what to do about it, and which breaches are one incident.

use serde_json::{Value, json};

use crate::support::*;

/// Half an hour with some faults, and its truth.
fn simulated(faults: &str, flags: &str) -> (Sandbox, Value) {
    let sandbox = Sandbox::new();
    sandbox.configure("[attributes]\nkeep = [\"client.name\"]\n");
    let scenario = "--verifications 4000 --duration 30m --start 2026-03-10T09:00:00Z --seed 21";
    sandbox.run(&format!("simulate {scenario} --faults {faults} --truth truth.json {flags}")).ok();
    let truth = serde_json::from_str(&sandbox.read("truth.json")).unwrap();
    (sandbox, truth)
}

/// The incidents that are no matter of chance, and have a twentieth or more of what went wrong.
fn incidents(sandbox: &Sandbox) -> Vec<Value> {
    let size = |one: &Value| one["breaches"].as_u64().unwrap() + one["failures"].as_u64().unwrap();
    let mut all = sandbox.json("analyze")["incidents"].as_array().unwrap().clone();
    let least = (all.iter().map(size).sum::<u64>() / 20).max(5);
    all.retain(|one| {
        one["everyday"] == false && one["rule"] != "chance_queue" && size(one) >= least
    });
    all
}

/// Checks that a fault gives one incident with its right answer, and that nine in ten of its breaches have it too.
#[track_caller]
fn the_incident(fault: &str, flags: &str) -> (Sandbox, Value) {
    let (sandbox, truth) = simulated(fault, flags);
    let answer = |row: &Value| json!([row["stage"], row["cause"], row["reason"]]);
    let right = answer(&truth["faults"][0]);
    let mut own = sandbox.list("breaches");
    own.retain(|row| !truth["labels"][row["trace_id"].as_str().unwrap()].is_null());
    let wrong = Vec::from_iter(own.iter().map(answer).filter(|said| *said != right));
    assert!(own.len() >= 5 && 10 * wrong.len() <= own.len(), "{fault}: {wrong:?} of {}", own.len());
    let mut found = incidents(&sandbox);
    assert_eq!(Vec::from_iter(found.iter().map(answer)), [right], "{fault}");
    (sandbox, found.remove(0))
}

fn next_step(incident: &Value) -> String {
    incident["next_step"].as_str().unwrap().to_lowercase()
}

#[test]
fn a_fault_of_one_replica_names_it_and_asks_for_no_more_replicas() {
    for fault in ["sticky", "cpu_fallback", "pause", "network", "slow_host"] {
        let (_, incident) = the_incident(fault, "");
        let (replica, step) = (incident["replica"].as_str().unwrap(), next_step(&incident));
        assert!(step.contains(replica) && !step.starts_with("add "), "{fault}: {step}");
    }
}

#[test]
fn a_fault_of_one_gpu_names_that_gpu() {
    for fault in ["heat", "power_limit", "power_brake", "clocks_set", "idle_clocks", "gpu_fault"] {
        let (sandbox, incident) = the_incident(fault, "");
        let truth: Value = serde_json::from_str(&sandbox.read("truth.json")).unwrap();
        assert_eq!(incident["gpu"], truth["faults"][0]["gpu"][0], "{fault}");
    }
}

#[test]
fn a_queue_that_more_replicas_would_not_cure_asks_for_none() {
    for fault in ["batch_wait", "retry_storm", "slow_gateway"] {
        let step = next_step(&the_incident(fault, "").1);
        assert!(!step.starts_with("add "), "{fault}: {step}");
    }
}

#[test]
fn a_surge_says_how_many_replicas_would_have_served_it() {
    let (_, incident) = the_incident("surge", "");
    let [had, needed] =
        ["replicas", "replicas_needed"].map(|key| incident["measurements"][key].as_f64().unwrap());
    assert!(needed > had && next_step(&incident).contains(&format!("which makes {needed}")));
}

#[test]
fn curing_a_surge_cures_it_at_every_model_on_its_way() {
    let mut arrivals = Vec::from_iter((0..600).map(|n| n * 3000));
    arrivals.extend((0..200).map(|n| 1_200_050 + n * 100));
    arrivals.sort_unstable();
    let (mut spans, mut free_at) = (Vec::new(), [0; 2]);
    for (n, start) in (1..).zip(arrivals) {
        let mut now = start;
        for (step, (model, ms)) in [("detect", 300), ("recognise", 500)].into_iter().enumerate() {
            free_at[step] = now.max(free_at[step]) + ms + n % 7;
            let call = span(n, 2 + step as i64, 1, model, now, free_at[step] - now);
            spans.push(call.model(model).service(model));
            now = free_at[step];
        }
        spans.push(span(n, 1, 0, "verify", start, now - start));
    }
    let incident = incidents(&Sandbox::with(&spans)).remove(0);
    let [breaches, saved] = ["breaches", "saved"].map(|key| incident[key].as_u64().unwrap());
    assert_eq!(incident["reason"], "surge");
    assert!(breaches >= 180 && 10 * saved >= 9 * breaches, "{incident}");
}

#[test]
fn more_calls_from_each_verification_are_no_surge() {
    the_incident("more_calls", "--style bare");
}

#[test]
fn heavier_inputs_are_traced_to_their_client_with_no_flag() {
    assert!(next_step(&the_incident("heavy_inputs", "").1).contains("client.name=partner-api"));
}

#[test]
fn an_incident_shows_what_sets_it_apart_and_no_other_attribute() {
    let verification = |n: i64| {
        let (start, client) = (n * 3000, ["kiosk", "web", "app"][n as usize % 3]);
        let ms = if (400..500).contains(&n) && client == "kiosk" { 9000 } else { 300 + n % 7 * 10 };
        [
            span(n, 1, 0, "POST /verify", start, ms + 520)
                .kind(SERVER)
                .attribute("client.name", client)
                .attribute("country", ["fi", "se"][n as usize % 2]),
            span(n, 2, 1, "POST /run", start + 2, 500).kind(SERVER).service("faces").model("twin"),
            span(n, 3, 1, "lookup", start + 510, ms).kind(CLIENT),
        ]
    };
    let sandbox = Sandbox::new();
    sandbox.configure("[attributes]\nkeep = [\"client.name\", \"country\"]\n");
    sandbox.import(lines(&Vec::from_iter((1..=600).flat_map(verification))), "").ok();
    let incident = incidents(&sandbox).remove(0);
    let differences = incident["differences"].as_array().unwrap().iter();
    let shown = Vec::from_iter(differences.map(|one| json!([one["attribute"], one["value"]])));
    assert_eq!(shown, [json!(["client.name", "kiosk"])]);
    sandbox.run("analyze").says(0, &["100% had client.name=kiosk, against 33% before"]);
}

#[test]
fn a_slow_dependency_sets_no_request_apart() {
    assert_eq!(the_incident("slow_dependency", "").1["differences"], json!([]));
}

#[test]
fn a_cooling_failure_is_one_incident_and_two_faults_at_once_are_two() {
    let (_, cooling) = the_incident("cooling", "");
    assert!(cooling["gpu"].is_null() && next_step(&cooling).contains("cooling"));
    assert!(!cooling["consequences"].as_array().unwrap().is_empty());

    let (sandbox, _) = simulated("heat,network", "--in-pairs");
    let mut reasons = Vec::from_iter(incidents(&sandbox).iter().map(|i| i["reason"].to_string()));
    reasons.sort();
    assert_eq!(reasons, [r#""heat""#, r#""network""#]);
}

#[test]
fn a_small_card_at_its_usual_power_limit_is_not_blamed_for_a_queue() {
    for fault in ["surge", "sticky", "neighbour", "power_limit"] {
        the_incident(fault, "--small-cards");
    }
}

#[test]
fn frozen_samples_are_missing_in_blame_doctor_and_alerts() {
    let (sandbox, incident) = the_incident("frozen_samples", "--gpu-interval 10");
    assert!(next_step(&incident).contains("exporter"), "{incident}");
    sandbox.run("doctor").says(0, &["are frozen"]);
    assert!(sandbox.list("alerts").iter().any(|alert| alert["alert"] == "telemetry_gone"));
}

#[test]
fn an_outage_of_fast_errors_is_blamed_and_misses_the_objective() {
    let verification = |n: i64| {
        let (start, is_down) = (n * 5000, (200..300).contains(&n));
        let ms = if is_down { 4 } else { 900 + n % 7 * 10 };
        let spans = [
            span(n, 1, 0, "POST /verify", start, ms + 6).kind(SERVER),
            span(n, 2, 1, "match", start + 2, ms + 2).kind(CLIENT),
            span(n, 3, 2, "POST /run", start + 3, ms).kind(SERVER).service("faces").model("twin"),
        ];
        spans.map(|span| if is_down { span.failed() } else { span })
    };
    let sandbox = Sandbox::with(&Vec::from_iter((1..=400).flat_map(verification)));
    sandbox.run("analyze --max-breach-rate 1%").says(0, &["100 failures", "twin failed"]);
    sandbox.run("analyze --max-failure-rate 24%").says(3, &["25%"]);
    sandbox.run("analyze --max-failure-rate 26%").ok();
    assert_eq!(sandbox.json("analyze")["objective"]["met"], false);
    assert_eq!(sandbox.sql("select model, count(*) from failures group by model"), ["twin,100"]);
    assert_eq!(
        (sandbox.list("breaches").len(), sandbox.list("breaches --failures").len()),
        (0, 100)
    );
    let alerts = sandbox.list("alerts");
    let mut names = Vec::from_iter(alerts.iter().filter_map(|row| row["alert"].as_str()));
    names.sort_unstable();
    assert_eq!(names, ["burn_rate", "failure_rate"]);
}

#[test]
fn everyday_breaches_that_come_no_more_often_during_a_fault_are_no_part_of_its_incident() {
    let (sandbox, _) = simulated("power_limit", "");
    let tight = sandbox.json("analyze --budget 5500ms");
    let breaches = sandbox.list("breaches --budget 5500ms");
    let incidents = tight["incidents"].as_array().unwrap();
    let fault = incidents.iter().find(|one| one["reason"] == "power_limit").unwrap();
    let count = |key: &str, value: Value| breaches.iter().filter(|row| row[key] == value).count();
    let (own, everyday) = (count("reason", json!("power_limit")), count("everyday", json!(true)));
    assert!(everyday > 200, "{everyday}");
    assert!(fault["breaches"].as_u64().unwrap() as usize <= own + own / 10, "{own}: {fault}");
}

#[test]
fn the_slowest_calls_to_a_healthy_dependency_are_no_incident_under_a_tight_budget() {
    let sandbox = Sandbox::new();
    sandbox.run("simulate --healthy --verifications 2700 --duration 1h --gpu-interval 10").ok();
    let found = sandbox.json("analyze --budget 5s");
    let of_spans =
        found["incidents"].as_array().unwrap().iter().filter(|one| one["rule"] == "slow_span");
    let sizes = Vec::from_iter(
        of_spans.map(|one| (one["everyday"] == true, one["breaches"].as_u64().unwrap())),
    );
    assert!(sizes.iter().any(|&(everyday, size)| everyday && size > 50), "{sizes:?}");
    assert!(sizes.iter().all(|&(everyday, size)| everyday || size < 3), "{sizes:?}");
}
