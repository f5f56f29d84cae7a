//! Where each thing lies in the store's folder.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use gpublame_telemetry::time::{Time, Window, hour_of, nanos};
use jiff::tz::TimeZone;

use crate::{Error, FORMAT, Result, durable};

const FORMAT_FILE: &str = "FORMAT";
const FORMAT_PREFIX: &str = "gpublame store format ";

/// A stored table.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Table {
    /// Spans, in the hour of their start.
    Spans,
    /// GPU samples.
    GpuSamples,
}

impl Table {
    pub(crate) const ALL: [Table; 2] = [Table::Spans, Table::GpuSamples];

    fn folder(self) -> &'static str {
        match self {
            Table::Spans => "spans",
            Table::GpuSamples => "gpu_samples",
        }
    }

    /// The column by which its rows are divided into hours.
    pub fn time_column(self) -> &'static str {
        match self {
            Table::Spans => "start",
            Table::GpuSamples => "time",
        }
    }
}

pub fn create(root: &Path) -> Result<()> {
    let path = root.join(FORMAT_FILE);
    if path.exists() {
        Ok(())
    } else {
        durable::publish(&path, format!("{FORMAT_PREFIX}{FORMAT}\n").as_bytes())
    }
}

pub fn check_format(root: &Path) -> Result<()> {
    let path = root.join(FORMAT_FILE);
    let text = match std::fs::read_to_string(&path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(()),
        text => text.map_err(Error::io("read", &path))?,
    };
    let found = text.trim().strip_prefix(FORMAT_PREFIX).and_then(|number| number.parse().ok());
    Error::refuse_newer(&path, found.ok_or_else(|| Error::damaged(&path, "it names no format"))?)
}

/// A name that no other writer picks. Names sort by the time at which they were made.
pub fn unique_name() -> String {
    format!("{:016x}-{:016x}", Time::now().0, rand::random::<u64>())
}

pub fn log_folder(root: &Path) -> PathBuf {
    root.join("log")
}

pub fn hour_folder(root: &Path, table: Table, hour: i64) -> PathBuf {
    root.join(table.folder()).join(hour_name(hour, "date=%Y-%m-%d/hour=%H"))
}

pub fn cache_file(root: &Path, hour: i64, kind: &str) -> PathBuf {
    root.join("reduced").join(format!("{}.{kind}", hour_name(hour, "%Y-%m-%d/%H")))
}

fn hour_name(hour: i64, pattern: &str) -> String {
    Time(Window::hour(hour).since).format(&TimeZone::UTC, pattern)
}

/// A table's Parquet files by hour.
pub fn files(root: &Path, table: Table) -> Result<BTreeMap<i64, Vec<PathBuf>>> {
    let value =
        |path: &Path, key: &str| Some(path.file_name()?.to_str()?.strip_prefix(key)?.to_owned());
    let mut found = BTreeMap::new();
    for day in durable::list(&root.join(table.folder()))? {
        for folder in durable::list(&day)? {
            let start = value(&day, "date=").zip(value(&folder, "hour="));
            let Some(Ok(start)) = start.map(|(date, hour)| format!("{date}T{hour}:00:00Z").parse())
            else {
                continue;
            };
            let mut files = durable::list(&folder)?;
            files.retain(|file| {
                file.extension().is_some_and(|e| e == "parquet") && value(file, ".").is_none()
            });
            if !files.is_empty() {
                found.insert(hour_of(nanos(start)), files);
            }
        }
    }
    Ok(found)
}
