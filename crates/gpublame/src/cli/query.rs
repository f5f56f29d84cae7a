//! The flags that queries share.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use gpublame_telemetry::time::{parse_duration, parse_zone};
use gpublame_trace::Condition;
use jiff::tz::TimeZone;

use super::values::{objective, sample_rate, share};

#[derive(Debug, Args)]
#[command(next_help_heading = "Query")]
pub struct QueryFlags {
    /// The window's start: RFC 3339, a date, yesterday, today or -2h [default: the whole store]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub since: Option<String>,
    /// The window's end, exclusive
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub until: Option<String>,
    /// The zone of times with no offset, and of the times in sentences [default: UTC]
    #[arg(long, value_name = "ZONE", value_parser = parse_zone, allow_hyphen_values = true)]
    pub tz: Option<TimeZone>,
    /// Take the roots, the conditions, the budget and the objective from [slos.NAME] in the config
    #[arg(long, value_name = "NAME")]
    pub slo: Option<String>,
    /// A verification longer than this is a breach [default: 8s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub budget: Option<i64>,
    /// The share of verifications that should be within the budget [default: 99%]
    #[arg(long, value_name = "SHARE", value_parser = objective)]
    pub objective: Option<f64>,
    /// The name of a root span that is a verification; repeatable [default: those with a model call beneath]
    #[arg(long, value_name = "NAME")]
    pub root: Vec<String>,
    /// Only verifications that call this model, and only the breaches that it caused
    #[arg(long, value_name = "NAME")]
    pub model: Option<String>,
    /// Only traces with this kept attribute, or with KEY!=VALUE without it; repeatable
    #[arg(long = "where", value_name = "KEY=VALUE")]
    pub conditions: Vec<Condition>,
    /// Count each value of a kept attribute apart, and measure it against its own baseline
    #[arg(long, value_name = "KEY")]
    pub by: Option<String>,
    /// The share of traces that was kept, where their tracestate does not say
    #[arg(long, value_name = "SHARE", value_parser = sample_rate)]
    pub sample_rate: Option<f64>,
    /// Start from the raw spans, and neither read nor write the cache
    #[arg(long)]
    pub no_cache: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Table,
    Json,
    Jsonl,
    Csv,
    Parquet,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Output")]
pub struct Output {
    /// Parquet needs --out
    #[arg(long, value_enum, default_value = "table", ignore_case = true)]
    pub format: Format,
    /// Write to a file instead of standard output
    #[arg(long, value_name = "FILE", required_if_eq("format", "parquet"))]
    pub out: Option<PathBuf>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Gate")]
pub struct Gate {
    /// Exit 3 if the breach rate is above this (0.01 or 1%), or if there is no verification; 4 if the data cannot tell
    #[arg(long, value_name = "SHARE", value_parser = share)]
    pub max_breach_rate: Option<f64>,
    /// Exit 3 if more than this share of the verifications failed, or if there is no verification; 4 if the data cannot tell
    #[arg(long, value_name = "SHARE", value_parser = share)]
    pub max_failure_rate: Option<f64>,
}
