//! Whether a server held its calls back for a batch that did not fill.
//!
//! Such batches leave on a timer: the oldest call of each has waited equally long, later calls leave
//! with it, and the replica has nothing to do meanwhile.

use gpublame_telemetry::stats::{mean, quantile};
use gpublame_telemetry::time::{MILLISECOND, MINUTE, Window, ms};

use super::Blamer;
use crate::replicas::CallIndex;
use crate::rules::BatchDelay;
use crate::thresholds::{MIN_TIMED_BATCHES, TIMED_SHARE};
use gpublame_pool::together;

/// The calls that began this near to one are looked at, at most so many on each side.
const NEAR_NS: i64 = MINUTE;
const MAX_CALLS: usize = 128;

struct Batch {
    has_the_call: bool,
    size: usize,
    /// How long its oldest call was held, and how long after that one its newest was sent.
    held_ms: f64,
    joined_ms: f64,
    /// How long the replica had been idle when it left.
    idle_ms: f64,
}

impl Blamer<'_> {
    pub(super) fn batch_delay(&self, id: CallIndex) -> Option<BatchDelay> {
        let (call, replica, usual) =
            (&self.work.served[id], self.work.replica_of(id), self.usual[id].as_ref()?);
        // Where no span shows when work began, it is taken to have lasted as long as usual.
        let is_start_known =
            call.wait_measured || call.arrival_ns - call.sent_ns > call.working().length();
        let left_ns = |id: CallIndex| match (&self.work.served[id], &self.usual[id]) {
            (call, Some(usual)) if !is_start_known => {
                call.end_ns - ((usual.host.ms + usual.alone.ms) * MILLISECOND as f64) as i64
            }
            (call, _) => call.start_ns,
        };
        if !replica.has_batches || ms(left_ns(id) - call.sent_ns) < usual.work() / 2.0 {
            return None;
        }
        let instant = Window { since: call.start_ns, until: call.start_ns };
        let (own, near) = (
            self.work.turns(replica, instant).start,
            self.work.turns(replica, instant.widened(NEAR_NS)),
        );
        let mut calls = replica.calls
            [near.start.max(own.saturating_sub(MAX_CALLS))..near.end.min(own + MAX_CALLS)]
            .to_vec();
        calls.sort_by_key(|&id| self.work.served[id].on_gpu.until);

        let mut free_ns = i64::MIN / 2;
        let batch = |members: &[CallIndex]| {
            let sent = || members.iter().map(|&id| self.work.served[id].sent_ns);
            let (oldest, left) = (sent().min().unwrap_or_default(), left_ns(members[0]));
            Batch {
                has_the_call: members.contains(&id),
                size: members.len(),
                held_ms: ms(left - oldest),
                joined_ms: ms(sent().max().unwrap_or_default() - oldest),
                idle_ms: ms(
                    left - std::mem::replace(&mut free_ns, self.work.served[members[0]].end_ns)
                ),
            }
        };
        let mut batches = Vec::from_iter(
            calls
                .chunk_by(|&a, &b| together(&self.work.served[a], &self.work.served[b]))
                .map(batch),
        );
        let own_ms = batches.iter().find(|batch| batch.has_the_call)?.held_ms;
        batches.retain(|batch| batch.held_ms >= own_ms / 2.0);
        // A sampler hides the oldest call of most batches, so then only the longest waits show the timer.
        let delay_ms = quantile(
            &mut Vec::from_iter(batches.iter().map(|batch| batch.held_ms)),
            1.0 - TIMED_SHARE / 2.0 / call.weight,
        )?;
        let tolerance_ms = if is_start_known { delay_ms / 100.0 } else { usual.work() / 3.0 };
        let timed = Vec::from_iter(batches.iter().filter(|batch| {
            (batch.held_ms - delay_ms).abs() <= tolerance_ms && batch.idle_ms >= delay_ms / 20.0
        }));
        let is_a_timer = timed.len() >= MIN_TIMED_BATCHES
            && timed.len() as f64 >= TIMED_SHARE / call.weight * batches.len() as f64
            && timed.iter().any(|batch| batch.joined_ms >= delay_ms / 4.0)
            && delay_ms >= usual.work().max(5.0 * tolerance_ms).max(own_ms / 2.0);
        is_a_timer.then(|| BatchDelay {
            model: replica.model.clone(),
            process: replica.site.process(),
            delay_ms,
            batches: timed.len(),
            mean_size: call.weight
                * mean(timed.iter().map(|batch| batch.size as f64)).unwrap_or(0.0),
            is_measured: is_start_known,
        })
    }
}
