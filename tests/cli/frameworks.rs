//! The spans of model servers, in the shapes that their sources give them.

use crate::blame::is_sick;
use crate::roles::post;
use crate::support::*;

/// 300 verifications that each call a server, whose spans lie beneath span 2. `server` gets the
/// trace, the start and the duration of the call, which is long while [`is_sick`] holds.
fn behind_a_gateway(server: impl Fn(i64, i64, i64) -> Vec<Span>) -> Sandbox {
    let verification = |n: i64| {
        let (start, ms) = (n * 20_000, n % 7 * 10 + if is_sick(n) { 9000 } else { 1000 });
        let gateway = [
            span(n, 1, 0, "POST /verify", start, ms + 20).kind(SERVER),
            post(n, 2, "http://server:8000/", start + 5, ms + 10),
        ];
        gateway.into_iter().chain(server(n, start + 10, ms))
    };
    Sandbox::with(&Vec::from_iter((1..=300).flat_map(verification)))
}

fn calls(sandbox: &Sandbox, columns: &str) -> Vec<String> {
    sandbox.sql(&format!(
        "select {columns}, count(*) from calls group by {columns} order by {columns}"
    ))
}

/// A model's span in Triton, and its `compute`, which has the next id.
fn triton(n: i64, id: i64, parent: i64, model: &str, start: i64, ms: i64) -> [Span; 2] {
    let (request, compute) =
        (span(n, id, parent, model, start, ms), span(n, id + 1, id, "compute", start + 1, ms - 2));
    let request = request.attribute("triton.model_name", model).events(&[("QUEUE_START", start)]);
    let compute = compute.events(&[("COMPUTE_START", start + 1), ("COMPUTE_END", start + ms - 1)]);
    [request, compute]
        .map(|span| span.kind(SERVER).service("triton").resource("k8s.pod.name", "t-0"))
}

fn infer_request(n: i64, start: i64, ms: i64) -> Span {
    let request = span(n, 3, 2, "InferRequest", start, ms).kind(SERVER);
    request.service("triton").resource("k8s.pod.name", "t-0")
}

#[test]
fn a_script_in_triton_is_not_blamed_for_the_model_that_it_waits_for() {
    let sandbox = behind_a_gateway(|n, start, ms| {
        let (script, inner) =
            (triton(n, 4, 3, "flow", start, ms), triton(n, 6, 4, "reader", start + 50, ms - 100));
        [&[infer_request(n, start, ms)][..], &script, &inner].concat()
    });
    assert_eq!(sandbox.blamed("model, replica"), ["reader,t-0"]);
}

#[test]
fn the_steps_of_an_ensemble_are_calls_of_one_replica() {
    let sandbox = behind_a_gateway(|n, start, ms| {
        let [ensemble, _] = triton(n, 4, 3, "both", start, ms);
        let steps = [
            triton(n, 6, 4, "finder", start, 200),
            triton(n, 8, 4, "reader", start + 200, ms - 200),
        ];
        [vec![infer_request(n, start, ms), ensemble], steps.concat()].concat()
    });
    assert_eq!(calls(&sandbox, "model, replica"), ["finder,t-0,300", "reader,t-0,300"]);
    assert_eq!(sandbox.blamed("model"), ["reader"]);
}

#[test]
fn calls_to_triton_from_callers_that_were_not_sampled_are_load_and_no_lost_verifications() {
    let sandbox = behind_a_gateway(|n, start, ms| {
        let call = |n, start, ms| {
            [&[infer_request(n, start, ms)][..], &triton(n, 4, 3, "reader", start, ms)].concat()
        };
        [call(n, start, ms), call(1000 + n, start + 10_000, 1000)].concat()
    });
    let found = sandbox.json("analyze");
    assert_eq!([&found["verifications"], &found["unfinished"]], [300, 0]);
    assert_eq!(calls(&sandbox, "model"), ["reader,600"]);
}

#[test]
fn the_wait_that_vllm_states_is_used() {
    let sandbox = behind_a_gateway(|n, start, ms| {
        let seconds = |ms: i64| (ms as f64 / 1000.0).to_string();
        let request = span(n, 3, 2, "llm_request", start, ms).kind(SERVER).service("answers");
        let request = request.attribute("gen_ai.latency.time_in_queue", &seconds(ms - 900));
        vec![request.attribute("gen_ai.latency.time_in_model_inference", "0.9")]
    });
    assert_eq!(calls(&sandbox, "model, wait_inferred, gpu_ms"), ["answers,false,900.0,300"]);
    assert_eq!(sandbox.sql("select count(*) from calls where wait_ms > 8000"), ["15"]);
}

#[test]
fn ray_serves_deployments_are_models_and_its_replicas_are_told_apart() {
    let sandbox = behind_a_gateway(|n, start, ms| {
        let replica = span(n, 5, 4, "replica_handle_request Kestrel __call__", start + 4, ms - 6);
        let spans = [
            span(n, 3, 2, "proxy_http_request app POST /", start, ms),
            span(n, 4, 3, "route_to_replica Kestrel __call__", start + 1, 2)
                .attribute("deployment", "Kestrel"),
            replica
                .attribute("deployment", "Kestrel")
                .attribute("replica_id", ["ab", "cd"][n as usize % 2]),
        ];
        spans.map(|span| span.kind(SERVER).service("unknown_service")).into()
    });
    assert_eq!(calls(&sandbox, "model, replica"), ["Kestrel,ab,150", "Kestrel,cd,150"]);
    assert_eq!(sandbox.blamed("model"), ["Kestrel"]);
}

#[test]
fn bentoml_mlserver_and_dynamo_each_name_their_model_in_their_own_place() {
    let bento = |n, start, ms| {
        let request = span(n, 3, 2, "POST /run", start, ms).kind(SERVER).service("kestrel");
        let request =
            request.resource("service.namespace", "shop").resource("service.version", "x1");
        vec![request.resource("service.instance.id", "1")]
    };
    let mlserver = |n, start, ms| {
        let request = span(n, 3, 2, "POST /v2/models/{model_name}/infer", start, ms).kind(SERVER);
        vec![request.service("mlserver").attribute("http.target", "/v2/models/kestrel/infer")]
    };
    let dynamo = |n, start, ms| {
        let spans = [
            span(n, 3, 2, "http-request", start, ms).attribute("model", "kestrel"),
            span(n, 4, 3, "client_request", start + 1, ms - 2),
            span(n, 5, 4, "handle_payload", start + 2, ms - 4).attribute("instance_id", "77"),
        ];
        spans.map(|span| span.service("dynamo")).into()
    };
    for sandbox in [behind_a_gateway(bento), behind_a_gateway(mlserver), behind_a_gateway(dynamo)] {
        assert_eq!(calls(&sandbox, "model"), ["kestrel,300"]);
        assert_eq!(sandbox.blamed("model"), ["kestrel"]);
    }
}
