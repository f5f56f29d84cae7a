//! Where the daily peak is heading: a straight line through the logarithms of the typical days.
//!
//! The busiest weekdays are the first to break, so the line is laid through those. The others only help to find its slope.

use std::collections::BTreeMap;

use gpublame_telemetry::stats::{mean, median};
use gpublame_telemetry::text::{counted, list, percent};
use jiff::ToSpan;
use jiff::civil::Date;

/// Growth is measured over at most so many days.
const MOST_DAYS: i32 = 56;
/// A slope, or a weekday's own level, is real from this many standard errors.
const SIGNIFICANCE: f64 = 2.5;
/// A day is odd if its peak misses the line by this many median misses, and by this much in its logarithm.
const ODD: (f64, f64) = (6.0, 0.15);
/// So many odd days are named.
const NAMED: usize = 3;
/// The standard deviation of a normal distribution, for each unit of its median deviation.
const MAD_TO_SIGMA: f64 = 1.4826;
/// A normal error stays within so many standard errors four times in five.
pub const FOUR_IN_FIVE: f64 = 1.2816;
/// The standard error of the load up to which a plan finds the objective to hold, as a share of it.
pub const CAPACITY_ERROR: f64 = 0.03;

/// A day, counted from the last, and the logarithm of its peak.
#[derive(Debug, Clone, Copy)]
struct Point {
    date: Date,
    x: f64,
    y: f64,
}

/// The line of the daily peaks.
#[derive(Debug, Clone)]
pub struct Growth {
    /// The last day that has a peak.
    pub last: Date,
    /// How many days it rests on, and those that were left out as unusual.
    pub days: usize,
    #[allow(missing_docs)]
    pub odd: Vec<Date>,
    /// The middle of the busiest weekdays, through which the line passes, and their number.
    middle: (f64, f64),
    busiest_days: f64,
    slope: f64,
    /// The sum of the squares of the days' distances from their middles.
    leverage: f64,
    /// A day's standard deviation around the line, and its degrees of freedom.
    scatter: f64,
    freedom: f64,
}

/// Each point's distance above the median line, which no few points can tilt.
fn misses(points: &[Point]) -> Vec<f64> {
    let pairs =
        points.iter().enumerate().flat_map(|(at, a)| points[..at].iter().map(move |b| (a, b)));
    let slope = median(pairs.map(|(a, b)| (a.y - b.y) / (a.x - b.x))).unwrap_or(0.0);
    let level = median(points.iter().map(|own| own.y - slope * own.x)).unwrap_or(0.0);
    points.iter().map(|own| own.y - slope * own.x - level).collect()
}

fn median_size(misses: &[f64]) -> f64 {
    median(misses.iter().map(|miss| miss.abs())).unwrap_or(0.0)
}

/// A day like the one beside it, or like the same day of another week, is a pattern and not odd.
fn odd_dates(points: &[Point]) -> Vec<Date> {
    let misses = misses(points);
    let limit = (ODD.0 * median_size(&misses)).max(ODD.1);
    let all = || points.iter().zip(&misses);
    let is_odd = |&(own, miss): &(&Point, &f64)| {
        let mut near = all().filter(|(other, _)| [1.0, 7.0].contains(&(other.x - own.x).abs()));
        miss.abs() > limit && !near.any(|(_, other)| (other - miss).abs() < miss.abs() / 2.0)
    };
    all().filter(is_odd).map(|(own, _)| own.date).collect()
}

/// The days by their level. The first are those of the busiest weekdays.
fn by_level(points: &[Point]) -> Vec<Vec<Point>> {
    let misses = misses(points);
    let chance = SIGNIFICANCE * MAD_TO_SIGMA * median_size(&misses).max(1e-3);
    let mut weekdays = BTreeMap::<i8, Vec<(Point, f64)>>::new();
    for (point, miss) in points.iter().zip(misses) {
        weekdays
            .entry(point.date.weekday().to_monday_zero_offset())
            .or_default()
            .push((*point, miss));
    }
    // A weekday is above the usual (1) or below it (-1). One day alone cannot show that it is above.
    let mut levels = BTreeMap::<i8, Vec<Point>>::new();
    for days in weekdays.into_values() {
        let miss = mean(days.iter().map(|day| day.1)).unwrap_or(0.0);
        let is_apart = miss.abs() * (days.len() as f64).sqrt() > chance && miss.abs() > ODD.1 / 2.0;
        let level =
            if is_apart && (miss < 0.0 || days.len() > 1) { miss.signum() as i8 } else { 0 };
        levels.entry(level).or_default().extend(days.into_iter().map(|day| day.0));
    }
    levels.into_values().rev().collect()
}

fn middle_of(points: &[Point]) -> (f64, f64) {
    let of = |part: fn(&Point) -> f64| mean(points.iter().map(part)).unwrap_or(0.0);
    (of(|point| point.x), of(|point| point.y))
}

impl Growth {
    /// There is no line through fewer days.
    pub const LEAST_DAYS: usize = 5;
    /// No date further off than this is named.
    pub const HORIZON_DAYS: i32 = 3 * 365;

    /// `peaks` are in order, and above 0.
    pub fn of(peaks: &[(Date, f64)]) -> Option<Growth> {
        let last = peaks.last()?.0;
        let point = |&(date, peak): &(Date, f64)| Point {
            date,
            x: (date - last).get_days().into(),
            y: peak.ln(),
        };
        let mut points =
            Vec::from_iter(peaks.iter().map(point).filter(|own| own.x > -f64::from(MOST_DAYS)));
        let odd = if points.len() > Growth::LEAST_DAYS { odd_dates(&points) } else { vec![] };
        points.retain(|point| !odd.contains(&point.date));
        if points.len() < Growth::LEAST_DAYS {
            return None;
        }

        let levels = by_level(&points);
        let centred = Vec::from_iter(levels.iter().flat_map(|own| {
            let (x, y) = middle_of(own);
            own.iter().map(move |point| (point.x - x, point.y - y))
        }));
        let leverage: f64 = centred.iter().map(|(x, _)| x * x).sum();
        let slope = centred.iter().map(|(x, y)| x * y).sum::<f64>() / leverage;
        let freedom = (points.len() - levels.len() - 1) as f64;
        let scatter =
            (centred.iter().map(|(x, y)| (y - slope * x).powi(2)).sum::<f64>() / freedom).sqrt();

        // Traffic that has just stepped up lies above a line through the weeks before.
        let (x, y) = middle_of(&levels[0]);
        let newest =
            points[points.len() - 2..].iter().map(|point| point.y - y - slope * (point.x - x));
        let step = Some(newest.fold(f64::MAX, f64::min)).filter(|&step| step > 2.0 * scatter);
        Some(Growth {
            last,
            days: points.len(),
            odd,
            middle: (x, y + step.unwrap_or(0.0)),
            busiest_days: levels[0].len() as f64,
            slope,
            leverage,
            scatter,
            freedom,
        })
    }

    /// The share by which the peak grows in a week, if it grows beyond noise.
    pub fn a_week(&self) -> Option<f64> {
        let error = self.scatter / self.leverage.sqrt();
        (self.slope > SIGNIFICANCE * error + 1e-9).then(|| (7.0 * self.slope).exp_m1())
    }

    /// The line's height, between the ends of the range that holds it four times in five. `error` is a further standard error.
    fn range_on(&self, date: Date, error: f64) -> [f64; 3] {
        let x = f64::from((date - self.last).get_days()) - self.middle.0;
        // These are the first terms of Student's quantile.
        let errors = FOUR_IN_FIVE + 0.847 / self.freedom + 0.571 / self.freedom.powi(2);
        let own =
            errors * self.scatter * (self.busiest_days.recip() + x * x / self.leverage).sqrt();
        let leeway = own.hypot(FOUR_IN_FIVE * error);
        [-leeway, 0.0, leeway].map(|off| (self.middle.1 + self.slope * x + off).exp())
    }

    /// The usual peak of the busiest weekdays around a date, between the ends of its range.
    pub fn peak_on(&self, date: Date) -> [f64; 3] {
        self.range_on(date, 0.0)
    }

    /// The day on which that peak reaches a capacity, between the earliest and the latest. None is past the horizon.
    pub fn reaches(&self, capacity: f64) -> [Option<Date>; 3] {
        [2, 1, 0].map(|end| {
            let mut dates = self.last.series(1.day()).take(Growth::HORIZON_DAYS as usize + 1);
            dates.find(|&date| self.range_on(date, CAPACITY_ERROR)[end] >= capacity)
        })
    }

    /// Where the peak is heading, and when it reaches a capacity, if that is known.
    pub fn sentence(&self, capacity: Option<f64>) -> String {
        let Some(growth) = self.a_week().map(percent) else {
            return format!("The peak is not growing beyond noise.{}", self.odd_days_in_words());
        };
        let end = match capacity.map(|capacity| self.reaches(capacity)) {
            Some([_, Some(date), _]) if date == self.last => {
                ", and has used up the headroom".into()
            }
            Some([Some(earliest), Some(date), latest]) => format!(
                ", and at that pace the headroom is used up on {date} (80% range: {earliest} {})",
                latest.map_or("or later".into(), |latest| format!("to {latest}"))
            ),
            Some(_) => ", and at that pace the headroom lasts for more than three years".into(),
            None => String::new(),
        };
        format!("The peak grows by {growth} a week{end}.{}", self.odd_days_in_words())
    }

    fn odd_days_in_words(&self) -> String {
        let dates = Vec::from_iter(self.odd.iter().rev().take(NAMED).map(Date::to_string));
        match self.odd.len() {
            0 => String::new(),
            1..=NAMED => format!(" Left out as unusual: {}.", list(&dates)),
            all => {
                format!(" Left out as unusual: {}, among {}.", list(&dates), counted(all, "day"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::Xoshiro256PlusPlus as Random;
    use rand::{RngExt, SeedableRng};
    use rand_distr::StandardNormal;

    use super::*;

    const MONDAY: Date = Date::constant(2026, 3, 2);

    fn growth(peaks: impl Iterator<Item = f64>) -> Growth {
        Growth::of(&Vec::from_iter(MONDAY.series(1.day()).zip(peaks))).unwrap()
    }

    #[test]
    fn the_range_holds_the_true_date_four_times_in_five() {
        let mut random = Random::seed_from_u64(1);
        for (days, weekend) in [(10, 1.0), (28, 1.0), (14, 0.6), (42, 0.6)] {
            let held = (0..400).filter(|_| {
                let slope: f64 = random.random_range(0.005..0.02);
                let odd_day = random.random_range(0..days);
                let odd_factor = [0.3, 2.5][random.random_range(0..2)];
                let days_left = random.random_range(20..90);
                let mut noise = |size: f64| (size * random.sample::<f64, _>(StandardNormal)).exp();
                let line = |day: i32| (slope * f64::from(day)).exp();
                let capacity = line(days + days_left) * noise(CAPACITY_ERROR);
                let peaks = (0..days).map(|day| {
                    let weekly = if day % 7 >= 5 { weekend } else { 1.0 };
                    line(day) * weekly * noise(0.04) * if day == odd_day { odd_factor } else { 1.0 }
                });
                let truth = MONDAY + (days + days_left).days();
                let [earliest, _, latest] = growth(peaks).reaches(capacity);
                earliest.is_some_and(|date| date <= truth)
                    && latest.is_none_or(|date| date >= truth)
            });
            let share = held.count() as f64 / 400.0;
            assert!(
                (0.74..=0.88).contains(&share),
                "{share} with {days} days and weekends of {weekend}"
            );
        }
    }

    #[test]
    fn the_line_is_that_of_the_busiest_weekday_whichever_day_is_last() {
        for days in 14..21 {
            let found =
                growth((0..days).map(|day| [13.0, 10.0, 10.0, 10.0, 10.0, 6.0, 6.0][day % 7]));
            assert!(
                (found.peak_on(found.last)[1] - 13.0).abs() < 0.01 && found.a_week().is_none(),
                "{found:?}"
            );
        }
    }

    #[test]
    fn traffic_that_stepped_up_two_days_ago_is_the_usual_traffic() {
        let found = growth((0..40).map(|day| if day < 38 { 10.0 } else { 20.0 }));
        assert!((found.peak_on(found.last)[1] - 20.0).abs() < 0.5, "{found:?}");
    }
}
