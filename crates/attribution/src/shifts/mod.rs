//! The stretches in which a factor of a pool's load moved from its reference by more than chance.
//!
//! ```text
//! a replica's load = requests a second × calls each × attempts each × its share × work for a call
//! ```
//!
//! That a factor moved does not make it a cause. [`crate::replay`] decides that. The work of one replica
//! is in [`crate::slowdowns`].

mod demand;
mod inputs;
mod rises;
mod supply;

use gpublame_pool::ServedCall;
use gpublame_telemetry::time::{SECOND, Window};

use rises::Observation;
pub(crate) use rises::deviations;

use rayon::prelude::*;

use crate::baseline::CallBaselines;
use crate::gpu::GpuUsage;
use crate::history::{Change, Factor, PoolReference, Reference};
use crate::replicas::{PoolCalls, ReplicaCalls};
use crate::rules::{Demand, Moved, Rate};
use crate::slowdowns::Slowdown;
use crate::traces::HourTraces;

#[derive(Debug)]
pub struct Shift {
    /// Its pool's index, and that of the member whose share moved.
    pub pool: usize,
    pub member: Option<usize>,
    pub during: Window,
    pub(crate) moved: Moved,
    /// The index in the reference of the lasting change that it is.
    pub change: Option<usize>,
    /// From each instant on, the share of the load that the factor's reference would have given.
    kept: Vec<(i64, f64)>,
}

impl Shift {
    /// The share of the load around a call that would have been there without the shift. None for a call outside it.
    pub fn kept(&self, call: &ServedCall) -> Option<f64> {
        let is_of_requests = matches!(
            self.moved.factor,
            Factor::Requests | Factor::CallsEach | Factor::AttemptsEach
        );
        let time_ns = if is_of_requests { call.trace_start_ns } else { call.sent_ns };
        let last = self.kept.partition_point(|(since, _)| *since <= time_ns).saturating_sub(1);
        self.during.contains(time_ns).then(|| self.kept[last].1)
    }

    /// Nothing moved: a slower card gets as many calls as the others, as it always has.
    pub fn is_built_in(&self) -> bool {
        self.moved.uneven.as_ref().is_some_and(|uneven| uneven.slower_card.is_some())
    }

    /// By how many times it raised the load of the replicas that it reached.
    pub fn load_ratio(&self) -> f64 {
        let Moved { now, usual, factor, .. } = self.moved;
        if factor == Factor::Replicas { usual / now.max(1.0) } else { now / usual.max(1e-9) }
    }
}

/// What shifts are found in.
#[derive(Clone, Copy)]
pub struct Sources<'a> {
    pub hours: &'a [&'a HourTraces],
    pub work: &'a ReplicaCalls,
    pub usual: &'a CallBaselines,
    pub reference: &'a Reference,
    pub slowdowns: &'a [Slowdown],
    pub gpus: &'a GpuUsage<'a>,
}

/// One pool, beside its reference.
struct Finder<'a> {
    sources: Sources<'a>,
    index: usize,
    pool: &'a PoolCalls,
    reference: &'a PoolReference,
    /// The lasting changes of its load.
    changes: Vec<&'a Change>,
}

/// The shifts of every pool, in the order of the pools.
pub fn find(sources: Sources) -> Vec<Shift> {
    let of_pool = |(index, pool): (usize, &PoolCalls)| {
        let reference = sources.reference.pools.get(&pool.id)?;
        let changes = sources.reference.load_changes(&pool.id).map(|(_, change)| change).collect();
        let finder = Finder { sources, index, pool, reference, changes };
        Some([
            finder.lasting(),
            finder.requests(),
            finder.calls_each(),
            finder.attempts_each(),
            finder.replicas(),
            finder.shares(),
            finder.inputs(),
        ])
    };
    let found = sources.work.pools.par_iter().enumerate().filter_map(of_pool);
    found.flatten_iter().flatten_iter().collect()
}

/// What was asked of a pool in a window, beside its reference.
pub(crate) fn demand(pool: &PoolCalls, reference: &Reference, window: Window) -> Option<Demand> {
    let usual = reference.pools.get(&pool.id)?;
    let window = window.intersect(pool.seen().widened(SECOND));
    let seconds = window.length().max(SECOND) as f64 / SECOND as f64;
    let [requests, calls] = pool.asked_in(window);
    let usual_rate = usual.requests_at(window.since.midpoint(window.until)).0;
    Some(Demand {
        verifications: Rate { now: requests / seconds, usual: usual_rate },
        calls: Rate { now: calls / seconds, usual: usual_rate * usual.calls_each },
    })
}

impl Finder<'_> {
    /// By how many times the lasting changes had moved a factor at some time.
    fn raised(&self, factor: Factor, time_ns: i64) -> f64 {
        let own = self.changes.iter().filter(|change| change.factor == factor);
        own.filter_map(|change| Some(change.ratios_at(time_ns)?[0])).product()
    }

    /// The shift for a run of observations. `usual` is the factor's value at which they were expected.
    fn shift(&self, factor: Factor, run: &[Observation], usual: f64) -> Shift {
        let during = Window { since: run[0].time_ns, until: run[run.len() - 1].time_ns + 1 };
        Shift {
            pool: self.index,
            member: None,
            during,
            moved: Moved {
                model: self.pool.id.model.clone(),
                factor,
                now: usual * rises::ratio(run),
                usual,
                replicas: self.pool.serving_at(during.since.midpoint(during.until)).max(1),
                has_earlier_days: self.reference.requests_at(during.since).1,
                ..Moved::default()
            },
            change: None,
            kept: rises::expected_shares(run),
        }
    }

    /// The history's changes of load. The other shifts are found on top of these.
    fn lasting(&self) -> Vec<Shift> {
        let changes = self
            .sources
            .reference
            .load_changes(&self.pool.id)
            .filter(|(_, change)| !change.is_accepted);
        let shift = |(at, change): (usize, &Change)| {
            let during = Some(change.during.intersect(self.pool.seen().widened(10 * SECOND)))
                .filter(|own| own.length() > 0)?;
            let middle = during.since.midpoint(during.until);
            let edges = change.edges().filter(|&edge| during.contains(edge)).chain([during.since]);
            let mut kept = Vec::from_iter(
                edges.filter_map(|edge| Some((edge, change.ratios_at(edge)?[0].recip()))),
            );
            kept.sort_by_key(|(since, _)| *since);
            let mut moved =
                Moved { replicas: self.pool.serving_at(middle).max(1), ..change.moved_at(middle) };
            match change.factor {
                Factor::MeanWork => {
                    moved.inputs = self.heavy_calls(during, None).or(Some(self.unmarked()))
                }
                Factor::Requests => {
                    let demand = demand(self.pool, self.sources.reference, during)?;
                    (moved.now, moved.usual) =
                        (demand.verifications.now, demand.verifications.usual);
                }
                _ => {}
            }
            Some(Shift { pool: self.index, member: None, during, moved, change: Some(at), kept })
        };
        changes.filter_map(shift).collect()
    }
}
