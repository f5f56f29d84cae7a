//! Whether some of a model's calls needed more work than the others that ran beside them.
//!
//! A slow GPU slows every call on it. So calls are compared within their replica, where only their inputs differ.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_telemetry::stats::{fraction, mean};
use gpublame_telemetry::time::{MINUTE, Window};

use crate::context::HourContext;
use crate::replicas::CallIndex;
use crate::rules::{HeavyValue, Inputs};
use crate::thresholds::*;
use crate::traces::is_an_outcome;
use gpublame_pool::ReplicaIndex;

/// About so many of a window's calls are compared.
const MAX_CALLS: usize = 600;
/// The calls of this long before the window show how its attributes usually differ.
const BEFORE_NS: i64 = 15 * MINUTE;

/// How the calls with one value of an attribute differ from the others.
#[derive(Default, Clone, Copy)]
struct Contrast {
    share: f64,
    /// The difference of the mean logarithms of their work, and that in standard errors.
    log_ratio: f64,
    errors: f64,
}

impl HourContext<'_> {
    /// A call's work as a multiple of its baseline, for its batch's size and with its GPU to itself.
    #[inline]
    pub(super) fn work_ratio(&self, id: CallIndex) -> Option<f64> {
        let (call, usual) = (&self.work.served[id], self.usual[id].as_ref()?);
        (!call.error).then(|| call.alone_ms.max(1e-3) / usual.alone.ms.max(1e-3))
    }

    pub(super) fn inputs(&self, replicas: &[ReplicaIndex], during: Window) -> Option<Inputs> {
        let before = self.contrasts(
            replicas,
            Window { since: during.since - BEFORE_NS, until: during.since - MINUTE },
        );
        let has_grown = |(label, now): &((&String, &String), Contrast)| {
            let before = before.get(label).copied().unwrap_or_default();
            let is_more_common = now.share >= TRAFFIC_ROSE * TRAFFIC_ROSE * before.share;
            now.errors >= HEAVY_STANDARD_ERRORS
                && now.log_ratio - if is_more_common { 0.0 } else { before.log_ratio }
                    >= HEAVY_CONTRAST.ln()
        };
        let heavy = self
            .contrasts(replicas, during)
            .into_iter()
            .filter(has_grown)
            .max_by(|(_, a), (_, b)| a.errors.total_cmp(&b.errors));
        let value = heavy.map(|((key, value), now)| HeavyValue {
            key: key.clone(),
            value: value.clone(),
            share: now.share,
        });
        let mixed = replicas.iter().filter(|&&replica| self.is_mixed(replica, during)).count();
        (value.is_some() || (mixed > 0 && 2 * mixed > replicas.len()))
            .then_some(Inputs { value, mixed_replicas: mixed })
    }

    fn calls_in(&self, replica: ReplicaIndex, window: Window) -> &[CallIndex] {
        let replica = &self.work.replicas[replica];
        let turns = self.work.turns(replica, window);
        &replica.calls[turns.start..turns.end.max(turns.start)]
    }

    fn contrasts(
        &self,
        replicas: &[ReplicaIndex],
        window: Window,
    ) -> BTreeMap<(&String, &String), Contrast> {
        let step =
            replicas.iter().map(|&replica| self.calls_in(replica, window).len()).sum::<usize>()
                / MAX_CALLS
                + 1;
        let (mut sums, mut count, mut squares) = (BTreeMap::<_, (usize, f64)>::new(), 0, 0.0);
        for &replica in replicas {
            let calls = self
                .calls_in(replica, window)
                .iter()
                .step_by(step)
                .filter_map(|&id| Some((id, self.work_ratio(id)?.ln())));
            let level = mean(calls.clone().map(|(_, log)| log)).unwrap_or(0.0);
            for (id, log) in calls {
                let call = &self.work.served[id];
                let hour = self.hours[usize::from(call.hour)];
                // A resource describes a process, and no input.
                let sets = hour
                    .labels_of(&hour.traces[call.trace as usize])
                    .filter(|set| !set.contains_key("service.name"));
                for label in
                    BTreeSet::from_iter(sets.flatten().filter(|(key, _)| !is_an_outcome(key)))
                {
                    let (calls, sum) = sums.entry(label).or_default();
                    (*calls, *sum) = (*calls + 1, *sum + log - level);
                }
                (count, squares) = (count + 1, squares + (log - level).powi(2));
            }
        }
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
        let is_common = |(with, _): &(usize, f64)| (*with).min(count - with) >= MIN_SLOW_CALLS;
        sums.into_iter()
            .filter(|(_, sums)| is_common(sums))
            .map(|(label, sums)| (label, contrast(sums)))
            .collect()
    }

    /// Whether a replica had several heavy calls, and most of them right beside light ones.
    fn is_mixed(&self, replica: ReplicaIndex, during: Window) -> bool {
        let calls = self.calls_in(replica, during);
        let is_timed = |&&id: &&CallIndex| {
            let call = &self.work.served[id];
            (call.weight == 1.0 || call.wait_measured)
                && self.work.pauses_in(&self.work.replicas[replica], call.working()).is_empty()
        };
        let ratios = Vec::from_iter(
            calls[calls.len().saturating_sub(MAX_CALLS)..]
                .iter()
                .filter(is_timed)
                .filter_map(|&id| self.work_ratio(id)),
        );
        let heavy = Vec::from_iter(ratios.windows(3).filter(|three| three[1] >= HEAVY_CALL));
        let among_light = heavy.iter().filter(|three| three[0].min(three[2]) <= LIGHT_CALL).count();
        among_light >= MIN_SLOW_CALLS && 2 * among_light >= heavy.len()
    }
}
