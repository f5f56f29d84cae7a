//! Grafana's dashboards, on the figures of `/metrics`.

use serde_json::{Value, json};

use super::promql;
use crate::files::{self, SEAL};

/// Grafana widens it with the step, so that a long view skips no data.
const RATE: &str = "[$__rate_interval]";
const NO_ALLOCATOR: &str = "unknown: the worker exports no allocator statistics";

fn datasource() -> Value {
    json!({"type": "prometheus", "uid": "${datasource}"})
}

/// `targets` are queries with their legends.
fn panel(title: &str, description: &str, unit: &str, targets: Vec<(String, &str)>) -> Value {
    let target = |(letter, (expr, legend)): (char, _)| json!({"refId": letter, "expr": expr, "legendFormat": legend, "datasource": datasource()});
    json!({
        "type": "timeseries", "title": title, "description": description, "datasource": datasource(),
        "fieldConfig": {"defaults": {"unit": unit, "min": 0}, "overrides": []},
        "options": {"legend": {"showLegend": true, "displayMode": "list", "placement": "bottom"}, "tooltip": {"mode": "multi"}},
        "targets": ('A'..).zip(targets).map(target).collect::<Value>(),
    })
}

fn percentiles(histogram: &str) -> Vec<(String, &'static str)> {
    [(0.5, "P50"), (0.95, "P95"), (0.99, "P99")]
        .map(|(share, name)| {
            (format!("histogram_quantile({share}, sum by (le) (rate({histogram}{RATE})))"), name)
        })
        .into()
}

/// Temperatures, with throttling as bars on an axis of their own.
fn heat(temperature: String, events: &str) -> Value {
    let events = format!("sum by (reason) (increase({events}{RATE}))");
    let mut panel = panel(
        "Temperature and throttling events",
        "An event is throttling that sets in.",
        "celsius",
        vec![(temperature, "{{slot}}"), (events, "throttled: {{reason}}")],
    );
    let properties =
        [("unit", "short"), ("custom.drawStyle", "bars"), ("custom.axisPlacement", "right")]
            .map(|(id, value)| json!({"id": id, "value": value}));
    panel["fieldConfig"]["overrides"] =
        json!([{"matcher": {"id": "byFrameRefID", "options": "B"}, "properties": properties}]);
    panel
}

fn dashboard(uid: &str, title: &str, variable: Option<Value>, mut panels: Vec<Value>) -> Value {
    for (at, panel) in panels.iter_mut().enumerate() {
        panel["id"] = json!(at + 1);
        panel["gridPos"] = json!({"x": at % 2 * 12, "y": at / 2 * 8, "w": 12, "h": 8});
    }
    let variables: Value =
        [json!({"name": "datasource", "type": "datasource", "query": "prometheus"})]
            .into_iter()
            .chain(variable)
            .collect();
    json!({
        "uid": uid, "title": title, "description": SEAL, "tags": ["gpublame"], "schemaVersion": 39, "graphTooltip": 1, "refresh": "30s",
        "time": {"from": "now-6h", "to": "now"}, "templating": {"list": variables},
        "links": [{"type": "dashboards", "tags": ["gpublame"], "keepTime": true}], "panels": panels,
    })
}

fn overview() -> Value {
    let rate = |counter: &str| format!("sum(rate(gpublame_{counter}_total{RATE}))");
    let mut latency = percentiles("gpublame_verification_duration_seconds_bucket");
    latency.push(("max(gpublame_budget_seconds)".into(), "budget"));
    let by_model = format!(
        "histogram_quantile(0.95, sum by (model, le) (rate(gpublame_model_call_duration_seconds_bucket{RATE})))"
    );
    let utilisation = vec![
        ("avg by (model) (gpublame_model_gpu_utilization_percent)".into(), "{{model}}"),
        ("avg(gpublame_gpu_unattributed_utilization_percent)".into(), "no model"),
    ];
    let panels = vec![
        panel(
            "Breach rate",
            "The share of verifications that miss the budget.",
            "percentunit",
            vec![(format!("{} / {}", rate("breaches"), rate("verifications")), "breaches")],
        ),
        panel(
            "Verification latency",
            "Estimated from buckets. `gpublame analyze` gives exact figures.",
            "s",
            latency,
        ),
        panel(
            "Verifications a second",
            "",
            "short",
            vec![(rate("verifications"), "all"), (rate("verifications_failed"), "failed")],
        ),
        panel("P95 by model", "A call, with its wait.", "s", vec![(by_model, "{{model}}")]),
        panel("Utilisation by model", "The mean over its GPUs.", "percent", utilisation),
        heat(
            "max by (slot) (gpublame_gpu_temperature_celsius)".into(),
            "gpublame_gpu_throttle_events_total",
        ),
        panel(
            "Alerts firing",
            "",
            "short",
            vec![("sum by (alert) (gpublame_alerts_firing)".into(), "{{alert}}")],
        ),
        panel(
            "Requests to the receiver",
            "",
            "reqps",
            vec![(
                format!("sum by (outcome) (rate(gpublame_requests_total{RATE}))"),
                "{{outcome}}",
            )],
        ),
    ];
    dashboard("gpublame-overview", "gpublame: overview", None, panels)
}

/// `model` is a PromQL string.
fn model_panels(model: &str) -> Vec<Value> {
    let own = |metric: &str| format!("gpublame_{metric}{{model={model}}}");
    let of_gpus = |metric: &str| {
        format!("max by (slot) (gpublame_gpu_{metric} and on (gpu) {})", own("model_gpu_info"))
    };
    let fragmented = of_gpus("allocator_fragmented_bytes");
    let memory = vec![
        (of_gpus("vram_used_bytes"), "in use: {{slot}}"),
        (
            format!(
                "{fragmented} or label_replace(absent({fragmented}) * NaN, \"slot\", \"{NO_ALLOCATOR}\", \"\", \"\")"
            ),
            "fragmented: {{slot}}",
        ),
    ];
    let utilisation = vec![
        (format!("max by (slot) ({})", own("model_gpu_utilization_percent")), "{{slot}}"),
        (of_gpus("unattributed_utilization_percent"), "no model: {{slot}}"),
    ];
    vec![
        panel(
            "GPU utilisation",
            "On a shared GPU, the model's traced GPU time.",
            "percent",
            utilisation,
        ),
        panel(
            "VRAM allocation and fragmentation",
            "The driver cannot see fragmentation. It is drawn where the worker exports gpu.allocator.fragmented.",
            "bytes",
            memory,
        ),
        panel(
            "Latency P50, P95, P99",
            "A call, with its wait. Estimated from buckets.",
            "s",
            percentiles(&own("model_call_duration_seconds_bucket")),
        ),
        panel(
            "Inferences a second",
            "",
            "short",
            vec![(format!("sum(rate({}{RATE}))", own("model_calls_total")), "calls")],
        ),
        heat(of_gpus("temperature_celsius"), &own("model_throttle_events_total")),
    ]
}

/// The text of a dashboard's file.
pub fn dashboard_file(dashboard: &Value) -> String {
    format!("{dashboard:#}\n")
}

/// The overview and a dashboard for each model, with their files' names. With no model, there is
/// one dashboard on which to choose it.
pub fn dashboards(models: &[String]) -> Vec<(String, Value)> {
    let of_model = |model: &String| {
        let uid = format!("gpublame-{:016x}", xxhash_rust::xxh3::xxh3_64(model.as_bytes()));
        (
            crate::file_stem(model) + ".json",
            dashboard(&uid, &format!("gpublame: {model}"), None, model_panels(&promql(model))),
        )
    };
    let any = models.is_empty().then(|| {
        let choice = json!({"name": "model", "type": "query", "datasource": datasource(), "query": "label_values(gpublame_model_calls_total, model)", "refresh": 2});
        ("model.json".into(), dashboard("gpublame-model", "gpublame: a model", Some(choice), model_panels("\"$model\"")))
    });
    [("overview.json".into(), overview())]
        .into_iter()
        .chain(models.iter().map(of_model))
        .chain(any)
        .map(|(name, mut dashboard): (String, Value)| {
            dashboard["description"] = files::seal_of(&dashboard_file(&dashboard)).into();
            (name, dashboard)
        })
        .collect()
}
