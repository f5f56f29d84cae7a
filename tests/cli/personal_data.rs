//! People's names reach nothing that gpublame writes, and the store is closed to those who were not let in.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;

use crate::blame::steady;
use crate::receiver::start;
use crate::support::*;

const PEOPLE: [&str; 7] = ["Una", "Bell", "tom.hunter", "Okafor", "ruth-park", "joybanks", "Zoë"];

/// Spans with those names, beneath the root of one trace.
fn about_people(trace: i64) -> Vec<Span> {
    let names = [
        "GET /cases/tom.hunter/photo",
        "match Una Bell",
        "store Okafor_front.png",
        "lookup by=Zoë",
    ];
    let own = |(id, name)| span(trace, id, 1, name, trace * 20_000 + id, 900);
    let fetch = own((20, "GET")).kind(CLIENT);
    let fetch = fetch.attribute("url.full", "https://ruth-park.pages.example.org/joybanks/id.png");
    (10..).zip(names).map(own).chain([fetch]).collect()
}

#[track_caller]
fn assert_nobody_is_named(text: &str) {
    let words = Vec::from_iter(text.split(|c: char| !c.is_alphanumeric() && !".-".contains(c)));
    for person in PEOPLE {
        assert!(
            !words.iter().any(|word| word.starts_with(&format!("{person}.")) || *word == person),
            "{person}"
        );
    }
}

fn stored(sandbox: &Sandbox) -> String {
    sandbox.sql("select distinct name, attributes from spans").concat()
}

#[test]
fn an_import_keeps_the_names_that_recur_and_none_of_a_person() {
    let own = (1..=300).map(|n| span(n, 9, 1, "Ausweis prüfen", n * 20_000, 9));
    let spans = [steady(|n| if n == 77 { 4000 } else { 900 }), own.collect(), about_people(77)];
    let sandbox = Sandbox::with(&spans.concat());
    assert_nobody_is_named(&stored(&sandbox));
    sandbox.run("report --out out").ok();
    assert!(sandbox.read("out/report.json").contains("GET /cases/{id}/photo"));
    sandbox
        .files("out")
        .iter()
        .for_each(|it| assert_nobody_is_named(&fs::read_to_string(it).unwrap()));

    // A later writer knows from the store what recurs.
    let late = [span(400, 1, 0, "Ausweis prüfen", 0, 9), span(401, 1, 0, "joybanks", 0, 9)];
    sandbox.import(lines(&late), "").ok();
    assert_eq!(sandbox.sql("select count(*) from spans where name = 'Ausweis prüfen'"), ["301"]);
    assert_nobody_is_named(&stored(&sandbox));
}

#[test]
fn a_new_receiver_stores_and_logs_no_name() {
    let (sandbox, served) = start("settle = \"100ms\"");
    for span in about_people(1) {
        served.post("/v1/traces", span.request());
    }
    eventually(|| sandbox.read("serve.log").contains("commonest top spans"));
    assert_nobody_is_named(&(stored(&sandbox) + &sandbox.read("serve.log")));
}

#[test]
fn an_error_gives_the_place_of_a_bad_value_and_not_the_value() {
    let (sandbox, served) = start("");
    let bad = [("attributes", "Una Bell".into()), ("name", serde_json::json!(19_840_229))];
    for (field, value) in bad {
        let request =
            span(1, 1, 0, "verify", 0, 9).set("events", "Una \"Bell\"").set(field, value).request();
        let (status, answer) = served.post("/v1/traces", request.clone());
        let run = sandbox.import(request, "");
        run.says(1, &["line 1", "invalid type"]);
        assert_eq!(status, 400);
        assert_nobody_is_named(&(answer + &run.err));
        assert!(!run.err.contains("19840229"));
    }
    let csv =
        "timestamp, uuid, temperature.gpu\n2026/03/10 09:00:00, GPU-a, Okafor\nOkafor, GPU-a, 60\n";
    for input in [csv, r#"{"error": "no match for Una Bell"}"#] {
        let run = sandbox.import(input, "--tz UTC");
        run.says(1, &["line"]);
        assert_nobody_is_named(&run.err);
    }
}

#[test]
fn a_new_store_is_closed_to_other_users_unless_its_folder_is_shared() {
    let sandbox = Sandbox::new();
    sandbox.write("input", span(1, 1, 0, "verify", 0, 9).request());
    let mode = |name: &str| sandbox.path(name).metadata().unwrap().mode() & 0o777;
    let import = |store: &str| {
        let script = "umask 022; exec \"$0\" import input --store \"$1\"";
        let mut shell = Command::new("sh");
        shell.args(["-c", script, env!("CARGO_BIN_EXE_gpublame"), store]);
        Run::of(shell.current_dir(sandbox.path(""))).ok();
        ["", "/spans", "/SECRET"].map(|part| mode(&format!("{store}{part}")))
    };
    for (folder, bits) in [("empty", 0o755), ("used", 0o755), ("shared", 0o2770)] {
        fs::create_dir(sandbox.path(folder)).unwrap();
        fs::set_permissions(sandbox.path(folder), Permissions::from_mode(bits)).unwrap();
    }
    sandbox.write("used/notes", "");
    assert_eq!([import("new"), import("empty")], [[0o700, 0o755, 0o600]; 2]);
    assert_eq!(import("used"), [0o755, 0o700, 0o600]);
    assert_eq!(import("shared"), [0o770, 0o755, 0o640]);

    fs::set_permissions(sandbox.path("new"), Permissions::from_mode(0o755)).unwrap();
    assert_eq!(import("new"), [0o755, 0o755, 0o600], "what the owner has opened stays open");
    drop(sandbox.serve("--log-dir log"));
    assert_eq!(mode("log"), 0o700);
}

#[test]
fn serve_listens_beyond_loopback_only_with_a_token_or_when_told_to() {
    let sandbox = Sandbox::new();
    // This address is reserved for documentation, so no machine has it, and nothing ever listens.
    let line = "serve --grpc 127.0.0.1:0 --http 192.0.2.1:4318";
    sandbox.run(line).says(2, &["--token-file", "--allow-unauthenticated"]);
    sandbox.run("serve --grpc 192.0.2.1:4317 --http 127.0.0.1:0").says(2, &["192.0.2.1:4317"]);
    sandbox.write("token", "hunter2");
    for flag in ["--token-file token", "--allow-unauthenticated"] {
        sandbox.run(&format!("{line} {flag}")).says(1, &["cannot listen"]);
    }
}
