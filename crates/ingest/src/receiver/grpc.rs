//! OTLP/gRPC. The one message of a call is unframed here, and not by tonic's generated services,
//! which would decode it whole and outside the receiver's budget of memory.

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use http_body_util::{BodyExt, Full};
use prost::Message;
use tonic::Status;

use super::Intake;
use super::failure::Failure;
use super::http::header;
use super::intake::Wrapping;
use crate::Signal;

const GRPC: &str = "application/grpc";

pub(super) fn router(intake: Arc<Intake>) -> Router {
    let export = |signal| {
        post(async move |State(intake), headers, body| export(intake, signal, headers, body).await)
    };
    let unknown = async |headers: HeaderMap| match header(&headers, CONTENT_TYPE).starts_with(GRPC)
    {
        true => Status::unimplemented("gpublame receives traces and metrics").into_http::<Body>(),
        false => (
            StatusCode::NOT_FOUND,
            "this port takes OTLP over gRPC; OTLP over HTTP goes to the other, 4318 by default\n",
        )
            .into_response(),
    };
    Router::new()
        .route(
            "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
            export(Signal::Traces),
        )
        .route(
            "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
            export(Signal::Metrics),
        )
        .fallback(unknown)
        .with_state(intake)
}

async fn export(intake: Arc<Intake>, signal: Signal, headers: HeaderMap, body: Body) -> Response {
    let wrapping = Wrapping {
        is_json: false,
        is_grpc: true,
        encoding: header(&headers, HeaderName::from_static("grpc-encoding")),
    };
    let mut response = match intake.receive(signal, &headers, Ok(wrapping), body).await {
        Ok(answer) => {
            let frame =
                [&[0][..], &(answer.encoded_len() as u32).to_be_bytes(), &answer.encode_to_vec()]
                    .concat();
            let trailers = HeaderMap::from_iter([(Status::GRPC_STATUS, HeaderValue::from(0))]);
            let body =
                Full::<bytes::Bytes>::from(frame).with_trailers(async { Some(Ok(trailers)) });
            ([(CONTENT_TYPE, GRPC)], Body::new(body)).into_response()
        }
        Err(failure) => failure.status().into_http(),
    };
    response
        .headers_mut()
        .insert("grpc-accept-encoding", HeaderValue::from_static("gzip,zstd,deflate,identity"));
    response
}

/// Whether the message is compressed, and its bytes.
pub(super) fn unframe(body: &[u8]) -> Result<(bool, &[u8]), Failure> {
    match body.split_first_chunk::<5>() {
        Some((&[flag @ 0..=1, ref length @ ..], message))
            if u32::from_be_bytes(*length) as usize == message.len() =>
        {
            Ok((flag == 1, message))
        }
        _ => Err(Failure::Undecodable("the body is not one gRPC message".into())),
    }
}
