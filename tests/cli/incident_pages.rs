//! A page for each incident, and what the report makes of odd data.

use serde_json::{Value, json};

use crate::support::*;

/// A verification with one call to `ocr`, which starts so many seconds after nine o'clock.
fn verification(n: i64, second: i64, ms: i64) -> [Span; 2] {
    [
        span(n, 1, 0, "verify", second * 1000, ms),
        span(n, 2, 1, "read", second * 1000, ms - 10).model("ocr"),
    ]
}

fn report(sandbox: &Sandbox, flags: &str) -> Value {
    sandbox.run(&format!("report --out out {flags}")).ok();
    sandbox.read("out/report.json").parse().unwrap()
}

fn pages(sandbox: &Sandbox) -> usize {
    let is_one = |file: &&std::path::PathBuf| file.to_string_lossy().contains("out/incident-");
    sandbox.files("out").iter().filter(is_one).count()
}

#[test]
fn an_incident_is_shown_at_the_datas_resolution_and_its_commands_show_it_again() {
    let sandbox = Sandbox::new();
    // The fault crosses the end of an hour.
    let traffic = "--verifications 1400 --duration 30m --start 2026-03-10T09:45:00Z";
    sandbox.run(&format!("simulate {traffic} --faults heat")).ok();
    let report = report(&sandbox, "--budget=7s --where 'k8s.pod.name!=no such pod'");
    let incident = report["incidents"].as_array().unwrap().iter().find(|it| it["number"] == 1);
    let (incident, detail) = (incident.unwrap(), &report["incident_details"][0]);
    assert_eq!((&incident["reason"], &detail["gpus"]["step_s"]), (&json!("heat"), &json!(1)));

    let change = |panel: &str, at: usize, figure: &str| {
        let own = &detail[panel]["subjects"][at]["figures"][figure];
        own["during"].as_f64().unwrap() / own["around"].as_f64().unwrap()
    };
    assert_eq!(detail["replicas"]["subjects"][0]["name"], incident["replica"]);
    assert_eq!(detail["gpus"]["subjects"][0]["name"], incident["gpu_label"]);
    assert!(change("replicas", 0, "work_ms") > 2.0 && change("replicas", 1, "work_ms") < 1.3);
    assert!(change("gpus", 0, "clock_mhz") < 0.5 && change("gpus", 1, "clock_mhz") > 0.9);
    let drawn = format!("--since {} --until {}", detail["since"], detail["until"]).replace('"', "");
    let counts = detail["traffic"]["subjects"][0]["figures"]["verifications"]["line"].as_array();
    assert_eq!(
        counts.unwrap().iter().filter_map(Value::as_f64).sum::<f64>(),
        sandbox.json(&format!("analyze {drawn}"))["verifications"].as_f64().unwrap()
    );
    assert_eq!(detail["worst"][0]["breach"]["trace_id"], incident["worst_trace_id"]);
    assert!(detail["typical"]["waterfall"]["duration_ms"].as_f64().unwrap() < 7000.0);

    let markdown = sandbox.read("out/incident-1.md");
    assert!(markdown.contains(incident["next_step"].as_str().unwrap()));
    let commands = Vec::from_iter(markdown.lines().filter_map(|it| it.strip_prefix("gpublame ")));
    assert_eq!(commands.len(), 3);
    for command in &commands {
        assert!(command.ends_with(" --budget 7s --where 'k8s.pod.name!=no such pod'"), "{command}");
        sandbox.run(command).ok();
    }
    let again = &sandbox.json(commands[0])["incidents"][0];
    assert_eq!(
        [&again["summary"], &again["breaches"]],
        [&incident["summary"], &incident["breaches"]]
    );
}

#[test]
fn pages_are_bounded_the_rest_is_listed_and_old_pages_go() {
    // Every twelve minutes, five verifications in a row are slow.
    let each = |n: i64| verification(n + 1, 10 * n, if n % 72 < 5 { 9000 } else { 900 });
    let sandbox = Sandbox::with(&(0..30 * 72).flat_map(each).collect::<Vec<_>>());
    assert_eq!(report(&sandbox, "")["incidents"].as_array().unwrap().len(), 30);
    assert_eq!(pages(&sandbox), 2 * 24);
    let index = sandbox.read("out/index.html");
    assert!(index.contains("No page for 6 more incidents: 30 verifications"));
    assert!(index.contains(">30. ocr") && !index.contains("incident-30.html"));

    sandbox.write("out/incident-9-notes.md", "These are the user's own.");
    report(&sandbox, "--until 2026-03-10T09:10:00Z");
    assert_eq!(pages(&sandbox), 2 + 1);
}

#[test]
fn without_gpu_samples_the_pages_say_so() {
    let each = |n: i64| verification(n, 10 * n, if n == 20 { 9000 } else { 900 });
    let sandbox = Sandbox::with(&(1..40).flat_map(each).collect::<Vec<_>>());
    report(&sandbox, "");
    for page in ["index.html", "model-ocr.html", "incident-1.html", "incident-1.md"] {
        assert!(sandbox.read(&format!("out/{page}")).contains("No GPU sample is tied"), "{page}");
    }
    assert!(sandbox.read("out/index.html").contains("no alert on a GPU could fire"));
}

#[test]
fn a_culprit_whose_gpu_sent_nothing_is_not_cleared_by_its_peers() {
    let sandbox = Sandbox::new();
    sandbox.run("simulate --verifications 900 --duration 20m --faults unobserved").ok();
    report(&sandbox, "");
    assert!(sandbox.read("out/incident-1.md").contains("The culprit's own GPU: unknown."));
}

#[test]
fn a_wait_longer_than_its_trace_says_that_the_caller_had_given_up() {
    let each = |n: i64| {
        let (start, (took, wait)) =
            (n * 100_000, if n == 30 { (55_000, 58_000) } else { (900, 1) });
        let worker = |span: Span| span.service("worker");
        [
            span(n, 1, 0, "verify", start, took),
            span(n, 2, 1, "call", start, took).kind(CLIENT),
            worker(span(n, 3, 2, "infer", start, wait + 800).kind(SERVER).model("ocr")),
            worker(span(n, 4, 3, "queue", start, wait)),
            worker(span(n, 5, 3, "inference", start + wait, 800)),
        ]
    };
    let sandbox = Sandbox::with(&(1..35).flat_map(each).collect::<Vec<_>>());
    let said = "The caller had given up by then: the verification ended after 55.0 s.";
    report(&sandbox, "");
    for text in [
        sandbox.read("out/incident-1.html"),
        sandbox.run("explain 1e").ok(),
        sandbox.sql("select evidence from breaches").concat(),
    ] {
        assert!(text.contains("waited 58.0 s") && text.contains(said), "{text:.2000}");
    }
}

#[test]
fn a_small_rate_is_not_shown_as_zero() {
    let each = |n: i64| verification(n, 1800 * n, 900);
    let sandbox = Sandbox::with(&(1..48).flat_map(each).collect::<Vec<_>>());
    let model = &report(&sandbox, "")["charts"]["models"]["ocr"];
    assert_eq!(model["calls_a_second"][5], 0.000556);
    assert!(sandbox.read("out/model-ocr.html").contains("2 calls an hour"));
}

#[test]
fn spans_that_a_wrong_clock_dated_leave_the_charts_and_the_stale_warning_alone() {
    const YEAR_S: i64 = 365 * 86_400;
    let spans = (1..30).flat_map(|n| verification(n, 100 * n, 900));
    let spans = Vec::from_iter(spans);
    let clean = report(&Sandbox::with(&spans), "");
    let strays = [
        vec![span(99, 1, 0, "GET /health", 73 * YEAR_S * 1000, 1)],
        verification(99, 73 * YEAR_S, 9000).to_vec(),
        verification(99, -20 * YEAR_S, 900).to_vec(),
    ];
    for stray in strays {
        let sandbox = Sandbox::with(&[&spans[..], &stray].concat());
        let report = report(&sandbox, "");
        for field in ["/since", "/until", "/data_through", "/charts/start", "/charts/verifications"]
        {
            assert_eq!(report.pointer(field), clean.pointer(field), "{field}");
        }
        assert!(report["warnings"].to_string().contains("a clock was probably wrong"));
        let day = "analyze --since 2026-03-10 --until 2026-03-11";
        sandbox.run(day).says(0, &["The newest span is from 2026-03-10T09:48:20Z"]);
    }
}

#[test]
fn a_suggested_condition_is_quoted_for_the_shell() {
    let placed =
        |n, place| verification(n, n, 900).map(|it| it.resource("deployment.environment", place));
    Sandbox::with(&[placed(1, "a; b"), placed(2, "prod")].concat())
        .run("analyze")
        .says(0, &["--where 'deployment.environment=a; b'"]);
}
