//! `plan`.

use anyhow::Result;
use gpublame_analysis::plan::{Figures, ModelPlan, Plan, Question};
use gpublame_analysis::{Error, Session};
use gpublame_store::Store;
use gpublame_telemetry::text::{millis, percent};

use crate::config::Config;
use crate::output::{Page, cell, warn};
use crate::{Exit, cli};

pub fn run(store: &Store, config: &Config, flags: cli::Plan) -> Result<()> {
    let routing =
        flags.routing.into_iter().map(|(model, rule)| rule.parse().map(|rule| (model, rule)));
    let question = Question {
        load: flags.load,
        replicas: flags.replicas,
        speedups: flags.speedup,
        colocate: flags.colocate,
        routing: routing.collect::<Result<_, _>>().map_err(Exit::Usage)?,
        concurrency: flags.concurrency,
        target_breach_rate: flags.target_breach_rate,
        with_spare: flags.spare,
        with_incidents: flags.with_incidents,
        prices: config.prices.clone(),
    };
    if question.with_spare && !question.is_open() && question.target_breach_rate.is_none() {
        return Err(Exit::Usage("--spare needs --target-breach-rate".into()).into());
    }
    let query = config.query(flags.query)?;
    let session = Session::open(store, &query)?;
    super::tell_scope(session.scope()?);
    let plan = match session.plan(&question) {
        Err(Error::Question(cause)) => return Err(Exit::Usage(cause).into()),
        plan => plan?,
    };
    plan.warnings.iter().for_each(warn);
    flags.output.object(&plan, plan.models_table()?, || page(&plan))
}

fn figures(name: &str, figures: Figures) -> Vec<String> {
    [name.into()]
        .into_iter()
        .chain([figures.p50_ms, figures.p95_ms, figures.p99_ms].map(|ms| cell(ms.map(millis))))
        .chain([cell(figures.breach_rate.map(percent))])
        .collect()
}

fn page(plan: &Plan) -> Page {
    let mut page = Page::default();
    page.line(&plan.verdict);
    page.heading(format!(
        "Verifications a second: {:.2}, and {:.2} in the busiest ten minutes.",
        plan.verifications_a_second, plan.peak_verifications_a_second
    ));
    let mut rows = vec![figures("Predicted", plan.predicted.figures)];
    if let Some(all) = &plan.predicted.interval {
        let end = |at: usize| Figures {
            p50_ms: all.p50_ms[at],
            p95_ms: all.p95_ms[at],
            p99_ms: all.p99_ms[at],
            breach_rate: all.breach_rate[at],
        };
        rows.extend([
            figures("  80% interval, from", end(0)),
            figures(if all.p50_ms[1].is_some() { "  to" } else { "  to overload" }, end(1)),
        ]);
    }
    rows.extend([
        figures("Back-test, observed", plan.back_test.observed),
        figures("Back-test, replayed", plan.back_test.replayed),
    ]);
    page.line("").table(&["", "p50", "p95", "p99", "Breaches"], rows);

    let pct = |pct: Option<f64>| cell(pct.map(|pct| format!("{pct:.0}%")));
    let header = ["Model", "Replicas", "Busy", "GPU util", "Wait", "p95", "Breaks at GPU util"];
    let header = &header[..header.len() - usize::from(plan.headroom.is_none())];
    let outcome = |model: &ModelPlan| {
        let replicas = if model.replicas == model.observed_replicas {
            model.replicas.to_string()
        } else {
            format!("{} (was {})", model.replicas, model.observed_replicas)
        };
        let cells = [
            model.model.clone(),
            replicas,
            pct(Some(100.0 * model.utilisation)),
            pct(model.gpu_util_pct),
            cell(model.wait_ms.map(millis)),
            cell(model.p95_ms.map(millis)),
            pct(model.breaks_at_gpu_util_pct),
        ];
        cells[..header.len()].to_vec()
    };
    page.line("").table(header, plan.models.iter().map(outcome));
    let inferred = plan.models.iter().zip(&plan.back_test.models).map(|(model, test)| {
        let joined = |names: &[String]| cell((!names.is_empty()).then(|| names.join(", ")));
        vec![
            model.model.clone(),
            format!(
                "{}{}",
                model.routing.name(),
                if model.routing_known { "" } else { " (assumed)" }
            ),
            model.concurrency.to_string(),
            model.max_batch.to_string(),
            joined(&model.cards),
            joined(&model.shares_gpus_with),
            millis(test.observed_wait_ms),
            millis(test.replayed_wait_ms),
        ]
    });
    page.line("").table(
        &[
            "Model",
            "Routing",
            "At once",
            "Batch",
            "Cards",
            "Shares GPUs with",
            "Observed wait",
            "Replayed wait",
        ],
        inferred,
    );
    page.heading(plan.back_test.sentence());
    if let Some(sizing) = plan
        .sizing
        .as_ref()
        .map(|sizing| sizing.sentence(plan.load))
        .filter(|sentence| !plan.verdict.contains(sentence))
    {
        page.line(sizing);
    }
    if let Some(cost) = plan.cost.filter(|cost| !plan.verdict.contains(&cost.sentence())) {
        page.line(format!("These are {} GPUs. {}", plan.gpus, cost.sentence()));
    }
    page
}
