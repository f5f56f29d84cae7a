//! Carries alerts over a restart, so that one that goes on is not told twice, and one that ends is resolved.
//!
//! A restored alert waits until the new watch finds its condition again, and then is that watch's firing.
//! If the condition is not found within the time that finding it takes, the alert resolves.

use gpublame_telemetry::time::Time;
use serde::de::Error;
use serde::{Deserialize, Serialize};

use crate::burn::SHORT_WINDOWS;
use crate::firing::Alerter;
use crate::staleness::FORGET_NS;
use crate::{Alert, Diagnosis, Finding, Firing, Severity, Subject, Watch};

const FORMAT: u32 = 1;
/// A leak shows only after a warm-up has been waited out, and a slow one takes some more of those.
const WARM_UPS: i64 = 4;

/// What a receiver leaves to its next start.
#[derive(Debug, Default, Clone, PartialEq)]
pub struct Saved {
    /// The alerts that fire.
    pub firing: Vec<Firing>,
    /// The events that some receiver of alerts has not got yet, in order.
    pub unsent: Vec<Firing>,
}

#[derive(Serialize, Deserialize)]
struct File<T> {
    format: u32,
    firing: Vec<T>,
    unsent: Vec<T>,
}

#[derive(Deserialize)]
struct SavedFiring {
    alert: String,
    severity: Severity,
    start: Time,
    fired: Time,
    end: Option<Time>,
    #[serde(flatten)]
    finding: Finding,
    command: String,
    page: Option<String>,
    diagnosis: Option<Diagnosis>,
}

impl SavedFiring {
    fn firing(self) -> Option<Firing> {
        let SavedFiring { alert, severity, start, fired, end, finding, command, page, diagnosis } =
            self;
        let alert = Alert::ALL.into_iter().find(|known| known.name() == alert)?;
        let action = crate::firing::response(alert, severity, &finding).1;
        Some(Firing {
            alert,
            severity,
            start,
            fired,
            end,
            action,
            finding,
            command,
            page,
            diagnosis,
        })
    }
}

impl Saved {
    /// The text of its file. That holds no trace's id, since `purge` does not look there.
    pub fn into_json(mut self) -> serde_json::Result<String> {
        let all = self.firing.iter_mut().chain(&mut self.unsent);
        all.flat_map(|firing| &mut firing.diagnosis).for_each(|own| own.explain = None);
        serde_json::to_string(&File { format: FORMAT, firing: self.firing, unsent: self.unsent })
    }

    /// Reads what [`Saved::into_json`] gave.
    pub fn from_json(text: &[u8]) -> serde_json::Result<Saved> {
        let file: File<SavedFiring> = serde_json::from_slice(text)?;
        if file.format > FORMAT {
            return Err(Error::custom(format!(
                "it has format {}, and this gpublame reads up to {FORMAT}",
                file.format
            )));
        }
        let known =
            |all: Vec<SavedFiring>| all.into_iter().filter_map(SavedFiring::firing).collect();
        Ok(Saved { firing: known(file.firing), unsent: known(file.unsent) })
    }
}

/// An alert from before the restart whose condition has not been found again.
pub struct Restored {
    pub firing: Firing,
    restarted_at: i64,
    /// When its GPU, its target or the traces were first heard from.
    heard_at: Option<i64>,
}

impl Restored {
    fn is_of(&self, alert: Alert, subject: &Subject) -> bool {
        let own = &self.firing.finding.subject;
        (self.firing.alert, &own.gpu, &own.source, &own.slo, own.non_production)
            == (alert, &subject.gpu, &subject.source, &subject.slo, subject.non_production)
    }
}

impl Alerter {
    pub fn has_restored(&self, alert: Alert, subject: impl Fn() -> Subject) -> bool {
        self.restored.iter().any(|restored| restored.is_of(alert, &subject()))
    }

    /// The restored alert that a new firing continues. A new XID is an event of its own, and continues none.
    pub fn resume(&mut self, alert: Alert, subject: &Subject, now: i64) -> Option<Firing> {
        let at = self.restored.iter().position(|restored| restored.is_of(alert, subject))?;
        let firing = self.restored.remove(at).firing;
        if alert == Alert::Xid {
            self.events.push(firing.ended(now));
            return None;
        }
        Some(firing)
    }
}

impl Watch {
    /// Takes over the alerts that fired before a restart. Call it before adding rows.
    pub fn restore(&mut self, firing: Vec<Firing>, clock: i64) {
        let restored = |firing| Restored { firing, restarted_at: clock, heard_at: None };
        self.alerter.restored = firing.into_iter().map(restored).collect();
    }

    pub(crate) fn resolve_restored(&mut self, clock: i64) {
        for mut restored in std::mem::take(&mut self.alerter.restored) {
            let is_heard = self.has_heard(&restored.firing.finding.subject);
            restored.heard_at = restored.heard_at.or(is_heard.then_some(clock));
            if clock < self.deadline(&restored) {
                self.alerter.restored.push(restored);
            } else {
                let end = restored.heard_at.unwrap_or(restored.restarted_at);
                self.alerter.events.push(restored.firing.ended(end));
            }
        }
    }

    fn has_heard(&self, subject: &Subject) -> bool {
        match (subject.gpu.as_deref(), subject.source.as_deref()) {
            (Some(gpu), _) => self.fleet.gpus.get(gpu).is_some_and(|it| it.gpu.newest_ns.is_some()),
            (None, Some("traces")) => self.traffic.staleness.last_seen_ns > 0,
            (None, Some(target)) => self.targets.get(target).is_some_and(|target| target.is_up),
            (None, None) => true,
        }
    }

    fn deadline(&self, Restored { firing, restarted_at, heard_at }: &Restored) -> i64 {
        let rules = &self.alerter.rules;
        let duration_ns = rules.of(firing.alert).duration_ns;
        let is_of_traces = firing.finding.subject.source.as_deref() == Some("traces");
        let found_by = match (firing.alert, *heard_at) {
            (Alert::TelemetryGone, None) if is_of_traces => return i64::MAX,
            (Alert::TelemetryGone, None) => restarted_at + duration_ns + FORGET_NS,
            (Alert::TelemetryGone, Some(heard_at)) => heard_at,
            (_, None) => restarted_at + rules.of(Alert::TelemetryGone).duration_ns,
            (Alert::Xid, _) => firing.start.0 + duration_ns,
            (Alert::VramLeak | Alert::VramExhaustion, Some(heard_at)) => {
                heard_at + WARM_UPS * rules.of(Alert::VramLeak).duration_ns
            }
            (Alert::BurnRate, Some(heard_at)) => heard_at + duration_ns / SHORT_WINDOWS,
            (_, Some(heard_at)) => heard_at + duration_ns + self.pending.settle_ns,
        };
        found_by + rules.resolve_after_ns()
    }
}

#[cfg(test)]
mod tests {
    use gpublame_telemetry::time::{HOUR, MINUTE};
    use gpublame_telemetry::{Field, GpuSample};

    use super::*;
    use crate::{Rules, SETTLE_NS};

    const START: i64 = 500_000 * HOUR;

    /// Runs a watch from a saved text, with a sample in each minute that has a temperature.
    /// Gives its events, and the text that it saves.
    fn run(saved: &str, first_minute: i64, celsius: &[Option<f64>]) -> (Vec<String>, String) {
        let mut watch = Watch::new(&Default::default(), &Rules::default(), SETTLE_NS);
        let saved = Saved::from_json(saved.as_bytes()).unwrap_or_default();
        watch.restore(saved.firing, START + first_minute * MINUTE);
        let mut events = vec![];
        for (minute, celsius) in (first_minute..).zip(celsius) {
            let mut sample = GpuSample::default();
            sample.time_ns = START + minute * MINUTE;
            sample.id.uuid = Some("GPU-a".into());
            if let Some(celsius) = celsius {
                sample.record(Field::Temp, *celsius);
                watch.add(&[], std::slice::from_ref(&sample), sample.time_ns);
            }
            events.extend(watch.tick(sample.time_ns).iter().map(|firing| {
                let what = if firing.end.is_some() { "resolved" } else { "fired" };
                format!("{} {what} at {minute}", firing.alert.name())
            }));
        }
        let saved = Saved { firing: watch.firing().cloned().collect(), unsent: vec![] };
        (events, saved.into_json().unwrap())
    }

    #[test]
    fn an_alert_that_goes_on_is_not_told_again_and_one_that_ended_meanwhile_resolves() {
        let (events, saved) = run("", 0, &[Some(90.0); 3]);
        assert_eq!(events, ["temperature fired at 0"]);
        assert_eq!(run(&saved, 10, &[Some(91.0); 20]), (vec![], saved.clone()));
        assert_eq!(run(&saved, 10, &[Some(60.0); 20]).0, ["temperature resolved at 13"]);
    }

    #[test]
    fn a_silent_gpu_stays_gone_until_it_is_heard_from() {
        let (events, saved) = run("", 0, &[&[Some(60.0); 4][..], &[None; 7]].concat());
        assert_eq!(events, ["telemetry_gone fired at 9"]);
        let back = [&[None; 30][..], &[Some(60.0); 5]].concat();
        assert_eq!(run(&saved, 20, &back).0, ["telemetry_gone resolved at 52"]);
    }
}
