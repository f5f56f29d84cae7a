//! Some of a model's calls needed more work than the others that ran beside them.
//!
//! A slow GPU slows every call on it. So calls are compared within their replica, where only their inputs differ.

use std::collections::BTreeMap;

use gpublame_pool::ReplicaIndex;
use gpublame_telemetry::stats::{fraction, mean};
use gpublame_telemetry::time::{MINUTE, Window};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::rises::{Observation, rises};
use super::{Finder, Shift};
use crate::history::Factor;
use crate::replicas::CallIndex;
use crate::rules::{HeavyValue, Inputs};
use crate::thresholds::*;
use crate::traces::is_an_outcome;

/// The calls of this long before a rise show how its attributes usually differ.
const BEFORE_NS: i64 = 15 * MINUTE;
/// A value that has become this many times as common is a change, even if its calls were always heavy.
const MORE_COMMON: f64 = 1.5;
/// No one call counts for more than this many times its usual work.
const MAX_WORK_RATIO: f64 = 6.0;
/// Work is taken to vary at least this much when rises of its mean are looked for.
const LEAST_SPREAD: f64 = 0.25;

/// How the calls with one value of an attribute differ from the others.
#[derive(Default, Clone, Copy)]
struct Contrast {
    share: f64,
    /// The difference of the mean logarithms of their work, and that in standard errors.
    log_ratio: f64,
    errors: f64,
}

impl Finder<'_> {
    fn work_ratio(&self, id: CallIndex) -> Option<f64> {
        self.sources.usual.work_ratio(id, &self.sources.work.served[id])
    }

    /// The rises of the mean work that some calls make alone.
    pub(super) fn inputs(&self) -> Vec<Shift> {
        let mut usual_ms = 0.0;
        let observation = |(&id, &time_ns): (&CallIndex, &i64)| {
            let usual = self.sources.usual[id].as_ref()?;
            let worth = usual.alone.spread.max(LEAST_SPREAD).powi(-2);
            // The mean of times that vary lies above their median.
            let expected = (usual.alone.spread.powi(2) / 2.0).exp();
            usual_ms = usual.gpu;
            Some(Observation {
                time_ns,
                seen: worth * self.work_ratio(id)?.min(MAX_WORK_RATIO),
                expected: worth * expected,
            })
        };
        let calls = self.pool.calls.iter().zip(&self.pool.sent_ns);
        let mut all = Vec::with_capacity(calls.len());
        let unchanged =
            calls.filter(|(_, time_ns)| self.raised(Factor::MeanWork, **time_ns) == 1.0);
        all.extend(unchanged.filter_map(observation));
        let shift = |run: &[Observation]| {
            let mut shift = self.shift(Factor::MeanWork, run, usual_ms);
            let before = Window {
                since: shift.during.since - BEFORE_NS,
                until: shift.during.since - MINUTE / 2,
            };
            // With no calls before it, nothing shows that the mix of inputs has changed.
            if self.pool.places(before).len() < MIN_HISTORY {
                return None;
            }
            shift.moved.inputs = Some(self.heavy_calls(shift.during, Some(before))?);
            Some(shift)
        };
        let runs = rises(&all).into_iter().map(|run| &all[run]);
        runs.filter(|run| super::rises::ratio(run) >= SLOW_RATIO).filter_map(shift).collect()
    }

    /// The evidence of a lasting change whose calls no attribute marks.
    pub(super) fn unmarked(&self) -> Inputs {
        Inputs { value: None, mixed_replicas: self.pool.members.len() }
    }

    /// What shows that some calls were heavier than others. An attribute counts only by what it gained since `before`.
    pub(super) fn heavy_calls(&self, during: Window, before: Option<Window>) -> Option<Inputs> {
        let mut now = self.contrasts(during);
        now.retain(|_, own| own.errors >= HEAVY_STANDARD_ERRORS);
        let before = before
            .filter(|_| !now.is_empty())
            .map(|window| self.contrasts(window))
            .unwrap_or_default();
        let has_grown = |(label, now): &((&String, &String), Contrast)| {
            let before = before.get(label).copied().unwrap_or_default();
            let usual_log =
                if now.share >= MORE_COMMON * before.share { 0.0 } else { before.log_ratio };
            now.log_ratio - usual_log >= HEAVY_CONTRAST.ln()
        };
        let heavy = now.into_iter().filter(has_grown);
        let value = heavy.max_by(|(_, a), (_, b)| a.errors.total_cmp(&b.errors));
        let value = value.map(|((key, value), now)| HeavyValue {
            key: key.clone(),
            value: value.clone(),
            share: now.share,
        });
        let serving = self
            .pool
            .replicas
            .iter()
            .filter(|&&replica| !self.calls_in(replica, during).is_empty());
        let mixed = serving.clone().filter(|&&replica| self.is_mixed(replica, during)).count();
        (value.is_some() || 2 * mixed > serving.count())
            .then_some(Inputs { value, mixed_replicas: mixed })
    }

    fn calls_in(&self, replica: ReplicaIndex, window: Window) -> &[CallIndex] {
        let replica = &self.sources.work.replicas[replica];
        &replica.calls[self.sources.work.turns(replica, window)]
    }

    fn contrasts(&self, window: Window) -> BTreeMap<(&String, &String), Contrast> {
        // For each set of attributes: its calls, and the sum of their deviations from their replica's level.
        let mut by_set = FxHashMap::<(u8, u32), (usize, f64)>::default();
        let mut squares = 0.0;
        let mut count = 0usize;
        for &replica in &self.pool.replicas {
            let calls = self
                .calls_in(replica, window)
                .iter()
                .filter_map(|&id| Some((id, self.work_ratio(id)?.ln())));
            let level = mean(calls.clone().map(|(_, log)| log)).unwrap_or(0.0);
            for (id, log) in calls {
                let call = &self.sources.work.served[id];
                let hour = self.sources.hours[usize::from(call.hour)];
                let mut sets = SmallVec::<[u32; 16]>::from_slice(
                    &hour.sets_of(&hour.traces[call.trace as usize]),
                );
                sets.sort_unstable();
                sets.dedup();
                for set in sets {
                    let sums = by_set.entry((call.hour, set)).or_default();
                    *sums = (sums.0 + 1, sums.1 + log - level);
                }
                squares += (log - level).powi(2);
                count += 1;
            }
        }
        // A value that several spans of one trace state is counted by the span that has it most often.
        let mut by_label = BTreeMap::<_, BTreeMap<Vec<&String>, (usize, f64)>>::new();
        for ((hour, set), (calls, sum)) in BTreeMap::from_iter(by_set) {
            let labels = &self.sources.hours[usize::from(hour)].labels[set as usize];
            // A resource describes a process, and no input.
            if labels.contains_key("service.name") {
                continue;
            }
            for label in labels {
                let sums =
                    by_label.entry(label).or_default().entry(labels.keys().collect()).or_default();
                *sums = (sums.0 + calls, sums.1 + sum);
            }
        }
        let by_label = by_label.into_iter().filter(|((key, _), _)| !is_an_outcome(key));
        let by_label = by_label.filter_map(|(label, spans)| {
            Some((label, spans.into_values().max_by_key(|sums| sums.0)?))
        });
        let deviation = (squares / count as f64).sqrt().max(MIN_SPREAD);
        let contrast = |(with, sum): (usize, f64)| {
            // The deviations add up to nothing, so those of the other calls add up to minus this sum.
            let spread = 1.0 / with as f64 + 1.0 / (count - with) as f64;
            Contrast {
                share: fraction(with, count),
                log_ratio: sum * spread,
                errors: sum * spread.sqrt() / deviation,
            }
        };
        let common = by_label
            .filter(|(_, (with, _))| (*with).min(count.saturating_sub(*with)) >= MIN_SLOW_CALLS);
        common.map(|(label, sums)| (label, contrast(sums))).collect()
    }

    /// Whether a replica had several heavy calls, and most of them right beside light ones.
    fn is_mixed(&self, replica: ReplicaIndex, during: Window) -> bool {
        let work = self.sources.work;
        let is_timed = |&&id: &&CallIndex| {
            let call = &work.served[id];
            call.is_timed() && work.pauses_in(&work.replicas[replica], call.working()).is_empty()
        };
        let calls = self.calls_in(replica, during).iter().filter(is_timed);
        let ratios = Vec::from_iter(calls.filter_map(|&id| self.work_ratio(id)));
        let heavy = Vec::from_iter(ratios.windows(3).filter(|three| three[1] >= HEAVY_CALL));
        let among_light = heavy.iter().filter(|three| three[0].min(three[2]) <= LIGHT_CALL).count();
        among_light >= MIN_SLOW_CALLS && 2 * among_light >= heavy.len()
    }
}
