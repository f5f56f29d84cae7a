//! A verification is a request, and a count that may be wrong says so.

use crate::blame::is_sick;
use crate::joined::session;
use crate::roles::post;
use crate::support::*;

const GATE: &str = "analyze --max-breach-rate";

fn model_ms(n: i64) -> i64 {
    n % 7 * 10 + if is_sick(n) { 9000 } else { 1000 }
}

/// The gateway's span, its client span and the model's, with the ids `3n` to `3n + 2`.
fn request(trace: i64, n: i64, parent: i64) -> [Span; 3] {
    let (start, ms) = (n * 20_000, model_ms(n));
    let own = span(trace, 3 * n, parent, "POST /verify", start, ms + 20).kind(SERVER);
    let client = post(trace, 3 * n + 1, "http://reader:8000/run", start + 5, ms + 10);
    let call = span(trace, 3 * n + 2, 3 * n + 1, "POST /run", start + 10, ms).kind(SERVER);
    [
        own.attribute("http.method", "POST"),
        client.set("parentSpanId", format!("{:016x}", 3 * n)),
        call.service("reader").model("reader").attribute("http.method", "POST"),
    ]
}

fn all<I: IntoIterator<Item = Span>>(verification: impl Fn(i64) -> I) -> Vec<Span> {
    (1..=300).flat_map(verification).collect()
}

fn doubts(sandbox: &Sandbox) -> Vec<String> {
    let found = sandbox.json("analyze");
    let texts = found["doubts"].as_array().unwrap().iter().map(|it| it["text"].as_str().unwrap());
    let texts = Vec::from_iter(texts.map(String::from));
    let verdict = found["verdict"].as_str().unwrap();
    assert!(texts.first().is_none_or(|text| verdict.starts_with(text)), "{verdict}");
    texts
}

/// Checks what `analyze` and `serve` count, and that the model gets the blame.
#[track_caller]
fn assert_all_count(spans: &[Span]) {
    let sandbox = Sandbox::new();
    sandbox.configure("[serve]\nsettle = \"1s\"\n");
    let served = sandbox.serve("");
    assert_eq!(served.post("/v1/traces", one_request(spans)).0, 200);
    assert_eq!((sandbox.counts(), sandbox.count("calls")), ([300, 15], 300));
    assert_eq!(sandbox.blamed("model"), ["reader"]);
    assert_eq!(doubts(&sandbox), [""; 0]);
    eventually(|| served.metric(&["gpublame_verifications_total"]) >= Some(300.0));
    assert_eq!(served.metric(&["gpublame_verifications_total"]), Some(300.0));
}

/// Every tenth request opens a connection. The others stand beneath the one before them, in its trace.
fn leaked_at_the_gateway(n: i64) -> [Span; 3] {
    let first = (n - 1) / 10 * 10 + 1;
    let mut spans = request(first, n, if n == first { 0 } else { 3 * (n - 1) });
    spans[0] = spans[0].clone().kind(if n == first { SERVER } else { INTERNAL });
    spans
}

#[test]
fn requests_under_a_leaked_context_count_one_by_one() {
    let spans = all(leaked_at_the_gateway);
    assert_all_count(&spans);
    let sandbox = Sandbox::with(&spans);
    sandbox.run("doctor").says(0, &["several requests", "300 requests"]);
    let explained = sandbox.json(&format!("explain {:032x}", 191));
    assert_eq!(explained["breach"], true);
    assert_eq!(explained["spans"].as_array().unwrap().len(), 3);
}

#[test]
fn serve_waits_for_the_task_of_a_request_whose_polls_leaked_into_its_trace() {
    let sandbox = Sandbox::new();
    sandbox.configure("[serve]\nsettle = \"1s\"\n");
    let served = sandbox.serve("");
    let send = |spans: &[Span]| assert_eq!(served.post("/v1/traces", one_request(spans)).0, 200);
    let poll = |id: i64| {
        let poll = span(1, id, id - 2, "GET /cases/{id}", id * 100, 3).kind(INTERNAL);
        poll.attribute("http.method", "GET")
    };
    let own = span(1, 1, 0, "POST /cases", 0, 9).kind(SERVER).attribute("http.status_code", "202");
    send(&[own, span(1, 2, 1, "send", 2, 1).kind(PRODUCER), poll(3), poll(5)]);
    std::thread::sleep(std::time::Duration::from_secs(3));
    send(&[
        span(1, 4, 2, "run", 8000, 900).kind(CONSUMER).service("pool").model("reader"),
        poll(7),
    ]);
    eventually(|| served.metric(&["gpublame_breaches_total"]) == Some(1.0));
    assert_eq!(served.metric(&["gpublame_verifications_total"]), Some(1.0));
}

#[test]
fn a_call_that_leaked_into_an_earlier_trace_goes_back_to_its_caller() {
    let sandbox = Sandbox::with(&all(|n| {
        let [own, client, call] = request(n, n, 0);
        let first = (n - 1) / 10 * 10 + 1;
        let leaked = call.clone().kind(INTERNAL).set("traceId", format!("{first:032x}"));
        let leaked = leaked.set("parentSpanId", format!("{:016x}", 3 * n - 1));
        [own, client, if n == first { call } else { leaked }]
    }));
    assert_eq!(sandbox.counts(), [300, 15]);
    assert_eq!(sandbox.sql("select count(*) from calls where in_verification"), ["300"]);
    assert_eq!(sandbox.json("doctor")["missing_server_spans"], 0);
    assert_eq!(sandbox.sql("select count(*) from spans where kind = 'internal'"), ["270"]);
}

#[test]
fn requests_that_reuse_a_trace_id_count_one_by_one() {
    for parent in [0, 9999] {
        assert_all_count(&all(|n| request(1 + n % 3, n, parent)));
    }
}

#[test]
fn a_request_counts_though_its_caller_exports_no_span() {
    for one_in in [1, 3] {
        assert_all_count(&all(|n| request(n, n, if n % one_in == 0 { 9999 } else { 0 })));
    }
}

#[test]
fn a_service_whose_usual_caller_was_lost_is_no_verification_and_closes_the_gate() {
    let sandbox = Sandbox::with(&all(|n| {
        let edge = span(n, 9999, 0, "POST /cases", n * 20_000 - 5, model_ms(n) + 30).kind(SERVER);
        request(n, n, 9999).into_iter().chain((!is_sick(n)).then(|| edge.service("edge")))
    }));
    assert_eq!(sandbox.counts(), [285, 0]);
    assert!(doubts(&sandbox)[0].contains("15 verifications (5%)"));
    sandbox.run(&format!("{GATE} 1%")).says(4, &["cannot tell", "between 0% and 5%"]);
    sandbox.run(&format!("{GATE} 6%")).ok();
}

#[test]
fn polls_and_other_routes_do_not_count_where_a_proxy_gives_all_one_name() {
    for name in ["ingress", "kyc.prod.svc:80/*", "/"] {
        let spans = all(|n| {
            let at_the_proxy = |trace, method: &str, path: &str, ms| {
                let own = span(trace, 9999, 0, name, n * 20_000 - 2, ms).kind(SERVER);
                own.service("edge").attribute("http.method", method).attribute("url.path", path)
            };
            let others = [
                at_the_proxy(n, "POST", "/v1/verify", model_ms(n) + 24),
                at_the_proxy(1000 + n, "GET", "/v1/status/ann-lee", 4),
                at_the_proxy(2000 + n, "POST", "/v1/token", 4),
            ];
            request(n, n, 9999).into_iter().chain(others)
        });
        assert_all_count(&spans);
        let sandbox = Sandbox::with(&spans);
        let named = sandbox.json(&format!("analyze --root '{name}'"));
        assert_eq!(named["verifications"], 300);
        assert_eq!(named["roots"], serde_json::json!(["POST /v1/verify"]));
        assert!(!sandbox.run("sql 'select * from spans' --format csv").ok().contains("ann-lee"));
    }
}

#[test]
fn a_refusal_for_load_is_a_failure_and_a_clients_mistake_is_none() {
    for (status, is_marked, failed) in [("429", false, 15), ("400", true, 0), ("404", false, 0)] {
        let sandbox = Sandbox::with(&all(|n| {
            let own = span(n, 1, 0, "POST /verify", n * 20_000, 5).kind(SERVER);
            let own = own.attribute("http.response.status_code", status);
            let refused = if is_marked { own.failed() } else { own };
            if is_sick(n) { vec![refused] } else { request(n, n, 0).into() }
        }));
        assert_eq!(sandbox.json("analyze")["failed"], failed, "{status}");
    }
}

#[test]
fn a_task_that_waits_for_most_of_an_hour_is_a_breach_wherever_the_hour_ends() {
    for (minute, linked) in [(5, false), (55, false), (55, true)] {
        let queued = |n: i64, start: i64, wait_ms: i64| {
            let (trace, parent) = if linked { (1000 + n, 0) } else { (n, 2) };
            let task = span(trace, 3, parent, "run", start + wait_ms, 300).kind(CONSUMER);
            let task = task.service("reader").model("reader");
            [
                span(n, 1, 0, "POST /verify", start, 20).kind(SERVER),
                span(n, 2, 1, "send", start + 5, 2).kind(PRODUCER),
                if linked { task.links(&[(n, 2)]) } else { task },
            ]
        };
        let mut spans = Vec::from_iter((1..=50).flat_map(|n| queued(n, n * 20_000, 30)));
        spans.extend(queued(51, minute * 60_000, 50 * 60_000));
        let sandbox = Sandbox::with(&spans);
        assert_eq!((sandbox.counts(), sandbox.count("calls")), ([51, 1], 51), "{minute} {linked}");
        assert_eq!(sandbox.json("analyze")["unfinished"], 0);
    }
}

#[test]
fn a_weight_is_read_from_jaegers_tags_and_a_tail_samplers_beats_the_flag() {
    let rate = |state: &dyn Fn(i64, Span) -> Span, flags: &str| {
        let sandbox = Sandbox::with(&all(|n| {
            let [own, client, call] = request(n, n, 0);
            [state(n, own), client, call]
        }));
        sandbox.json(&format!("analyze {flags}"))["estimated_verifications"].as_f64().unwrap()
    };
    let tagged = |_, own: Span| {
        own.attribute("sampler.type", "probabilistic").attribute("sampler.param", "0.25")
    };
    assert_eq!(rate(&tagged, ""), 1200.0);
    let slow_ones = |n, own: Span| if is_sick(n) { own.set("traceState", "ot=th:0") } else { own };
    assert_eq!(rate(&slow_ones, "--sample-rate 0.1"), 2865.0);
    assert_eq!(rate(&|_, own| own.set("traceState", "ot=th:0"), "--sample-rate 0.1"), 3000.0);
}

#[test]
fn a_tail_sampler_shows_at_its_threshold_and_the_gate_does_not_fail_on_it() {
    let durations = (0..3000).map(|n| (n + 1, 4000 + n * 37 % 3000 * 2));
    let kept = durations.filter(|(n, ms)| *ms >= 8000 || n % 10 == 0);
    let sandbox =
        Sandbox::with(&Vec::from_iter(kept.map(|(n, ms)| span(n, 1, 0, "verify", n * 1000, ms))));
    assert!(doubts(&sandbox)[0].contains("just above 8 s"));
    sandbox.run(&format!("{GATE} 50%")).says(4, &["tail sampler"]);
    sandbox.run(&format!("{GATE} 90%")).ok();
}

#[test]
fn a_consumer_whose_span_covers_no_work_is_no_call_and_raises_a_doubt() {
    let sandbox = Sandbox::with(&all(|n| {
        let start = n * 20_000;
        [
            span(n, 1, 0, "POST /verify", start, 9).attribute("http.status_code", "202"),
            span(n, 2, 1, "scans send", start + 2, 1).kind(PRODUCER),
            span(n, 3, 2, "scans receive", start + 15, 0).kind(CONSUMER).service("ocr-pool"),
        ]
    }));
    assert_eq!(sandbox.count("calls"), 0);
    assert!(doubts(&sandbox)[0].contains("consumer's span ends before the work"));
    sandbox.run(&format!("{GATE} 1%")).says(4, &["kafka-python"]);
}

#[test]
fn requests_that_a_key_should_join_and_does_not_raise_a_doubt() {
    let sessions = Vec::from_iter((1..=60).flat_map(session));
    let text = lines(&sessions);
    let sandbox = Sandbox::with(&sessions);
    assert!(doubts(&sandbox)[0].contains("share their `visit.case_id`"));
    sandbox.run(&format!("{GATE} 1%")).says(4, &["key = \"visit.case_id\""]);
    sandbox.configure("[verification]\nkey = \"visit.case_id\"\n");
    assert_eq!(doubts(&sandbox), [""; 0]);

    // No writer hashes a person's id unless it is told to.
    let sandbox = Sandbox::new();
    sandbox.import(text.replace("visit.case_id", "person.id"), "").ok();
    sandbox.configure("[verification]\nkey = \"person.id\"\n");
    assert!(doubts(&sandbox)[0].contains("`person.id` cannot join 120 requests"));

    let sandbox = Sandbox::new();
    sandbox.configure("[verification]\nkey = \"visit.case_id\"\n");
    for (secret, is_first) in [("one", true), ("another", false)] {
        let own = sessions.chunks(5).flat_map(|all| if is_first { &all[..2] } else { &all[2..] });
        sandbox.write("input", lines(&Vec::from_iter(own.cloned())));
        Run::of(sandbox.command("import input").env("GPUBLAME_KEY_SECRET", secret)).ok();
    }
    sandbox.run(&format!("{GATE} 1%")).says(4, &["No two requests share"]);
}

#[test]
fn applicants_who_walk_away_raise_no_doubt() {
    let sandbox = Sandbox::new();
    sandbox.configure("[verification]\nkey = \"visit.case_id\"\n");
    let spans = (1..=60).flat_map(|n| session(n).into_iter().take(if n % 6 == 0 { 2 } else { 5 }));
    sandbox.import(lines(&Vec::from_iter(spans)), "").ok();
    assert_eq!(doubts(&sandbox), [""; 0]);
    sandbox.run(&format!("{GATE} 1%")).ok();
}
