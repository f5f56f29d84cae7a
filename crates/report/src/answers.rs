//! The three short answers with which the overview opens.

use gpublame_analysis::findings::Findings;
use gpublame_analysis::plan::{Plan, times};
use gpublame_telemetry::text::{count, counted, exact_millis, percent};

use crate::Document;

pub struct Answer {
    pub question: &'static str,
    pub answer: String,
    pub detail: String,
    /// The id of the section that says more.
    pub section: &'static str,
    pub is_bad: bool,
}

fn objective(findings: &Findings) -> Answer {
    let objective = &findings.objective;
    let allowed = 1.0 - objective.target;
    let range = objective.missed_rate.map(|rate| findings.leeway.around(rate));
    let answer = match range {
        Some((_, most)) if most <= allowed + 1e-12 => "Yes",
        Some((least, _)) if least > allowed => "No",
        _ => "Unknown",
    };
    let detail =
        objective.missed_rate.map_or("There are no verifications in this window.".into(), |rate| {
            format!(
                "{} took over {} or failed; it allows {}.",
                percent(rate),
                exact_millis(findings.budget_ms),
                percent(allowed)
            )
        });
    let doubt = findings
        .doubts
        .first()
        .filter(|_| answer == "Unknown")
        .map(|doubt| format!(" {}", doubt.text));
    Answer {
        question: "Did the objective hold?",
        answer: answer.into(),
        detail: detail + &doubt.unwrap_or_default(),
        section: "to-do",
        is_bad: answer == "No",
    }
}

/// Which model or stage caused most breaches.
fn culprit(findings: &Findings) -> String {
    let models = findings.models.iter().map(|own| (own.breaches, &own.model));
    let stages = findings
        .stages
        .iter()
        .filter(|own| own.models.is_empty())
        .map(|own| (own.breaches, &own.stage));
    match stages.chain(models.rev()).max_by_key(|(breaches, _)| *breaches) {
        Some((breaches @ 1.., name)) => format!(
            "{name} caused most breaches, {} of {}.",
            count(breaches),
            count(findings.counts.breaches)
        ),
        _ => "There was no breach.".into(),
    }
}

fn bottleneck(findings: &Findings, plan: Result<&Plan, &str>) -> Answer {
    let headroom = plan.ok().and_then(|plan| plan.headroom.as_ref());
    let edge = headroom.and_then(|own| own.first_to_give_out.as_ref().zip(own.load));
    let (answer, limit) = match edge {
        Some((name, load)) => {
            (name.clone(), format!("It gives out first, at {} this window's peak. ", times(load)))
        }
        None if headroom.is_some() => {
            ("None".into(), "The stages are too slow at any load. ".into())
        }
        None => ("Unknown".into(), String::new()),
    };
    Answer {
        question: "Which model is the bottleneck?",
        answer,
        detail: limit + &culprit(findings),
        section: "capacity",
        is_bad: edge.is_some_and(|(_, load)| load < 1.0),
    }
}

fn twice_the_traffic(plan: Result<&Plan, &str>) -> Answer {
    let told = |plan: &Plan| {
        let order = plan.orders.iter().find(|order| order.load == 2.0)?;
        let Some(purchase) = &order.fewest else {
            return Some((
                "More than GPUs".into(),
                format!("No number of them holds the objective: {}.", order.obstacle()?),
            ));
        };
        let extra = purchase
            .extra_in_words()
            .filter(|_| purchase.extra_a_month != Some(0.0))
            .map(|extra| format!(", for {extra} a month"));
        let detail = format!(
            "There are {} today: {}{}.",
            count(plan.fleet.gpus),
            purchase.action(),
            extra.unwrap_or_default()
        );
        Some((counted(purchase.gpus, "GPU"), detail))
    };
    let unknown = |why: String| ("Unknown".into(), why);
    let (answer, detail) = match plan {
        Ok(plan) => plan.fleet.doubt().map(unknown).or_else(|| told(plan)).unwrap_or_default(),
        Err(why) => unknown(why.into()),
    };
    Answer {
        question: "What would twice the traffic take?",
        answer,
        detail,
        section: "capacity",
        is_bad: false,
    }
}

pub fn of(document: &Document) -> [Answer; 3] {
    let findings = &document.report.findings;
    let plan = crate::capacity::trusted(document);
    [objective(findings), bottleneck(findings, plan), twice_the_traffic(plan)]
}
