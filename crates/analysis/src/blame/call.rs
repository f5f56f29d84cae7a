//! Divides a slow call's excess among its suspects.
//!
//! A wait inherits the cause of what built the queue, also after the fault has ended. The queue is
//! worked out again without the time that slow episodes cost, and only what is left is load.

use gpublame_telemetry::text::millis;
use gpublame_telemetry::time::{MINUTE, ms};

use super::excess::Excess;
use super::{Cause, Charge, Confidence, Finding, Scene};
use crate::work::Served;
use crate::work::baseline::Usual;
use crate::work::episodes::Symptom;

/// The most calls that a queue is followed back through.
const MAX_QUEUE: usize = 20_000;
/// Calls further apart than this were not in one queue, whatever sampling left out between them.
const LONGEST_LULL_NS: i64 = 3 * MINUTE;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Suspect {
    /// By its place in the scene.
    Episode(usize),
    /// Other traced calls: in the queue, in the batch, or on the GPU.
    Load,
    /// This call alone, with those around it normal.
    Itself,
    Failure,
}

impl Scene<'_> {
    pub(super) fn charge_call(&self, at: usize, excess: &Excess) -> Vec<Charge> {
        let call = &self.work.served[at];
        let replica = &self.work.replicas[call.replica];
        let first_alike = replica
            .calls
            .partition_point(|&other| self.work.served[other].start_ns < call.start_ns);
        let place = first_alike
            + replica.calls[first_alike..].iter().position(|&other| other == at).unwrap_or(0);

        let (mut waits, mut works, mut queue_began_ns) = (Vec::new(), Vec::new(), call.arrival_ns);
        if let Some(usual) = &self.usual[at] {
            (waits, queue_began_ns) = self.divide_wait(call, place, usual);
            works = self.divide_work(call, place, usual);
        }
        // The wait comes first, so a caller that gave up may never have seen the work. A gap in
        // front of the call is nothing but wait.
        let mut left = excess.ms;
        let mut parts = Vec::new();
        for list in [waits, if excess.whole { works } else { vec![] }] {
            let sum: f64 = list.iter().map(|part| part.1).sum();
            let scale = (left / sum).min(1.0);
            parts.extend(
                list.into_iter()
                    .map(|(suspect, ms)| (suspect, ms * scale))
                    .filter(|part| part.1 > 0.0),
            );
            left -= sum.min(left);
        }
        if excess.wasted {
            parts.push((Suspect::Failure, left));
        }

        let charge = |(suspect, ms)| {
            let is_load =
                matches!(suspect, Suspect::Episode(episode) if self.is_from_load(episode));
            let suspect = if is_load { Suspect::Load } else { suspect };
            let mut finding = match suspect {
                Suspect::Episode(episode) => self.episode_finding(episode).clone(),
                Suspect::Load => self.load_finding(at, queue_began_ns),
                Suspect::Itself => {
                    Finding { replica: Some(replica.name.clone()), ..self.lone_finding(at) }
                }
                Suspect::Failure => {
                    Finding { replica: Some(replica.name.clone()), ..self.failure_finding(at) }
                }
            };
            if matches!(suspect, Suspect::Episode(_)) && call.wait_ms > call.work_ms() / 2.0 {
                finding.evidence.push_str(&format!(
                    " This call waited {} in the queue that built up.",
                    millis(call.wait_ms)
                ));
            }
            if excess.wasted && suspect != Suspect::Failure {
                finding.evidence.push_str(" It was given up and tried again.");
            }
            Charge {
                node: excess.node,
                ms,
                stage: None,
                model: Some(replica.model.clone()),
                operation: None,
                finding,
            }
        };
        parts.into_iter().map(charge).collect()
    }

    fn divide_work(&self, call: &Served, place: usize, usual: &Usual) -> Vec<(Suspect, f64)> {
        let episode = |symptom| {
            let holds = |at: &usize| {
                self.episodes[*at].symptom == symptom && self.episodes[*at].calls.contains(&place)
            };
            self.episodes_of(call.replica).find(holds).map(Suspect::Episode)
        };
        let gpu = (call.gpu_ms - usual.gpu).max(0.0);
        let own = (call.alone_ms - usual.alone.ms).clamp(0.0, gpu);
        let mut parts = match episode(Symptom::Gpu) {
            Some(episode) => vec![(episode, gpu)],
            None => vec![
                (Suspect::Itself, own),
                (episode(Symptom::Version).unwrap_or(Suspect::Load), gpu - own),
            ],
        };
        parts.push((
            episode(Symptom::Host).unwrap_or(Suspect::Itself),
            (call.host_ms - usual.host.ms).max(0.0),
        ));
        parts.extend(
            episode(Symptom::Version)
                .map(|episode| (episode, usual.wait + usual.work() - usual.total())),
        );
        parts
    }

    /// Also gives the time at which the queue began.
    fn divide_wait(
        &self,
        call: &Served,
        place: usize,
        usual: &Usual,
    ) -> (Vec<(Suspect, f64)>, i64) {
        let replica = &self.work.replicas[call.replica];
        let no_wait = (1.5 * usual.wait).clamp(0.05 * usual.work(), 0.5 * usual.work());
        let lost = |episode: usize, since: i64| {
            let episode = &self.episodes[episode];
            episode.loss
                * ms((episode.at_most.1.min(call.start_ns) - episode.at_most.0.max(since)).max(0))
        };
        // A queue in front of a process grows when any of its models is slow.
        let holds_it_up = |&other: &usize| {
            other == call.replica
                || (call.unseen_ms > 0.0 && self.work.replicas[other].is_same_process(replica))
        };
        let episodes = (0..self.work.replicas.len())
            .filter(holds_it_up)
            .flat_map(|other| self.episodes_of(other));
        let episodes = Vec::from_iter(episodes.filter(|&episode| lost(episode, 0) > 0.0));

        // Lindley's recursion, in terms of the waits that were seen: between an earlier call and this
        // one the wait grew by some amount, and in health it would have grown by that less the time lost.
        let (mut healthy_wait, mut head) = (0.0f64, call);
        for earlier in replica.calls[..place]
            .iter()
            .rev()
            .take(MAX_QUEUE)
            .map(|&earlier| &self.work.served[earlier])
        {
            if head.wait_ms <= no_wait || head.arrival_ns - earlier.end_ns > LONGEST_LULL_NS {
                break;
            }
            head = earlier;
            let lost_since: f64 =
                episodes.iter().map(|&episode| lost(episode, earlier.start_ns)).sum();
            healthy_wait = healthy_wait.max(call.wait_ms - earlier.wait_ms - lost_since);
        }
        let losses: Vec<(usize, f64)> =
            episodes.iter().map(|&episode| (episode, lost(episode, head.arrival_ns))).collect();
        let all_lost: f64 = losses.iter().map(|loss| loss.1).sum();
        let excess = (call.wait_ms - usual.wait).max(0.0);
        let inherited = (call.wait_ms - healthy_wait).min(all_lost).min(excess);

        let shares = losses
            .into_iter()
            .filter(|loss| loss.1 > 0.0)
            .map(|(episode, ms)| (Suspect::Episode(episode), inherited * ms / all_lost));
        (shares.chain([(Suspect::Load, excess - inherited)]).collect(), head.arrival_ns)
    }

    pub(super) fn episodes_of(&self, replica: usize) -> std::ops::Range<usize> {
        let first = |replica| self.episodes.partition_point(|episode| episode.replica < replica);
        first(replica)..first(replica + 1)
    }

    fn lone_finding(&self, at: usize) -> Finding {
        let (call, usual) =
            (&self.work.served[at], self.usual[at].as_ref().map_or(0.0, Usual::work));
        let evidence = format!(
            "This call worked for {} against the usual {}, and the calls around it were not slow together.",
            millis(call.work_ms()),
            millis(usual)
        );
        let next_step = "Its input may have been large. Keep an attribute that tells inputs apart, and compare with --by.";
        Finding {
            gpu: self.gpu_of(at),
            everyday: true,
            ..Finding::new(Cause::Unknown, Confidence::Low, evidence, next_step.into())
        }
    }

    fn failure_finding(&self, at: usize) -> Finding {
        let call = &self.work.served[at];
        let process = self.work.replicas[call.replica].site.process();
        let evidence = format!(
            "A call to {process} failed after {} and was tried again.",
            millis(ms(call.end_ns - call.arrival_ns))
        );
        let gpu = self.gpu_of(at);
        match gpu.as_ref().and_then(|gpu| self.watch.ran_out_of_memory(gpu, call.end_ns)) {
            Some(full) => Finding {
                evidence: format!("{evidence} {}", full.evidence),
                confidence: Confidence::Medium,
                ..full
            },
            None => Finding {
                gpu,
                ..Finding::new(
                    Cause::Unknown,
                    Confidence::Low,
                    evidence,
                    format!("Read the log of {process} for why it failed."),
                )
            },
        }
    }
}
