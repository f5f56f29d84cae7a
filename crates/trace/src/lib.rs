//! What one verification's spans say: its stages, its model calls, its critical path, and the GPU of each call.
//!
//! Queries on a store and the live watch share it, so both mean the same by a call.

mod assembly;
pub mod busy;
pub mod names;
mod progress;
mod query;
pub mod roots;
mod roster;
mod sets;
mod site;
pub mod tree;
mod vocabulary;

pub use assembly::{Assembly, assemble};
pub use progress::{Progress, UsualParts};
pub use query::{Condition, End, Labels, Query, values};
pub use roster::{Entry, Hold, Identity, Join, JoinedBy, Roster};
pub use site::{Operation, Site, SiteKey};
pub use tree::Tree;
pub use vocabulary::{ModelEvidence, SpanRow, Vocabulary, Word};

/// A name from telemetry.
pub type Name = std::sync::Arc<str>;
