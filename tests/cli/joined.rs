//! Verifications that outlast their first request, or that span several traces.

use crate::blame::is_sick;
use crate::support::*;

const KEY: &str = "[verification]\nkey = \"visit.case_id\"\n";

fn model_ms(n: i64) -> i64 {
    n % 7 * 10 + if is_sick(n) { 9000 } else { 1000 }
}

/// A request that answers at once, and two tasks of which the first sends the second. With `linked`,
/// each task begins a trace of its own. An audit record is sent too, and written long after.
fn queued(n: i64, linked: bool) -> Vec<Span> {
    let (start, ms) = (n * 20_000, model_ms(n));
    let task = |name: &str, sender: (i64, i64), id: i64, start, ms| {
        let (trace, parent) = if linked { (id * 1000 + n, 0) } else { (n, sender.1) };
        let run = span(trace, id, parent, &format!("run/{name}"), start, ms).kind(CONSUMER);
        let run = run.service(&format!("{name}-pool")).attribute("celery.task_name", name);
        if linked { run.links(&[sender]) } else { run }
    };
    let send = |trace, id, parent, name: &str, start| {
        let send = span(trace, id, parent, &format!("apply_async/{name}"), start, 2);
        send.kind(PRODUCER).attribute("celery.task_name", name)
    };
    let first = if linked { 3000 + n } else { n };
    vec![
        span(n, 1, 0, "POST /cases", start, 20).kind(SERVER),
        send(n, 2, 1, "ocr", start + 5),
        task("ocr", (n, 2), 3, start + 30, ms),
        send(first, 4, 3, "face", start + 25 + ms).service("ocr-pool"),
        task("face", (first, 4), 5, start + 40 + ms, 300),
        send(n, 6, 1, "audit", start + 10),
        task("audit", (n, 6), 7, start + 15_000, 50),
    ]
}

fn all(verification: impl Fn(i64) -> Vec<Span>) -> Vec<Span> {
    (1..=300).flat_map(verification).collect()
}

/// Two requests with one case id, between which the applicant takes 10 s, and a poll after them.
pub fn session(n: i64) -> Vec<Span> {
    let request = |trace, name, start, ms| {
        let request = span(trace, 1, 0, name, start, ms).kind(SERVER);
        request.attribute("visit.case_id", &format!("case-of-ann-{n}"))
    };
    let call = |trace, model, start, ms| {
        span(trace, 2, 1, "POST /", start + 5, ms).kind(SERVER).service(model).model(model)
    };
    let (start, ms) = (n * 40_000, n % 7 * 10 + if is_sick(n) { 6000 } else { 1000 });
    let second = start + ms + 10_000;
    vec![
        request(n, "POST /front", start, ms + 10),
        call(n, "reader", start, ms),
        request(1000 + n, "POST /portrait", second, 3010),
        call(1000 + n, "matcher", second, 3000),
        request(2000 + n, "GET /cases/{id}", second + 9000, 4),
    ]
}

#[test]
fn work_after_an_early_answer_is_timed_alike_beneath_the_root_and_behind_links() {
    for linked in [false, true] {
        let sandbox = Sandbox::with(&all(|n| queued(n, linked)));
        assert_eq!(sandbox.counts(), [300, 15], "linked: {linked}");
        assert_eq!(sandbox.sql("select min(duration_ms) from verifications"), ["1340.0"]);
        assert_eq!(sandbox.blamed("model"), ["ocr"]);
        assert_eq!(
            sandbox.sql("select model, count(*) from calls group by model order by model"),
            ["face,300", "ocr,300"]
        );
        sandbox.configure("[verification]\nends = \"root\"\n");
        assert_eq!(sandbox.counts(), [300, 0]);
    }
}

#[test]
fn the_time_in_a_broker_behind_other_tasks_is_a_wait() {
    let task = |n: i64, place: i64| {
        let (trace, start) = (100 * n + place, n * 20_000);
        let run = span(trace, 3, 2, "process", start + 20 + place * 1000, 995).kind(CONSUMER);
        [
            span(trace, 1, 0, "POST /cases", start + place, 4).kind(SERVER),
            span(trace, 2, 1, "publish", start + place + 1, 2).kind(PRODUCER),
            run.service("ocr-pool").resource("host.name", "w0"),
        ]
    };
    let burst = |n| (0..if is_sick(n) { 12 } else { 1 }).flat_map(|place| task(n, place)).collect();
    let sandbox = Sandbox::with(&all(burst));
    assert_eq!(sandbox.blamed("model, cause"), ["ocr-pool,saturation"]);
    assert_eq!(sandbox.sql("select count(*) from calls where wait_ms > 10500"), ["15"]);
}

#[test]
fn a_message_that_nobody_takes_leaves_its_verification_unfinished() {
    let mut spans = all(|n| queued(n, true));
    spans.extend(queued(301, true).into_iter().take(2));
    let found = Sandbox::with(&spans).json("analyze");
    assert_eq!([&found["verifications"], &found["unfinished"]], [300, 1]);
}

#[test]
fn a_batch_ends_each_verification_that_it_links_to_and_is_one_call_for_each() {
    let pair = |n: i64| {
        let (start, ids) = (n * 20_000, [n, 1000 + n]);
        let requests = ids.into_iter().flat_map(|id| {
            let send = span(id, 2, 1, "publish", start + 5, 2).kind(PRODUCER);
            [span(id, 1, 0, "POST /cases", start, 20).kind(SERVER), send]
        });
        let batch = span(2000 + n, 9, 0, "process", start + 30, model_ms(n)).kind(CONSUMER);
        requests.chain([batch.service("pool").model("ocr").links(&ids.map(|id| (id, 2)))]).collect()
    };
    let sandbox = Sandbox::with(&all(pair));
    assert_eq!((sandbox.counts(), sandbox.blamed("model")), ([600, 30], vec!["ocr".into()]));
    assert_eq!(sandbox.sql("select count(*), min(batch) from calls"), ["600,2"]);
}

#[test]
fn a_key_joins_requests_without_their_pauses_and_is_stored_as_a_hash_alone() {
    let sandbox = Sandbox::new();
    sandbox.configure(&format!("{KEY}[attributes]\nkeep = [\"visit.*\"]\n"));
    sandbox.import(lines(&all(session)), "").ok();
    assert_eq!((sandbox.counts(), sandbox.blamed("model")), ([300, 15], vec!["reader".into()]));
    assert_eq!(sandbox.sql("select min(duration_ms) from verifications"), ["4020.0"]);
    assert!(!sandbox.run("sql 'select * from spans' --format csv").ok().contains("case-of-ann"));

    let served = sandbox.serve("");
    assert_eq!(served.post("/v1/traces", session(301)[0].request()).0, 200);
    let log = std::fs::read(&sandbox.files("store/log")[0]).unwrap();
    let holds = |text: &str| log.windows(text.len()).any(|part| part == text.as_bytes());
    assert!(holds("visit.case_id=") && !holds("case-of-ann"));
}

#[test]
fn a_session_whose_applicant_left_is_unfinished() {
    let sandbox = Sandbox::new();
    sandbox.configure(KEY);
    let spans = all(|n| session(n).into_iter().take(if n % 10 == 0 { 2 } else { 5 }).collect());
    sandbox.import(lines(&spans), "").ok();
    let found = sandbox.json("analyze");
    assert_eq!([&found["verifications"], &found["unfinished"]], [270, 30]);
}

#[test]
fn explain_and_purge_take_any_trace_for_its_whole_verification() {
    for (spans, part, size) in [(all(|n| queued(n, true)), 5200, 7), (all(session), 1200, 5)] {
        let sandbox = Sandbox::new();
        sandbox.configure(KEY);
        sandbox.import(lines(&spans), "").ok();
        let explained = sandbox.json(&format!("explain {part:032x}"));
        assert_eq!(explained["trace_id"], format!("{:032x}", 200));
        assert_eq!(explained["breach"], true);
        sandbox.run(&format!("purge --trace {part:032x}")).ok();
        assert_eq!((sandbox.count("spans"), sandbox.counts()), (299 * size, [299, 14]));
    }
}

#[test]
fn serve_counts_what_analyze_counts() {
    for spans in [all(|n| queued(n, false)), all(|n| queued(n, true)), all(session)] {
        let sandbox = Sandbox::new();
        sandbox.configure(&format!("{KEY}[serve]\nsettle = \"1s\"\n"));
        let served = sandbox.serve("");
        assert_eq!(served.post("/v1/traces", one_request(&spans)).0, 200);
        assert_eq!(sandbox.counts(), [300, 15]);
        let live = |name| served.metric(&[name]).unwrap_or_default();
        eventually(|| live("gpublame_verifications_total") >= 300.0);
        assert_eq!(
            ["gpublame_verifications_total", "gpublame_breaches_total"].map(live),
            [300.0, 15.0]
        );
    }
}

#[test]
fn serve_does_not_count_the_polls_that_settle_before_any_verification() {
    let sandbox = Sandbox::new();
    sandbox.configure("[serve]\nsettle = \"3s\"\n");
    let (served, mut spans) = (sandbox.serve(""), queued(1, false));
    spans[0] = spans[0].clone().attribute("http.status_code", "202");
    let poll = span(2, 1, 0, "GET /cases/{id}", 20_500, 3).kind(SERVER);
    let post = |spans: &[Span]| assert_eq!(served.post("/v1/traces", one_request(spans)).0, 200);
    post(&[poll, spans[0].clone(), spans[1].clone()]);
    // The verification is heard from for longer than the poll takes to settle.
    for _ in 0..10 {
        std::thread::sleep(std::time::Duration::from_millis(500));
        post(&spans[1..2]);
    }
    post(&spans[2..]);
    eventually(|| served.metric(&["gpublame_model_calls_total", "face"]) == Some(1.0));
    assert_eq!(served.metric(&["gpublame_verifications_total"]), Some(1.0));
}
