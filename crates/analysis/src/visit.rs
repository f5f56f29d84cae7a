//! A query's pass through the hours: a few at a time, side by side, and in order.
//!
//! What surrounds an hour does not depend on the window, so the minutes of an incident get the same
//! blame as they do within the whole day.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, PoisonError};

use gpublame_store::Table;
use gpublame_telemetry::time::Window;
use rayon::iter::Either;
use rayon::prelude::*;

use crate::blame::{NEAR_NS, Scene, Setting};
use crate::gpu::Fleet;
use crate::reduce::{Hour, MARGIN_NS, Need};
use crate::roots::Roots;
use crate::work::Work;
use crate::work::baseline::{Baseline, HOURS_AFTER, HOURS_BEFORE, Profile};
use crate::{Result, Survey};

/// Hours are worked on side by side while their files are no larger than this together. In memory
/// they take some ten times as much.
const WAVE_BYTES: u64 = 72 << 20;

/// The hours that are in memory.
#[derive(Default)]
struct Loaded {
    traces: BTreeMap<i64, Hour>,
    fleets: BTreeMap<i64, Fleet>,
    profiles: BTreeMap<i64, Profile>,
}

impl Survey<'_> {
    /// Divides hours into those that are worked on side by side.
    pub(crate) fn waves<'h>(&self, mut hours: &'h [i64]) -> impl Iterator<Item = &'h [i64]> {
        std::iter::from_fn(move || {
            let mut bytes = 0;
            let fitting = hours.iter().take(rayon::current_num_threads()).take_while(|&&hour| {
                bytes += self.shelf.snapshot.bytes(Table::Spans, Window::hour(hour));
                bytes <= WAVE_BYTES
            });
            hours.split_off(..fitting.count().max(1))
        })
    }

    /// Visits each hour of the window.
    pub(crate) fn for_each_scene(&self, mut visit: impl FnMut(&Scene) -> Result<()>) -> Result<()> {
        self.overview()?;
        self.visit(&self.hours(Table::Spans), |_| Ok(()), |scene, ()| visit(scene))
    }

    /// Runs `work` on hours side by side, and hands each result to `fold` in order. Until the roots
    /// have been chosen, a scene has those that the hours around it suggest.
    pub(crate) fn visit<T: Send>(
        &self,
        hours: &[i64],
        work: impl Fn(&Scene) -> Result<T> + Sync,
        fold: impl FnMut(&Scene, T) -> Result<()>,
    ) -> Result<()> {
        self.visit_with_trees(hours, self.query.window, work, fold)
    }

    /// The same, where only the traces that start in `trees` need have their nodes.
    pub(crate) fn visit_with_trees<T: Send>(
        &self,
        hours: &[i64],
        trees: Window,
        work: impl Fn(&Scene) -> Result<T> + Sync,
        mut fold: impl FnMut(&Scene, T) -> Result<()>,
    ) -> Result<()> {
        let (query, mut loaded) = (self.query, Loaded::default());
        for wave in self.waves(hours) {
            self.load(&mut loaded, wave, hours, trees)?;
            let setting = |&now: &i64| {
                let roots = match self.overview.get() {
                    Some(overview) => overview.roots.clone(),
                    None => Roots::choose(
                        &self
                            .outline_of(&Vec::from_iter(now - HOURS_BEFORE..=now + HOURS_AFTER))?,
                        query,
                    ),
                };
                Ok((now, roots, self.shelf.roster_near(now)?))
            };
            let settings = wave.iter().map(setting).collect::<Result<Vec<_>>>()?;
            let scenes = settings.par_iter().map(|&(now, ref roots, ref roster)| {
                let hours: Vec<&Hour> = [now, now - 1, now + 1]
                    .iter()
                    .filter_map(|number| loaded.traces.get(number))
                    .collect();
                let scene = Scene::new(Setting {
                    query,
                    roster,
                    roots,
                    number: now,
                    work: Work::of(&hours, Window::hour(now).widened(MARGIN_NS), roster, query),
                    hours,
                    fleets: loaded
                        .fleets
                        .range(now - 1..=now + 1)
                        .map(|(_, fleet)| fleet)
                        .collect(),
                    baseline: Baseline::of(
                        loaded
                            .profiles
                            .range(now - HOURS_BEFORE..=now + HOURS_AFTER)
                            .map(|(_, profile)| profile),
                    ),
                });
                Ok((work(&scene)?, scene))
            });
            scenes
                .collect::<Result<Vec<_>>>()?
                .into_iter()
                .try_for_each(|(result, scene)| fold(&scene, result))?;
        }
        Ok(())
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

    /// Brings in what a wave needs, and lets go of what no later one does.
    fn load(&self, loaded: &mut Loaded, wave: &[i64], all: &[i64], trees: Window) -> Result<()> {
        let is_beside = |hours: &[i64], number: i64| {
            hours.iter().any(|&hour| hour >= wave[0] && (hour - number).abs() <= 1)
        };
        loaded.traces.retain(|&hour, _| hour >= wave[0] - 1);
        loaded.fleets.retain(|&hour, _| hour >= wave[0] - 1);
        loaded.profiles.retain(|&hour, _| hour >= wave[0] - HOURS_BEFORE);
        let around: BTreeSet<i64> =
            wave.iter().flat_map(|now| now - HOURS_BEFORE..=now + HOURS_AFTER).collect();
        // An hour that a later wave needs is held until then, rather than read twice.
        let is_missing = |&hour: &i64| {
            !loaded.profiles.contains_key(&hour)
                || (is_beside(wave, hour) && !loaded.traces.contains_key(&hour))
        };
        let missing: Vec<i64> = around.into_iter().filter(is_missing).collect();
        let unsampled: BTreeSet<i64> = wave
            .iter()
            .flat_map(|now| now - 1..=now + 1)
            .filter(|hour| !loaded.fleets.contains_key(hour))
            .collect();
        let shared = Mutex::new(&mut *loaded);
        let load = |&hour: &i64| {
            let users = all.iter().filter(|&&user| is_beside(&[user], hour));
            let need = users.map(|&user| self.need(user, trees)).reduce(Need::and);
            let traces = need.map(|need| self.shelf.traces(hour, need)).transpose()?;
            let profile = self.shelf.profile(hour, traces.as_ref())?;
            let mut loaded = shared.lock().unwrap_or_else(PoisonError::into_inner);
            loaded.profiles.insert(hour, profile);
            loaded.traces.extend(traces.map(|traces| (hour, traces)));
            Result::Ok(())
        };
        let sample = |&hour: &i64| {
            let fleet = self.shelf.fleet(hour)?;
            shared.lock().unwrap_or_else(PoisonError::into_inner).fleets.insert(hour, fleet);
            Ok(())
        };
        let mut waves: Vec<&[i64]> = self.waves(&missing).collect();
        let last = waves.pop().unwrap_or_default();
        waves.into_iter().try_for_each(|some| some.par_iter().try_for_each(load))?;
        // The samples are small tasks, and fill the time of a thread whose hour is done first.
        let tasks = last.iter().map(Either::Left).chain(unsampled.iter().map(Either::Right));
        tasks.par_bridge().try_for_each(|task| task.either(load, sample))
    }
}
