//! The events that wait for one receiver, and which of them go into its next message.
//!
//! The most severe go first, and are dropped last. Those of one severity keep their order, so an alert
//! never resolves before it has fired.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::{Firing, Severity};

/// The most events that wait. It is room for every alert of every GPU that is watched.
const MAX_WAITING: usize = 50_000;

/// An event's severity, and its number in the order of arrival.
pub type Rank = (Reverse<Severity>, usize);

#[derive(Debug, Default)]
pub struct Queue {
    waiting: BTreeMap<Rank, Firing>,
    received: usize,
}

impl Queue {
    /// Gives the number of events that were dropped to make room: the oldest of the least severe.
    pub fn add(&mut self, events: impl IntoIterator<Item = Firing>) -> usize {
        for event in events {
            self.waiting.insert((Reverse(event.severity), self.received), event);
            self.received += 1;
        }
        let surplus = self.waiting.len().saturating_sub(MAX_WAITING);
        for _ in 0..surplus {
            let least = self.waiting.last_key_value().map(|((severity, _), _)| *severity);
            let oldest = least.and_then(|least| self.waiting.range((least, 0)..).next());
            if let Some((&rank, _)) = oldest {
                self.waiting.remove(&rank);
            }
        }
        surplus
    }

    pub fn take(&mut self, ranks: &[Rank]) -> Vec<Firing> {
        ranks.iter().filter_map(|rank| self.waiting.remove(rank)).collect()
    }

    /// The events in the order in which they are to be sent.
    pub fn iter(&self) -> impl Iterator<Item = (Rank, &Firing)> {
        self.waiting.iter().map(|(rank, event)| (*rank, event))
    }

    /// The first event, and the later ones of its alert and severity until one of those goes the other way.
    pub fn alike(&self) -> impl Iterator<Item = (Rank, &Firing)> {
        let first = self.waiting.values().next();
        self.iter()
            .take_while(move |(_, it)| first.is_some_and(|first| it.severity == first.severity))
            .filter(move |(_, it)| first.is_some_and(|first| it.alert == first.alert))
            .take_while(move |(_, it)| {
                first.is_some_and(|first| it.end.is_some() == first.end.is_some())
            })
    }

    /// How many events have been added, and the numbers of those that still wait.
    pub fn progress(&self) -> Progress {
        Progress { received: self.received, waiting: self.waiting.keys().map(|it| it.1).collect() }
    }
}

/// How far an outbox has come with the events that it was given, which are numbered from 0.
#[derive(Debug, Default)]
pub struct Progress {
    received: usize,
    waiting: BTreeSet<usize>,
}

impl Progress {
    /// Whether an event has been delivered, dropped or refused.
    pub fn is_done_with(&self, number: usize) -> bool {
        number < self.received && !self.waiting.contains(&number)
    }
}

#[cfg(test)]
mod tests {
    use gpublame_telemetry::time::Time;

    use super::*;
    use crate::{Alert, Finding};

    fn event(severity: Severity) -> Firing {
        Firing {
            page: None,
            alert: Alert::Xid,
            severity,
            start: Time(0),
            fired: Time(0),
            end: None,
            action: "",
            finding: Finding::default(),
            command: String::new(),
            diagnosis: None,
        }
    }

    #[test]
    fn the_critical_go_first_and_the_oldest_of_the_least_severe_make_room() {
        let mut queue = Queue::default();
        queue.add([Severity::Critical, Severity::Info].map(event));
        let warnings = std::iter::repeat_n(Severity::Warning, MAX_WAITING);
        assert_eq!(queue.add(warnings.chain([Severity::Critical]).map(event)), 3);
        let numbers = Vec::from_iter(queue.iter().take(3).map(|((_, number), _)| number));
        assert_eq!(numbers, [0, MAX_WAITING + 2, 4]);
    }
}
