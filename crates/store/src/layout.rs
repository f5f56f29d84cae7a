//! Where each thing lies in a store.

use gpublame_telemetry::time::{DAY, Time, Window, hour_of, nanos};
use jiff::tz::TimeZone;

pub const FORMAT_FILE: &str = "FORMAT";
pub const LOCK: &str = "LOCK";
pub const SECRET: &str = "SECRET";
/// Every purge writes it anew.
pub const PURGED: &str = "PURGED";
/// It is there while the store holds nothing but simulated rows.
pub const SIMULATED: &str = "SIMULATED";
/// A note for each key that a writer has hashed, and for each folder that a report has gone to.
pub const KEYS: &str = "keys";
pub const PUBLISHED: &str = "published";
pub const LOG: &str = "log";
pub const REDUCED: &str = "reduced";
pub const HISTORY: &str = "history";
/// Files that were set aside keep their paths beneath it.
pub const DAMAGED: &str = "damaged";
pub const FOLDERS: [&str; 5] =
    [Table::Spans.folder(), Table::GpuSamples.folder(), LOG, REDUCED, HISTORY];

/// A stored table.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Table {
    /// Spans, in the hour of their start.
    Spans,
    /// GPU samples.
    GpuSamples,
}

impl Table {
    /// Both tables.
    pub const ALL: [Table; 2] = [Table::Spans, Table::GpuSamples];

    pub(crate) const fn folder(self) -> &'static str {
        match self {
            Table::Spans => "spans",
            Table::GpuSamples => "gpu_samples",
        }
    }

    /// The column by which its rows are divided into hours.
    pub(crate) fn time_column(self) -> &'static str {
        match self {
            Table::Spans => "start",
            Table::GpuSamples => "time",
        }
    }
}

/// A name that no other writer picks. Names sort by the time at which they were made.
pub fn unique_name() -> String {
    format!("{:016x}-{:016x}", Time::now().0, rand::random::<u64>())
}

/// The name of a file that replaces others. It follows from theirs, and sorts after them.
pub fn successor_name(replaced: &[String], salt: &str) -> String {
    let generation = replaced.iter().map(|name| generation(name)).max().unwrap_or(0) + 1;
    format!(
        "m{generation:08}-{:032x}.parquet",
        xxhash_rust::xxh3::xxh3_128((replaced.join("/") + salt).as_bytes())
    )
}

/// Whether a path ends in a name that [`unique_name`] or [`successor_name`] made. No other file is ever deleted.
pub fn is_own_file(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or_default();
    let stem =
        name.strip_suffix(".parquet").or_else(|| name.strip_prefix('.')?.strip_suffix(".tmp"));
    let Some((head, tail)) = stem.and_then(|stem| stem.split_once('-')) else { return false };
    let is_hex =
        |text: &str, length| text.len() == length && text.bytes().all(|b| b.is_ascii_hexdigit());
    match head.strip_prefix('m') {
        Some(generation) => is_hex(generation, 8) && is_hex(tail, 32),
        None => is_hex(head, 16) && is_hex(tail, 16),
    }
}

/// How many times a file's rows have been rewritten.
pub fn generation(name: &str) -> u32 {
    name.strip_prefix('m').and_then(|rest| rest.get(..8)?.parse().ok()).unwrap_or(0)
}

pub fn partition(hour: i64) -> String {
    Time(Window::hour(hour).since).format(&TimeZone::UTC, "date=%Y-%m-%d/hour=%H")
}

pub fn hour_folder(table: Table, hour: i64) -> String {
    format!("{}/{}", table.folder(), partition(hour))
}

pub fn cache_key(hour: i64, kind: &str) -> String {
    format!("{REDUCED}/{}/{kind}", partition(hour))
}

/// The hour of a key such as `spans/date=2026-03-10/hour=09/NAME`.
pub fn hour_of_key(key: &str) -> Option<i64> {
    let mut folders = key.rsplit('/').skip(1);
    let (hour, date) =
        (folders.next()?.strip_prefix("hour=")?, folders.next()?.strip_prefix("date=")?);
    Some(hour_of(nanos(format!("{date}T{hour}:00:00Z").parse().ok()?)))
}

pub fn yesterday() -> String {
    Time(Time::now().0 - DAY).format(&TimeZone::UTC, "%Y-%m-%d")
}
