//! An hour's traffic as the alerts see it.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use gpublame_attribution::replicas::weight;
use gpublame_attribution::roles::Role;
use gpublame_attribution::traces::Trace;
use gpublame_telemetry::time::{HOUR, Window};
use gpublame_trace::activity::{Activity, Event, OVERDUE_NS, STEP_NS};
use gpublame_trace::{Origin, ReplicaId};
use rustc_hash::FxHashMap;

use crate::findings::Breach;
use crate::tables::HourTables;
use crate::{Query, Result, Session};

pub fn of(tables: &HourTables) -> Vec<Activity> {
    let context = tables.context;
    let (hour, query, work) = (context.hour, context.query, &context.work);
    let end = |trace: &Trace| trace.start_ns + trace.duration_ns;

    let origins = Vec::from_iter(hour.labels.iter().map(|_| OnceCell::new()));
    let origin = |trace: &Trace| {
        let resource = trace.resource;
        origins[resource].get_or_init(|| Origin::of(&hour.labels[resource], query))
    };
    let at =
        |time_ns, trace: &Trace, event| Activity { time_ns, origin: origin(trace).clone(), event };

    // Each step has the time of its last span, and the count and weight of its healthy verifications.
    let mut steps = FxHashMap::<(i64, bool), (i64, u32, f64)>::default();
    let mut hear = |trace: &Trace, count: u32, weight: f64| {
        let time_ns = end(trace);
        let step = steps.entry((time_ns / STEP_NS, origin(trace).non_production)).or_default();
        *step = (step.0.max(time_ns), step.1 + count, step.2 + weight);
    };
    let is_timed =
        |trace: &&Trace| !trace.has_invalid_times && query.window.contains(trace.start_ns);
    hour.traces.iter().filter(is_timed).for_each(|trace| hear(trace, 0, 0.0));

    let sites =
        BTreeMap::from_iter(work.replicas.iter().map(|it| ((&*it.model, &*it.name), &it.site)));
    let culprit = |breach: &Breach| {
        let model = breach.model.as_deref()?;
        let site = breach.replica.as_deref().and_then(|name| sites.get(&(model, name)));
        let site = site.map(|&site| site.clone()).unwrap_or_default();
        Some(Box::new(ReplicaId { model: Some(model.into()), ..site }))
    };
    let (mut all, mut breaches) = (Vec::new(), tables.breaches.iter().map(Arc::as_ref));
    for row in &tables.traces {
        let (trace, weight) = (row.trace, weight(hour, row.trace, query));
        let is_abandoned = trace.is_stalled || (trace.lacks_a_part && !trace.is_session);
        match row.role {
            Role::Verification if row.over_budget => {
                let culprit = row.breach.then(|| breaches.next()).flatten().and_then(culprit);
                // A message that waits in a broker is known to be late before its work is done.
                let known_ns = trace.start_ns + query.budget_ns.max(OVERDUE_NS);
                let is_queued = trace.parts > 1 && !trace.is_session && weight == 1.0;
                let time_ns = if is_queued { end(trace).min(known_ns) } else { end(trace) };
                all.push(at(
                    time_ns,
                    trace,
                    Event::Breach { weight, failed: trace.failed, culprit },
                ));
            }
            Role::Verification if trace.failed => {
                all.push(at(end(trace), trace, Event::Failed { weight }))
            }
            Role::Verification => hear(trace, 1, weight),
            Role::Unfinished if trace.has_root && is_abandoned && weight == 1.0 => {
                let time_ns = (end(trace) + OVERDUE_NS).max(trace.start_ns + query.budget_ns);
                all.push(at(time_ns, trace, Event::Overdue));
            }
            _ => {}
        }
    }
    all.extend(steps.into_iter().map(|((_, non_production), (time_ns, count, weight))| Activity {
        time_ns,
        origin: Origin { non_production, ..Origin::default() },
        event: Event::Heard { count, weight },
    }));

    let own = Window::hour(context.number);
    all.extend(work.replicas.iter().filter_map(|replica| {
        let (first, last) =
            (&work.served[*replica.calls.first()?], &work.served[*replica.calls.last()?]);
        let (gpu, model, pod) =
            (replica.join.gpu()?.clone(), replica.model.clone(), replica.site.pod.clone());
        let time_ns = first.end_ns.max(own.since);
        (time_ns < own.until).then_some(Activity {
            time_ns,
            origin: Origin::default(),
            event: Event::OnGpu { gpu, model, pod, last_ns: last.end_ns },
        })
    }));
    all
}

impl Session<'_> {
    /// The traffic from `since` to the end of the window, by time.
    pub fn activity(&self, since: i64) -> Result<Vec<Activity>> {
        // Only whole hours are cached.
        let since = if since > i64::MIN + HOUR { since - since.rem_euclid(HOUR) } else { i64::MIN };
        let (window, mut hours) = (self.query.window, self.rollups()?);
        if since < window.since {
            let earlier =
                Query { window: Window { since, until: window.since }, ..self.query.clone() };
            hours.extend(self.with_query(&earlier)?.rollups()?);
        }
        let mut all = Vec::from_iter(hours.into_iter().flat_map(|hour| hour.activity));
        all.sort_by_key(|activity| activity.time_ns);
        Ok(all)
    }
}
