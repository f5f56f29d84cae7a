//! One period beside an earlier one, over the hours that both have data for, with noise told from change.
//!
//! Breaches come in bursts, so a test that took each verification for independent would call every
//! incident a trend. Both periods are cut into parts instead, and a change must show part by part.

use std::collections::BTreeSet;

use gpublame_telemetry::stats::mean;
use gpublame_telemetry::time::{SECOND, Time, Window};
use serde::Serialize;

use super::{Latency, Line, Percentiles, Report};
use crate::{Query, Result, Session};

const PARTS: usize = 12;
const LEAST_PARTS: usize = 5;
/// A difference is beyond noise from this many standard errors.
const SIGNIFICANCE: f64 = 3.2;
/// A lasting change is at least the first share, and an episode at least the second.
const LEAST: (f64, f64) = (0.05, 0.25);
/// Periods whose data begins and ends within this share of each other's have like hours as they are.
const ALIKE: f64 = 0.05;
/// A count or a rate needs so many verifications on each side.
const LEAST_COUNT: usize = 30;
/// Each percentile, the count that it needs, and its standard error for one duration, in units of the way from p50 to p95.
const PERCENTILES: [(&str, usize, f64); 3] =
    [("p50_ms", LEAST_COUNT, 0.5), ("p95_ms", 100, 1.5), ("p99_ms", 500, 4.0)];

/// What a difference amounts to.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reading {
    /// Chance would give as much.
    Noise,
    /// It is real, and comes from a part of the period, as an incident does.
    Episode,
    /// It shows throughout the period.
    Change,
    /// One of the periods has too few verifications or calls to tell.
    TooLittleData,
}

/// One figure in both periods.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Difference {
    /// None for the verifications as a whole.
    pub model: Option<String>,
    /// `verifications`, `breach_rate`, `failure_rate`, `p50_ms`, `p95_ms` or `p99_ms`.
    pub figure: &'static str,
    pub before: f64,
    pub now: f64,
    pub reading: Reading,
}

/// The differences from an earlier period. There are none if the two have no hours with data in common.
#[derive(Debug, Default, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Change {
    /// The earlier period, as far as it was compared.
    pub since: Option<Time>,
    pub until: Option<Time>,
    pub differences: Vec<Difference>,
    /// Some hours were left out, since only one period has data for them.
    pub is_partial: bool,
    /// The kinds of card that served before and now, if they differ.
    pub cards: Option<[Vec<String>; 2]>,
}

type Parts = [Option<f64>; PARTS];

/// One period's report, and the time of it that is compared.
#[derive(Clone, Copy)]
struct Period<'a> {
    report: &'a Report,
    window: Window,
}

/// The time from a report's first bucket with a verification to its last.
fn extent(report: &Report) -> Option<Window> {
    let charts = &report.charts;
    let edge = |at: usize| charts.start.0 + at as i64 * charts.step_s * SECOND;
    let first = charts.verifications.iter().position(Option::is_some)?;
    let last = charts.verifications.iter().rposition(Option::is_some)?;
    let scope = &report.findings.scope;
    let asked = Window { since: scope.since?.0, until: scope.until?.0 };
    Some(asked.intersect(Window { since: edge(first), until: edge(last + 1) }))
}

fn shifted(window: Window, ns: i64) -> Window {
    Window { since: window.since.saturating_add(ns), until: window.until.saturating_add(ns) }
}

impl Period<'_> {
    /// A line's mean in each part. `missing` stands for a bucket with no value.
    fn parts(&self, line: &Line, missing: Option<f32>) -> Parts {
        let charts = &self.report.charts;
        let step_ns = charts.step_s * SECOND;
        let edge =
            |part: usize| self.window.since + self.window.length() / PARTS as i64 * part as i64;
        // A part that is shorter than a bucket takes the bucket that holds its middle.
        let is_in = |bucket: usize, part: usize| {
            let since = charts.start.0 + bucket as i64 * step_ns;
            let own = edge(part)..edge(part + 1);
            own.contains(&(since + step_ns / 2))
                || (since..since + step_ns).contains(&own.start.midpoint(own.end))
        };
        std::array::from_fn(|part| {
            let own = line.iter().enumerate().filter(|(bucket, _)| is_in(*bucket, part));
            mean(own.filter_map(|(_, value)| value.or(missing)).map(f64::from))
        })
    }

    /// The verifications a second in each part that has any.
    fn traffic(&self) -> Parts {
        let charts = &self.report.charts;
        let counts = self.parts(&charts.verifications, Some(0.0));
        counts.map(|count| Some(count.filter(|&count| count > 0.0)? / charts.step_s as f64))
    }

    /// The share of each part's verifications that a line counts.
    fn shares(&self, line: &Line) -> Parts {
        let some = self.parts(line, Some(0.0));
        let all = self.parts(&self.report.charts.verifications, Some(0.0));
        std::array::from_fn(|at| Some(some[at]? / all[at].filter(|&all| all > 0.0)?))
    }

    /// The durations of a model's calls or of the verifications, their number, and their lines.
    fn latency(&self, model: Option<&String>) -> Option<(Latency, usize, &Percentiles)> {
        let Report { findings, charts, .. } = self.report;
        let Some(name) = model else {
            return Some((findings.counts.latency, findings.counts.verifications, &charts.latency));
        };
        let own = findings.models.iter().find(|own| own.model == *name)?;
        Some((own.latency, own.calls, &charts.models.get(name)?.latency))
    }

    fn cards(&self) -> Vec<String> {
        let replicas = self.report.findings.models.iter().flat_map(|model| &model.replicas);
        Vec::from_iter(BTreeSet::from_iter(replicas.filter_map(|replica| replica.card.clone())))
    }
}

/// Whether the parts, taken in pairs, differ the same way.
fn is_throughout([before, now]: [Parts; 2]) -> bool {
    let differences: Vec<f64> =
        before.into_iter().zip(now).filter_map(|(before, now)| Some(now? - before?)).collect();
    let count = differences.len() as f64;
    let usual = mean(differences.iter().copied()).unwrap_or(0.0);
    let variance = differences.iter().map(|difference| (difference - usual).powi(2)).sum::<f64>()
        / (count - 1.0);
    differences.len() >= LEAST_PARTS && usual.abs() > SIGNIFICANCE * (variance / count).sqrt()
}

/// A figure of both periods, with what it takes to judge their difference.
struct Figure {
    name: &'static str,
    values: [Option<f64>; 2],
    parts: [Parts; 2],
    /// The standard error that chance alone gives the difference.
    error: f64,
    has_enough: bool,
}

impl Figure {
    fn difference(self, model: Option<&String>) -> Option<Difference> {
        let [Some(before), Some(now)] = self.values else { return None };
        let gap = (now - before).abs();
        let least = before.min(now);
        let reading = match () {
            _ if !self.has_enough => Reading::TooLittleData,
            _ if gap <= SIGNIFICANCE * self.error => Reading::Noise,
            _ if gap >= LEAST.0 * least && is_throughout(self.parts) => Reading::Change,
            _ if gap >= LEAST.1 * least => Reading::Episode,
            _ => Reading::Noise,
        };
        Some(Difference { model: model.cloned(), figure: self.name, before, now, reading })
    }
}

/// The count of verifications, and the two rates. Says too whether a part that only one period has was left out of the count.
fn of_counts(both: [Period; 2]) -> ([Figure; 3], bool) {
    let counts = both.map(|period| &period.report.findings.counts);
    let all = counts.map(|counts| counts.verifications as f64);
    let has_enough = counts.iter().all(|counts| counts.verifications >= LEAST_COUNT);
    let traffic = both.map(|period| period.traffic());
    let like = [0, 1].map(|side| {
        let own = traffic[side].iter().zip(traffic[1 - side]);
        let shared: f64 = own.filter_map(|(own, other)| other.and(*own)).sum();
        let whole: f64 = traffic[side].iter().flatten().sum();
        if has_enough && whole > 0.0 { (all[side] * shared / whole).round() } else { all[side] }
    });
    let rate = |name, values: [Option<f64>; 2], parts| {
        let [before, now] = values.map(|rate| rate.unwrap_or(0.0));
        let pooled = (before * all[0] + now * all[1]) / (all[0] + all[1]);
        let error = (pooled * (1.0 - pooled) * (1.0 / all[0] + 1.0 / all[1])).sqrt();
        Figure { name, values, parts, error, has_enough }
    };
    let error = (like[0] + like[1]).sqrt();
    let figures = [
        Figure { name: "verifications", values: like.map(Some), parts: traffic, error, has_enough },
        rate(
            "breach_rate",
            counts.map(|counts| counts.breach_rate),
            both.map(|period| period.shares(&period.report.charts.breaches)),
        ),
        rate(
            "failure_rate",
            counts.map(|counts| counts.failure_rate),
            both.map(|period| period.shares(&period.report.charts.failed)),
        ),
    ];
    (figures, like != all)
}

fn of_latency(both: &[Period; 2], model: Option<&String>) -> Vec<Difference> {
    let [Some(before), Some(now)] = both.each_ref().map(|period| period.latency(model)) else {
        return vec![];
    };
    let sides = [before, now];
    let variance = |(latency, count, _): &(Latency, usize, _)| {
        (latency.p95_ms.unwrap_or(0.0) - latency.p50_ms.unwrap_or(0.0)).powi(2) / *count as f64
    };
    let spread = sides.iter().map(variance).sum::<f64>().sqrt();
    let figure = |(at, (name, least, error)): (usize, (&'static str, usize, f64))| Figure {
        name,
        values: sides.map(|(own, ..)| [own.p50_ms, own.p95_ms, own.p99_ms][at]),
        parts: [0, 1].map(|side| {
            let lines = sides[side].2;
            both[side].parts([&lines.p50_ms, &lines.p95_ms, &lines.p99_ms][at], None)
        }),
        error: error * spread,
        has_enough: sides.iter().all(|(_, count, _)| *count >= least),
    };
    PERCENTILES.into_iter().enumerate().filter_map(|own| figure(own).difference(model)).collect()
}

impl Session<'_> {
    fn brief_report_of(&self, window: Window) -> Result<Report> {
        self.with_query(&Query { window, ..self.query.clone() })?.brief_report()
    }

    /// Compares this session's report with the same window some time earlier.
    pub fn compare(&self, now: &Report, earlier: Window) -> Result<Change> {
        let before = self.brief_report_of(earlier)?;
        let back_ns = now.findings.scope.since.unwrap_or_default().0.saturating_sub(earlier.since);
        let scope = &before.findings.scope;
        let nothing = Change { since: scope.since, until: scope.until, ..Change::default() };
        let Some((then, own)) = extent(&before).zip(extent(now)) else { return Ok(nothing) };
        let like = own.intersect(shifted(then, back_ns));
        if like.length() == 0 {
            return Ok(nothing);
        }
        let windows = [shifted(like, -back_ns), like];
        let narrowed = |whole: Window, part: Window| {
            let is_cut = (part.length() as f64) < (1.0 - ALIKE) * whole.length() as f64;
            is_cut.then(|| self.brief_report_of(part)).transpose()
        };
        let cut = [narrowed(then, windows[0])?, narrowed(own, windows[1])?];
        let both = [
            Period { report: cut[0].as_ref().unwrap_or(&before), window: windows[0] },
            Period { report: cut[1].as_ref().unwrap_or(now), window: windows[1] },
        ];
        if both.iter().any(|period| period.report.findings.counts.verifications == 0) {
            return Ok(nothing);
        }
        let (counts, has_holes) = of_counts(both);
        let mut differences =
            Vec::from_iter(counts.into_iter().filter_map(|own| own.difference(None)));
        let models = now.findings.models.iter().map(|model| Some(&model.model));
        differences
            .extend([None].into_iter().chain(models).flat_map(|model| of_latency(&both, model)));
        let cards = both.map(|period| period.cards());
        let scope = &both[0].report.findings.scope;
        Ok(Change {
            since: scope.since,
            until: scope.until,
            differences,
            is_partial: has_holes || cut.iter().any(Option::is_some),
            cards: (cards[0] != cards[1] && cards.iter().all(|own| !own.is_empty()))
                .then_some(cards),
        })
    }
}
