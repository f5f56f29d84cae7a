//! `serve` at its limits, and behind TLS and a token.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use opentelemetry::trace::{Tracer, TracerProvider};
use opentelemetry_otlp::{Compression, SpanExporter, WithExportConfig, WithTonicConfig};
use opentelemetry_proto::tonic::common::v1::{AnyValue, ArrayValue, KeyValue, any_value};
use opentelemetry_sdk::trace::SdkTracerProvider;
use prost::Message;
use serde_json::json;
use tonic::Code;

use crate::gpus_now::{agent, with_library};
use crate::import::message;
use crate::receiver::{PROTOBUF, export, start};
use crate::support::*;

fn post(served: &Served, request: &impl Message) -> u16 {
    served
        .request("/v1/traces", PROTOBUF)
        .body(request.encode_to_vec())
        .send()
        .unwrap()
        .status()
        .as_u16()
}

/// What the server sends until it closes the connection.
fn until_closed(mut stream: TcpStream) -> String {
    let mut answer = Vec::new();
    let _ = stream.read_to_end(&mut answer);
    String::from_utf8_lossy(&answer).into_owned()
}

#[test]
fn the_official_rust_exporter_is_served() {
    let (sandbox, served) = start("");
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _within = runtime.enter();
    let exporter = SpanExporter::builder()
        .with_tonic()
        .with_endpoint(format!("http://{}", served.grpc))
        .with_compression(Compression::Gzip)
        .build()
        .unwrap();
    let provider = SdkTracerProvider::builder().with_batch_exporter(exporter).build();
    let tracer = provider.tracer("test");
    tracer.in_span("verify", |_| tracer.in_span("read", |_| {}));
    provider.shutdown().unwrap();
    assert_eq!(sandbox.sql("select name from spans where parent_span_id is not null"), ["read"]);
}

#[test]
fn a_span_past_a_limit_is_counted_by_reason_and_its_neighbours_are_stored() {
    let (sandbox, served) = start("max_age = \"36500d\"");
    let mut request = message(1, "verify", 0, 9);
    let spans = &mut request.resource_spans[0].scope_spans[0].spans;
    let (mut crowded, mut future) = (spans[0].clone(), spans[0].clone());
    crowded.attributes = vec![KeyValue::default(); 30_000];
    future.start_time_unix_nano = 7_000_000_000_000_000_000;
    spans.extend([crowded, future]);
    assert_eq!((post(&served, &request), sandbox.count("spans")), (200, 1));
    for reason in ["20,000 values", "too far from now"] {
        assert_eq!(served.metric(&["dropped_total", reason]), Some(1.0));
    }

    let crowded = span(2, 1, 0, "verify", 0, 9).set("events", vec![json!({}); 50_000]);
    assert!(served.post("/v1/traces", crowded.request()).1.contains("1 span with more than"));
}

#[test]
fn a_trace_of_too_many_spans_is_cut() {
    let (_sandbox, served) = start("");
    let mut request = message(1, "verify", 0, 9);
    let spans = &mut request.resource_spans[0].scope_spans[0].spans;
    *spans = vec![spans[0].clone(); 100_007];
    assert_eq!(
        (post(&served, &request), served.metric(&["dropped_total", "of its trace"])),
        (200, Some(7.0))
    );
}

#[test]
fn deep_nesting_is_refused_for_good_in_both_encodings() {
    let (_sandbox, served) = start("");
    let nest = |inner, _| AnyValue {
        value: Some(any_value::Value::ArrayValue(ArrayValue { values: vec![inner] })),
    };
    let mut request = message(1, "verify", 0, 9);
    request.resource_spans[0].scope_spans[0].spans[0].attributes = vec![KeyValue {
        value: Some((0..80).fold(AnyValue::default(), nest)),
        ..Default::default()
    }];
    assert_eq!(
        (post(&served, &request), export(&served, request, false).unwrap_err().code()),
        (400, Code::InvalidArgument)
    );
    let nested = r#"{"arrayValue":{"values":["#.repeat(500) + &"]}}".repeat(500);
    let request = span(1, 1, 0, "verify", 0, 9)
        .attribute("key", "X")
        .request()
        .replace(r#"{"stringValue":"X"}"#, &nested);
    assert_eq!(served.post("/v1/traces", request).0, 400);
    assert_eq!(served.metric(&["requests_total", "undecodable"]), Some(3.0));
}

#[test]
fn a_connection_past_the_limit_is_closed_and_a_place_comes_free_again() {
    let (_sandbox, served) = start("max_connections = 2");
    let mut held = [(); 2].map(|()| TcpStream::connect(&served.http).unwrap());
    for stream in &mut held {
        stream
            .write_all(b"GET /healthz HTTP/1.1\r\n\r\n")
            .and_then(|()| stream.read_exact(&mut [0]))
            .unwrap();
    }
    assert_eq!(until_closed(TcpStream::connect(&served.http).unwrap()), "");
    drop(held);
    eventually(|| served.request("/v1/traces", "application/json").body("{}").send().is_ok());
}

#[test]
fn a_client_that_stalls_is_let_go() {
    let (_sandbox, served) = start("client_timeout = \"500ms\"");
    let stall = |sent: &str| {
        let mut stream = TcpStream::connect(&served.http).unwrap();
        stream.write_all(sent.as_bytes()).unwrap();
        until_closed(stream)
    };
    assert_eq!(stall("POST /v1/traces HTTP/1.1\r\nContent-"), "");
    let answer = stall(
        "POST /v1/traces HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: 9\r\n\r\n{",
    );
    assert!(answer.starts_with("HTTP/1.1 503") && answer.contains("retry-after: 2"), "{answer}");
}

#[test]
fn a_log_that_cannot_be_written_is_a_refusal_to_retry_and_service_resumes() {
    let (sandbox, served) = start("");
    std::fs::remove_dir(sandbox.path("store/log")).unwrap();
    sandbox.write("store/log", "");
    let refusal = export(&served, message(1, "verify", 0, 9), false).unwrap_err();
    assert!(
        refusal.code() == Code::Unavailable
            && !refusal.details().is_empty()
            && post(&served, &message(1, "verify", 0, 9)) == 503
    );
    std::fs::remove_file(sandbox.path("store/log")).unwrap();
    assert_eq!((post(&served, &message(1, "verify", 0, 9)), sandbox.count("spans")), (200, 1));
}

#[test]
fn a_token_is_asked_for_on_both_ports_and_never_shown() {
    let sandbox = Sandbox::new();
    sandbox.write("token", "hunter2\r\n");
    let served = sandbox.serve("--token-file token");
    let with = |token| {
        served
            .request("/v1/traces", "application/json")
            .bearer_auth(token)
            .body(span(1, 1, 0, "verify", 0, 9).request())
            .send()
            .unwrap()
            .status()
    };
    assert_eq!(
        (
            post(&served, &message(2, "verify", 0, 9)),
            with("hunter").as_u16(),
            with("hunter2").as_u16()
        ),
        (401, 401, 200)
    );
    assert_eq!(
        export(&served, message(2, "verify", 0, 9), false).unwrap_err().code(),
        Code::Unauthenticated
    );
    assert_eq!(
        (
            served.get("/healthz").as_str(),
            served.metric(&["requests_total"]),
            sandbox.count("spans")
        ),
        ("ok\n", None, 1)
    );
    assert!(!sandbox.read("serve.log").contains("hunter"));
    Run::of(sandbox.command("serve").env("GPUBLAME_TOKEN", ""))
        .says(1, &["GPUBLAME_TOKEN must hold one token"]);
}

#[test]
fn the_agent_reaches_a_receiver_behind_tls_and_a_token_only_if_it_trusts_it() {
    let sandbox = with_library();
    let certificate = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key.pem -out cert.pem -days 2 -subj /CN=test \
                       -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE";
    Run::of(
        Command::new("openssl").args(certificate.split_whitespace()).current_dir(sandbox.path("")),
    )
    .ok();
    sandbox.write("token", "hunter2");
    let served = sandbox.serve("--tls-cert cert.pem --tls-key key.pem --token-file token");
    let endpoint = format!("--endpoint https://{}", served.http);
    for (flags, says) in [("--token-file token", "certificate"), ("--tls-ca cert.pem", "401")] {
        let _refused = agent(&sandbox, &format!("{endpoint} {flags}"), &[]);
        eventually(|| sandbox.read("agent.log").contains(says));
    }
    assert_eq!(sandbox.count("gpu_samples"), 0);
    let _trusting =
        agent(&sandbox, &format!("{endpoint} --tls-ca cert.pem"), &[("GPUBLAME_TOKEN", "hunter2")]);
    eventually(|| sandbox.count("gpu_samples") > 0);
    sandbox
        .run("serve --tls-cert key.pem --tls-key key.pem")
        .says(1, &["key.pem holds no PEM certificate"]);
}
