//! The calls did not touch their GPU at all, as when a runtime has lost its GPU provider and says nothing.

use gpublame_telemetry::text::count;

use super::{Evidence, Verdict, on_a_gpu};
use crate::finding::{Confidence, Finding, Reason};
use crate::thresholds::*;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let (work, gpu) = on_a_gpu(evidence)
        .filter(|(work, _)| work.shows_utilisation() && work.calls >= MIN_SLOW_CALLS)?;
    let (during, label, level) =
        (&gpu.during, &gpu.label, gpu.usual.fit.map_or(1.0, |usual| usual.overall.min(1.0)));
    let freed_mib = during
        .vram_used_mib
        .zip(during.vram_share.zip(gpu.usual.vram_share))
        .map(|(mib, (now, usual))| mib * (usual / now.max(1e-6) - 1.0));
    let freed_mib = freed_mib.filter(|&mib| mib >= PROCESS_MIB);
    // Slow host work leaves the GPU's part as it was, and few samples may all miss that.
    let samples_missed =
        during.traced_samples * level / if work.has_phases { 1.0 } else { work.ratio };
    // The first sample and the last may still show the work before and after. Where the model left
    // the GPU's memory, so may those in which its backlog drained.
    let strays = if freed_mib.is_some() { during.samples / 8 } else { (during.samples / 8).min(2) };
    let is_untouched = during.used_samples <= strays
        && during.util.is_some()
        && level >= ACTIVE_UTIL
        && during.samples >= 2;
    let freed = freed_mib
        .map(|mib| format!(", and held {} MiB less than usual", count(mib as u64)))
        .unwrap_or_default();
    let verdict = Verdict {
        reason: Some(Reason::CpuFallback),
        confidence: Confidence::high_if(freed_mib.is_some()),
        clause: format!("{label} did no work meanwhile{freed}"),
        next_step: format!(
            "Restart {}, read its log for why it lost its GPU provider, and make it refuse to start on the CPU.",
            work.process
        ),
    };
    (is_untouched
        && (freed_mib.is_some()
            || samples_missed >= MISSED_SAMPLES * (1 + during.used_samples) as f64))
        .then(|| verdict.of(work))
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    fn at(
        used_samples: usize,
        traced_samples: f64,
        vram_used_mib: f64,
    ) -> (&'static str, Confidence) {
        let (rule, _, confidence) = outcome_of(slow_work(|gpu| {
            (gpu.during.used_samples, gpu.during.traced_samples) = (used_samples, traced_samples);
            (gpu.during.vram_used_mib, gpu.during.vram_share) =
                (Some(vram_used_mib), Some(vram_used_mib / 16_000.0));
        }));
        (rule, confidence)
    }

    #[test]
    fn the_gpu_did_nothing_in_enough_samples_or_the_model_left_its_memory() {
        let (none, [sure, likely]) =
            ((UNEXPLAINED.0, Low), [High, Medium].map(|confidence| ("cpu_fallback", confidence)));
        assert_eq!(
            [at(0, 10.0, 8000.0), at(0, 9.9, 8000.0), at(2, 30.0, 8000.0), at(3, 60.0, 8000.0)],
            [likely, none, likely, none]
        );
        assert_eq!([at(0, 2.0, 7743.0), at(0, 2.0, 7745.0)], [sure, none]);
        assert_eq!([at(7, 60.0, 3000.0), at(8, 60.0, 3000.0)], [sure, none]);
    }

    #[test]
    fn example() {
        snapshot(
            Reason::CpuFallback,
            Evidence::SlowWork(&slow_work(|gpu| {
                (gpu.during.used_samples, gpu.during.util) = (0, Some(0.0))
            })),
        );
    }
}
