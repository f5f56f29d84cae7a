//! A GPU that was throttled through all the data at hand has made slowness its baseline. Its clock is
//! then held against that of its kind.

use super::{Evidence, throttling};
use crate::finding::Finding;
use crate::gpu::GpuEvidence;
use crate::thresholds::{CLOCK_FELL_FAR, THROTTLED_SHARE};

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::GpuOfCall(gpu) = evidence else { return None };
    let mut finding = far_below_its_kind(gpu)?;
    finding.doubt(
        "There is too little healthy data around it to say by how much that slowed the work.",
    );
    Some(finding)
}

pub(super) fn far_below_its_kind(gpu: &GpuEvidence) -> Option<Finding> {
    let GpuEvidence { label, during, usual, .. } = gpu;
    let [is_hot, is_capped] =
        [during.thermal_share, during.power_share].map(|share| share >= Some(THROTTLED_SHARE));
    // Many cards never reach their highest clock under load, for power, and that is their usual.
    let highest = during.max_clock_mhz.filter(|_| is_hot);
    let usual =
        [usual.clock_mhz, usual.peers_clock_mhz, highest].into_iter().flatten().reduce(f64::max)?;
    let clock = during
        .clock_mhz
        .filter(|&clock| (is_hot || is_capped) && clock < CLOCK_FELL_FAR * usual)?;
    Some(
        throttling::heat_or_power(
            gpu,
            format!("{label} ran at {clock:.0} of {usual:.0} MHz"),
            true,
        )
        .after(""),
    )
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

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
        first_match(Evidence::GpuOfCall(&gpu)).map(|finding| (finding.cause, finding.confidence))
    }

    #[test]
    fn heat_counts_against_the_highest_clock_and_is_never_sure() {
        assert_eq!(cause(1399.0, 0.5, 0.0, None), Some((Cause::ThermalThrottle, Medium)));
        assert_eq!([cause(1401.0, 1.0, 0.0, None), cause(700.0, 0.49, 0.0, None)], [None, None]);
    }

    #[test]
    fn a_power_cap_counts_only_against_peers() {
        assert_eq!(cause(1000.0, 0.0, 1.0, None), None);
        assert_eq!(cause(1000.0, 0.0, 1.0, Some(1500.0)), Some((Cause::PowerCap, Medium)));
    }
}
