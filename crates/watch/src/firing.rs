//! An alert from its firing to its end.

use gpublame_telemetry::text::millis;
use gpublame_telemetry::time::{MINUTE, Time, ms};
use gpublame_telemetry::xid;
use serde::{Deserialize, Serialize};

use crate::restart::Restored;
use crate::{Alert, Diagnosis, Rules, Severity};

/// Whom an alert is about. Several models or pods are separated by commas.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Subject {
    pub gpu: Option<String>,
    pub model: Option<String>,
    pub pod: Option<String>,
    pub node: Option<String>,
    /// A scrape target, or `traces`.
    pub source: Option<String>,
    /// For an alert on verifications: its objective if that has a name, and the site of most that went wrong.
    pub slo: Option<String>,
    pub site: Option<String>,
    /// Those verifications are of environments that plainly are not production.
    #[serde(default)]
    pub non_production: bool,
}

/// What was found when an alert fired.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    /// Whom it is about.
    #[serde(flatten)]
    pub subject: Subject,
    /// The value that was compared with the threshold.
    pub value: f64,
    /// One sentence that describes it.
    pub summary: String,
    /// For a leak, the rate at which memory grows.
    pub mib_per_hour: Option<f64>,
    /// For a leak, the time until it fills the memory.
    pub seconds_until_full: Option<f64>,
    /// The process that leaks, where memory is known by process.
    pub process: Option<String>,
}

/// One firing of an alert.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct Firing {
    pub alert: Alert,
    pub severity: Severity,
    /// When its condition began, and when that had lasted long enough.
    pub start: Time,
    pub fired: Time,
    /// When its condition ended. None while it fires.
    pub end: Option<Time>,
    pub action: &'static str,
    #[serde(flatten)]
    pub finding: Finding,
    /// The command that shows more.
    pub command: String,
    /// The address of its objective's reports, if the config has a base URL.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub page: Option<String>,
    /// Why it fires. Only `serve` finds that out, and only for the rates.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub diagnosis: Option<Diagnosis>,
}

impl Firing {
    /// One line for people.
    pub fn line(&self) -> String {
        let subject = &self.finding.subject;
        let known = [
            ("objective", &subject.slo),
            ("site", &subject.site),
            ("model", &subject.model),
            ("pod", &subject.pod),
            ("node", &subject.node),
        ];
        let known: Vec<String> = known
            .iter()
            .filter_map(|(what, name)| Some(format!("{what} {}", name.as_ref()?)))
            .collect();
        let known =
            if known.is_empty() { String::new() } else { format!(" ({})", known.join(", ")) };
        match self.end {
            None => format!(
                "{} {}{known}: {} See `{}`",
                self.severity.name(),
                self.alert.name(),
                self.finding.summary,
                self.command
            ),
            Some(end) => format!(
                "resolved {}{known} at {end:.0}. It was: {}",
                self.alert.name(),
                self.finding.summary
            ),
        }
    }

    /// Its summary, after its objective and its site where it has them.
    pub fn summary_with_place(&self) -> String {
        let subject = &self.finding.subject;
        let place = Vec::from_iter(subject.slo.iter().chain(&subject.site).map(String::as_str));
        let place = if place.is_empty() { String::new() } else { place.join(" at ") + ": " };
        place + &self.finding.summary
    }

    /// The lines of a notification: that one, and while it fires those of its diagnosis.
    pub fn lines(&self) -> Vec<String> {
        let Some(diagnosis) = self.diagnosis.as_ref().filter(|_| self.end.is_none()) else {
            return [self.line()].into_iter().chain(self.link_in_words()).collect();
        };
        // The alert's own line is about the moment at which it fired.
        let (severity, name) = (self.severity.name(), self.alert.name());
        let update =
            || format!("update to {severity} {name}, which has fired since {:.0}", self.fired);
        let first = if diagnosis.is_update { update() } else { self.line() };
        [first].into_iter().chain(diagnosis.lines()).chain(self.link_in_words()).collect()
    }

    /// The page of its diagnosis, or else its objective's reports.
    pub fn link(&self) -> Option<&str> {
        self.diagnosis
            .as_ref()
            .and_then(|diagnosis| diagnosis.page.as_deref())
            .or(self.page.as_deref())
    }

    fn link_in_words(&self) -> Option<String> {
        self.link().filter(|_| self.end.is_none()).map(|link| format!("Report: {link}"))
    }

    /// What to do, for people.
    pub fn action_in_words(&self) -> String {
        match self.action {
            "alert_thermal_throttle" => "check the cooling".into(),
            "alert_memory_pressure" => "check what holds the memory".into(),
            "analyze_breaches" => "look into the breaches".into(),
            "analyze_failures" => "look into the failures".into(),
            other => other.replace('_', " "),
        }
    }

    pub(crate) fn ended(self, end: i64) -> Firing {
        Firing { end: Some(Time(end).max(self.fired)), ..self.lasting_until(end) }
    }

    /// A silence is told with its whole length, and not with the minutes after which it fired.
    pub(crate) fn lasting_until(mut self, ns: i64) -> Firing {
        let silent_ms = ms(ns - self.start.0);
        if self.alert == Alert::TelemetryGone
            && silent_ms > 1e3 * self.finding.value
            && let Some((what, _)) = self.finding.summary.rsplit_once(" for ")
        {
            self.finding.summary = format!("{what} for {}.", millis(silent_ms));
            self.finding.value = (silent_ms / 1e3).round();
        }
        self
    }

    /// Whether it names this model.
    pub fn is_about(&self, model: &str) -> bool {
        self.finding
            .subject
            .model
            .as_ref()
            .is_some_and(|models| models == model || models.split(',').any(|own| own == model))
    }
}

/// The alert rules, and the firings that have begun or ended since the last tick.
pub struct Alerter {
    pub rules: Rules,
    pub events: Vec<Firing>,
    pub restored: Vec<Restored>,
}

/// Whether one alert fires for one subject.
#[derive(Debug, Default)]
pub struct AlertState {
    pub firing: Option<Box<Firing>>,
    clear_since: Option<i64>,
}

impl AlertState {
    pub fn is_firing(&self) -> bool {
        self.firing.is_some()
    }

    /// Updates the state. `began` is the time since which the condition has held, or None if it does not.
    #[inline]
    pub fn set(
        &mut self,
        alerter: &mut Alerter,
        alert: Alert,
        now: i64,
        began: Option<i64>,
        finding: impl FnOnce() -> Finding,
    ) {
        if began.is_some() || self.is_firing() {
            self.change(alerter, alert, now, began, finding);
        }
    }

    #[inline(never)]
    fn change(
        &mut self,
        alerter: &mut Alerter,
        alert: Alert,
        now: i64,
        began: Option<i64>,
        finding: impl FnOnce() -> Finding,
    ) {
        let severity = alerter.rules.of(alert).severity;
        match began.filter(|_| severity != Severity::Off) {
            Some(_) if self.is_firing() => self.clear_since = None,
            Some(began) => {
                let command = match alert {
                    Alert::BreachRate
                    | Alert::FailureRate
                    | Alert::BurnRate
                    | Alert::GpuUtilHigh
                    | Alert::SilentThrottling => "analyze",
                    Alert::TelemetryGone => "doctor",
                    _ => "gpus",
                };
                let since = Time((began / MINUTE - 1) * MINUTE);
                let mut finding = finding();
                let flags = alerter.rules.flags_for(finding.subject.slo.as_deref());
                let command = format!("gpublame {command} --since {since}{flags}");
                if let Some(earlier) = alerter.resume(alert, &finding.subject, now) {
                    self.firing = Some(earlier.into());
                    return;
                }
                let page = alerter.rules.page_of(finding.subject.slo.as_deref());
                finding.value = (finding.value * 100.0).round() / 100.0;
                let (severity, action) = response(alert, severity, &finding);
                let firing = Firing {
                    alert,
                    severity,
                    start: Time(began),
                    fired: Time(now),
                    end: None,
                    action,
                    finding,
                    command,
                    page,
                    diagnosis: None,
                };
                alerter.events.push(firing.clone());
                self.firing = Some(firing.into());
            }
            None if self.is_firing() => {
                let since = *self.clear_since.get_or_insert(now);
                if now - since >= alerter.rules.resolve_after_ns() {
                    self.end(alerter, since);
                }
            }
            None => {}
        }
    }

    /// Resolves the alert at once.
    pub fn end(&mut self, alerter: &mut Alerter, now: i64) {
        let end = self.clear_since.take().unwrap_or(now);
        alerter.events.extend(self.firing.take().map(|firing| firing.ended(end)));
    }

    /// Resolves the alert if its condition is gone, without the usual wait. It is for the end of the data.
    pub fn settle(&mut self, alerter: &mut Alerter) {
        if let Some(since) = self.clear_since {
            self.end(alerter, since);
        }
    }
}

/// The severity and the action of a finding. An XID that is an application's own pages nobody, and nor does staging.
pub(crate) fn response(
    alert: Alert,
    severity: Severity,
    finding: &Finding,
) -> (Severity, &'static str) {
    match (alert == Alert::Xid && !xid::is_gpu_fault(finding.value as u32), severity) {
        (true, Severity::Critical) => (Severity::Warning, "check_application"),
        (true, _) => (severity, "check_application"),
        (false, _) if finding.subject.non_production => {
            (severity.min(Severity::Warning), alert.action())
        }
        (false, _) => (severity, alert.action()),
    }
}
