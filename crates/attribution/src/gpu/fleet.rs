//! An hour of GPU samples, GPU by GPU.

use std::collections::BTreeMap;

use gpublame_telemetry::GpuId;
use gpublame_telemetry::columns::SampleColumns;
use gpublame_trace::{
    Device, GpuInventory, Identity, ModelEvidence, Name, PodAllocation, ReplicaId,
};
use serde::{Deserialize, Serialize};

use super::Series;

/// Which services run on GPUs, and on which GPU each process runs that no label ties to one.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Placement {
    pub models: ModelEvidence,
    /// The GPU of each process that was found by its behaviour.
    pub gpus: BTreeMap<ReplicaId, Name>,
}

/// Gathers stored samples by their source, which is a GPU as one exporter names it.
#[derive(Default)]
pub struct FleetBuilder(BTreeMap<(GpuId, Option<String>), Series>);

#[derive(Debug, Default)]
pub struct Fleet {
    pub gpus: BTreeMap<Name, Series>,
}

impl FleetBuilder {
    pub fn add(&mut self, columns: &SampleColumns) {
        for (first, rows) in columns.runs() {
            let pods = first.pods.iter().map(|pod| pod.as_str().into()).collect();
            self.0.entry((first.id, first.card)).or_default().extend(columns, rows, pods);
        }
    }

    /// Merges the sources that are one GPU.
    pub fn finish(self) -> Fleet {
        let sources = self.0;
        let mut by_slot = BTreeMap::<_, Vec<&GpuId>>::new();
        sources.keys().for_each(|(id, _)| by_slot.entry(id.slot()).or_default().push(id));
        let name = |(id, _): &(GpuId, _)| id.name_among(by_slot[&id.slot()].iter().copied());
        let names = Vec::from_iter(sources.keys().map(name));
        let mut gpus: BTreeMap<Name, (Identity, Vec<Series>)> = BTreeMap::new();
        for (name, ((id, card), source)) in names.into_iter().zip(sources) {
            let Some(name) = name else { continue };
            let gpu = gpus.entry(name.into()).or_default();
            gpu.0.merge(&Identity { id, card: card.map(Into::into) });
            gpu.1.push(source);
        }
        let series = |(name, (identity, sources))| (name, Series::merged(identity, sources));
        Fleet { gpus: gpus.into_iter().map(series).collect() }
    }
}

impl Fleet {
    pub fn inventory(&self) -> GpuInventory {
        let entry = |series: &Series| {
            let mut entry = Device {
                identity: series.identity.clone(),
                seen: (series.times[0], series.times[series.times.len() - 1]),
                holds: vec![],
            };
            for (rows, pods) in series.holds() {
                for times in
                    series.times[rows].chunk_by(|a, b| b - a <= PodAllocation::LONGEST_GAP_NS)
                {
                    pods.iter().for_each(|pod| entry.hold(pod, times[0], times[times.len() - 1]));
                }
            }
            entry
        };
        GpuInventory {
            gpus: self.gpus.iter().map(|(name, series)| (name.clone(), entry(series))).collect(),
        }
    }
}
