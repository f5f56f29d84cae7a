//! Nothing changed at the model itself, and another traced model took much of its GPU.

use gpublame_telemetry::text::list;

use super::{Evidence, whole_percent};
use crate::finding::{Confidence, Finding, Reason};
use crate::thresholds::CO_TENANT_SHARE;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::Wait(wait) = evidence else { return None };
    (wait.co_tenant_share >= CO_TENANT_SHARE).then(|| {
        let others = list(&wait.co_tenants);
        let why = format!(
            "{others} used its GPU for {} of the time.",
            whole_percent(wait.co_tenant_share.min(1.0))
        );
        let next_step = format!(
            "Move {others} off the GPU of {}, or give {} a GPU of its own.",
            wait.process, wait.model
        );
        Finding {
            everyday: wait.is_short(),
            ..wait.finding(Reason::SharedGpu, Confidence::Medium, why, next_step)
        }
    })
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn the_other_models_must_have_used_enough_of_the_gpu() {
        assert_eq!(
            [0.3, 0.29].map(|co_tenant_share| rule_of(Wait { co_tenant_share, ..long_wait() })),
            ["shared_gpu", "chance_queue"]
        );
    }
}
