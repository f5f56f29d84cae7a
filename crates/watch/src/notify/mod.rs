//! Sends alerts to an Alertmanager or a webhook. Their URLs may hold secrets, so no message shows them.

mod format;
mod hook;
mod layout;

use std::collections::VecDeque;

use gpublame_telemetry::time::{MINUTE, SECOND, Time};
use serde_json::Value;

pub use format::{Format, chat_text};
pub use hook::Hook;

use crate::Firing;
use hook::Failure;

/// The most alert events that wait for an unreachable receiver. Past it the oldest is dropped.
pub const MAX_WAITING: usize = 1000;
/// The most alerts in one message to a chat.
const A_MESSAGE: usize = 20;
const RETRY_NS: i64 = 5 * SECOND;
/// Firing alerts are resent to Alertmanager every `REPEAT_NS`, and expire there after `LAPSE_NS`.
const REPEAT_NS: i64 = MINUTE;
const LAPSE_NS: i64 = 5 * MINUTE;

/// One receiver of alerts, with the events that have not been delivered to it yet.
#[derive(Debug)]
pub struct Outbox {
    hook: Hook,
    is_alertmanager: bool,
    link: String,
    waiting: VecDeque<Firing>,
    /// So many of the first that wait were refused together, and are tried one by one.
    suspects: usize,
    refusals: Vec<String>,
    retry_at: i64,
    repeat_at: i64,
}

impl Outbox {
    /// An outbox for a URL that takes messages in the [`Format`] that it suggests.
    pub fn webhook(url: &str) -> Result<Outbox, String> {
        Ok(Outbox {
            hook: Hook::new(url)?,
            is_alertmanager: false,
            link: String::new(),
            waiting: VecDeque::new(),
            suspects: 0,
            refusals: Vec::new(),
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

    /// The same outbox with this format, if one is given.
    pub fn with_format(self, format: Option<Format>) -> Outbox {
        Outbox { hook: self.hook.with_format(format), ..self }
    }

    /// The same outbox, whose messages give this URL as their sender's.
    pub fn with_link(self, link: &str) -> Outbox {
        Outbox { link: link.into(), ..self }
    }

    /// How many events have not been delivered, dropped or refused yet.
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// A sentence for each event that has been refused for good since the last call.
    pub fn take_refusals(&mut self) -> Vec<String> {
        std::mem::take(&mut self.refusals)
    }

    /// Queues events, and gives the number of older ones that were dropped to make room.
    pub fn add(&mut self, events: impl IntoIterator<Item = Firing>) -> usize {
        self.waiting.extend(events);
        self.waiting.drain(..self.waiting.len().saturating_sub(MAX_WAITING)).count()
    }

    /// Sends what is due. What may succeed later is kept for the next call, and what is refused for good is not.
    pub fn deliver(
        &mut self,
        clock: i64,
        firing: impl FnOnce() -> Vec<Firing>,
    ) -> Result<(), String> {
        if clock < self.retry_at {
            return Ok(());
        }
        let sent = self.send_waiting(clock).and_then(|()| self.repeat(clock, firing));
        sent.inspect_err(|_| self.retry_at = clock + RETRY_NS)
    }

    fn send_waiting(&mut self, clock: i64) -> Result<(), String> {
        while !self.waiting.is_empty() {
            let events = self.next_message();
            let (sent, count) = (self.send(&events, clock), events.len());
            match sent {
                Ok(()) => {}
                Err(Failure { cause, is_final: false }) => return Err(cause),
                Err(_) if count > 1 => {
                    self.suspects = count;
                    continue;
                }
                Err(Failure { cause, .. }) => {
                    let what = self.waiting[0].name.name();
                    self.refusals.truncate(MAX_WAITING - 1);
                    self.refusals
                        .push(format!("{cause}; the message on {what} is not sent again."));
                }
            }
            self.waiting.drain(..count);
            self.suspects = self.suspects.saturating_sub(count);
        }
        Ok(())
    }

    /// A program closes a whole group when it hears that it is resolved, so each alert is a group of
    /// its own. A chat gets as many together as it has room for.
    fn next_message(&self) -> Vec<&Firing> {
        let most = match self.hook.format {
            _ if self.suspects > 0 => 1,
            _ if self.is_alertmanager => return self.waiting.iter().collect(),
            Format::Alertmanager => 1,
            _ => A_MESSAGE,
        };
        let (first, mut bytes) = (&self.waiting[0], 0);
        let fitting = self.waiting.iter().take(most).take_while(|other| {
            bytes += other.lines().iter().map(|line| line.len() + 1).sum::<usize>();
            other.end.is_some() == first.end.is_some() && bytes <= format::MAX_TEXT_BYTES
        });
        self.waiting.iter().take(fitting.count().max(1)).collect()
    }

    fn send(&self, events: &[&Firing], clock: i64) -> Result<(), Failure> {
        let body = if self.is_alertmanager {
            Value::from_iter(events.iter().map(|it| layout::for_api(it, Time(clock + LAPSE_NS))))
        } else {
            let lines = Vec::from_iter(events.iter().flat_map(|event| event.lines()));
            self.hook.format.body(&lines, layout::for_webhook(events, &self.link))
        };
        self.hook.send(&body)
    }

    fn repeat(&mut self, clock: i64, firing: impl FnOnce() -> Vec<Firing>) -> Result<(), String> {
        if !self.is_alertmanager || clock < self.repeat_at {
            return Ok(());
        }
        let firing = firing();
        let sent =
            if firing.is_empty() { Ok(()) } else { self.send(&Vec::from_iter(&firing), clock) };
        if sent.as_ref().err().is_none_or(|failure| failure.is_final) {
            self.repeat_at = clock + REPEAT_NS;
        }
        sent.map_err(|failure| failure.cause)
    }
}
