//! An HTTP API that is asked with GET. Its address and headers may hold secrets, which no message shows.

use std::io::Read;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use gpublame_telemetry::retry::retry_after;
use gpublame_telemetry::text::{clip, with_causes};
use reqwest::blocking::Client;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use reqwest::{StatusCode, Url, redirect};

use crate::file::{MAX_RECORD, read_text};

const TIMEOUT: Duration = Duration::from_secs(120);
/// The most requests that are made at once.
const AT_ONCE: usize = 8;
/// The pauses before each new try, when a server says that it is busy or fails for a moment.
const PAUSES: [Duration; 3] =
    [Duration::from_millis(250), Duration::from_secs(1), Duration::from_secs(4)];
/// The most time that one request waits for a server that names its own pauses.
const LONGEST_WAIT: Duration = Duration::from_secs(15 * 60);

/// A server to import from.
#[derive(Debug)]
pub struct Server {
    base: Url,
    client: Client,
    headers: Vec<String>,
    notice: fn(String),
}

/// A request that gave no data.
pub(super) struct Refused {
    pub status: Option<StatusCode>,
    pub message: String,
    /// The pause that the server asked for.
    retry_after: Option<Duration>,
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

/// The headers that some flags give. Each is `Name: value`, or `@FILE` with one a line.
pub fn header_lines(flags: &[String]) -> Result<Vec<String>, String> {
    let mut lines = Vec::new();
    for flag in flags {
        let text = match flag.strip_prefix('@') {
            Some(path) => read_text(Path::new(path))
                .map_err(|cause| format!("cannot read {path}: {cause}"))?,
            None => flag.clone(),
        };
        lines.extend(text.lines().filter(|line| !line.trim().is_empty()).map(String::from));
    }
    Ok(lines)
}

fn header_map(flags: &[String]) -> Result<HeaderMap, String> {
    let mut map = HeaderMap::new();
    for header in header_lines(flags)? {
        let (name, value) = header.split_once([':', '=']).unwrap_or_default();
        let pair =
            HeaderName::try_from(name.trim()).ok().zip(HeaderValue::try_from(value.trim()).ok());
        let (name, mut value) = pair.ok_or("a header is written as 'Name: value'")?;
        value.set_sensitive(true);
        map.append(name, value);
    }
    Ok(map)
}

impl Server {
    /// `headers` are as for [`header_lines`]. A file of them is read for each request, since tokens
    /// expire. `notice` is told of the pauses that the server asks for.
    pub fn new(url: &str, headers: &[String], notice: fn(String)) -> Result<Server, String> {
        let url = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
        let base = Url::parse(&url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let base = base.ok_or("the server's address is not a URL such as http://localhost:9090")?;
        header_map(headers)?;
        // A redirect would carry the user's headers to wherever it points.
        let client = Client::builder().timeout(TIMEOUT).redirect(redirect::Policy::none());
        let client = client.build().map_err(|error| with_causes(&error))?;
        Ok(Server { base, client, headers: headers.into(), notice })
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
        let mut pauses = PAUSES.iter();
        let mut waited = Duration::ZERO;
        loop {
            let refused = match self.get_once(path, query) {
                Err(refused) if refused.has_status(&[429, 500, 502, 503, 504]) => refused,
                answer => return answer,
            };
            let asked = refused.retry_after.filter(|pause| !pause.is_zero());
            let Some(pause) = asked.or_else(|| pauses.next().copied()) else { return Err(refused) };
            waited = waited.saturating_add(pause);
            if waited > LONGEST_WAIT {
                let message =
                    format!("{}; it asks for a longer wait than 15 minutes", refused.message);
                return Err(Refused { message, ..refused });
            }
            if asked.is_some() {
                (self.notice)(format!(
                    "{} is busy, and asks for a wait of {} s.",
                    self.name(),
                    pause.as_secs()
                ));
            }
            std::thread::sleep(pause);
        }
    }

    fn get_once(&self, path: &str, query: &[(&str, String)]) -> Result<Vec<u8>, Refused> {
        let mut url = self.base.clone();
        url.set_path(&format!("{}{path}", self.base.path().trim_end_matches('/')));
        let refused = |status, cause: String| Refused {
            status,
            message: format!("GET {path}: {cause}"),
            retry_after: None,
        };
        let headers = header_map(&self.headers).map_err(|cause| refused(None, cause))?;
        let request =
            self.client.get(url).query(query).header("Accept", "application/json").headers(headers);
        let response =
            request.send().map_err(|error| refused(None, with_causes(&error.without_url())))?;
        let status = response.status();
        let retry_after = retry_after(response.headers(), jiff::Timestamp::now());
        let mut body = Vec::new();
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
        let cause = format!("{status}: {}{hint}", clip(String::from_utf8_lossy(&body).trim(), 300));
        Err(Refused { retry_after, ..refused(Some(status), cause) })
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
