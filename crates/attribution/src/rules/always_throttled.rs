//! A GPU that was throttled through all the data at hand has made slowness its baseline. Its clock is
//! then held against its own best and that of its kind.

use super::{Evidence, throttling, with_gpu};
use crate::finding::Finding;
use crate::gpu::GpuEvidence;
use crate::thresholds::{CLOCK_FELL, CLOCK_FELL_FAR, THROTTLED_SHARE};

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let gpu = match evidence {
        Evidence::LoneCall { gpu, .. } => gpu?,
        Evidence::NoExcess(row) => row.gpu.as_ref()?,
        _ => evidence.waited()?.gpu.as_ref()?,
    };
    let has_queued = evidence.waited().is_some();
    // A queue has other causes, which a mildly throttled card must not hide.
    let mut finding =
        far_below_its_kind(gpu).or_else(|| below_its_best(gpu).filter(|_| !has_queued))?;
    finding.doubt(
        "There is too little healthy data around it to say by how much that slowed the work.",
    );
    let measurements = finding.measurements.clone().or(with_gpu(Default::default(), Some(gpu)));
    Some(Finding {
        gpu: Some(gpu.gpu.clone()),
        replica: evidence.waited().map(|call| call.replica.clone()),
        measurements,
        ..finding
    })
}

pub(super) fn far_below_its_kind(gpu: &GpuEvidence) -> Option<Finding> {
    let GpuEvidence { during, usual, best, .. } = gpu;
    let is_capped = during.power_share >= Some(THROTTLED_SHARE);
    let is_held_back = is_held_back(gpu);
    // Many cards never reach their highest clock under load, for power, and that is their usual.
    let (highest, best) = (
        during.max_clock_mhz.filter(|_| throttling::reports_heat(gpu)),
        best.clock_mhz.filter(|_| is_held_back),
    );
    let usual = [usual.clock_mhz, usual.peers_clock_mhz, highest, best]
        .into_iter()
        .flatten()
        .reduce(f64::max)?;
    ran_below(gpu, CLOCK_FELL_FAR, usual).filter(|_| is_held_back || is_capped)
}

/// Whether it reports heat, or meets a limit that was lowered.
fn is_held_back(gpu: &GpuEvidence) -> bool {
    throttling::reports_heat(gpu) || throttling::limit_holds_it_back(gpu).is_some()
}

fn below_its_best(gpu: &GpuEvidence) -> Option<Finding> {
    match gpu.best.clock_mhz {
        Some(best) => ran_below(gpu, CLOCK_FELL, best).filter(|_| is_held_back(gpu)),
        None => {
            let clause = throttling::limit_holds_it_back(gpu)?;
            Some(throttling::heat_or_power(gpu, clause, false).after(""))
        }
    }
}

fn ran_below(gpu: &GpuEvidence, share: f64, usual: f64) -> Option<Finding> {
    let clock = gpu.during.clock_mhz.filter(|&clock| clock < share * usual)?;
    let clause = format!("{} ran at {clock:.0} of {usual:.0} MHz", gpu.label);
    Some(throttling::with_clocks(
        throttling::heat_or_power(gpu, clause, true).after(""),
        Some([clock, usual]),
    ))
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    fn on(gpu: GpuEvidence, has_queued: bool) -> Option<Finding> {
        let wait = Wait { call: Waited { gpu: Some(gpu.clone()), ..long_wait() }, ..unmoved() };
        let alone = Evidence::LoneCall { took_ms: 900.0, usual_ms: 300.0, gpu: Some(&gpu) };
        super::judge(if has_queued { Evidence::Wait(&wait) } else { alone })
    }

    fn cause(
        mhz: f64,
        hot: f64,
        capped: f64,
        peers_clock_mhz: Option<f64>,
    ) -> Option<(Cause, Confidence)> {
        let mut gpu = healthy_gpu();
        set_clock(&mut gpu, mhz);
        (gpu.usual.clock_mhz, gpu.usual.peers_clock_mhz, gpu.during.max_clock_mhz) =
            (Some(mhz), peers_clock_mhz, Some(2000.0));
        (gpu.during.thermal_share, gpu.during.power_share) = (Some(hot), Some(capped));
        on(gpu, true).map(|finding| (finding.cause, finding.confidence))
    }

    #[test]
    fn heat_counts_against_the_highest_clock_and_is_never_sure() {
        assert_eq!(cause(1399.0, 0.5, 0.0, None), Some((Cause::ThermalThrottle, Medium)));
        assert_eq!([cause(1401.0, 1.0, 0.0, None), cause(700.0, 0.49, 0.0, None)], [None, None]);
    }

    #[test]
    fn a_lowered_limit_counts_against_the_best_clock_and_a_mild_one_only_without_a_queue() {
        let is_named = |mhz, has_queued| {
            let mut gpu = healthy_gpu();
            set_clock(&mut gpu, mhz);
            (gpu.usual.clock_mhz, gpu.best.clock_mhz) = (Some(mhz), Some(2000.0));
            (gpu.during.power_limit_w, gpu.best.power_limit_w) = (Some(120.0), Some(200.0));
            on(gpu, has_queued).is_some()
        };
        assert_eq!([is_named(1399.0, true), is_named(1401.0, true)], [true, false]);
        assert_eq!([is_named(1799.0, false), is_named(1801.0, false)], [true, false]);
    }

    #[test]
    fn a_power_cap_counts_only_against_peers() {
        assert_eq!(cause(1000.0, 0.0, 1.0, None), None);
        assert_eq!(cause(1000.0, 0.0, 1.0, Some(1500.0)), Some((Cause::PowerCap, Medium)));
    }
}
