//! One model of a pool of replicas, for blame and for capacity plans. There is no I/O here.
//!
//! From a pool's [`ServedCall`]s, `learn` finds how its replicas take calls and how they slow as they
//! fill. That gives a [`cluster::Pool`], and a job for each call. `engine` plays jobs through pools.
#![allow(missing_docs)]

mod call;
pub mod cluster;
pub mod concurrency;
pub mod engine;
pub mod learn;
mod routing;

pub use call::{Call, CallIndex, QUEUED, ReplicaIndex, Served, ServedCall, SharedCall, together};
pub use cluster::Serving;
pub use routing::Routing;
