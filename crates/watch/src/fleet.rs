//! The live state of every GPU that has sent samples, each under one name.

use gpublame_telemetry::frozen::Repeats;
use gpublame_telemetry::time::MINUTE;
use gpublame_telemetry::{Field, GpuId, GpuSample, Values};
use gpublame_trace::{Device, GpuInventory, Identity, Name};
use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::firing::Alerter;
use crate::gpu_alerts::GpuAlerts;
use crate::staleness::{FORGET_NS, Staleness};
use crate::{Alert, Gpu, Throttle};

/// The most GPUs that are watched. The samples of further ones are only stored.
const MAX_GPUS: usize = 4096;
/// The most pod allocations of one GPU that are kept for joining calls to it.
const MAX_ALLOCATIONS: usize = 64;
/// A GPU is stale once this many of its usual sampling intervals have passed.
const STALE_AFTER_INTERVALS: f64 = 3.0;

#[derive(Debug, Default)]
pub struct Watched {
    pub gpu: Gpu,
    pub alerts: GpuAlerts,
    staleness: Staleness,
    is_stale: bool,
    repeats: Repeats,
    /// When a sample last came, if they only repeat an earlier one.
    frozen_at: Option<i64>,
}

#[derive(Debug, Default)]
pub struct Fleet {
    /// They are in the order of their names.
    pub gpus: IndexMap<Name, Watched, FxBuildHasher>,
    pub inventory: GpuInventory,
    names: FxHashMap<GpuId, Name>,
    /// The number of samples from GPUs past the limit.
    pub unwatched: u64,
}

/// A GPU that has been looked up once for several samples.
pub struct Source<'a> {
    name: Name,
    watched: &'a mut Watched,
    device: &'a mut Device,
}

impl Source<'_> {
    /// Adds a sample. If throttling began with it, gives the GPU and the reason.
    pub fn add(
        &mut self,
        alerter: &mut Alerter,
        sample: &GpuSample,
        clock: i64,
    ) -> Option<(&Gpu, Throttle)> {
        let Watched { gpu, alerts, staleness, is_stale, repeats, frozen_at } = self.watched;
        let (device, now) = (&mut *self.device, sample.time_ns);
        // Frozen samples are missing samples. An idle GPU may really stand still, so it must have had work.
        let had_work =
            |since: i64| sample.busy() > Some(0.0) || gpu.last_call_ns() > Some(since + MINUTE);
        let frozen_since = repeats.add(now, sample).filter(|&since| had_work(since));
        if let Some(since) = frozen_since {
            staleness.last_seen_ns = staleness.last_seen_ns.min(clock - (now - since));
        }
        let is_frozen = frozen_since.is_some()
            || (frozen_at.is_some() && sample.stated(Field::Power).is_none());
        *frozen_at = is_frozen.then_some(clock);
        if is_frozen {
            return None;
        }
        if gpu.newest_ns.is_none_or(|newest| now > newest) {
            device.seen = (gpu.newest_ns.map_or(now, |_| device.seen.0), now);
            sample.pods.iter().for_each(|pod| device.hold(pod, now, now));
            device.holds.drain(..device.holds.len().saturating_sub(MAX_ALLOCATIONS));
        }
        staleness.observe(clock);
        *is_stale = false;
        let cleared = gpu.with_cleared_bits(sample);
        let sample = cleared.as_ref().unwrap_or(sample);
        let throttle = gpu.add(sample);
        alerts.add(alerter, &self.name, gpu, sample);
        throttle.map(|throttle| (&*gpu, throttle))
    }
}

impl Fleet {
    /// The name under which a sample's GPU is watched. It is None past the limit on GPUs.
    fn name(&mut self, alerter: &mut Alerter, sample: &GpuSample) -> Option<Name> {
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
            && self.gpus.get(&*old).is_some_and(|watched| watched.gpu.identity.id == slot)
            && slot.name_among(self.names.keys()).as_deref() == Some(&*name)
        {
            self.rename(alerter, &old, &name, sample.time_ns);
        }
        Some(name)
    }

    /// Moves a GPU's history and alerts to its new name. If that name has its own, the old alerts end.
    fn rename(&mut self, alerter: &mut Alerter, old: &str, new: &Name, now: i64) {
        let device = self.inventory.gpus.remove(old).unwrap_or_default();
        let mut watched = self.gpus.shift_remove(old).unwrap_or_default();
        if self.inventory.gpus.contains_key(new) {
            watched.alerts.states.iter_mut().for_each(|state| state.end(alerter, now));
        } else {
            self.inventory.gpus.insert(new.clone(), device);
            self.gpus.insert_sorted(new.clone(), watched);
        }
    }

    /// A GPU's index in `gpus`, which it joins if it is new.
    fn index(&mut self, name: &Name) -> usize {
        let known = self.gpus.get_index_of(name);
        known.unwrap_or_else(|| self.gpus.insert_sorted(name.clone(), Watched::default()).0)
    }

    /// Where the samples go that name their GPU as this one does. It is None past the limit on GPUs.
    pub fn source(&mut self, alerter: &mut Alerter, sample: &GpuSample) -> Option<Source<'_>> {
        let name = self.name(alerter, sample)?;
        let at = self.index(&name);
        let (watched, device) =
            (&mut self.gpus[at], self.inventory.gpus.entry(name.clone()).or_default());
        let identity = &mut watched.gpu.identity;
        if identity.id != sample.id || identity.card.as_deref() != sample.card.as_deref() {
            identity.merge(&Identity {
                id: sample.id.clone(),
                card: sample.card.as_deref().map(Name::from),
            });
            device.identity = identity.clone();
        }
        Some(Source { name, watched, device })
    }

    /// The GPU that a call names, which may not have sent a sample yet. It is None past the limit on GPUs.
    pub fn named_by_call(&mut self, name: &Name, clock: i64) -> Option<&mut Gpu> {
        let has_room = self.gpus.len() < MAX_GPUS || self.gpus.contains_key(name);
        let at = has_room.then(|| self.index(name))?;
        let watched = &mut self.gpus[at];
        if watched.gpu.newest_ns.is_none() {
            watched.staleness.last_seen_ns = clock;
        }
        Some(&mut watched.gpu)
    }

    /// The GPUs that have samples and are not stale.
    pub fn live(&self) -> impl Iterator<Item = (&Name, &Gpu)> {
        let is_live = |watched: &Watched| watched.gpu.newest_ns.is_some() && !watched.is_stale;
        self.gpus
            .iter()
            .filter(move |(_, watched)| is_live(watched))
            .map(|(name, watched)| (name, &watched.gpu))
    }

    pub fn tick(&mut self, alerter: &mut Alerter, clock: i64) {
        let before = self.gpus.len();
        self.gpus.retain(|name, Watched { gpu, alerts, staleness, is_stale, frozen_at, .. }| {
            let is_repeating = frozen_at.is_some_and(|last| clock - last < FORGET_NS);
            let (is_forgotten, was_stale) =
                (!is_repeating && staleness.is_forgotten(alerter, clock), *is_stale);
            *is_stale = is_forgotten || staleness.is_gone(alerter, clock, STALE_AFTER_INTERVALS);
            if *is_stale && !was_stale {
                alerts.interrupt(alerter, gpu.newest_ns.unwrap_or(clock));
            }
            let state = &mut alerts.states[Alert::TelemetryGone as usize];
            staleness.judge(alerter, state, clock, STALE_AFTER_INTERVALS, || {
                (
                    gpu.label(name)
                        + if is_repeating { " but repeats of old readings" } else { "" },
                    gpu.subject(name),
                )
            });
            if is_forgotten {
                state.end(alerter, clock);
            }
            !is_forgotten
        });
        if self.gpus.len() < before {
            self.names.retain(|id, name| id.uuid.is_some() && self.gpus.contains_key(name));
            self.inventory.gpus.retain(|name, _| self.gpus.contains_key(name));
        }
    }
}
