//! The lasting changes in a pool's load: more requests, more calls for each, or fewer replicas.

use std::collections::{BTreeMap, BTreeSet};

use gpublame_telemetry::stats::{mean, median};
use gpublame_telemetry::time::{DAY, HOUR, MINUTE, Window};
use gpublame_trace::Name;

use super::plateaus::Point;
use super::steps::{Step, Threshold, WANDER, steps};
use super::traffic::{Traffic, TrafficHour};
use super::{Change, Factor, History, Target};
use crate::rules::{self, Evidence, FailedGpu, Lost, Moved};
use crate::site::PoolId;
use crate::thresholds::{CALLS_EACH_SPREAD, SLOW_RATIO, XID_REACH_NS};

const CALLS_EACH: Threshold =
    Threshold { least_ratio: SLOW_RATIO, least_hours: 2, healthy_log: None };
/// Replicas are counted, so the loss of one in a hundred is certain at once.
const REPLICAS: Threshold = Threshold { least_ratio: 1.01, least_hours: 1, healthy_log: None };
/// Traffic differs from day to day by more than work does, so its step must be larger and last a day.
const REQUESTS: Threshold = Threshold { least_ratio: 1.3, least_hours: 24, healthy_log: None };
const REQUESTS_WANDER: f64 = 0.1;
/// The shape of a day is known from so many whole days.
const LEAST_DAYS: usize = 3;
/// More customers are no fault. After this long their traffic is the usual.
const TRAFFIC_SETTLES_NS: i64 = 7 * DAY;
/// Fewer replicas are a change only if each then has this many times the calls that one had in the busiest
/// hour of the week before. An autoscaler that follows the traffic never gets there.
const BUSIER: f64 = 1.05;
/// An hour shows its replicas only if it has so many stored calls for each.
const CALLS_A_REPLICA: f64 = 10.0;

pub fn changes(history: &History) -> Vec<Change> {
    let mut changes = Vec::new();
    for (pool, traffic) in &history.traffic {
        let change = |step: &Step, factor, lost| Change {
            site: pool.site.clone(),
            stage: traffic.stage.clone(),
            model: Some(pool.model.clone()),
            service: traffic.service.clone(),
            ..Change::of(step, factor, Target::Load { pool: pool.clone(), lost })
        };
        for step in calls_each(traffic) {
            changes.push(change(&step, Factor::CallsEach, Lost::default()));
        }
        for mut step in requests(traffic) {
            step.during.until = step.during.until.min(step.during.since + TRAFFIC_SETTLES_NS);
            changes.push(change(&step, Factor::Requests, Lost::default()));
        }
        for mut step in replicas(traffic) {
            let lost = lost(history, pool, &mut step);
            let fewer = change(&step, Factor::Replicas, lost);
            let [before, after] =
                [fewer.before, fewer.after].map(|inverse| inverse.recip().round());
            changes.push(Change { before, after, is_gradual: false, ..fewer });
        }
    }
    for change in &mut changes {
        change.finding = rules::judge(Evidence::Moved(&moved(change, change.after), None));
    }
    changes
}

/// The row of evidence for a change of load, given the factor's present value.
pub(super) fn moved(change: &Change, now: f64) -> Moved {
    let lost = match &change.target {
        Target::Load { lost, .. } => lost.clone(),
        _ => Lost::default(),
    };
    Moved {
        model: change.model.clone().unwrap_or_default(),
        factor: change.factor,
        now,
        usual: change.before,
        has_earlier_days: true,
        lost,
        ..Moved::default()
    }
}

fn calls_each(traffic: &Traffic) -> Vec<Step> {
    let point = |during: Window, requests: f64, calls: f64| {
        let error = (CALLS_EACH_SPREAD / requests.sqrt()).hypot(WANDER);
        (calls > 0.0).then(|| Point {
            during,
            log: (calls / requests).ln(),
            error,
            count: requests,
        })
    };
    let hourly = traffic.hours.values().filter_map(|hour| {
        point(
            hour.seen,
            hour.sum(|minute| minute.requests),
            hour.sum(|minute| minute.first_attempts),
        )
    });
    let mut found = steps(&Vec::from_iter(hourly), CALLS_EACH);
    for step in &mut found {
        let fine =
            traffic.minutes(step.during.widened(2 * HOUR)).filter_map(|(during, minute, _)| {
                point(during, minute.requests.into(), minute.first_attempts.into())
            });
        step.sharpen(&Vec::from_iter(fine));
    }
    found
}

/// The steps in the hourly rate, once the shape of a day is taken out. Steady growth is no step.
fn requests(traffic: &Traffic) -> Vec<Step> {
    let is_whole = |number: i64| {
        traffic.seen.widened(5 * MINUTE).intersect(Window::hour(number)).length() == HOUR
    };
    let log_rate =
        |hour: &TrafficHour| (hour.weight * hour.sum(|minute| minute.requests) / 3600.0).ln();
    let hours = Vec::from_iter(traffic.hours.iter().filter(|(number, _)| is_whole(**number)));
    let mut offsets = BTreeMap::<i64, Vec<f64>>::new();
    for day in hours.chunk_by(|a, b| a.0 / 24 == b.0 / 24).filter(|day| day.len() == 24) {
        let level = mean(day.iter().map(|(_, hour)| log_rate(hour))).unwrap_or(0.0);
        for (number, hour) in day {
            offsets.entry(*number % 24).or_default().push(log_rate(hour) - level);
        }
    }
    offsets.retain(|_, days| days.len() >= LEAST_DAYS);
    let point = |&(&number, hour): &(&i64, &TrafficHour)| {
        let count = hour.sum(|minute| minute.requests);
        let offset = median(offsets.get(&(number % 24))?.iter().copied())?;
        let error = count.sqrt().recip().hypot(REQUESTS_WANDER);
        Some(Point {
            during: Window::hour(number),
            log: log_rate(hour) - offset,
            error,
            count: 1.0,
        })
    };
    let mut found = steps(&Vec::from_iter(hours.iter().filter_map(point)), REQUESTS);
    // A store that begins on a weekend has no level for its first Monday to come back to.
    found.retain(|step| !step.is_gradual && step.during.since - traffic.seen.since > 2 * DAY);
    found
}

/// The series is the inverse of the number of replicas, so that a loss is a rise.
fn replicas(traffic: &Traffic) -> Vec<Step> {
    let calls = |hour: &TrafficHour| hour.sum(|minute| minute.first_attempts);
    let shows_them = |hour: &&TrafficHour| {
        hour.replicas > 0 && calls(hour) >= CALLS_A_REPLICA * f64::from(hour.replicas + 1)
    };
    let hours = Vec::from_iter(traffic.hours.values().filter(shows_them));
    let point = |hour: &&TrafficHour| Point {
        during: hour.seen,
        log: -f64::from(hour.replicas).ln(),
        error: 1e-4,
        count: calls(hour),
    };
    let busiest = |window: Window| {
        let own = hours.iter().filter(|hour| window.contains(hour.seen.since));
        let load = |hour: &&TrafficHour| {
            hour.weight * calls(hour)
                / hour.seen.length().max(MINUTE) as f64
                / f64::from(hour.replicas)
        };
        own.map(load).fold(0.0, f64::max)
    };
    let mut found = steps(&Vec::from_iter(hours.iter().map(point)), REPLICAS);
    found.retain(|step| {
        let week_before =
            Window { since: step.during.since - 7 * DAY, until: step.during.since - HOUR };
        let before = Some(busiest(week_before)).filter(|&load| load > 0.0);
        let before =
            before.unwrap_or_else(|| busiest(Window { until: step.during.since, ..week_before }));
        busiest(step.during) >= BUSIER * before
    });
    found
}

/// The replicas that served in the hours before a step and not in its first, with a GPU of theirs that
/// failed. The step is moved to when the first of them stopped.
fn lost(history: &History, pool: &PoolId, step: &mut Step) -> Lost {
    let first_hour = Window::hour(step.during.since / HOUR);
    let mut last_seen = BTreeMap::<&Name, &super::profile::Stretch>::new();
    for profile in history.profiles(Window { since: first_hour.since - HOUR, ..first_hour }) {
        for replica in profile.replicas.iter().filter(|replica| replica.key.kind.pool == *pool) {
            for stretch in &replica.stretches {
                let last = last_seen.entry(&replica.key.name).or_insert(stretch);
                *last = std::cmp::max_by_key(*last, stretch, |own| own.during.until);
            }
        }
    }
    // Where replicas came and went, those that went last are the ones that nobody replaced.
    let latest_ns = last_seen.values().map(|stretch| stretch.during.until).max().unwrap_or(0);
    let mut gone = Vec::from_iter(last_seen);
    gone.sort_by_key(|(_, stretch)| std::cmp::Reverse(stretch.during.until));
    let [before, after] =
        [step.before_log, step.levels[0].1].map(|log| (-log).exp().round() as usize);
    let gone = gone.get(after..before.min(gone.len())).unwrap_or_default();
    if let Some((_, first)) = gone.last().filter(|(_, first)| first.during.until < latest_ns) {
        step.during.since = first.during.until.min(step.during.until);
        step.levels[0].0 = step.during.since;
    }
    let failed_gpu = gone.iter().find_map(|(name, stretch)| {
        let near = Window { since: stretch.during.until, until: stretch.during.until }
            .widened(XID_REACH_NS);
        let mut xids = history
            .profiles(near)
            .flat_map(|profile| &profile.xids)
            .filter(|xid| near.contains(xid.time_ns));
        xids.find_map(|xid| {
            let gpu = stretch.gpus.iter().find(|gpu| gpu.key.name == xid.gpu)?;
            Some(FailedGpu {
                replica: (*name).clone(),
                gpu: gpu.key.name.clone(),
                label: gpu.key.label.clone(),
                code: xid.code,
            })
        })
    });
    let names = BTreeSet::from_iter(gone.iter().map(|(name, _)| (*name).clone()));
    Lost { replicas: names.into_iter().collect(), failed_gpu }
}
