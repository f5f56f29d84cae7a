//! `serve`, against the OTLP specification.

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_client::TraceServiceClient;
use prost::Message;
use serde_json::json;
use tonic::Code;
use tonic::codec::CompressionEncoding::Gzip;

use crate::gpu_samples::points;
use crate::import::message;
use crate::support::*;

pub const PROTOBUF: &str = "application/x-protobuf";

/// A receiver that takes the tests' times, which are far from now.
pub fn start(settings: &str) -> (Sandbox, Served) {
    let sandbox = Sandbox::new();
    sandbox.configure(&format!("[serve]\n{settings}"));
    let served = sandbox.serve("");
    (sandbox, served)
}

pub fn export(
    served: &Served,
    request: ExportTraceServiceRequest,
    packed: bool,
) -> Result<(), tonic::Status> {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let client = TraceServiceClient::connect(format!("http://{}", served.grpc)).await.unwrap();
        if packed { client.send_compressed(Gzip) } else { client }.export(request).await.map(drop)
    })
}

fn of_mib(id: u64, mib: usize) -> ExportTraceServiceRequest {
    let mut request = message(id, "verify", 0, 9);
    request.resource_spans[0].schema_url = "x".repeat(mib << 20);
    request
}

#[test]
fn what_was_acknowledged_outlives_a_kill_and_a_resend_counts_once() {
    let (sandbox, served) = start("");
    let request = span(1, 1, 0, "verify", 0, 9).request();
    assert_eq!(served.post("/v1/traces", request.clone()), (200, "{}".into()));
    assert_eq!(sandbox.count("spans"), 1, "while it runs");
    drop(served);
    assert_eq!(sandbox.count("spans"), 1, "after a kill");
    let served = sandbox.serve("");
    assert!(sandbox.read("serve.log").contains("Recovered 1 row"));
    served.post("/v1/traces", request);
    assert_eq!(served.terminate(), Some(0));
    assert_eq!((sandbox.count("spans"), sandbox.files("store/log").len()), (1, 0));
}

#[test]
fn gzip_is_taken_on_both_ports_and_for_both_signals() {
    let (sandbox, served) = start("");
    let bodies = [
        ("/v1/traces", span(1, 1, 0, "verify", 0, 9).request()),
        ("/v1/metrics", points(&[("DCGM_FI_DEV_GPU_UTIL", json!({"asInt": 7}))])),
    ];
    for (path, body) in bodies {
        let request = served
            .request(path, "application/json; charset=utf-8")
            .header("Content-Encoding", "gzip");
        assert_eq!(request.body(gzip(body.as_bytes())).send().unwrap().status(), 200);
    }
    export(&served, message(1, "verify", 0, 9), true).unwrap();
    assert_eq!((sandbox.count("spans"), sandbox.count("gpu_samples")), (2, 1));
}

#[test]
fn a_large_request_is_stored_and_one_past_the_limit_is_refused_for_good() {
    let (sandbox, served) = start("max_request_mib = 12");
    let post = |body: Vec<u8>, encoding| {
        served
            .request("/v1/traces", PROTOBUF)
            .header("Content-Encoding", encoding)
            .body(body)
            .send()
            .unwrap()
            .status()
    };
    export(&served, of_mib(1, 10), false).unwrap();
    assert_eq!(post(of_mib(2, 10).encode_to_vec(), "identity"), 200);
    for packed in [false, true] {
        let refusal = export(&served, of_mib(3, 12), packed).unwrap_err();
        assert_eq!((refusal.code(), refusal.details()), (Code::ResourceExhausted, &[][..]));
    }
    assert_eq!(post(of_mib(3, 12).encode_to_vec(), "identity"), 413);
    assert_eq!(post(gzip(&of_mib(3, 12).encode_to_vec()), "gzip"), 413);
    assert_eq!(sandbox.count("spans"), 2);
}

#[test]
fn a_malformed_request_gets_the_specifications_error_and_harms_no_other() {
    let (sandbox, served) = start("");
    let (status, answer) = served.post("/v1/traces", "{\"resourceSpans\": [");
    assert!(status == 400 && answer.contains("\"message\":\"bad JSON"), "{answer}");
    let answer = served.request("/v1/traces", PROTOBUF).body(vec![0xff; 9]).send().unwrap();
    assert_eq!(
        (answer.status().as_u16(), answer.headers()["content-type"].to_str().unwrap()),
        (400, PROTOBUF)
    );
    let answer = served.request("/v1/traces", "text/plain").body("hello").send().unwrap();
    assert_eq!(answer.status(), 415);
    assert!(answer.text().unwrap().contains("send application/x-protobuf"));
    assert_eq!(served.post("/v1/logs", "{}").0, 404);
    assert_eq!(served.post("/v1/traces", "{}"), (200, "{}".into()));
    assert_eq!(served.post("/v1/traces", span(1, 1, 0, "verify", 0, 9).request()).0, 200);
    assert_eq!((sandbox.count("spans"), served.get("/healthz").as_str()), (1, "ok\n"));
}

#[test]
fn each_point_is_stored_or_counted_and_a_missing_value_is_not_zero() {
    let (sandbox, served) = start("");
    let request = points(&[
        ("DCGM_FI_DEV_GPU_TEMP", json!({"asInt": "61"})),
        ("DCGM_FI_DEV_POWER_USAGE", json!({"asDouble": 1.5})),
        ("DCGM_FI_DEV_GPU_UTIL", json!({"asDouble": "NaN"})),
        ("DCGM_FI_DEV_FB_USED", json!({})),
    ]);
    let (status, answer) = served.post("/v1/metrics", request.replace("1.5", "1.50e0"));
    assert!(status == 200 && answer.contains(r#""rejectedDataPoints":"2""#), "{answer}");
    assert_eq!(
        sandbox.sql("select temp_c, power_w, util_pct, vram_used_mib from gpu_samples"),
        ["61.0,1.5,,"]
    );
    let (_, answer) = served.post("/v1/traces", span(0, 1, 0, "verify", 0, 9).request());
    assert!(answer.contains("1 span with no valid trace id"), "{answer}");
}

#[test]
fn personal_data_reaches_neither_the_log_nor_parquet() {
    let (sandbox, served) = start("");
    let events = json!([{"name": "exception", "attributes": [{"key": "exception.message", "value": {"stringValue": "Mira"}}]}]);
    let span = span(1, 1, 0, "GET /people/8812?name=Mira", 0, 9)
        .attribute("applicant", "Mira")
        .set("events", events);
    served.post("/v1/traces", span.set("status", json!({"code": 2, "message": "Mira"})).request());
    let segment = std::fs::read(&sandbox.files("store/log")[0]).unwrap();
    let logged = String::from_utf8_lossy(&zstd::decode_all(&segment[20..]).unwrap()).into_owned();
    served.terminate();
    for stored in [logged, sandbox.sql("select * from spans").concat()] {
        assert!(stored.contains("GET /people/{id}") && !stored.contains("Mira"), "{stored}");
    }
}

#[test]
fn a_port_that_is_taken_is_named() {
    let (sandbox, served) = start("");
    sandbox
        .run(&format!("serve --grpc {} --http 127.0.0.1:0", served.grpc))
        .says(1, &[&served.grpc, "--grpc"]);
}
