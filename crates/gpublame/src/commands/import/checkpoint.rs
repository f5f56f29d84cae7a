//! Remembers what an import has stored, so that the same command goes on from there after a failure.
//!
//! The record lies in the store's cache: `purge` drops it, and losing it costs only time. An import
//! that finishes takes its parts out again, so the next one sees whatever has changed at the source.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use gpublame_store::Store;
use gpublame_telemetry::time::{DAY, Time, hour_of};

const KIND: &str = "import";
/// The cache's key, which is the version of the record's layout.
const LAYOUT: u128 = 1;
/// An import can be resumed for so many days.
const DAYS: i64 = 7;
/// The most parts that are remembered.
const MAX_PARTS: usize = 100_000;

pub struct Checkpoint<'a> {
    store: &'a Store,
    /// The hash of the settings that shape the rows. A part that was read with others is not done.
    settings: u64,
    /// When each part was stored, by its hash.
    done: BTreeMap<u64, i64>,
    /// The parts of this import.
    own: BTreeSet<u64>,
    /// Whether the record in the store holds a part of this import.
    is_saved: bool,
    restarts: bool,
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// The cache is kept by hour, and the record lies in the first hour of the day on which it was saved.
fn hour(days_ago: i64) -> i64 {
    hour_of((Time::now().0 / DAY - days_ago) * DAY)
}

impl<'a> Checkpoint<'a> {
    pub fn load(store: &'a Store, settings: impl Hash, restarts: bool) -> Checkpoint<'a> {
        let record = (0..=DAYS).find_map(|days_ago| store.cached(hour(days_ago), KIND, LAYOUT));
        let mut done: BTreeMap<u64, i64> =
            record.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default();
        done.retain(|_, stored_ns| Time::now().0 - *stored_ns < DAYS * DAY);
        Checkpoint {
            store,
            settings: hash(settings),
            done,
            own: BTreeSet::new(),
            is_saved: false,
            restarts,
        }
    }

    /// Whether an earlier run of this import has stored this file or stretch whole.
    pub fn has(&mut self, part: impl Hash) -> bool {
        let key = hash((self.settings, part));
        let is_earlier = self.done.contains_key(&key) && !self.own.contains(&key);
        if is_earlier {
            self.own.insert(key);
            self.is_saved = true;
        }
        is_earlier && !self.restarts
    }

    /// Notes a part whose rows are all in the store. It counts from the next [`Checkpoint::save`].
    pub fn add(&mut self, part: impl Hash) {
        if self.done.len() < MAX_PARTS {
            let key = hash((self.settings, part));
            self.done.insert(key, Time::now().0);
            self.own.insert(key);
        }
    }

    pub fn save(&mut self) {
        // Without the record an import only starts over, so a failure to write it ends nothing.
        let record = serde_json::to_vec(&self.done).unwrap_or_default();
        self.is_saved |= self.store.cache(hour(0), KIND, LAYOUT, &record).is_ok();
    }

    /// Whether running the command again would skip something.
    pub fn can_resume(&self) -> bool {
        self.is_saved
    }

    /// Forgets this import, which has finished.
    pub fn finish(mut self) {
        if self.is_saved {
            for key in &self.own {
                self.done.remove(key);
            }
            self.save();
        }
    }
}
