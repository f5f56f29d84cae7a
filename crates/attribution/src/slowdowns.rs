//! The intervals in which a replica worked slower than its baseline, found with a clipped CUSUM.
//!
//! One slow call may be a large input, and one GPU sample covers only a second. So neighbouring
//! calls are weighed together, and the samples are then read over the whole interval.

use crate::replicas::{CallIndex, Replica};
use gpublame_telemetry::stats::union;
use std::ops::Range;

use gpublame_telemetry::stats::median;
use gpublame_telemetry::time::{Window, ms};

use crate::baseline::CallBaselines;
use crate::history::{CallBaseline, Factor, Reference, Target};
use crate::replicas::ReplicaCalls;
use crate::shifts::Shift;
use crate::thresholds::*;
use gpublame_pool::{ReplicaIndex, ServedCall};

index_vec::define_index_type! {
    /// An index among an hour's slowdowns, which are in the order of their replicas.
    pub struct SlowdownIndex = u32;
}

/// What was slow.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub enum Symptom {
    /// GPU work, or all work where spans do not tell the two apart.
    #[default]
    Gpu,
    Host,
    /// The release, against the one before it.
    Version,
    /// Everything, since the process stood still.
    Pause,
}

#[derive(Debug, Clone)]
pub struct Slowdown {
    pub replica: ReplicaIndex,
    pub symptom: Symptom,
    /// Its turns in the replica's list of calls.
    pub calls: Range<usize>,
    /// From the first slow call's start to the last one's end.
    pub during: Window,
    /// From the healthy call before it to the one after it: the fault lies within.
    pub bounds: Window,
    /// How many times its usual length the slow part took, and that length.
    pub ratio: f64,
    pub usual_ms: f64,
    /// The share of the replica's time that the slowness cost.
    pub loss: f64,
    /// The index in the reference of the lasting change that it is. Other slowdowns are on top of such a one.
    pub change: Option<usize>,
    /// Only the time of calls that ran side by side shows it, and not their shares of the GPU.
    pub is_in_parallel: bool,
}

/// A call's slow part and usual part in milliseconds, and the spread to expect of their ratio.
struct Comparison {
    turn: usize,
    actual: f64,
    usual: f64,
    spread: f64,
    ratio: f32,
}

impl Comparison {
    fn log_ratio(&self) -> f64 {
        self.ratio.ln().into()
    }
}

/// The slowdowns of every replica.
pub fn find(work: &ReplicaCalls, usual: &CallBaselines, reference: &Reference) -> Vec<Slowdown> {
    let mut slowdowns = Vec::new();
    for (id, replica) in work.replicas.iter_enumerated() {
        let pauses = work.pauses_in(replica, Window::ALL);
        slowdowns.extend(pauses.iter().filter_map(|&pause| of_pause(work, usual, id, pause)));
        slowdowns.extend(search(work, usual, id, Symptom::Gpu, |call, usual| {
            Some(Compared {
                actual: call.alone_ms,
                usual: usual.alone.ms,
                rest: 0.0,
                spread: usual.alone.spread,
            })
        }));
        // Host work that triples from 1 ms is nothing, so it is weighed within the call.
        slowdowns.extend(search(work, usual, id, Symptom::Host, |call, usual| {
            let spread = usual.host.spread * usual.host.ms / usual.work();
            call.split.then_some(Compared {
                actual: call.host_ms,
                usual: usual.host.ms,
                rest: usual.gpu,
                spread,
            })
        }));
        slowdowns.extend(
            (0..reference.changes.len())
                .filter_map(|change| of_change(work, usual, reference, id, change)),
        );
    }
    slowdowns
}

/// A replica that runs calls side by side holds more of them at once when it slows down, so that each
/// call's share of the GPU looks as usual. Where its load has not moved, the overlap is no cause.
pub fn in_parallel(
    work: &ReplicaCalls,
    usual: &CallBaselines,
    known: &[Slowdown],
    shifts: &[Shift],
) -> Vec<Slowdown> {
    let mut found = Vec::new();
    for (id, replica) in work.replicas.iter_enumerated().filter(|(_, replica)| replica.overlaps) {
        let shares_it = |other: &Replica| {
            std::ptr::eq(other, replica)
                || (replica.join.gpu().is_some() && other.join.gpus == replica.join.gpus)
        };
        let slow = known
            .iter()
            .filter(|own| own.change.is_none() && shares_it(&work.replicas[own.replica]));
        let moved = shifts.iter().filter(|shift| {
            work.pools[shift.pool].replicas.iter().any(|&other| shares_it(&work.replicas[other]))
        });
        let explained = union(slow.map(|own| own.during).chain(moved.map(|shift| shift.during)));
        let all = search(work, usual, id, Symptom::Gpu, |call, usual| {
            let runs_in_parallel = call.batch == 1 && usual.alone.ms < PARALLEL_SHARE * usual.gpu;
            runs_in_parallel.then_some(Compared {
                actual: call.gpu_ms,
                usual: usual.gpu,
                rest: 0.0,
                spread: usual.alone.spread,
            })
        });
        let stands_alone = |own: &Slowdown| {
            own.ratio >= SLOW_IN_PARALLEL
                && own.during.length() >= PARALLEL_NS
                && explained.share_of(own.during.since, own.during.until) < PARALLEL_EXPLAINED
        };
        found.extend(
            all.into_iter()
                .filter(stands_alone)
                .map(|own| Slowdown { is_in_parallel: true, ..own }),
        );
    }
    found
}

/// A part of a call's work in milliseconds, beside what it should take. `rest` is what the rest of its work
/// usually takes, where the ratio is that of all its work.
struct Compared {
    actual: f64,
    usual: f64,
    rest: f64,
    spread: f64,
}

/// The slowdowns in one part of a replica's work.
fn search(
    work: &ReplicaCalls,
    usual: &CallBaselines,
    id: ReplicaIndex,
    symptom: Symptom,
    compare: impl Fn(&ServedCall, &CallBaseline) -> Option<Compared>,
) -> Vec<Slowdown> {
    let replica = &work.replicas[id];
    let call = |turn: usize| &work.served[replica.calls[turn]];
    let comparison = |turn: usize| {
        let Compared { actual, usual, rest, spread } =
            compare(call(turn), usual[replica.calls[turn]].as_ref()?)?;
        let stopped_early = call(turn).error && actual < usual;
        let ratio = ((actual + rest).max(1e-3) / (usual + rest).max(1e-3)) as f32;
        let was_paused = !work.pauses_in(replica, call(turn).working()).is_empty();
        (!stopped_early && !was_paused).then_some(Comparison {
            turn,
            actual,
            usual,
            spread: spread.max(MIN_SPREAD),
            ratio,
        })
    };
    let mut all = Vec::with_capacity(replica.calls.len());
    all.extend((0..replica.calls.len()).filter_map(comparison));
    // A batch is one observation, however many calls it holds.
    all.dedup_by_key(|own| call(own.turn).on_gpu.until);
    let runs =
        all.chunk_by(|a, b| call(b.turn).start_ns - call(a.turn).start_ns <= LONGEST_CALL_GAP_NS);
    runs.flat_map(cusum).map(|slow| describe(work, usual, id, symptom, slow)).collect()
}

/// A lasting change, as a slowdown of those of a replica's calls that it is blamed for.
fn of_change(
    work: &ReplicaCalls,
    usual: &CallBaselines,
    reference: &Reference,
    id: ReplicaIndex,
    at: usize,
) -> Option<Slowdown> {
    let replica = &work.replicas[id];
    let change =
        Some(&reference.changes[at]).filter(|change| change.pool() == Some(&replica.pool))?;
    let share = |call: &CallIndex| {
        let usual = usual[*call].as_ref()?;
        usual.standing.iter().find(|(own, _)| *own == at).map(|(_, ms)| (*ms, ms / usual.work()))
    };
    let first = replica.calls.iter().position(|call| share(call).is_some())?;
    let last = replica.calls.iter().rposition(|call| share(call).is_some())?;
    let (extra_ms, loss) = share(&replica.calls[last])?;
    let during = Window {
        since: work.served[replica.calls[first]].start_ns,
        until: work.served[replica.calls[last]].end_ns,
    };
    let symptom = match change.target {
        Target::Work { releases: Some(_), .. } => Symptom::Version,
        _ if change.factor == Factor::HostWork => Symptom::Host,
        _ => Symptom::Gpu,
    };
    Some(Slowdown {
        replica: id,
        symptom,
        calls: first..last + 1,
        during,
        bounds: during,
        ratio: 1.0 + extra_ms / change.before.max(1e-3),
        usual_ms: change.before,
        loss,
        change: Some(at),
        is_in_parallel: false,
    })
}

/// A pause as a slowdown of the calls that a replica had in hand, or began as it ended.
fn of_pause(
    work: &ReplicaCalls,
    usual: &CallBaselines,
    id: ReplicaIndex,
    pause: Window,
) -> Option<Slowdown> {
    let replica = &work.replicas[id];
    let next = work.turns(replica, Window { since: pause.until, ..Window::ALL }).start;
    let in_hand = replica.calls[..next]
        .iter()
        .rev()
        .take_while(|&&call| work.served[call].end_ns >= pause.until)
        .count();
    let calls = next - in_hand..replica.calls.len().min(next + 1);
    let usual_ms = usual[*replica.calls[calls.clone()].first()?].as_ref()?.work();
    let ratio = 1.0 + ms(pause.length()) / usual_ms;
    Some(Slowdown {
        replica: id,
        symptom: Symptom::Pause,
        calls,
        during: pause,
        bounds: pause,
        ratio,
        usual_ms,
        loss: 1.0,
        change: None,
        is_in_parallel: false,
    })
}

/// The runs of calls in which the cumulative sum of their slowness peaks, where that is beyond chance.
fn cusum(all: &[Comparison]) -> Vec<&[Comparison]> {
    let mut found = Vec::new();
    let mut first = 0;
    while let Some(quick) = all[first..].iter().position(|call| call.ratio > SLOW_RATIO as f32) {
        first += quick;
        let (mut score, mut peak, mut end) = (0.0, 0.0, first);
        for (at, call) in all.iter().enumerate().skip(first) {
            let threshold = SLOW_RATIO.ln().max(call.spread / 2.0);
            score += ((call.log_ratio() - threshold) / call.spread).clamp(-CUSUM_CLIP, CUSUM_CLIP);
            if score > peak {
                (peak, end) = (score, at + 1);
            }
            if score <= 0.0 || score < peak - CUSUM_RELAPSE {
                break;
            }
        }
        if end == first {
            first += 1;
            continue;
        }
        let stretch = trimmed(&all[first..end]);
        let evidence: f64 = stretch.iter().map(|call| call.log_ratio() / call.spread).sum();
        if !stretch.is_empty() && evidence >= SLOW_STANDARD_ERRORS * (stretch.len() as f64).sqrt() {
            found.push(stretch);
        }
        first = end;
    }
    found
}

/// Drops the calls at both ends that are nearer to the usual than to the stretch's own level.
fn trimmed(stretch: &[Comparison]) -> &[Comparison] {
    let half = median(stretch.iter().map(|call| call.log_ratio())).unwrap_or(0.0) / 2.0;
    let belongs = |call: &Comparison| call.log_ratio() >= half;
    match stretch.iter().position(belongs).zip(stretch.iter().rposition(belongs)) {
        Some((first, last)) => &stretch[first..=last],
        None => &[],
    }
}

fn describe(
    work: &ReplicaCalls,
    usual: &CallBaselines,
    id: ReplicaIndex,
    symptom: Symptom,
    slow: &[Comparison],
) -> Slowdown {
    let replica = &work.replicas[id];
    let call = |turn: usize| &work.served[replica.calls[turn]];
    let (first, last) = (slow[0].turn, slow[slow.len() - 1].turn);
    let rest_of_batch = (last + 1..replica.calls.len())
        .take_while(|&turn| call(turn).on_gpu.until == call(last).on_gpu.until);
    let calls = first..last + 1 + rest_of_batch.count();
    let until = calls.clone().map(|turn| call(turn).end_ns).max().unwrap_or_default();
    let during = Window { since: call(first).start_ns, until };
    let before =
        first.checked_sub(1).map_or(during.since, |turn| call(turn).end_ns.min(during.since));
    let after = if calls.end < replica.calls.len() {
        call(calls.end).start_ns.max(during.until)
    } else {
        during.until
    };

    let (mut taken, mut lost) = (0.0, 0.0);
    for comparison in slow {
        let (call, usual) = (call(comparison.turn), usual[replica.calls[comparison.turn]].as_ref());
        taken += call.work_ms();
        lost += match (symptom, usual) {
            // A slow GPU is shared more, and that is its slowness's doing too.
            (Symptom::Gpu, Some(usual)) => call.gpu_ms - usual.gpu.max(usual.alone.ms),

            _ => comparison.actual - comparison.usual,
        };
    }
    Slowdown {
        replica: id,
        symptom,
        calls,
        during,
        bounds: Window { since: before, until: after }
            .intersect(during.widened(LONGEST_CALL_GAP_NS)),
        ratio: median(slow.iter().map(|call| call.actual / call.usual.max(1e-3))).unwrap_or(1.0),
        usual_ms: median(slow.iter().map(|call| call.usual)).unwrap_or(0.0),
        loss: (lost / taken.max(1e-3)).clamp(0.0, 1.0),
        change: None,
        is_in_parallel: false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first and last turn of each slowdown among calls that took these multiples of their baseline.
    fn found(runs: &[(usize, f32)]) -> Vec<(usize, usize)> {
        let ratios = runs.iter().flat_map(|&(count, ratio)| std::iter::repeat_n(ratio, count));
        let calls = Vec::from_iter(ratios.enumerate().map(|(turn, ratio)| Comparison {
            turn,
            actual: 0.0,
            usual: 0.0,
            spread: 0.1,
            ratio,
        }));
        cusum(&calls).iter().map(|slow| (slow[0].turn, slow[slow.len() - 1].turn)).collect()
    }

    #[test]
    fn a_mild_slowdown_needs_many_calls_and_a_milder_one_is_none() {
        assert_eq!(found(&[(5, 1.0), (8, 1.16), (5, 1.0)]), [(5, 12)]);
        assert_eq!(found(&[(5, 1.0), (7, 1.16), (5, 1.0)]), []);
        assert_eq!(found(&[(500, 1.14)]), []);
    }

    #[test]
    fn a_short_recovery_does_not_end_a_slowdown() {
        assert_eq!(found(&[(9, 2.0), (2, 1.0), (9, 2.0)]), [(0, 19)]);
        assert_eq!(found(&[(9, 2.0), (3, 1.0), (9, 2.0)]), [(0, 8), (12, 20)]);
    }
}
