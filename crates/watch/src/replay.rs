//! Feeds a store's rows to a watch, as if they were arriving.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_store::{Result, Snapshot, Table};
use gpublame_telemetry::Span;
use gpublame_telemetry::time::{HOUR, SECOND, Window, plausible};
use gpublame_trace::Query;

use crate::{Firing, Kind, Rules, SETTLE_NS, Watch, leak};

/// The clock moves in steps of this, and in longer ones through a gap.
const STEP_NS: i64 = 5 * SECOND;
const STEPS_IN_A_GAP: usize = 60;

fn end(span: &Span) -> i64 {
    span.start_ns + span.duration_ns
}

impl Watch {
    /// Replays the samples of one window and the spans of another, and passes each tick's events to `tell`.
    /// Gives the time of the last row.
    pub fn replay(
        &mut self,
        snapshot: &Snapshot,
        samples: Window,
        spans: Window,
        mut tell: impl FnMut(&Watch, Vec<Firing>),
    ) -> Result<Option<i64>> {
        let within = |table, window: Window| {
            snapshot.hours(table).filter(move |hour| {
                window.hours().contains(hour) && plausible(Window::hour(*hour).since)
            })
        };
        let hours: BTreeSet<i64> =
            within(Table::GpuSamples, samples).chain(within(Table::Spans, spans)).collect();
        let (mut clock, mut waiting): (Option<i64>, Vec<Span>) = (None, Vec::new());
        for &number in &hours {
            let hour = Window::hour(number);
            let mut own = snapshot.rows(&[Table::GpuSamples], hour.intersect(samples))?.samples;
            own.sort_by_key(|sample| sample.time_ns);
            // A span arrives when it ends, which may be in a later hour.
            waiting.append(&mut snapshot.rows(&[Table::Spans], hour.intersect(spans))?.spans);
            waiting.retain(|span| !span.odd);
            waiting.sort_by_cached_key(end);
            let ended = if hours.contains(&(number + 1)) {
                waiting.partition_point(|span| end(span) < hour.until)
            } else {
                waiting.len()
            };
            let (mut own, mut arriving) = (&own[..], &waiting[..ended]);
            while let Some(next) = own
                .first()
                .map(|sample| sample.time_ns)
                .into_iter()
                .chain(arriving.first().map(end))
                .min()
            {
                let silent = clock.into_iter().flat_map(|last| {
                    (1..=STEPS_IN_A_GAP as i64).map(move |n| last + n * n * STEP_NS)
                });
                for quiet in silent.take_while(|&quiet| quiet < next) {
                    let events = self.tick(quiet);
                    tell(self, events);
                }
                let until = (next / STEP_NS + 1) * STEP_NS;
                let samples = own
                    .split_off(..own.partition_point(|sample| sample.time_ns < until))
                    .unwrap_or_default();
                let spans = arriving
                    .split_off(..arriving.partition_point(|span| end(span) < until))
                    .unwrap_or_default();
                let now = samples
                    .last()
                    .map(|sample| sample.time_ns)
                    .max(spans.last().map(end))
                    .max(clock)
                    .unwrap_or(next);
                self.add(spans, samples, now);
                clock = Some(now);
                let events = self.tick(now);
                tell(self, events);
            }
            waiting.drain(..ended);
        }
        Ok(clock)
    }
}

/// The firings that touch the query's window, by start. One that has not ended with the window or the data has no end.
pub fn alerts(snapshot: &Snapshot, query: &Query, rules: &Rules) -> Result<Vec<Firing>> {
    let (window, longest) = (
        query.window,
        Kind::ALL.map(|kind| rules.of(kind).duration_ns).into_iter().max().unwrap_or(0),
    );
    let from = |before: i64| Window { since: window.since.saturating_sub(before), ..window };
    let mut all = BTreeMap::new();
    let mut note = |watch: &Watch, events: Vec<Firing>| {
        for mut firing in events {
            let subject = &mut firing.finding.subject;
            let key = (firing.start, firing.alert, subject.gpu.clone(), firing.fired);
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
    if let Some(clock) = watch.replay(
        snapshot,
        from(longest.max(leak::LONGEST_NS)),
        from(rules.of(Kind::BreachRate).duration_ns + HOUR),
        &mut note,
    )? {
        let mut events = watch.finish(clock);
        events.extend(watch.firing().cloned());
        note(&watch, events);
    }
    let is_of_model =
        |firing: &Firing| query.model.as_ref().is_none_or(|model| firing.is_about(model));
    Ok(all
        .into_values()
        .filter(|firing| firing.end.is_none_or(|end| end.0 >= window.since) && is_of_model(firing))
        .collect())
}
