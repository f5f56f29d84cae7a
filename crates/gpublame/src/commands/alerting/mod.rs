//! From the watch's alert events to the log and to each outbox, with a diagnosis and across restarts.
//!
//! The receiver only feeds the watch. The analysis, the outboxes and the disk are waited for elsewhere.

mod diagnoser;
mod memory;

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use gpublame_ingest::receiver::Observer;
use gpublame_telemetry::text::counted;
use gpublame_telemetry::time::Time;
use gpublame_watch::notify::{Delivery, Outbox, Progress};
use gpublame_watch::{Firing, Saved};

pub use diagnoser::Diagnoser;
#[cfg(feature = "analysis")]
pub use diagnoser::Request;
pub use memory::Memory;

use super::live::{Live, lock};
use crate::output::{note, warn};

const TICK: Duration = Duration::from_millis(500);

/// The way to an outbox's thread, and how far it has come.
struct Route {
    events: Sender<Vec<Firing>>,
    progress: Arc<Mutex<Progress>>,
}

pub struct Alerting {
    live: Arc<Live>,
    memory: Memory,
    diagnoser: Option<Diagnoser>,
    routes: Vec<Route>,
    /// New alerts that wait for their diagnosis, each with the time at which it goes alone.
    held: Vec<(Firing, Instant)>,
    /// The events that some outbox is not done with, by their numbers, and the next number.
    unsent: BTreeMap<usize, Firing>,
    next_number: usize,
    has_changed: bool,
}

impl Alerting {
    /// Takes up the alerts of the last run, and ticks the watch from now on.
    pub fn start(
        live: Arc<Live>,
        outboxes: Vec<Outbox>,
        memory: Memory,
        diagnoser: Option<Diagnoser>,
    ) -> Arc<Mutex<Alerting>> {
        let Saved { firing, unsent: left, .. } = memory.read();
        if !firing.is_empty() {
            note(format!(
                "Took up {} that fired before the restart.",
                counted(firing.len(), "alert")
            ));
        }
        live.watch().restore(firing, Time::now().0);
        let shared = Arc::new(Mutex::new(Alerting {
            live,
            memory,
            diagnoser,
            routes: Vec::new(),
            held: Vec::new(),
            unsent: BTreeMap::new(),
            next_number: 0,
            has_changed: false,
        }));
        let mut alerting = lock(&shared);
        alerting.routes =
            outboxes.into_iter().map(|outbox| route(shared.clone(), outbox)).collect();
        alerting.send(left);
        drop(alerting);
        let ticking = shared.clone();
        thread::spawn(move || {
            loop {
                thread::sleep(TICK);
                lock(&ticking).tick();
            }
        });
        shared
    }

    pub fn tick(&mut self) {
        let news = self.live.watch().tick(Time::now().0);
        let notice = self.live.watch().take_notice(Time::now().0);
        notice.into_iter().for_each(warn);
        self.has_changed |= !news.is_empty();
        let mut due = Vec::new();
        for firing in news {
            if firing.end.is_some() {
                note(firing.line())
            } else {
                warn(firing.line())
            }
            due.extend(self.release(|(held, _)| is_same(held, &firing)));
            match &self.diagnoser {
                Some(diagnoser) if firing.gets_a_diagnosis() && firing.end.is_none() => {
                    self.held.push((firing, Instant::now() + diagnoser.wait));
                }
                _ => due.push(firing),
            }
        }
        due.extend(self.diagnose());
        due.extend(self.release(|(_, until)| *until <= Instant::now()));
        self.send(due);
        self.save();
    }

    fn release(&mut self, is_due: impl Fn(&(Firing, Instant)) -> bool) -> Option<Firing> {
        self.held.extract_if(.., |held| is_due(held)).next().map(|(firing, _)| firing)
    }

    /// Starts the analyses that are due, and gives the event that the one that has ended calls for.
    fn diagnose(&mut self) -> Option<Firing> {
        let troubles = Vec::from_iter(self.live.watch().troubles());
        let (trouble, outcome) = self.diagnoser.as_mut()?.poll(&troubles)?;
        let held = self.release(|(held, _)| trouble.is_of(held));
        let name = trouble.alert.name();
        let diagnosis = match outcome {
            Ok(diagnosis) => diagnosis,
            Err(cause) => {
                warn(format!("{name} has no new diagnosis: {cause:#}."));
                return held;
            }
        };
        let Some(mut firing) = self.live.watch().diagnose(&trouble, diagnosis) else { return held };
        if let Some(diagnosis) = &mut firing.diagnosis {
            diagnosis.is_update = held.is_none();
            warn(format!("{name}. {}", diagnosis.lines().join(" ")));
        }
        Some(firing)
    }

    /// An outbox is called with no events too, since that is its time for retries.
    fn send(&mut self, events: Vec<Firing>) {
        self.routes.iter().for_each(|route| drop(route.events.send(events.clone())));
        self.has_changed |= !events.is_empty();
        for event in events {
            self.unsent.insert(self.next_number, event);
            self.next_number += 1;
        }
    }

    fn save(&mut self) {
        let before = self.unsent.len();
        let routes = Vec::from_iter(self.routes.iter().map(|route| lock(&route.progress)));
        self.unsent.retain(|&number, _| !routes.iter().all(|it| it.is_done_with(number)));
        drop(routes);
        if self.has_changed || self.unsent.len() < before {
            let mut saved = Saved::default();
            saved.firing.extend(self.live.watch().firing().cloned());
            saved
                .unsent
                .extend(self.unsent.values().chain(self.held.iter().map(|it| &it.0)).cloned());
            self.has_changed = !self.memory.write(saved);
        }
    }

    /// The alerts that fire and have been sent.
    fn announced(&self) -> Vec<Firing> {
        let is_sent = |firing: &&Firing| self.held.iter().all(|(held, _)| !is_same(held, firing));
        self.live.watch().firing().filter(is_sent).cloned().collect()
    }
}

/// Whether an event is of an alert that waits for its diagnosis.
fn is_same(held: &Firing, event: &Firing) -> bool {
    held.alert == event.alert && event.gets_a_diagnosis()
}

/// Each outbox has a thread, so that one that hangs holds up no other.
fn route(alerting: Arc<Mutex<Alerting>>, mut outbox: Outbox) -> Route {
    let (events, receiver) = mpsc::channel::<Vec<Firing>>();
    let progress = Arc::<Mutex<Progress>>::default();
    let route = Route { events, progress: progress.clone() };
    thread::spawn(move || {
        let live = lock(&alerting).live.clone();
        let mut trouble = None;
        while let Ok(news) = receiver.recv() {
            let mut news = Some(news);
            // What has come during one message is queued before the next, so a critical alert waits for one at most.
            loop {
                let dropped =
                    outbox.add(news.take().into_iter().chain(receiver.try_iter()).flatten());
                if dropped > 0 {
                    live.dropped("alerts", "their receiver was away", dropped);
                    warn(format!(
                        "{} could not be told, and will not be.",
                        counted(dropped, "alert")
                    ));
                }
                let delivery = outbox.deliver(Time::now().0, || lock(&alerting).announced());
                *lock(&progress) = outbox.progress();
                match delivery {
                    Delivery::Sent => trouble = None,
                    Delivery::Refused(refusal) => {
                        live.dropped("alerts", "their receiver refused them", 1);
                        warn(refusal);
                    }
                    Delivery::Postponed(cause) if trouble.as_ref() != Some(&cause) => {
                        warn(format!("{cause}; trying again."));
                        trouble = Some(cause);
                    }
                    Delivery::Postponed(_) | Delivery::Idle => break,
                }
            }
        }
    });
    route
}
