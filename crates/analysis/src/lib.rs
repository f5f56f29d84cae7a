//! From stored spans and GPU samples to blame. Results are plain types; polars stays inside.
//!
//! The way is: scan Parquet, grow each trace into a tree, reduce an hour of them
//! (`reduce`), rebuild how replicas served the calls (`work`), join them to GPUs (`gpu`), blame each
//! breach (`blame`), and sum up (`findings`).

mod blame;
pub mod doctor;
mod explain;
pub mod findings;
mod frame;
mod gpu;
mod pipeline;
pub mod plan;
mod reduce;
mod roots;
mod scan;
mod shard;
mod sql;
mod survey;
mod visit;
mod work;

pub use blame::{Cause, Confidence};
pub use explain::{Explanation, PathPart, Waterfall, WaterfallSpan, explain};
pub use frame::Frame;
pub use gpublame_trace::{End, Query};
pub use shard::Shard;
pub use sql::TABLES;
pub use survey::{Scope, Survey};

/// An analysis failed.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] gpublame_store::Error),
    #[error("{0}")]
    Polars(String),
    #[error("{0}")]
    Sql(String),
    #[error("{0}")]
    NoSuchTrace(String),
    /// The window has too little to plan from.
    #[error("{0}")]
    NoPlan(String),
    /// The question names what the store does not have.
    #[error("{0}")]
    Question(String),
}

impl From<polars::error::PolarsError> for Error {
    fn from(error: polars::error::PolarsError) -> Self {
        Error::Polars(error.to_string())
    }
}

/// The result of an analysis.
pub type Result<T> = std::result::Result<T, Error>;
