//! The flags of the commands that collect telemetry.

use std::path::PathBuf;

use clap::Args;
use gpublame_telemetry::time::{parse_duration, parse_zone};
use jiff::tz::TimeZone;

use super::Output;

#[derive(Debug, Default, Args)]
pub struct Serve {
    /// The address for OTLP over gRPC
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:4317")]
    pub grpc: String,
    /// The address for OTLP over HTTP, /metrics, /healthz and /readyz
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:4318")]
    pub http: String,
    /// The log's folder, which a store in a bucket needs [default: log/ in the store]
    #[arg(long, value_name = "DIR", env = "GPUBLAME_LOG_DIR")]
    pub log_dir: Option<PathBuf>,
    /// For live figures and alerts, a verification longer than this is a breach [default: 8s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub budget: Option<i64>,
    /// Scrape this dcgm-exporter, at every address that its name has; repeatable
    #[arg(long, value_name = "URL", help_heading = "GPU samples")]
    pub scrape: Vec<String>,
    /// Follow a Prometheus that scrapes dcgm-exporter
    #[arg(long, value_name = "URL", help_heading = "GPU samples")]
    pub prometheus: Option<String>,
    /// 'Name: value' for that Prometheus, or @FILE with one a line, which is read for each request; repeatable
    #[arg(
        long,
        short = 'H',
        value_name = "HEADER",
        requires = "prometheus",
        help_heading = "GPU samples"
    )]
    pub header: Vec<String>,
    /// The time between two requests to --scrape or --prometheus [default: 5s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, help_heading = "GPU samples")]
    pub scrape_interval: Option<i64>,
    /// Send alerts to this Alertmanager, at every address that its name has; repeat it for each member of a cluster
    #[arg(
        long,
        value_name = "URL",
        env = "GPUBLAME_ALERTMANAGER",
        value_delimiter = ',',
        hide_env_values = true,
        help_heading = "Alerts"
    )]
    pub alertmanager: Vec<String>,
    /// Post alerts to this webhook
    #[arg(
        long,
        value_name = "URL",
        env = "GPUBLAME_WEBHOOK",
        hide_env_values = true,
        help_heading = "Alerts"
    )]
    pub webhook: Option<String>,
    /// Serve TLS on both ports, with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key", help_heading = "Security")]
    pub tls_cert: Option<PathBuf>,
    /// Its PEM key
    #[arg(long, value_name = "FILE", requires = "tls_cert", help_heading = "Security")]
    pub tls_key: Option<PathBuf>,
    /// Require the bearer token in this file, or else in GPUBLAME_TOKEN, on every route but /healthz and /readyz
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    pub token_file: Option<PathBuf>,
    /// Listen beyond loopback with no token, so that anyone who reaches the ports can write and read /metrics
    #[arg(long, help_heading = "Security")]
    pub allow_unauthenticated: bool,
}

#[derive(Debug, Args)]
pub struct Nvml {
    /// Load NVML from this file [default: the driver's libnvidia-ml.so.1]
    #[arg(long, value_name = "PATH")]
    pub nvml_lib: Option<PathBuf>,
    /// This host's name, as its spans report it [default: the system's]
    #[arg(long, value_name = "NAME", env = "NODE_NAME")]
    pub host: Option<String>,
    /// The time between two samples, 100ms at least
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = super::values::interval)]
    pub interval: i64,
}

#[derive(Debug, Args)]
pub struct Agent {
    /// The receiver's address for OTLP over HTTP
    #[arg(
        long,
        value_name = "URL",
        default_value = "http://127.0.0.1:4318",
        env = "GPUBLAME_ENDPOINT",
        hide_env_values = true
    )]
    pub endpoint: String,
    #[command(flatten)]
    pub nvml: Nvml,
    /// Send the bearer token in this file, or else in GPUBLAME_TOKEN
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    pub token_file: Option<PathBuf>,
    /// Also trust the PEM certificates in this file
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    pub tls_ca: Option<PathBuf>,
}

#[derive(Debug, Args)]
pub struct Status {
    /// Refresh in place, with each GPU's recent utilisation
    #[arg(long, conflicts_with = "out")]
    pub watch: bool,
    /// Read this dcgm-exporter instead of NVML; repeatable
    #[arg(long, value_name = "URL", conflicts_with = "nvml_lib")]
    pub scrape: Vec<String>,
    #[command(flatten)]
    pub nvml: Nvml,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Debug, Args)]
#[command(group = clap::ArgGroup::new("server").multiple(true).requires("since"))]
pub struct Import {
    /// Files, folders, or - for standard input. The format is detected from the content; gzip and zstd are unpacked
    #[arg(value_name = "FILE", required_unless_present = "server")]
    pub files: Vec<PathBuf>,
    /// The host to record for GPU samples that name none
    #[arg(long, value_name = "NAME")]
    pub host: Option<String>,
    /// The time zone of timestamps with no offset, as in nvidia-smi's logs
    #[arg(long, value_name = "ZONE", value_parser = parse_zone, allow_hyphen_values = true)]
    pub tz: Option<TimeZone>,
    /// The time to record for GPU samples that have no timestamp
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub at: Option<String>,
    /// The columns of a CSV file with no header, as given to nvidia-smi's --query-gpu
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub columns: Option<Vec<String>>,
    /// Read everything again, and do not resume an import that did not finish
    #[arg(long)]
    pub restart: bool,
    /// Fetch the GPUs' series from this Prometheus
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
