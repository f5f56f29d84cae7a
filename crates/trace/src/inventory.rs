//! The inventory of GPUs and their pods, and the join of a model call to the GPU that it ran on.

use std::collections::BTreeMap;

use gpublame_telemetry::GpuId;
use gpublame_telemetry::conventions::canonical_uuid;
use gpublame_telemetry::time::{HOUR, MINUTE};
use serde::{Deserialize, Serialize};

use crate::{Name, ReplicaId};

/// Through a gap in the samples, a pod is taken to keep its GPU for this long.
const MEMORY_NS: i64 = 2 * HOUR;

/// Everything that samples say about which GPU they come from.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Identity {
    pub id: GpuId,
    pub card: Option<Name>,
}

impl Identity {
    /// `host/index` where both are known, which people find easier than a UUID.
    pub fn label(&self) -> Option<String> {
        self.id.index.and(GpuId { uuid: None, ..self.id.clone() }.name())
    }

    /// Adds what another source knows. The result is the same in any order.
    pub fn merge(&mut self, other: &Identity) {
        let (ours, theirs) = (std::mem::take(&mut self.id), other.id.clone());
        // A source that knows the index runs on the host, and wins. A worker may report its pod as the host.
        let place = |host: Option<String>, index: Option<u32>| {
            (host.is_some(), index.is_some(), host, index)
        };
        let (_, _, host, index) =
            place(ours.host, ours.index).max(place(theirs.host, theirs.index));
        self.id =
            GpuId { uuid: ours.uuid.max(theirs.uuid), host, index, mig: ours.mig.max(theirs.mig) };
        self.card = self.card.take().max(other.card.clone());
    }
}

/// A pod's use of a GPU, from the first sample that shows it to the last.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct PodAllocation {
    pub pod: Name,
    pub start_ns: i64,
    pub end_ns: i64,
}

impl PodAllocation {
    /// A pod that is not seen on a GPU for this long has released it.
    pub const LONGEST_GAP_NS: i64 = 5 * MINUTE;
}

/// One GPU, with the pods that were allocated to it.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Device {
    pub identity: Identity,
    /// The times of its first and last samples.
    pub seen: (i64, i64),
    pub holds: Vec<PodAllocation>,
}

/// The GPUs that were seen in some time range.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct GpuInventory {
    /// The GPUs by name.
    pub gpus: BTreeMap<Name, Device>,
}

/// Which evidence joined a call to its GPU, strongest first.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum JoinedBy {
    /// The span's `gpu.uuid`.
    Uuid,
    /// The pod, which the samples show on the GPU.
    Pod,
    /// Host and index. A process's index need not be the host's, so this is weak.
    HostAndIndex,
    /// The host, which has no other GPU.
    OnlyGpu,
    /// The host, which has several.
    Host,
    /// A rule of the config.
    Config,
    /// Nothing joined it to a GPU.
    #[default]
    None,
}

impl JoinedBy {
    /// The name in tables.
    pub fn name(self) -> &'static str {
        match self {
            JoinedBy::Uuid => "uuid",
            JoinedBy::Pod => "pod",
            JoinedBy::HostAndIndex => "host_and_index",
            JoinedBy::OnlyGpu => "only_gpu",
            JoinedBy::Host => "host",
            JoinedBy::Config => "config",
            JoinedBy::None => "none",
        }
    }
}

/// The GPUs that a call may have run on.
#[derive(Debug, Default, Clone, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub struct Join {
    pub gpus: Vec<Name>,
    pub by: JoinedBy,
}

impl Join {
    /// The GPU, if there is just one.
    pub fn gpu(&self) -> Option<&Name> {
        self.gpus.first().filter(|_| self.gpus.len() == 1)
    }
}

fn distance((start, end): (i64, i64), time_ns: i64) -> i64 {
    (start - time_ns).max(time_ns - end).max(0)
}

/// `node-1` and `NODE-1.example.com` are one host.
fn same_host(a: &str, b: &str) -> bool {
    let is_short_for = |short: &str, long: &str| {
        long.as_bytes().get(short.len()) == Some(&b'.')
            && long[..short.len()].eq_ignore_ascii_case(short)
            && !short.contains('.')
    };
    a.eq_ignore_ascii_case(b) || is_short_for(a, b) || is_short_for(b, a)
}

impl Device {
    /// Adds an allocation, in time order. It extends the pod's last one, unless a sample between them lacked the pod.
    pub fn add(&mut self, allocation: PodAllocation) {
        self.hold(&allocation.pod, allocation.start_ns, allocation.end_ns);
    }

    /// The same, but the pod's name is copied only for a new allocation.
    pub fn hold(&mut self, pod: &str, start_ns: i64, end_ns: i64) {
        let ends = self.holds.iter().rev().take(64).map(|held| held.end_ns);
        let latest = ends.filter(|&end| end < start_ns).max();
        let goes_on = |held: &&mut PodAllocation| {
            Some(held.end_ns) == latest
                && *held.pod == *pod
                && start_ns - held.end_ns <= PodAllocation::LONGEST_GAP_NS
        };
        match self.holds.iter_mut().rev().take(64).find(goes_on) {
            Some(held) => held.end_ns = end_ns,
            None => self.holds.push(PodAllocation { pod: pod.into(), start_ns, end_ns }),
        }
    }
}

impl GpuInventory {
    /// Adds the inventory of a later hour.
    pub fn extend(&mut self, later: &GpuInventory) {
        for (name, theirs) in &later.gpus {
            let ours = self
                .gpus
                .entry(name.clone())
                .or_insert_with(|| Device { seen: theirs.seen, ..Default::default() });
            ours.identity.merge(&theirs.identity);
            ours.seen.1 = theirs.seen.1;
            theirs.holds.iter().for_each(|held| ours.hold(&held.pod, held.start_ns, held.end_ns));
        }
    }

    /// The name that people know a GPU by.
    pub fn label(&self, gpu: &str) -> String {
        self.gpus
            .get(gpu)
            .and_then(|device| device.identity.label())
            .unwrap_or_else(|| gpu.to_owned())
    }

    /// The kind of card, if all GPUs of the join are of the same kind.
    pub fn card(&self, join: &Join) -> Option<Name> {
        let mut cards = join
            .gpus
            .iter()
            .map(|gpu| self.gpus.get(gpu).and_then(|device| device.identity.card.as_ref()));
        let first = cards.next()?;
        first.filter(|_| cards.all(|card| card == first)).cloned()
    }

    /// The GPU that a replica names by its UUID. This join does not depend on the time.
    pub fn by_uuid(&self, replica: &ReplicaId) -> Option<Join> {
        let uuid = replica.gpu_uuid.as_ref().filter(|&uuid| self.gpus.contains_key(uuid))?;
        Some(Join { gpus: vec![uuid.clone()], by: JoinedBy::Uuid })
    }

    /// The GPUs that a call may have run on, by the strongest evidence available.
    pub fn join(&self, replica: &ReplicaId, time_ns: i64) -> Join {
        if let Some(join) = self.by_uuid(replica) {
            return join;
        }
        let one = |gpu: Name, by| Join { gpus: vec![gpu], by };
        let some = |gpus: Vec<Name>, by| (!gpus.is_empty()).then_some(Join { gpus, by });
        // In a pod, `host.name` is the pod's name.
        let pod = replica.pod.as_ref().or(replica.host.as_ref());
        let held = pod.map(|pod| self.held_by(pod, time_ns)).unwrap_or_default();
        let on_host =
            replica.host.as_ref().map(|host| self.on_host(host, time_ns)).unwrap_or_default();
        let id = |gpu: &Name| &self.gpus[gpu].identity.id;
        let indexed: Vec<Name> = on_host
            .iter()
            .filter(|gpu| replica.gpu_index == Some(id(gpu).index.unwrap_or(0)))
            .cloned()
            .collect();

        if let Some(uuid) = &replica.gpu_uuid {
            // The samples may know the card as slices, or by no UUID. One with another UUID is not it,
            // unless it is a slice, which has a UUID of its own beside its card's.
            let could_be = |gpu: &Name| {
                let may_be_a_slice = uuid.starts_with("MIG-") || id(gpu).mig.is_some();
                id(gpu).uuid.as_ref().is_none_or(|known| **known == **uuid || may_be_a_slice)
            };
            let only = if on_host.len() == 1 { on_host } else { vec![] };
            let slices = self
                .gpus
                .keys()
                .filter(|gpu| id(gpu).uuid.as_deref() == Some(uuid))
                .cloned()
                .collect();
            let ways = [
                (held, JoinedBy::Pod),
                (slices, JoinedBy::Uuid),
                (indexed, JoinedBy::HostAndIndex),
                (only, JoinedBy::OnlyGpu),
            ];
            let found = ways
                .into_iter()
                .find_map(|(gpus, by)| some(gpus.into_iter().filter(could_be).collect(), by));
            return found.unwrap_or_else(|| one(uuid.clone(), JoinedBy::Uuid));
        }
        let unseen = || {
            let id = GpuId {
                host: Some(replica.host.as_ref()?.to_string()),
                index: Some(replica.gpu_index?),
                ..Default::default()
            };
            Some(one(id.name()?.into(), JoinedBy::HostAndIndex))
        };
        let configured = || Some(one(self.named(replica.mapped_gpu.as_ref()?), JoinedBy::Config));
        // If the samples name pods but never this one, the host's GPUs belong to other workloads.
        let may_be_here =
            replica.pod.is_none() || on_host.iter().all(|gpu| self.gpus[gpu].holds.is_empty());
        (some(held, JoinedBy::Pod).or_else(|| some(indexed, JoinedBy::HostAndIndex)))
            .or_else(|| {
                (on_host.len() == 1 && replica.gpu_index.is_none())
                    .then(|| one(on_host[0].clone(), JoinedBy::OnlyGpu))
            })
            .or_else(configured)
            .or_else(unseen)
            .or_else(|| some(on_host, JoinedBy::Host).filter(|_| may_be_here))
            .unwrap_or_default()
    }

    /// Whether a label proves that a replica uses a GPU. Merely sharing a host with one does not.
    pub fn shows_holding(&self, replica: &ReplicaId, time_ns: i64) -> bool {
        !matches!(
            self.join(replica, time_ns).by,
            JoinedBy::OnlyGpu | JoinedBy::Host | JoinedBy::None
        )
    }

    /// The name of the GPU that a user wrote as a UUID or as `host/index`.
    pub fn named(&self, text: &str) -> Name {
        if let Some((name, _)) =
            self.gpus.get_key_value(text).filter(|(_, device)| device.identity.id.uuid.is_some())
        {
            return name.clone();
        }
        let labelled =
            self.gpus.iter().find(|(_, device)| device.identity.label().as_deref() == Some(text));
        labelled.map_or_else(|| canonical_uuid(text).into(), |(name, _)| name.clone())
    }

    /// The GPUs that the pod held at that time, or else nearest to it.
    fn held_by(&self, pod: &str, time_ns: i64) -> Vec<Name> {
        let away = |device: &Device| {
            device
                .holds
                .iter()
                .filter(|allocation| *allocation.pod == *pod)
                .map(|allocation| distance((allocation.start_ns, allocation.end_ns), time_ns))
                .min()
        };
        let found: Vec<(i64, &Name)> =
            self.gpus.iter().filter_map(|(name, device)| Some((away(device)?, name))).collect();
        let nearest = found.iter().map(|(away, _)| *away).min().filter(|&away| away <= MEMORY_NS);
        // The GPUs of one scrape are stamped a few milliseconds apart.
        let is_near = |away: i64| nearest.is_some_and(|nearest| away <= nearest + MINUTE / 60);
        found.into_iter().filter(|(away, _)| is_near(*away)).map(|(_, name)| name.clone()).collect()
    }

    /// A host's GPUs. Where a card was replaced, only the one in place at `time_ns` is given.
    fn on_host(&self, host: &str, time_ns: i64) -> Vec<Name> {
        let mut slots: BTreeMap<_, (i64, &Name)> = BTreeMap::new();
        for (name, device) in &self.gpus {
            let id = &device.identity.id;
            if id.host.as_ref().is_some_and(|known| same_host(known, host)) {
                let candidate = (distance(device.seen, time_ns), name);
                let slot = slots
                    .entry((id.index, id.mig, id.index.is_none().then_some(name)))
                    .or_insert(candidate);
                *slot = candidate.min(*slot);
            }
        }
        slots.into_values().map(|(_, name)| name.clone()).collect()
    }
}
