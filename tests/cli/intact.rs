//! No command destroys what is not gpublame's, or more than was meant.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::blame::with_a_slow_quarter_hour;
use crate::nightly::{count, hourly};
use crate::support::*;

const NIGHTLY: &str = "nightly --out out --date 2026-03-10";

/// Every file beneath a folder, with its content.
pub fn state(sandbox: &Sandbox, folder: &str) -> Vec<(PathBuf, Vec<u8>)> {
    sandbox.files(folder).into_iter().map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

fn put(sandbox: &Sandbox, name: &str, text: &str) {
    fs::create_dir_all(sandbox.path(name).parent().unwrap()).unwrap();
    sandbox.write(name, text);
}

#[test]
fn the_users_files_pass_from_each_report_of_a_day_to_the_next_and_outlive_a_kill() {
    let sandbox = with_a_slow_quarter_hour();
    put(&sandbox, "out/2026-03-10/drafts/why.txt", "mine");
    sandbox.run(NIGHTLY).ok();
    let page = sandbox.read("out/2026-03-10/incident-1.md");
    let edited = format!("We were paged at ten.\n{page}");
    sandbox.write("out/2026-03-10/incident-1.md", &edited);
    sandbox.write("out/2026-03-10/incident-7.md", &page);
    // A run was killed just after it had put a new report in place.
    put(&sandbox, "out/.replaced/2026-03-10/timeline.md", "mine too");
    sandbox.import(span(900, 1, 0, "verify", 0, 5).request(), "").ok();
    sandbox.run(NIGHTLY).says(0, &["Reported anew", "incident-1.md stays"]);
    let read = |name| sandbox.read(&format!("out/2026-03-10/{name}"));
    assert_eq!(
        ["drafts/why.txt", "timeline.md", "incident-1.md", "incident-7.md"].map(read),
        ["mine", "mine too", &edited, &page]
    );
    assert_eq!(count(&sandbox, "2026-03-10"), 301);
}

#[test]
fn a_file_in_the_way_stops_the_command_that_would_replace_it() {
    let sandbox = with_a_slow_quarter_hour();
    for (file, line) in [
        ("site/index.html", "report --out site"),
        ("data/report.json", "report --out data"),
        ("site/index.html", "demo --out site"),
        ("site/index.html", "nightly --out site --date 2026-03-10"),
        ("days/2026-03-10/index.html", "nightly --out days --date 2026-03-10 --retention 1d"),
        ("diary/2026-03-10", "nightly --out diary --date 2026-03-10"),
        ("etc/rules.yml", "export rules --out etc/rules.yml"),
        ("etc/hpa.yaml", "export hpa --out etc/hpa.yaml"),
        ("etc/dcgm.csv", "export dcgm --out etc/dcgm.csv"),
        ("boards/overview.json", "export grafana --out boards"),
        ("dump/traces.jsonl.gz", "simulate --verifications 9 --out dump"),
        ("dump/notes.json", "simulate --verifications 9 --store new --truth dump/notes.json"),
    ] {
        put(&sandbox, file, "Ours, on gpublame");
        sandbox.run(line).says(1, &[file]);
        assert_eq!(sandbox.read(file), "Ours, on gpublame", "{line}");
    }
    assert_eq!(sandbox.counts(), [300, 15]);
}

#[test]
fn a_command_replaces_its_own_file_until_somebody_edits_it() {
    let sandbox = with_a_slow_quarter_hour();
    for (file, line) in [
        ("report/index.html", "report --out report"),
        ("rules.yml", "export rules --out rules.yml"),
        ("keda.yaml", "export hpa --keda --out keda.yaml"),
        ("dcgm.csv", "export dcgm --out dcgm.csv"),
        ("boards/model-ocr.json", "export grafana --out boards"),
    ] {
        sandbox.run(line).ok();
        sandbox.run(line).ok();
        sandbox.write(file, sandbox.read(file) + "\n");
        sandbox.run(line).says(1, &[file, "edited"]);
    }
    for _ in 0..2 {
        sandbox.run("simulate --verifications 9 --duration 1m --out dump --truth truth.json").ok();
    }
}

#[test]
fn a_report_removes_its_old_pages_and_no_copy_of_them() {
    let sandbox = with_a_slow_quarter_hour();
    sandbox.run("report --out out").ok();
    let copies = [("incident-1.md", "incident-1-final.md"), ("model-ocr.html", "model-old.html")];
    for (page, copy) in copies {
        sandbox.write(&format!("out/{copy}"), sandbox.read(&format!("out/{page}")));
    }
    sandbox.run("report --out out --budget 1m").ok();
    assert!(!sandbox.path("out/incident-1.md").exists());
    assert!(copies.iter().all(|(_, copy)| sandbox.path("out").join(copy).exists()));
}

#[test]
fn upkeep_leaves_the_users_files_in_the_store() {
    let sandbox = Sandbox::with(&hourly(-300, 1));
    let files = ["store/spans/date=2025-05-14/hour=03/extract.parquet", "store/log/.draft.tmp"];
    files.iter().for_each(|file| put(&sandbox, file, "mine"));
    sandbox.run("compact").ok();
    sandbox.run("compact --retention 30d").says(0, &["Deleted 24 files"]);
    assert_eq!(files.map(|file| sandbox.read(file)), ["mine"; 2]);
}

#[test]
fn simulated_rows_go_only_where_there_are_no_real_ones() {
    let simulate = "simulate --verifications 20 --duration 2m --start 2026-03-10";
    let real = Sandbox::with(&hourly(0, 1));
    let before = state(&real, "store");
    for line in [simulate, "demo --store store", "demo --out ."] {
        real.run(line).says(1, &["not known to be simulated"]);
    }
    assert_eq!(state(&real, "store"), before);

    let sandbox = Sandbox::new();
    [simulate, simulate, "compact", simulate].into_iter().for_each(|it| drop(sandbox.run(it).ok()));
    let served = sandbox.serve("");
    served.post("/v1/traces", span(1, 1, 0, "verify", 0, 9).request());
    assert!(sandbox.read("serve.log").contains("holds simulated rows"));
    sandbox.run(simulate).says(1, &["not known to be simulated"]);
}

#[test]
fn a_retention_that_looks_like_a_slip_of_the_unit_is_refused() {
    let sandbox = Sandbox::with(&hourly(-300, 1));
    let before = state(&sandbox, "store");
    for command in ["compact", "nightly --out out"] {
        for period in ["3m", "180m", "30s", "30h"] {
            sandbox.run(&format!("{command} --retention {period}")).says(2, &["slip", "--force"]);
        }
    }
    sandbox.configure("[store]\nretention = \"6m\"");
    sandbox.run("compact").says(2, &["slip"]);
    assert_eq!(state(&sandbox, "store"), before);
    sandbox.run("compact --force").says(0, &["Deleted 24 files"]);

    let yesterday = jiff::Timestamp::now().as_millisecond() - T0_MS - 86_400_000;
    sandbox.import(span(1, 1, 0, "verify", yesterday, 9).request(), "").ok();
    sandbox.run("compact --retention 12h").says(0, &["Deleted 1 file"]);
}

#[test]
fn a_dry_run_names_what_would_go_and_changes_nothing() {
    let sandbox = Sandbox::with(&hourly(-300, 2));
    let before = state(&sandbox, "");
    for (line, phrases) in [
        ("compact --retention 30d", ["2025-05-15", "Would delete 96 spans"]),
        ("compact --retention 3m", ["needs --force", "Would delete 96 spans"]),
        (
            "nightly --out out --retention 30d --date 2025-05-14",
            ["report 2025-05-14", "delete 48 spans"],
        ),
        ("purge --since 2025-05-14T22:00:00Z --until 2025-05-15", ["remove 4 spans", "2 traces"]),
    ] {
        sandbox.run(&format!("{line} --dry-run")).says(0, &phrases);
    }
    assert_eq!(state(&sandbox, ""), before);
}

#[test]
fn a_named_store_that_does_not_exist_is_an_error_and_leaves_no_trace() {
    let sandbox = Sandbox::new();
    let lines = "analyze; breaches; explain 1; gpus; alerts; plan; doctor; sql 'select 1'; status; reduce; compact; \
        purge --trace 1; report --out out; nightly --out out; export grafana; export hpa";
    for line in lines.split(';') {
        sandbox.run(line).says(1, &["there is no store at store"]);
    }
    assert_eq!(fs::read_dir(sandbox.path("")).unwrap().count(), 0);
    ["export rules", "export hpa --deployment ocr"]
        .into_iter()
        .for_each(|it| drop(sandbox.run(it).ok()));
}

#[test]
fn a_command_says_which_lock_it_waits_for() {
    let sandbox = Sandbox::with(&hourly(0, 1));
    fs::create_dir(sandbox.path("out")).unwrap();
    for (file, line) in [("store/LOCK", "compact"), ("out/.lock", NIGHTLY)] {
        let lock = fs::File::create(sandbox.path(file)).unwrap();
        lock.lock().unwrap();
        let log = fs::File::create(sandbox.path("log")).unwrap();
        let mut waiting = Running(sandbox.command(line).stderr(log).spawn().unwrap());
        eventually(|| sandbox.read("log").contains(&format!("Waiting for {file}")));
        lock.unlock().unwrap();
        assert!(waiting.0.wait().unwrap().success());
    }
}

#[test]
fn the_manuals_backup_of_a_running_store_restores_rows_log_and_key() {
    let manual = include_str!("../../docs/operating.md").split("## Backups").nth(1).unwrap();
    let mut blocks = manual.split("```sh\n").skip(1).map(|it| it.split("```").next().unwrap());
    let sandbox = Sandbox::new();
    let mut shell = || {
        let mut shell = Command::new("sh");
        shell.args(["-ec", blocks.next().unwrap()]).env("GPUBLAME_STORE", "store");
        Run::of(shell.current_dir(sandbox.path(""))).ok()
    };
    sandbox.configure("[verification]\nkey = \"visit\"\n[serve]\nflush_interval = \"1h\"");
    sandbox.import(lines(&hourly(0, 1)), "").ok();
    let served = sandbox.serve("");
    served.post("/v1/traces", span(1, 1, 0, "verify", 0, 9000).attribute("visit", "v-1").request());
    let answer = sandbox.json("analyze");
    shell();
    drop(served);
    sandbox.run("compact --retention 1d").ok();
    shell();
    assert_eq!(sandbox.json("analyze"), answer);
    sandbox.configure("");
    sandbox.run("purge --key v-1").says(0, &["Removed 1 span"]);
}
