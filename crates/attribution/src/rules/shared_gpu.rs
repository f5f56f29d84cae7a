//! Nothing moved at the model itself, and another traced model took much of its GPU.

use gpublame_telemetry::text::list;

use super::{Evidence, Wait, whole_percent};
use crate::finding::{Confidence, Finding, Reason};
use crate::thresholds::CO_TENANT_SHARE;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::Wait(Wait { call, co_tenants, co_tenant_share, .. }) = evidence else {
        return None;
    };
    (*co_tenant_share >= CO_TENANT_SHARE).then(|| {
        let others = list(co_tenants);
        let why = format!(
            "{} {others} used its GPU for {} of the time.",
            call.symptom(),
            whole_percent(co_tenant_share.min(1.0))
        );
        let next_step = format!(
            "Move {others} off the GPU of {}, or give {} a GPU of its own.",
            call.process, call.model
        );
        Finding {
            everyday: call.is_short(),
            ..Finding::new(Reason::SharedGpu, Confidence::Medium, why, next_step)
        }
    })
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn example() {
        let wait = Wait { co_tenants: vec!["liveness".into()], co_tenant_share: 0.6, ..unmoved() };
        snapshot(Reason::SharedGpu, Evidence::Wait(&wait));
    }
}
