//! OTLP/HTTP, as protobuf and as JSON, and the receiver's own pages.

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::header::{self, CONTENT_ENCODING, CONTENT_TYPE};
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use prost::Message;
use serde_json::json;
use tonic::Code;

use super::Intake;
use super::failure::{Failure, RETRY_AFTER};
use super::intake::Wrapping;
use crate::Signal;

const JSON: &str = "application/json";
const PROTOBUF: &str = "application/x-protobuf";

pub(super) fn router(intake: Arc<Intake>) -> Router {
    let export = |signal| {
        post(async move |State(intake), headers, body| export(intake, signal, headers, body).await)
    };
    let refuse = |code, message: &'static str| {
        async move |headers: HeaderMap| status(&headers, code, Code::Unimplemented, message)
    };
    Router::new()
        .route("/v1/traces", export(Signal::Traces))
        .route("/v1/metrics", export(Signal::Metrics))
        .route("/metrics", get(metrics))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        .method_not_allowed_fallback(refuse(
            StatusCode::METHOD_NOT_ALLOWED,
            "OTLP is sent with POST",
        ))
        .fallback(refuse(StatusCode::NOT_FOUND, "gpublame receives /v1/traces and /v1/metrics"))
        .with_state(intake)
}

/// A header's value in lower case, without parameters such as a charset.
pub(super) fn header(headers: &HeaderMap, name: HeaderName) -> String {
    let value = headers
        .get(name)
        .map(|value| String::from_utf8_lossy(value.as_bytes()))
        .unwrap_or_default();
    gpublame_telemetry::text::clip(value.split(';').next().unwrap_or("").trim(), 100)
        .to_ascii_lowercase()
}

async fn readiness(State(intake): State<Arc<Intake>>) -> (StatusCode, String) {
    match intake.why_not_ready() {
        Some(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("writes are refused: {why}\n")),
        None => (StatusCode::OK, "ok\n".into()),
    }
}

async fn metrics(State(intake): State<Arc<Intake>>, headers: HeaderMap) -> Response {
    match intake.authenticate(&headers).map(|()| intake.observer.metrics()) {
        Ok((content_type, text)) => ([(CONTENT_TYPE, content_type)], text).into_response(),
        Err(failure) => refusal(&headers, &failure),
    }
}

async fn export(intake: Arc<Intake>, signal: Signal, headers: HeaderMap, body: Body) -> Response {
    let wrapping = match header(&headers, CONTENT_TYPE).as_str() {
        known @ (JSON | PROTOBUF | "application/protobuf") => Ok(Wrapping {
            is_json: known == JSON,
            is_grpc: false,
            encoding: header(&headers, CONTENT_ENCODING),
        }),
        other => Err(Failure::Unsupported(format!(
            "Content-Type is `{other}`; send {PROTOBUF} or {JSON}"
        ))),
    };
    match intake.receive(signal, &headers, wrapping, body).await {
        Ok(done) => {
            let key = if signal == Signal::Traces { "rejectedSpans" } else { "rejectedDataPoints" };
            let as_json = done.partial_success.as_ref().map_or(json!({}), |partial| {
                json!({"partialSuccess": {key: partial.rejected_spans.to_string(), "errorMessage": partial.error_message}})
            });
            answer(&headers, StatusCode::OK, &as_json, done.encode_to_vec())
        }
        Err(failure) => refusal(&headers, &failure),
    }
}

fn refusal(headers: &HeaderMap, failure: &Failure) -> Response {
    let (_, http_code, code) = failure.kind();
    let mut response = status(headers, http_code, code, &failure.to_string());
    response.headers_mut().extend(match code {
        Code::Unavailable => Some((header::RETRY_AFTER, RETRY_AFTER.as_secs().into())),
        Code::Unauthenticated => {
            Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")))
        }
        _ => None,
    });
    response
}

/// An error, as the `google.rpc.Status` that the specification asks for.
fn status(headers: &HeaderMap, http_code: StatusCode, code: Code, message: &str) -> Response {
    let as_protobuf =
        tonic_types::Status { code: code as i32, message: message.into(), details: vec![] }
            .encode_to_vec();
    answer(headers, http_code, &json!({"code": code as i32, "message": message}), as_protobuf)
}

/// Answers in the request's type, and readably where that is neither of OTLP's.
fn answer(
    headers: &HeaderMap,
    code: StatusCode,
    as_json: &serde_json::Value,
    as_protobuf: Vec<u8>,
) -> Response {
    if header(headers, CONTENT_TYPE).ends_with("protobuf") {
        (code, [(CONTENT_TYPE, PROTOBUF)], as_protobuf).into_response()
    } else {
        (code, [(CONTENT_TYPE, JSON)], as_json.to_string()).into_response()
    }
}
