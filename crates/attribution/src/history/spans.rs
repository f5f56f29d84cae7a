//! The lasting changes in the time of what is no model: dependencies, hops and the gateway.

use std::collections::BTreeMap;

use gpublame_telemetry::time::{DAY, Window};
use gpublame_trace::{Name, Operation};

use super::plateaus::{Level, Point, healthy, quantile_of};
use super::profile::{SpanKind, SpanProfile, Times};
use super::steps::{Step, Threshold, WANDER, steps};
use super::{Change, Factor, History, Target};
use crate::finding::Finding;
use crate::rules::{self, Evidence, Hop, SlowSpan};
use crate::thresholds::{MIN_SPREAD, SLOW_RATIO};

const OF_THE_KIND: Threshold =
    Threshold { least_ratio: SLOW_RATIO, least_hours: 2, healthy_log: None };
const OF_A_CALLEE: Threshold = Threshold { healthy_log: Some(0.0), ..OF_THE_KIND };
/// A span's time is weighed beside this share of a verification's, so that 1 ms that triples is no change.
const MATERIAL_SHARE: f64 = 0.1;

struct Row<'a> {
    hour: i64,
    profile: &'a SpanProfile,
    during: Window,
    times: Times,
}

/// The rows of one kind of span at one site, by hour.
struct Series<'a> {
    history: &'a History,
    site: &'a Name,
    kind: &'a SpanKind,
    rows: Vec<Row<'a>>,
    beside_ms: f64,
    /// The usual deviation of the times, as a share of their mean.
    spread: f64,
}

pub fn changes(history: &History) -> Vec<Change> {
    let mut by_kind = BTreeMap::<(&Name, &SpanKind), Vec<Row>>::new();
    let mut verifications = BTreeMap::<&Name, Vec<Level>>::new();
    for (&hour, profile) in &history.hours {
        for (site, times) in &profile.verifications {
            verifications.entry(site).or_default().push(times.level());
        }
        for own in
            profile.spans.iter().filter(|own| own.is_beside_models || history.traffic.is_empty())
        {
            let rows = own.stretches.iter().map(|&(during, times)| Row {
                hour,
                profile: own,
                during,
                times,
            });
            by_kind.entry((&own.key.cohort.site, &own.key.kind)).or_default().extend(rows);
        }
    }
    let usual_ms = |(site, levels)| Some((site, healthy(levels)?.ms));
    let verifications = BTreeMap::from_iter(verifications.into_iter().filter_map(usual_ms));
    let series = by_kind.into_iter().filter_map(|((site, kind), rows)| {
        let spreads = rows.iter().map(|row| {
            ((row.times.deviation / row.times.mean.max(1e-3)).into(), row.times.count.into())
        });
        let spread = quantile_of(spreads, 0.5)?.max(MIN_SPREAD);
        Some(Series {
            history,
            site,
            kind,
            beside_ms: MATERIAL_SHARE * verifications.get(site)?,
            spread,
            rows,
        })
    });
    series.flat_map(|series| series.changes()).collect()
}

impl Series<'_> {
    /// A dependency that is slow for some calls only shows in the mean.
    fn level(&self, row: &Row) -> Level {
        let mean = f64::from(row.times.mean);
        let ms = mean + self.beside_ms;
        Level { ms, spread: self.spread * mean / ms, count: row.times.count as usize }
    }

    fn point(during: Window, Level { ms, spread, count }: Level) -> Point {
        let error = (spread / (count as f64).sqrt()).hypot(WANDER);
        Point { during, log: ms.ln(), error, count: count as f64 }
    }

    fn hourly(&self, rows: &[&Row]) -> BTreeMap<i64, Point> {
        let point = |own: &[&Row]| {
            let since = own.iter().map(|row| row.during.since).min()?;
            let until = own.iter().map(|row| row.during.until).max()?;
            let level = healthy(own.iter().map(|row| self.level(row)))?;
            Some((own[0].hour, Series::point(Window { since, until }, level)))
        };
        rows.chunk_by(|a, b| a.hour == b.hour).filter_map(point).collect()
    }

    /// First the steps of all these spans, and then those of the hops to each replica against the others.
    fn changes(&self) -> Vec<Change> {
        let all = Vec::from_iter(&self.rows);
        let hours = self.hourly(&all);
        let mut changes = Vec::new();
        for mut step in steps(&Vec::from_iter(hours.values().copied()), OF_THE_KIND) {
            step.sharpen(&Vec::from_iter(
                all.iter().map(|row| Series::point(row.during, self.level(row))),
            ));
            changes.extend(self.change(&step, &all, None, 0.0));
        }
        let mut by_callee = BTreeMap::<&Name, Vec<&Row>>::new();
        for row in &self.rows {
            row.profile
                .key
                .callee
                .iter()
                .for_each(|(callee, _)| by_callee.entry(callee).or_default().push(row));
        }
        for (callee, rows) in by_callee {
            let against_all =
                |hour: i64, own: Point| Point { log: own.log - hours[&hour].log, ..own };
            let own = Vec::from_iter(
                self.hourly(&rows).into_iter().map(|(hour, point)| against_all(hour, point)),
            );
            for mut step in steps(&own, OF_A_CALLEE) {
                let fine = rows
                    .iter()
                    .map(|row| against_all(row.hour, Series::point(row.during, self.level(row))));
                step.sharpen(&Vec::from_iter(fine));
                let last = rows[rows.len() - 1];
                if hours.range(last.hour + 2..).next().is_some() {
                    step.during.until = step.during.until.min(last.during.until);
                }
                let first =
                    rows.iter().find(|row| row.during.until > step.during.since).unwrap_or(&last);
                changes.extend(self.change(&step, &rows, Some(callee), hours[&first.hour].log));
            }
        }
        changes
    }

    /// The step's series is the logarithm of the rows' levels, less `unit_log`.
    fn change(
        &self,
        step: &Step,
        rows: &[&Row],
        callee: Option<&Name>,
        unit_log: f64,
    ) -> Option<Change> {
        let time_ms = |log: f64| ((log + unit_log).exp() - self.beside_ms).max(1e-3);
        let first = rows.iter().find(|row| row.during.until > step.during.since + 1)?;
        let is_healthy = |row: &&Row| match callee {
            Some(callee) => {
                row.hour == first.hour
                    && row.profile.key.callee.as_ref().is_some_and(|own| own.0 != *callee)
            }
            None => row.during.until <= step.during.since,
        };
        let last_ns = self.rows.iter().rfind(is_healthy)?.during.since;
        let before =
            self.rows.iter().filter(is_healthy).filter(|row| row.during.since >= last_ns - DAY);
        let healthy = healthy(before.map(|row| row.times.level()))?;
        let target = Target::Span { kind: self.kind.clone(), callee: callee.cloned(), healthy };
        let is_from_the_start =
            self.history.seen.is_some_and(|seen| first.hour == *seen.hours().start());
        let ratios = step.levels.iter().map(|&(since, log)| {
            (
                since,
                [super::change::in_fiftieths((time_ms(log) / time_ms(step.before_log)).ln()); 2],
            )
        });
        let mut pools = self.history.traffic.iter();
        let model = pools
            .find(|(pool, traffic)| pool.site == *self.site && traffic.stage == self.kind.stage);
        let service =
            first.profile.key.callee.as_ref().map_or(&self.kind.service, |(_, service)| service);
        Some(Change {
            site: self.site.clone(),
            stage: self.kind.stage.clone(),
            model: model.map(|(pool, _)| pool.model.clone()),
            service: service.clone(),
            began_ns: (callee.is_none() || !is_from_the_start).then_some(step.during.since),
            before: time_ms(step.before_log),
            after: time_ms(step.last_log()),
            ratios: ratios.collect(),
            finding: self.finding(first, healthy, time_ms(step.levels[0].1), callee),
            ..Change::of(step, Factor::SelfTime, target)
        })
    }

    fn finding(&self, first: &Row, usual: Level, self_ms: f64, callee: Option<&Name>) -> Finding {
        let SpanKind { service, name, is_leaf, is_outgoing, .. } = self.kind.clone();
        let hop = first.profile.key.callee.clone().map(|(process, callee_service)| Hop {
            caller: service.clone(),
            callee_process: if callee.is_some() { process } else { callee_service.clone() },
            callee: callee_service,
            between_them: Some(1.0),
            ..Hop::default()
        });
        let serves_a_model =
            |hop: &Hop| self.history.traffic.values().any(|pool| pool.service == hop.callee);
        let profile = &self.history.hours[&first.hour];
        let is_called = profile
            .spans
            .iter()
            .any(|other| other.key.callee.as_ref().is_some_and(|own| own.1 == service));
        let span = SlowSpan {
            role: Default::default(),
            may_lack_children: false,
            spare_gpus: 0,
            self_ms,
            usual,
            is_leaf,
            has_models: !self.history.traffic.is_empty(),
            may_hide_a_model: is_leaf && is_outgoing && gpublame_trace::names::is_inference(&name),
            is_in_the_caller: !is_called && !is_outgoing && hop.is_none(),
            leads_to_a_model: hop.as_ref().is_some_and(serves_a_model),
            is_sampled: profile.loads.iter().any(|load| load.weight > 1.0),
            has_lasted: true,
            operation: Operation { service, name },
            hop,
        };
        Finding { replica: callee.cloned(), ..rules::judge(Evidence::SlowSpan(&span)) }
    }
}
