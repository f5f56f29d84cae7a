//! The GPUs' samples.

mod fleet;
mod readings;

pub use fleet::{Fleet, Series};
pub use gpublame_trace::{Join, JoinedBy, Roster};
pub use readings::{Reading, Readings};
