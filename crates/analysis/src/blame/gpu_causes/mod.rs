//! Reads a GPU's samples for the reason why its work was slow.
//!
//! No threshold proves anything by itself: a GPU at 85 °C may run at its full clock, runtimes
//! reserve most of the memory on purpose, and the power-cap bit flickers on healthy cards. Each test
//! is asked only once the work is known to be slow, and compares the GPU with its normal self.

mod memory;
mod neighbour;
mod throttling;

use gpublame_telemetry::stats::{mean, median};
use gpublame_telemetry::text::{counted, list, percent};
use gpublame_telemetry::time::MINUTE;
use gpublame_telemetry::{Field, Values};

use super::gpu_watch::{Normal, Watch, at_work};
use super::{Cause, Confidence, Finding};
use crate::gpu::Reading;
use crate::reduce::Name;

/// A throttle reason holds if it is set for this share of the time.
const MOSTLY: f64 = 0.5;
/// The GPU sat idle if it did less than this share of the extra work that the slowness amounts to.
const IDLE_SHARE: f64 = 0.6;

/// What the calls show.
pub struct Slowdown<'a> {
    /// The start of a sentence.
    pub symptom: &'a str,
    pub ratio: f64,
    pub during: (i64, i64),
    pub at_most: (i64, i64),
    pub sampled: bool,
    /// The calls ran on this GPU, and not on one of several.
    pub certain_gpu: bool,
}

/// One GPU's samples over one stretch.
struct Evidence<'a, 'w> {
    watch: &'a Watch<'w>,
    gpu: &'a Name,
    label: String,
    samples: Vec<Reading>,
    busy: Vec<Reading>,
}

/// A cause, the clause that gives its evidence, and the next step.
type Verdict = (Cause, Confidence, String, String);

impl<'w> Watch<'w> {
    fn evidence<'a>(&'a self, gpu: &'a Name, (start, end): (i64, i64)) -> Evidence<'a, 'w> {
        let samples = self.readings(gpu).between(start, end);
        Evidence {
            watch: self,
            gpu,
            label: self.roster.label(gpu),
            busy: at_work(&samples),
            samples,
        }
    }

    /// Where no sample falls in a short stretch, those on both sides of it stand in.
    fn evidence_near<'a>(&'a self, gpu: &'a Name, (start, end): (i64, i64)) -> Evidence<'a, 'w> {
        let every = self.readings(gpu).every_ns.min(MINUTE);
        let inside = self.evidence(gpu, (start, end));
        if inside.samples.is_empty() && end - start < 2 * every {
            self.evidence(gpu, (start - every, end + every))
        } else {
            inside
        }
    }

    pub(super) fn judge(&self, gpu: &Name, slow: &Slowdown) -> Finding {
        let evidence = self.evidence_near(gpu, slow.during);
        let expected =
            ((slow.during.1 - slow.during.0) / self.readings(gpu).every_ns.max(1)).max(1);
        let coverage = evidence.samples.len() as f64 / expected as f64;
        // A few samples at the edges of a gap say nothing of what utilisation was within it.
        let from_utilisation = || (coverage >= MOSTLY && slow.certain_gpu).then_some(());
        let (cause, confidence, clause, next_step) = (evidence.throttled(slow.ratio))
            .or_else(|| from_utilisation().and_then(|()| evidence.idle(slow)))
            .or_else(|| evidence.out_of_memory(slow))
            .or_else(|| from_utilisation().and_then(|()| evidence.neighbour(slow)))
            .unwrap_or_else(|| evidence.nothing(coverage));
        let mut finding =
            Finding::new(cause, confidence, format!("{}; {clause}.", slow.symptom), next_step);
        if cause != Cause::Unknown && (coverage < MOSTLY || evidence.samples.len() < 2) {
            finding.doubt(&format!("That rests on {}.", counted(evidence.samples.len(), "sample")));
        }
        if let Some(code) = evidence.new_xid(slow.at_most.0) {
            finding.evidence.push_str(&format!(" The driver reported XID {code} then."));
        }
        Finding { gpu: Some(gpu.clone()), ..finding }
    }
}

impl Evidence<'_, '_> {
    fn normal(&self) -> &Normal {
        self.watch.normal(self.gpu)
    }

    fn median(&self, field: Field) -> Option<f64> {
        median(self.busy.iter().filter_map(|sample| sample.get(field)))
    }

    /// Slow GPU work keeps the GPU as busy as ever for each second of it. Slow host work does not.
    fn idle(&self, slow: &Slowdown) -> Option<Verdict> {
        let (now, usual) =
            (self.watch.response(self.gpu, &self.samples)?, self.watch.usual_response(self.gpu)?);
        let partial = slow.sampled || self.watch.is_mostly_untraced(self.gpu);
        let (now_level, usual_level) = if partial {
            (now.during_calls, usual.during_calls)
        } else {
            (now.overall, usual.overall)
        };
        let gpu_share = (slow.ratio * now_level / usual_level - 1.0) / (slow.ratio - 1.0);
        let util = mean(self.samples.iter().filter_map(Reading::busy))?;
        let shows = usual_level >= 0.05
            && now.support >= 2.5
            && usual.support >= 2.5
            && now.during_calls < 0.8
            && util < 0.8;
        (shows && gpu_share < IDLE_SHARE).then(|| {
            let clause = format!("{} was only {} busy meanwhile, so the time went to the host", self.label, percent((util * 100.0).round() / 100.0));
            let next_step = "Look at the worker's CPU limit, decoding and downloads, and that it has not fallen back to the CPU.";
            (Cause::NotGpu, Confidence::high_if(now.support >= 10.0 && gpu_share < IDLE_SHARE / 2.0), clause, next_step.into())
        })
    }

    fn nothing(&self, coverage: f64) -> Verdict {
        let label = &self.label;
        let (clause, next_step) = match self.samples.len() {
            0 => (
                format!("there is no GPU evidence, since {label} has no samples from that time"),
                format!("Find out why the samples of {label} are missing, or import them."),
            ),
            n if coverage < MOSTLY => (
                format!("{label} has only {} from that time", counted(n, "sample")),
                format!("Find out why the samples of {label} have gaps."),
            ),
            n => (
                format!("{} of {label} show no reason for it", counted(n, "sample")),
                self.collect(),
            ),
        };
        (Cause::Unknown, Confidence::Low, clause, next_step)
    }

    /// What would decide.
    fn collect(&self) -> String {
        let wanted = [
            (Field::Util, "DCGM_FI_DEV_GPU_UTIL"),
            (Field::SmClock, "DCGM_FI_DEV_SM_CLOCK"),
            (Field::ThrottleReasons, "DCGM_FI_DEV_CLOCKS_EVENT_REASONS"),
            (Field::VramUsed, "DCGM_FI_DEV_FB_USED"),
        ];
        let lacks = |field| self.samples.iter().all(|sample| sample.get(field).is_none());
        let missing: Vec<&str> =
            wanted.into_iter().filter(|(field, _)| lacks(*field)).map(|(_, name)| name).collect();
        match missing.is_empty() {
            true => "The inputs may have changed: compare them with --by. Otherwise sample the GPU more often, and look at the worker's CPU.".into(),
            false => format!("Collect {}; `gpublame doctor` says how.", list(&missing)),
        }
    }

    /// An XID stays in the gauge for good, so only a code that was not there before is an event.
    fn new_xid(&self, since: i64) -> Option<u32> {
        let before = self.watch.readings(self.gpu).last_before(since)?.get(Field::Xid);
        let now = self
            .samples
            .last()?
            .get(Field::Xid)
            .filter(|&code| code > 0.0 && Some(code) != before)?;
        Some(now as u32)
    }
}
