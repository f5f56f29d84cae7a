//! An HTTP API that is asked with GET. Its address and headers may hold secrets, which no message shows.

use std::io::Read;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use gpublame_telemetry::text::clip;
use reqwest::blocking::Client;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use reqwest::{StatusCode, Url, redirect};

use crate::file::MAX_RECORD;
use gpublame_telemetry::text::with_causes;

const TIMEOUT: Duration = Duration::from_secs(120);
/// The most requests that are made at once.
const AT_ONCE: usize = 8;
/// The pauses before each new try, when a server says that it is busy or fails for a moment.
const PAUSES: [Duration; 3] =
    [Duration::from_millis(250), Duration::from_secs(1), Duration::from_secs(4)];

/// A server to import from.
#[derive(Debug)]
pub struct Server {
    base: Url,
    client: Client,
}

/// A request that gave no data.
pub(super) struct Refused {
    pub status: Option<StatusCode>,
    pub message: String,
}

impl Refused {
    pub fn has_status(&self, codes: &[u16]) -> bool {
        self.status.is_some_and(|status| codes.contains(&status.as_u16()))
    }
}

impl From<Refused> for String {
    fn from(refused: Refused) -> String {
        refused.message
    }
}

impl Server {
    /// `headers` are `Name: value`.
    pub fn new(url: &str, headers: &[String]) -> Result<Server, String> {
        let url = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
        let base = Url::parse(&url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let base = base.ok_or("the server's address is not a URL such as http://localhost:9090")?;
        let mut map = HeaderMap::new();
        for header in headers {
            let (name, value) = header.split_once([':', '=']).unwrap_or_default();
            let pair = HeaderName::try_from(name.trim())
                .ok()
                .zip(HeaderValue::try_from(value.trim()).ok());
            let (name, mut value) = pair.ok_or("a header is written as 'Name: value'")?;
            value.set_sensitive(true);
            map.append(name, value);
        }
        // A redirect would carry the user's headers to wherever it points.
        let client = Client::builder()
            .default_headers(map)
            .timeout(TIMEOUT)
            .redirect(redirect::Policy::none());
        Ok(Server { base, client: client.build().map_err(|error| with_causes(&error))? })
    }

    /// The address, without credentials or a query.
    pub fn name(&self) -> String {
        format!(
            "{}{}",
            self.base.origin().ascii_serialization(),
            self.base.path().trim_end_matches('/')
        )
    }

    pub(super) fn get(&self, path: &str, query: &[(&str, String)]) -> Result<Vec<u8>, Refused> {
        let busy = |refused: &Refused| refused.has_status(&[429, 500, 502, 503, 504]);
        let mut pauses = PAUSES.iter();
        loop {
            match (self.get_once(path, query), pauses.next()) {
                (Err(refused), Some(&pause)) if busy(&refused) => std::thread::sleep(pause),
                (answer, _) => return answer,
            }
        }
    }

    fn get_once(&self, path: &str, query: &[(&str, String)]) -> Result<Vec<u8>, Refused> {
        let mut url = self.base.clone();
        url.set_path(&format!("{}{path}", self.base.path().trim_end_matches('/')));
        let refused =
            |status, cause: String| Refused { status, message: format!("GET {path}: {cause}") };
        let request = self.client.get(url).query(query).header("Accept", "application/json");
        let response =
            request.send().map_err(|error| refused(None, with_causes(&error.without_url())))?;
        let (status, mut body) = (response.status(), Vec::new());
        let read = response.take(MAX_RECORD as u64 + 1).read_to_end(&mut body);
        read.map_err(|error| refused(None, error.to_string()))?;
        if body.len() > MAX_RECORD {
            return Err(refused(
                Some(StatusCode::PAYLOAD_TOO_LARGE),
                "the answer is too large".into(),
            ));
        }
        let hint = match status.as_u16() {
            200 => return Ok(body),
            300..=399 => "; give the address that it redirects to",
            401 | 403 => "; pass a token or a tenant with --header",
            _ => "",
        };
        Err(refused(
            Some(status),
            format!("{status}: {}{hint}", clip(String::from_utf8_lossy(&body).trim(), 300)),
        ))
    }
}

/// Makes several requests side by side, and gives their answers in the same order.
pub(super) fn side_by_side<T: Sync>(
    items: &[T],
    get: impl Fn(&T) -> Result<Vec<u8>, Refused> + Sync,
) -> Vec<Result<Vec<u8>, Refused>> {
    let answers = Vec::from_iter(items.iter().map(|_| OnceLock::new()));
    let next = AtomicUsize::new(0);
    let work = || {
        let indexes = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        for (item, answer) in indexes.map_while(|at| items.get(at).zip(answers.get(at))) {
            answer.get_or_init(|| get(item));
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..AT_ONCE.min(items.len()) {
            scope.spawn(work);
        }
    });
    answers.into_iter().filter_map(OnceLock::into_inner).collect()
}

/// Reads an answer as JSON.
pub(super) fn parse<T: serde::de::DeserializeOwned>(body: &[u8]) -> Result<T, String> {
    serde_json::from_slice(body).map_err(|error| {
        format!("the answer is not this API's: {}", crate::json::unreadable(&error))
    })
}
