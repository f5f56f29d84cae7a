//! What the series of one input have said about its GPUs so far.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_telemetry::{Field, GpuId, GpuSample};

use crate::rows::Gpu;

/// The most entries of each kind. Further ones are not remembered.
const MAX_ENTRIES: usize = 100_000;

#[derive(Debug, Default)]
pub struct KnownGpus {
    /// The index and the kind of card, by UUID.
    descriptions: BTreeMap<String, (Option<u32>, Option<String>)>,
    origins: BTreeMap<(GpuId, Field), String>,
    in_percent: BTreeSet<GpuId>,
}

impl KnownGpus {
    /// Notes the index and kind of a GPU whose readings carry only its UUID.
    pub fn describe(&mut self, gpu: &Gpu) {
        if let Some(uuid) = gpu.id.uuid.clone().filter(|_| self.descriptions.len() < MAX_ENTRIES) {
            self.descriptions.insert(uuid, (gpu.id.index, gpu.card.clone()));
        }
    }

    /// Gives a sample what [`KnownGpus::describe`] was told of its GPU.
    pub fn complete(&self, sample: &mut GpuSample) {
        let known = sample.id.uuid.as_ref().and_then(|uuid| self.descriptions.get(uuid));
        if let Some((index, card)) = known {
            sample.id.index = sample.id.index.or(*index);
            sample.card = sample.card.take().or_else(|| card.clone());
        }
    }

    /// Whether this field of this GPU has come from no other device before.
    pub fn is_first_origin(&mut self, id: &GpuId, field: Field, origin: &str) -> bool {
        let key = (id.clone(), field);
        if !self.origins.contains_key(&key) && self.origins.len() >= MAX_ENTRIES {
            return true;
        }
        self.origins.entry(key).or_insert_with(|| origin.into()) == origin
    }

    /// Whether a utilisation that is called a ratio is in percent. A whole number above 1 can be
    /// nothing else, and 1 itself is in the unit of the values before it.
    pub fn is_in_percent(&mut self, id: &GpuId, value: f64) -> bool {
        if value.fract() != 0.0 {
            self.in_percent.remove(id);
        } else if (2.0..=100.0).contains(&value) {
            if self.in_percent.len() < MAX_ENTRIES {
                self.in_percent.insert(id.clone());
            }
            return true;
        }
        self.in_percent.contains(id)
    }
}
