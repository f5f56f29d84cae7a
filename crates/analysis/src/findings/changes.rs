//! The lasting changes that touch a window, with what each has cost in it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use gpublame_attribution::history::{Change, Factor, History};
use gpublame_telemetry::stats::rounded;
use gpublame_telemetry::text::{counted, list, millis};
use gpublame_telemetry::time::{Time, ms};
use gpublame_trace::Name;
use jiff::tz::TimeZone;
use serde::Serialize;

use super::Breach;
use crate::{Cause, Confidence, Reason, Session};

/// A factor that rose and stayed there, or fewer replicas.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct LastingChange {
    /// The breaches and the incident that it caused have the same.
    pub change_id: String,
    /// What is the case, as a clause: "paddleocr ran a slower version".
    pub summary: String,
    pub since: Time,
    /// None while it stands.
    pub until: Option<Time>,
    pub site: Option<String>,
    pub stage: String,
    pub model: Option<String>,
    pub service: String,
    /// These two are None where it is of several.
    pub replica: Option<String>,
    pub gpu: Option<String>,
    pub factor: &'static str,
    #[serde(skip)]
    pub kind: Factor,
    pub before: f64,
    pub after: f64,
    /// It crept in, and `since` is when it had become clear.
    pub gradual: bool,
    /// The config accepts it as the new normal.
    pub accepted: bool,
    pub cause: Cause,
    pub reason: Option<Reason>,
    pub confidence: Confidence,
    pub evidence: String,
    pub next_step: String,
    /// What else changed at that time, each as a clause.
    pub came_with: Vec<String>,
    /// The window's breaches that it caused, and those of them that would have been in time without it.
    pub breaches: usize,
    pub saved: usize,
    /// The GPU time that it took in the window, beyond what health would have. None where it takes none.
    pub gpu_seconds: Option<f64>,
}

impl LastingChange {
    /// It has not ended, and nobody has accepted it.
    pub fn stands(&self) -> bool {
        self.until.is_none() && !self.accepted
    }

    /// The share by which it made a call slower. None for a change of load or of replicas.
    pub fn slowdown(&self) -> Option<f64> {
        let is_of_time = matches!(
            self.kind,
            Factor::Work | Factor::HostWork | Factor::MeanWork | Factor::SelfTime
        );
        is_of_time.then(|| self.after / self.before - 1.0)
    }

    /// `work for a call went from 2.0 s to 2.5 s`.
    pub fn step_in_words(&self) -> String {
        let [before, after] = [self.before, self.after].map(|value| self.kind.in_words(value));
        format!(
            "{} {} from {before} to {after}",
            self.kind.title(),
            if self.gradual { "crept" } else { "went" }
        )
    }

    /// `It caused 12 breaches in this window, and took 3 h of GPU time.`
    pub fn cost_in_words(&self) -> String {
        let breaches =
            if self.breaches == 0 { "no breach".into() } else { counted(self.breaches, "breach") };
        let gpu_time = self.gpu_seconds.filter(|&seconds| seconds > 0.0);
        let gpu_time =
            gpu_time.map(|seconds| format!(", and took {} of GPU time", millis(1e3 * seconds)));
        format!("It caused {breaches} in this window{}.", gpu_time.unwrap_or_default())
    }

    /// `Since 2026-03-12 14:18, paddleocr ran a slower version: work for a call went from 2.0 s to 2.5 s.`
    pub fn sentence(&self, zone: &TimeZone) -> String {
        let time = |time: Time| time.format(zone, "%Y-%m-%d %H:%M");
        let when = match self.until {
            Some(until) => format!("From {} to {}", time(self.since), time(until)),
            None => format!("Since {}", time(self.since)),
        };
        format!("{when}, {}: {}.", self.summary, self.step_in_words())
    }

    /// What came with it as a sentence, if anything did.
    pub fn came_with_in_words(&self) -> Option<String> {
        (!self.came_with.is_empty()).then(|| format!("At that time {}.", list(&self.came_with)))
    }
}

impl Session<'_> {
    /// `sites` are those that the query's verifications came from or went to. The costliest change comes first.
    pub(super) fn lasting_changes(
        &self,
        history: &History,
        breaches: &[Arc<Breach>],
        sites: &BTreeSet<Name>,
    ) -> Vec<LastingChange> {
        let query = self.query;
        let is_asked = |change: &&Change| {
            change.is_listed()
                && change.during.intersect(query.window).length() > 0
                && query.model.as_deref().is_none_or(|model| change.model.as_deref() == Some(model))
                && (query.conditions.is_empty() || sites.contains(&change.site))
        };
        let mut by_id = BTreeMap::<&str, Vec<&Change>>::new();
        history
            .changes
            .iter()
            .filter(is_asked)
            .for_each(|change| by_id.entry(&change.id).or_default().push(change));
        let mut all = Vec::from_iter(
            by_id.values().filter_map(|parts| self.describe(history, parts, breaches)),
        );
        all.sort_by_key(|change| (std::cmp::Reverse(change.breaches), change.since));
        all
    }

    /// `parts` are one event. The part that lasted longest speaks for it.
    fn describe(
        &self,
        history: &History,
        parts: &[&Change],
        breaches: &[Arc<Breach>],
    ) -> Option<LastingChange> {
        let main =
            parts.iter().rev().max_by_key(|part| (part.during.until, part.during.length()))?;
        let finding = &main.finding;
        let caused = breaches.iter().filter(|breach| breach.change_id.as_ref() == Some(&main.id));
        let gpu_seconds =
            parts.iter().filter_map(|part| history.gpu_seconds(part, self.query.window));
        let who = main.model.as_ref().unwrap_or(&main.service);
        let at = main
            .replica()
            .map(|replica| format!(" at {}", crate::replica_in_words(&main.service, replica)))
            .unwrap_or_default();
        let summary = match (finding.reason, &finding.gpu) {
            (Some(reason), Some(gpu)) if finding.cause.is_gpu_fault() => {
                format!("{} of {who} {}", self.inventory.label(gpu), reason.title())
            }
            (Some(reason), None) if finding.cause.is_gpu_fault() => {
                format!("each GPU of {who} {}", reason.title())
            }
            (Some(Reason::ReplicaLost), _) => format!("{who} {}", Reason::ReplicaLost.title()),
            (Some(reason), _) => format!("{who} {}{at}", reason.title()),
            (None, _) => format!("{who} was slower{at} for an unknown reason"),
        };
        let text = |name: Option<&Name>| name.map(|name| name.to_string());
        Some(LastingChange {
            change_id: main.id.clone(),
            summary,
            since: Time(main.began_ns.unwrap_or(main.during.since)),
            until: (main.during.until < i64::MAX).then_some(Time(main.during.until)),
            site: text(Some(&main.site).filter(|site| !site.is_empty())),
            stage: main.stage.to_string(),
            model: text(main.model.as_ref()),
            service: main.service.to_string(),
            replica: text(main.replica()),
            gpu: text(finding.gpu.as_ref()),
            factor: main.factor.name(),
            kind: main.factor,
            before: rounded(main.before),
            after: rounded(main.after),
            gradual: main.is_gradual,
            accepted: main.is_accepted,
            cause: finding.cause,
            reason: finding.reason,
            confidence: finding.confidence,
            evidence: finding.evidence.clone(),
            next_step: finding.next_step.clone(),
            came_with: main.with.clone(),
            breaches: caused.clone().count(),
            saved: caused.filter(|breach| breach.cured_ms <= ms(self.query.budget_ns)).count(),
            gpu_seconds: gpu_seconds.reduce(|a, b| a + b),
        })
    }
}
