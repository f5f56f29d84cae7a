//! What runs beside the receiver: the watch, and the fetching of GPU samples.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use gpublame_ingest::Tally;
use gpublame_ingest::receiver::{Intake, Observer};
use gpublame_ingest::remote::Follower;
use gpublame_ingest::scrape::{Scrape, Scraper};
use gpublame_store::{Store, Writer};
use gpublame_telemetry::Batch;
use gpublame_telemetry::time::Time;
use gpublame_watch::{Health, Watch};

use crate::output::{note, warn};

pub struct Live {
    watch: Mutex<Watch>,
    health: Mutex<Health>,
    writer: Arc<Writer>,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Observer for Live {
    fn stored(&self, rows: &Batch) {
        lock(&self.watch).add(&rows.spans, &rows.samples, Time::now().0);
        lock(&self.health)
            .stored
            .iter_mut()
            .zip([rows.spans.len(), rows.samples.len()])
            .for_each(|(stored, more)| *stored += more as u64);
    }

    fn answered(&self, signal: &'static str, outcome: &'static str) {
        *lock(&self.health).requests.entry((signal, outcome)).or_default() += 1;
    }

    fn dropped(&self, what: &'static str, reason: &'static str, count: usize) {
        *lock(&self.health).dropped.entry((what, reason)).or_default() += count as u64;
    }

    fn metrics(&self) -> (&'static str, String) {
        let health =
            Health { log_bytes: self.writer.backlog_bytes(), ..lock(&self.health).clone() };
        (gpublame_watch::CONTENT_TYPE, lock(&self.watch).metrics(&health))
    }
}

impl Live {
    pub fn new(watch: Watch, writer: Arc<Writer>) -> Live {
        Live { watch: watch.into(), health: Mutex::default(), writer }
    }

    pub fn watch(&self) -> MutexGuard<'_, Watch> {
        lock(&self.watch)
    }

    /// Lets the watch learn from the store's spans, without holding up the receiver.
    pub fn recall(self: &Arc<Self>, store: Store) {
        let live = self.clone();
        let learn = move || {
            let snapshot = store.snapshot()?;
            for spans in gpublame_watch::spans_to_learn_from(&snapshot, Time::now().0) {
                let (spans, mut watch) = (spans?, live.watch());
                watch.learn(&spans);
                if watch.knows_calls() {
                    break;
                }
            }
            gpublame_store::Result::Ok(())
        };
        thread::spawn(move || {
            if let Err(error) = learn() {
                warn(format!("Live figures must learn anew what a verification is: {error}."));
            }
        });
    }

    fn asked(&self, target: &str, outcome: Result<(), String>) {
        let is_news = lock(&self.watch).asked(target, outcome.is_ok(), Time::now().0);
        match outcome {
            Err(cause) if is_news => warn(format!("{target} is down: {cause}.")),
            Ok(()) if is_news => note(format!("{target} is up.")),
            _ => {}
        }
    }

    /// Fetches samples on each interval, for as long as the runtime lives.
    pub fn poll(
        self: &Arc<Self>,
        intake: &Arc<Intake>,
        scraper: Option<Scraper>,
        follower: Option<Follower>,
        interval: Duration,
    ) {
        let followed = follower.as_ref().map(|follower| follower.server.name());
        if let Some(mut follower) = follower {
            let (live, intake) = (self.clone(), intake.clone());
            thread::spawn(move || {
                loop {
                    let outcome = follower.fetch(Time::now().0, |rows| {
                        intake.store(rows, &Tally::default()).map_err(|refusal| refusal.to_string())
                    });
                    live.asked(&follower.server.name(), outcome);
                    thread::sleep(interval);
                }
            });
        }
        let (Some(mut scraper), live, intake) = (scraper, self.clone(), intake.clone()) else {
            return;
        };
        tokio::spawn(async move {
            let mut ticks = tokio::time::interval(interval);
            ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
            loop {
                ticks.tick().await;
                let (mut rows, mut tally, mut asked) =
                    (Batch::default(), Tally::default(), Vec::from_iter(followed.clone()));
                scraper
                    .scrape(|Scrape { target, outcome }| {
                        live.asked(
                            &target,
                            outcome.map(|(own, left_out)| {
                                rows.append(own);
                                tally.add(&left_out);
                            }),
                        );
                        asked.push(target);
                    })
                    .await;
                lock(&live.watch).keep_targets(&asked, Time::now().0);
                // An exporter's other metrics are expected, so they do not count as dropped.
                let (intake, samples, tally) =
                    (intake.clone(), rows.len(), Tally { other_points: 0, ..tally });
                if !matches!(
                    tokio::task::spawn_blocking(move || intake.store(rows, &tally)).await,
                    Ok(Ok(()))
                ) {
                    live.dropped("points", "a scrape that the log refused", samples);
                }
            }
        });
    }
}
