//! The traffic of the days up to a window's end, from the history.

use std::collections::BTreeMap;

use gpublame_attribution::history::History;
use gpublame_capacity::{Days, Growth, Observed};
use gpublame_telemetry::stats::{mean, median};
use gpublame_telemetry::time::{MINUTE, Time, Window};
use jiff::civil::Date;

use crate::Query;

/// Traffic is averaged over stretches of this length, and a level is the median of so many in a row. No brief surge moves it.
const STRETCH_NS: i64 = 10 * MINUTE;
const STRETCHES: usize = 5;
/// A day is whole if it has this share of the stretches that a day usually has.
const WHOLE: f64 = 0.75;

/// The start of each stretch that had requests, and its requests a minute.
fn stretches(minutes: impl Iterator<Item = (i64, f64)>) -> Vec<(i64, f64)> {
    let minutes = Vec::from_iter(minutes);
    let each = minutes.chunk_by(|a, b| a.0 / STRETCH_NS == b.0 / STRETCH_NS);
    each.filter_map(|own| {
        Some((own[0].0, mean(own.iter().map(|minute| minute.1)).filter(|&rate| rate > 0.0)?))
    })
    .collect()
}

/// The highest level of some stretches.
fn level(stretches: &[(i64, f64)]) -> Option<f64> {
    let runs = stretches.windows(stretches.len().clamp(1, STRETCHES));
    runs.filter_map(|run| median(run.iter().map(|stretch| stretch.1))).reduce(f64::max)
}

/// None with too few whole days. It follows the pool whose requests are most nearly the query's verifications.
pub fn of(history: &History, observed: &Observed, query: &Query) -> Option<Days> {
    let (read, verifications) = observed.traffic();
    let distance = |pool| {
        (history.requests(pool, read).map(|minute| minute.1).sum::<f64>() / verifications)
            .ln()
            .abs()
    };
    let pools = observed.pools();
    let pool = pools.iter().min_by(|a, b| distance(a).total_cmp(&distance(b)))?;

    let mut by_date = BTreeMap::<Date, Vec<(i64, f64)>>::new();
    for stretch in stretches(history.requests(pool, Window { since: i64::MIN, ..query.window })) {
        by_date
            .entry(query.zone.to_datetime(Time(stretch.0).timestamp()).date())
            .or_default()
            .push(stretch);
    }
    let usual = median(by_date.values().map(|own| own.len() as f64))?;
    let whole = by_date.iter().filter(|(_, own)| own.len() as f64 >= WHOLE * usual);
    let levels = Vec::from_iter(whole.filter_map(|(date, own)| Some((*date, level(own)?))));
    Some(Days {
        growth: Growth::of(&levels)?,
        own: level(&stretches(history.requests(pool, query.window)))?,
    })
}
