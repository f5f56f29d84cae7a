//! Where the peak is heading, from the typical days.

use gpublame_analysis::plan::times;
use gpublame_telemetry::stats::{mean, median};
use gpublame_telemetry::text::{counted, list, percent};
use jiff::ToSpan;
use jiff::civil::Date;
use serde::Serialize;

use super::Day;

/// Growth is measured over at most the first number of days, and needs the second.
const GROWTH_DAYS: (i32, usize) = (56, 5);
/// It is growth from this many standard errors.
const SIGNIFICANCE: f64 = 2.5;
/// No date further off than this is named, and no more days than this are drawn.
pub(super) const HORIZON_DAYS: i32 = 3 * 365;
/// A day is odd if its peak misses the line by this many median misses, and by this much in its logarithm.
const ODD: (f64, f64) = (6.0, 0.15);
/// A forecast from a plan that is older than this is stale.
const STALE_DAYS: i32 = 2;
/// So many odd days are named.
const NAMED: usize = 3;

/// Where the peak is heading.
#[derive(Debug, Default, Serialize)]
#[allow(missing_docs)]
pub struct Outlook {
    pub sentence: String,
    pub growth_a_week: Option<f64>,
    pub headroom_used_up_on: Option<Date>,
}

/// A day, counted from the last one with a peak, and the logarithm of its peak.
#[derive(Clone, Copy)]
struct Point {
    date: Date,
    x: f64,
    y: f64,
}

/// The dates whose peaks lie far from the median line. A day like the one beside it, or like the same day of
/// another week, is a pattern and not odd.
fn odd_dates(points: &[Point]) -> Vec<Date> {
    let pairs =
        points.iter().enumerate().flat_map(|(at, a)| points[..at].iter().map(move |b| (a, b)));
    let slope = median(pairs.map(|(a, b)| (a.y - b.y) / (a.x - b.x))).unwrap_or(0.0);
    let level = median(points.iter().map(|own| own.y - slope * own.x)).unwrap_or(0.0);
    let miss = |own: &Point| own.y - slope * own.x - level;
    let limit =
        (ODD.0 * median(points.iter().map(|own| miss(own).abs())).unwrap_or(0.0)).max(ODD.1);
    let has_its_like = |own: &Point| {
        let mut near = points.iter().filter(|other| [1.0, 7.0].contains(&(other.x - own.x).abs()));
        near.any(|other| (miss(other) - miss(own)).abs() < miss(own).abs() / 2.0)
    };
    let odd = points.iter().filter(|own| miss(own).abs() > limit && !has_its_like(own));
    odd.filter(|_| points.len() > GROWTH_DAYS.1).map(|own| own.date).collect()
}

/// The slope by least squares, if it is a growth beyond noise.
fn growth(points: &[Point]) -> Option<f64> {
    let x = mean(points.iter().map(|point| point.x))?;
    let y = mean(points.iter().map(|point| point.y))?;
    let spread: f64 = points.iter().map(|point| (point.x - x).powi(2)).sum();
    let slope = points.iter().map(|point| (point.x - x) * (point.y - y)).sum::<f64>() / spread;
    let misses: f64 =
        points.iter().map(|point| (point.y - y - slope * (point.x - x)).powi(2)).sum();
    let error = (misses / (points.len() - 2) as f64 / spread).sqrt();
    (slope > SIGNIFICANCE * error + 1e-9).then_some(slope)
}

impl Outlook {
    fn only(sentence: String) -> Outlook {
        Outlook { sentence, ..Outlook::default() }
    }

    /// `days` are in order.
    pub fn of(days: &[Day]) -> Outlook {
        let peak = |day: &Day| day.peak_verifications_a_second.filter(|&peak| peak > 0.0);
        let last = days.iter().rfind(|day| peak(day).is_some()).map(|day| day.date);
        let point = |day: &Day| {
            Some(Point {
                date: day.date,
                x: f64::from((day.date - last?).get_days()),
                y: peak(day)?.ln(),
            })
        };
        let recent =
            days.iter().filter_map(point).filter(|point| point.x > -f64::from(GROWTH_DAYS.0));
        let mut points = Vec::from_iter(recent);
        let odd = odd_dates(&points);
        points.retain(|point| !odd.contains(&point.date));
        let mut typical = days.iter().filter(|day| !odd.contains(&day.date));
        let planned = typical.rfind(|day| day.is_beyond_gpus() || day.capacity().is_some());
        let (Some(planned), Some(last), Some(newest)) = (planned, last, days.last()) else {
            let why = "No day has a capacity plan whose back-test holds, so there is no forecast.";
            return Outlook::only(why.into());
        };
        let mut outlook = Outlook::after(planned, &points, last);
        if planned.fleet_is_guessed {
            outlook.sentence += " The fleet is a guess; state it under [fleet] in the config.";
        }
        if !odd.is_empty() {
            let dates = Vec::from_iter(odd.iter().rev().take(NAMED).map(Date::to_string));
            let more =
                (odd.len() > NAMED).then(|| format!(", among {}", counted(odd.len(), "day")));
            outlook.sentence +=
                &format!(" Left out as unusual: {}{}.", list(&dates), more.unwrap_or_default());
        }
        let age = (newest.date - planned.date).get_days();
        if age > STALE_DAYS {
            outlook.sentence += &format!(" This is stale: the last {age} days have no plan.");
        }
        outlook
    }

    /// A straight line is fitted to the logarithm of the peaks, and laid through the highest of the last
    /// week, since the busiest weekday is the first to break.
    fn after(planned: &Day, points: &[Point], last: Date) -> Outlook {
        let date = planned.date;
        let (Some(capacity), Some(headroom)) = (planned.capacity(), planned.headroom) else {
            return Outlook::only(format!(
                "On {date} the objective would have been missed at any load. That is not a capacity problem: a stage must get faster."
            ));
        };
        let model =
            planned.first_to_give_out.as_ref().map(|model| format!("; {model} gives out first"));
        let model = model.unwrap_or_default();
        if headroom < 1.0 {
            let sentence = format!("There was no headroom on {date}{model}.");
            return Outlook { headroom_used_up_on: Some(date), ..Outlook::only(sentence) };
        }
        let standing = format!("The cluster holds {} the peak of {date}{model}.", times(headroom));
        if points.len() < GROWTH_DAYS.1 {
            return Outlook::only(format!("{standing} A forecast needs {} days.", GROWTH_DAYS.1));
        }
        let Some(slope) = growth(points) else {
            return Outlook::only(format!("{standing} The peak is not growing beyond noise."));
        };
        let week = points.iter().rev().take(7);
        let today = week.map(|point| point.y - slope * point.x).fold(f64::MIN, f64::max);
        let days_left = ((capacity.ln() - today) / slope).ceil().max(0.0);
        let growth = (7.0 * slope).exp_m1();
        let end = (days_left <= f64::from(HORIZON_DAYS))
            .then(|| last.saturating_add((days_left as i32).days()));
        let words = end.map_or("the headroom lasts for more than three years".into(), |date| {
            format!("the headroom is used up on {date}")
        });
        Outlook {
            sentence: format!(
                "The peak grows by {} a week, and at that pace {words}. {standing}",
                percent(growth)
            ),
            growth_a_week: Some(growth),
            headroom_used_up_on: end,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Days from 1 March with these peaks, on a cluster that holds 20 a second.
    fn outlook(peaks: impl Iterator<Item = f64>) -> Outlook {
        let day = |(date, peak): (Date, f64)| {
            let known = serde_json::json!({
                "format": 1, "date": date, "verdict": "", "budget_ms": 8000.0, "verifications": 1, "breaches": 0, "inputs": "",
                "peak_verifications_a_second": peak, "headroom": 20.0 / peak,
            });
            serde_json::from_value(known).unwrap()
        };
        Outlook::of(
            &Date::constant(2026, 3, 1).series(1.day()).zip(peaks).map(day).collect::<Vec<Day>>(),
        )
    }

    #[test]
    fn growth_gives_the_date_and_noise_gives_none() {
        let doubling = outlook((0..14).map(|n| 10.0 * 2f64.powf(f64::from(n) / 29.5)));
        assert_eq!(doubling.headroom_used_up_on, Some(Date::constant(2026, 3, 31)));
        let weekly = outlook((0..28).map(|n| if n % 7 < 2 { 6.0 } else { 10.0 }));
        assert!(weekly.headroom_used_up_on.is_none() && weekly.sentence.contains("not growing"));
        assert!(outlook([10.0, 15.0].into_iter()).sentence.contains("needs 5 days"));
        assert!(outlook([25.0].into_iter()).sentence.contains("no headroom"));
    }

    #[test]
    fn an_odd_day_is_named_and_moves_no_forecast() {
        let growing = |n: i32| 10.0 * 2f64.powf(f64::from(n) / 29.5);
        for odd in [25.0, 2.0] {
            let found = outlook((0..6).map(growing).chain([odd]));
            assert_eq!(found.headroom_used_up_on, Some(Date::constant(2026, 3, 31)));
            assert!(found.sentence.contains("unusual: 2026-03-07"), "{}", found.sentence);
        }
    }

    #[test]
    fn days_without_data_make_a_forecast_stale_and_do_not_move_its_date() {
        let found = outlook(
            (0..32).map(|n| if n < 14 { 10.0 * 2f64.powf(f64::from(n) / 29.5) } else { 0.0 }),
        );
        assert_eq!(found.headroom_used_up_on, Some(Date::constant(2026, 3, 31)));
        assert!(found.sentence.contains("stale"), "{}", found.sentence);
    }

    #[test]
    fn a_budget_that_no_load_holds_is_no_headroom_of_0() {
        for stored in [r#""headroom": 0.0"#, r#""headroom": null, "not_a_capacity_problem": true"#]
        {
            let day = format!(
                r#"{{"format": 1, "date": "2026-03-01", "verdict": "", "budget_ms": 8000.0, "verifications": 1,
                "breaches": 1, "inputs": "", "peak_verifications_a_second": 2.0, {stored}}}"#
            );
            let day: Day = serde_json::from_str(&day).unwrap();
            assert_eq!(
                (day.capacity(), &*day.headroom_in_words()),
                (None, "not a capacity problem")
            );
            let outlook = Outlook::of(&[day]);
            assert!(outlook.sentence.contains("not a capacity problem"));
            assert_eq!(outlook.headroom_used_up_on, None);
        }
    }
}
