//! Which end of a slow hop is to blame.
//!
//! The gap between a client's span and its server's belongs to neither. It is charged to the end
//! that the slow gaps of that time have in common, and to the callee where nothing else decides.

use std::collections::BTreeMap;

use gpublame_telemetry::text::{millis, percent};
use gpublame_telemetry::time::{MINUTE, Window, ms};

use super::Scene;
use super::excess::{Excess, Why};
use crate::reduce::{Hour, Node, Operation, Site, Trace, in_order};
use gpublame_telemetry::stats::{fraction, sort_nearly_sorted};

/// Hops this near in time are compared.
pub const NEAR_NS: i64 = MINUTE;
/// The most hops of one process that are compared, on each side of the one in question.
const MAX_COMPARED: usize = 2000;
/// Another hop is slow too if its excess is this share of the one in question.
const ALSO_SLOW: f64 = 0.2;
/// The caller's other hops must be slow at least this share as often as its hops to this callee.
const SHARED: f64 = 0.25;

/// A process, by its service and its pod or host.
type Process = (crate::reduce::Name, Option<crate::reduce::Name>);

/// Every hop of each process, in either direction: when, with whom, and its excess.
pub struct Hops {
    places: BTreeMap<Process, u32>,
    lists: Vec<Vec<(i64, u32, f32)>>,
}

pub struct SlowHop {
    pub end: Operation,
    /// The site of that end.
    pub site: u32,
    pub evidence: String,
}

fn process(site: &Site) -> Process {
    (site.service.clone(), site.pod.clone().or(site.host.clone()))
}

/// The two ends of each hop in a trace.
fn hops_in<'a>(hour: &'a Hour, trace: &Trace) -> impl Iterator<Item = (&'a Node, &'a Node)> {
    let nodes = hour.nodes_of(trace);
    let pairs =
        nodes.iter().filter(|node| node.remote()).map(|callee| (&nodes[callee.parent()], callee));
    pairs.filter(|(caller, _)| hour.step(caller).is_hop)
}

impl Hops {
    fn of(scene: &Scene) -> Hops {
        let (mut places, mut lists) = (BTreeMap::new(), Vec::new());
        let own = Window::hour(scene.number).intersect(scene.query.window);
        let traces = scene.hour.traces.iter().filter(|trace| own.contains(trace.start_ns));
        let reach =
            Window { until: traces.map(Trace::end_ns).max().unwrap_or(0), ..own }.widened(NEAR_NS);
        for hour in in_order(&scene.hours).map(|(_, hour)| hour) {
            let usual: Vec<f64> = hour
                .steps
                .iter()
                .map(|step| scene.baseline.own(step, &None).map_or(0.0, |usual| usual.ms))
                .collect();
            let place = |site| {
                let next = places.len() as u32;
                *places.entry(process(site)).or_insert(next)
            };
            let processes: Vec<u32> = hour.sites.iter().map(place).collect();
            lists.resize(places.len(), Vec::new());
            let is_near =
                |trace: &&Trace| trace.start_ns <= reach.until && trace.end_ns() >= reach.since;
            for trace in hour.traces.iter().filter(is_near) {
                for (caller, callee) in hops_in(hour, trace) {
                    let time = trace.start_ns + caller.start_ns();
                    let excess = (caller.own_ms() - usual[caller.step as usize]) as f32;
                    let [caller, callee] =
                        [caller, callee].map(|node| processes[node.site as usize]);
                    lists[caller as usize].push((time, callee, excess));
                    lists[callee as usize].push((time, caller, excess));
                }
            }
        }
        lists.iter_mut().for_each(|hops| sort_nearly_sorted(hops, |hop| hop.0));
        Hops { places, lists }
    }

    /// The share of a process's hops that were slow: those with `peer`, or those with anyone else.
    fn slow_share(
        &self,
        end: &Process,
        peer: &Process,
        with_peer: bool,
        (time, slow_ms): (i64, f64),
    ) -> Option<f64> {
        let (hops, peer) = (&self.lists[*self.places.get(end)? as usize], self.places.get(peer)?);
        let before = |time: i64| hops.partition_point(|hop| hop.0 < time);
        let middle = before(time);
        let first = before(time - NEAR_NS).max(middle.saturating_sub(MAX_COMPARED));
        let near = &hops[first..before(time + NEAR_NS + 1).min(middle + MAX_COMPARED)];
        let (mut all, mut slow) = (0, 0);
        for hop in near {
            let counts = (hop.1 == *peer) == with_peer;
            all += usize::from(counts);
            slow += usize::from(counts & (f64::from(hop.2) >= slow_ms));
        }
        (all > 0).then(|| fraction(slow, all))
    }
}

impl Scene<'_> {
    /// The end to blame, if the excess is a hop's. A trifle is not compared with other hops.
    pub(super) fn slow_hop(
        &self,
        trace: &Trace,
        excess: &Excess,
        is_trifle: bool,
    ) -> Option<SlowHop> {
        let Why::Own(usual) = excess.why else { return None };
        let hour = self.hour;
        let (from, to) = hops_in(hour, trace).find(|(_, callee)| callee.parent() == excess.node)?;
        let (caller, callee) = (process(hour.site(from.site)), process(hour.site(to.site)));
        let like = (trace.start_ns + from.start_ns(), ALSO_SLOW * excess.ms);
        let hops = (!is_trifle).then(|| self.hops.get_or_init(|| Hops::of(self)));
        let share = |end, peer, with_peer| hops?.slow_share(end, peer, with_peer, like);
        let between = share(&caller, &callee, true).unwrap_or(1.0);
        let (callers, callees) = (share(&caller, &callee, false), share(&callee, &caller, false));

        let is_callers = callers
            .is_some_and(|share| share >= SHARED * between && share > callees.unwrap_or(0.0));
        let (end, others) = if is_callers { (from, callers) } else { (to, callees) };
        let (site, end) = (end.site, hour.step(end).operation.clone());
        let mut evidence = format!(
            "The hop from {} to {} took {} against its usual {}",
            caller.0,
            callee.0,
            millis(ms(from.own_ns())),
            millis(usual.ms)
        );
        evidence.push_str(&match others.filter(|&share| share >= SHARED * between) {
            Some(share) => format!(
                ", and {} of the other hops of {} were slow then too.",
                percent(share),
                end.service
            ),
            None if callers.is_some() => {
                format!(", while the other hops of {} were not slow.", caller.0)
            }
            None => ", and no other hop shows which end it was.".into(),
        });
        Some(SlowHop { end, site, evidence })
    }
}
