//! The server waited out its batch delay for batches that did not fill. With more replicas they would fill later still.

use gpublame_telemetry::text::{counted, millis};

use super::{BatchDelay, Evidence};
use crate::finding::{Confidence, Finding, Reason};

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::BatchDelay(BatchDelay {
        model,
        process,
        delay_ms,
        batches,
        mean_size,
        is_measured,
    }) = evidence
    else {
        return None;
    };
    let evidence = format!(
        "{} at {process} each left {} after their first call, with {mean_size:.1} calls on average, while the replica sat idle.",
        counted(*batches, "batch"),
        millis(*delay_ms)
    );
    let next_step = format!(
        "Lower the batch delay of {model} from about {}, and check its unit; more GPUs will not help.",
        millis(*delay_ms)
    );
    Some(Finding::new(Reason::BatchWait, Confidence::high_if(*is_measured), evidence, next_step))
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn it_is_sure_only_where_spans_show_when_each_batch_left() {
        let found = [true, false].map(|is_measured| {
            outcome(Evidence::BatchDelay(&BatchDelay { is_measured, ..Default::default() }))
        });
        assert_eq!(
            found,
            [High, Medium].map(|confidence| ("batch_wait", Cause::NotGpu, confidence))
        );
    }

    #[test]
    fn example() {
        let delay = BatchDelay {
            model: "ocr".into(),
            process: "ocr-0".into(),
            delay_ms: 5000.0,
            batches: 12,
            mean_size: 1.5,
            is_measured: true,
        };
        snapshot(Reason::BatchWait, Evidence::BatchDelay(&delay));
    }
}
