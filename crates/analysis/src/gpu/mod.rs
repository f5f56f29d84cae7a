//! The GPUs' samples.

mod fleet;
mod readings;
mod series;

pub use fleet::Fleet;
pub use gpublame_trace::{Join, JoinedBy, Roster};
pub use readings::{Reading, Readings};
pub use series::Series;
