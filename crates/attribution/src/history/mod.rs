//! What the store remembers of each pool, what has changed there, and what health is at any hour.
//!
//! An hour's calls and spans are measured (`measure`) into a small [`Profile`], which outlives them. The
//! profiles' figures are cut into `plateaus`, and a rise that lasts is one of the `steps`. Those of a
//! model's `work`, of its `load` and of other `spans` are the [`Change`]s. With the changes taken out,
//! the hours around a moment give its [`Reference`]. So a fault never becomes its own reference.

mod change;
mod load;
mod measure;
mod plateaus;
mod profile;
mod reference;
mod shared;
mod spans;
mod steps;
mod traffic;
mod work;
mod work_evidence;

use std::collections::{BTreeMap, btree_map};
use std::ops::RangeInclusive;

use gpublame_telemetry::stats::weighted_quantile;
use gpublame_telemetry::time::{DAY, HOUR, Window};
use gpublame_trace::{Accepted, Name};

pub use change::{Change, Factor, Target};
pub use plateaus::Level;
pub use profile::{Profile, SpanKind, WorkKind};
pub use reference::{CallBaseline, HOURS_AFTER, HOURS_BEFORE, PoolReference, Reference};
pub use shared::SharedKeys;

use crate::gpu::BestGpu;
use crate::site::PoolId;
use reference::BEST_HOURS;
use traffic::Traffic;

/// The changes in all of a store's profiles, and what the references of some hours take from those.
#[derive(Default)]
pub struct History {
    hours: BTreeMap<i64, Profile>,
    /// From the first profiled span to the last.
    pub seen: Option<Window>,
    /// What each further call adds to a batch's host work and to its GPU work, as a share of the first.
    growth: BTreeMap<WorkKind, [f64; 2]>,
    traffic: BTreeMap<PoolId, Traffic>,
    /// Each GPU at its best, hour by hour.
    best: BTreeMap<Name, BTreeMap<i64, BestGpu>>,
    /// The last instant before which the config accepts some changes.
    accepted_ns: Vec<i64>,
    /// They are in the order in which they were found.
    pub changes: Vec<Change>,
}

impl History {
    /// `hours` are by their numbers, counted from 1970. Only the `asked` ones will have a reference and GPU time.
    pub fn of(
        hours: BTreeMap<i64, Profile>,
        accepted: &[Accepted],
        asked: &RangeInclusive<i64>,
    ) -> History {
        let mut history = History {
            growth: growth(&hours),
            traffic: traffic::of(&hours),
            seen: seen(&hours),
            best: best(hours.range(asked.start() - BEST_HOURS..=asked.end() + HOURS_AFTER)),
            accepted_ns: accepted.iter().map(|entry| entry.before_ns).collect(),
            hours,
            changes: vec![],
        };
        // A server slows a little as its load grows, so the changes of work are judged beside those of load.
        history.changes = load::changes(&history);
        let later = [work::changes(&history), spans::changes(&history)];
        history.changes.extend(later.into_iter().flatten());
        change::relate(&mut history.changes);
        for at in 0..history.changes.len() {
            let releases = history.releases_near(&history.changes[at]);
            let change = &mut history.changes[at];
            change.with.extend(releases);
            change.with.dedup();
            change.is_accepted |= accepted.iter().any(|entry| change.is_covered_by(entry));
        }
        history.forget_all_but(asked);
        history
    }

    /// Keeps the profiles around some hours, and those of the day before each change that stood then.
    fn forget_all_but(&mut self, asked: &RangeInclusive<i64>) {
        let around = asked.start() - HOURS_BEFORE..=asked.end() + HOURS_AFTER;
        let stood = self.changes.iter().map(|change| change.during).filter(|during| {
            during.hours().start() <= around.end() && around.start() <= during.hours().end()
        });
        let days_before = stood
            .map(|Window { since, .. }| Window { since: since.saturating_sub(DAY), until: since });
        let kept = Vec::from_iter(days_before.map(|day| day.hours()).chain([around.clone()]));
        self.hours.retain(|hour, _| kept.iter().any(|hours| hours.contains(hour)));
    }

    /// The requests that reached a pool in each profiled minute of a window, weighted by sampling.
    pub fn requests(
        &self,
        pool: &PoolId,
        window: Window,
    ) -> impl Iterator<Item = (i64, f64)> + use<'_> {
        let traffic = self.traffic.get(pool).into_iter();
        let minutes = traffic.flat_map(move |own| own.minutes(window.intersect(own.seen)));
        minutes.map(|(during, minute, weight)| (during.since, weight * f64::from(minute.requests)))
    }

    fn profiles(&self, window: Window) -> impl DoubleEndedIterator<Item = &Profile> + Clone {
        let hours = window.hours();
        self.hours.range(*hours.start()..=*hours.end().max(hours.start())).map(|(_, own)| own)
    }

    /// How many times as long a batch of some size takes as one call, in host work and in GPU work.
    fn batch_growth(&self, kind: &WorkKind, size: f64) -> [f64; 2] {
        let growth = self.growth.get(kind).copied().unwrap_or(measure::UNKNOWN_GROWTH);
        growth.map(|share| 1.0 + share * (size - 1.0))
    }

    /// The versions of any service that were first seen about when a change began, as `SERVICE VERSION`.
    fn releases_near(&self, change: &Change) -> Vec<String> {
        let near =
            Window { since: change.during.since, until: change.during.since }.widened(HOUR / 4);
        let earlier = Window { since: near.since - 24 * HOUR, until: near.since };
        let versions = |window: Window| {
            let all = self.profiles(window).flat_map(|profile| &profile.versions);
            all.filter(move |version| {
                version.site == change.site && window.contains(version.first_ns)
            })
        };
        let is_new = |new: &&profile::Version| {
            let mut older = versions(earlier).filter(|old| old.service == new.service).peekable();
            older.peek().is_some() && older.all(|old| old.version != new.version)
        };
        let new = versions(near).filter(is_new);
        new.map(|new| format!("{} {} came", new.service, new.version)).collect()
    }

    /// The GPU time that a change took in a window beyond what health would have, in seconds.
    pub fn gpu_seconds(&self, change: &Change, window: Window) -> Option<f64> {
        let window = window.intersect(change.during);
        let mut sum_ms = None;
        for replica in self.profiles(window).flat_map(|profile| &profile.replicas) {
            for stretch in &replica.stretches {
                let time_ns = stretch.during.since.midpoint(stretch.during.until);
                let Some(ratio) = change.gpu_time_ratio(replica, time_ns) else { continue };
                let share = stretch.during.intersect(window).length() as f64
                    / stretch.during.length().max(1) as f64;
                let calls = share * f64::from(stretch.gpu.count) * f64::from(replica.weight);
                let each_ms = f64::from(stretch.gpu.mean / stretch.batch);
                *sum_ms.get_or_insert(0.0) += calls * each_ms * (1.0 - ratio.recip());
            }
        }
        sum_ms.map(|ms: f64| (ms / 1e3).round())
    }
}

fn seen(hours: &BTreeMap<i64, Profile>) -> Option<Window> {
    let mut seen = hours.values().filter_map(|profile| profile.seen);
    let first = seen.next()?;
    Some(Window { until: seen.next_back().unwrap_or(first).until, ..first })
}

/// The hours that show most of how batches grow count most.
fn growth(hours: &BTreeMap<i64, Profile>) -> BTreeMap<WorkKind, [f64; 2]> {
    let mut seen = BTreeMap::<&WorkKind, Vec<&profile::Growth>>::new();
    for growth in hours.values().flat_map(|profile| &profile.growth) {
        seen.entry(&growth.kind).or_default().push(growth);
    }
    let typical = |all: &mut [&profile::Growth], part: usize| {
        all.sort_by(|a, b| a.shares[part].total_cmp(&b.shares[part]));
        weighted_quantile(all, |own| own.support.into(), 0.5)
            .map_or(0.0, |own| own.shares[part].into())
    };
    let each = seen.into_iter();
    each.map(|(kind, mut all)| (kind.clone(), [0, 1].map(|part| typical(&mut all, part)))).collect()
}

fn best(hours: btree_map::Range<i64, Profile>) -> BTreeMap<Name, BTreeMap<i64, BestGpu>> {
    let mut best = BTreeMap::<Name, BTreeMap<i64, BestGpu>>::new();
    for (&hour, profile) in hours {
        let stretches = profile.replicas.iter().flat_map(|replica| &replica.stretches);
        for gpu in stretches.flat_map(|stretch| &stretch.gpus) {
            let own = best.entry(gpu.key.name.clone()).or_default().entry(hour).or_default();
            *own = own.or_better(BestGpu::of(&gpu.stats.unpacked()));
        }
    }
    best
}
