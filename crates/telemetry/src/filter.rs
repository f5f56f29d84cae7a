//! The attribute allow-list, which is the only way to turn a [`RawSpan`] into a [`Span`].
//!
//! KYC traces carry personal data. Only attributes on the allow-list pass; of the others the keys
//! are noted, so that `doctor` can suggest one. Status messages and events' text do not pass.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use crate::conventions::{Attribute, AttributeSettings};
use crate::correlation::{self, Correlation, Link, MAX_LINKS};
use crate::key::Hasher;
use crate::text::clip;
use crate::time::{DAY, plausible};
use crate::{Attributes, PhaseEvent, RawSpan, Span, endpoint, frameworks, mask, sampling};

/// Keys that describe infrastructure. They are kept, as are the keys of each [`Attribute`].
const INFRASTRUCTURE: &[&str] = &[
    "cloud.availability_zone",
    "cloud.provider",
    "cloud.region",
    "container.image.tag",
    "container.image.tags",
    "db.system",
    "db.system.name",
    "deployment.environment",
    "deployment.environment.name",
    "gpu.model",
    "gpu.name",
    "http.method",
    "http.request.method",
    "http.response.status_code",
    "http.status_code",
    "k8s.cluster.name",
    "k8s.container.name",
    "k8s.deployment.name",
    "k8s.namespace.name",
    "k8s.replicaset.name",
    "messaging.system",
    "process.pid",
    "rpc.grpc.status_code",
    "rpc.response.status_code",
    "rpc.system",
    "rpc.system.name",
    "service.instance.id",
    "service.name",
    "service.namespace",
    "service.version",
    "telemetry.sdk.language",
    "telemetry.sdk.name",
    "telemetry.sdk.version",
];

/// The most attributes kept, and the most dropped keys noted, for a span or a resource.
pub const MAX_ATTRIBUTES: usize = 256;
/// The longest name or key, in bytes.
pub const MAX_NAME: usize = 256;
/// The longest value, in bytes.
pub const MAX_VALUE: usize = 16 * 1024;
/// The most bytes of further attributes, beside the standard ones, that are kept of a span or a resource.
pub const MAX_KEPT: usize = 64 * 1024;
/// A span longer than this has an overflowed or missing timestamp.
const MAX_DURATION_NS: i64 = 7 * DAY;

/// A resource whose attributes have been filtered. Its spans share it.
#[derive(Debug, Clone)]
pub struct Resource {
    service: Arc<str>,
    json: Arc<str>,
    dropped: BTreeSet<String>,
}

/// The allow-list.
#[derive(Debug, Clone)]
pub struct AttributeFilter {
    keys: HashSet<String>,
    prefixes: Vec<String>,
    keep_all: bool,
    hasher: Option<Hasher>,
}

impl Default for AttributeFilter {
    fn default() -> Self {
        AttributeFilter::new(&AttributeSettings::default())
    }
}

impl AttributeFilter {
    /// The standard list, with every key that the settings name.
    pub fn new(settings: &AttributeSettings) -> AttributeFilter {
        let attributes = Attribute::ALL.into_iter().flat_map(|attribute| settings.keys(attribute));
        let named = settings.keep.iter().map(String::as_str);
        AttributeFilter {
            keys: attributes
                .chain(INFRASTRUCTURE.iter().copied())
                .chain(frameworks::keys().map(|key| -> &str { key }))
                .chain(named.clone())
                .map(String::from)
                .collect(),
            prefixes: named.filter_map(|key| key.strip_suffix('*')).map(String::from).collect(),
            keep_all: settings.keep_all,
            hasher: None,
        }
    }

    /// The same list, which also stores the hashes of [keys](crate::key) under a secret. `keys` are the
    /// attributes that a config has named, whose values are then never stored, whatever the list says.
    pub fn hashing(self, secret: &[u8], keys: impl IntoIterator<Item = String>) -> AttributeFilter {
        AttributeFilter { hasher: Some(Hasher::new(secret, keys)), ..self }
    }

    /// Filters a resource's attributes.
    pub fn resource(&self, attributes: Attributes) -> Resource {
        let mut dropped = BTreeSet::new();
        let kept = self.retain(attributes, &mut dropped);
        let service = kept.get("service.name").filter(|name| !name.is_empty());
        let service = clip(service.map_or("unknown_service", String::as_str), MAX_NAME).into();
        Resource { service, json: json(&kept).into(), dropped }
    }

    /// Filters a span.
    pub fn span(&self, resource: &Resource, raw: RawSpan) -> Span {
        self.linked_span(resource, raw, &[])
    }

    /// Filters a span, and keeps the first [`MAX_LINKS`] of its links to other traces.
    pub fn linked_span(&self, resource: &Resource, mut raw: RawSpan, links: &[Link]) -> Span {
        let links = links.iter().filter(|link| link.trace_id != raw.trace_id).take(MAX_LINKS);
        let links = Some(Vec::from_iter(links.map(Link::to_string)).join(","))
            .filter(|text| !text.is_empty());
        let keys = self.hasher.as_ref().and_then(|hasher| hasher.keys(&raw.attributes));
        let correlation = Correlation { links: links.as_deref(), keys: keys.as_deref() };
        let endpoint = endpoint::attributes(raw.kind, &raw.attributes);
        let weight = sampling::weight(&raw);
        let failed = raw.error || frameworks::has_failed(&raw.attributes);
        let mut marks = frameworks::stated_marks(&raw.attributes).unwrap_or_default();
        raw.events.retain(|event| {
            let mark = PhaseEvent::NAMES.iter().position(|(name, _)| *name == event.name);
            mark.map(|at| marks[at] = Some(event.time_ns.saturating_sub(raw.start_ns))).is_none()
        });
        if self.keep_all && !raw.status_message.is_empty() {
            raw.attributes.push(("otel.status_description".into(), raw.status_message));
        }
        if self.keep_all && !raw.events.is_empty() {
            raw.attributes.push(("otel.events".into(), json(&raw.events)));
        }
        let mut dropped = resource.dropped.clone();
        let mut kept = self.retain(raw.attributes, &mut dropped);
        for (key, value) in endpoint {
            dropped.remove(key);
            kept.entry(key.into()).or_insert_with(|| clip(&value, MAX_NAME).into());
        }
        let status = kept.get("http.response.status_code").or_else(|| kept.get("http.status_code"));
        let server_error = status.is_some_and(|code| code.len() == 3 && code.starts_with('5'));
        let duration_ns = raw.end_ns.saturating_sub(raw.start_ns);
        let name = if self.keep_all { raw.name } else { mask::name(clip(&raw.name, MAX_VALUE)) };
        Span {
            trace_id: raw.trace_id,
            span_id: raw.span_id,
            parent: raw.parent,
            follows: raw.follows,
            name: clip(&name, MAX_NAME).into(),
            service: resource.service.clone(),
            kind: raw.kind,
            start_ns: raw.start_ns,
            duration_ns,
            odd: !plausible(raw.start_ns) || !(0..=MAX_DURATION_NS).contains(&duration_ns),
            error: failed || server_error,
            weight,
            marks: marks.iter().any(Option::is_some).then(|| marks.into()),
            attributes: correlation.append_to(json(&kept)).into(),
            resource: resource.json.clone(),
            dropped_keys: json(&dropped).into(),
        }
    }

    fn allows(&self, key: &str) -> bool {
        let is_listed = self.keep_all
            || self.keys.contains(key)
            || self.prefixes.iter().any(|prefix| key.starts_with(prefix));
        is_listed
            && ![correlation::LINKS, correlation::KEYS].contains(&key)
            && !self.hasher.as_ref().is_some_and(|hasher| hasher.is_configured(key))
    }

    fn retain(
        &self,
        attributes: Attributes,
        dropped: &mut BTreeSet<String>,
    ) -> BTreeMap<String, String> {
        let (mut kept, mut bytes) = (BTreeMap::new(), 0);
        for (mut key, mut value) in attributes {
            key.truncate(clip(&key, MAX_NAME).len());
            if self.allows(&key)
                && ((kept.len() < MAX_ATTRIBUTES && bytes < MAX_KEPT) || self.keys.contains(&key))
            {
                value.truncate(clip(&value, MAX_VALUE).len());
                bytes += key.len() + value.len();
                kept.insert(key, value);
            } else if dropped.len() < MAX_ATTRIBUTES && !key.is_empty() {
                dropped.insert(mask::name(&key));
            }
        }
        kept
    }
}

fn json(value: &impl serde::Serialize) -> String {
    // Maps and lists of strings always serialise.
    serde_json::to_string(value).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Event;

    const NOW: i64 = 1_800_000_000_000_000_000;

    fn pairs(list: &[(&str, &str)]) -> Attributes {
        list.iter().map(|(k, v)| (k.to_string(), v.to_string())).collect()
    }

    fn personal(filter: &AttributeFilter) -> Span {
        let exception = Event { name: "no match for Ann".into(), time_ns: NOW, attributes: vec![] };
        let mark = Event { name: "COMPUTE_START".into(), time_ns: NOW + 7, attributes: vec![] };
        let raw = RawSpan {
            name: "GET /check?who=Ann".into(),
            start_ns: NOW,
            end_ns: NOW + 9,
            status_message: "Ann is unknown".into(),
            attributes: pairs(&[
                ("kyc.model", "ocr"),
                ("kyc.applicant", "Ann"),
                ("doc.type", "visa"),
            ]),
            events: vec![exception, mark],
            ..Default::default()
        };
        filter.span(
            &filter.resource(pairs(&[("service.name", "api"), ("process.owner", "Ann")])),
            raw,
        )
    }

    #[test]
    fn personal_data_does_not_pass_and_its_keys_are_noted() {
        let span = personal(&AttributeFilter::default());
        assert!(!format!("{span:?}").contains("Ann"));
        assert_eq!(&*span.attributes, r#"{"kyc.model":"ocr"}"#);
        assert_eq!(&*span.dropped_keys, r#"["doc.type","kyc.applicant","process.owner"]"#);
        assert_eq!(span.mark(PhaseEvent::ComputeStart as usize), Some(7));
    }

    #[test]
    fn the_config_widens_the_list() {
        let some = AttributeSettings { keep: vec!["doc.*".into()], ..Default::default() };
        assert_eq!(
            &*personal(&AttributeFilter::new(&some)).attributes,
            r#"{"doc.type":"visa","kyc.model":"ocr"}"#
        );
        let all = personal(&AttributeFilter::new(&AttributeSettings { keep_all: true, ..some }));
        assert_eq!((&*all.name, all.attributes.matches("Ann").count()), ("GET /check?who=Ann", 3));
    }

    #[test]
    fn the_configured_key_is_stored_as_its_hash_alone() {
        let all = AttributeFilter::new(&AttributeSettings {
            keep: vec!["kyc.*".into()],
            ..Default::default()
        });
        let span = personal(&all.hashing(b"secret", ["kyc.applicant".into()]));
        assert!(!format!("{span:?}").contains("Ann"));
        assert!(Correlation::split(&span.attributes).1.key("kyc.applicant").is_some());
    }

    #[test]
    fn impossible_times_are_flagged() {
        let filter = AttributeFilter::default();
        for (start_ns, end_ns, odd) in
            [(NOW, NOW, false), (NOW, NOW - 1, true), (0, NOW, true), (NOW, i64::MAX, true)]
        {
            let raw = RawSpan { start_ns, end_ns, ..Default::default() };
            assert_eq!(filter.span(&filter.resource(vec![]), raw).odd, odd);
        }
    }
}
