//! A factor that rose, and stayed there for hours or more.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_telemetry::time::{HOUR, Window};
use gpublame_trace::{Accepted, Name};
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64;

use super::Level;
use super::profile::{ReplicaProfile, SpanKind, WorkKind};
use super::steps::Step;
use crate::finding::Finding;
use crate::release::Release;
use crate::rules::Lost;
use crate::site::PoolId;

/// A change that has ended is listed if it lasted this long. A shorter one was an incident.
const LISTED_NS: i64 = 6 * HOUR;

/// One of the figures that a verification's time follows from.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub enum Factor {
    #[default]
    Requests,
    CallsEach,
    AttemptsEach,
    Replicas,
    Share,
    Work,
    HostWork,
    MeanWork,
    SelfTime,
}

impl Factor {
    /// The name that scripts see, with its unit.
    pub fn name(self) -> &'static str {
        match self {
            Factor::Requests => "verifications_a_second",
            Factor::CallsEach => "calls_each",
            Factor::AttemptsEach => "attempts_each",
            Factor::Replicas => "replicas",
            Factor::Share => "share_pct",
            Factor::Work => "work_ms",
            Factor::HostWork => "host_work_ms",
            Factor::MeanWork => "mean_work_ms",
            Factor::SelfTime => "time_ms",
        }
    }

    /// The name that people see.
    pub fn title(self) -> &'static str {
        match self {
            Factor::Requests => "verifications a second",
            Factor::CallsEach => "calls for each verification",
            Factor::AttemptsEach => "attempts for each call",
            Factor::Replicas => "replicas",
            Factor::Share => "the replica's share of the calls",
            Factor::Work => "work for a call",
            Factor::HostWork => "host work for a call",
            Factor::MeanWork => "mean work for a call",
            Factor::SelfTime => "time for a call",
        }
    }

    /// A value of it, with its unit.
    pub fn in_words(self, value: f64) -> String {
        match self {
            Factor::Requests | Factor::CallsEach | Factor::AttemptsEach => format!("{value:.2}"),
            Factor::Replicas => format!("{value:.0}"),
            Factor::Share => format!("{value:.0}%"),
            _ => gpublame_telemetry::text::millis(value),
        }
    }
}

/// The calls or spans that a change is of.
#[derive(Debug, Clone, Serialize)]
pub enum Target {
    /// The work of all replicas, or of one; in any release, or in some.
    Work {
        kind: WorkKind,
        replica: Option<Name>,
        releases: Option<BTreeSet<Release>>,
    },
    Load {
        pool: PoolId,
        lost: Lost,
    },
    /// `healthy` is the spans' level before it.
    Span {
        kind: SpanKind,
        callee: Option<Name>,
        healthy: Level,
    },
}

#[derive(Debug, Clone, Serialize)]
pub struct Change {
    /// Changes that are parts of one event have the same.
    pub id: String,
    pub site: Name,
    pub stage: Name,
    pub model: Option<Name>,
    pub service: Name,
    pub factor: Factor,
    pub target: Target,
    /// It is open-ended while the change stands.
    pub during: Window,
    /// When the event began. None if it was there in the first profile.
    pub began_ns: Option<i64>,
    pub before: f64,
    pub after: f64,
    /// By how many times it raised the factor, from each instant on. For work, the first figure is of
    /// host work and the second of GPU work. Otherwise the two are the same.
    pub(super) ratios: Vec<(i64, [f64; 2])>,
    pub is_gradual: bool,
    /// It is the new normal: it moves the reference, and is blamed for nothing.
    pub is_accepted: bool,
    /// What else changed at that time, each as a clause.
    pub with: Vec<String>,
    pub finding: Finding,
    /// For a change on several GPUs, the finding that speaks of each.
    pub finding_by_gpu: BTreeMap<Name, Finding>,
}

impl Change {
    /// A change of all of a factor, with its place and its finding left to fill in.
    pub(super) fn of(step: &Step, factor: Factor, target: Target) -> Change {
        let ratio = |log: f64| in_fiftieths((log - step.before_log).max(0.0));
        Change {
            id: String::new(),
            site: Name::default(),
            stage: Name::default(),
            model: None,
            service: Name::default(),
            factor,
            target,
            during: step.during,
            began_ns: Some(step.during.since),
            before: step.before_log.exp(),
            after: step.last_log().exp(),
            ratios: step.levels.iter().map(|&(since, log)| (since, [ratio(log); 2])).collect(),
            is_gradual: step.is_gradual,
            is_accepted: false,
            with: vec![],
            finding: Finding::unknown(String::new(), String::new()),
            finding_by_gpu: BTreeMap::new(),
        }
    }

    /// See `ratios`. None outside its time.
    pub fn ratios_at(&self, time_ns: i64) -> Option<[f64; 2]> {
        let last = self.ratios.partition_point(|(since, _)| *since <= time_ns).saturating_sub(1);
        self.during.contains(time_ns).then(|| self.ratios[last].1)
    }

    /// The instants at which it begins, moves or ends.
    pub fn edges(&self) -> impl Iterator<Item = i64> {
        self.ratios.iter().map(|(since, _)| *since).chain([self.during.since, self.during.until])
    }

    /// Its ratios for one call, or None if it is not of that call.
    pub fn work_ratios(
        &self,
        (kind, replica, release): (&WorkKind, &Name, &Release),
        time_ns: i64,
    ) -> Option<[f64; 2]> {
        let Target::Work { kind: own, replica: only, releases } = &self.target else { return None };
        self.ratios_at(time_ns).filter(|_| {
            own == kind
                && only.as_ref().is_none_or(|only| only == replica)
                && releases.as_ref().is_none_or(|releases| releases.contains(release))
        })
    }

    /// By how many times it raised the GPU time that a replica's calls took together.
    pub(super) fn gpu_time_ratio(&self, replica: &ReplicaProfile, time_ns: i64) -> Option<f64> {
        let ratios = match &self.target {
            Target::Load { pool, .. } if self.factor != Factor::Replicas => {
                self.ratios_at(time_ns).filter(|_| *pool == replica.key.kind.pool)
            }
            _ => self
                .work_ratios((&replica.key.kind, &replica.key.name, &replica.key.release), time_ns),
        };
        // Work that left its GPU idle took none of its time.
        ratios.map(|[_, gpu]| gpu).filter(|_| self.finding.cause != crate::Cause::NotGpu)
    }

    pub fn pool(&self) -> Option<&PoolId> {
        match &self.target {
            Target::Work { kind, .. } => Some(&kind.pool),
            Target::Load { pool, .. } => Some(pool),
            Target::Span { .. } => None,
        }
    }

    pub fn replica(&self) -> Option<&Name> {
        match &self.target {
            Target::Work { replica, .. } => replica.as_ref(),
            Target::Span { callee, .. } => callee.as_ref(),
            Target::Load { .. } => self.finding.replica.as_ref(),
        }
    }

    /// Whether it is one to tell people of: a rise that was judged to be no mere effect of load, and that stands or lasted.
    pub fn is_listed(&self) -> bool {
        let is_a_rise = self.ratios.iter().any(|(_, ratios)| ratios[0] > 1.0 || ratios[1] > 1.0);
        is_a_rise
            && !self.finding.rule.is_empty()
            && !self.finding.follows_from_load
            && self.during.length() >= LISTED_NS
            && (self.began_ns.is_some() || self.finding.reason.is_some())
    }

    pub(super) fn is_covered_by(&self, accepted: &Accepted) -> bool {
        let mut names = self.model.iter().chain([&self.stage, &self.service]);
        self.during.since < accepted.before_ns && names.any(|name| **name == *accepted.name)
    }

    /// The part of it that bears on a window, which stays the same as later hours come.
    pub(super) fn within(&self, window: Window) -> Change {
        let first =
            self.ratios.partition_point(|(since, _)| *since <= window.since).saturating_sub(1);
        let end = self.ratios.partition_point(|(since, _)| *since < window.until).max(first + 1);
        let ratios = self.ratios[first..end].to_vec();
        let during = Window { until: self.during.until.min(window.until), ..self.during };
        Change { during, ratios, after: 0.0, is_gradual: false, ..self.clone() }
    }

    /// Whether it is the same event as an earlier change, seen in another kind of call or under a new name.
    fn goes_on_from(&self, earlier: &Change) -> bool {
        let together = self.during.since - earlier.during.since <= HOUR;
        let follows = self.during.since.abs_diff(earlier.during.until) <= HOUR as u64;
        let is_same_place = match (self.replica(), earlier.replica()) {
            (None, None) => together || follows,
            (Some(own), Some(other)) => {
                let is_same_gpu =
                    self.finding.gpu.is_some() && self.finding.gpu == earlier.finding.gpu;
                (own == other && together) || (is_same_gpu && follows)
            }
            _ => follows,
        };
        is_same_place
            && (&self.site, &self.model, &self.service)
                == (&earlier.site, &earlier.model, &earlier.service)
            && self.finding.reason == earlier.finding.reason
    }
}

/// Rounds a ratio, given by its logarithm, to steps of 2%, so that one more hour of data seldom moves it.
pub(super) fn in_fiftieths(log: f64) -> f64 {
    ((log * 50.0).round() / 50.0).exp()
}

/// Gives each change its id. One that goes on from an earlier change takes that one's id and beginning.
pub(super) fn relate(changes: &mut [Change]) {
    let mut order = Vec::from_iter(0..changes.len());
    order.sort_by_key(|&at| changes[at].during.since);
    for (turn, &at) in order.iter().enumerate() {
        let own = &changes[at];
        let earlier = order[..turn]
            .iter()
            .map(|&other| &changes[other])
            .find(|other| own.goes_on_from(other));
        let (id, began_ns) =
            earlier.map(|other| (other.id.clone(), other.began_ns)).unwrap_or_else(|| {
                let key =
                    (&own.site, &own.stage, &own.service, &own.model, own.replica(), own.factor);
                let hash = xxh3_64(format!("{key:?} {}", own.during.since / HOUR).as_bytes());
                (format!("{:08x}", hash as u32), own.began_ns)
            });
        changes[at].id = id;
        changes[at].began_ns = began_ns;
    }
}
