//! `plan`.

use anyhow::Result;
use gpublame_analysis::plan::Signal;
use gpublame_analysis::plan::{Autoscaler, Figures, ModelPlan, ModelTest, Plan, Question, times};

use gpublame_analysis::{Error, Session};
use gpublame_store::Store;
use gpublame_telemetry::text::{counted, millis, percent};
use jiff::tz::TimeZone;

use crate::config::Config;
use crate::output::{Page, cell, warn};
use crate::{Exit, cli};

const FIGURES: [&str; 5] = ["", "p50", "p95", "p99", "Breaches"];

pub fn autoscaler(target: Option<f64>, scaling: &cli::Scaling) -> Result<Autoscaler, Exit> {
    let signal = match scaling.scale_on {
        cli::ScaleOn::Utilisation => Signal::Utilisation,
        cli::ScaleOn::Queue => Signal::Queue,
    };
    if scaling.min > scaling.max {
        return Err(Exit::Usage("--min must not be above --max".into()));
    }
    if signal == Signal::Utilisation
        && target.is_some_and(|pct| !(1.0..100.0).contains(&pct) || pct.fract() != 0.0)
    {
        return Err(Exit::Usage("a target of utilisation is a whole number from 1 to 99".into()));
    }
    Ok(Autoscaler {
        signal,
        target,
        min_replicas: scaling.min,
        max_replicas: scaling.max,
        start_up_ns: scaling.start_up,
    })
}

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
        batches: flags.batch,
        by_date: flags.by_date,
        lead_days: flags.lead_days,
    };
    if question.with_spare && !question.is_open() && question.target_breach_rate.is_none() {
        return Err(Exit::Usage("--spare needs --target-breach-rate".into()).into());
    }
    let policy = flags.autoscale.map(|target| autoscaler(target, &flags.scaling));
    let (policy, query) = (policy.transpose()?, config.query(flags.query)?);
    let session = Session::open(store, &query)?;
    super::tell_scope(session.scope()?);
    let plan =
        match session.plan(&session.findings()?, &question, &config.fleet.facts(), policy.as_ref())
        {
            Err(Error::Question(cause)) => return Err(Exit::Usage(cause).into()),
            plan => plan?,
        };
    plan.warnings.iter().for_each(warn);
    flags
        .output
        .object(&plan, gpublame_analysis::plan::models_table(&plan)?, || page(&plan, &query.zone))
}

fn figures(name: &str, figures: Figures) -> Vec<String> {
    [name.into()]
        .into_iter()
        .chain([figures.p50_ms, figures.p95_ms, figures.p99_ms].map(|ms| cell(ms.map(millis))))
        .chain([cell(figures.breach_rate.map(percent))])
        .collect()
}

fn pct(pct: Option<f64>) -> String {
    cell(pct.map(|pct| format!("{pct:.0}%")))
}

fn joined(names: &[String]) -> String {
    cell((!names.is_empty()).then(|| names.join(", ")))
}

fn page(plan: &Plan, zone: &TimeZone) -> Page {
    let mut page = Page::default();
    page.line(&plan.verdict);
    let forecast = plan.forecast.iter().map(|forecast| forecast.sentence.clone());
    for sentence in plan
        .culprit_differs
        .iter()
        .cloned()
        .chain(forecast)
        .chain(plan.autoscaling.iter().map(|it| it.sentence()))
    {
        page.line(sentence);
    }
    orders(&mut page, plan, zone);
    fleet(&mut page, plan);
    prediction(&mut page, plan);
    back_test(&mut page, plan);
    page
}

fn fleet(page: &mut Page, plan: &Plan) {
    page.heading(format!("The fleet has {}.", counted(plan.fleet.gpus, "GPU")));
    let header = ["Model", "Pods", "Known by", "GPUs", "Known by", "Cards", "In one pod with"];
    let rows = plan.fleet.models.iter().map(|model| {
        vec![
            model.model.clone(),
            model.pods.to_string(),
            model.pods_known_by.words().into(),
            model.gpus.to_string(),
            model.gpus_known_by.words().into(),
            joined(&model.cards),
            joined(&model.scales_with),
        ]
    });
    page.table(&header, rows);
    let rows = plan.models.iter().map(|model| {
        vec![
            model.model.clone(),
            model.serving.words().into(),
            if model.concurrency_known {
                model.concurrency.to_string()
            } else {
                "no limit seen".into()
            },
            model.max_batch.to_string(),
            format!(
                "{}{}",
                model.routing.name().replace('_', " "),
                if model.routing_known { "" } else { " (assumed)" }
            ),
            cell(model.slowness_when_busy.map(times)),
            joined(&model.shares_gpus_with),
        ]
    });
    let header = [
        "Model",
        "Serves",
        "At once",
        "Batch",
        "Routing",
        "Slower on a full card",
        "Shares GPUs with",
    ];
    page.line("").table(&header, rows);
    for limit in &plan.limits {
        page.line(&limit.sentence);
    }
}

fn orders(page: &mut Page, plan: &Plan, zone: &TimeZone) {
    if !plan.remedies.is_empty() {
        page.heading("Before you buy:");
    }
    for (remedy, sentence) in plan.remedies.iter().zip(plan.remedies_in_words()) {
        page.line(
            sentence
                + &remedy
                    .flags
                    .as_ref()
                    .map(|flags| format!(" Try it with {flags}."))
                    .unwrap_or_default(),
        );
    }
    page.heading(format!(
        "The peak is {:.2} verifications a second, over the busiest ten minutes.",
        plan.usual_peak_verifications_a_second
    ));
    for table in [plan.shopping_table(zone), plan.orders_table(zone)] {
        if let [header, rows @ ..] = &table[..] {
            page.table(&Vec::from_iter(header.iter().map(String::as_str)), rows.to_vec()).line("");
        }
    }
    for sentence in [&plan.trust].into_iter().chain(&plan.undecided) {
        page.line(sentence);
    }
    let sizing = plan.sizing.as_ref().map(|sizing| sizing.sentence(plan.load));
    if let Some(sentence) = sizing.filter(|sentence| !plan.verdict.contains(sentence)) {
        page.line(sentence);
    }
}

fn prediction(page: &mut Page, plan: &Plan) {
    page.heading(format!(
        "At {} the traffic, or {:.2} verifications a second, on {}:",
        times(plan.load),
        plan.verifications_a_second,
        counted(plan.gpus, "GPU")
    ));
    let mut rows = vec![figures("Predicted", plan.predicted.figures)];
    if let Some(all) = &plan.predicted.interval {
        let end = |at: usize| Figures {
            p50_ms: all.p50_ms[at],
            p95_ms: all.p95_ms[at],
            p99_ms: all.p99_ms[at],
            breach_rate: all.breach_rate[at],
        };
        rows.push(figures("  80% interval, from", end(0)));
        rows.push(figures(if all.p50_ms[1].is_some() { "  to" } else { "  to overload" }, end(1)));
    }
    page.table(&FIGURES, rows);
    let outcome = |model: &ModelPlan| {
        let was = Some(model.observed_replicas).filter(|&was| was != model.replicas);
        vec![
            model.model.clone(),
            format!(
                "{}{}",
                model.replicas,
                was.map(|was| format!(" (was {was})")).unwrap_or_default()
            ),
            pct(Some(100.0 * model.utilisation)),
            pct(model.gpu_util_pct),
            cell(model.wait_ms.map(millis)),
            cell(model.p95_ms.map(millis)),
        ]
    };
    let header = ["Model", "Replicas", "Capacity used", "GPU util", "Wait", "p95"];
    page.line("").table(&header, plan.models.iter().map(outcome));
    if let Some(cost) = plan.cost.as_ref().filter(|cost| !plan.verdict.contains(&cost.sentence())) {
        page.line(format!("These are {}. {}", counted(plan.gpus, "GPU"), cost.sentence()));
    }
}

fn back_test(page: &mut Page, plan: &Plan) {
    let test = &plan.back_test;
    page.heading(test.sentence());
    let mut rows =
        vec![figures("The window, observed", test.observed), figures("  replayed", test.replayed)];
    rows.extend(test.held_out.iter().flat_map(|test| {
        [
            figures("Its busiest stretch, observed", test.observed),
            figures("  from a quiet one", test.predicted),
        ]
    }));
    page.table(&FIGURES, rows);
    let compared = |model: &ModelTest| {
        vec![
            model.model.clone(),
            millis(model.observed_wait_ms),
            millis(model.replayed_wait_ms),
            pct(model.observed_utilisation.map(|share| 100.0 * share)),
            pct(Some(100.0 * model.replayed_utilisation)),
            pct(model.observed_gpu_util_pct),
            pct(Some(model.replayed_gpu_util_pct)),
        ]
    };
    let header = [
        "Model",
        "Wait",
        "replayed",
        "At work",
        "replayed",
        "GPU util outside incidents",
        "replayed",
    ];
    page.line("").table(&header, test.models.iter().map(compared));
}
