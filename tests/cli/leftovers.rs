//! Time outside the models goes to whoever the spans show to have taken it, and else to nobody.

use crate::blame::is_sick;
use crate::roles::post;
use crate::support::*;

const ANSWER: &str = "stage, model, cause, reason";

fn sandbox<I: IntoIterator<Item = Span>>(count: i64, spans: impl Fn(i64) -> I) -> Sandbox {
    Sandbox::with(&Vec::from_iter((1..=count).flat_map(spans)))
}

fn root(n: i64, start: i64, ms: i64) -> Span {
    span(n, 1, 0, "POST /verify", start, ms).kind(SERVER)
}

/// A model's server span beneath the client span with the id before it.
fn served(n: i64, id: i64, model: &str, start: i64, ms: i64) -> Span {
    let own = span(n, id, id - 1, "POST /run", start, ms).kind(SERVER).service(model).model(model);
    own.resource("k8s.pod.name", &format!("{model}-0"))
}

/// Requests come each second, and from the 300th on something holds all for twelve seconds in every minute.
/// Gives the time at which what is due at `time` can happen.
fn after_the_hold(time: i64) -> i64 {
    let phase = time % 60_000;
    if time >= 300_000 && phase < 12_000 { time - phase + 12_000 } else { time }
}

/// One worker, which takes its calls in turn.
fn next_turn(free: &std::cell::Cell<i64>, ready: i64, ms: i64) -> i64 {
    let start = ready.max(free.get());
    free.set(start + ms);
    start
}

#[test]
fn a_lock_within_a_models_span_is_a_dependency_and_so_is_its_queue() {
    let free = std::cell::Cell::new(0);
    let sandbox = sandbox(500, |n| {
        let sent = n * 1000 + 5;
        let start = (sent + 2).max(free.get());
        let answered = after_the_hold(start + 300 + n % 5 * 10) + 3;
        free.set(answered + 1);
        let query = span(n, 4, 3, "SELECT faces", start + 290, answered - start - 290).kind(CLIENT);
        let query = query.service("search").resource("k8s.pod.name", "search-0");
        [
            root(n, sent - 5, answered - sent + 15),
            post(n, 2, "http://search:8000/run", sent, answered - sent + 3),
            served(n, 3, "search", start, answered + 1 - start),
            query.attribute("db.system", "postgresql"),
        ]
    });
    assert_eq!(sandbox.blamed(ANSWER), ["SELECT faces,,not_gpu,dependency"]);
    assert!(sandbox.counts()[1] > 15);
    sandbox.run("report --out report").ok();
}

#[test]
fn a_gateway_that_stands_still_counts_against_no_model() {
    let free = std::cell::Cell::new(0);
    let sandbox = sandbox(500, |n| {
        let arrival = n * 1000 - 100;
        let taken = after_the_hold(arrival + 2);
        let start = next_turn(&free, taken + 4, 300 + n % 5 * 10);
        let end = after_the_hold(free.get() + 2);
        let edge = |id, parent, name, kind| {
            span(n, id, parent, name, arrival, end + 4 - arrival).kind(kind).service("edge")
        };
        [
            edge(8, 0, "POST", SERVER).attribute("http.method", "POST"),
            edge(9, 8, "forward", CLIENT),
            span(n, 1, 9, "POST /verify", taken, end + 2 - taken).kind(SERVER),
            post(n, 2, "http://reader:8000/run", taken + 2, end - taken - 2),
            served(n, 3, "reader", start, free.get() - start),
        ]
    });
    assert_eq!(sandbox.blamed("service, model, cause, reason"), ["gateway,,not_gpu,pause"]);
}

#[test]
fn a_broker_that_stands_still_is_the_culprit() {
    let free = [0, 0].map(std::cell::Cell::new);
    let sandbox = sandbox(500, |n| {
        let task = |at: usize, model: &str| {
            let id = 2 + 2 * at as i64;
            let start = next_turn(&free[at], after_the_hold(n * 1000 + 8), 300 + n % 5 * 10);
            let send = span(n, id, 1, &format!("{model} send"), n * 1000 + 2, 1).kind(PRODUCER);
            let work = served(n, id + 1, model, start, free[at].get() - start).kind(CONSUMER);
            [send.attribute("messaging.system", "rabbitmq"), work]
        };
        [vec![root(n, n * 1000, 6)], task(0, "reader").into(), task(1, "matcher").into()].concat()
    });
    assert_eq!(sandbox.blamed(ANSWER), ["rabbitmq,,not_gpu,dependency"]);
    sandbox.run("report --out report").ok();
}

#[test]
fn a_slow_upload_is_the_clients_time() {
    let sandbox = sandbox(300, |n| {
        let (start, piece) = (n * 20_000, if is_sick(n) { 3000 } else { 30 });
        let body = |k| span(n, 4 + k, 1, "POST /verify http receive", start + k * piece, piece - 1);
        let sent = start + 3 * piece;
        let work = [
            root(n, start, 3 * piece + 520),
            post(n, 2, "http://reader:8000/run", sent + 2, 510),
            served(n, 3, "reader", sent + 6, 500),
        ];
        (0..3).map(body).chain(work).collect::<Vec<_>>()
    });
    assert_eq!(sandbox.blamed(ANSWER), ["request body,,not_gpu,upload"]);
}

#[test]
fn a_call_whose_server_span_is_missing_has_no_known_cause() {
    let sandbox = sandbox(300, |n| {
        let (start, ms) = (n * 20_000, if is_sick(n) && n % 3 > 0 { 9000 } else { 1000 });
        let url = format!("http://10.0.0.{}:8000/run", n % 3);
        let own = [root(n, start, ms + 20), post(n, 2, &url, start + 5, ms + 10)];
        own.into_iter().chain((n % 3 == 0).then(|| served(n, 3, "reader", start + 10, ms)))
    });
    assert_eq!(sandbox.blamed("model, cause, confidence"), ["reader,unknown,low"]);
    sandbox.run("doctor").says(0, &["lack their server's span in reader (67%)"]);
}

#[test]
fn time_that_a_lost_span_covered_is_not_the_gateways() {
    let sandbox = sandbox(300, |n| {
        let (start, ms) = (n * 20_000, if is_sick(n) { 9000 } else { 100 });
        let own = [
            root(n, start, ms + 530),
            post(n, 2, "http://reader:8000/run", start + 5, 510),
            served(n, 3, "reader", start + 10, 500),
        ];
        let vendor = post(n, 4, "https://lists.example/screen", start + 520, ms);
        own.into_iter().chain((!is_sick(n)).then_some(vendor))
    });
    assert_eq!(sandbox.blamed("cause, confidence"), ["unknown,low"]);
}

#[test]
fn a_slow_hop_with_no_other_to_compare_names_both_ends_and_is_only_a_lead() {
    let sandbox = sandbox(300, |n| {
        let (start, gap) = (n * 20_000, if is_sick(n) { 9000 } else { 5 });
        [
            root(n, start, gap + 520),
            post(n, 2, "http://reader:8000/run", start + 5, gap + 505),
            served(n, 3, "reader", start + 5 + gap, 500),
        ]
    });
    assert_eq!(sandbox.blamed("confidence"), ["low"]);
    sandbox.run("analyze").says(0, &["whether it was gateway or reader"]);
}

#[test]
fn a_hedged_call_does_not_make_a_healthy_run_slow() {
    for is_cancelled in [false, true] {
        let sandbox = sandbox(300, |n| {
            let (start, url) = (n * 20_000, "http://reader:8000/run");
            if !is_sick(n) {
                let call = served(n, 3, "reader", start + 10, 500);
                return vec![root(n, start, 520), post(n, 2, url, start + 5, 510), call];
            }
            let second = span(n, 5, 4, "POST /run", start + 8510, 500).kind(SERVER);
            vec![
                root(n, start, 9020),
                post(n, 2, url, start + 5, if is_cancelled { 9011 } else { 15_010 }),
                served(n, 3, "reader", start + 10, 15_000),
                post(n, 4, url, start + 8505, 510),
                second.service("reader").model("reader").resource("k8s.pod.name", "reader-1"),
            ]
        });
        assert_eq!(sandbox.blamed("model"), ["reader"], "{is_cancelled}");
        assert_eq!(sandbox.sql("select count(*) from breaches where healthy_ms < 600"), ["15"]);
    }
}
