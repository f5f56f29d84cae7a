//! What a span is there for, when auto-instrumentation is all that wrote it.

use crate::blame::is_sick;
use crate::support::*;

/// A client span that says only `POST`, and knows its callee by the URL.
pub fn post(n: i64, id: i64, url: &str, start: i64, ms: i64) -> Span {
    let client = span(n, id, 1, "POST", start, ms).kind(CLIENT);
    client.attribute("http.method", "POST").attribute("http.url", url)
}

/// A verification that asks `service` and then a vendor that sends no spans.
fn verification(n: i64, service: &str, vendor_ms: i64) -> Vec<Span> {
    let (start, ms) = (n * 20_000, 1000 + n % 7 * 10);
    let vendor = "https://lists.example/v1/people/ann-lee/screen?born=1990-01-02";
    vec![
        span(n, 1, 0, "POST /verify", start, ms + vendor_ms + 30).kind(SERVER),
        post(n, 2, "http://10.0.0.1:8000/run", start + 5, ms + 10),
        span(n, 3, 2, "POST /run", start + 10, ms).kind(SERVER).service(service),
        span(n, 4, 3, "POST /run http receive", start + 10, 1).service(service),
        span(n, 5, 3, "POST /run http send", start + 8 + ms, 1).service(service),
        post(n, 6, vendor, start + ms + 20, vendor_ms),
    ]
}

#[test]
fn probes_polls_and_a_brokers_chatter_are_neither_verifications_nor_calls() {
    let noise = |n: i64| {
        let start = n * 20_000;
        [
            span(1000 + n, 1, 0, "GET /healthz", start, 9000).kind(SERVER).service("ocr-worker"),
            span(2000 + n, 1, 0, "GET /verify/{id}", start, 3).kind(SERVER),
            span(3000 + n, 1, 0, "BRPOP", start, 9000).kind(CLIENT).attribute("db.system", "redis"),
            span(4000 + n, 1, 0, "GET /", start, 2)
                .kind(SERVER)
                .attribute("http.user_agent", "kube-probe/1.30"),
        ]
    };
    for (service, calls) in [("ocr-worker", 50), ("basket", 0)] {
        let spans =
            (1..=50).flat_map(|n| verification(n, service, 100).into_iter().chain(noise(n)));
        let sandbox = Sandbox::with(&Vec::from_iter(spans));
        assert_eq!((sandbox.counts(), sandbox.count("calls")), ([50, 0], calls));
        assert_eq!(sandbox.json("doctor")["suggested_config"], serde_json::Value::Null);
    }
}

#[test]
fn a_model_that_no_attribute_names_is_called_inferred() {
    let sandbox = Sandbox::with(&verification(1, "ocr-worker", 100));
    let model = &sandbox.json("analyze")["models"][0];
    assert_eq!((&model["model"], &model["inferred"]), (&"ocr-worker".into(), &true.into()));
    sandbox.run("analyze").says(0, &["No attribute names ocr-worker"]);
    sandbox.configure("[services.ocr-worker]\nmodel = \"paddle\"\n");
    let model = &sandbox.json("analyze")["models"][0];
    assert_eq!((&model["model"], &model["inferred"]), (&"paddle".into(), &false.into()));
}

#[test]
fn a_slow_vendor_is_named_with_its_route_and_nothing_of_the_applicant_is_kept() {
    let spans =
        (1..=300).flat_map(|n| verification(n, "ocr-worker", if is_sick(n) { 9000 } else { 100 }));
    let sandbox = Sandbox::with(&Vec::from_iter(spans));
    assert_eq!(
        sandbox.blamed("stage, model, cause"),
        ["POST lists.example/v1/people/{id}/screen,,not_gpu"]
    );
    let stored = sandbox.run("sql 'select * from spans' --format csv").ok();
    assert!(!stored.contains("ann-lee") && !stored.contains("1990"));
}

#[test]
fn a_timeout_goes_to_the_model_that_did_not_answer() {
    let retried = |n: i64| {
        let (start, lost) = (n * 20_000, if is_sick(n) { 8000 } else { 0 });
        let url = "http://10.0.0.2:8000/run";
        let mut spans = vec![
            span(n, 1, 0, "POST /verify", start, lost + 530).kind(SERVER),
            post(n, 2, url, start + lost + 10, 510),
            span(n, 3, 2, "POST /run", start + lost + 15, 500).kind(SERVER).service("face-worker"),
        ];
        spans.extend(is_sick(n).then(|| post(n, 4, url, start + 5, lost).failed()));
        spans
    };
    let sandbox = Sandbox::with(&Vec::from_iter((1..=300).flat_map(retried)));
    assert_eq!(sandbox.blamed("model"), ["face-worker"]);
}

/// Every 30 s a worker with one thread gets a call, and in the sick minutes twelve at once. They wait
/// before their server's span, or within it.
fn bursts(waits_inside: bool) -> Vec<Span> {
    let call = |n: i64, place: i64| {
        let (trace, start, wait) = (n * 100 + place, n * 30_000 + place, place * 1000);
        let (delay, ms) = if waits_inside { (0, wait + 1000) } else { (wait, 1000) };
        [
            span(trace, 1, 0, "POST /verify", start, wait + 1010).kind(SERVER),
            post(trace, 2, "http://10.0.0.1:8000/run", start + 2, wait + 1006),
            span(trace, 3, 2, "POST /run", start + 4 + delay, ms)
                .kind(SERVER)
                .service("ocr-worker"),
        ]
    };
    let burst = |n| (0..if is_sick(n) { 12 } else { 1 }).flat_map(move |place| call(n, place));
    (1..=300).flat_map(burst).collect()
}

#[test]
fn a_queue_is_found_before_the_servers_span_and_within_it() {
    for waits_inside in [false, true] {
        let sandbox = Sandbox::with(&bursts(waits_inside));
        assert_eq!(sandbox.blamed("model, cause"), ["ocr-worker,saturation"], "{waits_inside}");
        let longest: f64 = sandbox.sql("select max(wait_ms) from calls")[0].parse().unwrap();
        assert!((10_900.0..11_100.0).contains(&longest), "{longest}");
    }
}

#[test]
fn serve_counts_the_same_roots_after_a_restart_into_an_outage() {
    let sandbox = Sandbox::with(&verification(1, "ocr-worker", 100));
    sandbox.configure("[serve]\nsettle = \"1s\"\n");
    let served = sandbox.serve("");
    let root = |n, name| span(n, 1, 0, name, 60_000, 9000).kind(SERVER).failed();
    let spans = [root(2, "POST /verify"), root(3, "POST /verify"), root(4, "POST /admin")];
    assert_eq!(served.post("/v1/traces", one_request(&spans)).0, 200);
    eventually(|| served.metric(&["gpublame_breaches_total"]) >= Some(2.0));
    assert_eq!(served.metric(&["gpublame_verifications_total"]), Some(2.0));
    assert_eq!(sandbox.counts(), [3, 2]);
}
