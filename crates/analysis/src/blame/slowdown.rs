//! The cause of an episode in which a replica worked slowly.

use gpublame_telemetry::text::{list, millis};
use gpublame_telemetry::time::{MINUTE, ms};

use super::gpu_causes::Slowdown;
use super::{Cause, Confidence, Finding, Scene};
use crate::gpu::JoinedBy;
use crate::work::episodes::{Episode, Symptom};

/// A replica is new if its model was being served this long before its first call.
const NEW_AFTER_NS: i64 = 2 * MINUTE;
/// Slowness that outlasts this is no warm-up.
const LONGEST_WARM_UP_NS: i64 = 3 * MINUTE;
/// An episode of fewer calls may be a run of large inputs.
const LEAST_CALLS: usize = 3;

impl Scene<'_> {
    pub(super) fn episode_finding(&self, at: usize) -> &Finding {
        self.findings[at].get_or_init(|| self.judge(&self.episodes[at]))
    }

    pub(super) fn judge(&self, episode: &Episode) -> Finding {
        let replica = (episode.symptom != Symptom::Version)
            .then(|| self.work.replicas[episode.replica].name.clone());
        Finding { replica, ..self.cause_of(episode) }
    }

    fn cause_of(&self, episode: &Episode) -> Finding {
        let replica = &self.work.replicas[episode.replica];
        let first = &self.work.served[replica.calls[episode.calls.start]];
        let (process, model) = (replica.site.process(), &replica.model);
        let slower =
            format!("took {:.1} times its usual {}", episode.ratio, millis(episode.usual_ms));
        let symptom = match episode.symptom {
            Symptom::Gpu if first.split => format!("GPU work at {process} {slower}"),
            Symptom::Host => format!("Host work at {process} {slower}"),
            _ => format!("Work at {process} {slower}"),
        };
        let gpu = replica.join.gpu().cloned();
        let mut finding = match episode.symptom {
            Symptom::Version => return self.slower_version(episode),
            Symptom::Gpu => self.ask_the_gpus(episode, &symptom),
            Symptom::Host => {
                let next_step = format!(
                    "Look at the CPU limit, the decoding and the downloads of {process}; more GPUs will not help."
                );
                let evidence = format!("{symptom}, and the GPU waited for it.");
                Finding {
                    gpu: gpu.clone(),
                    ..Finding::new(Cause::NotGpu, Confidence::High, evidence, next_step)
                }
            }
        };
        // Loading a model takes memory and leaves the GPU idle, which must not pass for other causes.
        let is_throttled =
            matches!(finding.cause, Cause::ThermalThrottle | Cause::PowerCap | Cause::VramPressure);
        if !is_throttled && self.is_cold_start(episode) {
            let evidence = format!(
                "{symptom} in its first {} of serving, and was normal after that.",
                millis(ms(episode.during.1 - episode.during.0))
            );
            let next_step = format!("Warm {model} up before a replica reports that it is ready.");
            return Finding {
                gpu,
                ..Finding::new(Cause::ColdStart, Confidence::Medium, evidence, next_step)
            };
        }
        if episode.calls.len() < LEAST_CALLS && finding.cause != Cause::Unknown && !is_throttled {
            finding.doubt("Only one or two calls show it.");
        }
        finding
    }

    fn slower_version(&self, episode: &Episode) -> Finding {
        let replica = &self.work.replicas[episode.replica];
        let at = replica.calls[episode.calls.start];
        let new = self.work.kind(&self.work.served[at]).version.clone().unwrap_or_default();
        let old =
            self.usual[at].as_ref().and_then(|usual| usual.before.clone()).unwrap_or_default().0;
        let model = &replica.model;
        let evidence = format!(
            "Version {new} of {model} takes {} a call, {:.1} times the {} of version {old} on the same kind of card.",
            millis(episode.ratio * episode.usual_ms),
            episode.ratio,
            millis(episode.usual_ms)
        );
        let next_step =
            format!("Roll {model} back to version {old}, or add replicas for version {new}.");
        // A GPU that was held back just as the version changed would look the same.
        let held = replica.join.gpu().and_then(|gpu| self.watch.held_back(gpu, episode.during));
        let mut finding = Finding::new(
            Cause::SlowerVersion,
            Confidence::high_if(episode.calls.len() >= 10),
            evidence,
            next_step,
        );
        if let Some(held) = held {
            finding.doubt(&held.evidence);
        }
        Finding { gpu: replica.join.gpu().cloned(), ..finding }
    }

    fn is_cold_start(&self, episode: &Episode) -> bool {
        let replica = &self.work.replicas[episode.replica];
        let first_call = |other: &crate::work::Replica| {
            self.work.calls_of(other).next().map_or(i64::MAX, |call| call.start_ns)
        };
        let siblings = || self.work.replicas.iter().filter(|other| other.model == replica.model);
        let came_late = siblings().any(|other| first_call(other) + NEW_AFTER_NS < episode.during.0);
        let was_elsewhere = siblings()
            .any(|other| other.site == replica.site && first_call(other) < episode.during.0);
        let recovered = replica.calls.len() >= episode.calls.end + LEAST_CALLS;
        episode.calls.start == 0
            && came_late
            && !was_elsewhere
            && recovered
            && episode.during.1 - episode.during.0 <= LONGEST_WARM_UP_NS
    }

    fn ask_the_gpus(&self, episode: &Episode, symptom: &str) -> Finding {
        let replica = &self.work.replicas[episode.replica];
        let calls = &replica.calls[episode.calls.clone()];
        let slowdown = Slowdown {
            symptom,
            ratio: episode.ratio,
            during: episode.during,
            at_most: episode.at_most,
            sampled: calls.iter().any(|&call| self.work.served[call].weight > 1.0),
            certain_gpu: replica.join.gpus.len() == 1,
        };
        let unknown = |evidence, next_step| {
            Finding::new(Cause::Unknown, Confidence::Low, evidence, next_step)
        };
        let candidates = || {
            list(&replica.join.gpus.iter().map(|gpu| self.roster.label(gpu)).collect::<Vec<_>>())
        };
        let name_it = format!("Set `gpu.uuid` on the spans of {}.", replica.site.service);
        match &replica.join.gpus[..] {
            [] if self.roster.gpus.is_empty() => unknown(
                format!(
                    "{symptom}, and there is no GPU evidence: the store has no GPU samples from that time."
                ),
                "Send GPU samples to `serve`, or import them from Prometheus.".into(),
            ),
            [] => unknown(format!("{symptom}, and nothing says which GPU it ran on."), name_it),
            [gpu] => {
                let mut finding = self.watch.judge(gpu, &slowdown);
                let is_weak = matches!(replica.join.by, JoinedBy::HostAndIndex | JoinedBy::Config);
                if is_weak && finding.cause != Cause::Unknown {
                    match self.watch.follows_the_calls(gpu) {
                        Some(true) => {}
                        None => finding.doubt("The GPU is known only by its index, which may be the process's and not the host's."),
                        Some(false) => {
                            let evidence = format!("{symptom}. Its spans name {}, but that GPU's utilisation does not follow its calls.", candidates());
                            return unknown(evidence, name_it);
                        }
                    }
                }
                finding
            }
            several => {
                let mut findings = several
                    .iter()
                    .map(|gpu| self.watch.judge(gpu, &slowdown))
                    .filter(|found| found.cause != Cause::Unknown);
                match (findings.next(), findings.next()) {
                    (Some(mut only), None) => {
                        only.doubt(&format!(
                            "It may have run on any of {}; no other shows a fault.",
                            candidates()
                        ));
                        only
                    }
                    _ => unknown(
                        format!(
                            "{symptom}, on one of {}; the evidence does not single one out.",
                            candidates()
                        ),
                        name_it,
                    ),
                }
            }
        }
    }
}
