//! Files for the programs around gpublame: Grafana, Prometheus, dcgm-exporter and Kubernetes.
//!
//! They are built as values and then serialised, so a name from telemetry stays text in them.

mod autoscaling;
mod dcgm;
mod grafana;
mod objectives;
mod rules;
mod series;

use crate::files;

pub use autoscaling::{Autoscaling, Workload, kubernetes_name};
pub use dcgm::dcgm_counters;
pub use grafana::{dashboard_file, dashboards};
pub use objectives::Objective;
pub use rules::prometheus_rules;

/// A text whose comments begin with `#`, with the checksum by which the next export knows it.
fn sealed(text: &str) -> String {
    files::sealed("", &format!("{text}# {}\n", files::SEAL))
}

/// A PromQL string. `$` and `[` are escaped too, since Grafana would take them for variables.
fn promql(text: &str) -> String {
    serde_json::Value::from(text).to_string().replace('$', r"\x24").replace('[', r"\x5b")
}

/// One YAML document under its comment. The library quotes what YAML 1.1 would not read as text, such as `no`.
fn yaml(comment: &str, value: &serde_json::Value) -> String {
    // A query stays on one line, where it can be searched for.
    let options = serde_saphyr::ser_options! { folded_wrap_chars: usize::MAX };
    // A JSON value always serialises.
    comment.lines().map(|line| format!("# {line}\n")).collect::<String>()
        + &serde_saphyr::to_string_with_options(value, options).unwrap_or_default()
}
