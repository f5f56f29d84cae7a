//! A store's files in an S3 bucket, reached with the usual AWS variables.

mod lease;

use std::future::Future;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, OnceLock, mpsc};
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::client::{HttpError, HttpErrorKind};
use object_store::path::Path;
use object_store::signer::Signer;
use object_store::{ObjectStore, ObjectStoreExt, PutMode, RetryConfig, UpdateVersion};
use reqwest::{Method, StatusCode};
use tokio::runtime::Runtime;

use crate::lock::{Lock, Notice};
use crate::objects::{Object, Objects, Put};
use crate::{Error, Result};

/// MinIO hangs up when a condition fails, which can cut off that write or the next. `object_store` never
/// repeats a conditional write. A repeat of one that did arrive only finds its own condition false.
const PUT_ATTEMPTS: usize = 5;

static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
    tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()
});

#[derive(Debug, Clone)]
pub struct Bucket {
    url: PathBuf,
    prefix: Path,
    client: Arc<AmazonS3>,
    /// Whether requests are signed, which a plain DELETE needs.
    signs: bool,
    /// Whether the server has refused a bulk delete, and taken a plain one.
    lacks_bulk_delete: Arc<AtomicBool>,
    /// It is known once the server has been tried.
    spelling: Arc<OnceLock<lease::Spelling>>,
}

impl Bucket {
    /// `place` is what follows `s3://`. Nothing is asked of the server yet.
    pub fn new(place: &str) -> Result<Bucket> {
        let url = PathBuf::from(format!("s3://{}", place.trim_end_matches('/')));
        let (name, prefix) = place.split_once('/').unwrap_or((place, ""));
        let Some(prefix) = Path::parse(prefix).ok().filter(|_| !name.is_empty()) else {
            return Err(Error::NotAStore { path: url, what: "not a bucket's address" });
        };
        let retry = RetryConfig {
            max_retries: 5,
            retry_timeout: Duration::from_secs(20),
            ..Default::default()
        };
        let mut builder = AmazonS3Builder::from_env().with_bucket_name(name).with_retry(retry);
        if let Ok(endpoint) = std::env::var("AWS_ENDPOINT_URL_S3") {
            builder = builder.with_endpoint(endpoint);
        }
        let is_plain = builder
            .get_config_value(&AmazonS3ConfigKey::Endpoint)
            .is_some_and(|url| url.starts_with("http://"));
        let signs = builder
            .get_config_value(&AmazonS3ConfigKey::SkipSignature)
            .is_none_or(|it| it == "false");
        let client = builder
            .with_allow_http(is_plain)
            .build()
            .map_err(|cause| Error::io("open", &url)(io::Error::other(cause)))?;
        Ok(Bucket {
            url,
            prefix,
            client: Arc::new(client),
            signs,
            lacks_bulk_delete: Arc::default(),
            spelling: Arc::default(),
        })
    }

    /// Makes a request and waits for it. It runs on threads of its own, so any thread may wait.
    fn ask<T: Send + 'static, F>(
        &self,
        action: &'static str,
        key: &str,
        request: impl FnOnce(Arc<AmazonS3>, Path) -> F,
    ) -> Result<T>
    where
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        let failed = Error::io(action, &self.path(key));
        let runtime = match &*RUNTIME {
            Ok(runtime) => runtime,
            Err(cause) => return Err(failed(io::Error::other(cause.to_string()))),
        };
        let path = Path::from_iter(self.prefix.parts().chain(key.split('/').map(Into::into)));
        let (request, (done, answer)) = (request(self.client.clone(), path), mpsc::sync_channel(1));
        runtime.spawn(async move { done.send(request.await).is_ok() });
        let explain = |cause: object_store::Error| {
            let kind = match cause {
                object_store::Error::NotFound { .. } => io::ErrorKind::NotFound,
                object_store::Error::AlreadyExists { .. }
                | object_store::Error::Precondition { .. } => io::ErrorKind::AlreadyExists,
                _ if is_cut_off(&cause) => io::ErrorKind::ConnectionReset,
                _ => io::ErrorKind::Other,
            };
            // A server's refusal may quote the request's signature.
            let text = cause.to_string();
            let end = ["</Message>", "<AWSAccessKeyId>", "<StringToSign>"]
                .iter()
                .filter_map(|mark| text.find(mark))
                .min();
            io::Error::new(kind, &text[..end.unwrap_or(text.len())])
        };
        answer
            .recv()
            .map_err(io::Error::other)
            .and_then(|answer| answer.map_err(explain))
            .map_err(failed)
    }

    /// The new version, or None if the condition did not hold.
    fn put_if(&self, key: &str, bytes: Bytes, mode: PutMode) -> Result<Option<UpdateVersion>> {
        let attempt = || {
            let (bytes, mode) = (bytes.clone(), mode.clone());
            self.ask("write", key, |client, path| async move {
                client.put_opts(&path, bytes.into(), mode.into()).await
            })
        };
        let mut attempts = 1;
        loop {
            match attempt() {
                Err(Error::Io { cause, .. }) if cause.kind() == io::ErrorKind::AlreadyExists => {
                    return Ok(None);
                }
                Err(Error::Io { cause, .. })
                    if cause.kind() == io::ErrorKind::ConnectionReset
                        && attempts < PUT_ATTEMPTS =>
                {
                    attempts += 1;
                }
                written => return Ok(Some(written?.into())),
            }
        }
    }
}

/// Whether the connection broke during a request.
fn is_cut_off(error: &object_store::Error) -> bool {
    let chain = std::iter::successors(std::error::Error::source(error), |error| error.source());
    let mut kinds = chain.filter_map(|error| error.downcast_ref().map(HttpError::kind));
    kinds.any(|kind| matches!(kind, HttpErrorKind::Interrupted | HttpErrorKind::Unknown))
}

/// A plain DELETE. `object_store` deletes only through the bulk request, which some servers lack.
async fn delete_one(client: Arc<AmazonS3>, path: Path) -> object_store::Result<()> {
    const TIMEOUT: Duration = Duration::from_secs(30);
    static HTTP: LazyLock<reqwest::Result<reqwest::Client>> =
        LazyLock::new(|| reqwest::Client::builder().timeout(TIMEOUT).build());
    let failed = |cause: String| object_store::Error::Generic { store: "S3", source: cause.into() };
    let url = client.signed_url(Method::DELETE, &path, 30 * TIMEOUT).await?;
    let request = HTTP.as_ref().map_err(|cause| failed(cause.to_string()))?.delete(url);
    // The URL holds a signature, so no message shows it.
    let answer = request.send().await.map_err(|cause| failed(cause.without_url().to_string()))?;
    match answer.status() {
        status if status.is_success() || status == StatusCode::NOT_FOUND => Ok(()),
        status => Err(failed(format!("the server answers {status}"))),
    }
}

impl Objects for Bucket {
    fn path(&self, key: &str) -> PathBuf {
        self.url.join(key)
    }

    /// S3 lists in the order of names, and a successor's name sorts after those that it replaces.
    fn list(&self, folder: &str) -> Result<Vec<Object>> {
        let found: Vec<_> = self.ask("list", folder, |client, path| async move {
            client.list(Some(&path)).try_collect().await
        })?;
        let object = |found: object_store::ObjectMeta| {
            let key = Path::from_iter(found.location.prefix_match(&self.prefix)?).into();
            Some(Object {
                key,
                size: found.size,
                modified_ns: found.last_modified.timestamp_nanos_opt()?,
            })
        };
        Ok(found.into_iter().filter_map(object).collect())
    }

    fn get(&self, key: &str) -> Result<Bytes> {
        self.ask("read", key, |client, path| async move { client.get(&path).await?.bytes().await })
    }

    fn get_ranges(&self, key: &str, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        /// Ranges nearer than this are fetched as one.
        const GAP: u64 = 32 << 10;
        let ranges = ranges.to_vec();
        self.ask("read", key, |client, path| async move {
            object_store::coalesce_ranges(&ranges, |range| client.get_range(&path, range), GAP)
                .await
        })
    }

    fn put(&self, key: &str, bytes: Bytes, how: Put) -> Result<()> {
        self.put_if(
            key,
            bytes,
            if matches!(how, Put::IfAbsent | Put::Secret) {
                PutMode::Create
            } else {
                PutMode::Overwrite
            },
        )
        .map(drop)
    }

    fn settle(&self, _key: &str) -> Result<()> {
        Ok(())
    }

    fn delete(&self, key: &str) -> Result<()> {
        if self.lacks_bulk_delete.load(Ordering::Relaxed) {
            return self.ask("delete", key, delete_one);
        }
        match self.ask("delete", key, |client, path| async move { client.delete(&path).await }) {
            Err(error) if self.signs => {
                self.ask("delete", key, delete_one).map_err(|_| error)?;
                self.lacks_bulk_delete.store(true, Ordering::Relaxed);
                Ok(())
            }
            Err(error) if error.is_not_found() => Ok(()),
            deleted => deleted,
        }
    }

    fn lock(&self, notice: Notice) -> Result<Box<dyn Lock>> {
        Ok(Box::new(self.lease(notice)?))
    }

    fn prepare(&self) -> Result<()> {
        Ok(())
    }

    fn tidy(&self) -> Result<()> {
        Ok(())
    }

    fn is_remote(&self) -> bool {
        true
    }
}
