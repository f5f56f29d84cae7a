//! A slowdown that no other rule explains. The finding says what is missing.

use gpublame_telemetry::text::{counted, list};

use super::{Evidence, GpuLink};
use crate::finding::Finding;
use crate::gpu::GpuEvidence;
use crate::thresholds::MIN_COVERAGE;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::SlowWork(work) = evidence else { return None };
    let name_it = || format!("Set `gpu.uuid` on the spans of {}.", work.service);
    let (rest, next_step) = match &work.link {
        GpuLink::NoSamples => (
            ", and there is no GPU evidence: the store has no GPU samples from that time".into(),
            "Send GPU samples to `serve`, or import them from Prometheus.".into(),
        ),
        GpuLink::Unnamed => (", and nothing says which GPU it ran on".into(), name_it()),
        GpuLink::Contradicted(label) => (
            format!(
                ". Its spans name {label}, but that GPU's utilisation does not follow its calls"
            ),
            name_it(),
        ),
        GpuLink::Several(gpus) => (
            format!(
                ", on one of {}; the evidence does not single one out",
                list(&Vec::from_iter(gpus.iter().map(|gpu| &gpu.label)))
            ),
            name_it(),
        ),
        GpuLink::Known(gpu) | GpuLink::Candidate(gpu) => {
            let (label, samples) = (&gpu.label, counted(gpu.during.samples, "sample"));
            match gpu.during.samples {
                _ if gpu.is_frozen => (
                    format!(
                        "; there is no GPU evidence, since the readings of {label} only repeat earlier ones to the last digit"
                    ),
                    format!(
                        "Restart the exporter of {label}, which serves stale values, and look at that GPU with `nvidia-smi`."
                    ),
                ),
                0 => (
                    format!(
                        "; there is no GPU evidence, since {label} has no samples from that time"
                    ),
                    format!("Find out why the samples of {label} are missing, or import them."),
                ),
                _ if gpu.coverage < MIN_COVERAGE => (
                    format!("; {label} has only {samples} from that time"),
                    format!("Find out why the samples of {label} have gaps."),
                ),
                _ => {
                    (format!("; {samples} of {label} show no reason for it"), what_to_collect(gpu))
                }
            }
        }
    };
    Some(Finding::unknown(format!("{}{rest}.", work.symptom_in_words()), next_step))
}

/// The next step where a GPU's samples do not decide.
pub(super) fn what_to_collect(GpuEvidence { during, .. }: &GpuEvidence) -> String {
    let wanted = [
        (during.util, "DCGM_FI_DEV_GPU_UTIL"),
        (during.any_clock_mhz, "DCGM_FI_DEV_SM_CLOCK"),
        (during.any_reasons, "DCGM_FI_DEV_CLOCKS_EVENT_REASONS"),
        (during.vram_used_mib, "DCGM_FI_DEV_FB_USED"),
    ];
    match Vec::from_iter(wanted.into_iter().filter(|(value, _)| value.is_none()).map(|(_, name)| name)) {
        missing if missing.is_empty() => "The inputs may have changed: compare them with --by. Otherwise sample the GPU more often, and look at the worker's CPU.".into(),
        missing => format!("Collect {}; `gpublame doctor` says how.", list(&missing)),
    }
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn the_next_step_asks_for_what_is_missing() {
        let next_step = |coverage| {
            let work = slow_work(|gpu| {
                (gpu.coverage, gpu.during.any_clock_mhz) = (coverage, Some(1500.0))
            });
            judge(Evidence::SlowWork(&work)).next_step
        };
        assert_eq!(next_step(0.49), "Find out why the samples of node/0 have gaps.");
        assert_eq!(
            next_step(0.5),
            "Collect DCGM_FI_DEV_CLOCKS_EVENT_REASONS; `gpublame doctor` says how."
        );
    }
}
