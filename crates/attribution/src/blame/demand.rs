//! What was asked of each model, second by second: by how many verifications, in how many calls, and how heavy.

use std::collections::BTreeMap;

use gpublame_telemetry::time::{MILLISECOND, MINUTE, SECOND, Window};
use gpublame_trace::Name;

use super::traffic::seconds;
use crate::context::HourContext;
use crate::rules::{Demand, Rate};
use crate::traces::{Call, HourTraces};
use gpublame_telemetry::stats::weighted_quantile;

/// The usual demand is the median of about so many runs with equal numbers of verifications, each with at least the second number.
const RUNS: f64 = 40.0;
const MIN_IN_RUN: f64 = 10.0;
/// With fewer runs before a window, those after it count too.
const MIN_RUNS: usize = 5;
/// A window is widened to this length, and further until it has so many stored verifications.
const MIN_WINDOW_NS: i64 = MINUTE;
const MAX_WIDENED_NS: i64 = 4 * MINUTE;
const MIN_VERIFICATIONS: f64 = 30.0;
/// Calls that are sent within this time are parts of one attempt.
const TOGETHER_NS: i64 = 5 * MILLISECOND;
/// No one call counts for more than this many times its usual work.
const MAX_WORK_RATIO: f64 = 20.0;

/// Sums over calls, weighted by their sampling except for `stored`.
#[derive(Debug, Default, Clone, Copy)]
struct Sums {
    calls: f64,
    first_attempts: f64,
    verifications: f64,
    stored: f64,
    /// Each call's work as a multiple of its baseline.
    work: f64,
}

impl Sums {
    fn plus(self, sign: f64, other: Sums) -> Sums {
        Sums {
            calls: self.calls + sign * other.calls,
            first_attempts: self.first_attempts + sign * other.first_attempts,
            verifications: self.verifications + sign * other.verifications,
            stored: self.stored + sign * other.stored,
            work: self.work + sign * other.work,
        }
    }
}

pub struct ModelDemand {
    /// From the second of its first call to that of its last.
    seen: Window,
    /// The sums up to the start of each of those seconds, and one more for their end.
    totals: Vec<Sums>,
    runs: Vec<(Window, Sums)>,
}

/// Each model's demand, by the time at which its calls were sent.
pub fn of(context: &HourContext) -> BTreeMap<Name, ModelDemand> {
    let reach = context.hour.reach(context.number);
    let mut models = Vec::from_iter(context.work.replicas.iter().map(|replica| &replica.model));
    models.sort();
    models.dedup();
    let mut bins = vec![vec![Sums::default(); (reach.length() / SECOND) as usize]; models.len()];
    let second =
        |time_ns: i64| reach.contains(time_ns).then(|| ((time_ns - reach.since) / SECOND) as usize);

    for hour in &context.hours {
        let model_of = Vec::from_iter(
            hour.sites.iter().map(|site| models.binary_search(&site.model.as_ref()?).ok()),
        );
        let mut last_traces = vec![usize::MAX; models.len()];
        for (index, trace) in
            hour.traces.iter().enumerate().filter(|(_, trace)| reach.contains(trace.start_ns))
        {
            let (calls, weight) =
                (&hour.calls[trace.calls()], context.query.weight(Some(trace.weight)));
            let retries = if calls.iter().any(is_wasted) { retries(hour, calls) } else { vec![] };
            for (at, call) in calls.iter().enumerate() {
                let Some((model, second)) =
                    model_of[call.site as usize].zip(second(call.start_ns - call.gap_ns))
                else {
                    continue;
                };
                let (sums, is_unsampled) =
                    (&mut bins[model][second], call.ignores_sampling && hour.has_unsampled_callers);
                let own_weight = if is_unsampled { 1.0 } else { weight };
                sums.calls += own_weight;
                sums.first_attempts +=
                    if retries.binary_search(&at).is_ok() { 0.0 } else { own_weight };
                if std::mem::replace(&mut last_traces[model], index) != index
                    && (trace.has_root || !is_unsampled)
                {
                    (sums.verifications, sums.stored) =
                        (sums.verifications + weight, sums.stored + 1.0);
                }
            }
        }
    }
    for replica in &context.work.replicas {
        let own = &mut bins[models.partition_point(|model| **model < replica.model)];
        for &id in &replica.calls {
            let (call, ratio) = (&context.work.served[id], context.work_ratio(id).unwrap_or(1.0));
            second(call.sent_ns)
                .into_iter()
                .for_each(|second| own[second].work += call.weight * ratio.min(MAX_WORK_RATIO));
        }
    }
    models
        .into_iter()
        .cloned()
        .zip(bins.iter().map(|bins| ModelDemand::of(reach.since, bins)))
        .collect()
}

fn is_wasted(call: &Call) -> bool {
    call.error || call.caller_failed
}

/// The indexes, in order, of a trace's calls that repeat an earlier one to the same model that was wasted.
fn retries(hour: &HourTraces, calls: &[Call]) -> Vec<usize> {
    let key = |at: usize| (&hour.site(calls[at].site).model, calls[at].start_ns - calls[at].gap_ns);
    let (mut in_order, mut found) = (Vec::from_iter(0..calls.len()), Vec::new());
    in_order.sort_by_key(|&at| key(at));
    for of_model in in_order.chunk_by(|&a, &b| key(a).0 == key(b).0) {
        let mut wasted = of_model.iter().filter(|&&at| is_wasted(&calls[at])).peekable();
        found.extend(of_model.iter().filter(|&&at| {
            wasted.next_if(|&&first| key(first).1 + TOGETHER_NS < key(at).1).is_some()
        }));
    }
    found.sort_unstable();
    found
}

impl ModelDemand {
    fn of(origin_ns: i64, bins: &[Sums]) -> ModelDemand {
        let first = bins.iter().position(|sums| sums.calls > 0.0).unwrap_or(0);
        let bins = &bins[first..=bins.iter().rposition(|sums| sums.calls > 0.0).unwrap_or(0)];
        let time = |second: usize| origin_ns + (first + second) as i64 * SECOND;
        let mut totals = vec![Sums::default()];
        bins.iter().for_each(|&sums| totals.push(totals[totals.len() - 1].plus(1.0, sums)));
        let (least, mut runs, mut start) =
            ((totals[bins.len()].stored / RUNS).max(MIN_IN_RUN), Vec::new(), 0);
        for end in 1..totals.len() {
            let sums = totals[end].plus(-1.0, totals[start]);
            if sums.stored >= least {
                runs.push((Window { since: time(start), until: time(end) }, sums));
                start = end;
            }
        }
        ModelDemand { seen: Window { since: time(0), until: time(bins.len()) }, totals, runs }
    }

    fn sums(&self, window: Window) -> Sums {
        let second = |time: i64| {
            (time.clamp(self.seen.since, self.seen.until) - self.seen.since + SECOND - 1) / SECOND
        };
        self.totals[second(window.until) as usize]
            .plus(-1.0, self.totals[second(window.since) as usize])
    }

    /// The calls of which spans are stored, in the whole seconds of a window. A busy second may hold hundreds.
    pub fn stored_calls(&self, Window { since, until }: Window) -> f64 {
        let sums = self.sums(Window { since, until: since.max(until.saturating_sub(SECOND - 1)) });
        sums.calls * sums.stored / sums.verifications.max(1.0)
    }

    /// Widens a window on both sides until its rates mean something.
    pub fn widened(&self, window: Window) -> Window {
        let to = |length_ns: i64| {
            window.widened((length_ns - window.length()).max(0) / 2).intersect(self.seen)
        };
        let lengths = (1..MAX_WIDENED_NS / MIN_WINDOW_NS).map(|times| to(times * MIN_WINDOW_NS));
        lengths
            .into_iter()
            .find(|&wider| self.sums(wider).stored >= MIN_VERIFICATIONS)
            .unwrap_or_else(|| to(MAX_WIDENED_NS))
    }

    /// The demand in a window, beside that which held for most of the time before it.
    pub fn during(&self, window: Window) -> Demand {
        let (now, before) =
            (self.sums(window), self.runs.partition_point(|(run, _)| run.until <= window.since));
        let runs = if before >= MIN_RUNS { &self.runs[..before] } else { &self.runs[..] };
        let both = |figure: fn(Sums, f64) -> f64| {
            let mut usual = Vec::from_iter(
                runs.iter().map(|&(run, sums)| (figure(sums, seconds(run)), seconds(run))),
            );
            usual.sort_by(|(a, _), (b, _)| a.total_cmp(b));
            let now = figure(now, seconds(window));
            Rate {
                now,
                usual: weighted_quantile(&usual, |(_, seconds)| *seconds, 0.5)
                    .map_or(now, |(usual, _)| *usual),
            }
        };
        Demand {
            verifications: both(|sums, seconds| sums.verifications / seconds),
            calls: both(|sums, seconds| sums.calls / seconds),
            calls_each: both(|sums, _| sums.first_attempts / sums.verifications.max(1.0)),
            tries_each: both(|sums, _| sums.calls / sums.first_attempts.max(1.0)),
            work_each: both(|sums, _| sums.work / sums.calls.max(1.0)),
            stored: now.stored,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_moment_that_touches_a_busy_second_does_not_hold_its_calls() {
        let second = Sums { calls: 200.0, verifications: 50.0, stored: 50.0, ..Sums::default() };
        let demand = ModelDemand::of(0, &[second; 10]);
        let calls = |since_ms, until_ms| {
            demand.stored_calls(Window {
                since: since_ms * MILLISECOND,
                until: until_ms * MILLISECOND,
            })
        };
        assert_eq!([calls(1990, 2010), calls(1990, 3010), calls(2000, 4000)], [0.0, 200.0, 400.0]);
    }
}
