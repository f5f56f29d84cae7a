//! Whether work that no trace accounts for used a GPU.

use gpublame_telemetry::stats::{mean, median};
use gpublame_telemetry::text::{count, list, percent};
use gpublame_telemetry::time::{MINUTE, SECOND};
use gpublame_telemetry::{Field, Values};

use super::{Evidence, Slowdown, Verdict};
use crate::blame::{Cause, Confidence};
use crate::gpu::Reading;
use crate::reduce::Name;

/// A CUDA context alone takes about this much, so a new process takes at least as much.
const PROCESS_MIB: f64 = 256.0;
/// Utilisation that exceeds traced work by this much is someone else's.
const UNTRACED: f64 = 0.15;

impl Evidence<'_, '_> {
    /// The GPU's utilisation and the share that traces account for, if the first is clearly more.
    pub(super) fn untraced(&self, slow: &Slowdown) -> Option<(f64, f64)> {
        let util = mean(self.samples.iter().filter_map(Reading::busy))?;
        let at_samples =
            mean(self.samples.iter().map(|sample| self.watch.traced_share(self.gpu, sample)))?;
        // Both ways of counting, since samples may be stale and may be few.
        let traced =
            at_samples.max(self.watch.traced(self.gpu).share_of(slow.during.0, slow.during.1));
        let level =
            self.watch.usual_response(self.gpu).map_or(1.0, |usual| usual.overall.clamp(0.0, 1.0));
        let proves =
            !slow.sampled && !self.watch.is_mostly_untraced(self.gpu) && self.samples.len() >= 3;
        (proves && util - level * traced >= UNTRACED).then_some((util, level * traced))
    }

    /// Pods that no trace comes from, and that came to the GPU about when it slowed.
    pub(super) fn strangers(&self, slow: &Slowdown) -> Vec<&str> {
        let Some(entry) =
            self.watch.roster.gpus.get(self.gpu).filter(|_| !self.watch.traced_pods.is_empty())
        else {
            return vec![];
        };
        let before = slow.at_most.0 - 2 * MINUTE;
        let was_there = |pod: &Name| {
            entry.holds.iter().any(|hold| {
                hold.pod == *pod && hold.start_ns < before && hold.end_ns > before - 10 * MINUTE
            })
        };
        let holds = entry
            .holds
            .iter()
            .filter(|hold| hold.start_ns <= slow.during.1 && hold.end_ns >= slow.during.0);
        let mut pods: Vec<&str> = holds
            .filter(|hold| !self.watch.traced_pods.contains(&hold.pod) && !was_there(&hold.pod))
            .map(|hold| &*hold.pod)
            .collect();
        pods.sort_unstable();
        pods.dedup();
        pods
    }

    /// How much more memory was in use than just before and just after, where that is a step and
    /// not the slope of a leak.
    fn memory_steps(&self, slow: &Slowdown) -> [Option<f64>; 2] {
        let readings = self.watch.readings(self.gpu);
        let reach = (3 * readings.every_ns).max(30 * SECOND);
        let level = |samples: &[Reading]| {
            let used = || {
                samples.iter().filter_map(|sample| {
                    Some((sample.time_ns as f64, sample.get(Field::VramUsed)?))
                })
            };
            median(used().map(|at| at.0)).zip(median(used().map(|at| at.1)))
        };
        let (early, late) = self.samples.split_at(self.samples.len() / 2);
        let Some((early, late)) = level(early).or(level(late)).zip(level(late)) else {
            return [None, None];
        };
        let slope = (late.1 - early.1).abs() / (late.0 - early.0).max(SECOND as f64);
        let step = |inside: (f64, f64), outside: &[Reading]| {
            let outside = level(outside)?;
            let step = inside.1 - outside.1;
            (step >= PROCESS_MIB && step > 3.0 * slope * (inside.0 - outside.0).abs())
                .then_some(step)
        };
        let (before, after) = slow.at_most;
        [
            step(early, &readings.between(before - reach, before)),
            step(late, &readings.between(after, after + reach)),
        ]
    }

    pub(super) fn neighbour(&self, slow: &Slowdown) -> Option<Verdict> {
        let (label, util) = (&self.label, mean(self.samples.iter().filter_map(Reading::busy))?);
        let (untraced, strangers, [taken, freed]) =
            (self.untraced(slow), self.strangers(slow), self.memory_steps(slow));
        let whole = |share: f64| percent((share * 100.0).round() / 100.0);
        let mut signs = Vec::new();
        signs.extend(untraced.map(|(util, traced)| {
            format!("{label} was {} busy where traces account for {}", whole(util), whole(traced))
        }));
        // Another process can slow a GPU only by keeping it busy.
        if untraced.is_some() || util >= 0.85 {
            let given_back = if freed.is_some() { ", and were freed when it ended" } else { "" };
            signs.extend(taken.map(|mib| {
                format!(
                    "{} MiB more of the memory of {label} were taken when it began{given_back}",
                    count(mib as u64)
                )
            }));
            signs.extend(
                (!strangers.is_empty())
                    .then(|| format!("{} came to {label}, and sends no traces", list(&strangers))),
            );
        }
        let clock_known =
            self.median(Field::SmClock).is_some() || self.median(Field::Power).is_some();
        let sure = clock_known
            && (signs.len() >= 2
                || (taken.is_some() && freed.is_some())
                || untraced.is_some_and(|_| self.samples.len() >= 10));
        let next_step = match strangers.first() {
            Some(pod) => format!("Move {pod} off {label}."),
            None => format!(
                "Find the other process on {label} (`nvidia-smi pmon`), and move it or give it a GPU of its own."
            ),
        };
        (!signs.is_empty())
            .then(|| (Cause::NoisyNeighbour, Confidence::high_if(sure), list(&signs), next_step))
    }
}
