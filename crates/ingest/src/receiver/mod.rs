//! The OTLP receiver, over gRPC and HTTP.
//!
//! Success is answered only once the rows are fsynced. A request that can never succeed gets an
//! answer that clients do not retry, and one that may succeed later gets an answer that they do.

mod body;
mod connections;
mod failure;
mod grpc;
mod http;
mod intake;
mod sieve;

use std::future::Future;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use gpublame_telemetry::Batch;
use gpublame_telemetry::time::DAY;
use tokio::net::TcpListener;

pub use connections::Tls;
pub use intake::Intake;

/// The receiver's limits.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// The largest request, before and after decompression.
    pub request_bytes: usize,
    /// The most connections. More are closed at once.
    pub connections: usize,
    /// How long a client may take to begin its first request, and to send a body. A connection
    /// with no request for four times as long is closed.
    pub client_time: Duration,
    /// Rows from longer ago than this are left out.
    pub age_ns: i64,
    /// Rows from further in the future than this are left out.
    pub ahead_ns: i64,
}

impl Default for Limits {
    fn default() -> Self {
        Limits {
            request_bytes: 64 << 20,
            connections: 2048,
            client_time: Duration::from_secs(30),
            age_ns: 3650 * DAY,
            ahead_ns: DAY,
        }
    }
}

/// Is notified of what the receiver does, and supplies the page `/metrics`.
pub trait Observer: Send + Sync {
    /// Rows have been acknowledged.
    fn stored(&self, rows: &Batch);
    /// A request has been answered.
    fn answered(&self, signal: &'static str, outcome: &'static str);
    /// Some spans, points or connections were left out.
    fn dropped(&self, what: &'static str, reason: &'static str, count: usize);
    /// The page's content type and its text.
    fn metrics(&self) -> (&'static str, String);
}

/// A receiver that holds its two ports.
#[derive(Debug)]
pub struct Receiver {
    grpc: TcpListener,
    http: TcpListener,
}

impl Receiver {
    /// Takes the ports. Port 0 takes any that is free.
    pub async fn bind(grpc: &str, http: &str) -> io::Result<Receiver> {
        let bind = async |address: &str, flag: &str| {
            let explain = |error| {
                io::Error::other(format!(
                    "cannot listen on {address}: {error}; choose another with {flag}"
                ))
            };
            TcpListener::bind(address).await.map_err(explain)
        };
        Ok(Receiver { grpc: bind(grpc, "--grpc").await?, http: bind(http, "--http").await? })
    }

    /// The addresses for gRPC and for HTTP.
    pub fn addresses(&self) -> io::Result<(SocketAddr, SocketAddr)> {
        Ok((self.grpc.local_addr()?, self.http.local_addr()?))
    }

    /// Serves until `stop` is ready, and then gives the requests under way a few seconds.
    pub async fn run(
        self,
        intake: Arc<Intake>,
        tls: Option<Tls>,
        stop: impl Future<Output = ()> + Send + 'static,
    ) {
        let gate = connections::Gate::new(intake.clone(), tls, stop.boxed().shared());
        tokio::join!(
            gate.serve(self.grpc, grpc::router(intake.clone())),
            gate.serve(self.http, http::router(intake))
        );
        gate.drain().await;
    }
}
