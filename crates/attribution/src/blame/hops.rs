//! The row of evidence for a slow hop, which is the gap between a client's span and its server's.

use crate::context::HourContext;
use crate::site::{Cohort, site_of};
use gpublame_telemetry::stats::IntervalSet;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

use gpublame_telemetry::stats::{fraction, share};
use gpublame_telemetry::time::{MILLISECOND, MINUTE};
use gpublame_trace::{Name, ReplicaId, SpanRole};

use super::Blamer;
use crate::holds::broker_of;
use crate::rules::Hop;
use crate::thresholds::{HOP_ALSO_SLOW, MIN_HISTORY};
use crate::traces::{HourTraces, Node, Trace, in_order};

/// From so many other services, a single slow one stands alone.
const SEVERAL: usize = 4;
/// Hops this near in time are compared.
pub(super) const NEAR_NS: i64 = MINUTE;
/// The most hops of one process that are compared, on each side of the one in question.
const MAX_COMPARED: usize = 2000;

/// A call that waited for a connection reaches its server within this time of getting one.
const CONNECTION_NS: i64 = 10 * MILLISECOND;

/// A process is known by its service, and its pod or host.
type Process = (Name, Option<Name>);

/// A hop as one of its ends saw it.
#[derive(Clone, Copy)]
struct Seen {
    time_ns: i64,
    /// The other end's index among the lists.
    peer: u32,
    excess_ms: f32,
}

/// A hop as its caller saw it.
#[derive(Clone, Copy)]
struct Sent {
    /// When its server's span began, and when its client's span ended.
    taken_ns: i64,
    end_ns: i64,
    /// Its hour's index, and its server's site in that hour.
    server: (u8, u32),
    excess_ms: f32,
}

/// Every hop of each process, in either direction and by time.
pub struct Hops {
    indexes: BTreeMap<Process, u32>,
    services: Vec<Name>,
    lists: Vec<Vec<Seen>>,
    /// The requests that each process sent, by their ends.
    sent: Vec<Vec<Sent>>,
    /// All hops through a broker, by time. A message's peer is its consumer.
    messages: Vec<Seen>,
}

fn process(site: &ReplicaId) -> Process {
    (site.service.clone(), site.pod.clone().or(site.host.clone()))
}

/// The hops that are compared with one at a time.
fn near<T>(hops: &[T], time: i64, time_of: fn(&T) -> i64) -> &[T] {
    let before = |time: i64| hops.partition_point(|hop| time_of(hop) < time);
    let middle = before(time);
    let first = before(time - NEAR_NS).max(middle.saturating_sub(MAX_COMPARED));
    &hops[first..before(time + NEAR_NS + 1).min(middle + MAX_COMPARED)]
}

/// The two ends of each hop in a trace.
fn hops_in<'a>(hour: &HourTraces, nodes: &'a [Node]) -> impl Iterator<Item = (&'a Node, &'a Node)> {
    let pairs =
        nodes.iter().filter(|node| node.remote()).map(|callee| (&nodes[callee.parent()], callee));
    pairs.filter(|(caller, _)| hour.class(caller).is_hop)
}

impl Hops {
    /// Those of the traces that ran at some times.
    pub fn of(context: &HourContext, times: &IntervalSet) -> Hops {
        let mut indexes = BTreeMap::new();
        let mut lists = Vec::new();
        let mut sent: Vec<Vec<Sent>> = Vec::new();
        let mut messages = Vec::new();
        for (slot, hour) in in_order(&context.hours) {
            let mut usual = FxHashMap::default();
            let index = |site| {
                let next = indexes.len() as u32;
                *indexes.entry(process(site)).or_insert(next)
            };
            let processes: Vec<u32> = hour.sites.iter().map(index).collect();
            lists.resize(indexes.len(), Vec::new());
            sent.resize(indexes.len(), Vec::new());
            for trace in hour
                .traces
                .iter()
                .filter(|trace| times.within(trace.start_ns, trace.end_ns() + 1) > 0)
            {
                for (caller, callee) in hops_in(hour, &hour.nodes_of(trace)) {
                    let time_ns = trace.start_ns + caller.start_ns();
                    let resource = trace.resource;
                    let usual_ms = usual.entry((resource, caller.class)).or_insert_with(|| {
                        let everyone =
                            Cohort { site: site_of(&hour.labels[resource]), group: None };
                        context
                            .reference
                            .self_time(hour.class(caller), &everyone)
                            .map_or(0.0, |usual| usual.ms)
                    });
                    let excess_ms = (caller.self_ms() - *usual_ms) as f32;
                    let is_message = hour.class(caller).role == SpanRole::Message;
                    let own = Sent {
                        taken_ns: trace.during(callee).since,
                        end_ns: trace.during(caller).until,
                        server: (slot as u8, callee.site),
                        excess_ms,
                    };
                    let [caller, callee] =
                        [caller, callee].map(|node| processes[node.site as usize]);
                    if is_message {
                        messages.push(Seen { time_ns, peer: callee, excess_ms });
                    } else {
                        sent[caller as usize].push(own);
                    }
                    lists[caller as usize].push(Seen { time_ns, peer: callee, excess_ms });
                    lists[callee as usize].push(Seen { time_ns, peer: caller, excess_ms });
                }
            }
        }
        lists.iter_mut().for_each(|hops| hops.sort_by_key(|hop| hop.time_ns));
        let mut services = vec![Name::default(); indexes.len()];
        indexes.iter().for_each(|((service, _), &at): (&Process, &u32)| {
            services[at as usize] = service.clone()
        });
        sent.iter_mut().for_each(|hops| hops.sort_by_key(|hop| hop.end_ns));
        messages.sort_by_key(|hop| hop.time_ns);
        Hops { indexes, services, lists, sent, messages }
    }

    /// The share of the messages around a time that were slow, among those to other services.
    fn slow_messages(&self, consumer: &Name, (time, slow_ms): (i64, f64)) -> Option<f64> {
        let others = near(&self.messages, time, |hop| hop.time_ns).iter();
        let others = others.filter(|hop| self.services[hop.peer as usize] != *consumer);
        share(others.map(|hop| f64::from(hop.excess_ms) >= slow_ms))
    }

    /// How much more often than by chance a caller's slow hops were taken up just as its call to another
    /// replica ended. A replica's own backlog moves on when a call to that same replica ends.
    fn handed_over(&self, caller: &Process, (time, slow_ms): (i64, f64)) -> Option<f64> {
        let hops = near(&self.sent[*self.indexes.get(caller)? as usize], time, |hop| hop.end_ns);
        let follows_another = |hop: &Sent, earlier_ns: i64| {
            let moment_ns = hop.taken_ns - earlier_ns;
            let first = hops.partition_point(|other| other.end_ns < moment_ns - CONNECTION_NS);
            let mut ended =
                hops[first..].iter().take_while(|other| other.end_ns <= moment_ns + MILLISECOND);
            ended.clone().next().is_some() && ended.all(|other| other.server != hop.server)
        };
        let slow = hops.iter().filter(|hop| f64::from(hop.excess_ms) >= slow_ms);
        let [seen, by_chance] = [0, 3 * CONNECTION_NS]
            .map(|earlier_ns| share(slow.clone().map(|hop| follows_another(hop, earlier_ns))));
        Some(seen? - by_chance?).filter(|_| slow.count() >= MIN_HISTORY)
    }

    /// The share of a process's hops that were slow: those with `peer`, or those with other services. All
    /// replicas of a service may stand still together, which says nothing against its caller.
    fn slow_share(
        &self,
        end: &Process,
        peer: &Process,
        with_peer: bool,
        (time, slow_ms): (i64, f64),
    ) -> Option<f64> {
        let (hops, peer) = (&self.lists[*self.indexes.get(end)? as usize], self.indexes.get(peer)?);
        let mut by_service = BTreeMap::<&Name, [usize; 2]>::new();
        for hop in near(hops, time, |hop| hop.time_ns) {
            let counts = match with_peer {
                true => hop.peer == *peer,
                false => self.services[hop.peer as usize] != self.services[*peer as usize],
            };
            if counts {
                let [slow, all] = by_service.entry(&self.services[hop.peer as usize]).or_default();
                *slow += usize::from(f64::from(hop.excess_ms) >= slow_ms);
                *all += 1;
            }
        }
        // One slow service among several that are well has a fault of its own.
        let mut counts = Vec::from_iter(by_service.into_values());
        if counts.len() >= SEVERAL && counts.iter().filter(|[slow, _]| *slow > 0).count() == 1 {
            counts.retain(|[slow, _]| *slow == 0);
        }
        let [slow, all] = [0, 1].map(|part| counts.iter().map(|own| own[part]).sum::<usize>());
        (all > 0).then(|| fraction(slow, all))
    }
}

impl Blamer<'_> {
    /// A hop whose excess is mere noise is not compared with others.
    pub(super) fn hop(
        &self,
        trace: &Trace,
        [from, to]: [&Node; 2],
        excess_ms: f64,
        is_noise: bool,
    ) -> Hop {
        let [caller, callee] = [from, to].map(|node| process(self.hour.site(node.site)));
        let like = (trace.start_ns + from.start_ns(), HOP_ALSO_SLOW * excess_ms);
        let hops = (!is_noise).then(|| self.causes.hops());
        let share = |end, peer, with_peer| hops?.slow_share(end, peer, with_peer, like);
        Hop {
            between_them: share(&caller, &callee, true),
            callers_others: share(&caller, &callee, false),
            callees_others: share(&callee, &caller, false),
            handed_over: hops.and_then(|hops| hops.handed_over(&caller, like)).unwrap_or(0.0),
            broker: (self.hour.class(from).role == SpanRole::Message).then(|| {
                let others = hops.and_then(|hops| hops.slow_messages(&callee.0, like));
                (broker_of(self.hour, trace), others)
            }),
            caller: caller.0,
            callee_process: callee.1.unwrap_or(callee.0.clone()),
            callee: callee.0,
        }
    }
}
