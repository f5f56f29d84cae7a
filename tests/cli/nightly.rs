//! `nightly`, and the change since the period before.

use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::support::*;

const HOUR_MS: i64 = 3_600_000;
const DAY_MS: i64 = 24 * HOUR_MS;
/// 2026-03-10T00:00:00Z.
const MIDNIGHT_MS: i64 = -9 * HOUR_MS;

fn verification(start_ms: i64, ms: i64) -> [Span; 2] {
    let id = start_ms + 400 * DAY_MS;
    let call = span(id, 2, 1, "read", start_ms, ms)
        .model("ocr")
        .service("worker")
        .resource("gpu.uuid", "GPU-a");
    [span(id, 1, 0, "verify", start_ms, ms), call]
}

/// One verification an hour, on the half hour.
pub fn hourly(first_day: i64, days: i64) -> Vec<Span> {
    (24 * first_day..24 * (first_day + days))
        .flat_map(|hour| verification(MIDNIGHT_MS + hour * HOUR_MS + HOUR_MS / 2, 500))
        .collect()
}

fn read(sandbox: &Sandbox, path: &str) -> Value {
    serde_json::from_str(&sandbox.read(&format!("out/{path}.json"))).unwrap()
}

pub fn count(sandbox: &Sandbox, date: &str) -> Value {
    read(sandbox, &format!("{date}/report"))["verifications"].clone()
}

#[test]
fn a_day_is_the_zones_also_when_its_clocks_change() {
    let sandbox = Sandbox::with(&[hourly(18, 3), hourly(228, 3)].concat());
    sandbox.configure("tz = \"Europe/Berlin\"");
    sandbox.run("nightly --out out --date 2026-10-25").ok();
    assert_eq!(
        [
            count(&sandbox, "2026-03-29"),
            count(&sandbox, "2026-03-30"),
            count(&sandbox, "2026-10-25")
        ],
        [23, 24, 25]
    );
    assert!(!sandbox.path("out/2026-10-26").exists());
}

#[test]
fn it_catches_up_and_then_redoes_only_a_day_with_late_data() {
    let sandbox = Sandbox::with(&hourly(0, 3));
    let reported = || {
        let run = sandbox.run("nightly --out out");
        assert_eq!(run.code, 0, "{}", run.err);
        run.err
            .lines()
            .filter(|line| line.starts_with("Reported") && line.contains("2026-03-1"))
            .map(String::from)
            .collect::<Vec<_>>()
    };
    assert_eq!(reported().len(), 3);
    assert_eq!(reported(), [""; 0]);
    sandbox.import(lines(&verification(DAY_MS, 9000)), "").ok();
    assert_eq!(reported(), ["Reported anew: 2026-03-11."]);
    assert_eq!(count(&sandbox, "2026-03-11"), 25);
    assert_eq!(read(&sandbox, "trend")["days"][1]["breaches"], 1);
}

#[test]
fn two_runs_at_once_post_once_and_a_missed_gate_still_publishes() {
    let posts = Arc::new(Mutex::new(Vec::new()));
    let seen = posts.clone();
    let hook = stub(move |_, body| {
        seen.lock().unwrap().push(serde_json::from_str::<Value>(&body).unwrap());
        (200, String::new())
    });
    let sandbox = Sandbox::with(&[hourly(0, 1), verification(0, 9000).into()].concat());
    let line =
        format!("nightly --out out --date 2026-03-10 --max-breach-rate 1% --webhook {hook}/secret");
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| sandbox.run(&line).says(3, &["1 of 25 verifications"]));
        }
    });
    assert_eq!(posts.lock().unwrap().iter().map(|post| &post["breaches"]).collect::<Vec<_>>(), [1]);
    assert!(!sandbox.read("out/2026-03-10/index.html").contains("secret"));
}

#[test]
fn retention_is_off_unless_set_and_a_days_report_outlives_it() {
    let sandbox = Sandbox::with(&hourly(-300, 1));
    sandbox.run("nightly --out out").ok();
    assert_eq!(sandbox.count("spans"), 48);
    for _ in 0..2 {
        sandbox.run("nightly --out out --retention 30d").ok();
    }
    assert_eq!((sandbox.count("spans"), count(&sandbox, "2025-05-14")), (0, 24.into()));
}

#[test]
fn the_trend_gives_the_date_on_which_growth_uses_up_the_headroom() {
    // The peak doubles each week from 0.25 a second. One replica at 0.5 s a call holds 2, so in three weeks.
    let day = |day: i64| {
        let gap_ms = 4000.0 / 2f64.powf(day as f64 / 7.0);
        (0..(600_000.0 / gap_ms) as i64)
            .flat_map(move |n| verification(day * DAY_MS + (n as f64 * gap_ms) as i64, 500))
    };
    let sandbox = Sandbox::with(&(0..8).flat_map(day).collect::<Vec<_>>());
    sandbox.run("nightly --out out --date 2026-03-17").ok();
    let trend = read(&sandbox, "trend");
    let date =
        trend["outlook"]["headroom_used_up_on"].as_str().unwrap_or_else(|| panic!("{trend}"));
    assert!(("2026-03-30"..="2026-04-01").contains(&date), "{date}");
}

#[test]
fn a_comparison_tells_a_slower_model_from_noise() {
    let hour = |hour: i64, ms: i64| {
        (0..600).flat_map(move |n| {
            verification(hour * HOUR_MS + n * 6000, ms + (n * n + hour * n) % 97)
        })
    };
    let sandbox =
        Sandbox::with(&hour(0, 500).chain(hour(1, 500)).chain(hour(2, 700)).collect::<Vec<_>>());
    let page = |since: i64| {
        sandbox.run(&format!("report --out out --compare --since 2026-03-10T{since}:00:00Z --until 2026-03-10T{}:00:00Z", since + 1)).ok();
        sandbox.read("out/index.html")
    };
    let (calm, slower) = (page(10), page(11));
    assert!(calm.contains("within noise") && !calm.contains(['▲', '▼']));
    assert!(slower.contains("▲ higher"));
}

#[test]
fn a_comparison_takes_like_hours_and_says_where_there_is_too_little_data() {
    let day = |day: i64, hours: i64, an_hour: i64| {
        (0..hours * an_hour)
            .flat_map(move |n| verification(day * DAY_MS + n * HOUR_MS / an_hour, 500))
    };
    let days = day(0, 2, 500).chain(day(1, 2, 620)).chain(day(2, 1, 620)).chain(day(3, 1, 10));
    let sandbox = Sandbox::with(&Vec::from_iter(days));
    let compared = |date: i64| {
        sandbox.run(&format!(
            "report --out out --compare --since 2026-03-{date} --until 2026-03-{}",
            date + 1
        ))
    };
    compared(11).says(0, &["verifications rose from 1,000 to 1,240"]);
    compared(12).says(0, &["in the hours that both have data for, nothing changed"]);
    compared(13).says(0, &["too little data"]);
    compared(15).says(0, &["too little data"]);
}

#[test]
fn the_trend_shows_the_days_without_data_as_such() {
    let sandbox = Sandbox::with(&[hourly(0, 1), hourly(4, 1)].concat());
    sandbox.run("nightly --out out --date 2026-03-15").ok();
    let page = sandbox.read("out/index.html");
    assert!(page.contains("2026-03-11 to 2026-03-13") && page.contains(">no data<"));
}
