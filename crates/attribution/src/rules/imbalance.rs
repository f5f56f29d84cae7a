//! One replica got more than its share for its speed while its siblings had room, so more replicas would not have helped.

use gpublame_telemetry::text::list;

use super::{Evidence, Moved, Uneven, moved_finding};
use crate::finding::{Finding, Reason};
use crate::history::Factor;

const SHOWN: usize = 3;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Moved { model, now, usual, uneven, .. } = Moved::of(evidence, Factor::Share)?;
    let Uneven { replica, process, slower_card, idle_pods } = uneven.as_ref()?;
    let got = format!("{process} got {now:.0}% of the calls of {model}");
    let (why, next_step) = match slower_card {
        Some(card) => (
            format!("{got}, and its slower {card} can take {usual:.0}%."),
            format!(
                "Send each call of {model} to its least busy replica, or weigh the replicas by their speed, or replace the {card}."
            ),
        ),
        None => (
            format!("{got}, where its share is {usual:.0}%."),
            format!(
                "Spread the calls of {model} away from {process}: balance each request and not each connection, or limit the age of connections. More replicas will not help."
            ),
        ),
    };
    let mut finding = moved_finding(evidence, Reason::Imbalance, why, next_step);
    if !idle_pods.is_empty() {
        finding.doubt(&format!(
            "{} held an idle GPU, and got no call.",
            list(&idle_pods[..idle_pods.len().min(SHOWN)])
        ));
    }
    let everyday = slower_card.is_some() && evidence.waited().is_some_and(|call| call.is_short());
    Some(Finding { replica: Some(replica.clone()), everyday, ..finding })
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn example() {
        let uneven =
            Uneven { replica: "ocr-0".into(), process: "ocr-0".into(), ..Default::default() };
        snapshot_of_a_queue(
            Reason::Imbalance,
            Moved { uneven: Some(uneven), ..moved(Factor::Share, 50.0, 95.0) },
        );
    }
}
