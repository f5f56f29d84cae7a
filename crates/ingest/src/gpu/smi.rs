//! The CSV of `nvidia-smi --query-gpu`, with or without header and units.

use std::collections::HashMap;

use gpublame_telemetry::conventions::canonical_uuid;
use gpublame_telemetry::filter::MAX_NAME;
use gpublame_telemetry::text::clip;
use gpublame_telemetry::{Field, GpuId};

use super::smi_cells::{self as cells, BadTime, Clock};
use super::smi_columns::{self, Column, Role};
use super::smi_rounds::Rounds;
use crate::rows::Gpu;
use crate::{Options, Rows, Unreadable};

pub(super) const SEPARATORS: [u8; 4] = [b'\t', b';', b'|', b','];
const SEVERAL_GPUS: &str = "it holds readings of several GPUs and no column that tells them apart; \
                            add `index` and `uuid` to nvidia-smi's --query-gpu";

/// Reads one file, a line at a time.
pub struct Reader<'a> {
    options: &'a Options,
    separator: u8,
    columns: Vec<Column>,
    /// Whether data lines are expected yet. Lines above the header are a title.
    started: bool,
    clock: Clock<'a>,
    last_cell: String,
    /// The moment of each GPU's latest row, and that row.
    latest: HashMap<GpuId, (i64, String)>,
    /// For each GPU with no UUID, what it has shown in the columns that never change for one GPU.
    marks: HashMap<(GpuId, String), String>,
    /// The rhythm of the rows that name no GPU, by host.
    rounds: HashMap<GpuId, Rounds>,
}

enum Trouble {
    Line(String),
    File(String),
    /// The rows so far were misread, and must not be stored.
    Merged(String),
}

pub(super) fn split(line: &str, separator: u8) -> Vec<String> {
    let trim = |cell: &str| cell.trim().trim_matches('"').trim().replace('\u{a0}', " ");
    let mut cells: Vec<String> = if line.contains('"') {
        let line =
            line.replace(&format!("{} \"", separator as char), &format!("{}\"", separator as char));
        let mut reader = csv::ReaderBuilder::new()
            .delimiter(separator)
            .has_headers(false)
            .from_reader(line.as_bytes());
        reader.records().next().and_then(Result::ok).iter().flatten().map(trim).collect()
    } else {
        line.split(separator as char).map(trim).collect()
    };
    if cells.iter().all(String::is_empty) {
        cells.clear();
    }
    cells
}

fn header(line: &str, separator: u8) -> Option<Vec<Column>> {
    let columns: Vec<Column> =
        split(line, separator).iter().map(|cell| Column::new(cell)).collect();
    columns.iter().any(Column::is_reading).then_some(columns)
}

/// Whether one of a file's first lines is the header of such a CSV.
pub fn has_header(start: &[&str]) -> bool {
    start.iter().any(|line| SEPARATORS.iter().any(|&separator| header(line, separator).is_some()))
}

impl<'a> Reader<'a> {
    /// A reader for the file that starts with these lines, if it is such a CSV.
    pub fn recognise(start: &[&str], options: &'a Options) -> Option<Reader<'a>> {
        let reader = |separator, columns, started| Reader {
            options,
            separator,
            columns,
            started,
            clock: Clock { zone: options.zone.as_ref(), last: None },
            last_cell: String::new(),
            latest: HashMap::new(),
            marks: HashMap::new(),
            rounds: HashMap::new(),
        };
        let choices =
            || start.iter().flat_map(|line| SEPARATORS.map(|separator| (*line, separator)));
        let headers =
            choices().filter_map(|(line, separator)| Some((separator, header(line, separator)?)));
        if let Some((separator, columns)) = headers.rev().max_by_key(|(_, columns)| columns.len()) {
            return Some(reader(separator, columns, false));
        }
        let named = options
            .columns
            .as_ref()
            .map(|names| names.iter().map(|name| Column::new(name)).collect());
        let columns: Vec<Column> =
            named.unwrap_or_else(|| smi_columns::DEFAULT.map(Column::new).into());
        let is_row = |&(line, separator): &(&str, u8)| {
            let cells = split(line, separator);
            let numbers =
                cells.iter().filter(|cell| cell.starts_with(|c: char| c.is_ascii_digit()));
            numbers.count() >= 2.min(columns.len()).max(columns.len() / 3)
        };
        choices().find(is_row).map(|(_, separator)| reader(separator, columns, false))
    }

    /// Whether a last line with no line end was cut short: it lacks cells, or its last cell lacks
    /// the unit or the decimals that the row before had.
    pub fn is_torn(&self, line: &str) -> bool {
        let cells = split(line, self.separator);
        let ending = |cell: &str| {
            let unit = cell.rsplit(|c: char| c.is_ascii_digit()).next().unwrap_or("").trim().len();
            (unit, cell.contains(['.', ',']))
        };
        let cut = |cell: &String| {
            !cells::is_blank(cell) && !cells::is_blank(&self.last_cell) && {
                let (now, before) = (ending(cell), ending(&self.last_cell));
                let is_number = self.last_cell.starts_with(|c: char| c.is_ascii_digit());
                // A spreadsheet drops the decimals of a whole number; nvidia-smi never does.
                is_number && (now.0 < before.0 || (before.1 && !now.1 && line.contains(", ")))
            }
        };
        let lost_cell =
            cells.last().is_some_and(|cell| cell.is_empty() && !self.last_cell.is_empty());
        self.started
            && !cells.is_empty()
            && (cells.len() < self.columns.len() || lost_cell || cells.last().is_some_and(cut))
    }

    /// Reads one line. The outer error holds for the whole file, the inner for this line.
    pub fn read_line(
        &mut self,
        line: &str,
        rows: &mut Rows,
    ) -> Result<Result<(), Unreadable>, Unreadable> {
        let mut cells = split(line, self.separator);
        let numbers =
            cells.iter().filter(|cell| cell.starts_with(|c: char| c.is_ascii_digit())).count();
        if numbers == 0
            && let Some(columns) = header(line, self.separator)
        {
            (self.columns, self.started) = (columns, true);
            return Ok(Ok(()));
        }
        let is_title = !self.started && numbers < 2.min(self.columns.len());
        if cells.is_empty() || is_title || line.trim_start().starts_with('#') {
            return Ok(Ok(()));
        }
        while cells.len() > self.columns.len() && cells.last().is_some_and(String::is_empty) {
            cells.pop();
        }
        let outcome = self.read_row(line, &cells, rows);
        let first = !std::mem::replace(&mut self.started, true);
        match outcome {
            Ok(()) => Ok(Ok(())),
            Err(Trouble::File(cause)) => Err(cause.into()),
            Err(Trouble::Merged(cause)) => {
                rows.discard();
                Err(cause.into())
            }
            Err(Trouble::Line(cause)) if first => Err(format!(
                "{cause}. With no header, the columns are taken to be {}; name others with --columns",
                self.columns.iter().map(|column| column.name.as_str()).collect::<Vec<_>>().join(",")
            )
            .into()),
            Err(Trouble::Line(cause)) => Ok(Err(cause.into())),
        }
    }

    /// Checks, at the end of the file, the rows that were too few to be checked on the way.
    pub fn finish(self, rows: &mut Rows) -> Result<(), Unreadable> {
        if self.rounds.values().any(Rounds::shows_several_gpus) {
            rows.discard();
            return Err(SEVERAL_GPUS.into());
        }
        Ok(())
    }

    fn read_row(&mut self, line: &str, cells: &[String], rows: &mut Rows) -> Result<(), Trouble> {
        if cells.len() != self.columns.len() {
            return Err(Trouble::Line(format!(
                "it has {} cells for {} columns",
                cells.len(),
                self.columns.len()
            )));
        }
        self.last_cell = cells.last().cloned().unwrap_or_default();
        let (mut gpu, mut time) = (Gpu::default(), None);
        let (mut readings, mut fallbacks) = (Vec::new(), Vec::new());
        let mut reasons: Option<u32> = None;
        for (column, cell) in
            self.columns.iter().zip(cells).filter(|(_, cell)| !cells::is_blank(cell))
        {
            let bad = |cause: String| Trouble::Line(format!("column {}: {cause}", column.name));
            let number = |field| {
                cells::reading(cell, field, column.unit.as_deref()).map(|x| (field, x)).map_err(bad)
            };
            let text = || Some(clip(cell, MAX_NAME).to_owned());
            match column.role {
                Role::Time => match self.clock.read(cell) {
                    Ok(ns) => time = Some(ns),
                    Err(BadTime::Cell(cause)) => return Err(bad(cause)),
                    Err(BadTime::File(cause)) => return Err(Trouble::File(cause)),
                },
                Role::Index => {
                    let index = cell.strip_suffix(".0").unwrap_or(cell).parse();
                    gpu.id.index = Some(index.map_err(|_| bad("it is not an index".into()))?);
                }
                Role::Uuid => gpu.id.uuid = text().map(|uuid| canonical_uuid(&uuid)),
                Role::Card => gpu.card = text(),
                Role::Host => gpu.id.host = text(),
                Role::Reading(field) => readings.push(number(field)?),
                Role::Fallback(field) => fallbacks.push(number(field)?),
                Role::Reason(bit) => match cell.to_ascii_lowercase().as_str() {
                    "active" => *reasons.get_or_insert(0) |= bit,
                    "not active" => *reasons.get_or_insert(0) |= 0,
                    _ => return Err(bad("it is neither Active nor Not Active".into())),
                },
                Role::Mark | Role::Other => {}
            }
        }
        let differs = |a: &(Field, f64)| readings.iter().any(|b| a.0 == b.0 && a.1 != b.1);
        if readings.iter().any(differs) {
            return Err(Trouble::Merged(format!("a column stands twice, so {SEVERAL_GPUS}")));
        }
        for fallback in
            fallbacks.into_iter().chain(reasons.map(|bits| (Field::ThrottleReasons, bits.into())))
        {
            if readings.iter().all(|(field, _)| *field != fallback.0) {
                readings.push(fallback);
            }
        }
        let time = self.place(&mut gpu.id, time, line)?;
        self.check_marks(&gpu.id, cells)?;
        readings.into_iter().for_each(|(field, value)| rows.reading(&gpu, time, field, value));
        Ok(())
    }

    /// Completes a row's host and time. Two different rows for one GPU and moment would be merged
    /// into a reading that never was, so they are refused.
    fn place(&mut self, id: &mut GpuId, time: Option<i64>, line: &str) -> Result<i64, Trouble> {
        let has = |role| self.columns.iter().any(|column| column.role == role);
        if id.host.is_none() {
            id.host.clone_from(&self.options.host);
        }
        if id.name().is_none() {
            return Err(Trouble::File(super::NO_HOST.into()));
        }
        if (time.is_none() && has(Role::Time))
            || (id.index.is_none() && id.uuid.is_none() && has(Role::Index))
        {
            return Err(Trouble::Line("its time or its index is empty".into()));
        }
        let time = time.or(self.options.at).ok_or(Trouble::File(super::NO_TIME.into()))?;
        let before = self.latest.insert(id.clone(), (time, line.trim().to_owned()));
        if before.as_ref().is_some_and(|(then, row)| *then == time && row == line.trim()) {
            return Ok(time);
        }
        let clashes = before.is_some_and(|(then, _)| then == time);
        if clashes && !has(Role::Time) {
            return Err(Trouble::Merged(
                "it holds several rows with no time and nothing else that tells them apart, and --at \
                 gives only one time; add `timestamp` and `index` to nvidia-smi's --query-gpu".into(),
));
        }
        if id.index.is_none()
            && id.uuid.is_none()
            && (clashes || self.rounds.entry(id.clone()).or_default().add(time))
        {
            return Err(Trouble::Merged(SEVERAL_GPUS.into()));
        }
        Ok(time)
    }

    /// Refuses a row whose kind of card, bus or serial number is not that of its GPU's earlier rows.
    fn check_marks(&mut self, id: &GpuId, cells: &[String]) -> Result<(), Trouble> {
        let marks = self.columns.iter().zip(cells).filter(|(column, cell)| {
            id.uuid.is_none()
                && matches!(column.role, Role::Card | Role::Mark)
                && !cells::is_blank(cell)
        });
        for (column, cell) in marks {
            let key = (id.clone(), column.name.clone());
            let first = self.marks.entry(key).or_insert_with(|| cell.clone());
            if !first.eq_ignore_ascii_case(cell) {
                let change = format!("column {} changes", column.name);
                return Err(Trouble::Merged(format!("{change}, so {SEVERAL_GPUS}")));
            }
        }
        Ok(())
    }
}
