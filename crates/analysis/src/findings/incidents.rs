//! Gathers breaches into incidents.

use std::collections::BTreeMap;

use gpublame_telemetry::text::{counted, list};
use gpublame_telemetry::time::{MILLISECOND, MINUTE, Time};
use gpublame_trace::GpuInventory;

use super::{Breach, Incident};
use crate::Cause;

/// Breaches further apart than this are separate incidents.
const GAP_NS: i64 = 5 * MINUTE;
/// An incident names a replica if this share of its breaches do.
const NEARLY_ALL: f64 = 0.8;

impl super::Findings {
    /// Up to `most` incidents, of one model or of all, the largest first; and a sentence on the rest.
    /// Everyday variation is among them only where it causes as many breaches as a fault does.
    pub fn main_incidents(
        &self,
        model: Option<&str>,
        most: usize,
    ) -> (Vec<&Incident>, Option<String>) {
        let mut all: Vec<&Incident> = self
            .incidents
            .iter()
            .filter(|incident| model.is_none() || incident.model.as_deref() == model)
            .collect();
        all.sort_by_key(|incident| std::cmp::Reverse(incident.breaches));
        let largest = all.first().map_or(0, |largest| largest.breaches);
        let (mut main, mut rest): (Vec<_>, Vec<_>) = all
            .into_iter()
            .partition(|incident| !incident.everyday || 2 * incident.breaches >= largest);
        rest.extend(main.split_off(main.len().min(most)));
        let breaches = |everyday| {
            rest.iter()
                .filter(|incident| incident.everyday == everyday)
                .map(|incident| incident.breaches)
                .sum::<usize>()
        };
        let parts = [
            (breaches(false), "in smaller incidents"),
            (breaches(true), "from everyday variation"),
        ];
        let parts: Vec<String> = parts
            .iter()
            .filter(|part| part.0 > 0)
            .map(|(n, kind)| format!("{} {kind}", counted(*n, "breach")))
            .collect();
        (main, (!parts.is_empty()).then(|| format!("Not shown: {}.", list(&parts))))
    }
}

impl Incident {
    /// The summary, after the model or the stage unless it names that itself.
    pub fn title(&self) -> String {
        let who = self.model.as_ref().unwrap_or(&self.stage);
        if format!(" {} ", self.summary).contains(&format!(" {who} ")) {
            self.summary.clone()
        } else {
            format!("{who}: {}", self.summary)
        }
    }
}

fn end(breach: &Breach) -> i64 {
    breach.start.0 + (breach.duration_ms * MILLISECOND as f64) as i64
}

/// `breaches` are by start.
pub fn gather(breaches: &[Breach], inventory: &GpuInventory, budget_ms: f64) -> Vec<Incident> {
    let mut alike: BTreeMap<_, Vec<&Breach>> = BTreeMap::new();
    for breach in breaches {
        let gpu = breach.gpu.as_ref().filter(|_| breach.cause.is_of_a_gpu());
        // A slow service is one incident, whichever stages it sits beneath.
        let place = if breach.model.is_some() {
            (Some(&breach.stage), None)
        } else {
            (None, Some(&breach.service))
        };
        let stage = breach
            .model
            .is_none()
            .then_some(&breach.stage)
            .filter(|_| breach.operation == breach.stage);
        alike.entry((place, stage, &breach.model, breach.cause, gpu)).or_default().push(breach);
    }
    let runs = alike.into_values().flat_map(runs);
    let mut incidents: Vec<Incident> =
        runs.filter_map(|run| incident(&run, inventory, budget_ms)).collect();
    incidents.sort_by_key(|incident| incident.start);
    incidents
}

/// Divides breaches that are alike by time. An everyday breach joins a fault that it touches, but
/// never bridges two.
fn runs(breaches: Vec<&Breach>) -> Vec<Vec<&Breach>> {
    let by_time = |list: Vec<_>| {
        list.chunk_by(|a: &&Breach, b| b.start.0 - end(a) <= GAP_NS)
            .map(<[_]>::to_vec)
            .collect::<Vec<_>>()
    };
    let (mut everyday, faults): (Vec<&Breach>, Vec<&Breach>) =
        breaches.into_iter().partition(|breach| breach.everyday);
    let mut runs = by_time(faults);
    for run in &mut runs {
        let during = run[0].start.0 - MINUTE..=end(run[run.len() - 1]) + MINUTE;
        run.extend(everyday.extract_if(.., |breach| during.contains(&breach.start.0)));
        run.sort_by_key(|breach| breach.start);
    }
    runs.extend(by_time(everyday));
    runs
}

fn incident(breaches: &[&Breach], inventory: &GpuInventory, budget_ms: f64) -> Option<Incident> {
    let everyday = breaches.iter().all(|breach| breach.everyday);
    let mut ranked: Vec<&Breach> =
        breaches.iter().copied().filter(|breach| breach.everyday == everyday).collect();
    ranked.sort_by(|a, b| {
        a.confidence.cmp(&b.confidence).then(a.duration_ms.total_cmp(&b.duration_ms))
    });
    let typical = ranked.get(ranked.len() / 2)?;
    let worst = breaches.iter().max_by(|a, b| a.duration_ms.total_cmp(&b.duration_ms))?;
    let gpu =
        typical.gpu.clone().filter(|_| breaches.iter().all(|breach| breach.gpu == typical.gpu));
    let gpu_label = gpu.as_ref().map(|gpu| inventory.label(gpu));
    // The calls that a slow replica turned away wait at its siblings, so a few breaches may name those.
    let naming = breaches.iter().filter(|breach| breach.replica == typical.replica).count();
    let replica =
        typical.replica.clone().filter(|_| naming as f64 >= NEARLY_ALL * breaches.len() as f64);
    Some(Incident {
        summary: summary(typical, gpu_label.as_deref(), replica.as_deref()),
        start: breaches.first()?.start,
        end: Time(breaches.iter().map(|breach| end(breach)).max()?),
        stage: typical.stage.clone(),
        model: typical.model.clone(),
        service: typical.service.clone(),
        replica,
        gpu,
        gpu_label,
        cause: typical.cause,
        confidence: typical.confidence,
        everyday,
        breaches: breaches.len(),
        saved: breaches.iter().filter(|breach| breach.cured_ms <= budget_ms).count(),
        evidence: typical.evidence.clone(),
        next_step: typical.next_step.clone(),
        worst_trace_id: worst.trace_id,
        worst_ms: worst.duration_ms,
        rule: typical.rule.clone(),
        measurements: typical.measurements.clone(),
    })
}

fn summary(breach: &Breach, gpu: Option<&str>, replica: Option<&str>) -> String {
    let on = gpu.or(replica).map(|gpu| format!(" on {gpu}")).unwrap_or_default();
    let gpu = gpu.unwrap_or("its GPU");
    let in_service = if breach.operation == breach.stage {
        breach.stage.clone()
    } else {
        breach.service.clone()
    };
    let who = breach.model.as_ref().unwrap_or(&in_service);
    match breach.cause {
        _ if breach.cured_ms >= breach.duration_ms
            && matches!(breach.cause, Cause::Unknown | Cause::NotGpu) =>
        {
            format!("{who} took longest, and was no slower than usual")
        }
        Cause::Saturation if breach.everyday => format!("{who} had short queues at its usual load"),
        Cause::Unknown | Cause::NotGpu if breach.everyday => {
            format!("{who} was slow within its everyday range")
        }
        Cause::ThermalThrottle => format!("{gpu} was throttled for heat"),
        Cause::PowerCap => format!("{gpu} was throttled for power"),
        Cause::VramPressure => format!("{gpu} was out of memory"),
        Cause::NoisyNeighbour => format!("{gpu} was shared with untraced work"),
        Cause::Saturation => format!("{who} had more calls than it could serve"),
        Cause::SlowerVersion => format!("a slower version of {who} was running"),
        Cause::ColdStart => format!("a new replica of {who} was warming up{on}"),
        Cause::NotGpu if breach.model.is_some() => format!("{who} was slow outside the GPU"),
        Cause::NotGpu => format!("{who} was slow"),
        Cause::Unknown => format!("{who} was slow{on} for an unknown reason"),
    }
}
