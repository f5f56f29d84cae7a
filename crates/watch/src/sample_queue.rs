//! An hour's stored samples on their way to a watch. They stay in their columns until their turn.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_store::{Result, Snapshot};
use gpublame_telemetry::columns::SampleColumns;
use gpublame_telemetry::time::Window;
use gpublame_telemetry::{GpuId, GpuSample};
use indexmap::IndexMap;

use crate::Watch;

pub struct SampleQueue {
    batches: Vec<SampleColumns>,
    runs: Vec<Run>,
    /// The rows that are left of each GPU, from all its sources, by time.
    gpus: Vec<std::vec::IntoIter<Row>>,
}

/// Rows with the same GPU and pods.
struct Run {
    /// It is filled with one row after another.
    sample: GpuSample,
    batch: usize,
}

struct Row {
    time_ns: i64,
    run: u32,
    /// Its index in its run's batch.
    index: u32,
}

/// The rows before a time, which are few.
fn before(rows: &[Row], until: i64) -> &[Row] {
    &rows[..rows.iter().take_while(|row| row.time_ns < until).count()]
}

impl SampleQueue {
    pub fn read(snapshot: &Snapshot, window: Window) -> Result<SampleQueue> {
        let (mut batches, mut runs, mut ranges) = (Vec::new(), Vec::new(), Vec::new());
        snapshot.samples(window, true, |batch| {
            for (sample, rows) in batch.runs() {
                runs.push(Run { sample, batch: batches.len() });
                ranges.push(rows);
            }
            batches.push(batch);
        })?;
        let ids = BTreeSet::from_iter(runs.iter().map(|run| &run.sample.id));
        let name = |id| (id, GpuId::name_among(id, ids.iter().copied()));
        let names = BTreeMap::from_iter(ids.iter().copied().map(name));
        let mut gpus = IndexMap::<_, Vec<Row>>::new();
        for ((run, Run { sample, batch }), rows) in (0..).zip(&runs).zip(ranges) {
            let times = batches[*batch].times();
            let rows = rows.map(|index| Row { time_ns: times[index], run, index: index as u32 });
            let own = gpus.entry(&names[&sample.id]).or_default();
            own.reserve(rows.len());
            own.extend(rows.filter(|row| window.contains(row.time_ns)));
        }
        gpus.values_mut().for_each(|rows| rows.sort_by_key(|row| row.time_ns));
        let gpus = gpus.into_values().map(Vec::into_iter).collect();
        Ok(SampleQueue { batches, runs, gpus })
    }

    pub fn first(&self) -> Option<i64> {
        self.gpus.iter().filter_map(|rows| Some(rows.as_slice().first()?.time_ns)).min()
    }

    pub fn last_before(&self, until: i64) -> Option<i64> {
        self.gpus
            .iter()
            .filter_map(|rows| Some(before(rows.as_slice(), until).last()?.time_ns))
            .max()
    }

    /// Gives a watch the samples up to a time. They go GPU by GPU, so that each is looked up only once.
    pub fn deliver_before(&mut self, until: i64, watch: &mut Watch, clock: i64) {
        for rows in &mut self.gpus {
            let due = before(rows.as_slice(), until);
            for own in due.chunk_by(|a, b| a.run == b.run) {
                let Run { sample, batch } = &mut self.runs[own[0].run as usize];
                let batch = &self.batches[*batch];
                sample.time_ns = own[0].time_ns;
                let Some(mut add) = watch.adder(sample, clock) else { continue };
                for row in own {
                    batch.refill(row.index as usize, sample);
                    add(sample);
                }
            }
            let count = due.len();
            rows.take(count).for_each(drop);
        }
        self.gpus.retain(|rows| rows.len() > 0);
    }
}
