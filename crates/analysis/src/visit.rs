//! A query's pass through the hours: a few at a time, side by side, and in order.
//!
//! What surrounds an hour does not depend on the window, so the minutes of an incident get the same
//! blame as they do within the whole day.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gpublame_attribution::context::{ContextInputs, HourContext};
use gpublame_attribution::gpu::Fleet;
use gpublame_attribution::replicas::ReplicaCalls;
use gpublame_attribution::traces::{HourTraces, MARGIN_NS};
use gpublame_store::Table;
use gpublame_telemetry::time::Window;

use crate::cache::Cache;
use crate::hourly::EMPTY_HOUR;
use crate::pipeline::{self, Input, Limits, Turn};
use crate::{Result, Session};

enum Load {
    /// An hour's traces if a context needs them, and else the summary from which roots are chosen.
    Traces(i64),
    Samples(i64),
}

/// What is in memory of some hours, each with the number of contexts that are still to take it.
struct Loaded<T>(Mutex<BTreeMap<i64, (Arc<T>, usize)>>);

impl<T> Loaded<T> {
    fn new() -> Self {
        Loaded(Mutex::default())
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<i64, (Arc<T>, usize)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn insert(&self, hour: i64, value: Arc<T>, users: usize) {
        self.lock().insert(hour, (value, users));
    }

    fn take(&self, hour: i64) -> Option<Arc<T>> {
        let mut all = self.lock();
        let (value, users) = all.remove(&hour)?;
        all.extend((users > 1).then(|| (hour, (value.clone(), users - 1))));
        Some(value)
    }
}

/// The hours whose calls and samples an hour's context has.
fn beside(hour: i64) -> RangeInclusive<i64> {
    hour - 1..=hour + 1
}

impl Cache<'_> {
    pub fn limits(&self) -> Limits {
        Limits { threads: rayon::current_num_threads(), weight: self.query.stored_bytes_at_once() }
    }

    /// The threads for the first of some hours: its share beside those that are worked on with it.
    pub fn threads_for(&self, hours: &[i64]) -> usize {
        let limits = self.limits();
        limits.threads.div_ceil(limits.fitting(hours.iter().map(|&hour| self.bytes(hour))))
    }

    /// Works on hours of a table side by side, and gives their results in order.
    pub fn map_hours<T: Send>(
        &self,
        table: Table,
        hours: &[i64],
        work: impl Fn(i64) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let task = |&hour: &i64| (hour, self.snapshot.bytes(table, Window::hour(hour)));
        pipeline::map(hours.iter().map(task), self.limits(), work)
    }
}

impl Session<'_> {
    /// Hands the contexts of some hours to `visit` in order.
    pub(crate) fn visit_in_order(
        &self,
        hours: &[i64],
        visit: impl FnMut(&HourContext) -> Result<()> + Send,
    ) -> Result<()> {
        let visit = Mutex::new(visit);
        let in_turn = |context: &HourContext, turn: &Turn| match turn.wait() {
            true => visit.lock().unwrap_or_else(PoisonError::into_inner)(context),
            false => Ok(()),
        };
        self.visit(hours, in_turn, Ok)
    }

    /// Runs `work` on the contexts of some hours side by side, and `then` on each result once its context is freed.
    pub(crate) fn visit<T>(
        &self,
        hours: &[i64],
        work: impl Fn(&HourContext, &Turn) -> Result<T> + Sync,
        then: impl Fn(T) -> Result<()> + Sync,
    ) -> Result<()> {
        if hours.iter().any(|&hour| hour != EMPTY_HOUR) {
            self.remembered()?;
        }
        let (query, cache) = (self.query, &self.cache);
        let (traces, fleets) = (Loaded::<HourTraces>::new(), Loaded::<Fleet>::new());
        let users = |hour| beside(hour).filter(|user| hours.binary_search(user).is_ok()).count();
        let load = |load: &Load| match *load {
            Load::Traces(hour) if users(hour) == 0 => cache.summary(hour).map(drop),
            Load::Traces(hour) => {
                cache.traces(hour).map(|own| traces.insert(hour, own, users(hour)))
            }
            Load::Samples(hour) => {
                cache.fleet(hour).map(|fleet| fleets.insert(hour, fleet.into(), users(hour)))
            }
        };
        let step = |turn: &Turn| {
            let now = hours[turn.step];
            let roots = self.roots(now)?;
            let inventory = cache.inventory_near(now)?;
            let reference =
                if now == EMPTY_HOUR { Default::default() } else { self.reference(now)? };
            let held = [now, now - 1, now + 1].map(|hour| traces.take(hour));
            let held = Vec::from_iter(held.iter().flatten().map(Arc::as_ref));
            let samples = Vec::from_iter(beside(now).filter_map(|hour| fleets.take(hour)));
            let (reach, placement) =
                (Window::hour(now).widened(MARGIN_NS), cache.placement_near(now)?);
            let context = HourContext::new(ContextInputs {
                query,
                inventory: &inventory,
                roots: &roots,
                number: now,
                work: ReplicaCalls::of(&held, reach, &inventory, &placement, query),
                hours: held,
                fleets: samples.iter().map(Arc::as_ref).collect(),
                reference: &reference,
            });
            work(&context, turn)
        };
        let weights: Vec<u64> = hours.iter().map(|&hour| cache.bytes(hour)).collect();
        pipeline::run(&self.inputs(hours), &weights, cache.limits(), load, |turn| then(step(turn)?))
    }

    /// What each hour's context is the first to need. An hour is held for later ones, not read twice.
    fn inputs(&self, hours: &[i64]) -> Vec<Input<Load>> {
        let (mut inputs, mut traced, mut sampled) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
        for (step, &now) in hours.iter().enumerate() {
            let is_needed = |&hour: &i64| beside(now).contains(&hour) || !self.cache.knows(hour);
            for hour in Session::around(now).filter(is_needed).filter(|&hour| traced.insert(hour)) {
                inputs.push(Input {
                    what: Load::Traces(hour),
                    step,
                    weight: self.cache.bytes(hour),
                });
            }
            for hour in beside(now).filter(|&hour| sampled.insert(hour)) {
                inputs.push(Input { what: Load::Samples(hour), step, weight: 0 });
            }
        }
        inputs
    }
}
