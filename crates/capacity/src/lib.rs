//! Will the budget hold at another load, and with how many GPUs? There is no I/O here, and no polars.
//!
//! The window's traces become a cluster and its work (`observe`, `dependencies`, `infer`) and a pattern of
//! arrivals (`traffic`). These are played through queues (`engine`): first as they were, to see
//! whether that gives what was observed (`back_test`), and then as asked (`simulation`, `search`).
//!
//! The hidden items are for `gpublame-analysis`, and may change in any release.

mod back_test;
mod cluster;
mod dependencies;
mod engine;
mod infer;
mod observe;
mod planner;
mod question;
mod result;
mod routing;
mod search;
mod simulation;
mod traffic;
mod untraced;
mod words;

pub use question::Question;
pub use result::*;
pub use routing::Routing;
pub use words::times;
#[doc(hidden)]
pub use {observe::Observed, planner::plan};

/// Why there is no answer.
#[doc(hidden)]
#[derive(Debug)]
pub enum Error {
    /// The window has too little to plan from.
    NoPlan(String),
    /// The question names what the window does not have.
    Question(String),
}

type Result<T> = std::result::Result<T, Error>;
