//! What one trace says: its stages, its model calls, its critical path, and the GPU of each call.
//!
//! Queries on a store and the live watch share it, so both mean the same by a call.

mod query;
mod roster;
mod site;
pub mod tree;
mod vocabulary;

pub use query::{Condition, End, Labels, Query, values};
pub use roster::{Entry, Hold, Identity, Join, JoinedBy, Roster};
pub use site::{Operation, Site, SiteKey};
pub use tree::Tree;
pub use vocabulary::{SpanRow, Vocabulary, Word};

/// A name from telemetry.
pub type Name = std::sync::Arc<str>;
