//! What sets an incident's verifications apart from the healthy ones before it.

use std::collections::BTreeMap;

use gpublame_telemetry::TraceId;
use gpublame_telemetry::text::percent;
use gpublame_telemetry::time::MINUTE;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::Breach;
use crate::rollups::{Attribute, AttributeCounts};

/// The healthy verifications are those of this long before the incident.
const BEFORE_NS: i64 = 20 * MINUTE;
/// An attribute is shown if at least this share of the incident has it, which is this much more than before.
const MIN_SHARE: f64 = 0.5;
const MIN_RISE: f64 = 0.3;
/// The rise must be this many standard errors, since every value of every attribute is tried.
const MIN_STANDARD_ERRORS: f64 = 4.0;
/// Two attributes of one service whose shares are this near say the same, as a pod and its host do.
const SAME_SHARE: f64 = 0.03;
const MAX_SHOWN: usize = 3;

/// A value of an attribute that was far more common in an incident than before it.
#[derive(Debug, Clone, Serialize)]
pub struct Distinction {
    /// The attribute's key.
    pub attribute: String,
    /// Its value.
    pub value: String,
    /// The service whose process it describes, if it is a resource's.
    pub service: Option<String>,
    /// The share of the incident's verifications that have it.
    pub share: f64,
    /// The share of the healthy ones before it.
    pub share_before: f64,
}

impl Distinction {
    /// `94% had client.name=acme, against 30% before`.
    pub fn sentence(&self) -> String {
        let service =
            self.service.as_ref().map(|service| format!(" in {service}")).unwrap_or_default();
        format!(
            "{} had {}={}{service}, against {} before",
            percent(self.share),
            self.attribute,
            self.value,
            percent(self.share_before)
        )
    }
}

/// The attributes of a window's hours.
pub struct Comparer<'a> {
    missed: FxHashMap<TraceId, (&'a AttributeCounts, &'a [u32])>,
    /// The hour that has each bin of healthy verifications, by the bin's end.
    bins: BTreeMap<i64, &'a AttributeCounts>,
}

impl<'a> Comparer<'a> {
    pub fn new(hours: impl Iterator<Item = &'a AttributeCounts> + Clone) -> Self {
        Comparer {
            missed: hours
                .clone()
                .flat_map(|hour| hour.missed.iter().map(move |(id, own)| (*id, (hour, &own[..]))))
                .collect(),
            bins: hours.flat_map(|hour| hour.healthy.keys().map(move |&end| (end, hour))).collect(),
        }
    }

    /// `breaches` are by start.
    pub fn distinctions(&self, breaches: &[&Breach]) -> Vec<Distinction> {
        let (mut counts, mut all) = (BTreeMap::<&Attribute, [f64; 2]>::new(), [0.0; 2]);
        for (hour, own) in breaches.iter().filter_map(|breach| self.missed.get(&breach.trace_id)) {
            all[0] += 1.0;
            own.iter().for_each(|&index| {
                counts.entry(&hour.attributes[index as usize]).or_default()[0] += 1.0
            });
        }
        counts.retain(|_, [now, _]| *now >= MIN_SHARE * all[0]);
        let start = breaches.first().map_or(0, |first| first.start.0);
        for (end, hour) in self.bins.range(start - BEFORE_NS + 2 * MINUTE..=start) {
            all[1] += f64::from(hour.healthy[end].verifications);
            for (&index, &count) in &hour.healthy[end].counts {
                counts
                    .get_mut(&hour.attributes[index as usize])
                    .into_iter()
                    .for_each(|[_, before]| *before += f64::from(count));
            }
        }
        let mut found =
            Vec::from_iter(counts.into_iter().filter_map(|(attribute, [now, before])| {
                let (share, share_before) = (now / all[0], before / all[1]);
                // The arcsine of the root of a share has a known deviation, even where the share is near 0 or 1.
                let errors = 2.0 * (share.sqrt().asin() - share_before.sqrt().asin())
                    / (1.0 / all[0] + 1.0 / all[1]).sqrt();
                let Attribute { service, key, value } = attribute.clone();
                let [share, share_before] =
                    [share, share_before].map(|share| (share * 100.0).round() / 100.0);
                (share - share_before >= MIN_RISE && errors >= MIN_STANDARD_ERRORS)
                    .then_some(Distinction { attribute: key, value, service, share, share_before })
            }));
        let preference = |found: &Distinction| {
            !["version", "pod"].iter().any(|word| found.attribute.contains(word))
        };
        found.sort_by(|a, b| {
            (b.share - b.share_before)
                .total_cmp(&(a.share - a.share_before))
                .then(preference(a).cmp(&preference(b)))
        });
        let mut shown: Vec<Distinction> = Vec::new();
        for next in found {
            let is_same = |other: &Distinction| {
                other.service == next.service
                    && (other.share - next.share)
                        .abs()
                        .max((other.share_before - next.share_before).abs())
                        <= SAME_SHARE
            };
            if shown.len() < MAX_SHOWN && !shown.iter().any(is_same) {
                shown.push(next);
            }
        }
        shown
    }
}
