//! The flags of `simulate`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use gpublame_telemetry::time::parse_duration;

use super::values::sample_rate;

#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum Style {
    /// A span for each phase, and the GPU's UUID
    Sdk,
    /// Triton's spans and events; only the pod is known
    Triton,
    /// One span a call, with host and index
    Bare,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum Fields {
    /// Every field that blame can use
    All,
    /// No throttle reasons and no limits
    DcgmDefaults,
    /// No throttle reasons, no limits and no clock
    Basic,
}

#[derive(Debug, Args)]
pub struct Simulate {
    /// How many verifications arrive, up to 20 million
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=20_000_000))]
    pub verifications: u32,
    /// The same seed and start give the same data
    #[arg(long, value_name = "S", default_value_t = 1)]
    pub seed: u64,
    /// When the traffic starts, in UTC
    #[arg(long, value_name = "TIME", default_value = "yesterday", allow_hyphen_values = true)]
    pub start: String,
    /// For how long traffic arrives, up to 31 days. Each fault needs ten minutes
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = parse_duration)]
    pub duration: i64,
    /// Inject no fault
    #[arg(long)]
    pub healthy: bool,
    /// The faults, in order [default: the first eleven, from heat to cold_start]
    #[arg(long, value_name = "NAME", value_delimiter = ',', conflicts_with = "healthy")]
    #[cfg_attr(feature = "analysis", arg(value_parser = fault_names()))]
    pub faults: Vec<String>,
    /// A fault that begins and stays. Other faults then come only if --faults names them
    #[arg(long, value_name = "NAME", conflicts_with = "healthy")]
    #[cfg_attr(feature = "analysis", arg(value_parser = lasting_names()))]
    pub lasting: Option<String>,
    /// When that begins [default: after a third of the duration]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, requires = "lasting")]
    pub lasting_after: Option<i64>,
    /// Make each fault only just strong enough to be seen. Such faults break a budget of about 5 s
    #[arg(long)]
    pub mild: bool,
    /// Inject two faults at a time
    #[arg(long)]
    pub in_pairs: bool,
    /// Use small cards, which meet their power limit whenever they are busy
    #[arg(long)]
    pub small_cards: bool,
    /// Run face match on the GPUs of OCR
    #[arg(long)]
    pub shared_gpus: bool,
    /// Use one kind of card, and not two
    #[arg(long)]
    pub same_cards: bool,
    /// How the workers are traced
    #[arg(long, value_enum, default_value = "sdk")]
    pub style: Style,
    /// The share of traces that is kept
    #[arg(long, value_name = "SHARE", default_value = "1", value_parser = sample_rate)]
    pub sample_rate: f64,
    /// The fields of the GPU samples
    #[arg(long, value_enum, default_value = "all")]
    pub gpu_fields: Fields,
    /// Seconds between GPU samples
    #[arg(long, value_name = "SECONDS", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    pub gpu_interval: u32,
    /// Write OTLP JSON lines to this folder instead of filling the store
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Write the faults, and the cause of each breach, to this JSON file
    #[arg(long, value_name = "FILE")]
    pub truth: Option<PathBuf>,
    /// The budget by which --truth counts breaches
    #[arg(long, value_name = "DURATION", default_value = "8s", value_parser = parse_duration, requires = "truth")]
    pub budget: i64,
}

#[cfg(feature = "analysis")]
fn fault_names() -> clap::builder::PossibleValuesParser {
    gpublame_simulate::FaultType::ALL.iter().map(|fault| fault.name()).chain(["all"]).into()
}

#[cfg(feature = "analysis")]
fn lasting_names() -> clap::builder::PossibleValuesParser {
    gpublame_simulate::FaultType::LASTING.iter().map(|fault| fault.name()).into()
}
