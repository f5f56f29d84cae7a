//! The CSV that Grafana saves of a panel: a column for each series, or a table with a row for each value.
//!
//! The file says what a series is only in its legend, so that must hold the metric and its labels.

use std::collections::HashMap;

use gpublame_telemetry::text::clip;
use gpublame_telemetry::{Attributes, Field};

use super::prometheus_text::selector;
use super::series::{self, Labels, Series};
use super::smi::{SEPARATORS, split};
use super::smi_cells::{self as cells, BadTime, Clock};
use crate::{Options, Rows, Unreadable};

/// The most series whose latest time is remembered.
const MAX_SERIES: usize = 100_000;

/// Reads one file, a line at a time.
pub struct Reader<'a> {
    options: &'a Options,
    separator: u8,
    header: Vec<String>,
    /// The series of each column, unless the file is a table.
    columns: Vec<Column>,
    /// The time and the row at which each series was last seen. A file of columns has one entry.
    latest: HashMap<Attributes, (i64, String)>,
}

/// A series that is stored, one that is not, or the refusal of a legend that names none.
type Column = Result<Option<Series>, String>;

fn is_named(cell: &str, names: &[&str]) -> bool {
    names.iter().any(|name| cell.eq_ignore_ascii_case(name))
}

fn is_time(cell: &str) -> bool {
    is_named(cell, &["time"])
}

/// With several queries, a table's values are in `Value #A` and so on.
fn is_value(cell: &str) -> bool {
    is_named(cell.split(" #").next().unwrap_or(cell), &["value"])
}

fn is_header(cells: &[String]) -> bool {
    cells.len() > 1 && cells.iter().any(|cell| is_time(cell))
}

/// What a legend names, with the labels that a table has beside it.
fn resolve(legend: &str, more: &Attributes, options: &Options) -> Column {
    let refusal = || {
        format!(
            "it looks like a panel's CSV from Grafana, and the legend `{}` does not name a metric and its GPU; \
             query the bare metric, set the legend to Verbose and download it again, or use \
             `gpublame import --prometheus URL --since TIME`",
            clip(legend, 80)
        )
    };
    let (name, mut own) = selector(legend).ok_or_else(refusal)?;
    own.extend(more.iter().cloned());
    let name = own.iter().find(|(key, _)| key == "__name__").map_or(name, |(_, name)| name);
    if own.is_empty() || name.is_empty() || name.contains(['(', ' ']) {
        return Err(refusal());
    }
    let found = series::resolve(name, Labels { own: &own, resource: &[] }, options);
    match found.map_err(|_| super::NO_HOST)? {
        Some(series) if series.gpu.id.uuid.is_none() && series.gpu.id.index.is_none() => {
            Err(refusal())
        }
        found => Ok(found),
    }
}

impl<'a> Reader<'a> {
    /// A reader for the file that starts with these lines, if it is such a CSV.
    pub fn recognise(start: &[&str], options: &'a Options) -> Option<Reader<'a>> {
        let separator = SEPARATORS
            .into_iter()
            .find(|&separator| start.iter().any(|line| is_header(&split(line, separator))))?;
        Some(Reader { options, separator, header: vec![], columns: vec![], latest: HashMap::new() })
    }

    /// Reads one line. The outer error holds for the whole file, the inner for this line.
    pub fn read_line(
        &mut self,
        line: &str,
        rows: &mut Rows,
    ) -> Result<Result<(), Unreadable>, Unreadable> {
        let mut cells = split(line, self.separator);
        if is_header(&cells) {
            return self.read_header(cells).map(Ok);
        }
        if cells.is_empty() || self.header.is_empty() || line.trim_start().starts_with('#') {
            return Ok(Ok(()));
        }
        while cells.len() > self.header.len() && cells.last().is_some_and(String::is_empty) {
            cells.pop();
        }
        if cells.len() != self.header.len() {
            let cause = format!("it has {} cells for {} columns", cells.len(), self.header.len());
            return Ok(Err(cause.into()));
        }
        let header = self.header.clone();
        let named = || header.iter().zip(&cells);
        let is_table = self.columns.is_empty();
        let labels = named().filter(|(name, _)| is_table && !is_time(name) && !is_value(name));
        let labels =
            Attributes::from_iter(labels.map(|(name, cell)| (name.to_lowercase(), cell.clone())));
        let stamp = named().find(|(name, _)| is_time(name)).map_or("", |(_, cell)| cell);
        let time = match self.time(stamp, &labels, line) {
            Ok(time) => time,
            Err(BadTime::Cell(cause)) => return Ok(Err(cause.into())),
            Err(BadTime::File(cause)) => return Err(cause.into()),
        };
        let legend = labels.iter().find(|(name, _)| is_named(name, &["series", "metric"]));
        let legend = legend.map_or("", |(_, legend)| legend);
        let of_row = is_table.then(|| resolve(legend, &labels, self.options));
        let mut outcome = Ok(());
        for (at, (name, cell)) in named().enumerate() {
            let holds_values = if is_table { is_value(name) } else { !is_time(name) };
            if !holds_values || cells::is_blank(cell) || is_named(cell, &["undefined", "no data"]) {
                continue;
            }
            match of_row.as_ref().unwrap_or_else(|| &self.columns[at]) {
                // A column of words is somebody's notes.
                Err(_) if !is_table && !cell.starts_with(|c: char| c.is_ascii_digit()) => {}
                Err(refusal) => outcome = Err(refusal.clone()),
                Ok(None) => rows.tally.other_points += 1,
                Ok(Some(series)) => match value(cell, series, self.separator) {
                    Some(value) => series.add(time, Some(value), rows),
                    None => {
                        outcome = Err(format!(
                            "column {}: it is not a value of {}; switch off `Formatted data` in Grafana",
                            at + 1,
                            series.field.column()
                        ));
                    }
                },
            }
        }
        Ok(outcome.map_err(Unreadable::from))
    }

    fn read_header(&mut self, mut cells: Vec<String>) -> Result<(), Unreadable> {
        while cells.last().is_some_and(String::is_empty) {
            cells.pop();
        }
        let describes_rows = |cell: &String| is_named(cell, &["__name__", "series", "metric"]);
        let is_table = cells.iter().any(|cell| is_value(cell)) && cells.iter().any(describes_rows);
        let column = |legend: &String| match is_time(legend) {
            true => Ok(None),
            false => resolve(legend, &vec![], self.options),
        };
        self.columns = cells.iter().filter(|_| !is_table).map(column).collect();
        let refusal = self.columns.iter().find_map(|column| column.as_ref().err());
        if let Some(refusal) = refusal
            && !self.columns.iter().any(|column| matches!(column, Ok(Some(_))))
        {
            return Err(refusal.into());
        }
        if cells != self.header {
            self.latest.clear();
        }
        self.header = cells;
        Ok(())
    }

    /// Reads a row's time. In the hour that comes twice in autumn, the series' row before it decides.
    fn time(&mut self, stamp: &str, series: &Attributes, line: &str) -> Result<i64, BadTime> {
        let before = self.latest.get(series);
        let read = |last| Clock { zone: self.options.zone.as_ref(), last }.read(stamp);
        let mut time = read(before.map(|(time, _)| *time))?;
        // With a step of an hour, two rows in a row have the same stamp.
        if before.is_some_and(|(then, _)| *then == time) {
            time = read(Some(i64::MAX))?;
        }
        if before.is_some_and(|(then, row)| *then == time && row != line.trim()) {
            return Err(BadTime::File("two different rows have the same time; set the dashboard's zone to UTC and download it again".into()));
        }
        if before.is_some() || self.latest.len() < MAX_SERIES {
            self.latest.insert(series.clone(), (time, line.trim().into()));
        }
        Ok(time)
    }
}

/// Reads a cell such as `61`, `61 °C` or `1.70 GHz`, in the unit of the series' metric.
fn value(cell: &str, series: &Series, separator: u8) -> Option<f64> {
    use Field::*;
    let (digits, unit) = cell.split_at(cell.rfind(|c: char| c.is_ascii_digit())? + 1);
    let is_memory = matches!(series.field, VramUsed | VramFree | VramReserved | VramTotal);
    // Memory and clocks are whole numbers, so a mark in a bare one groups thousands.
    let is_whole = unit.is_empty() && (is_memory || matches!(series.field, SmClock | MaxSmClock));
    let groups_thousands = if separator == b';' { is_whole } else { digits.contains(',') };
    let number = cells::number(digits, groups_thousands)?;
    // Grafana's "megabytes" on a metric in MiB only add the letters.
    let megabyte = if series.factor == 1.0 { 1.0 } else { 1e6 };
    let in_fields_unit = match (series.field, unit.trim()) {
        (_, "") => return Some(number),
        (ThrottleReasons | Xid | ThermalViolation | PowerViolation, _) => return None,
        (_, "K") => return Some(number * 1e3),
        (_, "Mil") => return Some(number * 1e6),
        (_, "Bil") => return Some(number * 1e9),
        (_, "MB") if is_memory => return Some(number * megabyte),
        (_, "GB") if is_memory => return Some(number * 1e3 * megabyte),
        (_, "B" | "kB" | "KiB") if is_memory && number == 0.0 => 0.0,
        (_, "MiB") if is_memory => 1.0,
        (_, "GiB") if is_memory => 1024.0,
        (Util | EngineActive | MemCopyUtil | SmOccupancy, "%")
        | (Temp | SlowdownTemp, "°C" | "C")
        | (Power | PowerLimit, "W")
        | (SmClock | MaxSmClock, "MHz") => 1.0,
        (Power | PowerLimit, "kW") | (SmClock | MaxSmClock, "GHz") => 1e3,
        _ => return None,
    };
    Some(number * in_fields_unit / series.factor)
}
