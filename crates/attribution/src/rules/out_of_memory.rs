//! The GPU's memory had run out, and is not that full in health.

use gpublame_telemetry::text::{count, percent};

use super::{Evidence, Verdict, idle_gpu, noisy_neighbour, on_a_gpu, whole_percent};
use crate::finding::{Confidence, Finding, Reason};
use crate::gpu::GpuEvidence;
use crate::thresholds::{VRAM_FULL, VRAM_ROSE};

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let (work, gpu) = on_a_gpu(evidence)?;
    // Full memory does not leave a GPU idle, and memory that another process filled is that process's doing.
    let has_another_cause =
        idle_gpu::judge(evidence).is_some() || noisy_neighbour::filled_the_memory(work, gpu);
    Some(full_memory(gpu).filter(|_| !has_another_cause)?.of(work))
}

pub(super) fn full_memory(gpu: &GpuEvidence) -> Option<Verdict> {
    let GpuEvidence { label, during, usual, .. } = gpu;
    let share = during
        .vram_share
        .filter(|&share| share >= VRAM_FULL && usual.vram_share <= Some(share - VRAM_ROSE))?;
    let against =
        usual.vram_share.map(|usual| format!(", against {} at other times", whole_percent(usual)));
    Some(Verdict {
        reason: Some(Reason::MemoryFull),
        confidence: Confidence::high_if(usual.vram_share.is_some()),
        clause: format!(
            "the memory of {label} was {} full, with {} MiB{}",
            percent((share * 1e3).floor() / 1e3),
            count(during.vram_used_mib? as u64),
            against.unwrap_or_default()
        ),
        next_step: format!(
            "Restart the worker on {label} to free its memory, then look for a leak or lower its batch size."
        ),
    })
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    fn with(now: f64, usual: Option<f64>) -> (&'static str, Cause, Confidence) {
        outcome_of(slow_work(|gpu| {
            (gpu.during.vram_share, gpu.usual.vram_share) = (Some(now), usual)
        }))
    }

    #[test]
    fn memory_must_be_nearly_full_and_fuller_than_in_health() {
        let full = ("out_of_memory", Cause::VramPressure, High);
        assert_eq!([with(0.97, Some(0.9)), with(0.969, Some(0.9))], [full, UNEXPLAINED]);
        assert_eq!([with(0.99, Some(0.979)), with(0.99, Some(0.981))], [full, UNEXPLAINED]);
    }

    #[test]
    fn with_no_healthy_time_to_compare_with_it_is_not_sure() {
        assert_eq!(with(0.99, None), ("out_of_memory", Cause::VramPressure, Medium));
    }

    #[test]
    fn example() {
        snapshot(
            Reason::MemoryFull,
            Evidence::SlowWork(&slow_work(|gpu| {
                (gpu.during.vram_share, gpu.during.vram_used_mib) = (Some(0.99), Some(15_840.0))
            })),
        );
    }
}
