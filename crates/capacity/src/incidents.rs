//! What blame found in the window, as far as a plan must heed it.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_attribution::history::Factor;
use gpublame_pool::cluster::Cluster;
use gpublame_telemetry::time::{MINUTE, Window};

use crate::observe::Observed;

/// A minute is degraded when a passing fault struck so many of its verifications, and such a share.
const DEGRADED: (usize, f64) = (3, 0.1);
/// A change is in the plan once so many verifications have shown it.
const LEAST_SINCE_A_CHANGE: usize = 200;
/// So many surges at one model are how its traffic comes, and no incidents.
const RECURRING: usize = 4;
/// A surge that fills more than this share of the time that was read is that time's traffic.
const LONGEST_SURGE: f64 = 1.0 / 3.0;

/// The window's incidents and lasting changes.
#[derive(Debug, Default, Clone)]
pub struct Incidents {
    /// The starts of the verifications that a passing fault made late or fail. Traffic is no such fault.
    pub struck_ns: Vec<i64>,
    /// The times of those faults that were incidents, until their queues had drained.
    pub faults: Vec<Window>,
    /// When lasting changes began or ended.
    pub changed_ns: Vec<i64>,
    /// The surges, the one with most breaches first.
    pub surges: Vec<Overload>,
    /// The pools that were too small for their everyday load.
    pub undersized: Vec<Overload>,
    /// The changes that still stand, the costliest first.
    pub standing: Vec<Standing>,
}

/// A model at a site.
#[derive(Debug, Clone, PartialEq)]
#[allow(missing_docs)]
pub struct Place {
    pub model: String,
    pub site: Option<String>,
}

/// A time in which a model got more calls than it could serve.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct Overload {
    pub place: Place,
    pub during: Window,
    /// The replicas that blame advises. No order has fewer.
    pub replicas_needed: Option<usize>,
}

/// A lasting change that is in the plan, since it has not been undone.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct Standing {
    pub place: Place,
    pub summary: String,
    pub since_ns: i64,
    pub factor: Factor,
    /// By how many times it raised that factor.
    pub ratio: f64,
    pub is_of_one_replica: bool,
}

impl Place {
    /// The index of its pool.
    pub(crate) fn among(&self, cluster: &Cluster) -> Option<usize> {
        let at_site = self.site.as_ref().map(|site| format!("{}@{site}", self.model));
        let is_it = |name: &str| name == self.model || Some(name) == at_site.as_deref();
        cluster.models().iter().position(|pool| is_it(&pool.model))
    }
}

impl Incidents {
    /// The minutes of passing faults, counted from 1970. `starts_ns` are those of all verifications.
    pub(crate) fn degraded_minutes(&self, starts_ns: impl Iterator<Item = i64>) -> BTreeSet<i64> {
        let mut minutes = BTreeMap::<i64, [usize; 2]>::new();
        self.struck_ns.iter().for_each(|ns| minutes.entry(ns / MINUTE).or_default()[0] += 1);
        for ns in starts_ns {
            minutes.entry(ns / MINUTE).and_modify(|[_, all]| *all += 1);
        }
        minutes.retain(|_, &mut [struck, all]| {
            all > 0 && struck >= DEGRADED.0 && struck as f64 >= DEGRADED.1 * all as f64
        });
        let of_faults =
            self.faults.iter().flat_map(|fault| fault.since / MINUTE..=fault.until / MINUTE);
        minutes.into_keys().chain(of_faults).collect()
    }

    /// The last lasting change after which enough verifications came. Work from before it is no longer the pools' work.
    pub(crate) fn outdated_until(&self, starts_ns: &[i64]) -> i64 {
        let latest_ns =
            starts_ns.len().checked_sub(LEAST_SINCE_A_CHANGE).map_or(i64::MIN, |at| starts_ns[at]);
        self.changed_ns.iter().copied().filter(|&ns| ns <= latest_ns).max().unwrap_or(i64::MIN)
    }

    /// The surges that came and went in the time that was read. They are left out of the peak.
    pub(crate) fn passing_surges(&self, read: Window) -> Vec<Overload> {
        let within = || self.surges.iter().filter(|surge| read.contains(surge.during.since));
        let has_passed = |surge: &&Overload| {
            within().filter(|other| other.place == surge.place).count() < RECURRING
                && surge.during.until + MINUTE < read.until
                && surge.during.length() as f64 <= LONGEST_SURGE * read.length() as f64
        };
        within().filter(has_passed).cloned().collect()
    }
}

impl Observed {
    /// Whether a trace began in a degraded minute, in a surge, or before the last lasting change.
    pub(crate) fn is_in_an_incident(&self, start_ns: i64) -> bool {
        start_ns < self.outdated_until
            || self.degraded_minutes.contains(&(start_ns / MINUTE))
            || self.surges.iter().any(|surge| surge.during.contains(start_ns))
    }
}
