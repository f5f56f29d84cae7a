//! Kubernetes manifests that scale workers on their GPUs' utilisation, or on their queue.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_analysis::plan::{METRIC_WINDOW_S, SCALE_DOWN_AFTER_S, Signal};
use gpublame_telemetry::{Field, dcgm};
use serde_json::{Value, json};

use super::{promql, series, yaml};

/// The name under which the adapter serves the utilisation in percent, whatever the exporter calls it.
const METRIC: &str = "DCGM_FI_DEV_GPU_UTIL";

/// A MIG slice reports no utilisation, and its graphics engine's activity stands in.
const ACTIVITY: [Field; 2] = [Field::Util, Field::EngineActive];
/// Kubernetes cuts a pod's name to so many characters, and then adds five.
const POD_PREFIX: usize = 58;
/// The hash of a pod's template has at most so many.
const HASH: usize = 10;

/// A Deployment's models, and the percent of utilisation or the calls a pod to hold it at.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct Workload {
    pub models: BTreeSet<String>,
    pub target: f64,
}

/// What to scale, and how.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct Autoscaling {
    /// They are by the name of their Deployment.
    pub workloads: BTreeMap<String, Workload>,
    pub signal: Signal,
    pub namespace: String,
    pub min_replicas: u32,
    pub max_replicas: u32,
    /// Prometheus leaves the exporter's `pod` as it is, and does not move it to `exported_pod`.
    pub honor_labels: bool,
    /// Prometheus's address, to scale with KEDA instead.
    pub keda: Option<String>,
}

/// The nearest name that Kubernetes allows.
pub fn kubernetes_name(text: &str) -> String {
    let name: String = text
        .chars()
        .take(63)
        .map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' })
        .collect();
    Some(name.trim_matches('-')).filter(|name| !name.is_empty()).unwrap_or("gpu-worker").into()
}

impl Autoscaling {
    fn labels(&self) -> [&str; 2] {
        if self.honor_labels {
            ["pod", "namespace"]
        } else {
            ["exported_pod", "exported_namespace"]
        }
    }

    fn object(
        &self,
        api_version: &str,
        kind: &str,
        name: &str,
        (key, content): (&str, Value),
    ) -> Value {
        json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "namespace": self.namespace}, key: content})
    }

    fn hpa(&self, deployment: &str, workload: &Workload) -> String {
        let metric = match self.signal {
            Signal::Utilisation => {
                json!({"type": "Pods", "pods": {"metric": {"name": METRIC}, "target": {"type": "AverageValue", "averageValue": workload.target.to_string()}}})
            }
            Signal::Queue => {
                json!({"type": "External", "external": {"metric": {"name": queue_metric(deployment)}, "target": {"type": "AverageValue", "averageValue": format!("{:.0}m", 1e3 * workload.target)}}})
            }
        };
        let spec = json!({
            "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": deployment},
            "minReplicas": self.min_replicas, "maxReplicas": self.max_replicas,
            "metrics": [metric],
            "behavior": {"scaleDown": {"stabilizationWindowSeconds": SCALE_DOWN_AFTER_S}},
        });
        yaml(
            "",
            &self.object("autoscaling/v2", "HorizontalPodAutoscaler", deployment, ("spec", spec)),
        )
    }

    fn utilisation_rule(&self) -> Value {
        let [pod, namespace] = self.labels();
        let metrics = dcgm::UNTIL_4_8.iter().chain(dcgm::SINCE_4_9);
        let names =
            metrics.filter(|metric| ACTIVITY.contains(&metric.field)).map(|metric| metric.name);
        let names = Vec::from_iter(names).join("|");
        json!({
            "seriesQuery": format!("{{__name__=~\"{names}\",{pod}!=\"\",{namespace}!=\"\"}}"),
            "resources": {"overrides": {pod: {"resource": "pod"}, namespace: {"resource": "namespace"}}},
            "name": {"matches": format!("^({names})$"), "as": METRIC},
            "metricsQuery": format!("avg by (<<.GroupBy>>) ({})", mean(&utilisation("<<.LabelMatchers>>"))),
        })
    }

    fn adapter_rule(&self) -> String {
        let queue_rule = |(deployment, workload): (&String, &Workload)| {
            json!({
                "seriesQuery": "gpublame_model_calls_total",
                "resources": {"namespaced": false},
                "name": {"matches": "^gpublame_model_calls_total$", "as": queue_metric(deployment)},
                "metricsQuery": in_flight(&workload.models),
            })
        };
        let (rules, helm) = match self.signal {
            Signal::Utilisation => (json!({"rules": [self.utilisation_rule()]}), "custom"),
            Signal::Queue => (
                json!({"externalRules": Vec::from_iter(self.workloads.iter().map(queue_rule))}),
                "external",
            ),
        };
        let comment = format!(
            "The autoscaler has no metric until prometheus-adapter has this rule. Add it to the adapter's\nconfig, or under rules.{helm} in its Helm values."
        );
        yaml(
            &comment,
            &self.object(
                "v1",
                "ConfigMap",
                "gpublame-adapter-rule",
                ("data", json!({"config.yaml": yaml("", &rules)})),
            ),
        )
    }

    fn scaled_object(&self, deployment: &str, workload: &Workload, prometheus: &str) -> String {
        let [pod, namespace] = self.labels();
        let pods = promql(&pods_of(deployment)).replace(r"\x5b", "[");
        let series = utilisation(&format!("{namespace}={},{pod}=~{pods}", promql(&self.namespace)));
        // KEDA divides by the replicas, so the query is a sum. A mean outlives its pod, and would
        // double the sum during a rollout, so only pods that still report count.
        let query = match self.signal {
            Signal::Utilisation => format!("sum(avg by ({pod}) ({} and {series}))", mean(&series)),
            Signal::Queue => in_flight(&workload.models),
        };
        let trigger = json!({"serverAddress": prometheus, "query": query, "threshold": workload.target.to_string(), "ignoreNullValues": "false"});
        let spec = json!({
            "scaleTargetRef": {"name": deployment}, "minReplicaCount": self.min_replicas, "maxReplicaCount": self.max_replicas,
            "advanced": {"horizontalPodAutoscalerConfig": {"behavior": {"scaleDown": {"stabilizationWindowSeconds": SCALE_DOWN_AFTER_S}}}},
            "triggers": [{"type": "prometheus", "metadata": trigger}],
        });
        yaml("", &self.object("keda.sh/v1alpha1", "ScaledObject", deployment, ("spec", spec)))
    }

    /// The manifests, as YAML documents.
    pub fn manifests(&self) -> String {
        let documents: Vec<String> = match &self.keda {
            Some(prometheus) => self
                .workloads
                .iter()
                .map(|(name, workload)| self.scaled_object(name, workload, prometheus))
                .collect(),
            None => self
                .workloads
                .iter()
                .map(|(name, workload)| self.hpa(name, workload))
                .chain([self.adapter_rule()])
                .collect(),
        };
        super::sealed(&documents.join("---\n"))
    }
}

fn queue_metric(deployment: &str) -> String {
    format!("gpublame_calls_in_flight_{}", deployment.replace(['-', '.'], "_"))
}

/// The calls that wait or work at some models: their rate, which sampling does not thin, times their mean time.
fn in_flight(models: &BTreeSet<String>) -> String {
    let each = models.iter().map(|model| {
        // The adapter would take a pair of angle brackets for a part of its template.
        let model = promql(model).replace('<', r"\x3c");
        let rate = |name| {
            format!("sum(rate(gpublame_model_{name}{{model={model}}}[{}m]))", METRIC_WINDOW_S / 60)
        };
        format!(
            "{} * {} / clamp_min({}, 1e-9)",
            rate("calls_total"),
            rate("call_duration_seconds_sum"),
            rate("call_duration_seconds_count")
        )
    });
    Vec::from_iter(each).join(" + ")
}

/// A regular expression for the names of a Deployment's pods.
fn pods_of(deployment: &str) -> String {
    match deployment.get(..POD_PREFIX) {
        Some(cut) => format!("{cut}[a-z0-9]{{5}}"),
        None if deployment.len() + HASH + 2 > POD_PREFIX => {
            format!("{deployment}-[a-z0-9]*-?[a-z0-9]{{5}}")
        }
        None => format!("{deployment}-[a-z0-9]+-[a-z0-9]+"),
    }
}

fn utilisation(matchers: &str) -> String {
    let each = ACTIVITY.map(|field| series::each(field, |name| format!("{name}{{{matchers}}}")));
    format!("({})", each.join(" or "))
}

/// A series' mean over two minutes. Impossible readings are left out, since one would ruin it.
fn mean(series: &str) -> String {
    format!("avg_over_time(({series} >= 0 <= 100)[{}m:5s])", METRIC_WINDOW_S / 60)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pods_of_a_long_deployment_have_their_names_cut() {
        let after_the_name =
            |length| pods_of(&"a".repeat(length)).trim_start_matches('a').to_owned();
        assert_eq!(
            [46, 47, 60].map(after_the_name),
            ["-[a-z0-9]+-[a-z0-9]+", "-[a-z0-9]*-?[a-z0-9]{5}", "[a-z0-9]{5}"]
        );
        assert!(pods_of(&"a".repeat(60)).starts_with(&format!("{}[", "a".repeat(58))));
    }
}
