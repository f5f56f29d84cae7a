//! The one comparison: how much of a call's time in a queue would have gone if one factor had been put back.
//!
//! A replica's calls are played through the model of its pool twice, as they were and with one slowdown
//! or shift undone. A replay runs on until the queue has drained, so a backlog belongs to what built it.
//! Where the first replay misses what was seen, as under sampling, only the work that the factor added is counted.

mod line;
mod model;
mod undo;

use std::cell::LazyCell;
use std::collections::BTreeMap;

use gpublame_telemetry::stats::IntervalSet;
use gpublame_telemetry::time::{MINUTE, Window, ms};
use index_vec::IndexVec;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::context::HourContext;
use crate::finding::Finding;
use crate::history::Factor;
use crate::replicas::CallIndex;
use crate::slowdowns::{SlowdownIndex, Symptom};
use crate::thresholds::UNDERSIZED_UTIL;
use line::Line;
use model::PoolModel;

/// A call that lost less than this share of the budget to other calls, and less than its own work, is not looked into.
const NEGLIGIBLE_SHARE: f64 = 0.02;
/// A suspect that cures this share of a queue explains all of it.
const EXPLAINED: f64 = 0.9;
/// Where nothing moved, a pool's fullness is read over stretches of the clock of this length.
const STRETCH_NS: i64 = 5 * MINUTE;

/// Something that moved.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Suspect {
    Slowdown(SlowdownIndex),
    /// Its index among the context's shifts.
    Shift(usize),
}

/// What undoing a suspect would have done for one call.
#[derive(Debug, Clone, Copy)]
pub struct Cure {
    pub suspect: Suspect,
    /// The share of the call's time in the queue that would have gone.
    pub share: f64,
    /// The work that the suspect had put into that queue.
    pub added_ms: f64,
    /// The replay of what happened gave the queue that was seen.
    pub is_replayed: bool,
}

/// How full a pool was, and how many replicas would have kept the objective.
#[derive(Debug, Clone, Copy)]
pub struct Fullness {
    pub utilisation: f64,
    pub replicas_needed: Option<usize>,
}

/// The replay of one pool.
#[derive(Default)]
pub struct Replay {
    cures: FxHashMap<CallIndex, SmallVec<[Cure; 2]>>,
    /// For each shift of demand that cost time.
    replicas_needed: BTreeMap<usize, usize>,
    /// By stretch.
    fullness: BTreeMap<i64, Fullness>,
}

/// The findings of the hour's slowdowns.
pub type Findings = IndexVec<SlowdownIndex, Finding>;

/// The time that a call lost to other calls. Slow work that only follows from load is part of it.
pub fn queued_ms(context: &HourContext, findings: &Findings, id: CallIndex) -> f64 {
    let Some(usual) = &context.usual[id] else { return 0.0 };
    let overrun = usual.overrun(&context.work.served[id]);
    let slowdown = context.slowdown_of(id, Symptom::Gpu);
    let is_from_load = slowdown.is_some_and(|slowdown| findings[slowdown].follows_from_load);
    let standing = usual
        .standing
        .iter()
        .filter(|(change, _)| context.reference.changes[*change].finding.follows_from_load);
    overrun.waited
        + overrun.crowded
        + if is_from_load { overrun.gpu } else { 0.0 }
        + standing.map(|(_, ms)| ms).sum::<f64>()
}

impl Replay {
    /// Replays the queues of the calls that were sent to the pool with some index at some times.
    pub fn of(
        context: &HourContext,
        findings: &Findings,
        index: usize,
        times: &IntervalSet,
    ) -> Replay {
        let (work, mut replay) = (&context.work, Replay::default());
        let pool = &work.pools[index];
        let least_ms = NEGLIGIBLE_SHARE * ms(context.query.budget_ns);
        // The calls are asked in the order in which they lie in memory, which is not the pool's order.
        let mut wanted = vec![false; pool.calls.len()];
        for &id in pool.replicas.iter().flat_map(|&replica| &work.replicas[replica].calls) {
            wanted[work.place(id)] = context.usual[id].as_ref().is_some_and(|usual| {
                queued_ms(context, findings, id) >= least_ms.min(usual.work())
                    && times.contains(work.served[id].trace_start_ns)
            });
        }
        if !wanted.contains(&true) {
            return replay;
        }
        let model = PoolModel::learn(context, pool, findings);
        let undoings = undo::of_pool(context, findings, index);
        for &replica in &pool.replicas {
            let line = LazyCell::new(|| Line::of(&model, replica, findings, &wanted));
            for undoing in undoings.iter().filter(|undoing| undoing.reaches(replica)) {
                for (call, cure) in line.cures(undoing) {
                    // Of two replays for one suspect, the later speaks.
                    let cures = replay.cures.entry(call).or_default();
                    let stands_alone = undoing.comes_after && cure.share >= EXPLAINED;
                    cures.retain(|known| known.suspect != cure.suspect && !stands_alone);
                    cures.push(cure);
                }
            }
        }
        replay.size(&model, &wanted);
        replay
    }

    /// Finds the replicas that the shifts of demand needed, and how full the pool was where nothing explains a queue.
    fn size(&mut self, model: &PoolModel, wanted: &[bool]) {
        let PoolModel { context, pool, .. } = model;
        let mut shifts = BTreeMap::new();
        for place in (0..wanted.len()).filter(|&place| wanted[place]) {
            for cure in self.cures(pool.calls[place]) {
                if let Suspect::Shift(at) = cure.suspect {
                    shifts.insert(at, &context.shifts[at]);
                }
            }
            let stretch = pool.sent_ns[place].div_euclid(STRETCH_NS);
            let is_explained =
                self.cures(pool.calls[place]).iter().any(|cure| cure.share >= EXPLAINED);
            self.fullness.entry(stretch).or_insert_with(|| {
                let utilisation = model.utilisation(window_of(stretch));
                Fullness { utilisation, replicas_needed: None }
            });
            if let Some(fullness) = self.fullness.get_mut(&stretch)
                && !is_explained
                && fullness.utilisation >= UNDERSIZED_UTIL
                && fullness.replicas_needed.is_none()
            {
                fullness.replicas_needed =
                    Some(model.replicas_needed(window_of(stretch)).unwrap_or(0));
            }
        }
        shifts
            .retain(|_, shift| matches!(shift.moved.factor, Factor::Requests | Factor::CallsEach));
        for (at, shift) in shifts {
            self.replicas_needed
                .extend(model.replicas_needed(shift.during).map(|needed| (at, needed)));
        }
    }

    pub fn cures(&self, call: CallIndex) -> &[Cure] {
        self.cures.get(&call).map_or(&[], |cures| cures)
    }

    pub fn replicas_needed(&self, shift: usize) -> Option<usize> {
        self.replicas_needed.get(&shift).copied()
    }

    pub fn fullness(&self, time_ns: i64) -> Option<Fullness> {
        let own = self.fullness.get(&time_ns.div_euclid(STRETCH_NS))?;
        Some(Fullness { replicas_needed: own.replicas_needed.filter(|&needed| needed > 0), ..*own })
    }
}

/// A stretch, with half of each of its neighbours.
fn window_of(stretch: i64) -> Window {
    Window { since: stretch * STRETCH_NS, until: (stretch + 1) * STRETCH_NS }
        .widened(STRETCH_NS / 2)
}
