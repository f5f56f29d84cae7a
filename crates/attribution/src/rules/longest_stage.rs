//! Nothing was much slower than usual, so the longest stage is all that can be named.

use gpublame_telemetry::text::{exact_millis, millis};

use super::Evidence;
use crate::finding::{Cause, Confidence, Finding};
use crate::thresholds::MIN_HISTORY;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::NoExcess(row) = evidence else { return None };
    let stage = &row.longest_stage;
    let why = match row.history {
        _ if !row.is_breach => "Nothing was slower than usual.".into(),
        MIN_HISTORY.. => too_slow_in_health(row.healthy_ms, row.budget_ms),
        _ => "There are too few other verifications to tell what is usual.".into(),
    };
    let cause = if row.may_hide_a_model { Cause::Unknown } else { Cause::NotGpu };
    let evidence = format!("{why} {stage} is the longest stage, with {}.", millis(row.stage_ms));
    let next_step = format!(
        "Make {stage} faster, run stages side by side, or raise the budget; if this was an incident, import the hours before it."
    );
    Some(Finding {
        confidence: Confidence::Low,
        ..Finding::without_reason(cause, evidence, next_step)
    })
}

pub fn too_slow_in_health(healthy_ms: f64, budget_ms: f64) -> String {
    format!(
        "Even a healthy run takes {}, more than the budget of {}.",
        millis(healthy_ms),
        exact_millis(budget_ms)
    )
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn the_budget_is_called_too_short_only_with_enough_history() {
        let says_so = |history| {
            let row = NoExcess { is_breach: true, history, ..Default::default() };
            judge(Evidence::NoExcess(&row)).evidence.starts_with("Even a healthy run")
        };
        assert_eq!([says_so(10), says_so(9)], [true, false]);
    }
}
