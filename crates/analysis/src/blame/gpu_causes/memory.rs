//! Whether a GPU's memory had run out.

use gpublame_telemetry::stats::median;
use gpublame_telemetry::text::{count, percent};
use gpublame_telemetry::time::SECOND;
use gpublame_telemetry::{Field, Values};

use super::{Evidence, Slowdown, Verdict};
use crate::blame::{Cause, Confidence, Finding, Watch};
use crate::gpu::Reading;
use crate::reduce::Name;

/// Memory has run out from this share. Runtimes that reserve it stop at 90 to 95%.
const FULL: f64 = 0.97;

impl Watch<'_> {
    pub(in crate::blame) fn ran_out_of_memory(&self, gpu: &Name, time_ns: i64) -> Option<Finding> {
        let (cause, confidence, clause, next_step) =
            self.evidence_near(gpu, (time_ns - SECOND, time_ns)).full()?;
        Some(Finding {
            gpu: Some(gpu.clone()),
            ..Finding::new(cause, confidence, format!("Then {clause}."), next_step)
        })
    }
}

impl Evidence<'_, '_> {
    fn full(&self) -> Option<Verdict> {
        let fullness = median(self.samples.iter().filter_map(Reading::fullness))
            .filter(|&fullness| fullness >= FULL)?;
        let used = median(self.samples.iter().filter_map(|sample| sample.get(Field::VramUsed)))?;
        let usual = match self.normal().fullness {
            // It is this full in health too.
            Some(usual) if usual > fullness - 0.01 => return None,
            Some(usual) => {
                format!(", against {} at other times", percent((usual * 100.0).round() / 100.0))
            }
            None => String::new(),
        };
        let clause = format!(
            "the memory of {} was {} full, with {} MiB{usual}",
            self.label,
            percent((fullness * 1e3).floor() / 1e3),
            count(used as u64)
        );
        let next_step = format!(
            "Restart the worker on {} to free its memory, then look for a leak or lower its batch size.",
            self.label
        );
        Some((
            Cause::VramPressure,
            Confidence::high_if(self.normal().fullness.is_some()),
            clause,
            next_step,
        ))
    }

    /// Memory that another process has just filled is that process's doing.
    pub(super) fn out_of_memory(&self, slow: &Slowdown) -> Option<Verdict> {
        let full = self.full()?;
        match self.untraced(slow).is_some() || !self.strangers(slow).is_empty() {
            true => self
                .neighbour(slow)
                .map(|(cause, _, clause, next_step)| {
                    (cause, Confidence::Medium, format!("{clause}; {}", full.2), next_step)
                })
                .or(Some(full)),
            false => Some(full),
        }
    }
}
