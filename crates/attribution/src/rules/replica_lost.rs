//! Fewer replicas served. Traces cannot show whether one was down or only left out by its balancer.

use gpublame_telemetry::text::{counted, list};

use super::{Evidence, Moved, moved_finding};
use crate::finding::{Confidence, Finding, Reason};
use crate::history::Factor;

const SHOWN: usize = 3;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let bring_back = |replica: &str| {
        format!(
            "Find out why {replica} serves no calls: whether it is down, not ready, scaled away or left out by the balancer."
        )
    };
    if let Evidence::SilentReplica { model, replica } = evidence {
        let why =
            format!("A call to {model} reached no server, while {replica} had stopped serving.");
        let finding =
            Finding::new(Reason::ReplicaLost, Confidence::Medium, why, bring_back(replica));
        return Some(Finding { replica: Some(replica.clone()), ..finding });
    }
    let Moved { model, now, usual, lost, .. } = Moved::of(evidence, Factor::Replicas)?;
    let names = &lost.replicas[..lost.replicas.len().min(SHOWN)];
    let named = if names.is_empty() { String::new() } else { format!(" ({})", list(names)) };
    let count = counted((usual - now).round() as usize, "replica");
    let why = format!("{count} of {model} had stopped serving{named}, which left {now:.0}.");
    let next_step = bring_back(names.first().map_or("a replica", |name| name));
    let replica = if let [only] = &lost.replicas[..] { Some(only.clone()) } else { None };
    Some(Finding { replica, ..moved_finding(evidence, Reason::ReplicaLost, why, next_step) })
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn example() {
        let lost = Lost { replicas: vec!["ocr-2".into()], failed_gpu: None };
        snapshot_of_a_queue(
            Reason::ReplicaLost,
            Moved { lost, ..moved(Factor::Replicas, 3.0, 2.0) },
        );
    }
}
