//! A query's pass through the hours: a few at a time, side by side, and in order.
//!
//! What surrounds an hour does not depend on the window, so the minutes of an incident get the same
//! blame as they do within the whole day.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gpublame_store::Table;
use gpublame_telemetry::time::Window;

use crate::blame::{NEAR_NS, Scene, Setting};
use crate::gpu::Fleet;
use crate::pipeline::{self, Input, Limits, Turn};
use crate::reduce::{Hour, MARGIN_NS, Need};
use crate::roots::Roots;
use crate::work::Work;
use crate::work::baseline::{Baseline, HOURS_AFTER, HOURS_BEFORE, Profile};
use crate::{Result, Survey};

/// Hours are worked on side by side while their files are no larger than this together. In memory
/// they take some ten times as much.
const WAVE_BYTES: u64 = 80 << 20;

enum Load {
    /// An hour's profile, and its traces if a scene needs them.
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

/// The hours whose calls and samples an hour's scene has.
fn beside(hour: i64) -> RangeInclusive<i64> {
    hour - 1..=hour + 1
}

/// The hours that its baseline comes from.
fn around(hour: i64) -> RangeInclusive<i64> {
    hour - HOURS_BEFORE..=hour + HOURS_AFTER
}

fn limits() -> Limits {
    Limits { threads: rayon::current_num_threads(), weight: WAVE_BYTES }
}

impl Survey<'_> {
    fn bytes(&self, hour: i64) -> u64 {
        self.shelf.snapshot.bytes(Table::Spans, Window::hour(hour))
    }

    /// Divides hours into those that are worked on side by side.
    pub(crate) fn waves<'h>(&self, mut hours: &'h [i64]) -> impl Iterator<Item = &'h [i64]> {
        std::iter::from_fn(move || {
            hours.split_off(..limits().fitting(hours.iter().map(|&hour| self.bytes(hour))))
        })
    }

    /// Visits each hour of the window.
    pub(crate) fn for_each_scene(
        &self,
        mut visit: impl FnMut(&Scene) -> Result<()> + Send,
    ) -> Result<()> {
        self.overview()?;
        self.visit(&self.hours(Table::Spans), |_| Ok(()), |scene, ()| visit(scene))
    }

    /// Runs `work` on hours side by side, and hands each result to `fold` in order. Until the roots
    /// have been chosen, a scene has those that the hours around it suggest.
    pub(crate) fn visit<T>(
        &self,
        hours: &[i64],
        work: impl Fn(&Scene) -> Result<T> + Sync,
        fold: impl FnMut(&Scene, T) -> Result<()> + Send,
    ) -> Result<()> {
        self.visit_with_trees(hours, self.query.window, work, fold)
    }

    /// The same, where the traces that start in `trees` have their nodes.
    pub(crate) fn visit_with_trees<T>(
        &self,
        hours: &[i64],
        trees: Window,
        work: impl Fn(&Scene) -> Result<T> + Sync,
        fold: impl FnMut(&Scene, T) -> Result<()> + Send,
    ) -> Result<()> {
        let (query, fold) = (self.query, Mutex::new(fold));
        let (traces, fleets) = (Loaded::<Hour>::new(), Loaded::<Fleet>::new());
        let profiles = Loaded::<Profile>::new();
        let load = |load: &Load| match *load {
            Load::Traces(hour) => {
                let users = beside(hour).filter(|user| hours.binary_search(user).is_ok());
                let need = users.map(|user| self.need(user, trees)).reduce(Need::and);
                let own = need.map(|need| self.shelf.traces(hour, need)).transpose()?;
                profiles.insert(hour, self.shelf.profile(hour, own.as_ref())?);
                own.into_iter().for_each(|own| traces.insert(hour, own));
                Ok(())
            }
            Load::Samples(hour) => self.shelf.fleet(hour).map(|fleet| fleets.insert(hour, fleet)),
        };
        let step = |turn: &Turn| {
            let now = hours[turn.step];
            let roots = match self.overview.get() {
                Some(overview) => overview.roots.clone(),
                None => Roots::choose(&self.outline_of(&Vec::from_iter(around(now)))?, query),
            };
            let roster = self.shelf.roster_near(now)?;
            let (held, samples) = (traces.get([now, now - 1, now + 1]), fleets.get(beside(now)));
            let held: Vec<&Hour> = held.iter().map(Arc::as_ref).collect();
            let scene = Scene::new(Setting {
                query,
                roster: &roster,
                roots: &roots,
                number: now,
                work: Work::of(
                    &held,
                    Window::hour(now).widened(MARGIN_NS),
                    &roster,
                    &self.shelf.placement_near(now)?,
                    query,
                ),
                hours: held,
                fleets: samples.iter().map(Arc::as_ref).collect(),
                baseline: Baseline::of(profiles.get(around(now)).iter().map(Arc::as_ref)),
            });
            let result = work(&scene)?;
            if !turn.wait() {
                return Ok(());
            }
            fold.lock().unwrap_or_else(PoisonError::into_inner)(&scene, result)?;
            if let Some(&next) = hours.get(turn.step + 1) {
                traces.drop_before(beside(next));
                fleets.drop_before(beside(next));
                profiles.drop_before(around(next));
            }
            Ok(())
        };
        let weights: Vec<u64> = hours.iter().map(|&hour| self.bytes(hour)).collect();
        pipeline::run(&self.inputs(hours), &weights, limits(), load, step)
    }

    /// What each hour's scene is the first to need. An hour is held for later ones, not read twice.
    fn inputs(&self, hours: &[i64]) -> Vec<Input<Load>> {
        let (mut inputs, mut traced, mut sampled) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
        for (step, &now) in hours.iter().enumerate() {
            for hour in around(now).filter(|&hour| traced.insert(hour)) {
                inputs.push(Input { what: Load::Traces(hour), step, weight: self.bytes(hour) });
            }
            for hour in beside(now).filter(|&hour| sampled.insert(hour)) {
                inputs.push(Input { what: Load::Samples(hour), step, weight: 0 });
            }
        }
        inputs
    }

    /// What an hour's scene needs of that hour and of those beside it.
    fn need(&self, hour: i64, trees: Window) -> Need {
        let own = Window::hour(hour).intersect(trees);
        let until = self.shelf.last_end_ns(hour, own).unwrap_or(i64::MAX);
        Need {
            traces: Window::hour(hour).widened(MARGIN_NS),
            nodes: Window { until, ..own }.widened(NEAR_NS),
        }
    }
}
