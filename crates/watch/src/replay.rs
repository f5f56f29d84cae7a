//! Feeds a store's rows to a watch, as if they were arriving.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use gpublame_store::{Result, Snapshot, Table};
use gpublame_telemetry::Span;
use gpublame_telemetry::time::{HOUR, Time, Window, hour_of, plausible};
use gpublame_trace::Query;
use gpublame_trace::activity::{Activity, Event, STEP_NS};

use crate::objective::Outcome;
use crate::sample_queue::SampleQueue;
use crate::{Alert, Firing, Rules, SETTLE_NS, Severity, Watch, leak, spans_to_learn_from};

/// Through a gap in the data the clock takes this many ever longer steps.
const STEPS_IN_A_GAP: i64 = 60;

/// What tells a watch of the traffic: a span, or what a query has made of many.
trait Arrival: Sized {
    fn time_ns(&self) -> i64;
    fn deliver(all: Vec<Self>, watch: &mut Watch, clock: i64);
}

impl Arrival for Span {
    fn time_ns(&self) -> i64 {
        self.start_ns + self.duration_ns
    }

    fn deliver(all: Vec<Span>, watch: &mut Watch, clock: i64) {
        watch.add(&all, &[], clock);
    }
}

impl Arrival for Activity {
    fn time_ns(&self) -> i64 {
        self.time_ns
    }

    fn deliver(all: Vec<Activity>, Watch { traffic, fleet, alerter, .. }: &mut Watch, clock: i64) {
        for Activity { time_ns, origin, event } in all {
            let rates = traffic.main.of(&origin);
            let mut add = |outcome| rates.add(&alerter.rules, clock, &origin.site, outcome);
            match event {
                Event::Heard { count, weight } => {
                    traffic.staleness.observe(clock);
                    add(Outcome { late: false, failed: false, count, weight });
                }
                Event::Breach { weight, failed, culprit } => {
                    add(Outcome::of_one(true, failed, weight));
                    culprit.into_iter().for_each(|replica| rates.blame(*replica));
                }
                Event::Failed { weight } => add(Outcome::of_one(false, true, weight)),
                Event::Overdue => add(Outcome::of_one(true, false, 1.0)),
                Event::OnGpu { gpu, model, pod, last_ns } => {
                    if let Some(gpu) = fleet.named_by_call(&fleet.inventory.named(&gpu), clock) {
                        gpu.add_user(&model, &pod, time_ns, last_ns);
                    }
                }
                _ => {}
            }
        }
    }
}

fn hours_of(snapshot: &Snapshot, table: Table, window: Window) -> impl Iterator<Item = i64> {
    snapshot
        .hours(table)
        .filter(move |hour| window.hours().contains(hour) && plausible(Window::hour(*hour).since))
}

impl Watch {
    /// Replays the samples of one window and the spans of another, and passes each tick's events to `tell`.
    /// Gives the time of the last row.
    pub fn replay(
        &mut self,
        snapshot: &Snapshot,
        samples: Window,
        spans: Window,
        tell: impl FnMut(&Watch, Vec<Firing>),
    ) -> Result<Option<i64>> {
        let read = |hour: Window| {
            let mut own = snapshot.rows(&[Table::Spans], hour.intersect(spans))?.spans;
            own.retain(|span| !span.odd);
            Ok(own)
        };
        self.run(snapshot, samples, hours_of(snapshot, Table::Spans, spans).collect(), read, tell)
    }

    /// Lets the clock run through a gap in the data.
    fn wait(&mut self, last: i64, next: i64, tell: &mut dyn FnMut(&Watch, Vec<Firing>)) {
        let steps = (1..=STEPS_IN_A_GAP).map(|n| last + n * n * STEP_NS);
        for quiet in steps.take_while(|&quiet| quiet < next) {
            let events = self.tick(quiet);
            tell(self, events);
        }
    }

    /// `read` gives the traffic that began in each of `hours`. It may arrive in a later one.
    fn run<T: Arrival>(
        &mut self,
        snapshot: &Snapshot,
        samples: Window,
        mut hours: BTreeSet<i64>,
        mut read: impl FnMut(Window) -> Result<Vec<T>>,
        mut tell: impl FnMut(&Watch, Vec<Firing>),
    ) -> Result<Option<i64>> {
        hours.extend(hours_of(snapshot, Table::GpuSamples, samples));
        let (mut clock, mut traffic) = (None::<i64>, VecDeque::new());
        for &number in &hours {
            let hour = Window::hour(number);
            let mut samples = SampleQueue::read(snapshot, hour.intersect(samples))?;
            traffic.extend(read(hour)?);
            traffic.make_contiguous().sort_by_cached_key(T::time_ns);
            let end = if hours.contains(&(number + 1)) { hour.until } else { i64::MAX };
            loop {
                let firsts = [samples.first(), traffic.front().map(T::time_ns)];
                let Some(next) = firsts.into_iter().flatten().min().filter(|&next| next < end)
                else {
                    break;
                };
                if let Some(last) = clock {
                    self.wait(last, next, &mut tell);
                }
                let until = (next / STEP_NS + 1) * STEP_NS;
                let arriving = Vec::from_iter(
                    traffic.drain(..traffic.partition_point(|it| it.time_ns() < until)),
                );
                let lasts = [samples.last_before(until), arriving.last().map(T::time_ns), clock];
                let now = lasts.into_iter().flatten().fold(next, i64::max);
                samples.deliver_before(until, self, now);
                T::deliver(arriving, self, now);
                clock = Some(now);
                let events = self.tick(now);
                tell(self, events);
            }
        }
        Ok(clock)
    }
}

/// The alerts of a window depend on the traffic from this time on. If the traces fell silent before
/// the window, that is their last two hours, however long ago they were.
pub fn traffic_needed_since(snapshot: &Snapshot, query: &Query, rules: &Rules) -> i64 {
    let of_rates =
        [Alert::BreachRate, Alert::FailureRate, Alert::BurnRate].map(|kind| rules.of(kind));
    let watched = of_rates.iter().filter(|rule| rule.severity != Severity::Off);
    let longest_ns = watched.map(|rule| rule.duration_ns).fold(0, i64::max);
    let usual = query.window.since.saturating_sub(longest_ns + HOUR);
    let before = Window { until: query.window.since, ..Window::ALL };
    let last =
        hours_of(snapshot, Table::Spans, before).filter(|&it| it < hour_of(before.until)).last();
    last.map_or(usual, |hour| usual.min(Window::hour(hour - 1).since))
}

/// The time up to which a window's silence is an outage, and not merely the end of the data: the
/// store's last row, or else the present for a window that has been asked for after that row.
fn silent_until(snapshot: &Snapshot, window: Window) -> i64 {
    let ends = Table::ALL.into_iter().filter_map(|table| Some(snapshot.range(table)?.until));
    let (end, now) = (ends.max().filter(|&end| end > window.since), Time::now().0);
    end.unwrap_or(now).min(now).min(window.until) - 1
}

/// The firings that touch the query's window, by start. One that has not ended with the window or the data has no end.
pub fn alerts(snapshot: &Snapshot, query: &Query, rules: &Rules) -> Result<Vec<Firing>> {
    let spans = Window { since: traffic_needed_since(snapshot, query, rules), ..query.window };
    firings(snapshot, query, rules, |watch, samples, note| {
        for earlier in spans_to_learn_from(snapshot, spans.since) {
            watch.learn(&earlier?);
            if watch.knows_calls() {
                break;
            }
        }
        watch.replay(snapshot, samples, spans, note)
    })
}

/// As [`alerts`], but far quicker, since it is given the traffic in the order of time and reads no span.
pub fn alerts_over(
    snapshot: &Snapshot,
    query: &Query,
    rules: &Rules,
    mut traffic: Vec<Activity>,
) -> Result<Vec<Firing>> {
    // The clock stops with the data, and a verification that is not overdue by then may yet end in time.
    let last_heard =
        traffic.iter().rfind(|it| matches!(it.event, Event::Heard { .. })).map(|it| it.time_ns);
    let last_sample =
        snapshot.range(Table::GpuSamples).map(|range| range.until.min(query.window.until));
    traffic.retain(|it| Some(it.time_ns) <= last_heard.max(last_sample));
    let hours = traffic
        .iter()
        .map(|it| it.time_ns)
        .filter(|&time| plausible(time))
        .map(|time| time / HOUR)
        .collect();
    let read = |hour: Window| {
        let [first, end] =
            [hour.since, hour.until].map(|time| traffic.partition_point(|it| it.time_ns < time));
        Ok(traffic[first..end].to_vec())
    };
    firings(snapshot, query, rules, |watch, samples, note| {
        watch.run(snapshot, samples, hours, read, note)
    })
}

fn firings(
    snapshot: &Snapshot,
    query: &Query,
    rules: &Rules,
    replay: impl FnOnce(&mut Watch, Window, &mut dyn FnMut(&Watch, Vec<Firing>)) -> Result<Option<i64>>,
) -> Result<Vec<Firing>> {
    let longest_ns = Alert::ALL
        .into_iter()
        .map(|kind| rules.of(kind).duration_ns)
        .fold(leak::LONGEST_NS, i64::max);
    let (window, mut all) = (query.window, BTreeMap::new());
    let mut note = |watch: &Watch, events: Vec<Firing>| {
        for mut firing in events {
            let subject = &mut firing.finding.subject;
            let key = (
                firing.start,
                firing.alert,
                subject.gpu.clone(),
                subject.non_production,
                firing.fired,
            );
            // The GPU's UUID and its calls may have come only after the alert fired.
            let name = subject.gpu.as_deref().map(|name| watch.fleet.inventory.named(name));
            if let Some((name, watched)) = name.and_then(|it| watch.fleet.gpus.get_key_value(&it)) {
                let known = watched.gpu.subject(name);
                subject.gpu = known.gpu;
                subject.model = subject.model.take().or(known.model);
                subject.pod = subject.pod.take().or(known.pod);
            }
            all.insert(key, firing);
        }
    };
    let mut watch = Watch::new(query, rules, SETTLE_NS).with_key(snapshot.key());
    let samples = Window { since: window.since.saturating_sub(longest_ns), ..window };
    let samples = if rules.watches_gpus() { samples } else { Window::default() };
    if let Some(mut clock) = replay(&mut watch, samples, &mut note)? {
        let end = silent_until(snapshot, window);
        if end - clock > rules.of(Alert::TelemetryGone).duration_ns {
            watch.wait(clock, end, &mut note);
            clock = end;
        }
        let mut events = watch.finish(clock);
        events.extend(watch.firing().map(|firing| firing.clone().lasting_until(clock)));
        note(&watch, events);
    }
    let is_of_model =
        |firing: &Firing| query.model.as_ref().is_none_or(|model| firing.is_about(model));
    Ok(all
        .into_values()
        .filter(|firing| firing.end.is_none_or(|end| end.0 >= window.since) && is_of_model(firing))
        .collect())
}
