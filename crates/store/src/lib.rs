//! The store: a folder of Parquet files by UTC hour, and a log of rows that are not in one yet.
//!
//! What holds:
//! - A row is acknowledged only once it is fsynced, in the log or in a Parquet file.
//! - A file appears whole or not at all, and is never changed.
//! - A log segment is deleted only after its rows are in Parquet. A crash between the two steps
//!   repeats rows, and readers count repeats once.
//! - Readers read the log first and list the files second, so a flush between the two hides nothing.
//! - Every file carries [`FORMAT`], and a newer one is refused.

mod durable;
mod error;
mod layout;
mod log;
mod snapshot;
mod table_file;
mod writer;

use std::path::{Path, PathBuf};

use gpublame_telemetry::Batch;

pub use error::Error;
pub use layout::Table;
pub use snapshot::{Part, Snapshot};
pub use writer::{FlushPolicy, Refusal, Writer};

/// The version of the store's format.
pub const FORMAT: u32 = 1;

/// The result of a store operation.
pub type Result<T> = std::result::Result<T, Error>;

/// A store. Its folder is made at the first write, so a query leaves no trace of a mistyped path.
#[derive(Debug, Clone)]
pub struct Store {
    root: PathBuf,
}

impl Store {
    /// Opens the store at `root`, which need not exist.
    pub fn open(root: impl Into<PathBuf>) -> Result<Store> {
        let root = root.into();
        if root.to_string_lossy().contains("://") {
            return Err(Error::NotAFolder { path: root, what: "a URL" });
        }
        if root.is_file() {
            return Err(Error::NotAFolder { path: root, what: "a file" });
        }
        layout::check_format(&root)?;
        Ok(Store { root })
    }

    /// Its folder.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Writes rows straight to Parquet, a file for each table and hour, and fsyncs them.
    pub fn write(&self, batch: &Batch) -> Result<()> {
        if !batch.is_empty() {
            layout::create(&self.root)?;
        }
        for (table, hour, bytes) in table_file::encode(batch)? {
            let name = format!("{}.parquet", layout::unique_name());
            durable::publish(&layout::hour_folder(&self.root, table, hour).join(name), &bytes)?;
        }
        Ok(())
    }

    /// Everything that has been acknowledged up to now.
    pub fn snapshot(&self) -> Result<Snapshot> {
        Snapshot::take(&self.root)
    }

    /// The cached result for an hour, if it was computed under this key.
    pub fn cached(&self, hour: i64, kind: &str, key: u128) -> Option<Vec<u8>> {
        let bytes = std::fs::read(layout::cache_file(&self.root, hour, kind)).ok()?;
        let (checksum, body) =
            bytes.strip_prefix(cache_header(key).as_slice())?.split_first_chunk()?;
        (crc32fast::hash(body) == u32::from_le_bytes(*checksum)).then(|| body.to_vec())
    }

    /// Caches a result for an hour, in place of the one of this kind before it.
    pub fn cache(&self, hour: i64, kind: &str, key: u128, body: &[u8]) -> Result<()> {
        let bytes = [&cache_header(key), &crc32fast::hash(body).to_le_bytes()[..], body].concat();
        durable::replace(&layout::cache_file(&self.root, hour, kind), &bytes)
    }
}

fn cache_header(key: u128) -> Vec<u8> {
    [&b"GPUBLRED"[..], &FORMAT.to_le_bytes(), &key.to_le_bytes()].concat()
}

#[cfg(test)]
mod tests;
