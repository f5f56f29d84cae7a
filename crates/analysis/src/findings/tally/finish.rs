//! From a window's sums to its [`Findings`].

use std::cmp::Reverse;
use std::collections::BTreeMap;

use gpublame_telemetry::stats::{fraction, quantiles};
use gpublame_telemetry::time::ms;

use super::{Counter, ModelSums, StageSums, Tally, rounded};
use crate::Survey;
use crate::findings::*;
use crate::reduce::Name;
use crate::survey::Overview;

fn latency(durations: &mut [f32]) -> Latency {
    let all = quantiles(durations, [0.5, 0.95, 0.99]);
    let [p50_ms, p95_ms, p99_ms] = [0, 1, 2].map(|at| all.map(|all| rounded(all[at])));
    Latency { p50_ms, p95_ms, p99_ms }
}

impl Counter {
    fn finish(mut self) -> Counts {
        Counts {
            verifications: self.durations.len(),
            breaches: self.breaches,
            failed: self.failed,
            breach_rate: (self.weight > 0.0).then(|| self.breach_weight / self.weight),
            estimated_verifications: self.weight.round(),
            latency: latency(&mut self.durations),
        }
    }
}

impl Tally {
    pub fn finish(mut self, survey: &Survey, overview: &Overview) -> Findings {
        let query = survey.query;
        self.breaches.sort_by_key(|breach| (breach.start, breach.trace_id));
        let counts = self.all.finish();
        let breaches = self.breaches;

        let mut models: Vec<Model> = self
            .models
            .into_iter()
            .map(|(name, sums)| {
                sums.finish(&name, overview.outline.inferred_models.contains(&name), &breaches)
            })
            .collect();
        models.sort_by(|a, b| {
            b.breaches
                .cmp(&a.breaches)
                .then(b.latency.p95_ms.unwrap_or(0.0).total_cmp(&a.latency.p95_ms.unwrap_or(0.0)))
        });
        let mut stages: Vec<(Name, StageSums)> = self.stages.into_iter().collect();
        stages.sort_by(|a, b| (a.1.starts_ms / a.1.seen).total_cmp(&(b.1.starts_ms / b.1.seen)));
        let stage = |(name, sums): (Name, StageSums)| {
            let [within_budget, breaching] = [0, 1].map(|side| {
                let [wait_ms, host_ms, gpu_ms, work_ms, other_ms] =
                    sums.on_path[side].map(|sum| rounded(sum / self.sides[side].max(1.0)));
                PathTime { wait_ms, host_ms, gpu_ms, work_ms, other_ms }
            });
            let breaches = breaches.iter().filter(|breach| breach.stage == *name).count();
            Stage {
                stage: name.to_string(),
                models: sums.models.iter().map(ToString::to_string).collect(),
                breaches,
                within_budget,
                breaching,
            }
        };
        let mut groups: Vec<Group> = self
            .groups
            .into_iter()
            .map(|(value, counter)| Group { value, counts: counter.finish() })
            .collect();
        groups.sort_by_key(|group| Reverse((group.counts.breaches, group.counts.verifications)));

        let allowed = 1.0 - query.objective;
        let mut findings = Findings {
            schema: SCHEMA,
            verdict: String::new(),
            scope: overview.scope.clone(),
            budget_ms: ms(query.budget_ns),
            unfinished: self.unfinished,
            objective: Objective {
                target: query.objective,
                met: counts.breach_rate.map(|rate| rate <= allowed + 1e-12),
                allowed_breaches: rounded(allowed * counts.verifications as f64),
                error_budget_left: counts
                    .breach_rate
                    .filter(|_| allowed > 0.0)
                    .map(|rate| rounded(1.0 - rate / allowed)),
            },
            counts,
            warnings: vec![],
            models,
            stages: stages.into_iter().map(stage).collect(),
            incidents: incidents::gather(&breaches, &survey.roster, ms(query.budget_ns)),
            by: query.by.clone(),
            groups,
            breach_list: breaches,
        };
        findings.verdict = words::verdict(&findings, survey, overview, &self.doubts);
        findings.warnings = words::warnings(&findings, survey, overview, &self.doubts);
        findings
    }
}

impl ModelSums {
    fn finish(mut self, name: &str, inferred: bool, breaches: &[Breach]) -> Model {
        let mut causes: BTreeMap<Cause, usize> = BTreeMap::new();
        for breach in breaches.iter().filter(|breach| breach.model.as_deref() == Some(name)) {
            *causes.entry(breach.cause).or_default() += 1;
        }
        let own = causes.values().sum();
        let mut causes: Vec<CauseCount> =
            causes.into_iter().map(|(cause, breaches)| CauseCount { cause, breaches }).collect();
        causes.sort_by_key(|cause| Reverse(cause.breaches));
        let means = |sums: Replica| {
            let mean = |sum: f64| rounded(sum / sums.calls as f64);
            Replica {
                wait_ms: mean(sums.wait_ms),
                work_ms: mean(sums.work_ms),
                batch: mean(sums.batch),
                ..sums
            }
        };
        Model {
            model: name.into(),
            inferred,
            breaches: own,
            share: fraction(own, breaches.len()),
            causes,
            calls: self.durations.len(),
            gpu_coverage: fraction(self.with_samples, self.durations.len()),
            latency: latency(&mut self.durations),
            replicas: self.replicas.into_values().map(means).collect(),
        }
    }
}
