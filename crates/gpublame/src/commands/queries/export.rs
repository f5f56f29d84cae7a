//! `export`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail};

use gpublame_analysis::findings::Findings;
use gpublame_analysis::plan::{Autoscaler, Signal};
use gpublame_analysis::{Query, Session};
use gpublame_report::export::{self, Autoscaling, Workload};
use gpublame_report::files;
use gpublame_store::Store;
use gpublame_telemetry::text::list;
use gpublame_telemetry::time::MILLISECOND;

use crate::Exit;
use crate::cli::{Export, Hpa};
use crate::config::Config;
use crate::output::{self, note, warn};

fn print(out: Option<&Path>, text: &str) -> Result<()> {
    out.map_or(Ok(()), files::ensure_free_for_export)?;
    output::write(out, |out| Ok(out.write_all(text.as_bytes())?))
}

pub fn run(store: &Store, config: &Config, export: Export) -> Result<()> {
    match export {
        Export::Rules { out } => print(out.as_deref(), &rules(config)),
        Export::Dcgm { version, interval, out } => print(
            out.as_deref(),
            &export::dcgm_counters(&version, interval / MILLISECOND).map_err(Exit::Usage)?,
        ),
        Export::Hpa(flags) => hpa(store, config, flags),
        Export::Grafana { out, query } => grafana(store, &config.query(query)?, out.as_deref()),
    }
}

fn rules(config: &Config) -> String {
    fn objective(query: &Query) -> export::Objective<'_> {
        export::Objective { name: query.slo.as_deref(), target: query.objective }
    }
    let main = config.default_query();
    let named = config.objectives_beside(&main);
    export::prometheus_rules(
        &config.alerts,
        objective(&main),
        &Vec::from_iter(named.iter().map(objective)),
    )
}

fn grafana(store: &Store, query: &Query, out: Option<&Path>) -> Result<()> {
    let mut models = match &query.model {
        Some(model) => vec![model.clone()],
        None => Session::open(store, query)?
            .findings()?
            .models
            .into_iter()
            .map(|model| model.model)
            .collect(),
    };
    models.sort();
    if models.is_empty() {
        note("The store shows no model, so there is one dashboard on which to choose it.");
    }
    let dashboards = export::dashboards(&models);
    let Some(folder) = out else {
        return print(
            None,
            &format!(
                "{:#}\n",
                dashboards
                    .into_iter()
                    .map(|(_, dashboard)| dashboard)
                    .collect::<serde_json::Value>()
            ),
        );
    };
    dashboards
        .iter()
        .try_for_each(|(name, _)| files::ensure_free_for_export(&folder.join(name)))?;
    std::fs::create_dir_all(folder)
        .with_context(|| format!("cannot create {}", folder.display()))?;
    for (name, dashboard) in dashboards {
        print(Some(&folder.join(&name)), &export::dashboard_file(&dashboard))?;
        note(format!("Wrote {}", folder.join(name).display()));
    }
    Ok(())
}

fn planned_targets(
    session: &Session,
    findings: &Findings,
    config: &Config,
    autoscaler: &Autoscaler,
) -> Result<BTreeMap<String, f64>> {
    let plan =
        session.plan(findings, &Default::default(), &config.fleet.facts(), Some(autoscaler))?;
    plan.fleet.doubt().iter().chain(&plan.warnings).for_each(warn);
    if !plan.back_test.holds {
        bail!("a plan whose back-test misses gives no target");
    }
    let replay = plan.autoscaling.context("the autoscaler was not replayed")?;
    if !replay.holds {
        bail!("{} Raise --min or --max, or see `gpublame plan`.", replay.sentence());
    }
    note(replay.sentence());
    Ok(replay
        .targets_pct
        .into_iter()
        .map(|(model, pct)| (model, pct.into()))
        .chain(replay.targets_calls)
        .collect())
}

fn hpa(store: &Store, config: &Config, flags: Hpa) -> Result<()> {
    let autoscaler = super::plan::autoscaler(flags.target, &flags.scaling)?;
    let is_on_the_queue = autoscaler.signal == Signal::Queue;
    let standard = flags.target.unwrap_or(if is_on_the_queue { 1.0 } else { 75.0 });
    let query = config.query(flags.query)?;

    // A Deployment that serves several models gets the lowest of their targets.
    let mut workloads = BTreeMap::<String, Workload>::new();
    let needs_models = is_on_the_queue && query.model.is_none();
    if flags.deployment.is_empty() || flags.from_plan || needs_models {
        let session = Session::open(store, &query)?;
        let findings = session.findings()?;
        let planned = flags
            .from_plan
            .then(|| planned_targets(&session, &findings, config, &autoscaler))
            .transpose()?;
        for model in &findings.models {
            let Some(target) = planned
                .as_ref()
                .map_or(Some(standard), |planned| planned.get(&model.model).copied())
            else {
                continue;
            };
            for name in
                model.replicas.iter().map(|replica| export::kubernetes_name(&replica.service))
            {
                let own = workloads
                    .entry(name)
                    .or_insert(Workload { target, models: Default::default() });
                own.target = own.target.min(target);
                own.models.insert(model.model.clone());
            }
        }
    }
    let lowest = workloads.values().map(|own| own.target).reduce(f64::min);
    let unknown = Workload {
        target: lowest.unwrap_or(standard),
        models: query.model.iter().cloned().collect(),
    };
    if flags.deployment.is_empty() {
        if workloads.is_empty() {
            workloads.insert(
                export::kubernetes_name(query.model.as_deref().unwrap_or_default()),
                unknown,
            );
        }
        warn(format!(
            "The Deployment is taken to be called {}; if it is not, give --deployment.",
            list(&Vec::from_iter(workloads.keys()))
        ));
    } else {
        let named = |name: &String| (name.clone(), workloads.get(name).unwrap_or(&unknown).clone());
        workloads = flags.deployment.iter().map(named).collect();
    }
    if let Some((name, _)) =
        workloads.iter().find(|(_, own)| is_on_the_queue && own.models.is_empty())
    {
        return Err(Exit::Usage(format!(
            "the store does not show which model {name} serves; give --model"
        ))
        .into());
    }
    let autoscaling = Autoscaling {
        workloads,
        signal: autoscaler.signal,
        namespace: flags.namespace,
        min_replicas: autoscaler.min_replicas,
        max_replicas: autoscaler.max_replicas,
        honor_labels: flags.honor_labels,
        keda: flags.keda,
    };
    print(flags.out.as_deref(), &autoscaling.manifests())
}
