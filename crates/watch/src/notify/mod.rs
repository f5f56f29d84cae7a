//! Sends alerts to an Alertmanager or a webhook. Their URLs may hold secrets, so no message shows them.

mod format;
mod hook;
mod layout;
mod message;
mod queue;

use gpublame_telemetry::time::{MINUTE, SECOND, Time};
use serde_json::Value;

pub use format::Format;
pub use hook::Hook;
pub use queue::Progress;

use crate::Firing;
use hook::Failure;
use message::{A_REQUEST, Floods, Message};
use queue::Queue;

const RETRY_NS: i64 = 5 * SECOND;
/// A receiver that asks for a longer pause is tried again after this one.
const LONGEST_PAUSE_NS: i64 = 2 * MINUTE;
/// Firing alerts are resent to Alertmanager every `REPEAT_NS`, and expire there after `LAPSE_NS`.
const REPEAT_NS: i64 = MINUTE;
const LAPSE_NS: i64 = 5 * MINUTE;

/// What one call of [`Outbox::deliver`] did.
#[derive(Debug)]
pub enum Delivery {
    /// Nothing was due.
    Idle,
    /// A message was dealt with, and more may wait.
    Sent,
    /// An event was refused for good, for this reason. More may wait.
    Refused(String),
    /// The receiver is away, for this reason. The events are kept.
    Postponed(String),
}

/// One receiver of alerts, with the events that have not been delivered to it yet.
#[derive(Debug)]
pub struct Outbox {
    hook: Hook,
    is_alertmanager: bool,
    link: String,
    queue: Queue,
    floods: Floods,
    /// The number of events that were refused together, and are tried one by one.
    suspects: usize,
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
            queue: Queue::default(),
            floods: Floods::default(),
            suspects: 0,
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

    /// Which of its events it is done with.
    pub fn progress(&self) -> Progress {
        self.queue.progress()
    }

    /// Queues events, and gives the number of lesser or older ones that were dropped to make room.
    pub fn add(&mut self, events: impl IntoIterator<Item = Firing>) -> usize {
        self.queue.add(events)
    }

    /// Sends one message at most, so that the caller can add a more urgent event before the next.
    pub fn deliver(&mut self, clock: i64, firing: impl FnOnce() -> Vec<Firing>) -> Delivery {
        if clock < self.retry_at {
            return Delivery::Idle;
        }
        let next = self.queue.iter().next().map(|(_, first)| first.alert);
        let outcome = match next {
            Some(alert) => self.send_next(clock, alert.name()),
            None => self.repeat(clock, firing),
        };
        outcome.unwrap_or_else(|Failure { cause, retry_after, .. }| {
            let asked_ns =
                retry_after.map_or(0, |pause| pause.as_nanos().try_into().unwrap_or(i64::MAX));
            self.retry_at = clock + asked_ns.clamp(RETRY_NS, LONGEST_PAUSE_NS);
            Delivery::Postponed(cause)
        })
    }

    fn send_next(&mut self, clock: i64, alert: &str) -> Result<Delivery, Failure> {
        let most = if self.suspects > 0 { 1 } else { A_REQUEST };
        let flood = (!self.is_alertmanager && self.suspects == 0)
            .then(|| message::flood(&self.queue, &self.floods, self.hook.format, &self.link))
            .flatten();
        let is_flood = flood.is_some();
        let Message { ranks, body } = flood.unwrap_or_else(|| match self.is_alertmanager {
            true => message::for_api(self.queue.iter().take(most), Time(clock + LAPSE_NS)),
            false => message::one_by_one(&self.queue, most, self.hook.format, &self.link),
        });
        let delivery = match self.send(&body) {
            Ok(()) => Delivery::Sent,
            Err(failure) if !failure.is_final => return Err(failure),
            Err(_) if ranks.len() > 1 => {
                self.suspects = ranks.len();
                return Ok(Delivery::Sent);
            }
            Err(Failure { cause, .. }) => {
                Delivery::Refused(format!("{cause}; the message on {alert} is not sent again."))
            }
        };
        for event in self.queue.take(&ranks) {
            self.floods.note(&event, is_flood);
        }
        self.suspects = self.suspects.saturating_sub(ranks.len());
        Ok(delivery)
    }

    fn send(&mut self, body: &Value) -> Result<(), Failure> {
        if self.is_alertmanager {
            self.hook.send_to_each_address(body)
        } else {
            self.hook.send(body)
        }
    }

    fn repeat(
        &mut self,
        clock: i64,
        firing: impl FnOnce() -> Vec<Firing>,
    ) -> Result<Delivery, Failure> {
        if !self.is_alertmanager || clock < self.repeat_at {
            return Ok(Delivery::Idle);
        }
        let mut firing = firing();
        firing.sort_by_key(|it| std::cmp::Reverse(it.severity));
        let sent = firing.chunks(A_REQUEST).try_for_each(|some| {
            self.send(&some.iter().map(|it| layout::for_api(it, Time(clock + LAPSE_NS))).collect())
        });
        if sent.as_ref().err().is_none_or(|failure| failure.is_final) {
            self.repeat_at = clock + REPEAT_NS;
        }
        sent.map(|()| Delivery::Idle)
    }
}
