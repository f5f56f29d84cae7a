//! Which slowdowns were faults, and by how much.
//!
//! A replica is also slower while it is crowded, or while its card meets its power limit. The plan
//! plays those itself, so only what they leave unexplained is a fault's.

use std::collections::BTreeMap;

use gpublame_telemetry::stats::median;

use super::typical;

/// A slowdown is a fault from this ratio, and from so many standard errors. Less is the tail of everyday
/// variation, and leaving that out would flatter the model.
const FAULT_RATIO: f64 = 1.2;
const FAULT_STANDARD_ERRORS: f64 = 6.0;

/// The standard deviation of a normal distribution, for each unit of its median deviation.
const MAD_TO_SIGMA: f64 = 1.4826;

/// A slowdown, by its server's place and the bits of the ratio that it was found with.
pub type Fault = (usize, u64);

/// A call's GPU work, freed of its neighbours and of the card's clock.
pub struct Work {
    /// Calls with one number are alike but for chance.
    pub kind: usize,
    pub fault: Option<Fault>,
    pub ms: f64,
}

/// The ratio of each slowdown whose calls have healthy ones to be compared with. It is 1 for what was no fault.
pub fn ratios(calls: &[Work]) -> BTreeMap<Fault, f64> {
    let mut healthy = BTreeMap::<usize, Vec<f64>>::new();
    for call in calls.iter().filter(|call| call.fault.is_none()) {
        healthy.entry(call.kind).or_default().push(call.ms);
    }
    let usual = healthy.into_iter().filter_map(|(kind, times)| Some((kind, typical(times)?)));
    let usual = BTreeMap::from_iter(usual);
    let mut ratios = BTreeMap::<Option<Fault>, Vec<f64>>::new();
    for call in calls {
        ratios.entry(call.fault).or_default().extend(usual.get(&call.kind).map(|ms| call.ms / ms));
    }
    let healthy = ratios.remove(&None).unwrap_or_default();
    let spread = MAD_TO_SIGMA * median(healthy.iter().map(|ratio| ratio.ln().abs())).unwrap_or(0.0);
    let ratio = |(fault, ratios): (Option<Fault>, Vec<f64>)| {
        let (fault, calls) = (fault?, ratios.len());
        let ratio = median(ratios)?.min(f64::from_bits(fault.1));
        Some((fault, if stands_out(ratio, calls, spread) { ratio } else { 1.0 }))
    };
    ratios.into_iter().filter_map(ratio).collect()
}

/// Whether calls that took `ratio` times the usual are past everyday variation, whose logarithm has this spread.
pub fn stands_out(ratio: f64, calls: usize, spread: f64) -> bool {
    ratio >= FAULT_RATIO && ratio.ln() * (calls as f64).sqrt() >= FAULT_STANDARD_ERRORS * spread
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_keeps_only_the_slowness_that_load_does_not_explain() {
        let fault = |place| (place, 2.0f64.to_bits());
        let calls =
            [(0, None, 100.0), (0, Some(0), 110.0), (0, Some(1), 150.0), (1, Some(2), 300.0)];
        let calls = calls.iter().flat_map(|&(kind, place, ms)| {
            (0..20).map(move |_| Work { kind, fault: place.map(fault), ms })
        });
        assert_eq!(ratios(&Vec::from_iter(calls)), [(fault(0), 1.0), (fault(1), 1.5)].into());
    }
}
