//! The alerts as Prometheus's rules: on dcgm-exporter's series, and for the breach rate on gpublame's.
//!
//! Every selector is bounded, because a driver sometimes reports an impossible value.

use gpublame_telemetry::throttle::{self, BUSY_UTIL, CLOCK_FELL_FAR};
use gpublame_telemetry::time::SECOND;
use gpublame_watch::{Alert, Kind, Rules, Severity};
use serde_json::{Value, json};

const UTIL: &str = "(DCGM_FI_DEV_GPU_UTIL >= 0 <= 100)";
const USED: &str = "(DCGM_FI_DEV_FB_USED < 4e6)";
const FREE: &str = "(DCGM_FI_DEV_FB_FREE < 4e6)";
const REASONS: &str =
    "((DCGM_FI_DEV_CLOCKS_EVENT_REASONS or DCGM_FI_DEV_CLOCK_THROTTLE_REASONS) < 65536)";
const XID: &str = "DCGM_FI_DEV_XID_ERRORS";
/// Every GPU that the exporter still reads has at least one of these series.
const SIGNS_OF_LIFE: [&str; 2] = ["DCGM_FI_DEV_GPU_TEMP", "DCGM_FI_DEV_GPU_UTIL"];
const WHO: &str = "GPU {{ or $labels.Hostname $labels.hostname }}/{{ $labels.gpu }} (pod {{ or $labels.exported_pod $labels.pod }}\
                   {{ range printf \"group by (model) (gpublame_model_gpu_info{gpu=%q})\" $labels.UUID | query }}, model {{ .Labels.model }}{{ end }})";

/// The floor of the memory has risen in each of four periods, and no slower in the last.
fn leak(rules: &Rules) -> String {
    let rule = rules.of(Kind::VramLeak);
    let period = (rule.duration_ns / SECOND / 4).max(60);
    let floor = |back: i64| {
        format!(
            "min_over_time(DCGM_FI_DEV_FB_USED[{period}s]{})",
            if back > 0 { format!(" offset {}s", back * period) } else { String::new() }
        )
    };
    let rise = |back: i64| format!("({} - {})", floor(back), floor(back + 1));
    let rises: Vec<String> =
        (0..4).map(|back| format!("{} > {} < 4e6", rise(back), rule.threshold / 4.0)).collect();
    format!(
        "{} and {} >= 0.75 * {} and {} >= 0.75 * {}",
        rises.join(" and "),
        rise(0),
        rise(2),
        rise(3),
        rise(1)
    )
}

/// The percentage of a GPU's busy time in which it was throttled, as [`throttle::throttled`] defines it.
fn throttled_pct(range: i64) -> String {
    let has = |mask: u32| {
        let bits = (0..16).map(|at| 1 << at).filter(|bit| mask & bit != 0);
        let each = Vec::from_iter(bits.map(|bit| format!("floor({REASONS} / {bit}) % 2")));
        format!("({} > bool 0)", each.join(" + "))
    };
    // A share is not cut at 1 here, since a counter that is scraped faster than it moves grows in jumps.
    let counter = |name| format!("(irate(DCGM_FI_DEV_{name}_VIOLATION[3m]) / 1e9 < 100)");
    let idle = format!("{UTIL} < {}", 100.0 * BUSY_UTIL);
    let clock = format!("((DCGM_FI_DEV_SM_CLOCK >= 1 <= 10000) unless {idle})");
    let lowest_usual = format!("{CLOCK_FELL_FAR} * (DCGM_FI_DEV_MAX_SM_CLOCK <= 10000)");
    let usual = largest(&[format!("max_over_time({clock}[6h:1m])"), lowest_usual]);
    let fell = format!("({clock} < bool {CLOCK_FELL_FAR} * {usual})");
    let power = largest(&[has(throttle::POWER), counter("POWER")]);
    let share = largest(&[
        has(throttle::THERMAL | throttle::POWER_BRAKE | throttle::HW_SLOWDOWN),
        counter("THERMAL"),
        // A fallen clock counts for the share of the power cap, or in full if the GPU reports no bits.
        format!("{fell} * ({power} and {REASONS} or {clock} ^ 0)"),
    ]);
    format!("clamp_max(100 * avg_over_time(({share} unless {idle})[{range}s:15s]), 100)")
}

/// The largest of several values of each GPU, some of which may be missing.
fn largest(values: &[String]) -> String {
    let tag = |(at, value)| format!(r#"label_replace({value}, "part", "{at}", "", "")"#);
    let tagged = Vec::from_iter(values.iter().enumerate().map(tag));
    format!("max without (part) ({})", tagged.join(" or "))
}

/// Each code that was new within the range, as [`gpublame_telemetry::xid::new_code`] defines it.
/// A new code starts a new series, so the earlier sample is found by the GPU's UUID.
fn new_xid(range: i64) -> String {
    let alive = SIGNS_OF_LIFE.map(|name| format!("{name} offset 15s")).join(" or ");
    let earlier = format!(
        "max by (UUID) ({XID} offset 15s) or 0 * group by (UUID) ({alive}) or max by (UUID) (last_over_time({XID}[{range}s] offset 15s))"
    );
    format!(
        "last_over_time((({XID} > 0 <= 1000) != on (UUID) group_left () ({earlier}))[{range}s:15s])"
    )
}

fn summary(alert: Alert) -> String {
    let of_a_gpu = match alert.kind() {
        _ if alert == Alert::FailureRate => {
            return "{{ $value | humanize }}% of verifications fail.".into();
        }
        Kind::GpuUtilLow => "was {{ $value | humanize }}% busy",
        Kind::GpuUtilHigh => "is {{ $value | humanize }}% busy",
        Kind::VramUsage => "has {{ $value | humanize }}% of its memory in use",
        Kind::Temperature => "is at {{ $value }} °C",
        Kind::VramLeak => "loses {{ $value | humanize }} MiB an hour",
        Kind::VramExhaustion => "leaks, and will be full in {{ $value | humanizeDuration }}",
        Kind::SilentThrottling => "was throttled for {{ $value | humanize }}% of its busy time",
        Kind::Xid => "reported XID {{ $value }}",
        Kind::BreachRate => {
            return "{{ $value | humanize }}% of verifications miss the budget.".into();
        }
        Kind::TelemetryGone => {
            return "Nothing comes from {{ or $labels.target $labels.UUID }}.".into();
        }
    };
    format!("{WHO} {of_a_gpu}.")
}

fn rule(rules: &Rules, alert: Alert) -> Value {
    let (own, kind) = (rules.rule(alert), alert.kind());
    let (threshold, duration) = (own.threshold, own.duration_ns / SECOND);
    // A range must hold a scrape or two.
    let range = duration.max(60);
    let signs = |shape: &dyn Fn(&str) -> String| SIGNS_OF_LIFE.map(shape).join(" or ");
    let growth = format!("deriv({USED}[10m:15s])");
    let expr = match kind {
        Kind::GpuUtilLow => format!(
            "avg_over_time({UTIL}[{range}s:15s]) < {threshold} and on (UUID) DCGM_FI_DEV_GPU_UTIL offset {range}s"
        ),
        Kind::GpuUtilHigh => format!("avg_over_time({UTIL}[1m:15s]) > {threshold}"),
        Kind::VramUsage => format!("100 * {USED} / ({USED} + {FREE}) > {threshold}"),
        Kind::Temperature => format!("DCGM_FI_DEV_GPU_TEMP > {threshold} <= 150"),
        Kind::VramLeak => format!(
            "3600 * {growth} and {} unless {USED} <= max_over_time(DCGM_FI_DEV_FB_USED[12h] offset {range}s) < 4e6",
            leak(rules)
        ),
        Kind::VramExhaustion => {
            format!("{FREE} / ({growth} > 0) <= {} and {}", threshold * 60.0, leak(rules))
        }
        Kind::SilentThrottling => format!("{} > {threshold}", throttled_pct(range)),
        Kind::Xid => new_xid(range),
        Kind::BreachRate => {
            let [breaches, all] = [
                if alert == Alert::FailureRate { "verifications_failed" } else { "breaches" },
                "verifications",
            ]
            .map(|name| format!("sum(increase(gpublame_{name}_total[{range}s]))"));
            let least = rules.least_breaches();
            format!("100 * {breaches} / {all} > {threshold} and {breaches} >= {least}")
        }
        Kind::TelemetryGone => format!(
            "group by (UUID, Hostname, hostname, gpu) ({}) unless on (UUID) ({}) or gpublame_scrape_up == 0",
            signs(&|name| format!("last_over_time({name}[{}s])", duration + 3600)),
            signs(&|name| name.into())
        ),
    };
    // These rules have the duration in their ranges, and the others wait for it.
    use Kind::{BreachRate, GpuUtilLow, SilentThrottling, VramLeak, Xid};
    let is_in_range = matches!(kind, GpuUtilLow | VramLeak | SilentThrottling | Xid | BreachRate);
    let lasts = if is_in_range { 0 } else { duration };
    let command = if kind == Kind::BreachRate { "analyze" } else { "alerts" };
    json!({
        "alert": alert.name(), "expr": expr, "for": format!("{lasts}s"), "keep_firing_for": format!("{}s", rules.resolve_after_ns() / SECOND),
        "labels": {"severity": own.severity.name(), "action": alert.action()},
        "annotations": {"summary": summary(alert), "command": format!("gpublame {command} --since -1h")},
    })
}

/// A file of rules, with the thresholds of the config.
pub fn prometheus_rules(rules: &Rules) -> String {
    let all: Vec<Value> = Alert::all()
        .filter(|&alert| rules.rule(alert).severity != Severity::Off)
        .map(|alert| rule(rules, alert))
        .collect();
    super::yaml(
        "For Prometheus 2.42 or later, scraping dcgm-exporter and `gpublame serve`.",
        &json!({"groups": [{"name": "gpublame", "rules": all}]}),
    )
}
