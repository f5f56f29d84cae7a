//! Spans that only repeat another's time change no answer, and others are read as their sources mean them.

use crate::blame::is_sick;
use crate::roles::post;
use crate::support::*;

const VENDOR: &str = "POST lists.example/screen";

fn under(span: Span, parent: i64) -> Span {
    span.set("parentSpanId", format!("{parent:016x}"))
}

/// A call that waits in its worker's socket, and the times of its gateway's client span.
struct Call {
    trace: i64,
    start: i64,
    ms: i64,
}

/// Calls come alone, and in the sick minutes twelve at once. `wrap` gets the gateway's span, its
/// client span for the model, the model's span and the client span for a vendor, with the ids 1 to 4.
fn bursts(wrap: impl Fn(&Call, [Span; 4]) -> Vec<Span>) -> Sandbox {
    let verification = |n: i64, place: i64| {
        let (trace, start) = (n * 100 + place, n * 30_000 + place);
        let call = Call { trace, start: start + 10, ms: place * 1000 + 1010 };
        let served = span(trace, 3, 2, "POST /run", call.start + call.ms - 1005, 1000);
        let spans = [
            span(trace, 1, 0, "POST /verify", start, call.ms + 130).kind(SERVER),
            post(trace, 2, "http://10.0.0.1:8000/run", call.start, call.ms),
            served.kind(SERVER).service("ocr-worker"),
            post(trace, 4, "https://lists.example/screen", call.start + call.ms + 5, 100),
        ];
        wrap(&call, spans)
    };
    let burst = |n| (0..if is_sick(n) { 12 } else { 1 }).map(move |place| (n, place));
    let spans = (1..=300).flat_map(burst).flat_map(|(n, place)| verification(n, place));
    Sandbox::with(&Vec::from_iter(spans))
}

#[track_caller]
fn assert_is_transparent(sandbox: &Sandbox) {
    let answers = |sandbox: &Sandbox| sandbox.blamed("stage, model, cause, reason");
    assert_eq!(answers(sandbox), answers(&bursts(|_, spans| spans.into())));
    assert!(sandbox.blamed("model, cause").contains(&"ocr-worker,saturation".into()));
    assert_eq!(sandbox.count("calls"), 465);
    let stages = "select stage from stage_times group by stage having avg(path_ms) > 50 order by 1";
    assert_eq!(sandbox.sql(stages), [VENDOR, "ocr-worker"]);
}

#[test]
fn connects_and_look_ups_do_not_undo_a_hop() {
    assert_is_transparent(&bursts(|&Call { trace, start, ms }, spans| {
        let plumbing = [
            span(trace, 5, 2, "dns.lookup", start, 1).kind(CLIENT),
            span(trace, 6, 2, "tcp.connect", start + 1, 1),
            span(trace, 7, 4, "tls.connect", start + ms + 5, 30),
            span(trace, 8, 7, "tcp.connect", start + ms + 5, 10),
        ];
        [spans, plumbing].concat()
    }));
}

#[test]
fn a_second_client_layer_and_sidecars_do_not_undo_a_hop() {
    assert_is_transparent(&bursts(|&Call { trace, start, ms }, [own, client, served, vendor]| {
        let mesh = |id, name, kind| span(trace, id, id - 1, name, start + 1, ms - 2).kind(kind);
        vec![
            own,
            client,
            under(post(trace, 5, "http://10.0.0.1:8000/run", start, ms), 2),
            mesh(6, "egress", CLIENT).service("gateway.mesh"),
            mesh(7, "POST", SERVER).service("balancer"),
            mesh(8, "POST", CLIENT).service("balancer"),
            mesh(9, "ocr.prod.svc:8000/*", SERVER).service("ocr.mesh"),
            under(served, 9),
            vendor,
        ]
    }));
}

#[test]
fn middleware_is_no_stage() {
    assert_is_transparent(&bursts(|&Call { trace, start, ms }, [own, client, served, vendor]| {
        vec![
            own,
            span(trace, 5, 1, "parse", start - 9, 2).kind(INTERNAL),
            span(trace, 6, 1, "layer", start - 6, ms + 120).kind(INTERNAL),
            span(trace, 7, 6, "route", start - 5, 1).kind(INTERNAL),
            span(trace, 8, 6, "handler", start - 3, ms + 115).kind(INTERNAL),
            under(client, 8),
            served,
            under(vendor, 8),
        ]
    }));
}

#[test]
fn a_service_that_works_before_it_calls_on_is_no_proxy() {
    let sandbox = bursts(|&Call { trace, start, ms }, [own, client, served, vendor]| {
        let spans = [
            span(trace, 5, 2, "POST", start + 1, ms - 2).kind(SERVER).service("cropper"),
            span(trace, 6, 5, "POST", start + ms - 900, 898).kind(CLIENT).service("cropper"),
        ];
        [vec![own, client, under(served, 6), vendor], spans.into()].concat()
    });
    let explained = sandbox.json(&format!("explain {:032x}", 100));
    assert_eq!(explained["spans"].as_array().unwrap().len(), 6);
}

fn all(verification: impl Fn(i64, i64, i64) -> Vec<Span>) -> Sandbox {
    let slow_ms = |n| n % 7 * 10 + if is_sick(n) { 9000 } else { 1000 };
    Sandbox::with(&Vec::from_iter((1..=300).flat_map(|n| verification(n, n * 20_000, slow_ms(n)))))
}

#[test]
fn a_client_that_ends_before_its_server_begins_has_sent_a_message() {
    for waits in [true, false] {
        let sandbox = all(|n, start, ms| {
            let flow = |id, name, at: i64| span(n, id, 2, name, start + at, 0).service("flows");
            vec![
                span(n, 1, 0, "POST /verify", start, if waits { ms + 300 } else { 15 })
                    .kind(SERVER),
                span(n, 2, 1, "StartWorkflow:Check", start + 2, 10).kind(CLIENT),
                flow(3, "RunWorkflow:Check", 25).kind(SERVER),
                flow(4, "StartActivity:read", 25).kind(CLIENT),
                span(n, 5, 4, "RunActivity:read", start + 40, ms).kind(SERVER).service("ocr-pool"),
                flow(6, "StartActivity:screen", ms + 55).kind(CLIENT),
                span(n, 7, 6, "RunActivity:screen", start + ms + 70, 200)
                    .kind(SERVER)
                    .service("lists"),
                flow(8, "CompleteWorkflow:Check", ms + 280),
            ]
        });
        assert_eq!(sandbox.counts(), [300, 15], "{waits}");
        assert_eq!(sandbox.blamed("model"), ["ocr-pool"]);
    }
}

#[test]
fn a_server_whose_clock_is_far_ahead_is_still_waited_for() {
    let sandbox = all(|n, start, ms| {
        vec![
            span(n, 1, 0, "POST /verify", start, ms + 20).kind(SERVER),
            post(n, 2, "http://10.0.0.1:8000/run", start + 5, ms + 10),
            span(n, 3, 2, "POST /run", start + 10_000, ms).kind(SERVER).service("ocr-worker"),
        ]
    });
    assert_eq!((sandbox.counts(), sandbox.blamed("model")), ([300, 15], vec!["ocr-worker".into()]));
}

#[test]
fn a_poll_that_links_to_a_message_is_no_second_call() {
    for (kind, is_parent) in [(CLIENT, false), (CONSUMER, false), (CONSUMER, true)] {
        let sandbox = all(|n, start, ms| {
            let poll = span(1000 + n, 3, 0, "receive scans", start - 5000, 5015).kind(kind);
            let (trace, parent) = if is_parent { (1000 + n, 3) } else { (2000 + n, 0) };
            let work = span(trace, 4, parent, "process scans", start + 16, ms).kind(CONSUMER);
            vec![
                span(n, 1, 0, "POST /verify", start, 9).kind(SERVER),
                span(n, 2, 1, "send scans", start + 2, 1).kind(PRODUCER),
                poll.service("ocr-pool").links(&[(n, 2)]),
                work.service("ocr-pool").links(&[(n, 2)]),
            ]
        });
        assert_eq!((sandbox.counts(), sandbox.count("calls")), ([300, 15], 300), "{kind}");
    }
}

#[test]
fn two_spans_of_one_server_for_one_request_are_one_call() {
    let sandbox = all(|n, start, ms| {
        let served = |id, name, inset: i64| span(n, id, 2, name, start + inset, ms - 2 * inset);
        vec![
            span(n, 1, 0, "POST /verify", start, ms).kind(SERVER),
            post(n, 2, "http://10.0.0.1:8000/v1/completions", start + 1, ms - 2),
            served(3, "POST /v1/completions", 3).kind(SERVER).service("answers"),
            served(4, "llm_request", 6).kind(SERVER).service("answers"),
        ]
    });
    assert_eq!(sandbox.count("calls"), 300);
}

#[test]
fn the_steps_of_a_generation_are_one_call_however_many() {
    for tokens in [3, 280] {
        let answer = |n: i64| {
            let (start, ms) = (n * 20_000, tokens * 10);
            let step = move |k: i64| {
                let (batch, at) = (n * 1000 + k, start + 10 + k * 10);
                [
                    span(n, 10 + k, 3, "infer", at, 10).links(&[(batch, 1)]).service("llm"),
                    span(batch, 1, 0, "batch", at, 10).links(&[(n, 10 + k)]).service("llm"),
                    span(batch, 2, 1, "Decode", at + 1, 8).kind(SERVER).service("llm-shard"),
                ]
            };
            let own = [
                span(n, 1, 0, "POST /verify", start, ms + 30).kind(SERVER),
                post(n, 2, "http://llm:8000/generate", start + 2, ms + 20),
                span(n, 3, 2, "generate", start + 5, ms + 10).service("llm"),
            ];
            own.into_iter().chain((0..tokens).flat_map(step))
        };
        let sandbox = Sandbox::with(&Vec::from_iter((1..=4).flat_map(answer)));
        assert_eq!((sandbox.counts(), sandbox.count("calls")), ([4, 0], 4), "{tokens}");
    }
}

#[test]
fn a_model_on_a_providers_gpus_is_no_call_and_one_on_ours_is() {
    for (host, models) in
        [("llm.vendor.example", &["reader"][..]), ("10.0.0.9", &["big", "reader"])]
    {
        let sandbox = all(|n, start, ms| {
            let chat = span(n, 4, 1, "chat big", start + 520, ms).kind(CLIENT);
            vec![
                span(n, 1, 0, "POST /verify", start, ms + 530).kind(SERVER),
                post(n, 2, "http://10.0.0.1:8000/run", start + 5, 510),
                span(n, 3, 2, "POST /run", start + 10, 500).service("reader").model("reader"),
                chat.attribute("gen_ai.request.model", "big").attribute("server.address", host),
            ]
        });
        assert_eq!(sandbox.sql("select distinct model from calls order by model"), models);
    }
}

#[test]
fn the_phases_that_ebpf_writes_are_a_measured_wait_and_no_stage() {
    let sandbox = all(|n, start, ms| {
        let worker = |id, parent, name, at: i64, ms| {
            span(n, id, parent, name, start + at, ms).kind(INTERNAL).service("ocr-worker")
        };
        vec![
            span(n, 1, 0, "POST /verify", start, ms + 60).kind(SERVER),
            span(n, 2, 1, "in queue", start, 2).kind(INTERNAL),
            span(n, 3, 1, "processing", start + 2, ms + 58).kind(INTERNAL),
            under(post(n, 4, "http://10.0.0.1:8000/run", start + 5, ms + 50), 3),
            worker(5, 4, "POST /run", 10, ms + 40).kind(SERVER),
            worker(6, 5, "in queue", 10, 40),
            worker(7, 5, "processing", 50, ms),
        ]
    });
    let stages = sandbox.sql("select distinct stage from stage_times order by 1");
    assert_eq!(stages, ["POST /verify", "ocr-worker"]);
    assert_eq!(sandbox.sql("select distinct wait_inferred, wait_ms from calls"), ["false,40.0"]);
}
