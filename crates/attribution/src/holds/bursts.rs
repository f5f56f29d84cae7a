//! Finds the moments at which several things that had been waiting all went on at once.

use gpublame_telemetry::time::{MILLISECOND, Window};

/// A shorter silence is common in health, and costs no verification its budget.
pub const SHORTEST_NS: i64 = 300 * MILLISECOND;
/// What has waited for less was not held up. Hops and clocks that are a little off take that long.
pub const WAITED_NS: i64 = SHORTEST_NS / 2;
/// What is let go at once goes on within this time, or within a tenth of the silence if that is more.
const AT_ONCE_NS: i64 = 50 * MILLISECOND;

/// A silence, and the indexes of the waits that ended with it.
#[derive(Debug, PartialEq)]
pub struct Burst {
    pub silence: Window,
    pub released: Vec<usize>,
    /// Some other wait had lasted as long, and went on.
    pub leaves_some: bool,
}

impl Burst {
    /// The time in which its waits ended.
    pub fn moment(&self) -> Window {
        let length_ns = AT_ONCE_NS.max(self.silence.length() / 10);
        Window { since: self.silence.until, until: self.silence.until + length_ns }
    }

    /// Whether its waits began at different times. Those that begin together may well end together.
    pub fn began_apart(&self, waits: &[Window]) -> bool {
        let starts = self.released.iter().map(|&at| waits[at].since);
        let spread_ns = starts.clone().max().unwrap_or(0) - starts.min().unwrap_or(0);
        spread_ns > 2 * self.moment().length()
    }
}

/// The silences among some events that end a long wait. Events are in order, and waits are by their ends.
pub fn find(events: &[i64], waits: &[Window]) -> Vec<Burst> {
    // This is the earliest start among each wait and all that end later.
    let mut earliest = Vec::from_iter(waits.iter().map(|wait| wait.since));
    (1..waits.len()).rev().for_each(|at| earliest[at - 1] = earliest[at - 1].min(earliest[at]));
    let burst = |pair: &[i64]| {
        let silence = Window { since: pair[0], until: pair[1] };
        let mut burst = Burst { silence, released: vec![], leaves_some: false };
        let moment = burst.moment();
        let first = waits.partition_point(|wait| wait.until < moment.since);
        let last = waits.partition_point(|wait| wait.until <= moment.until);
        let has_waited = |since: i64| since <= silence.until - WAITED_NS;
        burst.released.extend((first..last).filter(|&at| has_waited(waits[at].since)));
        burst.leaves_some = earliest.get(last).copied().is_some_and(has_waited);
        (!burst.released.is_empty()).then_some(burst)
    };
    let silences = events.windows(2).filter(|pair| pair[1] - pair[0] >= SHORTEST_NS);
    silences.filter_map(burst).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each burst among some waits: how many it ends, whether they began apart, and whether it leaves some.
    fn bursts(waits_ms: &[[i64; 2]]) -> Vec<(usize, bool, bool)> {
        let wait = |&[since, until]: &[i64; 2]| Window {
            since: since * MILLISECOND,
            until: until * MILLISECOND,
        };
        let waits = Vec::from_iter(waits_ms.iter().map(wait));
        let events = Vec::from_iter([0].into_iter().chain(waits.iter().map(|wait| wait.until)));
        let found = find(&events, &waits).into_iter();
        found.map(|it| (it.released.len(), it.began_apart(&waits), it.leaves_some)).collect()
    }

    #[test]
    fn a_lock_lets_all_go_at_once() {
        assert_eq!(bursts(&[[100, 2000], [900, 2004], [1950, 2009]]), [(2, true, false)]);
    }

    #[test]
    fn a_slow_service_lets_each_go_in_its_turn_and_a_batch_began_together() {
        assert_eq!(bursts(&[[100, 2100], [900, 2900]]), [(1, false, true), (1, false, false)]);
        assert_eq!(bursts(&[[100, 2000], [110, 2001]]), [(2, false, false)]);
    }
}
