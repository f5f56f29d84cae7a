//! The peak's line drawn on to where it meets capacity, and past plans beside what followed.

use gpublame_analysis::findings::Line;
use gpublame_telemetry::stats::fraction;
use gpublame_telemetry::text::percent;
use jiff::ToSpan;
use jiff::civil::Date;

use super::{Day, Outlook};
use crate::charts::{Chart, Grid};
use crate::views::{Cell, Table, or_dash};

/// The line is drawn so many days past the day on which it meets capacity, and at most so many in all.
const DRAWN_DAYS: (i32, i32) = (7, 365);
/// So many weeks' plans are held against what followed.
const WEEKS: usize = 8;

/// `grid` is the page's, and begins with the day `first`.
pub fn chart(days: &[Day], outlook: &Outlook, first: Date, grid: Grid) -> Chart<'static> {
    let growth = outlook.growth.as_ref().filter(|growth| growth.a_week().is_some());
    let last = days[days.len() - 1].date;
    let ahead = outlook
        .headroom_used_up_on
        .filter(|_| growth.is_some())
        .map(|end| (end - last).get_days().max(0));
    let buckets =
        grid.buckets + ahead.map_or(0, |ahead| (ahead + DRAWN_DAYS.0).min(DRAWN_DAYS.1)) as usize;
    let line = |figure: &dyn Fn(Date) -> Option<f64>| -> Line {
        first
            .series(1.day())
            .take(buckets)
            .map(|date| figure(date).map(|value| value as f32))
            .collect()
    };
    let day = |date: Date| Some(&days[days.binary_search_by_key(&date, |day| day.date).ok()?]);
    let capacity = |date: Date| if date > last { outlook.capacity } else { day(date)?.capacity() };
    let mut series = vec![("peak", line(&|date| day(date)?.peak())), ("capacity", line(&capacity))];
    for (name, end) in [("forecast", 1), ("80% range, top", 2), ("80% range, bottom", 0)] {
        let forecast = growth
            .filter(|_| ahead.is_some())
            .map(|growth| line(&|date| (date >= growth.last).then(|| growth.peak_on(date)[end])));
        series.extend(forecast.map(|line| (name, line)));
    }
    Chart {
        title: "Verifications a second: the day's peak against what the cluster holds",
        series: series
            .into_iter()
            .map(|(name, line)| (name.into(), std::borrow::Cow::Owned(line)))
            .collect(),
        range: ahead.map(|_| [3, 4]),
        grid: ahead.map(|_| Grid { buckets, ..grid }),
        is_apart: ahead.is_some(),
        ..Chart::default()
    }
}

/// A row for the plan of every seventh day, the newest first, with the week after it.
pub fn past_plans(days: &[Day]) -> Table {
    let last = days[days.len() - 1].date;
    let row = |date: Date| {
        let (known, later) = days.split_at(days.partition_point(|day| day.date <= date));
        let outlook = Outlook::of(known);
        let capacity = outlook.capacity?;
        let week = later.iter().filter(|day| day.date <= date.saturating_add(1.week()));
        let (busiest, peak) =
            week.filter_map(|day| Some((day, day.peak()?))).max_by(|a, b| a.1.total_cmp(&b.1))?;
        let missed =
            busiest.missed_without_fault.map(|missed| fraction(missed, busiest.verifications));
        let has_held =
            missed.zip(busiest.objective).map(|(missed, objective)| missed <= 1.0 - objective);
        let outcome = match (peak <= capacity, has_held) {
            (_, None) => "not known",
            (true, Some(true)) => "right: it held",
            (true, Some(false)) => "too hopeful: it did not hold",
            (false, Some(false)) => "right: it did not hold",
            (false, Some(true)) => "cautious: it held all the same",
        };
        let outcome = Cell {
            is_bad: peak <= capacity && has_held == Some(false),
            ..outcome.to_owned().into()
        };
        let figures = [
            format!("{capacity:.2}"),
            or_dash(outlook.growth.map(|growth| format!("{:.2}", growth.peak_on(busiest.date)[1]))),
            format!("{peak:.2}"),
            or_dash(missed.map(percent)),
        ];
        Some(Vec::from_iter(
            [date.to_string().into(), outcome].into_iter().chain(figures.map(Cell::from)),
        ))
    };
    let header = [
        "Plan of",
        "The week after",
        "It would hold",
        "Peak, forecast",
        "Peak, seen",
        "Late with no fault, that day",
    ];
    Table::new::<Cell>(&header, 2, last.series(-1.week()).skip(1).take(WEEKS).filter_map(row))
}
