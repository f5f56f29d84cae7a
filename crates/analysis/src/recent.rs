//! The hours that were extracted last. A query makes several passes, and a small one so reads each span only once.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gpublame_attribution::traces::HourTraces;

struct Kept {
    hour: i64,
    stored_bytes: u64,
    traces: Arc<HourTraces>,
}

/// It keeps as many hours as fit in its room, or else one with the few spans that spill into the next.
pub struct Recent {
    room_bytes: u64,
    hours: Mutex<VecDeque<Kept>>,
}

impl Recent {
    /// The room is measured in stored spans.
    pub fn new(room_bytes: u64) -> Recent {
        Recent { room_bytes, hours: Mutex::default() }
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<Kept>> {
        self.hours.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(&self, hour: i64) -> Option<Arc<HourTraces>> {
        self.lock().iter().find(|kept| kept.hour == hour).map(|kept| kept.traces.clone())
    }

    pub fn add(&self, hour: i64, stored_bytes: u64, traces: Arc<HourTraces>) {
        self.make_room(stored_bytes);
        self.lock().push_back(Kept { hour, stored_bytes, traces });
    }

    /// Drops the hours that do not fit in the room.
    pub fn trim(&self) {
        self.lock().retain(|kept| kept.stored_bytes <= self.room_bytes);
    }

    /// Drops the oldest hours until so many more bytes fit.
    pub fn make_room(&self, stored_bytes: u64) {
        let mut hours = self.lock();
        let sizes = hours.iter().map(|kept| kept.stored_bytes).chain([stored_bytes]);
        let largest = sizes.clone().max().unwrap_or(0);
        let mut used: u64 = sizes.sum();
        while used > self.room_bytes.max(largest + largest / 8)
            && let Some(oldest) = hours.pop_front()
        {
            used -= oldest.stored_bytes;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The hours that a room of 100 keeps of some that came one after another.
    fn kept(sizes: &[u64], then: impl Fn(&Recent)) -> Vec<i64> {
        let recent = Recent::new(100);
        (0..).zip(sizes).for_each(|(hour, &bytes)| recent.add(hour, bytes, Arc::default()));
        then(&recent);
        (0..sizes.len() as i64).filter(|&hour| recent.get(hour).is_some()).collect()
    }

    #[test]
    fn the_oldest_hours_make_room() {
        assert_eq!(kept(&[40, 40, 40], |_| {}), [1, 2]);
        assert_eq!(kept(&[40, 40], |recent| recent.make_room(30)), [1]);
    }

    #[test]
    fn an_hour_beyond_the_room_stays_with_what_spilled_over_until_it_is_trimmed() {
        assert_eq!(kept(&[800, 20], |_| {}), [0, 1]);
        assert_eq!(kept(&[800, 700], |_| {}), [1]);
        assert_eq!(kept(&[800, 20], Recent::trim), [1]);
    }
}
