//! Every command and flag. Scripts depend on these names.

mod collect;
mod export;
mod plan;
mod query;
mod simulate;
pub mod values;

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use gpublame_telemetry::TraceId;
use gpublame_telemetry::time::{parse_duration, parse_zone};
use jiff::tz::TimeZone;

pub use collect::*;
pub use export::*;
pub use plan::*;
pub use query::*;
pub use simulate::*;
use values::trace_id;

/// The help of the build for GPU nodes leaves out the commands that it lacks.
const IS_FOR_NODES: bool = !cfg!(feature = "analysis");
const FOR_NODES: &str = "This is the build for GPU nodes. Queries and reports need the full build.";

/// Which model, on which GPU, made this verification slow, and what to do about it
#[derive(Debug, Parser)]
#[command(
    name = "gpublame",
    version,
    max_term_width = 110,
    after_help = if IS_FOR_NODES { FOR_NODES } else { "Start with:\n  gpublame demo" }
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// The store: a folder, or s3://BUCKET/PREFIX [default: ./gpublame-data]
    #[arg(
        long,
        global = true,
        env = "GPUBLAME_STORE",
        value_name = "PATH|URL",
        help_heading = "Everywhere"
    )]
    pub store: Option<PathBuf>,
    /// A TOML file of settings
    #[arg(
        long,
        global = true,
        env = "GPUBLAME_CONFIG",
        value_name = "FILE",
        help_heading = "Everywhere"
    )]
    pub config: Option<PathBuf>,
    /// Write messages as a log, with times and levels [default: text for serve and agent]
    #[arg(
        long,
        global = true,
        env = "GPUBLAME_LOG_FORMAT",
        value_enum,
        ignore_case = true,
        value_name = "FORMAT",
        help_heading = "Everywhere"
    )]
    pub log_format: Option<LogFormat>,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Send the bundled, simulated sample through a real OTLP connection, and report on it
    #[command(hide = IS_FOR_NODES, after_help = "Example:\n  gpublame demo --out demo")]
    Demo {
        /// Where the report goes, and the store unless --store names one
        #[arg(long, value_name = "DIR", default_value = "gpublame-demo")]
        out: PathBuf,
    },
    /// Receive traces and GPU metrics over OTLP, scrape dcgm-exporter, alert, and serve /metrics
    #[command(
        after_help = "Example:\n  gpublame serve --grpc 0.0.0.0:4317 --token-file token --scrape http://dcgm-exporter:9400/metrics"
    )]
    Serve(Serve),
    /// Store traces and GPU samples from files, or from Prometheus, Jaeger or Tempo
    #[command(
        after_help = "Examples:\n  gpublame import traces.jsonl.gz\n  gpublame import --host gpu-node-1 --tz UTC smi.csv\n  \
                            gpublame import --jaeger http://localhost:16686 --prometheus http://localhost:9090 --since -7d"
    )]
    Import(Import),
    /// Sample this host's GPUs through NVML, and send them over OTLP
    #[command(after_help = "Example:\n  gpublame agent --endpoint http://gpublame:4318")]
    Agent(Agent),
    /// Show the GPUs now: from NVML, from --scrape, or from the store if one is named or there is no driver
    #[command(after_help = "Example:\n  gpublame status --watch")]
    Status(Status),
    /// Give the verdict, the ranking of models, and the incidents
    #[command(
        hide = IS_FOR_NODES,
        after_help = "Example:\n  gpublame analyze --since yesterday --until today --max-breach-rate 1%"
    )]
    Analyze {
        #[command(flatten)]
        query: QueryFlags,
        #[command(flatten)]
        output: Output,
        #[command(flatten)]
        gate: Gate,
    },
    /// List each breach with its blame
    #[command(
        hide = IS_FOR_NODES,
        after_help = "Example:\n  gpublame breaches --since -2h --model paddleocr --format csv"
    )]
    Breaches {
        /// List the verifications that failed within the budget, in place of the breaches
        #[arg(long)]
        failures: bool,
        #[command(flatten)]
        query: QueryFlags,
        #[command(flatten)]
        output: Output,
        #[command(flatten)]
        gate: Gate,
    },
    /// List what changed and stayed changed: since when, why, and what it has cost
    #[command(hide = IS_FOR_NODES, after_help = "Examples:\n  gpublame changes --since -7d\n  gpublame changes --since -1h --model paddleocr --max-slowdown 10%")]
    Changes {
        /// Exit 3 if a standing change, or a version beside the one that it replaces, is slower by more than this (0.1 or 10%); 4 if the data cannot tell
        #[arg(long, value_name = "SHARE", value_parser = values::slowdown)]
        max_slowdown: Option<f64>,
        #[command(flatten)]
        query: QueryFlags,
        #[command(flatten)]
        output: Output,
    },
    /// Show the verification that holds a trace: its waterfall, its critical path, and the evidence
    #[command(hide = IS_FOR_NODES, after_help = "Example:\n  gpublame explain 4bf92f3577b34da6a3ce929d0e0e4736")]
    Explain {
        /// The trace's id, in hex
        #[arg(value_parser = trace_id, required_unless_present = "key")]
        trace_id: Option<TraceId>,
        /// In place of a trace's id: the newest verification with this value of the key
        #[arg(long, value_name = "VALUE", conflicts_with = "trace_id", allow_hyphen_values = true)]
        key: Option<String>,
        #[command(flatten)]
        query: QueryFlags,
        #[command(flatten)]
        output: Output,
    },
    /// List each GPU over the window
    #[command(hide = IS_FOR_NODES, after_help = "Example:\n  gpublame gpus --since -1d")]
    Gpus {
        #[command(flatten)]
        query: QueryFlags,
        #[command(flatten)]
        output: Output,
    },
    /// List each firing of an alert in the window
    #[command(after_help = "Example:\n  gpublame alerts --since -1d")]
    Alerts {
        #[command(flatten)]
        query: QueryFlags,
        #[command(flatten)]
        output: Output,
    },
    /// Give the headroom and the GPUs to order, or predict latency at another load or with other replicas
    #[command(
        hide = IS_FOR_NODES,
        after_help = "Examples:\n  gpublame plan --since -1d\n  gpublame plan --load 3 --replicas paddleocr=6\n  gpublame plan --load 3 --target-breach-rate 1% --spare"
    )]
    Plan(Plan),
    /// Write the window's report: index.html, a page for each incident and model, and report.json
    #[command(
        hide = IS_FOR_NODES,
        after_help = "Example:\n  gpublame report --since yesterday --until today --out report"
    )]
    Report {
        /// The report's folder
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
        /// Show the change since the same hours of the day before, or with --compare=7d, since the same window that long before
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        compare: Option<Option<i64>>,
        #[command(flatten)]
        query: QueryFlags,
        #[command(flatten)]
        gate: Gate,
    },
    /// Report yesterday and any missed day, keep the trend page, compact, and apply retention
    #[command(
        hide = IS_FOR_NODES,
        after_help = "Example:\n  gpublame nightly --out reports --tz Europe/Berlin --max-breach-rate 1%"
    )]
    Nightly(Nightly),
    /// Say what the telemetry lacks, and how to add it
    #[command(hide = IS_FOR_NODES, after_help = "Example:\n  gpublame doctor --since -1h")]
    Doctor {
        #[command(flatten)]
        query: QueryFlags,
        #[command(flatten)]
        output: Output,
    },
    /// Run SQL over spans, gpu_samples, gpu_owners, verifications, calls, stage_times, slowdowns, gpu_evidence, breaches, failures, incidents, changes, completion and gpu_costs
    #[command(
        hide = IS_FOR_NODES,
        after_help = "Example:\n  gpublame sql \"select model, avg(wait_ms) from calls group by model\""
    )]
    Sql {
        /// The query, in polars' dialect
        #[arg(value_name = "QUERY")]
        sql: String,
        #[command(flatten)]
        query: QueryFlags,
        #[command(flatten)]
        output: Output,
    },
    /// Fill a new store with a day of simulated traffic and faults
    #[command(hide = IS_FOR_NODES, after_help = "Example:\n  gpublame simulate --verifications 50000 --seed 7")]
    Simulate(Simulate),
    /// Compute the window's hours ahead of a query
    #[command(hide = IS_FOR_NODES, after_help = "Example:\n  gpublame reduce --since -7d --shard 0/4")]
    Reduce {
        /// Only the Ith of N equal shares of the work, counted from 0
        #[arg(long, value_name = "I/N")]
        shard: Option<String>,
        #[command(flatten)]
        query: QueryFlags,
    },
    /// Merge small files, set damaged ones aside, and apply retention
    #[command(after_help = "Example:\n  gpublame compact --retention 30d")]
    Compact(Retention),
    /// Remove verifications or a stretch of time from all of the store, for good
    #[command(
        after_help = "Examples:\n  gpublame purge --key 0807d2a4-49d7 --dry-run\n  gpublame purge --trace 4bf92f3577b34da6a3ce929d0e0e4736\n  gpublame purge --since 2026-03-10 --until 2026-03-11"
    )]
    Purge(Purge),
    /// Write dashboards, Prometheus rules, autoscaling manifests, or dcgm-exporter's counters
    #[command(hide = IS_FOR_NODES, subcommand, after_help = "Example:\n  gpublame export rules")]
    Export(Export),
    /// Print every setting with its default and its reason, and check the one that --config names
    #[command(after_help = "Example:\n  gpublame config > gpublame.toml")]
    Config,
    /// Find the cause of a firing alert, for serve
    #[command(hide = true)]
    Diagnose,
    /// Write shell completions and man pages
    #[command(hide = true, after_help = "Example:\n  gpublame manuals --out share")]
    Manuals {
        /// Their folder
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
    },
}

#[derive(Debug, Args)]
#[command(mut_arg("since", |flag| flag.hide(true).conflicts_with("out")), mut_arg("until", |flag| flag.hide(true).conflicts_with("out")))]
pub struct Nightly {
    /// The folder of the trend page, with a folder for each day
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Take this day for yesterday, and report it anew
    #[arg(long, value_name = "DATE")]
    pub date: Option<jiff::civil::Date>,
    /// Post the day's message to this webhook, once
    #[arg(long, value_name = "URL", env = "GPUBLAME_NIGHTLY_WEBHOOK", hide_env_values = true)]
    pub webhook: Option<String>,
    #[command(flatten)]
    pub retention: Retention,
    #[command(flatten)]
    pub query: QueryFlags,
    #[command(flatten)]
    pub gate: Gate,
}

#[derive(Debug, Args)]
pub struct Retention {
    /// Delete the hours that are older than this [default: keep everything]
    #[arg(long, value_name = "DURATION", value_parser = values::period)]
    pub retention: Option<values::Period>,
    /// Apply a retention that looks like a slip of the unit, such as 30m
    #[arg(long)]
    pub force: bool,
    /// Show what retention would delete, and change nothing
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Debug, Args)]
#[command(group = clap::ArgGroup::new("what").required(true))]
pub struct Purge {
    /// A trace's id, in hex; repeatable
    #[arg(long, visible_alias = "trace-id", value_name = "ID", value_parser = trace_id, group = "what", value_delimiter = ',')]
    pub trace: Vec<TraceId>,
    /// A value of the key, such as a session's id; repeatable
    #[arg(long, value_name = "VALUE", group = "what", allow_hyphen_values = true)]
    pub key: Vec<String>,
    /// The start of the time to remove, spans and GPU samples alike
    #[arg(
        long,
        value_name = "TIME",
        allow_hyphen_values = true,
        group = "what",
        requires = "until"
    )]
    pub since: Option<String>,
    /// The end of the time to remove, exclusive
    #[arg(
        long,
        value_name = "TIME",
        allow_hyphen_values = true,
        requires = "since",
        conflicts_with_all = ["trace", "key"]
    )]
    pub until: Option<String>,
    /// The zone of times with no offset [default: UTC]
    #[arg(long, value_name = "ZONE", value_parser = parse_zone, allow_hyphen_values = true)]
    pub tz: Option<TimeZone>,
    /// A receiver's log folder, if that is not in the store
    #[arg(long, value_name = "DIR", env = "GPUBLAME_LOG_DIR")]
    pub log_dir: Option<PathBuf>,
    /// Search this folder's reports for the traces too, beside those that the store knows of; repeatable
    #[arg(long, value_name = "DIR")]
    pub reports: Vec<PathBuf>,
    /// Show what would be removed, and change nothing
    #[arg(long)]
    pub dry_run: bool,
}

impl Command {
    /// Its flags for a query, if it is one.
    pub fn query_flags(&mut self) -> Option<&mut QueryFlags> {
        use Command::*;
        match self {
            Analyze { query, .. }
            | Breaches { query, .. }
            | Changes { query, .. }
            | Explain { query, .. }
            | Gpus { query, .. } => Some(query),
            Alerts { query, .. }
            | Report { query, .. }
            | Doctor { query, .. }
            | Sql { query, .. } => Some(query),
            Plan(flags) => Some(&mut flags.query),
            _ => None,
        }
    }
}
