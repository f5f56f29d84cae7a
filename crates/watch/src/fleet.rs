//! The GPUs that have been heard from, each under one name.

use std::collections::BTreeMap;

use gpublame_telemetry::{GpuId, GpuSample};
use gpublame_trace::{Hold, Identity, Name, Roster};
use rustc_hash::FxHashMap;

use crate::firing::Board;
use crate::gpu_alerts::GpuAlerts;
use crate::silence::Silence;
use crate::{Gpu, Kind, Throttle};

/// Further GPUs are stored, and not watched.
const MAX_GPUS: usize = 4096;
/// The most holds of one GPU that calls are joined by.
const MAX_HOLDS: usize = 64;
/// A GPU is silent once this many of its usual intervals have passed.
const INTERVALS_OF_SILENCE: f64 = 3.0;

#[derive(Debug, Default)]
pub struct Watched {
    pub gpu: Gpu,
    pub alerts: GpuAlerts,
    silence: Silence,
    is_silent: bool,
}

#[derive(Debug, Default)]
pub struct Fleet {
    pub gpus: BTreeMap<Name, Watched>,
    pub roster: Roster,
    names: FxHashMap<GpuId, Name>,
    /// Samples of GPUs past the limit.
    pub unwatched: u64,
}

impl Fleet {
    /// The name under which a sample's GPU is watched. It is None past the limit on GPUs.
    fn name(&mut self, board: &mut Board, sample: &GpuSample) -> Option<Name> {
        let id = &sample.id;
        if let Some(name) = self.names.get(id) {
            return Some(name.clone());
        }
        let name = Name::from(id.name_among(self.names.keys())?);
        if self.names.len() >= 4 * MAX_GPUS
            || (self.gpus.len() >= MAX_GPUS && !self.gpus.contains_key(&name))
        {
            self.unwatched += 1;
            return None;
        }
        // A new UUID may change the name of a source that knows only this host and index.
        let slot = GpuId { uuid: None, ..id.clone() };
        self.names.remove(&slot);
        self.names.insert(id.clone(), name.clone());
        if let Some(old) = slot.name().filter(|old| **old != *name)
            && slot.name_among(self.names.keys()).as_deref() == Some(&*name)
            && self.gpus.get(&*old).is_some_and(|watched| watched.gpu.identity.id == slot)
        {
            self.rename(board, &old, &name, sample.time_ns);
        }
        Some(name)
    }

    /// Moves a GPU's history and alerts to its new name. If that name has its own, the old alerts end.
    fn rename(&mut self, board: &mut Board, old: &str, new: &Name, now: i64) {
        let entry = self.roster.gpus.remove(old).unwrap_or_default();
        let mut watched = self.gpus.remove(old).unwrap_or_default();
        if self.roster.gpus.contains_key(new) {
            watched.alerts.latches.iter_mut().for_each(|latch| latch.end(board, now));
        } else {
            self.roster.gpus.insert(new.clone(), entry);
            self.gpus.insert(new.clone(), watched);
        }
    }

    /// Gives the GPU, if a throttle has set in on it.
    pub fn add(
        &mut self,
        board: &mut Board,
        sample: &GpuSample,
        clock: i64,
    ) -> Option<(&Gpu, Throttle)> {
        let (name, now) = (self.name(board, sample)?, sample.time_ns);
        let Watched { gpu, alerts, silence, is_silent } =
            self.gpus.entry(name.clone()).or_default();
        let entry = self.roster.gpus.entry(name.clone()).or_default();
        if gpu.identity.id != sample.id || gpu.identity.card.as_deref() != sample.card.as_deref() {
            gpu.identity.merge(&Identity {
                id: sample.id.clone(),
                card: sample.card.as_deref().map(Name::from),
            });
            entry.identity = gpu.identity.clone();
        }
        if gpu.newest_ns.is_none_or(|newest| now > newest) {
            entry.seen = (gpu.newest_ns.map_or(now, |_| entry.seen.0), now);
            sample.pods.iter().for_each(|pod| {
                entry.add(Hold { pod: pod.as_str().into(), start_ns: now, end_ns: now })
            });
            entry.holds.drain(..entry.holds.len().saturating_sub(MAX_HOLDS));
        }
        silence.hear(clock);
        *is_silent = false;
        let throttle = gpu.add(sample);
        alerts.add(board, &name, gpu, sample);
        throttle.map(|throttle| (&*gpu, throttle))
    }

    /// A call may name a GPU before its first sample comes.
    pub fn named_by_call(&mut self, name: &Name, clock: i64) -> Option<&mut Gpu> {
        let has_room = self.gpus.len() < MAX_GPUS || self.gpus.contains_key(name);
        let watched = has_room.then(|| self.gpus.entry(name.clone()).or_default())?;
        if watched.gpu.newest_ns.is_none() {
            watched.silence.heard_ns = clock;
        }
        Some(&mut watched.gpu)
    }

    /// Those that have samples, and have not fallen silent.
    pub fn live(&self) -> impl Iterator<Item = (&Name, &Gpu)> {
        let is_live = |watched: &Watched| watched.gpu.newest_ns.is_some() && !watched.is_silent;
        self.gpus
            .iter()
            .filter(move |(_, watched)| is_live(watched))
            .map(|(name, watched)| (name, &watched.gpu))
    }

    pub fn tick(&mut self, board: &mut Board, clock: i64) {
        let before = self.gpus.len();
        self.gpus.retain(|name, Watched { gpu, alerts, silence, is_silent }| {
            let (is_forgotten, was_silent) = (silence.is_forgotten(board, clock), *is_silent);
            *is_silent = is_forgotten || silence.is_gone(board, clock, INTERVALS_OF_SILENCE);
            if *is_silent && !was_silent {
                alerts.interrupt(board, gpu.newest_ns.unwrap_or(clock));
            }
            let latch = &mut alerts.latches[Kind::TelemetryGone as usize];
            silence.judge(board, latch, clock, INTERVALS_OF_SILENCE, || {
                (gpu.label(name), gpu.subject(name))
            });
            if is_forgotten {
                latch.end(board, clock);
            }
            !is_forgotten
        });
        if self.gpus.len() < before {
            self.names.retain(|id, name| id.uuid.is_some() && self.gpus.contains_key(name));
            self.roster.gpus.retain(|name, _| self.gpus.contains_key(name));
        }
    }
}
