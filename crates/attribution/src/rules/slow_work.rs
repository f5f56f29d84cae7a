//! Puts a slowdown to the rules on each GPU that it may have been on, and says what weakens the answer.

use gpublame_telemetry::text::{counted, list};

use super::{Evidence, GpuLink, SlowWork, first_match};
use crate::finding::{Cause, Finding};
use crate::slowdowns::Symptom;
use crate::thresholds::{MIN_COVERAGE, MIN_SLOW_CALLS};

pub fn judge(work: &SlowWork) -> Option<Finding> {
    let on = |link| {
        let work = SlowWork { link, ..work.clone() };
        let finding = first_match(Evidence::SlowWork(&work))?;
        Some(with_caveats(Finding { gpu: work.gpu().map(|gpu| gpu.gpu.clone()), ..finding }, &work))
    };
    match &work.link {
        _ if matches!(work.symptom, Symptom::Host | Symptom::Pause) => on(GpuLink::Unnamed),
        GpuLink::Known(gpu) => match on(work.link.clone())? {
            finding if work.is_join_contradicted && finding.cause != Cause::Unknown => {
                on(GpuLink::Contradicted(gpu.label.clone()))
            }
            finding => Some(finding),
        },
        GpuLink::Several(gpus) => {
            let each = gpus.iter().filter_map(|gpu| on(GpuLink::Candidate(gpu.clone())));
            let mut faults = each.filter(|finding| finding.cause.is_gpu_fault());
            let (Some(mut only), None) = (faults.next(), faults.next()) else {
                return on(work.link.clone());
            };
            let labels = Vec::from_iter(gpus.iter().map(|gpu| &gpu.label));
            only.doubt(&format!(
                "It may have run on any of {}; no other shows a fault.",
                list(&labels)
            ));
            Some(only)
        }
        _ => on(work.link.clone()),
    }
}

/// Lowers the confidence in a cause that rests on few samples, few calls or a weak join.
fn with_caveats(mut finding: Finding, work: &SlowWork) -> Finding {
    let is_named = !matches!(
        finding.cause,
        Cause::Unknown | Cause::ColdStart | Cause::SlowerVersion | Cause::HeavierInputs
    );
    if let Some(gpu) = work.gpu().filter(|_| finding.cause != Cause::ColdStart) {
        if is_named && (gpu.coverage < MIN_COVERAGE || gpu.during.samples < 2) {
            finding.doubt(&format!("That rests on {}.", counted(gpu.during.samples, "sample")));
        }
        if let Some(code) = gpu.new_xid {
            finding.evidence.push_str(&format!(" The driver reported XID {code} then."));
        }
        if is_named && work.is_join_doubtful {
            finding.doubt("The GPU is known only by its index, which may be the process's and not the host's.");
        }
    }
    if is_named && work.calls < MIN_SLOW_CALLS && !finding.cause.is_reported_by_the_gpu() {
        finding.doubt("Only one or two calls show it.");
    }
    finding
}
