//! A query's pass through the hours: a few at a time, side by side, and in order.
//!
//! What surrounds an hour does not depend on the window, so the minutes of an incident get the same
//! blame as they do within the whole day.

use crate::hourly::EMPTY_HOUR;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gpublame_attribution::blame::NEAR_NS;
use gpublame_attribution::context::{ContextInputs, HourContext};
use gpublame_attribution::gpu::Fleet;
use gpublame_attribution::replicas::ReplicaCalls;
use gpublame_attribution::traces::{HourTraces, MARGIN_NS};
use gpublame_store::Table;
use gpublame_telemetry::time::Window;

use crate::cache::Cache;
use crate::extract::ReadRange;
use crate::pipeline::{self, Input, Limits, Turn};
use crate::{Result, Session};

/// Hours are worked on side by side while their files are no larger than this together. In memory
/// they take some ten times as much.
const SIDE_BY_SIDE_BYTES: u64 = 80 << 20;

enum Load {
    /// An hour's traces if a context needs them, and else the summary from which roots are chosen.
    Traces(i64),
    Samples(i64),
}

/// What is in memory of some hours.
struct Loaded<T>(Mutex<BTreeMap<i64, Arc<T>>>);

impl<T> Loaded<T> {
    fn new() -> Self {
        Loaded(Mutex::default())
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<i64, Arc<T>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn insert(&self, hour: i64, value: T) {
        self.lock().insert(hour, Arc::new(value));
    }

    fn get(&self, hours: impl IntoIterator<Item = i64>) -> Vec<Arc<T>> {
        let all = self.lock();
        hours.into_iter().filter_map(|hour| all.get(&hour).cloned()).collect()
    }

    fn drop_before(&self, hours: RangeInclusive<i64>) {
        self.lock().retain(|hour, _| hour >= hours.start());
    }
}

/// The hours whose calls and samples an hour's context has.
fn beside(hour: i64) -> RangeInclusive<i64> {
    hour - 1..=hour + 1
}

fn limits() -> Limits {
    Limits { threads: rayon::current_num_threads(), weight: SIDE_BY_SIDE_BYTES }
}

impl Cache<'_> {
    /// Works on hours of a table side by side, and gives their results in order.
    pub fn map_hours<T: Send>(
        &self,
        table: Table,
        hours: &[i64],
        work: impl Fn(i64) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let task = |&hour: &i64| (hour, self.snapshot.bytes(table, Window::hour(hour)));
        pipeline::map(hours.iter().map(task), limits(), work)
    }
}

impl Session<'_> {
    /// The size of an hour's stored spans.
    pub(crate) fn bytes(&self, hour: i64) -> u64 {
        self.cache.snapshot.bytes(Table::Spans, Window::hour(hour))
    }

    /// Visits each hour of the window.
    pub(crate) fn for_each_hour(
        &self,
        mut visit: impl FnMut(&HourContext) -> Result<()> + Send,
    ) -> Result<()> {
        self.visit(&self.hours(Table::Spans), |_| Ok(()), |context, ()| visit(context))
    }

    /// Runs `work` on hours side by side, and hands each result to `fold` in order.
    pub(crate) fn visit<T>(
        &self,
        hours: &[i64],
        work: impl Fn(&HourContext) -> Result<T> + Sync,
        fold: impl FnMut(&HourContext, T) -> Result<()> + Send,
    ) -> Result<()> {
        if hours.iter().any(|&hour| hour != EMPTY_HOUR) {
            self.remembered()?;
        }
        let (query, fold) = (self.query, Mutex::new(fold));
        let (traces, fleets) = (Loaded::<HourTraces>::new(), Loaded::<Fleet>::new());

        let load = |load: &Load| match *load {
            Load::Traces(hour) => {
                let users = beside(hour).filter(|user| hours.binary_search(user).is_ok());
                let need = users.map(|user| self.need(user)).reduce(ReadRange::and);
                match need {
                    Some(need) => self.cache.traces(hour, need).map(|own| traces.insert(hour, own)),
                    None => self.cache.summary(hour).map(drop),
                }
            }
            Load::Samples(hour) => self.cache.fleet(hour).map(|fleet| fleets.insert(hour, fleet)),
        };
        let step = |turn: &Turn| {
            let now = hours[turn.step];
            let roots = self.roots(now)?;
            let inventory = self.cache.inventory_near(now)?;
            let reference =
                if now == EMPTY_HOUR { Default::default() } else { self.reference(now)? };
            let (held, samples) = (traces.get([now, now - 1, now + 1]), fleets.get(beside(now)));
            let held: Vec<&HourTraces> = held.iter().map(Arc::as_ref).collect();
            let context = HourContext::new(ContextInputs {
                query,
                inventory: &inventory,
                roots: &roots,
                number: now,
                work: ReplicaCalls::of(
                    &held,
                    Window::hour(now).widened(MARGIN_NS),
                    &inventory,
                    &self.cache.placement_near(now)?,
                    query,
                ),
                hours: held,
                fleets: samples.iter().map(Arc::as_ref).collect(),
                reference: &reference,
            });
            let result = work(&context)?;
            if !turn.wait() {
                return Ok(());
            }
            fold.lock().unwrap_or_else(PoisonError::into_inner)(&context, result)?;
            if let Some(&next) = hours.get(turn.step + 1) {
                traces.drop_before(beside(next));
                fleets.drop_before(beside(next));
            }
            Ok(())
        };
        let weights: Vec<u64> = hours.iter().map(|&hour| self.bytes(hour)).collect();
        pipeline::run(&self.inputs(hours), &weights, limits(), load, step)
    }

    /// What each hour's context is the first to need. An hour is held for later ones, not read twice.
    fn inputs(&self, hours: &[i64]) -> Vec<Input<Load>> {
        let (mut inputs, mut traced, mut sampled) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
        for (step, &now) in hours.iter().enumerate() {
            for hour in Session::around(now).filter(|&hour| traced.insert(hour)) {
                inputs.push(Input { what: Load::Traces(hour), step, weight: self.bytes(hour) });
            }
            for hour in beside(now).filter(|&hour| sampled.insert(hour)) {
                inputs.push(Input { what: Load::Samples(hour), step, weight: 0 });
            }
        }
        inputs
    }

    /// What an hour's context needs of that hour and of those beside it.
    fn need(&self, hour: i64) -> ReadRange {
        let own = Window::hour(hour).intersect(self.query.window);
        let until = self.cache.last_end_ns(hour, own).unwrap_or(i64::MAX);
        ReadRange {
            traces: Window::hour(hour).widened(MARGIN_NS),
            nodes: Window { until, ..own }.widened(NEAR_NS),
        }
    }
}
