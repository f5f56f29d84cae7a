//! A new replica was slow in its first calls, and then recovered. Or its first calls had to wait until it was there.

use crate::slowdowns::Symptom;
use gpublame_telemetry::text::millis;
use gpublame_telemetry::time::ms;

use super::Evidence;
use crate::finding::{Confidence, Finding, Reason};
use crate::thresholds::{LONGEST_WARM_UP_NS, MIN_SLOW_CALLS, NEW_REPLICA_NS};

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::SlowWork(work) = evidence else { return None };
    if work.symptom == Symptom::Pause {
        let evidence = format!(
            "Calls waited up to {} for {} to serve its first one.",
            millis(ms(work.length_ns)),
            work.process
        );
        let next_step = format!(
            "Keep one replica of {} running, or make a new one start sooner and take calls only once it is ready.",
            work.model
        );
        return Some(Finding::new(Reason::WarmUp, Confidence::Medium, evidence, next_step));
    }
    let is_new = work.model_age_ns? > NEW_REPLICA_NS;
    (is_new && work.length_ns <= LONGEST_WARM_UP_NS && work.later_calls >= MIN_SLOW_CALLS).then(
        || {
            let evidence = format!(
                "{} in its first {} of serving, and was normal after that.",
                work.symptom_in_words(),
                millis(ms(work.length_ns))
            );
            let next_step = format!(
                "Warm {} up before a replica such as {} reports that it is ready.",
                work.model, work.process
            );
            Finding::new(Reason::WarmUp, Confidence::Medium, evidence, next_step)
        },
    )
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    fn first_calls(age_s: i64, length_s: i64, later_calls: usize, util: f64) -> &'static str {
        let work = slow_work(|gpu| gpu.during.util = Some(util));
        outcome_of(SlowWork {
            model_age_ns: Some(age_s * SECOND),
            length_ns: length_s * SECOND,
            later_calls,
            ..work
        })
        .0
    }

    #[test]
    fn the_replica_came_late_and_soon_recovered() {
        assert_eq!(first_calls(121, 180, 3, 0.7), "cold_start");
        let others = [
            first_calls(120, 180, 3, 0.7),
            first_calls(121, 181, 3, 0.7),
            first_calls(121, 180, 2, 0.7),
        ];
        assert_eq!(others, [UNEXPLAINED.0; 3]);
    }

    #[test]
    fn loading_a_model_is_no_neighbour() {
        assert_eq!(first_calls(600, 30, 50, 1.0), "cold_start");
    }

    #[test]
    fn example() {
        snapshot(
            Reason::WarmUp,
            Evidence::SlowWork(&SlowWork { model_age_ns: Some(10 * MINUTE), ..slow_work(|_| ()) }),
        );
    }
}
