//! Decides which breaches belong to one event.
//!
//! Breaches with one place and one reason, close in time, are a run. A run joins a larger one if the
//! same thing hit both at once, or if it is only that one's consequence.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use gpublame_telemetry::time::{MILLISECOND, MINUTE, SECOND, Window};

use super::Breach;
use crate::{Cause, Confidence, Reason};

/// Breaches further apart than this are separate runs, unless one fault lasted from the one to the other.
pub const GAP_NS: i64 = 5 * MINUTE;
/// Faults that began within this time of each other are one event. Cards in one room heat up at different speeds.
pub const TOGETHER_NS: i64 = 90 * SECOND;
/// A run may begin this long before its event's first breach, or end this long after its last.
const FRINGE_NS: i64 = MINUTE;
/// An unsure run with less than this share of an event's breaches, at its place and time, is that event misread.
const STRAY_SHARE: f64 = 0.15;

/// A run is held against the everyday breaches of this long on each side.
const TAIL_REACH_NS: i64 = 2 * GAP_NS;
/// A fault has raised everyday breaches if they came so many times as often during it.
const RAISED: f64 = 2.0;

/// At most this share of a run may be cut from one of its ends as strays, and so many breaches must remain.
const END_SHARE: f64 = 1.0 / 3.0;
const LEAST_CORE: usize = 5;

pub struct Run<'a> {
    /// They are by start.
    pub breaches: Vec<&'a Breach>,
    /// The breach of median confidence, which speaks for all.
    pub typical: &'a Breach,
    pub during: Window,
    began_ns: i64,
}

impl<'a> Run<'a> {
    fn of(breaches: &[&'a Breach]) -> Run<'a> {
        let mut ranked = breaches.to_vec();
        // The tail of everyday variation does not speak for it.
        if ranked.iter().any(|breach| breach.everyday) {
            ranked.retain(|breach| breach.everyday);
        }
        ranked.sort_by(|a, b| {
            a.confidence.cmp(&b.confidence).then(a.duration_ms.total_cmp(&b.duration_ms))
        });
        let during = hull(breaches);
        let began_ns =
            breaches[0].fault_start.map_or(during.since, |start| start.0.min(during.since));
        Run { breaches: breaches.to_vec(), typical: ranked[ranked.len() / 2], during, began_ns }
    }

    /// The lasting change that caused it.
    pub fn change_id(&self) -> Option<&'a str> {
        self.typical.change_id.as_deref()
    }

    /// Whether one thing hit both, as a cooling failure hits many GPUs and a surge many models.
    pub fn shares_the_fate_of(&self, other: &Run) -> bool {
        let (a, b) = (self.typical, other.typical);
        let overlap = self.during.widened(FRINGE_NS).intersect(other.during).length() > 0;
        if self.change_id().is_some() && self.change_id() == other.change_id() {
            return true;
        }
        // A change shows as a slowdown until it has lasted, and a drift leaves some behind.
        let is_lasting = self.change_id().is_some() != other.change_id().is_some()
            && place(a) == place(b)
            && self.breaches.len() < other.breaches.len();
        let is_same_gpu = a.gpu.is_some() && a.gpu == b.gpu;
        let began_together = (self.began_ns - other.began_ns).abs() <= TOGETHER_NS;
        overlap
            && a.reason == b.reason
            && a.site == b.site
            && match a.reason {
                Some(_) if is_lasting && (is_same_gpu || !a.cause.is_gpu_fault()) => true,
                Some(Reason::Surge | Reason::Inputs) => true,
                Some(
                    Reason::Heat
                    | Reason::PowerLimit
                    | Reason::PowerBrake
                    | Reason::Xid
                    | Reason::Network,
                ) => began_together || is_same_gpu,
                Some(Reason::WarmUp | Reason::IdleClocks) => a.model == b.model,
                Some(_) if a.model.is_some() => {
                    (a.model == b.model && began_together)
                        || (a.cause.is_gpu_fault() && is_same_gpu)
                }
                _ => false,
            }
    }

    /// Whether its breaches are only the slowest among more that its place had by everyday variation.
    fn is_the_tail_of(&self, everyday: &[&Breach]) -> bool {
        let (own, reach) = (self.typical, self.during.widened(TAIL_REACH_NS));
        let is_lone = |breach: &&Breach| breach.fault_start.is_none() && breach.change_id.is_none();
        let beside = || everyday.iter().filter(|other| reach.contains(other.start.0)).count();
        (own.rule == everyday[0].rule
            && own.cause == everyday[0].cause
            && place(own) == place(everyday[0]))
            && self.breaches.iter().all(is_lone)
            && beside() > self.breaches.len()
    }

    /// Whether it only follows from an event: a queue that built up, or breaches whose own evidence was too thin.
    fn follows_from(&self, event: &Event) -> bool {
        let (own, reach) = (self.typical, event.during().widened(FRINGE_NS));
        let is_there = event.runs.iter().any(|run| {
            run.typical.stage == own.stage
                || (own.model.is_some() && run.typical.model == own.model)
        });
        // A queue drains without a break, and what comes after one has a cause of its own.
        let goes_on =
            |pair: &[&Breach]| pair[1].start.0 <= reach.until.max(end(pair[0]) + FRINGE_NS);
        let is_within = reach.contains(self.during.since)
            && self.during.until <= reach.until + GAP_NS
            && self.breaches.windows(2).all(goes_on);
        // Days of one change must not swallow every short fault that comes meanwhile.
        let may_be_misread =
            own.reason.is_none() || own.everyday || event.runs[0].change_id().is_none();
        let is_stray = may_be_misread
            && own.confidence < Confidence::High
            && (self.breaches.len() as f64) < STRAY_SHARE * event.len() as f64;
        let is_a_queue = matches!(own.reason, None | Some(Reason::RetryStorm | Reason::Undersized));
        // What set a storm off ended as that began, and a full pool of threads stands in front of every stage.
        let head = &event.runs[0];
        let is_the_trigger = head.typical.reason == Some(Reason::RetryStorm)
            && self.during.widened(FRINGE_NS).contains(head.during.since);
        let is_upstream = own.rule == "full_pool" || (own.everyday && is_stray);
        !head.typical.everyday
            && own.site == head.typical.site
            && ((is_within && is_upstream)
                || (is_there && (is_the_trigger || (is_within && (is_a_queue || is_stray)))))
    }
}

/// The runs of one event. The first is the largest that names a fault.
pub struct Event<'a> {
    pub runs: Vec<Run<'a>>,
}

impl Event<'_> {
    pub fn during(&self) -> Window {
        let hull = |all: Window, run: &Run| Window {
            since: all.since.min(run.during.since),
            until: all.until.max(run.during.until),
        };
        self.runs.iter().fold(self.runs[0].during, hull)
    }

    /// Whether the everyday breaches of one place came more often in its time than at other times. An event of
    /// unknown cause explains no more of them than it has breaches of its own.
    fn may_have_raised(&self, everyday: &[&Breach]) -> bool {
        let (all, reach) = (hull(everyday), self.during().widened(FRINGE_NS));
        let inside = everyday.iter().filter(|breach| reach.contains(breach.start.0)).count();
        let outside = everyday.len() - inside;
        let other_ns = all.length() - all.intersect(reach).length();
        let are_more =
            inside as f64 * other_ns as f64 > RAISED * outside as f64 * reach.length() as f64;
        (outside < LEAST_CORE || are_more)
            && (self.runs[0].typical.reason.is_some() || inside <= self.len())
    }

    fn len(&self) -> usize {
        self.runs.iter().map(|run| run.breaches.len()).sum()
    }
}

/// Its site, stage, model and service, as far as they tell places apart. A slow service is one place,
/// whichever stages it sits beneath.
fn place(breach: &Breach) -> [Option<&String>; 4] {
    let stage =
        (breach.model.is_some() || breach.operation == breach.stage).then_some(&breach.stage);
    [
        breach.site.as_ref(),
        stage,
        breach.model.as_ref(),
        breach.model.is_none().then_some(&breach.service),
    ]
}

/// Whether the fault of one breach lasted until that of a later one had begun.
fn is_one_fault(earlier: &Breach, later: &Breach) -> bool {
    let touch = earlier.fault_end.zip(later.fault_start).is_some_and(|(end, start)| start <= end);
    touch || earlier.change_id.is_some()
}

fn end(breach: &Breach) -> i64 {
    breach.start.0 + (breach.duration_ms * MILLISECOND as f64) as i64
}

/// From the start of the first of some breaches until all had ended.
fn hull(breaches: &[&Breach]) -> Window {
    Window {
        since: breaches[0].start.0,
        until: breaches.iter().map(|breach| end(breach)).fold(0, i64::max),
    }
}

/// `breaches` are by start.
pub fn events<'a>(breaches: &[&'a Breach]) -> Vec<Event<'a>> {
    let mut alike: BTreeMap<_, Vec<&Breach>> = BTreeMap::new();
    for &breach in breaches {
        let gpu = breach.gpu.as_ref().filter(|_| breach.cause.is_gpu_fault());
        let replica =
            breach.replica.as_ref().filter(|_| breach.reason.is_some_and(Reason::is_of_a_replica));
        alike
            .entry((
                place(breach),
                breach.cause,
                breach.reason,
                breach.everyday,
                gpu,
                replica,
                &breach.change_id,
            ))
            .or_default()
            .push(breach);
    }
    let (faults, mut everyday): (Vec<_>, Vec<_>) =
        alike.into_values().partition(|list| !list[0].everyday);
    let mut faults = Vec::from_iter(faults.iter().flat_map(|list| runs(list)));
    for list in &mut everyday {
        let tails = Vec::from_iter(faults.extract_if(.., |run| run.is_the_tail_of(list)));
        list.extend(tails.into_iter().flat_map(|run| run.breaches));
        list.sort_by_key(|breach| breach.start);
    }
    let mut events = Vec::new();
    join(&mut events, faults);
    // Everyday variation joins a fault only where it touches one, so it is cut at the faults' edges and never bridges two.
    let mut edges = Vec::from_iter(
        events
            .iter()
            .map(|event| event.during().widened(FRINGE_NS))
            .flat_map(|reach| [reach.since, reach.until]),
    );
    edges.sort_unstable();
    let (part, faults) =
        (|breach: &Breach| edges.partition_point(|&edge| edge <= breach.start.0), events.len());
    for list in everyday {
        let mut alone = Vec::new();
        let mut raisers = Vec::from_iter(
            events[..faults].iter_mut().filter(|event| event.may_have_raised(&list)),
        );
        for run in list.chunk_by(|a, b| part(a) == part(b)).flat_map(runs) {
            match raisers.iter_mut().find(|event| run.follows_from(event)) {
                Some(event) => event.runs.push(run),
                None => alone.extend(run.breaches),
            }
        }
        events.extend(runs(&alone).into_iter().map(|run| Event { runs: vec![run] }));
    }
    events
}

fn runs<'a>(alike: &[&'a Breach]) -> Vec<Run<'a>> {
    alike
        .chunk_by(|a, b| b.start.0 - end(a) <= GAP_NS || is_one_fault(a, b))
        .flat_map(without_strays)
        .map(Run::of)
        .collect()
}

/// Cuts off the few breaches at an end of a run that lie further from the rest than the rest lasts.
fn without_strays<'r, 'a>(run: &'r [&'a Breach]) -> Vec<&'r [&'a Breach]> {
    let gap = |at: usize| run[at].start.0 - end(run[at - 1]);
    let Some(at) = (1..run.len()).max_by_key(|&at| gap(at)) else { return vec![run] };
    let (early, late) = run.split_at(at);
    let (strays, rest) = if early.len() < late.len() { (early, late) } else { (late, early) };
    let lasts_ns = end(rest[rest.len() - 1]) - rest[0].start.0;
    let is_apart = (lasts_ns.max(FRINGE_NS / 2)..=GAP_NS).contains(&gap(at))
        && strays.len() as f64 <= END_SHARE * run.len() as f64
        && rest.len() >= LEAST_CORE
        && run[0].change_id.is_none()
        && !run[0].everyday;
    if is_apart { [early, late].into_iter().flat_map(without_strays).collect() } else { vec![run] }
}

fn join<'a>(events: &mut Vec<Event<'a>>, mut runs: Vec<Run<'a>>) {
    runs.sort_by_key(|run| Reverse(run.breaches.len()));
    for run in runs {
        match events
            .iter_mut()
            .find(|event| run.shares_the_fate_of(&event.runs[0]) || run.follows_from(event))
        {
            Some(event) => event.runs.push(run),
            None => events.push(Event { runs: vec![run] }),
        }
    }
    // A queue of unknown cause may be larger than the fault that built it.
    for at in (0..events.len()).rev() {
        let is_unexplained =
            |event: &Event| event.runs.iter().all(|run| run.typical.cause == Cause::Unknown);
        let explains = |event: &Event| {
            event.runs[0].typical.reason.is_some()
                && event.len() as f64 >= STRAY_SHARE * events[at].len() as f64
                && events[at].runs[0].follows_from(event)
        };
        if let Some(fault) =
            is_unexplained(&events[at]).then(|| events.iter().position(explains)).flatten()
        {
            let runs = std::mem::take(&mut events[at].runs);
            events[fault].runs.extend(runs);
            events.remove(at);
        }
    }
}
