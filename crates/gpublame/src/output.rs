//! Data to standard output or a file, in each format; everything else to standard error.
//!
//! Text from telemetry stays text: it cannot steer a terminal, or become a spreadsheet's formula.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};

use std::path::Path;

use anyhow::{Context, Result};
use comfy_table::{CellAlignment, ContentArrangement, Table};

use gpublame_telemetry::text::printable;
use serde::Serialize;
use serde_json::Value;

use crate::cli::{Format, Output};

const ROWS_A_TABLE: usize = 10_000;

/// A line on standard error, which is an event of the log if [that](crate::logging) has been started.
macro_rules! say {
    ($level:ident, $prefix:literal, $line:expr) => {{
        let line = printable($line.as_ref());
        if tracing::enabled!(tracing::Level::$level) {
            tracing::event!(tracing::Level::$level, "{line}");
        } else {
            // If standard error is closed, there is nobody to tell.
            let _ = writeln!(io::stderr(), "{}{line}", $prefix);
        }
    }};
}

pub fn note(line: impl AsRef<str>) {
    say!(INFO, "", line);
}

pub fn warn(warning: impl AsRef<str>) {
    say!(WARN, "warning: ", warning);
}

/// A line of the error with which the program ends.
pub fn fail(line: impl AsRef<str>) {
    say!(ERROR, "", line);
}

/// Text for people, built a line at a time.
#[derive(Default)]
pub struct Page(String);

impl Page {
    pub fn line(&mut self, text: impl AsRef<str>) -> &mut Self {
        self.0.push_str(printable(text.as_ref()).trim_end());
        self.0.push('\n');
        self
    }

    /// A blank line, and then a line.
    pub fn heading(&mut self, text: impl AsRef<str>) -> &mut Self {
        self.line("").line(text)
    }

    /// Aligned columns. Those that hold nothing but figures are set to the right.
    pub fn table(
        &mut self,
        header: &[&str],
        rows: impl IntoIterator<Item = Vec<String>>,
    ) -> &mut Self {
        let rows: Vec<Vec<String>> = rows.into_iter().collect();
        let mut table = Table::new();
        table
            .load_preset(comfy_table::presets::NOTHING)
            .set_header(header.iter().map(|name| printable(name)));
        table.add_rows(rows.iter().map(|row| row.iter().map(|cell| printable(cell))));
        if io::stdout().is_terminal() && header.len() <= 9 {
            table.set_content_arrangement(ContentArrangement::Dynamic);
        }
        let is_figure = |cell: &String| {
            cell.len() < 16 && !cell.starts_with(|c: char| c.is_alphabetic() || c == '/')
        };
        for (at, column) in table.column_iter_mut().enumerate() {
            column.set_padding((0, 2));
            if rows.iter().all(|row| is_figure(&row[at])) {
                column.set_cell_alignment(CellAlignment::Right);
            }
        }
        self.0.extend(table.lines().map(|line| line.trim_end().to_owned() + "\n"));
        self
    }

    pub fn print(&self) -> io::Result<()> {
        io::stdout().write_all(self.0.as_bytes())
    }
}

/// A cell for people. What is missing is a dash.
pub fn cell(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

fn plain(value: Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) => Some(text),
        other => Some(other.to_string()),
    }
}

/// A result that is rows.
pub trait Rows {
    fn columns(&self) -> Vec<&str>;
    /// These two give the number of rows.
    fn for_each(self, take: impl FnMut(Vec<Value>) -> Result<()>) -> Result<usize>;
    fn write_parquet(self, out: &mut dyn Write) -> Result<usize>;
}

#[cfg(feature = "analysis")]
impl Rows for gpublame_analysis::Frame {
    fn columns(&self) -> Vec<&str> {
        self.columns()
    }

    fn for_each(self, take: impl FnMut(Vec<Value>) -> Result<()>) -> Result<usize> {
        self.rows().try_for_each(take).map(|()| self.height())
    }

    fn write_parquet(self, out: &mut dyn Write) -> Result<usize> {
        let rows = self.height();
        Ok(self.write_parquet(out).map(|()| rows)?)
    }
}

#[cfg(feature = "analysis")]
impl Rows for gpublame_analysis::SqlRows {
    fn columns(&self) -> Vec<&str> {
        self.columns()
    }

    fn for_each(self, mut take: impl FnMut(Vec<Value>) -> Result<()>) -> Result<usize> {
        self.for_each_batch(|batch| batch.rows().try_for_each(&mut take))
    }

    fn write_parquet(self, out: &mut dyn Write) -> Result<usize> {
        Ok(self.write_parquet(out)?)
    }
}

/// Some fields of a list of objects.
pub struct Listing(&'static [&'static str], Vec<Vec<Value>>);

impl Listing {
    pub fn of(columns: &'static [&'static str], objects: &[impl Serialize]) -> Result<Listing> {
        let row = |object| {
            serde_json::to_value(object)
                .map(|object| columns.iter().map(|column| object[column].clone()).collect())
        };
        Ok(Listing(columns, objects.iter().map(row).collect::<Result<_, _>>()?))
    }
}

impl Rows for Listing {
    fn columns(&self) -> Vec<&str> {
        self.0.into()
    }

    fn for_each(self, take: impl FnMut(Vec<Value>) -> Result<()>) -> Result<usize> {
        self.1.iter().cloned().try_for_each(take).map(|()| self.1.len())
    }

    #[cfg(feature = "analysis")]
    fn write_parquet(self, out: &mut dyn Write) -> Result<usize> {
        Rows::write_parquet(gpublame_analysis::Frame::of_values(self.0, &self.1)?, out)
    }

    #[cfg(not(feature = "analysis"))]
    fn write_parquet(self, _out: &mut dyn Write) -> Result<usize> {
        Err(crate::commands::not_in_this_build("--format parquet"))
    }
}

/// All rows, for people. Each [`ROWS_A_TABLE`] are aligned by themselves, under a header of their own.
fn write_tables(rows: impl Rows, columns: &[String], out: &mut dyn Write) -> Result<usize> {
    let (header, mut pending) = (Vec::from_iter(columns.iter().map(String::as_str)), Vec::new());
    let mut flush = |rows: &mut Vec<_>| {
        out.write_all(Page::default().table(&header, rows.drain(..)).0.as_bytes())
    };
    let count = rows.for_each(|row| {
        if pending.len() == ROWS_A_TABLE {
            flush(&mut pending)?;
        }
        pending.push(row.into_iter().map(|value| cell(plain(value))).collect());
        Ok(())
    })?;
    Ok(flush(&mut pending).map(|()| count)?)
}

fn csv_line(cells: impl Iterator<Item = Value>) -> Result<Vec<u8>> {
    let defused = cells.map(|value| match value {
        Value::String(text) if text.starts_with(['=', '+', '-', '@', '\t', '\r']) => {
            format!("'{}", printable(&text))
        }
        other => printable(&plain(other).unwrap_or_default()).into_owned(),
    });
    let mut line = csv::Writer::from_writer(Vec::new());
    line.write_record(defused)?;
    Ok(line.into_inner()?)
}

/// Writes to a file, or else to standard output.
pub fn write(path: Option<&Path>, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let to = |out: &mut dyn Write| {
        let mut out = BufWriter::new(out);
        write(&mut out)?;
        Ok(out.flush()?)
    };
    match path {
        Some(path) => File::create(path)
            .map_err(Into::into)
            .and_then(|mut file| to(&mut file))
            .with_context(|| format!("cannot write {}", path.display())),
        None => to(&mut io::stdout().lock()),
    }
}

impl Output {
    /// Prints a result that is rows, which people see as `page`.
    pub fn rows<R: Rows>(&self, rows: R, page: impl FnOnce(&R) -> Page) -> Result<()> {
        match self.format {
            Format::Table => {
                write(self.out.as_deref(), |out| Ok(out.write_all(page(&rows).0.as_bytes())?))
            }
            _ => self.all_rows(rows).map(drop),
        }
    }

    /// Prints rows as they come, and gives their number. As JSON they are a list of objects.
    pub fn all_rows(&self, rows: impl Rows) -> Result<usize> {
        let (columns, mut count) =
            (Vec::from_iter(rows.columns().into_iter().map(String::from)), 0);
        let object = |row: Vec<Value>| Value::Object(columns.iter().cloned().zip(row).collect());
        write(self.out.as_deref(), |out| {
            count = match self.format {
                Format::Table => write_tables(rows, &columns, out)?,
                Format::Jsonl => rows.for_each(|row| Ok(writeln!(out, "{}", object(row))?))?,
                Format::Json => {
                    out.write_all(b"[")?;
                    let mut comma = "";
                    let count = rows.for_each(|row| {
                        Ok(write!(out, "{}\n{}", std::mem::replace(&mut comma, ","), object(row))?)
                    })?;
                    out.write_all(b"\n]\n").map(|()| count)?
                }
                Format::Csv => {
                    out.write_all(&csv_line(columns.iter().map(|name| name.as_str().into()))?)?;
                    rows.for_each(|row| Ok(out.write_all(&csv_line(row.into_iter())?)?))?
                }
                Format::Parquet => rows.write_parquet(out)?,
            };
            Ok(())
        })?;
        Ok(count)
    }

    /// Prints a result that is one object. CSV and Parquet get its main table.
    pub fn object(
        &self,
        object: &impl Serialize,
        table: impl Rows,
        page: impl FnOnce() -> Page,
    ) -> Result<()> {
        let text = match self.format {
            Format::Json => serde_json::to_string_pretty(object)?,
            Format::Jsonl => serde_json::to_string(object)?,
            _ => return self.rows(table, |_| page()),
        };
        write(self.out.as_deref(), |out| Ok(writeln!(out, "{text}")?))
    }
}
