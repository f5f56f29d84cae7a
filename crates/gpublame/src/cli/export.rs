//! The flags of `export`.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::QueryFlags;

#[derive(Debug, Subcommand)]
pub enum Export {
    /// Grafana dashboards: an overview, and one for each model in the store or for --model
    #[command(after_help = "Example:\n  gpublame export grafana --since -1d --out dashboards")]
    Grafana {
        /// Write a file for each to this folder, instead of a JSON list to standard output
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
        #[command(flatten)]
        query: QueryFlags,
    },
    /// The alerts as Prometheus rules, with the config's thresholds
    #[command(after_help = "Example:\n  gpublame export rules > gpublame.rules.yml")]
    Rules {
        /// Write to a file instead of standard output
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
    /// A HorizontalPodAutoscaler on GPU utilisation or on the queue, with the prometheus-adapter rule that it needs
    #[command(
        after_help = "Example:\n  gpublame export hpa --deployment ocr-worker --namespace kyc | kubectl apply -f -"
    )]
    Hpa(Hpa),
    /// dcgm-exporter's counters file, with the command that starts it
    #[command(after_help = "Example:\n  gpublame export dcgm --version 3.3.5 > gpublame.csv")]
    Dcgm {
        /// The exporter's version, or its image's tag
        #[arg(
            long,
            visible_alias = "exporter-version",
            value_name = "VERSION",
            default_value = "4"
        )]
        version: String,
        /// The time between two of its readings
        #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = super::values::interval)]
        interval: i64,
        /// Write to a file instead of standard output
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
}

#[derive(Debug, Args)]
pub struct Hpa {
    /// The Deployment to scale; repeatable [default: each service in the store that serves a model]
    #[arg(long, value_name = "NAME", value_parser = name)]
    pub deployment: Vec<String>,
    /// Its namespace
    #[arg(long, value_name = "NAME", default_value = "default", value_parser = name)]
    pub namespace: String,
    /// The percent of utilisation, or the calls a pod, to hold [default: 75, or 1 call]
    #[arg(long, value_name = "TARGET", value_parser = super::plan::multiple)]
    pub target: Option<f64>,
    /// Take the cheapest targets that hold the objective when the window is replayed under this autoscaler
    #[arg(long, conflicts_with = "target")]
    pub from_plan: bool,
    #[command(flatten)]
    pub scaling: super::plan::Scaling,
    /// Prometheus scrapes the exporter with honorLabels, so the workload is in `pod` and not in `exported_pod`
    #[arg(long)]
    pub honor_labels: bool,
    /// Write a KEDA ScaledObject instead, which asks the Prometheus at this URL
    #[arg(long, value_name = "URL", num_args = 0..=1, default_missing_value = "http://prometheus-operated.monitoring.svc:9090")]
    pub keda: Option<String>,
    /// Write to a file instead of standard output
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    #[command(flatten)]
    pub query: QueryFlags,
}

fn name(text: &str) -> Result<String, &'static str> {
    let is_plain =
        text.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b"-.".contains(&b));
    let is_name =
        is_plain && (1..=253).contains(&text.len()) && text.trim_matches(['-', '.']) == text;
    is_name
        .then(|| text.into())
        .ok_or("a Kubernetes name has lower-case letters, digits, and dashes between them")
}
