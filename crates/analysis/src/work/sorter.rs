//! Finds each call's replica and kind.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use gpublame_telemetry::time::MINUTE;
use rustc_hash::FxHashMap;

use super::{CallKind, Replica};
use crate::gpu::{Join, JoinedBy, Placement, Roster};
use crate::reduce::{Call, Hour, Name, Site};

/// Pods keep their GPUs for minutes at least, so a join holds for this long.
const JOIN_NS: i64 = MINUTE / 6;

/// What is known of one of an hour's sites.
struct AtSite {
    /// Its GPU does not depend on the time.
    is_timeless: bool,
    /// The moment, step and kind of its last call. The next one mostly has the same.
    last: Option<(i64, u32, u32)>,
}

pub struct Sorter<'a> {
    roster: &'a Roster,
    placement: &'a Placement,
    pub replicas: Vec<Replica>,
    pub kinds: Vec<CallKind>,
    replica_places: BTreeMap<(Site, Vec<Name>), usize>,
    /// These three are of the hour at hand.
    sites: Vec<AtSite>,
    joined: FxHashMap<(u32, i64), usize>,
    kind_places: FxHashMap<(usize, u32, u32, Option<Name>), u32>,
}

impl<'a> Sorter<'a> {
    pub fn new(roster: &'a Roster, placement: &'a Placement) -> Self {
        let (replicas, kinds, replica_places, sites, joined, kind_places) = Default::default();
        Sorter { roster, placement, replicas, kinds, replica_places, sites, joined, kind_places }
    }

    /// Turns to the calls of another hour.
    pub fn begin(&mut self, hour: &Hour) {
        let is_timeless = |site| self.roster.gpus.is_empty() || self.roster.by_uuid(site).is_some();
        let at_site = |site| AtSite { is_timeless: is_timeless(site), last: None };
        self.sites = hour.sites.iter().map(at_site).collect();
        self.joined.clear();
        self.kind_places.clear();
    }

    /// A call's place among the kinds.
    #[inline]
    pub fn kind(&mut self, hour: &Hour, call: &Call, group: &Option<Name>) -> u32 {
        let site = &self.sites[call.site as usize];
        let moment = if site.is_timeless { 0 } else { call.start_ns / JOIN_NS };
        match site.last {
            Some((then, step, kind))
                if (then, step) == (moment, call.step)
                    && self.kinds[kind as usize].group == *group =>
            {
                kind
            }
            _ => self.look_up(hour, call, moment, group),
        }
    }

    fn look_up(&mut self, hour: &Hour, call: &Call, moment: i64, group: &Option<Name>) -> u32 {
        let site = hour.site(call.site);
        let replica = *self.joined.entry((call.site, moment)).or_insert_with(|| {
            let by_labels = self.roster.join(site, call.start_ns);
            let is_sampled = by_labels.gpu().is_some_and(|gpu| self.roster.gpus.contains_key(gpu));
            let matched = self.placement.gpus.get(&site.without_call()).filter(|_| !is_sampled);
            let join = matched
                .map_or(by_labels, |gpu| Join { gpus: vec![gpu.clone()], by: JoinedBy::None });
            let site = Site { version: None, entry: None, ..site.clone() };
            *self.replica_places.entry((site.clone(), join.gpus.clone())).or_insert_with(|| {
                self.replicas.push(Replica {
                    model: site.model.clone().unwrap_or_default(),
                    card: self.roster.card(&join),
                    name: site.replica().into(),
                    site,
                    join,
                    is_joined_by_behaviour: matched.is_some(),
                    calls: vec![],
                    busy: OnceCell::new(),
                    overlaps: false,
                });
                self.replicas.len() - 1
            })
        });
        let key = (replica, call.site, call.step, group.clone());
        let kind = *self.kind_places.entry(key).or_insert_with(|| {
            let (stage, version) = (hour.stage_of(call).clone(), site.version.clone());
            self.kinds.push(CallKind {
                replica,
                stage,
                version,
                entry: site.entry.clone(),
                group: group.clone(),
                calls: 0,
            });
            self.kinds.len() as u32 - 1
        });
        self.sites[call.site as usize].last = Some((moment, call.step, kind));
        kind
    }
}
