//! The trend page: the month's error budget and what spent it, the lasting changes, and each day.

use std::io;
use std::path::{Path, PathBuf};

use askama::Template;
use gpublame_analysis::findings::Line;
use gpublame_telemetry::text::{count, millis, percent};
use jiff::ToSpan;
use jiff::civil::Date;

use super::day::DayChange;
use super::{Day, FORMAT, Message, Month, Outlook, forecast};
use crate::Error;
use crate::charts::{Band, Chart, Data, Grid};
use crate::views::{Cell, Table, or_dash};
use gpublame_analysis::plan::Growth;

/// The files that [`write`] makes.
pub const FILES: [&str; 2] = ["index.html", "trend.json"];
/// So many causes of the month's spending are listed, and so many of a day's.
const CAUSES: (usize, usize) = (12, 2);
const DAY_S: i64 = 86_400;
const COLUMNS: [&str; 9] = [
    "Day",
    "Objective",
    "Main causes",
    "Verifications",
    "Breaches",
    "Failed",
    "Rate",
    "p95",
    "Headroom",
];

#[derive(Template)]
#[template(path = "trend.html")]
struct TrendPage<'a> {
    last: &'a Day,
    headline: String,
    message: &'a Message,
    outlook: &'a Outlook,
    /// Each named objective, and the path of its own trend page.
    objectives: Vec<(&'a str, String)>,
    spending: Table,
    changes: Table,
    past_plans: Table,
    charts: &'a [Chart<'a>],
    chart_data: String,
    days: Table,
}

fn page_of(date: Date) -> String {
    format!("{date}/index.html")
}

fn linked(date: Date) -> Cell {
    Cell { link: Some(page_of(date)), ..date.to_string().into() }
}

fn spending(month: Option<&Month>) -> Table {
    let rows = month.into_iter().flat_map(|month| {
        month.spent_by.iter().take(CAUSES.0).map(|(cause, spent)| {
            vec![
                cause.clone(),
                count(spent.round() as u64),
                or_dash(month.share_of(*spent).map(percent)),
            ]
        })
    });
    Table::new(&["Cause", "Late or failed", "Of the month's error budget"], 1, rows)
}

/// A lasting change, and the first and the last reported day that it touched.
struct Stay<'a> {
    change: &'a DayChange,
    first: Date,
    last: Date,
}

/// A change's start may move a little as more is seen of it, so it is followed by its words from day to day.
fn stays(days: &[Day]) -> Vec<Stay<'_>> {
    let mut stays: Vec<Stay> = Vec::new();
    for day in days {
        for change in &day.changes {
            let goes_on = |stay: &&mut Stay| {
                stay.change.summary == change.summary
                    && stay.last < day.date
                    && change.since <= stay.last
            };
            match stays.iter_mut().find(goes_on) {
                Some(stay) => (stay.change, stay.last) = (change, day.date),
                None => stays.push(Stay { change, first: day.date, last: day.date }),
            }
        }
    }
    stays
}

fn changes(stays: &[Stay], newest: Option<Date>) -> Table {
    let row = |(number, stay): (usize, &Stay)| {
        let DayChange { summary, step, since, stands } = stay.change;
        let until = if *stands && Some(stay.last) >= newest {
            "still stands".into()
        } else {
            stay.last.to_string()
        };
        let what =
            Cell { link: Some(page_of(stay.first)), ..format!("{number}. {summary}").into() };
        vec![what, step.clone().into(), since.to_string().into(), until.into()]
    };
    Table::new::<Cell>(
        &["Change", "By how much", "Since", "Until"],
        usize::MAX,
        (1..).zip(stays).map(row),
    )
}

fn row_of_words(first: Cell, words: &str) -> Vec<Cell> {
    let dashes = std::iter::repeat_with(|| or_dash(None).into()).take(COLUMNS.len() - 2);
    [first, words.to_owned().into()].into_iter().chain(dashes).collect()
}

fn row(day: &Day) -> Vec<Cell> {
    if day.verifications == 0 {
        return row_of_words(linked(day.date), "no data");
    }
    let held = match (day.held(), day.objective) {
        (Some(true), _) => "held",
        (Some(false), _) => "missed",
        (None, Some(_)) => "in doubt",
        (None, None) => "–",
    };
    let causes = day
        .spent_by
        .iter()
        .take(CAUSES.1)
        .map(|(cause, size)| format!("{cause} ({})", count(*size)));
    let causes = Some(Vec::from_iter(causes).join("; ")).filter(|causes| !causes.is_empty());
    let rest = [
        or_dash(causes.or(day.worst_model.clone())),
        count(day.verifications),
        count(day.breaches),
        or_dash(day.failed.map(count)),
        percent(day.missed_share()),
        or_dash(day.p95_ms.map(millis)),
        day.headroom_in_words(),
    ];
    let held = Cell { is_bad: day.held() == Some(false), ..held.to_owned().into() };
    [linked(day.date), held].into_iter().chain(rest.map(Cell::from)).collect()
}

/// A row a day, the newest first, and one for each run of days that have no report.
fn table(days: &[Day]) -> Table {
    let mut rows = Vec::new();
    for (at, day) in days.iter().enumerate().rev() {
        rows.push(row(day));
        let Some(before) = at.checked_sub(1).map(|at| days[at].date) else { continue };
        let [first, last] = [before.saturating_add(1.day()), day.date.saturating_sub(1.day())];
        let missed = if first == last { first.to_string() } else { format!("{first} to {last}") };
        rows.extend((first <= last).then(|| row_of_words(missed.into(), "no data, and no report")));
    }
    Table::new::<Cell>(&COLUMNS, 3, rows.into_iter())
}

fn seconds(date: Date) -> i64 {
    i64::from((date - Date::constant(1970, 1, 1)).get_days()) * DAY_S
}

/// Writes `index.html` and `trend.json`, and gives the outlook. `days` are in order, and at least one.
/// `message` is that of the last, and `objectives` are the named ones that have a folder in this one.
pub fn write(
    days: &[Day],
    message: &Message,
    objectives: &[&str],
    folder: &Path,
) -> Result<(PathBuf, Outlook), Error> {
    let last = &days[days.len() - 1];
    let outlook = Outlook::of(days);
    let month = Month::through(last.date, days);
    let first = days[0].date.max(last.date.saturating_sub(Growth::HORIZON_DAYS.days()));
    let line = |figure: &dyn Fn(&Day) -> Option<f64>| -> Line {
        let on = |date: Date| {
            let day = &days[days.binary_search_by_key(&date, |day| day.date).ok()?];
            figure(day).filter(|_| day.verifications > 0).map(|value| value as f32)
        };
        first.series(1.day()).take_while(|date| *date <= last.date).map(on).collect()
    };
    let spent = line(&|day| {
        let month = Month::through(day.date, days)?;
        Some(100.0 * month.share_of(month.spent)?)
    });

    let breaches = line(&|day| Some(100.0 * day.breach_rate?));
    let failures = line(&|day| Some(100.0 * day.failure_rate?));
    let p95 = line(&|day| day.p95_ms);
    let all = line(&|day| Some(day.verifications as f64));
    let grid = Grid { start: seconds(first) - DAY_S / 2, step: DAY_S, buckets: all.len() };
    let charts = [
        Chart::new("The month's error budget, spent so far", " %", vec![("spent", &spent)]),
        Chart::new(
            "Breaches and failures",
            " %",
            vec![("breach rate", &breaches), ("failure rate", &failures)],
        ),
        Chart::new("Latency against the budget", "ms", vec![("p95", &p95)])
            .with_budget(last.budget_ms),
        forecast::chart(days, &outlook, first, grid),
        Chart::new("Verifications", "", vec![("verifications", &all)]),
    ];
    let missing = "No day has this figure.";
    let charts =
        charts.into_iter().filter(|_| days.len() > 1).map(|chart| chart.or_unknown(missing));
    let charts = Vec::from_iter(charts);
    let stays = stays(days);
    let marks = (1..).zip(&stays).map(|(number, stay)| {
        let start = seconds(stay.change.since.max(first)) as f64;
        let title = format!("Change {number}: {}", stay.change.summary);
        Band { number, start, end: start, title, page: page_of(stay.first) }
    });

    let chart_data =
        Data { zoom_key: "days", incidents: marks.collect(), ..Data::new(grid, &charts) }.json();
    let json =
        serde_json::json!({"format": FORMAT, "outlook": outlook, "month": month, "days": days});
    crate::files::publish(folder, "trend.json", Ok(format!("{json}\n")))?;
    let newest = days.iter().rfind(|day| day.verifications > 0).map(|day| day.date);
    let page = TrendPage {
        last,
        headline: month.as_ref().map_or(
            "This month has had no verification, so its error budget is not known.".into(),
            Month::sentence,
        ),
        message,
        outlook: &outlook,
        objectives: objectives
            .iter()
            .map(|&name| (name, super::folder_of(name) + "/index.html"))
            .collect(),
        spending: spending(month.as_ref()),
        changes: changes(&stays, newest).without_dead_links(folder),
        past_plans: forecast::past_plans(days),
        charts: &charts,
        chart_data,
        days: table(days).without_dead_links(folder),
    }
    .render();
    Ok((crate::files::publish(folder, "index.html", page.map_err(io::Error::other))?, outlook))
}
