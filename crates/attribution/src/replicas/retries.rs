//! Which of a trace's calls repeat an earlier one.

use gpublame_telemetry::time::MILLISECOND;

use crate::traces::{Call, HourTraces};

/// Calls that are sent within this time are parts of one attempt.
const TOGETHER_NS: i64 = 5 * MILLISECOND;

fn is_wasted(call: &Call) -> bool {
    call.error || call.caller_failed
}

/// The indexes, in order, of a trace's calls that repeat an earlier one to the same model that was wasted.
pub fn retries(hour: &HourTraces, calls: &[Call]) -> Vec<usize> {
    if !calls.iter().any(is_wasted) {
        return vec![];
    }
    let key = |at: usize| (&hour.site(calls[at].site).model, calls[at].start_ns - calls[at].gap_ns);
    let (mut in_order, mut found) = (Vec::from_iter(0..calls.len()), Vec::new());
    in_order.sort_by_key(|&at| key(at));
    for of_model in in_order.chunk_by(|&a, &b| key(a).0 == key(b).0) {
        let mut wasted = of_model.iter().filter(|&&at| is_wasted(&calls[at])).peekable();
        found.extend(of_model.iter().filter(|&&at| {
            wasted.next_if(|&&first| key(first).1 + TOGETHER_NS < key(at).1).is_some()
        }));
    }
    found.sort_unstable();
    found
}
