//! The small parts of which pages are made, with every figure already in words.

use gpublame_analysis::findings::Latency;
use gpublame_telemetry::text::{millis, percent};

pub fn or_dash(text: Option<String>) -> String {
    text.unwrap_or("–".into())
}

/// A percentage, which does not round to 0 if it is small.
pub fn pct(pct: f64) -> String {
    if pct < 10.0 { percent(pct / 100.0) } else { format!("{pct:.0}%") }
}

/// A rate in the first unit of time in which it is no small fraction: `4.2 a second`, `3 an hour`.
pub fn rate(a_second: f64) -> String {
    let (seconds, unit) = match a_second {
        0.0 | 0.1.. => (1.0, "a second"),
        _ if a_second >= 1.0 / 60.0 => (60.0, "a minute"),
        _ if a_second >= 1.0 / 3600.0 => (3600.0, "an hour"),
        _ => (86_400.0, "a day"),
    };
    let scale = if a_second * seconds < 1.0 { 100.0 } else { 10.0 };
    format!("{} {unit}", (a_second * seconds * scale).round() / scale)
}

/// The length of a chart's step: `10 s`, `5 min`.
pub fn step(seconds: i64) -> String {
    millis(seconds as f64 * 1e3).replace(".0 ", " ")
}

pub fn percentiles(latency: Latency) -> [String; 3] {
    [latency.p50_ms, latency.p95_ms, latency.p99_ms].map(|ms| or_dash(ms.map(millis)))
}

/// A headline figure.
pub struct Tile {
    pub label: String,
    pub value: String,
    pub note: String,
    pub is_bad: bool,
}

impl Tile {
    pub fn new(label: &str, value: String, note: String) -> Tile {
        Tile { label: label.into(), value, note, is_bad: false }
    }

    pub fn latency(label: &str, latency: Latency) -> Tile {
        let [p50, p95, p99] = percentiles(latency);
        Tile::new(label, p95, format!("p50 {p50} · p99 {p99}"))
    }
}

/// A cell of a table.
#[derive(Default)]
pub struct Cell {
    pub text: String,
    /// The page that its text leads to.
    pub link: Option<String>,
    /// The numbers of the incidents that it leads to.
    pub incidents: Vec<usize>,
    pub is_bad: bool,
}

impl From<String> for Cell {
    fn from(text: String) -> Cell {
        Cell { text, ..Cell::default() }
    }
}

impl Cell {
    pub fn of_incidents(incidents: Vec<usize>) -> Cell {
        let text = if incidents.is_empty() { or_dash(None) } else { String::new() };
        Cell { text, incidents, ..Cell::default() }
    }
}

/// A plain table. Columns from `first_figure` on are set to the right.
#[derive(Default)]
pub struct Table {
    pub header: Vec<String>,
    pub rows: Vec<Vec<Cell>>,
    pub first_figure: usize,
}

impl Table {
    pub fn new<C: Into<Cell>>(
        header: &[&str],
        first_figure: usize,
        rows: impl Iterator<Item = Vec<C>>,
    ) -> Table {
        Table {
            header: header.iter().map(ToString::to_string).collect(),
            rows: rows.map(|row| row.into_iter().map(Into::into).collect()).collect(),
            first_figure,
        }
    }

    /// Takes out the links to pages that a folder no longer has.
    pub fn without_dead_links(mut self, folder: &std::path::Path) -> Table {
        for cell in self.rows.iter_mut().flatten() {
            cell.link.take_if(|page| !folder.join(page).exists());
        }
        self
    }

    pub fn class(&self, column: &usize) -> &'static str {
        if *column >= self.first_figure { "figure" } else { "" }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_small_rate_gets_a_longer_unit() {
        assert_eq!(
            [4.24, 0.75, 0.0, 0.05, 0.003, 0.000_05].map(super::rate),
            [
                "4.2 a second",
                "0.75 a second",
                "0 a second",
                "3 a minute",
                "10.8 an hour",
                "4.3 a day"
            ]
        );
    }
}
