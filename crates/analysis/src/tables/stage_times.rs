//! The table `stage_times`: a row for each stage of each verification, with its time on the critical path.

use std::ops::Range;

use bytemuck::{CheckedBitPattern, NoUninit};
use gpublame_attribution::replicas::ServedCall;
use gpublame_attribution::roles::Role;
use gpublame_attribution::spool::Spool;
use indexmap::IndexSet;
use polars::prelude::DataFrame;

use super::{AT_ONCE, HourTables, Wanted};
use crate::Result;
use crate::columns::Columns;

use crate::rollups::PHASES;

#[derive(Clone, Copy, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub struct StageRow {
    /// These are the indexes of its trace's row, and of a span class in the stage.
    trace: u32,
    class: u32,
    offset_ms: f32,
    phases_ms: [f32; PHASES.len()],
}

/// The shares of a call that are waiting, host work, GPU work, and work that no span divides.
fn shares(call: &ServedCall) -> [f32; 4] {
    let (gpu, undivided) = if call.split { (call.gpu_ms, 0.0) } else { (0.0, call.gpu_ms) };
    let phases = [call.wait_ms - call.unseen_ms, call.host_ms, gpu, undivided];
    let scale = 1.0 / phases.iter().sum::<f64>().max(1e-9);
    phases.map(|phase| (phase * scale) as f32)
}

impl HourTables<'_, '_> {
    /// The rows of each stage on each side of the budget.
    pub fn all_stage_rows(&self) -> Vec<Spool<StageRow>> {
        let count = self.traces.len();
        let rows = |first: usize| self.stage_rows(first..count.min(first + AT_ONCE));
        let spool = |rows| Spool::of(rows, self.context.hour.is_on_disk);
        let mut all = Vec::from_iter(rows(0).into_iter().map(spool));
        for later in (AT_ONCE..count).step_by(AT_ONCE).map(rows) {
            all.iter_mut().zip(later).for_each(|(all, own)| all.extend(own));
        }
        all
    }

    /// Some traces' rows, of each stage on each side of the budget.
    pub fn stage_rows(&self, traces: Range<usize>) -> Vec<Vec<StageRow>> {
        let (hour, work, mut stages) = (self.context.hour, &self.context.work, IndexSet::new());
        let stage_of = Vec::from_iter(
            hour.classes.iter().map(|class| stages.insert_full(&class.stage).0 as u32),
        );
        let mut by_key: Vec<Vec<StageRow>> = vec![Vec::new(); 2 * stages.len()];
        for (trace, row) in (traces.start as u32..)
            .zip(&self.traces[traces])
            .filter(|(_, row)| row.role == Role::Verification)
        {
            let nodes = &*hour.nodes_of(row.trace);
            for alike in
                nodes.chunk_by(|a, b| stage_of[a.class as usize] == stage_of[b.class as usize])
            {
                let (class, mut phases_ms) = (alike[0].class, [0.0; PHASES.len()]);
                let mut unseen_ms = 0.0;
                for node in alike {
                    let path_ms = node.path_ms() as f32;
                    match node.call().and_then(|call| work.id(call)) {
                        Some(id) => {
                            let call = &work.served[id];
                            phases_ms
                                .iter_mut()
                                .zip(shares(call))
                                .for_each(|(sum, share)| *sum += share * path_ms);
                            unseen_ms += if nodes[node.parent()].call == node.call {
                                0.0
                            } else {
                                // This wait came before its span began, and so lies in the time of the spans above it.
                                call.unseen_ms as f32
                            };
                        }
                        None => phases_ms[PHASES.len() - 1] += path_ms,
                    }
                }
                let [wait_ms, .., other_ms] = &mut phases_ms;
                let queued_ms = other_ms.min(unseen_ms);
                *wait_ms += queued_ms;
                *other_ms -= queued_ms;
                let (key, offset_ms) = (
                    2 * stage_of[class as usize] + u32::from(row.over_budget),
                    alike[0].start_ms() as f32,
                );
                match by_key[key as usize].last_mut().filter(|last| last.trace == trace) {
                    Some(last) => {
                        last.offset_ms = last.offset_ms.min(offset_ms);
                        last.phases_ms.iter_mut().zip(phases_ms).for_each(|(sum, ms)| *sum += ms);
                    }
                    None => {
                        by_key[key as usize].push(StageRow { trace, class, offset_ms, phases_ms })
                    }
                }
            }
        }
        by_key
    }

    pub fn stage_times_table(&self, rows: &[StageRow], wanted: Wanted) -> Result<DataFrame> {
        let trace = |row: &StageRow| &self.traces[row.trace as usize];
        let mut columns = Columns::some(rows, wanted)
            .text("trace_id", |r| trace(r).trace.id.to_string())
            .time("trace_start", |r| trace(r).trace.start_ns)
            .flag("breach", |r| trace(r).breach)
            .flag("over_budget", |r| trace(r).over_budget)
            .label("stage", |r| Some(&self.context.hour.classes[r.class as usize].stage))
            .real32("offset_ms", |r| r.offset_ms)
            .real32("path_ms", |r| r.phases_ms.iter().sum());
        for (phase, name) in PHASES.into_iter().enumerate() {
            columns = columns.real32(name, |r| r.phases_ms[phase]);
        }
        columns.build()
    }
}
