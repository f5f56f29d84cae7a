//! Searches a stretch for traces on a server that cuts its answers short in silence.
//!
//! The server's own cap may be lower than the limit asked for. So an answer counts as whole only
//! when the server has been seen to give a longer one; any other stretch is halved.

use std::collections::HashSet;

use gpublame_telemetry::TraceId;
use gpublame_telemetry::time::{Time, Window};

/// The limit that is asked for. Jaeger on Elasticsearch also caps the spans of one answer, at
/// 10,000 by default, so it is modest.
pub const LIMIT: usize = 200;
/// The largest limit asked for, where a stretch cannot be divided further.
const MAX_LIMIT: usize = 100_000;
/// Most caps are multiples of this, so an answer of another length shows none by itself.
const LEAST_CAP: usize = 10;

/// The two halves of a stretch, cut at a whole number of `grain`, unless it is no longer than that.
pub fn halves(stretch: Window, grain: i64) -> Option<[Window; 2]> {
    let middle = stretch.since + stretch.length() / grain / 2 * grain;
    (middle > stretch.since)
        .then_some([Window { until: middle, ..stretch }, Window { since: middle, ..stretch }])
}

/// What one request gave.
#[derive(Debug)]
pub struct Page {
    pub traces: HashSet<TraceId>,
    /// The answer has reached a limit that the server is known to have.
    pub is_full: bool,
}

/// A moment that may have more traces than the server gave.
#[derive(Debug)]
pub struct Crowded {
    at: Time,
    pub traces: usize,
    /// The server is known to have cut an answer at this length, which is not just a round number.
    pub is_certain: bool,
}

impl std::fmt::Display for Crowded {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            f,
            "the server gives at most {} traces at a time, and has that many or more at {}; raise its limit, \
             or narrow the search with --service",
            self.traces, self.at
        )
    }
}

/// The searches of one server.
#[derive(Default)]
pub struct Pager {
    /// The most traces that the server has given at once.
    longest: usize,
}

impl Pager {
    /// Calls `ask` with a stretch and a limit until the whole window is known. `ask` keeps what it is
    /// given. `grain` is the finest time that the server takes.
    pub fn search<E>(
        &mut self,
        window: Window,
        grain: i64,
        mut ask: impl FnMut(Window, usize) -> Result<Page, E>,
    ) -> Result<Vec<Crowded>, E> {
        let whole = Window {
            since: window.since / grain * grain,
            until: (window.until + grain - 1) / grain * grain,
        };
        let (mut pending, mut crowded, mut all) = (vec![whole], Vec::new(), HashSet::new());
        while let Some(stretch) = pending.pop() {
            let mut page = ask(stretch, LIMIT)?;
            let is_whole = !page.is_full && page.traces.len() < self.longest.max(2);
            match halves(stretch, grain) {
                _ if is_whole => {}
                Some([early, late]) => pending.extend([late, early]),
                None => {
                    let mut limit = LIMIT;
                    while page.is_full && limit < MAX_LIMIT {
                        limit *= 2;
                        page = ask(stretch, limit)?;
                    }
                    let (at, traces) = (Time(stretch.since), page.traces.len());
                    crowded.push(Crowded { at, traces, is_certain: page.is_full });
                }
            }
            self.longest = self.longest.max(page.traces.len());
            all.extend(page.traces);
        }
        // The longest answer was cut if the server gives no more for the whole window, which has more.
        let mut is_capped = false;
        if crowded.iter().any(|moment| !moment.is_certain && moment.traces == self.longest) {
            let page = ask(whole, LIMIT.max(2 * self.longest))?;
            is_capped = !page.is_full && all.len() > self.longest;
            self.longest = self.longest.max(page.traces.len());
        }
        crowded.retain_mut(|moment| {
            let is_longest = moment.traces == self.longest;
            moment.is_certain |= is_longest && is_capped;
            moment.is_certain || (is_longest && moment.traces.is_multiple_of(LEAST_CAP))
        });
        Ok(crowded)
    }
}

#[cfg(test)]
mod tests {

    use gpublame_telemetry::time::{HOUR, SECOND};

    use super::*;

    fn found(starts: &[i64], cap: usize) -> Result<usize, String> {
        let mut seen = HashSet::new();
        let ask = |stretch: Window, limit: usize| {
            let inside = starts.iter().enumerate().filter(|(_, start)| stretch.contains(**start));
            let traces =
                HashSet::from_iter(inside.take(limit.min(cap)).map(|(id, _)| TraceId(id as u128)));
            seen.extend(traces.iter().copied());
            Ok::<_, String>(Page { is_full: traces.len() == limit, traces })
        };
        let crowded = Pager::default().search(Window { since: 0, until: 2 * HOUR }, SECOND, ask)?;
        crowded.first().map_or(Ok(seen.len()), |moment| Err(moment.to_string()))
    }

    #[test]
    fn nothing_is_dropped_whatever_the_servers_cap() {
        let starts: Vec<i64> = (0..900).map(|n| n * 7 * SECOND).collect();
        for cap in [3, 20, LIMIT, usize::MAX] {
            assert_eq!(found(&starts, cap), Ok(900), "cap {cap}");
        }
    }

    #[test]
    fn a_crowded_second_is_fetched_whole_or_reported() {
        assert_eq!(found(&[SECOND; 777], usize::MAX), Ok(777));
        assert!(found(&[SECOND; 777], 50).unwrap_err().contains("at most 50 traces"));
        let beside_another = [&[SECOND; 777][..], &[HOUR]].concat();
        assert!(found(&beside_another, 64).unwrap_err().contains("at most 64 traces"));
    }

    #[test]
    fn a_round_number_of_traces_in_one_second_is_no_cap() {
        assert_eq!(found(&[&[SECOND; 260][..], &[HOUR]].concat(), usize::MAX), Ok(261));
    }
}
