//! From a session's id to its verification, and to its erasure.

use std::fs;

use crate::intact::state;
use crate::support::*;

const HOUR_MS: i64 = 3_600_000;
const KEY: &str = "[verification]\nkey = \"applicant.ref\"";

/// The request `id` of a person. It is slow if the id is 2.
fn request(id: i64, start_ms: i64, person: &str) -> [Span; 2] {
    let ms = if id == 2 { 9000 } else { 500 };
    let root = span(id, 1, 0, "POST /verify", start_ms, ms).kind(SERVER);
    [
        root.attribute("applicant.ref", person).attribute("order.id", "A-8"),
        span(id, 2, 1, "infer", start_ms, ms).model("ocr").service("worker"),
    ]
}

/// Ten people with three requests each, from `A-0` on. The config that named the key is gone.
fn people() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.configure(KEY);
    let spans = (1..=30).flat_map(|id| request(id, id * 20_000, &format!("A-{}", (id - 1) / 3)));
    sandbox.import(lines(&Vec::from_iter(spans)), "").ok();
    fs::remove_file(sandbox.path("config.toml")).unwrap();
    sandbox
}

fn traces(sandbox: &Sandbox) -> usize {
    sandbox.sql("select distinct trace_id from spans").len()
}

#[test]
fn a_key_erases_every_visit_and_its_linked_work_whoever_wrote_them() {
    let sandbox = people();
    let task = span(41, 1, 0, "task", 9 * HOUR_MS + 600, 50).kind(CONSUMER).links(&[(40, 1)]);
    sandbox.import(lines(&request(40, 9 * HOUR_MS, "A-0")) + &task.request(), "").ok();
    sandbox.run("purge --key A-0 --dry-run").says(0, &["Would remove 9 spans", "5 traces"]);
    sandbox.run("purge --key A-0").says(0, &["Removed 9 spans"]);
    assert_eq!(traces(&sandbox), 27);
    // Every request has this value too, in an attribute that is not the key.
    sandbox.run("purge --key A-8").says(0, &["3 traces"]);
}

#[test]
fn a_trace_takes_its_session_with_it_and_names_the_persons_other_visits() {
    let sandbox = people();
    sandbox.import(lines(&request(40, 9 * HOUR_MS, "A-0")), "").ok();
    sandbox
        .run("purge --trace 2")
        .says(0, &["3 traces", "1 other trace with the same `applicant.ref`"]);
    assert_eq!(traces(&sandbox), 28);
}

#[test]
fn a_store_from_before_the_keys_were_noted_is_searched_by_value() {
    let sandbox = people();
    fs::remove_dir_all(sandbox.path("store/keys")).unwrap();
    sandbox.run("purge --key A-1").says(0, &["3 traces"]);
    sandbox.run("purge --trace 1").says(0, &["2 other traces with the same `applicant.ref`"]);
}

#[test]
fn a_purge_fails_unless_it_found_all_that_was_named() {
    let sandbox = people();
    for line in ["--key nobody", "--trace ff", "--since 2020-01-01 --until 2020-01-02"] {
        let run = sandbox.run(&format!("purge {line}"));
        run.says(1, &["nothing was found"]);
        assert!(!run.err.contains("nobody"));
    }
    sandbox.run("purge --key A-1 --key nobody").says(1, &["3 traces", "--key number 2"]);
}

#[test]
fn a_purge_fails_without_the_secret_of_every_writer() {
    let sandbox = people();
    let with_secret = |line| Run::of(sandbox.command(line).env("GPUBLAME_KEY_SECRET", "theirs"));
    sandbox.write("more", lines(&request(40, HOUR_MS, "A-0")));
    with_secret("import more").ok();
    sandbox.run("purge --key A-0").says(1, &["3 traces", "GPUBLAME_KEY_SECRET"]);
    with_secret("purge --key A-0").says(0, &["1 trace"]);
}

#[test]
fn a_purge_lists_the_reports_that_hold_its_traces() {
    let sandbox = people();
    for line in ["report --out all", "nightly --out days --date 2026-03-10"] {
        sandbox.run(line).ok();
    }
    sandbox.run("report --out earlier --until 2026-03-10T09:00:30Z").ok();
    fs::create_dir(sandbox.path("wiki")).unwrap();
    sandbox.write("wiki/why.md", format!("See {:032x}.", 2));
    let listed = sandbox.run("purge --key A-0 --reports wiki").ok();
    for file in ["/all/report.json", "/days/2026-03-10/incident-1.html", "wiki/why.md"] {
        assert!(listed.contains(file), "{listed}");
    }
    assert!(!listed.contains("/earlier/"), "{listed}");
}

#[test]
fn explain_and_where_find_a_verification_by_its_key_and_store_no_value() {
    let sandbox = people();
    let explanation = sandbox.json("explain --key A-0");
    assert_eq!(explanation["trace_id"], format!("{:032x}", 1));
    assert_eq!(explanation["breach"], true);
    sandbox.run("explain --key A-77").says(1, &["no trace has that value"]);

    let before = state(&sandbox, "store");
    for (condition, expected) in
        [("=A-0", [1, 1]), ("=A-4", [1, 0]), ("!=A-0", [9, 0]), ("=A-77", [0, 0])]
    {
        let found = sandbox.json(&format!("analyze --where applicant.ref{condition}"));
        assert_eq!([&found["verifications"], &found["breaches"]], expected, "{condition}");
        assert!(!found["warnings"].to_string().contains("dropped on arrival"));
    }
    assert_eq!(state(&sandbox, "store"), before);
}
