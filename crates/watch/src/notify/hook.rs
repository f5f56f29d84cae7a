//! An address that JSON is posted to. It may hold a secret, so no message shows more than its origin.

use std::collections::BTreeMap;
use std::io::Read;
use std::net::SocketAddr;
use std::time::Duration;

use gpublame_telemetry::retry::retry_after;
use gpublame_telemetry::text::{clip, with_causes};
use gpublame_telemetry::time::Time;
use reqwest::blocking::{Client, ClientBuilder, Response};
use reqwest::{StatusCode, Url, redirect};
use serde_json::Value;

use super::Format;

const TIMEOUT: Duration = Duration::from_secs(10);
/// The most addresses of one name that are posted to.
const MAX_MEMBERS: usize = 16;
/// So many bytes of a refusal are read, and so many are shown.
const READ_BYTES: u64 = 16 << 10;
const SHOWN_BYTES: usize = 400;
/// A shorter piece of the address is no secret.
const SECRET_BYTES: usize = 6;

/// An address that JSON is posted to.
#[derive(Debug)]
pub struct Hook {
    pub(super) url: Url,
    pub(super) format: Format,
    client: Client,
    /// A client for each address that the host's name had when it was last looked up.
    members: BTreeMap<SocketAddr, Client>,
}

/// Why a message was not delivered.
pub(super) struct Failure {
    pub cause: String,
    /// Whether the same message would be refused again.
    pub is_final: bool,
    /// The pause that the receiver asked for.
    pub retry_after: Option<Duration>,
}

fn client() -> ClientBuilder {
    Client::builder().timeout(TIMEOUT).redirect(redirect::Policy::none())
}

impl Hook {
    /// Checks the address, and takes the format that it suggests.
    pub fn new(url: &str) -> Result<Hook, String> {
        let url = Url::parse(url)
            .ok()
            .filter(|url| ["http", "https"].contains(&url.scheme()))
            .ok_or("it is not a URL such as http://localhost:9093")?;
        Ok(Hook {
            format: Format::of(&url),
            url,
            client: client().build().map_err(|error| error.to_string())?,
            members: BTreeMap::new(),
        })
    }

    /// The same address with this format, if one is given.
    pub fn with_format(self, format: Option<Format>) -> Hook {
        Hook { format: format.unwrap_or(self.format), ..self }
    }

    /// Posts some lines once, in its format. A line may end in one of `links`.
    /// `fields` is an object for programs, and goes along where it may.
    pub fn tell(&self, lines: &[String], links: &[&str], fields: Value) -> Result<(), String> {
        self.send(&self.format.body(lines, links, fields)).map_err(|failure| failure.cause)
    }

    pub(super) fn send(&self, body: &Value) -> Result<(), Failure> {
        self.send_with(&self.client, body)
    }

    /// Posts to every address of the host's name, as a headless Service has one for each member of a
    /// cluster. One member that takes it is enough, since the others get the next repeat.
    pub(super) fn send_to_each_address(&mut self, body: &Value) -> Result<(), Failure> {
        let mut addresses = self.url.socket_addrs(|| None).unwrap_or_default();
        addresses.sort();
        addresses.truncate(MAX_MEMBERS);
        let Some(name) = self.url.domain().filter(|_| addresses.len() > 1) else {
            return self.send(body);
        };
        let mut known = std::mem::take(&mut self.members);
        for address in addresses {
            let own =
                known.remove(&address).or_else(|| client().resolve(name, address).build().ok());
            self.members.extend(own.map(|own| (address, own)));
        }
        let hook = &*self;
        let outcome = std::thread::scope(|scope| {
            let sends = hook.members.values().map(|own| scope.spawn(|| hook.send_with(own, body)));
            Vec::from_iter(sends).into_iter().flat_map(|send| send.join()).reduce(Result::or)
        });
        outcome.unwrap_or_else(|| self.send(body))
    }

    fn send_with(&self, client: &Client, body: &Value) -> Result<(), Failure> {
        let answer = client.post(self.url.clone()).json(body).send();
        let headers = answer.as_ref().ok().map(Response::headers);
        let retry_after = headers.and_then(|headers| retry_after(headers, Time::now().timestamp()));
        let (cause, is_final) = match answer {
            Ok(answer) if answer.status().is_success() => return Ok(()),
            Ok(answer) => {
                let status = answer.status();
                let may_pass = status.is_server_error()
                    || [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS]
                        .contains(&status);
                let text = Some(self.text_of(answer)).filter(|text| !text.is_empty());
                (text.map_or(status.to_string(), |text| format!("{status} ({text})")), !may_pass)
            }
            Err(error) => (with_causes(&error.without_url()), false),
        };
        let cause = format!("cannot tell {}: {cause}", self.url.origin().ascii_serialization());
        Err(Failure { cause, is_final, retry_after })
    }

    /// The start of an answer as one line. Servers often quote the address, whose pieces are left out.
    fn text_of(&self, answer: Response) -> String {
        let mut bytes = Vec::new();
        // What has come before an error is still worth showing.
        let _ = answer.take(READ_BYTES).read_to_end(&mut bytes);
        let mut text = Vec::from_iter(String::from_utf8_lossy(&bytes).split_whitespace()).join(" ");
        let decoded = Vec::from_iter(self.url.query_pairs().map(|(_, value)| value));
        let pieces = [Some(self.url.path()), self.url.query(), self.url.password()].into_iter();
        let pieces = pieces.flatten().flat_map(|part| part.split(['/', '&', '=']));
        for piece in pieces.chain(decoded.iter().map(|value| &**value)) {
            if piece.len() >= SECRET_BYTES {
                text = text.replace(piece, "…");
            }
        }
        clip(&text, SHOWN_BYTES).into()
    }
}
