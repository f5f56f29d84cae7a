//! Makes the next message for a receiver from the events that wait for it.
//!
//! A program closes a whole group when it hears that the group is resolved, so each alert is a group of
//! its own. A flood is one group, which fires until its last alert has resolved. Critical alerts are
//! never summed up.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_telemetry::text::{count, counted};
use gpublame_telemetry::time::Time;
use serde_json::Value;

use super::format::{Format, MAX_TEXT_BYTES};
use super::layout;
use super::queue::{Queue, Rank};
use crate::{Alert, Firing, Severity};

/// The most alerts that a chat gets one by one in a message. More of one kind are a flood.
const A_MESSAGE: usize = 20;
/// The alerts of a flood that its text names.
const EXAMPLES: usize = 3;
/// The most alerts in one request to a program, which keeps it under a megabyte.
pub const A_REQUEST: usize = 500;

pub struct Message {
    pub ranks: Vec<Rank>,
    pub body: Value,
}

/// The fingerprints of the alerts that a program has been told of in a flood, and that still fire.
#[derive(Debug, Default)]
pub struct Floods(BTreeMap<(Alert, Severity), BTreeSet<String>>);

impl Floods {
    fn members(&self, like: &Firing) -> Option<&BTreeSet<String>> {
        self.0.get(&(like.alert, like.severity))
    }

    fn holds(&self, event: &Firing) -> bool {
        self.members(event).is_some_and(|all| all.contains(&layout::fingerprint(event)))
    }

    /// Notes an event that has been dealt with, and whether it was told as part of a flood.
    pub fn note(&mut self, event: &Firing, is_of_flood: bool) {
        let members = self.0.entry((event.alert, event.severity)).or_default();
        if event.end.is_some() {
            members.remove(&layout::fingerprint(event));
        } else if is_of_flood {
            members.insert(layout::fingerprint(event));
        }
    }
}

/// A request to Alertmanager's API, which groups alerts itself.
pub fn for_api<'a>(events: impl Iterator<Item = (Rank, &'a Firing)>, lapse: Time) -> Message {
    let (ranks, alerts): (_, Vec<Value>) =
        events.map(|(rank, event)| (rank, layout::for_api(event, lapse))).unzip();
    Message { ranks, body: alerts.into() }
}

/// The first events, each with its own lines. A chat gets as many as it has room for, and `most` at most.
pub fn one_by_one(queue: &Queue, most: usize, format: Format, link: &str) -> Message {
    let most = most.min(if format == Format::Alertmanager { 1 } else { A_MESSAGE });
    let mut ranks = Vec::new();
    let mut events: Vec<&Firing> = Vec::new();
    let mut lines = Vec::new();
    for (rank, event) in queue.iter().take(most) {
        let own = event.lines();
        let bytes: usize = lines.iter().chain(&own).map(|line: &String| line.len() + 1).sum();
        let differs = |first: &&Firing| {
            (first.severity, first.end.is_some()) != (event.severity, event.end.is_some())
        };
        if events.first().is_some_and(|first| differs(first) || bytes > MAX_TEXT_BYTES) {
            break;
        }
        ranks.push(rank);
        events.push(event);
        lines.extend(own);
    }
    let pages = Vec::from_iter(events.iter().filter_map(|event| event.link()));
    Message { ranks, body: format.body(&lines, &pages, layout::for_webhook(&events, link)) }
}

/// One message for the flood that the first event is part of, if it is part of one.
pub fn flood(queue: &Queue, floods: &Floods, format: Format, link: &str) -> Option<Message> {
    let (_, first) = queue.iter().next().filter(|(_, it)| it.severity < Severity::Critical)?;
    let is_for_program = format == Format::Alertmanager;
    let most = if is_for_program { A_REQUEST } else { usize::MAX };
    let ends_a_group = is_for_program && first.end.is_some();
    if ends_a_group && !floods.holds(first) {
        return None;
    }
    let alike = queue.alike().filter(|(_, event)| !ends_a_group || floods.holds(event));
    let (ranks, events): (Vec<Rank>, Vec<&Firing>) = alike.take(most).unzip();
    if !ends_a_group && events.len() <= A_MESSAGE {
        return None;
    }

    let kind = format!("{} {} alert", first.severity.name(), first.alert.name());
    let state = if first.end.is_some() { "resolved" } else { "firing" };
    let mut lines = vec![format!("{state}: {}", counted(events.len(), &kind))];
    lines.extend(events.iter().take(EXAMPLES).map(|event| event.line()));
    if events.len() > EXAMPLES {
        lines.push(format!("and {} more.", count(events.len() - EXAMPLES)));
    }
    let listed = if is_for_program { events.len() } else { EXAMPLES };
    let goes_on =
        first.end.is_none() || floods.members(first).is_some_and(|all| all.len() > events.len());
    let fields = layout::for_flood(&events[..listed], events.len() - listed, goes_on, link);
    Some(Message { ranks, body: format.body(&lines, &[], fields) })
}
