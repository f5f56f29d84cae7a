//! Work that no trace accounts for used the GPU.

use crate::slowdowns::Symptom;
use gpublame_telemetry::text::{count, list};

use super::{Evidence, SlowWork, Verdict, on_a_gpu, out_of_memory, whole_percent};
use crate::finding::{Confidence, Finding, Reason};
use crate::gpu::GpuEvidence;
use crate::thresholds::*;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let (work, gpu) = match evidence {
        // A new release may well take more memory, so there only work that no trace shows is a neighbour's.
        Evidence::SlowWork(work @ SlowWork { symptom: Symptom::Version, .. }) => {
            (work, work.gpu().filter(|gpu| traced_util(work, gpu).is_some())?)
        }
        _ => on_a_gpu(evidence)?,
    };
    let mut verdict = neighbour(work, gpu)?;
    match out_of_memory::full_memory(gpu) {
        Some(full) => {
            (verdict.confidence, verdict.clause) =
                (Confidence::Medium, format!("{}; {}", verdict.clause, full.clause))
        }
        None if !work.shows_utilisation() => return None,
        None => {}
    }
    Some(verdict.of(work))
}

/// Whether something other than the use of memory shows a neighbour.
pub(super) fn filled_the_memory(work: &SlowWork, gpu: &GpuEvidence) -> bool {
    (traced_util(work, gpu).is_some() || !gpu.untraced_pods.is_empty())
        && neighbour(work, gpu).is_some()
}

/// The utilisation that traces account for, if the GPU's was clearly higher.
fn traced_util(work: &SlowWork, gpu: &GpuEvidence) -> Option<f64> {
    // The calls' own extra time may all have been GPU work, and calls that overlap fill each other's gaps.
    let usual_level =
        gpu.usual.fit.filter(|_| !work.overlaps).map_or(1.0, |usual| usual.overall.clamp(0.0, 1.0));
    let traced = gpu.traced_share * (usual_level + work.ratio - 1.0) / work.ratio;
    let sees_all_calls = !work.is_sampled && !gpu.is_mostly_untraced;
    (sees_all_calls
        && gpu.during.samples >= MIN_UTIL_SAMPLES
        && gpu.during.util? - traced >= UNTRACED_UTIL)
        .then_some(traced)
}

fn neighbour(work: &SlowWork, gpu: &GpuEvidence) -> Option<Verdict> {
    let GpuEvidence { label, during, untraced_pods, vram_taken_mib, vram_freed_mib, .. } = gpu;
    let (util, traced) = (during.util?, traced_util(work, gpu));
    let mut signs = Vec::from_iter(traced.map(|traced| {
        format!(
            "{label} was {} busy where traces account for {}",
            whole_percent(util),
            whole_percent(traced)
        )
    }));
    if traced.is_some() || util >= CONTENDED_UTIL {
        let freed = if vram_freed_mib.is_some() { ", and were freed when it ended" } else { "" };
        // Larger inputs make a worker take more memory too, but they slow only some calls, and on every replica.
        let is_alone = work.slow_siblings == 0 && work.healthy_siblings > 0;
        let is_anothers = traced.is_some()
            || (work.slow_share >= if is_alone { MOST_CALLS_SLOW } else { ALL_CALLS_SLOW }
                && work.slow_siblings <= work.healthy_siblings);
        signs.extend(vram_taken_mib.filter(|_| is_anothers).map(|mib| {
            format!(
                "{} MiB more of the memory of {label} were taken when it began{freed}",
                count(mib as u64)
            )
        }));
        signs.extend(
            (!untraced_pods.is_empty())
                .then(|| format!("{} came to {label}, and sends no traces", list(untraced_pods))),
        );
    }
    // Throttling looks the same, so it must have been ruled out.
    let is_sure = during.clock_mhz.or(during.power_w).is_some()
        && (signs.len() >= 2
            || (vram_taken_mib.and(*vram_freed_mib).is_some() && work.healthy_siblings > 0)
            || (traced.is_some() && during.samples >= SURE_UTIL_SAMPLES));
    let next_step = match untraced_pods.first() {
        Some(pod) => format!("Move {pod} off {label}."),
        None => format!(
            "Find the other process on {label} (`nvidia-smi pmon`), and move it or give it a GPU of its own."
        ),
    };
    (!signs.is_empty()).then(|| Verdict {
        reason: Some(Reason::OtherProcess),
        confidence: Confidence::high_if(is_sure),
        clause: list(&signs),
        next_step,
    })
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    fn found(confidence: Confidence) -> (&'static str, Cause, Confidence) {
        ("noisy_neighbour", Cause::NoisyNeighbour, confidence)
    }

    fn busy(util: f64, samples: usize) -> SlowWork {
        slow_work(|gpu| (gpu.during.util, gpu.during.samples) = (Some(util), samples))
    }

    #[test]
    fn utilisation_must_exceed_traced_work_over_enough_samples() {
        assert_eq!([busy(0.86, 60), busy(0.84, 60)].map(outcome_of), [found(High), UNEXPLAINED]);
        assert_eq!(
            [10, 9, 3, 2].map(|samples| outcome_of(busy(1.0, samples))),
            [found(High), found(Medium), found(Medium), UNEXPLAINED]
        );
    }

    #[test]
    fn untraced_work_proves_nothing_where_traces_are_sampled() {
        assert_eq!(outcome_of(SlowWork { is_sampled: true, ..busy(1.0, 60) }), UNEXPLAINED);
    }

    #[test]
    fn a_step_in_memory_counts_only_on_a_gpu_that_is_kept_busy() {
        let at = |util, freed| {
            outcome_of(slow_work(|gpu| {
                (gpu.during.util, gpu.traced_share) = (Some(util), util);
                (gpu.vram_taken_mib, gpu.vram_freed_mib) = (Some(900.0), freed);
            }))
        };
        assert_eq!(
            [at(0.85, None), at(0.85, Some(900.0)), at(0.84, Some(900.0))],
            [found(Medium), found(High), UNEXPLAINED]
        );
    }

    #[test]
    fn a_workers_own_workspace_is_no_neighbour() {
        let with = |slow_share, slow_siblings| {
            let work = slow_work(|gpu| {
                (gpu.during.util, gpu.traced_share, gpu.vram_taken_mib) =
                    (Some(1.0), 1.0, Some(900.0))
            });
            outcome_of(SlowWork { slow_share, slow_siblings, ..work })
        };
        assert_eq!(
            [with(0.8, 1), with(0.79, 1), with(1.0, 2)],
            [found(Medium), UNEXPLAINED, UNEXPLAINED]
        );
        assert_eq!([with(0.5, 0), with(0.49, 0)], [found(Medium), UNEXPLAINED]);
    }

    #[test]
    fn memory_that_a_new_pod_filled_is_that_pods_doing() {
        let work = slow_work(|gpu| {
            (gpu.during.util, gpu.during.vram_share) = (Some(1.0), Some(0.99));
            gpu.untraced_pods = vec!["trainer".into()];
        });
        assert_eq!(judge(Evidence::SlowWork(&work)).next_step, "Move trainer off node/0.");
        assert_eq!(outcome_of(work), found(Medium));
    }

    #[test]
    fn example() {
        snapshot(Reason::OtherProcess, Evidence::SlowWork(&busy(1.0, 60)));
    }
}
