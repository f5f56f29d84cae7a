//! From the calls that a pool served to the pool, and to the work of each call.

mod batches;
pub mod clocks;
pub mod crowding;
mod faults;
mod model;

use gpublame_telemetry::stats::quantile;

pub use batches::LEAST_DELAY_MS;
pub use clocks::ClockCurve;
pub use crowding::RUNNING_BATCH;
pub use faults::stands_out;
pub use model::{Lean, Model};

/// With fewer calls than this, a kind of call has no time of its own.
const LEAST_CALLS: usize = 10;

fn typical(mut values: Vec<f64>) -> Option<f64> {
    quantile(&mut values, 0.5).filter(|&value| values.len() >= LEAST_CALLS && value > 0.0)
}
