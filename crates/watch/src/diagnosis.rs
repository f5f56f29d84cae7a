//! Why an alert on a rate fires. The analysis finds that out, and the watch keeps it with the alert.

use gpublame_telemetry::time::{MINUTE, Time, Window};
use serde::{Deserialize, Serialize};

use crate::{Alert, Firing, Watch};

/// A rate may be measured over seconds, which are too few to find a cause in.
const SHORTEST_NS: i64 = 5 * MINUTE;

/// The largest incident of the minutes in which an alert fires. The fields mean what they do in an incident.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct Diagnosis {
    pub summary: String,
    pub stage: String,
    pub model: Option<String>,
    pub replica: Option<String>,
    pub gpu: Option<String>,
    pub cause: String,
    pub reason: Option<String>,
    pub confidence: String,
    pub evidence: String,
    pub next_step: String,
    /// How much of those minutes it explains: "51 of 53 recent breaches".
    pub extent: String,
    /// The command that shows its worst trace.
    pub explain: Option<String>,
    /// The address of its incident's page, if the config has a base URL.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub page: Option<String>,
    /// Whether the alert was sent before, with another diagnosis or with none.
    pub is_update: bool,
}

impl Diagnosis {
    /// Whether it names another culprit or reason than an earlier one, or a replica that was not named.
    fn is_news_after(&self, old: &Diagnosis) -> bool {
        (&self.stage, &self.model, &self.cause, &self.reason)
            != (&old.stage, &old.model, &old.cause, &old.reason)
            || (self.replica.is_some() && self.replica != old.replica)
            || (self.gpu.is_some() && old.gpu.is_some() && self.gpu != old.gpu)
    }

    /// What happened, where, and how sure that is.
    pub(crate) fn headline(&self) -> String {
        let at = self.replica.as_ref().map(|name| format!(" at {name}")).unwrap_or_default();
        let Diagnosis { summary, extent, confidence, .. } = self;
        format!("{summary}. {extent}{at}, with {confidence} confidence.")
    }

    /// Some lines for people.
    pub fn lines(&self) -> Vec<String> {
        let mut lines = vec![
            format!("Diagnosis: {}", self.headline()),
            format!("Evidence: {}", self.evidence),
            format!("Next: {}", self.next_step),
        ];
        lines.extend(self.explain.iter().map(|command| format!("Worst trace: `{command}`")));
        lines
    }
}

/// A firing alert on a rate, and the minutes to analyse for it.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct Trouble {
    pub alert: Alert,
    pub fired: Time,
    pub window: Window,
}

impl Firing {
    /// Whether `serve` looks for its cause, as it does for the rates of production.
    pub fn gets_a_diagnosis(&self) -> bool {
        self.alert.is_a_rate() && !self.finding.subject.non_production
    }
}

impl Trouble {
    /// Whether it is about this firing.
    pub fn is_of(&self, firing: &Firing) -> bool {
        (firing.alert, firing.fired) == (self.alert, self.fired) && firing.gets_a_diagnosis()
    }
}

impl Watch {
    /// The firing alerts that the analysis can explain. Their windows follow the times of the traces,
    /// which may have come late.
    pub fn troubles(&self) -> impl Iterator<Item = Trouble> {
        let [production, _] = &self.traffic.main.rates;
        let states = production.states.iter().zip(production.newest_bad_ns);
        states.filter_map(|(state, newest_ns)| {
            let (firing, newest_ns) = (state.firing.as_ref()?, newest_ns?);
            let length_ns = self.alerter.rules.of(firing.alert).duration_ns.max(SHORTEST_NS);
            let window = Window { since: newest_ns - length_ns, until: newest_ns + SHORTEST_NS };
            Some(Trouble { alert: firing.alert, fired: firing.fired, window })
        })
    }

    /// Keeps a diagnosis with its alert, if that still fires. Gives the alert if the diagnosis has changed.
    pub fn diagnose(&mut self, trouble: &Trouble, diagnosis: Diagnosis) -> Option<Firing> {
        let mut all = self.traffic.states_mut().flat_map(|state| state.firing.as_deref_mut());
        let firing = all.find(|firing| trouble.is_of(firing))?;
        let is_news = firing.diagnosis.as_ref().is_none_or(|old| diagnosis.is_news_after(old));
        firing.diagnosis = Some(diagnosis);
        is_news.then(|| firing.clone())
    }
}
