//! One period beside an earlier one, with noise told from change.
//!
//! Breaches come in bursts, so a test that took each verification for independent would call every
//! incident a trend. Both periods are cut into parts instead, and a change must show part by part.

use gpublame_telemetry::stats::mean;
use gpublame_telemetry::time::Time;
use serde::Serialize;

use super::{Line, Report};

const PARTS: usize = 12;
const LEAST_PARTS: usize = 5;
/// A difference is beyond noise from this many standard errors.
const SIGNIFICANCE: f64 = 3.2;
/// A lasting change is at least the first share, and an episode at least the second.
const LEAST: (f64, f64) = (0.05, 0.25);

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
}

/// One figure in both periods.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Difference {
    /// None for the verifications as a whole.
    pub model: Option<String>,
    /// `verifications`, `breach_rate`, `p50_ms` or `p95_ms`.
    pub figure: &'static str,
    pub before: f64,
    pub now: f64,
    pub reading: Reading,
}

/// The differences from an earlier period. There are none if either has no verification.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Change {
    pub since: Option<Time>,
    pub until: Option<Time>,
    pub differences: Vec<Difference>,
}

fn parts(line: &Line, missing: Option<f32>) -> [Option<f64>; PARTS] {
    std::array::from_fn(|at| {
        mean(
            line[at * line.len() / PARTS..(at + 1) * line.len() / PARTS]
                .iter()
                .filter_map(|value| value.or(missing))
                .map(f64::from),
        )
    })
}

/// Whether the parts, taken in pairs, differ the same way.
fn is_throughout([before, now]: [[Option<f64>; PARTS]; 2]) -> bool {
    let differences: Vec<f64> =
        before.into_iter().zip(now).filter_map(|(before, now)| Some(now? - before?)).collect();
    let (count, usual) =
        (differences.len() as f64, mean(differences.iter().copied()).unwrap_or(0.0));
    let variance = differences.iter().map(|difference| (difference - usual).powi(2)).sum::<f64>()
        / (count - 1.0);
    differences.len() >= LEAST_PARTS && usual.abs() > SIGNIFICANCE * (variance / count).sqrt()
}

impl Change {
    /// Compares two reports.
    pub fn between(before: &Report, now: &Report) -> Change {
        let (both, mut differences) = ([before, now], Vec::new());
        let counts = both.map(|report| report.findings.counts.verifications as f64);
        // `error` is the standard error that chance alone gives the difference.
        let mut add = |model: Option<&String>,
                       figure,
                       values: [Option<f64>; 2],
                       parts,
                       error: f64| {
            let [Some(before), Some(now)] = values else { return };
            let (gap, least) = ((now - before).abs(), before.min(now));
            let reading = match () {
                _ if gap <= SIGNIFICANCE * error => Reading::Noise,
                _ if gap >= LEAST.0 * least && is_throughout(parts) => Reading::Change,
                _ if gap >= LEAST.1 * least => Reading::Episode,
                _ => Reading::Noise,
            };
            differences.push(Difference { model: model.cloned(), figure, before, now, reading });
        };
        if !counts.contains(&0.0) {
            let a_second = |report: &Report, line: &Line| {
                parts(line, Some(0.0))
                    .map(|count| count.map(|count| count / report.charts.step_s as f64))
            };
            let traffic = both.map(|report| a_second(report, &report.charts.verifications));
            add(None, "verifications", counts.map(Some), traffic, (counts[0] + counts[1]).sqrt());
            let breaches = both.map(|report| a_second(report, &report.charts.breaches));
            let rates = [0, 1].map(|side| {
                std::array::from_fn(|at| {
                    Some(breaches[side][at]? / traffic[side][at].filter(|&all| all > 0.0)?)
                })
            });
            let pooled = (before.findings.counts.breaches + now.findings.counts.breaches) as f64
                / (counts[0] + counts[1]);
            add(
                None,
                "breach_rate",
                both.map(|report| report.findings.counts.breach_rate),
                rates,
                (pooled * (1.0 - pooled) * (1.0 / counts[0] + 1.0 / counts[1])).sqrt(),
            );

            for model in
                [None].into_iter().chain(now.findings.models.iter().map(|model| Some(&model.model)))
            {
                let [Some(first), Some(second)] = both.map(|report| match model {
                    None => Some((
                        report.findings.counts.latency,
                        report.findings.counts.verifications,
                        &report.charts.latency,
                    )),
                    Some(name) => report
                        .findings
                        .models
                        .iter()
                        .find(|own| own.model == *name)
                        .zip(report.charts.models.get(name))
                        .map(|(own, charts)| (own.latency, own.calls, &charts.latency)),
                }) else {
                    continue;
                };
                // Of a percentile of durations that are spread about as far as p50 is from p95.
                let error = |factor: f64| {
                    [first, second]
                        .map(|(latency, count, _)| {
                            (factor
                                * (latency.p95_ms.unwrap_or(0.0) - latency.p50_ms.unwrap_or(0.0)))
                            .powi(2)
                                / count as f64
                        })
                        .iter()
                        .sum::<f64>()
                        .sqrt()
                };
                add(
                    model,
                    "p50_ms",
                    [first.0.p50_ms, second.0.p50_ms],
                    [first, second].map(|side| parts(&side.2.p50_ms, None)),
                    error(0.5),
                );
                add(
                    model,
                    "p95_ms",
                    [first.0.p95_ms, second.0.p95_ms],
                    [first, second].map(|side| parts(&side.2.p95_ms, None)),
                    error(1.5),
                );
            }
        }
        Change {
            since: before.findings.scope.since,
            until: before.findings.scope.until,
            differences,
        }
    }
}
