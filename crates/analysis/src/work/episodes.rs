//! The stretches in which a replica worked slower than it should.
//!
//! One slow call may be a large input, and one GPU sample covers only a second. So neighbouring
//! calls are weighed together, and the samples are then read over the whole stretch.

use std::ops::Range;

use gpublame_telemetry::time::MINUTE;

use super::baseline::Usuals;
use super::{Replica, Work};
use gpublame_telemetry::stats::median;

/// The least slowdown that counts.
const LEAST_RATIO: f64 = 1.15;
/// How many standard errors above the usual a stretch must lie. Chance gives that about once in
/// ten thousand calls.
const SIGNIFICANCE: f64 = 4.0;
/// Steady models would otherwise make an episode of every hiccup.
const LEAST_SPREAD: f64 = 0.08;
/// The most that one call weighs, and how far the running score may fall before a stretch has ended.
const MOST_WEIGHT: f64 = 2.0;
const MOST_RELAPSE: f64 = 4.0;
/// Calls further apart than this say nothing of the time between them.
const LONGEST_GAP_NS: i64 = 10 * MINUTE;

/// What was slow.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Symptom {
    /// GPU work, or all work where spans do not tell the two apart.
    Gpu,
    Host,
    /// The version, against the one before it.
    Version,
}

#[derive(Debug, Clone)]
pub struct Episode {
    pub replica: usize,
    pub symptom: Symptom,
    /// Its places in the replica's list of calls.
    pub calls: Range<usize>,
    /// From the first slow call's start to the last one's end.
    pub during: (i64, i64),
    /// From the healthy call before it to the one after it: the fault lies within.
    pub at_most: (i64, i64),
    /// How many times its usual length the slow part took, and that length.
    pub ratio: f64,
    pub usual_ms: f64,
    /// The share of the replica's time that the slowness cost.
    pub loss: f64,
}

/// A call's slow part and usual part in milliseconds, and the spread to expect of their ratio.
struct Comparison {
    place: usize,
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

/// The episodes of every replica. `usual` is by call.
pub fn find(work: &Work, usual: &Usuals) -> Vec<Episode> {
    let mut episodes = Vec::new();
    for (at, replica) in work.replicas.iter().enumerate() {
        let has_slower_version = replica
            .calls
            .iter()
            .any(|&call| usual[call].as_ref().is_some_and(|usual| usual.before.is_some()));
        for symptom in [Symptom::Gpu, Symptom::Host]
            .into_iter()
            .chain(has_slower_version.then_some(Symptom::Version))
        {
            let compare = |(place, &call): (usize, &usize)| {
                let (call, usual) = (&work.served[call], usual[call].as_ref()?);
                let (actual, usual, rest, spread) = match symptom {
                    Symptom::Gpu => (call.alone_ms, usual.alone.ms, 0.0, usual.alone.spread),
                    // Host work that triples from 1 ms is nothing, so it is weighed within the call.
                    Symptom::Host => (
                        call.host_ms,
                        usual.host.ms,
                        usual.gpu,
                        usual.host.spread * usual.host.ms / usual.work(),
                    ),
                    Symptom::Version => (
                        usual.work(),
                        usual.before.as_ref().map_or(usual.work(), |before| before.1),
                        0.0,
                        0.0,
                    ),
                };
                let stopped_early = call.error && actual < usual;
                // `rest` is what the rest of its work usually takes, where the ratio is that of all its work.
                let ratio: f64 = (actual + rest).max(1e-3) / (usual + rest).max(1e-3);
                (!stopped_early).then(|| Comparison {
                    place,
                    actual,
                    usual,
                    spread: spread.max(LEAST_SPREAD),
                    ratio: ratio as f32,
                })
            };
            let mut comparisons = Vec::with_capacity(replica.calls.len());
            comparisons.extend(replica.calls.iter().enumerate().filter_map(compare));
            // A batch is one observation, however many calls it holds.
            let left_gpu =
                |comparison: &Comparison| work.served[replica.calls[comparison.place]].on_gpu.1;
            comparisons.dedup_by(|next, kept| left_gpu(next) == left_gpu(kept));
            let start =
                |comparison: &Comparison| work.served[replica.calls[comparison.place]].start_ns;
            for near in comparisons.chunk_by(|a, b| start(b) - start(a) <= LONGEST_GAP_NS) {
                episodes.extend(
                    slow_stretches(near)
                        .into_iter()
                        .map(|slow| describe(work, usual, (at, replica), symptom, slow)),
                );
            }
        }
    }
    episodes
}

/// The stretches of highest score, where a call scores by how clearly it is slow.
fn slow_stretches(all: &[Comparison]) -> Vec<&[Comparison]> {
    let mut found = Vec::new();
    let mut first = 0;
    while let Some(quick) = all[first..].iter().position(|call| call.ratio > LEAST_RATIO as f32) {
        first += quick;
        let (mut score, mut peak, mut end) = (0.0, 0.0, first);
        for (at, call) in all.iter().enumerate().skip(first) {
            let threshold = LEAST_RATIO.ln().max(call.spread / 2.0);
            score +=
                ((call.log_ratio() - threshold) / call.spread).clamp(-MOST_WEIGHT, MOST_WEIGHT);
            if score > peak {
                (peak, end) = (score, at + 1);
            }
            if score <= 0.0 || score < peak - MOST_RELAPSE {
                break;
            }
        }
        if end == first {
            first += 1;
            continue;
        }
        let stretch = trimmed(&all[first..end]);
        let evidence: f64 = stretch.iter().map(|call| call.log_ratio() / call.spread).sum();
        if !stretch.is_empty() && evidence >= SIGNIFICANCE * (stretch.len() as f64).sqrt() {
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
    work: &Work,
    usual: &Usuals,
    (at, replica): (usize, &Replica),
    symptom: Symptom,
    slow: &[Comparison],
) -> Episode {
    let call = |place: usize| &work.served[replica.calls[place]];
    let (first, last) = (slow[0].place, slow[slow.len() - 1].place);
    let batch_mates = (last + 1..replica.calls.len())
        .take_while(|&place| call(place).on_gpu.1 == call(last).on_gpu.1);
    let calls = first..last + 1 + batch_mates.count();
    let during = (
        call(first).start_ns,
        calls.clone().map(|place| call(place).end_ns).max().unwrap_or_default(),
    );
    let before = first.checked_sub(1).map_or(during.0, |place| call(place).end_ns.min(during.0));
    let after = if calls.end < replica.calls.len() {
        call(calls.end).start_ns.max(during.1)
    } else {
        during.1
    };

    let (mut taken, mut lost) = (0.0, 0.0);
    for comparison in slow {
        let (call, usual) =
            (call(comparison.place), usual[replica.calls[comparison.place]].as_ref());
        taken += call.work_ms();
        lost += match (symptom, usual) {
            // A slow GPU is shared more, and that is its slowness's doing too.
            (Symptom::Gpu, Some(usual)) => call.gpu_ms - usual.gpu.max(usual.alone.ms),
            (Symptom::Version, _) => call.work_ms() * (1.0 - comparison.usual / comparison.actual),
            _ => comparison.actual - comparison.usual,
        };
    }
    Episode {
        replica: at,
        symptom,
        calls,
        during,
        at_most: (before.max(during.0 - LONGEST_GAP_NS), after.min(during.1 + LONGEST_GAP_NS)),
        ratio: median(slow.iter().map(|call| call.actual / call.usual.max(1e-3))).unwrap_or(1.0),
        usual_ms: median(slow.iter().map(|call| call.usual)).unwrap_or(0.0),
        loss: (lost / taken.max(1e-3)).clamp(0.0, 1.0),
    }
}
