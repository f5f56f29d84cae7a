//! What a store needs of the place where its files lie.

use std::fmt::Debug;
use std::ops::Range;
use std::path::PathBuf;

use bytes::Bytes;

use crate::Result;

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
    /// The same, but another writer may have made the same content under this name, which then stays.
    IfAbsent,
    /// It replaces the one before it, carries a checksum, and can be made again.
    Cache,
}

/// An object appears whole or not at all.
pub trait Objects: Debug + Send + Sync {
    /// What people call an object.
    fn path(&self, key: &str) -> PathBuf;

    /// All beneath a folder. If some are replaced meanwhile, they or their successor are among them.
    fn list(&self, folder: &str) -> Result<Vec<Object>>;

    fn get(&self, key: &str) -> Result<Bytes>;

    fn get_ranges(&self, key: &str, ranges: &[Range<u64>]) -> Result<Vec<Bytes>>;

    fn put(&self, key: &str, bytes: Bytes, how: Put) -> Result<()>;

    /// Makes sure that an object which can be read will also survive a power cut.
    fn settle(&self, key: &str) -> Result<()>;

    /// One that is gone already is no error.
    fn delete(&self, key: &str) -> Result<()>;

    /// Waits until nobody else rewrites files, and keeps it so until the result is dropped.
    fn lock(&self) -> Result<Box<dyn Send>>;

    /// Removes what writers that were killed have left half written.
    fn tidy(&self) -> Result<()>;

    /// Whether each request takes long enough for several to be made at once.
    fn is_remote(&self) -> bool;
}
