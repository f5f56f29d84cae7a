//! Some requests needed more work than the others that the same GPUs served beside them.

use gpublame_telemetry::text::counted;

use super::{Evidence, HeavyValue, Wait, whole_percent};
use crate::finding::{Confidence, Finding, Reason};

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let (wait, confidence) = Wait::mainly_from(evidence, Reason::Inputs)?;
    let (model, inputs) = (&wait.model, wait.inputs.as_ref()?);
    let grown = format!(
        "The calls of {model} needed {:.1} times their usual work",
        wait.demand.work_each.ratio()
    );
    Some(match &inputs.value {
        Some(HeavyValue { key, value, share }) => wait.finding(
            Reason::Inputs,
            confidence,
            format!("{grown}. The heavy ones were the {} with {key}={value}.", whole_percent(*share)),
            format!("Limit or shrink the inputs of requests with {key}={value}, or give them a pool of their own."),
        ),
        // On one replica alone, something that comes and goes would look the same.
        None => wait.finding(
            Reason::Inputs,
            if inputs.mixed_replicas > 1 { Confidence::Medium } else { Confidence::Low },
            format!("{grown}, and heavy calls alternated with light ones at {}.", counted(inputs.mixed_replicas, "replica")),
            format!("Limit the size of the inputs of {model}. To learn who sends them, keep an attribute that names the client."),
        ),
    })
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn it_is_sure_only_of_heavy_calls_that_an_attribute_marks() {
        let with = |(value, mixed_replicas)| {
            let mut wait = Wait { inputs: Some(Inputs { value, mixed_replicas }), ..long_wait() };
            wait.demand.work_each.now = 2.0;
            outcome(Evidence::Wait(&wait))
        };
        let found = [(Some(HeavyValue::default()), 0), (None, 2), (None, 1)].map(with);
        assert_eq!(
            found,
            [High, Medium, Low].map(|confidence| (
                "heavier_inputs",
                Cause::HeavierInputs,
                confidence
            ))
        );
    }
}
