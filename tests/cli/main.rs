//! Drives the real binary, as its users do.
#![allow(clippy::unwrap_used)]

mod blame;
mod doctor;
mod gpu_samples;
mod import;
mod invariance;
mod output;
mod queries;
mod receiver;
mod support;
mod tempo;
