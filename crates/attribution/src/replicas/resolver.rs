//! Finds each call's replica and kind.

use crate::site::{PoolId, site_of};
use std::collections::BTreeMap;
use std::sync::OnceLock;

use gpublame_telemetry::time::MINUTE;
use rustc_hash::FxHashMap;

use gpublame_trace::{GpuInventory, Join, JoinedBy, Name, ReplicaId};
use index_vec::IndexVec;

use super::{CallKind, Replica};
use crate::gpu::Placement;
use crate::release::Release;
use crate::traces::{Call, HourTraces};
use gpublame_pool::ReplicaIndex;

/// Pods keep their GPUs for minutes at least, so a join holds for this long.
const JOIN_NS: i64 = MINUTE / 6;

/// A process is known by its site, name, service, instance and GPUs.
type ProcessKey = (Name, Name, Name, Option<Name>, Vec<Name>);

/// What is known of one of an hour's sites.
struct AtSite {
    /// Its GPU does not depend on the time.
    is_timeless: bool,
    /// The moment, class, resource and kind of its last call. The next one mostly has the same.
    last: Option<(i64, u32, u32, u32)>,
}

pub struct ReplicaResolver<'a> {
    inventory: &'a GpuInventory,
    placement: &'a Placement,
    pub replicas: IndexVec<ReplicaIndex, Replica>,
    pub kinds: Vec<CallKind>,
    replica_ids: BTreeMap<(Name, ReplicaId, Vec<Name>), ReplicaIndex>,
    processes: BTreeMap<ProcessKey, ReplicaIndex>,
    /// These three are of the hour at hand.
    sites: Vec<AtSite>,
    joined: FxHashMap<(u32, u32, i64), ReplicaIndex>,
    kind_indexes: FxHashMap<(ReplicaIndex, [u32; 3], Option<Name>), u32>,
}

impl<'a> ReplicaResolver<'a> {
    pub fn new(inventory: &'a GpuInventory, placement: &'a Placement) -> Self {
        let (replicas, kinds, replica_ids, processes, sites, joined, kind_indexes) =
            Default::default();
        ReplicaResolver {
            inventory,
            placement,
            replicas,
            kinds,
            replica_ids,
            processes,
            sites,
            joined,
            kind_indexes,
        }
    }

    /// Turns to the calls of another hour.
    pub fn begin(&mut self, hour: &HourTraces) {
        let is_timeless =
            |site| self.inventory.gpus.is_empty() || self.inventory.by_uuid(site).is_some();
        let at_site = |site| AtSite { is_timeless: is_timeless(site), last: None };
        self.sites = hour.sites.iter().map(at_site).collect();
        self.joined.clear();
        self.kind_indexes.clear();
    }

    /// A call's index among the kinds.
    #[inline]
    pub fn kind(&mut self, hour: &HourTraces, call: &Call, group: &Option<Name>) -> u32 {
        let site = &self.sites[call.site as usize];
        let moment = if site.is_timeless { 0 } else { call.start_ns / JOIN_NS };
        match site.last {
            Some((then, class, resource, kind))
                if (then, class, resource) == (moment, call.class, call.resource)
                    && self.kinds[kind as usize].group == *group =>
            {
                kind
            }
            _ => self.look_up(hour, call, moment, group),
        }
    }

    fn look_up(
        &mut self,
        hour: &HourTraces,
        call: &Call,
        moment: i64,
        group: &Option<Name>,
    ) -> u32 {
        let site = hour.site(call.site);
        let replica = *self.joined.entry((call.site, call.resource, moment)).or_insert_with(|| {
            let pool = PoolId {
                site: site_of(&hour.labels[call.resource as usize]),
                model: site.model.clone().unwrap_or_default(),
            };
            let by_labels = self.inventory.join(site, call.start_ns);
            let is_sampled =
                by_labels.gpu().is_some_and(|gpu| self.inventory.gpus.contains_key(gpu));
            let matched = self.placement.gpus.get(&site.without_call()).filter(|_| !is_sampled);
            let join = matched
                .map_or(by_labels, |gpu| Join { gpus: vec![gpu.clone()], by: JoinedBy::None });
            let site = ReplicaId { version: None, entry: None, ..site.clone() };
            *self
                .replica_ids
                .entry((pool.site.clone(), site.clone(), join.gpus.clone()))
                .or_insert_with(|| {
                    let (id, name) = (self.replicas.next_idx(), Name::from(site.replica()));
                    let key = (
                        pool.site.clone(),
                        name.clone(),
                        site.service.clone(),
                        site.instance.clone(),
                        join.gpus.clone(),
                    );
                    self.replicas.push(Replica {
                        process: if site.is_one_machine() {
                            *self.processes.entry(key).or_insert(id)
                        } else {
                            id
                        },
                        model: pool.model.clone(),
                        pool,
                        pool_index: 0,
                        card: self.inventory.card(&join),
                        name,
                        site,
                        join,
                        is_joined_by_behaviour: matched.is_some(),
                        calls: vec![],
                        busy: OnceLock::new(),
                        overlaps: false,
                        has_batches: false,
                        longest_gap_ns: 0,
                        longest_work_ns: 0,
                        has_long_gaps: false,
                    })
                })
        });
        let key = (replica, [call.site, call.class, call.resource], group.clone());
        let kind = *self.kind_indexes.entry(key).or_insert_with(|| {
            self.kinds.push(CallKind {
                replica,
                stage: hour.stage_of(call).clone(),
                release: Release::of(site, &hour.labels[call.resource as usize]),
                entry: site.entry.clone(),
                group: group.clone(),
                calls: 0,
            });
            self.kinds.len() as u32 - 1
        });
        self.sites[call.site as usize].last = Some((moment, call.class, call.resource, kind));
        kind
    }
}
