//! Which stages of the pipeline run side by side.

use super::Stage;
use crate::{Waterfall, WaterfallSpan};

/// Whether two stages ran side by side in a verification. None if it lacks one of them.
fn overlap(waterfall: &Waterfall, a: &str, b: &str) -> Option<bool> {
    let spans = &waterfall.spans;
    let first = |stage: &str| spans.iter().position(|span| span.stage == stage);
    let (a, b) = (first(a)?, first(b)?);
    let (a, b) = (a.min(b), a.max(b));
    // A stage that calls another lasts as long as that does, and is still a step before it.
    if spans[a + 1..=b].iter().all(|span| span.depth > spans[a].depth) {
        return Some(false);
    }
    let extent = |of: &WaterfallSpan| {
        let own = spans.iter().filter(|span| span.stage == of.stage);
        own.fold((f64::MAX, f64::MIN), |(start, end), span| {
            (start.min(span.start_ms), end.max(span.start_ms + span.duration_ms))
        })
    };
    let ((a_start, a_end), (b_start, b_end)) = (extent(&spans[a]), extent(&spans[b]));
    let shared = a_end.min(b_end) - a_start.max(b_start);
    Some(2.0 * shared > (a_end - a_start).min(b_end - b_start))
}

/// The stages' names in their order, with those in one step that overlap in most of the examples.
pub fn of(stages: &[Stage], examples: &[&Waterfall]) -> Vec<Vec<String>> {
    let mut steps: Vec<Vec<String>> = Vec::new();
    for Stage { stage, .. } in stages {
        let is_beside = |other: &String| {
            let votes = examples.iter().filter_map(|example| overlap(example, stage, other));
            votes.map(|overlaps| if overlaps { 1 } else { -1 }).sum::<i32>() > 0
        };
        match steps.last_mut().filter(|step| step.iter().any(is_beside)) {
            Some(step) => step.push(stage.clone()),
            None => steps.push(vec![stage.clone()]),
        }
    }
    steps
}
