//! Why a verification was slow. There is no I/O here, and no polars.
//!
//! An hour's `traces` show how each replica served its calls (`replicas`). Against a `baseline`, these
//! show `slowdowns`. `blame` divides a breach's excess time among suspects and gathers a row of
//! evidence for each, and `rules` turns such a row into a cause.
//!
//! The hidden modules are for `gpublame-analysis` and `gpublame-capacity`, and may change in any release.

#[doc(hidden)]
pub mod baseline;
#[doc(hidden)]
pub mod blame;
mod cause;
#[doc(hidden)]
pub mod context;
mod finding;
#[doc(hidden)]
pub mod gpu;
#[doc(hidden)]
pub mod order;
#[doc(hidden)]
pub mod release;
#[doc(hidden)]
pub mod replicas;
#[doc(hidden)]
pub mod roles;
mod rules;
#[doc(hidden)]
pub mod slowdowns;

#[doc(hidden)]
pub mod thresholds;
#[doc(hidden)]
pub mod traces;

pub use cause::{Cause, Reason};
pub use finding::{Confidence, Measurements};
