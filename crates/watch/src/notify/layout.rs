//! Alerts in the JSON of Alertmanager: as its API takes them, and as its webhooks send them.

use std::collections::BTreeMap;

use gpublame_telemetry::time::Time;
use serde_json::{Value, json};

use crate::Firing;

/// Go's zero time, which stands for the end of an alert that still fires.
const NEVER: &str = "0001-01-01T00:00:00Z";

type Pairs = BTreeMap<&'static str, String>;

fn present<const N: usize>(pairs: [(&'static str, Option<&str>); N]) -> Pairs {
    pairs.into_iter().filter_map(|(key, value)| Some((key, value?.into()))).collect()
}

/// Labels identify an alert, so a diagnosis, which may change, is never among them.
fn labels(firing: &Firing) -> Pairs {
    let subject = &firing.finding.subject;
    present([
        ("alertname", Some(firing.alert.name())),
        ("severity", Some(firing.severity.name())),
        ("action", Some(firing.action)),
        ("gpu", subject.gpu.as_deref()),
        ("model", subject.model.as_deref()),
        ("pod", subject.pod.as_deref()),
        ("node", subject.node.as_deref()),
        ("source", subject.source.as_deref()),
        ("slo", subject.slo.as_deref()),
        ("site", subject.site.as_deref()),
    ])
}

fn annotations(firing: &Firing) -> Pairs {
    let mut all = present([
        ("summary", Some(&firing.finding.summary)),
        ("command", Some(&firing.command)),
        ("report", firing.link()),
    ]);
    if let Some(diagnosis) = &firing.diagnosis {
        all.extend(present([
            ("description", Some(&diagnosis.lines().join("\n"))),
            ("diagnosis", Some(&diagnosis.headline())),
            ("stage", Some(&diagnosis.stage)),
            ("model", diagnosis.model.as_deref()),
            ("replica", diagnosis.replica.as_deref()),
            ("gpu", diagnosis.gpu.as_deref()),
            ("cause", Some(&diagnosis.cause)),
            ("reason", diagnosis.reason.as_deref()),
            ("confidence", Some(&diagnosis.confidence)),
            ("evidence", Some(&diagnosis.evidence)),
            ("next_step", Some(&diagnosis.next_step)),
            ("explain", diagnosis.explain.as_deref()),
        ]));
    }
    all
}

/// Prometheus's fingerprint: FNV-1a over the sorted labels.
pub fn fingerprint(firing: &Firing) -> String {
    let labels = labels(firing);
    let texts = labels.iter().flat_map(|(key, value)| [*key, value]);
    let bytes = texts.flat_map(|text| text.bytes().chain([0xff]));
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    format!("{:016x}", bytes.fold(0xcbf2_9ce4_8422_2325, step))
}

/// An alert for the API. One that still fires expires there at `lapse`.
pub fn for_api(firing: &Firing, lapse: Time) -> Value {
    let mut alert = json!({
        "labels": labels(firing),
        "annotations": annotations(firing),
        "startsAt": firing.start.min(lapse),
        "endsAt": firing.end.unwrap_or(lapse),
    });
    if let Some(link) = firing.link() {
        alert["generatorURL"] = link.into();
    }
    alert
}

/// A webhook's message. Its alerts must all fire, or all be resolved. `link` leads back to the sender.
pub fn for_webhook(firings: &[&Firing], link: &str) -> Value {
    let goes_on = firings.iter().any(|it| it.end.is_none());
    group(firings, common(firings, labels), goes_on, link)
}

/// The message on a flood, whose group is the same for all alerts of one kind and severity.
pub fn for_flood(listed: &[&Firing], unlisted: usize, goes_on: bool, link: &str) -> Value {
    let mut shared = common(listed, labels);
    shared.retain(|key, _| ["alertname", "severity"].contains(key));
    let mut message = group(listed, shared, goes_on, link);
    message["truncatedAlerts"] = unlisted.into();
    message
}

fn common(firings: &[&Firing], of: fn(&Firing) -> Pairs) -> Pairs {
    let shared = |mut a: Pairs, b: Pairs| {
        a.retain(|key, value| b.get(key) == Some(value));
        a
    };
    firings.iter().map(|firing| of(firing)).reduce(shared).unwrap_or_default()
}

fn group(firings: &[&Firing], group: Pairs, goes_on: bool, link: &str) -> Value {
    let status = |is_firing| if is_firing { "firing" } else { "resolved" };
    let alert = |firing: &&Firing| {
        json!({
            "status": status(firing.end.is_none()),
            "labels": labels(firing),
            "annotations": annotations(firing),
            "startsAt": firing.start,
            "endsAt": firing.end.map_or(NEVER.into(), |end| end.to_string()),
            "generatorURL": firing.link().unwrap_or(link),
            "fingerprint": fingerprint(firing),
        })
    };
    let matchers = Vec::from_iter(group.iter().map(|(key, value)| format!("{key}={value:?}")));
    json!({
        "version": "4",
        "groupKey": format!("{{}}:{{{}}}", matchers.join(", ")),
        "truncatedAlerts": 0,
        "status": status(goes_on),
        "receiver": "gpublame",
        "groupLabels": group,
        "commonLabels": common(firings, labels),
        "commonAnnotations": common(firings, annotations),
        "externalURL": link,
        "alerts": Vec::from_iter(firings.iter().map(alert)),
    })
}
