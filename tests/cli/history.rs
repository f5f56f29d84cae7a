//! Changes that last: they are found, dated and blamed days later, also after the spans before them are gone.

use serde_json::{Value, json};

use crate::support::*;

const HOUR_MS: i64 = 3_600_000;
/// The days have a verification every so often.
const EVERY_MS: i64 = 120_000;
/// Every change here begins 30 hours in.
const CHANGE_MS: i64 = 30 * HOUR_MS;
const CHANGE: &str = "2026-03-11T15:00:00Z";
const LAST_DAY: &str = "--since 2026-03-13 --until 2026-03-14";

/// What one verification takes, in milliseconds.
#[derive(Clone, Copy)]
struct Times {
    ocr: i64,
    version: &'static str,
    vendor: i64,
}

const HEALTHY: Times = Times { ocr: 4000, version: "1.0", vendor: 1000 };
const SLOW_RELEASE: Times = Times { ocr: 7500, version: "2.0", ..HEALTHY };

/// Verifications that call a model and then a vendor, from some hour to some other.
fn hours(hours: std::ops::Range<i64>, site: &str, times: impl Fn(i64) -> Times) -> Vec<Span> {
    let verification = |n: i64| {
        let start = n * EVERY_MS;
        let trace = 1 + n + 1_000_000 * site.len() as i64;
        let Times { ocr, version, vendor } = times(start);
        let [ocr, vendor] = [ocr, vendor].map(|ms| ms + ms * (n * 7 % 11 - 5) / 100);
        let call = span(trace, 2, 1, "ocr", start, ocr).model("reader").service("reader");
        let spans = [
            span(trace, 1, 0, "verify", start, ocr + vendor).attribute("user.id", "customer-4711"),
            call.resource("service.version", version),
            span(trace, 3, 1, "screen", start + ocr, vendor).kind(CLIENT),
        ];
        spans.map(|span| span.resource("deployment.environment.name", site))
    };
    (hours.start * HOUR_MS / EVERY_MS..hours.end * HOUR_MS / EVERY_MS)
        .flat_map(verification)
        .collect()
}

/// Four days, of which the last is whole.
fn days_with(changed: Times) -> Sandbox {
    Sandbox::with(&hours(0..87, "live", |ms| if ms < CHANGE_MS { HEALTHY } else { changed }))
}

/// Each change's stage, reason, start and end.
fn changes(sandbox: &Sandbox, flags: &str) -> Vec<Value> {
    let brief = |row: &Value| {
        json!([row["stage"], row["reason"], second(&row["since"]), second(&row["until"])])
    };
    sandbox.list(&format!("changes {flags}")).iter().map(brief).collect()
}

fn second(time: &Value) -> Option<String> {
    time.as_str().map(|text| format!("{}Z", &text[..19]))
}

/// The one incident of the last day, which must hold all of its 720 verifications.
#[track_caller]
fn the_incident(sandbox: &Sandbox) -> Value {
    let found = sandbox.json(&format!("analyze {LAST_DAY}"));
    let [incident] = &found["incidents"].as_array().unwrap()[..] else { panic!("{found:#}") };
    assert_eq!(incident["breaches"], 720, "{incident:#}");
    json!([incident["stage"], incident["reason"], second(&incident["cause_since"])])
}

#[test]
fn a_release_of_two_days_ago_is_one_dated_incident() {
    let sandbox = days_with(SLOW_RELEASE);
    assert_eq!(the_incident(&sandbox), json!(["ocr", "release", CHANGE]));
    assert_eq!(changes(&sandbox, LAST_DAY), [json!(["ocr", "release", CHANGE, null])]);
    sandbox
        .run(&format!("analyze {LAST_DAY}"))
        .says(0, &["Since 2026-03-11 15:00, reader ran a slower version"]);
    assert_eq!(sandbox.sql("select factor, breaches from changes"), ["work_ms,1710"]);
}

#[test]
fn a_service_without_a_model_has_a_history_too() {
    let sandbox = days_with(Times { vendor: 5000, ..HEALTHY });
    let [stage, reason, since] = &the_incident(&sandbox).as_array().unwrap().clone()[..] else {
        panic!()
    };
    assert_eq!([stage, reason], ["screen", "dependency"]);
    assert!(since.as_str().unwrap().starts_with("2026-03-11T15:0"), "{since}");
}

#[test]
fn a_change_that_breaks_no_budget_is_listed_with_its_gpu_time() {
    let sandbox = days_with(Times { ocr: 5000, ..SLOW_RELEASE });
    let [change] = &sandbox.list(&format!("changes {LAST_DAY}"))[..] else { panic!() };
    assert_eq!(change["breaches"], 0);
    let seconds = change["gpu_seconds"].as_f64().unwrap();
    assert!((seconds / 720.0 - 1.0).abs() < 0.1, "{seconds}");
}

#[test]
fn healthy_days_have_no_change_and_a_rollback_ends_one() {
    assert_eq!(changes(&days_with(HEALTHY), ""), [] as [Value; 0]);
    let is_out = |ms| (CHANGE_MS..CHANGE_MS + 12 * HOUR_MS).contains(&ms);
    let sandbox =
        Sandbox::with(&hours(0..87, "live", |ms| if is_out(ms) { SLOW_RELEASE } else { HEALTHY }));
    let [change] = &changes(&sandbox, "")[..] else { panic!() };
    assert!(change[3].as_str().unwrap().starts_with("2026-03-12T02:58"), "{change}");
    assert_eq!(changes(&sandbox, LAST_DAY), [] as [Value; 0]);
}

#[test]
fn the_history_outlives_the_spans_and_holds_nothing_personal() {
    let sandbox = Sandbox::new();
    sandbox.configure("[attributes]\nkeep = [\"user.id\"]\n");
    let times = |ms| if ms < CHANGE_MS { HEALTHY } else { SLOW_RELEASE };
    sandbox.import(lines(&hours(0..40, "live", times)), "").ok();
    sandbox.run("compact --retention 1d").ok();
    assert_eq!(sandbox.files("store/spans"), [] as [std::path::PathBuf; 0]);
    let profiles = sandbox.files("store/history");
    assert_eq!(profiles.len(), 40);
    for bytes in profiles.iter().map(|path| std::fs::read(path).unwrap()) {
        assert!(bytes.len() < 2000 && !String::from_utf8_lossy(&bytes).contains("customer"));
    }
    sandbox.import(lines(&hours(63..87, "live", times)), "").ok();
    assert_eq!(the_incident(&sandbox), json!(["ocr", "release", CHANGE]));
}

#[test]
fn late_data_and_a_purge_correct_the_history() {
    let sandbox = Sandbox::with(&hours(30..87, "live", |_| SLOW_RELEASE));
    assert_eq!(changes(&sandbox, LAST_DAY), [] as [Value; 0]);
    sandbox.import(lines(&hours(0..30, "live", |_| HEALTHY)), "").ok();
    assert_eq!(the_incident(&sandbox), json!(["ocr", "release", CHANGE]));
    sandbox.run(&format!("purge --since 2026-03-10 --until {CHANGE}")).ok();
    assert_eq!(changes(&sandbox, LAST_DAY), [] as [Value; 0]);
    assert_eq!(sandbox.files("store/history/date=2026-03-10"), [] as [std::path::PathBuf; 0]);
}

#[test]
fn an_accepted_change_is_listed_and_blamed_for_nothing() {
    let sandbox = days_with(SLOW_RELEASE);
    let accept = |before: &str| {
        sandbox.configure(&format!("[[accepted]]\nname = \"reader\"\nbefore = \"{before}\"\n"))
    };
    accept("2026-03-11");
    assert_eq!(the_incident(&sandbox)[1], "release");
    accept("2026-03-12");
    assert_eq!(sandbox.sql("select accepted, breaches from changes"), ["true,0"]);
    accept("today");
    sandbox.run("changes").says(1, &["config.toml", "a fixed date"]);
}

#[test]
fn a_release_in_staging_is_no_change_of_production() {
    let mut spans = hours(0..40, "live", |_| HEALTHY);
    spans.extend(hours(0..40, "staging", |ms| if ms < CHANGE_MS { HEALTHY } else { SLOW_RELEASE }));
    let sandbox = Sandbox::with(&spans);
    assert_eq!(sandbox.sql("select site, reason from changes"), ["staging,release"]);
    assert_eq!(changes(&sandbox, "--where deployment.environment.name=live"), [] as [Value; 0]);
}

#[test]
fn a_damaged_profile_is_made_again_or_else_named() {
    let sandbox = days_with(SLOW_RELEASE);
    let before = changes(&sandbox, "");
    let first = sandbox.files("store/history").remove(0);
    std::fs::write(&first, b"rubbish").unwrap();
    assert_eq!(changes(&sandbox, ""), before);
    sandbox.run("compact --retention 1d").ok();
    std::fs::write(&first, b"rubbish").unwrap();
    sandbox.run("changes").says(0, &["hour=09/profile.", "ran a slower version"]);
}

#[test]
fn explain_shows_each_factor_beside_its_reference() {
    let factors =
        days_with(SLOW_RELEASE).json(&format!("explain {:032x}", 4_002_500))["factors"].clone();
    let moved =
        Vec::from_iter(factors.as_array().unwrap().iter().filter(|row| row["has_moved"] == true));
    let [work] = &moved[..] else { panic!("{factors:#}") };
    assert_eq!(work["factor"], "work_ms");
    assert!((3800.0..4200.0).contains(&work["reference"].as_f64().unwrap()), "{work}");
}

#[test]
fn bad_luck_gives_way_to_a_change_without_which_the_budget_would_have_held() {
    let times = |ms: i64| {
        let vendor = if ms / EVERY_MS % 4 == 0 { 3100 } else { 1100 };
        if ms < CHANGE_MS {
            Times { vendor, ..HEALTHY }
        } else {
            Times { vendor, ocr: 5000, ..SLOW_RELEASE }
        }
    };
    let sandbox = Sandbox::with(&hours(0..40, "live", times));
    assert_eq!(sandbox.blamed("stage, reason"), ["ocr,release"]);
}

/// A cached hour's key holds its whole reference, so the file would be written anew if that differed.
#[test]
fn a_late_window_has_the_references_that_the_whole_history_gives() {
    let sandbox = Sandbox::new();
    let days = "--start 2026-03-01 --duration 11d --verifications 12000 --gpu-interval 600";
    sandbox.run(&format!("simulate {days} --lasting slower_version --lasting-after 30h")).ok();
    let cached = || {
        let is_rollups = |file: &std::path::PathBuf| file.file_stem().unwrap() == "rollups";
        let files = sandbox.files("store/reduced").into_iter().filter(is_rollups);
        Vec::from_iter(files.map(|file| std::fs::read(file).unwrap()))
    };
    assert_eq!(changes(&sandbox, "").len(), 1);
    let of_all_days = cached();
    assert!(of_all_days.len() >= 11 * 24);
    sandbox.run("analyze --since 2026-03-11 --until 2026-03-12").ok();
    assert!(cached() == of_all_days);
}
