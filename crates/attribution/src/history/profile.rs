//! What is kept of an hour: a few rows for each pool.
//!
//! A profile holds names of infrastructure and of operations, and figures. It holds no trace id and no
//! value of a span's attribute. Profiles are stored for good, so these types are part of the store's
//! format: a change to them needs a new [`Profile::FORMAT`] and a reader for the old one. A query
//! reads thousands of them, so they are small in memory too.

use std::sync::Arc;

use gpublame_telemetry::stats::quantile;
use gpublame_telemetry::time::Window;
use gpublame_trace::Name;
use serde::{Deserialize, Serialize};

use super::Level;
use crate::gpu::SampleStats;
use crate::release::Release;
use crate::site::{Cohort, PoolId};
use crate::traces::SpanClass;

/// No one time counts in a mean for more than this many times the median.
const MAX_RATIO: f64 = 20.0;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Profile {
    /// From the start of the hour's first trace to that of its last.
    pub(super) seen: Option<Window>,
    pub(super) replicas: Vec<ReplicaProfile>,
    pub(super) growth: Vec<Growth>,
    pub(super) loads: Vec<LoadProfile>,
    pub(super) spans: Vec<SpanProfile>,
    /// For each site, how long its traces with a model call took.
    pub(super) verifications: Vec<(Name, Times)>,
    pub(super) versions: Vec<Version>,
    pub(super) xids: Vec<Xid>,
}

impl Profile {
    pub const FORMAT: u32 = 1;
}

/// Some times, in milliseconds.
#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
pub struct Times {
    pub count: u32,
    /// The time that a sixth of them stay below.
    pub low: f32,
    pub median: f32,
    /// The deviation of their logarithms, judged from the middle two thirds.
    pub spread: f32,
    pub mean: f32,
    pub deviation: f32,
}

impl Times {
    /// It reorders `times`.
    pub fn of(times: &mut [f32]) -> Times {
        let [low, median, high] =
            [0.16, 0.5, 0.84].map(|share| quantile(times, share).unwrap_or_default());
        let bounded = || times.iter().map(|&ms| f64::from(ms).min(MAX_RATIO * median));
        let count = times.len().max(1) as f64;
        let mean = bounded().sum::<f64>() / count;
        let variance = bounded().map(|ms| (ms - mean).powi(2)).sum::<f64>() / count;
        Times {
            count: times.len() as u32,
            low: low as f32,
            median: median as f32,
            spread: if low > 0.0 { ((high / low).ln() / 2.0) as f32 } else { 0.0 },
            mean: mean as f32,
            deviation: variance.sqrt() as f32,
        }
    }

    pub fn level(self) -> Level {
        Level { ms: self.median.into(), spread: self.spread.into(), count: self.count as usize }
    }
}

/// Calls that should take the same time: a healthy T4 is slower than an A10.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct WorkKind {
    pub pool: PoolId,
    pub card: Option<Name>,
    /// The name of the calls' span.
    pub entry: Option<Name>,
    /// Spans tell GPU work from host work.
    pub split: bool,
}

/// Whose calls a [`ReplicaProfile`] has.
#[derive(Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ReplicaKey {
    pub kind: WorkKind,
    pub release: Release,
    /// It is None in a stored profile. See [`crate::replicas::group`].
    pub group: Option<Name>,
    pub name: Name,
    pub process: String,
    pub service: Name,
    pub stage: Name,
}

/// One replica's calls of one kind and release.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReplicaProfile {
    pub key: Arc<ReplicaKey>,
    /// How many calls each stands for, as its trace states.
    pub weight: f32,
    /// No wait can hide in the calls' work.
    pub is_timed: bool,
    /// Two of its batches were on the GPU at once.
    pub overlaps: bool,
    /// Only an index ties it to its GPU.
    pub is_joined_by_index: bool,
    /// A healthy hour has one.
    pub stretches: Box<[Stretch]>,
}

/// A time in which a replica's work kept one level.
#[derive(Debug, Serialize, Deserialize)]
pub struct Stretch {
    pub during: Window,
    /// The usual size of its batches. The times are those of such a batch.
    pub batch: f32,
    pub host: Times,
    /// GPU work with no other traced call on the GPU, or all work where spans do not divide it.
    pub gpu: Times,
    /// In its calmer minutes: the wait, and how many times as long GPU work took for sharing the GPU.
    pub wait_ms: f32,
    pub sharing: f32,
    /// Each GPU that the replica may have been on.
    pub gpus: Box<[GpuStretch]>,
}

#[derive(Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GpuKey {
    pub name: Name,
    pub label: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GpuStretch {
    pub key: Arc<GpuKey>,
    pub stats: PackedStats,
}

/// [`SampleStats`] in less than half their room. Those of most hours are never looked at.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(from = "SampleStats", into = "SampleStats")]
pub struct PackedStats(Box<[u8]>);

impl PackedStats {
    pub fn unpacked(&self) -> SampleStats {
        postcard::from_bytes(&self.0).unwrap_or_default()
    }
}

impl From<SampleStats> for PackedStats {
    fn from(stats: SampleStats) -> Self {
        let room = Vec::with_capacity(size_of::<SampleStats>());
        PackedStats(postcard::to_extend(&stats, room).unwrap_or_default()[..].into())
    }
}

impl From<PackedStats> for SampleStats {
    fn from(packed: PackedStats) -> Self {
        packed.unpacked()
    }
}

/// What each further call adds to a batch's host work and to its GPU work, as a share of the first.
#[derive(Debug, Serialize, Deserialize)]
pub struct Growth {
    pub kind: WorkKind,
    pub shares: [f32; 2],
    /// How much the hour's batches differed in size.
    pub support: f32,
}

/// What was asked of a pool.
#[derive(Debug, Serialize, Deserialize)]
pub struct LoadProfile {
    pub pool: PoolId,
    pub stage: Name,
    pub service: Name,
    /// How many requests each stands for, as its trace states.
    pub weight: f32,
    /// From its first request to its last.
    pub seen: Window,
    /// One for each minute of the hour.
    pub minutes: Arc<[Minute]>,
    /// How many replicas may have been serving when most of its calls came.
    pub replicas: u32,
}

/// Counts of stored traces and calls.
#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
pub struct Minute {
    pub requests: u32,
    pub first_attempts: u32,
    /// The replicas that surely served, since they had calls before it and after it.
    pub replicas: u32,
}

/// Spans that should take the same time.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SpanKind {
    pub stage: Name,
    pub service: Name,
    pub name: Name,
    pub is_leaf: bool,
    pub is_hop: bool,
    pub is_outgoing: bool,
}

impl SpanKind {
    pub fn of(class: &SpanClass) -> SpanKind {
        SpanKind {
            stage: class.stage.clone(),
            service: class.operation.service.clone(),
            name: class.operation.name.clone(),
            is_leaf: class.is_leaf,
            is_hop: class.is_hop,
            is_outgoing: class.is_outgoing,
        }
    }
}

/// Which spans a [`SpanProfile`] has.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SpanKey {
    pub cohort: Cohort,
    pub kind: SpanKind,
    /// For a hop, the replica that it leads to, with that replica's service.
    pub callee: Option<(Name, Name)>,
}

/// The spans of one kind.
#[derive(Debug, Serialize, Deserialize)]
pub struct SpanProfile {
    pub key: Arc<SpanKey>,
    /// The spans are in traces with a model call, and are no part of one.
    pub is_beside_models: bool,
    /// Their self times.
    pub stretches: Box<[(Window, Times)]>,
    /// The durations of those with children.
    pub durations: Box<[(Window, Times)]>,
}

/// A version of a service, and when the hour first shows it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Version {
    pub site: Name,
    pub service: Name,
    pub version: Name,
    pub first_ns: i64,
}

/// A fault that a GPU reported of itself.
#[derive(Debug, Serialize, Deserialize)]
pub struct Xid {
    pub gpu: Name,
    pub time_ns: i64,
    pub code: u32,
}
