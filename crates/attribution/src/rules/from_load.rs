//! The work only seemed slow, or was slow only because the pool was busy. Blame goes on to ask why it was busy.

use super::{Evidence, SlowWork, cpu_fallback, idle_gpu, noisy_neighbour};
use crate::finding::Finding;
use crate::slowdowns::Symptom;

pub fn judge(evidence: Evidence) -> Option<Finding> {
    let Evidence::SlowWork(work @ SlowWork { symptom: Symptom::Gpu, .. }) = evidence else {
        return None;
    };
    let is_the_hosts =
        || idle_gpu::judge(evidence).or_else(|| cpu_fallback::judge(evidence)).is_some();
    let why = match work.load_ratio {
        _ if noisy_neighbour::judge(evidence).is_some() => return None,
        // A busy server slows a little, as its host work competes.
        Some(load) if load > work.ratio => format!("its load had risen {load:.1} times"),
        _ if work.is_made_up_for => "the other models on its GPU were faster by as much".into(),
        _ if is_the_hosts() => return None,
        Some(_) if work.may_hide_a_queue => {
            "its load had risen, and sampled traces do not show the calls that were ahead".into()
        }
        _ if work.is_overloaded => {
            "its backlog only grew, though it served more calls than before".into()
        }
        _ => return None,
    };
    let finding = Finding::unknown(
        format!("{}; {why}.", work.symptom_in_words()),
        "Look at what made it so busy.".into(),
    );
    Some(Finding { follows_from_load: true, ..finding })
}

#[cfg(test)]
mod tests {
    use crate::rules::examples::*;

    #[test]
    fn slow_work_follows_from_load_only_if_that_rose_by_more() {
        let follows = |load_ratio| {
            judge(Evidence::SlowWork(&SlowWork { load_ratio, ..slow_work(|_| ()) }))
                .follows_from_load
        };
        assert_eq!([Some(2.1), Some(1.9), None].map(follows), [true, false, false]);
    }
}
