//! Fewer replicas served. Traces cannot show whether one was down or only left out by its balancer.

use gpublame_telemetry::text::{counted, list};

use super::{Evidence, Wait};
use crate::finding::{Confidence, Finding, Reason};

const SHOWN: usize = 3;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let bring_back = |replica| {
        format!(
            "Find out why {replica} serves no calls: whether it is down, not ready, scaled away or left out by the balancer."
        )
    };
    if let Evidence::SilentReplica { model, replica } = evidence {
        let why =
            format!("A call to {model} reached no server, while {replica} had stopped serving.");
        return Some(Finding {
            replica: Some(replica.clone()),
            ..Finding::new(Reason::ReplicaLost, Confidence::Medium, why, bring_back(replica))
        });
    }
    let (wait, confidence) = Wait::mainly_from(evidence, Reason::ReplicaLost)?;
    let lost = &wait.lost_replicas;
    let why = format!(
        "{} of {} had stopped serving ({}), which left {}.",
        counted(lost.len(), "replica"),
        wait.model,
        list(&lost[..lost.len().min(SHOWN)]),
        wait.replicas
    );
    Some(Finding {
        replica: (lost.len() == 1).then(|| lost[0].clone()),
        ..wait.finding(Reason::ReplicaLost, confidence, why, bring_back(&lost[0]))
    })
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn the_loss_must_raise_the_load_of_the_others() {
        let left = |replicas| {
            rule_of(Wait { replicas, lost_replicas: vec!["ocr-9".into()], ..long_wait() })
        };
        assert_eq!([left(6), left(7)], ["replica_lost", "chance_queue"]);
    }
}
