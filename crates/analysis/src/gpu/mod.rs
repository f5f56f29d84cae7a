//! The GPUs: their samples, who holds them, and which one a call ran on.

mod fleet;
mod readings;
mod roster;

pub use fleet::{Fleet, Identity, Series};
pub use readings::{Reading, Readings};
pub use roster::{Join, JoinedBy, Roster};
