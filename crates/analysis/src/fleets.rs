//! Reads an hour's GPU samples, whole or only as far as they say which GPUs there were.

use std::collections::BTreeSet;

use gpublame_attribution::gpu::{Fleet, FleetBuilder};
use gpublame_store::Snapshot;
use gpublame_telemetry::Field;
use gpublame_telemetry::time::Window;
use gpublame_trace::{GpuInventory, Name};
use serde::{Deserialize, Serialize};

use crate::Result;

#[derive(Default, Serialize, Deserialize)]
pub struct HourGpus {
    pub inventory: GpuInventory,
    /// Those whose utilisation changed. A spare GPU's does not.
    pub at_work: BTreeSet<Name>,
}

impl HourGpus {
    pub fn read(snapshot: &Snapshot, hour: i64) -> Result<HourGpus> {
        let (mut builder, columns) =
            (FleetBuilder::default(), [Field::Util, Field::EngineActive].map(Field::column));
        let is_read = |name: &str| columns.contains(&name);
        snapshot.sample_columns(Window::hour(hour), is_read, |rows| builder.add(&rows))?;
        let fleet = builder.finish();
        let at_work = fleet.gpus.iter().filter(|(_, series)| {
            let mut utils = (0..series.times.len()).filter_map(|row| series.get(row, Field::Util));
            utils.next().is_some_and(|first| utils.any(|util| util != first))
        });
        let at_work = at_work.map(|(name, _)| name.clone()).collect();
        Ok(HourGpus { inventory: fleet.inventory(), at_work })
    }
}

pub fn read_fleet(snapshot: &Snapshot, hour: i64) -> Result<Fleet> {
    let mut builder = FleetBuilder::default();
    snapshot.samples(Window::hour(hour), true, |rows| builder.add(&rows))?;
    Ok(builder.finish())
}
