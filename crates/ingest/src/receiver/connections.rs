//! Accepts a limited number of connections, with TLS if there is a certificate, and closes idle ones.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use futures_util::future::{BoxFuture, Shared};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::{TlsAcceptor, rustls};
use tower::ServiceExt;

use super::Intake;

/// How long requests under way get to finish when their connection is to close.
const GRACE: Duration = Duration::from_secs(5);
/// The most that a connection buffers, which also bounds a request's headers.
const BUFFER_BYTES: usize = 32 << 10;
/// The most requests at once on one HTTP/2 connection. Clients queue the others.
const STREAMS: u32 = 64;

/// A certificate with its key.
#[derive(Clone)]
pub struct Tls(TlsAcceptor);

impl Tls {
    /// Reads two PEM files. No message quotes the key.
    pub fn load(certificate: &Path, key: &Path) -> Result<Tls, String> {
        let read = |path: &Path| {
            std::fs::read(path).map_err(|cause| format!("cannot read {}: {cause}", path.display()))
        };
        let chain = CertificateDer::pem_slice_iter(&read(certificate)?)
            .collect::<Result<Vec<_>, _>>()
            .ok()
            .filter(|chain| !chain.is_empty());
        let chain =
            chain.ok_or_else(|| format!("{} holds no PEM certificate", certificate.display()))?;
        let secret = PrivateKeyDer::from_pem_slice(&read(key)?)
            .map_err(|_| format!("{} holds no PEM private key", key.display()))?;
        #[allow(
            deprecated,
            reason = "its successor needs a second library of ciphers beside the one that reqwest brings"
        )]
        let config =
            rustls::ServerConfig::builder().with_no_client_auth().with_single_cert(chain, secret);
        let mut config = config.map_err(|cause| {
            format!("{} does not go with {}: {cause}", key.display(), certificate.display())
        })?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Tls(Arc::new(config).into()))
    }
}

#[derive(Clone)]
pub struct Gate {
    intake: Arc<Intake>,
    tls: Option<Tls>,
    places: Arc<Semaphore>,
    stop: Shared<BoxFuture<'static, ()>>,
}

/// Counts a request among those under way on its connection.
struct UnderWay(watch::Sender<usize>);

impl Drop for UnderWay {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

impl Gate {
    pub fn new(
        intake: Arc<Intake>,
        tls: Option<Tls>,
        stop: Shared<BoxFuture<'static, ()>>,
    ) -> Gate {
        Gate { places: Semaphore::new(intake.limits.connections).into(), intake, tls, stop }
    }

    pub async fn serve(&self, listener: TcpListener, router: Router) {
        loop {
            let accepted = tokio::select! { accepted = listener.accept() => accepted, () = self.stop.clone() => return };
            match (accepted, self.places.clone().try_acquire_owned()) {
                (Ok((stream, _)), Ok(place)) => {
                    let (gate, router) = (self.clone(), router.clone());
                    tokio::spawn(async move { (gate.open(stream, router).await, place) });
                }
                (Ok(_), Err(_)) => self.dropped("too many connections"),
                // Out of file descriptors, most likely, and some will be closed soon.
                (Err(_), _) => sleep(Duration::from_millis(100)).await,
            }
        }
    }

    /// Waits for the connections to close.
    pub async fn drain(&self) {
        let _ =
            timeout(GRACE, self.places.acquire_many(self.intake.limits.connections as u32)).await;
    }

    fn dropped(&self, reason: &'static str) {
        self.intake.observer.dropped("connections", reason, 1);
    }

    async fn open(&self, stream: TcpStream, router: Router) {
        let _ = stream.set_nodelay(true);
        let Some(Tls(acceptor)) = &self.tls else { return self.converse(stream, router).await };
        match timeout(self.intake.limits.client_time, acceptor.accept(stream)).await {
            Ok(Ok(stream)) => self.converse(stream, router).await,
            _ => self.dropped("no TLS handshake"),
        }
    }

    async fn converse(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        router: Router,
    ) {
        let (requests, mut under_way) = watch::channel(0);
        let service = service_fn(move |request: hyper::Request<hyper::body::Incoming>| {
            requests.send_modify(|count| *count += 1);
            let (counted, answer) = (UnderWay(requests.clone()), router.clone().oneshot(request));
            async move { (answer.await, counted).0 }
        });
        let mut builder = auto::Builder::new(TokioExecutor::new());
        builder
            .http1()
            .max_buf_size(BUFFER_BYTES)
            .http2()
            .max_concurrent_streams(STREAMS)
            .max_header_list_size(BUFFER_BYTES as u32);
        let mut connection =
            std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
        let idle = async {
            let patience = self.intake.limits.client_time;
            if timeout(patience, under_way.changed()).await.is_err() {
                return self.dropped("no request in time");
            }
            while timeout(4 * patience, under_way.changed())
                .await
                .map_or(*under_way.borrow() > 0, |changed| changed.is_ok())
            {}
        };
        tokio::select! { _ = connection.as_mut() => return, () = idle => {}, () = self.stop.clone() => {} }
        connection.as_mut().graceful_shutdown();
        let _ = timeout(GRACE.min(self.intake.limits.client_time), connection).await;
    }
}
