//! Every command and flag. Scripts depend on these names.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use gpublame_telemetry::TraceId;
use gpublame_telemetry::time::{parse_duration, parse_zone};
use gpublame_trace::Condition;
use jiff::tz::TimeZone;

/// Which model, on which GPU, made this verification slow, and what to do about it
#[derive(Debug, Parser)]
#[command(
    name = "gpublame",
    version,
    max_term_width = 110,
    after_help = "Start with:\n  gpublame demo"
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// The store's folder [default: ./gpublame-data]
    #[arg(
        long,
        global = true,
        env = "GPUBLAME_STORE",
        value_name = "PATH",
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
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Send the bundled, simulated sample through a real OTLP connection, and report on it
    #[command(after_help = "Example:\n  gpublame demo --out demo")]
    Demo {
        /// Where the report goes, and the store unless --store names one
        #[arg(long, value_name = "DIR", default_value = "gpublame-demo")]
        out: PathBuf,
    },
    /// Receive traces and GPU metrics over OTLP
    #[command(after_help = "Example:\n  gpublame serve --grpc 0.0.0.0:4317 --http 0.0.0.0:4318")]
    Serve(Serve),
    /// Store traces and GPU samples from files, or from Prometheus, Jaeger or Tempo
    #[command(
        after_help = "Examples:\n  gpublame import traces.jsonl.gz\n  gpublame import --host gpu-node-1 --tz UTC smi.csv\n  \
                            gpublame import --jaeger http://localhost:16686 --prometheus http://localhost:9090 --since -7d"
    )]
    Import(Import),
    /// Give the verdict, the ranking of models, and the incidents
    #[command(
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
        after_help = "Example:\n  gpublame breaches --since -2h --model paddleocr --format csv"
    )]
    Breaches {
        #[command(flatten)]
        query: QueryFlags,
        #[command(flatten)]
        output: Output,
        #[command(flatten)]
        gate: Gate,
    },
    /// Show one trace: its waterfall, its critical path, and the evidence
    #[command(after_help = "Example:\n  gpublame explain 4bf92f3577b34da6a3ce929d0e0e4736")]
    Explain {
        /// The trace's id, in hex
        #[arg(value_parser = trace_id)]
        trace_id: TraceId,
        #[command(flatten)]
        query: QueryFlags,
        #[command(flatten)]
        output: Output,
    },
    /// List each GPU over the window
    #[command(after_help = "Example:\n  gpublame gpus --since -1d")]
    Gpus {
        #[command(flatten)]
        query: QueryFlags,
        #[command(flatten)]
        output: Output,
    },
    /// Write the window's report: index.html, a page for each model, and report.json
    #[command(
        after_help = "Example:\n  gpublame report --since yesterday --until today --out report"
    )]
    Report {
        /// The report's folder
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
        #[command(flatten)]
        query: QueryFlags,
        #[command(flatten)]
        gate: Gate,
    },
    /// Say what the telemetry lacks, and how to add it
    #[command(after_help = "Example:\n  gpublame doctor --since -1h")]
    Doctor {
        #[command(flatten)]
        query: QueryFlags,
        #[command(flatten)]
        output: Output,
    },
    /// Run SQL over spans, gpu_samples, gpu_owners, verifications, calls and breaches
    #[command(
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
    /// Fill a store with a day of simulated traffic and faults
    #[command(after_help = "Example:\n  gpublame simulate --verifications 50000 --seed 7")]
    Simulate(Simulate),
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Query")]
pub struct QueryFlags {
    /// The window's start: RFC 3339, a date, yesterday, today or -2h [default: the whole store]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub since: Option<String>,
    /// The window's end, which is not in it
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub until: Option<String>,
    /// The zone of times with no offset, and of the times in sentences [default: UTC]
    #[arg(long, value_name = "ZONE", value_parser = parse_zone, allow_hyphen_values = true)]
    pub tz: Option<TimeZone>,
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
    /// Start from the raw spans; read and write no reduced hour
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
    /// Exit 3 if the breach rate is above this (0.01 or 1%), or if there is no verification
    #[arg(long, value_name = "SHARE", value_parser = share)]
    pub max_breach_rate: Option<f64>,
}

#[derive(Debug, Args)]
pub struct Serve {
    /// The address for OTLP over gRPC
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:4317")]
    pub grpc: String,
    /// The address for OTLP over HTTP, and for /healthz
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:4318")]
    pub http: String,
}

#[derive(Debug, Args)]
#[command(group = clap::ArgGroup::new("server").multiple(true).requires("since"))]
pub struct Import {
    /// Files, folders, or - for standard input. The format is told by content; gzip and zstd are unpacked
    #[arg(value_name = "FILE", required_unless_present = "server")]
    pub files: Vec<PathBuf>,
    /// The host of GPU samples that name none
    #[arg(long, value_name = "NAME")]
    pub host: Option<String>,
    /// The zone of times that have none, as in nvidia-smi's logs
    #[arg(long, value_name = "ZONE", value_parser = parse_zone, allow_hyphen_values = true)]
    pub tz: Option<TimeZone>,
    /// The time of GPU samples that have none
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub at: Option<String>,
    /// The columns of a CSV file with no header, as given to nvidia-smi's --query-gpu
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub columns: Option<Vec<String>>,
    /// Fetch DCGM's series from this Prometheus
    #[arg(long, value_name = "URL", group = "server", help_heading = "Servers")]
    pub prometheus: Option<String>,
    /// Fetch traces from this Jaeger query service
    #[arg(long, value_name = "URL", group = "server", help_heading = "Servers")]
    pub jaeger: Option<String>,
    /// Fetch traces from this Tempo
    #[arg(long, value_name = "URL", group = "server", help_heading = "Servers")]
    pub tempo: Option<String>,
    /// The start of what is fetched: RFC 3339, a date, yesterday or -7d
    #[arg(
        long,
        value_name = "TIME",
        allow_hyphen_values = true,
        requires = "server",
        help_heading = "Servers"
    )]
    pub since: Option<String>,
    /// Its end [default: now]
    #[arg(
        long,
        value_name = "TIME",
        allow_hyphen_values = true,
        requires = "server",
        help_heading = "Servers"
    )]
    pub until: Option<String>,
    /// 'Name: value' for a tenant or a token, or @FILE with one a line; repeatable
    #[arg(long, short = 'H', value_name = "HEADER", requires = "server", help_heading = "Servers")]
    pub header: Vec<String>,
    /// Only traces that touch this service; repeatable
    #[arg(long, value_name = "NAME", requires = "server", help_heading = "Servers")]
    pub service: Vec<String>,
}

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
    /// All that blame can use
    All,
    /// No throttle reasons and no limits
    DcgmDefaults,
    /// No clock either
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
    /// For how long it arrives, up to 31 days. Each fault needs ten minutes
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = parse_duration)]
    pub duration: i64,
    /// Inject no fault
    #[arg(long)]
    pub healthy: bool,
    /// Run face match on the GPUs of OCR
    #[arg(long)]
    pub shared_gpus: bool,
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
    /// Write the faults, and the cause of each breach of 8 s, to this JSON file
    #[arg(long, value_name = "FILE")]
    pub truth: Option<PathBuf>,
}

fn trace_id(text: &str) -> Result<TraceId, &'static str> {
    TraceId::from_hex(&text.trim().replace('-', "")).ok_or("a trace id is up to 32 hex digits")
}

/// `0.01` or `1%`.
pub fn share(text: &str) -> Result<f64, &'static str> {
    let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let share = number.trim().parse::<f64>().ok().map(|number| number / whole);
    share.filter(|share| (0.0..=1.0).contains(share)).ok_or("expected a share such as 0.01 or 1%")
}

/// A bare 99 can only be a percentage.
pub fn objective(text: &str) -> Result<f64, &'static str> {
    share(text)
        .or_else(|_| share(&format!("{text}%")))
        .map_err(|_| "expected a share such as 0.99 or 99%")
}

pub fn sample_rate(text: &str) -> Result<f64, &'static str> {
    share(text)
        .ok()
        .filter(|&rate| rate > 0.0)
        .ok_or("expected the share that is kept, such as 0.1 or 10%")
}
