//! The equal buckets of time in which a chart's lines are drawn.

use gpublame_telemetry::time::{SECOND, Window};
use polars::prelude::*;

use super::Line;
use crate::Result;

/// Each step divides the hour, so no bucket straddles two hours.
const STEPS_S: [i64; 13] = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600];
/// At one bucket an hour, a chart shows at most the last 400 days of a window.
const MAX_BUCKETS: i64 = 400 * 24;
/// However little data there is, a window may be cut into this many buckets.
const MIN_BUCKETS: i64 = 20;

/// A column of a query's result, and the line that it is drawn into.
pub type Drawn<T> = (&'static str, fn(&mut T) -> &mut Line);

/// The buckets of a window.
#[derive(Clone, Copy)]
pub struct Grid {
    pub start_ns: i64,
    pub step_ns: i64,
    pub buckets: usize,
}

/// Keeps two decimals, and of a value below 1 three digits, so that a small rate does not become 0.
pub fn shortened(value: f64) -> f64 {
    let zeros = if value == 0.0 { 0.0 } else { -value.abs().log10().floor() };
    let scale = 10f64.powf(2.0 + zeros.clamp(0.0, 12.0));
    (value * scale).round() / scale
}

impl Grid {
    /// The finest grid over a window that has no more than about `most` buckets.
    pub fn over(Window { since, until }: Window, most: i64) -> Grid {
        let until = until.max(since);
        let fits = |step: &i64| (until - since) / (step * SECOND) <= most.max(MIN_BUCKETS);
        let step_ns = SECOND * STEPS_S.into_iter().find(fits).unwrap_or(3600);
        let first = (since / step_ns).max(until / step_ns - MAX_BUCKETS);
        Grid {
            start_ns: first * step_ns,
            step_ns,
            buckets: ((until + step_ns - 1) / step_ns - first) as usize,
        }
    }

    /// The column `bucket`, from a column of times.
    pub fn bucket(self, time: &str) -> Expr {
        (col(time).cast(DataType::Int64) - lit(self.start_ns))
            .floor_div(lit(self.step_ns))
            .alias("bucket")
    }

    /// Writes the columns that a frame has into lines of what `owner` picks for each row's name.
    pub fn draw<C, T>(
        self,
        frame: &DataFrame,
        lines: &[Drawn<T>],
        charts: &mut C,
        owner: impl for<'c> Fn(&'c mut C, &str) -> &'c mut T,
    ) -> Result<()> {
        let names = frame.column("name").ok().map(Column::str).transpose()?;
        for (values, line) in
            lines.iter().filter_map(|(column, line)| Some((frame.column(column).ok()?, line)))
        {
            let values = values.cast(&DataType::Float64)?;
            for (row, (bucket, value)) in
                frame.column("bucket")?.i64()?.iter().zip(values.f64()?.iter()).enumerate()
            {
                let line =
                    line(owner(charts, names.and_then(|names| names.get(row)).unwrap_or_default()));
                line.resize(self.buckets, None);
                if let Some(point) =
                    bucket.and_then(|bucket| line.get_mut(usize::try_from(bucket).ok()?))
                {
                    *point = value
                        .filter(|value| value.is_finite())
                        .map(|value| shortened(value) as f32);
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_small_figure_keeps_its_digits() {
        let figures = [1234.567, 0.0, 0.456_78, 1.0 / 3600.0].map(super::shortened);
        assert_eq!(figures, [1234.57, 0.0, 0.457, 0.000_278]);
    }
}
