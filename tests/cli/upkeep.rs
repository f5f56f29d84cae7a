//! `compact`, `purge` and `reduce`, and stores that are damaged or old.

use std::fs;

use crate::blame::{samples, with_a_slow_quarter_hour};
use crate::receiver::start;
use crate::support::*;

#[test]
fn compaction_changes_no_answer_and_retention_is_off_unless_set() {
    let sandbox = with_a_slow_quarter_hour();
    sandbox.run("import input").ok();
    let before = sandbox.json("analyze");
    sandbox.run("compact").says(0, &["Merged 4 files into 2"]);
    assert_eq!((sandbox.json("analyze"), sandbox.files("store/spans").len()), (before, 2));
    sandbox.run("compact --retention 36500d").says(0, &["Deleted 0 files"]);
    sandbox.run("compact --retention 1d").says(0, &["Deleted 2 files"]);
    assert_eq!((sandbox.count("spans"), sandbox.files("store/reduced").len()), (0, 0));
}

#[test]
fn a_damaged_file_is_named_and_the_rest_is_answered_before_and_after_it_is_set_aside() {
    let sandbox = with_a_slow_quarter_hour();
    sandbox.run("analyze").ok();
    let file = sandbox.files("store/spans").remove(0);
    fs::write(&file, &fs::read(&file).unwrap()[..300]).unwrap();
    let name = file.file_name().unwrap().to_str().unwrap();
    for command in ["analyze", "analyze", "alerts", "compact", "analyze"] {
        sandbox.run(command).says(
            0,
            &[name, if command == "compact" { "set aside" } else { "The answer is partial" }],
        );
    }
    assert_eq!(
        (sandbox.json("analyze")["breaches"].as_u64(), sandbox.files("store/damaged").len()),
        (Some(15), 1)
    );
    sandbox.run("purge --trace 1").says(1, &[name, "cannot be searched"]);
}

#[test]
fn purge_removes_a_trace_from_files_cache_and_a_running_receivers_log() {
    let (sandbox, served) = start("flush_interval = \"2s\"");
    sandbox.import(lines(&crate::blame::steady(|_| 4000)), "").ok();
    sandbox.run("explain c8").ok();
    served.post("/v1/traces", span(200, 9, 1, "late", 4_000_000, 9).request());
    sandbox.run("purge --trace c8").says(0, &["Removed 5 spans"]);
    assert_eq!(sandbox.files("store/reduced").len(), 0);
    sandbox.run("explain c8").says(1, &["is not in the store"]);
    assert_eq!((sandbox.count("spans"), sandbox.count("breaches")), (4 * 299, 299));

    sandbox.import(samples(0, "ocr-0", false), "").ok();
    sandbox.run("purge --since 2026-03-10T09:10:00Z --until 2026-03-11").ok();
    assert_eq!((sandbox.count("verifications"), sandbox.count("gpu_samples")), (29, 60));
    sandbox.run("purge --since 2026-03-10").says(2, &["--until"]);
}

#[test]
fn shards_in_any_order_give_the_answer_of_one_machine_and_leave_it_nothing_to_compute() {
    let sandbox = Sandbox::new();
    sandbox
        .run("simulate --verifications 1500 --duration 5h --gpu-interval 15 --start 2026-03-10")
        .ok();
    let alone = sandbox.json("analyze --no-cache");
    assert_eq!(sandbox.files("store/reduced").len(), 0);
    [2, 0, 1]
        .into_iter()
        .for_each(|shard| drop(sandbox.run(&format!("reduce --shard {shard}/3")).ok()));
    let state = || {
        sandbox
            .files("store/reduced")
            .into_iter()
            .map(|file| file.metadata().unwrap().modified().unwrap())
            .collect::<Vec<_>>()
    };
    let before = state();
    assert_eq!((sandbox.json("analyze"), state()), (alone, before));
    sandbox.run("reduce --shard 3/3").says(2, &["I from 0"]);
}

#[test]
fn shards_divide_one_busy_hour_and_write_the_tables_of_one_machine_on_any_number_of_cores() {
    let reduced = |threads: &str, shards: &[&str]| {
        let sandbox = Sandbox::new();
        let simulate = "simulate --verifications 12000 --duration 55m --gpu-interval 15";
        sandbox.run(&format!("{simulate} --faults heat,surge --start 2026-03-10T09:00:00Z")).ok();
        let tables = || {
            let mut files = sandbox.files("store/reduced");
            files.retain(|file| file.extension().is_some_and(|ending| ending == "parquet"));
            files
        };
        let mut written = vec![];
        for shard in shards {
            let mut command = sandbox.command(&format!("reduce --shard {shard}"));
            let says = if shards.len() == 1 { "Reduced 1 hour." } else { "and 1 in part" };
            Run::of(command.env("RAYON_NUM_THREADS", threads)).says(0, &[says]);
            written.push(tables().len());
        }
        let contents = Vec::from_iter(tables().iter().map(|file| fs::read(file).unwrap()));
        (written, contents, sandbox.json("analyze"))
    };
    let (written, tables, findings) = reduced("1", &["0/1"]);
    assert_eq!(written, [7]);
    assert!(findings["breaches"].as_u64() > Some(100));
    let shared = reduced("4", &["2/4", "0/4", "3/4", "1/4"]);
    assert_eq!((shared.0, shared.2), (vec![2, 2, 4, 7], findings));
    assert!(shared.1 == tables, "the tables differ");
}

#[test]
fn a_window_within_busy_hours_is_answered_as_from_raw_spans_and_mends_their_cache() {
    let sandbox = Sandbox::new();
    let simulate = "simulate --verifications 14000 --duration 80m --gpu-interval 15";
    sandbox.run(&format!("{simulate} --start 2026-03-10T09:00:00Z")).ok();
    let answers = |flags: &str| {
        [("09:28", "09:41"), ("09:56", "10:09")].map(|(since, until)| {
            let window = format!("--since 2026-03-10T{since}:00Z --until 2026-03-10T{until}:00Z");
            sandbox.json(&format!("breaches {window} --budget 4s {flags}"))
        })
    };
    let raw = answers("--no-cache");
    assert!(raw.iter().all(|breaches| breaches.to_string().contains("evidence")));
    sandbox.run("reduce").ok();
    assert_eq!(answers(""), raw);

    let mut bodies = sandbox.files("store/reduced");
    bodies.retain(|file| file.file_name().unwrap().to_str().unwrap().starts_with("summary"));
    let whole = bodies.iter().map(|body| fs::read(body).unwrap()).collect::<Vec<_>>();
    fs::write(&bodies[0], &whole[1]).unwrap();
    fs::write(&bodies[1], whole[1].iter().map(|byte| byte ^ 1).collect::<Vec<_>>()).unwrap();
    assert_eq!(answers(""), raw);
    assert!(bodies.iter().zip(whole).all(|(body, was)| fs::read(body).unwrap() == was));
}

#[test]
fn the_cache_and_the_memory_of_a_query_change_no_answer() {
    let sandbox = Sandbox::new();
    let simulate = "simulate --verifications 3000 --duration 3h --gpu-interval 15";
    sandbox.run(&format!("{simulate} --start 2026-03-10T09:00:00Z")).ok();
    let answers = |flags: &str| {
        [("09:56", "10:09"), ("09:00", "12:00")].map(|(since, until)| {
            let window = format!("--since 2026-03-10T{since}:00Z --until 2026-03-10T{until}:00Z");
            sandbox.json(&format!("breaches {window} {flags}"))
        })
    };
    sandbox.configure("budget = '4s'");
    let raw = answers("--no-cache");
    assert!(raw.iter().all(|breaches| breaches.to_string().contains("evidence")));
    sandbox.run("reduce").ok();
    assert_eq!(answers(""), raw);

    for file in sandbox.files("store/reduced") {
        let mut bytes = fs::read(&file).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(file, bytes).unwrap();
    }
    assert_eq!(answers(""), raw);

    sandbox.configure("budget = '4s'\nquery_memory_mib = 1");
    assert_eq!(answers("--no-cache"), raw);
}

#[test]
fn an_hour_that_does_not_fit_in_memory_gives_the_same_answers_with_or_without_temporary_files() {
    let sandbox = Sandbox::new();
    let simulate = "simulate --verifications 12000 --duration 50m --gpu-interval 15";
    sandbox
        .run(&format!("{simulate} --faults heat,surge,network --start 2026-03-10T09:30:00Z"))
        .ok();
    let answers = |temporary: &str| {
        let run = |line: &str, more: &[&str]| {
            let mut command = sandbox.command(&format!("{line} --no-cache --format json"));
            Run::of(command.args(more).env("TMPDIR", sandbox.path(temporary))).ok()
        };
        let table = |name| run("sql", &[&format!("select * from {name} limit 5000")]);
        [run("breaches", &[]), run("plan --load 1.2", &[]), table("calls"), table("stage_times")]
    };
    let folder = sandbox.path("temporary");
    fs::create_dir(&folder).unwrap();
    let in_memory = answers("temporary");
    assert!(in_memory[0].contains("thermal_throttle"));

    sandbox.configure("query_memory_mib = 1");
    assert!(answers("temporary") == in_memory);
    assert_eq!(folder.read_dir().unwrap().count(), 0);
    assert!(answers("missing") == in_memory);
}

#[test]
fn a_table_that_is_made_in_several_slices_has_each_call_once_with_its_last_sample() {
    let sandbox = Sandbox::new();
    let simulate = "simulate --verifications 12000 --duration 55m --gpu-interval 15 --healthy";
    sandbox.run(&format!("{simulate} --start 2026-03-10T09:00:00Z")).ok();
    let models = sandbox.json("analyze")["models"].as_array().unwrap().clone();
    let calls: u64 = models.iter().map(|model| model["calls"].as_u64().unwrap()).sum();
    assert!(calls > 1 << 15, "{calls} calls are one slice");
    let once = "select count(*) from (select distinct trace_id, model, start from calls) as own";
    let sampled = "select count(*) from calls where sample_time <= \"end\" \
                   and sample_time > \"end\" - interval '20 seconds'";
    for query in ["select count(*) from calls", once, sampled] {
        assert_eq!(sandbox.sql(query), [calls.to_string()], "{query}");
    }
}

#[test]
fn a_kept_hour_follows_late_spans_another_budget_and_roots_that_a_far_hour_reveals() {
    let sandbox =
        Sandbox::with(&[span(1, 1, 0, "verify", 0, 9000), span(2, 1, 0, "POST /login", 0, 9000)]);
    let breaches =
        |flags: &str| sandbox.json(&format!("analyze {flags}"))["breaches"].as_u64().unwrap();
    assert_eq!((breaches(""), breaches("--budget 10s"), breaches("")), (2, 0, 2));
    let next_day = 86_400_000;
    sandbox
        .import(
            lines(&[
                span(3, 1, 0, "verify", next_day, 900),
                span(3, 2, 1, "infer", next_day, 800).model("ocr"),
            ]),
            "",
        )
        .ok();
    assert_eq!((breaches(""), breaches("--no-cache")), (1, 1));
    sandbox.import(lines(&[span(4, 1, 0, "verify", 5, 9000)]), "").ok();
    assert_eq!(breaches(""), 2);
}
