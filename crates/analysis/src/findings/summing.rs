//! From a session to its findings, and to its report.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use gpublame_telemetry::stats::fraction;
use gpublame_telemetry::stats::rounded;
use gpublame_telemetry::time::ms;
use polars::prelude::IntoLazy;

use super::*;
use crate::pipeline::side_by_side;
use crate::rollups::WindowRollups;
use crate::{Result, Session};

/// How many waterfalls a report has for each model, and for the stages without one.
const WATERFALLS: usize = 3;
/// So many typical verifications show which stages run side by side.
const TYPICAL_TRACES: usize = 5;

pub(super) fn count_by<K: Ord>(keys: impl Iterator<Item = K>) -> BTreeMap<K, usize> {
    let mut counts = BTreeMap::new();
    keys.for_each(|key| *counts.entry(key).or_default() += 1);
    counts
}

impl Session<'_> {
    /// Counts the window's verifications and blames each breach.
    pub fn findings(&self) -> Result<Findings> {
        let (query, hours) = (self.query, self.rollups()?);
        let rollups = WindowRollups::of(&hours, query)?;
        let (scope, strays) = self.scope_without_strays()?;
        let comparer = distinctions::Comparer::new(hours.iter().map(|hour| &hour.attributes));
        let remembered = self.remembered()?;
        let history = &remembered.history;
        let sites = hours.iter().flat_map(|hour| hour.sites.iter().cloned()).collect();
        let describer = incidents::Describer {
            inventory: &self.inventory,
            gpu_faults: hours.iter().flat_map(|hour| &hour.gpu_faults).collect(),
            comparer,
            budget_ms: ms(query.budget_ns),
            seen: history.seen.unwrap_or_default(),
            window: query.window,
        };
        let figures = || Ok((rollups.counts()?, rollups.quality()?, self.models(&rollups)?));
        let (incidents, figures): (_, Result<_>) =
            side_by_side(|| describer.incidents(&rollups.breaches, &rollups.failures), figures);
        let (overview, (counts, quality, models)) = (self.overview()?, figures?);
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
            verdict_incidents: vec![],
            scope,
            budget_ms: ms(query.budget_ns),
            unfinished: quality.unfinished,
            objective: Objective {
                slo: query.slo.clone(),
                target: query.objective,
                met: quality.missed_rate.map(|rate| rate <= allowed + 1e-12),
                missed_rate: quality.missed_rate,
                failures: rollups.failures.len(),
                allowed_breaches: rounded(allowed * counts.verifications as f64),
                error_budget_left: quality
                    .missed_rate
                    .filter(|_| allowed > 0.0)
                    .map(|rate| rounded(1.0 - rate / allowed)),
            },
            counts,
            doubts: vec![],
            leeway: Leeway::default(),
            warnings: vec![],
            models,
            stages: stages.collect(),
            incidents,
            ended: vec![],
            changes: self.lasting_changes(history, &rollups.breaches, &sites),
            history_from: history.seen.map(|seen| Time(seen.since)),
            by: query.by.clone(),
            groups: if query.by.is_some() { rollups.groups()? } else { vec![] },
            breach_list: rollups.breaches,
            failure_list: rollups.failures,
        };
        let mut named = Vec::new();
        findings.verdict = words::verdict(&findings, self, overview, &quality, &mut named);
        let standing = findings.changes.iter().find(|change| change.stands());
        findings
            .verdict
            .extend(standing.map(|change| format!(" {}", change.sentence(&query.zone))));
        findings.verdict_incidents = named;
        findings.warnings = words::warnings(&findings, self, overview, &quality);
        findings.warnings.extend(strays);
        doubts::add(&mut findings, self, &quality)?;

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
        for ((model, cause), breaches) in
            count_by(rollups.breaches.iter().map(|breach| (breach.model.as_deref(), breach.cause)))
        {
            causes.entry(model).or_default().push(CauseCount { cause, breaches });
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

    /// The findings with their charts, which is all that a period to compare with needs.
    pub fn brief_report(&self) -> Result<Report> {
        // An hour that is read for its profile gives its summary too.
        self.remembered()?;
        // The charts come next, since the pass that makes their tables makes the findings' rollups too.
        let (charts, busiest) = self.charts(&self.scope_without_strays()?.0)?;
        let findings = self.findings()?;
        let typical = self.of_median_duration(busiest.lazy(), TYPICAL_TRACES)?;
        let examples = Vec::from_iter(typical.iter().map(|typical| &typical.waterfall));
        let (gpus, steps) = (self.gpus(&findings)?, steps::of(&findings.stages, &examples));
        let (worst, incident_details, costs, query_flags) = Default::default();
        Ok(Report { findings, gpus, charts, worst, steps, incident_details, costs, query_flags })
    }

    /// Adds each incident's status to this session's brief report, and then all that [`Session::with_details`] does.
    pub fn complete(&self, mut report: Report) -> Result<Report> {
        self.add_status(&mut report.findings)?;
        self.with_details(report)
    }

    /// Adds the costs, the waterfalls and the details of the main incidents to this session's brief report.
    pub fn with_details(&self, mut report: Report) -> Result<Report> {
        report.costs = self.costs()?;
        let findings = &report.findings;
        report.incident_details = self.details(findings)?;
        let is_noise = findings.is_noise();
        let mut largest: Vec<&Incident> =
            findings.incidents.iter().filter(|own| !is_noise(own)).collect();
        largest.sort_by_key(|incident| Reverse(incident.size()));
        for Incident { model, worst_trace_id: id, .. } in largest {
            if report.worst.iter().filter(|own| own.breach.model == *model).count() < WATERFALLS {
                let mut known = report.incident_details.iter().flat_map(|detail| &detail.worst);
                report.worst.extend(match known.find(|worst| worst.breach.trace_id == *id) {
                    Some(worst) => Some(worst.clone()),
                    None => self.worst(findings, *id)?,
                });
            }
        }
        Ok(report)
    }
}
