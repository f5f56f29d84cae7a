//! Figures of a few replicas, GPUs or stages around one incident: over time, and during it beside around it.

use std::collections::BTreeMap;

use gpublame_telemetry::time::{SECOND, Time, Window};
use polars::prelude::*;
use serde::{Deserialize, Serialize};

use super::Line;
use super::grid::Grid;
use crate::Result;
use crate::frame::records;

/// More lines than this cannot be told apart at a fine step.
pub const MAX_SUBJECTS: usize = 6;
/// A quarter of an hour fits at one bucket a second.
const MOST_BUCKETS: i64 = 900;

/// Things of one kind, side by side.
#[derive(Debug, Default, Clone, Serialize)]
#[non_exhaustive]
pub struct Panel {
    /// The first bucket's start.
    pub start: Time,
    /// The length of a bucket.
    pub step_s: i64,
    /// How many values a line has.
    pub buckets: usize,
    /// The culprits come first.
    pub subjects: Vec<Subject>,
    /// How many more there were.
    pub left_out: usize,
}

/// A replica, a GPU, a model, a stage, or all verifications.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Subject {
    /// Its name, which for a GPU is `host/index` where that is known.
    pub name: String,
    /// The incident is blamed on it, or on the replica that ran on it.
    pub is_culprit: bool,
    /// Its figures, by their names.
    pub figures: BTreeMap<&'static str, Figure>,
}

/// One figure of one subject.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Figure {
    /// Its value in each bucket.
    pub line: Line,
    /// Its value over the whole incident.
    pub during: Option<f32>,
    /// Its value over the drawn time that belongs to no incident.
    pub around: Option<f32>,
}

/// The time that is drawn for an incident, and its parts.
pub struct Period {
    pub drawn: Window,
    pub during: Window,
    /// The drawn time that belongs to no incident.
    pub around: Vec<Window>,
}

/// Whether a column of times lies in a window.
pub fn within(time: &str, window: Window) -> Expr {
    let ns = col(time).cast(DataType::Int64);
    ns.clone().gt_eq(lit(window.since)).and(ns.lt(lit(window.until)))
}

/// Gives rows the columns that a [`Source`] needs.
pub fn named(rows: LazyFrame, name: Expr, time: &str) -> LazyFrame {
    rows.with_columns([name.alias("name"), col(time).alias("time")])
}

/// The figure that is the mean of a column, under that column's name.
pub fn mean(column: &'static str) -> (&'static str, Expr) {
    (column, col(column).mean())
}

/// What a panel is made from.
pub struct Source<'a> {
    /// It has the columns `name` and `time`.
    pub rows: LazyFrame,
    /// The column `seconds` holds the length of the time that a figure is taken over.
    pub figures: Vec<(&'static str, Expr)>,
    /// A bucket should have about this many rows of the subject that has most.
    pub rows_a_bucket: i64,
    /// These subjects are shown first, in this order, and the others by the largest `importance`.
    pub first: &'a [String],
    pub importance: Expr,
    pub culprits: &'a [String],
}

impl Period {
    pub fn is_around(&self, time: &str) -> Expr {
        self.around.iter().fold(lit(false), |any, &part| any.or(within(time, part)))
    }

    pub fn panel(&self, source: Source) -> Result<Panel> {
        #[derive(Deserialize)]
        struct Seen {
            name: String,
            rows: i64,
        }
        let Source { rows, figures, rows_a_bucket, first, importance, culprits } = source;
        let largest_first =
            SortMultipleOptions::default().with_order_descending_multi([true, false]);
        let sizes = [len().alias("rows"), importance.alias("importance")];
        let mut seen: Vec<Seen> = records(
            rows.clone().group_by(["name"]).agg(sizes).sort(["importance", "name"], largest_first),
        )?;
        let place = |name: &String| first.iter().position(|own| own == name).unwrap_or(usize::MAX);
        seen.sort_by_key(|own| place(&own.name));
        // However many the culprits are, two places are kept for their peers.
        let (mut shown, peers): (Vec<&Seen>, Vec<&Seen>) =
            seen.iter().partition(|own| culprits.contains(&own.name));
        shown.truncate(MAX_SUBJECTS - peers.len().min(2));
        shown.extend(peers.iter().take(MAX_SUBJECTS - shown.len()));
        let Some(most_rows) = shown.iter().map(|own| own.rows).max() else {
            return Ok(Panel::default());
        };
        let is_shown = shown.iter().map(|own| col("name").eq(lit(own.name.as_str())));
        let rows = rows.filter(is_shown.fold(lit(false), Expr::or)).collect()?;

        let sum_up = |bucket: Expr, seconds: Expr| {
            let each = Vec::from_iter(figures.iter().map(|(name, how)| how.clone().alias(*name)));
            let rows = rows.clone().lazy().with_columns([bucket, seconds.alias("seconds")]);
            rows.group_by(["name", "bucket"]).agg(each).collect()
        };
        let seconds = |ns: i64| lit(ns as f64 / SECOND as f64);
        let grid = Grid::over(self.drawn, (most_rows / rows_a_bucket).min(MOST_BUCKETS));
        let over_time = sum_up(grid.bucket("time"), seconds(grid.step_ns))?;
        // The incident and the time around it are summed as the two buckets of a second grid.
        let (two, is_during) = (Grid { buckets: 2, ..grid }, within("time", self.during));
        let part = when(is_during.clone()).then(lit(0)).when(self.is_around("time")).then(lit(1));
        let around_ns = self.around.iter().map(|part| part.length()).sum();
        let by_part = sum_up(
            part.otherwise(lit(2)).cast(DataType::Int64).alias("bucket"),
            when(is_during).then(seconds(self.during.length())).otherwise(seconds(around_ns)),
        )?;

        let mut subjects = Vec::from_iter(shown.iter().map(|own| Subject {
            name: own.name.clone(),
            is_culprit: culprits.contains(&own.name),
            figures: BTreeMap::new(),
        }));
        for &(column, _) in &figures {
            let (mut lines, parts) =
                (lines(grid, &over_time, column)?, lines(two, &by_part, column)?);
            for subject in &mut subjects {
                let part = |at: usize| *parts.get(&subject.name)?.get(at)?;
                let mut line = lines.remove(&subject.name).unwrap_or_default();
                if line.iter().all(Option::is_none) {
                    line.clear();
                }
                subject.figures.insert(column, Figure { line, during: part(0), around: part(1) });
            }
        }
        Ok(Panel {
            start: Time(grid.start_ns),
            step_s: grid.step_ns / SECOND,
            buckets: grid.buckets,
            left_out: seen.len() - subjects.len(),
            subjects,
        })
    }
}

/// One column of a frame, as a line for each name.
fn lines(grid: Grid, frame: &DataFrame, column: &'static str) -> Result<BTreeMap<String, Line>> {
    let mut lines = BTreeMap::<String, Line>::new();
    grid.draw::<_, Line>(frame, &[(column, |line| line)], &mut lines, |lines, name| {
        lines.entry(name.into()).or_default()
    })?;
    Ok(lines)
}
