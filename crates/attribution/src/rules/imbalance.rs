//! One replica got the calls while its siblings had room, so more replicas would not have helped.

use gpublame_telemetry::text::list;

use super::{Evidence, Wait};
use crate::finding::{Finding, Reason};

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let (wait, confidence) = Wait::mainly_from(evidence, Reason::Imbalance)?;
    let Wait { model, process, replica_rate, idle_pods, .. } = wait;
    let why = format!(
        "It got {replica_rate:.2} calls a second, and each other replica of {model} {:.2}.",
        wait.sibling_rate?
    );
    let next_step = format!(
        "Spread the calls of {model} away from {process}: balance each request and not each connection, or limit the age of connections. More replicas will not help."
    );
    let mut finding = wait.finding(Reason::Imbalance, confidence, why, next_step);
    if !idle_pods.is_empty() {
        finding.doubt(&format!(
            "{} held an idle GPU, and got no call.",
            list(&idle_pods[..idle_pods.len().min(3)])
        ));
    }
    Some(finding)
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn it_got_twice_its_siblings_calls_beyond_chance_and_they_were_quick() {
        let at = |(others, counted_s, sibling_ms)| {
            rule_of(Wait {
                replica_rate: 2.0,
                sibling_rate: Some(others),
                counted_s,
                sibling_ms,
                ..long_wait()
            }) == "imbalance"
        };
        assert_eq!([(1.0, 600.0, 300.0), (1.01, 600.0, 300.0)].map(at), [true, false]);
        assert_eq!([(1.0, 28.0, 300.0), (1.0, 26.0, 300.0)].map(at), [true, false]);
        assert_eq!([(1.0, 600.0, 1650.0), (1.0, 600.0, 1651.0)].map(at), [true, false]);
    }
}
