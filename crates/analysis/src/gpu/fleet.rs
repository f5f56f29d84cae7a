//! An hour of GPU samples, with one row for each GPU and moment.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use gpublame_store::Snapshot;
use gpublame_telemetry::columns::SampleColumns;
use gpublame_telemetry::time::Window;
use gpublame_telemetry::{Field, GpuId, Values};
use gpublame_trace::{Entry, Hold, Identity, Name, Roster};

use crate::Result;

#[derive(Debug, Default)]
pub struct Fleet {
    pub gpus: BTreeMap<Name, Series>,
}

#[derive(Debug, Default)]
pub struct Series {
    pub identity: Identity,
    pub times: Vec<i64>,
    /// A column for each [`Field`]. A missing value is NaN, and a column of nothing else is empty.
    columns: Vec<Vec<f64>>,
    /// The pods that held the GPU, from each row at which they changed.
    holders: Vec<(usize, Vec<Name>)>,
    /// How many impossible values were left out.
    pub rejected: usize,
}

struct Row<'a>(&'a Series, usize);

impl Values for Row<'_> {
    fn stated(&self, field: Field) -> Option<f64> {
        self.0.columns[field as usize].get(self.1).copied().filter(|value| !value.is_nan())
    }
}

/// Stored rows in which one source shows one GPU with the same pods.
struct Run<'a> {
    columns: &'a SampleColumns,
    rows: Range<usize>,
    pods: Vec<Name>,
}

impl Run<'_> {
    fn times(&self) -> &[i64] {
        &self.columns.times()[self.rows.clone()]
    }
}

impl Series {
    #[inline]
    pub fn get(&self, row: usize, field: Field) -> Option<f64> {
        Row(self, row).get(field)
    }

    pub fn has(&self, field: Field) -> bool {
        let stored = |field: Field| !self.columns[field as usize].is_empty();
        stored(field) || (field == Field::Util && stored(Field::EngineActive))
    }

    pub fn pods(&self, row: usize) -> &[Name] {
        &self.holders[self.holders.partition_point(|holder| holder.0 <= row) - 1].1
    }

    /// The rows from `start` to `end`, both included.
    pub fn between(&self, start: i64, end: i64) -> Range<usize> {
        let first = self.times.partition_point(|&time| time < start);
        first..self.times.partition_point(|&time| time <= end).max(first)
    }

    /// Merges the rows of each moment. As at the door, the larger of two readings stays.
    fn of(identity: Identity, runs: &[Run]) -> Series {
        let mut times: Vec<i64> = runs.iter().flat_map(Run::times).copied().collect();
        let in_order = times.is_sorted_by(|a, b| a < b);
        let places: Vec<usize> = if in_order {
            (0..times.len()).collect()
        } else {
            let stored = times.clone();
            times.sort();
            times.dedup();
            stored.iter().map(|time| times.partition_point(|other| other < time)).collect()
        };
        let mut rest = &places[..];
        let placed: Vec<(&Run, &[usize])> = runs
            .iter()
            .map(|run| (run, rest.split_off(..run.rows.len()).unwrap_or_default()))
            .collect();

        let column = |field: Field| {
            let mut column = Vec::new();
            for (run, places) in &placed {
                let Some(values) = run
                    .columns
                    .readings(field)
                    .get(run.rows.clone())
                    .filter(|values| values.iter().any(|value| !value.is_nan()))
                else {
                    continue;
                };
                column.resize(times.len(), f64::NAN);
                places
                    .iter()
                    .zip(values)
                    .for_each(|(&at, &value)| column[at] = value.max(column[at]));
            }
            column
        };
        let mut rejected = vec![0u32; times.len()];
        for (run, places) in &placed {
            places
                .iter()
                .zip(run.rows.clone())
                .for_each(|(&at, row)| rejected[at] |= run.columns.rejected(row));
        }
        let mut holders: Vec<(usize, Vec<Name>)> = Vec::new();
        if in_order {
            holders.extend(placed.iter().map(|(run, places)| (places[0], run.pods.clone())));
        } else {
            let mut pods = vec![BTreeSet::new(); times.len()];
            placed
                .iter()
                .for_each(|(run, places)| places.iter().for_each(|&at| pods[at].extend(&run.pods)));
            holders.extend(
                pods.into_iter().map(|pods| pods.into_iter().cloned().collect()).enumerate(),
            );
        }
        holders.dedup_by(|next, kept| next.1 == kept.1);
        let rejected = rejected.iter().map(|bits| bits.count_ones() as usize).sum();
        Series { identity, columns: Field::ALL.map(column).into(), times, holders, rejected }
    }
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
        let mut groups = Vec::new();
        snapshot.samples(Window::hour(hour), with_readings, |columns| groups.push(columns))?;
        let mut sources: BTreeMap<(GpuId, Option<String>), Vec<Run>> = BTreeMap::new();
        for columns in &groups {
            for (first, rows) in columns.runs() {
                let pods = first.pods.iter().map(|pod| pod.as_str().into()).collect();
                sources.entry((first.id, first.card)).or_default().push(Run {
                    columns,
                    rows,
                    pods,
                });
            }
        }
        let names: Vec<Option<String>> = sources
            .keys()
            .map(|(id, _)| name(id, sources.keys().map(|(other, _)| other)))
            .collect();
        let mut gpus: BTreeMap<Name, (Identity, Vec<Run>)> = BTreeMap::new();
        for (name, ((id, card), runs)) in names.into_iter().zip(sources) {
            let Some(name) = name else { continue };
            let gpu = gpus.entry(name.into()).or_default();
            gpu.0.merge(&Identity { id, card: card.map(Into::into) });
            gpu.1.extend(runs);
        }
        let series = |(name, (identity, mut runs)): (Name, (Identity, Vec<Run>))| {
            runs.sort_by_key(|run| run.times()[0]);
            (name, Series::of(identity, &runs))
        };
        Ok(Fleet { gpus: gpus.into_iter().map(series).collect() })
    }

    pub fn roster(&self) -> Roster {
        let entry = |series: &Series| {
            let mut entry = Entry {
                identity: series.identity.clone(),
                seen: (series.times[0], series.times[series.times.len() - 1]),
                holds: vec![],
            };
            let ends =
                series.holders.iter().skip(1).map(|holder| holder.0).chain([series.times.len()]);
            for ((first, pods), end) in series.holders.iter().zip(ends) {
                for times in
                    series.times[*first..end].chunk_by(|a, b| b - a <= Hold::LONGEST_GAP_NS)
                {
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
