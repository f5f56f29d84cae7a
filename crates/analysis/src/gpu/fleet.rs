//! An hour of GPU samples, with one row for each GPU and moment.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use gpublame_telemetry::schema::POD_SEPARATOR;
use gpublame_telemetry::{Field, GpuId};
use polars::prelude::DataFrame;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::reduce::Name;
use crate::scan::{integers, reals, texts};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Fleet {
    pub gpus: BTreeMap<Name, Series>,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Identity {
    pub id: GpuId,
    pub card: Option<Name>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Series {
    pub identity: Identity,
    pub times: Vec<i64>,
    /// A column for each [`Field`]. A missing value is NaN, and a column of nothing else is empty.
    columns: Vec<Vec<f64>>,
    /// For each row, the place in `pod_sets` of the pods that held the GPU.
    held_by: Vec<u32>,
    pod_sets: Vec<Vec<Name>>,
    /// How many impossible values were left out.
    pub rejected: usize,
}

impl Identity {
    /// `host/index` where both are known, which people find easier than a UUID.
    pub fn label(&self) -> Option<String> {
        self.id.index.and(GpuId { uuid: None, ..self.id.clone() }.name())
    }

    /// Adds what another source knows. The result is the same in any order.
    pub fn merge(&mut self, other: &Identity) {
        let (ours, theirs) = (std::mem::take(&mut self.id), other.id.clone());
        let (host, index) = (ours.host, ours.index).max((theirs.host, theirs.index));
        self.id =
            GpuId { uuid: ours.uuid.max(theirs.uuid), host, index, mig: ours.mig.max(theirs.mig) };
        self.card = self.card.take().max(other.card.clone());
    }
}

impl Series {
    /// A reading, or what the other readings of its row give for it.
    pub fn get(&self, row: usize, field: Field) -> Option<f64> {
        let raw = |field: Field| {
            self.columns[field as usize].get(row).copied().filter(|value| !value.is_nan())
        };
        raw(field).or_else(|| match field {
            Field::Util => raw(Field::EngineActive),
            Field::VramTotal => Some(
                raw(Field::VramUsed)?
                    + raw(Field::VramFree)?
                    + raw(Field::VramReserved).unwrap_or(0.0),
            ),
            Field::VramFree => Some(
                (raw(Field::VramTotal)?
                    - raw(Field::VramUsed)?
                    - raw(Field::VramReserved).unwrap_or(0.0))
                .max(0.0),
            ),
            _ => None,
        })
    }

    pub fn has(&self, field: Field) -> bool {
        let stored = |field: Field| !self.columns[field as usize].is_empty();
        stored(field) || (field == Field::Util && stored(Field::EngineActive))
    }

    pub fn pods(&self, row: usize) -> &[Name] {
        &self.pod_sets[self.held_by[row] as usize]
    }
}

/// The stored rows of some frames, as plain columns.
#[derive(Default)]
struct Rows<'a> {
    times: Vec<i64>,
    pods: Vec<Option<&'a str>>,
    rejected: Vec<i64>,
    columns: Vec<Vec<Option<f64>>>,
    /// Each way in which a source describes a GPU, with its rows.
    sources: Vec<(Identity, Vec<usize>)>,
}

impl<'a> Rows<'a> {
    fn read(frames: &'a [DataFrame]) -> Result<Rows<'a>> {
        let mut rows = Rows { columns: vec![vec![]; Field::ALL.len()], ..Default::default() };
        let mut places = HashMap::new();
        for frame in frames {
            let names = texts(frame, "uuid")?.zip(texts(frame, "host")?).zip(texts(frame, "card")?);
            let numbers = integers(frame, "gpu_index")?.zip(integers(frame, "mig")?);
            let mut last = None;
            for (row, key) in (rows.times.len()..).zip(names.zip(numbers)) {
                let (((uuid, host), card), (index, mig)) = key;
                let place = last
                    .filter(|(same, _)| *same == key)
                    .map(|(_, place)| place)
                    .unwrap_or_else(|| {
                        *places.entry(key).or_insert_with(|| {
                            let number = |n: Option<i64>| n.map(|n| n as u32);
                            let id = GpuId {
                                uuid: uuid.map(Into::into),
                                host: host.map(Into::into),
                                index: number(index),
                                mig: number(mig),
                            };
                            rows.sources
                                .push((Identity { id, card: card.map(Into::into) }, vec![]));
                            rows.sources.len() - 1
                        })
                    });
                last = Some((key, place));
                rows.sources[place].1.push(row);
            }
            rows.times.extend(integers(frame, "time")?.map(Option::unwrap_or_default));
            rows.rejected.extend(integers(frame, "rejected")?.map(Option::unwrap_or_default));
            rows.pods.extend(texts(frame, "pods")?);
            for (field, column) in Field::ALL.iter().zip(&mut rows.columns) {
                if frame.column(field.column())?.null_count() < frame.height() {
                    column.resize(rows.times.len() - frame.height(), None);
                    column.extend(reals(frame, field.column())?);
                }
            }
        }
        Ok(rows)
    }

    /// A source that knows only host and index takes the UUID that another gives for them.
    fn name(&self, id: &GpuId) -> Option<String> {
        let place = |id: &GpuId| (id.host.clone(), id.index, id.mig);
        let twins = self
            .sources
            .iter()
            .map(|(other, _)| &other.id)
            .filter(|other| id.uuid.is_none() && place(other) == place(id));
        let uuids: BTreeSet<&String> = twins.filter_map(|twin| twin.uuid.as_ref()).collect();
        match uuids.first() {
            Some(&uuid) if uuids.len() == 1 => {
                GpuId { uuid: Some(uuid.clone()), ..id.clone() }.name()
            }
            _ => id.name(),
        }
    }

    /// Merges the rows of each moment. As at the door, the larger of two readings stays.
    fn series(&self, identity: Identity, mut rows: Vec<usize>) -> Series {
        rows.sort_by_key(|&row| self.times[row]);
        let moments: Vec<&[usize]> =
            rows.chunk_by(|&a, &b| self.times[a] == self.times[b]).collect();
        let mut series = Series { identity, ..Default::default() };
        for column in &self.columns {
            let merged = |moment: &&[usize]| {
                moment.iter().filter_map(|&row| *column.get(row)?).fold(f64::NAN, f64::max)
            };
            let values: Vec<f64> =
                if column.is_empty() { vec![] } else { moments.iter().map(merged).collect() };
            series.columns.push(if values.iter().all(|value| value.is_nan()) {
                vec![]
            } else {
                values
            });
        }
        let mut last: Option<Vec<&str>> = None;
        for moment in moments {
            series.times.push(self.times[moment[0]]);
            series.rejected +=
                moment.iter().fold(0, |all, &row| all | self.rejected[row]).count_ones() as usize;
            let mut pods: Vec<&str> = moment
                .iter()
                .filter_map(|&row| self.pods[row])
                .flat_map(|p| p.split(POD_SEPARATOR))
                .collect();
            pods.sort_unstable();
            pods.dedup();
            if last.as_ref() != Some(&pods) {
                series.pod_sets.push(pods.iter().map(|&pod| pod.into()).collect());
                last = Some(pods);
            }
            series.held_by.push(series.pod_sets.len() as u32 - 1);
        }
        series
    }
}

impl Fleet {
    pub fn from_frames(frames: &[DataFrame]) -> Result<Fleet> {
        let rows = Rows::read(frames)?;
        let mut gpus: BTreeMap<String, (Identity, Vec<usize>)> = BTreeMap::new();
        for (identity, own) in &rows.sources {
            let Some(name) = rows.name(&identity.id) else { continue };
            let gpu = gpus.entry(name).or_default();
            gpu.0.merge(identity);
            gpu.1.extend(own);
        }
        Ok(Fleet {
            gpus: gpus
                .into_iter()
                .map(|(name, (identity, own))| (name.into(), rows.series(identity, own)))
                .collect(),
        })
    }
}
