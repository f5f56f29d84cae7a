//! Why a verification was slow. There is no store here, and no polars.
//!
//! The data runs forward, once:
//!
//! 1. An hour's `traces` show how each replica served its calls (`replicas`).
//! 2. Their figures go into the `history`, which gives the reference for any hour and the changes that lasted.
//! 3. Against that reference the `context` finds what moved: `slowdowns` of work, and `shifts` of load.
//! 4. The caller joins intervals to `gpu` samples. `slow_work` makes a row of evidence of each slowdown.
//! 5. `replay` puts each thing that moved back, and sees which queues that cures.
//! 6. `blame` divides a breach's excess time among them, and `rules` turns each row of evidence into a cause.
#![allow(missing_docs)]

mod baseline;
pub mod blame;
mod cause;
mod completeness;
pub mod context;
mod finding;
pub mod gpu;
pub mod history;
mod holds;
pub mod order;
pub mod release;
mod replay;
pub mod replicas;
pub mod roles;
mod rules;
mod shifts;
pub mod site;
mod slow_work;
pub mod slowdowns;
pub mod spool;
pub mod thresholds;
pub mod traces;

pub use cause::{Cause, Reason};
pub use finding::{Confidence, Finding, Measurements};
