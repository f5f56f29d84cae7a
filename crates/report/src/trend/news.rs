//! What a day brought that is new, that goes on, that came again, and that has ended.

use gpublame_analysis::Confidence;
use gpublame_analysis::findings::{
    Findings, Incident, LastingChange, Report, Status, size_in_words,
};
use gpublame_telemetry::time::{Time, stretch};
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use crate::incidents::has_page;

/// A day keeps so many items, the largest.
const KEPT: usize = 30;

/// They are in the order in which they are told.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    New,
    Ongoing,
    Recurring,
    Ended,
}

/// One trouble of a day, however often it came in that day.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct News {
    pub status: Kind,
    pub text: String,
    pub next_step: Option<String>,
    /// The day's verifications that it made late or fail.
    pub size: usize,
    /// The number of its page.
    pub incident: Option<usize>,
}

fn cost(incidents: &[&Incident]) -> String {
    let sum = |count: fn(&Incident) -> usize| incidents.iter().copied().map(count).sum();
    match size(incidents) {
        0 => "No breach".into(),
        _ => size_in_words(sum(|it| it.breaches), sum(|it| it.failures), sum(|it| it.failed)),
    }
}

fn size(incidents: &[&Incident]) -> usize {
    incidents.iter().map(|incident| incident.size()).sum()
}

struct Teller<'a> {
    report: &'a Report,
    findings: &'a Findings,
    zone: &'a TimeZone,
    /// The day.
    since: Time,
    until: Time,
}

impl Teller<'_> {
    fn clock(&self, time: Time) -> String {
        time.format(self.zone, if time < self.since { "%Y-%m-%d %H:%M" } else { "%H:%M" })
    }

    /// What is the case. A cause that is only a lead is not stated as a fact.
    fn what(&self, summary: &str, site: &Option<String>, is_a_lead: bool) -> String {
        let site = site.as_ref().map(|site| format!(" ({site})"));
        let hedge = if is_a_lead { "perhaps " } else { "" };
        format!("{hedge}{summary}{}", site.unwrap_or_default())
    }

    fn title(&self, incident: &Incident) -> String {
        let is_a_lead = incident.confidence == Confidence::Low && incident.reason.is_some();
        self.what(&incident.title(), &incident.site, is_a_lead)
    }

    fn news(&self, status: Kind, text: String, next_step: &str, incidents: &[&Incident]) -> News {
        let numbers = incidents.iter().map(|incident| incident.number);
        News {
            status,
            text: format!("{text}. {}.", cost(incidents)),
            next_step: (status != Kind::Ended).then(|| next_step.into()),
            size: size(incidents),
            incident: numbers.filter(|&number| has_page(self.report, number)).min(),
        }
    }

    fn of_change(&self, change: &LastingChange, incidents: &[&Incident]) -> News {
        let is_a_lead = change.confidence == Confidence::Low && change.reason.is_some();
        let what = self.what(&change.summary, &change.site, is_a_lead);
        let since = self.clock(change.since);
        let step = change.step_in_words();
        let (status, text) = match change.until.filter(|until| *until < self.until) {
            Some(until) if change.since < self.since => {
                (Kind::Ended, format!("Ended at {}: {what}, since {since}", self.clock(until)))
            }
            Some(until) => {
                (Kind::New, format!("New: {what}, {since} to {}: {step}", self.clock(until)))
            }
            None if change.since < self.since => {
                (Kind::Ongoing, format!("Still, since {since}: {what}: {step}"))
            }
            None => (Kind::New, format!("New, since {since}: {what}: {step}")),
        };
        self.news(status, text, &change.next_step, incidents)
    }

    /// `alike` are by start.
    fn of_incidents(&self, alike: &[&Incident]) -> News {
        let first = alike[0];
        let largest = alike.iter().min_by_key(|incident| incident.number).unwrap_or(&first);
        let when = stretch(
            first.start,
            alike[alike.len() - 1].end,
            self.zone,
            Some((self.since, self.until)),
        );
        let times = (alike.len() > 1).then(|| format!("{} times from ", alike.len()));
        let what = format!("{}, {}{when}", self.title(largest), times.unwrap_or_default());
        let (status, text) = match first.status {
            Status::New => (Kind::New, format!("New: {what}")),
            Status::Ongoing => {
                let since = first.cause_since.map(|since| format!(", since {}", self.clock(since)));
                (Kind::Ongoing, format!("Still{}: {what}", since.unwrap_or_default()))
            }
            Status::Recurring => {
                let how = largest.recurrence_in_words(self.zone).map(|how| format!("; {how}"));
                (Kind::Recurring, format!("Again: {what}{}", how.unwrap_or_default()))
            }
        };
        self.news(status, text, &largest.next_step, alike)
    }

    /// The troubles of the day before that did not come back. The end of a lasting change was told on its own day.
    fn ended(&self) -> impl Iterator<Item = News> {
        let ended =
            self.findings.ended.iter().filter(|own| !own.everyday && own.lasting_since().is_none());
        by_likeness(ended).into_iter().map(|alike| News {
            status: Kind::Ended,
            text: format!("Not seen since the day before: {}.", self.title(alike[0])),
            next_step: None,
            size: 0,
            incident: None,
        })
    }
}

fn by_likeness<'a>(incidents: impl Iterator<Item = &'a Incident>) -> Vec<Vec<&'a Incident>> {
    let mut groups: Vec<Vec<&Incident>> = Vec::new();
    for incident in incidents {
        match groups.iter_mut().find(|group| group[0].is_like(incident)) {
            Some(group) => group.push(incident),
            None => groups.push(vec![incident]),
        }
    }
    groups
}

/// The news of a day's report, in the order in which it is told.
pub fn of(report: &Report, zone: &TimeZone) -> Vec<News> {
    let findings = &report.findings;
    let window = findings.scope.since.zip(findings.scope.until);
    let Some((since, until)) = window.filter(|_| findings.counts.verifications > 0) else {
        return vec![];
    };
    let teller = Teller { report, findings, zone, since, until };
    let is_noise = findings.is_noise();
    let mut incidents = Vec::from_iter(findings.incidents.iter().filter(|own| !is_noise(own)));
    let mut all = Vec::new();
    for change in findings.changes.iter().filter(|change| !change.accepted) {
        let caused =
            incidents.extract_if(.., |own| own.change_id.as_ref() == Some(&change.change_id));
        all.push(teller.of_change(change, &Vec::from_iter(caused)));
    }
    let (everyday, faults): (Vec<_>, Vec<_>) = incidents.into_iter().partition(|own| own.everyday);
    all.extend(by_likeness(faults.into_iter()).iter().map(|alike| teller.of_incidents(alike)));
    if let Some(largest) = everyday.iter().min_by_key(|incident| incident.number) {
        let text = format!("No fault, but everyday variation, the most where {}", largest.title());
        all.push(teller.news(Kind::Ongoing, text, &largest.next_step, &everyday));
    }
    all.extend(teller.ended());
    all.sort_by_key(|news| std::cmp::Reverse(news.size));
    all.truncate(KEPT);
    all.sort_by_key(|news| news.status);
    all
}
