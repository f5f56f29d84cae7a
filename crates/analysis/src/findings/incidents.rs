//! Describes each event as an incident.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use gpublame_telemetry::TraceId;
use gpublame_telemetry::text::{count, counted, list};
use gpublame_telemetry::time::{MINUTE, Time, Window};
use gpublame_trace::GpuInventory;

use super::distinctions::Comparer;
use super::grouping::{Event, GAP_NS, Run, TOGETHER_NS, events};
use super::{Breach, Consequence, Distinction, Incident};
use crate::rollups::GpuFault;
use crate::{Cause, Reason, replica_in_words};

/// A sentence names so many consequences or hosts, and counts the rest.
const NAMED: usize = 4;
/// An incident names a replica if this share of its breaches do.
const NEARLY_ALL: f64 = 0.8;

impl super::Findings {
    /// Up to `most` incidents, of one model or of all, the largest first; and a sentence on the rest.
    /// Everyday variation is among them only where it misses the objective, and is as large as a fault.
    pub fn main_incidents(
        &self,
        model: Option<&str>,
        most: usize,
    ) -> (Vec<&Incident>, Option<String>) {
        let mut all: Vec<&Incident> = self
            .incidents
            .iter()
            .filter(|incident| model.is_none_or(|model| incident.involves(model)))
            .collect();
        all.sort_by_key(|incident| incident.number);
        let largest = all.iter().map(|incident| incident.size()).max().unwrap_or(0);
        let is_noise = self.is_noise();
        let (mut main, mut rest): (Vec<_>, Vec<_>) = all
            .into_iter()
            .partition(|incident| !is_noise(incident) && !incident.is_minor_beside(largest));
        rest.extend(main.split_off(main.len().min(most)));
        let breaches = |everyday| {
            let own = rest.iter().filter(|incident| incident.everyday == everyday);
            own.fold((0, 0), |(breaches, failures), incident| {
                (breaches + incident.breaches, failures + incident.failures)
            })
        };
        let parts = [
            (breaches(false), "in smaller incidents"),
            (breaches(true), "from everyday variation"),
        ];
        let parts: Vec<String> = parts
            .iter()
            .filter(|(sizes, _)| *sizes != (0, 0))
            .map(|((breaches, failures), kind)| {
                format!("{} {kind}", size_in_words(*breaches, *failures, *failures))
            })
            .collect();
        (main, (!parts.is_empty()).then(|| format!("Not shown: {}.", list(&parts))))
    }
}

fn some_of(mut names: Vec<String>) -> String {
    let more = names.split_off(names.len().min(NAMED)).len();
    names.extend((more > 0).then(|| format!("{} more", count(more))));
    list(&names)
}

/// The different names, the commonest first.
fn commonest<'a>(names: impl Iterator<Item = &'a String>) -> Vec<String> {
    let mut counts = Vec::from_iter(super::summing::count_by(names));
    counts.sort_by_key(|(_, count)| Reverse(*count));
    counts.into_iter().map(|(name, _)| name.clone()).collect()
}

fn worst_trace_ids(breaches: &[&Breach]) -> Vec<TraceId> {
    let mut ranked = breaches.to_vec();
    ranked.sort_by(|a, b| a.duration_ms.total_cmp(&b.duration_ms));
    let failure = ranked.iter().rev().position(|breach| breach.failed);
    let chosen = ranked.iter().rev().enumerate().filter(|(at, _)| *at < 2 || failure == Some(*at));
    chosen.map(|(_, breach)| breach.trace_id).collect()
}

/// `failed` counts the failures, and the breaches that ended in an error.
pub fn size_in_words(breaches: usize, failures: usize, failed: usize) -> String {
    let parts = [(breaches, "breach"), (failures, "failure")].into_iter().filter(|(n, _)| *n > 0);
    let in_all = (failed > failures).then(|| format!(" ({} failed in all)", count(failed)));
    list(&Vec::from_iter(parts.map(|(n, noun)| counted(n, noun)))) + &in_all.unwrap_or_default()
}

impl Incident {
    /// Its breaches and failures together.
    pub fn size(&self) -> usize {
        self.breaches + self.failures
    }

    /// The time from its first breach's start to its last one's end.
    pub fn during(&self) -> Window {
        Window { since: self.start.0, until: self.end.0.max(self.start.0 + 1) }
    }

    /// When its cause began, if that was well before its first breach.
    pub fn lasting_since(&self) -> Option<Time> {
        self.cause_since.filter(|since| self.start.0 - since.0 > GAP_NS)
    }

    fn is_minor_beside(&self, largest: usize) -> bool {
        self.everyday && 2 * self.size() < largest
    }

    /// `31 breaches and 4 failures at ocr-0; without it, 30 would have been in time`.
    pub fn size_in_words(&self) -> String {
        let at = self.replica_in_words().map(|name| format!(" at {name}")).unwrap_or_default();
        let saved = (self.breaches > 0)
            .then(|| format!("; without it, {} would have been in time", count(self.saved)));
        let size = size_in_words(self.breaches, self.failures, self.failed);
        format!("{size}{at}{}", saved.unwrap_or_default())
    }

    /// Its replica as people call it, if it has one.
    pub fn replica_in_words(&self) -> Option<String> {
        self.replica.as_ref().map(|name| replica_in_words(&self.service, name))
    }

    /// Whether a model is its culprit, or that of one of its consequences.
    pub fn involves(&self, model: &str) -> bool {
        self.consequences
            .iter()
            .map(|other| &other.model)
            .chain([&self.model])
            .any(|own| own.as_deref() == Some(model))
    }

    /// Its consequences as a sentence, if it has any.
    pub fn consequences_in_words(&self) -> Option<String> {
        let each = self.consequences.iter().map(|part| {
            format!(
                "{} ({})",
                part.summary,
                size_in_words(part.breaches, part.failures, part.failures)
            )
        });
        (!self.consequences.is_empty()).then(|| some_of(each.collect()) + ".")
    }

    /// What set its verifications apart as a sentence, if anything did.
    pub fn differences_in_words(&self) -> Option<String> {
        (!self.differences.is_empty()).then(|| {
            Vec::from_iter(self.differences.iter().map(Distinction::sentence)).join("; ") + "."
        })
    }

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

/// What describing an event takes.
pub struct Describer<'a> {
    pub inventory: &'a GpuInventory,
    pub gpu_faults: Vec<&'a GpuFault>,
    pub comparer: Comparer<'a>,
    pub budget_ms: f64,
    /// The time that the history has, and the query's window.
    pub seen: Window,
    pub window: Window,
}

impl Describer<'_> {
    pub fn incidents(&self, breaches: &[Arc<Breach>], failures: &[Arc<Breach>]) -> Vec<Incident> {
        let mut all = Vec::from_iter(breaches.iter().chain(failures).map(Arc::as_ref));
        all.sort_by_key(|breach| breach.start);
        let mut incidents =
            Vec::from_iter(events(&all).iter().filter_map(|event| self.incident(event)));
        let largest = incidents.iter().map(Incident::size).max().unwrap_or(0);
        let mut ranked = Vec::from_iter(&mut incidents);
        ranked.sort_by_key(|own| (own.is_minor_beside(largest), Reverse(own.size()), own.start));
        (1..).zip(ranked).for_each(|(number, incident)| incident.number = number);
        incidents.sort_by_key(|incident| incident.start);
        incidents
    }

    fn sizes(&self, breaches: &[&Breach]) -> (usize, usize) {
        let slow = breaches.iter().filter(|breach| breach.duration_ms > self.budget_ms).count();
        (slow, breaches.len() - slow)
    }

    /// The GPU that all of some breaches name, and the replica that nearly all do.
    fn place(typical: &Breach, breaches: &[&Breach]) -> (Option<String>, Option<String>) {
        // The calls that a slow replica turned away wait at its siblings, so a few breaches may name those.
        let naming = breaches.iter().filter(|breach| breach.replica == typical.replica).count();
        (
            typical.gpu.clone().filter(|_| breaches.iter().all(|breach| breach.gpu == typical.gpu)),
            typical.replica.clone().filter(|_| naming as f64 >= NEARLY_ALL * breaches.len() as f64),
        )
    }

    /// When the fault behind some breaches began. Where their evidence does not say, the first of them does,
    /// unless the window or the history shows too little of the time before it.
    fn cause_since(&self, breaches: &[&Breach]) -> Option<i64> {
        let lasting = breaches.iter().find(|breach| breach.change_id.is_some());
        if let Some(breach) = lasting {
            return breach.fault_start.map(|start| start.0);
        }
        let first_ns =
            breaches.iter().filter(|breach| !breach.everyday).map(|breach| breach.start.0).min()?;
        let stated = breaches.iter().filter_map(|breach| breach.fault_start).min();
        let since = stated
            .map(|start| start.0.min(first_ns))
            .or((first_ns.saturating_sub(self.window.since) > GAP_NS).then_some(first_ns))?;
        (since - self.seen.since > MINUTE).then_some(since)
    }

    fn consequence(&self, run: &Run) -> Consequence {
        let (typical, (gpu, replica), (breaches, failures)) =
            (run.typical, Self::place(run.typical, &run.breaches), self.sizes(&run.breaches));
        Consequence {
            summary: summary(
                typical,
                gpu.as_ref().map(|gpu| self.inventory.label(gpu)).as_deref(),
                replica.as_deref(),
                breaches == 0,
            ),
            stage: typical.stage.clone(),
            model: typical.model.clone(),
            replica,
            gpu,
            cause: typical.cause,
            reason: typical.reason,
            breaches,
            failures,
        }
    }

    fn incident(&self, event: &Event) -> Option<Incident> {
        let (head, during) = (&event.runs[0], event.during());
        let (typical, mut all) = (
            head.typical,
            Vec::from_iter(event.runs.iter().flat_map(|run| &run.breaches).copied()),
        );
        all.sort_by_key(|breach| breach.start);
        let struck = Vec::from_iter(
            event
                .runs
                .iter()
                .filter(|run| {
                    run.typical.reason == typical.reason && run.typical.cause == typical.cause
                })
                .flat_map(|run| &run.breaches)
                .copied(),
        );
        let ((gpu, replica), (breaches, failures)) =
            (Self::place(typical, &struck), self.sizes(&all));
        let (gpu_label, worst) = (
            gpu.as_ref().map(|gpu| self.inventory.label(gpu)),
            all.iter().max_by(|a, b| a.duration_ms.total_cmp(&b.duration_ms))?,
        );

        // Runs that read the same are one consequence, and everyday variation is none.
        let mut consequences = BTreeMap::<String, Consequence>::new();
        for part in event.runs[1..]
            .iter()
            .filter(|run| !run.typical.everyday)
            .map(|run| self.consequence(run))
        {
            let own = consequences.entry(part.summary.clone()).or_insert(Consequence {
                breaches: 0,
                failures: 0,
                ..part.clone()
            });
            (own.breaches, own.failures) =
                (own.breaches + part.breaches, own.failures + part.failures);
        }
        let mut consequences = Vec::from_iter(consequences.into_values());
        consequences.sort_by_key(|part| Reverse(part.breaches + part.failures));
        let gpus = self.gpus(typical, &struck, during);
        let (summary, next_step) = self.of_many_gpus(typical, &gpus).unwrap_or_else(|| {
            (
                summary(typical, gpu_label.as_deref(), replica.as_deref(), breaches == 0),
                typical.next_step.clone(),
            )
        });
        Some(Incident {
            number: 0,
            status: Default::default(),
            earlier_starts: vec![],
            cause_since: self.cause_since(&struck).map(Time),
            cause_until: struck.iter().filter_map(|breach| breach.fault_end).max(),
            change_id: head.change_id().map(String::from),
            site: typical.site.clone(),
            failed: all.iter().filter(|breach| breach.failed).count(),
            replicas: commonest(struck.iter().filter_map(|breach| breach.replica.as_ref())),
            gpus,
            worst_trace_ids: worst_trace_ids(&all),
            summary,
            start: Time(during.since),
            end: Time(during.until),
            stage: typical.stage.clone(),
            model: typical.model.clone(),
            service: typical.service.clone(),
            replica,
            gpu,
            gpu_label,
            cause: typical.cause,

            reason: typical.reason,
            confidence: typical.confidence,
            everyday: typical.everyday,
            breaches,
            saved: all
                .iter()
                .filter(|breach| {
                    breach.duration_ms > self.budget_ms && breach.cured_ms <= self.budget_ms
                })
                .count(),
            evidence: typical.evidence.clone(),
            next_step,
            worst_trace_id: worst.trace_id,
            worst_ms: worst.duration_ms,
            rule: typical.rule.clone(),
            measurements: typical.measurements.clone(),
            failures,
            consequences,
            differences: if typical.everyday { vec![] } else { self.comparer.distinctions(&all) },
        })
    }

    /// The GPUs that some breaches name, and then those that a fault of cooling or power struck at the same time.
    fn gpus(&self, typical: &Breach, struck: &[&Breach], during: Window) -> Vec<String> {
        let mut gpus = commonest(struck.iter().filter_map(|breach| breach.gpu.as_ref()));
        let is_shared = matches!(typical.reason, Some(Reason::Heat | Reason::PowerBrake))
            && typical.change_id.is_none();
        let began_ns = struck
            .iter()
            .filter_map(|breach| breach.fault_start)
            .min()
            .map_or(during.since, |start| start.0);
        for fault in
            self.gpu_faults.iter().filter(|fault| is_shared && Some(fault.reason) == typical.reason)
        {
            if (fault.during.since - began_ns).abs() <= TOGETHER_NS
                && !gpus.iter().any(|gpu| **gpu == *fault.gpu)
            {
                gpus.push(fault.gpu.to_string());
            }
        }
        gpus
    }

    /// The summary and the next step of a fault that struck several GPUs at once, and so lies in what they share.
    fn of_many_gpus(&self, typical: &Breach, gpus: &[String]) -> Option<(String, String)> {
        let reason = typical.reason.filter(|_| typical.cause.is_gpu_fault() && gpus.len() > 1)?;
        let host = |gpu: &String| {
            self.inventory
                .gpus
                .get(gpu.as_str())
                .and_then(|device| device.identity.id.host.clone())
                .unwrap_or(gpu.to_string())
        };
        let hosts = some_of(Vec::from_iter(BTreeSet::from_iter(gpus.iter().map(host))));
        let next_step = match reason {
            Reason::Heat => format!(
                "Check the cooling that the GPUs of {hosts} share: the fans, the rack's airflow and the room."
            ),
            Reason::PowerBrake => format!(
                "Check the power that the GPUs of {hosts} share: the supplies, the PDU and the feed."
            ),
            _ => format!(
                "{} Do the same for the other GPUs of {hosts}, and look for what changed on all of them.",
                typical.next_step
            ),
        };
        Some((format!("each of {} GPUs {}", gpus.len(), reason.title()), next_step))
    }
}

fn summary(
    breach: &Breach,
    gpu: Option<&str>,
    replica: Option<&str>,
    has_only_failures: bool,
) -> String {
    let replica = replica.map(|name| replica_in_words(&breach.service, name));
    let on = gpu.or(replica.as_deref()).map(|place| format!(" on {place}")).unwrap_or_default();
    let in_service = if breach.operation == breach.stage { &breach.stage } else { &breach.service };
    let who = breach.model.as_ref().unwrap_or(in_service);
    let is_plain = matches!(breach.cause, Cause::Unknown | Cause::NotGpu);
    match breach.reason {
        _ if has_only_failures && breach.rule == "failure" && is_plain => {
            format!("{who} failed{on}")
        }
        _ if breach.rule == "failure" && is_plain => format!("{who} had calls that failed{on}"),
        _ if breach.cured_ms >= breach.duration_ms && is_plain && !has_only_failures => {
            format!("{who} took longest, and was no slower than usual")
        }
        None if breach.rule == "chance_queue" => {
            format!("{who} had queues by chance at its usual load")
        }
        _ if breach.everyday && is_plain => format!("{who} was slow within its everyday range"),
        Some(reason) if breach.cause.is_gpu_fault() => {
            format!("{} {}", gpu.unwrap_or("its GPU"), reason.title())
        }
        Some(reason) if reason.is_of_a_replica() => format!(
            "{who} {}{}",
            reason.title(),
            replica.map(|name| format!(" at {name}")).unwrap_or_default()
        ),
        Some(reason) => format!("{who} {}", reason.title()),
        None if breach.cause == Cause::Unknown => {
            format!("{who} was slow{on} for an unknown reason")
        }
        None if breach.model.is_some() => format!("{who} was slow outside the GPU"),
        None => format!("{who} was slow"),
    }
}
