//! Some requests needed more work than the others that the same GPUs served beside them.

use gpublame_telemetry::text::counted;

use super::{Evidence, HeavyValue, Moved, moved_finding, whole_percent};
use crate::finding::{Confidence, Finding, Reason};
use crate::history::Factor;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let (model, ratio, inputs) = match evidence {
        Evidence::SlowWork(work) => (&work.model, work.ratio, work.inputs.as_ref()?),
        _ => {
            let moved = Moved::of(evidence, Factor::MeanWork)?;
            (&moved.model, moved.now / moved.usual, moved.inputs.as_ref()?)
        }
    };
    let grown = format!("The calls of {model} needed {ratio:.1} times their usual work");
    let (at_most, why, next_step) = match &inputs.value {
        Some(HeavyValue { key, value, share }) => (
            Confidence::High,
            format!(
                "{grown}. The heavy ones were the {} with {key}={value}.",
                whole_percent(*share)
            ),
            format!(
                "Limit or shrink the inputs of requests with {key}={value}, or give them a pool of their own."
            ),
        ),
        // On one replica alone, something that comes and goes would look the same.
        None => (
            if inputs.mixed_replicas > 1 { Confidence::Medium } else { Confidence::Low },
            format!(
                "{grown}, and heavy calls alternated with light ones at {}.",
                counted(inputs.mixed_replicas, "replica")
            ),
            format!(
                "Limit the size of the inputs of {model}. To learn who sends them, keep an attribute that names the client."
            ),
        ),
    };
    let finding = moved_finding(evidence, Reason::Inputs, why, next_step);
    // The pool's shift speaks for each heavy call and for the queue, so a slowdown among them only follows from it.
    let follows_from_load = matches!(evidence, Evidence::SlowWork(work) if work.length_ns < crate::thresholds::LASTING_NS);
    Some(Finding { confidence: finding.confidence.min(at_most), follows_from_load, ..finding })
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn example() {
        let value =
            HeavyValue { key: "document.type".into(), value: "statement".into(), share: 0.3 };
        let inputs = Some(Inputs { value: Some(value), mixed_replicas: 2 });
        snapshot_of_a_queue(
            Reason::Inputs,
            Moved { inputs, ..moved(Factor::MeanWork, 300.0, 700.0) },
        );
    }
}
