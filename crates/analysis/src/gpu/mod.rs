//! The GPUs' samples, and which replica runs on which GPU.

mod behaviour;
mod fleet;
mod placement;
mod readings;
mod series;

pub use fleet::Fleet;
pub use gpublame_trace::{Join, JoinedBy, Roster};
pub use placement::Placement;
pub use readings::{Reading, Readings};
pub use series::Series;
