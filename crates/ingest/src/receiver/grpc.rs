//! OTLP/gRPC.

use std::future::Future;
use std::io;
use std::sync::Arc;

use axum::http::{self, HeaderMap};
use opentelemetry_proto::tonic::collector::metrics::v1::metrics_service_server::{
    MetricsService, MetricsServiceServer,
};
use opentelemetry_proto::tonic::collector::metrics::v1::{
    ExportMetricsPartialSuccess, ExportMetricsServiceRequest, ExportMetricsServiceResponse,
};
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{
    TraceService, TraceServiceServer,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTracePartialSuccess, ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use tokio::net::TcpListener;
use tonic::codec::CompressionEncoding::{Gzip, Zstd};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Code, Request, Response, Status};
use tonic_types::{ErrorDetails, StatusExt};

use super::{Failure, Intake, Partial, RETRY_AFTER, Signal};
use crate::otlp::protobuf;

pub(super) async fn serve(
    listener: TcpListener,
    intake: Arc<Intake>,
    stop: impl Future<Output = ()>,
) -> io::Result<()> {
    let limit = intake.limits.request_bytes;
    let traces = TraceServiceServer::new(Service(intake.clone()));
    let metrics = MetricsServiceServer::new(Service(intake));
    let correct =
        tower::util::MapResponseLayer::new(|mut response: http::Response<tonic::body::Body>| {
            correct_status(response.headers_mut());
            response
        });
    Server::builder()
        .layer(correct)
        .add_service(
            traces.accept_compressed(Gzip).accept_compressed(Zstd).max_decoding_message_size(limit),
        )
        .add_service(
            metrics
                .accept_compressed(Gzip)
                .accept_compressed(Zstd)
                .max_decoding_message_size(limit),
        )
        .serve_with_incoming_shutdown(TcpIncoming::from(listener).with_nodelay(Some(true)), stop)
        .await
        .map_err(io::Error::other)
}

/// tonic answers a message that is too large with OUT_OF_RANGE, which clients retry for ever, and
/// one that it cannot decode with INTERNAL. The services below use neither code.
fn correct_status(headers: &mut HeaderMap) {
    let Some(status) = headers.get_mut("grpc-status") else { return };
    let code = match Code::from_bytes(status.as_bytes()) {
        Code::OutOfRange => Code::ResourceExhausted,
        Code::Internal => Code::InvalidArgument,
        _ => return,
    };
    *status = (code as i32).into();
}

impl From<Failure> for Status {
    fn from(failure: Failure) -> Status {
        let message = failure.to_string();
        match failure {
            Failure::Undecodable(_) | Failure::Unsupported(_) => Status::invalid_argument(message),
            Failure::TooLarge(_) => Status::resource_exhausted(message),
            Failure::Retry(_) => Status::with_error_details(
                Code::Unavailable,
                message,
                ErrorDetails::with_retry_info(Some(RETRY_AFTER)),
            ),
        }
    }
}

pub(super) fn trace_response(partial: Option<Partial>) -> ExportTraceServiceResponse {
    let convert = |p: Partial| ExportTracePartialSuccess {
        rejected_spans: p.rejected,
        error_message: p.message,
    };
    ExportTraceServiceResponse { partial_success: partial.map(convert) }
}

pub(super) fn metrics_response(partial: Option<Partial>) -> ExportMetricsServiceResponse {
    let convert = |p: Partial| ExportMetricsPartialSuccess {
        rejected_data_points: p.rejected,
        error_message: p.message,
    };
    ExportMetricsServiceResponse { partial_success: partial.map(convert) }
}

struct Service(Arc<Intake>);

impl Service {
    async fn store<M: Send + 'static>(
        &self,
        signal: Signal,
        request: Request<M>,
        read: fn(M, &mut crate::Rows),
    ) -> Result<Option<Partial>, Failure> {
        let _place = self.0.admit()?;
        let decode = move |rows: &mut crate::Rows| {
            read(request.into_inner(), rows);
            Ok(())
        };
        self.0.store(signal, decode).await
    }
}

#[tonic::async_trait]
impl TraceService for Service {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        Ok(Response::new(trace_response(
            self.store(Signal::Traces, request, protobuf::traces).await?,
        )))
    }
}

#[tonic::async_trait]
impl MetricsService for Service {
    async fn export(
        &self,
        request: Request<ExportMetricsServiceRequest>,
    ) -> Result<Response<ExportMetricsServiceResponse>, Status> {
        Ok(Response::new(metrics_response(
            self.store(Signal::Metrics, request, protobuf::metrics).await?,
        )))
    }
}
