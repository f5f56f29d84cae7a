//! Will the budget hold at another load, and with how many GPUs? There is no I/O here, and no polars.
//!
//! The window's traces become a cluster and its work (`observe`, `graph`, `learn`) and a pattern of
//! arrivals (`traffic`). These are played through `gpublame-pool`: first as they were, to see
//! whether that gives what was observed (`back_test`, `held_out`), and then as asked (`simulation`,
//! `search`, `orders`, `remedies`, `autoscaler`).

mod autoscaler;
mod back_test;
mod basis;
mod calibrate;
mod facts;
mod forecast;
mod graph;
mod held_out;
mod incidents;
mod learn;
mod observe;
mod orders;
mod planner;
mod purchase;
mod question;
mod remedies;
mod result;
mod rivals;
mod search;
mod shopping;
mod simulation;
mod traffic;
mod untraced;
mod warnings;
mod words;

pub use autoscaler::{Autoscaled, Autoscaler, FleetRun};
pub use basis::Basis;
pub use facts::{Facts, ModelFacts};
pub use forecast::Growth;
pub use gpublame_pool::engine::autoscaler::{METRIC_WINDOW_S, SCALE_DOWN_AFTER_S, Signal};
pub use gpublame_pool::{Routing, Serving};
pub use held_out::MIN_CONTRAST;
pub use incidents::{Incidents, Overload, Place, Standing};
pub use observe::{Days, Observed};
pub use planner::plan;
pub use question::Question;
pub use result::*;
pub use warnings::ENOUGH_VERIFICATIONS;
pub use words::times;

/// Why there is no answer.
#[derive(Debug)]
pub enum Error {
    /// The window has too little to plan from.
    NoPlan(String),
    /// The question names what the window does not have.
    Question(String),
}

type Result<T> = std::result::Result<T, Error>;
