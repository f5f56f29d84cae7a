//! GPU samples, what they show beside the traced work, and which process runs on which GPU.

pub mod behaviour;
mod evidence;
mod fleet;
mod readings;
mod series;
mod usage;

pub(crate) use evidence::on_the_grid;
pub use evidence::{GpuEvidence, Interval, SampleStats, UsualGpu};
pub use fleet::{Fleet, FleetBuilder, Placement};
pub use readings::{Reading, Readings};
pub use series::Series;
pub use usage::{BestGpu, GpuUsage, SampleJoin, UtilisationFit};
