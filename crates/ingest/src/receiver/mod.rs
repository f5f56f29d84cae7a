//! The OTLP receiver, over gRPC and HTTP.
//!
//! Success is answered only once the rows are fsynced. A request that can never succeed gets an
//! answer that clients do not retry, and one that may succeed later gets an answer that they do.

mod grpc;
mod http;

use std::future::Future;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use gpublame_store::{Refusal, Writer};
use gpublame_telemetry::text::counted;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use crate::{Options, Rows, Tally, Unreadable};

/// When a client that was refused should try again.
const RETRY_AFTER: Duration = Duration::from_secs(2);
/// How long requests under way get to finish at shutdown.
const GRACE: Duration = Duration::from_secs(5);

/// What the receiver takes on.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// The largest request, before and after decompression.
    pub request_bytes: usize,
    /// The most requests that are read and stored at once. More are told to try again.
    pub requests_at_once: usize,
    /// How long a client may take to send a body over HTTP.
    pub body_time: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Limits {
            request_bytes: 64 << 20,
            requests_at_once: 256,
            body_time: Duration::from_secs(60),
        }
    }
}

#[derive(Debug, Clone, Copy)]
enum Signal {
    Traces,
    Metrics,
}

/// Why a request was not stored.
#[derive(Debug)]
enum Failure {
    Undecodable(String),
    TooLarge(usize),
    Unsupported(String),
    Retry(String),
}

impl From<Unreadable> for Failure {
    fn from(error: Unreadable) -> Self {
        Failure::Undecodable(error.cause)
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Failure::Retry(refusal.to_string())
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Failure::TooLarge(limit) => {
                write!(f, "the request is larger than {limit} bytes; send smaller batches")
            }
            Failure::Undecodable(cause) | Failure::Unsupported(cause) | Failure::Retry(cause) => {
                f.write_str(cause)
            }
        }
    }
}

/// The part of an accepted request that was left out.
struct Partial {
    rejected: i64,
    message: String,
}

impl Partial {
    fn of(signal: Signal, tally: &Tally) -> Option<Partial> {
        let (reasons, noun) = match signal {
            Signal::Traces => (&tally.rejected_spans, "span"),
            Signal::Metrics => (&tally.rejected_points, "point"),
        };
        let parts: Vec<_> = reasons
            .iter()
            .map(|(reason, &n)| format!("{} with {reason}", counted(n, noun)))
            .collect();
        (!parts.is_empty()).then(|| Partial {
            rejected: reasons.values().sum::<usize>() as i64,
            message: parts.join("; "),
        })
    }
}

/// What both protocols share.
struct Intake {
    writer: Arc<Writer>,
    options: Options,
    limits: Limits,
    places: Semaphore,
}

impl Intake {
    fn admit(&self) -> Result<tokio::sync::SemaphorePermit<'_>, Failure> {
        self.places.try_acquire().map_err(|_| Failure::Retry("too many requests at once".into()))
    }

    /// Decodes and stores a request, off the threads that serve connections.
    async fn store(
        self: &Arc<Self>,
        signal: Signal,
        decode: impl FnOnce(&mut Rows) -> Result<(), Failure> + Send + 'static,
    ) -> Result<Option<Partial>, Failure> {
        let intake = self.clone();
        let work = tokio::task::spawn_blocking(move || {
            let mut rows = Rows::new(&intake.options);
            decode(&mut rows)?;
            intake.writer.append(&rows.take())?;
            Ok(Partial::of(signal, rows.tally()))
        });
        work.await.unwrap_or_else(|stopped| Err(Failure::Retry(stopped.to_string())))
    }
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
        writer: Arc<Writer>,
        options: Options,
        limits: Limits,
        stop: impl Future<Output = ()> + Send + 'static,
    ) -> io::Result<()> {
        let intake = Arc::new(Intake {
            writer,
            options,
            limits,
            places: Semaphore::new(limits.requests_at_once),
        });
        let stop = stop.shared();
        let grpc = grpc::serve(self.grpc, intake.clone(), stop.clone());
        let http =
            axum::serve(self.http, http::router(intake)).with_graceful_shutdown(stop.clone());
        tokio::select! {
            ended = async { tokio::try_join!(grpc, http.into_future()) } => ended.map(|_| ()),
            () = stop.then(|()| tokio::time::sleep(GRACE)) => Ok(()),
        }
    }
}
