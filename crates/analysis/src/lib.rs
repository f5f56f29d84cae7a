//! The batch job: from stored spans and GPU samples to tables, and from those to answers.
//!
//! An hour at a time, `extract` turns spans into traces, `history` keeps their profile, and `join` gives
//! intervals their GPUs' samples. The crate `gpublame-attribution` blames each breach, and `tables` holds the
//! result. `rollups`, `findings` and `sql` are lazy queries over those tables. Results are plain types; polars stays inside.

mod cache;

mod columns;
pub mod doctor;
mod explain;
mod extract;
pub mod findings;
mod fleets;
mod frame;
mod history;
mod hourly;
mod join;
mod pipeline;
mod placement;
pub mod plan;
mod recent;
mod rollups;
mod scan;
mod session;
mod shard;
mod sql;
mod tables;
mod visit;

pub use explain::{Explanation, PathPart, Waterfall, WaterfallSpan, explain};
pub use frame::Frame;
pub use gpublame_attribution::blame::{FactorReading, Rival};
pub use gpublame_attribution::{Cause, Confidence, Measurements, Reason};
pub use gpublame_trace::prices::money;
pub use gpublame_trace::{End, Query, replica_in_words};

pub use session::{Scope, Session};
pub use shard::{Reduced, Shard};
pub use sql::{SQL_TABLES, SqlRows};

/// An analysis failed.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] gpublame_store::Error),
    #[error("{0}")]
    Polars(String),
    #[error("cannot encode or decode an hour's result: {0}")]
    Encoding(#[from] postcard::Error),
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
