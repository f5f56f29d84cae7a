//! An hour of GPU samples, GPU by GPU.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_store::Snapshot;
use gpublame_telemetry::GpuId;
use gpublame_telemetry::time::Window;
use gpublame_trace::{Entry, Hold, Identity, Name, Roster};

use super::Series;
use crate::Result;

#[derive(Debug, Default)]
pub struct Fleet {
    pub gpus: BTreeMap<Name, Series>,
}

/// A source that knows only host and index takes the UUID that another gives for them.
fn name<'a>(id: &GpuId, all: impl Iterator<Item = &'a GpuId>) -> Option<String> {
    let twins = all.filter(|other| {
        id.uuid.is_none() && (&other.host, other.index, other.mig) == (&id.host, id.index, id.mig)
    });
    let uuids: BTreeSet<&String> = twins.filter_map(|twin| twin.uuid.as_ref()).collect();
    match uuids.first() {
        Some(&uuid) if uuids.len() == 1 => GpuId { uuid: Some(uuid.clone()), ..id.clone() }.name(),
        _ => id.name(),
    }
}

impl Fleet {
    pub fn read(snapshot: &Snapshot, hour: i64, with_readings: bool) -> Result<Fleet> {
        let mut sources: BTreeMap<(GpuId, Option<String>), Series> = BTreeMap::new();
        snapshot.samples(Window::hour(hour), with_readings, |columns| {
            for (first, rows) in columns.runs() {
                let pods = first.pods.iter().map(|pod| pod.as_str().into()).collect();
                sources.entry((first.id, first.card)).or_default().extend(&columns, rows, pods);
            }
        })?;
        let names: Vec<Option<String>> = sources
            .keys()
            .map(|(id, _)| name(id, sources.keys().map(|(other, _)| other)))
            .collect();
        let mut gpus: BTreeMap<Name, (Identity, Vec<Series>)> = BTreeMap::new();
        for (name, ((id, card), source)) in names.into_iter().zip(sources) {
            let Some(name) = name else { continue };
            let gpu = gpus.entry(name.into()).or_default();
            gpu.0.merge(&Identity { id, card: card.map(Into::into) });
            gpu.1.push(source);
        }
        let series = |(name, (identity, sources))| (name, Series::merged(identity, sources));
        Ok(Fleet { gpus: gpus.into_iter().map(series).collect() })
    }

    pub fn roster(&self) -> Roster {
        let entry = |series: &Series| {
            let mut entry = Entry {
                identity: series.identity.clone(),
                seen: (series.times[0], series.times[series.times.len() - 1]),
                holds: vec![],
            };
            for (rows, pods) in series.holds() {
                for times in series.times[rows].chunk_by(|a, b| b - a <= Hold::LONGEST_GAP_NS) {
                    pods.iter().for_each(|pod| {
                        entry.add(Hold {
                            pod: pod.clone(),
                            start_ns: times[0],
                            end_ns: times[times.len() - 1],
                        })
                    });
                }
            }
            entry
        };
        Roster {
            gpus: self.gpus.iter().map(|(name, series)| (name.clone(), entry(series))).collect(),
        }
    }
}
