//! What a store needs of the place where its files lie.

use std::fmt::Debug;
use std::ops::Range;
use std::path::PathBuf;

use bytes::Bytes;

use crate::Result;
use crate::lock::{Lock, Notice};

#[derive(Debug, Clone)]
pub struct Object {
    /// Its path within the store, with `/` between the parts.
    pub key: String,
    pub size: u64,
    pub modified_ns: i64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Put {
    /// Its name is unique, and it must survive a power cut.
    Unique,
    /// Like `Unique`, but if another writer has made the same content under this name, that copy stays.
    IfAbsent,
    /// Like `IfAbsent`, and closed to other users unless the store is shared with them on purpose.
    Secret,
    /// It replaces the one before it, carries a checksum, and can be made again.
    Cache,
}

/// An object appears whole or not at all.
pub trait Objects: Debug + Send + Sync {
    /// An object's full path or URL, for messages.
    fn path(&self, key: &str) -> PathBuf;

    /// Lists every object beneath a folder. If files are replaced meanwhile, they or their successor are listed.
    fn list(&self, folder: &str) -> Result<Vec<Object>>;

    fn get(&self, key: &str) -> Result<Bytes>;

    fn get_ranges(&self, key: &str, ranges: &[Range<u64>]) -> Result<Vec<Bytes>>;

    fn put(&self, key: &str, bytes: Bytes, how: Put) -> Result<()>;

    /// Makes sure that an object which can be read will also survive a power cut.
    fn settle(&self, key: &str) -> Result<()>;

    /// Deletes an object. It is no error if the object is gone already.
    fn delete(&self, key: &str) -> Result<()>;

    /// Takes the lock for rewriting files, waiting if necessary. Dropping the result releases it.
    fn lock(&self, notice: Notice) -> Result<Box<dyn Lock>>;

    /// Prepares the place for a new store, which other users cannot read.
    fn prepare(&self) -> Result<()>;

    /// Removes what writers that were killed have left half written.
    fn tidy(&self) -> Result<()>;

    /// Whether each request takes long enough for several to be made at once.
    fn is_remote(&self) -> bool;
}
