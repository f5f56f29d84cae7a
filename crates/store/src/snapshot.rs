//! What a query reads: the Parquet files, and the log's rows as Parquet bytes beside them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use gpublame_telemetry::Batch;
use gpublame_telemetry::time::{Window, plausible};

use crate::{Error, Result, Table, layout, log, table_file};

/// Some of one table's rows of one hour.
#[derive(Debug, Clone)]
pub struct Part {
    table: Table,
    path: PathBuf,
    /// The rows of a part that is still in the log.
    fresh: Option<Bytes>,
}

impl Part {
    /// The file, or the log's folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Text that changes whenever the rows do.
    pub fn identity(&self) -> String {
        match &self.fresh {
            Some(bytes) => format!("log:{}:{}", bytes.len(), crc32fast::hash(bytes)),
            None => {
                let state =
                    fs::metadata(&self.path).ok().map(|file| (file.len(), file.modified().ok()));
                format!("{:?}:{state:?}", self.path.file_name())
            }
        }
    }

    /// The time that its rows cover, from the footer alone.
    pub fn covers(&self) -> Result<Option<Window>> {
        match &self.fresh {
            Some(bytes) => table_file::inspect(self.table, &self.path, bytes),
            None => {
                let file = File::open(&self.path).map_err(Error::io("open", &self.path))?;
                table_file::inspect(self.table, &self.path, &file)
            }
        }
    }

    /// The Parquet bytes, unless no row lies in the window.
    pub fn read(&self, window: Window) -> Result<Option<Bytes>> {
        if self
            .covers()?
            .is_some_and(|rows| rows.since >= window.until || rows.until <= window.since)
        {
            return Ok(None);
        }
        match &self.fresh {
            Some(bytes) => Ok(Some(bytes.clone())),
            None => Ok(Some(fs::read(&self.path).map_err(Error::io("read", &self.path))?.into())),
        }
    }
}

/// Everything acknowledged up to one moment. Rows may repeat.
#[derive(Debug, Default)]
pub struct Snapshot {
    parts: BTreeMap<(Table, i64), Vec<Part>>,
    damage: Vec<Error>,
}

impl Snapshot {
    pub(crate) fn take(root: &Path) -> Result<Snapshot> {
        let mut snapshot = Snapshot::default();
        let mut logged = Batch::default();
        for segment in log::segments(root)? {
            let (rows, damage) = log::read(&segment)?;
            logged.append(rows);
            snapshot.damage.extend(damage);
        }
        for table in Table::ALL {
            for (hour, files) in layout::files(root, table)? {
                let parts = files.into_iter().map(|path| Part { table, path, fresh: None });
                snapshot.parts.insert((table, hour), parts.collect());
            }
        }
        for (table, hour, bytes) in table_file::encode(&logged)? {
            let part = Part { table, path: layout::log_folder(root), fresh: Some(bytes.into()) };
            snapshot.parts.entry((table, hour)).or_default().push(part);
        }
        Ok(snapshot)
    }

    /// The hours that hold rows of a table, in order.
    pub fn hours(&self, table: Table) -> impl DoubleEndedIterator<Item = i64> {
        self.parts.keys().filter(move |key| key.0 == table).map(|key| key.1)
    }

    /// A table's parts in the hours that the window touches.
    pub fn parts(&self, table: Table, window: Window) -> impl Iterator<Item = &Part> {
        let (first, last) = window.hours().into_inner();
        let hours =
            self.parts.range((table, first)..).take_while(move |(key, _)| **key <= (table, last));
        hours.flat_map(|(_, parts)| parts)
    }

    /// From a table's first row to its last, leaving out those with impossible times.
    pub fn range(&self, table: Table) -> Option<Window> {
        let hours = || self.hours(table).map(Window::hour).filter(|hour| plausible(hour.since));
        // A part that cannot be read is reported by the query that needs it.
        let covered =
            |hour: Window| self.parts(table, hour).filter_map(|part| part.covers().ok()?);
        let since = hours().find_map(|hour| covered(hour).map(|rows| rows.since).min())?;
        let until = hours().rev().find_map(|hour| covered(hour).map(|rows| rows.until).max())?;
        Some(Window { since, until })
    }

    /// The log segments of which only a part could be read.
    pub fn damage(&self) -> &[Error] {
        &self.damage
    }
}
