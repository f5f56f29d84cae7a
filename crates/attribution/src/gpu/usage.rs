//! Each GPU's samples beside the traced work on it.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_telemetry::stats::{IntervalSet, median, union};
use gpublame_telemetry::time::{MINUTE, SECOND, Window};
use gpublame_telemetry::xid;
use gpublame_trace::{GpuInventory, Name};
use rustc_hash::FxHashMap;

use super::{Fleet, GpuReference, Reading, Readings, SampleStats, UtilisationFit};
use crate::replicas::ReplicaCalls;
use crate::rules::FailedGpu;

#[derive(Default)]
struct Gpu<'a> {
    traced: IntervalSet,
    sampled: IntervalSet,
    readings: Readings<'a>,
    xids: Vec<(i64, u32)>,
}

/// The GPUs of an hour and of the hours beside it.
pub struct GpuUsage<'a> {
    fleets: Vec<&'a Fleet>,
    pub(crate) inventory: &'a GpuInventory,
    pub(super) references: &'a BTreeMap<Name, GpuReference>,
    gpus: FxHashMap<Name, Gpu<'a>>,
    nothing: Gpu<'a>,
    /// The pods that traces come from.
    pub(crate) traced_pods: BTreeSet<Name>,
}

impl<'a> GpuUsage<'a> {
    pub fn new(
        fleets: Vec<&'a Fleet>,
        inventory: &'a GpuInventory,
        references: &'a BTreeMap<Name, GpuReference>,
        work: &ReplicaCalls,
    ) -> Self {
        let mut users: FxHashMap<&Name, Vec<_>> =
            fleets.iter().flat_map(|fleet| fleet.gpus.keys()).map(|name| (name, vec![])).collect();
        for replica in &work.replicas {
            replica.join.gpus.iter().for_each(|name| users.entry(name).or_default().push(replica));
        }
        let gpus = users.into_iter().map(|(name, users)| {
            let calls = users.iter().flat_map(|replica| work.calls_of(replica));
            let series = || fleets.iter().filter_map(|&fleet| fleet.gpus.get(name));
            let runs =
                series().flat_map(|series| series.times.chunk_by(|a, b| b - a <= 2 * MINUTE));
            let readings = Readings::of(series());
            let gpu = Gpu {
                // With its length known, the set takes no more room than it needs.
                traced: union(Vec::from_iter(calls.map(|call| call.on_gpu)).into_iter()),
                sampled: runs
                    .map(|times| (times[0] - MINUTE, times[times.len() - 1] + MINUTE + 1))
                    .collect(),
                xids: readings.xids(),
                readings,
            };
            (name.clone(), gpu)
        });
        GpuUsage {
            gpus: gpus.collect(),
            traced_pods: work
                .replicas
                .iter()
                .filter_map(|replica| replica.site.pod.clone())
                .collect(),
            nothing: Gpu::default(),
            fleets,
            inventory,
            references,
        }
    }

    fn gpu(&self, name: &str) -> &Gpu<'a> {
        self.gpus.get(name).unwrap_or(&self.nothing)
    }

    pub fn readings(&self, gpu: &str) -> &Readings<'a> {
        &self.gpu(gpu).readings
    }

    /// See [`Readings::xids`].
    pub(crate) fn xids(&self, gpu: &str) -> &[(i64, u32)] {
        &self.gpu(gpu).xids
    }

    /// The last XID code that first showed in a window.
    pub(crate) fn xid_in(&self, gpu: &str, window: Window) -> Option<u32> {
        self.xids(gpu).iter().rfind(|(time_ns, _)| window.contains(*time_ns)).map(|(_, code)| *code)
    }

    /// A replica's GPU, if it reported a fault of its own in a window.
    pub(crate) fn failed(&self, replica: &Name, gpu: &Name, window: Window) -> Option<FailedGpu> {
        let code = self.xid_in(gpu, window).filter(|&code| xid::is_gpu_fault(code))?;
        Some(FailedGpu {
            replica: replica.clone(),
            gpu: gpu.clone(),
            label: self.inventory.label(gpu),
            code,
        })
    }

    pub fn fleets(&self) -> &[&'a Fleet] {
        &self.fleets
    }

    /// The times within a minute of one of the GPU's samples.
    pub fn sampled(&self, gpu: &str) -> &IntervalSet {
        &self.gpu(gpu).sampled
    }

    /// When traced calls were on the GPU.
    pub fn traced(&self, gpu: &str) -> &IntervalSet {
        &self.gpu(gpu).traced
    }

    /// The share of a sample's second in which a traced call was on the GPU.
    pub fn traced_share(&self, gpu: &str, sample: &Reading) -> f64 {
        self.traced(gpu).share_of(sample.time_ns - SECOND, sample.time_ns)
    }

    fn usual(&self, gpu: &str) -> Option<&SampleStats> {
        self.references.get(gpu).map(|reference| &reference.usual)
    }

    /// The usual busy clock of the other GPUs of the same kind.
    pub(super) fn peers_clock(&self, gpu: &str) -> Option<f64> {
        let card = self.inventory.gpus.get(gpu)?.identity.card.as_ref()?;
        let peers = self
            .references
            .iter()
            .filter(|(name, own)| ***name != *gpu && own.card.as_ref() == Some(card));
        median(peers.filter_map(|(_, peer)| peer.usual.high_clock_mhz))
    }

    /// How its utilisation follows traced work while nothing is wrong with it.
    pub fn usual_fit(&self, gpu: &str) -> Option<UtilisationFit> {
        self.usual(gpu)?.fit()
    }

    /// Whether far more work runs on the GPU than traces show, as when they are sampled.
    pub fn is_mostly_untraced(&self, gpu: &str) -> bool {
        self.usual(gpu).is_some_and(SampleStats::is_mostly_untraced)
    }

    /// Whether the GPU's utilisation bears out that the calls ran on it, if the samples can tell.
    pub fn follows_the_calls(&self, gpu: &str) -> Option<bool> {
        self.usual(gpu)?.follows_the_calls()
    }
}
