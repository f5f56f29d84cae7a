//! Upkeep and live alerts lose nothing, whatever the date, the disk, the user or the clock.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use serde_json::{Value, json};

use crate::alerts::reading;
use crate::blame::{samples, steady};
use crate::nightly::{count, hourly};
use crate::receiver::start;
use crate::support::*;

const HOUR_MS: i64 = 3_600_000;

/// The dates in May 2025 of which the store has spans.
fn stored_days(sandbox: &Sandbox) -> Vec<i64> {
    (1..=31)
        .filter(|day| sandbox.path(&format!("store/spans/date=2025-05-{day:02}")).exists())
        .collect()
}

#[test]
fn retention_waits_for_the_days_after_the_date_and_for_late_data() {
    let sandbox = Sandbox::with(&hourly(-300, 4));
    let line = "nightly --out out --retention 30d --date 2025-05-15";
    sandbox.run(line).says(0, &["waits for the reports of 2 days, from 2025-05-16"]);
    assert_eq!(stored_days(&sandbox), [16, 17]);

    sandbox.run("nightly --out out --date 2025-05-17").ok();
    sandbox.import(span(1, 1, 0, "late", -297 * 24 * HOUR_MS, 5).request(), "").ok();
    sandbox.run(line).ok();
    assert_eq!(stored_days(&sandbox), [17]);
}

#[test]
fn a_days_report_never_gives_way_to_one_of_less_data() {
    for loss in [
        "compact --retention 30d",
        "purge --since 2025-05-14T12:00:00Z --until 2025-05-14T14:00:00Z",
    ] {
        let sandbox = Sandbox::with(&hourly(-300, 1));
        sandbox.run("nightly --out out --date 2025-05-14").ok();
        sandbox.run(loss).ok();
        sandbox.run("nightly --out out").ok();
        sandbox
            .run("nightly --out out --date 2025-05-14")
            .says(0, &["2025-05-14 stays", "24 verif"]);
        sandbox.write("out/2025-05-14/day.json", "{");
        sandbox.run("nightly --out out --date 2025-05-14").says(1, &["2025-05-14 stays"]);
        assert_eq!(count(&sandbox, "2025-05-14"), 24);
    }
}

#[test]
fn where_no_byte_can_be_written_retention_still_frees_what_has_been_reported() {
    let sandbox = Sandbox::with(&hourly(-299, 1));
    sandbox.run("nightly --out out").ok();
    for _ in 0..2 {
        sandbox.import(lines(&hourly(-300, 1)), "").ok();
    }
    let mut limited = Command::new("sh");
    limited.args([
        "-c",
        "trap '' XFSZ; ulimit -f 0; exec \"$0\" \"$@\"",
        env!("CARGO_BIN_EXE_gpublame"),
    ]);
    limited.args("nightly --store store --out out --retention 30d".split(' '));
    Run::of(limited.current_dir(sandbox.path(""))).says(1, &["past retention"]);
    assert_eq!(stored_days(&sandbox), [14]);
}

#[test]
fn what_root_writes_to_another_users_store_is_that_users() {
    let sandbox = Sandbox::with(&steady(|_| 1000));
    // Only root can give a store away.
    if Run::of(Command::new("chown").args(["-R", "4242:4243"]).arg(sandbox.path("store"))).code != 0
    {
        return;
    }
    sandbox.import(samples(0, "ocr-0", false), "").ok();
    ["analyze", "purge --trace 7", "compact", "reduce"]
        .into_iter()
        .for_each(|line| drop(sandbox.run(line).ok()));
    assert!(!sandbox.files("store/reduced").is_empty());
    for file in sandbox.files("store") {
        for path in file.ancestors().take_while(|path| path.starts_with(sandbox.path("store"))) {
            let state = path.metadata().unwrap();
            assert_eq!((state.uid(), state.gid()), (4242, 4243), "{}", path.display());
        }
    }
}

#[test]
fn readiness_follows_the_log_with_no_traffic_and_health_does_not() {
    let (sandbox, served) = start("");
    assert_eq!(served.get("/readyz"), "ok\n");
    std::fs::remove_dir(sandbox.path("store/log")).unwrap();
    sandbox.write("store/log", "");
    assert_eq!(served.post("/v1/traces", span(1, 1, 0, "verify", 0, 9).request()).0, 503);
    let client = reqwest::blocking::Client::builder().no_proxy().build().unwrap();
    let status =
        |path| client.get(format!("http://{}{path}", served.http)).send().unwrap().status();
    assert_eq!([status("/readyz"), status("/healthz")], [503, 200]);
    std::fs::remove_file(sandbox.path("store/log")).unwrap();
    eventually(|| status("/readyz") == 200);
    assert_eq!(sandbox.files("store/log").len(), 0);
}

#[test]
fn a_sample_from_the_future_hides_no_later_reading() {
    let (sandbox, served) = start("");
    let now = || jiff::Timestamp::now().as_second() - T0_MS / 1000;
    served.post("/v1/metrics", reading("DCGM_FI_DEV_GPU_TEMP", now() + 7200, 40.0));
    eventually(|| {
        served.post("/v1/metrics", reading("DCGM_FI_DEV_GPU_TEMP", now(), 92.0));
        served.metric(&["alerts_firing", "temperature"]) == Some(1.0)
    });
    assert_eq!(served.metric(&["gpu_temperature"]), Some(92.0));
    assert_eq!(sandbox.list("status")[0]["temp_c"], 92.0);
}

#[test]
fn a_window_within_an_outage_of_the_traces_shows_it_however_long_ago_it_began() {
    let sandbox = Sandbox::with(&steady(|_| 1000));
    let outage = |flags: &str| {
        let about = |row: &Value| {
            json!([row["alert"], row["source"], row["start"].as_str().unwrap()[..16]])
        };
        Vec::from_iter(sandbox.list(&format!("alerts {flags}")).iter().map(about))
    };
    let (gone, window) = (
        [json!(["telemetry_gone", "traces", "2026-03-10T10:40"])],
        "--since 2026-03-10T20:00:00Z --until 2026-03-10T21:00:00Z",
    );
    assert_eq!((outage(""), outage(window)), (vec![], gone.to_vec()));
    sandbox.import(span(900, 1, 0, "verify", 30 * HOUR_MS, 900).request(), "").ok();
    assert_eq!([outage(""), outage(window)], [gone.clone(), gone]);
}

#[test]
fn a_receiver_that_starts_hours_into_an_outage_knows_what_a_verification_is() {
    let hung = |n: i64| span(1000 + n, 1, 0, "verify", 2 * HOUR_MS + n * 60_000, 30_000).failed();
    let other = |n: i64| span(5000 + n, 1, 0, "export", 9 * HOUR_MS + n, 30_000);
    let sandbox = Sandbox::with(&[steady(|_| 1000), (0..240).map(hung).collect()].concat());
    sandbox.configure("[serve]\nsettle = \"500ms\"\n[diagnosis]\nenabled = false");
    let served = sandbox.serve("");
    served.post(
        "/v1/traces",
        one_request(&Vec::from_iter((240..250).map(hung).chain((0..7).map(other)))),
    );
    eventually(|| served.metric(&["breaches_total"]) > Some(0.0));
    assert_eq!(served.metric(&["breaches_total"]), Some(10.0));
}

#[test]
fn a_root_that_doctor_suggests_survives_a_shell() {
    let top = |n: i64| span(n, 2, 1, "run $(all) now", n * 1000, 500).model("ocr");
    let sandbox = Sandbox::with(&Vec::from_iter((1..9).map(top)));
    sandbox.run("doctor").says(0, &["--root 'run $(all) now'"]);
}
