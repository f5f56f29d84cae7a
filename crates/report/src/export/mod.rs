//! Files for the programs around gpublame: Grafana, Prometheus, dcgm-exporter and Kubernetes.
//!
//! They are built as values and then serialised, so a name from telemetry stays text in them.

mod autoscaling;
mod dcgm;
mod grafana;
mod rules;
mod series;

pub use autoscaling::{Autoscaling, Workload, kubernetes_name};
pub use dcgm::dcgm_counters;
pub use grafana::dashboards;
pub use rules::prometheus_rules;

/// A PromQL string. `$` and `[` are escaped too, since Grafana would take them for variables.
fn promql(text: &str) -> String {
    serde_json::Value::from(text).to_string().replace('$', r"\x24").replace('[', r"\x5b")
}

/// One YAML document under its comment.
fn yaml(comment: &str, value: &serde_json::Value) -> String {
    // A JSON value always serialises.
    comment.lines().map(|line| format!("# {line}\n")).collect::<String>()
        + &serde_norway::to_string(value).unwrap_or_default()
}
