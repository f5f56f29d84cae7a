//! Requests that wait for the receiver, in a bounded buffer.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use bytes::Bytes;
use gpublame_telemetry::retry::retry_after;
use gpublame_telemetry::text::{counted, with_causes};
use gpublame_telemetry::time::Time;
use reqwest::blocking::Client;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Certificate, Url, redirect};

/// The size of the buffer of compressed requests: about an hour of eight GPUs. Past it the oldest is dropped.
const MAX_BYTES: usize = 4 << 20;
/// The most sampling rounds in one request. Concatenated protobuf messages are one valid message.
const A_REQUEST: usize = 30;
const TIMEOUT: Duration = Duration::from_secs(10);
/// The pause after a failure doubles from the shortest to the longest.
const PAUSES: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(15));
/// A receiver that asks for a longer pause is tried again after this one.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// Where samples go.
#[derive(Default)]
pub struct Destination {
    /// An OTLP/HTTP receiver's base URL.
    pub endpoint: String,
    /// A bearer token.
    pub token: Option<String>,
    /// Certificates to trust beside the system's, as PEM.
    pub authorities: Option<Vec<u8>>,
}

impl Destination {
    fn url(&self) -> Result<Url, String> {
        const PATH: &str = "/v1/metrics";
        let endpoint = if self.endpoint.contains("://") {
            self.endpoint.clone()
        } else {
            format!("http://{}", self.endpoint)
        };
        let url =
            Url::parse(&endpoint).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let mut url = url.ok_or("--endpoint is not a URL such as http://localhost:4318")?;
        url.set_path(&format!("{}{PATH}", url.path().trim_end_matches('/').trim_end_matches(PATH)));
        Ok(url)
    }

    /// The address, without credentials.
    pub fn name(&self) -> String {
        self.url().map(|url| url.origin().ascii_serialization()).unwrap_or_default()
    }

    fn client(&self, url: &Url) -> Result<Client, String> {
        let mut headers = HeaderMap::from_iter([(
            CONTENT_TYPE,
            HeaderValue::from_static("application/x-protobuf"),
        )]);
        if let Some(token) = &self.token {
            let mut value = HeaderValue::try_from(format!("Bearer {token}"))
                .map_err(|_| "the token has characters that a header cannot hold")?;
            value.set_sensitive(true);
            headers.insert(AUTHORIZATION, value);
        }
        let mut client = Client::builder()
            .default_headers(headers)
            .timeout(TIMEOUT)
            .redirect(redirect::Policy::none())
            .no_proxy();
        if let Some(pem) = &self.authorities {
            let certificates = Certificate::from_pem_bundle(pem)
                .ok()
                .filter(|all| !all.is_empty())
                .ok_or("--tls-ca holds no PEM certificate")?;
            client = certificates
                .into_iter()
                .fold(client, |client, certificate| client.add_root_certificate(certificate));
        }
        client
            .tls_built_in_root_certs(url.scheme() == "https")
            .build()
            .map_err(|error| with_causes(&error))
    }
}

#[derive(Debug, Default)]
struct Queue {
    requests: VecDeque<Bytes>,
    bytes: usize,
    /// How many requests have left the buffer, and how many of those were dropped for lack of room.
    left: usize,
    dropped: usize,
}

impl Queue {
    fn pop(&mut self) {
        self.bytes -= self.requests.pop_front().map_or(0, |request| request.len());
        self.left += 1;
    }
}

#[derive(Debug, Default)]
pub struct Outbox {
    queue: Mutex<Queue>,
    changed: Condvar,
}

impl Outbox {
    pub fn start(destination: &Destination, warn: fn(String)) -> Result<Arc<Outbox>, String> {
        let (url, name, outbox) =
            (destination.url()?, destination.name(), Arc::new(Outbox::default()));
        let (client, shared) = (destination.client(&url)?, outbox.clone());
        thread::spawn(move || {
            shared.send_for_ever(&client, &url, |news| warn(format!("{name} {news}")))
        });
        Ok(outbox)
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn push(&self, request: &[u8]) {
        let Ok(packed) = zstd::bulk::compress(request, 1) else { return };
        let mut queue = self.queue();
        queue.bytes += packed.len();
        queue.requests.push_back(Bytes::copy_from_slice(&packed));
        while queue.bytes > MAX_BYTES {
            queue.pop();
            queue.dropped += 1;
        }
        self.changed.notify_all();
    }

    /// Waits for the buffer to empty, and gives the number of requests left if it does not in time.
    pub fn drain(&self, patience: Duration) -> usize {
        self.changed
            .wait_timeout_while(self.queue(), patience, |queue| !queue.requests.is_empty())
            .unwrap_or_else(PoisonError::into_inner)
            .0
            .requests
            .len()
    }

    fn send_for_ever(&self, client: &Client, url: &Url, warn: impl Fn(String)) {
        let (mut pause, mut trouble) = (PAUSES.0, None);
        loop {
            let queue = self
                .changed
                .wait_while(self.queue(), |queue| queue.requests.is_empty())
                .unwrap_or_else(PoisonError::into_inner);
            let some: Vec<Bytes> = queue.requests.iter().take(A_REQUEST).cloned().collect();
            let through = queue.left + some.len();
            drop(queue);
            let body = zstd::decode_all(&some.concat()[..]).unwrap_or_default();
            let answer = client.post(url.clone()).body(body).send();
            let asked = answer
                .as_ref()
                .ok()
                .and_then(|it| retry_after(it.headers(), Time::now().timestamp()));
            let answer = answer
                .map(|answer| answer.status())
                .map_err(|error| with_causes(&error.without_url()));
            // OTLP would not retry a refused token, but that can be mended at the other end.
            let (is_done, problem) = match answer {
                Ok(status) if status.is_success() => (true, None),
                Ok(status) if matches!(status.as_u16(), 400 | 413 | 415) => {
                    (true, Some(format!("refuses samples for good: {status}.")))
                }
                Ok(status) => {
                    (false, Some(format!("answers {status}; samples are kept and sent again.")))
                }
                Err(cause) => (
                    false,
                    Some(format!("cannot be reached; samples are kept and sent again: {cause}.")),
                ),
            };
            let mut queue = self.queue();
            while is_done && queue.left < through {
                queue.pop();
            }
            let dropped = if is_done { std::mem::take(&mut queue.dropped) } else { 0 };
            drop(queue);
            self.changed.notify_all();
            if std::mem::replace(&mut trouble, problem) != trouble {
                warn(trouble.clone().unwrap_or("takes samples again.".into()));
            }
            if dropped > 0 {
                warn(format!(
                    "was away for too long: the oldest {} did not fit the buffer.",
                    counted(dropped, "moment")
                ));
            }
            if !is_done {
                thread::sleep(asked.unwrap_or_default().clamp(pause, LONGEST_PAUSE));
            }
            pause = if is_done { PAUSES.0 } else { PAUSES.1.min(2 * pause) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_buffer_is_bounded_and_keeps_the_newest() {
        let (outbox, mut state) = (Outbox::default(), 1u64);
        let mut noise = || {
            Vec::from_iter((0..100_000).map(|_| {
                state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
                (state >> 56) as u8
            }))
        };
        (0..60).for_each(|_| outbox.push(&noise()));
        outbox.push(b"newest");
        let queue = outbox.queue();
        assert!(
            queue.bytes <= MAX_BYTES
                && queue.dropped > 0
                && queue.dropped + queue.requests.len() == 61
        );
        assert_eq!(
            zstd::decode_all(&queue.requests[queue.requests.len() - 1][..]).unwrap(),
            b"newest"
        );
    }
}
