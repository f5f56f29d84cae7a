//! Drives the real binary, as its users do.
#![allow(clippy::unwrap_used)]

mod alerts;
mod blame;
mod config;
mod doctor;
mod frameworks;
mod gpu_samples;
mod gpus_now;
mod import;
mod invariance;
mod joined;
mod limits;
mod nightly;
mod output;
mod plan;
mod plan_queues;
mod queries;
mod reasons;
mod receiver;
mod released;
mod replicas;
mod roles;
mod support;
mod tables;
mod tempo;
mod upkeep;
