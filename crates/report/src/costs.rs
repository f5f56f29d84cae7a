//! The section on what a window cost: customers who left, and GPU time.

use gpublame_analysis::findings::{Completion, GpuCost, Incident, Report};
use gpublame_telemetry::stats::fraction;
use gpublame_telemetry::text::{count, millis, percent};
use gpublame_telemetry::time::HOUR;

use crate::incidents;
use crate::views::{Cell, Table, or_dash};

/// So many rows of GPU time are shown. `report.json` has all.
const SHOWN: usize = 30;

/// A part of the section: its heading, a note, and its table.
pub type Part = (&'static str, String, Table);

fn completion(report: &Report) -> Part {
    let row = |own: &Completion| {
        let band = match own.to_ms {
            _ if own.failures => "failed within the budget".into(),
            Some(to_ms) => format!("{} to {}", millis(own.from_ms), millis(to_ms)),
            None => format!("over {}", millis(own.from_ms)),
        };
        vec![band, count(own.verifications), percent(fraction(own.completed, own.verifications))]
    };
    let table = Table::new(
        &["Latency", "Verifications", "Completed"],
        1,
        report.costs.completion.iter().map(row),
    );
    ("Completion by latency", "Of the verifications that state their outcome.".into(), table)
}

fn customers_lost(report: &Report) -> Part {
    let row = |incident: &Incident| {
        let lost = report.costs.customers_lost(incident);
        let lost = lost.map_or("too few outcomes".into(), |[least, lost, most]| {
            format!("about {lost:.0} ({least:.0} to {most:.0})")
        });
        let title = Cell { incidents: vec![incident.number], ..incident.title().into() };
        vec![title, count(incident.size()).into(), lost.into()]
    };
    let own = incidents::with_pages(report).filter(|_| !report.costs.completion.is_empty());
    let note = "An estimate, with its 95% interval: how many more would have completed at the rate of those in time. It takes latency to be the only difference between them.";
    let table =
        Table::new::<Cell>(&["Incident", "Late or failed", "Probably lost"], 1, own.map(row));
    ("Customers lost", note.into(), table)
}

fn gpu_time(report: &Report) -> Part {
    let money = |amount: Option<f64>| {
        or_dash(
            amount.map(|amount| gpublame_analysis::money(amount, report.costs.currency.as_deref())),
        )
    };
    let row = |own: &GpuCost| {
        let group =
            report.findings.by.as_ref().map(|_| format!(", {}", or_dash(own.group.clone())));
        vec![
            own.model.clone() + &group.unwrap_or_default(),
            or_dash(own.card.clone()),
            millis(1e3 * own.gpu_seconds),
            millis(1e3 * own.gpu_seconds_each),
            money(own.cost),
            money(own.cost_a_thousand),
        ]
    };
    let hours = |part: fn(f64) -> f64| -> f64 {
        let each = report.gpus.iter().filter_map(|gpu| {
            Some((gpu.last.0 - gpu.first.0) as f64 / HOUR as f64 * part(gpu.util_mean_pct? / 100.0))
        });
        each.sum()
    };
    let [idle, all] = [hours(|util| 1.0 - util), hours(|_| 1.0)];
    let mut note =
        "Calls that were on a GPU together share its time, and costs follow [prices] in the config."
            .to_owned();
    if all > 0.0 {
        note += &format!(" The GPUs were idle for {idle:.1} of their {all:.1} hours.");
    }
    let header = ["Model", "Card", "GPU time", "For a verification", "Cost", "For a thousand"];
    ("GPU time", note, Table::new(&header, 2, report.costs.gpu_costs.iter().take(SHOWN).map(row)))
}

/// The parts that have something to show.
pub fn parts(report: &Report) -> Vec<Part> {
    let all = [completion(report), customers_lost(report), gpu_time(report)];
    all.into_iter().filter(|(.., table)| !table.rows.is_empty()).collect()
}
