//! The first attempts would have fitted, and retries of calls that were still being served kept the queues full.

use super::{Evidence, Moved, moved_finding};
use crate::finding::{Finding, Reason};
use crate::history::Factor;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Moved { model, now, .. } = Moved::of(evidence, Factor::AttemptsEach)?;
    let why = format!(
        "Each call to {model} was made {now:.1} times, and those that were given up were still served. With first attempts alone the queue would have drained."
    );
    let next_step = format!(
        "Stop the retries to {model} until its queues drain. Then give callers a retry budget with backoff, and drop calls whose caller has left."
    );
    Some(moved_finding(evidence, Reason::RetryStorm, why, next_step))
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn example() {
        snapshot_of_a_queue(Reason::RetryStorm, moved(Factor::AttemptsEach, 1.0, 2.8));
    }
}
