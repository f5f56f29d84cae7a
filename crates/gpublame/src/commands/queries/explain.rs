//! One trace, for a terminal.

use anyhow::{Context, Result};
use gpublame_analysis::{Explanation, FactorReading, Query, WaterfallSpan};
use gpublame_store::Store;
use gpublame_telemetry::text::{counted, exact_millis, millis};

use crate::commands::keys::Secrets;
use crate::output::Page;

const BAR_WIDTH: usize = 40;
/// Deeper spans are not indented further.
const MAX_INDENT: usize = 16;

/// Explains the newest verification with a value of the key.
pub fn of_key(store: &Store, query: &Query, value: &str) -> Result<Explanation> {
    let secrets = Secrets::of(store)?;
    secrets.ensure_complete()?;
    let traces = secrets.find(store, value, query.window)?;
    let (newest, attribute) = traces.last().context("no trace has that value of the key")?;
    let joined = store.clone().with_key(Some(attribute));
    let mut explanation = gpublame_analysis::explain(&joined, query, *newest)?;
    let earlier = traces.iter().position(|(id, _)| *id == explanation.trace_id).unwrap_or(0);
    if earlier > 0 {
        explanation.warnings.push(format!(
            "This is the newest verification with that value, after {}. --until shows an earlier one.",
            counted(earlier, "other trace")
        ));
    }
    Ok(explanation)
}

fn bar(span: &WaterfallSpan, total_ms: f64) -> String {
    let column = |ms: f64| {
        (ms / total_ms.max(1e-9) * BAR_WIDTH as f64).round().clamp(0.0, BAR_WIDTH as f64) as usize
    };
    let start = column(span.start_ms).min(BAR_WIDTH - 1);
    let length = column(span.start_ms + span.duration_ms).saturating_sub(start).max(1);
    let mark = match (span.on_path, span.waited) {
        (true, _) => "█",
        (false, true) => "░",
        (false, false) => "·",
    };
    format!(
        "|{}{}{}|",
        " ".repeat(start),
        mark.repeat(length),
        " ".repeat(BAR_WIDTH - start - length)
    )
}

/// Each factor beside its reference, and the causes that lost.
fn comparison(explanation: &Explanation, page: &mut Page) {
    let row = |reading: &FactorReading| {
        let verdict = match (reading.has_moved, reading.cures > 0.0) {
            (false, _) => "within chance".into(),
            (true, false) => "moved".into(),
            (true, true) => {
                format!("moved; its return cures {:.0}% of the queue", 100.0 * reading.cures)
            }
        };
        let [now, reference] =
            [reading.now, reading.reference].map(|value| reading.kind.in_words(value));
        vec![reading.kind.title().into(), now, reference, verdict]
    };
    if !explanation.factors.is_empty() {
        page.line("")
            .table(&["Factor", "Then", "Reference", ""], explanation.factors.iter().map(row));
    }
    for rival in &explanation.rivals {
        let cause = super::analyze::cause_in_words(rival.cause, rival.reason);
        let what = if rival.everyday { "everyday variation" } else { &cause };
        page.heading(format!(
            "Lost      {what} in {}, which weighs {:.0}% of the cause above",
            rival.stage,
            100.0 * rival.weight
        ));
        page.line(format!("          {}", rival.evidence));
    }
}

pub fn page(explanation: &Explanation) -> Page {
    let (waterfall, budget) = (&explanation.waterfall, exact_millis(explanation.budget_ms));
    let standing = if waterfall.duration_ms > explanation.budget_ms { "over" } else { "within" };
    let mut page = Page::default();
    page.line(format!(
        "Trace {} began at {:.3} and took {}, {standing} the budget of {budget}.",
        explanation.trace_id,
        waterfall.start,
        millis(waterfall.duration_ms)
    ));
    match &explanation.blame {
        Some(blame) if explanation.breach || blame.failed => {
            let model =
                blame.model.as_ref().map(|model| format!(", model {model}")).unwrap_or_default();
            let gpu = blame.gpu.as_ref().map(|gpu| format!(", GPU {gpu}")).unwrap_or_default();
            let replica =
                blame.replica.as_ref().map(|name| format!(", replica {name}")).unwrap_or_default();
            page.heading(format!("Blame     stage {}{model}{replica}{gpu}", blame.stage));
            page.line(format!(
                "Cause     {}, confidence {}",
                super::analyze::cause_in_words(blame.cause, blame.reason),
                blame.confidence.name()
            ));
            page.line(format!("Evidence  {}", blame.evidence))
                .line(format!("Next      {}", blame.next_step));
            page.line(format!(
                "Without this cause it would have taken {}, and with every stage healthy {}.",
                millis(blame.cured_ms),
                millis(blame.healthy_ms)
            ));
            comparison(explanation, &mut page);
        }
        Some(blame) => {
            page.line(format!(
                "With every stage healthy it would have taken {}.",
                millis(blame.healthy_ms)
            ));
            if blame.cause != gpublame_analysis::Cause::Unknown
                && blame.cured_ms < 0.8 * blame.duration_ms
            {
                page.line(&blame.evidence);
            }
        }
        None => {}
    }

    let row = |span: &WaterfallSpan| {
        let notes = [
            span.model.as_ref().map(|model| format!("model {model}")),
            span.error.then(|| "failed".into()),
            (!span.waited).then(|| "not waited for".into()),
        ];
        let parent = waterfall.spans.iter().find(|other| {
            span.clock_offset_ms != 0.0 && Some(other.span_id) == span.parent_span_id
        });
        let moved = parent
            .filter(|parent| parent.clock_offset_ms != span.clock_offset_ms)
            .map(|_| format!("clock moved {}", millis(span.clock_offset_ms)));
        vec![
            format!("{}{}", "  ".repeat(span.depth.min(MAX_INDENT)), span.operation),
            span.service.clone(),
            millis(span.duration_ms),
            if span.path_ms > 0.0 { millis(span.path_ms) } else { String::new() },
            bar(span, waterfall.duration_ms),
            notes.into_iter().chain([moved]).flatten().collect::<Vec<_>>().join(", "),
        ]
    };
    page.line("").table(
        &["Span", "Service", "Took", "On the path", "", ""],
        waterfall.spans.iter().map(row),
    );
    page.heading("█ on the critical path   ░ beside it   · not waited for");
    if waterfall.critical_path.iter().any(|part| part.inferred) {
        page.line(
            "Where spans ran side by side, which one was waited for is inferred from their timing.",
        );
    }
    if waterfall.unattached_spans > 0 {
        page.line(format!(
            "Left out, because a parent never came: {}.",
            counted(waterfall.unattached_spans, "span")
        ));
    }
    page
}
