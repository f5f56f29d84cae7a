//! What one verification's spans say: its stages, its model calls, its critical path, and the GPU of each call.
//!
//! Queries and the live alerts both use it, so they agree on what a model call is.

pub mod activity;
mod assembly;
pub mod busy;
pub mod flaws;
mod interner;
mod inventory;
pub mod names;
pub mod prices;
mod progress;
mod query;
mod replica;
pub mod requests;
pub mod roots;
mod sets;
mod site;
pub mod tree;

pub use assembly::{Assembly, assemble};
pub use interner::{Interner, ModelEvidence, SpanRow, Symbol};
pub use inventory::{Device, GpuInventory, Identity, Join, JoinedBy, PodAllocation};
pub use progress::{Progress, UsualParts};
pub use query::{Accepted, Condition, End, Labels, Outcome, Query, values};
pub use replica::{Operation, ReplicaId, ReplicaKey, replica_in_words};
pub use site::{Origin, site_of};
pub use tree::{SpanRole, Tree};

/// A name from telemetry.
pub type Name = std::sync::Arc<str>;
