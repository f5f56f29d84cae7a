//! From a session to its findings, and to its report.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use gpublame_attribution::stats::rounded;
use gpublame_telemetry::stats::fraction;
use gpublame_telemetry::time::ms;

use super::*;
use crate::rollups::WindowRollups;
use crate::{Result, Session};

/// How many waterfalls a report has for each model, and for the stages without one.
const WATERFALLS: usize = 3;

fn count_by<K: Ord>(keys: impl Iterator<Item = K>) -> BTreeMap<K, usize> {
    let mut counts = BTreeMap::new();
    keys.for_each(|key| *counts.entry(key).or_default() += 1);
    counts
}

impl Session<'_> {
    /// Counts the window's verifications and blames each breach.
    pub fn findings(&self) -> Result<Findings> {
        let (query, hours) = (self.query, self.rollups()?);
        let rollups = WindowRollups::of(&hours, query)?;
        let comparer = distinctions::Comparer::new(hours.iter().map(|hour| &hour.attributes));
        let describer = incidents::Describer {
            inventory: &self.inventory,
            comparer,
            budget_ms: ms(query.budget_ns),
        };
        let (overview, counts, quality) = (self.overview()?, rollups.counts()?, rollups.quality()?);
        let by_stage = count_by(rollups.breaches.iter().map(|breach| &breach.stage));
        let stages = rollups.stages()?.into_iter().map(|(stage, own)| Stage {
            breaches: by_stage.get(&stage).copied().unwrap_or(0),
            stage,
            models: own.models,
            within_budget: own.within_budget,
            breaching: own.breaching,
        });
        let allowed = 1.0 - query.objective;
        let mut findings = Findings {
            schema: SCHEMA,
            verdict: String::new(),
            scope: overview.scope.clone(),
            budget_ms: ms(query.budget_ns),
            unfinished: quality.unfinished,
            objective: Objective {
                target: query.objective,
                met: quality.missed_rate.map(|rate| rate <= allowed + 1e-12),
                failures: rollups.failures.len(),
                allowed_breaches: rounded(allowed * counts.verifications as f64),
                error_budget_left: quality
                    .missed_rate
                    .filter(|_| allowed > 0.0)
                    .map(|rate| rounded(1.0 - rate / allowed)),
            },
            counts,
            warnings: vec![],
            models: self.models(&rollups)?,
            stages: stages.collect(),
            incidents: describer.incidents(&rollups.breaches, &rollups.failures),
            by: query.by.clone(),
            groups: if query.by.is_some() { rollups.groups()? } else { vec![] },
            breach_list: rollups.breaches,
            failure_list: rollups.failures,
        };
        findings.verdict = words::verdict(&findings, self, overview, &quality);
        findings.warnings = words::warnings(&findings, self, overview, &quality);
        Ok(findings)
    }

    fn models(&self, rollups: &WindowRollups) -> Result<Vec<Model>> {
        let (mut replicas, inferred) =
            (rollups.replicas()?, &self.overview()?.summary.inferred_models);
        for replica in replicas.values_mut().flatten() {
            replica.gpus.retain(|gpu| !gpu.is_empty());
            replica.gpu_labels = replica.gpus.iter().map(|gpu| self.inventory.label(gpu)).collect();
        }
        let mut causes = BTreeMap::<_, Vec<_>>::new();
        for ((model, cause), breaches) in count_by(
            rollups.breaches.iter().map(|breach| (breach.model.as_deref(), breach.root_cause)),
        ) {
            causes.entry(model).or_default().push(CauseCount {
                cause: cause.into(),
                root_cause: cause,
                breaches,
            });
        }
        let mut models = Vec::from_iter(rollups.models()?.into_iter().map(|own| {
            let model = own.name.unwrap_or_default();
            let mut causes = causes.get(&Some(&*model)).cloned().unwrap_or_default();
            causes.sort_by_key(|cause| Reverse(cause.breaches));
            let breaches = causes.iter().map(|cause| cause.breaches).sum();
            Model {
                inferred: inferred.contains(&*model),
                breaches,
                share: fraction(breaches, rollups.breaches.len()),
                causes,
                calls: own.figures.calls,
                latency: own.figures.latency,
                gpu_coverage: own.figures.gpu_coverage,
                replicas: replicas.remove(&model).unwrap_or_default(),
                model,
            }
        }));
        let p95 = |model: &Model| model.latency.p95_ms.unwrap_or(0.0);
        models.sort_by(|a, b| b.breaches.cmp(&a.breaches).then(p95(b).total_cmp(&p95(a))));
        Ok(models)
    }

    /// The findings, with charts and waterfalls.
    pub fn report(&self) -> Result<Report> {
        let (charts, findings) = (self.charts()?, self.findings()?);
        let mut largest: Vec<&Incident> = findings.incidents.iter().collect();
        largest.sort_by_key(|incident| Reverse(incident.size()));
        let mut worst: Vec<Worst> = Vec::new();
        for incident in largest {
            if worst.iter().filter(|shown| shown.breach.model == incident.model).count()
                < WATERFALLS
                && let Some(breach) = findings
                    .breach_list
                    .iter()
                    .chain(&findings.failure_list)
                    .find(|breach| breach.trace_id == incident.worst_trace_id)
            {
                let waterfall = crate::explain::waterfall_at(&self.cache, breach)?;
                worst
                    .extend(waterfall.map(|waterfall| Worst { breach: breach.clone(), waterfall }));
            }
        }
        Ok(Report { gpus: self.gpus(&findings)?, charts, worst, findings })
    }
}
