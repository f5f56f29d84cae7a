//! What the alerts need to know of a stretch of traffic, so that they can be replayed without its spans.

use gpublame_telemetry::time::{MINUTE, SECOND};
use serde::{Deserialize, Serialize};

use crate::{Name, Origin, ReplicaId};

/// A replay's clock moves in steps of this length. The like events of one step are merged.
pub const STEP_NS: i64 = 5 * SECOND;
/// A verification whose work has not come for this long is overdue, once its budget has passed too.
pub const OVERDUE_NS: i64 = MINUTE;

/// Something that the traces show, at the time when a receiver could have known it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Activity {
    /// Nanoseconds since 1970, UTC.
    pub time_ns: i64,
    /// Where its verifications came from.
    pub origin: Origin,
    /// What happened.
    pub event: Event,
}

/// See [`Activity`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum Event {
    /// Spans came. Of the verifications that ended with them, `count` succeeded within the budget.
    Heard { count: u32, weight: f64 },
    /// A verification ended late. The culprit has only a model where no one replica is to blame.
    Breach { weight: f64, failed: bool, culprit: Option<Box<ReplicaId>> },
    /// A verification failed within the budget.
    Failed { weight: f64 },
    /// A verification's budget passed while its work waited for a worker that never came.
    Overdue,
    /// A model began to use a GPU, and went on until `last_ns`.
    OnGpu { gpu: Name, model: Name, pod: Option<Name>, last_ns: i64 },
}
