//! Gathers who waited for whom from the traces, and keeps the bursts that show a hold.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_telemetry::stats::IntervalSet;
use gpublame_telemetry::time::{MILLISECOND, Window};
use gpublame_trace::{Name, Operation, ReplicaId, SpanRole};

use super::bursts::{self, Burst, SHORTEST_NS, WAITED_NS};
use super::{Hold, Holder, Holds, Process};
use crate::context::HourContext;
use crate::site::{Cohort, site_of};
use crate::thresholds::EVERYDAY_RATIO;
use crate::traces::{HourTraces, Node, SpanClass, Trace};

/// One wait that ends with a silence may be a slow hop. It shows a hold if this many spans begin or end with it.
const EVENTS_AT_ONCE: usize = 6;
/// The name of a broker whose spans do not say what it is.
const SOME_BROKER: &str = "broker";

pub fn process_of(site: &ReplicaId) -> Process {
    (site.service.clone(), site.replica())
}

/// A span in its trace.
#[derive(Clone, Copy)]
struct Seen<'a> {
    slot: usize,
    hour: &'a HourTraces,
    trace: &'a Trace,
    /// Its index among the trace's nodes.
    at: usize,
    node: Node,
}

impl<'a> Seen<'a> {
    fn class(&self) -> &'a SpanClass {
        self.hour.class(&self.node)
    }

    fn during(&self) -> Window {
        self.trace.during(&self.node)
    }

    fn parent(&self) -> Seen<'a> {
        let at = self.node.parent();
        Seen { at, node: self.hour.node(self.trace, at), ..*self }
    }

    fn site(&self) -> &'a ReplicaId {
        self.hour.site(self.node.site)
    }

    /// The span with which its process took the request.
    fn entry(&self) -> Seen<'a> {
        let is_entry = |seen: &Seen| seen.node.remote() || seen.at == seen.node.parent();
        let mut line = std::iter::successors(Some(*self), |seen| Some(seen.parent()));
        line.find(is_entry).unwrap_or(*self)
    }
}

/// The times at which something happened, and the waits that such an event ended.
struct Timeline<T> {
    events: Vec<i64>,
    waits: Vec<(Window, T)>,
}

impl<T> Default for Timeline<T> {
    fn default() -> Self {
        Timeline { events: Vec::new(), waits: Vec::new() }
    }
}

impl<T> Timeline<T> {
    /// Puts it in order, and gives its bursts with the windows of its waits.
    fn bursts(&mut self) -> (Vec<Burst>, Vec<Window>) {
        self.events.sort_unstable();
        self.waits.sort_by_key(|(wait, _)| wait.until);
        let waits = Vec::from_iter(self.waits.iter().map(|(wait, _)| *wait));
        (bursts::find(&self.events, &waits), waits)
    }
}

/// A hold began no earlier than the first wait that it ended.
fn while_waiting(burst: &Burst, waits: &[Window]) -> Window {
    let first_ns = burst.released.iter().map(|&at| waits[at].since).min().unwrap_or(i64::MIN);
    Window { since: burst.silence.since.max(first_ns), ..burst.silence }
}

impl Holds {
    /// Those that show in the traces which ran at some times.
    pub fn of(context: &HourContext, times: &IntervalSet) -> Holds {
        let hours = context.hours.iter().enumerate();
        let spans = hours.flat_map(|(slot, &hour)| {
            let is_near = |trace: &&Trace| times.within(trace.start_ns, trace.end_ns() + 1) > 0;
            hour.traces.iter().filter(is_near).flat_map(move |trace| {
                let nodes = hour.nodes_of(trace);
                (0..nodes.len()).map(move |at| Seen { slot, hour, trace, at, node: nodes[at] })
            })
        });
        let mut all = of_processes(spans.clone());
        all.extend(of_brokers(spans.clone()));
        all.extend(of_dependencies(spans, context));
        Holds::new(all)
    }
}

/// Only processes that run no model are looked at. A model's replica has its pauses.
fn of_processes<'a>(spans: impl Iterator<Item = Seen<'a>> + Clone) -> Vec<Hold> {
    let mut timelines = BTreeMap::<Process, Timeline<Seen>>::new();
    for server in spans.clone().filter(|seen| seen.node.remote()) {
        let client = server.parent();
        if !client.class().is_hop || client.class().role == SpanRole::Message || client.node.error()
        {
            continue;
        }
        let request = Window { since: client.during().since, until: server.during().since };
        let answer = Window { since: server.during().until, until: client.during().until };
        for (wait, taker) in [(request, server), (answer, client)] {
            if wait.length() >= WAITED_NS && taker.site().model.is_none() {
                timelines.entry(process_of(taker.site())).or_default().waits.push((wait, taker));
            }
        }
    }
    if timelines.is_empty() {
        return vec![];
    }
    let mut by_site = BTreeMap::<(usize, u32), (&ReplicaId, Vec<i64>)>::new();
    for seen in spans {
        let own = by_site.entry((seen.slot, seen.node.site)).or_insert((seen.site(), vec![]));
        own.1.extend([seen.during().since, seen.during().until]);
    }
    let serving = by_site.values().filter(|(site, _)| site.model.is_some());
    let serving = BTreeSet::from_iter(serving.map(|(site, _)| &site.service));
    timelines.retain(|(service, _), _| !serving.contains(service));
    for (site, events) in by_site.values() {
        timelines.entry(process_of(site)).and_modify(|own| own.events.extend(events));
    }

    let mut holds = Vec::new();
    for (process, mut timeline) in timelines {
        let (bursts, waits) = timeline.bursts();
        for burst in bursts.iter().filter(|burst| !burst.leaves_some) {
            let before = |time: i64| timeline.events.partition_point(|&event| event < time);
            let traces = burst.released.iter().map(|&at| timeline.waits[at].1.trace.start_ns);
            let is_crowded = before(burst.moment().until) - before(burst.moment().since)
                >= EVENTS_AT_ONCE
                && BTreeSet::from_iter(traces).len() > 1;
            if burst.began_apart(&waits) || is_crowded {
                let class = timeline.waits[burst.released[0]].1.entry().class();
                holds.push(Hold {
                    holder: Holder::Process(process.clone()),
                    during: burst.silence,
                    stage: class.stage.clone(),
                    operation: class.operation.clone(),
                    released: burst.released.len(),
                });
            }
        }
    }
    holds
}

fn of_brokers<'a>(spans: impl Iterator<Item = Seen<'a>>) -> Vec<Hold> {
    let mut timeline = Timeline::default();
    let mut at_work = BTreeMap::<Process, Vec<(i64, i64)>>::new();
    let consumers =
        spans.filter(|seen| seen.node.remote() && seen.parent().class().role == SpanRole::Message);
    for consumer in consumers {
        let Window { since, until } = consumer.during();
        timeline.events.push(since);
        timeline
            .waits
            .push((Window { since: consumer.parent().during().since, until: since }, consumer));
        at_work.entry(process_of(consumer.site())).or_default().push((since, until));
    }
    let at_work = BTreeMap::from_iter(
        at_work.into_iter().map(|(process, times)| (process, IntervalSet::from_iter(times))),
    );
    let (bursts, waits) = timeline.bursts();
    let hold = |burst: &Burst| {
        let until = burst.silence.until;
        let takers = burst.released.iter().map(|&at| process_of(timeline.waits[at].1.site()));
        let free = takers.filter(|taker| at_work[taker].within(until - WAITED_NS, until) == 0);
        (BTreeSet::from_iter(free).len() > 1).then(|| {
            let consumer = timeline.waits[burst.released[0]].1;
            let broker = broker_of(consumer.hour, consumer.trace);
            Hold {
                holder: Holder::Broker,
                during: while_waiting(burst, &waits),
                stage: broker.clone(),
                operation: Operation { service: broker.clone(), name: broker },
                released: burst.released.len(),
            }
        })
    };
    bursts.iter().filter_map(hold).collect()
}

pub fn broker_of(hour: &HourTraces, trace: &Trace) -> Name {
    let system = hour.labels_of(trace).find_map(|labels| labels.get("messaging.system"));
    system.map_or(SOME_BROKER, String::as_str).into()
}

fn of_dependencies<'a>(spans: impl Iterator<Item = Seen<'a>>, context: &HourContext) -> Vec<Hold> {
    let mut holds = Vec::new();
    // Nearly every trace waits for some dependency, so of each kind's spans only the first to end is kept.
    let mut timelines = BTreeMap::<(usize, u32), (Seen, Timeline<()>)>::new();
    for seen in spans.filter(|seen| seen.class().is_outgoing) {
        let class = seen.class();
        if seen.node.call().is_some() {
            holds.extend(of_a_callee(seen, context));
        } else if class.is_leaf && !matches!(class.role, SpanRole::Message | SpanRole::Unanswered) {
            let (first, timeline) = timelines
                .entry((seen.slot, seen.node.class))
                .or_insert_with(|| (seen, Timeline::default()));
            let during = seen.during();
            if during.until < first.during().until {
                *first = seen;
            }
            timeline.events.push(during.until);
            timeline.waits.push((during, ()));
        }
    }
    for (seen, mut timeline) in timelines.into_values() {
        let (bursts, waits) = timeline.bursts();
        let usual_ns = usual_ns(seen, context);
        for burst in bursts.iter().filter(|it| !it.leaves_some && it.began_apart(&waits)) {
            let during = while_waiting(burst, &waits);
            if during.length() as f64 > EVERYDAY_RATIO * usual_ns as f64 {
                holds.push(Hold {
                    holder: Holder::Dependency,
                    during,
                    stage: seen.class().stage.clone(),
                    operation: seen.class().operation.clone(),
                    released: burst.released.len(),
                });
            }
        }
    }
    holds
}

/// A client span within a model's call holds that call's replica for as long as it overruns.
fn of_a_callee(seen: Seen, context: &HourContext) -> Option<Hold> {
    let own = seen.during();
    let is_long = own.length() >= WAITED_NS && seen.class().role != SpanRole::Message;
    let usual_ns = is_long.then(|| usual_ns(seen, context))?;
    let is_slow = own.length() as f64 > EVERYDAY_RATIO * usual_ns as f64
        || own.length() - usual_ns >= usual_ns.max(SHORTEST_NS);
    let call = context.work.id_in(seen.slot, seen.node.call()?).filter(|_| is_slow)?;
    let operation = &seen.class().operation;
    Some(Hold {
        holder: Holder::Callee(context.work.served[call].replica),
        during: Window { since: own.since + usual_ns, ..own },
        stage: operation.name.clone(),
        operation: operation.clone(),
        released: 1,
    })
}

/// With no history a span is taken to be as it always is.
fn usual_ns(seen: Seen, context: &HourContext) -> i64 {
    let site = site_of(&seen.hour.labels[seen.trace.resource]);
    let usual = context.reference.duration(seen.class(), &Cohort { site, group: None });
    usual.map_or(seen.node.duration_ns(), |usual| usual.ms as i64 * MILLISECOND)
}
