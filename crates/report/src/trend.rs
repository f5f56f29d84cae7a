//! The page over all days, from a short summary of each. Summaries outlive the store's retention.

use std::io;
use std::path::{Path, PathBuf};

use askama::Template;
use gpublame_analysis::findings::Line;
use gpublame_analysis::plan::times;
use gpublame_telemetry::stats::mean;
use gpublame_telemetry::text::{count, millis, percent};
use jiff::ToSpan;
use jiff::civil::Date;
use serde::{Deserialize, Serialize};

use crate::charts::{Chart, Data, Grid};
use crate::views::or_dash;
use crate::{Document, Error};

/// The version of [`Day`] as JSON.
pub const FORMAT: u32 = 1;
/// The files that [`write`] makes.
pub const FILES: [&str; 2] = ["index.html", "trend.json"];
/// Growth is measured over at most the first number of days, and needs the second.
const GROWTH_DAYS: (i32, usize) = (56, 5);
/// It is growth from this many standard errors.
const SIGNIFICANCE: f64 = 2.5;
/// No date further off than this is named, and no more days than this are drawn.
const HORIZON_DAYS: i32 = 3 * 365;

/// What the trend keeps of a day.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Day {
    pub format: u32,
    pub date: Date,
    pub verdict: String,
    pub budget_ms: f64,
    pub verifications: usize,
    pub breaches: usize,
    pub breach_rate: Option<f64>,
    #[serde(default)]
    pub failure_rate: Option<f64>,
    #[serde(default)]
    pub leeway: gpublame_analysis::findings::Leeway,
    pub p95_ms: Option<f64>,
    /// The model that caused most breaches.
    pub worst_model: Option<String>,
    pub peak_verifications_a_second: Option<f64>,
    /// The multiple of that peak which the cluster holds, if the back-test held.
    pub headroom: Option<f64>,
    /// No number of GPUs would hold the objective, so there is no headroom to speak of.
    #[serde(default)]
    pub not_a_capacity_problem: bool,
    pub first_to_give_out: Option<String>,
    /// The first hour with data, and the fingerprint of the day's files, by which late data is noticed.
    pub first_hour: Option<i64>,
    pub inputs: String,
}

impl Day {
    /// Sums a day's report up.
    pub fn of(date: Date, document: &Document, first_hour: Option<i64>, inputs: String) -> Day {
        let (findings, plan) = (&document.report.findings, document.capacity.as_ref());
        let headroom =
            plan.filter(|plan| plan.back_test.holds).and_then(|plan| plan.headroom.as_ref());
        Day {
            format: FORMAT,
            date,
            verdict: findings.verdict.clone(),
            budget_ms: findings.budget_ms,
            verifications: findings.counts.verifications,
            breaches: findings.counts.breaches,
            breach_rate: findings.counts.breach_rate,
            failure_rate: findings.counts.failure_rate,
            leeway: findings.leeway,
            p95_ms: findings.counts.latency.p95_ms,
            worst_model: findings
                .models
                .first()
                .filter(|model| model.breaches > 0)
                .map(|model| model.model.clone()),
            peak_verifications_a_second: plan.map(|plan| plan.peak_verifications_a_second),
            headroom: headroom.and_then(|headroom| headroom.load),
            not_a_capacity_problem: headroom.is_some_and(|headroom| headroom.load.is_none()),
            first_to_give_out: headroom.and_then(|headroom| headroom.first_to_give_out.clone()),
            first_hour,
            inputs,
        }
    }

    /// Earlier releases stored such a day with a headroom of 0.
    fn is_beyond_gpus(&self) -> bool {
        self.not_a_capacity_problem || self.headroom == Some(0.0)
    }

    fn capacity(&self) -> Option<f64> {
        Some(self.headroom.filter(|_| !self.is_beyond_gpus())? * self.peak_verifications_a_second?)
    }

    fn headroom_in_words(&self) -> String {
        match self.is_beyond_gpus() {
            true => "not a capacity problem".into(),
            false => or_dash(self.headroom.map(times)),
        }
    }
}

/// Where the peak is heading.
#[derive(Debug, Default, Serialize)]
#[allow(missing_docs)]
pub struct Outlook {
    pub sentence: String,
    pub growth_a_week: Option<f64>,
    pub headroom_used_up_on: Option<Date>,
}

impl Outlook {
    /// `days` are in order. A straight line is fitted to the logarithm of their peaks, and laid
    /// through the highest of the last week, since the busiest weekday is the first to break.
    pub fn of(days: &[Day]) -> Outlook {
        let only = |sentence: &str| Outlook { sentence: sentence.into(), ..Outlook::default() };
        let planned = days.iter().rfind(|day| day.is_beyond_gpus() || day.capacity().is_some());
        if let Some(day) = planned.filter(|day| day.is_beyond_gpus()) {
            return only(&format!(
                "On {} the objective would have been missed at any load. That is not a capacity problem: a stage must get faster.",
                day.date
            ));
        }
        let Some((known, capacity)) = planned.and_then(|day| Some((day, day.capacity()?))) else {
            return only(
                "No day has a capacity plan whose back-test holds, so there is no forecast.",
            );
        };
        let (last, model) = (
            days[days.len() - 1].date,
            known
                .first_to_give_out
                .as_ref()
                .map(|model| format!("; {model} gives out first"))
                .unwrap_or_default(),
        );
        if known.headroom < Some(1.0) {
            return Outlook {
                headroom_used_up_on: Some(known.date),
                ..only(&format!("There was no headroom on {}{model}.", known.date))
            };
        }
        let peak = |day: &Day| {
            Some((
                f64::from((day.date - last).get_days()),
                day.peak_verifications_a_second.filter(|&peak| peak > 0.0)?.ln(),
            ))
        };
        let points: Vec<(f64, f64)> = days
            .iter()
            .filter_map(peak)
            .filter(|point| point.0 > -f64::from(GROWTH_DAYS.0))
            .collect();
        let standing = format!(
            "The cluster holds {} the peak of {}{model}.",
            times(known.headroom.unwrap_or(0.0)),
            known.date
        );
        if points.len() < GROWTH_DAYS.1 {
            return only(&format!("{standing} A forecast needs {} days.", GROWTH_DAYS.1));
        }

        let (x, y) = (
            mean(points.iter().map(|point| point.0)).unwrap_or(0.0),
            mean(points.iter().map(|point| point.1)).unwrap_or(0.0),
        );
        let spread: f64 = points.iter().map(|point| (point.0 - x).powi(2)).sum();
        let slope = points.iter().map(|point| (point.0 - x) * (point.1 - y)).sum::<f64>() / spread;
        let misses: f64 =
            points.iter().map(|point| (point.1 - y - slope * (point.0 - x)).powi(2)).sum();
        if slope <= SIGNIFICANCE * (misses / (points.len() - 2) as f64 / spread).sqrt() + 1e-9 {
            return only(&format!("{standing} The peak is not growing beyond noise."));
        }
        let today = points
            .iter()
            .rev()
            .take(7)
            .map(|point| point.1 - slope * point.0)
            .fold(f64::MIN, f64::max);
        let (days_left, growth) =
            (((capacity.ln() - today) / slope).ceil().max(0.0), (7.0 * slope).exp_m1());
        let date = (days_left <= f64::from(HORIZON_DAYS))
            .then(|| last.saturating_add((days_left as i32).days()));
        let end = date.map_or("the headroom lasts for more than three years".into(), |date| {
            format!("the headroom is used up on {date}")
        });
        Outlook {
            sentence: format!(
                "The peak grows by {} a week, and at that pace {end}. {standing}",
                percent(growth)
            ),
            growth_a_week: Some(growth),
            headroom_used_up_on: date,
        }
    }
}

const COLUMNS: [&str; 6] =
    ["Most breaches", "Verifications", "Breaches", "Rate", "p95", "Headroom"];

#[derive(Template)]
#[template(path = "trend.html")]
struct TrendPage<'a> {
    last: &'a Day,
    outlook: &'a Outlook,
    charts: &'a [Chart<'a>],
    chart_data: String,
    /// The newest first.
    rows: Vec<(Date, [String; 6])>,
}

/// Writes `index.html` and `trend.json`, and gives the outlook. `days` are in order, and at least one.
pub fn write(days: &[Day], folder: &Path) -> Result<(PathBuf, Outlook), Error> {
    let (last, outlook) = (&days[days.len() - 1], Outlook::of(days));
    let first = days[0].date.max(last.date.saturating_sub(HORIZON_DAYS.days()));
    let line = |figure: fn(&Day) -> Option<f64>| -> Line {
        let on = |date: Date| {
            figure(&days[days.binary_search_by_key(&date, |day| day.date).ok()?])
                .map(|value| value as f32)
        };
        first.series(1.day()).take_while(|date| *date <= last.date).map(on).collect()
    };
    let [peak, capacity, rate, p95, all] = [
        line(|day| day.peak_verifications_a_second),
        line(Day::capacity),
        line(|day| day.breach_rate.map(|rate| 100.0 * rate)),
        line(|day| day.p95_ms),
        line(|day| Some(day.verifications as f64)),
    ];
    let charts = [
        Chart::new(
            "Verifications a second: the day's peak against what the cluster holds",
            "",
            vec![("peak", &peak), ("capacity", &capacity)],
        ),
        Chart::new("Breach rate", " %", vec![("breach rate", &rate)]),
        Chart::new("Latency against the budget", "ms", vec![("p95", &p95)])
            .with_budget(last.budget_ms),
        Chart::new("Verifications", "", vec![("verifications", &all)]),
    ];
    let missing = "No day has this figure.";
    let charts =
        charts.into_iter().filter(|_| days.len() > 1).map(|chart| chart.or_unknown(missing));
    let charts = Vec::from_iter(charts);
    let start = i64::from((first - Date::constant(1970, 1, 1)).get_days()) * 86_400 - 43_200;
    let grid = Grid { start, step: 86_400, buckets: all.len() };
    let chart_data = Data { zoom_key: "days", ..Data::new(grid, &charts) }.json();
    let row = |day: &Day| {
        (
            day.date,
            [
                or_dash(day.worst_model.clone()),
                count(day.verifications),
                count(day.breaches),
                or_dash(day.breach_rate.map(percent)),
                or_dash(day.p95_ms.map(millis)),
                day.headroom_in_words(),
            ],
        )
    };
    let json = serde_json::json!({"format": FORMAT, "outlook": outlook, "days": days});
    crate::files::publish(folder, "trend.json", Ok(format!("{json}\n")))?;
    let page = TrendPage {
        last,
        outlook: &outlook,
        charts: &charts,
        chart_data,
        rows: days.iter().rev().map(row).collect(),
    }
    .render();
    Ok((crate::files::publish(folder, "index.html", page.map_err(io::Error::other))?, outlook))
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
