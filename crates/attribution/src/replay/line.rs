//! One replica's calls in the order of their arrival, played as they were and with a suspect undone.

use std::ops::Range;

use gpublame_pool::ReplicaIndex;
use gpublame_pool::engine::calls::{self, Sent};
use gpublame_telemetry::stats::mean;
use gpublame_telemetry::time::{MINUTE, Window, ms};

use super::model::PoolModel;
use super::undo::Undoing;
use super::{Cure, Findings, queued_ms};
use crate::replicas::CallIndex;

/// One call's wait is mostly luck, so it is compared together with so many calls on each side.
const NEIGHBOURS: usize = 6;
/// A call met no queue if it took less than this share of its usual work longer than usual.
const NO_QUEUE: f64 = 0.3;
/// Calls further apart than this were not in one queue, whatever sampling left out between them.
const LONGEST_LULL_NS: i64 = 3 * MINUTE;
/// A replay has missed what was seen if its waits are off by more than this ratio.
const MISSED: f64 = 2.5;
/// A suspect that cures less than this share of a call's time in a queue is not named for it.
const LEAST_CURE: f64 = 0.1;

struct Entry {
    id: CallIndex,
    sent: Sent,
    trace_start_ns: i64,
    end_ns: i64,
    /// The work that it stands for, less what it shares with its batch.
    load_ms: f64,
    queued_ms: f64,
    /// The index of the call at the head of its queue, which is its own if it met none.
    head: usize,
    is_wanted: bool,
}

pub struct Line<'a> {
    model: &'a PoolModel<'a>,
    entries: Vec<Entry>,
}

impl<'a> Line<'a> {
    /// `wanted` has a flag for each of the pool's calls.
    pub fn of(
        model: &'a PoolModel<'a>,
        replica: ReplicaIndex,
        findings: &Findings,
        wanted: &[bool],
    ) -> Self {
        let context = model.context;
        let served = |place: usize| &context.work.served[model.pool.calls[place]];
        let calls = context.work.replicas[replica].calls.iter();
        let mut places = Vec::from_iter(calls.map(|&id| context.work.place(id)));
        if !places.iter().any(|&place| wanted[place]) {
            places.clear();
        }
        places.sort_by_cached_key(|&place| (served(place).arrival_ns, place));
        let mut entries: Vec<Entry> = Vec::with_capacity(places.len());
        for (at, place) in places.into_iter().enumerate() {
            let id = model.pool.calls[place];
            let call = served(place);
            let queued_ms = queued_ms(context, findings, id);
            let has_queued = context.usual[id].as_ref().is_some_and(|usual| {
                queued_ms > NO_QUEUE * usual.work()
                    || (!call.is_timed() && call.work_ms() > 2.0 * usual.work())
            });
            let ahead = entries
                .last()
                .filter(|ahead| has_queued && call.arrival_ns - ahead.end_ns < LONGEST_LULL_NS);
            entries.push(Entry {
                id,
                sent: Sent { time_ns: call.arrival_ns, job: model.jobs[place] },
                trace_start_ns: call.trace_start_ns,
                end_ns: call.end_ns,
                load_ms: call.weight * (call.host_ms + call.alone_ms)
                    / f64::from(call.batch_members.max(1)),
                queued_ms,
                head: ahead.map_or(at, |ahead| ahead.head),
                is_wanted: wanted[place],
            });
        }
        Line { model, entries }
    }

    /// The calls from the head of the queue in which a window began to the end of the one in which it ended.
    fn reach(&self, during: Window) -> Range<usize> {
        let arrived = |time: i64| self.entries.partition_point(|entry| entry.sent.time_ns < time);
        let first =
            self.entries.get(arrived(during.since).saturating_sub(1)).map_or(0, |entry| entry.head);
        // A request of the window makes its calls later, and one that comes after them may still meet the last.
        let soon = &self.entries[..arrived(during.until.saturating_add(LONGEST_LULL_NS))];
        let last = soon
            .iter()
            .rposition(|entry| entry.trace_start_ns < during.until)
            .map_or(0, |at| at + 1)
            .max(first);
        let later = self.entries[last..].iter().take_while(|entry| entry.head <= last);
        first..last + later.count()
    }

    /// What undoing a suspect does for each wanted call.
    pub fn cures(&self, undoing: &Undoing) -> Vec<(CallIndex, Cure)> {
        let reach = self.reach(undoing.during);
        let entries = &self.entries[reach.clone()];
        let is_asked = |entry: &Entry| {
            entry.is_wanted
                && entry.end_ns > undoing.during.since
                && !undoing.silent.contains(entry.sent.time_ns)
        };
        if !entries.iter().any(is_asked) {
            return vec![];
        }

        let mut undone = Vec::new();
        let mut kept = Vec::new();
        let mut added_ms = vec![0.0];
        let mut credit = 0.5;
        for (at, entry) in entries.iter().enumerate() {
            let change = undoing.undo(entry.id);
            added_ms.push(added_ms[at] + entry.load_ms * (1.0 - change.kept * change.work));
            credit += change.kept;
            if credit >= 1.0 {
                credit -= 1.0;
                let mut sent = entry.sent;
                sent.job.ms = sent.job.ms.map(|ms| ms * change.work as f32);
                undone.push(sent);
                kept.push(at);
            }
        }
        let cluster = self.model.with_replicas(1);
        let as_it_was =
            calls::lost_ms(&cluster, &Vec::from_iter(entries.iter().map(|entry| entry.sent)));
        let undone = calls::lost_ms(&cluster, &undone);

        let cure = |at: usize| {
            let near = at.saturating_sub(NEIGHBOURS)..entries.len().min(at + NEIGHBOURS + 1);
            let head = entries[at].head.saturating_sub(reach.start);
            let queue = Window { since: entries[head].sent.time_ns, until: entries[at].end_ns };
            let stolen_ms = undoing.stolen_share * ms(undoing.during.intersect(queue).length());
            // Calls that came later slow this one too, where they share its GPU.
            let last = at
                + entries[at..near.end]
                    .iter()
                    .take_while(|later| later.sent.time_ns < queue.until)
                    .count();
            let added_ms = stolen_ms + added_ms[last.max(at)] - added_ms[head];
            let seen = mean(entries[near.clone()].iter().map(|entry| entry.queued_ms))?;
            let replayed = mean(as_it_was[near.clone()].iter().copied())?;
            let is_replayed = (seen / MISSED..=seen * MISSED).contains(&replayed)
                && stolen_ms < entries[at].queued_ms / 2.0;
            let left = kept.partition_point(|&own| own < near.start)
                ..kept.partition_point(|&own| own < near.end);
            let share = match is_replayed {
                true => 1.0 - mean(undone[left].iter().copied()).unwrap_or(0.0) / replayed,
                false => added_ms / entries[at].queued_ms,
            };
            let cure =
                Cure { suspect: undoing.suspect, share: share.min(1.0), added_ms, is_replayed };
            (share >= LEAST_CURE && added_ms > 0.0).then_some((entries[at].id, cure))
        };
        (0..entries.len()).filter(|&at| is_asked(&entries[at])).filter_map(cure).collect()
    }
}
