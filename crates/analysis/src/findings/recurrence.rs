//! Sets a window's incidents beside those of the days before: what is new, what goes on, what recurs and what has ended.

use gpublame_store::Table;
use gpublame_telemetry::time::{DAY, HOUR, MINUTE, Time, Window};
use jiff::tz::TimeZone;
use serde::Serialize;

use super::grouping::GAP_NS;
use super::{Findings, Incident};
use crate::{Query, Result, Session};

/// A window of about a day or more looks back this far, so that a weekly job is seen to recur. A shorter one looks back a day.
pub const DAYS_BACK: i64 = 7;
const ABOUT_A_DAY_NS: i64 = 20 * HOUR;
/// Fewer verifications than this are no pattern, unless a GPU or a lasting change bears them out.
const LEAST_SIZE: usize = 3;
/// An incident begins with its first breach, which in thin traffic comes some time after its cause.
const SAME_TIME_NS: i64 = 45 * MINUTE;

/// How an incident stands to the days before.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    /// Nothing like it came before.
    #[default]
    New,
    /// Its cause began before the window, and had not ended.
    Ongoing,
    /// One with the same place and cause came on an earlier day, and ended.
    Recurring,
}

impl Status {
    /// The name that scripts see.
    pub fn name(self) -> &'static str {
        match self {
            Status::New => "new",
            Status::Ongoing => "ongoing",
            Status::Recurring => "recurring",
        }
    }
}

impl Incident {
    /// Whether it has the place and the cause of another.
    pub fn is_like(&self, other: &Incident) -> bool {
        let is_same_gpu = self.gpus.iter().any(|gpu| other.gpus.contains(gpu))
            || self.replicas.iter().any(|replica| other.replicas.contains(replica));
        (&self.site, &self.stage, &self.model, self.cause, self.reason, self.everyday)
            == (&other.site, &other.stage, &other.model, other.cause, other.reason, other.everyday)
            && (self.model.is_some() || self.service == other.service)
            && (is_same_gpu || !self.cause.is_gpu_fault())
    }

    fn may_be_chance(&self) -> bool {
        let is_borne_out = self.cause.is_gpu_fault() || self.change_id.is_some();
        self.everyday || (self.size() < LEAST_SIZE && !is_borne_out)
    }

    /// `each day at about 14:00, for 6 days`, or else when it last came. None unless it recurs.
    pub fn recurrence_in_words(&self, zone: &TimeZone) -> Option<String> {
        let last = self.earlier_starts.last()?;
        let came = |days: &i64| {
            let then = self.start.0 - days * DAY;
            self.earlier_starts.iter().any(|start| (start.0 - then).abs() <= SAME_TIME_NS)
        };
        let days = 1 + (1..).take_while(came).count() as i64;
        let at = Time(self.cause_since.unwrap_or(self.start).0).format(zone, "%H:%M");
        Some(match days {
            1 => format!("last seen on {}", last.format(zone, "%Y-%m-%d at %H:%M")),
            2 => "at about the same time as the day before".into(),
            _ if days > DAYS_BACK => format!("each day at about {at}, for over a week"),
            _ => format!("each day at about {at}, for {days} days"),
        })
    }
}

impl Findings {
    /// The test for an incident that needs no page and no advice: everyday variation or a stray verification,
    /// as long as all of those together fit in the error budget.
    pub fn is_noise(&self) -> impl Fn(&Incident) -> bool + Copy + use<> {
        let by_chance = self.incidents.iter().filter(|incident| incident.may_be_chance());
        let size: usize = by_chance.map(Incident::size).sum();
        let fits = size as f64 <= self.objective.allowed_breaches;
        move |incident| fits && incident.may_be_chance()
    }

    fn faults(self) -> Vec<Incident> {
        let is_noise = self.is_noise();
        self.incidents.into_iter().filter(|incident| !is_noise(incident)).collect()
    }
}

/// Whether an incident's cause was there when the window began.
fn goes_on(incident: &Incident, day_before: &[Incident], since: i64) -> bool {
    let began_before = match incident.cause_since {
        Some(began) => began.0 < since,
        None => incident.change_id.is_some() && since > i64::MIN,
    };
    let continues = |earlier: &Incident| {
        earlier.is_like(incident) && incident.start.0 - earlier.end.0 <= GAP_NS
    };
    began_before || day_before.iter().any(continues)
}

impl Session<'_> {
    /// The incidents of the day that ends some days before the window.
    fn faults_before(&self, days: i64) -> Result<Vec<Incident>> {
        let until = self.query.window.since.saturating_sub(days * DAY);
        let window = Window { since: until.saturating_sub(DAY), until };
        if window.length() == 0 || !self.snapshot().has(Table::Spans, window) {
            return Ok(vec![]);
        }
        let query = Query { window, ..self.query.clone() };
        Ok(self.with_query(&query)?.findings()?.faults())
    }

    /// The findings, with each incident's `status`, and with `ended`. It blames the days before the window too.
    pub fn findings_with_status(&self) -> Result<Findings> {
        let mut findings = self.findings()?;
        self.add_status(&mut findings)?;
        Ok(findings)
    }

    pub(super) fn add_status(&self, findings: &mut Findings) -> Result<()> {
        if findings.counts.verifications == 0 {
            return Ok(());
        }
        let window = self.query.window;
        let day_before = self.faults_before(0)?;
        for incident in &mut findings.incidents {
            if goes_on(incident, &day_before, window.since) {
                incident.status = Status::Ongoing;
            }
        }
        let has_ended = |earlier: &&Incident| {
            let mut changes = findings.changes.iter();
            !findings.incidents.iter().any(|incident| incident.is_like(earlier))
                && !changes.any(|change| earlier.change_id.as_ref() == Some(&change.change_id))
        };
        let ended = day_before.iter().filter(has_ended).cloned().collect();
        findings.ended = ended;

        let is_noise = findings.is_noise();
        let may_recur = |own: &Incident| own.status == Status::New && !is_noise(own);
        let mut before = day_before;
        if window.length() >= ABOUT_A_DAY_NS && findings.incidents.iter().any(may_recur) {
            for days in 1..DAYS_BACK {
                before.extend(self.faults_before(days)?);
            }
        }
        before.sort_by_key(|incident| incident.start);
        let zone = &self.query.zone;
        let date = |incident: &Incident| zone.to_datetime(incident.start.timestamp()).date();
        let faults =
            Vec::from_iter(findings.incidents.iter().filter(|own| !is_noise(own)).cloned());
        for incident in findings.incidents.iter_mut().filter(|own| may_recur(own)) {
            let day = date(incident);
            let within = &faults[..faults.partition_point(|earlier| date(earlier) < day)];
            let alike =
                before.iter().chain(within).rev().filter(|earlier| earlier.is_like(incident));
            let recent = incident.start.0 - (DAYS_BACK + 1) * DAY;
            let mut starts = Vec::from_iter(
                alike.map(|earlier| earlier.start).take_while(|start| start.0 >= recent),
            );
            starts.reverse();
            if !starts.is_empty() {
                incident.status = Status::Recurring;
                incident.earlier_starts = starts;
            }
        }
        Ok(())
    }
}
