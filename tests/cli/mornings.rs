//! Two simulated weeks as a platform team would see them: each night's run, with the data up to that night.

use serde_json::Value;

use crate::support::*;

const MINUTE_MS: i64 = 60_000;
const HOUR_MS: i64 = 60 * MINUTE_MS;
const DAY_MS: i64 = 24 * HOUR_MS;

/// The time of day on a day counted from 2026-03-10.
fn at(day: i64, hour: i64, minute: i64) -> i64 {
    day * DAY_MS + (hour - 9) * HOUR_MS + minute * MINUTE_MS
}

/// A neighbour takes the GPU for 20 minutes on four afternoons.
fn has_neighbour(ms: i64) -> bool {
    (2..6).any(|day| (at(day, 14, 0)..at(day, 14, 20)).contains(&ms))
}

/// The starts of a day's verifications, from 12:00 to 16:00. Its traffic is 2% above the day before's.
fn starts(day: i64) -> Vec<i64> {
    let count = (240.0 * 1.02f64.powi(day as i32)) as i64;
    (0..count).map(|n| at(day, 12, 0) + n * 4 * HOUR_MS / count).collect()
}

fn traces(day: i64) -> Vec<Span> {
    let verification = |(n, start): (i64, i64)| {
        let trace = 1 + n + 1000 * day;
        let is_released = (at(7, 13, 0)..at(11, 14, 0)).contains(&start);
        let is_out = (at(9, 14, 30)..at(9, 15, 0)).contains(&start);
        let ocr = match () {
            _ if has_neighbour(start) => 9000,
            _ if is_released => 4000,
            _ => 3000,
        };
        let ocr = ocr + ocr * (n * 7 % 11 - 5) / 100;
        // One verification of a healthy day is late for no reason that lasts.
        let vendor = if (day, n) == (1, 100) { 6000 } else { 1000 + n * 13 % 50 };
        let call = span(trace, 2, 1, "ocr", start, ocr).model("reader").service("reader");
        let call = call.resource("gpu.uuid", "GPU-a").resource("k8s.pod.name", "reader-0");
        let fail = |span: Span| if is_out { span.failed() } else { span };
        [
            fail(span(trace, 1, 0, "verify", start, ocr + vendor)),
            call.resource("service.version", if is_released { "2.0" } else { "1.0" }),
            fail(span(trace, 3, 1, "screen", start + ocr, vendor).kind(CLIENT)),
        ]
    };
    (0..).zip(starts(day)).flat_map(verification).collect()
}

fn samples(day: i64) -> String {
    let starts = starts(day);
    let sample = |n: i64| {
        let ms = at(day, 12, 0) + n * 30_000;
        let is_busy = starts.iter().any(|start| (500..3000).contains(&(ms - start)));
        let (util, mib) =
            if has_neighbour(ms) { (99, 15_000) } else { (90 * i64::from(is_busy), 6000) };
        let fields = [
            ("GPU_UTIL", util),
            ("FB_USED", mib),
            ("FB_FREE", 24_000 - mib),
            ("SM_CLOCK", 1700),
            ("GPU_TEMP", 60 + n % 4),
        ];
        let labels = r#"UUID="GPU-a",gpu="0",Hostname="n1""#;
        fields
            .map(|(name, value)| format!("DCGM_FI_DEV_{name}{{{labels}}} {value} {}\n", T0_MS + ms))
    };
    (0..480).flat_map(sample).collect()
}

/// For each morning: whether the objective held, and the start of each further line with some of its words.
const MORNINGS: [(&str, &[[&str; 2]]); 14] = [
    ("held", &[]),
    ("held", &[]),
    ("was missed", &[["New: ", "n1/0"]]),
    ("was missed", &[["Again: ", "the same time as the day before"]]),
    ("was missed", &[["Again: ", "each day at about 14:00, for 3 days"]]),
    ("was missed", &[["Again: ", "each day at about 14:00, for 4 days"]]),
    ("held", &[["Not seen since the day before: ", "n1/0"]]),
    ("held", &[["New, since 13:00: ", "reader ran a slower version"]]),
    ("held", &[["Still, since 2026-03-17 13:00: ", "No breach."]]),
    ("was missed", &[["New: ", "failed, 14:30 to 1"], ["Still, ", "slower version"]]),
    ("held", &[["Still, ", "slower version"], ["Not seen since the day before: ", "failed"]]),
    ("held", &[["Ended at 1", "slower version"]]),
    ("held", &[]),
    ("held", &[]),
];

#[test]
fn each_morning_of_two_weeks_says_what_is_new_what_goes_on_and_what_has_ended() {
    let sandbox = Sandbox::new();
    sandbox.configure("[report]\nbase_url = \"http://reports.example/kyc/\"");
    let morning = |day: i64| {
        sandbox.write("traces", lines(&traces(day)));
        sandbox.write("samples", samples(day));
        sandbox.run("import traces samples").ok();
        sandbox.run(&format!("nightly --out out --date 2026-03-{}", 10 + day)).ok()
    };
    let messages = Vec::from_iter((0..14).map(morning));
    let all = messages.concat();
    for (message, (held, news)) in messages.iter().zip(MORNINGS) {
        let lines = Vec::from_iter(message.lines());
        assert!(lines[0].contains(&format!("99% within 8 s {held}: ")), "{message}");
        assert!(lines[0].contains("of its error budget"), "{message}");
        assert_eq!(lines.len(), 1 + news.len(), "{message}");
        for (line, [start, words]) in lines[1..].iter().zip(news) {
            assert!(line[2..].starts_with(start) && line.contains(words), "{message}");
        }
    }
    for link in
        all.split_whitespace().filter_map(|word| word.strip_prefix("http://reports.example/kyc/"))
    {
        assert!(sandbox.path("out").join(link).is_file(), "{link}");
    }

    assert!(!sandbox.path("out/2026-03-11/incident-1.html").exists());
    let page = sandbox.read("out/2026-03-14/index.html");
    for words in ["for 3 days", "../2026-03-13/index.html", "../2026-03-15/index.html"] {
        assert!(page.contains(words), "{words}");
    }
    let trend: Value = serde_json::from_str(&sandbox.read("out/trend.json")).unwrap();
    let missed = sandbox.sql("select count(*) from verifications where breach or failed");
    assert_eq!(format!("{:.0}", trend["month"]["spent"].as_f64().unwrap()), missed[0]);
    assert!(sandbox.read("out/index.html").contains("Change 1: reader ran a slower version"));

    let day = |date: i64| format!("--since 2026-03-{date} --until 2026-03-{}", date + 1);
    assert_eq!(
        sandbox.json(&format!("analyze {}", day(13)))["incidents"][0]["status"],
        "recurring"
    );
    assert_eq!(sandbox.json(&format!("analyze {}", day(16)))["ended"][0]["gpu"], "GPU-a");
}
