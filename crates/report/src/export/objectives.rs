//! The rules on verifications, over the counters of `gpublame serve`. They judge production only.

use gpublame_telemetry::time::SECOND;
use gpublame_watch::burn::{DEVIATIONS, LEAST_MISSED, SHORT_WINDOWS};
use gpublame_watch::{Alert, Rules};

use super::promql;

/// An objective, as far as its rules need it.
#[derive(Debug, Clone, Copy)]
pub struct Objective<'a> {
    /// None for the main one.
    pub name: Option<&'a str>,
    /// The share of verifications that should succeed in time.
    pub target: f64,
}

/// How much one of an objective's counters grew in some seconds. It is 0 where the counter is missing.
fn grown(counter: &str, slo: Option<&str>, is_production: bool, seconds: i64) -> String {
    let labels = format!("slo={},production=\"{is_production}\"", promql(slo.unwrap_or_default()));
    format!("(sum(increase(gpublame_slo_{counter}_total{{{labels}}}[{seconds}s])) or vector(0))")
}

/// The same in production. The main objective's is the receiver's own total less the other environments, which
/// a receiver of an earlier release serves too.
fn in_production(counter: &str, slo: Option<&str>, seconds: i64) -> String {
    let total = if counter == "failed" { "verifications_failed" } else { counter };
    match slo {
        Some(_) => grown(counter, slo, true, seconds),
        None => {
            let others = grown(counter, None, false, seconds);
            format!("(sum(increase(gpublame_{total}_total[{seconds}s])) - {others})")
        }
    }
}

/// The expression of `breach_rate` or of `failure_rate`, in percent.
pub fn rate(rules: &Rules, alert: Alert, seconds: i64) -> String {
    let counter = if alert == Alert::FailureRate { "failed" } else { "breaches" };
    let [bad, all] = [counter, "verifications"].map(|name| in_production(name, None, seconds));
    let threshold = rules.of(alert).threshold;
    format!("100 * {bad} / {all} > {threshold} and {bad} >= {}", rules.least_breaches())
}

/// The expression of `burn_rate`, in times the pace that the objective allows.
pub fn burn_rate(rules: &Rules, Objective { name, target }: Objective) -> String {
    let rule = rules.of(Alert::BurnRate);
    // A range must hold a scrape or two.
    let [long, short] = [1, SHORT_WINDOWS].map(|parts| (rule.duration_ns / SECOND / parts).max(60));
    let allowed = ((1.0 - target) * 1e9).round() / 1e9;
    let missed = |seconds| {
        format!(
            "({} + {})",
            in_production("breaches", name, seconds),
            grown("failures", name, true, seconds)
        )
    };
    let expected =
        |seconds| format!("({allowed} * {})", in_production("verifications", name, seconds));
    let too_fast =
        |seconds| format!("{} / {} > {}", missed(seconds), expected(seconds), rule.threshold);
    let is_beyond_chance = format!(
        "{0} >= {LEAST_MISSED} and {0} > {1} + {DEVIATIONS} * sqrt({1})",
        missed(long),
        expected(long)
    );
    // A short window of thin traffic is often clean by chance, and is then no cure.
    let is_firing = format!(
        r#"count(ALERTS{{alertname="burn_rate",alertstate="firing",slo={}}})"#,
        promql(name.unwrap_or_default())
    );
    let is_cured = format!(
        "{0} <= {1} and {1} * {2} >= {LEAST_MISSED}",
        missed(short),
        expected(short),
        rule.threshold
    );
    format!(
        "{} and ({} and {is_beyond_chance} or ({is_firing} unless ({is_cured})))",
        too_fast(long),
        too_fast(short)
    )
}
