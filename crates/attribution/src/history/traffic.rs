//! A pool's requests minute by minute, and how many are to be expected at any time.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use gpublame_telemetry::stats::quantile;
use gpublame_telemetry::time::{DAY, HOUR, MINUTE, SECOND, Window};
use gpublame_trace::Name;

use super::plateaus::{Point, plateaus, quantile_of};
use super::profile::{Minute, Profile};
use crate::site::PoolId;

/// Traffic is compared with the same time on so many earlier days, give or take the second figure.
const DAYS_COMPARED: i64 = 7;
const SAME_TIME_NS: i64 = 20 * MINUTE;
/// Of those days the one at this quantile counts. It is a weekday in any week, and not one odd day.
const BUSY_DAY: f64 = 0.8;
/// An earlier day with fewer stored requests around that time says too little.
const LEAST_REQUESTS: u32 = 10;
/// With no earlier day, traffic is compared with this quantile of the hour before, so that a surge may
/// fill two thirds of that hour.
const CALM_MINUTE: f64 = 1.0 / 3.0;
/// Where less than this has been seen before a moment, so much more after it counts too.
const LEAST_PAST_NS: i64 = 2 * MINUTE;
const FIRST_MINUTES_NS: i64 = 20 * MINUTE;

pub struct Traffic {
    pub stage: Name,
    pub service: Name,
    /// From its first request to its last.
    pub seen: Window,
    pub hours: BTreeMap<i64, TrafficHour>,
}

pub struct TrafficHour {
    pub weight: f64,
    pub seen: Window,
    pub minutes: Arc<[Minute]>,
    pub replicas: u32,
}

pub fn of(hours: &BTreeMap<i64, Profile>) -> BTreeMap<PoolId, Traffic> {
    let mut pools = BTreeMap::new();
    for (&number, profile) in hours {
        for load in &profile.loads {
            let pool = pools.entry(load.pool.clone()).or_insert_with(|| Traffic {
                stage: load.stage.clone(),
                service: load.service.clone(),
                seen: load.seen,
                hours: BTreeMap::new(),
            });
            pool.seen.until = load.seen.until;
            let hour = TrafficHour {
                weight: load.weight.into(),
                seen: load.seen,
                minutes: load.minutes.clone(),
                replicas: load.replicas,
            };
            pool.hours.insert(number, hour);
        }
    }
    pools
}

impl TrafficHour {
    pub fn sum(&self, count: fn(&Minute) -> u32) -> f64 {
        self.minutes.iter().map(count).sum::<u32>().into()
    }
}

impl Traffic {
    /// Each hour's profiled minutes that begin in a window, with the start of the first and the weight of their requests.
    pub fn runs(&self, window: Window) -> impl Iterator<Item = (i64, &[Minute], f64)> + Clone {
        let hours = window.hours();
        let hours = self.hours.range(*hours.start()..=*hours.end().max(hours.start()));
        hours.map(move |(&number, hour)| {
            let [first, end] = [window.since, window.until].map(|time_ns| {
                let into_hour = time_ns.saturating_sub(number * HOUR).clamp(0, HOUR);
                (into_hour as usize).div_ceil(MINUTE as usize).min(hour.minutes.len())
            });
            (
                number * HOUR + first as i64 * MINUTE,
                &hour.minutes[first..end.max(first)],
                hour.weight,
            )
        })
    }

    /// The same, minute by minute.
    pub fn minutes(&self, window: Window) -> impl Iterator<Item = (Window, Minute, f64)> + Clone {
        self.runs(window).flat_map(|(first_ns, minutes, weight)| {
            (0..).zip(minutes).map(move |(at, &minute)| {
                let since = first_ns + at * MINUTE;
                (Window { since, until: since + MINUTE }, minute, weight)
            })
        })
    }

    /// The rate of each minute that had traffic, in requests a second. `raised` gives the ratio to take out at a time.
    pub fn rates(&self, window: Window, raised: &dyn Fn(i64) -> f64) -> Vec<Point> {
        let point = |(during, minute, weight): (Window, Minute, f64)| {
            let during = during.intersect(self.seen);
            let count = f64::from(minute.requests);
            let rate =
                weight * count * SECOND as f64 / during.length() as f64 / raised(during.since);
            (count > 0.0).then(|| Point {
                during,
                log: rate.ln(),
                error: count.sqrt().recip(),
                count,
            })
        };
        self.minutes(window).filter_map(point).collect()
    }

    /// The requests a second at the same time on earlier days.
    fn on_earlier_days(&self, time_ns: i64, raised: &dyn Fn(i64) -> f64) -> Option<f64> {
        let rate = |days: i64| {
            let then = time_ns - days * DAY;
            let window =
                Window { since: then, until: then }.widened(SAME_TIME_NS).intersect(self.seen);
            let (mut stored, mut sum, mut minutes) = (0, 0.0, 0.0);
            for (_, run, weight) in self.runs(window) {
                let requests: u32 = run.iter().map(|minute| minute.requests).sum();
                stored += requests;
                sum += weight * f64::from(requests);
                minutes += run.len() as f64;
            }
            (stored >= LEAST_REQUESTS && window.length() > SAME_TIME_NS)
                .then(|| sum / (60.0 * minutes) / raised(then))
        };
        quantile(&mut Vec::from_iter((1..=DAYS_COMPARED).filter_map(rate)), BUSY_DAY)
    }

    /// The requests a second to expect in each minute of a window, and whether earlier days show that.
    pub fn expected(&self, window: Window, raised: &dyn Fn(i64) -> f64) -> Vec<(f64, bool)> {
        let lately = Window { since: window.since - HOUR, until: window.until + FIRST_MINUTES_NS };
        let levels = LazyCell::new(|| self.levels(lately, raised));
        let just_before = |time_ns: i64| {
            let is_young = time_ns - self.seen.since < LEAST_PAST_NS;
            let until = if is_young { self.seen.since + FIRST_MINUTES_NS } else { time_ns };
            let past = Window { since: time_ns - HOUR, until };
            let lengths =
                levels.iter().map(|(during, rate)| (*rate, during.intersect(past).length() as f64));
            let first_after =
                || levels.iter().find(|(during, _)| during.until > time_ns).map(|level| level.1);
            quantile_of(lengths.filter(|(_, length)| *length > 0.0), CALM_MINUTE)
                .or_else(first_after)
        };
        let expected = |time_ns: i64| match self.on_earlier_days(time_ns, raised) {
            Some(rate) => (rate, true),
            None => (just_before(time_ns).unwrap_or(0.0), false),
        };
        (window.since..window.until).step_by(MINUTE as usize).map(expected).collect()
    }

    /// The stretches of one rate. A pause in all traffic, as between two load tests, is none.
    fn levels(&self, window: Window, raised: &dyn Fn(i64) -> f64) -> Vec<(Window, f64)> {
        // Where minutes have few requests each, the empty ones between them belong to their rate.
        let mut points: Vec<Point> = Vec::new();
        for next in self.rates(window, raised) {
            match points.last_mut().filter(|last| last.count < f64::from(LEAST_REQUESTS)) {
                Some(last) => {
                    let during = Window { until: next.during.until, ..last.during };
                    let requests = |point: &Point| point.log.exp() * point.during.length() as f64;
                    let rate = (requests(last) + requests(&next)) / during.length() as f64;
                    let count = last.count + next.count;
                    *last = Point { during, log: rate.ln(), error: count.sqrt().recip(), count };
                }
                None => points.push(next),
            }
        }
        let level = |own: &[Point]| {
            let length: f64 = own.iter().map(|point| point.during.length() as f64).sum();
            own.iter().map(|point| point.log.exp() * point.during.length() as f64).sum::<f64>()
                / length
        };
        let found = plateaus(&points, 0.0).into_iter();
        found.map(|plateau| (plateau.whole.during, level(&points[plateau.points]))).collect()
    }
}
