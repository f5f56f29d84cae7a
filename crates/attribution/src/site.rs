//! Where a pool runs. Replicas of different sites never take the same call, and are never compared.

use gpublame_trace::Name;
pub use gpublame_trace::site_of;
use serde::{Deserialize, Serialize};

/// The replicas that can take the same call.
#[derive(Debug, Default, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PoolId {
    pub site: Name,
    pub model: Name,
}

/// The traces that a trace is compared with.
#[derive(Debug, Default, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Cohort {
    /// The site of its root.
    pub site: Name,
    /// See [`crate::replicas::group`].
    pub group: Option<Name>,
}
