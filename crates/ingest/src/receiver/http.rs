//! OTLP/HTTP, as protobuf and as JSON.

use std::io::Read;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE, RETRY_AFTER};
use axum::http::{HeaderMap, HeaderName, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use bytes::Bytes;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use prost::Message;
use serde_json::json;

use super::{Failure, Intake, Partial, Signal, grpc};
use crate::document::{Either, Object};
use crate::otlp::protobuf;
use crate::{Rows, json};

const JSON: &str = "application/json";
const PROTOBUF: &str = "application/x-protobuf";

pub(super) fn router(intake: Arc<Intake>) -> Router {
    let refuse = |code, message: &'static str| {
        async move |headers: HeaderMap| status(&headers, code, 12, message)
    };
    Router::new()
        .route(
            "/v1/traces",
            post(async |State(intake), headers, body| {
                export(intake, Signal::Traces, headers, body).await
            }),
        )
        .route(
            "/v1/metrics",
            post(async |State(intake), headers, body| {
                export(intake, Signal::Metrics, headers, body).await
            }),
        )
        .route("/healthz", get(async || "ok\n"))
        .method_not_allowed_fallback(refuse(
            StatusCode::METHOD_NOT_ALLOWED,
            "OTLP is sent with POST",
        ))
        .fallback(refuse(StatusCode::NOT_FOUND, "gpublame receives /v1/traces and /v1/metrics"))
        .with_state(intake)
}

/// A header's value in lower case, without parameters such as a charset.
fn header(headers: &HeaderMap, name: HeaderName) -> String {
    let value = headers
        .get(name)
        .map(|value| String::from_utf8_lossy(value.as_bytes()))
        .unwrap_or_default();
    value.split(';').next().unwrap_or("").trim().to_ascii_lowercase()
}

async fn export(intake: Arc<Intake>, signal: Signal, headers: HeaderMap, body: Body) -> Response {
    let failure = match receive(&intake, signal, &headers, body).await {
        Ok(partial) => return success(&headers, signal, partial),
        Err(failure) => failure,
    };
    let code = match failure {
        Failure::Undecodable(_) => StatusCode::BAD_REQUEST,
        Failure::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
        Failure::Unsupported(_) => StatusCode::UNSUPPORTED_MEDIA_TYPE,
        Failure::Retry(_) => StatusCode::SERVICE_UNAVAILABLE,
    };
    let failure = tonic::Status::from(failure);
    let mut response = status(&headers, code, failure.code() as i32, failure.message());
    if code == StatusCode::SERVICE_UNAVAILABLE {
        response.headers_mut().insert(RETRY_AFTER, super::RETRY_AFTER.as_secs().into());
    }
    response
}

async fn receive(
    intake: &Arc<Intake>,
    signal: Signal,
    headers: &HeaderMap,
    body: Body,
) -> Result<Option<Partial>, Failure> {
    let _place = intake.admit()?;
    let limit = intake.limits.request_bytes;
    let body = read_body(intake, body).await?;
    let decode = match header(headers, CONTENT_TYPE).as_str() {
        JSON => decode_json,
        PROTOBUF | "application/protobuf" => decode_protobuf,
        other => {
            return Err(Failure::Unsupported(format!(
                "Content-Type is `{other}`; send {PROTOBUF} or {JSON}"
            )));
        }
    };
    let encoding = header(headers, CONTENT_ENCODING);
    intake
        .store(signal, move |rows| decode(signal, &decompress(&encoding, body, limit)?, rows))
        .await
}

async fn read_body(intake: &Intake, mut body: Body) -> Result<Bytes, Failure> {
    let limit = intake.limits.request_bytes;
    let read = async {
        match Limited::new(&mut body, limit).collect().await {
            Ok(whole) => Ok(whole.to_bytes()),
            Err(error) if error.is::<LengthLimitError>() => {
                // A client that is cut off while it sends sees a broken connection and retries.
                // Reading on, and keeping nothing, lets it hear the refusal.
                let mut rest = Limited::new(&mut body, 4 * limit);
                while let Some(Ok(_)) = rest.frame().await {}
                Err(Failure::TooLarge(limit))
            }
            Err(error) => Err(Failure::Undecodable(format!("cannot read the body: {error}"))),
        }
    };
    let too_slow = |_| Err(Failure::Retry("the body arrived too slowly".into()));
    tokio::time::timeout(intake.limits.body_time, read).await.unwrap_or_else(too_slow)
}

fn decompress(encoding: &str, body: Bytes, limit: usize) -> Result<Bytes, Failure> {
    let bad = |error| Failure::Undecodable(format!("the body is not valid {encoding}: {error}"));
    let decoder: Box<dyn Read> = match encoding {
        "" | "identity" | "none" => return Ok(body),
        "gzip" | "x-gzip" => Box::new(flate2::bufread::MultiGzDecoder::new(&body[..])),
        "deflate" | "zlib" => Box::new(flate2::bufread::ZlibDecoder::new(&body[..])),
        "zstd" => Box::new(zstd::Decoder::with_buffer(&body[..]).map_err(bad)?),
        other => {
            return Err(Failure::Unsupported(format!(
                "Content-Encoding is `{other}`; send gzip, zstd, deflate or none"
            )));
        }
    };
    let mut plain = Vec::new();
    decoder.take(limit as u64 + 1).read_to_end(&mut plain).map_err(bad)?;
    if plain.len() > limit { Err(Failure::TooLarge(limit)) } else { Ok(plain.into()) }
}

fn decode_protobuf(signal: Signal, body: &[u8], rows: &mut Rows) -> Result<(), Failure> {
    let bad = |error: prost::DecodeError| Failure::Undecodable(error.to_string());
    match signal {
        Signal::Traces => protobuf::traces(Message::decode(body).map_err(bad)?, rows),
        Signal::Metrics => protobuf::metrics(Message::decode(body).map_err(bad)?, rows),
    }
    Ok(())
}

fn decode_json(signal: Signal, body: &[u8], rows: &mut Rows) -> Result<(), Failure> {
    if body.is_empty() {
        return Ok(());
    }
    let request: Either<Object, serde::de::IgnoredAny> =
        serde_json::from_slice(body).map_err(|e| json::unreadable(&e))?;
    let Either::Object(request) = request else {
        return Err(Failure::Undecodable(
            "the body is a list; an OTLP request is an object".into(),
        ));
    };
    match (signal, request.resource_spans, request.resource_metrics) {
        (Signal::Traces, Some(groups), _) => groups.into_iter().for_each(|group| group.read(rows)),
        (Signal::Metrics, _, Some(groups)) => groups.into_iter().for_each(|group| group.read(rows)),
        (_, None, None) => {}
        _ => {
            return Err(Failure::Undecodable(
                "traces go to /v1/traces and metrics to /v1/metrics".into(),
            ));
        }
    }
    Ok(())
}

fn success(headers: &HeaderMap, signal: Signal, partial: Option<Partial>) -> Response {
    let key = match signal {
        Signal::Traces => "rejectedSpans",
        Signal::Metrics => "rejectedDataPoints",
    };
    let as_json = match &partial {
        Some(partial) => {
            json!({"partialSuccess": {key: partial.rejected.to_string(), "errorMessage": partial.message}})
        }
        None => json!({}),
    };
    let as_protobuf = match signal {
        Signal::Traces => grpc::trace_response(partial).encode_to_vec(),
        Signal::Metrics => grpc::metrics_response(partial).encode_to_vec(),
    };
    answer(headers, StatusCode::OK, &as_json, as_protobuf)
}

/// An error, as the `google.rpc.Status` that the specification asks for.
fn status(headers: &HeaderMap, http_code: StatusCode, code: i32, message: &str) -> Response {
    let as_protobuf =
        tonic_types::Status { code, message: message.into(), details: vec![] }.encode_to_vec();
    answer(headers, http_code, &json!({"code": code, "message": message}), as_protobuf)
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
