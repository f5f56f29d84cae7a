//! The store: Parquet files by UTC hour in a folder or a bucket, and a local log of rows that are not in one yet.
//!
//! What holds:
//! - A row is acknowledged only once it is fsynced, in the log or in a Parquet file.
//! - A file appears whole or not at all, and is never changed.
//! - A log segment or a file is deleted only after its rows are in another file. A crash between
//!   the two steps repeats rows, and readers count repeats once.
//! - Readers read the log first and list the files second, so a flush between the two hides nothing.
//!   One that finds a file gone lists that hour again.
//! - Only files with names that the store gave them are merged, moved or deleted.
//! - Every file carries [`FORMAT`], and a newer one is refused. Files of older formats stay as they are.

mod bucket;
mod cache;
mod compact;
mod disk;
mod encode;
mod error;
mod folder;
mod footer;
mod history;
mod labels;
mod layout;
mod lock;
mod log;
mod names;
mod notes;
mod objects;
mod origin;
mod owner;
mod part;
mod purge;
mod related;
mod secret;
mod snapshot;
mod splice;
mod writer;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use gpublame_telemetry::Batch;

pub use compact::{Compacted, Compaction};
pub use error::Error;
pub use labels::KeyLabel;
pub use layout::Table;
pub use lock::lock_file;
pub use notes::KnownKey;
pub use purge::{Purge, Purged};
pub use related::KeyedSpan;
pub use snapshot::{PackedSpans, Snapshot};
pub use writer::{FlushPolicy, Refusal, Writer};

use disk::Disk;
use lock::{Lock, Notice};
use names::Names;
use objects::{Objects, Put};

/// The version of the store's format.
pub const FORMAT: u32 = 2;
const FORMAT_PREFIX: &str = "gpublame store format ";

/// The result of a store operation.
pub type Result<T> = std::result::Result<T, Error>;

/// A store. It is made at the first write, so a query leaves no trace of a mistyped path.
#[derive(Debug, Clone)]
pub struct Store {
    root: PathBuf,
    objects: Arc<dyn Objects>,
    disk: Arc<dyn Disk>,
    log_folder: Option<PathBuf>,
    key: Option<String>,
    keeps_names: bool,
    /// The mark of the last purge that the reader of this store has seen, for [`Store::as_of`].
    seen_purge: Option<bytes::Bytes>,
    labels: Option<Arc<[KeyLabel]>>,
    notice: Notice,
    /// Whether its writer's rows are simulated.
    simulates: bool,
    /// These two save asking again whether the store is there, and whether it is marked as simulated.
    created: Arc<AtomicBool>,
    is_unmarked: Arc<AtomicBool>,
}

impl Store {
    /// Opens the store in a folder or at `s3://BUCKET/PREFIX`. It need not exist.
    pub fn open(root: impl Into<PathBuf>) -> Result<Store> {
        let root = root.into();
        let disk = disk::RealDisk { owner: owner::Owner::of(&root) };
        Store::on(root, Arc::new(disk))
    }

    fn on(root: PathBuf, disk: Arc<dyn Disk>) -> Result<Store> {
        let objects: Arc<dyn Objects> = match root.to_string_lossy().split_once("://") {
            Some(("s3", place)) => Arc::new(bucket::Bucket::new(place)?),
            Some((scheme, _)) => {
                return Err(Error::NotAStore {
                    path: format!("{scheme}://…").into(),
                    what: "a URL of another kind",
                });
            }
            None if root.is_file() => {
                return Err(Error::NotAStore { path: root.clone(), what: "a file" });
            }
            None => Arc::new(folder::Folder { root: root.clone(), disk: disk.clone() }),
        };
        let log_folder = (!objects.is_remote()).then(|| root.join(layout::LOG));
        let store = Store {
            root,
            objects,
            disk,
            log_folder,
            key: None,
            keeps_names: false,
            seen_purge: None,
            labels: None,
            notice: |_| {},
            simulates: false,
            created: Arc::default(),
            is_unmarked: Arc::default(),
        };
        // A bucket is asked at its first use, so that a receiver can start while it is away.
        if !store.is_remote() {
            store.exists()?;
        }
        Ok(store)
    }

    /// The store with its log in this folder. One in a bucket has no log without it.
    pub fn with_log_folder(self, folder: PathBuf) -> Store {
        Store { log_folder: Some(folder), ..self }
    }

    /// The store, read so that traces with one value of this attribute are one verification.
    pub fn with_key(self, attribute: Option<&str>) -> Store {
        Store { key: attribute.map(String::from), ..self }
    }

    /// The store, read so that the span names of earlier releases are not masked again.
    pub fn keeping_names(self, keeps_names: bool) -> Store {
        Store { keeps_names, ..self }
    }

    /// The store, read so that these values of keys are attributes of their spans. Nothing that is
    /// computed from it may be cached, since a key is never stored as text.
    pub fn with_labels(self, labels: Vec<KeyLabel>) -> Store {
        Store { labels: Some(labels.into()), ..self }
    }

    /// The store, which tells `notice` what it waits for.
    pub fn with_notice(self, notice: Notice) -> Store {
        Store { notice, ..self }
    }

    /// The attribute given to [`Store::with_key`].
    pub fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// Its folder or address.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Whether it is in a bucket.
    pub fn is_remote(&self) -> bool {
        self.objects.is_remote()
    }

    /// Whether anything has been written to it. A newer format is an error.
    pub fn exists(&self) -> Result<bool> {
        Ok(self.format()?.is_some())
    }

    /// The newest format that a file in it may have.
    fn format(&self) -> Result<Option<u32>> {
        let text = match self.objects.get(layout::FORMAT_FILE) {
            Err(error) if error.is_not_found() => return Ok(None),
            text => text?,
        };
        let path = self.objects.path(layout::FORMAT_FILE);
        let found = String::from_utf8_lossy(&text)
            .trim()
            .strip_prefix(FORMAT_PREFIX)
            .and_then(|number| number.parse().ok())
            .ok_or_else(|| Error::damaged(&path, "it names no format"))?;
        Error::refuse_newer(&path, found).map(|()| Some(found))
    }

    /// Makes the store, or raises its format, so that an older release refuses it as a whole.
    fn create(&self) -> Result<()> {
        if self.created.load(Ordering::Relaxed) {
            return Ok(());
        }
        let format = self.format()?;
        if format.is_none() {
            self.objects.prepare()?;
        }
        if format != Some(FORMAT) {
            self.objects.put(
                layout::FORMAT_FILE,
                format!("{FORMAT_PREFIX}{FORMAT}\n").into(),
                Put::Unique,
            )?;
        }
        self.created.store(true, Ordering::Relaxed);
        Ok(())
    }

    fn lock(&self) -> Result<Box<dyn Lock>> {
        self.objects.lock(self.notice)
    }

    /// A log outside the store is closed to other users, as the store is.
    fn create_log_folder(&self, folder: &Path) -> Result<()> {
        match folder.starts_with(&self.root) {
            true => self.disk.create_folder(folder),
            false => self.disk.create_closed_folder(folder),
        }
    }

    /// Writes rows straight to Parquet, a file for each table and hour, and fsyncs them.
    pub fn write(&self, batch: &Batch) -> Result<()> {
        if !batch.is_empty() {
            self.admit_rows()?;
        }
        self.write_with(batch, Names::Current)
    }

    fn write_with(&self, batch: &Batch, names: Names) -> Result<()> {
        for (table, hour, bytes) in encode::files(batch, &[], names)? {
            self.create()?;
            let key =
                format!("{}/{}.parquet", layout::hour_folder(table, hour), layout::unique_name());
            self.objects.put(&key, bytes, Put::Unique)?;
        }
        Ok(())
    }

    /// Everything that has been acknowledged up to now; in a bucket, everything that has been flushed.
    pub fn snapshot(&self) -> Result<Snapshot> {
        Snapshot::take(self, true)
    }
}

#[cfg(test)]
mod tests;
