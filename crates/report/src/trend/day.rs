//! What the trend keeps of a day.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_analysis::findings::{Findings, Leeway, Report};
use gpublame_analysis::plan::times;
use gpublame_telemetry::stats::fraction;
use gpublame_telemetry::time::{SECOND, Time, hour_of};
use jiff::civil::Date;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use super::news::{self, News};
use crate::Document;
use crate::views::or_dash;

/// The version of [`Day`] as JSON.
pub const FORMAT: u32 = 1;
/// A day keeps so many causes of its spending by name.
const CAUSES_KEPT: usize = 10;
pub(super) const EVERYDAY: &str = "everyday variation";
pub(super) const OTHER_INCIDENTS: &str = "other incidents";

/// A day's summary. The fields with a default are missing from the days of earlier releases.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Day {
    pub format: u32,
    pub date: Date,
    pub verdict: String,
    pub budget_ms: f64,
    #[serde(default)]
    pub objective: Option<f64>,
    pub verifications: usize,
    #[serde(default)]
    pub estimated_verifications: Option<f64>,
    pub breaches: usize,
    pub breach_rate: Option<f64>,
    #[serde(default)]
    pub failed: Option<usize>,
    #[serde(default)]
    pub failure_rate: Option<f64>,
    /// The share that was late or failed.
    #[serde(default)]
    pub missed_rate: Option<f64>,
    /// Those verifications by what caused them, the largest first.
    #[serde(default)]
    pub spent_by: Vec<(String, usize)>,
    /// Those of them that no fault caused, and that a plan therefore answers for.
    #[serde(default)]
    pub missed_without_fault: Option<usize>,
    #[serde(default)]
    pub is_simulated: bool,
    #[serde(default)]
    pub leeway: Leeway,
    /// The gravest doubt about the counts.
    #[serde(default)]
    pub doubt: Option<String>,
    #[serde(default)]
    pub hours_with_data: Option<usize>,
    #[serde(default)]
    pub news: Vec<News>,
    /// The lasting changes that touch the day.
    #[serde(default)]
    pub changes: Vec<DayChange>,
    pub p95_ms: Option<f64>,
    /// The model that caused most breaches.
    pub worst_model: Option<String>,
    pub peak_verifications_a_second: Option<f64>,
    /// The multiple of that peak which the cluster holds, if the back-test held.
    pub headroom: Option<f64>,
    /// No number of GPUs would hold the objective, so there is no headroom to speak of.
    #[serde(default)]
    pub not_a_capacity_problem: bool,
    #[serde(default)]
    pub fleet_is_guessed: bool,
    pub first_to_give_out: Option<String>,
    /// The first hour with data, and the fingerprint of the day's files, by which late data is noticed.
    pub first_hour: Option<i64>,
    pub inputs: String,
}

/// A lasting change, as it stood at the end of a day.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DayChange {
    pub summary: String,
    pub step: String,
    pub since: Date,
    pub stands: bool,
}

fn spent_by(findings: &Findings) -> Vec<(String, usize)> {
    let is_noise = findings.is_noise();
    let mut sizes = BTreeMap::<String, usize>::new();
    for incident in &findings.incidents {
        let is_everyday = incident.everyday || is_noise(incident);
        let cause = if is_everyday { EVERYDAY.into() } else { incident.title() };
        *sizes.entry(cause).or_default() += incident.size();
    }
    let mut sizes = Vec::from_iter(sizes);
    sizes.sort_by_key(|(_, size)| std::cmp::Reverse(*size));
    let rest: usize =
        sizes.split_off(sizes.len().min(CAUSES_KEPT)).iter().map(|(_, size)| size).sum();
    sizes.extend((rest > 0).then(|| (OTHER_INCIDENTS.into(), rest)));
    sizes
}

fn hours_with_data(Report { charts, .. }: &Report) -> usize {
    let busy = charts.verifications.iter().enumerate().filter(|(_, count)| count.is_some());
    let hours = busy.map(|(at, _)| hour_of(charts.start.0 + at as i64 * charts.step_s * SECOND));
    BTreeSet::from_iter(hours).len()
}

impl Day {
    /// Sums a day's report up.
    pub fn of(
        date: Date,
        document: &Document,
        zone: &TimeZone,
        first_hour: Option<i64>,
        inputs: String,
    ) -> Day {
        let findings = &document.report.findings;
        let counts = &findings.counts;
        let plan = document.capacity.as_ref();
        let headroom =
            plan.filter(|plan| plan.back_test.holds).and_then(|plan| plan.headroom.as_ref());
        let date_of = |time: Time| zone.to_datetime(time.timestamp()).date();
        let changes =
            findings.changes.iter().filter(|change| !change.accepted).map(|change| DayChange {
                summary: change.summary.clone(),
                step: change.step_in_words(),
                since: date_of(change.since),
                stands: change.until.is_none_or(|until| date_of(until) > date),
            });
        Day {
            format: FORMAT,
            date,
            verdict: findings.verdict.clone(),
            budget_ms: findings.budget_ms,
            objective: Some(findings.objective.target),
            verifications: counts.verifications,
            estimated_verifications: Some(counts.estimated_verifications),
            breaches: counts.breaches,
            breach_rate: counts.breach_rate,
            failed: Some(counts.failed),
            failure_rate: counts.failure_rate,
            missed_rate: findings.objective.missed_rate,
            spent_by: spent_by(findings),
            missed_without_fault: Some(
                findings
                    .incidents
                    .iter()
                    .filter(|own| {
                        own.everyday || own.reason == Some(gpublame_analysis::Reason::Undersized)
                    })
                    .map(|own| own.size())
                    .sum(),
            ),
            is_simulated: false,
            leeway: findings.leeway,
            doubt: findings.doubts.first().map(|doubt| doubt.text.clone()),
            hours_with_data: Some(hours_with_data(&document.report)),
            news: news::of(&document.report, zone),
            changes: changes.collect(),
            p95_ms: counts.latency.p95_ms,
            worst_model: findings
                .models
                .first()
                .filter(|model| model.breaches > 0)
                .map(|model| model.model.clone()),
            peak_verifications_a_second: plan.map(|plan| plan.peak_verifications_a_second),
            headroom: headroom.and_then(|headroom| headroom.load),
            not_a_capacity_problem: headroom.is_some_and(|headroom| headroom.load.is_none()),
            fleet_is_guessed: plan.is_some_and(|plan| plan.fleet.is_guessed),
            first_to_give_out: headroom.and_then(|headroom| headroom.first_to_give_out.clone()),
            first_hour,
            inputs,
        }
    }

    pub(super) fn peak(&self) -> Option<f64> {
        self.peak_verifications_a_second.filter(|&peak| peak > 0.0)
    }

    /// The verifications that the stored ones stand for.
    pub(super) fn traffic(&self) -> f64 {
        self.estimated_verifications.unwrap_or(self.verifications as f64)
    }

    /// The share that was late or failed. Of an earlier release's day, only the larger of the two is known.
    pub(super) fn missed_share(&self) -> f64 {
        let larger = self.breach_rate.unwrap_or(0.0).max(self.failure_rate.unwrap_or(0.0));
        self.missed_rate.unwrap_or(larger)
    }

    /// The stored verifications that were late or failed.
    pub(super) fn missed(&self) -> usize {
        self.spent_by.iter().map(|(_, size)| size).sum::<usize>().max(self.breaches)
    }

    /// How many verifications each cause cost, weighted by sampling.
    pub(super) fn spending(&self) -> Vec<(&str, f64)> {
        let spent = self.traffic() * self.missed_share();
        if self.spent_by.is_empty() {
            return Vec::from_iter((spent > 0.0).then_some((OTHER_INCIDENTS, spent)));
        }
        let share = |size: usize| fraction(size, self.missed());
        self.spent_by.iter().map(|(cause, size)| (&**cause, spent * share(*size))).collect()
    }

    /// Whether the objective held. None if that is not known, or a doubt could change it.
    pub(super) fn held(&self) -> Option<bool> {
        let allowed = 1.0 - self.objective.filter(|_| self.verifications > 0)? + 1e-12;
        let (least, most) = self.leeway.around(self.missed_share());
        (most <= allowed || least > allowed).then_some(most <= allowed)
    }

    /// Earlier releases stored such a day with a headroom of 0.
    pub(super) fn is_beyond_gpus(&self) -> bool {
        self.not_a_capacity_problem || self.headroom == Some(0.0)
    }

    pub(super) fn capacity(&self) -> Option<f64> {
        Some(self.headroom.filter(|_| !self.is_beyond_gpus())? * self.peak_verifications_a_second?)
    }

    pub(super) fn headroom_in_words(&self) -> String {
        let guess = if self.fleet_is_guessed { ", a guess" } else { "" };
        match self.is_beyond_gpus() {
            true => "not a capacity problem".into(),
            false => or_dash(self.headroom.map(|headroom| times(headroom) + guess)),
        }
    }
}
