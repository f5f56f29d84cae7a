//! GPU samples, what they show beside the traced work, and which process runs on which GPU.

pub mod behaviour;
mod evidence;
mod fleet;
mod readings;
mod series;
mod stats;
mod usage;
mod usual;

pub use evidence::GpuEvidence;
pub(crate) use evidence::on_the_grid;
pub use fleet::{Fleet, FleetBuilder, Placement};
pub use readings::{Reading, Readings, frozen};
pub use series::Series;
pub use stats::{Interval, Joined, SampleStats, UtilisationFit};
pub use usage::GpuUsage;
pub use usual::{BestGpu, GpuReference, UsualGpu};
