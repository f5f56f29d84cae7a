//! Drives the real binary, as its users do.
#![allow(clippy::unwrap_used)]

mod alerts;
mod blame;
mod config;
mod diagnosis;
mod doctor;
mod erasure;
mod exporters;
mod floods;
mod frameworks;
mod gpu_samples;
mod gpus_now;
mod import;
mod incident_pages;
mod intact;
mod invariance;
mod joined;
mod limits;
mod nightly;
mod output;
mod personal_data;
mod plan;
mod plan_queues;
mod queries;
mod reasons;
mod receiver;
mod released;
mod replicas;
mod roles;
mod safe_upkeep;
mod suggestions;
mod support;
mod tables;
mod tempo;
mod trace_stores;
mod upkeep;
