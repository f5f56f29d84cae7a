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
mod output;
mod queries;
mod receiver;
mod support;
mod tempo;
mod upkeep;
