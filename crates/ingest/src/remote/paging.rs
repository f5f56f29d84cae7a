//! Searches a window for traces on a server that cuts its answers short in silence.
//!
//! The server's own cap may be lower than the limit asked for. So an answer counts as whole only
//! when the server has been seen to give a longer one; any other stretch is halved.

use gpublame_telemetry::time::{HOUR, Time, Window};

/// The limit that is asked for. Jaeger on Elasticsearch also caps the spans of one answer, at
/// 10,000 by default, so it is modest.
pub const LIMIT: usize = 200;
/// The largest limit asked for, where a stretch cannot be divided further.
const MAX_LIMIT: usize = 100_000;
/// Servers have no cap below this, so a shorter answer for an indivisible stretch is whole.
const LEAST_CAP: usize = 10;

/// Hour-long stretches that cover the window.
pub fn hours(window: Window) -> impl DoubleEndedIterator<Item = Window> {
    let count = (window.length() as u64).div_ceil(HOUR as u64) as i64;
    (0..count).map(move |n| Window {
        since: window.since + n * HOUR,
        until: window.until.min(window.since + (n + 1) * HOUR),
    })
}

/// The two halves of a stretch, cut at a whole number of `grain`, unless it is no longer than that.
pub fn halves(stretch: Window, grain: i64) -> Option<[Window; 2]> {
    let middle = stretch.since + stretch.length() / grain / 2 * grain;
    (middle > stretch.since)
        .then_some([Window { until: middle, ..stretch }, Window { since: middle, ..stretch }])
}

/// Calls `ask` with a stretch and a limit until the whole window is known. `ask` keeps what it is
/// given, and says how many traces that was. `grain` is the finest time that the server takes.
pub fn search<E: From<String>>(
    window: Window,
    grain: i64,
    mut ask: impl FnMut(Window, usize) -> Result<usize, E>,
) -> Result<(), E> {
    let whole = Window {
        since: window.since / grain * grain,
        until: (window.until + grain - 1) / grain * grain,
    };
    let mut pending: Vec<Window> = hours(whole).rev().collect();
    let mut longest = 0;
    let mut doubtful = Vec::new();
    while let Some(stretch) = pending.pop() {
        let mut limit = LIMIT;
        let mut found = ask(stretch, limit)?;
        if found <= 1 || found < longest.min(limit) {
            continue;
        }
        if let Some([early, late]) = halves(stretch, grain) {
            pending.extend([late, early]);
        } else {
            while found >= limit && limit < MAX_LIMIT {
                limit *= 2;
                found = ask(stretch, limit)?;
            }
            doubtful.push((stretch, found));
        }
        longest = longest.max(found);
    }
    // Caps are round numbers, or were seen on wider stretches too.
    let capped = |&&(_, found): &&(Window, usize)| {
        found == longest && found >= LEAST_CAP && found.is_multiple_of(LEAST_CAP)
    };
    match doubtful.iter().find(capped) {
        Some((stretch, found)) => Err(format!(
            "the server gives at most {found} traces at a time, and has that many or more at {}; raise its limit, \
             or narrow the search with --service",
            Time(stretch.since)
        )
        .into()),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use gpublame_telemetry::time::SECOND;

    use super::*;

    fn found(starts: &[i64], cap: usize) -> Result<usize, String> {
        let mut seen = BTreeSet::new();
        search(Window { since: 0, until: 2 * HOUR }, SECOND, |stretch, limit| {
            let inside = starts.iter().enumerate().filter(|(_, start)| stretch.contains(**start));
            Ok::<_, String>(inside.take(limit.min(cap)).map(|(id, _)| seen.insert(id)).count())
        })?;
        Ok(seen.len())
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
    }
}
