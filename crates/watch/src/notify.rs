//! Sends alerts to an Alertmanager or a webhook. Their URLs may hold secrets, so no message shows them.

use std::collections::VecDeque;
use std::time::Duration;

use gpublame_telemetry::time::{MINUTE, SECOND, Time};
use reqwest::blocking::Client;
use reqwest::{Url, redirect};
use serde_json::{Value, json};

use crate::Firing;

const TIMEOUT: Duration = Duration::from_secs(10);
/// The most alert events that wait for an unreachable receiver. Past it the oldest is dropped.
pub const MAX_WAITING: usize = 1000;
/// The most alerts in one message to a webhook.
const A_MESSAGE: usize = 20;
const RETRY_NS: i64 = 5 * SECOND;
/// Firing alerts are resent to Alertmanager every `REPEAT_NS`, and expire there after `LAPSE_NS`.
const REPEAT_NS: i64 = MINUTE;
const LAPSE_NS: i64 = 5 * MINUTE;

/// An address that JSON is posted to.
#[derive(Debug)]
pub struct Hook {
    url: Url,
    client: Client,
}

impl Hook {
    /// Checks the address.
    pub fn new(url: &str) -> Result<Hook, String> {
        let url = Url::parse(url)
            .ok()
            .filter(|url| ["http", "https"].contains(&url.scheme()))
            .ok_or("it is not a URL such as http://localhost:9093")?;
        Ok(Hook {
            url,
            client: Client::builder()
                .timeout(TIMEOUT)
                .redirect(redirect::Policy::none())
                .build()
                .map_err(|error| error.to_string())?,
        })
    }

    /// Posts once.
    pub fn post(&self, body: &Value) -> Result<(), String> {
        let sent = self
            .client
            .post(self.url.clone())
            .json(body)
            .send()
            .map_err(|error| gpublame_telemetry::text::with_causes(&error.without_url()));
        let answered = sent.and_then(|answer| {
            if answer.status().is_success() { Ok(()) } else { Err(answer.status().to_string()) }
        });
        answered.map_err(|cause| {
            format!("cannot tell {}: {cause}", self.url.origin().ascii_serialization())
        })
    }
}

/// Escapes text for a chat program, so that it can neither link nor mention anybody.
pub fn chat_text(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

impl Firing {
    /// One line for people.
    pub fn line(&self) -> String {
        let subject = &self.finding.subject;
        let known = [("model", &subject.model), ("pod", &subject.pod), ("node", &subject.node)];
        let known: Vec<String> = known
            .iter()
            .filter_map(|(what, name)| Some(format!("{what} {}", name.as_ref()?)))
            .collect();
        let known =
            if known.is_empty() { String::new() } else { format!(" ({})", known.join(", ")) };
        match self.end {
            None => format!(
                "{} {}{known}: {} See `{}`",
                self.severity.name(),
                self.name.name(),
                self.finding.summary,
                self.command
            ),
            Some(end) => format!(
                "resolved {}{known} at {end:.0}. It was: {}",
                self.name.name(),
                self.finding.summary
            ),
        }
    }

    /// The alert in Alertmanager's JSON. `lapse` is the expiry time of an alert that still fires.
    fn json(&self, lapse: Option<Time>) -> Value {
        let mut labels = json!({"alertname": self.name.name(), "severity": self.severity, "action": self.action});
        json!(self.finding.subject)
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(_, value)| !value.is_null())
            .for_each(|(key, value)| labels[key] = value.clone());
        json!({
            "status": if self.end.is_some() { "resolved" } else { "firing" },
            "labels": labels,
            "annotations": {"summary": self.finding.summary, "command": self.command},
            "startsAt": self.start.min(lapse.unwrap_or(self.start)),
            "endsAt": self.end.or(lapse),
        })
    }
}

/// One receiver of alerts, with the events that have not been delivered to it yet.
#[derive(Debug)]
pub struct Outbox {
    hook: Hook,
    is_alertmanager: bool,
    waiting: VecDeque<Firing>,
    retry_at: i64,
    repeat_at: i64,
}

impl Outbox {
    /// An outbox for a URL that takes messages in the form of Alertmanager's webhooks.
    pub fn webhook(url: &str) -> Result<Outbox, String> {
        Ok(Outbox {
            hook: Hook::new(url)?,
            is_alertmanager: false,
            waiting: VecDeque::new(),
            retry_at: 0,
            repeat_at: 0,
        })
    }

    /// An outbox for an Alertmanager's base URL.
    pub fn alertmanager(url: &str) -> Result<Outbox, String> {
        const API: &str = "/api/v2/alerts";
        let mut outbox = Outbox { is_alertmanager: true, ..Outbox::webhook(url)? };
        let path =
            format!("{}{API}", outbox.hook.url.path().trim_end_matches('/').trim_end_matches(API));
        outbox.hook.url.set_path(&path);
        Ok(outbox)
    }

    /// Queues events, and gives the number of older ones that were dropped to make room.
    pub fn add(&mut self, events: impl IntoIterator<Item = Firing>) -> usize {
        self.waiting.extend(events);
        self.waiting.drain(..self.waiting.len().saturating_sub(MAX_WAITING)).count()
    }

    /// Sends what is due. What fails is kept for the next call.
    pub fn deliver(
        &mut self,
        clock: i64,
        firing: impl FnOnce() -> Vec<Firing>,
    ) -> Result<(), String> {
        if clock < self.retry_at {
            return Ok(());
        }
        let sent = if self.is_alertmanager {
            self.tell_alertmanager(clock, firing)
        } else {
            self.tell_webhook()
        };
        sent.inspect_err(|_| self.retry_at = clock + RETRY_NS)
    }

    fn tell_alertmanager(
        &mut self,
        clock: i64,
        firing: impl FnOnce() -> Vec<Firing>,
    ) -> Result<(), String> {
        let repeated = if clock >= self.repeat_at { firing() } else { vec![] };
        let alerts: Vec<Value> = self
            .waiting
            .iter()
            .chain(&repeated)
            .map(|firing| firing.json(Some(Time(clock + LAPSE_NS))))
            .collect();
        if !alerts.is_empty() {
            self.hook.post(&alerts.into())?;
        }
        if clock >= self.repeat_at {
            self.repeat_at = clock + REPEAT_NS;
        }
        self.waiting.clear();
        Ok(())
    }

    fn tell_webhook(&mut self) -> Result<(), String> {
        while let Some(first) = self.waiting.front() {
            let alike: Vec<&Firing> = self
                .waiting
                .iter()
                .take(A_MESSAGE)
                .take_while(|other| other.end.is_some() == first.end.is_some())
                .collect();
            let alerts: Vec<Value> = alike.iter().map(|firing| firing.json(None)).collect();
            let text =
                chat_text(&alike.iter().map(|firing| firing.line()).collect::<Vec<_>>().join("\n"));
            self.hook.post(&json!({"version": "4", "receiver": "gpublame", "status": alerts[0]["status"], "text": text, "alerts": alerts}))?;
            self.waiting.drain(..alerts.len());
        }
        Ok(())
    }
}
