//! Nothing was slower than usual, but the call ran on a card that is too slow for the budget, in a pool that has faster ones.

use gpublame_telemetry::text::millis;

use super::{Evidence, SlowerCard};
use crate::finding::Finding;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::NoExcess(row) = evidence else { return None };
    let SlowerCard { replica, card, faster_card, extra_ms } = row.slower_card.as_ref()?;
    (row.is_breach && row.healthy_ms - extra_ms <= row.budget_ms).then(|| {
        let stage = &row.longest_stage;
        let evidence = format!("Nothing was slower than usual. {stage} ran at {replica}, whose {card} takes {} longer than the pool's {faster_card}.", millis(*extra_ms));
        let next_step = format!("Replace the {card} of {replica}, or send it only calls that can wait.");
        Finding { replica: Some(replica.clone()), ..Finding::unknown(evidence, next_step) }
    })
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn the_faster_card_must_have_kept_the_budget() {
        let rule = |extra_ms| {
            let slower_card = Some(SlowerCard { extra_ms, ..Default::default() });
            let row = NoExcess {
                is_breach: true,
                healthy_ms: 9000.0,
                budget_ms: 8000.0,
                slower_card,
                ..Default::default()
            };
            outcome(Evidence::NoExcess(&row)).0
        };
        assert_eq!([1000.0, 999.0].map(rule), ["slower_card", "longest_stage"]);
    }
}
