//! The alerts as Prometheus's rules: on dcgm-exporter's series, and for the breach rate on gpublame's.
//!
//! Every selector is bounded, because a driver sometimes reports an impossible value.

use gpublame_telemetry::throttle::{self, BUSY_UTIL, CLOCK_FELL_FAR};
use gpublame_telemetry::time::SECOND;
use gpublame_telemetry::{Field, xid};
use gpublame_watch::{Alert, Rules, Severity};
use serde_json::{Value, json};

use super::objectives::{self, Objective};
use super::series::{GPU, clock_events, each, labelled, now, per_gpu};

const MAX_XID: u32 = 1000;
const WHO: &str = "GPU {{ or $labels.node $labels.Hostname $labels.hostname }}/{{ $labels.gpu }} (pod {{ or $labels.exported_pod $labels.pod }}\
                   {{ range printf \"group by (model) (gpublame_model_gpu_info{gpu=%q})\" $labels.UUID | query }}, model {{ .Labels.model }}{{ end }})";

fn util() -> String {
    per_gpu(&format!("({} or {}) >= 0 <= 100", now(Field::Util), now(Field::EngineActive)))
}

fn memory(field: Field, shape: impl Fn(&str) -> String) -> String {
    per_gpu(&format!("{} < 4e6", each(field, shape)))
}

/// Every GPU that the exporter still reads has at least one of these series.
fn signs_of_life(shape: impl Fn(&str) -> String) -> String {
    [Field::Temp, Field::Util].map(|field| each(field, &shape)).join(" or ")
}

/// The floor of the memory has risen in each of four periods, and no slower in the last. Its peak has risen too.
fn leak(rules: &Rules) -> String {
    let rule = rules.of(Alert::VramLeak);
    let period = (rule.duration_ns / SECOND / 4).max(60);
    let over_time = |function: &str, back: i64| {
        let offset = if back > 0 { format!(" offset {}s", back * period) } else { String::new() };
        memory(Field::VramUsed, |name| format!("{function}_over_time({name}[{period}s]{offset})"))
    };
    let floor = |back| over_time("min", back);
    let peak_rose =
        format!("{} - {} >= {}", over_time("max", 0), over_time("max", 4), rule.threshold / 2.0);
    let rise = |back: i64| format!("({} - {})", floor(back), floor(back + 1));
    let rises: Vec<String> =
        (0..4).map(|back| format!("{} > {}", rise(back), rule.threshold / 4.0)).collect();
    format!(
        "{} and {} >= 0.75 * {} and {} >= 0.75 * {} and {peak_rose}",
        rises.join(" and "),
        rise(0),
        rise(2),
        rise(3),
        rise(1)
    )
}

/// The percentage of a GPU's busy time in which it was throttled, as [`throttle::throttled`] defines it.
fn throttled_pct(range: i64) -> String {
    let reasons = per_gpu(&format!("{} < 65536", now(Field::ThrottleReasons)));
    let has = |mask: u32| {
        let bits = (0..16).map(|at| 1 << at).filter(|bit| mask & bit != 0);
        let each = Vec::from_iter(bits.map(|bit| format!("floor({reasons} / {bit}) % 2")));
        let events = per_gpu(&clock_events(Some(mask)));
        format!(
            "(({} or {events} or 0 * {}) > bool 0)",
            each.join(" + "),
            per_gpu(&clock_events(None))
        )
    };
    // A share is not cut at 1 here, since a counter that is scraped faster than it moves grows in jumps.
    let counter =
        |field| per_gpu(&format!("{} < 100", each(field, |name| format!("irate({name}[3m])"))));
    let idle = format!("{} < {}", util(), 100.0 * BUSY_UTIL);
    let mhz = |field| per_gpu(&format!("{} >= 1 <= 10000", now(field)));
    let clock = format!("({} unless {idle})", mhz(Field::SmClock));
    let lowest_usual = format!("{CLOCK_FELL_FAR} * {}", mhz(Field::MaxSmClock));
    let usual = largest(&[format!("max_over_time({clock}[6h:1m])"), lowest_usual]);
    let fell = format!("({clock} < bool {CLOCK_FELL_FAR} * {usual})");
    let capped = has(throttle::POWER);
    let power = largest(&[capped.clone(), counter(Field::PowerViolation)]);
    let share = largest(&[
        has(throttle::THERMAL | throttle::POWER_BRAKE | throttle::HW_SLOWDOWN),
        counter(Field::ThermalViolation),
        // A fallen clock counts for the share of the power cap, or in full if the GPU reports no bits.
        format!("{fell} * ({power} and {capped} or {clock} ^ 0)"),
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
/// `are_faults` chooses between the GPU's own faults and the other codes.
fn new_xid(range: i64, are_faults: bool) -> String {
    let before = |name: &str| format!("{name} offset 15s");
    let last = each(Field::Xid, |name| format!("last_over_time({name}[{range}s] offset 15s)"));
    let earlier = format!(
        "max by (UUID) ({}) or 0 * group by (UUID) ({}) or max by (UUID) ({last})",
        each(Field::Xid, before),
        signs_of_life(before)
    );
    let harmless = (1..=MAX_XID).filter(|&code| !xid::is_gpu_fault(code));
    let others = String::from_iter(harmless.map(|code| format!(" != {code}")));
    let all = format!("({} > 0 <= {MAX_XID})", now(Field::Xid));
    let faults = format!("({all}{others})");
    let codes = labelled(&if are_faults { faults } else { format!("({all} unless {faults})") });
    // The product has no metric's name, so it is one series across an upgrade of the exporter.
    format!("last_over_time(((1 * {codes}) != on (UUID) group_left () ({earlier}))[{range}s:15s])")
}

fn summary(alert: Alert) -> String {
    let of_a_gpu = match alert {
        Alert::FailureRate => {
            return "{{ $value | humanize }}% of verifications fail.".into();
        }
        Alert::BurnRate => {
            return "The error budget is being spent {{ $value | humanize }} times too fast."
                .into();
        }
        Alert::GpuUtilLow => "was {{ $value | humanize }}% busy",
        Alert::GpuUtilHigh => "is {{ $value | humanize }}% busy",
        Alert::VramUsage => "has {{ $value | humanize }}% of its memory in use",
        Alert::Temperature => "is at {{ $value }} °C",
        Alert::VramLeak => "loses {{ $value | humanize }} MiB an hour",
        Alert::VramExhaustion => "leaks, and will be full in {{ $value | humanizeDuration }}",
        Alert::SilentThrottling => "was throttled for {{ $value | humanize }}% of its busy time",
        Alert::Xid => "reported XID {{ $value }}",
        Alert::BreachRate => {
            return "{{ $value | humanize }}% of verifications miss the budget.".into();
        }
        Alert::TelemetryGone => {
            return "Nothing comes from {{ or $labels.target $labels.UUID }}.".into();
        }
    };
    format!("{WHO} {of_a_gpu}.")
}

/// An alert's duration in seconds, as a range. A range must hold a scrape or two.
fn range(rules: &Rules, alert: Alert) -> i64 {
    (rules.of(alert).duration_ns / SECOND).max(60)
}

/// The rule for the XIDs that are no fault of the GPU. It is the rule for the others, but never pages.
fn application_xid_rule(rules: &Rules, alert: Alert, main: Objective) -> Value {
    let mut rule = rule(rules, alert, main);
    rule["expr"] = new_xid(range(rules, alert), false).into();
    rule["annotations"]["summary"] =
        format!("{WHO} reported XID {{{{ $value }}}}, which is no fault of the GPU.").into();
    rule["labels"]["action"] = "check_application".into();
    if rules.of(alert).severity == Severity::Critical {
        rule["labels"]["severity"] = Severity::Warning.name().into();
    }
    rule
}

fn rule(rules: &Rules, alert: Alert, objective: Objective) -> Value {
    let own = rules.of(alert);
    let (threshold, duration) = (own.threshold, own.duration_ns / SECOND);
    let range = range(rules, alert);
    let (used, free) =
        (memory(Field::VramUsed, str::to_owned), memory(Field::VramFree, str::to_owned));
    let (util, growth) = (util(), format!("deriv({used}[10m:15s])"));
    // A value is found for each GPU, and then gets that GPU's host and pod back from a field's series.
    let of_gpu = |field: Field, value: String| {
        format!("({value}) * on ({GPU}) group_right () {} ^ 0", labelled(&now(field)))
    };
    let expr = match alert {
        Alert::GpuUtilLow => {
            let earlier = each(Field::Util, |name| format!("{name} offset {range}s"));
            let low = format!(
                "avg_over_time({util}[{range}s:15s]) < {threshold} and on ({GPU}) {earlier}"
            );
            of_gpu(Field::Util, low)
        }
        Alert::GpuUtilHigh => {
            of_gpu(Field::Util, format!("avg_over_time({util}[1m:15s]) > {threshold}"))
        }
        Alert::VramUsage => {
            of_gpu(Field::VramUsed, format!("100 * {used} / ({used} + {free}) > {threshold}"))
        }
        Alert::Temperature => format!("{} > {threshold} <= 150", labelled(&now(Field::Temp))),
        Alert::VramLeak => {
            let peak = memory(Field::VramUsed, |name| {
                format!("max_over_time({name}[12h] offset {range}s)")
            });
            of_gpu(
                Field::VramUsed,
                format!("3600 * {growth} and {} unless {used} <= {peak}", leak(rules)),
            )
        }
        Alert::VramExhaustion => of_gpu(
            Field::VramUsed,
            format!("{free} / ({growth} > 0) <= {} and {}", threshold * 60.0, leak(rules)),
        ),
        Alert::SilentThrottling => {
            // A MIG slice has a temperature and no utilisation.
            let named =
                [Field::Temp, Field::Util, Field::SmClock].map(|field| labelled(&now(field)));
            let named = named.join(&format!(" or on ({GPU}) "));
            format!(
                "({} > {threshold}) * on ({GPU}) group_right () ({named}) ^ 0",
                throttled_pct(range)
            )
        }
        Alert::Xid => new_xid(range, true),
        Alert::BreachRate | Alert::FailureRate => objectives::rate(rules, alert, range),
        Alert::BurnRate => objectives::burn_rate(rules, objective),
        Alert::TelemetryGone => format!(
            "group by (UUID, node, Hostname, hostname, gpu) ({}) unless on (UUID) ({}) or gpublame_scrape_up == 0",
            signs_of_life(|name| format!("last_over_time({name}[{}s])", duration + 3600)),
            signs_of_life(str::to_owned)
        ),
    };
    // These rules have the duration in their ranges, and the others wait for it.
    use Alert::{GpuUtilLow, SilentThrottling, VramLeak, Xid};
    let is_of_traffic = alert.is_a_rate() || alert == Alert::BurnRate;
    let is_in_range =
        is_of_traffic || matches!(alert, GpuUtilLow | VramLeak | SilentThrottling | Xid);
    let lasts = if is_in_range { 0 } else { duration };
    let command = if is_of_traffic { "analyze" } else { "alerts" };
    // An annotation is a template, in which a path must stay text.
    let flags = rules.flags_for(objective.name).replace("{{", r#"{{ "{{" }}"#);
    let mut rule = json!({
        "alert": alert.name(), "expr": expr, "for": format!("{lasts}s"), "keep_firing_for": format!("{}s", rules.resolve_after_ns() / SECOND),
        "labels": {"severity": own.severity.name(), "action": alert.action()},
        "annotations": {"summary": summary(alert), "command": format!("gpublame {command} --since -1h{flags}")},
    });
    if let Some(page) = rules.page_of(objective.name) {
        rule["annotations"]["report"] = page.replace("{{", r#"{{ "{{" }}"#).into();
    }
    if let Some(name) = objective.name {
        rule["labels"]["slo"] = name.into();
    }
    rule
}

/// A file of rules, with the thresholds of the config. Each named objective has a `burn_rate` of its own.
pub fn prometheus_rules(rules: &Rules, main: Objective, named: &[Objective]) -> String {
    let alerts =
        || Alert::ALL.into_iter().filter(|&alert| rules.of(alert).severity != Severity::Off);
    let of_applications = alerts().filter(|&alert| alert == Alert::Xid);
    let burn_rates = alerts().filter(|&alert| alert == Alert::BurnRate);
    let all: Vec<Value> = alerts()
        .map(|alert| rule(rules, alert, main))
        .chain(burn_rates.flat_map(|alert| named.iter().map(move |&own| rule(rules, alert, own))))
        .chain(of_applications.map(|alert| application_xid_rule(rules, alert, main)))
        .collect();
    super::sealed(&super::yaml(
        "For Prometheus 2.42 or later, scraping dcgm-exporter and `gpublame serve`.",
        &json!({"groups": [{"name": "gpublame", "rules": all}]}),
    ))
}
