//! Drives the real binary, as its users do.
#![allow(clippy::unwrap_used)]

mod alerts;
mod blame;
mod config;
mod doctor;
mod gpu_samples;
mod gpus_now;
mod import;
mod invariance;
mod limits;
mod nightly;
mod output;
mod plan;
mod queries;
mod receiver;
mod released;
mod support;
mod tempo;
mod upkeep;
